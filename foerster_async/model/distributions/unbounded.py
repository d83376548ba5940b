"""Symmetric distributions on the whole line, with a location and a scale."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.model.distributions.intervals import Tails, symmetric_tails
from foerster_async.model.distributions.namespaces import Namespace, arrays
from foerster_async.model.distributions.scores import LOG_2, LOG_ROOT_2PI, beta_score, invert
from foerster_async.model.distributions.tails import beta_tails, normal_tails
from foerster_async.model.distributions.univariate import FINITE, POSITIVE, Continuous
from foerster_async.model.supports import Array


class Normal(Continuous, mean=FINITE, sd=POSITIVE):
    """The normal distribution.

    Args:
        mean: The mean.
        sd: The standard deviation, not the variance.
    """

    def __init__(self, mean: ArrayLike = 0.0, sd: ArrayLike = 1.0) -> None:
        self.mean = mean
        self.sd = sd

    def push(self, noise: Any) -> Any:
        try:
            return self.mean + self.sd * noise  # the commonest site needs no namespace
        except TypeError:
            return self._push_arrays(noise)

    def _push(self, xp: Namespace, noise: Array, mean: Array, sd: Array) -> Array:
        return mean + sd * noise

    def _score(self, value: Array, mean: Array, sd: Array) -> Array:
        return (value - mean) / sd

    def _log_prob(self, xp: Namespace, value: Array, mean: Array, sd: Array) -> Array:
        return -0.5 * ((value - mean) / sd) ** 2 - (xp.log(sd) + LOG_ROOT_2PI)

    def _log_tails(self, xp: Namespace, value: Array, mean: Array, sd: Array) -> Tails:
        return normal_tails(xp, (value - mean) / sd)


class _LocationScale(Continuous, loc=FINITE, scale=POSITIVE):
    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self.loc = loc
        self.scale = scale


class Cauchy(_LocationScale):
    """The Cauchy distribution, whose tails are so heavy that it has no mean.

    Args:
        loc: The median.
        scale: Half of the draws lie within this distance of the median.
    """

    def _push(self, xp: Namespace, noise: Array, loc: Array, scale: Array) -> Array:
        return loc + xp.copysign(scale / xp.tan(math.pi * xp.ndtr(-abs(noise))), noise)

    def _score(self, value: Array, loc: Array, scale: Array) -> Array:
        tail = np.arctan2(scale, np.abs(value - loc)) / math.pi
        return np.copysign(arrays.ndtri(tail), value - loc)

    def _log_prob(self, xp: Namespace, value: Array, loc: Array, scale: Array) -> Array:
        return xp.log(scale / math.pi) - 2 * xp.log(xp.hypot(scale, value - loc))

    def _log_tails(self, xp: Namespace, value: Array, loc: Array, scale: Array) -> Tails:
        lower, upper = xp.arctan2(scale, loc - value), xp.arctan2(scale, value - loc)
        return xp.log(lower / math.pi), xp.log(upper / math.pi)


class Laplace(_LocationScale):
    """The double exponential distribution.

    Args:
        loc: The mean.
        scale: The mean absolute distance from it.
    """

    def _push(self, xp: Namespace, noise: Array, loc: Array, scale: Array) -> Array:
        return loc + scale * xp.copysign(xp.log_ndtr(-abs(noise)) + LOG_2, noise)

    def _score(self, value: Array, loc: Array, scale: Array) -> Array:
        return np.copysign(arrays.ndtri_exp(-np.abs(value - loc) / scale - LOG_2), value - loc)

    def _log_prob(self, xp: Namespace, value: Array, loc: Array, scale: Array) -> Array:
        return -xp.abs(value - loc) / scale - xp.log(2 * scale)

    def _log_tails(self, xp: Namespace, value: Array, loc: Array, scale: Array) -> Tails:
        return symmetric_tails(xp, value < loc, -_distance(xp, value, loc) / scale - LOG_2)


class Logistic(_LocationScale):
    """The logistic distribution, whose CDF is the sigmoid of `(x - loc) / scale`.

    Args:
        loc: The mean.
        scale: The standard deviation is about 1.81 times this.
    """

    def _push(self, xp: Namespace, noise: Array, loc: Array, scale: Array) -> Array:
        return loc + scale * (xp.log_ndtr(noise) - xp.log_ndtr(-noise))

    def _score(self, value: Array, loc: Array, scale: Array) -> Array:
        log_tail = arrays.log_expit(-np.abs(value - loc) / scale)
        return np.copysign(arrays.ndtri_exp(log_tail), value - loc)

    def _log_prob(self, xp: Namespace, value: Array, loc: Array, scale: Array) -> Array:
        distance = xp.abs(value - loc) / scale
        return 2 * xp.log_expit(distance) - distance - xp.log(scale)

    def _log_tails(self, xp: Namespace, value: Array, loc: Array, scale: Array) -> Tails:
        return xp.log_expit((value - loc) / scale), xp.log_expit((loc - value) / scale)


class StudentT(Continuous, df=POSITIVE, loc=FINITE, scale=POSITIVE):
    """Student's t distribution.

    Args:
        df: The degrees of freedom. The fewer there are, the heavier the tails.
        loc: The median.
        scale: What a standard t number is multiplied by. It is less than the standard deviation.
    """

    def __init__(self, df: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self.df = df
        self.loc = loc
        self.scale = scale

    def _push(self, xp: Namespace, noise: Array, df: Array, loc: Array, scale: Array) -> Array:
        size = abs(noise)
        distance = abs(xp.stdtrit(df, xp.ndtr(-size)))
        reliable = (size < 9) & (distance < 1e50)
        distance = xp.unless(reliable, distance, invert, _t_score, math.inf, size, df)
        return loc + scale * xp.copysign(distance, noise)

    def _score(self, value: Array, df: Array, loc: Array, scale: Array) -> Array:
        return np.copysign(_t_score(np.abs(value - loc) / scale, df), value - loc)

    def _log_prob(self, xp: Namespace, value: Array, df: Array, loc: Array, scale: Array) -> Array:
        ratio = xp.abs(value - loc) / (scale * xp.sqrt(df))
        far = 2 * xp.log(xp.maximum(ratio, 1.0))  # the log of zero would spoil the gradient
        spread = xp.where(ratio < 1e100, xp.log1p(ratio**2), far)
        constant = xp.log(xp.poch(df / 2, 0.5) / (xp.sqrt(df * math.pi) * scale))
        return constant - (df + 1) / 2 * spread

    def _log_tails(self, xp: Namespace, value: Array, df: Array, loc: Array, scale: Array) -> Tails:
        # The centre itself has infinite log odds, and so no gradient.
        distance = _distance(xp, value, loc) / scale + 1e-15
        beyond = beta_tails(xp, df / 2, 0.5, xp.log(df) - 2 * xp.log(distance))[0]
        return symmetric_tails(xp, value < loc, beyond - LOG_2)


def _distance(xp: Namespace, value: Array, centre: Array) -> Array:
    """At the centre it has the slope of the upper side, as `symmetric_tails` needs."""
    return xp.where(value < centre, centre - value, value - centre)


def _t_score(distance: Array, df: Array) -> Array:
    odds = distance**2 / df
    both_tails = arrays.log_ndtr(beta_score(df / 2, 0.5, 1 / (1 + odds), odds / (1 + odds)))
    power_law = (
        df * (np.log(df) / 2 - np.log(distance)) - np.log(df / 2) - arrays.betaln(df / 2, 0.5)
    )
    return -arrays.ndtri_exp(np.where(odds < 1e20, both_tails, power_law) - LOG_2)
