"""Distributions of a correlation or a covariance matrix."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.model.cholesky import cholesky
from foerster_async.model.distributions import correlations
from foerster_async.model.distributions.base import Differentiable, whole_or_nan
from foerster_async.model.distributions.bounded import Beta
from foerster_async.model.distributions.multivariate import cholesky_in, solve_lower
from foerster_async.model.distributions.namespaces import Namespace, arrays
from foerster_async.model.distributions.positive import ChiSquared
from foerster_async.model.distributions.scores import LOG_2
from foerster_async.model.supports import Array, Correlation, Covariance, Shape, Support
from foerster_async.runtime.arguments import whole_number


class PositiveDefinite(Differentiable):
    """A distribution of a matrix, whose density is written in terms of its Cholesky factor."""

    @abstractmethod
    def log_density_of_factor(self, xp: Namespace, factor: Array) -> Array:
        """The log density of `factor @ factor.T`, over the matrix's distinct free elements."""

    def log_density(self, xp: Namespace, value: Array) -> tuple[Array, Array]:
        factor = cholesky_in(xp, value)
        possible = xp.isfinite(factor).all((-2, -1))
        if xp is arrays:  # JAX sees only data that were checked
            possible = possible & self.support(value.shape[-2:]).contains(value).all((-2, -1))
        factor = xp.where(possible[..., None, None], factor, np.eye(value.shape[-1]))
        return self.log_density_of_factor(xp, factor), possible


class LKJ(PositiveDefinite):
    """The distribution of a correlation matrix `R` with density in proportion to a power of |R|.

    It is that of Lewandowski, Kurowicka and Joe. `np.outer(sd, sd) * R` makes a covariance of it.

    Args:
        size: The number of rows. It cannot depend on another site.
        concentration: One makes all correlation matrices equally likely. A larger one favours weak
            correlations, and a smaller one strong ones.
    """

    parameters: ClassVar[Mapping[str, int]] = {"concentration": 0}
    requirement = "a positive finite concentration"
    coupling = "inverse CDF of each partial correlation, in the order of the coordinates"

    def __init__(self, size: int, concentration: ArrayLike = 1.0) -> None:
        self.size = whole_number("The size in LKJ(size, concentration)", size, low=2)
        self.concentration = concentration

    @property
    def event_shape(self) -> Shape:
        return self.size, self.size

    @property
    def noise_shape(self) -> Shape:
        return (correlations.pairs(self.size),)

    @property
    def options(self) -> Mapping[str, Any]:
        return {"size": self.size}

    def support(self, shape: Shape) -> Support:
        return Correlation(self.size, shape[:-2])

    def valid(self, xp: Namespace = arrays) -> Any:
        concentration = xp.asarray(self.concentration, float)
        return (concentration > 0) & (concentration < math.inf)

    @np.errstate(all="ignore")
    def push(self, noise: Any) -> Any:
        shapes = self._shapes(arrays)
        # The half below 1/2 keeps its digits where a correlation is close to one.
        nearer = np.maximum(Beta(shapes, shapes).push(-np.abs(noise)), 1e-300)
        fisher = np.copysign(arrays.logit(nearer) / 2, noise)
        factor = correlations.correlation_factor(arrays, fisher, self.size)
        return correlations.from_factor(arrays, factor, unit_diagonal=True)

    def log_density_of_factor(self, xp: Namespace, factor: Array) -> Array:
        power = xp.asarray(self.concentration, float) - 1
        return power * _log_determinant(xp, factor) - xp.betaln(0.5, self._shapes(xp)).sum(-1)

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        fisher, shapes = correlations.fisher_transforms(value), self._shapes(arrays)
        noise = Beta(shapes, shapes).abduct(arrays.expit(-2 * np.abs(fisher)), rng)
        possible = self.log_prob(value) > -np.inf
        return np.where(possible[..., None], np.copysign(noise, fisher), np.nan)

    def __repr__(self) -> str:
        return f"LKJ(size={self.size}, concentration={self.concentration!r})"

    def _shapes(self, xp: Namespace) -> Array:
        """Each partial correlation has a symmetric beta distribution on (-1, 1) with this shape."""
        later = self.size - 2 - correlations.columns(self.size)
        return xp.asarray(self.concentration, float)[..., None] + later / 2


class _Bartlett(PositiveDefinite):
    """Made from a triangular matrix with chi variables on its diagonal and normal ones below."""

    parameters: ClassVar[Mapping[str, int]] = {"df": 0, "scale": 2}
    requirement = "a symmetric, positive definite scale matrix, and df above its size less one"
    coupling = "Bartlett's triangular factor, in the order of the coordinates"

    def __init__(self, df: ArrayLike, scale: ArrayLike) -> None:
        self.df = df
        self.scale = scale

    @property
    def event_shape(self) -> Shape:
        return np.shape(self.scale)[-2:]

    @property
    def noise_shape(self) -> Shape:
        return tuple(size + correlations.pairs(size) for size in self.event_shape[:1])

    def support(self, shape: Shape) -> Support:
        return Covariance(shape[-1], shape[:-2])

    def valid(self, xp: Namespace = arrays) -> Any:
        shape, df = self.event_shape, xp.asarray(self.df, float)
        if len(shape) < 2 or not 0 < shape[0] == shape[1]:
            return False
        return (self._root(xp)[..., -1, -1] > 0) & (df > shape[0] - 1) & (df < math.inf)

    def push(self, noise: Any) -> Any:
        with np.errstate(all="ignore"):
            return correlations.from_factor(arrays, self.push_factor(noise))

    @np.errstate(all="ignore")
    def push_factor(self, noise: ArrayLike) -> Array:
        """The Cholesky factor of the matrix that `noise` gives."""
        size = self.event_shape[0]
        first, rest = np.split(np.asarray(noise, float), [size], -1)
        diagonal = np.sqrt(self._squares().push(first))[..., None] * np.eye(size)
        return self._from_triangle(diagonal + correlations.lower_triangle(arrays, rest, size))

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        triangle = self._to_triangle(arrays, cholesky(np.asarray(value, float)))
        first = self._squares().abduct(np.diagonal(triangle, 0, -2, -1) ** 2, rng)
        rest = correlations.below_diagonal(triangle)
        rest = np.broadcast_to(rest, first.shape[:-1] + rest.shape[-1:])
        return whole_or_nan(np.concatenate([first, rest], -1), 1)

    def _root(self, xp: Namespace) -> Array:
        return cholesky_in(xp, xp.asarray(self.scale, float))

    def _squares(self) -> ChiSquared:
        return ChiSquared(np.asarray(self.df, float)[..., None] - self._lost_df())

    def log_density_of_factor(self, xp: Namespace, factor: Array) -> Array:
        size, half = factor.shape[-1], xp.asarray(self.df, float) / 2
        triangle = self._to_triangle(xp, factor)
        log_gamma = xp.gammaln(half[..., None] - np.arange(size) / 2).sum(-1)
        constant = (
            log_gamma + size * half * LOG_2 + correlations.pairs(size) * math.log(math.pi) / 2
        )
        kernel = half * _log_determinant(xp, triangle) - (triangle**2).sum((-2, -1)) / 2
        return kernel - (size + 1) / 2 * _log_determinant(xp, factor) - constant

    @abstractmethod
    def _lost_df(self) -> Array:
        """By how much the degrees of freedom of each diagonal element fall short of `df`."""

    @abstractmethod
    def _from_triangle(self, triangle: Array) -> Array:
        """The Cholesky factor of the value."""

    @abstractmethod
    def _to_triangle(self, xp: Namespace, factor: Array) -> Array: ...


class Wishart(_Bartlett):
    """The distribution of the sum of `df` outer products of normal vectors with mean zero.

    Args:
        df: The degrees of freedom, above the size of the matrix less one.
        scale: The covariance of those vectors. The mean of a draw is `df * scale`.
    """

    def _lost_df(self) -> Array:
        return np.arange(self.event_shape[0])

    def _from_triangle(self, triangle: Array) -> Array:
        return self._root(arrays) @ triangle

    def _to_triangle(self, xp: Namespace, factor: Array) -> Array:
        return _solve(xp, self._root(xp), factor)


class InverseWishart(_Bartlett):
    """The distribution of a matrix whose inverse is `Wishart(df, np.linalg.inv(scale))`.

    Args:
        df: The degrees of freedom, above the size of the matrix less one.
        scale: A positive definite matrix. The mean of a draw is `scale / (df - size - 1)`.
    """

    def _lost_df(self) -> Array:
        return np.arange(self.event_shape[0])[::-1]

    def _from_triangle(self, triangle: Array) -> Array:
        return self._root(arrays) @ _solve(arrays, triangle, np.eye(triangle.shape[-1]))

    def _to_triangle(self, xp: Namespace, factor: Array) -> Array:
        return _solve(xp, factor, self._root(xp))


def _solve(xp: Namespace, lower: Array, matrix: Array) -> Array:
    return solve_lower(xp, lower[..., None, :, :], matrix.mT).mT


def _log_determinant(xp: Namespace, factor: Array) -> Array:
    """Of `factor @ factor.T`."""
    return 2 * xp.log(xp.diagonal(factor, 0, -2, -1)).sum(-1)
