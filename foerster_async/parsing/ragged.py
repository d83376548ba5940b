"""The values of a site in nested plates, where each group has its own count."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.parsing.containers import Frame, Series, cells, is_gap, is_nan, opened

GAP, NAN = -1, -2
"""The count of a list that was left out, and of one that NaN stood in for."""
_NONE = np.zeros(0, int)


class TooFlat(Exception):
    """There is a single value where a list belongs. The caller knows which site to name."""


@dataclass(frozen=True)
class Level:
    """The members of one plate, from all groups together and in any order."""

    counts: Array
    """For each member of the level above, how many of these are its own, or `GAP` or `NAN`."""
    parents: Array
    """For each member, its place in the level above."""
    positions: Array
    """For each member, how many members of its parent were given before it."""
    labels: Array | None = None
    """Objects, with None for a member that has no label."""

    @classmethod
    def even(cls, groups: int, count: int) -> Self:
        """`count` members for each of `groups`."""
        parents, positions = np.divmod(np.arange(groups * count), max(count, 1))
        return cls(np.full(groups, count), parents, positions)

    def __len__(self) -> int:
        return len(self.parents)


@dataclass(frozen=True)
class Ragged:
    """A flat column of cells, and the member that each belongs to.

    The outermost level has a single parent, to which all cells belong if there are no levels.
    Several cells may belong to one member, as a group's value is repeated down a long table.
    """

    cells: Any
    """An array or a list."""
    levels: tuple[Level, ...]
    members: Array
    """For each cell, its member's place in the last level."""

    @classmethod
    def of(cls, value: object, depth: int) -> "Ragged":
        """From lists, arrays and series that lie `depth` deep."""
        if isinstance(value, Ragged):
            if len(value.levels) != depth:
                raise TooFlat
            return value
        if not depth:
            return cls([value], (), np.zeros(1, int))
        if is_gap(value) or is_nan(value):
            unsaid = Level(np.array([GAP if is_gap(value) else NAN]), _NONE, _NONE)
            return cls([], (unsaid, *[Level(_NONE, _NONE, _NONE)] * (depth - 1)), _NONE)
        items = _listed(value)
        if isinstance(items, np.ndarray) and items.ndim >= depth and items.dtype != object:
            return cls._of_array(items, depth)
        if depth == 1 and Ragged not in map(type, items):
            return cls(items, (Level.even(1, len(items)),), np.arange(len(items)))
        return cls._stacked([cls.of(item, depth - 1) for item in cells(items)], depth - 1)

    @classmethod
    def _of_array(cls, array: Array, depth: int) -> "Ragged":
        levels = [Level.even(1, len(array))]
        for count in array.shape[1:depth]:
            levels.append(Level.even(len(levels[-1]), count))
        flat = array.reshape(len(levels[-1]), *array.shape[depth:])
        return cls(flat, tuple(levels), np.arange(len(flat)))

    @classmethod
    def _stacked(cls, items: Sequence["Ragged"], depth: int) -> "Ragged":
        """With a new outermost level, whose members are these items of `depth` levels."""
        top = Level.even(1, len(items))
        if len(items) == 1:
            return cls(items[0].cells, (top, *items[0].levels), items[0].members)
        levels, starts = [top], np.arange(len(items))
        for each in ([item.levels[n] for item in items] for n in range(depth)):
            sizes = np.array(list(map(len, each)), int)
            labels = None
            if any(level.labels is not None for level in each):
                labels = np.concatenate(
                    [np.full(len(e), None) if e.labels is None else e.labels for e in each]
                )
            counts = _joined([level.counts for level in each])
            parents = _joined([level.parents for level in each]) + np.repeat(starts, sizes)
            levels.append(Level(counts, parents, _joined([e.positions for e in each]), labels))
            starts = np.cumsum(sizes) - sizes
        members = _joined([item.members for item in items])
        members += np.repeat(starts, [len(item.members) for item in items])
        return cls(_joined_cells([item.cells for item in items]), tuple(levels), members)

    def regrouped(self, levels: Sequence[Level], members: Array) -> "Ragged":
        """With `levels` in place of the outermost, whose items become these `members` of the last.

        If there are levels below it, no two items may become the same member.
        """
        if len(self.levels) == 1:
            return Ragged(self.cells, tuple(levels), members[self.members])
        _, below, *others = self.levels
        counts = np.full(len(levels[-1]), GAP)
        counts[members] = below.counts
        below = dataclasses.replace(below, counts=counts, parents=members[below.parents])
        return Ragged(self.cells, (*levels, below, *others), self.members)


def _listed(value: object) -> Array | list[Any]:
    value = opened(value)
    if isinstance(value, Frame):  # a row for each group, and a column for each of its members
        return list(zip(*(cells(column.values) for column in value.columns), strict=True))
    value = value.values if isinstance(value, Series) else value
    if isinstance(value, list | tuple | range):
        return value if isinstance(value, list) else list(value)
    if not getattr(value, "ndim", 0):
        raise TooFlat
    return np.asanyarray(value)


def _joined(arrays: Sequence[Array]) -> Array:
    return np.concatenate([_NONE, *arrays])


def _joined_cells(columns: Sequence[Any]) -> Any:
    columns = [column for column in columns if len(column)]
    forms = {(c.dtype, c.shape[1:]) if isinstance(c, np.ndarray) else None for c in columns}
    if len(forms) != 1 or None in forms:
        return [cell for column in columns for cell in cells(column)]
    masked = any(map(np.ma.isMaskedArray, columns))
    return np.ma.concatenate(columns) if masked else np.concatenate(columns)
