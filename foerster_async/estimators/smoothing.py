"""A density for a large sample: the mixture of normal distributions that held-out points prefer."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array

MOST_COMPONENTS, EM_STEPS = 32, 20


class NormalMixture(NamedTuple):
    shares: Array
    means: Array
    covariances: Array

    def terms(self, points: Array) -> Array:
        """(components, points): the log of each component's share times its density."""
        roots = np.linalg.cholesky(self.covariances)
        white = (points - self.means[:, None]) @ np.linalg.inv(roots).mT
        volumes = np.linalg.slogdet(roots)[1] + points.shape[1] * math.log(2 * math.pi) / 2
        return (np.log(self.shares) - volumes)[:, None] - (white**2).sum(2) / 2

    def log_prob(self, points: Array) -> Array:
        return scipy.special.logsumexp(self.terms(points), 0)


def smooth(points: Array) -> NormalMixture:
    """Every component is split along its longest axis, for as long as that pays."""
    held_out, points = points[::4], np.delete(points, slice(None, None, 4), 0)
    spread = np.atleast_2d(np.cov(points.T)) + 1e-14 * np.diag(points.var(0) + 1e-200)
    best = latest = NormalMixture(np.ones(1), points.mean(0)[None], spread[None])
    best_score, misses = best.log_prob(held_out).mean(), 0
    while len(latest.shares) < MOST_COMPONENTS and misses < 2:
        variances, axes = np.linalg.eigh(latest.covariances)
        steps = 0.7 * axes[..., -1] * np.sqrt(variances[:, -1:])
        narrower = latest.covariances - steps[:, :, None] * steps[:, None]
        means = np.vstack([latest.means - steps, latest.means + steps])
        latest = NormalMixture(np.tile(latest.shares / 2, 2), means, np.tile(narrower, (2, 1, 1)))
        for _ in range(EM_STEPS):
            latest = _refitted(latest, points, spread)
        if (score := latest.log_prob(held_out).mean()) > best_score + 0.003:
            best, best_score, misses = latest, score, 0
        else:
            misses += 1
    return best


def _refitted(mixture: NormalMixture, points: Array, spread: Array) -> NormalMixture:
    """One step of EM. A trace of the whole sample's `spread` keeps each component from collapse."""
    chances = scipy.special.softmax(mixture.terms(points), 0) + 1e-12
    masses = chances.sum(1)
    means = chances @ points / masses[:, None]
    away = points - means[:, None]
    scatter = (away * chances[..., None]).mT @ away + 0.01 * spread
    return NormalMixture(masses / masses.sum(), means, scatter / (masses + 0.01)[:, None, None])
