"""Distributions of a vector."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.model.cholesky import cholesky
from foerster_async.model.distributions.base import Differentiable, whole_or_nan
from foerster_async.model.distributions.namespaces import Namespace, arrays
from foerster_async.model.distributions.positive import log_gamma_quantile
from foerster_async.model.distributions.scores import (
    LOG_2,
    LOG_ROOT_2PI,
    log_gamma_score,
    log_power,
    noise_between,
)
from foerster_async.model.supports import Array, Shape, Simplex, Support

_LOG_UNDERFLOW = math.log(math.ulp(0)) - LOG_2
"""The log of the largest share that rounds to zero."""


class MultivariateNormal(Differentiable):
    """The normal distribution of a vector.

    Args:
        mean: The mean vector.
        cov: The covariance matrix, which is symmetric and positive definite.
    """

    parameters: ClassVar[Mapping[str, int]] = {"mean": 1, "cov": 2}
    requirement = (
        "a finite mean vector and a symmetric, positive definite covariance matrix of the same size"
    )
    coupling = "Cholesky factor, in the order of the coordinates"

    def __init__(self, mean: ArrayLike, cov: ArrayLike) -> None:
        self.mean = mean
        self.cov = cov

    @property
    def event_shape(self) -> Shape:
        return np.shape(self.mean)[-1:]

    def valid(self, xp: Namespace = arrays) -> Any:
        mean, cov = self._moments(xp)
        if not mean.ndim or not mean.shape[-1] or cov.shape[-2:] != 2 * mean.shape[-1:]:
            return False
        return xp.isfinite(mean).all(-1) & (self.factored(xp)[1][..., -1, -1] > 0)

    def factored(self, xp: Namespace) -> tuple[Array, Array]:
        """The mean, and the covariance's Cholesky factor, which is NaN if it has none."""
        mean, cov = self._moments(xp)
        return mean, cholesky_in(xp, cov)

    def push(self, noise: Any) -> Any:
        mean, factor = self.factored(arrays)
        return mean + times(arrays, factor, np.asarray(noise, float))

    def log_density(self, xp: Namespace, value: Array) -> tuple[Array, Array]:
        mean, factor = self.factored(xp)
        return log_normal(xp, factor, value - mean), xp.isfinite(value).all(-1)

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        mean, factor = self.factored(arrays)
        return whole_or_nan(solve_lower(arrays, factor, np.asarray(value, float) - mean), 1)

    def _moments(self, xp: Namespace) -> tuple[Array, Array]:
        return xp.asarray(self.mean, float), xp.asarray(self.cov, float)


def cholesky_in(xp: Namespace, matrices: Array) -> Array:
    """The lower factor of each matrix, or NaN where it has none."""
    return cholesky(matrices) if xp is arrays else xp.cholesky(matrices)


def log_normal(xp: Namespace, factor: Array, residual: Array) -> Array:
    """The log density of a centred normal vector whose covariance has this Cholesky factor."""
    constant = (xp.log(xp.diagonal(factor, 0, -2, -1)) + LOG_ROOT_2PI).sum(-1)
    return -0.5 * (solve_lower(xp, factor, residual) ** 2).sum(-1) - constant


def times(xp: Namespace, matrix: Array, vector: Array) -> Array:
    return vector @ matrix.T if matrix.ndim == 2 else xp.einsum("...ij,...j->...i", matrix, vector)


def solve_lower(xp: Namespace, factor: Array, vector: Array) -> Array:
    """Forward substitution: NumPy's solver would raise, and copy a shared factor."""
    if xp is not arrays:
        return xp.solve_lower(factor, vector)
    solution = np.empty(np.broadcast_shapes(factor.shape[:-1], vector.shape))
    for i in range(factor.shape[-1]):
        known = np.einsum("...j,...j->...", factor[..., i, :i], solution[..., :i])
        solution[..., i] = (vector[..., i] - known) / factor[..., i, i]
    return solution


class Dirichlet(Differentiable):
    """The distribution of shares that sum to one.

    Args:
        concentration: A vector of positive numbers. The mean shares are in proportion to it, and
            the larger its sum, the less they vary.
    """

    parameters: ClassVar[Mapping[str, int]] = {"concentration": 1}
    requirement = "a vector of at least two positive finite concentrations"
    coupling = "gamma quantiles, divided by their total"

    def __init__(self, concentration: ArrayLike) -> None:
        self.concentration = concentration

    @property
    def event_shape(self) -> Shape:
        return np.shape(self.concentration)[-1:]

    def support(self, shape: Shape) -> Support:
        return Simplex(shape[-1], shape[:-1])

    def valid(self, xp: Namespace = arrays) -> Any:
        alpha = xp.asarray(self.concentration, float)
        if not alpha.ndim or alpha.shape[-1] < 2:
            return False
        return ((alpha > 0) & (alpha < math.inf)).all(-1)

    @np.errstate(all="ignore")
    def push(self, noise: Any) -> Any:
        alpha = np.asarray(self.concentration, float)
        logs = log_gamma_quantile(arrays, np.asarray(noise, float), alpha)
        sizes = np.exp(logs - logs.max(-1, keepdims=True))
        return sizes / sizes.sum(-1, keepdims=True)

    def log_density(self, xp: Namespace, value: Array) -> tuple[Array, Array]:
        # JAX sees only data that were checked.
        shares = _is_shares(value) if xp is arrays else np.array(True)
        return self.log_density_of_logs(xp, xp.log(value)), shares

    def log_density_of_logs(self, xp: Namespace, logs: Array) -> Array:
        alpha = xp.asarray(self.concentration, float)
        constant = xp.gammaln(alpha).sum(-1) - xp.gammaln(alpha.sum(-1))
        return log_power(xp, logs, alpha - 1).sum(-1) - constant

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        alpha, value = np.broadcast_arrays(np.asarray(self.concentration, float), value)
        # The total of the gammas is independent of the shares, so it is drawn afresh.
        total = alpha.sum(-1, keepdims=True)
        log_total = log_gamma_quantile(arrays, rng.standard_normal(total.shape), total)
        log_shares = np.maximum(np.log(value.astype(float)), _LOG_UNDERFLOW)
        noise = log_gamma_score(log_shares + log_total, alpha)
        noise = arrays.unless(value != 0, noise, noise_between, -np.inf, noise, rng)
        return np.where(_is_shares(value)[..., None], noise, np.nan)


def _is_shares(value: Array) -> Array:
    return np.asarray(Simplex(value.shape[-1]).contains(value).all(-1))
