"""The fitted tests of one model, and their use on observations."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.data.codec import Codec
from foerster_async.data.layout import FARTHEST, TARGET, Layout
from foerster_async.fitted.novelty import CHUNK_VALUES, FALSE_ALARMS, grids, regressions
from foerster_async.fitted.novelty.grids import BINS, MOST_LABELS, SIDES
from foerster_async.model.supports import Array

MARGIN = 0.15
"""The least fraction by which a slot's range is extended at each end."""
FEWEST_ROWS, MOST_ROWS, MOST_WATCHED = 32, 8192, 4096
"""Grids and regressions are fitted to this range of rows, and to at most so many slots."""


class Outlier(NamedTuple):
    slots: Array
    jointly: bool
    """Whether each value is ordinary, and only their combination is not."""


@dataclass(frozen=True, eq=False)
class NoveltyDetector:
    """Ranges are on the real line, before scaling. The other tests read standardised slots."""

    low: Array
    high: Array
    """For each slot, the range that it stays in."""
    watched: Array
    """The slots that grids and regressions read. They refer to each by its position here."""
    edges: Array
    """Of each watched slot's bins."""
    singles: Array
    single_cells: Array
    pairs: Array
    pair_cells: Array
    triples: Array
    triple_cells: Array
    """For each order of grid, their slots, and a bit for each cell that is far from every row."""
    members: Array
    weights: Array
    starts: Array
    centres: Array
    """The regressions, as weighted sums that ordinarily stay within 1 of their centres."""

    @classmethod
    def fit(cls, codec: Codec, values: Array) -> "NoveltyDetector":
        """`values` are encoded training rows."""
        layout, values = codec.layout, codec.layout.as_normal(values)
        varies = (layout.role != TARGET) & (codec.scaling.scale > 0)
        watched = np.flatnonzero(varies)[: MOST_WATCHED * (len(values) >= FEWEST_ROWS)]
        rows = int(np.clip(CHUNK_VALUES // max(len(watched), 1), 1024, MOST_ROWS))
        columns = np.ascontiguousarray(values[:rows, watched].T, np.float32)
        classes = layout.classes[watched]
        edges = grids.bin_edges(columns, classes)
        bins = np.zeros(columns.shape, np.int16)
        for row, edge, column in zip(bins, edges, columns, strict=True):
            row[:] = np.searchsorted(edge, column)
        related = grids.related_slots(bins) if len(watched) else []
        cells = [
            part
            for members in grids.candidates(related, classes <= MOST_LABELS)
            for part in grids.fit(bins, classes, members)
        ]
        linear = regressions.fit(columns, regressions.candidates(related, layout.variable[watched]))
        return cls(*[*_ranges(codec, values), watched.astype(np.int32), edges, *cells, *linear])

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

    def outliers(
        self, layout: Layout, fitted_at: Layout, reals: Array, values: Array, observed: Array
    ) -> dict[int, Outlier]:
        """By row, what is unusual. The arrays are (rows, slots) of `layout`.

        `fitted_at` is the layout of the training rows, whose plates may have other lengths. Every
        member is held to the range of its plate, and those that both layouts have to all the tests.
        """
        same_range: Array | slice = slice(None)
        values, seen, shared = layout.as_normal(values), observed, None
        if layout is not fitted_at:
            same_range, shared = layout.slots_in(fitted_at, None), fitted_at.slots_in(layout)
            values, seen = values[:, shared], observed[:, shared] & (shared >= 0)
        found = {
            row: Outlier(slots if shared is None else shared[slots], len(slots) > 1)
            for row, slots in self._smallest_failures(values, seen).items()
        }
        outside = observed & ((reals < self.low[same_range]) | (reals > self.high[same_range]))
        for row in np.flatnonzero(outside.any(1)).tolist() if outside.any() else ():
            found[row] = Outlier(np.flatnonzero(outside[row]), False)
        return found

    def _smallest_failures(self, values: Array, observed: Array) -> dict[int, Array]:
        """By row, the slots of the smallest grid or regression that it fails."""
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
            sums = regressions.residuals(
                np.where(seen, columns, np.nan), self.members, self.weights, self.starts
            )
            for row, test in _first_of(np.abs(sums - self.centres[:, None]) > 1):
                stop = self.starts[test + 1] if test + 1 < len(self.starts) else None
                failed[row] = self.members[self.starts[test] : stop]
        every = self._all_grids
        if (empty := every.is_empty(grids.bins_of(columns, self.edges))).any():
            for row, test in _first_of(empty & seen[every.members].all(0)):
                members = every.members[: every.orders[test], test]
                if row not in failed or len(failed[row]) > len(members):
                    failed[row] = members
        return failed

    @functools.cached_property
    def _all_grids(self) -> grids.Grids:
        return grids.Grids(self._grids)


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
    least = -scipy.special.stdtrit(max(len(values) - 1, 1), FALSE_ALARMS / (2 * len(low)))
    least = min(least, FARTHEST)
    ends = (
        np.minimum(low - margin * (high - low), -least),
        np.maximum(high + margin * (high - low), least),
    )
    low, high = (codec.scaling.inverse(end, slice(None)) for end in ends)
    # With no item to read, a network cannot carry over what it learned from short lists.
    for slot in (plate.length_slot for plate in layout.plates):
        if slot is not None and values[:, slot].min() > 0:
            low[slot] = max(low[slot], math.log1p(0.5))
    rounding, labels = 1e-6 * np.abs(low) * (low == high), layout.classes > 0
    return np.where(labels, -np.inf, low - rounding), np.where(labels, np.inf, high + rounding)
