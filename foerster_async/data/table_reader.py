"""Reads what users hand in, one data set or many, into a `Table`."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.encoding import Memo, are_features, embed
from foerster_async.data.intervals import IntervalEnd
from foerster_async.data.members import Members, member_of
from foerster_async.data.tables import Table, row_words
from foerster_async.data.values import WRITE_NONE, as_array, as_labels, outside, padded_list, typed
from foerster_async.errors import InvalidValueError, OutsideSupport
from foerster_async.model.axes import Axes
from foerster_async.model.names import Name, parts
from foerster_async.model.supports import (
    Array,
    Embedding,
    Finite,
    Sequence,
    Shape,
    Support,
    limits,
)
from foerster_async.parsing.arrangement import Arrangement, Source, disagreement, scatter
from foerster_async.parsing.containers import Index, cells, is_gap, is_nan
from foerster_async.parsing.headings import Headings
from foerster_async.parsing.labels import Orders, given_twice
from foerster_async.parsing.long_tables import too_flat
from foerster_async.parsing.nesting import Columns, Flattener
from foerster_async.parsing.ragged import NAN, Ragged, TooFlat
from foerster_async.parsing.sites import Place, Sites
from foerster_async.runtime.jobs import Job

Read = tuple[Array, Array]
"""Values, and where they are present."""


class TableReader:
    """Reads one input. Derived names in it are listed in `derived`, and not read.

    Args:
        problem: Whose sites the input holds.
        nan: `"missing"` makes NaN a gap, and `"error"` refuses it.
        job: The call that reads, if it can be cancelled or can await an encoder.
        where: What errors call the input, such as "The observation".
        complete: The caller takes no gaps, so no error advises one.
        intervals: The caller honours `Table.bounds`. Otherwise `fa.between` is refused.
        ignored: Sites of other models, whose data are skipped.
        any_counts: Plates may have any number of members, as in a forecast.
        beside: An observation of one row, whose labels the headings of elements may use.
    """

    def __init__(
        self,
        problem: Problem,
        nan: str,
        job: Job | None,
        where: str,
        complete: bool = False,
        *,
        intervals: bool = False,
        ignored: Collection[Name] = (),
        any_counts: bool = False,
        beside: Table | None = None,
    ) -> None:
        if nan not in ("error", "missing"):
            raise InvalidValueError(f"nan must be 'error' or 'missing', not {nan!r}.")
        self.derived: list[Name] = []
        self._problem = problem
        self._nan = nan
        self._job = job
        self._complete = complete
        self._end = IntervalEnd("low") if intervals else None
        self._single = False
        self._index: Index = None
        self._orders = Orders()
        self._memo = Memo()
        self._sites = _sites_of(problem, any_counts)
        aliases = None if beside is None else Members(problem, beside).labelled_places()
        self._headings = Headings(self._sites, where, ignored, aliases)
        self._flattener = Flattener(self._sites, self._headings, self._orders)

    def one(self, observation: object) -> Table:
        """A mapping, a row of a DataFrame or a long table, as a table of one row."""
        self._single = True
        return self._read(self._flattener.one(observation))

    def many(self, table: object) -> Table:
        """A list of data sets, a mapping of columns or a DataFrame."""
        return self._read(self._flattener.many(table))

    def has_rows(self, given: object) -> bool:
        """Whether something that may be one set of values or many is many."""
        return self._flattener.has_rows(given)

    def _read(self, columns: Columns) -> Table:
        self._index, self._rows = columns.index, columns.rows
        flat, sources = self._by_kind(columns.by_place)
        self._arrangement = arranged = self._arranged(flat, sources)
        self._problem = self._problem.resized(arranged.lengths)
        read = self._assembled(flat, sources)
        self._table = table = Table(
            columns.rows,
            {},
            {},
            arranged.counts,
            columns.index,
            arranged.lengths,
            arranged.labels,
            unused=tuple(self._headings.unused),
        )
        if self._end is not None and self._end.names:
            self._end = IntervalEnd("high")
            for name, (highs, _) in self._assembled(flat, sources).items():
                read[name] = self._without_intervals(name, *read[name], highs)
        for name, (values, present) in read.items():
            table.values[name], table.present[name] = self._checked(name, values, present), present
        return table

    def _by_kind(
        self, by_place: Mapping[Place, Any]
    ) -> tuple[dict[Place, Any], dict[Place, Source]]:
        """The columns with a value for each row, and those that run along plates or repeat it."""
        flat, sources, problem = {}, {}, self._problem
        for place, column in by_place.items():
            name, axes = place[0], self._sites.axes(place)
            if problem.names.is_stem(name) and all(map(is_gap, column)):
                continue
            if (members := problem.names.members(name, ""))[0] not in problem.schema:
                self.derived += members
            elif axes or (problem.plates and type(column) is list and Ragged in map(type, column)):
                try:
                    sources[place] = Source(name, axes, Ragged.of(column, 1 + len(axes)))
                except TooFlat:
                    more = "" if self._single else " If each row is a trial, use fa.infer."
                    raise too_flat(name, axes, more) from None
            else:
                flat[place] = column
        return flat, sources

    def _arranged(self, flat: Mapping[Place, Any], sources: Mapping[Place, Source]) -> Arrangement:
        arrangement = Arrangement(self._rows, sources, self._row, self._for_gaps)
        for source in sources.values() if self._nan == "error" else ():
            for depth, level in enumerate(source.ragged.levels[1:]):
                if (nans := level.counts == NAN).any():
                    raise self._has_nan(source.name, "" if depth else self._row(int(nans.argmax())))
        for axes in self._sites.plates.values():
            arrangement.add(axes, self._named_members(axes, flat))
        return arrangement

    def _named_members(self, axes: Axes, flat: Mapping[Place, Any]) -> list[tuple[Shape, Array]]:
        """The members of a plate that headings such as `trial[x,3]` name, and in which rows.

        A member whose cell is empty is unobserved, unless it would need a known input.
        """
        problem, named = self._problem, []
        inputs = (self._sites.axes_of.get(name, ()) for name in problem.known_inputs)
        by_cell = self._complete or any(axes[-1] in each for each in inputs)
        for (name, element), column in flat.items():
            if element and axes[-1] in self._sites.axes_of.get(name, ()):
                rows = np.ones(self._rows, bool)
                if by_cell:
                    rows = self._rows_of((name, element), column)[1]
                named.append((element[: len(axes)], rows))
        return named

    def _assembled(
        self, flat: Mapping[Place, Any], sources: Mapping[Place, Source]
    ) -> dict[Name, Read]:
        """Each variable's column, from all the places where parts of it were given."""
        parts_of: dict[Name, list[tuple[Any, Read]]] = {}
        for place in [*flat, *sources]:
            if self._job is not None:
                self._job.check()
            name, element = place
            read = (
                self._rows_of(place, flat[place])
                if place in flat
                else self._spread(place, sources[place])
            )
            if not self._problem.names.is_stem(name):
                parts_of.setdefault(name, []).append((element, read))
                continue
            members = self._problem.names.members(name, "")
            shape = (self._rows, len(members), *self._problem.schema[members[0]].shape)
            values, present = (side.reshape(shape) for side in read)
            for position, member in enumerate(members):
                part = values[:, position], present[:, position]
                parts_of.setdefault(member, []).append((None, part))
        return {name: self._joined(name, each) for name, each in parts_of.items()}

    def _joined(self, name: Name, given: list[tuple[Any, Read]]) -> Read:
        if len(given) == 1 and given[0][0] is None:
            return given[0][1]
        support = self._problem.schema[name].support
        shape = (self._rows, *support.shape)
        whole = np.zeros(shape, float if support.dtype.kind in "biuf" else object)
        seen = np.zeros(shape, bool)
        for element, (values, present) in given:
            if present.any():  # a heading with only empty cells may lie past the last member
                at = (..., *(element or ()))
                if (seen[at] & present).any():
                    raise given_twice((*parts(name), *(element or ())))
                np.copyto(whole[at], values, where=present)
                seen[at] |= present
        return whole, seen

    def _rows_of(self, place: Place, column: object) -> Read:
        values, present, nans = self._cells(place, column, self._rows)
        if nans is not None:
            raise self._has_nan(place[0], self._row(nans))
        return values, present

    def _spread(self, place: Place, source: Source) -> Read:
        """A site's cells, each at its member's position."""
        name, arranged = source.name, self._arrangement
        slots, shape = arranged.slots(place), arranged.shape(source.axes)
        values, present, nans = self._cells(place, source.ragged.cells, len(slots))
        if nans is not None:
            raise self._has_nan(name, arranged.where(source.axes, slots[nans]))
        values, present, clash = scatter(slots, values, present, math.prod(shape))
        if clash:
            raise disagreement(name, arranged.where(source.axes, clash[0]), *clash[1:])
        return values.reshape(shape + values.shape[1:]), present.reshape(shape + values.shape[1:])

    def _cells(self, place: Place, column: object, count: int) -> tuple[Array, Array, int | None]:
        """`count` cells as an array, where it is present, and the first cell with a stray NaN."""
        name, problem = place[0], self._problem
        support = problem.schema[problem.names.members(name, "")[0]].support
        shape = self._sites.shape(place) or ()
        if isinstance(support, Sequence) and not place[1]:
            return self._lists(name, column, support)
        values, gaps = self._converted(name, column, support, shape)
        if values.dtype.kind in "fO" and (unknown := (values != values) & ~gaps).any():
            if self._nan == "error":
                return values, ~gaps, int(np.argwhere(unknown)[0][0])
            gaps = gaps | unknown
        if values.shape == (count, *shape):
            return values, ~gaps, None
        if values.shape == (count,) and gaps.all():
            return np.zeros((count, *shape)), np.zeros((count, *shape), bool), None
        raise self._wrong_shape(place, shape, values.shape[1:])

    def _lists(
        self, name: Name, column: object, support: Sequence
    ) -> tuple[Array, Array, int | None]:
        """As `_cells`, for a site whose values are lists of any length."""
        given = cells(column)
        values = np.full((len(given), *support.event_shape), np.nan)
        present = np.zeros(values.shape, bool)
        for row, cell in enumerate(given):
            if is_nan(cell) and self._nan == "error":
                return values, present, row
            if not (is_gap(cell) or is_nan(cell)):
                values[row], present[row] = padded_list(name, cell, support, self._orders), True
        return values, present, None

    def _converted(self, name: Name, column: object, support: Support, shape: Shape) -> Read:
        """A column as an array of any shape, and where it has gaps."""
        if isinstance(support, Embedding) and support.encoder and shape:
            column = self._encoded(name, column, support)
        return as_array(name, column, support, self._orders, self._for_gaps(name), self._end)

    def _encoded(self, name: Name, column: object, support: Embedding) -> list[Any]:
        """Raw values go through the encoder. Vectors of the right size are features already."""
        given = cells(column)
        todo = [
            row
            for row, cell in enumerate(given)
            if not (is_gap(cell) or is_nan(cell) or are_features(cell, support))
        ]
        if todo:
            features = embed(name, [given[row] for row in todo], support, self._job, self._memo)
            for row, vector in zip(todo, features, strict=True):
                given[row] = vector
        return given

    def _without_intervals(self, name: Name, lows: Array, present: Array, highs: Array) -> Read:
        """Move a variable's intervals, where its two readings differ, into the table's bounds."""
        if not (wide := present & (lows != highs) & (lows == lows)).any():
            return lows, present
        problem, support = self._problem, self._problem.schema[name].support
        if name in problem.known_inputs or support.event_axes:
            what = "a known input" if name in problem.known_inputs else "only given whole"
            raise InvalidValueError(
                f"{name!r} is {what}, so it takes no fa.between. Give its value."
            )
        low, high = (np.where(wide, end, np.nan).astype(float) for end in (lows, highs))
        if (empty := wide & ~_overlaps(support, low, high)).any():
            row, *element = np.argwhere(empty)[0].tolist()
            member, _ = member_of(problem, self._table, name, row, element)
            raise OutsideSupport(
                f"{name!r}{member}{self._row(row)}: expected {support.describe()}, and none lies "
                f"between {low[row, *element]} and {high[row, *element]}."
            )
        unlimited = np.isinf(low) & np.isinf(high)  # which says no more than a gap does
        if (wide & ~unlimited).any():
            low[unlimited] = high[unlimited] = np.nan
            self._table.bounds[name] = low, high
        return lows, present & ~wide

    def _checked(self, name: Name, values: Array, present: Array) -> Array:
        """The values in their support's own type, with a filler wherever they are not present."""
        support = self._problem.schema[name].support
        event = tuple(range(-support.event_axes, 0))
        if event and (present.any(event) != present.all(event)).any():
            raise InvalidValueError(f"{name!r} has gaps, but can only be given whole or left out.")
        complete = present.all()
        if not complete and values.dtype.kind == "f":
            values = np.where(present, values, 0)
        bad = present & ~support.contains(values)
        if isinstance(support, Finite) and bad.any():
            values = as_labels(values, support)
            bad = present & ~support.contains(values)
        if bad.any():
            row, *element = np.argwhere(bad)[0].tolist()
            member, depth = member_of(self._problem, self._table, name, row, element)
            at = (row, *element[:depth], ...)
            where = "" if self._single else f"I{self._row(row)[2:]}, "
            # `OutsideSupport` means that the data have zero likelihood. A known input has none.
            error = InvalidValueError if name in self._problem.known_inputs else OutsideSupport
            raise error(where + outside(name, values[at], support, bad[at], member))
        filler = np.nan if isinstance(support, Sequence) else 0
        return typed(values if complete else np.where(present, values, filler), support)

    def _wrong_shape(self, place: Place, shape: Shape, got: Shape) -> InvalidValueError:
        name, axes = place[0], self._sites.axes(place)
        repair = self._for_gaps(name)
        if len(got) != len(shape) or not all(map(int.__le__, got, shape)):
            many = self._single and not axes and got[1:] == shape and got[0] > 1
            repair = "For many observations, use fa.infer_many." if many else "Give it that shape."
        each = "" if self._single else " in each row"
        each = f" for each {parts(axes[-1].name)[-1]}" if axes else each
        return InvalidValueError(f"{name!r}: expected shape {shape}{each}, got {got}. {repair}")

    def _has_nan(self, name: Name, where: str) -> InvalidValueError:
        repair = self._for_gaps(name)
        return InvalidValueError(
            f"{name!r}{where} has NaN, which may be a gap or a failed computation. "
            + ("For a gap, write None or pass nan='missing'." if repair == WRITE_NONE else repair)
        )

    def _for_gaps(self, name: Name) -> str:
        """What to do about a value that is missing."""
        problem = self._problem
        site = problem.names.members(name, "")[0] if problem.names.is_stem(name) else name
        if self._complete:
            return "Give every value, or remove the rows that lack some."
        if site in problem.known_inputs:
            return for_known_input(problem, site)
        if problem.schema[site].support.event_axes:
            return "Give all of its numbers, or None in place of them all."
        if problem.conditionings is not None:
            return "Give every value. Gaps need a task compiled with conditionings='any'."
        return WRITE_NONE

    def _row(self, row: int) -> str:
        return "" if self._single else f" in {row_words(row, self._index)}"


def _sites_of(problem: Problem, any_counts: bool) -> Sites:
    def support_of(name: Name) -> Support | None:
        return problem.schema[name].support if name in problem.schema else None

    axes = {plate.name: plate.axis for plate in problem.plates}
    if any_counts:
        axes = {name: axis._replace(fewest=1, most=2**31) for name, axis in axes.items()}
    site_axes = {n: tuple(axes[p.name] for p in plates) for n, plates in problem.plates_of.items()}
    return Sites(problem.names, support_of, site_axes, problem.known_inputs, problem.hidden)


def _overlaps(support: Support, low: Array, high: Array) -> Array:
    """For each interval, whether it holds values of the support that have some probability."""
    if isinstance(support, Finite):
        labels = support.labels
        return np.asarray(((low[..., None] <= labels) & (labels <= high[..., None])).any(-1))
    lowest, highest = limits(support)
    low, high = np.maximum(low, lowest), np.minimum(high, highest)
    return np.ceil(low) <= np.floor(high) if support.dtype.kind in "iu" else low <= high


def for_known_input(problem: Problem, name: Name) -> str:
    """The advice for a gap in a known input."""
    trials = "leave out the trials that lack it, " if name in problem.plates_of else ""
    other = (
        "draw it with sample" if name in problem.given else "compile without it in known_inputs="
    )
    return f"{name!r} is a known input, which can have no gaps. Give all of it, {trials}or {other}."
