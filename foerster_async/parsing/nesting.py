"""Takes nested mappings, series and frames apart, into a column for each site."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model import supports
from foerster_async.model.names import MOST_AXES, Name, as_key, label, parts
from foerster_async.model.supports import Embedding
from foerster_async.parsing.containers import (
    Frame,
    Index,
    Series,
    cells,
    count_axes,
    holds_containers,
    index_level,
    is_container,
    is_gap,
    is_listed,
    is_nan,
    length_of,
    opened,
)
from foerster_async.parsing.headings import Headings
from foerster_async.parsing.labels import Orders, Row, aligned, by_heading, by_label, given_twice
from foerster_async.parsing.long_tables import Grouper, Values, not_a_site, pivoted
from foerster_async.parsing.sites import Place, Sites

Entries = Iterator[tuple[Place, Any]]
Items = list[tuple[Any, Any]]
_PLAIN = frozenset([int, float, bool, str, list, tuple, np.ndarray, np.float64, type(None)])
_LISTS = list, tuple, np.ndarray


@dataclass(frozen=True)
class Columns:
    """A column for each place, with a cell for each data set.

    The cell of a site in a plate is a nested list, an array, a `Series` or a `Ragged`.
    """

    by_place: Values
    rows: int
    index: Index = None


class Flattener:
    """Finds the site that each value in an input belongs to.

    In its methods `depth` is the number of plates that have been entered. Inside one subject's
    record it is 1, and the values there have no axis of subjects.
    """

    def __init__(self, sites: Sites, headings: Headings, orders: Orders) -> None:
        self._sites = sites
        self._names = sites.names
        self._headings = headings
        self._orders = orders
        self._grouper = Grouper(sites)
        self._places: dict[tuple[Any, ...], list[Place]] = {}
        self._alike: dict[Name, bool] = {}

    def one(self, observation: object) -> Columns:
        """One data set."""
        row = self._data_set(observation, "must map names to values, such as {'x': 1.0}")
        return Columns({place: [cell] for place, cell in row.items()}, 1)

    def many(self, table: object) -> Columns:
        """A list of data sets, or columns with a row for each."""
        table = opened(table)
        if isinstance(table, Series) and holds_containers(table.values, 1):
            return Columns(self._data_sets(cells(table.values)), len(table), table.index)
        if (items := self._items(table)) is None:
            listed = np.iterable(table) and not isinstance(table, str | bytes)
            rows = list(table) if listed else [table]
            return Columns(self._data_sets(rows), len(rows))
        found = _once(entry for key, column in items for entry in self._column(key, column, 0))
        headed = {(*parts(name), *(element or ())): c for (name, element), c in found.items()}
        columns, index = aligned(headed, "rows")
        lengths = {len(column): heading for heading, column in columns.items()}
        if len(lengths) > 1:
            shown = ", ".join(f"{label(h)} has {n}" for n, h in list(lengths.items())[:6])
            raise InvalidValueError(
                f"The columns have different lengths: {shown}. Give each a value for every row."
            )
        count = table.rows if isinstance(table, Frame) else next(iter(lengths), 0)
        found = dict(zip(found, columns.values(), strict=True))
        return Columns(self._grouper.row_by_row(found, 0), count, index)

    def has_rows(self, given: object, prefix: tuple[Any, ...] = ()) -> bool:
        """Whether any value in a mapping has one axis more than its site."""
        for key, value in self._items(opened(given)) or ():
            path, value = (*prefix, *parts(as_key(key))), opened(value)
            if isinstance(value, Mapping):
                if len(path) < MOST_AXES and self.has_rows(value, path):
                    return True
            elif (place := self._headings.find(path)) and place[0] not in self._sites.plates:
                shape, plates = self._sites.shape(place), self._sites.axes(place)
                if shape is not None and count_axes(value) == len(plates) + len(shape) + 1:
                    return True
        return False

    def _data_sets(self, rows: list[Any]) -> Values:
        wanted = "must be a list of mappings, a mapping of columns or a DataFrame"
        return pivoted((self._data_set(row, wanted) for row in rows), len(rows))

    def _data_set(self, row: object, wanted: str) -> Values:
        if type(row) is dict and _PLAIN.issuperset(map(type, row.values())):
            places = self._places.get(keys := tuple(row)) or self._plain_sites(keys)
            if len(places) == len(row):  # the usual row, which needs no taking apart
                return self._grouper.grouped(dict(zip(places, row.values(), strict=True)), 0)
        given = opened(row)
        if isinstance(given, Frame) and self._is_one_row(given):
            return {place: cells(column)[0] for place, column in self.many(given).by_place.items()}
        if (items := self._items(given)) is not None:
            return self._record(items, 0, isinstance(given, Frame))
        if self._sites.site_axes and isinstance(given, list | tuple) and holds_containers(given, 1):
            return self._members((), given, 0)
        raise InvalidTypeError(f"{self._headings.where} {wanted}; got {type(row).__name__}.")

    def _plain_sites(self, keys: tuple[Any, ...]) -> list[Place]:
        places = dict.fromkeys(map(self._headings.find, keys))
        self._places[keys] = [p for p in places if p and not self._names.is_stem(p[0])]
        return self._places[keys]

    def _is_one_row(self, frame: Frame) -> bool:
        """A frame is one observation as a row of a table, as a long table, or column by column."""
        headings = [heading for heading, _ in self._items(frame) or ()]
        if any(self._sites.axes(place) for place in map(self._headings.find, headings) if place):
            return False
        places = {heading: self._headings.resolve(heading) for heading in headings}
        shapes = {heading: self._sites.shape(place) for heading, place in places.items() if place}
        if None in shapes.values():
            return False
        if frame.rows == 1:  # unless it is a list of one item
            return not any(self._is_one_item(places[h], column) for h, column in frame.items())
        if single := [heading for heading, shape in shapes.items() if not shape]:
            raise InvalidValueError(
                f"{single[0]!r} is a single value, and is given as a column. For a posterior for "
                "each row, use fa.infer_many. Beside arrays, give it in a mapping: "
                f"{{**columns, {single[0]!r}: value}}."
            )
        return False

    def _is_one_item(self, place: Place | None, column: Series) -> bool:
        support = self._sites.support_of(place[0]) if place else None
        (cell,) = cells(column.values)
        filled = not (is_gap(cell) or is_nan(cell))
        return isinstance(support, supports.Sequence) and filled and not count_axes(cell)

    def _items(self, given: Any, path: tuple[Any, ...] = ()) -> Items | None:
        """The keys and values of anything that has them, with `path` before each key."""
        items: Iterable[tuple[Any, Any]]
        if isinstance(given, Frame):
            items = [*self._index_columns(given, path), *given.items()]
            self._headings.require_any([_under(path, heading) for heading, _ in items])
        elif isinstance(given, Series):
            items = self._series_items(given, path)
        elif fields := getattr(getattr(given, "dtype", None), "names", None):
            items = [(field, given[field]) for field in fields]
        elif hasattr(given, "items"):
            items = given.items()
        else:
            return None
        return [(_under(path, key), value) for key, value in items] if path else list(items)

    def _series_items(self, series: Series, path: tuple[Any, ...]) -> Iterable[tuple[Any, Any]]:
        """A series is a row of a table, or else the values of the site that it is named for."""
        find, index = self._headings.find, series.index
        keyed = index is not None and index.dtype.kind == "O"
        keyed = keyed and any(find(_under(path, key)) for key in index)
        if series.name is not None and not keyed and find(_under(path, series.name)):
            return [(series.name, series)]
        if index is None:
            return [(series.name or "", series)]
        return zip(index.tolist(), cells(series.values), strict=True)

    def _index_columns(self, frame: Frame, path: tuple[Any, ...]) -> Items:
        """The levels of the index that are named for a site or a plate, as after `set_index`."""
        found, sites = [], self._sites
        for level in () if frame.index is None else frame.index.names:
            place = None if level is None else self._headings.find(_under(path, level))
            known = place and (
                sites.partial or place[0] in sites.plates or sites.support_of(place[0])
            )
            if known and level not in dict(frame.items()):
                found.append((level, index_level(frame.index, level)))
        return found

    def _record(self, items: Items, depth: int, is_frame: bool) -> Values:
        """The values in one mapping or frame, which is a data set or holds members of a plate."""
        items = [(key, v if self._is_raw(key) else opened(v)) for key, v in items]
        find, axes = self._headings.find, self._sites.axes
        rows = {length_of(v) for key, v in items if (place := find(key)) and axes(place)[depth:]}
        entries: list[tuple[Place, Any]] = []
        for key, value in items:
            # Tables often have more columns than the model needs. The reader judges those.
            in_table = bool(depth) or length_of(value) in rows - {None}
            if isinstance(value, Mapping) or self._headings.resolve(key, optional=in_table):
                entries += self._value(key, value, depth)
        return self._grouper.grouped(_once(entries), depth, is_frame)

    def _members(
        self, path: tuple[Any, ...], members: Sequence[Any], depth: int, labels: Any = None
    ) -> Values:
        """The values in a list with a record for each member of a plate, or for each trial."""
        if labels is None and all(type(member) is dict for member in members):
            columns = [(_under(path, k), c) for k, c in pivoted(members, len(members)).items()]
            if all(self._is_plain(key, column) for key, column in columns):
                return self._record([(key, Series(c)) for key, c in columns], depth, True)
        rows = (self._member(path, opened(member), depth + 1) for member in members)
        found: Values = {place: Series(c) for place, c in pivoted(rows, len(members)).items()}
        if labels is not None:
            found[labels[0], None] = labels[1]
        return self._grouper.grouped(found, depth, True)

    def _member(self, path: tuple[Any, ...], member: object, depth: int) -> Values:
        if (items := self._items(member, path)) is not None:
            return self._record(items, depth, isinstance(member, Frame))
        if isinstance(member, list | tuple) and holds_containers(member):
            return self._members(path, member, depth)
        if is_gap(member) or is_nan(member):
            return {}
        if path and (place := self._headings.find(path)):
            raise not_a_site(self._sites, place[0])
        raise InvalidTypeError(
            f"{self._headings.where} is a list of records, and has a {type(member).__name__} in it."
        )

    def _is_plain(self, key: object, column: list[Any]) -> bool:
        """Whether a column of records holds no records or tables itself."""
        kinds, place = set(map(type, column)), self._headings.find(key)
        of_stem = place is not None and self._names.is_stem(place[0])
        return not any(is_container(k) or (of_stem and issubclass(k, _LISTS)) for k in kinds)

    def _value(self, key: object, value: Any, depth: int) -> Entries:
        """The places and cells in one value."""
        if is_container(type(value)) and not self._is_raw(key):
            value = opened(value)
            if isinstance(value, Mapping) and not isinstance(value, Row):
                yield from self._mapping(key, value, depth)
                return
        if (place := self._headings.resolve(key)) is None:
            return
        name, has_members = place[0], bool(self._sites.axes(place)[depth:])
        if name in self._sites.plates:
            yield from self._plate(name, value, depth)
        elif not self._names.is_stem(name) or is_gap(value):
            framed = has_members and isinstance(value, Frame)
            yield place, self._orders.rows(name, value) if framed else value
        elif is_nan(value):
            yield from self._for_each_site(name, value)
        elif has_members and (isinstance(value, Frame | Series) or _has_mappings(value)):
            yield from self._column(name, value, depth + 1)
        elif is_container(type(value)) or not self._stacks(name) or holds_containers(value):
            for child, part in by_label(self._names, name, value):
                yield from self._value(child, part, depth)
        else:
            yield place, value

    def _mapping(self, key: Any, mapping: Mapping[Any, Any], depth: int) -> Entries:
        """A mapping has the names under `key`, or else the labels of a plate's members."""
        place, items = self._headings.find(key), _nested(key, mapping)
        axes = self._sites.axes(place)[depth:] if place else ()
        if place and axes and not self._names.is_stem(place[0]):
            column = dict(self._column(key, list(mapping.values()), depth + 1))
            labelled = column | {(axes[0].name, None): list(mapping)}
            yield from self._grouper.grouped(labelled, depth).items()
        elif not place or place[0] not in self._sites.plates:
            for path, inner in items:
                yield from self._value(path, inner, depth)
        elif axes and self._is_by_label(items):
            labels = axes[0].name, list(mapping)
            yield from self._members(parts(key), list(mapping.values()), depth, labels).items()
        else:
            yield from self._record(items, depth, False).items()

    def _is_by_label(self, items: Items) -> bool:
        records = all(is_container(type(v)) or _has_mappings(v) for _, v in items)
        return bool(items) and records and not any(self._headings.find(key) for key, _ in items)

    def _plate(self, plate: Name, value: object, depth: int) -> Entries:
        """What is given for a plate: a table, a record for each member, or a column of labels."""
        values = value.values if isinstance(value, Series) else value
        if isinstance(value, Frame) or getattr(getattr(value, "dtype", None), "names", None):
            yield from self._record(self._items(value, parts(plate)) or [], depth, True).items()
        elif holds_containers(values):
            yield from self._members(parts(plate), cells(values), depth).items()
        elif (length_of(value) == 0 and not isinstance(value, Series)) or (
            is_nan(value) and not depth
        ):
            yield from self._for_each_site(plate, value)
        elif is_gap(value) or count_axes(value) == 1 or (depth and not count_axes(value)):
            yield (plate, None), value
        elif (*parts(plate), parts(plate)[-1]) in self._sites.site_axes:
            yield (plate, None), value  # it is for the site that shares the plate's name
        else:
            raise not_a_site(self._sites, plate)

    def _for_each_site(self, stem: Name, value: object) -> Entries:
        for site in self._names.members(stem, ""):
            if self._sites.partial or self._sites.support_of(site):
                yield (site, None), value

    def _column(self, key: object, column: object, depth: int) -> Entries:
        """The columns in a value whose first axis is one of data sets, or of a plate's members."""
        column = opened(column)
        if isinstance(column, Mapping):
            for path, inner in _nested(key, column):
                yield from self._column(path, inner, depth)
            return
        if (place := self._headings.resolve(key)) is None:
            return
        name, stem = place[0], self._names.is_stem(place[0])
        if isinstance(column, Frame) and stem:
            for child, inner in self._children(name, column):
                yield from self._column(child, inner, depth)
            return
        if isinstance(column, Frame):
            column = self._orders.rows(name, column)
        values, index = (column.values, column.index) if type(column) is Series else (column, None)
        if not is_listed(values):
            raise InvalidValueError(
                f"The column {key!r} is a single value. Give one value for each row, in a list."
            )
        if name in self._sites.plates and not depth and _are_labels(values):
            raise InvalidValueError(
                f"The column {key!r} labels the rows of one long table, and this call takes "
                "several data sets. For one data set, use fa.infer. For several, give a list with "
                "a table for each."
            )
        if (stem and not self._stacks(name)) or holds_containers(values, MOST_AXES if stem else 1):
            rows = (_once(self._value(key, cell, depth)) for cell in cells(values))
            for inner_place, inner in pivoted(rows, len(values)).items():
                yield inner_place, Series(inner, index)
        else:
            yield place, column

    def _children(self, stem: Name, frame: Frame) -> Items:
        if stem in self._sites.plates:
            return self._items(frame, parts(stem)) or []
        return by_heading(self._names, stem, frame)

    def _stacks(self, stem: Name) -> bool:
        """Whether the sites of a stem can be read as one array."""
        if stem not in self._alike:
            members = self._names.members(stem, "")
            found = set(map(self._sites.support_of, members))
            forms = {s and (s.shape, s.dtype.kind in "biuf" or s) for s in found}
            self._alike[stem] = (
                len(forms) == 1
                and not self._sites.partial
                and all(support is None or support.drawable for support in found)
                and self._sites.site_axes.keys().isdisjoint(members)
            )
        return self._alike[stem]

    def _is_raw(self, key: object) -> bool:
        """An encoder takes its value as it is, be that a mapping or a frame."""
        place = self._headings.find(key)
        support = self._sites.support_of(place[0]) if place else None
        return isinstance(support, Embedding) and support.encoder is not None


def _under(path: tuple[Any, ...], key: object) -> Any:
    return (*path, *parts(as_key(key))) if path else key


def _nested(key: object, mapping: Mapping[Any, Any]) -> Items:
    """`{"left": {"x": 1}}` stands for the scoped name `("left", "x")`."""
    path = parts(as_key(key))
    if len(path) > MOST_AXES:
        raise InvalidValueError(f"{path[0]!r} holds mappings over {MOST_AXES} deep. Flatten them.")
    return [(_under(path, inner), value) for inner, value in mapping.items()]


def _once(entries: Iterable[tuple[Place, Any]]) -> Values:
    found: Values = {}
    for place, value in entries:
        if found.get(place) is None:
            found[place] = value
        elif value is not None:
            raise given_twice((*parts(place[0]), *(place[1] or ())))
    return found


def _has_mappings(rows: object) -> bool:
    return isinstance(rows, list | tuple) and any(isinstance(row, Mapping) for row in rows)


def _are_labels(column: object) -> bool:
    filled = (cell for cell in cells(column) if not (is_gap(cell) or is_nan(cell)))
    return isinstance(next(filled, None), str | int | float | np.generic)
