"""Lets the threads of concurrent computations take turns, the one that has had least time first.

Threads that all compute only fight each other, and the event loop, for the interpreter lock. In
turns, an easy question never waits for hard ones, however many there are.
"""

import contextlib
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator

QUANTUM = 0.004
"""Seconds. A computation's priority drops each time that its running time doubles."""


class _Scheduler:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.computations: list[_Computation] = []
        self.arrivals = itertools.count()


class _Computation:
    def __init__(self, scheduler: _Scheduler, check: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._check = check
        self._arrival = next(scheduler.arrivals)
        self._seconds_run = 0.0
        self._running_since: float | None = time.monotonic()

    def priority(self, now: float) -> tuple[int, int]:
        seconds_run = self._seconds_run + (
            0 if self._running_since is None else now - self._running_since
        )
        return int(math.log2(1 + seconds_run / QUANTUM)), self._arrival

    def _is_first(self) -> bool:
        now = time.monotonic()
        return (
            min(self._scheduler.computations, key=lambda computation: computation.priority(now))
            is self
        )

    def wait(self) -> None:
        self._check()
        if len(self._scheduler.computations) == 1 or self._is_first():
            return
        assert self._running_since is not None
        self._seconds_run += time.monotonic() - self._running_since
        self._running_since = None
        with self._scheduler.changed:
            self._scheduler.changed.notify_all()
            # The first may be inside a compilation, where it cannot pass its turn on.
            while not self._is_first():
                self._scheduler.changed.wait(10 * QUANTUM)
                self._check()
        self._running_since = time.monotonic()


_scheduler = _Scheduler()


@contextlib.contextmanager
def taking_turns(check: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Gives a function to call every few milliseconds. It calls `check`, and waits for the turn."""
    scheduler = _scheduler
    computation = _Computation(scheduler, check)
    with scheduler.changed:
        scheduler.computations = [*scheduler.computations, computation]
    try:
        yield computation.wait
    finally:
        with scheduler.changed:
            scheduler.computations = [
                other for other in scheduler.computations if other is not computation
            ]
            scheduler.changed.notify_all()


def _forget() -> None:
    global _scheduler
    _scheduler = _Scheduler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
