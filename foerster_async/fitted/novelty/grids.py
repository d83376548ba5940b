"""Occupancy grids over the binned values of one, two or three slots.

The cells that hold a training row are dilated until they cover nearly all held-out rows. A value in
any other cell is unusual: it lies in a gap or off a curve, or has labels that never occur together.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from foerster_async.fitted.novelty import CHUNK_VALUES, FALSE_ALARMS, FEW_SLOTS
from foerster_async.model.supports import Array

BINS = 32
SIDES = {1: BINS, 2: BINS, 3: BINS // 2}
"""The side of a grid, by its number of slots, which is called its order."""
MOST_LABELS = BINS // 2
RARE = 30
"""A label with fewer training rows than this is never called unusual."""
LABEL_DISTANCE = 6
"""A cell with another label is as far away as one so many bins off."""
PAIRS = 2048
"""About how many pairs of slots get a grid."""


def bin_edges(columns: Array, classes: Array) -> Array:
    """(slots, BINS - 1). A blend of quantiles and even steps, to resolve both peaks and gaps.

    A label falls into the bin of twice its code, which a coarser grid still tells apart.
    """
    edges = np.empty((len(columns), BINS - 1), np.float32)
    for edge, column, labels in zip(edges, columns, classes, strict=True):
        distinct = np.unique(column).astype(float)
        if labels:
            edge[:] = np.arange(BINS - 1) // 2 + 0.5
        elif len(distinct) <= BINS:
            edge[:] = np.finfo(np.float32).max
            edge[: len(distinct) - 1] = (distinct[1:] + distinct[:-1]) / 2
        else:
            position = np.linspace(0, 1, len(distinct)) + (distinct - distinct[0]) / np.ptp(
                distinct
            )
            edge[:] = np.interp(np.arange(1, BINS) * 2 / BINS, position, distinct)
    return edges


def bins_of(columns: Array, edges: Array) -> Array:
    """(slots, rows) from (slots, rows)."""
    return (columns[:, None] > edges[..., None]).sum(1, dtype=np.int16)


def cells_of(bins: Array, members: Array) -> Array:
    """(tests, rows): the flat position in each test's grid."""
    side = SIDES[members.shape[1]]
    bins = bins // (BINS // side)
    cells = bins[members[:, 0]]
    for column in members.T[1:]:
        cells = cells * side + bins[column]
    return cells


class Grids:
    """Grids of all orders, the lowest first, laid out so that one look-up serves them all."""

    def __init__(self, fitted: Sequence[tuple[Array, Array]]) -> None:
        """`fitted` has the members and the bits of each order, from one up."""
        counts, axes = [len(members) for members, _ in fitted], np.arange(len(fitted))[:, None]
        self.orders = np.repeat(list(SIDES), counts)
        self.members = np.hstack(
            [members.T[axes[:, 0].clip(max=members.shape[1] - 1)] for members, _ in fitted]
        ).astype(np.intp)
        """(most slots, tests), with the last slot repeated where a grid has fewer."""
        sides = np.repeat(list(SIDES.values()), counts)
        strides = sides ** (self.orders - 1 - axes).clip(0) * (axes < self.orders)
        starts = np.cumsum(sides**self.orders) - sides**self.orders
        self._coarsening, self._strides, self._starts = (
            part[..., None].astype(np.int32) for part in (np.log2(BINS // sides), strides, starts)
        )
        self._bits = np.concatenate([bits.ravel() for _, bits in fitted])

    def is_empty(self, bins: Array) -> Array:
        """(tests, rows): 1 where no training row came near a row's cell."""
        cells = np.add.reduce((bins[self.members] >> self._coarsening) * self._strides)
        cells += self._starts
        return self._bits.take(cells >> 3) >> (cells & 7) & 1


def related_slots(bins: Array) -> list[list[int]]:
    """For each slot, the earlier ones that it depends on most, in its level or in its spread.

    Earlier ones, because an observation often has only the first trials or steps.
    """
    level = _standardised(bins)
    features = level, _standardised(np.abs(level))
    count, size = int(np.clip(PAIRS // len(bins), 2, 12)), max(CHUNK_VALUES // len(bins), 1)
    found = []
    for start in range(0, len(bins), size):
        rows = slice(start, start + size)
        dependence = sum((a[rows] @ b[: rows.stop].T) ** 2 for a in features for b in features)
        for slot, row in enumerate(np.asarray(dependence), start):
            best = np.argpartition(-row[:slot], count)[:count] if slot > count else np.arange(slot)
            found.append(best[np.argsort(-row[best], kind="stable")].tolist())
    return found


def candidates(related: Sequence[Sequence[int]], usable: Array) -> Iterator[Array]:
    """The single slots, the pairs and the triples that get a grid."""
    slots = range(len(related))
    triples = [(*related[slot][:2], slot) for slot in slots[2 : PAIRS // 16]]
    if len(related) <= FEW_SLOTS:
        triples = list(itertools.combinations(slots, 3))
    pairs = [(other, slot) for slot in slots for other in related[slot]]
    for order, sets in enumerate([[(slot,) for slot in slots], pairs, triples], 1):
        members = np.array(sets, np.int32).reshape(-1, order)
        yield members[usable[members].all(1)]


def fit(bins: Array, classes: Array, members: Array) -> tuple[Array, Array]:
    """The grids that have a cell far from every row, and those cells as packed bits."""
    (tests, order), half = members.shape, bins.shape[1] // 2
    side = SIDES[order]
    cells = cells_of(bins, members) + (np.arange(tests, dtype=np.int32) * side**order)[:, None]
    labelled = classes[members] > 0
    rare = _rare_labels(bins[:, :half], classes)[:, :: BINS // side]

    def dilations(rows: slice) -> Iterator[Array]:
        """The cells within 0, 1, 2, ... bins of these rows."""
        near = np.zeros((tests, *[side] * order), bool)
        near.reshape(-1)[cells[:, rows]] = True
        for axis in range(order):
            np.moveaxis(near, axis + 1, 1)[rare[members[:, axis]]] = True
        for radius in itertools.count(1):
            yield near.reshape(tests, side**order)
            for axis in range(order):
                along, other = np.moveaxis(near, axis + 1, 1), labelled[:, axis]
                before = along.copy(order="K")
                before[other] = False
                along[:, 1:] |= before[:, :-1]
                along[:, :-1] |= before[:, 1:]
                if radius == LABEL_DISTANCE:
                    along[other] = along[other].any(1, keepdims=True)

    radius, held = 0, cells[:, half:]
    allowed = int(FALSE_ALARMS * held.shape[1])
    for near in dilations(slice(half)):
        held = held[:, ~near.reshape(-1)[held].all(0)]
        if held.shape[1] <= allowed:
            break
        radius += 1
    # One more bin is a margin, and few rows get a wider one.
    near = next(itertools.islice(dilations(slice(None)), radius + 1 + 200 // half, None))
    useful = ~near.all(1)
    return members[useful], np.packbits(~near[useful], 1, bitorder="little")


def _rare_labels(bins: Array, classes: Array) -> Array:
    """(slots, BINS): the labels of which too little was seen, and the bins that no label has.

    A label that never came is not rare but unusual, unless others of its slot are rare.
    """
    rare = np.zeros((len(bins), BINS), bool)
    for slot in np.flatnonzero((classes > 0) & (classes <= MOST_LABELS)):
        counts = np.bincount(bins[slot], minlength=BINS)
        rare[slot] = counts < RARE
        if not counts[rare[slot]].any():
            rare[slot, : 2 * classes[slot] : 2] = False
    return rare


def _standardised(columns: Array) -> Array:
    centred = columns.astype(np.float32) - columns.mean(1, keepdims=True, dtype=np.float32)
    return centred / (centred.std(1, keepdims=True) + 1e-3)
