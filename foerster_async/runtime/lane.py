"""The turns and threads of one event loop's quick calls."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import anyio


class Lane:
    """Starting a thread would add a fifth to a call's cost, so an idle one waits for the next.

    It goes with the loop, after quick calls that overlapped, and after any job that failed or was
    cancelled.
    """

    def __init__(self, threads: int) -> None:
        self._callers = 0
        self._untidy = False
        self.turn = anyio.Semaphore(1, fast_acquire=True)
        self.places = anyio.Semaphore(threads, fast_acquire=True)
        self._pool: ThreadPoolExecutor | None = None

    def start(self, body: Callable[[], None]) -> None:
        self._pool = self._pool or ThreadPoolExecutor(sys.maxsize, "foerster")
        self._pool.submit(body)

    def enter(self) -> None:
        self._untidy |= self._callers > 0
        self._callers += 1

    def leave(self) -> None:
        self._callers -= 1
        if self._untidy:
            self.tidy()

    def tidy(self) -> None:
        """End the threads, as soon as no call needs them."""
        self._untidy = self._callers > 0
        if self._pool is not None and not self._callers:
            pool, self._pool = self._pool, None
            pool.shutdown()
