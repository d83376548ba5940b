"""What the index of a pandas series or frame says of the place of each value.

A stem's sites have labels, and are matched by them. An array's elements have only an order, which
the labels must not contradict. Series that share an axis, of rows or of trials, are aligned.
"""

import datetime
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name, NameIndex, as_name, label, parts
from foerster_async.parsing.containers import Frame, Index, Series, cells, is_listed, opened

_IN_ORDER = "To read the values in the order that they have, give .to_numpy()."
# A number as text, or the heading of an element, such as x[2].
_NUMBERED = re.compile(r"(.*[\[,] ?|)(-?\d+(?:\.\d+)?)\]?")


def by_label(names: NameIndex, stem: Name, value: object) -> list[tuple[Name, Any]]:
    """The sites or shorter stems under `stem`, each with its part of a container or a list."""
    value = opened(value)
    if isinstance(value, Frame):
        headings = [column.name for column in value.columns]
        by_columns = all(isinstance(h, str) and names.under(stem, h) for h in headings)
        if by_columns and not _names_all(names, stem, value.index):
            return list(zip(matched(names, stem, headings), value.columns, strict=True))
        rows = zip(*(cells(column.values) for column in value.columns), strict=True)
        value = Series([_row(headings, row) for row in rows], value.index)
    if isinstance(value, Mapping):
        return list(zip(matched(names, stem, list(value)), value.values(), strict=True))
    if isinstance(value, Series) and not is_default(value.index):
        found = matched(names, stem, value.index.tolist())
        return list(zip(found, cells(value.values), strict=True))
    values, children = value.values if isinstance(value, Series) else value, names.children(stem)
    listed = is_listed(values)
    if not listed or len(values) != len(children):
        raise InvalidValueError(
            f"{stem!r} takes {len(children)} values, for {_some(children)}, and got "
            f"{len(values) if listed else 'a single one'}. Give that many, or a mapping by name."
        )
    return list(zip(children, cells(values), strict=True))


def by_site(names: NameIndex, name: Name, value: object) -> dict[Name, Any]:
    """The sites that `name` stands for, each with its part of `value`."""
    if not names.is_stem(name):
        return {name: value}
    found: dict[Name, Any] = {}
    for child, part in by_label(names, name, value):
        for site, share in by_site(names, child, part).items():
            if site in found:
                raise given_twice(site)
            found[site] = share
    return found


def by_heading(names: NameIndex, stem: Name, frame: Frame) -> list[tuple[Name, Series]]:
    """As `by_label`, for a frame with a row for each value of the stem and a column a site."""
    headings, children = [column.name for column in frame.columns], names.children(stem)
    if len(headings) != len(children) or not counts_up(headings):
        children = matched(names, stem, headings)
    return list(zip(children, frame.columns, strict=True))


def given_twice(name: Name) -> InvalidValueError:
    return InvalidValueError(f"{label(name)} is given twice. Give each value once.")


def matched(names: NameIndex, stem: Name, labels: Sequence[Any]) -> list[Name]:
    """The name under `stem` that each label stands for."""
    found = []
    for each in labels:
        if (name := names.under(stem, each)) is None:
            known = [as_name(parts(child)[len(parts(stem)) :]) for child in names.children(stem)]
            shown = [k[0] if isinstance(k, tuple) and len(k) == 1 else k for k in known]
            raise InvalidValueError(
                f"{stem!r} is given with the label {each!r}, and its sites have the labels "
                f"{_some(shown)}. Use those. {_IN_ORDER}"
            )
        found.append(name)
    return found


def is_default(index: Index) -> bool:
    """Whether these are the labels that pandas makes up, which say no more than a list does."""
    return index is None or (index.name is None and counts_up(index))


def counts_up(labels: object) -> bool:
    """Whether these are 0, 1, 2 and so on."""
    array = np.asarray(labels, None if hasattr(labels, "dtype") else object)
    return array.ndim == 1 and bool((array == np.arange(len(array))).all())


def are_dates(labels: Iterable[Any]) -> bool:
    """Whether all are dates, times or pandas' periods."""
    return all(isinstance(each, datetime.date) or hasattr(each, "ordinal") for each in labels)


def _names_all(names: NameIndex, stem: Name, index: Index) -> bool:
    return not is_default(index) and all(names.under(stem, each) for each in index)


def _row(headings: list[Any], values: Sequence[Any]) -> Any:
    return list(values) if counts_up(headings) else Row(zip(headings, values, strict=True))


class Row(dict[Any, Any]):
    """One row of a frame, by heading."""


class Orders:
    """Reads series and frames as arrays, and remembers in which order each set of labels came."""

    def __init__(self) -> None:
        self._seen: dict[frozenset[Any], tuple[Name, list[Any]]] = {}

    def values(self, name: Name, value: object) -> Any:
        """What is left of `value` without its outermost labels."""
        if isinstance(value, Row):
            return self._sorted(name, list(value), list(value.values()))
        if isinstance(value, Frame):
            value = self.rows(name, value)
        if not isinstance(value, Series):
            return value
        if value.index is None:
            return value.values
        if value.index.dtype.kind not in "iufMm":
            return self._sorted(name, value.index.tolist(), value.values)
        if not value.index.is_monotonic_increasing:
            raise _out_of_order(name, value.index[:7].tolist())
        return value.values

    def rows(self, name: Name, frame: Frame) -> Series:
        """A frame whose columns are the elements of an array, as a series of its rows."""
        headings = [column.name for column in frame.columns]
        columns = self._sorted(name, headings, [column.values for column in frame.columns])
        if all(getattr(c, "dtype", np.dtype(object)).kind in "biuf" for c in columns) and columns:
            stack = np.ma.stack if any(map(np.ma.isMaskedArray, columns)) else np.stack
            return Series(stack(columns, 1), frame.index)
        return Series(list(map(list, zip(*map(cells, columns), strict=True))), frame.index)

    def _sorted(self, name: Name, labels: list[Any], values: object) -> Any:
        texts = [label(each) if isinstance(each, tuple) else str(each) for each in labels]
        numbered = [match for text in texts if (match := _NUMBERED.fullmatch(text))]
        if len(numbered) == len(texts) and len({match[1] for match in numbered}) == 1:
            numbers = [float(match[2]) for match in numbered]
            if numbered[0][1] and sorted(numbers) == list(range(len(numbers))):
                return taken(values, np.argsort(numbers))
            _require_ascending(name, labels, numbers)
        elif are_dates(labels):
            _require_ascending(name, labels, labels)
        first, order = self._seen.setdefault(frozenset(texts), (name, texts))
        if order != texts:
            raise InvalidValueError(
                f"{name!r} has the labels {_some(texts)}, which came earlier, for {first!r}, as "
                f"{_some(order)}. An array's elements have no names to match them by. Put all in "
                f"the order of the simulator's array, as .loc[labels] does. {_IN_ORDER}"
            )
        return values


def _require_ascending(name: Name, labels: list[Any], keys: list[Any]) -> None:
    if any(earlier > later for earlier, later in itertools.pairwise(keys)):
        raise _out_of_order(name, labels)


def _out_of_order(name: Name, labels: list[Any]) -> InvalidValueError:
    return InvalidValueError(
        f"{name!r} is an array, and its labels are out of order: {_some(labels)}. To follow the "
        f"labels, sort by their numbers or dates, as .sort_index() does. {_IN_ORDER}"
    )


def aligned(columns: Mapping[Any, Any], axis: str) -> tuple[dict[Any, Any], Index]:
    """The values of columns that share an axis, in one order, and the labels of that order.

    The longest series gives the order. A label that another lacks is a gap there.
    """
    values = {key: c.values if isinstance(c, Series) else c for key, c in columns.items()}
    indexes = {
        key: c.index for key, c in columns.items() if isinstance(c, Series) and c.index is not None
    }
    if not indexes:
        return values, None
    longest = max(indexes, key=lambda key: len(indexes[key]))
    order = indexes[longest]
    bare = [key for key, column in columns.items() if key not in indexes and column is not None]
    for key, index in indexes.items():
        if index is order or index.equals(order):
            continue
        problem = None
        if not (index.is_unique and order.is_unique):
            problem = "some of them twice"
        elif np.count_nonzero((places := index.get_indexer(order)) >= 0) < len(index):
            problem = "and neither has all of the other's"
        elif bare and (np.diff(places[places >= 0]) < 0).any():
            problem = f"and {label(bare[0])} has no labels"
        if problem:
            raise InvalidValueError(
                f"{label(longest)} and {label(key)} label their {axis} differently, {problem}: "
                f"{_some(order[:7].tolist())} and {_some(index[:7].tolist())}. Join them in one "
                "DataFrame. To pair the values in the order that they have, give each .to_numpy()."
            )
        values[key] = taken(values[key], places)
    return values, order


def taken(values: Any, places: Any) -> Any:
    """The values at `places`, with a gap for each -1."""
    if isinstance(values, list) or not len(values):
        return [values[place] if place >= 0 else None for place in places.tolist()]
    taken = values[places]
    if (places < 0).any():
        taken = np.ma.masked_array(taken)
        taken[places < 0] = np.ma.masked
    return taken


def _some(items: Sequence[Any]) -> str:
    return ", ".join(map(repr, items[:6])) + (", ..." if len(items) > 6 else "")
