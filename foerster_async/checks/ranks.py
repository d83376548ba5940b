"""Where true values fall among draws, and the tests of that.

If the draws are exact, the truth is one more of them. Then its rank in any statistic that treats
them all alike is uniform, whatever was observed. Rows are independent and the elements of one row
are not, so a test that pools elements takes its spread from the rows' own averages.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.checks.verdict import Finding, beyond
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job

QUANTILES = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
INTERVALS = np.array([0.5, 0.8, 0.95])
ALL_PAIRS = 8
"""Up to so many elements, every pair of them is tested."""
TARP_ELEMENTS = 4
"""In many dimensions, distances would magnify errors that are within the tolerance."""
REGRESSION_ROWS, FEWEST_REGRESSED, RIDGE = 2000, 20, 1.0
HISTOGRAMS, BINS = 8, 20
ROUNDING = 4e-15
"""A draw that differs from the truth by less than this share of it is a tie."""


def pairs_among(count: int) -> list[tuple[int, int]]:
    """All pairs of a few elements, and of many only the neighbours."""
    if count <= ALL_PAIRS:
        return list(itertools.combinations(range(count), 2))
    return list(itertools.pairwise(range(count)))


@dataclass(frozen=True)
class Subjects:
    """What is tested: each element alone, and the elements of each name pooled."""

    labels: Sequence[str]
    pools: Sequence[tuple[str, Array]]

    @classmethod
    def of(cls, labels: Sequence[str], families: Sequence[str]) -> "Subjects":
        members: dict[str, list[int]] = {}
        for position, family in enumerate(families):
            members.setdefault(family, []).append(position)
        pools = [(f"all of {name}", np.array(m)) for name, m in members.items() if len(m) > 1]
        if len(members) > 1:
            pools.append(("everything", np.arange(len(labels))))
        return cls(labels, pools)

    @property
    def names(self) -> list[str]:
        return [*self.labels, *(name for name, _ in self.pools)]

    def totals(self, values: Array) -> Array:
        """(rows, subjects) from (rows, elements)."""
        return np.column_stack([values, *(values[:, pool].sum(1) for _, pool in self.pools)])


class Ranks:
    """Collects ranks in (0, 1), a chunk of rows at a time. NaN marks what was not drawn."""

    def __init__(self, labels: Sequence[str], families: Sequence[str]) -> None:
        pairs = pairs_among(len(labels))
        self._pairs = np.array(pairs, int).reshape(-1, 2).T
        self._elements = Subjects.of(labels, families)
        self._contrasts = Subjects.of(
            *(
                [f"{n[i]} {sign} {n[j]}" for sign in "+-" for i, j in pairs]
                for n in (labels, families)
            )
        )
        self._parts: list[tuple[Array, Array, Array]] = []

    def add(self, truth: Array, draws: Array, drawn: Array, rng: np.random.Generator) -> None:
        """`truth` and `drawn` are (rows, elements), and `draws` is (rows, draws, elements)."""
        truth = truth[:, None]
        same = np.abs(draws - truth) <= ROUNDING * np.abs(truth)
        values = np.concatenate([truth, np.where(same, truth, draws)], 1)
        values = np.where(drawn[:, None], values, 0)
        scaled = values - np.median(values, 1, keepdims=True)
        spread = np.abs(scaled).mean(1, keepdims=True)
        scaled /= np.where(spread > 0, spread, 1)
        left, right = (scaled[..., side] for side in self._pairs)
        contrasts = np.concatenate([left + right, left - right], -1)
        both = np.tile(drawn[:, self._pairs].all(1), 2)
        self._parts.append(
            (
                _rank(values, drawn, rng),
                _rank(contrasts, both, rng),
                _rank(_distances(scaled, drawn, rng), drawn.sum(1, keepdims=True) > 0, rng),
            )
        )

    def findings(self, features: Array, tolerance: float, job: Job) -> list[Finding]:
        """`features`, (rows, any), is what the draws were given, with NaN for gaps."""
        alone, contrasts, joint = map(np.concatenate, zip(*self._parts, strict=True))
        elements, everything = self._elements, Subjects(["a few elements at a time"], [])
        found = [
            _shares("ranks", alone, elements, False, tolerance, job),
            _shares("coverage", alone, elements, True, tolerance, job),
            _shares("tarp", joint, everything, False, tolerance, job),
            _shares("pairs", contrasts, self._contrasts, True, tolerance, job),
            _dependence(
                alone[:REGRESSION_ROWS], features[:REGRESSION_ROWS], elements, tolerance, job
            ),
        ]
        if found[0] is not None:
            found[0] = dataclasses.replace(found[0], histograms=_histograms(alone, elements.labels))
        return [finding for finding in found if finding is not None]


def _histograms(ranks: Array, labels: Sequence[str]) -> dict[str, list[int]]:
    """Of the few elements whose ranks are furthest from uniform, by the Kolmogorov statistic."""
    counts = np.array([np.histogram(column, BINS, (0, 1))[0] for column in ranks.T])
    totals = counts.sum(1, keepdims=True)
    excess = np.abs(counts.cumsum(1) - totals * np.arange(1, BINS + 1) / BINS)
    scores = np.where(totals >= totals.max() / 10, excess / np.sqrt(totals.clip(1)), -1).max(1)
    worst = np.argsort(-scores)[:HISTOGRAMS]
    return {labels[i]: counts[i].tolist() for i in np.sort(worst[scores[worst] >= 0])}


def _rank(values: Array, drawn: Array, rng: np.random.Generator) -> Array:
    """Of the first of `values`, (rows, all, any). Ties are broken at random."""
    below, ties = (values < values[:, :1]).sum(1), (values == values[:, :1]).sum(1)
    return np.where(drawn, (below + ties * rng.random(below.shape)) / values.shape[1], np.nan)


def _distances(scaled: Array, drawn: Array, rng: np.random.Generator) -> Array:
    """To a random point, as in TARP (Lemos and others, 2023), over a few elements of each row."""
    chosen = np.argsort(rng.random(drawn.shape) - drawn, 1)[:, None, :TARP_ELEMENTS]
    point = rng.standard_normal(chosen.shape)
    return ((np.take_along_axis(scaled, chosen, 2) - point) ** 2).sum(2, keepdims=True)


def _shares(
    check: str, ranks: Array, subjects: Subjects, central: bool, tolerance: float, job: Job
) -> Finding | None:
    """How often the truth is below each quantile, or inside each central interval."""
    counts = subjects.totals(~np.isnan(ranks))
    if not counts.any():
        return None
    expected, rows = (INTERVALS if central else QUANTILES)[:, None], np.count_nonzero(counts, 0)
    allowed = tolerance * np.sqrt(expected * (1 - expected))
    found, spread = np.empty((2, len(expected), len(rows)))
    for position, share in enumerate(expected):
        job.check()
        hits = subjects.totals((np.abs(2 * ranks - 1) if central else ranks) < share)
        averages = hits / np.maximum(counts, 1)
        found[position] = np.where(rows > 0, averages.sum(0) / np.maximum(rows, 1), share)
        spread[position] = ((averages - found[position]) ** 2 * (counts > 0)).sum(0)
    # An exact binomial test, on the number of independent elements that would vary as much.
    with np.errstate(divide="ignore", invalid="ignore"):
        size = np.where(spread > 1e-12, rows * (rows - 1) * found * (1 - found) / spread, rows)
    size = np.clip(size, rows, np.minimum(counts.sum(0), rows**2))
    hits, misses = found * size, (1 - found) * size
    too_many = scipy.special.betainc(hits + 1e-9, misses + 1, np.minimum(expected + allowed, 1))
    too_few = scipy.special.betainc(misses + 1e-9, hits + 1, np.minimum(1 - expected + allowed, 1))
    words = "share inside the central {:.0%}" if central else "share below the {:.0%} quantile"
    statistics = [words.format(share) for share in expected[:, 0]]
    p_values = np.minimum(2 * np.minimum(too_many, too_few), 1)
    return Finding.worst(check, subjects.names, statistics, found, expected, allowed, p_values)


def _dependence(
    ranks: Array, features: Array, subjects: Subjects, tolerance: float, job: Job
) -> Finding | None:
    """Whether what was observed predicts the ranks, which it cannot if the draws used it fully.

    Each row's rank is predicted from earlier rows alone. So under exact draws the products of
    predictions and ranks have mean zero, however flexible the fit is.
    """
    signed = _normal_scores(features, job)
    if not signed.any():
        return None
    both = [part - part.mean(0) for part in (signed, np.abs(signed))]
    factor = np.linalg.cholesky(_kernel(*both) + RIDGE * np.eye(len(ranks)))
    drawn, half, tests = ~np.isnan(ranks), len(ranks) // 2, {}
    for what, uniform in ("rank", ranks), ("rank's extremity", np.abs(2 * ranks - 1)):
        job.check()
        scores = np.where(drawn, uniform - 0.5, 0)
        # Kernel ridge regression: the Cholesky factor gives every row's prediction at once.
        surprises = scipy.linalg.solve_triangular(factor, scores, lower=True)
        smooth = scores - np.diag(factor)[:, None] * surprises
        single = _from_best_feature(np.hstack(both), scores, half, job)
        for how, predicted, rows in (
            ("all", smooth, slice(None)),
            ("one", single, slice(half, None)),
        ):
            name = f"correlation of the {what} with a prediction from {how} of the data"
            tests[name] = _correlation(predicted[rows], scores[rows], drawn[rows], subjects)
    found, errors, counts = map(np.array, zip(*tests.values(), strict=True))
    p_values = beyond(np.maximum(found, 0), tolerance, errors, counts - 1)
    p_values = np.where(counts >= FEWEST_REGRESSED, p_values, 1)
    return Finding.worst("data", subjects.names, list(tests), found, 0, tolerance, p_values)


def _correlation(
    predicted: Array, scores: Array, drawn: Array, subjects: Subjects
) -> tuple[Array, Array, Array]:
    """For each subject: the correlation, its standard error and the number of rows."""
    products = subjects.totals(predicted * scores)
    squares = (subjects.totals((drawn * part) ** 2).sum(0) for part in (predicted, scores))
    size = np.maximum(np.sqrt(math.prod(squares)), 1e-12)
    rows = np.count_nonzero(subjects.totals(drawn), 0)
    return products.sum(0) / size, np.sqrt((products**2).sum(0)) / size, rows


def _from_best_feature(features: Array, scores: Array, rows: int, job: Job) -> Array:
    """Each column from the one feature that fits its first `rows` best. A kernel dilutes that."""
    features = features / np.maximum(np.linalg.norm(features, axis=0), 1e-12)
    predicted, step = np.empty(scores.shape), max(2**20 // features.shape[1], 1)
    for first in range(0, scores.shape[1], step):
        job.check()
        slopes = features[:rows].T @ scores[:rows, first : first + step]
        best = np.abs(slopes).argmax(0)
        predicted[:, first : first + step] = features[:, best] * slopes[best, range(len(best))]
    return predicted


def _normal_scores(features: Array, job: Job) -> Array:
    """So that units and tails do not matter. A gap scores zero."""
    scores = np.zeros(features.shape)
    for column, values in enumerate(features.T):
        job.check()
        seen = ~np.isnan(values)
        ordered = np.sort(values[seen])
        places = np.searchsorted(ordered, values[seen]) + np.searchsorted(
            ordered, values[seen], "right"
        )
        scores[seen, column] = scipy.special.ndtri(places / (2 * max(len(ordered), 1)))
    return scores


def _kernel(signed: Array, sizes: Array) -> Array:
    linear = _gram(signed)
    squares = np.diag(linear)[:, None] + np.diag(linear) - 2 * linear
    return (linear + _gram(sizes) + np.exp(-squares / 2) + np.exp(-4 * squares)) / 8


def _gram(features: Array) -> Array:
    gram = features @ features.T
    return gram / max(np.diag(gram).mean(), 1e-12)
