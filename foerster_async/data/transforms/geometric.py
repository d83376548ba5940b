"""Transforms of shares, angles and matrices, whose slots are not their elements."""

import math

import numpy as np

from foerster_async.data.transforms.base import TINY, Transform
from foerster_async.model import supports
from foerster_async.model.distributions import correlations
from foerster_async.model.distributions.namespaces import arrays as special
from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.supports import Array

_LOG_RADIUS_SD = 0.15
"""Of the random radius that makes an angle a point of the plane."""


class LogRatios(Transform):
    """The log of each share over the last."""

    def __init__(self, support: supports.Simplex) -> None:
        super().__init__(support, (support.k - 1,))

    def forward(self, values: Array) -> Array:
        logs = np.log(np.maximum(values, TINY))
        return logs[..., :-1] - logs[..., -1:]

    def _log_shares(self, reals: Array) -> Array:
        return special.log_softmax(np.concatenate([reals, np.zeros_like(reals[..., :1])], -1), -1)

    def inverse(self, reals: Array) -> Array:
        return np.maximum(np.exp(self._log_shares(reals)), TINY)

    def log_slope(self, reals: Array) -> Array:
        logs = self._log_shares(reals)
        return -logs[..., :-1] - logs[..., -1:] / reals.shape[-1]


class OnThePlane(Transform):
    """An angle as its cosine and sine, which have no cut at ±π.

    Points on a circle have no density in the plane, so a network draws them at a random radius.
    """

    dequantises = True
    reads_uniform = np.array([True, False])

    def __init__(self, support: supports.Circular) -> None:
        super().__init__(support, (2,))

    def forward(self, values: Array) -> Array:
        return np.stack([np.cos(values), np.sin(values)], -1)

    def inverse(self, reals: Array) -> Array:
        return np.arctan2(reals[..., 1], reals[..., 0])

    def dequantise(self, values: Array, uniform: Array, wide: bool = False) -> tuple[Array, Array]:
        normal = special.ndtri(np.maximum(uniform[..., :1], TINY))
        sd = _LOG_RADIUS_SD * (1.5 if wide else 1)
        log_density = -(normal**2) / 2 - math.log(sd) - LOG_ROOT_2PI
        # An element of area is the radius squared, times those of its log and of the angle.
        log_weight = (2 * sd * normal - log_density) * self.reads_uniform
        return self.forward(values) * np.exp(sd * normal), log_weight


class PartialCorrelations(Transform):
    """The Fisher transforms of the partial correlations."""

    support: supports.Correlation

    def __init__(self, support: supports.Correlation) -> None:
        super().__init__(support, (correlations.pairs(support.size),))

    def forward(self, values: Array) -> Array:
        return np.nan_to_num(correlations.fisher_transforms(values))  # a gap holds zeros

    def inverse(self, reals: Array) -> Array:
        factor = correlations.correlation_factor(special, reals, self.support.size)
        return correlations.from_factor(special, factor, unit_diagonal=True)

    def log_slope(self, reals: Array) -> Array:
        return -correlations.log_correlation_volume(special, reals, self.support.size)


class ScalesAndCorrelations(Transform):
    """The logs of the standard deviations, then the Fisher transforms of partial correlations."""

    def __init__(self, support: supports.Covariance) -> None:
        super().__init__(support, (support.size + correlations.pairs(support.size),))
        self._size = support.size

    def forward(self, values: Array) -> Array:
        return np.nan_to_num(correlations.log_sds_and_fisher_transforms(values))

    def inverse(self, reals: Array) -> Array:
        log_sd, fisher = np.split(reals, [self._size], -1)
        factor = correlations.correlation_factor(special, fisher, self._size)
        return correlations.from_factor(special, np.exp(log_sd.clip(-300, 300))[..., None] * factor)

    def log_slope(self, reals: Array) -> Array:
        log_sd, fisher = np.split(reals, [self._size], -1)
        of_correlations = correlations.log_correlation_volume(special, fisher, self._size)
        return -np.concatenate([correlations.log_scale_volume(log_sd), of_correlations], -1)
