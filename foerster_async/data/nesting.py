"""Takes nested mappings, series and frames apart, into a column for each name."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.headings import Headings, Place
from foerster_async.data.values import is_gap, is_nan
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.names import MOST_AXES, Name, as_key, label, parts
from foerster_async.model.supports import Embedding
from foerster_async.parsing.containers import (
    Frame,
    Index,
    Series,
    cells,
    holds_containers,
    is_container,
    is_listed,
    opened,
)
from foerster_async.parsing.labels import Orders, Row, aligned, by_heading, by_label, given_twice

Entries = Iterator[tuple[Place, Any]]
_PLAIN = frozenset([int, float, bool, str, list, tuple, np.ndarray, np.float64, type(None)])


@dataclass(frozen=True)
class Columns:
    """Each has one cell for each row. A cell of a site in a `repeat` may still be a `Series`."""

    by_place: dict[Place, Any]
    rows: int
    index: Index = None


class Flattener:
    def __init__(self, problem: Problem, orders: Orders, where: str) -> None:
        self._problem = problem
        self._names = problem.names
        self._headings = Headings(problem, where)
        self._orders = orders
        self._where = where
        self._sites: dict[tuple[Any, ...], list[Place]] = {}
        self._alike: dict[Name, bool] = {}

    def one(self, observation: Any) -> Columns:
        row = self._row(observation, "must map names to values, such as {'x': 1.0}")
        return Columns({place: [cell] for place, cell in row.items()}, 1)

    def many(self, table: Any) -> Columns:
        table = opened(table)
        if isinstance(table, Series) and holds_containers(table.values, 1):
            return Columns(self._rows(cells(table.values)), len(table), table.index)
        if (items := self._items(table)) is None:
            listed = np.iterable(table) and not isinstance(table, str | bytes)
            rows = list(table) if listed else [table]
            return Columns(self._rows(rows), len(rows))
        found = _once(entry for key, column in items for entry in self._column(key, column))
        headed = {(*parts(name), *(element or ())): c for (name, element), c in found.items()}
        columns, index = aligned(headed, "rows")
        lengths = {len(column): heading for heading, column in columns.items()}
        if len(lengths) > 1:
            shown = ", ".join(f"{label(h)} has {n}" for n, h in list(lengths.items())[:6])
            raise InvalidValueError(
                f"The columns have different lengths: {shown}. Give each a value for every row."
            )
        rows_given = table.rows if isinstance(table, Frame) else next(iter(lengths), 0)
        return Columns(dict(zip(found, columns.values(), strict=True)), rows_given, index)

    def has_rows(self, given: Any, prefix: tuple[Any, ...] = ()) -> bool:
        """Whether any value in a mapping has one axis more than its site."""
        for key, value in self._items(opened(given)) or ():
            path, value = (*prefix, *parts(as_key(key))), opened(value)
            if isinstance(value, Mapping):
                if len(path) < MOST_AXES and self.has_rows(value, path):
                    return True
                continue
            shape = self._shape(*self._headings.resolve(path))
            if shape is not None and _axes(value) == len(shape) + 1:
                return True
        return False

    def _items(self, given: Any) -> Iterable[tuple[Any, Any]] | None:
        """The keys and values of anything that has them."""
        if isinstance(given, Frame):
            self._headings.require_any([heading for heading, _ in given.items()])
            return [*self._index_columns(given), *given.items()]
        if isinstance(given, Series):
            headed = given.index is not None and given.index.dtype.kind == "O"
            keyed = headed and any(map(self._headings.find, given.index))
            if given.name is not None and not keyed and self._headings.find(given.name):
                return [(given.name, given)]
            if given.index is not None:
                return zip(given.index.tolist(), cells(given.values), strict=True)
            return [(given.name or "", given)]
        if fields := getattr(getattr(given, "dtype", None), "names", None):
            return [(field, given[field]) for field in fields]
        return given.items() if hasattr(given, "items") else None

    def _index_columns(self, frame: Frame, stem: tuple[Any, ...] = ()) -> list[tuple[Any, Series]]:
        """The levels of the index that are named for a site, as `set_index` leaves them."""
        found = []
        for level in () if frame.index is None else frame.index.names:
            place = None if level is None else self._headings.find((*stem, *parts(as_key(level))))
            if place and place[0] in self._problem.schema and level not in dict(frame.items()):
                values = opened(frame.index.get_level_values(level).to_series()).values
                found.append((level, Series(values, frame.index)))
        return found

    def _is_one_row(self, frame: Frame) -> bool:
        """A frame is one observation as a row of a table, or with each column a whole value."""
        shapes = {}
        for heading, _ in self._items(frame) or ():
            name, element = self._headings.resolve(heading)
            if (shape := self._shape(name, element)) is None:
                return False
            shapes[heading] = (1,) if name in self._problem.plates_of and not element else shape[:1]
        if frame.rows == 1 and (1,) not in shapes.values():
            return True
        if single := [heading for heading, shape in shapes.items() if not shape]:
            heading = single[0]
            raise InvalidValueError(
                f"{heading!r} is a single value, and is given as a column. For a posterior for "
                "each row, use fa.infer_many. Beside arrays or trials, give it in a mapping: "
                f"{{**columns, {heading!r}: value}}."
            )
        return False

    def _shape(self, name: Name, element: Any) -> tuple[int, ...] | None:
        """The shape of one value, or None if it is derived."""
        variable = self._problem.schema.get(self._names.members(name, "")[0])
        stacked = self._names.stacked_shape(name) if self._names.is_stem(name) else ()
        if variable is None:
            return None
        return () if element else (*stacked, *variable.shape)

    def _rows(self, rows: list[Any]) -> dict[Place, Any]:
        wanted = "must be a list of mappings, a mapping of columns or a DataFrame"
        return _pivoted((self._row(row, wanted) for row in rows), len(rows))

    def _row(self, row: Any, wanted: str) -> dict[Place, Any]:
        if type(row) is dict and _PLAIN.issuperset(map(type, row.values())):
            places = self._sites.get(keys := tuple(row)) or self._sites_named(keys)
            if len(places) == len(row):  # the usual row, which needs no taking apart
                return dict(zip(places, row.values(), strict=True))
        given = opened(row)
        if isinstance(given, Frame) and self._is_one_row(given):
            return {place: cells(column)[0] for place, column in self.many(given).by_place.items()}
        if (items := self._items(given)) is None:
            raise InvalidTypeError(f"{self._where} {wanted}; got {type(row).__name__}.")
        return _once(entry for key, value in items for entry in self._value(key, value))

    def _sites_named(self, keys: tuple[Any, ...]) -> list[Place]:
        places = dict.fromkeys(map(self._headings.resolve, keys))
        self._sites[keys] = [place for place in places if not self._names.is_stem(place[0])]
        return self._sites[keys]

    def _value(self, key: Any, value: Any, in_trial: bool = False) -> Entries:
        """The cells in one value. A value `in_trial` has no axis of trials."""
        if is_container(type(value)) and not self._is_raw(key):
            value = opened(value)
            if isinstance(value, Mapping) and not isinstance(value, Row):
                for path, inner in _nested(key, value):
                    yield from self._value(path, inner, in_trial)
                return
        name, _ = place = self._headings.resolve(key)
        if not self._names.is_stem(name) or is_gap(value):
            yield place, value
        elif is_nan(value):
            yield from (((member, None), value) for member in self._names.members(name, ""))
        elif not in_trial and self._is_of_trials(name, value):
            yield from self._column(name, value, of_trials=True)
        elif is_container(type(value)) or not self._stacks(name) or holds_containers(value):
            for child, part in by_label(self._names, name, value):
                yield from self._value(child, part, in_trial)
        else:
            yield place, value

    def _column(self, key: Any, column: Any, of_trials: bool = False) -> Entries:
        """The columns in a value whose first axis is one of rows, or of one row's trials."""
        column = opened(column)
        if isinstance(column, Mapping):
            for path, inner in _nested(key, column):
                yield from self._column(path, inner, of_trials)
            return
        name, _ = place = self._headings.resolve(key)
        stem = self._names.is_stem(name)
        if isinstance(column, Frame) and stem:
            for child, inner in self._children(name, column):
                yield from self._column(child, inner, of_trials)
            return
        if isinstance(column, Frame):
            column = self._orders.rows(name, column)
        values, index = (column.values, column.index) if type(column) is Series else (column, None)
        if not is_listed(values):
            raise InvalidValueError(
                f"The column {key!r} is a single value. Give one value for each row, in a list."
            )
        if (stem and not self._stacks(name)) or holds_containers(values, MOST_AXES if stem else 1):
            rows = (_once(self._value(key, cell, of_trials)) for cell in cells(values))
            for inner_place, inner in _pivoted(rows, len(values)).items():
                yield inner_place, Series(inner, index)
        else:
            yield place, column

    def _children(self, stem: Name, frame: Frame) -> list[tuple[Any, Series]]:
        if any(stem == trials.name for trials in self._problem.plates):
            columns = [*self._index_columns(frame, parts(stem)), *frame.items()]
            return [(self._names.under(stem, h) or (*parts(stem), h), c) for h, c in columns]
        return by_heading(self._names, stem, frame)

    def _is_of_trials(self, stem: Name, value: Any) -> bool:
        """Whether `value` has a row for each trial."""
        for trials in self._problem.plates:
            if parts(stem)[: len(parts(trials.name))] != parts(trials.name):
                continue
            rows = value.values if isinstance(value, Series) else value
            if stem != trials.name:
                return isinstance(value, Frame | Series) or _has_mappings(rows)
            if isinstance(value, Frame) or holds_containers(rows, 1) or _is_empty(rows):
                return True
            site = parts(trials.sites[0])[len(parts(stem)) :]
            raise InvalidValueError(
                f"{stem!r} is a repeat. Give a DataFrame, or a list for each of its sites: "
                f"{{{stem!r}: {{{as_key(site)!r}: [...]}}}}."
            )
        return False

    def _stacks(self, stem: Name) -> bool:
        """Whether the sites of a stem can be read as one array."""
        if stem not in self._alike:
            members, schema = self._names.members(stem, ""), self._problem.schema
            supports = {schema[member].support if member in schema else None for member in members}
            forms = {s and (s.shape, s.dtype.kind in "biuf" or s) for s in supports}
            self._alike[stem] = (
                len(forms) == 1
                and not any(isinstance(support, Embedding) for support in supports)
                and self._problem.plates_of.keys().isdisjoint(members)
            )
        return self._alike[stem]

    def _is_raw(self, key: Any) -> bool:
        """An encoder takes its value as it is, be that a mapping or a frame."""
        name, _ = self._headings.find(key) or ("", None)
        support = getattr(self._problem.schema.get(name), "support", None)
        return isinstance(support, Embedding) and support.encoder is not None


def _nested(key: Any, mapping: Mapping[Any, Any]) -> Iterator[tuple[Name, Any]]:
    """`{"left": {"x": 1}}` stands for the scoped name `("left", "x")`."""
    path = parts(as_key(key))
    if len(path) > MOST_AXES:
        raise InvalidValueError(f"{path[0]!r} holds mappings over {MOST_AXES} deep. Flatten them.")
    return (((*path, *parts(as_key(inner))), value) for inner, value in mapping.items())


def _once(entries: Iterable[tuple[Place, Any]]) -> dict[Place, Any]:
    found: dict[Place, Any] = {}
    for place, value in entries:
        if found.get(place) is None:
            found[place] = value
        elif value is not None:
            raise given_twice((*parts(place[0]), *(place[1] or ())))
    return found


def _pivoted(rows: Iterable[dict[Place, Any]], count: int) -> dict[Place, Any]:
    columns: dict[Place, Any] = {}
    for position, row in enumerate(rows):
        for place, cell in row.items():
            if place not in columns:
                columns[place] = [None] * count
            columns[place][position] = cell
    return columns


def _has_mappings(rows: Any) -> bool:
    return isinstance(rows, list | tuple) and any(isinstance(row, Mapping) for row in rows)


def _is_empty(rows: Any) -> bool:
    return isinstance(rows, list | tuple) and not rows


def _axes(value: Any) -> int:
    axes = 0
    while axes < MOST_AXES:
        value = opened(value)
        if isinstance(value, Frame):
            return axes + 2
        value = value.values if isinstance(value, Series) else value
        if not isinstance(value, list | tuple):
            return axes + getattr(value, "ndim", isinstance(value, range))
        axes, value = axes + 1, next((item for item in value if not is_gap(item)), None)
    return axes
