"""The time budget and the progress reports of one collection."""

import copy
import time

from foerster_async.runtime.jobs import Job
from foerster_async.simulation.collection import Collection

FLUSH_SECONDS = 0.05
GRACE_FRACTION, LEAST_GRACE_SECONDS = 0.02, 0.2


class Deadline:
    """No row starts after `last_start`.

    Rows in flight then get a grace period, since cutting them off would leave out the slow ones.
    """

    def __init__(self, collection: Collection, job: Job, seconds: float, phase: str | None) -> None:
        self.job = job
        self.last_start = time.monotonic() + seconds
        self._end = self.last_start + max(GRACE_FRACTION * seconds, LEAST_GRACE_SECONDS)
        self._collection = collection
        self._phase = phase

    @property
    def may_start(self) -> bool:
        return time.monotonic() < self.last_start

    def with_grace(self) -> "Deadline":
        """The deadline of rows that count as in flight already."""
        late = copy.copy(self)
        late.last_start = self._end
        return late

    def keep_going(self) -> bool:
        """Check for cancellation, report progress, and say whether rows in flight may go on."""
        self.job.check()
        self._collection.sync()
        if self._phase:
            self.job.report(self._phase, self._collection.done, len(self._collection.indices))
        return time.monotonic() < self._end
