"""Long tables, in which columns of labels say which group each row belongs to."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.model.axes import Axes
from foerster_async.model.names import Name, label, parts
from foerster_async.model.supports import Array
from foerster_async.parsing.containers import (
    Index,
    Series,
    cells,
    count_axes,
    holds_containers,
    index_level,
    is_gap,
    is_nan,
    length_of,
    opened,
)
from foerster_async.parsing.group_labels import children_of, positions_within, ranked, tidy
from foerster_async.parsing.labels import aligned, are_dates, is_default, taken
from foerster_async.parsing.ragged import Level, Ragged, TooFlat
from foerster_async.parsing.sites import Place, Sites

Values = dict[Place, Any]


class Grouper:
    """Relates the values that were given side by side, in one mapping or one frame.

    `depth` is the number of plates that have been entered: inside one subject's record it is 1,
    and the values there have no axis of subjects. A value at a plate's own place holds labels.
    """

    def __init__(self, sites: Sites) -> None:
        self._sites = sites

    def grouped(self, found: Values, depth: int, is_frame: bool = False) -> Values:
        """The same values, with series aligned and the columns of a long table made `Ragged`."""
        if not self._sites.site_axes:
            return found
        found = dict(found)
        labels = self._take_labels(found, depth)
        columns = {
            place: value
            for place, value in found.items()
            if self._sites.axes(place)[depth:] and length_of(value) is not None
        }
        if is_frame or labels or columns:
            lengths = set(map(length_of, [*labels.values(), *columns.values()]))
            for place in found.keys() - columns.keys():
                if self._is_repeated(place, found[place], lengths, depth, is_frame):
                    rows = Ragged.of(found[place], 1)
                    found[place] = rows.regrouped((), np.zeros(len(rows.levels[0]), int))
        if labels:
            table = self._table_of(labels, columns)
            found |= self._long_table(table, labels, depth)
            columns = {place: value for place, value in columns.items() if place not in table}
        by_plate: dict[Name, Values] = {}
        for place, value in columns.items():
            if not is_frame and (own := self._labels_in_index(place, value, depth, labels)):
                found |= self._long_table({place: value}, own, depth)
            else:
                by_plate.setdefault(self._sites.axes(place)[depth].name, {})[place] = value
        for plate, together in by_plate.items():
            found |= self._side_by_side(plate, together, depth)
        return found

    def row_by_row(self, columns: Values, depth: int) -> Values:
        """Columns of equal length, where the cells of each row are related to each other."""
        axes, plates = self._sites.axes, self._sites.plates
        inner = {place: column for place, column in columns.items() if axes(place)[depth:]}
        if not any(place[0] in plates or holds_containers(c) for place, c in inner.items()):
            return columns
        rows = [
            self.grouped({p: opened(cell) for p, cell in zip(inner, row, strict=True)}, depth)
            for row in zip(*map(cells, inner.values()), strict=True)
        ]
        others = {place: column for place, column in columns.items() if place not in inner}
        return others | pivoted(rows, len(rows))

    def _take_labels(self, found: Values, depth: int) -> dict[Name, Any]:
        """Remove the columns of labels from `found`, and give them by plate."""
        labels, sites = {}, self._sites
        for plate, axes in sites.plates.items():
            place, namesake = (plate, None), ((*parts(plate), parts(plate)[-1]), None)
            if namesake[0] in sites.site_axes:  # one column, named for the plate and for its site
                given = found.pop(place, None)
                if (given := found.get(namesake) if given is None else given) is None:
                    continue
                found[namesake] = given
                says_more = axes[-1].ordered or not sites.is_innermost(plate)
                if says_more and namesake[0] in sites.known_inputs and count_axes(given) == 1:
                    found[place] = given
            if length_of(found.get(place)) is None:
                if len(axes) > depth and found.get(place) is None:
                    found.pop(place, None)
            elif len(axes) > depth:
                labels[plate] = found.pop(place)
            else:
                found[place] = _only_label(plate, found[place])
        return labels

    def _is_repeated(
        self, place: Place, value: Any, lengths: set[int | None], depth: int, is_frame: bool
    ) -> bool:
        """Whether a value that belongs to no row of a table is repeated down one of its columns."""
        if length_of(value) is None:
            return False
        if (shape := self._sites.shape(place)) is None:
            return is_frame and self._sites.partial and depth > 0
        return (is_frame or len(value) in lengths) and count_axes(value) == len(shape) + 1

    def _table_of(self, labels: Mapping[Name, Any], columns: Values) -> Values:
        """The columns that share their rows with the labels."""
        plate, first = next(iter(labels.items()))
        own = _index_names(first)

        def belongs(column: Any) -> bool:
            plates = map(self._plate_named, _index_names(column) - own)
            return len(column) == len(first) and not any(plates)

        table = {place: column for place, column in columns.items() if belongs(column)}
        for place, column in [*(((p, None), c) for p, c in labels.items()), *columns.items()]:
            flat = len(self._sites.axes(place)) > 1 and count_axes(column) == 1
            if len(column) != len(first) and flat and not _index_names(column):
                raise InvalidValueError(
                    f"The columns have different lengths: {label(plate)} has {len(first)}, "
                    f"{label(place[0])} has {len(column)}. Give each a value for every row."
                )
        if not table and not self._sites.partial:
            raise not_a_site(self._sites, plate)
        return table

    def _plate_named(self, heading: object) -> Name | None:
        named = (p for p in self._sites.plates if heading in (p, label(p), parts(p)[-1]))
        return next(named, None)

    def _labels_in_index(
        self, place: Place, value: object, depth: int, labelled: Collection[Name]
    ) -> dict[Name, Any]:
        """The labels in the index of a series, beside a table that labels some plates."""
        index: Index = value.index if isinstance(value, Series) else None
        if is_default(index):
            return {}
        named = {self._plate_named(heading): heading for heading in index.names}
        if found := {p: index_level(index, h) for p, h in named.items() if p is not None}:
            return found
        # An index of trials only aligns them. That of a group's values may meet a long table.
        plate, *inner = (axis.name for axis in self._sites.axes(place)[depth:])
        of_groups = plate in labelled or not self._sites.is_innermost(plate)
        of_groups |= self._sites.partial and index.dtype.kind == "O"
        return (
            {plate: index_level(index, 0)} if of_groups and not inner and index.nlevels == 1 else {}
        )

    def _side_by_side(self, plate: Name, columns: Values, depth: int) -> Values:
        """The values of the sites of one plate, where no labels say which member is which."""
        values, index = _aligned(columns, "trials")
        ordered = self._sites.plates[plate][-1].ordered
        dated = ordered and index is not None and (index.dtype.kind in "Mm" or are_dates(index))
        if dated and not index.is_monotonic_increasing:
            raise InvalidValueError(
                f"The steps of {plate!r} are labelled with dates that are out of order. Sort "
                "them, as .sort_index() does."
            )
        if len(set(map(len, values.values()))) == 1:
            values = self.row_by_row(values, depth + 1)
        index = index if self._sites.is_innermost(plate) else None
        return {p: v if index is None else Series(v, index) for p, v in values.items()}

    def _long_table(self, table: Values, labels: Mapping[Name, Any], depth: int) -> Values:
        if not table:
            return {}
        values, _ = _aligned(table | {(plate, None): c for plate, c in labels.items()}, "rows")
        ranks = {plate: ranked(values.pop((plate, None))) for plate in labels}
        values, ranks = _without_blank_rows(self.row_by_row(values, depth + 1), ranks)
        rows = _Rows(self._sites, ranks)
        return {
            place: rows.grouped(place, column, self._sites.axes(place)[depth:])
            for place, column in values.items()
        }


class _Rows:
    """The rows of one long table. `ranks` has what `ranked` gives for each column of labels."""

    def __init__(self, sites: Sites, ranks: Mapping[Name, tuple[Array, Array]]) -> None:
        self._sites = sites
        self._ranks = ranks
        self._count = len(next(iter(ranks.values()))[1])
        self._groups: dict[Axes, tuple[tuple[Level, ...], Array]] = {}

    def grouped(self, place: Place, column: object, axes: Axes) -> Ragged:
        """A column of a site that lies in the plates `axes`."""
        labelled = next((n for n, a in enumerate(axes) if a.name not in self._ranks), len(axes))
        inside = min(self._plates_in_cells(place, column, axes[:labelled]), len(axes) - labelled)
        by_rows = labelled + inside < len(axes)  # the next plate has a member for each row
        levels, members = self._groups_of(axes[: labelled + by_rows])
        if len(levels) + inside < len(axes):
            raise too_flat(place[0], axes[labelled:])
        if inside and len(levels[-1]) < self._count:
            raise self._repeated(axes[len(levels) - 1].name, levels[-1], members)
        try:
            return Ragged.of(column, 1 + inside).regrouped(levels, members)
        except TooFlat:
            raise too_flat(place[0], axes[len(levels) :]) from None

    def _plates_in_cells(self, place: Place, column: Any, labelled: Axes) -> int:
        """Along how many plates each cell runs, as a list of one subject's readings does."""
        if isinstance(column, np.ndarray) and column.dtype != object:
            cell = column[0] if len(column) else None
        else:
            filled = (c for c in column if not (is_gap(c) or is_nan(c) or length_of(c) == 0))
            cell = next(filled, None)
        if isinstance(cell, Ragged):
            return len(cell.levels)
        shape = self._sites.shape(place)
        if shape is None and labelled and len(self._groups_of(labelled)[0][-1]) < self._count:
            return 0  # a group has several rows, so a list in a cell is a vector
        return max(count_axes(cell) - len(shape or ()), 0)

    def _groups_of(self, axes: Axes) -> tuple[tuple[Level, ...], Array]:
        """The members of these plates, and each row's member in the last.

        Where a plate has no labels, each row is a member of its own.
        """
        if not axes:
            return (), np.zeros(self._count, int)
        if axes not in self._groups:
            outer, parents = self._groups_of(axes[:-1])
            plate, labels, members = axes[-1].name, None, np.arange(self._count)
            if plate in self._ranks:
                distinct, places = self._ranks[plate]
                firsts, members, parents = children_of(parents, places, len(distinct))
                labels, by_first_row = distinct[places[firsts]], np.argsort(firsts)
                positions = np.empty(len(firsts), int)
                positions[by_first_row] = positions_within(parents[by_first_row])
            else:
                positions = positions_within(parents)
            counts = np.bincount(parents, minlength=len(outer[-1]) if outer else 1)
            level = Level(counts, parents, positions, labels)
            innermost = not self._sites.partial and self._sites.is_innermost(plate)
            if innermost and len(level) < self._count:
                raise self._repeated(plate, level, members)
            self._groups[axes] = (*outer, level), members
        return self._groups[axes]

    def _repeated(self, plate: Name, level: Level, members: Array) -> InvalidValueError:
        assert level.labels is not None
        member, heading = int(np.bincount(members).argmax()), parts(plate)[-1]
        rows = np.flatnonzero(members == member)
        return InvalidValueError(
            f"Rows {rows[0]} and {rows[1]} both have the {heading} {level.labels[member]!r}, and "
            f"each member of {plate!r} takes one row. If they are different members, relabel them "
            f"or drop the column {heading!r}. If a member has several rows, the simulator needs a "
            "repeat inside this one."
        )


def _without_blank_rows(
    columns: Values, ranks: dict[Name, tuple[Array, Array]]
) -> tuple[Values, dict[Name, tuple[Array, Array]]]:
    """Spreadsheets save empty rows. Any other row needs its labels."""
    unlabelled = np.any([places < 0 for _, places in ranks.values()], 0)
    if not unlabelled.any():
        return columns, ranks
    rows = np.flatnonzero(unlabelled)
    for column in columns.values():
        for row, cell in zip(rows.tolist(), cells(taken(column, rows)), strict=True):
            if isinstance(cell, Ragged) or length_of(cell) or tidy(cell) is not None:
                plate = next(plate for plate, (_, places) in ranks.items() if places[row] < 0)
                raise InvalidValueError(
                    f"Row {row} of the table has no {parts(plate)[-1]!r}. Give every row its "
                    "label. If it is written only where it changes, fill it down, as .ffill() does."
                )
    kept = np.flatnonzero(~unlabelled)
    return (
        {place: taken(column, kept) for place, column in columns.items()},
        {plate: (distinct, places[kept]) for plate, (distinct, places) in ranks.items()},
    )


def _only_label(plate: Name, column: object) -> Any:
    """The label of the member whose own table this column is from."""
    distinct, _ = ranked(_bare(column))
    if len(distinct) > 1:
        raise InvalidValueError(
            f"The table of one member of {plate!r} has the labels {distinct[0]!r} and "
            f"{distinct[1]!r}. Give a table for each member, or one long table for all."
        )
    return distinct[0] if len(distinct) else None


def _aligned(columns: Values, axis: str) -> tuple[Values, Index]:
    named = {(*parts(name), *(element or ())): c for (name, element), c in columns.items()}
    values, index = aligned(named, axis)
    return dict(zip(columns, values.values(), strict=True)), index


def _bare(value: object) -> Any:
    return value.values if isinstance(value, Series) else value


def _index_names(column: object) -> set[Any]:
    index = column.index if isinstance(column, Series) else None
    return set() if index is None else set(index.names) - {None}


def pivoted(rows: Iterable[Mapping[Any, Any]], count: int) -> dict[Any, list[Any]]:
    """`count` mappings as columns, with None where a mapping lacks a key."""
    columns: dict[Any, list[Any]] = {}
    for position, row in enumerate(rows):
        for key, cell in row.items():
            if key not in columns:
                columns[key] = [None] * count
            columns[key][position] = cell
    return columns


def too_flat(site: Name, axes: Axes, more: str = "") -> InvalidValueError:
    """The error for a site that lacks a list for one of the plates `axes`."""
    first, *inner = (parts(axis.name)[-1] for axis in axes)
    if not inner:
        return InvalidValueError(f"{site!r}: expected a list with a value for each {first}.{more}")
    return InvalidValueError(
        f"{site!r}: expected a list for each {first}. In a long table, with a row for each "
        f"{inner[-1]}, add a column {first!r} that says whose row it is.{more}"
    )


def not_a_site(sites: Sites, plate: Name) -> InvalidValueError:
    """The error for a plate that is given a value, as if it were a site."""
    site = parts(sites.names.members(plate, "")[0])[len(parts(plate)) :]
    kind = "scan" if sites.plates[plate][-1].ordered else "repeat"
    return InvalidValueError(
        f"{plate!r} is a {kind}. Give a DataFrame, or a list for each of its sites: "
        f"{{{plate!r}: {{{site if len(site) > 1 else site[0]!r}: [...]}}}}."
    )
