"""A cache of the results that were used last, which threads may share."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Cache:
    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._results: dict[Hashable, Any] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make()` gave for this key. It must be truthy. All threads get the same."""
        made = self._results.get(key) or make()  # which may be slow, so it holds no lock
        with self._lock:
            found: T = self._results.pop(key, made)
            self._results[key] = found
            if len(self._results) > self._size:
                del self._results[next(iter(self._results))]
        return found
