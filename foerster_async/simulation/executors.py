"""Where chunks run: on the user's executor, on processes of the library's own, or on Dask."""

import contextlib
import os
import sys
import time
from concurrent.futures import BrokenExecutor, Executor
from typing import Any

from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.runtime.extras import require
from foerster_async.simulation import worker
from foerster_async.simulation.worker import Chunk, Payload, ReplyFuture

MAX_PROCESSES = 256
RECOUNT_SECONDS = 1.0
THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")

ExecutorLike = Any
"""A `concurrent.futures.Executor`, `"processes"`, a `dask.distributed.Client`, or None."""


def checked_executor(executor: ExecutorLike) -> ExecutorLike:
    if executor is None or isinstance(executor, Executor) or _is_dask(executor):
        return executor
    if isinstance(executor, str) and executor == "processes":
        return executor
    raise (InvalidValueError if isinstance(executor, str) else InvalidTypeError)(
        'executor must be "processes", a concurrent.futures.Executor such as '
        f"ThreadPoolExecutor(8), or a dask.distributed.Client; got {executor!r}."
    )


def _is_dask(executor: ExecutorLike) -> bool:
    return isinstance(executor, getattr(sys.modules.get("distributed"), "Client", ()))


class Workers:
    """The user's executor, which is never shut down."""

    queued = 2
    """How many chunks each worker is given at once, so that it never waits for the next."""
    killable = False

    def __init__(self, executor: Executor, payload: Payload) -> None:
        self._executor = executor
        self._payload = payload

    def count(self) -> int:
        return getattr(self._executor, "_max_workers", None) or os.cpu_count() or 1

    def submit(self, chunk: Chunk) -> ReplyFuture:
        return self._executor.submit(worker.run_chunk, self._payload, chunk)

    def died(self, error: BaseException) -> bool:
        """Whether `error` says that a chunk took down its worker, and that others can go on."""
        return False

    def release(self, future: ReplyFuture, broken: bool) -> None:
        """Called when a chunk has ended. A `broken` worker is dead, or has a stuck thread."""

    def withdraw(self, future: ReplyFuture) -> None:
        """Cancel a chunk if it has not started."""
        future.cancel()

    def interrupt(self) -> None:
        self._payload.interrupter.interrupt()

    def close(self) -> None:
        pass


class _Processes(Workers):
    """A pool for each process, since loky can only kill a whole pool, and a crash breaks one."""

    queued = 1
    killable = True

    def __init__(self, payload: Payload, count: int | None) -> None:
        self._loky = require("loky", "processes")
        self._payload = payload
        self._packed = payload.packed()
        self._count = min(count or self._loky.cpu_count(), MAX_PROCESSES)
        # With more threads than cores, each small matrix product waits for milliseconds.
        share = str(max(self._loky.cpu_count() // self._count, 1))
        chosen = any(name in os.environ for name in THREAD_LIMITS)
        self._environment = {} if chosen else dict.fromkeys(THREAD_LIMITS, share)
        self._idle: list[Any] = []
        self._busy: dict[ReplyFuture, Any] = {}

    def count(self) -> int:
        return self._count

    def submit(self, chunk: Chunk) -> ReplyFuture:
        while self._idle:
            pool = self._idle.pop()
            with contextlib.suppress(BrokenExecutor):  # it was killed between two chunks
                return self._start(pool, chunk)
            _shut_down(pool)
        pool = self._loky.ProcessPoolExecutor(
            1, initializer=worker.start_own_worker, initargs=(os.getpid(),), env=self._environment
        )
        return self._start(pool, chunk)

    def _start(self, pool: Any, chunk: Chunk) -> ReplyFuture:
        future = pool.submit(worker.run_chunk, self._packed, chunk)
        self._busy[future] = pool
        return future

    def died(self, error: BaseException) -> bool:
        return isinstance(error, BrokenExecutor)

    def release(self, future: ReplyFuture, broken: bool) -> None:
        pool = self._busy.pop(future)
        if broken:
            _shut_down(pool)
        else:
            self._idle.append(pool)

    def withdraw(self, future: ReplyFuture) -> None:
        """Nothing is queued here, and loky cannot kill a pool that has a cancelled future."""

    def close(self) -> None:
        for pool in [*self._idle, *self._busy.values()]:
            _shut_down(pool)


def _shut_down(pool: Any) -> None:
    """loky returns while the thread that feeds its queue is still ending, so that is joined too."""
    feeder = getattr(getattr(pool, "_call_queue", None), "_thread", None)
    pool.shutdown(kill_workers=True)
    if feeder is not None:
        feeder.join(timeout=0.2)


class _Dask(Workers):
    """Dask itself runs a chunk again when its worker is lost."""

    def __init__(self, client: Any, payload: Payload) -> None:
        self._client = client
        self._payload = payload
        self._executor = client.get_executor(pure=False)
        # A task's result travels once to each worker and, unlike scattered data, is never lost.
        self._packed = client.submit(tuple, payload.packed(), key=f"foerster-{payload.key}")
        self._unwanted: list[ReplyFuture] = []
        self._count, self._counted = 1, -RECOUNT_SECONDS

    def count(self) -> int:
        if time.monotonic() > self._counted + RECOUNT_SECONDS:
            self._count = max(sum(self._client.nthreads().values()), 1)
            self._counted = time.monotonic()
        return self._count

    def submit(self, chunk: Chunk) -> ReplyFuture:
        return self._executor.submit(worker.run_chunk, self._packed, chunk)

    def died(self, error: BaseException) -> bool:
        return isinstance(error, require("distributed", "dask").KilledWorker)

    def withdraw(self, future: ReplyFuture) -> None:
        """Cancelling would also discard a chunk that has started, so it waits for `close`."""
        self._unwanted.append(future)

    def interrupt(self) -> None:
        with contextlib.suppress(Exception):  # the cluster may be what failed
            self._client.run(
                worker.forget, self._payload.key, on_error="ignore", callback_timeout=1
            )

    def close(self) -> None:
        for future in self._unwanted:
            future.cancel()
        self._packed.release()


def open_workers(executor: ExecutorLike, payload: Payload, processes: int | None) -> Workers:
    if isinstance(executor, str):
        return _Processes(payload, processes)
    return _Dask(executor, payload) if _is_dask(executor) else Workers(executor, payload)
