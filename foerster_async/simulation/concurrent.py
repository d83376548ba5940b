"""Rows of a simulator that awaits, many at a time on the caller's loop."""

import math
import time

import anyio
import anyio.lowlevel

from foerster_async.errors import SimulationError
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.collection import Collection
from foerster_async.simulation.local import FLUSH_SECONDS, KeepGoing, attempt, noise_rows
from foerster_async.simulation.rows import Row

DEFAULT_CONCURRENCY = 16
LONGEST_TURN = 0.002


def run_concurrently(
    collection: Collection, indices: Array, concurrency: int, job: Job, keep_going: KeepGoing
) -> None:
    """The loop runs the rows, while this thread checks and keeps those that have finished."""
    pump = _Pump(collection, indices)
    try:
        with job.beside(lambda: pump.run(min(concurrency, len(indices)))) as ended:
            while not ended(FLUSH_SECONDS) and keep_going():
                pump.deliver(job)
    finally:
        pump.deliver(job)


class _Pump:
    def __init__(self, collection: Collection, indices: Array) -> None:
        self._collection = collection
        self._todo = noise_rows(collection.task, collection.seeding, indices)
        self._finished: list[tuple[Row, Exception | None]] = []
        self._turn_ends = 0.0

    async def run(self, concurrency: int) -> None:
        async with anyio.create_task_group() as group:
            for _ in range(concurrency):
                group.start_soon(self._work, group.cancel_scope)

    async def _work(self, everyone: anyio.CancelScope) -> None:
        for index, noise in self._todo:
            row, error = await attempt(self._collection, index, noise, True, self._limited)
            self._finished.append((row, error))
            if error is not None and not self._collection.failures.drop:
                everyone.cancel()
            if time.monotonic() > self._turn_ends or everyone.cancel_called:
                await anyio.lowlevel.checkpoint()  # a row need not have suspended
                self._turn_ends = time.monotonic() + LONGEST_TURN

    async def _limited(self, row: Row) -> None:
        timeout = self._collection.failures.timeout
        with anyio.move_on_after(timeout or math.inf) as scope:
            await row.run(True)
        if scope.cancelled_caught:
            raise SimulationError(
                f"A row took more than {timeout} s. {row.describe()} Raise Failures(timeout=), or "
                "pass Failures(drop=True) to leave such rows out."
            )

    def deliver(self, job: Job) -> None:
        count = len(self._finished)
        finished, self._finished[:count] = self._finished[:count], []
        self._collection.add_rows([row for row, error in finished if error is None], job)
        for row, error in finished:
            if error is not None:
                self._collection.fail(row.index, error, row.values)
