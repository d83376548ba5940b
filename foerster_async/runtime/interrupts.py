"""Stopping users' code in another thread, as far as Python allows."""

import contextvars
import ctypes
import logging
import math
import opcode
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _typeshed import TraceFunction

GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.02
_ENTERS_HANDLER = opcode.opmap["PUSH_EXC_INFO"]


class Stopped(BaseException):
    """Unwinds a job whose caller was cancelled. Save finished work in `finally`, and re-raise."""


class Interrupter:
    """Raises `Stopped` in the threads inside its regions, at their next Python instruction."""

    def __init__(self) -> None:
        self.stopped = False
        self.lock = threading.Lock()
        self.regions: dict[int, _Region] = {}
        """The outermost one of each thread."""

    def check(self) -> None:
        if self.stopped:
            raise Stopped

    def region(self) -> "_Region":
        return _Region(self)

    def interrupt(self) -> None:
        """A thread that is importing or cleaning up is spared, so call again while waiting."""
        with self.lock:
            self.stopped = True
            for region in self.regions.values():
                region.interrupt()


class _Region:
    """A block of users' code in one thread, which `Stopped` may interrupt.

    An exception sent to a thread may land where it is lost: in a finalizer, or under a bare
    `except`. Sending another need not help, as it tends to land in the same place. So the exception
    also switches on tracing in that thread, which raises again at the next line that runs as usual.
    """

    def __init__(self, interrupter: Interrupter) -> None:
        self._interrupter = interrupter
        self._thread = threading.get_ident()
        self._sent = -math.inf
        self._owner: FrameType | None = None
        """The frame of the `with` statement."""
        self._running: set[CodeType] = set()
        self._handled, self._tracer = sys.exception(), sys.gettrace()

    def __enter__(self) -> None:
        self._owner = sys._getframe(1)
        with self._interrupter.lock:
            self._interrupter.check()
            self._interrupter.regions.setdefault(self._thread, self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._interrupter.lock:
            if self._interrupter.regions.get(self._thread) is self:
                del self._interrupter.regions[self._thread]
        self._owner = None
        if self._running:
            sys.settrace(self._tracer)
        if kind is None:
            self._interrupter.check()

    def interrupt(self) -> None:
        now, frames = time.monotonic(), list(_stack(sys._current_frames().get(self._thread)))
        # The owner is gone if an interrupt cut `__exit__` short.
        if now < self._sent + _POLL_SECONDS or self._owner not in frames:
            return
        if any(map(_imports, frames)) or _unwinding(self._thread):
            return
        self._sent = now
        # Only a class can be sent. The thread that receives it makes the instance.
        kind = type("Stopped", (Stopped,), {"__init__": lambda _: self._watch(sys._getframe(1))})
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread), ctypes.py_object(kind)
        )

    def _watch(self, top: FrameType) -> None:
        """Trace only the functions that are running. Others, called meanwhile, may be cleanup."""
        for frame in self._frames_inside(top) or ():
            self._running.add(frame.f_code)
            frame.f_trace = self._trace
            sys.settrace(self._trace)

    def _trace(self, frame: FrameType, event: str, _: object) -> "TraceFunction | None":
        if (inside := self._frames_inside(frame)) is None:
            sys.settrace(self._tracer)
            return None
        usual = event == "line" and sys.exception() is self._handled
        # On entering a handler, its exception does not count as handled yet.
        usual = usual and frame.f_code.co_code[frame.f_lasti] != _ENTERS_HANDLER
        if usual and not any(map(_must_finish, inside)):
            raise Stopped
        return self._trace if frame.f_code in self._running else None

    def _frames_inside(self, top: FrameType) -> list[FrameType] | None:
        frames = list(_stack(top))
        return frames[: frames.index(self._owner)] if self._owner in frames else None


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _imports(frame: FrameType) -> bool:
    """An import that is cut short can leave its package broken for the whole process."""
    return "importlib._bootstrap" in frame.f_code.co_filename


def _must_finish(frame: FrameType) -> bool:
    return _imports(frame) or frame.f_code.co_name == "__del__" or frame.f_globals is globals()


def _unwinding(thread: int) -> bool:
    """Whether it is in an `except`, a `finally` or an `__exit__` that an interrupt led to."""
    handled: Any = sys._current_exceptions().get(thread)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, Stopped):
            return True
        seen.add(id(error))
        error = error.__context__
    return False


def importing(thread: int | None) -> bool:
    return any(map(_imports, _stack(sys._current_frames().get(thread or 0))))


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

    def still_runs_after(self, seconds: float, poll: Callable[[], object]) -> bool:
        """Wait that long at most, not counting imports, and call `poll` meanwhile."""
        deadline = time.monotonic() + seconds
        while self.is_alive() and (now := time.monotonic()) < deadline:
            poll()
            self.join(min(deadline - now, _POLL_SECONDS))
            if importing(self.ident):
                deadline += time.monotonic() - now
        return self.is_alive()

    def end(self, seconds: float) -> bool:
        """Interrupt it. Whether it ended within `seconds`."""
        self._interrupter.interrupt()
        return not self.still_runs_after(seconds, self._interrupter.interrupt)


def end_all(threads: list[UserThread]) -> None:
    """Interrupt the threads, and leave behind only those that are stuck in native code."""
    deadline = time.monotonic() + GRACE_SECONDS
    if stuck := sum(not thread.end(deadline - time.monotonic()) for thread in threads):
        logging.getLogger("foerster_async").warning(
            "%d simulations are stuck in native code, and their threads will end when it returns. "
            'With executor="processes" they would be killed.',
            stuck,
        )
