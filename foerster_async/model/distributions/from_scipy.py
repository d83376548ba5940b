"""`scipy.stats` distributions on our protocol. Only the user ever imports `scipy.stats`."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.errors import InvalidTypeError
from foerster_async.model.distributions.base import Distribution, axes_of
from foerster_async.model.distributions.bounded import Beta, Uniform
from foerster_async.model.distributions.circular import VonMises
from foerster_async.model.distributions.counts import Binomial, Poisson
from foerster_async.model.distributions.finite import Bernoulli, Categorical
from foerster_async.model.distributions.multivariate import Dirichlet, MultivariateNormal
from foerster_async.model.distributions.namespaces import Function, Namespace
from foerster_async.model.distributions.positive import (
    ChiSquared,
    Exponential,
    Gamma,
    HalfCauchy,
    HalfNormal,
    Weibull,
)
from foerster_async.model.distributions.scipy_multivariate import (
    ScipyDrawn,
    arguments_of,
    mapped,
)
from foerster_async.model.distributions.scipy_univariate import (
    ScipyAngle,
    ScipyContinuous,
    ScipyDiscrete,
    ScipyPoissonBinomial,
    ScipyStable,
    ScipyVonMises,
    defines,
    name_of,
)
from foerster_async.model.distributions.scipy_variables import from_variable, is_variable_class
from foerster_async.model.distributions.unbounded import Cauchy, Laplace, Logistic, Normal, StudentT
from foerster_async.model.supports import Array

_BUILT_IN: dict[str, tuple[set[str], Function]] = {
    "norm": ({"loc", "scale"}, lambda loc=0.0, scale=1.0: Normal(loc, scale)),
    "cauchy": ({"loc", "scale"}, Cauchy),
    "laplace": ({"loc", "scale"}, Laplace),
    "logistic": ({"loc", "scale"}, Logistic),
    "t": ({"df", "loc", "scale"}, StudentT),
    "halfnorm": ({"scale"}, lambda scale=1.0: HalfNormal(scale)),
    "halfcauchy": ({"scale"}, HalfCauchy),
    "expon": ({"scale"}, lambda scale=1.0: Exponential(scale=scale)),
    "gamma": ({"a", "scale"}, lambda a, scale=1.0: Gamma(a, scale=scale)),
    "chi2": ({"df"}, ChiSquared),
    "weibull_min": ({"c", "scale"}, lambda c, scale=1.0: Weibull(c, scale)),
    "uniform": ({"scale"}, lambda scale=1.0: Uniform(0.0, scale)),
    "beta": ({"a", "b"}, Beta),
    "vonmises": ({"kappa", "loc"}, lambda kappa, loc=0.0: VonMises(loc, kappa)),
    "bernoulli": ({"p"}, Bernoulli),
    "binom": ({"n", "p"}, Binomial),
    "poisson": ({"mu"}, lambda mu: Poisson(mu)),
}
"""For each family with a faster built-in equal: the arguments that it covers, and its maker."""


def as_distribution(value: Any) -> Distribution:
    """`value` if it is a `Distribution`, or the equal of a frozen `scipy.stats` distribution."""
    if isinstance(value, Distribution):
        return value
    if _is_univariate(getattr(value, "dist", None)):
        return scipy_distribution(value.dist, value.args, value.kwds)
    kinds = {kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("scipy.")}
    if kinds & {"multi_rv_frozen", "matrix_t_frozen"}:
        return _frozen_multivariate(value)
    if is_variable_class(type(value)):
        return from_variable(value)
    if kinds & {"rv_generic", "multi_rv_generic"}:
        name = name_of(value)
        raise InvalidTypeError(
            f"The SciPy distribution {name} has no parameters yet. Call it, as in {name}(...)."
        )
    if is_variable_class(value) or (isinstance(value, type) and issubclass(value, Distribution)):
        raise InvalidTypeError(
            f"{value.__name__} is a class, not a distribution. Call it with its parameters, "
            f"as in {value.__name__}(...)."
        )
    raise InvalidTypeError(
        f"Expected a distribution, such as dist.Normal(0, 1) or scipy.stats.norm(0, 1), not "
        f"{type(value).__name__}. To name a value that is already computed, use "
        "deterministic(name, value); to draw with your own code, dist.Implicit(lambda rng: ...)."
    )


def as_component(value: object, usage: str) -> Distribution:
    """`as_distribution`, for the argument of a distribution that is built from others."""
    try:
        return as_distribution(value)
    except InvalidTypeError as error:
        if type(value).__module__.startswith("scipy.") or issubclass(type(value), type):
            raise
        raise InvalidTypeError(
            f"{usage} got a {type(value).__name__} in place of a distribution, such as "
            "dist.Normal(0, 1). Check the order of its arguments."
        ) from error


def scipy_distribution(family: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Distribution:
    """The equal of `family(*args, **kwargs)`, made without computing with the arguments."""
    stats = sys.modules["scipy.stats"]
    if not _is_univariate(family):
        return _multivariate(family, args, kwargs)
    discrete = isinstance(family, stats.rv_discrete)
    shapes = (family.shapes or "").replace(",", " ").split()
    names = [*shapes, "loc"] if discrete else [*shapes, "loc", "scale"]
    given = dict(zip(names, args, strict=False), **kwargs)
    if len(given) < len(args) + len(kwargs) or not set(shapes) <= given.keys() <= set(names):
        raise InvalidTypeError(f"The SciPy distribution {family.name} takes {', '.join(names)}.")
    if type(given.get("loc")) in (int, float) and given["loc"] == 0:
        del given["loc"]
    if hasattr(family, "xk") and type(given.get("loc", 0)) in (int, float):
        return Categorical(family.pk, family.xk + given.get("loc", 0))
    kind = type(family).__name__ if type(family).__module__.startswith("scipy.") else None
    if family.name in _BUILT_IN and type(family) is type(getattr(stats, family.name)):
        covered, make = _BUILT_IN[family.name]
        if given.keys() <= covered:
            return make(**given)
    if kind in ("vonmises_gen", "wrapcauchy_gen"):
        angle = ScipyVonMises if family.name == "vonmises" else ScipyAngle
        return angle(stats.vonmises_line if kind == "vonmises_gen" else family, given)
    if kind == "levy_stable_gen":
        return ScipyStable(family, given)
    if kind == "poisson_binom_gen":
        return ScipyPoissonBinomial(family, given, lambda name: int(name == "p"))
    # The quantiles of a family with its own `rvs` need not give the same law.
    described = defines(family, "_pdf", "_logpdf", "_cdf", "_pmf", "_ppf")
    if defines(family, "rvs") or not described or hasattr(family, "xk"):
        return ScipyDrawn(family, family(*args, **kwargs))
    return (ScipyDiscrete if discrete else ScipyContinuous)(family, given)


def _multivariate(family: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Distribution:
    stats = sys.modules["scipy.stats"]
    given = inspect.signature(family).bind(*args, **kwargs).arguments
    given = {name: value for name, value in given.items() if value is not None}
    given.pop("seed", None)
    if family is stats.dirichlet:
        return Dirichlet(given["alpha"])
    if family is stats.multivariate_normal and given.keys() <= {"mean", "cov"}:
        cov = given.get("cov", 1.0)
        if isinstance(cov, stats.Covariance):
            given["cov"] = cov = cov.covariance
        if axes_of(given.get("mean")) == 1:
            return _ScipyNormal(given["mean"], cov)
    return mapped(family, given) or as_distribution(family(*args, **kwargs))


def _frozen_multivariate(frozen: Any) -> Distribution:
    name = name_of(frozen)
    family = getattr(sys.modules["scipy.stats"], name, frozen)
    if name == "multivariate_normal" and not frozen.allow_singular:
        return MultivariateNormal(frozen.mean, frozen.cov)
    if name == "dirichlet":
        return Dirichlet(frozen.alpha)
    # A map from noise needs a Cholesky factor, which a singular matrix lacks.
    singular = name == "multivariate_t" and frozen.shape_info.rank < frozen.dim
    given = None if singular else arguments_of(name, frozen)
    return (given and mapped(family, given)) or ScipyDrawn(family, frozen)


def _is_univariate(family: Any) -> bool:
    stats = sys.modules.get("scipy.stats")
    return stats is not None and isinstance(family, (stats.rv_continuous, stats.rv_discrete))


class _ScipyNormal(MultivariateNormal):
    """SciPy also takes one variance, or a vector of them, for a covariance."""

    def __init__(self, mean: Any, cov: Any) -> None:
        vars(self).update(mean=mean, cov=cov, parameters={"mean": 1, "cov": axes_of(cov)})

    def _moments(self, xp: Namespace) -> tuple[Array, Array]:
        mean, cov = super()._moments(xp)
        missing = 2 - self.parameters["cov"]
        if missing:
            cov = cov.reshape(cov.shape + (1,) * missing) * np.eye(mean.shape[-1])
        return mean, cov
