"""Gaussian process regression of many outputs at once: a linear trend plus a smooth remainder.

The remainder is expanded in kernels at a few of the rows (the Nystroem approximation), so the cost
is linear in the rows. The outputs share a length scale and each has its own smoothness, all chosen
by marginal likelihood.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foerster_async.model.supports import Array

MOST_CENTRES = 128
LENGTH_SCALES = (0.35, 0.7, 1.5, 3.0)
"""In units of a typical distance from the middle of whitened inputs."""
PENALTIES = np.r_[10.0 ** np.arange(-9, 3.1, 0.5), 1e12]
"""Ratios of the noise's variance to the remainder's. The last leaves only the trend."""
CURVATURE_COST = 2.0
"""The gain in log evidence that an output must show before it gets a remainder."""
TREND_PENALTY = 1e-6


def with_intercept(inputs: Array) -> Array:
    return np.column_stack([np.ones(len(inputs)), inputs])


def kernel(inputs: Array, centres: Array, length: float) -> Array:
    inputs, centres = inputs / length, centres / length
    exponents = inputs @ centres.T - (inputs**2).sum(1)[:, None] / 2 - (centres**2).sum(1) / 2
    return np.exp(np.maximum(exponents, -100, out=exponents), out=exponents)


def choose_centres(inputs: Array, weights: Array, most: int = MOST_CENTRES) -> Array:
    """Rows at even steps of cumulative weight, or all of them if they are few."""
    if len(inputs) <= most:
        return inputs
    marks = (np.arange(most) + 0.5) / most * weights.sum()
    return inputs[np.unique(np.searchsorted(np.cumsum(weights), marks))]


def kernel_basis(centres: Array, length: float) -> Array:
    """The matrix that turns kernels into features whose coefficients have a standard prior."""
    values, vectors = np.linalg.eigh(kernel(centres, centres, length))
    kept = values > 1e-11 * values[-1]
    return vectors[:, kept] / np.sqrt(values[kept])


class Solution(NamedTuple):
    regression: "Regression"
    log_evidence: float


@dataclass(frozen=True, eq=False)
class Regression:
    """Its features are `[1, inputs, kernels] @ basis`, and are orthogonal over the rows."""

    centres: Array
    length: float
    basis: Array
    coefficients: Array
    """(features, outputs)"""
    variances: Array
    """Of each coefficient, in units of its output's noise variance."""

    @classmethod
    def fit(cls, inputs: Array, outputs: Array, weights: Array) -> "Regression":
        """A row's noise is taken to have a variance in inverse proportion to its weight."""
        return cls.best(inputs, outputs, weights).regression

    @classmethod
    def best(cls, inputs: Array, outputs: Array, weights: Array) -> Solution:
        unit, step = math.sqrt(max(inputs.shape[1], 1)), len(inputs) // 2000 + 1
        some = inputs[::step], outputs[::step, :: outputs.shape[1] // 64 + 1], weights[::step]
        length = max(LENGTH_SCALES, key=lambda each: cls._solve(*some, each * unit).log_evidence)
        return cls._solve(inputs, outputs, weights, length * unit)

    @classmethod
    def _solve(cls, inputs: Array, outputs: Array, weights: Array, length: float) -> Solution:
        root, centres = np.sqrt(weights)[:, None], choose_centres(inputs, weights)
        linear, outputs = with_intercept(inputs) * root, outputs * root
        # Triangular, so that the first feature is the intercept and the others are slopes.
        ridge = math.sqrt(TREND_PENALTY) * np.eye(linear.shape[1])
        to_trend = np.linalg.inv(np.linalg.qr(np.vstack([linear, ridge]), "r"))
        trend, to_curved = linear @ to_trend, kernel_basis(centres, length)
        curved = kernel(inputs, centres, length) * root @ to_curved
        overlap, slopes = trend.T @ curved, trend.T @ outputs
        curved, left = curved - trend @ overlap, outputs - trend @ slopes
        sizes, axes = np.linalg.eigh(curved.T @ curved)
        sizes, projected = np.maximum(sizes, 0)[:, None], axes.T @ (curved.T @ left)

        total = (left**2).sum(0)
        unexplained = total - (1 / (sizes + PENALTIES)).T @ projected**2
        rounding = 1e-12 * total + 1e-14 * (outputs**2).sum(0) + 1e-200
        freedom = max(len(inputs) - trend.shape[1], 1)
        evidence = -freedom / 2 * np.log(np.maximum(unexplained, rounding))
        evidence -= np.log1p(sizes / PENALTIES).sum(0)[:, None] / 2
        evidence[:-1] -= CURVATURE_COST
        variances = 1 / (sizes + PENALTIES[evidence.argmax(0)])

        used = (sizes * variances).max(1, initial=0) > 1e-4
        axes, width = axes[:, used], trend.shape[1]
        basis = np.block(
            [
                [to_trend, -to_trend @ overlap @ axes],
                [np.zeros((len(centres), width)), to_curved @ axes],
            ]
        )
        if not used.any():
            centres, basis = centres[:0], basis[:width]
        coefficients = np.vstack([slopes, (projected * variances)[used]])
        variances = np.vstack([np.ones(slopes.shape), variances[used]])
        regression = cls(centres, length, basis, coefficients, variances)
        return Solution(regression, float(evidence.max(0).sum()))

    def pooled(self, noise_root: Array, noisy: Array) -> "Regression":
        """With the outputs' slopes shrunk together, as by Efron and Morris (1972).

        Each output's slope has an error of its own, even along a direction that moves no output.
        Over hundreds of outputs those errors add up to a false dependence. `noise_root` is the
        Cholesky factor of the noise's covariance, or the sds of independent noise. `noisy` marks
        the outputs that really have such noise. The others, such as constants, are left alone.
        """
        inputs, outputs = self.centres.shape[1], int(noisy.sum())
        if not 0 < inputs < outputs - 2:
            return self
        own, independent = slice(1, 1 + inputs), noise_root.ndim == 1
        slopes = self.coefficients[own]
        white = slopes / noise_root if independent else np.linalg.solve(noise_root, slopes.T).T
        shared = white[:, noisy].mean(1, keepdims=True)
        axes, sizes, _ = np.linalg.svd(white[:, noisy] - shared, full_matrices=False)
        kept = np.maximum(1 - (outputs - inputs - 2) / (sizes**2 + 1e-300), 0)[:, None]
        kept = np.where(noisy, kept, 1)
        shared = axes.T @ shared * (noise_root if independent else noise_root.sum(1))
        basis, coefficients = self.basis.copy(), self.coefficients.copy()
        variances = self.variances.copy()
        basis[:, own] = basis[:, own] @ axes
        coefficients[own] = kept * (axes.T @ slopes) + (1 - kept) * shared
        variances[own] = kept + (1 - kept) / outputs
        return Regression(self.centres, self.length, basis, coefficients, variances)

    def predict(self, inputs: Array) -> tuple[Array, Array]:
        """The mean of each output, and that mean's variance in units of the noise's."""
        kernels = kernel(inputs, self.centres, self.length)
        features = np.hstack([with_intercept(inputs), kernels]) @ self.basis
        return features @ self.coefficients, features**2 @ self.variances

    def left_out(self, inputs: Array, outputs: Array, weights: Array) -> tuple[Array, Array]:
        """For the fitted rows, the error and variance of a prediction made without each row."""
        means, variances = self.predict(inputs)
        others = np.maximum(1 - variances * weights[:, None], 1e-6)
        return (outputs - means) / others, variances / others
