"""The thread pool behind one event loop's quick calls."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import anyio

from foerster_async.runtime.exits import NAME


class QuickPool:
    """Starting a thread would add a fifth to a call's cost, so an idle one waits for the next.

    The threads end with the loop, after calls that overlapped, and after any job that failed or
    was cancelled.
    """

    def __init__(self, threads: int) -> None:
        self._callers = 0
        self._must_shut_down = False
        self.turn = anyio.Semaphore(1, fast_acquire=True)
        """Held by the call that started last, until it ends or proves slow."""
        self.slots = anyio.Semaphore(threads, fast_acquire=True)
        """Held by each call that computes, as opposed to awaiting the user's code."""
        self._executor: ThreadPoolExecutor | None = None

    def start(self, body: Callable[[], None]) -> None:
        self._executor = self._executor or ThreadPoolExecutor(sys.maxsize, NAME)
        self._executor.submit(body)

    def enter(self) -> None:
        self._must_shut_down |= self._callers > 0
        self._callers += 1

    def leave(self) -> None:
        self._callers -= 1
        if self._must_shut_down:
            self.shut_down_when_idle()

    def shut_down_when_idle(self) -> None:
        self._must_shut_down = self._callers > 0
        if self._executor is not None and not self._callers:
            executor, self._executor = self._executor, None
            executor.shutdown()
