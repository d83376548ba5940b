"""SciPy's newer distribution objects: `stats.Normal`, `make_distribution`, `truncate` and so on."""

import functools
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.model.distributions import scipy_quantiles as quantiles
from foerster_async.model.distributions.base import Distribution
from foerster_async.model.distributions.bounded import Uniform
from foerster_async.model.distributions.counts import Binomial
from foerster_async.model.distributions.namespaces import arrays
from foerster_async.model.distributions.scipy_univariate import (
    MANY_DRAWS,
    ScipyContinuous,
    ScipyDiscrete,
    ScipyUnivariate,
)
from foerster_async.model.distributions.unbounded import Logistic, Normal
from foerster_async.model.supports import Array, Shape

_METHODS = {"ppf": "icdf", "isf": "iccdf", "logsf": "logccdf"}
_BUILT_IN: dict[str, Any] = {
    "Normal": lambda mu=0.0, sigma=1.0: Normal(mu, sigma),
    "StandardNormal": lambda: Normal(0.0, 1.0),
    "Logistic": lambda: Logistic(0.0, 1.0),
    "Uniform": lambda a, b: Uniform(a, b),
    "Binomial": lambda n, p: Binomial(n, p),
}


def _is_a(kind: type, name: str) -> bool:
    return any(b.__name__ == name and b.__module__.startswith("scipy.") for b in kind.__mro__)


def is_variable_class(kind: Any) -> bool:
    return issubclass(type(kind), type) and _is_a(kind, "_ProbabilityDistribution")


def is_made_of_numbers(kind: type) -> bool:
    """Whether its arguments are numbers, and not other distributions."""
    return not _is_a(kind, "TransformedDistribution") and not _is_a(kind, "Mixture")


def from_variable(variable: Any) -> Distribution:
    given = getattr(variable, "_original_parameters", None)
    if given is None or not is_made_of_numbers(type(variable)):
        return _Composed(variable, {})
    return from_variable_class(type(variable), given)


def from_variable_class(kind: type, given: Mapping[str, Any]) -> Distribution:
    """The equal of `kind(**given)`, made without computing with the arguments."""
    if kind.__name__ in _BUILT_IN and kind.__module__.startswith("scipy."):
        return _BUILT_IN[kind.__name__](**given)
    return (_Discrete if _is_a(kind, "DiscreteDistribution") else _Continuous)(kind, given)


class _Variable(ScipyUnivariate):
    """`family` is the class, which is made anew from the parameters."""

    def _made(self, parameters: Sequence[Any]) -> Any:
        return self.family(**dict(zip(self.parameters, parameters, strict=True)))

    def _apply(self, method: str, parameters: Sequence[Any], *values: Any) -> Any:
        return getattr(self._made(parameters), _METHODS.get(method, method))(*values)

    def _searched(self, noise: Array) -> Array:
        return np.full(noise.shape, np.nan)

    def _fixed_limits(self, moving: Collection[str]) -> list[Any]:
        """SciPy does not say which parameters set a limit, so each is moved a little."""
        limits = list(self._call("support"))
        for name in moving:
            value = np.asarray(getattr(self, name), float)
            for other in (value + 1, value - 1, value * 1.01, value * 0.99):
                moved = self.with_parameters({name: other})._call("support")
                for side, end in enumerate((-np.inf, np.inf)):
                    steady = np.isnan(moved[side]) | (moved[side] == limits[side])
                    limits[side] = np.where(steady, limits[side], end)
        return limits


class _Discrete(_Variable, ScipyDiscrete):
    pass


class _Continuous(_Variable, ScipyContinuous):
    def _quantile(self, noise: Array) -> Array:
        variable = self._made(self._arrays())
        if self.batch_shape or noise.size < MANY_DRAWS:
            return _exact(variable, noise)
        near = np.abs(noise) <= quantiles.REACH
        table = _table(self.family, tuple((name, getattr(self, name)) for name in self.parameters))
        values = np.where(near, table(np.where(near, noise, 0)), np.nan)
        return arrays.unless(~np.isnan(values), values, functools.partial(_exact, variable), noise)


class _Composed(_Continuous):
    """`family` is the distribution itself, which holds others and has no parameters that vary."""

    def _made(self, parameters: Sequence[Any]) -> Any:
        return self.family

    @property
    def batch_shape(self) -> Shape:
        return np.shape(self.family.support()[0])

    def __repr__(self) -> str:
        return str(self.family)


def _exact(variable: Any, noise: Array) -> Array:
    tail = np.maximum(arrays.ndtr(-np.abs(noise)), sys.float_info.min)
    if not noise.ndim:
        return np.asarray(variable.iccdf(tail) if noise > 0 else variable.icdf(tail))
    return np.where(noise > 0, variable.iccdf(tail), variable.icdf(tail))


@functools.lru_cache(maxsize=256)
def _table(family: Any, given: tuple[tuple[str, float], ...]) -> quantiles.Quantile:
    variable = family(**dict(given)) if isinstance(family, type) else family
    return quantiles.by_spline(functools.partial(_exact, variable))
