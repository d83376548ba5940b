"""Gives every member of every plate its place in arrays that are padded to the longest counts."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.model.axes import Axes
from foerster_async.model.names import Name, label, parts
from foerster_async.model.supports import Array, Shape
from foerster_async.parsing.group_labels import (
    children_of,
    positions_within,
    ranked,
    require_order,
)
from foerster_async.parsing.ragged import GAP, Level, Ragged
from foerster_async.parsing.sites import Place

MOST_PADDING = 2**26
"""How many absent members a plate may have, over all groups and data sets."""


@dataclass(frozen=True)
class Source:
    """The values of a site. Its outermost level is that of the data sets."""

    name: Name
    axes: Axes
    ragged: Ragged


class Arrangement:
    """The lengths, counts and labels of the plates of `rows` data sets.

    Labelled members are put in ascending order, and others stay in the order given. `row_words`
    and `for_gaps` word the errors: they name a data set, and say what to do about a site's gaps.
    """

    def __init__(
        self,
        rows: int,
        sources: Mapping[Place, Source],
        row_words: Callable[[int], str],
        for_gaps: Callable[[Name], str],
    ) -> None:
        self.lengths: dict[Name, int] = {}
        self.counts: dict[Name, Array] = {}
        self.labels: dict[Name, Array] = {}
        self._rows = rows
        self._sources = sources
        self._row_words = row_words
        self._for_gaps = for_gaps
        # For each source, the flat place of each member of its deepest plate so far.
        self._slots = {key: np.arange(rows) for key in sources}

    def shape(self, axes: Axes) -> Shape:
        return (self._rows, *(self.lengths[axis.name] for axis in axes))

    def slots(self, key: Place) -> Array:
        """The flat place of each of a source's cells, once all of its plates have been added."""
        return self._slots[key][self._sources[key].ragged.members]

    def where(self, axes: Axes, slot: int) -> str:
        """Words such as " for subject 'Ann'" for the member at a flat place."""
        row, *positions = map(int, np.unravel_index(slot, self.shape(axes)))
        return member_words(axes, self.labels, row, positions) + self._row_words(row)

    def add(self, axes: Axes, named: Sequence[tuple[Shape, Array]] = ()) -> None:
        """Place the members of the last of these plates. The others have been added.

        `named` has further members that exist: a position in each plate, and a mask of the rows.
        """
        axis, outer = axes[-1], self.shape(axes[:-1])
        levels = {
            key: source.ragged.levels[len(axes)]
            for key, source in self._sources.items()
            if source.axes[: len(axes)] == axes
        }
        positions, labelled = self._positions(axes, levels)
        said = self._agreed_counts(axes, levels, labelled)
        if (wrong := (said >= 0) & ((said < axis.fewest) | (said > axis.most))).any():
            raise self._outside_range(axes, levels, int(wrong.argmax()), said)
        counts = np.maximum(said, axis.fewest).reshape(outer)
        for (*group, position), rows in named:
            if rows.any():
                own = np.moveaxis(counts, 0, -1)[tuple(group)]
                own[rows] = np.maximum(own[rows], position + 1)
        if len(axes) > 1:
            counts *= np.arange(outer[-1]) < self.counts[axes[-2].name][..., None]
        self.counts[axis.name] = counts
        self.lengths[axis.name] = length = int(counts.max(initial=axis.fewest))
        _require_room(axis.name, counts, length)
        for key, level in levels.items():
            self._slots[key] = self._slots[key][level.parents] * length + positions[key]
        if labelled is not None:
            labels = np.full((math.prod(outer), length), None)
            labels[labelled.parents, labelled.positions] = labelled.labels
            self.labels[axis.name] = labels.reshape(*outer, length)

    def _positions(
        self, axes: Axes, levels: Mapping[Place, Level]
    ) -> tuple[dict[Place, Array], Level | None]:
        """Each member's position in its group, and the labelled members of all sources as one."""
        positions = {key: level.positions for key, level in levels.items()}
        labelled = {key: level.labels for key, level in levels.items() if level.labels is not None}
        if not labelled:
            return positions, None
        distinct, places = ranked(np.concatenate(list(labelled.values())))
        if axes[-1].ordered:
            require_order(axes[-1].name, distinct.tolist())
        groups = np.concatenate([self._slots[key][levels[key].parents] for key in labelled])
        given = np.concatenate([positions[key] for key in labelled])
        known = places >= 0
        firsts, members, parents = children_of(groups[known], places[known], len(distinct))
        ascending, found = positions_within(parents), given.copy()
        found[known] = ascending[members]
        ends = np.cumsum(list(map(len, labelled.values())))
        positions |= dict(zip(labelled, np.split(found, ends[:-1]), strict=True))
        self._require_labels(axes, levels, groups[found != given], next(iter(labelled)))
        counts = np.bincount(parents, minlength=math.prod(self.shape(axes[:-1])))
        labels = np.concatenate(list(labelled.values()))[known][firsts]
        return positions, Level(counts, parents, ascending, labels)

    def _require_labels(
        self, axes: Axes, levels: Mapping[Place, Level], reordered: Array, other: Place
    ) -> None:
        """Beside labels that came out of order, a plain list could follow either order."""
        for key, level in levels.items() if len(reordered) else ():
            if np.isin(self._slots[key][level.parents[_unlabelled(level)]], reordered).any():
                heading = parts(axes[-1].name)[-1]
                raise InvalidValueError(
                    f"{self._sources[key].name!r} has no labels, and the {heading} labels of "
                    f"{self._sources[other].name!r} are not in ascending order, so it is unclear "
                    f"which value is whose. Give it as a column of the table, or as a mapping from "
                    f"each {heading} to its value."
                )

    def _agreed_counts(
        self, axes: Axes, levels: Mapping[Place, Level], labelled: Level | None
    ) -> Array:
        """Each group's count, flat, or `GAP` where no source has one."""
        said = np.full(math.prod(self.shape(axes[:-1])), GAP)
        if labelled is not None:
            said = np.where(labelled.counts > 0, labelled.counts, GAP)
        for key, level in levels.items():
            plain = level.counts >= 0
            if level.labels is not None:  # it may lack some of the labels, which are gaps
                plain[level.parents[~_unlabelled(level)]] = False
            slots, counts = self._slots[key][plain], level.counts[plain]
            if (differ := (said[slots] >= 0) & (said[slots] != counts)).any():
                slot, count = int(slots[differ][0]), counts[differ][0]
                name = self._sources[key].name
                other = self._speaker({k: v for k, v in levels.items() if k != key}, slot)
                raise InvalidValueError(
                    f"{name!r}{self.where(axes[:-1], slot)} has {_counted(count, axes)}, and "
                    f"{other!r} has {said[slot]}. "
                    + self._for_gaps(name if count < said[slot] else other)
                )
            said[slots] = counts
        return said

    def _speaker(self, levels: Mapping[Place, Level], slot: int) -> Name:
        """The first site that gives a count for the group at `slot`."""
        keys = (key for key, level in levels.items() if slot in self._slots[key][level.counts >= 0])
        return self._sources[next(keys)].name

    def _outside_range(
        self, axes: Axes, levels: Mapping[Place, Level], slot: int, counts: Array
    ) -> InvalidValueError:
        axis, count = axes[-1], counts[slot]
        kind = "scan" if axis.ordered else "repeat"
        wider = f"Give the {kind} a wider count=, and compile and train again."
        return InvalidValueError(
            f"{self._speaker(levels, slot)!r}{self.where(axes[:-1], slot)} has "
            f"{_counted(count, axes)}, and the {kind} {axis.name!r} allows {axis.fewest} to "
            f"{axis.most}. {wider if count else 'Leave it out.'}"
        )


def scatter(
    slots: Array, values: Array, present: Array, size: int
) -> tuple[Array, Array, tuple[int, object, object] | None]:
    """Cells at their slots among `size`, and where any is present.

    The last result is a slot and two of its values, if cells that share a slot disagree.
    """
    placed = np.zeros((size, *values.shape[1:]), values.dtype)
    seen = np.zeros(placed.shape, bool)
    if present.all():
        placed[slots], seen[slots] = values, True
    else:
        cell, *element = np.nonzero(present)
        placed[slots[cell], *element], seen[slots[cell], *element] = values[present], True
    again = placed[slots]
    differ = present & (again != values) & (values == values)
    if not differ.any():
        return placed, seen, None
    slot = int(slots[np.argwhere(differ)[0][0]])
    return placed, seen, (slot, values[differ][:1].item(), again[differ][:1].item())


def disagreement(name: Name, where: str, one: object, other: object) -> InvalidValueError:
    """The error for a value that differs between the rows that repeat it."""
    return InvalidValueError(
        f"{name!r}{where} is {one!r} in one row and {other!r} in another, and the simulator has a "
        "single value there. Make those rows agree. If it does vary from row to row, move its "
        "site into the innermost repeat. For a posterior for each row, use fa.infer_many."
    )


def member_words(
    axes: Axes, labels: Mapping[Name, Array], row: int, positions: Sequence[int]
) -> str:
    """Words such as " for subject 'Ann', reading at position 2". They are empty outside plates."""
    words = []
    for depth, axis in enumerate(axes, 1):
        found = labels[axis.name][row, *positions[:depth]] if axis.name in labels else None
        shown = repr(found) if isinstance(found, str) else found
        which = f"at position {positions[depth - 1]}" if found is None else shown
        words.append(f"{parts(axis.name)[-1]} {which}")
    return f" for {', '.join(words)}" if words else ""


def _unlabelled(level: Level) -> Array:
    return np.ones(len(level), bool) if level.labels is None else level.labels == np.array(None)


def _counted(count: int, axes: Axes) -> str:
    noun = "step" if axes[-1].ordered else "trial" if len(axes) == 1 else "member"
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _require_room(plate: Name, counts: Array, length: int) -> None:
    if (padding := counts.size * length - int(counts.sum())) > MOST_PADDING:
        raise InvalidValueError(
            f"The counts of {label(plate)!r} are too uneven: padding {counts.size:,} groups to the "
            f"longest, of {length:,}, adds {padding:,} members, and the limit is "
            f"{MOST_PADDING:,}. Use fewer rows of the longest groups, or fewer data sets a call."
        )
