"""Finds a simulator's `given` sites by running it, and builds its design from their examples."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from foerster_async.compiler.design.rows import DesignLevel, DesignSampler, Placement
from foerster_async.compiler.design.summary import DesignSummary, PlateStatistics, as_table
from foerster_async.compiler.design.variation import Variation
from foerster_async.compiler.prober import Prober
from foerster_async.errors import InvalidValueError
from foerster_async.model.axes import Axes
from foerster_async.model.names import Name, starts_with
from foerster_async.model.supports import Array, Count, Finite, Real, Support, limits
from foerster_async.parsing import design as parsing

MOST_CODES = 64
"""Integers that the simulator needs as such are labels if they have no more values than this."""
SHORTEST_SORTED_VECTOR = 4
_WANTS_AN_INTEGER = (TypeError, IndexError)


class FoundDesign(NamedTuple):
    """A design, with what a model keeps of it, and the data that tell it from any other."""

    design: DesignSampler
    summary: DesignSummary
    data: Mapping[Name, Any]


class _Input(NamedTuple):
    """One `given` site."""

    plates: Axes
    examples: parsing.Examples
    support: Support


class _Draft:
    """Gives a run some of the examples, before it is known which `given` sites there are.

    Numbers are floats, however they were typed, except for those named in `integers`.
    """

    def __init__(self, examples: parsing.Design, declared: Mapping[Any, Support]) -> None:
        self.inputs: dict[Name, _Input] = {}
        self.whole: dict[Name, None] = {}
        """The sites whose examples are all whole numbers."""
        self.integers: Collection[Name] = ()
        self._examples = examples
        self._declared = declared

    def first_values(self, name: Name, plates: Axes, run: int) -> tuple[Support, Array]:
        """One real member, so that the values fit each other. In a scan it is the first step."""
        examples = self._examples.examples(name, plates)
        support = self._support(name, examples.values[examples.exists])
        self.inputs[name] = _Input(plates, examples, support)
        place: tuple[int, ...] = (run % len(examples.values),)
        for axis, counts in zip(plates, examples.counts, strict=True):
            place += (0 if axis.ordered else run % int(counts[place]),)
        member = examples.values[place[:-1]][place[-1] : place[-1] + 1]
        if isinstance(support, Finite):
            member = support.labels[support.codes(member)]
        return support, member.astype(support.dtype).reshape((1,) * len(plates) + support.shape)

    def _support(self, name: Name, values: Array) -> Support:
        shape, numeric = values.shape[1:], values.dtype.kind in "iuf"
        if numeric and not np.isfinite(values).all():
            raise InvalidValueError(f"{name!r} in design= has a value that is not finite.")
        for key, support in self._declared.items():
            if starts_with(name, key):
                if not (inside := support.with_shape(shape).contains(values)).all():
                    raise InvalidValueError(
                        f"{name!r} in design= has {values[~inside].tolist()[0]!r}, and schema= "
                        f"needs {support.describe()}. Correct one of them."
                    )
                return support.with_shape(shape)
        if values.dtype.kind == "b":
            return Finite([False, True], shape)
        if not numeric:
            return Finite(sorted(set(values.ravel().tolist()), key=str), shape)
        if (values == np.round(values)).all():
            self.whole[name] = None
            if name in self.integers:
                codes = np.unique(values).astype(int)
                many = len(codes) > MOST_CODES
                return Count(shape, signed=codes[0] < 0) if many else Finite(codes, shape)
        return Real(shape)


def find_design(prober: Prober, given: Any, declared: Mapping[Any, Support]) -> FoundDesign | None:
    """`given` is what was passed as `design=`, and `declared` as `schema=`.

    None if the simulator has no `given` site, so that one table serves a set of nested models.
    """
    draft = _Draft(parsing.Design(given), declared)

    def runs_with(integers: Collection[Name]) -> bool:
        draft.integers = integers
        return prober.runs_without(_WANTS_AN_INTEGER, draft.first_values)

    if not runs_with(()):  # some number is an index, or the length of a loop
        runs_with(draft.whole)
        needed = set(draft.whole)
        for name in list(draft.whole):
            needed = needed - {name} if runs_with(needed - {name}) else needed
        runs_with(needed)
    prober.raise_if_all_failed()
    return _built(draft.inputs) if draft.inputs else None


class _Table:
    """The examples of one level, while its columns are gathered."""

    def __init__(self, plates: Axes, parent: int | None, counts: Array) -> None:
        self.plates, self.parent, self.counts = plates, parent, counts
        self.numbers, self.limits = [np.zeros((counts.sum(), 0))], [np.zeros((2, 0))]
        self.labelled: list[bool] = []

    def add(self, numbers: Array, bounds: Array, labelled: bool) -> slice:
        """Gives the positions of the new columns."""
        self.numbers.append(numbers)
        self.limits.append(bounds)
        self.labelled += [labelled] * numbers.shape[1]
        return slice(len(self.labelled) - numbers.shape[1], len(self.labelled))

    def level(self) -> DesignLevel:
        ordered = bool(self.plates and self.plates[-1].ordered)
        columns = np.hstack(self.numbers), self.counts, np.hstack(self.limits)
        return DesignLevel(
            self.plates, self.parent, Variation(*columns, np.array(self.labelled, bool), ordered)
        )


def _built(inputs: Mapping[Name, _Input]) -> FoundDesign:
    sets = max(len(each.examples.values) for each in inputs.values())
    tables = [_Table((), None, np.array([sets]))]
    placements = {name: _placed(name, each, tables) for name, each in inputs.items()}
    levels = tuple(table.level() for table in tables)
    design = DesignSampler(
        levels,
        placements,
        {name: each.support for name, each in inputs.items()},
        {axis.name: axis.most for level in levels for axis in level.plates},
    )
    in_order = tuple(each.plates[-1].name for each in levels[1:] if each.variation.sorted)
    data = {
        name: (_as_numbers(each, each.examples.values[each.examples.exists]), each.examples.counts)
        for name, each in inputs.items()
    }
    return FoundDesign(design, DesignSummary(_statistics(inputs, design), in_order), data)


def _as_numbers(site: _Input, values: Array) -> Array:
    support = site.support
    return (support.codes(values) if isinstance(support, Finite) else values).astype(float)


def _placed(name: Name, site: _Input, tables: list[_Table]) -> Placement:
    """Add a site's elements to `tables`, each at the outermost level at which it varies."""
    examples, support, level = site.examples, site.support, 0
    for depth, counts in enumerate(examples.counts, 1):
        if (plates := site.plates[:depth]) not in (known := [table.plates for table in tables]):
            known.append(plates)
            tables.append(_Table(plates, level, counts[counts > 0]))
        if not np.array_equal(tables[known.index(plates)].counts, counts[counts > 0]):
            raise _misaligned(name)
        if tables[level].counts.sum() != np.count_nonzero(counts):
            raise _misaligned(name)
        level = known.index(plates)
    numbers = _as_numbers(site, examples.values[examples.exists])
    labelled, size = isinstance(support, Finite), math.prod(support.shape)
    is_long = numbers.ndim == 2 and size >= SHORTEST_SORTED_VECTOR and not labelled
    ascending = is_long and bool((np.diff(numbers) >= 0).all())
    members = int(tables[level].counts.sum())
    if len(numbers) not in (1, members):
        raise _misaligned(name)
    numbers = np.broadcast_to(numbers.reshape(-1, size), (members, size))
    ends = (-np.inf, np.inf) if labelled else limits(support)
    bounds = np.array([np.broadcast_to(end, support.shape).ravel() for end in ends])
    sources: list[tuple[int, Array | slice, slice]] = []
    elements, at = np.arange(size), level
    while len(elements):
        table = tables[at]
        firsts = numbers[np.cumsum(table.counts) - table.counts]
        outer = (numbers == np.repeat(firsts, table.counts, 0)).all(0)
        outer &= table.parent is not None and len(firsts) < len(numbers)
        own = elements[~outer]
        if len(own):
            columns = table.add(numbers[:, ~outer], bounds[:, own], labelled)
            sources.append((at, slice(None) if len(own) == size else own, columns))
        numbers, elements, at = firsts[:, outer], elements[outer], table.parent or 0
    return Placement(level, tuple(sources), ascending)


def _misaligned(name: Name) -> InvalidValueError:
    return InvalidValueError(
        f"design= has another number of values for {name!r} than for the given sites before it. "
        "Give each of them for every member of every example."
    )


def _statistics(
    inputs: Mapping[Name, _Input], design: DesignSampler
) -> tuple[PlateStatistics, ...]:
    by_level: dict[int, list[Name]] = {}
    for name, site in inputs.items():
        if site.support.dtype.kind in "biuf":
            by_level.setdefault(design.placements[name].level, []).append(name)
    found = []
    for position, names in by_level.items():
        level, trends = design.levels[position], []
        for name in names:
            own = np.zeros(math.prod(inputs[name].support.shape), bool)
            for source, elements, columns in design.placements[name].sources:
                own[elements] = source == position and level.variation.trends[columns]
            trends.append(own)
        examples = [inputs[name].examples for name in names]
        exists = max((each.exists for each in examples), key=len)
        values = [np.broadcast_to(e.values, (len(exists), *e.values.shape[1:])) for e in examples]
        exchangeable = bool(level.plates) and not any(axis.ordered for axis in level.plates)
        table = as_table(values, exists.shape)
        found.append(PlateStatistics.of(names, table, exists, np.concatenate(trends), exchangeable))
    return tuple(found)
