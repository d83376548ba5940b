"""Distributions of a positive number."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.model.distributions.intervals import Tails
from foerster_async.model.distributions.namespaces import Function, Namespace, Numeric, arrays
from foerster_async.model.distributions.scores import (
    LARGE_SHAPE,
    LOG_2,
    LOG_NEGLIGIBLE,
    LOG_ROOT_2PI,
    gamma_score,
    invert,
    log_complement,
    log_gamma_score,
    log_power,
    score_of_tails,
)
from foerster_async.model.distributions.tails import gamma_tails, normal_tails
from foerster_async.model.distributions.univariate import (
    FINITE,
    POSITIVE,
    Continuous,
    declare,
    keywords_only,
)
from foerster_async.model.supports import Array

_ROOT_2 = math.sqrt(2)
_SMALLEST = sys.float_info.min


class _Positive(Continuous):
    _low = 0.0

    def _log_prob_from_log(self, xp: Namespace, value: Array, *parameters: Array) -> Array:
        assert self._log_prob_of_logs
        return self._log_prob_of_logs(xp, xp.log(value), None, *parameters)

    _log_prob: Function = _log_prob_from_log

    def _noise(self, value: Array, rng: np.random.Generator, *parameters: Array) -> Array:
        return np.where(value == _SMALLEST, -np.inf, self._score(value, *parameters))


def _exp(xp: Namespace, log: Array) -> Array:
    """Never zero, so that a simulator can divide by it: half of Gamma(0.001) lies below 1e-308."""
    return xp.clip(xp.exp(log), _SMALLEST, math.inf)


class LogNormal(_Positive, mu=FINITE, sigma=POSITIVE):
    """The distribution of a number whose log is normal.

    Args:
        mu: The mean of the log. The median of the number itself is `exp(mu)`.
        sigma: The standard deviation of the log.
    """

    def __init__(self, mu: ArrayLike = 0.0, sigma: ArrayLike = 1.0) -> None:
        self.mu = mu
        self.sigma = sigma

    def _push(self, xp: Namespace, noise: Array, mu: Array, sigma: Array) -> Array:
        return _exp(xp, mu + sigma * noise)

    def _score(self, value: Array, mu: Array, sigma: Array) -> Array:
        return (np.log(value) - mu) / sigma

    def _log_prob_of_logs(
        self, xp: Namespace, log: Array, _: Array, mu: Array, sigma: Array
    ) -> Array:
        return -0.5 * ((log - mu) / sigma) ** 2 - log - (xp.log(sigma) + LOG_ROOT_2PI)

    def _possible(self, xp: Namespace, value: Array, *parameters: Array) -> Array:
        return (value > 0) & (value < np.inf)

    def _log_tails(self, xp: Namespace, value: Array, mu: Array, sigma: Array) -> Tails:
        return normal_tails(xp, (xp.log(value) - mu) / sigma)


class HalfNormal(_Positive, sd=POSITIVE):
    """The distribution of the absolute value of a normal number with mean zero.

    Args:
        sd: The standard deviation of that normal number.
    """

    def __init__(self, sd: ArrayLike = 1.0) -> None:
        self.sd = sd

    def _push(self, xp: Namespace, noise: Array, sd: Array) -> Array:
        high = -xp.ndtri_exp(xp.log_ndtr(-noise) - LOG_2)
        return sd * xp.where(noise > 0, high, _ROOT_2 * xp.erfinv(xp.ndtr(noise)))

    def _score(self, value: Array, sd: Array) -> Array:
        high = -arrays.ndtri_exp(arrays.log_ndtr(-value / sd) + LOG_2)
        return np.where(value > sd, high, arrays.ndtri(arrays.erf(value / sd / _ROOT_2)))

    def _log_prob(self, xp: Namespace, value: Array, sd: Array) -> Array:
        return -0.5 * (value / sd) ** 2 - (xp.log(sd / 2) + LOG_ROOT_2PI)

    def _log_tails(self, xp: Namespace, value: Array, sd: Array) -> Tails:
        return xp.log(xp.erf(value / sd / _ROOT_2)), xp.log_ndtr(-value / sd) + LOG_2


class HalfCauchy(_Positive, scale=POSITIVE):
    """The distribution of the absolute value of a Cauchy number about zero.

    Args:
        scale: The median.
    """

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = scale

    def _push(self, xp: Namespace, noise: Array, scale: Array) -> Array:
        slope = xp.tan(math.pi / 2 * xp.ndtr(-abs(noise)))
        return scale * xp.where(noise > 0, 1 / slope, slope)

    def _score(self, value: Array, scale: Array) -> Array:
        lower, upper = np.arctan2(value, scale), np.arctan2(scale, value)
        return score_of_tails(lower * (2 / math.pi), upper * (2 / math.pi))

    def _log_prob(self, xp: Namespace, value: Array, scale: Array) -> Array:
        return xp.log(2 * scale / math.pi) - 2 * xp.log(xp.hypot(scale, value))

    def _log_tails(self, xp: Namespace, value: Array, scale: Array) -> Tails:
        lower, upper = xp.arctan2(value, scale), xp.arctan2(scale, value)
        return xp.log(lower * (2 / math.pi)), xp.log(upper * (2 / math.pi))


class _RateOrScale(_Positive):
    """Takes a scale, or a rate in its place. The formulas get whichever was given as `size`."""

    rate: Any = None
    scale: Any = None

    def _scale(self, size: Array) -> Array:
        return size if self.rate is None else 1 / size


class Exponential(_RateOrScale, rate=POSITIVE):
    """The exponential distribution of a waiting time. Give one of its arguments, by name.

    Args:
        rate: The number of events per unit of time. The mean is `1 / rate`.
        scale: The mean, in place of `rate`.
    """

    _by_scale = declare(scale=POSITIVE)

    def __init__(
        self, *unnamed: object, rate: ArrayLike | None = None, scale: ArrayLike | None = None
    ) -> None:
        if unnamed or (rate is None) == (scale is None):
            raise keywords_only(
                "Exponential", "either Exponential(rate=...) or Exponential(scale=...)"
            )
        if scale is None:
            self.rate = rate
        else:
            vars(self).update(self._by_scale, scale=scale)

    def _push(self, xp: Namespace, noise: Array, size: Array) -> Array:
        return -xp.log_ndtr(-noise) * self._scale(size)

    def _score(self, value: Array, size: Array) -> Array:
        return -arrays.ndtri_exp(-value / self._scale(size))

    def _log_prob(self, xp: Namespace, value: Array, size: Array) -> Array:
        return -value / self._scale(size) - xp.log(self._scale(size))

    def _log_tails(self, xp: Namespace, value: Array, size: Array) -> Tails:
        upper = -value / self._scale(size)
        return log_complement(xp, upper), upper


class Gamma(_RateOrScale, shape=POSITIVE, rate=POSITIVE):
    """The gamma distribution. Give either `scale` or `rate`, by name.

    Args:
        shape: One gives an exponential distribution, and a larger one a more symmetric hump.
        scale: The mean is `shape * scale`.
        rate: `1 / scale`, in place of `scale`.
    """

    _by_scale = declare(shape=POSITIVE, scale=POSITIVE)

    def __init__(
        self,
        shape: ArrayLike,
        *unnamed: object,
        scale: ArrayLike | None = None,
        rate: ArrayLike | None = None,
    ) -> None:
        if unnamed or (rate is None) == (scale is None):
            raise keywords_only("Gamma", "either Gamma(shape, scale=...) or Gamma(shape, rate=...)")
        self.shape = shape
        if scale is None:
            self.rate = rate
        else:
            vars(self).update(self._by_scale, scale=scale)

    def _push(self, xp: Namespace, noise: Array, shape: Array, size: Array) -> Array:
        return _exp(xp, log_gamma_quantile(xp, noise, shape) + xp.log(self._scale(size)))

    def _score(self, value: Array, shape: Array, size: Array) -> Array:
        return log_gamma_score(np.log(value) - np.log(self._scale(size)), shape)

    def _log_prob_of_logs(
        self, xp: Namespace, log: Array, _: Array, shape: Array, size: Array
    ) -> Array:
        return _gamma_density(xp, log, shape, self._scale(size))

    def _log_tails(self, xp: Namespace, value: Array, shape: Array, size: Array) -> Tails:
        return gamma_tails(xp, shape, xp.log(value) - xp.log(self._scale(size)))


class InverseGamma(_Positive, shape=POSITIVE, scale=POSITIVE):
    """The distribution of a number whose reciprocal is `Gamma(shape, rate=scale)`.

    Args:
        shape: The larger it is, the lighter the upper tail.
        scale: The mean is `scale / (shape - 1)`, if `shape` is above one.
    """

    def __init__(self, shape: ArrayLike, scale: ArrayLike = 1.0) -> None:
        self.shape = shape
        self.scale = scale

    def _push(self, xp: Namespace, noise: Array, shape: Array, scale: Array) -> Array:
        return _exp(xp, xp.log(scale) - log_gamma_quantile(xp, -noise, shape))

    def _score(self, value: Array, shape: Array, scale: Array) -> Array:
        return -log_gamma_score(np.log(scale) - np.log(value), shape)

    def _log_prob_of_logs(
        self, xp: Namespace, log: Array, _: Array, shape: Array, scale: Array
    ) -> Array:
        return _gamma_density(xp, -log, shape, 1 / scale) - 2 * log

    def _possible(self, xp: Namespace, value: Array, *parameters: Array) -> Array:
        return (value > 0) & (value < np.inf)

    def _log_tails(self, xp: Namespace, value: Array, shape: Array, scale: Array) -> Tails:
        return gamma_tails(xp, shape, xp.log(scale) - xp.log(value))[::-1]


class ChiSquared(_Positive, df=POSITIVE):
    """The distribution of a sum of squared standard normal numbers.

    Args:
        df: The degrees of freedom: how many squares there are. It need not be whole.
    """

    def __init__(self, df: ArrayLike) -> None:
        self.df = df

    def _push(self, xp: Namespace, noise: Array, df: Array) -> Array:
        return _exp(xp, log_gamma_quantile(xp, noise, df / 2) + LOG_2)

    def _score(self, value: Array, df: Array) -> Array:
        return log_gamma_score(np.log(value) - LOG_2, df / 2)

    def _log_prob_of_logs(self, xp: Namespace, log: Array, _: Array, df: Array) -> Array:
        return _gamma_density(xp, log, df / 2, 2.0)

    def _log_tails(self, xp: Namespace, value: Array, df: Array) -> Tails:
        return gamma_tails(xp, df / 2, xp.log(value) - LOG_2)


class Weibull(_Positive, shape=POSITIVE, scale=POSITIVE):
    """The distribution of a lifetime that passes `x` with chance `exp(-(x / scale) ** shape)`.

    Args:
        shape: The hazard falls with age if this is below one, and rises if it is above.
        scale: The age by which 63% have failed.
    """

    def __init__(self, shape: ArrayLike, scale: ArrayLike = 1.0) -> None:
        self.shape = shape
        self.scale = scale

    def _push(self, xp: Namespace, noise: Array, shape: Array, scale: Array) -> Array:
        log_hazard = xp.unless(noise > -9, xp.log(-xp.log_ndtr(-noise)), xp.log_ndtr, noise)
        return _exp(xp, log_hazard / shape + xp.log(scale))

    def _score(self, value: Array, shape: Array, scale: Array) -> Array:
        log_hazard = shape * (np.log(value) - np.log(scale))
        score = -arrays.ndtri_exp(-np.exp(log_hazard))
        return arrays.unless(log_hazard > LOG_NEGLIGIBLE, score, arrays.ndtri_exp, log_hazard)

    def _log_prob_of_logs(
        self, xp: Namespace, log: Array, _: Array, shape: Array, scale: Array
    ) -> Array:
        ratio = log - xp.log(scale)
        return log_power(xp, ratio, shape - 1) - xp.exp(shape * ratio) + xp.log(shape / scale)

    def _log_tails(self, xp: Namespace, value: Array, shape: Array, scale: Array) -> Tails:
        log_hazard = shape * (xp.log(value) - xp.log(scale))
        upper = -xp.exp(xp.minimum(log_hazard, 700.0))
        return xp.where(log_hazard > LOG_NEGLIGIBLE, log_complement(xp, upper), log_hazard), upper


def log_gamma_quantile(xp: Namespace, noise: Array, shape: Array) -> Array:
    """The log of a gamma quantile of scale one, which for a small shape would underflow."""
    near_zero = (xp.log_ndtr(noise) + xp.gammaln(shape + 1)) / shape
    return xp.unless(near_zero < LOG_NEGLIGIBLE, near_zero, _log_inverse, xp, noise, shape)


def _log_inverse(xp: Namespace, noise: Array, shape: Array) -> Array:
    x = xp.either(noise > 0, xp.gammainccinv, xp.gammaincinv, shape, xp.ndtr(-abs(noise)))
    reliable = (abs(noise) < 29) & ((shape < LARGE_SHAPE) | (noise > -4))
    return xp.log(xp.unless(reliable, x, invert, _score_at, math.inf, noise, shape))


def _score_at(x: Array, shape: Array) -> Array:
    return gamma_score(shape, x)


def _gamma_density(xp: Namespace, log: Array, shape: Array, scale: Numeric) -> Array:
    constant = xp.gammaln(shape) + shape * xp.log(scale)
    return log_power(xp, log, shape - 1) - xp.exp(log) / scale - constant
