"""An emulator: transformed data are a smooth function of the parameters, plus normal noise.

The noise is correlated, and its logarithmic scale is linear in the parameters.
"""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np

from foerster_async.estimators.regression import Regression, with_intercept
from foerster_async.estimators.scaling import IDENTITY, POWERS, PowerTransform
from foerster_async.model.supports import Array

CELL_SD = 0.4
"""The least noise of a whole number. A narrower density would give it a probability above one."""
LEAST_SD = 1e-5
SHRINKAGES = (1.0, 0.8, 0.5, 0.2, 0.05, 1e-2, 1e-3, 1e-5)
MOST_CORRELATED = 512
OWN_POWER_COST = 4.0
"""The gain in log likelihood for which a column departs from the others' transform."""


def whole_numbers(data: Array) -> Array:
    """Which columns hold counts. Every float that is large enough is whole, and does not count."""
    return ((data == np.rint(data)) & (np.abs(data) < 2**50)).all(0)


def choose_transform(inputs: Array, data: Array, weights: Array, whole: Array) -> PowerTransform:
    """For each column, the power under which left-out rows are predicted best."""
    powers, eligible = np.full(data.shape[1], IDENTITY), (data >= 0).all(0) & (data > 0).any(0)
    if eligible.any():
        rows = slice(None, None, len(data) // 600 + 1)
        some, shares = np.tile(data[rows][:, eligible], len(POWERS)), weights[rows]
        candidates = PowerTransform.fit(some, shares, np.repeat(POWERS, eligible.sum()))
        values, counted = candidates(some), np.tile(whole[eligible], len(POWERS))
        regression = Regression.fit(inputs[rows], values, shares)
        errors, _ = regression.left_out(inputs[rows], values, shares)
        slopes = candidates.slopes(some, counted)
        variances = shares @ errors**2 / shares.sum() + (CELL_SD * slopes * counted) ** 2
        variances += LEAST_SD**2
        scores = shares @ (np.log(slopes) - (errors**2 / variances + np.log(variances)) / 2)
        scores = scores.reshape(len(POWERS), -1)
        scores[np.bincount(scores.argmax(0)).argmax()] += OWN_POWER_COST
        powers[eligible] = np.array(POWERS)[scores.argmax(0)]
    return PowerTransform.fit(data, weights, powers)


def resolution(transform: PowerTransform, data: Array, whole: Array) -> Array:
    """The least sd that each transformed column's noise may have."""
    middle = np.median(data[-2000:], 0)[None]
    return np.where(whole, CELL_SD * transform.slopes(middle, whole)[0], LEAST_SD)


@dataclass(frozen=True, eq=False)
class Emulator:
    """It sees whitened parameters as `inputs`, and transformed data as `values`."""

    mean: Regression
    log_variance: Array
    """(1 + inputs, columns): the intercept and slopes of the noise's log variance."""
    least_sd: Array
    correlation_root: Array | None
    """The Cholesky factor of the noise's correlation; None where it is independent."""

    @classmethod
    def fit(
        cls, inputs: Array, values: Array, weights: Array, least_sd: Array
    ) -> tuple[Self, Array]:
        """The emulator, and each row's whitened residual as if that row had been left out."""
        precisions = weights
        for again in True, False:
            mean = Regression.fit(inputs, values, precisions)
            errors, variances = mean.left_out(inputs, values, precisions)
            errors /= np.sqrt(1 + variances)
            log_variance = _fit_log_variance(inputs, errors**2 + (least_sd / 10) ** 2, weights)
            shared = (inputs @ log_variance[1:].mean(1)).clip(-4, 4)
            if not again or shared.std() < 0.3:
                break
            precisions = weights * np.exp(-shared)  # quiet rows say more about the mean
            precisions *= weights.sum() / precisions.sum()
        sds = cls(mean, log_variance, least_sd, None)._noise_sd(inputs)
        root = _fit_correlation(errors / sds, weights)
        usual = np.sqrt(precisions**2 @ sds**2 / precisions.sum())  # the noise of a coefficient
        noisy = weights @ (errors / sds) ** 2 > weights.sum() / 2  # and not far below `least_sd`
        mean = mean.pooled(usual if root is None else usual[:, None] * root, noisy)
        errors, variances = mean.left_out(inputs, values, precisions)
        emulator = cls(mean, log_variance, least_sd, root)
        return emulator, emulator._decorrelated(errors / np.sqrt(1 + variances) / sds)

    def residuals(self, inputs: Array, values: Array) -> tuple[Array, Array]:
        """Residuals that are standard normal if it is right, and their log Jacobian by row."""
        means, sds = self.predict(inputs)
        root = self.correlation_root
        volume = np.log(sds).sum(1) + (0 if root is None else np.log(root.diagonal()).sum())
        return self._decorrelated((values - means) / sds), -volume

    def predict(self, inputs: Array) -> tuple[Array, Array]:
        """The mean and sd of each column. The sd includes the mean's own uncertainty."""
        means, variances = self.mean.predict(inputs)
        return means, self._noise_sd(inputs) * np.sqrt(1 + variances)

    def draw(self, inputs: Array, rng: np.random.Generator) -> Array:
        means, sds = self.predict(inputs)
        noise, root = rng.standard_normal(means.shape), self.correlation_root
        return means + sds * (noise if root is None else noise @ root.T)

    def _noise_sd(self, inputs: Array) -> Array:
        logs = np.minimum(with_intercept(inputs) @ self.log_variance, 20)
        return np.maximum(np.exp(logs / 2), self.least_sd)

    def _decorrelated(self, errors: Array) -> Array:
        return errors if self.correlation_root is None else errors @ self._inverse_root.T

    @functools.cached_property
    def _inverse_root(self) -> Array:
        assert self.correlation_root is not None
        return np.linalg.inv(self.correlation_root)


def _fit_log_variance(inputs: Array, squares: Array, weights: Array) -> Array:
    """A gamma regression, by Fisher scoring. Slopes are shrunk towards those that all share."""
    design, shares = with_intercept(inputs), weights / weights.sum()
    size = design.shape[1]
    solver = np.linalg.solve(design.T * shares @ design + 1e-3 * np.eye(size), design.T * shares)
    noise, working = (solver[1:] ** 2).sum(), np.log(squares + 1e-3 * np.median(squares, 0))
    for _ in range(4):
        fitted = solver @ working
        scatter = noise * (shares @ (working - design @ fitted) ** 2)
        common = _shrunk(fitted[1:].mean(1, keepdims=True), scatter.mean() / len(scatter) ** 0.5)
        slopes = common + _shrunk(fitted[1:] - common, scatter)
        logs = (inputs @ slopes).clip(-30, 30)
        ratios = squares * np.exp(-logs)
        level = shares @ ratios
        working = logs + np.log(level) + np.minimum(ratios / level - 1, 10)
    return np.vstack([np.log(level), slopes])


def _shrunk(slopes: Array, by_chance: Array) -> Array:
    """As by James and Stein: `by_chance` is the squared length that noise gives each column."""
    return slopes * np.maximum(1 - 2 * by_chance / ((slopes**2).sum(0) + 1e-300), 0)


def _fit_correlation(errors: Array, weights: Array) -> Array | None:
    """Shrunk towards independence, as far as three-fold cross-validation prefers."""
    size = errors.shape[1]
    if not 1 < size <= MOST_CORRELATED or len(errors) < 6:
        return None
    # Rows that happen to agree in a column of counts must not shrink its variance to nothing.
    missing = np.diag(np.maximum(1 - weights @ errors**2 / weights.sum(), 0))
    weighted, blends = errors * np.sqrt(weights)[:, None], np.array(SHRINKAGES)[:, None]
    folds = [(weighted[k::3].T @ weighted[k::3], weights[k::3].sum()) for k in range(3)]
    whole, total, losses = sum(fold for fold, _ in folds), weights.sum(), np.zeros(len(blends))
    for scatter, mass in folds:
        sizes, axes = np.linalg.eigh((whole - scatter) / (total - mass) + missing)
        sizes = (1 - blends) * np.maximum(sizes, 0) + blends
        losses += (((scatter @ axes) * axes).sum(0) / sizes + mass * np.log(sizes)).sum(1)
    blend = SHRINKAGES[losses.argmin()]
    if blend == 1:
        return None
    return np.linalg.cholesky((1 - blend) * (whole / total + missing) + blend * np.eye(size))
