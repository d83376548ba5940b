"""Summary statistics of data sets, chosen by looking at simulations.

Every array is summarised without regard to its order, by moments. Statistics of the order are added
only where the simulations show one, so exchangeable data give the same answer however they are
sorted. Covariates are never read: they are the same in every simulation, so their effects show up
as principal components of the simulated data.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array

MOST_STATISTICS, MOST_COMPONENTS = 128, 16
FEW_VALUES = 8
"""An array of at most this many values is also kept as it is."""
LAGS = (1, 2, 3)
CLEAR = 4.0
"""A difference of this many standard errors is taken to be real."""
CHUNK_VALUES, COMPONENT_ROWS, LARGEST = 2**16, 768, 1e30

Arrays = Mapping[str, Array]
"""Data sets by the label of each array: floats of (rows, ...), with NaN where there is no value."""
Statistics = Iterator[tuple[str, Array]]


@dataclass(frozen=True)
class _Plan:
    """How one array is summarised."""

    centre: float
    scale: float
    """Of the observed values."""
    binary: bool
    """Its values are 0 and 1, so its mean fixes all its moments."""
    has_zeros: bool
    positive: bool
    components: Array
    spread_components: Array
    """Orthonormal patterns, (values, patterns), of the values and of the sizes of the residuals."""
    lagged: bool


class Summaries:
    """Maps data sets to (rows, statistics). The observed data map to zero, in robust units."""

    def __init__(
        self,
        observed: Arrays,
        simulated: list[Arrays],
        rng: np.random.Generator,
        check: Callable[[], None],
    ) -> None:
        """`observed` has one row, and `simulated` has the simulations of each model."""
        self._check, self._plans = check, dict[str, _Plan]()
        for name, values in observed.items():
            check()
            self._plans[name] = _plan(values, [each[name] for each in simulated], rng)
        self._step = max(CHUNK_VALUES // sum(values.size for values in observed.values()), 1)
        own = dict(self._statistics(observed))
        self._origin = np.concatenate(list(own.values()))
        each_model = [self._raw(each) for each in simulated]
        pooled = np.concatenate(each_model)
        least = np.min([_spread(each) for each in each_model], 0)
        spread = np.maximum(least, _spread(pooled) / 10)
        tiny = 1e-9 * (1 + np.abs(self._origin))
        informative = (spread > tiny) | (np.abs(pooled[0] - self._origin) > tiny)
        self._kept = np.flatnonzero(informative)[:MOST_STATISTICS]
        self._unit = np.maximum(spread, tiny)
        self.labels = [list(own)[position] for position in self._kept]

    def __call__(self, data: Arrays) -> Array:
        scores = ((self._raw(data) - self._origin) / self._unit)[:, self._kept]
        return 4 * np.arcsinh(scores / 4)  # so that no heavy tail dominates a regression

    def _raw(self, data: Arrays) -> Array:
        rows = len(next(iter(data.values())))
        chunks = (
            {name: values[start : start + self._step] for name, values in data.items()}
            for start in range(0, rows, self._step)
        )
        found = [np.column_stack([s for _, s in self._statistics(chunk)]) for chunk in chunks]
        return np.nan_to_num(np.concatenate(found)).clip(-LARGEST, LARGEST)

    def _statistics(self, data: Arrays) -> Statistics:
        self._check()
        scores = {}
        for name, plan in self._plans.items():
            values = ((data[name] - plan.centre) / plan.scale).clip(-LARGEST, LARGEST)
            flat = values.reshape(len(values), -1)
            if flat.shape[1] > 1:
                yield from _of_array(name, values, sample := _Sample(flat), plan)
                scores[name] = sample.scores
            if flat.shape[1] <= FEW_VALUES:
                yield from ((f"{name}, value {i}", np.nan_to_num(v)) for i, v in enumerate(flat.T))
            raw = data[name].reshape(len(values), -1)
            if plan.has_zeros:
                yield f"the share of zeros in {name}", (raw == 0).mean(1)
            if plan.positive:
                logs = np.log(np.fmax(raw, 1e-300), np.zeros(raw.shape), where=raw == raw)
                yield f"the mean log of {name}", logs.mean(1)
        pairs = itertools.combinations(scores, 2)
        for one, other in itertools.islice(pairs, MOST_STATISTICS):
            if scores[one].shape == scores[other].shape:
                yield f"the correlation of {one} and {other}", (scores[one] * scores[other]).mean(1)


def _spread(values: Array) -> Array:
    """Of each column, with no regard for outliers unless nothing else varies."""
    low, high = np.quantile(values, [0.16, 0.84], 0)
    return np.where(high > low, (high - low) / 2, values.std(0))


class _Sample:
    """Rows of values with NaN for gaps. `scores` are standardised in each row, and 0 at gaps."""

    def __init__(self, values: Array) -> None:
        self.present = ~np.isnan(values)
        self.count = self.present.sum(1)
        values = values if self.present.all() else np.where(self.present, values, 0)
        self.mean = self.average(values)
        centred = (values - self.mean[:, None]) * self.present
        self.sd = np.sqrt(self.average(centred * centred))
        varies = self.sd > 1e-12 * np.abs(self.mean)
        self.scores = (centred / np.where(varies, self.sd, np.inf)[:, None]).astype(np.float32)

    def average(self, values: Array) -> Array:
        """Of values that are zero at the gaps."""
        return values.sum(1) / np.maximum(self.count, 1)

    def moments(self, name: str) -> Statistics:
        scores = self.scores
        yield f"the mean of {name}", self.mean
        yield f"the spread of {name}", np.arcsinh(100 * self.sd)  # a log that allows zero
        if scores.shape[1] > 3:
            yield f"the skewness of {name}", np.arcsinh(self.average(scores * scores * scores))
            yield f"the weight of the tails of {name}", self.average(np.abs(scores))
            yield f"the largest value of {name}", np.arcsinh(scores.max(1))
            yield f"the smallest value of {name}", np.arcsinh(scores.min(1))
            yield f"the bimodality of {name}", self.average(np.cos(2 * scores) - 1)
            yield f"the asymmetry of {name}", self.average(np.sin(2 * scores))

    def residuals(self, components: Array) -> "_Sample":
        if not components.size:
            return self
        left = (self.scores - self.scores @ components @ components.T) * self.sd[:, None]
        return _Sample(np.where(self.present, left, np.nan))

    def sizes(self) -> Array:
        """Of the scores, less their mean."""
        sizes = np.abs(self.scores)
        return (sizes - self.average(sizes)[:, None]) * self.present


def _of_array(name: str, values: Array, sample: _Sample, plan: _Plan) -> Statistics:
    yield f"the length of {name}", np.arcsinh(sample.count)
    yield from itertools.islice(sample.moments(name), 1 if plan.binary else None)
    for number, size in enumerate((sample.scores @ plan.components).T, 1):
        yield f"pattern {number} of {name}", size * sample.sd
    residuals = sample.residuals(plan.components)
    if residuals is not sample:
        yield from itertools.islice(_autocorrelations(name, sample), len(LAGS))
        yield from itertools.islice(residuals.moments(f"the residuals of {name}"), 1, None)
    if plan.spread_components.size:
        for number, size in enumerate((residuals.sizes() @ plan.spread_components).T, 1):
            yield f"pattern {number} in the spread of {name}", size
    if plan.lagged:
        yield from _autocorrelations(
            name if residuals is sample else f"the residuals of {name}", residuals
        )
    for axes in range(2, values.ndim):  # the leading axes of a nested array are groups
        groups = _Sample(values.reshape(-1, int(np.prod(values.shape[axes:]))))
        for what, each, fewest in ("means", groups.mean, 1), ("spreads", groups.sd, 2):
            across = _Sample(
                np.where(groups.count >= fewest, each, np.nan).reshape(len(values), -1)
            )
            moments = across.moments(f"the {what} of {name} by group at level {axes - 1}")
            yield from itertools.islice(moments, 4)


def _autocorrelations(name: str, sample: _Sample) -> Statistics:
    for what, series in (name, sample.scores), (f"the sizes of {name}", sample.sizes()):
        for lag in LAGS:
            products = series[:, lag:] * series[:, :-lag]
            yield f"the autocorrelation of {what} at lag {lag}", sample.average(products)


def _plan(observed: Array, simulated: list[Array], rng: np.random.Generator) -> _Plan:
    seen = observed[~np.isnan(observed)]
    centre = float(np.median(seen)) if seen.size else 0.0
    scale = (float(np.abs(seen - centre).mean()) if seen.size else 0.0) or abs(centre) or 1.0
    some = [each[: COMPONENT_ROWS // len(simulated)] for each in simulated]
    values = np.concatenate(some).reshape(-1, observed.size)
    binary = all(np.isin(each[each == each], (0, 1)).all() for each in (seen, values))
    has_zeros = bool((seen == 0).any() or (values == 0).any()) and not binary
    positive = bool((seen > 0).all()) and not (values <= 0).any()
    components = spread_components = np.zeros((observed.size, 0), np.float32)
    lagged = False
    if observed.size > FEW_VALUES:
        sample = _Sample(((values - centre) / scale).clip(-LARGEST, LARGEST))
        components = _components(sample.scores, sample.present, rng)
        residuals = sample.residuals(components)
        spread_components = _components(residuals.sizes(), sample.present, rng)
        in_order = np.where(sample.present, residuals.scores, np.nan)
        first, second = (
            np.column_stack([s for _, s in _autocorrelations("", _Sample(each))])[:, None]
            for each in (in_order, _shuffled(in_order, sample.present, rng))
        )
        lagged = differ(first, second)
    return _Plan(centre, scale, binary, has_zeros, positive, components, spread_components, lagged)


def _shuffled(values: Array, present: Array, rng: np.random.Generator) -> Array:
    """Each row's values in another order, with its gaps where they were."""
    shuffled = values.copy()
    if (present == present[0]).all():  # only lists differ in their gaps, and sorting is slow
        shuffled[:, present[0]] = rng.permuted(values[:, present[0]], axis=1)
        return shuffled
    anyhow = np.argsort(rng.random(values.shape) - present, 1)
    places = np.argsort(~present, 1, kind="stable")
    np.put_along_axis(shuffled, places, np.take_along_axis(values, anyhow, 1), 1)
    return shuffled


def _components(values: Array, present: Array, rng: np.random.Generator) -> Array:
    """The principal components that stand above those of shuffled rows (parallel analysis)."""

    def leading(rows: Array, count: int) -> tuple[Array, Array]:
        gram = rows @ rows.T if len(rows) < rows.shape[1] else rows.T @ rows
        wanted = max(len(gram) - count, 0), len(gram) - 1
        return scipy.linalg.eigh(gram, subset_by_index=wanted, check_finite=False)

    variances, axes = leading(values, MOST_COMPONENTS)
    noise = leading(_shuffled(values, present, rng), 1)[0][-1]
    kept = np.flatnonzero(variances > 1.15 * noise + 1e-6)[::-1]
    if len(values) < values.shape[1]:
        return values.T @ axes[:, kept] / np.sqrt(variances[kept])
    return axes[:, kept]


def differ(first: Array, second: Array, allowed: float = 0.0) -> bool:
    """Whether some statistic clearly has another mean or spread in one sample than in the other.

    Each is (blocks, rows, statistics). Blocks are paired, and independent of one another. A
    difference of up to `allowed` sds does not count.
    """
    centre, slack = first.mean((0, 1)), allowed * first.std((0, 1)) + 1e-6
    for view in np.positive, np.abs:
        gaps = view(first - centre).mean(1) - view(second - centre).mean(1)
        if (np.abs(gaps.mean(0)) > CLEAR * gaps.std(0) / np.sqrt(len(gaps)) + slack).any():
            return True
    return False
