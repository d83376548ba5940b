"""The linear change of coordinates that makes a target round, found from draws and gradients.

For a normal target the gradients' covariance is the inverse of the draws'. So the geometric mean of
the two estimates is good from few points, even before the chains have settled.
"""

import functools
from dataclasses import dataclass

import numpy as np

from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.supports import Array

LARGEST_DENSE = 256


@dataclass(frozen=True)
class Metric:
    """A point is `centre` plus `factor` times a white vector. A diagonal factor has one axis."""

    centre: Array
    factor: Array

    @classmethod
    def of_scales(cls, centre: Array, scales: Array) -> "Metric":
        return cls(centre, np.diag(scales) if len(scales) <= LARGEST_DENSE else scales)

    def unwhiten(self, white: Array) -> Array:
        return self.centre + (
            white @ self.factor.T if self.factor.ndim == 2 else white * self.factor
        )

    def whiten(self, points: Array) -> Array:
        away = points - self.centre
        return away @ self._inverse.T if self.factor.ndim == 2 else away / self.factor

    @functools.cached_property
    def _inverse(self) -> Array:
        return np.linalg.inv(self.factor)

    def padded(self, size: int) -> "Metric":
        """With further coordinates that are always zero."""
        if not (extra := size - len(self.centre)):
            return self
        return Metric(np.pad(self.centre, (0, extra)), np.pad(self.factor, (0, extra)))

    def log_normal(self, white: Array) -> Array:
        """The log density of the normal distribution that it whitens, at whitened points."""
        dense = self.factor.ndim == 2
        volume = np.linalg.slogdet(self.factor)[1] if dense else np.log(self.factor).sum()
        return -(white**2).sum(-1) / 2 - volume - len(self.centre) * LOG_ROOT_2PI

    def unwhitened_gradients(self, gradients: Array) -> Array:
        """(points, size) gradients in white coordinates, as gradients in the target's own."""
        if self.factor.ndim == 1:
            return gradients / self.factor
        return gradients @ self._inverse

    @np.errstate(all="ignore")
    def refined(self, white: Array, gradients: Array) -> "Metric":
        """From (steps, chains, size) draws and gradients, in its own white coordinates.

        Half of the chains find the axes, and the others their lengths, so that an axis which was
        only noise does no harm.
        """
        centre = self.unwhiten(white.mean((0, 1)))
        halves = [[_centred(part[:, first::2]) for part in (white, gradients)] for first in (0, 1)]
        scales = _scales(_centred(white), _centred(gradients))
        if self.factor.ndim == 1:
            return Metric(centre, self.factor * scales)
        change, undone = np.diag(scales), np.diag(1 / scales)
        for finding, measuring in halves, halves[::-1]:
            moves, slopes = finding[0] @ undone, finding[1] @ change
            excess = moves.T @ moves - slopes.T @ slopes
            if not np.isfinite(excess).all():
                break
            axes = np.linalg.eigh(excess)[1]
            change, undone = change @ axes, undone @ axes
            scales = _scales(measuring[0] @ undone, measuring[1] @ change)
            change, undone = (change * scales) @ axes.T, (undone / scales) @ axes.T
        return Metric(centre, self.factor @ change)


def _centred(draws: Array) -> Array:
    return (draws - draws.mean((0, 1))).reshape(-1, draws.shape[-1])


def _scales(moves: Array, slopes: Array) -> Array:
    scales = ((moves**2).sum(0) / (slopes**2).sum(0)) ** 0.25
    return np.where((scales > 0) & (scales < np.inf), scales, 1.0)
