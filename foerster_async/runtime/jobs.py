"""The bridge between the caller's event loop and blocking work.

Library code is written as plain functions that take a `Job`. `run` gives one a thread of its own,
and serves its requests (progress, the user's coroutines) in the caller's task until it ends.
"""

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar

import anyio
from anyio.abc import TaskGroup
from anyio.lowlevel import RunVar, checkpoint_if_cancelled

from foerster_async.errors import InvalidTypeError
from foerster_async.runtime import exits
from foerster_async.runtime.bars import Show, default_bar
from foerster_async.runtime.interrupts import Interrupter, Stopped
from foerster_async.runtime.progress import OnProgress, Progress
from foerster_async.runtime.thread_pool import QuickPool
from foerster_async.runtime.user_settings import UserSettings

T = TypeVar("T")

REPORT_INTERVAL = 0.1
QUICK_SECONDS, QUICK_THREADS = 0.02, 4
_quick_pool: RunVar[QuickPool] = RunVar("foerster_async quick pool")


class Job:
    """What blocking work knows of its caller."""

    def __init__(self, on_progress: OnProgress | None, waker: "_Waker") -> None:
        self.backend = waker.backend
        """The caller's event loop: `"asyncio"` or `"trio"`."""
        self.settings = UserSettings.current()
        """The caller's settings, under which simulators run."""
        self._on_progress = on_progress
        self._bar: Show | None = None
        self._wake = waker.wake
        self._lock = threading.Lock()
        self._request: _Request[Any] | None = None
        self._background: _BackgroundTask | None = None
        self._interrupter = Interrupter()
        self._caller = exits.Caller(waker.loop)
        self._started = time.monotonic()
        self._reported = -REPORT_INTERVAL
        self._last = Progress("done", 0, None, 0.0)

    @property
    def stopping(self) -> bool:
        """Whether the caller was cancelled, or is now found to be gone."""
        if self._caller.is_gone():
            self._interrupter.stopped = self._caller.dropped = True
        return self._interrupter.stopped

    @property
    def seconds(self) -> float:
        """Time since the job began."""
        return time.monotonic() - self._started

    def check(self) -> None:
        """Raise `Stopped` if the caller was cancelled or is gone. Call it at least every 100 ms."""
        if self.stopping:
            raise Stopped

    def on_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await `function()` in the caller's task, and block until it is done."""
        request = _Request(function)
        with self._lock:
            self.check()
            self._request = request
        self._wake()
        self._wait(request.ended)
        if not request.reply.done():
            raise Stopped
        return request.reply.result()

    @contextlib.contextmanager
    def beside(self, function: Callable[[], Awaitable[None]]) -> Iterator[Callable[[float], bool]]:
        """Run `function()` as a task on the caller's loop while this thread goes on.

        Gives `ended(seconds)`, which waits that long at most. Leaving cancels the task, waits for
        it, and raises its error.
        """
        background = _BackgroundTask(function)
        with self._lock:
            self.check()
            self._background = background
        self._wake()
        try:
            yield functools.partial(self._wait, background.ended)
        finally:
            background.unwanted = True
            self._wake()
            self._wait(background.ended)
        self.check()
        if background.error:
            raise background.error

    def report(
        self,
        phase: str,
        done: int,
        total: int | None,
        loss: float | None = None,
        always: bool = False,
        holdout_loss: float | None = None,
    ) -> None:
        """Check for cancellation, and report progress: ten times a second, unless `always`."""
        self.check()
        self._last = Progress(phase, done, total, self.seconds, loss, holdout_loss=holdout_loss)
        if always or self._last.seconds - self._reported >= REPORT_INTERVAL:
            if self._on_progress:
                self.on_loop(self._report_last)
            elif self._bar:
                self._bar(self._last)
            self._reported = self.seconds

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        """Let cancellation raise `Stopped` anywhere inside: for users' code, which never checks."""
        return self._interrupter.region()

    def _wait(self, event: threading.Event, seconds: float = math.inf) -> bool:
        """Wait for the event, or for the job to be stopped. False if `seconds` pass first."""
        deadline = time.monotonic() + seconds
        while not (event.wait(min(deadline - time.monotonic(), REPORT_INTERVAL)) or self.stopping):
            if time.monotonic() >= deadline:
                return False
        return True

    async def _report_last(self) -> None:
        if self._on_progress and inspect.isawaitable(told := self._on_progress(self._last)):
            await told

    async def _report_end(self) -> None:
        self._last = dataclasses.replace(self._last, seconds=self.seconds, final=True)
        await self._report_last()

    async def _serve(self, group: TaskGroup, before_request: Callable[[], object]) -> None:
        if (background := self._background) is not None:
            background.start_or_cancel(group)
        if (request := self._request) is None:
            return
        before_request()
        try:
            request.reply.set_result(await request.function())
        except Exception as error:
            request.reply.set_exception(error)
        self._request = None
        request.ended.set()

    def _stop(self) -> None:
        with self._lock:
            if (request := self._request) is None:
                self._interrupter.interrupt()
            else:
                self._interrupter.stopped = True
                self._request = None
                request.ended.set()
            if self._background is not None:
                self._background.ended.set()


async def run(work: Callable[[Job], T], on_progress: OnProgress | None = None) -> T:
    """Run `work(job)` in a new thread, and give back its result or raise its exception.

    Cancellation of any kind stops the job, waits for its thread to end, and then propagates.
    The job also stops if its loop closes or the process exits.
    """
    if on_progress is not None and not callable(on_progress):
        raise InvalidTypeError(f"on_progress must be a function, not {on_progress!r}.")
    threads: list[threading.Thread] = []

    def start(body: Callable[[], None]) -> None:
        threads.append(exits.JobThread(body))
        threads[0].start()

    def with_bar(job: Job) -> T:
        with default_bar() as job._bar:
            return work(job)

    try:
        return await _run(with_bar, on_progress, _Launcher(start, lambda: None, lambda: None))
    except BaseException as error:
        if not isinstance(error, GeneratorExit) and (pool := _quick_pool.get(None)):
            pool.shut_down_when_idle()
        raise
    finally:
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


async def run_quick(work: Callable[[Job], T]) -> T:
    """`run` for work of milliseconds that may come by the thousand. Long jobs never delay it.

    Such work takes turns, since more threads would only fight the loop for the interpreter lock.
    Work that proves slow passes the turn on, and work that awaits the user's code frees its slot.
    """
    if (pool := _quick_pool.get(None)) is None:
        _quick_pool.set(pool := QuickPool(QUICK_THREADS))

    def start(body: Callable[[], None]) -> None:
        try:
            pool.start(body)
        except RuntimeError:
            if not exits.exiting():
                raise
            exits.JobThread(body).start()  # pools take no work once the main thread has ended

    pool.enter()
    try:
        with contextlib.ExitStack() as everything:
            turn = everything.enter_context(contextlib.ExitStack())
            for semaphore, holder in (pool.turn, turn), (pool.slots, everything):
                await semaphore.acquire()
                holder.callback(semaphore.release)
            return await _run(work, None, _Launcher(start, turn.close, everything.close))
    except BaseException:
        pool.shut_down_when_idle()
        raise
    finally:
        pool.leave()


def _forget_pools() -> None:
    """A forked child may go on with its parent's loop, but has none of the pool's threads."""
    global _quick_pool
    _quick_pool = RunVar(f"foerster_async quick pool of process {os.getpid()}")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pools)


class _Launcher(NamedTuple):
    """How a job gets its thread, and what it gives up when it proves slow or awaits the user."""

    start: Callable[[Callable[[], None]], object]
    when_slow: Callable[[], object]
    before_request: Callable[[], object]


async def _run(work: Callable[[Job], T], on_progress: OnProgress | None, launcher: _Launcher) -> T:
    await checkpoint_if_cancelled()
    waker = _Waker()
    job = Job(on_progress, waker)
    outcome: Future[T] = Future()

    def body() -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        if sniffio := sys.modules.get("sniffio"):  # the copied context claims a running loop
            sniffio.current_async_library_cvar.set(None)
        try:
            outcome.set_result(job._caller.waits_for(lambda: work(job), job._stop))
        except BaseException as error:
            outcome.set_exception(error)
        waker.wake()

    try:  # under trio, Ctrl-C can arrive even while the thread starts
        launcher.start(functools.partial(contextvars.copy_context().run, body))
        await _serve_requests(job, outcome, waker, launcher)
    except GeneratorExit:
        job._stop()
        raise
    except BaseException:
        job._stop()
        if not outcome.cancel():
            await _join(job, outcome, waker)
        raise
    if job._caller.dropped:
        await exits.wait_for_the_end()
    value = outcome.result()
    await job._report_end()
    return value


async def _serve_requests(
    job: Job, outcome: Future[T], waker: "_Waker", launcher: _Launcher
) -> None:
    """Serve the job's requests until it ends."""
    with anyio.move_on_after(QUICK_SECONDS):
        await waker.wait()
    if outcome.done():
        return
    launcher.when_slow()
    with first_error():  # such as Ctrl-C under trio
        async with anyio.create_task_group() as group:
            while not outcome.done():
                await job._serve(group, launcher.before_request)
                await waker.wait()


@contextlib.contextmanager
def first_error() -> Iterator[None]:
    """Around a task group: raise its first error as itself, and not inside an exception group."""
    try:
        yield
    except BaseExceptionGroup as errors:
        error: BaseException = errors.split(anyio.get_cancelled_exc_class())[1] or errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from error.__cause__


async def _join(job: Job, outcome: Future[T], waker: "_Waker") -> None:
    """Wait for a stopped job's thread, through any further cancellation."""
    with anyio.CancelScope(shield=True):
        while not outcome.done():
            # A second `task.cancel()` goes through the shield.
            with contextlib.suppress(asyncio.CancelledError), anyio.move_on_after(REPORT_INTERVAL):
                await waker.wait()
            job._stop()
    if isinstance(error := outcome.exception(), Exception):
        logging.getLogger("foerster_async").error("Error during cancellation", exc_info=error)


class _Request(Generic[T]):
    """A coroutine function for which a job's thread waits."""

    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        self.function = function
        self.reply: Future[T] = Future()
        self.ended = threading.Event()


class _BackgroundTask:
    """A task that a job runs on the loop beside its own thread."""

    def __init__(self, function: Callable[[], Awaitable[None]]) -> None:
        self.ended = threading.Event()
        self.unwanted = False
        self.error: Exception | None = None
        self._function = function
        self._scope: anyio.CancelScope | None = None

    def start_or_cancel(self, group: TaskGroup) -> None:
        if self._scope is None:
            self._scope = anyio.CancelScope()
            group.start_soon(self._run, self._scope)
        if self.unwanted:
            self._scope.cancel()

    async def _run(self, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                await self._function()
        except Exception as error:
            self.error = error
        finally:
            self.ended.set()


class _Waker:
    """Wakes one task from any thread, without making the thread wait for the loop."""

    def __init__(self) -> None:
        self._woken = anyio.Event()
        self._schedule: Callable[[Callable[[], None]], object]
        loop: Any = anyio.lowlevel.current_token().native_token
        self.loop = loop
        self.backend = "trio" if hasattr(loop, "run_sync_soon") else "asyncio"
        self._schedule = loop.run_sync_soon if self.backend == "trio" else loop.call_soon_threadsafe

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            self._schedule(lambda: self._woken.set())

    async def wait(self) -> None:
        await self._woken.wait()
        self._woken = anyio.Event()
