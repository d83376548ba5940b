"""The von Mises distribution of an angle.

An *offset* is an angle less the mean, from -π to π. The CDF has no closed form, so a tail is
integrated by Gauss-Legendre quadrature, and a quantile is found by Newton's method.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.model.distributions import intervals
from foerster_async.model.distributions.base import plain
from foerster_async.model.distributions.namespaces import Namespace, Numeric, arrays
from foerster_async.model.distributions.scores import score_of_log_tails
from foerster_async.model.distributions.univariate import FINITE, UNDER_ZERO, Continuous, Range
from foerster_async.model.supports import Array, Circular, Shape, Support
from foerster_async.model.supports.elementwise import LARGEST_ANGLE

_NODES = 24
_LOG_DROP = 40.0
"""A tail is integrated until the log density has fallen by this much."""
_LAST_PROBIT = 8.2
"""That of the last offset before π that a float can hold."""
_TABLE_NOISE, _TABLE_STEPS, _MANY_DRAWS = 6.0, 2048, 64
"""Many draws with one concentration are interpolated in a table, to about 1e-12."""


class VonMises(Continuous, mean=FINITE, concentration=Range(UNDER_ZERO, math.inf, "zero or more")):
    """The von Mises distribution of an angle in radians, from -π to π.

    Args:
        mean: The mean direction. Any finite number will do, since whole turns make no difference.
        concentration: Zero makes all directions equally likely. A large one gives nearly a normal
            distribution, with variance `1 / concentration`.
    """

    coupling = "inverse CDF of the angle from the mean"

    _low = -math.pi
    _high = math.pi

    def __init__(self, mean: ArrayLike = 0.0, concentration: ArrayLike = 1.0) -> None:
        self.mean = mean
        self.concentration = concentration

    def support(self, shape: Shape) -> Support:
        return Circular(shape)

    def push(self, noise: Any) -> Any:
        return plain(self._push_arrays(noise))

    @np.errstate(all="ignore")
    def log_mass(self, xp: Namespace, low: Numeric, high: Numeric) -> Array:
        """Finite ends give an arc, which may reach past ±π."""
        start, end, passes_pi = self._arc(xp, low, high)
        around = xp.logaddexp(start[1], end[0])
        return xp.where(passes_pi, around, intervals.log_mass_of_tails(xp, start, end))

    @np.errstate(all="ignore")
    def push_between(self, noise: Numeric, low: Numeric, high: Numeric) -> Any:
        angle = self.push(intervals.confined(noise, *self._noise_range(low, high)))
        past_pi = (np.isfinite(low) & (low < -math.pi)) | (np.isfinite(high) & (high > math.pi))
        return plain(np.where(past_pi, angle, arrays.clip(angle, low, high)))

    def _noise_range(self, low: Numeric, high: Numeric) -> tuple[Array, Array]:
        *ends, passes_pi = self._arc(arrays, low, high)
        start, end = (score_of_log_tails(*tails) for tails in ends)
        before_start = np.nextafter(start, -np.inf)
        return start, np.where(passes_pi, np.minimum(end, before_start), np.maximum(end, start))

    def _arc(
        self, xp: Namespace, low: Numeric, high: Numeric
    ) -> tuple[intervals.Tails, intervals.Tails, Array]:
        """The tails at the offsets of an arc's two ends, and whether it passes the offset π."""
        mean, concentration = self._arrays(xp)
        low, high = (xp.where(xp.isinf(end), xp.sign(end) * math.pi, end) for end in (low, high))
        start = _wrapped(xp, low - mean)
        end = start + xp.clip(high - low, 0.0, math.tau)
        passes_pi = end > math.pi
        first, second = (
            intervals.symmetric_tails(
                xp, x < 0, _log_tail(xp, xp.where(x < 0, -x, x), concentration)
            )
            for x in (start, end - math.tau * passes_pi)
        )
        return first, second, passes_pi

    def _push(self, xp: Namespace, noise: Array, mean: Array, concentration: Array) -> Array:
        size = np.abs(noise)
        if noise.size >= _MANY_DRAWS and not concentration.ndim and 0 <= concentration < math.inf:
            probit = _interpolated(size, concentration.item())
            probit = xp.unless(size < _TABLE_NOISE, probit, _probit, size, concentration.item())
        else:
            probit = _probit(size, concentration)
        return _wrapped(xp, mean + np.copysign(_offset(probit), noise))

    def _score(self, value: Array, mean: Array, concentration: Array) -> Array:
        offset = _wrapped(arrays, value - mean)
        log_tail = _log_tail(arrays, np.abs(offset), concentration)
        return np.copysign(arrays.ndtri_exp(log_tail), offset)

    def _log_prob(self, xp: Namespace, value: Array, mean: Array, concentration: Array) -> Array:
        return _log_density(xp, value - mean, concentration)

    def _possible(self, xp: Namespace, value: Array, *parameters: Array) -> Array:
        return xp.abs(value) <= LARGEST_ANGLE


def _wrapped(xp: Namespace, angle: Numeric) -> Array:
    return xp.clip(angle - math.tau * xp.rint(angle / math.tau), -math.pi, math.pi)


def _log_density(xp: Namespace, offset: Array, concentration: Array) -> Array:
    return -2 * concentration * xp.sin(offset / 2) ** 2 - xp.log(math.tau * xp.i0e(concentration))


@functools.cache
def _quadrature() -> tuple[Array, Array]:
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    return (nodes + 1) / 2, weights / 2


def _log_tail(xp: Namespace, offset: Array, concentration: Array) -> Array:
    """The log probability of an offset above this one, which is not negative."""
    nodes, weights = _quadrature()
    height = xp.sin(offset / 2) ** 2
    reach = height + _LOG_DROP / 2 / xp.maximum(concentration, 1.0)
    end = xp.where(reach < 1, 2 * xp.arcsin(xp.sqrt(xp.where(reach < 1, reach, 0.5))), math.pi)
    width = xp.maximum(end - offset, 1e-16)
    rises = xp.sin((offset[..., None] + width[..., None] * nodes) / 2) ** 2 - height[..., None]
    area = width * (xp.exp(-2 * concentration[..., None] * rises) @ weights)
    return _log_density(xp, offset, concentration) + xp.log(area)


def _offset(probit: Array) -> Array:
    return math.pi * arrays.erf(probit / math.sqrt(2))


def _noise_and_slope(probit: Array, concentration: Array) -> tuple[Array, Array]:
    """The noise that gives the offset with this probit, and its derivative."""
    offset, concentration = np.asarray(_offset(probit)), np.asarray(concentration)
    noise = -arrays.ndtri_exp(_log_tail(arrays, offset, concentration))
    log_slope = _log_density(arrays, offset, concentration) + (noise**2 - probit**2) / 2
    return noise, math.tau * np.exp(log_slope)


def _probit(noise: Array, concentration: Numeric) -> Array:
    """The probit of the offset that positive noise gives, in which the noise is nearly linear."""

    def step(probit: Array, low: Array, high: Array, _: Array, goal: Array, kappa: Array) -> Any:
        found, slope = _noise_and_slope(probit, kappa)
        low, high = np.where(found < goal, probit, low), np.where(found > goal, probit, high)
        newton = probit + (goal - found) / slope
        inside = (low <= newton) & (newton <= high)
        moved = np.where(inside, newton, (low + high) / 2)
        miss = np.where(inside, np.abs(goal - found), high - low)
        return moved, low, high, miss + 0 * found

    guess = np.minimum(noise * arrays.i0e(concentration), _LAST_PROBIT)
    state = guess, 0.0, _LAST_PROBIT, 1.0
    # Each step squares the error, so the one after a miss of 1e-7 is exact.
    return arrays.iterate(lambda *s: s[3] > 1e-7, step, 60, state, noise, concentration)[0]


@functools.lru_cache(maxsize=32)
def _table(concentration: float) -> Array:
    """The coefficients of Hermite's cubic for the probit, in each step of the noise."""
    probits = _probit(np.linspace(0, _TABLE_NOISE, _TABLE_STEPS + 1), concentration)
    slopes = _TABLE_NOISE / _TABLE_STEPS / _noise_and_slope(probits, np.asarray(concentration))[1]
    rise, first, last = np.diff(probits), slopes[:-1], slopes[1:]
    return np.stack([first + last - 2 * rise, 3 * rise - 2 * first - last, first, probits[:-1]])


def _interpolated(noise: Array, concentration: float) -> Array:
    position = noise * (_TABLE_STEPS / _TABLE_NOISE)
    step = position.astype(np.intp)
    cubic, square, linear, constant = _table(concentration).take(step, 1, mode="clip")
    part = position - step
    return ((cubic * part + square) * part + linear) * part + constant
