"""Proposes the unknowns of one step given its reading, so that the weights stay even.

A few labels are summed over. A few real numbers are drawn from a normal fit to their posterior,
which each particle makes for itself by finite differences in the noise.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.samplers.weights import effective_count
from foerster_async.tracking.step import Columns, Stage

MOST_LABELS = 16
"""The combinations of labels that are summed over. Each costs a run of the step."""
MOST_FITTED = 4
"""The numbers that are fitted. A fit to d of them costs (d + 1)(d + 2) / 2 runs."""
MOST_FITS = 3
PILOT = 1024
"""So many particles try out whether a further fit pays."""
WORTH_A_FIT = 1.4
"""The gain in effective particles for which a fit is made."""
TAIL = 0.4
"""Draws from a fit are stretched by sinh(TAIL u) / TAIL, since the truth may have heavier tails."""


class Proposal:
    """For one reading. `particles` has the parameters and the state of each particle."""

    def __init__(self, stage: Stage, rng: np.random.Generator, check: Callable[[], None]) -> None:
        self._stage, self._rng, self._check = stage, rng, check
        program, causes = stage.program, stage.causes
        self._combinations: list[Columns] = [{}]
        for site in causes:
            labels = program.terms.labels(site.index) if math.prod(site.shape) == 1 else None
            if labels and len(self._combinations) * len(labels.values) <= MOST_LABELS:
                values = labels.labels.reshape(-1, 1, *site.shape)
                self._combinations = [
                    c | {site.name: v} for c in self._combinations for v in values
                ]
        fitted = stage.rows_of(filter(program.is_continuous, causes))
        self._fitted = fitted if len(fitted) <= MOST_FITTED else []

    def draw(self, particles: Columns, noise: Array) -> tuple[Array, Columns]:
        """The log of each particle's gain in weight, and the values of the step's sites."""
        noise, log_ratio = self._guided(particles, noise, self._fits_that_pay(particles, noise))
        if len(self._combinations) == 1:
            log_likelihood, values = self._stage.run(particles, noise)
            return log_likelihood + log_ratio, values
        each = self._by_combination(particles, noise)
        total = _log_sum(each)
        with np.errstate(invalid="ignore"):
            below = np.cumsum(np.exp(each[:-1] - total), 0)
        chosen = (below < self._rng.random(len(total))).sum(0)
        labels = {
            name: np.concatenate([c[name] for c in self._combinations])[chosen]
            for name in self._combinations[0]
        }
        own, values = self._stage.run(particles, noise, labels)
        return np.where(np.isfinite(own), total + log_ratio, -np.inf), values

    def _by_combination(self, particles: Columns, noise: Array) -> Array:
        self._check()
        stage = self._stage
        return np.stack(
            [stage.run(particles, noise, c, stage.observed)[0] for c in self._combinations]
        )

    def _log_likelihood(self, particles: Columns, noise: Array) -> Array:
        return _log_sum(self._by_combination(particles, noise))

    def _fits_that_pay(self, particles: Columns, noise: Array) -> int:
        if not self._fitted:
            return 0
        some = slice(None, None, max(noise.shape[1] // PILOT, 1))
        particles, noise = {n: column[some] for n, column in particles.items()}, noise[:, some]

        def efficiency(fits: int) -> float:
            guided, log_ratio = self._guided(particles, noise, fits)
            log_weights = self._log_likelihood(particles, guided) + log_ratio
            return effective_count(log_weights) / len(log_weights)

        best, most = 0, efficiency(0)
        for fits in range(1, MOST_FITS + 1):
            if most * WORTH_A_FIT > 1:
                break
            if (found := efficiency(fits)) > most * WORTH_A_FIT:
                best, most = fits, found
            elif most * PILOT > math.sqrt(PILOT):  # with fewer, a later fit may still find the peak
                break
        return best

    @np.errstate(all="ignore")
    def _guided(self, particles: Columns, noise: Array, fits: int) -> tuple[Array, Array | float]:
        """The noise after so many fits, and the log of its prior density over its own."""
        if not fits:
            return noise, 0.0
        rows, size = self._fitted, len(self._fitted)

        def placed(points: Array) -> Array:
            whole = noise.copy()
            whole[rows] = points
            return whole

        def log_posterior(mean: Array, factor: Array, offset: Array) -> Array:
            points = mean + _times(factor, offset)
            return self._log_likelihood(particles, placed(points)) - (points**2).sum(0) / 2

        mean, factor = np.zeros((size, noise.shape[1])), np.eye(size)[..., None]
        log_volume: Array | float = 0.0
        for _ in range(fits):
            shift, scale = _normal_fit(functools.partial(log_posterior, mean, factor), size)
            mean = mean + _times(factor, shift)
            factor = (factor[:, :, None] * scale).sum(1)
            log_volume = log_volume + sum(np.log(scale[i, i]) for i in range(size))
        standard = noise[rows]
        stretched = np.sinh(TAIL * standard)
        points = mean + _times(factor, stretched / TAIL)
        log_ratio = (standard**2 - points**2 + np.log1p(stretched**2)).sum(0) / 2 + log_volume
        return placed(points), log_ratio


def _log_sum(terms: Array) -> Array:
    if len(terms) == 1:
        return terms[0]
    top = np.maximum(terms.max(0), np.finfo(float).min)
    with np.errstate(divide="ignore"):
        return top + np.log(np.exp(terms - top).sum(0))


def _times(matrix: Array, vector: Array) -> Array:
    """Both have a last axis of particles."""
    return (matrix * vector).sum(1)


def _normal_fit(log_density: Callable[[Array], Array], size: int) -> tuple[Array, Array]:
    """For each particle, the mean and a triangular root of the covariance of a normal fit.

    It goes through the origin and the points at a distance of one. Where the log density has no
    peak, the fit is the standard normal.
    """
    unit = np.eye(size)[..., None]
    centre = log_density(0 * unit[0])
    up, down = (np.stack([log_density(sign * each) for each in unit]) for sign in (1, -1))
    precision = np.empty((size, size, len(centre)))
    for i, j in itertools.combinations_with_replacement(range(size), 2):
        if i == j:
            precision[i, i] = 2 * centre - up[i] - down[i]
        else:
            both = log_density(unit[i] + unit[j])
            precision[i, j] = precision[j, i] = up[i] + up[j] - centre - both
    # Gram-Schmidt in the precision's own inner product. LAPACK is slow on many tiny matrices.
    root = np.zeros_like(precision)
    for i in range(size):
        column = np.broadcast_to(unit[i], up.shape)
        for j in range(i):
            column = column - root[:, j] * (root[:, j] * precision[i]).sum(0)
        root[:, i] = column / np.sqrt((column * _times(precision, column)).sum(0))
    mean = _times(root, _times(root.swapaxes(0, 1), (up - down) / 2))
    peaked = np.isfinite(mean).all(0)
    return np.where(peaked, mean, 0.0), np.where(peaked, root, unit)
