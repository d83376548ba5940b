"""The examples of a simulator's `given` values, read before anything else is known of it."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.model.axes import Axes
from foerster_async.model.names import Name, NameIndex, label, parts
from foerster_async.model.supports import Array
from foerster_async.parsing.arrangement import Arrangement, Source, disagreement, scatter
from foerster_async.parsing.containers import (
    Frame,
    Series,
    count_axes,
    holds_containers,
    is_container,
    length_of,
    objects,
    opened,
    without_labels,
)
from foerster_async.parsing.group_labels import tidy
from foerster_async.parsing.headings import Headings
from foerster_async.parsing.labels import Orders
from foerster_async.parsing.long_tables import too_flat
from foerster_async.parsing.nesting import Columns, Flattener
from foerster_async.parsing.ragged import Ragged, TooFlat
from foerster_async.parsing.sites import Sites
from foerster_async.parsing.texts import repair_for_text, spells_a_number

_GIVE_ALL = "A given value can have no gaps. Fill it in, or leave out the rows that lack it."


@dataclass(frozen=True)
class Examples:
    """The values of one site in each of the design's data sets."""

    values: Array
    """(examples, *longest counts, *shape of one value). An absent member copies a real one."""
    counts: tuple[Array, ...]
    """For each plate, (examples, *outer lengths). It is zero inside an absent outer member."""
    exists: Array
    """(examples, *longest counts)."""


class Design:
    """What was passed as `design=`: one observation in any form, or a list of several."""

    def __init__(self, given: object) -> None:
        self._given = opened(given)
        self._found: dict[tuple[Name, tuple[Name, ...]], Examples] = {}

    def examples(self, name: Name, plates: Axes) -> Examples:
        """The values of a site that lies in `plates`. Any counts are taken."""
        key = name, tuple(axis.name for axis in plates)
        if key not in self._found:
            axes = tuple(axis._replace(fewest=1, most=2**62) for axis in plates)
            self._found[key] = _examples(name, axes, self._columns(name, axes))
        return self._found[key]

    def _columns(self, name: Name, axes: Axes) -> Columns:
        site_axes = {name: axes} if axes else {}
        sites = Sites(NameIndex([name]), lambda _: None, site_axes, [name], partial=True)
        flattener = Flattener(sites, Headings(sites, "design="), Orders())
        given = self._given
        many = isinstance(given, list | tuple) and (not axes or _are_data_sets(given, name, axes))
        # The site may be a column of a table that is given for a plate further in.
        for look_in in lambda data_set: data_set, _last_table:
            columns = flattener.many(map(look_in, given)) if many else flattener.one(look_in(given))
            if columns.by_place:
                return columns
        raise InvalidValueError(
            f"design= has no values for {name!r}, which the simulator takes with given. Give it a "
            f"column {parts(name)[-1]!r}{_instead_of(given)}."
        )


def _last_table(data_set: object) -> Any:
    values = map(opened, data_set.values()) if isinstance(data_set, Mapping) else ()
    return [{}, *(value for value in values if isinstance(value, Frame))][-1]


def _are_data_sets(items: Any, name: Name, axes: Axes) -> bool:
    """Whether a list holds whole data sets, and not the rows of one table."""
    first, outermost = opened(items[0]) if items else None, parts(axes[0].name)[0]
    if not isinstance(first, Mapping):
        return not isinstance(first, Series)
    if outermost in first:  # a label in a row, and a list or a table in a data set
        return is_container(type(first[outermost])) or length_of(first[outermost]) is not None
    if any(is_container(type(value)) or holds_containers(value) for value in first.values()):
        return True
    # A row has a single value for its outcome, even if its covariates are a vector.
    lists = sum(count_axes(value) > 0 for value in first.values())
    own = name if name in first else parts(name)[-1]
    lengths = {length_of(item.get(own)) for item in items if isinstance(item, Mapping)}
    return None not in lengths and (len(lengths) > 1 or lists > 1 or lists == len(first))


def _instead_of(given: object) -> str:
    if not isinstance(given, Frame | Mapping):
        return ""
    return f". It has {[heading for heading, _ in given.items()][:12]}"


def _examples(name: Name, axes: Axes, columns: Columns) -> Examples:
    def row_words(row: int) -> str:
        return f" in example {row} of design=" if columns.rows > 1 else " in design="

    by_place = columns.by_place
    if not axes:
        by_place = {p: [_single_if_repeated(c) for c in column] for p, column in by_place.items()}
    try:
        sources = {p: Source(name, axes, Ragged.of(c, 1 + len(axes))) for p, c in by_place.items()}
    except TooFlat:
        raise too_flat(name, axes) from None
    arrangement = Arrangement(columns.rows, sources, row_words, lambda _: _GIVE_ALL)
    for depth in range(len(axes)):
        arrangement.add(axes[: depth + 1])
    shape, counts = arrangement.shape(axes), tuple(arrangement.counts.values())
    exists = np.arange(shape[-1]) < counts[-1][..., None] if axes else np.ones(shape, bool)
    elements = {}
    for place, source in sources.items():
        read = _typed(name, source.ragged.cells)
        values, seen, clash = scatter(arrangement.slots(place), *read, math.prod(shape))
        if clash:
            raise disagreement(name, arrangement.where(axes, clash[0]), *clash[1:])
        if (lacking := exists.ravel() & ~seen.reshape(len(seen), -1).all(1)).any():
            where = arrangement.where(axes, int(lacking.argmax()))
            raise InvalidValueError(f"{name!r} is missing{where}. {_GIVE_ALL}")
        values[~exists.ravel()] = values[0]
        elements[place[1]] = values.reshape(*shape, *values.shape[1:])
    values = _assembled(name, elements)
    if not axes and (values == values[:1]).all():
        return Examples(values[:1], (), exists[:1])
    return Examples(values, counts, exists)


def _single_if_repeated(cell: object) -> Any:
    """A column of a table that never changes is a single value. Any other is a vector."""
    if not isinstance(cell, Series):
        return cell
    values = np.asarray(without_labels(cell))
    return values[0] if len(values) and (values == values[:1]).all() else values


def _typed(name: Name, column: Any) -> tuple[Array, Array]:
    """Cells as numbers, or as objects if they are labels, and where they are present."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        values = np.asarray(column)
        return values, ~np.ma.getmaskarray(column) & (values == values)
    rows = column.tolist() if isinstance(column, np.ndarray) else list(column)
    if any(hasattr(kind, "__len__") and kind is not str for kind in set(map(type, rows))):
        rows = [
            r if isinstance(r, str) else np.asarray(without_labels(r), object).tolist()
            for r in rows
        ]
    table = np.array(rows, object)
    items = [None if tidy(i) is None else i.strip() if type(i) is str else i for i in table.flat]
    known = [item for item in items if item is not None]
    present = np.array([item is not None for item in items], bool).reshape(table.shape)
    if all(isinstance(item, numbers.Real | np.bool_) for item in known):
        filled = [False if item is None else item for item in items]
        return np.array(filled).reshape(table.shape), present
    _require_labels(name, known)
    return objects(items).reshape(table.shape), present


def _require_labels(name: Name, items: list[Any]) -> None:
    """Refuse what is no number and was hardly meant as a label, such as numbers read as text."""
    distinct = list(dict.fromkeys(map(str, items)))
    if any(isinstance(item, list) for item in items):
        raise InvalidValueError(f"The values of {name!r} in design= have different shapes.")
    if other := [item for item in items if not isinstance(item, str | numbers.Real)]:
        raise InvalidValueError(
            f"{name!r} in design= has {other[0]!r}, and a given value is a number, a vector or a "
            "text. Convert it to one of those."
        )
    numeric = [text for text in distinct if spells_a_number(text.replace(",", "."))]
    if 2 * len(numeric) > len(distinct) and not all(text.isdecimal() for text in numeric):
        odd = next((text for text in distinct if not spells_a_number(text)), distinct[0])
        raise InvalidValueError(
            f"{name!r} in design= has numbers as text, such as {odd!r}.{repair_for_text(odd)}"
        )


def _assembled(name: Name, elements: Mapping[tuple[int, ...] | None, Array]) -> Array:
    """A site's values, from its one column or from a column for each element."""
    if set(elements) == {None}:
        return elements[None]
    given = [element for element in elements if element is not None]
    shape = tuple(max(axis) + 1 for axis in zip(*given, strict=False))
    if len(elements) != math.prod(shape) or {len(e or ()) for e in elements} != {len(shape)}:
        first = label((parts(name)[-1], *[0] * len(shape)))
        raise InvalidValueError(
            f"design= has {len(elements)} columns for {name!r}, which do not fill the shape "
            f"{shape}. Give one for each element, counted from zero as in {first!r}."
        )
    stacked = np.stack([elements[element] for element in sorted(given)], -1)
    return stacked.reshape(*stacked.shape[:-1], *shape)
