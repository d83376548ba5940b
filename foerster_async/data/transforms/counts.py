"""Transforms of whole numbers, which a network draws as points of a cell around each."""

import math

import numpy as np

from foerster_async.data.transforms.base import Transform
from foerster_async.model import supports
from foerster_async.model.distributions.namespaces import arrays as special
from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.supports import Array, Shape, Support, limits

_LARGEST_COUNT = 2.0**63 - 1024
_EDGE_SD = 0.8
"""Of the half-normal that spreads the lowest or highest count: it starts at a density of one."""


class Counting(Transform):
    """A log-like scale on which each count owns a cell. The first and last cells are half lines."""

    dequantises = reads_uniform = True

    def __init__(self, support: Support, slots: Shape | None = None) -> None:
        super().__init__(support, slots)
        self.low, self.high = (np.asarray(limit) for limit in limits(support))

    def forward(self, values: Array) -> Array:
        return np.arcsinh(values)

    def inverse(self, reals: Array) -> Array:
        counts = np.clip(np.rint(np.sinh(np.clip(reals, -50, 50))), self.low, self.high)
        return np.clip(counts, -_LARGEST_COUNT, _LARGEST_COUNT).astype(np.int64)

    def log_slope(self, reals: Array) -> Array:
        return math.log(2) - np.logaddexp(reals, -reals)

    def dequantise(self, values: Array, uniform: Array, wide: bool = False) -> tuple[Array, Array]:
        points, log_density = self._spread(values, uniform, wide)
        reals = np.arcsinh(points)
        return reals, self.log_slope(reals) - log_density

    def _spread(self, values: Array, uniform: Array, wide: bool = False) -> tuple[Array, Array]:
        """A point in each count's cell, and its log density there."""
        counts, low, high = self._cells(values)
        side = np.where(counts <= low, -1.0, np.where(counts >= high, 1.0, 0.0))
        offsets, log_density = uniform - 0.5, np.zeros(uniform.shape)
        edge = side != 0
        normal = special.ndtri((1 + uniform[edge]) / 2)
        depth = _EDGE_SD * normal
        offsets[edge] = side[edge] * ((np.sinh(depth) if wide else depth) - 0.5)
        log_density[edge] = -(normal**2) / 2 - math.log(_EDGE_SD / 2) - LOG_ROOT_2PI
        if wide:
            log_density[edge] -= np.log(np.cosh(depth))
        return counts + offsets, log_density

    def _cells(self, values: Array) -> tuple[Array, Array, Array]:
        """The count in each slot, and the lowest and highest that `inverse` could give there."""
        return values, self.low, self.high


class Parts(Counting):
    """All counts but the last, which takes what they leave of the total."""

    def __init__(self, support: supports.Composition) -> None:
        super().__init__(support, (support.shape[-1] - 1,))

    def forward(self, values: Array) -> Array:
        return super().forward(values[..., :-1])

    def inverse(self, reals: Array) -> Array:
        running = np.minimum(super().inverse(reals).cumsum(-1, float), self.high)
        total = np.broadcast_to(self.high, (*reals.shape[:-1], 1))
        return np.diff(running, prepend=0, append=total).astype(np.int64)

    def _cells(self, values: Array) -> tuple[Array, Array, Array]:
        counts = values[..., :-1]
        return counts, self.low, self.high - (counts.cumsum(-1) - counts)


class RisingCounts(Counting):
    """A count that would fall below the one before it is equal to that."""

    def inverse(self, reals: Array) -> Array:
        return np.maximum.accumulate(super().inverse(reals), -1)

    def _cells(self, values: Array) -> tuple[Array, Array, Array]:
        first = np.arange(values.shape[-1]) == 0
        return values, np.where(first, self.low, np.roll(values, 1, -1)), self.high
