"""From rows of slots to the arrays of each level, in NumPy.

The members of all rows are laid end to end, so a batch may mix rows whose plates have different
lengths, and lengths are data to the compiled code. NaN marks a value that is not there. Every array
has a first axis of batches, since training packs many at once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from foerster_async.data.layout import Layout, PlateSlots
from foerster_async.model.supports import Array, Shape
from foerster_async.networks.arrays import Tensor, present
from foerster_async.networks.flow.levels import Level, OneHot, plates_of, root_inputs

NEIGHBOUR_DISTANCES = (1, 3, 9)
"""The distances, in blocks and in both directions, at which a series' blocks read each other."""


class Blocks(NamedTuple):
    """All members of a plate, in blocks of a few. This is what the encoder pools."""

    values: Tensor
    """(observable slots, members of a block, blocks). A series adds those of the step before."""
    parent: Tensor | None
    """(blocks,) the member of the parent level; None where each has equally many blocks."""
    position: Tensor | None
    """(axes, blocks) for an ordered plate."""
    linked: Tensor | None
    """(neighbours, blocks) for an ordered plate: one where that neighbour is of the same series."""


class Asked(NamedTuple):
    """The members to be drawn, equally many for each asked member of the parent level."""

    inputs: Tensor
    """(slots, asked) what is observed of the member and of its neighbours."""
    values: Tensor
    """(drawable slots, asked) those that are wanted."""
    member: Tensor
    block: Tensor
    position: Tensor
    """(axes, asked)"""
    lagged: Tensor | None
    """(lags, drawable slots, asked) the wanted values of the members just before."""
    moments: Tensor | None
    """(3, drawable columns, asked) the count, sum and sum of squares of all wanted before."""


class Batch(NamedTuple):
    """One entry for each level. The root has no blocks, and a level may have nothing asked."""

    blocks: tuple[Blocks | None, ...]
    asked: tuple[Asked | None, ...]
    embeddings: Tensor


def first_batch(batches: Batch) -> Batch:
    """Without the axis of batches."""

    def first(level: Any) -> Any:
        return level and type(level)(*(array if array is None else array[0] for array in level))

    blocks, asked = tuple(map(first, batches.blocks)), tuple(map(first, batches.asked))
    return Batch(blocks, asked, batches.embeddings[0])


class AskedSlots(NamedTuple):
    """Where the asked members' slots lie in the flat vector, with -1 for none."""

    slots: Array
    lagged: Array


class Members:
    """Where one level's members lie in a vector that holds all rows of a batch, one after another.

    Each of `pieces` is the level's plate at some lengths, and the starts of the rows that have it.
    Members are numbered by parent and then by position. Number -1 is a member without slots.
    """

    def __init__(self, level: Level, pieces: Sequence[tuple[PlateSlots, Array]]) -> None:
        self.level, width = level, level.plate.image_width
        slots, lengths, cells, parents, corners, sizes = [], [], [], [], [], []
        self.parents = self.count = 0
        for plate, starts in pieces:
            count = len(starts) * int(np.prod(plate.slots.shape[:-2]))
            own = plate.slots[..., level.order]
            placed = np.where(own < 0, -1, np.add.outer(starts, own))
            slots.append(placed.reshape(count * plate.length, len(level.order)))
            shape = (plate.length // width, width) if width else (plate.length,)
            cell, corner = _tiled(shape, level.block)
            firsts = self.count + plate.length * np.arange(count)
            numbers = np.where(cell[:, None] < 0, -1, cell[:, None] + firsts[:, None])
            cells.append(numbers.reshape(len(cell), -1))
            parents.append(np.repeat(self.parents + np.arange(count), cell.shape[1]))
            corners.append(np.tile(corner, count))
            sizes.append(np.broadcast_to(corner.max(1, keepdims=True) + 1, corners[-1].shape))
            lengths.append(np.full(count, plate.length))
            self.parents, self.count = self.parents + count, self.count + count * plate.length
        self.slots = np.concatenate([*slots, np.full((1, len(level.order)), -1)])
        lengths_by_parent = np.concatenate(lengths)
        self.firsts = np.cumsum(lengths_by_parent) - lengths_by_parent
        self._length = np.repeat(lengths_by_parent, lengths_by_parent)
        place = np.arange(self.count) - np.repeat(self.firsts, lengths_by_parent)
        self.position = np.array(np.divmod(place, width) if width else [place], np.int32)

        cell = np.concatenate(cells, 1)
        self.block = np.zeros(self.count + 1, np.int32)
        self.block[cell] = np.arange(cell.shape[1])
        steps = [cell, *self.neighbours(cell, np.array([[-1]]))] if level.differenced else [cell]
        observable = self.slots[:, level.targets :]
        self._block_slots = np.concatenate([np.moveaxis(observable[s], -1, 0) for s in steps])
        parent, corner = np.concatenate(parents).astype(np.int32), np.concatenate(corners, 1)
        even = np.array_equal(parent, np.arange(len(parent)) * self.parents // len(parent))
        moved = corner + block_offsets(level)[..., None]
        linked = ((moved >= 0) & (moved < np.concatenate(sizes, 1))).all(1)
        self._block_tables = (
            None if even and not len(parent) % self.parents else parent,
            *((corner.astype(np.int32), linked) if level.plate.ordered else (None, None)),
        )

    def blocks(self, observed: Array) -> Blocks:
        tables = (
            None if table is None else np.broadcast_to(table, (len(observed), *table.shape))
            for table in self._block_tables
        )
        return Blocks(observed.take(self._block_slots, 1), *tables)

    def neighbours(self, members: Array, offsets: Array) -> Array:
        """(offsets, ...): the members at these offsets from some, within the same series."""
        width = self.level.plate.image_width or 1
        offsets = offsets.reshape(*offsets.shape, *[1] * members.ndim)
        moved = self.position[:, members] + offsets
        inside = (
            (members >= 0) & (moved >= 0).all(1) & (moved[:, 0] * width < self._length[members])
        )
        if self.level.plate.image_width:
            return np.where(
                inside & (moved[:, 1] < width), members + offsets[:, 0] * width + offsets[:, 1], -1
            )
        return np.where(inside, members + offsets[:, 0], -1)


def block_offsets(level: Level) -> Array:
    """(neighbours, axes): the blocks that a block of an ordered plate reads."""
    if level.plate.image_width:
        return np.array([[0, -1], [0, 1], [-1, 0], [1, 0]])
    return np.array([[side * distance] for distance in NEIGHBOUR_DISTANCES for side in (-1, 1)])


def _tiled(shape: Shape, block: Shape) -> tuple[Array, Array]:
    """A grid's positions as (members of a block, blocks), and each block's place (axes, blocks)."""
    counts = [-(-size // side) for size, side in zip(shape, block, strict=True)]
    corner = np.indices(counts).reshape(len(shape), 1, -1)
    place = corner * np.reshape(block, (-1, 1, 1)) + np.indices(block).reshape(len(shape), -1, 1)
    inside = (place < np.reshape(shape, (-1, 1, 1))).all(0)
    return np.where(inside, np.ravel_multi_index(tuple(place), shape, "clip"), -1), corner[:, 0]


class Packer:
    """Packs batches that each hold so many rows of each of some layouts."""

    def __init__(self, levels: tuple[Level, ...], mix: Sequence[tuple[Layout, int]]) -> None:
        self._levels, self._layouts = levels, [layout for layout, _ in mix]
        ends = np.cumsum([layout.slots * rows for layout, rows in mix])
        starts = [
            end - layout.slots * np.arange(rows, 0, -1)
            for (layout, rows), end in zip(mix, ends, strict=True)
        ]
        plates = zip(*map(plates_of, self._layouts), strict=True)
        self.members = [
            Members(level, list(zip(own, starts, strict=True)))
            for level, own in zip(levels, plates, strict=True)
        ]
        self._root_inputs, self._embeddings = (
            np.concatenate([np.add.outer(*pair) for pair in zip(slots, starts, strict=True)], 1)
            for slots in zip(
                *(root_inputs(layout, levels) for layout in self._layouts), strict=True
            )
        )
        self._one_hot = [OneHot(level.classes[: level.drawable]) for level in levels]

    def pack(
        self,
        observed: Sequence[Array],
        wanted: Sequence[Array],
        most: Sequence[int] | None = None,
        rng: np.random.Generator | None = None,
    ) -> tuple[Batch, list[AskedSlots | None]]:
        """The first two have (batches, rows, slots) values for each layout, and NaN elsewhere.

        All members with anything wanted are asked, or else the `most` for each level, at random.
        """
        seen = _flat([_unpadded(*pair) for pair in zip(self._layouts, observed, strict=True)])
        values, batches = _flat(wanted), len(seen)
        root, rows = self.members[0], self.members[0].count
        slots = root.slots[:-1, : root.level.drawable].T
        row = np.broadcast_to(np.arange(rows, dtype=np.int32), (batches, rows))
        inputs = seen.take(self._root_inputs, 1)
        asked: list[Asked | None] = [
            Asked(inputs, values.take(slots, 1), row, row, row[:, None], None, None)
        ]
        chosen: list[AskedSlots | None] = [AskedSlots(slots[None], slots[None, :0])]
        needed = self._needed(values == values) if len(self.members) > 1 else {}
        for number, level in enumerate(self._levels[1:], 1):
            parents, count = asked[level.parent or 0], None if most is None else most[number]
            found: tuple[Asked | None, AskedSlots | None] = None, None
            if parents is not None and (needed[number].any() if count is None else count):
                found = self._ask(number, seen, values, needed[number], parents.member, count, rng)
            asked.append(found[0])
            chosen.append(found[1])
        blocks = (None, *(members.blocks(seen) for members in self.members[1:]))
        return Batch(blocks, tuple(asked), seen.take(self._embeddings, 1)), chosen

    def _needed(self, wanted: Array) -> dict[int, Array]:
        """For each plate, (batches, members): those that are wanted, or hold any that is."""
        needed: dict[int, Array] = {}
        for number, members in reversed(list(enumerate(self.members))[1:]):
            own = np.logical_or.reduce(
                wanted.take(members.slots[:-1, : members.level.drawable].T, 1), 1
            )
            for child in members.level.children:
                own |= np.logical_or.reduceat(needed[child], self.members[child].firsts, 1)
            needed[number] = own
        return needed

    def _ask(
        self,
        number: int,
        seen: Array,
        values: Array,
        needed: Array,
        parents: Tensor,
        most: int | None,
        rng: np.random.Generator | None,
    ) -> tuple[Asked, AskedSlots]:
        members, level = self.members[number], self._levels[number]
        batch = np.arange(len(seen))[:, None]
        listed = np.flatnonzero(needed)
        starts = np.searchsorted(listed, (members.firsts + members.count * batch).ravel())
        counts = np.diff(starts, append=len(listed))
        parent = (parents + members.parents * batch)[:, None]
        start, count = starts[parent], np.where(parents[:, None] < 0, 0, counts[parent])
        most = int(count.max()) if most is None else most
        offset = 0 if rng is None else rng.random(count.shape)
        turn = ((np.arange(most)[:, None] + offset) * (np.maximum(count, most) / most)).astype(int)
        entry = np.where(turn < count, start + turn, -1).reshape(len(seen), -1)
        member = np.append(listed % members.count, -1)[entry]

        def slots_of(which: Array, kept: slice) -> Array:
            """(batches, neighbours, slots, asked) from (neighbours, batches, asked)."""
            return members.slots[:, kept][which].transpose(1, 0, 3, 2)

        def gathered(source: Array, slots: Array) -> Array:
            return source[batch[..., None, None], slots]

        around = np.concatenate([member[None], members.neighbours(member, level.window)])
        inputs = gathered(seen, slots_of(around, slice(level.targets, None)))
        own = slots_of(member[None], slice(level.drawable))
        before = slots_of(members.neighbours(member, level.lags), slice(level.drawable))
        lagged = moments = None
        if level.sequential:
            lagged = gathered(values, before)
            slots = members.slots[listed % members.count, : level.drawable]
            x, there = present(
                self._one_hot[number](values[listed[:, None] // members.count, slots])
            )
            sums = np.zeros((len(x) + 1, 3, x.shape[1]))
            np.cumsum(np.stack([there, x, x * x], 1), 0, float, sums[1:])
            first = np.broadcast_to(start, turn.shape).reshape(entry.shape)
            earlier = sums[np.maximum(entry, first)] - sums[first]
            moments = earlier.transpose(0, 2, 3, 1).astype(values.dtype)
        asked = Asked(
            inputs.reshape(len(seen), -1, member.shape[1]),
            gathered(values, own)[:, 0],
            member.astype(np.int32),
            members.block[member],
            members.position[:, member].swapaxes(0, 1),
            lagged,
            moments,
        )
        return asked, AskedSlots(own[:, 0], before)


def _flat(pieces: Sequence[Array]) -> Array:
    """(batches, all slots + 1). Slot -1 is NaN."""
    first = pieces[0]
    rows = [piece.reshape(len(first), -1) for piece in pieces]
    return np.concatenate([*rows, np.full((len(first), 1), np.nan, first.dtype)], 1)


def _unpadded(layout: Layout, observed: Array) -> Array:
    """With NaN past the end of each list."""
    for plate in layout.plates:
        if plate.length_slot is not None:
            length = np.rint(np.expm1(observed[..., plate.length_slot, None, None]))
            observed = observed.copy()
            inside = np.arange(plate.length)[:, None] < length
            observed[..., plate.slots] = np.where(inside, observed[..., plate.slots], np.nan)
    return observed
