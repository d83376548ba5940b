"""Notices an observation that is unlike anything simulated: a value, or a combination of them."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.data.codec import Codec
from foerster_async.data.layout import FARTHEST, TARGET
from foerster_async.fitted import combinations
from foerster_async.fitted.combinations import (
    BINS,
    CHUNK_VALUES,
    FALSE_ALARMS,
    MOST_LABELS,
    SIDES,
    bins_of,
    residuals,
)
from foerster_async.model.supports import Array

MARGIN = 0.15
FEWEST_ROWS, MOST_ROWS, MOST_WATCHED = 32, 8192, 4096


@dataclass(frozen=True, eq=False)
class Familiar:
    """What ordinary observations look like. All but the ranges see slots as a network does."""

    low: Array
    high: Array
    """For each slot, the range that it stays in, on the real line."""
    watched: Array
    """The slots that the other tests look at. Those name each by its position here."""
    edges: Array
    singles: Array
    single_cells: Array
    pairs: Array
    pair_cells: Array
    triples: Array
    triple_cells: Array
    """Grids over the bins of a few slots, with a bit for each cell far from every simulation."""
    members: Array
    weights: Array
    starts: Array
    centres: Array
    """Linear relations, one after another: sums that stay within 1 of their centres."""

    @classmethod
    def fit(cls, codec: Codec, values: Array) -> "Familiar":
        """`values` are encoded training rows."""
        layout, values = codec.layout, codec.layout.as_normal(values)
        varies = (layout.role != TARGET) & (codec.scaling.scale > 0)
        watched = np.flatnonzero(varies)[: MOST_WATCHED * (len(values) >= FEWEST_ROWS)]
        rows = int(np.clip(CHUNK_VALUES // max(len(watched), 1), 1024, MOST_ROWS))
        columns = np.ascontiguousarray(values[:rows, watched].T, np.float32)
        classes = layout.classes[watched]
        edges = combinations.bin_edges(columns, classes)
        bins = np.zeros(columns.shape, np.int16)
        for row, edge, column in zip(bins, edges, columns, strict=True):
            row[:] = np.searchsorted(edge, column)
        near = combinations.partners(bins) if len(watched) else []
        grids = [
            part
            for members in combinations.grid_members(near, classes <= MOST_LABELS)
            for part in combinations.fit_grids(bins, classes, members)
        ]
        sets = combinations.relation_members(near, layout.variable[watched])
        relations = combinations.fit_relations(columns, sets)
        return cls(*[*_ranges(codec, values), watched.astype(np.int32), edges, *grids, *relations])

    @property
    def _grids(self) -> tuple[tuple[Array, Array], ...]:
        return (
            (self.singles, self.single_cells),
            (self.pairs, self.pair_cells),
            (self.triples, self.triple_cells),
        )

    def check(self, slots: int) -> None:
        """Raise a ValueError unless the stored parts fit together, and fit so many slots."""

        def indices(array: Array, axes: int, stop: int) -> bool:
            whole = array.dtype == np.int32 and array.ndim == axes
            return whole and bool(((array >= 0) & (array < stop)).all())

        def numbers(array: Array, shape: tuple[int, ...]) -> bool:
            return array.dtype.kind == "f" and array.shape == shape and not np.isnan(array).any()

        watched, starts = self.watched.size, self.starts
        fits = [
            numbers(self.low, (slots,)) and numbers(self.high, (slots,)),
            indices(self.watched, 1, slots) and numbers(self.edges, (watched, BINS - 1)),
            indices(self.members, 1, watched) and numbers(self.weights, self.members.shape),
            indices(starts, 1, self.members.size) and numbers(self.centres, starts.shape),
            all(
                indices(members, 2, watched)
                and members.shape[1] == order
                and cells.dtype == np.uint8
                and cells.shape == (len(members), SIDES[order] ** order // 8)
                for order, (members, cells) in enumerate(self._grids, 1)
            ),
        ]
        if not all(fits) or (self.low > self.high).any() or (np.diff(starts) <= 0).any():
            raise ValueError("its ranges of ordinary observations do not fit its variables")

    def outside(self, reals: Array, observed: Array, like: Array | slice) -> Array:
        """(rows, slots): the observed slots beyond every simulated value of those `like` them."""
        return observed & ((reals < self.low[like]) | (reals > self.high[like]))

    def unfamiliar(self, values: Array, observed: Array) -> dict[int, Array]:
        """By row, the fewest slots whose values no simulation came near together."""
        found: dict[int, Array] = {}
        width = self.members.size + self._all_grids.members.size + self.edges.size
        size = max(CHUNK_VALUES // max(width, 1), 1)
        for start in range(0, len(values), size):
            columns, seen = (a[start : start + size].T[self.watched] for a in (values, observed))
            for row, members in self._failed_tests(columns, seen).items():
                found[start + row] = self.watched[members]
        return found

    def _failed_tests(self, columns: Array, seen: Array) -> dict[int, Array]:
        failed: dict[int, Array] = {}
        if len(self.starts):
            sums = residuals(
                np.where(seen, columns, np.nan), self.members, self.weights, self.starts
            )
            for row, test in _first_of(np.abs(sums - self.centres[:, None]) > 1):
                stop = self.starts[test + 1] if test + 1 < len(self.starts) else None
                failed[row] = self.members[self.starts[test] : stop]
        grids = self._all_grids
        if (far := grids.far(bins_of(columns, self.edges))).any():
            for row, test in _first_of(far & seen[grids.members].all(0)):
                members = grids.members[: grids.orders[test], test]
                if row not in failed or len(failed[row]) > len(members):
                    failed[row] = members
        return failed

    @functools.cached_property
    def _all_grids(self) -> combinations.Grids:
        return combinations.Grids(self._grids)


def _first_of(failed: Array) -> list[tuple[int, int]]:
    """From (tests, rows), each row that failed a test, with the first such test."""
    if not failed.any():
        return []
    rows = np.flatnonzero(failed.any(0))
    return list(zip(rows.tolist(), failed[:, rows].argmax(0).tolist(), strict=True))


def _ranges(codec: Codec, values: Array) -> tuple[Array, Array]:
    """The range of the rows, widened by as much as any of them lies beyond all the others."""
    layout = codec.layout
    low, high = values.min(0).astype(float), values.max(0).astype(float)
    for plate in layout.plates:  # its members share one range
        members = plate.slots.reshape(math.prod(plate.slots.shape[:-1]), -1)
        low[members], high[members] = low[members].min(0), high[members].max(0)
    numeric = (layout.classes == 0) & (layout.role != TARGET)
    sample = values[: max(4 * CHUNK_VALUES // values.shape[1], 1024), numeric]
    beyond = np.zeros(len(sample))
    if len(sample) >= 4 and sample.size:
        ordered = np.partition(sample, [0, 1, -2, -1], 0)
        span = np.maximum(ordered[-2] - ordered[1], 1)
        np.maximum.at(beyond, sample.argmin(0), (ordered[1] - ordered[0]) / span)
        np.maximum.at(beyond, sample.argmax(0), (ordered[-1] - ordered[-2]) / span)
    margin = MARGIN + np.sort(beyond)[-1 - int(FALSE_ALARMS * len(beyond))]
    # Few rows leave the spread in doubt as well, as Student's t allows for.
    reach = -scipy.special.stdtrit(max(len(values) - 1, 1), FALSE_ALARMS / (2 * len(low)))
    reach = min(reach, FARTHEST)
    ends = (
        np.minimum(low - margin * (high - low), -reach),
        np.maximum(high + margin * (high - low), reach),
    )
    low, high = (codec.scaling.inverse(end, slice(None)) for end in ends)
    rounding, labels = 1e-6 * np.abs(low) * (low == high), layout.classes > 0
    return np.where(labels, -np.inf, low - rounding), np.where(labels, np.inf, high + rounding)
