"""A test of whether the source is still moving, and a longer step in the direction that it moves.

A round of averaging closes the gap to the true source only by the fraction of the targets' variance
that one observation explains, so it is slow where that fraction is small. This module takes a few
features of the targets, and their posterior means for each row. If the source is right, these have
the same average over real and simulated rows, however good the network is. The difference between
the two averages gives a test, and one Gauss-Newton step on it gives the feature means that the next
source should have. The pooled draws are then reweighted, by exponential tilting, to have them.
"""

import itertools

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job

FALSE_ALARMS = 0.01
"""The level of the test."""
ROWS_A_FEATURE, FEWEST_FEATURES, MOST_FEATURES = 16, 4, 256
_KNOTS = np.linspace(-3, 3, 25)
_CHUNK_VALUES = 2**19
_FIT_VARIANCE = 1 / 30_000
"""The variance that fitting a flow adds to a feature's mean, however many rows there are."""
_LEAST_REVEALED, _WELL_REVEALED = 0.003, 0.3
"""Fractions of variance explained: below the first an axis is ignored, and above the second plain
averaging is fast enough along it."""
_RIDGE_ROWS = 20
"""The step is damped by this over the number of observations."""
_CLEAR_GAP = 12
"""In squared standard errors."""
_FAR, _LONGEST_STEP = 0.7, 0.7
"""In standard deviations of the features."""
_MOST_WEIGHT = 3
"""No draw is weighted up or down by more than this factor."""
_TILT_RIDGE = 0.02


class Features:
    """Bounded functions of the targets that are white under `reference`, (rows, slots).

    They are powers and products of normal scores, and indicators of labels. With many targets or
    few `rows` of simulations, the higher orders are left out.
    """

    def __init__(self, reference: Array, classes: Array, rows: int) -> None:
        self._continuous = np.flatnonzero(classes == 0)
        self._quantiles = np.quantile(
            reference[:, self._continuous], scipy.special.ndtr(_KNOTS), 0
        ).T
        self._labels = [(slot, c) for slot, k in enumerate(classes.tolist()) for c in range(1, k)]
        scores, everything = range(len(self._continuous)), len(self._continuous) + len(self._labels)
        terms = itertools.chain(
            ((i,) for i in range(everything)),
            ((i, i) for i in scores),
            itertools.combinations(range(everything), 2),
            ((i,) * power for power in (3, 4) for i in scores),
        )
        most = np.clip(rows // ROWS_A_FEATURE, FEWEST_FEATURES, MOST_FEATURES)
        self._terms = list(itertools.islice(terms, most))
        raw = self._raw(reference)
        self._mean = raw.mean(0, dtype=float).astype(np.float32)
        self._whitening = _whitening(raw - self._mean).astype(np.float32)

    def __call__(self, values: Array) -> Array:
        return (self._raw(values) - self._mean) @ self._whitening

    def means(self, draws: Array, job: Job) -> Array:
        """(rows, features) from (rows, draws, slots)."""
        size, parts = max(_CHUNK_VALUES // (draws.shape[1] * (len(self._terms) + 1)), 1), []
        for start in range(0, len(draws), size):
            job.check()
            part = draws[start : start + size]
            raw = self._raw(part.reshape(-1, part.shape[2])).T
            parts.append(raw.reshape(len(raw), *part.shape[:2]).mean(2, dtype=float).T)
        return (np.concatenate(parts) - self._mean) @ self._whitening

    def _raw(self, values: Array) -> Array:
        pairs = zip(self._continuous, self._quantiles, strict=True)
        basis = [np.interp(values[:, slot], quantiles, _KNOTS) for slot, quantiles in pairs]
        basis += [values[:, slot] == code for slot, code in self._labels]
        factors = np.array(basis, np.float32)
        raw = np.ones((len(self._terms), len(values)), np.float32)
        for row, term in zip(raw, self._terms, strict=True):
            for factor in term:
                row *= factors[factor]
        return raw.T


class MomentGap:
    """Compares the statistics of the observations with those of simulations, each (rows, k).

    `truth` holds the features of the targets behind the simulations.
    """

    def __init__(self, real: Array, simulated: Array, truth: Array) -> None:
        # Both samples set the scale, or an event that only one has seen would seem impossible.
        both = np.concatenate([real, simulated])
        whitening = _whitening(both - both.mean(0))
        centre = simulated.mean(0)
        # How each statistic responds to each feature's mean, along their canonical axes.
        response = whitening.T @ ((simulated - centre).T @ truth) / len(truth)
        statistics, correlations, self._axes = np.linalg.svd(response, full_matrices=False)
        gaps = (real.mean(0) - centre) @ whitening @ statistics
        self._revealed = correlations**2
        # Weaker axes are chance correlations, or following them would overfit the observations.
        by_chance = max(_LEAST_REVEALED, 2 * truth.shape[1] / len(truth))
        ridge = max(by_chance, _RIDGE_ROWS / len(real))
        self._newton = correlations * gaps / (self._revealed + ridge)
        self._z_squared = gaps**2 / (1 / len(real) + 1 / len(truth) + _FIT_VARIANCE)

        tested, chances = self._z_squared[self._revealed > by_chance], [1.0]
        if len(tested):  # many small gaps, or one large one
            chances.append(scipy.special.chdtrc(len(tested), tested.sum()))
            chances.append(len(tested) * scipy.special.chdtrc(1, tested.max()))
        self.gap = float(tested.mean()) if len(tested) else 0.0
        self.significant = bool(min(chances) < FALSE_ALARMS / 2)

    def revealed(self, axes: int) -> float:
        """The median fraction of variance explained, along the leading `axes`."""
        return float(np.median(np.r_[self._revealed, np.zeros(axes)][:axes]))

    def target_means(self, averaged: Array, quiet_rounds: int) -> Array:
        """The feature means for the next source, given those that plain averaging gives it."""
        # Near the fixed point a gap is mostly noise, which shrinking steps average away.
        gain = np.where(self._z_squared > _CLEAR_GAP, 1, 1 / (1 + quiet_rounds))
        # Where observations reveal much, averaging is fast already, and has less noise.
        trust = np.minimum(self._revealed / _WELL_REVEALED, 1) ** 2
        along = trust * (self._axes @ averaged) + (1 - trust) * gain * self._newton
        return along @ self._axes


def tilt(features: Array, score: MomentGap, quiet_rounds: int, job: Job) -> Array:
    """Weights for the pooled draws that bring the means of their `features` near their targets."""
    mean = features.mean(0, dtype=float)
    if not len(mean) or np.linalg.norm(mean) > _FAR:  # the step is only valid nearby
        return np.ones(len(features))
    beyond = score.target_means(mean, quiet_rounds) - mean
    beyond *= min(1, _LONGEST_STEP / (np.linalg.norm(beyond) + 1e-12))
    centred = features - (mean + beyond).astype(np.float32)

    def weights(slopes: Array) -> tuple[Array, float]:
        logs = (centred @ slopes.astype(np.float32)).astype(float)
        return np.exp(logs - logs.max()), logs.max()

    def dual(slopes: Array) -> tuple[float, Array]:
        job.check()
        each, top = weights(slopes)
        gradient = (each / each.sum()).astype(np.float32) @ centred + _TILT_RIDGE * slopes
        return top + np.log(each.mean()) + _TILT_RIDGE * slopes @ slopes / 2, gradient

    best = scipy.optimize.minimize(
        dual, 0 * mean, jac=True, method="L-BFGS-B", options={"maxiter": 15, "gtol": 1e-4}
    )
    found = weights(best.x)[0]
    return np.clip(found / found.mean(), 1 / _MOST_WEIGHT, _MOST_WEIGHT)


def _whitening(centred: Array) -> Array:
    """The matrix that whitens the rows. Directions in which they do not vary are left out."""
    variances, axes = np.linalg.eigh((centred.T @ centred).astype(float) / len(centred))
    varies = variances > max(1e-6 * variances.max(initial=0), 1e-9)
    return axes[:, varies] / np.sqrt(variances[varies])
