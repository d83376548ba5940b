"""The one loop over rows: in a plain thread for as long as it can, and then on an event loop."""

import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel
import numpy as np

from foerster_async.errors import SimulatorError
from foerster_async.model.driver import without_loop
from foerster_async.model.handlers import NeedsLoop
from foerster_async.runtime.jobs import Job, first_error

T = TypeVar("T")

DEFAULT_CONCURRENCY = 16
"""How many rows that await are in flight on one event loop."""
BLOCKING_SECONDS = 0.004
"""How long all the tasks together may run rows before they let the event loop tick."""


class RowLoop(Generic[T]):
    """Awaits `run(row, has_loop)` for each row. An exception from it ends the loop."""

    def __init__(self, rows: Iterable[T], run: Callable[[T, bool], Awaitable[None]]) -> None:
        self.stopped = False
        """Once this is set, no more rows start."""
        self.tasks = 0
        """The number of tasks that are running rows."""
        self._rows = iter(rows)
        self._run = run

    def run_in_thread(self) -> bool:
        """Run rows one by one. False if one needs an event loop: `run_on_loop` starts with it."""
        try:
            without_loop(self._work(False, 0.0))
        except NeedsLoop:
            return False
        return True

    async def run_on_loop(self, concurrency: int) -> None:
        """Each task drives one generator at a time, so that a simulator's cancel scopes nest."""
        self.tasks = 0
        with first_error():
            async with anyio.create_task_group() as group:
                for number in range(concurrency):
                    group.start_soon(self._work, True, BLOCKING_SECONDS / concurrency)
                    if number % 64 == 63:
                        await anyio.lowlevel.checkpoint()
        await anyio.lowlevel.checkpoint()
        if self.tasks:
            raise SimulatorError(
                "A row was cancelled from inside the simulator, by a cancelled task or future "
                "that it awaited. Catch that, and raise an ordinary error."
            )

    async def _work(self, has_loop: bool, blocking_seconds: float) -> None:
        self.tasks += 1
        next_tick = time.monotonic() + blocking_seconds
        with np.errstate(all="ignore"):
            while not self.stopped and (row := next(self._rows, None)) is not None:
                try:
                    await self._run(row, has_loop)
                except NeedsLoop:
                    self._rows = itertools.chain([row], self._rows)
                    raise
                if has_loop and time.monotonic() > next_tick:  # a row need not have suspended
                    await anyio.lowlevel.checkpoint()
                    next_tick = time.monotonic() + blocking_seconds
        self.tasks -= 1


def each_row(indices: Sequence[int], run: Callable[[int, bool], Awaitable[T]], job: Job) -> list[T]:
    """The result of `run(index, has_loop)` for each row, in order."""
    results: dict[int, T] = {}

    async def keep(index: int, has_loop: bool) -> None:
        results[index] = await run(index, has_loop)

    loop = RowLoop(indices, keep)
    with job.settings.applied(), job.interruptible():
        done = loop.run_in_thread()
    if not done:
        job.on_loop(lambda: loop.run_on_loop(min(DEFAULT_CONCURRENCY, len(indices))))
    return [results[index] for index in indices]
