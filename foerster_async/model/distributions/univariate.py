"""What the built-in distributions of one number share: checks, and the choice of namespace."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from foerster_async.errors import InvalidTypeError
from foerster_async.model.distributions.base import Differentiable
from foerster_async.model.distributions.namespaces import (
    PLAIN_NUMBERS,
    Function,
    Namespace,
    arrays,
    scalars,
)
from foerster_async.model.distributions.scores import noise_between
from foerster_async.model.supports import Shape, Support, continuous_support

_BEYOND = 40.0
"""Noise whose tail probability rounds to zero."""


class Range(NamedTuple):
    """The numbers strictly between two ends."""

    above: float
    below: float
    words: str


FINITE = Range(-math.inf, math.inf, "finite")
POSITIVE = Range(0.0, math.inf, "positive and finite")
UNDER_ZERO = -math.ulp(0)
PROBABILITY = Range(UNDER_ZERO, math.nextafter(1, 2), "from 0 to 1")


def keywords_only(name: str, repair: str) -> InvalidTypeError:
    return InvalidTypeError(
        f"Libraries disagree on what the arguments of {name} mean, so they go by name. "
        f"Write {repair}."
    )


class Univariate(Differentiable):
    """A distribution given by formulas that take its parameters, as floats, after the value."""

    _ranges: tuple[tuple[str, float, float], ...]
    _kind: ClassVar[type] = float

    _push: Function
    """`(xp, noise, *parameters)`, over either namespace."""
    _log_prob: Function
    """`(xp, value, *parameters)`, for arrays of possible values."""

    def __init_subclass__(cls, **ranges: Range) -> None:
        if ranges:
            for name, value in declare(**ranges).items():
                if name not in vars(cls):
                    setattr(cls, name, value)

    def valid(self, xp: Namespace = arrays) -> Any:
        valid = True
        for name, above, below in self._ranges:
            value = getattr(self, name)
            if type(value) not in PLAIN_NUMBERS:
                value = xp.asarray(value, float)
            elif above < value < below:
                continue
            # XLA takes a number as small as `UNDER_ZERO` for zero.
            valid = valid & (value >= 0 if above == UNDER_ZERO else above < value) & (value < below)
        return valid

    def push(self, noise: Any) -> Any:
        if type(noise) is not float:
            return self._push_arrays(noise)
        arguments: list[Any] = [scalars, noise]
        for name in self.parameters:
            value = getattr(self, name)
            if type(value) is not float:
                if type(value) not in PLAIN_NUMBERS:
                    return self._push_arrays(noise)
                value = float(value)
            arguments.append(value)
        try:
            return self._kind(self._push(*arguments))
        except (ArithmeticError, ValueError):
            return self._push_arrays(noise).item()

    def log_density(self, xp: Namespace, value: Any) -> tuple[Any, Any]:
        parameters = self._arrays(xp)
        return self._log_prob(xp, value, *parameters), self._possible(xp, value, *parameters)

    @abstractmethod
    def _possible(self, xp: Namespace, value: Any, *parameters: Any) -> Any:
        """Whether each value lies within the support."""

    def _arrays(self, xp: Namespace = arrays) -> list[Any]:
        return [xp.asarray(getattr(self, name), float) for name in self.parameters]

    @np.errstate(all="ignore")
    def _push_arrays(self, noise: Any) -> Any:
        values = self._push(arrays, np.asarray(noise, float), *self._arrays())
        return np.asarray(values).astype(self._kind, copy=False)[()]


def declare(**ranges: Range) -> dict[str, Any]:
    """The attributes that follow from the ranges of a distribution's parameters."""
    return {
        "_ranges": tuple((name, above, below) for name, (above, below, _) in ranges.items()),
        "parameters": dict.fromkeys(ranges, 0),
        "requirement": ", and ".join(f"{name} to be {r.words}" for name, r in ranges.items()),
    }


class Continuous(Univariate):
    """A distribution with a density between two limits."""

    _low: ClassVar[float] = -math.inf
    _high: ClassVar[float] = math.inf

    _score: Function
    """`(value, *parameters)`: the inverse of `_push`, for arrays."""

    _log_prob_of_logs: Function | None = None
    """`(xp, above, below, *parameters)`, from the logs of the distances to the two limits. A
    density with a pole at a limit needs it: much of its mass may lie where values round onto it."""

    def support(self, shape: Shape) -> Support:
        return continuous_support(*self.limits(arrays), shape)

    def limits(self, xp: Namespace) -> tuple[Any, Any]:
        return self._limits(*self._arrays(xp))

    def log_density_inside(self, xp: Namespace, value: Any, above: Any, below: Any) -> Any:
        """The log density of a possible value, given the logs of its distances to the limits."""
        if self._log_prob_of_logs:
            return self._log_prob_of_logs(xp, above, below, *self._arrays(xp))
        return self._log_prob(xp, value, *self._arrays(xp))

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        value, *parameters = np.broadcast_arrays(np.asarray(value, float), *self._arrays())
        possible = self._possible(arrays, value, *parameters) & self.valid()
        noise = np.where(possible, self._noise(value, rng, *parameters), np.nan)
        return arrays.unless(
            ~np.isinf(noise), noise, self._on_bound, noise, rng, value, *parameters
        )[()]

    def _noise(self, value: Any, rng: np.random.Generator, *parameters: Any) -> Any:
        return self._score(value, *parameters)

    def _on_bound(self, side: Any, rng: np.random.Generator, value: Any, *parameters: Any) -> Any:
        """Draws from all the noise that rounds onto a bound."""
        edge = self._score(np.nextafter(value, -side), *parameters)
        edge = np.where(edge == side, np.copysign(_BEYOND, side), edge)
        return noise_between(np.minimum(edge, side), np.maximum(edge, side), rng)

    def _limits(self, *parameters: Any) -> tuple[Any, Any]:
        return self._low, self._high

    def _possible(self, xp: Namespace, value: Any, *parameters: Any) -> Any:
        low, high = self._limits(*parameters)
        return xp.isfinite(value) & (value >= low) & (value <= high)
