"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

import math
from dataclasses import dataclass

import numpy as np

from foerster_async.model.supports import Array

RELIABLE = 0.7
"""Estimates from weights whose tail has a larger shape cannot be trusted at any practical size."""
FEWEST_IN_TAIL = 5


@dataclass(frozen=True)
class Weights:
    shares: Array
    """Smoothed, and summing to one unless all are zero."""
    pareto_k: float
    log_mean: float
    ess: float

    @property
    def efficiency(self) -> float:
        return self.ess / len(self.shares)

    @property
    def log_mean_error(self) -> float:
        return math.sqrt(max(1 / self.ess - 1 / len(self.shares), 0))


def smooth(log_weights: Array) -> Weights:
    """Replace the largest weights by the quantiles of a generalised Pareto fit to them."""
    count, top = len(log_weights), float(log_weights.max())
    if top == -math.inf:
        return Weights(np.zeros(count), math.inf, top, 0.0)
    weights = np.exp(log_weights - top)
    size = math.ceil(min(count / 5, 3 * math.sqrt(count)))
    order = np.argpartition(weights, -size - 1)[-size - 1 :]
    order = order[np.argsort(weights[order])]
    cutoff, tail = weights[order[0]], order[1:]
    excess = weights[tail] - cutoff
    if cutoff < 1e-300:
        shape = math.inf
    elif np.count_nonzero(np.diff(excess) > 1e-9 * cutoff) < size / 2 and cutoff > 0.01:
        shape = -math.inf  # ties, as when the unknowns are a few labels: there is no tail
    elif size < FEWEST_IN_TAIL or not excess[size // 4]:
        shape = math.inf
    else:
        shape, scale = _fit_tail(excess)
        exceeded = np.log1p(-(np.arange(size) + 0.5) / size)
        weights[tail] = np.minimum(cutoff + scale * np.expm1(-shape * exceeded) / shape, 1)
    total = weights.sum()
    shares = weights / total
    return Weights(shares, shape, top + math.log(total / count), float(1 / (shares @ shares)))


def _fit_tail(excess: Array) -> tuple[float, float]:
    """Zhang and Stephens's (2009) estimate for sorted values, drawn a little towards 0.5."""
    count = len(excess)
    points = 30 + int(math.sqrt(count))
    offsets = 1 - np.sqrt(points / (np.arange(points) + 0.5))
    rates = 1 / excess[-1] + offsets / (3 * excess[count // 4])
    shapes = np.log1p(-rates[:, None] * excess).mean(1)
    log_likelihood = count * (np.log(-rates / shapes) - shapes - 1)
    rate = rates @ np.exp(log_likelihood - np.logaddexp.reduce(log_likelihood))
    shape = float(np.log1p(-rate * excess).mean())
    return (count * shape + 5) / (count + 10), float(-shape / rate)


def systematic(shares: Array, count: int, rng: np.random.Generator) -> Array:
    """Rising indices, each about `count * share` times."""
    cumulative = np.cumsum(shares)
    marks = (np.arange(count) + rng.random()) / count * cumulative[-1]
    return np.searchsorted(cumulative, np.minimum(marks, np.nextafter(cumulative[-1], 0)), "right")
