"""What a model keeps of its design's examples: enough to notice a design that is unlike them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from foerster_async.model.names import Name, label, parts
from foerster_async.model.supports import Array
from foerster_async.runtime.records import require

Floats = tuple[float, ...]
Span = tuple[Floats, Floats]
"""The least and the greatest that a statistic is in any example, for each column or pair."""
SiteShapes = Sequence[tuple[Name, tuple[int, ...]]]
"""The name of each site in a table, with the shape of one of its values."""

# How far simulated designs reach beyond the examples. Chance adds `STANDARD_ERRORS` to each.
RANGE_MARGIN = 0.5  # of the examples' range
MEAN_MARGIN = 0.6  # standard deviations
LOG_SD_MARGIN = 0.45
FISHER_Z_MARGIN = 0.4
STANDARD_ERRORS = 4
MOST_CORRELATED = 64
"""Of more columns than this, the correlations are not kept."""
_REPAIR = (
    "The network was not trained on designs like this one. Ask for an exact answer, or add this "
    "design to compile(design=...) and train again."
)


@dataclass(frozen=True)
class PlateStatistics:
    """Of the numeric `given` sites of one plate, with a column for each of their elements."""

    names: tuple[Name, ...]
    depth: int
    """The number of plates that they lie in."""
    values: Span
    trends: tuple[bool, ...]
    """The columns of a scan that only rise or fall. Their `values` are of their increments."""
    mean: Span | None = None
    """It and the rest are there only for exchangeable members."""
    sd: Span | None = None
    correlation: Span | None = None
    thinnest: float = 0.0
    """The least standard deviation in any direction, once the columns are standardised."""
    kurtosis: Floats = ()
    clustering: Floats = ()
    """The share of each column's variance that lies between groups."""

    @classmethod
    def of(
        cls, names: Sequence[Name], table: Array, exists: Array, trends: Array, exchangeable: bool
    ) -> "PlateStatistics":
        """`table` is (examples, *lengths, columns), and `exists` marks its members."""
        least, most = _extremes(table, exists, trends)
        span = _numbers(least), _numbers(most)
        common = tuple(names), exists.ndim - 1, span, tuple(trends.tolist())
        if not exchangeable:
            return cls(*common)
        examples = [one[members] for one, members in zip(table, exists, strict=True)]
        scores = _standardised(table[exists])
        few = table.shape[-1] <= MOST_CORRELATED
        return cls(
            *common,
            _span([one.mean(0) for one in examples]),
            _span([one.std(0) for one in examples]),
            _span([_correlations(one) for one in examples]) if few else None,
            min(_thinnest(one)[0] for one in examples) if few else 0.0,
            _numbers(np.maximum((scores**4).mean(0), 1)),
            _numbers(_clustering(scores, exists)),
        )

    def differences(self, values: Mapping[Name, Array], exists: Array) -> Iterator[str]:
        table = as_table([values[name] for name in self.names], exists.shape)
        shapes = [(name, values[name].shape[self.depth :]) for name in self.names]
        yield from self._outside(table, exists, shapes)
        if self.mean and self.sd:
            members = table[exists]
            per_group = len(members) / np.count_nonzero(exists.reshape(len(exists), -1).any(1))
            counts = len(members) / (1 + (per_group - 1) * np.array(self.clustering))
            yield from self._moments(members, counts, np.array([self.mean, self.sd]), shapes)
            if self.correlation:
                yield from self._related(members, counts, np.array(self.correlation), shapes)

    def _outside(self, table: Array, exists: Array, shapes: SiteShapes) -> Iterator[str]:
        low, high = np.array(self.values)
        least, most = _extremes(table, exists, np.array(self.trends))
        margin = RANGE_MARGIN * (high - low) + 1e-6 * np.maximum(abs(low), abs(high))
        for column in np.flatnonzero((least < low - margin) | (most > high + margin))[:1]:
            moves = "changes in a step by" if self.trends[column] else "runs from"
            yield (
                f"{_heading(shapes, column)} {moves} {least[column]:.4g} to {most[column]:.4g}, "
                f"against {low[column]:.4g} to {high[column]:.4g} in the examples"
            )

    def _moments(
        self, members: Array, counts: Array, spans: Array, shapes: SiteShapes
    ) -> Iterator[str]:
        (low, high), (narrow, wide) = spans
        mean, sd, kurtosis = members.mean(0), members.std(0), np.array(self.kurtosis)
        varies = wide > 1e-6 * np.maximum(abs(low), abs(high))
        margin = wide * (MEAN_MARGIN + STANDARD_ERRORS * np.sqrt(1 / counts + kurtosis / counts**2))
        factor = np.exp(LOG_SD_MARGIN + STANDARD_ERRORS * np.sqrt((kurtosis - 1) / (4 * counts)))
        enough = counts >= 4 * (kurtosis + 2)  # a small sample may well lack a rare value
        for what, found, typical, differs in [
            ("mean", mean, (low + high) / 2, (mean < low - margin) | (mean > high + margin)),
            ("sd", sd, wide, enough & ((sd < narrow / factor) | (sd > wide * factor))),
        ]:
            for column in np.flatnonzero(differs & varies)[:1]:
                yield (
                    f"the {what} of {_heading(shapes, column)} is {found[column]:.4g}, against "
                    f"{typical[column]:.4g} in the examples"
                )

    def _related(
        self, members: Array, counts: Array, span: Array, shapes: SiteShapes
    ) -> Iterator[str]:
        first, second = np.triu_indices(members.shape[1], 1)
        found, sd, kurtosis = _correlations(members), members.std(0), np.array(self.kurtosis)
        usable = (sd > 0) & (counts >= 2 * (kurtosis + 2))
        pairs = np.minimum(counts[first], counts[second])
        margin = FISHER_Z_MARGIN + STANDARD_ERRORS / np.sqrt(np.maximum(pairs - 3, 1))
        z, low, high = (np.arctanh(each.clip(-0.999, 0.999)) for each in (found, *span))
        excess = (np.maximum(low - z, z - high) - margin) * (usable[first] & usable[second])
        if excess.size and excess[pair := int(excess.argmax())] > 0:
            yield (
                f"{_heading(shapes, first[pair])} and {_heading(shapes, second[pair])} "
                f"correlate at {found[pair]:.2f}, against {span[:, pair].mean():.2f} in the "
                "examples"
            )
        elif usable.sum() > 2:
            # By chance alone, the thinnest direction of a sample shrinks by this factor.
            chance = 1 - math.sqrt(usable.sum() / counts[usable].min())
            thinnest, direction = _thinnest(members[:, usable])
            if thinnest < self.thinnest * chance / STANDARD_ERRORS - 1e-6:
                involved = np.flatnonzero(usable)[np.abs(direction) > np.abs(direction).max() / 4]
                listed = ", ".join(_heading(shapes, column) for column in involved[:6])
                yield f"{listed} are nearly collinear, and in the examples they are not"


@dataclass(frozen=True)
class DesignSummary:
    """Ranges and moments only, so that a saved model does not hold the lines of a table."""

    statistics: tuple[PlateStatistics, ...]
    sorted_plates: tuple[Name, ...]
    """The repeats whose simulated members are in the order of one of their `given` sites."""

    def warnings(self, values: Mapping[Name, Array], exists: Mapping[Name, Array]) -> list[str]:
        """Sentences on how one observation's design differs from the examples; none if it is alike.

        Args:
            values: The value of each `given` site, with no axis of rows.
            exists: For each site in a plate, which of its members or elements exist.
        """
        found: list[str] = []
        for each in self.statistics:
            own = {name: np.asarray(values[name]) for name in each.names}
            mask = np.asarray(exists.get(each.names[0], True))
            members = mask.any(tuple(range(each.depth, mask.ndim)))
            lengths = own[each.names[0]].shape[: each.depth]
            found += each.differences(own, np.broadcast_to(members, lengths))
        return (
            [f"The design is unlike its examples: {'; '.join(found)}. {_REPAIR}"] if found else []
        )

    def check(self, shapes: Mapping[Name, tuple[int, ...]]) -> None:
        """Raise a ValueError unless a stored summary fits the `given` sites, of these shapes."""
        for each in self.statistics:
            width = sum(math.prod(shapes[name][each.depth :]) for name in each.names)
            columns = [*each.values, each.trends, *(each.mean or ()), *(each.sd or ())]
            columns += [each.kurtosis, each.clustering] if each.mean else []
            require(each.names and {len(column) for column in columns} == {width}, "design")
            require({len(r) for r in each.correlation or ()} <= {math.comb(width, 2)}, "design")


def as_table(columns: Sequence[Array], leading: tuple[int, ...]) -> Array:
    """The elements of several sites side by side, after their `leading` axes."""
    return np.concatenate([np.asarray(c, float).reshape(*leading, -1) for c in columns], -1)


def _heading(shapes: SiteShapes, column: int) -> str:
    for name, shape in shapes:
        if column < math.prod(shape):
            return label(
                (*parts(name), *map(int, np.unravel_index(column, shape) if shape else ()))
            )
        column -= math.prod(shape)
    raise IndexError(column)


def _extremes(table: Array, exists: Array, trends: Array) -> tuple[Array, Array]:
    least, most = table[exists].min(0), table[exists].max(0)
    if trends.any():
        steps = np.diff(table, axis=-2)[exists[..., 1:]]
        least = np.where(trends, steps.min(0, initial=np.inf), least)
        most = np.where(trends, steps.max(0, initial=-np.inf), most)
    return least, most


def _numbers(array: Array) -> Floats:
    return tuple(array.tolist())


def _span(by_example: Sequence[Array]) -> Span:
    return _numbers(np.min(by_example, 0)), _numbers(np.max(by_example, 0))


def _standardised(members: Array) -> Array:
    """Zero in a constant column."""
    varies = np.ptp(members, 0) > 0
    return varies * (members - members.mean(0)) / np.where(varies, members.std(0), 1)


def _correlations(members: Array) -> Array:
    scores = _standardised(members)
    return (scores.T @ scores / len(scores))[np.triu_indices(scores.shape[1], 1)]


def _thinnest(members: Array) -> tuple[float, Array]:
    """The least standard deviation of the standardised columns that vary, and its direction."""
    scores = _standardised(members)
    variances, directions = np.linalg.eigh(
        scores.T @ scores / len(scores) + np.diag(~scores.any(0))
    )
    return math.sqrt(max(variances[0], 0)), directions[:, 0]


def _clustering(scores: Array, exists: Array) -> Array:
    """The correlation between two members of one innermost group."""
    counts = exists.sum(-1)[exists.any(-1)]
    if exists.ndim < 3 or counts.max() < 2:
        return np.zeros(scores.shape[1])
    sums = np.add.reduceat(scores, np.cumsum(counts) - counts)
    pairs = np.square(sums).sum(0) - np.square(scores).sum(0)
    return (pairs / (counts * (counts - 1)).sum()).clip(0, 1)
