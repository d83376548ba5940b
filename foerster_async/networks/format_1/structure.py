"""The layout as the flow reads it: columns, the order of drawing, groups and neighbourhoods.

A continuous slot is one *column*, and a finite one has a column for each label. *Plain* slots,
those outside exchangeable groups, come first: targets, then free slots, then known inputs. Groups
follow, member by member, and embeddings come last. Slots are drawn in that order, and a *place* is
a position in it.
"""

from dataclasses import dataclass

import numpy as np

from foerster_async.data.layout import (
    CONTEXT,
    FARTHEST,
    FREE,
    KNOWN,
    TARGET,
    Layout,
    columns_per_slot,
)
from foerster_async.model.supports import Array
from foerster_async.networks.arrays import Tensor, namespace
from foerster_async.networks.format_1.grids import grids_of, neighbourhoods, patches_of, stretches

_SMALLEST_GRID = 48
"""A grid with fewer plain columns is not treated as a series or an image."""
_MOST_UNTIED = 512
"""In a grid with more free columns, each stretch shares one set of weights."""
_SPAN, _LONGEST_SPAN = 16, 128
"""The span of a plate or a large group, and the largest group that is trained whole."""


@dataclass(frozen=True)
class Group:
    """Exchangeable members. Their weights are tied, and their order cannot matter."""

    places: Array
    """(members, slots per member), ordered by role like the plain ones."""
    columns: Array
    """(members, columns per member)"""
    span: int
    """How many members are drawn together in training. Later ones are drawn like the last."""


class Structure:
    """Tables of indices. Those such as `slot`, `role` and `kind` have an entry for each place, and
    those that begin with `column_` one for each column."""

    def __init__(self, layout: Layout) -> None:
        trials = range(len(layout.plates))
        groups = [*(plate.slots for plate in layout.plates), *layout.exchangeable]
        taken = np.zeros(layout.slots, bool)
        members = {}
        for index, slots in enumerate(groups):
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
        self.uniform = np.isin(self.slot, layout.uniform)
        place_of = np.argsort(self.slot)

        widths = columns_per_slot(self.classes)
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
        grids = [np.where(grid < 0, -1, plain_column[grid]) for grid in grids_of(layout)]
        grids = [grid for grid in grids if (grid >= 0).sum() >= _SMALLEST_GRID]
        self.patches = [patches_of(grid) for grid in grids if grid.max() >= self.target_end]

        leader = self._leaders(grids)
        _, self.table_row, counts = np.unique(leader, return_inverse=True, return_counts=True)
        """For each plain column that can be drawn, its row of "traces", which it may share."""
        self.table_rows, self.table_share = len(counts), 1 / counts[self.table_row]
        self.untied_end = int(np.append(self.table_share < 1, True).argmax())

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

    def columns(self, values: Tensor) -> Tensor:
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
                _, first, stretch = np.unique(
                    stretches(grid)[free], return_index=True, return_inverse=True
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
            windows = neighbourhoods(grid)
            cells = grid.reshape(len(windows), -1)
            add(self.column_place[cells[cells >= 0]], windows[np.nonzero(cells >= 0)[0]])
        return np.concatenate(blocks, 1)

    def trained(self, role: int) -> Array:
        """The places with this role that training asks for."""
        places = np.concatenate(
            [np.arange(self.plain), *(group.places[: group.span].ravel() for group in self.groups)]
        )
        return places[self.role[places] == role]
