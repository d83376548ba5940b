"""SciPy's families of vectors and matrices.

Its `rvs` takes one set of arguments and a generator, so it cannot draw a batch of rows that each
have noise of their own. The usual families are therefore written here as maps from noise.
"""

import inspect
import math
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.errors import InvalidTypeError
from foerster_async.model.cholesky import cholesky
from foerster_async.model.distributions.base import Distribution, axes_of
from foerster_async.model.distributions.bounded import Beta
from foerster_async.model.distributions.counts import Binomial
from foerster_async.model.distributions.implicit import Implicit
from foerster_async.model.distributions.integers import Multinomial
from foerster_async.model.distributions.matrices import InverseWishart, Wishart
from foerster_async.model.distributions.multivariate import Dirichlet, MultivariateNormal
from foerster_async.model.distributions.namespaces import arrays
from foerster_async.model.distributions.positive import ChiSquared, Gamma, InverseGamma
from foerster_async.model.distributions.scipy_univariate import ScipyDiscrete, ScipyFamily, name_of
from foerster_async.model.supports import (
    Array,
    Count,
    Interval,
    Real,
    Shape,
    Support,
)

PROPOSALS = 32
"""For a direction. Each is accepted with a chance of at least 0.65."""


class ScipyDrawn(Implicit):
    """Any other frozen distribution, drawn one value at a time by its own `rvs`."""

    def __init__(self, family: Any, frozen: Any) -> None:
        self.family = family
        self._frozen = frozen
        example = self._draw(np.random.default_rng(0))
        if example.dtype.kind not in "iuf":
            raise InvalidTypeError(
                f"The SciPy distribution {name_of(family)} gives values that are not real numbers. "
                "Draw it from `yield rng()`, and name its real parts with deterministic()."
            )
        whole = example.dtype.kind in "iu"
        signed = hasattr(frozen, "dist")  # only a family of one number can be shifted
        self._support = Count(example.shape, signed=signed) if whole else Real(example.shape)

    @property
    def draw(self) -> Callable[[np.random.Generator], Array]:  # type: ignore[override]
        return self._draw

    def _draw(self, rng: np.random.Generator) -> Array:
        value = np.asarray(self._frozen.rvs(random_state=rng))
        return value[0] if value.ndim > 2 and len(value) == 1 else value  # an axis for size=1

    def __repr__(self) -> str:
        return f"{name_of(self.family)}(...)"


class ScipyMultivariate(ScipyFamily):
    """A family with a map from noise. Subclasses take SciPy's arguments, under its names."""

    AXES: Mapping[str, int] = {}

    def _keep(self, family: Any, **given: Any) -> None:
        super().__init__(family, given, self.AXES.get)

    def _given(self) -> list[Array]:
        return [np.asarray(getattr(self, name), float) for name in self.AXES]

    def widest_support(self, shape: Shape, moving: Collection[str]) -> Support:
        return self.support(shape)


def _square(value: Any, size: int | None = None) -> Any:
    """SciPy also takes one variance, or a vector of them, for a matrix."""
    axes = axes_of(value)
    return value if axes == 2 else np.eye(len(value) if axes else size or 1) * value


def _definite(*matrices: Array) -> Any:
    valid: Any = True
    for matrix in matrices:
        valid = valid & MultivariateNormal(np.zeros(matrix.shape[-1]), matrix).valid()
    return valid


class ScalarWishart(Gamma):
    """`wishart` of size one, which SciPy gives as a number."""


class ScalarInverseWishart(InverseGamma):
    """`invwishart` of size one, likewise."""


def _wishart(family: Any, df: Any = None, scale: Any = 1.0) -> Distribution:
    scale, inverse = _square(scale), name_of(family) == "invwishart"
    df = len(scale) if df is None else df
    if len(scale) > 1:
        return (InverseWishart if inverse else Wishart)(df, scale)
    if inverse:
        return ScalarInverseWishart(df / 2, scale[0][0] / 2)
    return ScalarWishart(df / 2, scale=2 * scale[0][0])


class _MultivariateT(ScipyMultivariate):
    AXES = {"loc": 1, "shape": 2, "df": 0}  # noqa: RUF012
    requirement = "a positive definite shape and a positive df"

    def __init__(self, family: Any, loc: Any, shape: Any = 1.0, df: Any = 1.0) -> None:
        self._keep(family, loc=loc, shape=_square(shape, len(loc)), df=df)

    @property
    def event_shape(self) -> Shape:
        return self._given()[0].shape[-1:]

    @property
    def noise_shape(self) -> Shape:
        return (self.event_shape[0] + 1,)

    def valid(self) -> Any:
        loc, shape, df = self._given()
        return MultivariateNormal(loc, shape).valid() & (df > 0)

    def push(self, noise: Array) -> Array:
        loc, shape, df = self._given()
        spread = np.sqrt(df / ChiSquared(np.minimum(df, 1e18)).push(noise[..., -1]))
        normal = MultivariateNormal(np.zeros(loc.shape[-1]), shape).push(noise[..., :-1])
        return loc + normal * np.where(df < 1e18, spread, 1.0)[..., None]


class _MatrixNormal(ScipyMultivariate):
    AXES = {"mean": 2, "rowcov": 2, "colcov": 2}  # noqa: RUF012
    requirement = "positive definite covariances of rows and of columns"

    def __init__(self, family: Any, mean: Any, rowcov: Any = 1.0, colcov: Any = 1.0) -> None:
        rowcov, colcov = _square(rowcov, len(mean)), _square(colcov, len(mean[0]))
        self._keep(family, mean=mean, rowcov=rowcov, colcov=colcov)

    @property
    def event_shape(self) -> Shape:
        return self._given()[0].shape[-2:]

    def valid(self) -> Any:
        return _definite(*self._given()[1:3])

    def push(self, noise: Array) -> Array:
        mean, rows, columns = self._given()
        return mean + cholesky(rows) @ noise @ cholesky(columns).mT


class _MatrixT(_MatrixNormal):
    AXES = {"mean": 2, "row_spread": 2, "col_spread": 2, "df": 0}  # noqa: RUF012
    requirement = "positive definite spreads of rows and of columns, and a positive df"

    def __init__(
        self, family: Any, mean: Any, row_spread: Any = 1.0, col_spread: Any = 1.0, df: Any = 1.0
    ) -> None:
        rows, columns = _square(row_spread, len(mean)), _square(col_spread, len(mean[0]))
        self._keep(family, mean=mean, row_spread=rows, col_spread=columns, df=df)

    @property
    def noise_shape(self) -> Shape:
        return self.event_shape[0], sum(self.event_shape)

    def valid(self) -> Any:
        return super().valid() & (self._given()[3] > 0)

    def push(self, noise: Array) -> Array:
        (mean, rows, columns, df), size = self._given(), self.event_shape[0]
        of_rows = noise[(..., *np.tril_indices(size))]
        root = InverseWishart(df + size - 1, rows).push_factor(of_rows)
        return mean + root @ noise[..., size:] @ cholesky(columns).mT


class _NormalInverseGamma(ScipyMultivariate):
    AXES = {"mu": 0, "lmbda": 0, "a": 0, "b": 0}  # noqa: RUF012
    requirement = "lmbda, a and b to be positive"

    def __init__(
        self,
        family: Any,
        mu: ArrayLike = 0,
        lmbda: ArrayLike = 1,
        a: ArrayLike = 1,
        b: ArrayLike = 1,
    ) -> None:
        self._keep(family, mu=mu, lmbda=lmbda, a=a, b=b)

    @property
    def event_shape(self) -> Shape:
        return (2,)

    def support(self, shape: Shape) -> Support:
        return Interval([-math.inf, 0.0], math.inf, shape)

    def valid(self) -> Any:
        _, precision, a, b = self._given()
        return (precision > 0) & (a > 0) & (b > 0)

    def push(self, noise: Array) -> Array:
        mu, precision, a, b = self._given()
        variance = 2 * b / ChiSquared(2 * a).push(-noise[..., 1])
        mean = mu + np.sqrt(variance / precision) * noise[..., 0]
        return np.stack(np.broadcast_arrays(mean, variance), -1)


class _Multinomial(ScipyMultivariate):
    AXES = {"p": 1, "n": 0}  # noqa: RUF012
    requirement = "a whole number n, and probabilities whose sum is at most 1"

    def __init__(self, family: Any, n: ArrayLike, p: ArrayLike) -> None:
        self._keep(family, p=p, n=n)

    @property
    def event_shape(self) -> Shape:
        return self._given()[0].shape[-1:]

    def support(self, shape: Shape) -> Support:
        return Count(shape)

    def valid(self) -> Any:
        chances, total = self._given()
        fitting = (chances[..., :-1] >= 0).all(-1) & (chances[..., :-1].sum(-1) <= 1 + 1e-12)
        return fitting & Binomial(total, 0.5).valid()

    def push(self, noise: Array) -> Array:
        return self._built_in().push(noise[..., :-1])

    def log_prob(self, value: Any) -> Any:
        return self._built_in().log_prob(value)

    def _built_in(self) -> Multinomial:
        """As in SciPy, the last class takes what the others leave."""
        chances, total = self._given()
        rest = np.maximum(1 - chances[..., :-1].sum(-1, keepdims=True), 0)
        return Multinomial(total, np.concatenate([chances[..., :-1], rest], -1))


class _DirichletMultinomial(_Multinomial):
    AXES = {"alpha": 1, "n": 0}  # noqa: RUF012
    requirement = "a whole number n, and positive alpha"

    def __init__(self, family: Any, alpha: ArrayLike, n: ArrayLike) -> None:
        self._keep(family, alpha=alpha, n=n)

    @property
    def noise_shape(self) -> Shape:
        return (2, *self.event_shape)

    def valid(self) -> Any:
        alpha, total = self._given()
        return Dirichlet(alpha).valid() & Binomial(total, 0.5).valid()

    def push(self, noise: Array) -> Array:
        alpha, total = self._given()
        return Multinomial(total, Dirichlet(alpha).push(noise[..., 0, :])).push(noise[..., 1, :-1])

    def log_prob(self, value: Any) -> Any:
        return None


class _Hypergeometric(_DirichletMultinomial):
    AXES = {"m": 1, "n": 0}  # noqa: RUF012
    requirement = "whole numbers m, and a whole number n up to their sum"

    def __init__(self, family: Any, m: ArrayLike, n: ArrayLike) -> None:
        self._keep(family, m=m, n=n)

    @property
    def noise_shape(self) -> Shape:
        return self.event_shape

    def valid(self) -> Any:
        sizes, total = self._given()
        whole = Count().contains(sizes).all(-1) & Count().contains(total)
        return whole & (total <= sizes.sum(-1))

    def push(self, noise: Array) -> Array:
        family = sys.modules["scipy.stats"].hypergeom
        (sizes, total), counts = self._given(), []
        for place in range(sizes.shape[-1]):
            left = np.maximum(sizes[..., place:].sum(-1), 1)
            one = ScipyDiscrete(family, {"M": left, "n": sizes[..., place], "N": total})
            counts.append(one.push(noise[..., place]))
            total = total - counts[-1]
        return np.stack(counts, -1)


class _Direction(ScipyMultivariate):
    def __init__(self, family: Any, dim: int) -> None:
        self._keep(family)
        self.dim = int(dim)

    @property
    def event_shape(self) -> Shape:
        return (self.dim,)

    def push(self, noise: Array) -> Array:
        return _unit(noise)


def _unit(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


class _Orthogonal(_Direction):
    @property
    def event_shape(self) -> Shape:
        return (self.dim, self.dim)

    def push(self, noise: Array) -> Array:
        q, r = np.linalg.qr(noise)
        q = q * np.sign(np.diagonal(r, 0, -2, -1))[..., None, :]
        if name_of(self.family) == "special_ortho_group":
            q[..., 0] *= np.sign(np.linalg.det(q))[..., None]
        return q


class _VonMisesFisher(ScipyMultivariate):
    AXES = {"mu": 1, "kappa": 0}  # noqa: RUF012
    requirement = "a vector mu of length one, and a positive kappa"

    def __init__(self, family: Any, mu: ArrayLike, kappa: ArrayLike = 1.0) -> None:
        self._keep(family, mu=mu, kappa=kappa)

    @property
    def event_shape(self) -> Shape:
        return self._given()[0].shape[-1:]

    @property
    def noise_shape(self) -> Shape:
        return (2 * PROPOSALS + self.event_shape[0],)

    def valid(self) -> Any:
        mu, kappa = self._given()
        return np.isclose(np.linalg.norm(mu, axis=-1), 1) & (kappa > 0) & (kappa < math.inf)

    @np.errstate(all="ignore")
    def push(self, noise: Array) -> Array:
        """Wood's rejection sampler for the cosine to `mu`, on proposals that the noise holds."""
        (mu, kappa), others = self._given(), self.event_shape[0] - 1
        shape = np.broadcast_shapes(noise.shape[:-1], self.batch_shape)
        noise = np.broadcast_to(noise, (*shape, noise.shape[-1]))
        flat, kappa = noise.reshape(-1, noise.shape[-1]), np.broadcast_to(kappa, shape).ravel()
        gap, at = np.empty(len(flat)), np.arange(len(flat))  # one less the cosine
        for turn in range(PROPOSALS):
            b = others / (2 * kappa[at] + np.hypot(2 * kappa[at], others))
            z = Beta(others / 2, others / 2).push(flat[at, 2 * turn])
            gap[at] = 2 * b * z / (1 - (1 - b) * z)
            score = kappa[at] * (2 * b / (1 + b) - gap[at])
            score += others * np.log((1 + b) / 2 / (1 - (1 - b) * z))
            if not len(at := at[score < arrays.log_ndtr(flat[at, 2 * turn + 1])]):
                break
        gap, across = gap.reshape(*shape, 1), noise[..., 2 * PROPOSALS :]
        across = _unit(across - mu * (across * mu).sum(-1, keepdims=True))
        return (1 - gap) * mu + np.sqrt(gap * (2 - gap)) * across


MAPPED: dict[str, Any] = {
    "wishart": _wishart,
    "invwishart": _wishart,
    "multivariate_t": _MultivariateT,
    "matrix_normal": _MatrixNormal,
    "matrix_t": _MatrixT,
    "normal_inverse_gamma": _NormalInverseGamma,
    "multinomial": _Multinomial,
    "dirichlet_multinomial": _DirichletMultinomial,
    "multivariate_hypergeom": _Hypergeometric,
    "uniform_direction": _Direction,
    "ortho_group": _Orthogonal,
    "special_ortho_group": _Orthogonal,
    "vonmises_fisher": _VonMisesFisher,
}


def mapped(family: Any, given: Mapping[str, Any]) -> Distribution | None:
    """The map from noise for these arguments, if there is one."""
    make = MAPPED.get(name_of(family))
    try:
        inspect.signature(make).bind(family, **given)  # type: ignore[arg-type]
    except TypeError:
        return None
    return make(family, **given)  # type: ignore[misc]


def arguments_of(name: str, frozen: Any) -> dict[str, Any]:
    """What a frozen distribution was made from. Some keep it in private attributes."""
    names = list(inspect.signature(MAPPED[name]).parameters)[1:] if name in MAPPED else ()
    held = dict(zip(names, getattr(frozen, "_shapes", ()), strict=False)) | vars(frozen)
    return {n: held.get(n, held.get(f"_{n}")) for n in names if n in held or f"_{n}" in held}
