"""Jobs whose caller will never come back, because its loop has closed or the process is exiting.

Nobody cancels such a call. Waiting for its job could take for ever, and exiting with a thread
inside JAX aborts the process. So the job is stopped as if cancelled, and the exit waits for that.
"""

import atexit
import concurrent.futures.thread  # noqa: F401  # its exit hook must run after ours
import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

import anyio

from foerster_async.errors import UnsupportedError
from foerster_async.runtime.interrupts import Stopped

T = TypeVar("T")

NAME = "foerster"
"""The names of the library's own threads begin with it."""
LAST_SECONDS = 10.0
_POLL_SECONDS = 0.02
_waiting: dict["Caller", Callable[[], None]] = {}
"""The callers of the jobs that are running, and what stops each job."""
_finalizing = threading.Event()


def exiting() -> bool:
    """Whether the main thread has ended. Its `is_alive` stays True while pools are joined."""
    return getattr(threading, "_SHUTTING_DOWN", False)


class JobThread(threading.Thread):
    """A daemon, or Python would wait for it before anything could tell it to stop."""

    def __init__(self, body: Callable[[], None]) -> None:
        super().__init__(target=body, name=NAME, daemon=True)


class Caller:
    """The loop and thread that await a job."""

    def __init__(self, loop: object) -> None:
        self.dropped = False
        """Whether the job was stopped without being cancelled."""
        self._thread = threading.current_thread()
        self._late = exiting()
        """Whether the call came from an exit handler, which will wait for it."""
        # Trio's loop cannot stop before its tasks have.
        self._closed: Callable[[], bool] = getattr(loop, "is_closed", lambda: False)
        self._running: Callable[[], bool] = getattr(loop, "is_running", lambda: True)

    def waits_for(self, work: Callable[[], T], stop: Callable[[], None]) -> T:
        """Run `work` in this thread. An exit calls `stop`, again and again, until it has ended."""
        _waiting[self] = stop
        try:
            if _finalizing.is_set() and self._thread.daemon:
                self.dropped = True
                raise Stopped
            return work()
        finally:
            _waiting.pop(self, None)

    def is_gone(self) -> bool:
        if self._closed():
            return True
        if self._late or not exiting() or _keeps_process_alive(self._thread):
            return False
        # A loop in a daemon thread may be working for any thread that goes on.
        return not (self._running() and any(map(_keeps_process_alive, threading.enumerate())))

    def drop(self) -> None:
        if stop := _waiting.get(self):
            self.dropped = True
            stop()


async def wait_for_the_end() -> NoReturn:
    """For a dropped call whose loop still runs. Its daemon thread ends with the process, silently.

    If the process lasts, an exit handler may be waiting for this very call.
    """
    await anyio.sleep(LAST_SECONDS)
    raise UnsupportedError(
        "The call was stopped because the process is exiting. Wait for it before the main thread "
        "ends, or run its event loop in a thread that is no daemon."
    )


def _keeps_process_alive(thread: threading.Thread) -> bool:
    ours = thread.name.startswith(NAME)
    return thread.is_alive() and not (thread.daemon or ours or thread is threading.main_thread())


def _when_main_ends() -> None:
    """Runs before Python waits for threads, some of which may be stuck in our jobs."""
    atexit.register(_drop_all)  # so that it runs before JAX's handlers free its backends
    if callers := set(_waiting.copy()):
        with contextlib.suppress(RuntimeError):  # the first releases of Python 3.12 refuse
            threading.Thread(target=_drop_when_gone, args=(callers,), name=NAME).start()


def _drop_when_gone(callers: set[Caller]) -> None:
    while callers := {caller for caller in callers if caller in _waiting}:
        for caller in filter(Caller.is_gone, callers):
            caller.drop()
        time.sleep(_POLL_SECONDS)


def _drop_all() -> None:
    """Stop every job and join its thread. By now only daemon threads can be awaiting them."""
    threads = [thread for thread in threading.enumerate() if isinstance(thread, JobThread)]
    while threads := [thread for thread in threads if thread.is_alive()]:
        for caller in _waiting.copy():
            caller.drop()
        threads[0].join(_POLL_SECONDS)


@atexit.register
def _at_last() -> None:
    _finalizing.set()
    _drop_all()


# The hook that concurrent.futures uses. Nothing public runs before Python joins its threads.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_when_main_ends)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_waiting.clear)
