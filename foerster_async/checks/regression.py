"""Whether a cheap regression knows more about the truth than the draws do.

The unknowns are predicted from the data, and the data from the unknowns, which finds combinations
that the data pin down. Each row is predicted by a fit to the others, so the truth is no nearer to
the prediction than an exact draw is, whether the regression is good or bad.
"""

from collections.abc import Iterator

import numpy as np

from foerster_async.checks.losses import chance_of_less, excess_variance
from foerster_async.checks.points import Points
from foerster_async.checks.quantities import Quantities
from foerster_async.checks.ranks import FEWEST_REGRESSED, REGRESSION_ROWS, Subjects
from foerster_async.checks.tested_model import TestedModel
from foerster_async.checks.verdict import Finding
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job

MOST_DRAWS, MOST_VALUES = 15, 2**20
MOST_UNKNOWNS, MOST_FEATURES, MOST_PREDICTED = 256, 512, 32
PENALTIES = (1e-6, 1e-3, 0.03, 1.0)
"""Ridge penalties, times the number of rows, on standardised inputs."""
ROUNDING, FARTHEST = 1e-7, 1e50
STATISTICS = (
    "rms distance of the draws from a regression, over that of the truth",
    "the same with each row in its own scale",
)


class Regression:
    """Collects the truths, draws and data of some rows, and then fits and tests the regressions."""

    def __init__(self, tested: TestedModel, observed: Array, drawn: Array) -> None:
        """`observed` and `drawn` are (rows, slots)."""
        always, ever, seen = map(np.asarray, (drawn.all(0), drawn.any(0), observed.any(0)))
        self._unknowns = Quantities(tested, always if always.any() else ever, MOST_UNKNOWNS)
        self._data = Quantities(tested, seen, MOST_FEATURES)
        size = (1 + MOST_DRAWS) * len(self._unknowns.labels)
        self._rows_wanted = min(MOST_VALUES // size, REGRESSION_ROWS) if self._data.labels else 0
        self._parts: list[tuple[Array, Array, Array]] = []

    def add(self, points: Points) -> None:
        if self._rows_wanted <= 0:
            return
        unknowns = {name: points.column(name, MOST_DRAWS) for name in self._unknowns.names}
        data = {name: points.truth[name][:, None] for name in self._data.names}
        part = (
            self._unknowns.read(unknowns, points.observed | points.drawn)[: self._rows_wanted],
            self._data.read(data, points.observed)[: self._rows_wanted],
            self._unknowns.any_of(points.drawn)[: self._rows_wanted],
        )
        self._parts.append(part)
        self._rows_wanted -= len(points.drawn)

    def findings(self, tolerance: float, job: Job) -> list[Finding]:
        if sum(len(part[0]) for part in self._parts) < FEWEST_REGRESSED:
            return []
        unknowns, data, drawn = map(np.concatenate, zip(*self._parts, strict=True))
        seen = ~np.isnan(data[..., :MOST_PREDICTED])
        unknowns, data = _standardised(unknowns), _standardised(data)
        predicted = _best_fit(data, self._data.averages, unknowns[:, 0], job)
        forward = np.where(drawn[:, None], unknowns - predicted, 0)
        data = data[..., :MOST_PREDICTED]
        predicted = _best_fit(unknowns, self._unknowns.averages, data[:, 0], job)
        errors = np.dstack([forward, np.where(seen, data - predicted, 0)])
        losses = np.where(np.abs(errors) > ROUNDING, errors**2, 0)
        losses /= np.maximum(losses.mean((0, 1)), ROUNDING**2)

        pools = Subjects.of(self._unknowns.labels, self._unknowns.families).pools
        fitted = [f"fit to {label}" for label in self._data.labels[:MOST_PREDICTED]]
        subjects = Subjects(self._unknowns.labels + fitted, pools)
        losses = subjects.totals(losses.reshape(-1, losses.shape[2])).reshape(*losses.shape[:2], -1)
        # The first weighs most the rows with most to learn, and the second weighs all alike.
        scaled = losses / np.maximum(losses.mean(1, keepdims=True), 1e-300)
        factor, found, p_values = 1 + 2 * excess_variance(tolerance), [], []
        for each in losses, scaled:
            job.check()
            truth, draws = each[:, 0].sum(0), each[:, 1:].mean(1).sum(0)
            found.append(np.sqrt((draws + 1e-12) / (truth + 1e-12)))
            # Two rows that predict each other share one error, so the evidence counts by half.
            p_values.append(np.sqrt(chance_of_less(each, factor * truth)))
        ratios, allowed = np.array(found), np.sqrt(factor) - 1
        return [
            Finding.worst(
                "regression", subjects.names, STATISTICS, ratios, 1, allowed, np.array(p_values)
            )
        ]


def _standardised(values: Array) -> Array:
    """By the truth's mean and sd. Gaps become zero, and so does what never varies."""
    seen = ~np.isnan(values[:, 0])
    counts = np.maximum(seen.sum(0), 1)
    centre = np.nansum(values[:, 0], 0) / counts
    values = np.nan_to_num(values - centre)
    spread = np.sqrt((values[:, 0] ** 2).sum(0) / counts)
    varies = spread > 1e-12 * np.abs(centre) + 1e-150
    return (values / np.where(varies, spread, np.inf)).clip(-FARTHEST, FARTHEST)


def _best_fit(inputs: Array, averages: int, outputs: Array, job: Job) -> Array:
    """(rows, points, outputs), each from the regression that does best on the other rows.

    The averages get regressions of their own, since many elements would drown them.
    """
    best = np.zeros((*inputs.shape[:2], outputs.shape[1]))
    least = np.full(outputs.shape, np.inf)
    for width in sorted({averages, inputs.shape[2]} - {0}):
        for predicted in _left_out(inputs[..., :width], outputs):
            job.check()
            errors = (predicted[:, 0] - outputs) ** 2
            others = errors.sum(0) - errors
            np.copyto(best, predicted, where=(others < least)[:, None])
            least = np.minimum(others, least)
    return best


def _left_out(inputs: Array, outputs: Array) -> Iterator[Array]:
    """For each penalty, the predictions at a row's points from a ridge fit to all other rows.

    The fit is to the first points. Those inputs and the outputs have a mean of zero.
    """
    rows, points, width = inputs.shape
    squares, axes = np.linalg.eigh(inputs[:, 0].T @ inputs[:, 0])
    turned = inputs.reshape(-1, width) @ axes
    by_row = turned.reshape(inputs.shape)
    products = by_row[:, 0].T @ outputs
    for penalty in PENALTIES:
        inverse = 1 / (squares + penalty * rows)
        predicted = (turned @ (inverse[:, None] * products)).reshape(rows, points, -1)
        leverage = 1 / rows + by_row @ (inverse * by_row[:, 0])[..., None]
        residuals = (outputs - predicted[:, 0]) / (1 - leverage[:, 0])
        yield predicted - leverage * residuals[:, None]
