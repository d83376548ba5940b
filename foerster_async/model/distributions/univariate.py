"""What the built-in distributions of one number share: checks, and the choice of namespace."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.errors import InvalidTypeError
from foerster_async.model.distributions.base import Differentiable
from foerster_async.model.distributions.intervals import Tails, log_mass_of_tails
from foerster_async.model.distributions.namespaces import (
    PLAIN_NUMBERS,
    Function,
    Namespace,
    Numeric,
    arrays,
    scalars,
)
from foerster_async.model.distributions.scores import (
    FARTHEST_NOISE,
    confined,
    noise_between,
    score_of_log_tails,
)
from foerster_async.model.supports import Array, Count, Shape, Support, continuous_support

LARGEST_COUNT = 9e18
"""Where draws are capped, so that they fit 64 bits."""
_LOG_NARROW = math.log(1e-7)
"""An interval with less than this fraction of a tail's mass is measured by its density."""


class Range(NamedTuple):
    """The numbers strictly between two ends."""

    above: float
    below: float
    words: str


FINITE = Range(-math.inf, math.inf, "finite")
POSITIVE = Range(0.0, math.inf, "positive and finite")
UNDER_ZERO = -math.ulp(0)
"""As the lower end of a `Range`, it lets zero in."""
PROBABILITY = Range(UNDER_ZERO, math.nextafter(1, 2), "from 0 to 1")
LOGITS = Range(-math.inf, math.inf, "other than NaN")


def keywords_only(name: str, repair: str) -> InvalidTypeError:
    return InvalidTypeError(
        f"Libraries disagree on what the arguments of {name} mean, so they go by name. "
        f"Write {repair}."
    )


def require_one(family: object, name: str, chance: object, logits: object) -> None:
    """Refuse a constructor that got both a probability and its logits, or neither."""
    if (chance is None) == (logits is None):
        got = "neither" if logits is None else "both"
        raise InvalidTypeError(
            f"{type(family).__name__} needs either {name} or logits=, and got {got}."
        )


class Univariate(Differentiable):
    """A distribution given by formulas that take its parameters, as floats, after the value."""

    _ranges: tuple[tuple[str, float, float], ...]
    _kind: ClassVar[type] = float
    _low: ClassVar[float] = -math.inf
    _high: ClassVar[float] = math.inf

    _push: Function
    """`(xp, noise, *parameters)`, over either namespace."""
    _log_prob: Function
    """`(xp, value, *parameters)`, for arrays of possible values."""
    _log_tails: Function
    """`(xp, value, *parameters)`: the `Tails` at values for which neither is empty."""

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
            if name == "logits":  # infinite ones stand for certainty
                valid = valid & (value == value)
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

    def log_density(self, xp: Namespace, value: Array) -> tuple[Array, Array]:
        parameters = self._arrays(xp)
        return self._log_prob(xp, value, *parameters), self._possible(xp, value, *parameters)

    def masked_log_density(self, xp: Namespace, value: Array) -> Array:
        parameters = self._arrays(xp)
        possible = self._possible(xp, value, *parameters)
        value = xp.where(possible, value, self._inner_value(xp))
        return xp.where(possible, self._log_prob(xp, value, *parameters), -np.inf)

    def limits(self, xp: Namespace) -> tuple[Numeric, Numeric]:
        return self._limits(*self._arrays(xp))

    @np.errstate(all="ignore")
    def log_mass(self, xp: Namespace, low: Numeric, high: Numeric) -> Array:
        return log_mass_of_tails(xp, *self._tails_around(xp, low, high))

    def _noise_range(self, low: Numeric, high: Numeric) -> tuple[Array, Array]:
        start, end = (score_of_log_tails(*t) for t in self._tails_around(arrays, low, high))
        return start, np.maximum(start, end)

    @abstractmethod
    def _tails_around(self, xp: Namespace, low: Numeric, high: Numeric) -> tuple[Tails, Tails]:
        """The tails just below `low`, and at `high`."""

    def _tails(self, xp: Namespace, value: Numeric, under: Any, over: Any) -> Tails:
        """The tails at any value, given whether it lies under or over all the mass."""
        inner = xp.where(under | over, self._inner_value(xp), value)
        lower, upper = self._log_tails(xp, inner, *self._arrays(xp))
        return (
            xp.where(under, -np.inf, xp.where(over, 0.0, lower)),
            xp.where(under, 0.0, xp.where(over, -np.inf, upper)),
        )

    @abstractmethod
    def _inner_value(self, xp: Namespace) -> Numeric:
        """One at which the formulas are finite. Masking a NaN afterwards would spoil a gradient."""

    @abstractmethod
    def _possible(self, xp: Namespace, value: Array, *parameters: Array) -> Array:
        """Whether each value lies within the support."""

    def _limits(self, *parameters: Numeric) -> tuple[Numeric, Numeric]:
        return self._low, self._high

    def _arrays(self, xp: Namespace = arrays) -> list[Array]:
        return [xp.asarray(getattr(self, name), float) for name in self.parameters]

    @np.errstate(all="ignore")
    def _push_arrays(self, noise: ArrayLike) -> Any:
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

    _score: Function
    """`(value, *parameters)`: the inverse of `_push`, for arrays."""

    _log_prob_of_logs: Function | None = None
    """`(xp, above, below, *parameters)`, from the logs of the distances to the two limits. A
    density with a pole at a limit needs it: much of its mass may lie where values round onto it."""

    def support(self, shape: Shape) -> Support:
        return continuous_support(*self.limits(arrays), shape)

    def log_density_inside(self, xp: Namespace, value: Array, above: Array, below: Array) -> Array:
        """The log density of a possible value, given the logs of its distances to the limits."""
        if self._log_prob_of_logs:
            return self._log_prob_of_logs(xp, above, below, *self._arrays(xp))
        return self._log_prob(xp, value, *self._arrays(xp))

    @np.errstate(all="ignore")
    def log_mass(self, xp: Namespace, low: Numeric, high: Numeric) -> Array:
        start, end = self._tails_around(xp, low, high)
        mass, tail = log_mass_of_tails(xp, start, end), xp.minimum(end[0], start[1])
        narrow = (mass < tail + _LOG_NARROW) & (low < high)
        low, high = xp.where(narrow, low, 0.0), xp.where(narrow, high, 1.0)
        middle = xp.where(narrow, (low + high) / 2, np.nan)
        return xp.where(narrow, self.masked_log_density(xp, middle) + xp.log(high - low), mass)

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        value, *parameters = np.broadcast_arrays(np.asarray(value, float), *self._arrays())
        possible = self._possible(arrays, value, *parameters) & self.valid()
        noise = np.where(possible, self._noise(value, rng, *parameters), np.nan)
        return arrays.unless(
            ~np.isinf(noise), noise, self._on_bound, noise, rng, value, *parameters
        )[()]

    def _noise(self, value: Array, rng: np.random.Generator, *parameters: Array) -> Array:
        return self._score(value, *parameters)

    def _on_bound(
        self, side: Array, rng: np.random.Generator, value: Array, *parameters: Array
    ) -> Array:
        """Draws from all the noise that rounds onto a bound."""
        edge = self._score(np.nextafter(value, -side), *parameters)
        edge = np.where(edge == side, np.copysign(FARTHEST_NOISE, side), edge)
        return noise_between(np.minimum(edge, side), np.maximum(edge, side), rng)

    def _tails_around(self, xp: Namespace, low: Numeric, high: Numeric) -> tuple[Tails, Tails]:
        lowest, highest = self.limits(xp)
        start, end = (self._tails(xp, x, x <= lowest, x >= highest) for x in (low, high))
        return start, end

    def _inner_value(self, xp: Namespace) -> Numeric:
        return 0.5

    def _possible(self, xp: Namespace, value: Array, *parameters: Array) -> Array:
        low, high = self._limits(*parameters)
        return xp.isfinite(value) & (value >= low) & (value <= high)


class Discrete(Univariate):
    """A distribution of a whole number."""

    _kind: ClassVar[type] = int
    _low = 0.0
    _high = LARGEST_COUNT

    def support(self, shape: Shape) -> Support:
        return Count(shape)

    @np.errstate(all="ignore")
    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        count, parameters = np.asarray(value, float), self._arrays()
        count = np.where(self._possible(arrays, count, *parameters) & self.valid(), count, np.nan)
        noise = rng.standard_normal(np.broadcast(count, *parameters).shape)
        return self._confined(count, noise, *parameters)[()]

    def _confined(self, count: Array, noise: Array, *parameters: Array) -> Array:
        """`noise`, moved to the same quantile of all the noise that gives `count`."""
        lowest = count == self._limits(*parameters)[0]
        low = np.where(lowest, -np.inf, self._score(count - 1, *parameters))
        return confined(noise, low, self._score(count, *parameters))

    def _score_of_tails(self, count: Array, *parameters: Array) -> Array:
        score = score_of_log_tails(*self._log_tails(arrays, count, *parameters))
        return np.where(count >= self._limits(*parameters)[1], np.inf, score)

    _score: Function = _score_of_tails
    """`(count, *parameters)`: the highest noise that gives `count`, exact in both tails."""

    def _tails_around(self, xp: Namespace, low: Numeric, high: Numeric) -> tuple[Tails, Tails]:
        lowest, highest = self.limits(xp)
        ends = xp.ceil(low) - 1.0, xp.floor(high) + 0.0
        start, end = (self._tails(xp, k, k < lowest, k >= highest) for k in ends)
        return start, end

    def _inner_value(self, xp: Namespace) -> Numeric:
        return self.limits(xp)[0]

    def _possible(self, xp: Namespace, value: Array, *parameters: Array) -> Array:
        low, high = self._limits(*parameters)
        return (value >= low) & (value <= high) & (value == xp.floor(value))


class ByChance(Discrete):
    """Takes a probability `p`, or its log odds `logits`. The formulas get either as `chance`."""

    p: ArrayLike | None = None
    logits: ArrayLike | None = None
    _by_logits: ClassVar[dict[str, Any]] = declare(logits=LOGITS)

    def _keep_chance(self, p: ArrayLike | None, logits: ArrayLike | None) -> None:
        require_one(self, "p", p, logits)
        if logits is None:
            self.p = p
        else:
            vars(self).update(self._by_logits, logits=logits)

    def _log_chances(self, xp: Namespace, chance: Numeric) -> tuple[Array, Array]:
        """The logs of the probabilities of success and of failure."""
        if self.logits is None:
            return xp.log(chance), xp.log1p(-chance)
        return xp.log_expit(chance), xp.log_expit(-chance)

    def _log_odds(self, xp: Namespace, chance: Array) -> Array:
        return xp.log(chance) - xp.log1p(-chance) if self.logits is None else chance


def is_whole(xp: Namespace, number: Any) -> Any:
    if type(number) in PLAIN_NUMBERS:
        return type(number) is not float or number.is_integer()
    return xp.floor(xp.asarray(number, float)) == number
