"""Importance weights, smoothed as by Vehtari, Simpson, Gelman, Yao and Gabry (2024)."""

import math
from dataclasses import dataclass

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.samplers.target import Evidence

LARGEST_PARETO_K = 0.7
"""Estimates from weights whose tail has a larger shape cannot be trusted at any practical size."""
FEWEST_IN_TAIL = 5
HARMLESS_WEIGHT = 4.0
"""Weights that never exceed this multiple of their mean have no tail that matters."""
MOST_SMOOTHED_AWAY = 0.03
"""If smoothing takes off more than this share of the mass, some weights are outliers."""
STRATIFIED_COORDINATES = 5
"""Draws are stratified in so many of the first coordinates."""


@dataclass(frozen=True)
class Weights:
    """Pareto-smoothed importance weights, with their diagnostics."""

    shares: Array
    """Smoothed, and summing to one unless all are zero."""
    pareto_k: float
    log_mean: float
    ess: float
    smoothed_away: float = 0.0
    """The share of the mass that smoothing took off the largest weights."""

    @property
    def efficiency(self) -> float:
        return self.ess / len(self.shares)

    @property
    def reliable(self) -> bool:
        light = (
            self.pareto_k < LARGEST_PARETO_K
            or 0 < self.shares.max() * len(self.shares) < HARMLESS_WEIGHT
        )
        return light and not self.has_outliers

    @property
    def has_outliers(self) -> bool:
        """A few weights stand apart from the tail, as where a draw has hit a narrow mode."""
        return self.smoothed_away > MOST_SMOOTHED_AWAY

    @property
    def evidence(self) -> Evidence:
        return Evidence(self.log_mean, math.sqrt(max(1 / self.ess - 1 / len(self.shares), 0)))


@np.errstate(all="ignore")
def smooth(log_weights: Array) -> Weights:
    """Replace the largest weights by the quantiles of a generalised Pareto fit to them."""
    count, top = len(log_weights), float(log_weights.max())
    if top == -math.inf:
        return Weights(np.zeros(count), math.inf, top, 0.0)
    weights = np.exp(log_weights - top)
    before = weights.sum()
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
    ess, lost = float(1 / (shares @ shares)), float(1 - total / before)
    return Weights(shares, shape, top + math.log(total / count), ess, lost)


def _fit_tail(excess: Array) -> tuple[float, float]:
    """Zhang and Stephens's (2009) estimate for sorted values, drawn a little towards 0.5."""
    count = len(excess)
    grid_size = 30 + int(math.sqrt(count))
    offsets = 1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))
    rates = 1 / excess[-1] + offsets / (3 * excess[count // 4])
    shapes = np.log1p(-rates[:, None] * excess).mean(1)
    log_likelihood = count * (np.log(-rates / shapes) - shapes - 1)
    rate = rates @ np.exp(log_likelihood - np.logaddexp.reduce(log_likelihood))
    shape = float(np.log1p(-rate * excess).mean())
    return (count * shape + 5) / (count + 10), float(-shape / rate)


def effective_count(log_weights: Array) -> float:
    """The number of equally weighted points that these are worth."""
    if (top := log_weights.max()) == -np.inf:
        return 0.0
    weights = np.exp(log_weights - top)
    return float(weights.sum() ** 2 / np.square(weights).sum())


def systematic(shares: Array, count: int, rng: np.random.Generator) -> Array:
    """Systematic resampling: `count` ascending indices, in proportion to `shares`."""
    cumulative = np.cumsum(shares)
    marks = (np.arange(count) + rng.random()) / count * cumulative[-1]
    return np.searchsorted(cumulative, np.minimum(marks, np.nextafter(cumulative[-1], 0)), "right")


def resample(points: Array, shares: Array, count: int, rng: np.random.Generator) -> Array:
    """Equally weighted draws, in random order.

    The points are sorted into the cells of a coarse grid first, so that each cell gets almost
    exactly its share.
    """
    leading = points[:, :STRATIFIED_COORDINATES]
    leading = leading - shares @ leading
    scores = leading / (np.sqrt(shares @ leading**2) + 1e-300)
    cells = np.floor(np.minimum(np.maximum(1.3 * scores, -2), 1)) @ 4.0 ** np.arange(len(scores.T))
    # Far points get cells of their own, by distance, since they weigh most in the draws' sds.
    shells = np.floor(np.minimum(np.abs(scores).max(1), 8) * 2).clip(3)
    cells += shells * 4**STRATIFIED_COORDINATES
    order = np.argsort(cells.astype(np.int16), kind="stable")
    return points[rng.permutation(order[systematic(shares[order], count, rng)])]


def truncated(log_weights: Array, count: int) -> Array:
    """Normalised weights, capped so that the `count` largest are equal and none dominates."""
    finite = np.sort(log_weights[np.isfinite(log_weights)])
    cap = finite[-min(count, len(finite))]
    weights = np.exp(np.minimum(log_weights, cap) - cap)
    return weights / weights.sum()
