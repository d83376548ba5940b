"""The time budget and the progress reports of one collection."""

import copy
import time

from foerster_async.runtime.jobs import Job
from foerster_async.simulation.collection import Collection

FLUSH_SECONDS = 0.05
OVERTIME_SHARE, LEAST_OVERTIME = 0.02, 0.2


class Pace:
    """No row starts after `closes`. Those in flight then get a little longer, since cutting them
    off would leave out the slow ones."""

    def __init__(self, collection: Collection, job: Job, seconds: float, phase: str | None) -> None:
        self.job = job
        self.closes = time.monotonic() + seconds
        self._ends = self.closes + max(OVERTIME_SHARE * seconds, LEAST_OVERTIME)
        self._collection = collection
        self._phase = phase

    @property
    def open(self) -> bool:
        return time.monotonic() < self.closes

    def overtime(self) -> "Pace":
        """For rows that count as in flight already."""
        late = copy.copy(self)
        late.closes = self._ends
        return late

    def keep_going(self) -> bool:
        """Check for cancellation, report progress, and say whether rows in flight may go on."""
        self.job.check()
        self._collection.sync()
        if self._phase:
            self.job.report(self._phase, self._collection.done, len(self._collection.indices))
        return time.monotonic() < self._ends
