"""Fits the tests that notice an unusual combination of ordinary values.

Each test looks at a few slots, and applies when all of them are observed. Half of the rows fit the
tests. The other half, fully observed, sets how far out is too far for all tests together. A mask
only takes tests away, so no mask raises more false alarms than that.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from foerster_async.model.supports import Array

BINS = 32
SIDES = {1: BINS, 2: BINS, 3: BINS // 2}
"""The side of a grid, by its number of slots."""
MOST_LABELS = BINS // 2
RARE = 30
LABEL_DISTANCE = 6
"""A cell with another label is as far away as one so many bins off."""
FALSE_ALARMS = 0.001
"""For each kind of test."""
PAIRS, ALL_TRIPLES, MOST_IN_RELATION = 2048, 8, 64
CHUNK_VALUES = 2**20

Members = tuple[int, ...]


def bin_edges(columns: Array, classes: Array) -> Array:
    """(slots, BINS - 1). Half by rank and half by width, so that both crowds and gaps have room.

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

    def far(self, bins: Array) -> Array:
        """(tests, rows): 1 where a row's cell is far from every simulation."""
        cells = np.add.reduce((bins[self.members] >> self._coarsening) * self._strides)
        cells += self._starts
        return self._bits.take(cells >> 3) >> (cells & 7) & 1


def residuals(columns: Array, members: Array, weights: Array, starts: Array) -> Array:
    """(relations, rows): weighted sums of consecutive runs of `members`."""
    return np.add.reduceat(columns[members] * weights[:, None], starts)


def partners(bins: Array) -> list[list[int]]:
    """For each slot, the earlier ones that it depends on most, in its level or in its spread.

    Earlier ones, because a prefix is a common mask, as of trials.
    """
    level = _standardised(bins)
    features = level, _standardised(np.abs(level))
    count, size = int(np.clip(PAIRS // len(bins), 2, 12)), max(CHUNK_VALUES // len(bins), 1)
    found = []
    for start in range(0, len(bins), size):
        rows = slice(start, start + size)
        ties = sum((a[rows] @ b[: rows.stop].T) ** 2 for a in features for b in features)
        for slot, row in enumerate(np.asarray(ties), start):
            best = np.argpartition(-row[:slot], count)[:count] if slot > count else np.arange(slot)
            found.append(best[np.argsort(-row[best], kind="stable")].tolist())
    return found


def grid_members(near: Sequence[Sequence[int]], usable: Array) -> Iterator[Array]:
    """The single slots, the pairs and the triples that get a grid."""
    slots = range(len(near))
    triples = [(*near[slot][:2], slot) for slot in slots[2 : PAIRS // 16]]
    if len(near) <= ALL_TRIPLES:
        triples = list(itertools.combinations(slots, 3))
    pairs = [(other, slot) for slot in slots for other in near[slot]]
    for order, sets in enumerate([[(slot,) for slot in slots], pairs, triples], 1):
        members = np.array(sets, np.int32).reshape(-1, order)
        yield members[usable[members].all(1)]


def fit_grids(bins: Array, classes: Array, members: Array) -> tuple[Array, Array]:
    """The grids that have a cell far from every row, and those cells as packed bits."""
    (tests, order), half = members.shape, bins.shape[1] // 2
    side = SIDES[order]
    cells = cells_of(bins, members) + (np.arange(tests, dtype=np.int32) * side**order)[:, None]
    labelled = classes[members] > 0
    rare = _rare_labels(bins[:, :half], classes)[:, :: BINS // side]

    def growing(rows: slice) -> Iterator[Array]:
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
    for near in growing(slice(half)):
        held = held[:, ~near.reshape(-1)[held].all(0)]
        if held.shape[1] <= allowed:
            break
        radius += 1
    near = next(itertools.islice(growing(slice(None)), radius + 1 + 200 // half, None))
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


def relation_members(near: Sequence[Sequence[int]], variable: Array) -> list[Members]:
    """Sets of slots, smallest first, in which the last is regressed on the others."""
    sets: set[Members] = set()
    for slot, others in enumerate(near):
        choices = [[other] for other in others] + [others[:size] for size in (2, 4, 8)]
        if slot < MOST_IN_RELATION:
            choices += [
                list(range(slot)),
                np.flatnonzero(variable[:slot] == variable[slot]).tolist(),
            ]
        if len(near) <= ALL_TRIPLES:
            choices += map(list, itertools.combinations(range(slot), 2))
        sets.update((*sorted(choice), slot) for choice in choices if choice)
    return sorted(sets, key=lambda members: (len(members), members))


def fit_relations(columns: Array, sets: Sequence[Members]) -> tuple[Array, Array, Array, Array]:
    """Members, weights, starts and centres. A residual more than 1 from its centre is unusual."""
    half = columns.shape[1] // 2
    mean = columns[:, :half].mean(1)
    centred = columns - mean[:, None]
    kept: list[Array] = []
    slopes: list[Array] = []
    worst = np.zeros(columns.shape[1] - half)
    for size, group in itertools.groupby(sets, len):
        alike = np.array(list(group)) if size <= half // 4 else np.zeros((0, size), int)
        step = max(CHUNK_VALUES // (size * columns.shape[1]), 1)
        for members in (alike[start : start + step] for start in range(0, len(alike), step)):
            useful, weights, errors = _regress(centred[members], half)
            kept += list(members[useful])
            slopes += list(weights)
            worst = np.maximum(worst, errors.max(0, initial=0))
    # The largest of few rows says little about the next, so the margin grows as they get fewer.
    limit = max(np.sort(worst)[-1 - int(FALSE_ALARMS * len(worst))], 1) * (1.15 + 30 / half)
    flat = np.concatenate([np.zeros(0, int), *kept]).astype(np.int32)
    weights = (np.concatenate([np.zeros(0), *slopes]) / limit).astype(np.float32)
    starts = np.cumsum([0, *map(len, kept)], dtype=np.int32)[:-1]
    return flat, weights, starts, residuals(mean[:, None], flat, weights, starts)[:, 0]


def _regress(values: Array, half: int) -> tuple[Array, Array, Array]:
    """Which regressions explain much; their weights, and their errors on the second half, both
    in units of a large error on the first. `values` is (sets, members, rows)."""
    first = values[..., :half].astype(float)
    moments = first @ first.swapaxes(1, 2) / half
    among = moments[:, :-1, :-1] + 1e-9 * np.eye(values.shape[1] - 1)
    weights = np.c_[-np.linalg.solve(among, moments[:, :-1, -1:])[..., 0], np.ones(len(values))]
    variance = np.einsum("si,sij,sj->s", weights, moments, weights)
    useful = variance < 0.8 * moments[:, -1, -1]
    errors = np.abs(weights[useful, None].astype(values.dtype) @ values[useful])[:, 0]
    rank = half - 1 - math.floor(FALSE_ALARMS * half)
    large = np.partition(errors[:, :half], rank, 1)[:, rank]
    large = np.maximum(large, 3.3 * np.sqrt(np.maximum(variance[useful], 1e-8)))[:, None]
    return useful, weights[useful] / large, errors[:, half:] / large


def _standardised(columns: Array) -> Array:
    centred = columns.astype(np.float32) - columns.mean(1, keepdims=True, dtype=np.float32)
    return centred / (centred.std(1, keepdims=True) + 1e-3)
