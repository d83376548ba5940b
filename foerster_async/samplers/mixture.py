"""Mixtures of Student's t distributions: the proposals of importance sampling and of SMC."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foerster_async.model.distributions.namespaces import arrays
from foerster_async.model.supports import Array
from foerster_async.samplers.clusters import clusters
from foerster_async.samplers.weights import STRATIFIED_COORDINATES, systematic

EM_STEPS = 3
EM_POINTS, EM_POINTS_PER_COORDINATE = 600, 150
"""Larger samples are thinned to this base count plus so many for each coordinate before a fit."""


@dataclass(frozen=True, eq=False)
class Mixture:
    """Each component is its mean, plus its factor times a standard multivariate t."""

    shares: Array
    means: Array
    factors: Array

    @classmethod
    def fit(cls, points: Array, weights: Array, rng: np.random.Generator) -> "Mixture":
        """By a few steps of EM, from clusters."""
        points, weights = _distinct(points[weights > 0], weights[weights > 0] / weights.sum())
        size = points.shape[1]
        if len(points) > (most := EM_POINTS + EM_POINTS_PER_COORDINATE * size):
            points, weights = _distinct(
                points[systematic(weights, most, rng)], np.full(most, 1 / most)
            )
        membership = clusters(points, weights, max(100, 1.5 * size * (size + 3)))
        for _ in range(EM_STEPS if len(membership) > 1 else 0):
            membership = cls._of(points, membership * weights)._membership(points)[0]
        return cls._of(points, membership * weights)

    @classmethod
    def single(cls, points: Array, weights: Array) -> "Mixture":
        """One component, with the points' mean and covariance."""
        return cls._of(points, weights[None])

    @classmethod
    def _of(cls, points: Array, weights: Array) -> "Mixture":
        weights = weights[weights.sum(1) > 1e-9]
        shares = weights.sum(1)
        weights = weights / shares[:, None]
        means = weights @ points
        factors = [_factor(points - mean, own) for mean, own in zip(means, weights, strict=True)]
        return cls(shares / shares.sum(), means, np.array(factors))

    @classmethod
    def blend(cls, parts: Sequence[tuple[float, "Mixture | None"]]) -> "Mixture":
        """One mixture from (weight, mixture) pairs. A pair whose mixture is None is left out."""
        present = [(share, mixture) for share, mixture in parts if mixture is not None]
        shares = np.concatenate([share * mixture.shares for share, mixture in present])
        return cls(
            shares / shares.sum(),
            np.concatenate([mixture.means for _, mixture in present]),
            np.concatenate([mixture.factors for _, mixture in present]),
        )

    def widened(self, times: float) -> "Mixture":
        return Mixture(self.shares, self.means, times * self.factors)

    @property
    def _df(self) -> float:
        return 3.0 + self.means.shape[1]  # heavier tails would waste most draws in many dimensions

    def log_prob(self, points: Array) -> Array:
        return self._membership(points)[2]

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Draws sorted by component. A Latin hypercube in the first axes steadies their moments."""
        size = self.means.shape[1]
        strata = rng.permuted(
            np.broadcast_to(np.arange(count), (min(size, STRATIFIED_COORDINATES), count)), axis=1
        )
        noise = arrays.ndtri(np.maximum((strata + rng.random(strata.shape)) / count, 1e-300))
        noise = np.concatenate([noise, rng.standard_normal((size - len(noise), count))])
        noise *= np.sqrt(self._df / rng.chisquare(self._df, count))
        ends = np.bincount(systematic(self.shares, count, rng), minlength=len(self.shares)).cumsum()
        for index, rows in enumerate(map(slice, [0, *ends], ends)):
            noise[:, rows] = self.factors[index] @ noise[:, rows] + self.means[index, :, None]
        return noise.T

    def crank_nicolson(self, points: Array, steps: Array, rng: np.random.Generator) -> Array:
        """A move that is reversible under this mixture, within one component.

        Each step lies between 0, which stays, and 1, which is an independent draw.
        """
        membership, distances, _ = self._membership(points)
        which = (membership.cumsum(0)[:-1] < rng.random(len(points))).sum(0)
        own = distances[which, np.arange(len(points))]
        scales = (self._df + own) / rng.chisquare(self._df + points.shape[1], len(points))
        moved = rng.standard_normal(points.shape) * (steps * np.sqrt(scales))[:, None]
        kept = np.sqrt(1 - steps**2)[:, None]
        for index, (mean, factor) in enumerate(zip(self.means, self.factors, strict=True)):
            rows = np.flatnonzero(which == index)
            moved[rows] = mean + kept[rows] * (points[rows] - mean) + moved[rows] @ factor.T
        return moved

    @functools.cached_property
    def _whitening(self) -> tuple[Array, Array]:
        """Each component's inverse factor, and its log density at its mean, share included."""
        df, size = self._df, self.means.shape[1]
        peak = (
            math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df * math.pi)
        )
        volumes = np.linalg.slogdet(self.factors)[1]
        return np.linalg.inv(self.factors), peak + np.log(self.shares) - volumes

    def _membership(self, points: Array) -> tuple[Array, Array, Array]:
        """Responsibilities and squared distances, as (components, points), and log densities."""
        whiteners, peaks = self._whitening
        columns = np.ascontiguousarray(points.T)
        distances = np.empty((len(peaks), len(points)))
        for distance, mean, whitener in zip(distances, self.means, whiteners, strict=True):
            white = whitener @ (columns - mean[:, None])
            np.einsum("ij,ij->j", white, white, out=distance)
        spread = np.log1p(np.fmin(distances, 1e300) / self._df)
        logs = peaks[:, None] - (self._df + len(columns)) / 2 * spread
        top = logs.max(0)
        membership = np.exp(logs - top)
        total = membership.sum(0)
        return membership / total, distances, top + np.log(total)


def _distinct(points: Array, weights: Array) -> tuple[Array, Array]:
    """Copies merged, so that they do not count as more evidence of a cluster."""
    keys = points @ np.sqrt(np.arange(2, points.shape[1] + 2))
    _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
    return points[first], np.bincount(copy_of, weights)


def _factor(centred: Array, weights: Array) -> Array:
    """A square root of the covariance, drawn towards its diagonal where points are few."""
    covariance = (centred.T * weights) @ centred
    sds = np.sqrt(np.where(covariance.diagonal() > 1e-200, covariance.diagonal(), 1e-4))
    blend = np.clip((2 * len(sds) * (weights @ weights)) ** 2, 1e-12, 1)
    correlation = (1 - blend) * covariance / np.outer(sds, sds)
    np.fill_diagonal(correlation, 1)
    return sds[:, None] * np.linalg.cholesky(correlation)
