"""Draws from a cheap density, by adaptive importance sampling and a few Metropolis moves.

An estimated posterior is sampled in every round, so the work here has a fixed bound. The samplers
of exact answers go on until their diagnostics hold, a precision that an estimate lacks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array
from foerster_async.samplers.mixture import Mixture
from foerster_async.samplers.weights import systematic

LogDensity = Callable[[Array], Array]
"""Of each row of points, up to a constant."""

MOST_ADAPTATIONS, LEAST_EFFICIENCY = 12, 0.15
MOST_POINTS_A_DRAW, MOST_SWEEPS = 8, 30
COVERED = 0.98


def standard_normal(size: int) -> Mixture:
    """A proposal that covers the standard normal distribution."""
    return Mixture(np.ones(1), np.zeros((1, size)), np.eye(size)[None])


def fit_mixture(points: Array, weights: Array, rng: np.random.Generator) -> Mixture:
    """Fitted in whitened coordinates, which keeps the thinnest ridge thin."""
    shares = weights / weights.sum()
    centre = shares @ points
    variances, axes = np.linalg.eigh((points - centre).T * shares @ (points - centre))
    sds = np.sqrt(np.maximum(variances, 1e-14 * variances[-1] + 1e-200))
    root, inverse = axes * sds @ axes.T, axes / sds @ axes.T
    white = Mixture.fit((points - centre) @ inverse, shares, rng)
    return Mixture(white.shares, white.means @ root + centre, root @ white.factors)


def adapt(log_density: LogDensity, start: Mixture, rng: np.random.Generator) -> Mixture:
    """A mixture near the density. Uneven weights are tempered, so that no step loses a mode."""
    proposal, count = start, 1200 + 150 * start.means.shape[1]
    for step in range(MOST_ADAPTATIONS):
        points = proposal.draw(count, rng)
        weights, tempered = _even_enough(log_density(points) - proposal.log_prob(points))
        fit = fit_mixture(points, weights, rng)
        if not tempered and (step or _efficiency(weights) > 2 * LEAST_EFFICIENCY):
            break
        proposal = Mixture.blend([(0.85, fit), (0.15, start)])
    return fit


def is_close(log_density: LogDensity, proposal: Mixture, rng: np.random.Generator) -> bool:
    points = proposal.draw(1000, rng)
    return _efficiency(_weights(log_density(points) - proposal.log_prob(points))) > LEAST_EFFICIENCY


def resample(
    log_density: LogDensity, proposal: Mixture, count: int, rng: np.random.Generator
) -> Array:
    """Rough draws, with copies, for one evaluation each."""
    points = proposal.draw(count, rng)
    return points[systematic(_weights(log_density(points) - proposal.log_prob(points)), count, rng)]


def draw(log_density: LogDensity, proposal: Mixture, count: int, rng: np.random.Generator) -> Array:
    """`count` points in random order. The poorer the proposal, the more they are moved after."""
    points = proposal.draw(max(2 * count, 500), rng)
    logs = log_density(points)
    efficiency = _efficiency(_weights(logs - proposal.log_prob(points)))
    if (more := int(min(2 / efficiency, MOST_POINTS_A_DRAW) * count) - len(points)) > 0:
        fresh = proposal.draw(more, rng)
        points, logs = np.vstack([points, fresh]), np.r_[logs, log_density(fresh)]
    ratios = logs - proposal.log_prob(points)
    chosen = rng.permutation(systematic(_weights(ratios), count, rng))
    points, ratios, step = points[chosen], ratios[chosen], 0.5
    copies = 1 - len(np.unique(chosen)) / count
    for _ in range(MOST_SWEEPS):
        if copies < 0.01:
            break
        moved = proposal.crank_nicolson(points, np.full(count, step), rng)
        reached = log_density(moved) - proposal.log_prob(moved)
        accepted = reached - ratios > -rng.standard_exponential(count)
        points[accepted], ratios[accepted] = moved[accepted], reached[accepted]
        copies *= 1 - accepted.mean()
        step = min(step * math.exp(2 * (accepted.mean() - 0.6)), 1.0)
    return points


@dataclass(frozen=True, eq=False)
class Region:
    """Where a mixture's density is above `level`, which is where nearly all its draws fall."""

    mixture: Mixture
    level: float

    @classmethod
    def of(cls, mixture: Mixture, rng: np.random.Generator) -> Self:
        return cls(
            mixture, float(np.quantile(mixture.log_prob(mixture.draw(2000, rng)), 1 - COVERED))
        )

    def log_share(self, points: Array) -> Array:
        """Zero inside, and outside the log of the density over that at the edge."""
        return np.minimum(self.mixture.log_prob(points) - self.level, 0)

    def weights(self, points: Array) -> Array:
        """One inside. Outside they fall as the fourth power of distance, whatever the dimension.

        That is how the variance of a smooth function's departure from a local fit grows.
        """
        return np.exp(self.log_share(points) * 4 / (3 + 2 * points.shape[1]))


def _weights(logs: Array) -> Array:
    logs = np.nan_to_num(logs, nan=-1e300, neginf=-1e300)
    return np.exp(logs - logs.max())


def _efficiency(weights: Array) -> float:
    return float(weights.mean() ** 2 / (weights**2).mean())


def _even_enough(logs: Array) -> tuple[Array, bool]:
    """The weights to the highest power that leaves enough effective points, and if that is < 1."""

    def excess(log_power: float) -> float:
        return _efficiency(_weights(logs * math.exp(log_power))) - LEAST_EFFICIENCY

    if excess(0) >= 0:
        return _weights(logs), False
    log_power = -60.0 if excess(-60) <= 0 else scipy.optimize.brentq(excess, -60, 0, xtol=0.02)
    return _weights(logs * math.exp(log_power)), True
