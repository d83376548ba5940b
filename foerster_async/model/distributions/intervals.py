"""The probability of an interval of values, and the noise that keeps a draw inside one.

A *noise range* is the pair of ends between which noise gives a value in the interval. For an arc
of a circle the first end may lie above the second: the range is then all the noise outside them.
"""

import math
from typing import Any

import numpy as np

from foerster_async.model.distributions.namespaces import Function, Namespace, Numeric, arrays
from foerster_async.model.distributions.scores import (
    FARTHEST_NOISE,
    LOG_ROOT_2PI,
    log_complement,
    score_of_log_tails,
    truncate,
)
from foerster_async.model.supports import Array, Shape

Tails = tuple[Array, Array]
"""The logs of the probabilities of at most a value, and of more than it."""

_FAR = 1e20
_HALVINGS = 58
"""Enough to narrow all the noise that a float can tell apart down to its last bit."""


def log_mass_of_tails(xp: Namespace, start: Tails, end: Tails) -> Array:
    """The log probability between two values, from the side on which less is subtracted."""
    from_below = end[0] < start[1]
    whole, part = xp.where(from_below, end[0], start[1]), xp.where(from_below, start[0], end[1])
    some = part < whole
    gap = xp.where(some, part, -1.0) - xp.where(some, whole, 0.0)
    return xp.where(some, whole + log_complement(xp, gap), -np.inf)


def symmetric_tails(xp: Namespace, below_centre: Any, log_tail: Numeric) -> Tails:
    """Both tails of a symmetric distribution, from the smaller one."""
    rest = log_complement(xp, log_tail)
    return xp.where(below_centre, log_tail, rest), xp.where(below_centre, rest, log_tail)


def log_normal_mass(
    xp: Namespace, low: Numeric, high: Numeric, mean: Numeric = 0.0, sd: Numeric = 1.0
) -> Array:
    """The log of a normal's mass from `low` to `high`, however narrow or far out that is."""
    # An infinite bound would make the gradient NaN, and one this far cuts off nothing.
    start, end, width = (
        xp.where(xp.isinf(gap), xp.sign(gap) * _FAR, xp.where(xp.isinf(gap), 0, gap) / sd)
        for gap in (low - mean, high - mean, high - low)
    )
    near, far = xp.log_ndtr(xp.minimum(end, -start)), xp.log_ndtr(xp.minimum(start, -end))
    square = ((start + end) / 2) ** 2
    narrow = xp.log(width) - square / 2 - LOG_ROOT_2PI + (square - 1) * width**2 / 24
    return xp.where(width**2 * (1 + square) < 1e-6, narrow, near + xp.log(-xp.expm1(far - near)))


def log_mass_of_noise(start: Numeric, end: Numeric) -> Array:
    """The log probability of standard normal noise between two ends; -inf unless they rise."""
    return np.where(start < end, log_normal_mass(arrays, start, end), -np.inf)[()]


def confined(noise: Numeric, start: Array, end: Array) -> Array:
    """Standard normal noise, moved into a noise range with its quantile kept."""
    moved = truncate(arrays, np.asarray(noise, float), start, end)
    moved = arrays.unless(start <= end, moved, _confined_outside, noise, start, end)
    return np.where(np.isfinite(moved), moved, 0.0)


def _confined_outside(noise: Array, start: Array, end: Array) -> Array:
    first, second = arrays.log_ndtr(-start), arrays.log_ndtr(end)
    total = np.logaddexp(first, second)
    before, after = total + arrays.log_ndtr(noise), total + arrays.log_ndtr(-noise)
    in_first = -arrays.ndtri_exp(first + log_complement(arrays, before - first))
    in_second = arrays.ndtri_exp(second + log_complement(arrays, after - second))
    return np.where(before < first, in_first, in_second)


def released(noise: Array, start: Array, end: Array) -> Array:
    """The inverse of `confined`."""
    before, after = log_mass_of_noise(start, noise), log_mass_of_noise(noise, end)
    if np.any(outside := start > end):
        in_first = noise > np.maximum(start, -_FAR) / 2 + end / 2
        around = np.logaddexp(arrays.log_ndtr(-noise), arrays.log_ndtr(end))
        after = np.where(outside & in_first, around, after)
        around = np.logaddexp(arrays.log_ndtr(-start), arrays.log_ndtr(noise))
        before = np.where(outside & ~in_first, around, before)
    total = np.logaddexp(before, after)
    score = score_of_log_tails(before - total, after - total)
    # A value that rounded onto a bound has an infinite score.
    return np.where(np.isinf(score), np.copysign(FARTHEST_NOISE, score), score)[()]


def clipped(values: Any, low: Numeric, high: Numeric) -> Any:
    """Values that rounding may have left just outside an interval, in their own type."""
    values = np.asarray(values)
    if values.dtype.kind != "f":
        low, high = np.ceil(low), np.floor(high)
    nearest = arrays.clip(values, low, high).astype(values.dtype)
    inside = np.where((values >= low) & (values <= high), values, nearest)
    return inside if inside.ndim else inside.item()


def search_noise_range(
    push: Function, batch: Shape, low: Numeric, high: Numeric
) -> tuple[Array, Array] | None:
    """By bisection. None if `push` gives no numbers, or is seen both to rise and to fall."""
    probes = np.array([push(np.full(batch, noise)) for noise in np.linspace(-6, 6, 25)])
    if probes.dtype.kind not in "biuf":
        return None
    rises, falls = (probes[1:] > probes[:-1]).any(0), (probes[1:] < probes[:-1]).any(0)
    if (rises & falls).any():
        return None
    shape, sign = np.broadcast(probes[0], low, high).shape, np.where(falls, -1.0, 1.0)

    def edge(is_short: Function, bound: Numeric) -> Array:
        if np.isinf(bound).all():
            return np.broadcast_to(bound, shape)
        point, stride = np.zeros(shape), FARTHEST_NOISE / 2
        for _ in range(_HALVINGS):
            value = np.asarray(push(sign * point), float)
            short = np.where(np.isnan(value), point < 0, is_short(value, bound))
            point, stride = point + np.where(short, stride, -stride), stride / 2
        beyond = (np.abs(point) > FARTHEST_NOISE - 1e-9) | np.isinf(bound)
        return np.where(beyond, np.copysign(math.inf, point), point)

    start = edge(np.less, low)
    end = np.maximum(edge(np.less_equal, high), start)
    return np.where(falls, -end, start), np.where(falls, -start, end)
