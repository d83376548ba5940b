"""From each support to the real line and back, in float64. Rows come first."""

import math
from typing import Any

import numpy as np

from foerster_async.data.layout import fractions_of
from foerster_async.model.distributions.namespaces import arrays as special
from foerster_async.model.supports import Array, Count, Finite, Shape, Simplex, Support, limits

_TINY = 1e-300
_LARGEST_COUNT = 2.0**63 - 1024
_EDGE_SD = 0.8


def transform_for(support: Support) -> "Transform":
    if isinstance(support, Finite):
        return _Codes(support)
    if isinstance(support, Count):
        return Counting(support)
    if isinstance(support, Simplex):
        return _LogRatios(support)
    return (
        Bounded(support)
        if np.isfinite(np.broadcast_arrays(*limits(support))).any()
        else Transform(support)
    )


class Transform:
    """The identity. Subclasses give `log_slope`, log |d forward / d value|, for each slot."""

    def __init__(self, support: Any) -> None:
        self.support = support
        self.shape: Shape = support.shape
        self.probit: Array | bool = False
        """Which elements lie between two bounds."""

    def forward(self, values: Array) -> Array:
        return values

    def inverse(self, reals: Array) -> Array:
        return reals

    def log_slope(self, reals: Array) -> Array:
        return np.zeros_like(reals)


class _Codes(Transform):
    def forward(self, values: Array) -> Array:
        return self.support.codes(values)

    def inverse(self, reals: Array) -> Array:
        return self.support.labels.take(np.rint(reals).astype(np.int64), mode="clip")


class Bounded(Transform):
    """A probit between two bounds, which makes a uniform prior normal; a log beside one."""

    def __init__(self, support: Support) -> None:
        super().__init__(support)
        self._low, self._high = (np.asarray(limit) for limit in limits(support))
        self._floored, self._capped = np.isfinite(self._low), np.isfinite(self._high)
        self.probit = self._floored & self._capped
        self._inside = np.nextafter(self._low, np.inf), np.nextafter(self._high, -np.inf)
        kinds = self.probit, self._floored & ~self._capped, ~self._floored & self._capped
        self._kinds = [
            (k, None if here.all() else here) for k, here in enumerate(kinds) if here.any()
        ]

    def _by_kind(self, both: Any, floored: Any, capped: Any, neither: Array) -> Array:
        """Each element by its own bounds. Only the kinds that occur are computed."""
        with np.errstate(all="ignore"):
            for kind, here in self._kinds:
                found = (both, floored, capped)[kind]()
                neither = found if here is None else np.where(here, found, neither)
        return neither

    def _kept_inside(self, values: Array) -> Array:
        return np.minimum(np.maximum(values, self._inside[0]), self._inside[1])

    def forward(self, values: Array) -> Array:
        inside = self._kept_inside(values)

        def above() -> Array:
            return np.maximum(inside - self._low, _TINY)

        def below() -> Array:
            return np.maximum(self._high - inside, _TINY)

        def probit() -> Array:
            low, high = above(), below()
            nearer = np.maximum(np.minimum(low, high) / (self._high - self._low), _TINY)
            return np.copysign(special.ndtri(nearer), low - high)

        return self._by_kind(probit, lambda: np.log(above()), lambda: -np.log(below()), values)

    def inverse(self, reals: Array) -> Array:
        def between() -> Array:
            gap = (self._high - self._low) * special.ndtr(-np.abs(reals))
            return np.where(reals < 0, self._low + gap, self._high - gap)

        values = self._by_kind(
            between, lambda: self._low + np.exp(reals), lambda: self._high - np.exp(-reals), reals
        )
        return self._kept_inside(values)

    def from_shares(self, shares: Array) -> Array:
        """The inverse of the probits of these shares, for elements between two bounds."""
        return self._kept_inside(self._low + (self._high - self._low) * fractions_of(shares))

    def log_slope(self, reals: Array) -> Array:
        def probit() -> Array:
            return (reals**2 + math.log(2 * math.pi)) / 2 - np.log(self._high - self._low)

        return self._by_kind(probit, lambda: -reals, lambda: reals, np.zeros_like(reals))


class _LogRatios(Transform):
    def __init__(self, support: Simplex) -> None:
        super().__init__(support)
        self.shape = (*support.shape[:-1], support.k - 1)

    def forward(self, values: Array) -> Array:
        logs = np.log(np.maximum(values, _TINY))
        return logs[..., :-1] - logs[..., -1:]

    def _log_shares(self, reals: Array) -> Array:
        return special.log_softmax(np.concatenate([reals, np.zeros_like(reals[..., :1])], -1), -1)

    def inverse(self, reals: Array) -> Array:
        return np.maximum(np.exp(self._log_shares(reals)), _TINY)

    def log_slope(self, reals: Array) -> Array:
        logs = self._log_shares(reals)
        return -logs[..., :-1] - logs[..., -1:] / reals.shape[-1]


class Counting(Transform):
    """A log-like scale on which each count owns a cell. The first and last cells are half lines."""

    def __init__(self, support: Count) -> None:
        super().__init__(support)
        self.low, self.high = (np.asarray(limit) for limit in limits(support))

    def forward(self, values: Array) -> Array:
        return np.arcsinh(values)

    def inverse(self, reals: Array) -> Array:
        counts = np.clip(np.rint(np.sinh(np.clip(reals, -50, 50))), self.low, self.high)
        return np.clip(counts, -_LARGEST_COUNT, _LARGEST_COUNT).astype(np.int64)

    def log_slope(self, reals: Array) -> Array:
        return math.log(2) - np.logaddexp(reals, -reals)

    def spread(self, counts: Array, uniform: Array) -> tuple[Array, Array]:
        """A point in each count's cell, and its log density there."""
        side = np.where(counts <= self.low, -1.0, np.where(counts >= self.high, 1.0, 0.0))
        offsets, log_density = uniform - 0.5, np.zeros(uniform.shape)
        edge = side != 0
        depth = special.ndtri((1 + uniform[edge]) / 2)
        offsets[edge] = side[edge] * (_EDGE_SD * depth - 0.5)
        log_density[edge] = -(depth**2) / 2 - math.log(_EDGE_SD * math.sqrt(math.pi / 2))
        return counts + offsets, log_density

    def log_spread(self, points: Array, counts: Array) -> Array:
        """The log density with which `spread` gives these points for these counts."""
        side = np.where(counts <= self.low, -1.0, np.where(counts >= self.high, 1.0, 0.0))
        depth = (side * (points - counts) + 0.5) / _EDGE_SD
        at_edge = -(depth**2) / 2 - math.log(_EDGE_SD * math.sqrt(math.pi / 2))
        return np.where(side == 0, 0.0, np.where(depth < 0, -np.inf, at_edge))
