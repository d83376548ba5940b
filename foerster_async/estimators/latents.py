"""Unknowns that are not parameters, such as gaps and latent states, given parameters and data.

They are regressed on the parameters and on what the data add. A draw is that prediction plus the
error of a similar simulation, which keeps the errors' shape, spread and correlations.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.estimators.likelihood import Likelihood
from foerster_async.estimators.regression import Regression
from foerster_async.estimators.scaling import IDENTITY, PowerTransform, compress
from foerster_async.model.supports import Array

MOST_ERRORS, MOST_VALUES, MOST_SUMMARIES = 4000, 2**20, 3
PENALTIES = 10.0 ** np.arange(-3, 7.1, 0.5)


@dataclass(frozen=True, eq=False)
class Latents:
    scale: PowerTransform
    trend: Regression
    slopes: Array
    """From the data's residuals and their sizes, to what the trend leaves unexplained."""
    summaries: Array
    """From that, to a few numbers by which simulations are compared."""
    places: Array
    errors: Array
    """For some simulations, their parameters and summaries, and their errors."""

    @classmethod
    def fit(
        cls, likelihood: Likelihood, parameters: Array, data: Array, values: Array, weights: Array
    ) -> Self:
        scale = PowerTransform.fit(values, weights, np.full(values.shape[1], IDENTITY))
        inputs, values = likelihood.whitening(parameters), scale(values)
        trend = Regression.fit(inputs, values, weights)
        left = trend.left_out(inputs, values, weights)[0]
        slopes, errors = _ridge(_clues(likelihood, inputs, data), left, weights)
        explained = (left - errors) / (left.std(0) + 1e-9)
        axes = np.linalg.svd(explained[-500:], full_matrices=False)[2][:MOST_SUMMARIES].T
        summaries = axes / (left.std(0) + 1e-9)[:, None]
        most = min(MOST_ERRORS, max(MOST_VALUES // values.shape[1], 200))
        kept = np.flatnonzero(weights >= np.median(weights))[-most:]
        places = np.hstack([inputs, (left - errors) @ summaries])
        return cls(scale, trend, slopes, summaries, places[kept], errors[kept])

    def draw(
        self, likelihood: Likelihood, parameters: Array, data: Array, rng: np.random.Generator
    ) -> Array:
        inputs = likelihood.whitening(parameters)
        added = _clues(likelihood, inputs, data[None]) @ self.slopes
        near = min(max(len(self.places) // 10, 20), len(self.places), 100)
        tree = scipy.spatial.KDTree(self.places)
        nearest = tree.query(np.hstack([inputs, added @ self.summaries]), range(1, near + 1))[1]
        errors = self.errors[nearest[np.arange(len(inputs)), rng.integers(near, size=len(inputs))]]
        return self.scale.inverse(self.trend.predict(inputs)[0] + added + errors)


def _clues(likelihood: Likelihood, inputs: Array, data: Array) -> Array:
    emulator = likelihood.members[0].emulator
    residuals = compress(emulator.residuals(inputs, likelihood.transform(data))[0])
    sizes = np.abs(residuals) - 0.8  # which is their mean, if they are normal
    overall = np.log((residuals**2).mean(1, keepdims=True) + 1e-6) * data.shape[1] ** 0.5
    return np.hstack([np.ones((len(inputs), 1)), residuals, sizes, overall])


def _ridge(features: Array, outputs: Array, weights: Array) -> tuple[Array, Array]:
    """Slopes with a penalty for each output by generalised cross-validation; left-out errors."""
    root = np.sqrt(weights)[:, None]
    left, sizes, right = np.linalg.svd(features * root, full_matrices=False)
    projected, kept = left.T @ (outputs * root), sizes**2 / (sizes**2 + PENALTIES[:, None])
    squares = ((outputs * root) ** 2).sum(0) - (kept * (2 - kept)) @ projected**2
    freedom = np.maximum(len(features) - 1.4 * kept.sum(1, keepdims=True), 1e-3)
    chosen = kept[(np.maximum(squares, 1e-300) / freedom**2).argmin(0)].T
    slopes = right.T @ (chosen * projected / np.maximum(sizes, 1e-150)[:, None])
    errors = (outputs - features @ slopes) / np.maximum(1 - left**2 @ chosen, 1e-6)
    # Most latents depend on a few of the data, so slopes that chance could give may be left out.
    by_chance = (right.T**2 / np.maximum(sizes, 1e-150) ** 2) @ chosen**2 * (errors**2).mean(0)
    clear = slopes**2 > 9 * by_chance
    fewer = (outputs - features @ (slopes * clear)) * (1 + 9 * clear.sum(0) / len(features)) ** 0.5
    sparse = weights @ fewer**2 < weights @ errors**2
    return np.where(sparse, slopes * clear, slopes), np.where(sparse, fewer, errors)
