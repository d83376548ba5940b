"""Whether the source is still moving, and a longer step in the direction that it moves.

Averaging closes only the share of the gap that one observation reveals about its parameters, so it
crawls where that share is small. Take a few features of the targets. Their posterior means are
statistics of an observation, which must average the same over real and simulated ones, however
good the network is. The difference gives a test, and one Gauss-Newton step on it gives the feature
means that the next source should have. The pooled draws are reweighted to have them.
"""

import itertools

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.source.randomness import effective_size

FALSE_ALARMS = 0.01
ROWS_A_FEATURE, FEWEST_FEATURES, MOST_FEATURES = 16, 4, 256
_KNOTS = np.linspace(-3, 3, 25)
_CHUNK_VALUES = 2**19
_FIT_NOISE = 1 / 30_000
"""The variance that fitting a flow adds to a feature's mean, however many rows there are."""
_LEAST_RIDGE, _RIDGE_ROWS = 0.01, 20
_LONGEST_STEP = 1.5
_KEPT_SHARE = 0.3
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
            ((i,) * power for power in range(3, 7 if everything == 1 else 5) for i in scores),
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


class Score:
    """Compares posterior draws for the observations with those for simulations of `truth`."""

    def __init__(
        self, features: Features, real: Array, simulated: Array, truth: Array, job: Job
    ) -> None:
        means = features.means(simulated, job)
        centre = means.mean(0)
        whitening = _whitening(means - centre)
        gap = (features.means(real, job).mean(0) - centre) @ whitening
        # How each statistic responds to each feature's mean, along their canonical axes.
        response = ((means - centre) @ whitening).T @ features(truth) / len(truth)
        statistics, correlations, axes = np.linalg.svd(response, full_matrices=False)
        gap = gap @ statistics
        # Few observations say little about the weak axes, and following them would overfit.
        ridge = max(_LEAST_RIDGE, _RIDGE_ROWS / len(real))
        self.step: Array = (correlations * gap / (correlations**2 + ridge)) @ axes
        """The change in the features' means that would close the gap."""

        noise = 1 / len(real) + 1 / len(truth) + _FIT_NOISE
        informative = gap[correlations**2 > _LEAST_RIDGE] ** 2 / noise
        chances = [1.0]
        if len(informative):  # many small gaps, or one large one
            chances.append(scipy.special.chdtrc(len(informative), informative.sum()))
            chances.append(len(informative) * scipy.special.chdtrc(1, informative.max()))
        self.significant = bool(min(chances) < FALSE_ALARMS / 2)


def tilt(features: Array, step: Array, job: Job) -> Array:
    """Weights that bring the mean of `features` to `step`, or as near as enough rows can."""
    mean = features.mean(0, dtype=float)
    if not len(mean) or np.linalg.norm(mean) > _LONGEST_STEP:  # too far for a local correction
        return np.ones(len(features))
    beyond = step - mean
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

    slopes = scipy.optimize.minimize(
        dual, 0 * mean, jac=True, method="L-BFGS-B", options={"maxiter": 15, "gtol": 1e-4}
    ).x
    while effective_size(found := weights(slopes)[0]) < _KEPT_SHARE * len(features):
        slopes = 0.85 * slopes
    return found


def _whitening(centred: Array) -> Array:
    """The matrix that whitens the rows. Directions in which they do not vary are left out."""
    variances, axes = np.linalg.eigh((centred.T @ centred).astype(float) / len(centred))
    varies = variances > max(1e-6 * variances.max(initial=0), 1e-9)
    return axes[:, varies] / np.sqrt(variances[varies])
