"""Stopping users' code in another thread, as far as Python allows."""

import contextlib
import contextvars
import ctypes
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

GRACE_SECONDS = 1.0
_LOOK_SECONDS = 0.02


class Stopped(BaseException):
    """Unwinds a job whose caller was cancelled. Save finished work in `finally`, and re-raise."""


class Interrupter:
    """Raises `Stopped` in the threads inside its regions, at their next Python instruction."""

    def __init__(self) -> None:
        self.stopped = False
        self._lock = threading.Lock()
        self._inside: set[int] = set()

    def check(self) -> None:
        if self.stopped:
            raise Stopped

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        thread = threading.get_ident()
        nested = thread in self._inside
        try:
            with self._lock:
                self.check()
                self._inside.add(thread)
            yield
        finally:
            with self._lock:
                if not nested:
                    self._inside.discard(thread)
        self.check()

    def interrupt(self) -> None:
        """Each thread is hit once. One that is importing is spared, so call again while waiting."""
        with self._lock:
            self.stopped = True
            for thread in [thread for thread in self._inside if not importing(thread)]:
                self._inside.discard(thread)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(Stopped)
                )


def importing(thread: int | None) -> bool:
    """An import that is cut short can leave its package broken for the whole process."""
    frame = sys._current_frames().get(thread or 0)
    while frame is not None and "importlib._bootstrap" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


class UserThread(threading.Thread):
    """Runs users' code. It is a daemon, so that native code that hangs cannot block the exit."""

    def __init__(self, function: Callable[[], object], interrupter: Interrupter) -> None:
        super().__init__(name="foerster rows", daemon=True)
        self.error: BaseException | None = None
        self._function = function
        self._interrupter = interrupter
        self._variables = contextvars.copy_context()
        self.start()

    def run(self) -> None:
        try:
            self._variables.run(self._function)
        except BaseException as error:
            self.error = error

    def outlasts(self, seconds: float, look: Callable[[], object]) -> bool:
        """Wait that long at most, not counting imports, and call `look` meanwhile."""
        deadline = time.monotonic() + seconds
        while self.is_alive() and (now := time.monotonic()) < deadline:
            look()
            self.join(min(deadline - now, _LOOK_SECONDS))
            if importing(self.ident):
                deadline += time.monotonic() - now
        return self.is_alive()

    def end(self, seconds: float) -> bool:
        """Interrupt it. Whether it ended within `seconds`."""
        self._interrupter.interrupt()
        return not self.outlasts(seconds, self._interrupter.interrupt)


def end_all(threads: list[UserThread]) -> None:
    """Interrupt the threads, and leave behind only those that are stuck in native code."""
    deadline = time.monotonic() + GRACE_SECONDS
    if stuck := sum(not thread.end(deadline - time.monotonic()) for thread in threads):
        logging.getLogger("foerster_async").warning(
            "%d simulations are stuck in native code, and their threads will end when it returns. "
            'With executor="processes" they would be killed.',
            stuck,
        )
