"""Robust changes of scale, fitted to weighted rows, for parameters and for data."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from foerster_async.model.supports import Array

LINEAR_RANGE = 5.0
"""Standardised values beyond this grow only as their logarithm."""
LOGARITHMIC_RANGE = 12.0
"""Data that are further out still, by hundreds of orders of magnitude, are compressed again."""
IDENTITY, ROOT, LOG = POWERS = (1.0, 0.5, 0.0)
LARGEST = 1e150


def compress(values: Array, linear_range: float = LINEAR_RANGE) -> Array:
    """The identity near zero, with logarithmic tails, so that no far row dominates a fit."""
    inner = values.clip(-linear_range, linear_range)
    return inner + np.copysign(np.log1p(np.abs(values - inner)), values)


def expand(values: Array, linear_range: float = LINEAR_RANGE) -> Array:
    """The inverse of `compress`."""
    inner = values.clip(-linear_range, linear_range)
    return inner + np.copysign(np.expm1(np.minimum(np.abs(values - inner), 300)), values)


def centre_and_spread(values: Array, weights: Array) -> tuple[Array, Array]:
    """For each column, the weighted median and a spread that ignores far tails. It is never 0."""
    step = len(values) // 2000 + 1
    low, centre, high = np.quantile(
        values[::step], [0.05, 0.5, 0.95], 0, weights=weights[::step], method="inverted_cdf"
    )
    away = np.abs(values - centre)
    # Where nearly all values are the same, the few others set the scale.
    typical = away.sum(0) / np.maximum(np.count_nonzero(away, 0), 1)
    spread = np.where(high > low, (high - low) / 3.3, typical)
    return centre, np.maximum(np.where(spread > 0, spread, 1e-6), 1e-12 * np.abs(centre))


@dataclass(frozen=True, eq=False)
class Whitening:
    """Gives parameters unit covariance, while turning their axes as little as possible."""

    centre: Array
    spread: Array
    shift: Array
    rotation: Array
    linear_range: float

    @classmethod
    def fit(cls, values: Array, weights: Array, compressed: bool = True) -> Self:
        centre, spread = centre_and_spread(values, weights)
        reach = LINEAR_RANGE if compressed else LARGEST
        standard, shares = compress((values - centre) / spread, reach), weights / weights.sum()
        shift = shares @ standard
        variances, axes = np.linalg.eigh((standard - shift).T * shares @ (standard - shift))
        # A direction in which no row varies is left out.
        scales = np.where(variances > 1e-13, np.maximum(variances, 1e-13) ** -0.5, 0)
        return cls(centre, spread, shift, axes * scales @ axes.T, reach)

    def __call__(self, values: Array) -> Array:
        standard = compress((values - self.centre) / self.spread, self.linear_range)
        return compress((standard - self.shift) @ self.rotation, self.linear_range)


@dataclass(frozen=True, eq=False)
class PowerTransform:
    """For each column of data the identity, a square root or a logarithm, then standardisation."""

    powers: Array
    offsets: Array
    centre: Array
    spread: Array

    @classmethod
    def fit(cls, data: Array, weights: Array, powers: Array) -> Self:
        smallest = np.where(data > 0, data, np.inf).min(0)
        offsets = np.where((data == 0).any(0) & np.isfinite(smallest), smallest / 2, 0)
        offsets = np.where(powers == IDENTITY, 0, offsets)
        return cls(powers, offsets, *centre_and_spread(_raised(data, powers, offsets), weights))

    def __call__(self, data: Array) -> Array:
        standard = (_raised(data, self.powers, self.offsets) - self.centre) / self.spread
        return compress(compress(standard), LOGARITHMIC_RANGE)

    def resolving(self, observed: Array, data: Array, weights: Array) -> "PowerTransform":
        """Centred on the observation, in each column where many rows crowd round it.

        Under a vague prior the data span orders of magnitude. At the scale of them all, the rows
        that resemble the observation would be one point.
        """
        centre, raised = (_raised(each, self.powers, self.offsets) for each in (observed, data))
        step = len(data) // 2000 + 1
        distances = np.abs(raised[::step] - centre)
        near = np.quantile(distances, 0.1, 0, weights=weights[::step], method="inverted_cdf")
        spread = 8 * near  # the sd of a normal distribution whose central tenth is that near
        crowded = (spread > 1e-9 * np.abs(centre)) & (spread < self.spread / 10)
        scales = np.where(crowded, (centre, spread), (self.centre, self.spread))
        return PowerTransform(self.powers, self.offsets, *scales)

    def inverse(self, values: Array) -> Array:
        raised = expand(expand(values, LOGARITHMIC_RANGE)) * self.spread + self.centre
        data = np.where(self.powers == ROOT, raised.clip(0, LARGEST) ** 2, raised)
        return np.where(self.powers == LOG, np.exp(raised.clip(-690, 300)), data) - self.offsets

    def slopes(self, data: Array, whole: Array) -> Array:
        """The derivative at each value; in columns of `whole` numbers, the step to the next."""
        step = np.where(whole, 1.0, 1e-6 * np.abs(data) + 1e-9 * self.offsets + 1e-12)
        return np.maximum((self(data + step) - self(data)) / step, 1e-300)


def _raised(data: Array, powers: Array, offsets: Array) -> Array:
    raised = data.clip(-LARGEST, LARGEST) + offsets
    for power, function in (ROOT, np.sqrt), (LOG, np.log):
        if (columns := powers == power).any():
            raised[..., columns] = function(np.maximum(raised[..., columns], 1e-300))
    return raised
