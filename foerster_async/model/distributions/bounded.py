"""Distributions of a number between two bounds."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.model.distributions.intervals import Tails, log_normal_mass
from foerster_async.model.distributions.namespaces import Namespace, Numeric, arrays
from foerster_async.model.distributions.scores import (
    LOG_NEGLIGIBLE,
    LOG_ROOT_2PI,
    beta_score,
    invert,
    log_power,
    noise_between,
    score_of_log_tails,
    score_of_tails,
    truncate,
)
from foerster_async.model.distributions.tails import beta_tails
from foerster_async.model.distributions.univariate import (
    FINITE,
    POSITIVE,
    Continuous,
    keywords_only,
)
from foerster_async.model.supports import Array

_HALF_STEP = 2.0**-54
"""Half of the distance between the floats just under one."""


class _Between(Continuous):
    """A distribution whose last two parameters are its bounds."""

    bounds = ("low", "high")
    low: Any
    high: Any

    def valid(self, xp: Namespace = arrays) -> Any:
        low, high = self.low, self.high
        plain = isinstance(low, (float, int)) and isinstance(high, (float, int))
        return Continuous.valid(self, xp) & (low < high if plain else xp.less(low, high))

    def _limits(self, *parameters: Numeric) -> tuple[Numeric, Numeric]:
        return parameters[-2], parameters[-1]

    def _inner_value(self, xp: Namespace) -> Numeric:
        low, high = self.limits(xp)
        floor = xp.where(xp.isfinite(low), low, xp.minimum(high, 1.0) - 2)
        return (floor + xp.where(xp.isfinite(high), high, floor + 2)) / 2


class Uniform(_Between, low=FINITE, high=FINITE):
    """The continuous uniform distribution.

    Args:
        low: The lowest value.
        high: The highest value, not the width.
    """

    requirement = "finite bounds with low < high"

    def __init__(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0) -> None:
        self.low = low
        self.high = high

    def _push(self, xp: Namespace, noise: Array, low: Array, high: Array) -> Array:
        inset = (high - low) * xp.ndtr(-abs(noise))
        return xp.where(noise > 0, high - inset, low + inset)

    def _score(self, value: Array, low: Array, high: Array) -> Array:
        return score_of_tails((value - low) / (high - low), (high - value) / (high - low))

    def _log_prob(self, xp: Namespace, value: Array, low: Array, high: Array) -> Array:
        return -xp.log(high - low)

    def _log_tails(self, xp: Namespace, value: Array, low: Array, high: Array) -> Tails:
        return xp.log((value - low) / (high - low)), xp.log((high - value) / (high - low))


class TruncatedNormal(_Between, mean=FINITE, sd=POSITIVE):
    """The distribution of a normal number, given that it lies between two bounds.

    Args:
        mean: The mean before truncation.
        sd: The standard deviation before truncation.
        low: The lowest value, by name and in the value's own units. It may be left out.
        high: The highest value, likewise.
    """

    parameters = dict.fromkeys(("mean", "sd", "low", "high"), 0)
    requirement = "a finite mean, a positive finite sd and low < high"

    def __init__(
        self,
        mean: ArrayLike = 0.0,
        sd: ArrayLike = 1.0,
        *unnamed: object,
        low: ArrayLike = -math.inf,
        high: ArrayLike = math.inf,
    ) -> None:
        if unnamed:
            raise keywords_only("TruncatedNormal", "TruncatedNormal(mean, sd, low=..., high=...)")
        self.mean = mean
        self.sd = sd
        self.low = -math.inf if low is None else low
        self.high = math.inf if high is None else high

    def _push(
        self, xp: Namespace, noise: Array, mean: Array, sd: Array, low: Array, high: Array
    ) -> Array:
        value = mean + sd * truncate(xp, noise, (low - mean) / sd, (high - mean) / sd)
        margin = 1e-6 * sd
        inside = (value - low > margin) & (high - value > margin)
        return xp.unless(inside, value, _from_bound, value, noise, mean, sd, low, high)

    def _score(self, value: Array, mean: Array, sd: Array, low: Array, high: Array) -> Array:
        return score_of_log_tails(*self._log_tails(arrays, value, mean, sd, low, high))

    def _log_tails(
        self, xp: Namespace, value: Array, mean: Array, sd: Array, low: Array, high: Array
    ) -> Tails:
        total = log_normal_mass(xp, low, high, mean, sd)
        lower, upper = (
            log_normal_mass(xp, *ends, mean, sd) for ends in [(low, value), (value, high)]
        )
        return lower - total, upper - total

    def _log_prob(
        self, xp: Namespace, value: Array, mean: Array, sd: Array, low: Array, high: Array
    ) -> Array:
        constant = xp.log(sd) + LOG_ROOT_2PI + log_normal_mass(xp, low, high, mean, sd)
        return -0.5 * ((value - mean) / sd) ** 2 - constant


@np.errstate(all="ignore")
def _from_bound(
    rough: Array, noise: Array, mean: Array, sd: Array, low: Array, high: Array
) -> Array:
    """Measures a value from the bound that it is close to, where the density is exponential."""
    inward = np.where(rough - low < high - rough, 1.0, -1.0)
    bound = np.where(inward > 0, low, high)
    slope = inward * (bound - mean) / sd
    log_mass = arrays.log_ndtr(inward * noise) + log_normal_mass(arrays, low, high, mean, sd)
    flat = np.exp(log_mass + slope**2 / 2 + LOG_ROOT_2PI)
    inset = np.where(slope * flat == 0, flat, -np.log1p(-slope * flat) / slope)
    return np.clip(np.where(inset < 1e-5, bound + inward * sd * inset, rough), low, high)


class Beta(Continuous, a=POSITIVE, b=POSITIVE):
    """The beta distribution of a share from 0 to 1.

    Args:
        a: The first shape. The mean is `a / (a + b)`.
        b: The second shape. The larger `a + b` is, the less the share varies.
    """

    _low = 0.0
    _high = 1.0

    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        self.a = a
        self.b = b

    def _push(self, xp: Namespace, noise: Array, a: Array, b: Array) -> Array:
        x = xp.either(noise > 0, xp.betainccinv, xp.betaincinv, a, b, xp.ndtr(-abs(noise)))
        return xp.unless((x > 1e-100) & (abs(noise) < 7), x, self._far, xp, noise, a, b)

    def _far(self, xp: Namespace, noise: Array, a: Array, b: Array) -> Array:
        log_x = (xp.log_ndtr(noise) + xp.log(a) + xp.betaln(a, b)) / a
        near_zero = log_x + xp.log1p(b) < LOG_NEGLIGIBLE
        return xp.unless(near_zero, xp.exp(log_x), invert, self._score, 1.0, noise, a, b)

    def _score(self, value: Array, a: Array, b: Array) -> Array:
        log_cdf = a * np.log(value) - np.log(a) - arrays.betaln(a, b)
        near_zero = np.log(value) + np.log1p(b) < LOG_NEGLIGIBLE
        return arrays.unless(
            near_zero, arrays.ndtri_exp(log_cdf), beta_score, a, b, value, 1 - value
        )

    def _noise(self, value: Array, rng: np.random.Generator, *parameters: Array) -> Array:
        def within_step(value: Array, a: Array, b: Array) -> Array:
            # Floats are so sparse near one that each stands for a range of noise.
            low = beta_score(a, b, value, 1 - value + _HALF_STEP)
            high = beta_score(a, b, value, np.maximum(1 - value - _HALF_STEP, 0))
            return np.where(low < high, noise_between(low, high, rng), high)

        score = self._score(value, *parameters)
        return arrays.unless(value < 1 - 1e-10, score, within_step, value, *parameters)

    def _log_prob(self, xp: Namespace, value: Array, a: Array, b: Array) -> Array:
        return self._log_prob_of_logs(xp, xp.log(value), xp.log1p(-value), a, b)

    def _log_prob_of_logs(
        self, xp: Namespace, above: Array, below: Array, a: Array, b: Array
    ) -> Array:
        return log_power(xp, above, a - 1) + log_power(xp, below, b - 1) - xp.betaln(a, b)

    def _log_tails(self, xp: Namespace, value: Array, a: Array, b: Array) -> Tails:
        return beta_tails(xp, a, b, xp.log(value) - xp.log1p(-value))
