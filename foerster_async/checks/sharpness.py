"""How much the draws say: calibrated ones may still say far less than the data allow."""

import numpy as np

from foerster_async.checks.contraction import Contraction
from foerster_async.checks.densities import DensityTests
from foerster_async.checks.points import Points
from foerster_async.checks.recovery import Recovery
from foerster_async.checks.regression import Regression
from foerster_async.checks.tested_model import CELLS, TestedModel
from foerster_async.checks.verdict import Criterion, Finding
from foerster_async.data.codec import Columns
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator


class Sharpness:
    """Collects the draws under one mask, a chunk of rows at a time."""

    def __init__(
        self,
        tested: TestedModel,
        truth: Columns,
        observed: Array,
        drawn: Array,
        learned: bool,
        criterion: Criterion,
        seeds: tuple[int, int],
        job: Job,
    ) -> None:
        """`observed` and `drawn` are (rows, slots). `learned` draws are the network's."""
        self._tested, self._truth, self._observed, self._drawn = tested, truth, observed, drawn
        self._tolerance, self._job = criterion.tolerance, job
        # A true value that was neither observed nor drawn would suit the truth, and no draw.
        unseen = tested.exists & ~observed
        withheld = np.asarray((unseen & ~drawn).any(0))
        known = [name for name, place in tested.slots.of.items() if not withheld[place].any()]
        rng = generator(seeds[0], Stream.CHECKS, CELLS, seeds[1])
        self.contraction, self.recovery = Contraction(), Recovery()
        self._densities = DensityTests(tested, known, learned, criterion.tolerance, rng, job)
        self._regression = Regression(tested, observed, drawn)

    def add(self, rows: slice, draws: Columns) -> None:
        truth = {name: column[rows] for name, column in self._truth.items()}
        points = Points(self._tested, rows, truth, draws, self._observed[rows], self._drawn[rows])
        for each in self.contraction, self.recovery, self._densities, self._regression:
            self._job.check()
            each.add(points)

    def findings(self) -> list[Finding]:
        return self._densities.findings() + self._regression.findings(self._tolerance, self._job)
