"""How much the draws say: calibrated ones may still say far less than the data allow."""

import numpy as np

from foerster_async.checks.contraction import Contraction
from foerster_async.checks.points import Points
from foerster_async.checks.questions import CELLS, Examinee
from foerster_async.checks.regression import Regression
from foerster_async.checks.verdict import Finding, Standard
from foerster_async.checks.weighing import Weighing
from foerster_async.data.codec import Columns
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator


class Sharpness:
    """Collects the draws under one mask, a chunk of rows at a time."""

    def __init__(
        self,
        examinee: Examinee,
        truth: Columns,
        observed: Array,
        drawn: Array,
        learned: bool,
        standard: Standard,
        seeds: tuple[int, int],
        job: Job,
    ) -> None:
        """`observed` and `drawn` are (rows, slots). `learned` draws are the network's."""
        self._examinee, self._truth, self._observed, self._drawn = examinee, truth, observed, drawn
        self._tolerance, self._job = standard.tolerance, job
        # A true value that was neither observed nor drawn would suit the truth, and no draw.
        unseen = examinee.unknown(observed) | (~observed & ~examinee.slots.layout.drawable)
        withheld = np.asarray((unseen & ~drawn).any(0))
        known = [name for name, place in examinee.slots.of.items() if not withheld[place].any()]
        rng = generator(seeds[0], Stream.CHECKS, CELLS, seeds[1])
        self.contraction = Contraction()
        self._weighing = Weighing(examinee, known, learned, standard.tolerance, rng, job)
        self._regression = Regression(examinee, observed, drawn)

    def add(self, rows: slice, draws: Columns) -> None:
        truth = {name: column[rows] for name, column in self._truth.items()}
        points = Points(self._examinee, truth, draws, self._observed[rows], self._drawn[rows])
        for each in self.contraction, self._weighing, self._regression:
            self._job.check()
            each.add(points)

    def findings(self) -> list[Finding]:
        return self._weighing.findings() + self._regression.findings(self._tolerance, self._job)
