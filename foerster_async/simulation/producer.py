"""Makes rows with the plain simulator, with retries, timeouts and a bounded backlog."""

import collections
import contextlib
import importlib
import math
import queue
import time
from collections.abc import Iterator, Sequence

import anyio
import numpy as np

from foerster_async.errors import SimulationError
from foerster_async.model.driver import without_loop
from foerster_async.runtime.interrupts import Interrupter, UserThread
from foerster_async.runtime.user_settings import UserSettings
from foerster_async.simulation.pieces import Outcome, Piece, RowSpec
from foerster_async.simulation.row_loop import RowLoop
from foerster_async.simulation.rows import Batch, Row

NOISE_ELEMENTS = 2**17
BACKLOG_ROWS, BACKLOG_ELEMENTS, BACKLOG_SECONDS = 4096, 2**20, 0.5
UNWINDING_SECONDS = 0.05


def backlog_limit(spec: RowSpec) -> int:
    """How many finished calls of the simulator may wait to be collected."""
    width = sum(math.prod(site.shape) for site in spec.task.sites.values())
    rows = min(BACKLOG_ROWS, BACKLOG_ELEMENTS // width)
    return max(rows // len(spec.first_call(range(BACKLOG_ROWS))), 1)


def timed_out(timeout: float, where: str) -> SimulationError:
    return SimulationError(
        f"The simulator took more than {timeout} s. {where} Raise Failures(timeout=), or pass "
        "Failures(drop=True) to leave such rows out."
    )


class RowProducer:
    """Runs rows in one thread or event loop. Another thread may `wait` and `take` finished ones.

    If rows are `collected` in that way, they pause while too many wait, or have waited too long.
    """

    def __init__(
        self,
        spec: RowSpec,
        spans: Sequence[range],
        interrupter: Interrupter,
        settings: UserSettings,
        collected: bool,
    ) -> None:
        self.last_start = math.inf
        """The time after which no more rows start. The first always does."""
        self.reached = spans[0].start
        """All rows before this one have started."""
        self.needs_loop = spec.task.needs_loop
        self.stuck: list[UserThread] = []
        """The threads of rows that timed out in native code."""
        self._spec = spec
        self._interrupter = interrupter
        self._settings = settings
        self._loop = RowLoop(_calls(spec, spans), self._produce)
        self._finished: collections.deque[Outcome] = collections.deque()
        self._most_waiting = backlog_limit(spec) if collected else math.inf
        self._longest_wait = BACKLOG_SECONDS if collected else math.inf
        self._taken = time.monotonic()
        # Unlike an Event, a queue has no lock that an interrupt could leave held.
        self._wakeups: queue.SimpleQueue[bool] = queue.SimpleQueue()
        if spec.failures.timeout:  # distributions import it at their first draw
            importlib.import_module("scipy.special.cython_special")

    def wait(self, seconds: float) -> bool:
        """Whether running has ended. Returns early if so, or if rows must be taken."""
        with contextlib.suppress(queue.Empty):
            return self._wakeups.get(timeout=seconds)
        return False

    def take(self) -> list[Piece]:
        self._taken = time.monotonic()
        return self._spec.to_pieces([self._finished.popleft() for _ in range(len(self._finished))])

    def run_in_thread(self) -> None:
        """Run rows one by one, until they are done or turn out to need a loop."""
        # Under a timeout, each row has a thread of its own, and that is the one to interrupt.
        timed = self._spec.failures.timeout is not None
        region = contextlib.nullcontext() if timed else self._interrupter.region()
        try:
            with self._settings.applied(), region:
                self.needs_loop = not self._loop.run_in_thread()
        finally:
            self._wakeups.put(True)

    async def run_on_loop(self, concurrency: int) -> None:
        try:
            await self._loop.run_on_loop(concurrency)
        finally:
            self._wakeups.put(True)

    async def _produce(self, row: Row | Batch, has_loop: bool) -> None:
        spec, finished, timeout = self._spec, self._finished, self._spec.failures.timeout
        self.reached = row.rows.stop
        for retries_left in range(spec.failures.retries, -1, -1):
            error = None
            try:
                if timeout is None:
                    await row.run(has_loop)
                elif has_loop:
                    await self._run_in_time(row, timeout)
                else:
                    self._run_in_own_thread(row, timeout)
            except Exception as raised:
                error = raised
            self._interrupter.check()  # the simulator may have swallowed the interrupt
            if not retries_left or (error is None and spec.valid(row)):
                break
            row = row.again()
        finished.append((row, error))
        fatal, now = error is not None and spec.is_fatal(error), time.monotonic()
        if fatal or now > self.last_start:
            self._loop.stopped = True
        if fatal or len(finished) == self._most_waiting:
            self._wakeups.put(False)
        while finished and (
            len(finished) >= self._most_waiting or now > self._taken + self._longest_wait
        ):
            if has_loop:
                await anyio.sleep(0.001 * min(self._loop.tasks, 50))
            else:
                self._interrupter.check()
                time.sleep(0.001)

    async def _run_in_time(self, row: Row | Batch, timeout: float) -> None:
        with anyio.move_on_after(timeout) as scope:
            await row.run(True)
        if scope.cancelled_caught:
            raise timed_out(timeout, row.describe())

    def _run_in_own_thread(self, row: Row | Batch, timeout: float) -> None:
        own = Interrupter()

        def run() -> None:
            with self._settings.applied(), own.region():
                without_loop(row.run(False))

        thread = UserThread(run, own)
        try:
            if thread.still_runs_after(timeout, self._interrupter.check):
                raise timed_out(timeout, row.describe())
        finally:
            if not thread.end(UNWINDING_SECONDS):
                self.stuck = [*filter(UserThread.is_alive, self.stuck), thread]
        if thread.error is not None:
            raise thread.error


def _calls(spec: RowSpec, spans: Sequence[range]) -> Iterator[Row | Batch]:
    task, seeding = spec.task, spec.seeding
    size = max(NOISE_ELEMENTS // max(task.noise_width, 32), 1)
    start, noise = 0, np.empty((0, 0))
    for span in spans:
        while spec.batched and span:
            rows = spec.first_call(span)
            yield Batch(task, seeding, rows)
            span = span[len(rows) :]
        for index in span:
            if not start <= index < start + len(noise):
                start = index
                noise = seeding.noise(task.noise_width, start, min(start + size, spans[-1].stop))
            yield Row(task, seeding, index, noise[index - start])
