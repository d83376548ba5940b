"""The layout as the flow reads it: columns, the order of drawing, groups and neighbourhoods.

A continuous slot is one *column*, and a finite one has a column for each label. *Plain* slots,
those outside exchangeable groups, come first: targets, then free slots, then known inputs. Groups
follow, member by member, and embeddings come last. Slots are drawn in that order, and a *place* is
a position in it.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.backends.flow.arrays import namespace
from foerster_async.backends.layout import CONTEXT, FREE, KNOWN, TARGET, Layout
from foerster_async.model.supports import Array

FARTHEST = 30
_SHORTEST_AXIS = 12
_SMALLEST_GRID = 48
_MOST_CHANNELS = 16
_PATCHES = {1: (12, 8), 2: (5, 4)}  # size and stride, by the number of axes
_MOST_UNTIED = 512
_STRETCHES = {1: 16, 2: 4}  # along each axis
_REACH = {1: 4, 2: 2}
_SPAN, _LONGEST_SPAN = 16, 128


@dataclass(frozen=True)
class Group:
    """Exchangeable members. Their weights are tied, and their order cannot matter."""

    places: Array
    """(members, slots per member), ordered by role like the plain ones."""
    columns: Array
    """(members, columns per member)"""
    span: int
    """How many members are drawn together in training. Later ones are drawn like the last."""


@dataclass(frozen=True)
class Patches:
    """Overlapping windows on a series or an image, which share weights."""

    columns: Array
    """(patches, columns per patch), with -1 for none."""
    positions: Array
    """(patches, axes), from -1 to 1."""


class Structure:
    """Index arrays. Those named in the singular have an entry for each place or column."""

    def __init__(self, layout: Layout) -> None:
        trials = {group for group, _ in layout.trials}
        taken = np.zeros(layout.slots, bool)
        members = {}
        for index in sorted(range(len(layout.exchangeable)), key=lambda i: i not in trials):
            slots = np.asarray(layout.exchangeable[index])
            if slots.size and not taken[slots].any():
                slots = slots[:, np.argsort(layout.role[slots[0]], kind="stable")]
                members[index], taken[slots] = slots, True
        targets, free, known, context = (
            np.flatnonzero(~taken & (layout.role == role))
            for role in (TARGET, FREE, KNOWN, CONTEXT)
        )
        grouped = [slots.ravel() for slots in members.values()]
        self.slot = np.concatenate([targets, free, known, *grouped, context])
        self.role, self.classes = layout.role[self.slot], layout.classes[self.slot]
        self.drawable = np.isin(self.role, (TARGET, FREE))
        self.boxed = np.isin(self.slot, layout.boxed)
        self.draws_boxed = bool((self.boxed & self.drawable).any())
        place_of = np.argsort(self.slot)

        widths = np.maximum(self.classes, 1)
        self.first_column = np.concatenate([[0], np.cumsum(widths)])
        self.column_place = np.repeat(np.arange(layout.slots), widths)
        label = np.arange(widths.sum()) - self.first_column[self.column_place]
        self.column_label = np.where(self.classes[self.column_place] > 0, label, -1)

        self.column_role = self.role[self.column_place]

        self.plain = len(targets) + len(free)
        """The number of plain places that can be drawn."""
        bounds = [len(targets), self.plain, self.plain + len(known), layout.slots - len(context)]
        self.target_end, self.drawn_end, self.plain_end, self.context_start = self.first_column[
            bounds
        ].tolist()
        self.embedding_starts = (
            self.context_start + np.unique(layout.variable[context], return_index=True)[1]
        )

        plain_column = np.where(taken | (layout.role == CONTEXT), -1, self.first_column[place_of])
        grids = [np.where(grid < 0, -1, plain_column[grid]) for grid in _grids(layout)]
        grids = [grid for grid in grids if (grid >= 0).sum() >= _SMALLEST_GRID]
        self.patches = [_patches(grid) for grid in grids if grid.max() >= self.target_end]

        leader = self._leaders(grids)
        _, self.line, counts = np.unique(leader, return_inverse=True, return_counts=True)
        """For each plain column that can be drawn, the line of a table that it has, or shares."""
        self.lines, self.line_share = len(counts), 1 / counts[self.line]
        self.untied_end = int(np.append(self.line_share < 1, True).argmax())

        self.kind = np.zeros(layout.slots, int)
        """Places of one kind share their weights."""
        firsts, self.kind[: self.plain] = np.unique(
            leader[self.first_column[: self.plain]], return_inverse=True
        )
        self.kinds = len(firsts)
        self.groups = []
        for index, slots in members.items():
            places = place_of[slots]
            columns = np.arange(*self.first_column[[places.min(), places.max() + 1]])
            short = index in trials or len(slots) > _LONGEST_SPAN
            span = min(len(slots), _SPAN) if short else len(slots)
            self.groups.append(Group(places, columns.reshape(len(slots), -1), span))
            self.kind[places] = self.kinds + np.arange(slots.shape[1])
            self.kinds += slots.shape[1]

        self.neighbours = self._neighbours(grids)
        """(places, any) the columns that a place reads through tied weights, with -1 for none."""
        self.has_neighbours = self.neighbours.max(1, initial=-1) >= 0

    def columns(self, values: Any) -> Any:
        """(columns, rows) from (places, rows): values kept within reach, and labels one-hot."""
        if not self.classes.any():
            return values.clip(-FARTHEST, FARTHEST)
        values, label = values[self.column_place], self.column_label[:, None]
        return namespace(values).where(label < 0, values.clip(-FARTHEST, FARTHEST), values == label)

    def _leaders(self, grids: list[Array]) -> Array:
        """For each plain column that can be drawn, the first that has the same weights.

        Training asks for a value of a long series too seldom to fit weights of its own, so each
        stretch of a channel has one set.
        """
        leader = np.arange(self.drawn_end)
        for grid in grids:
            free = (
                (grid >= self.target_end) & (grid < self.drawn_end) & (self.column_label[grid] < 0)
            )
            if free.sum() > _MOST_UNTIED:
                sides = [*[_STRETCHES[grid.ndim - 1]] * (grid.ndim - 1), grid.shape[-1]]
                cells = [
                    i * n // size
                    for i, n, size in zip(free.nonzero(), sides, grid.shape, strict=True)
                ]
                _, first, stretch = np.unique(
                    np.ravel_multi_index(cells, sides), return_index=True, return_inverse=True
                )
                leader[grid[free]] = grid[free][first[stretch]]
        return leader

    def _neighbours(self, grids: list[Array]) -> Array:
        blocks = [np.zeros((len(self.slot), 0), np.int32)]

        def add(places: Array, columns: Array) -> None:
            block = np.full((len(self.slot), columns.shape[-1]), -1, np.int32)
            block[places] = columns
            blocks.append(block)

        for group in self.groups:
            add(group.places, group.columns[:, None])
        for grid in grids:
            reach = _REACH[grid.ndim - 1]
            padding = [(reach, reach)] * (grid.ndim - 1) + [(0, 0)]
            windows = _windows(np.pad(grid, padding, constant_values=-1), 2 * reach + 1, 1)
            cells = grid.reshape(len(windows), -1)
            add(self.column_place[cells[cells >= 0]], windows[np.nonzero(cells >= 0)[0]])
        return np.concatenate(blocks, 1)

    def member_at(self, place: int) -> tuple[int, int]:
        """The group and member of a place that is not plain."""
        index = next(i for i, group in enumerate(self.groups) if place <= group.places[-1, -1])
        places = self.groups[index].places
        return index, int(place - places[0, 0]) // places.shape[1]

    def teachable(self, role: int) -> Array:
        """The places with this role that training asks for."""
        places = np.concatenate(
            [np.arange(self.plain), *(group.places[: group.span].ravel() for group in self.groups)]
        )
        return places[self.role[places] == role]


def _grids(layout: Layout) -> Iterator[Array]:
    """Series and images as slots, (*axes, channels), with -1 for none.

    Arrays with the same long axes are channels of one grid, and so are variables named by an index.
    """
    order = np.argsort(layout.variable, kind="stable")
    sizes = np.bincount(layout.variable, minlength=len(layout.shapes))
    arrays: dict[tuple[int, ...], list[Array]] = defaultdict(list)
    indexed: dict[int, list[int]] = defaultdict(list)
    for slots, shape, index in zip(
        np.split(order, np.cumsum(sizes)[:-1]), layout.shapes, layout.indices, strict=True
    ):
        axes = [axis for axis, size in enumerate(shape) if size >= _SHORTEST_AXIS][:2]
        if axes and len(slots):
            grid = np.moveaxis(slots.reshape(shape), axes, range(len(axes)))
            arrays[grid.shape[: len(axes)]].append(grid.reshape(*grid.shape[: len(axes)], -1))
        elif index:
            indexed[index[-1]].extend(slots)
    if len(indexed) >= _SHORTEST_AXIS:
        steps = [indexed[index][:_MOST_CHANNELS] for index in sorted(indexed)]
        arrays[len(steps),].append(np.array(list(itertools.zip_longest(*steps, fillvalue=-1))).T)
    for channels in arrays.values():
        yield np.concatenate(channels, -1)[..., :_MOST_CHANNELS]


def _windows(grid: Array, size: int, stride: int) -> Array:
    axes = tuple(range(grid.ndim - 1))
    views = np.lib.stride_tricks.sliding_window_view(grid, (size,) * len(axes), axes)
    views = views[(slice(None, None, stride),) * len(axes)]
    return views.reshape(np.prod(views.shape[: len(axes)]), -1)


def _patches(grid: Array) -> Patches:
    size, stride = _PATCHES[grid.ndim - 1]
    padding = [(0, (size - length) % stride) for length in grid.shape[:-1]]
    padded = np.pad(grid, [*padding, (0, 0)], constant_values=-1)
    ticks = [np.linspace(-1, 1, (length - size) // stride + 1) for length in padded.shape[:-1]]
    positions = np.stack(np.meshgrid(*ticks, indexing="ij"), -1)
    return Patches(_windows(padded, size, stride), positions.reshape(-1, len(ticks)))
