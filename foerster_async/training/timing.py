"""The clock of a run: how many updates make a chunk, and when a budget in seconds is spent."""

import contextlib
from collections.abc import Iterator

from foerster_async.model.supports import Array
from foerster_async.networks.contract import Batch
from foerster_async.runtime.jobs import Job
from foerster_async.training.updates import Batches, Updater

CHUNK_SECONDS = 0.08
"""A chunk is the updates of one compiled call. Training can be stopped only between chunks."""


class Timer:
    """Measures the updates, and the fetching of their blocks. `deadline` is in the job's time."""

    def __init__(self, job: Job, deadline: float, updater: Updater, batches: Batches) -> None:
        self.deadline = deadline
        self._job, self._updater, self._batches = job, updater, batches
        self._compiled_at: float | None = None
        self._update_seconds = self._refill_seconds = 0.0
        self._block: tuple[int, Batch] | None = None

    @property
    def chunk(self) -> int:
        return max(int(CHUNK_SECONDS / (self._update_seconds or CHUNK_SECONDS)), 1)

    def block(self, number: int) -> Batch:
        if self._block is None or self._block[0] != number:
            asked = self._job.seconds
            self._block = number, self._batches.block(number, self._updater.block_batches)
            if self._batches.refills(number, self._updater.block_batches):
                self._refill_seconds = self._job.seconds - asked
        return self._block[1]

    @contextlib.contextmanager
    def timing(self, updates: int) -> Iterator[None]:
        began = self._job.seconds
        yield
        if self._compiled_at is None:
            self._compiled_at = self._job.seconds
        else:
            self._update_seconds = (self._job.seconds - began) / updates

    def spent(self, updates: Array) -> Array:
        """The share of the time left after compiling that is gone after so many more updates."""
        now = self._job.seconds
        start = self._compiled_at or now
        return (now - start + self._update_seconds * updates) / max(self.deadline - start, 1e-3)

    def is_up(self, step: int, reserved: int) -> bool:
        """Whether the update at `step` and the time of `reserved` more would pass the deadline."""
        number, offset = divmod(step, self._updater.block)
        refills = not offset and self._batches.refills(number, self._updater.block_batches)
        needed = self._update_seconds * (1 + reserved) + refills * self._refill_seconds
        return self._job.seconds + needed >= self.deadline
