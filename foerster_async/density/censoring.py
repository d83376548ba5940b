"""Observed elements that are known only to lie in an interval.

Bounds are arrays of a site's shape, and are infinite wherever an element is not censored.
"""

import enum
from typing import Any

import numpy as np

from foerster_async.model.distributions import Distribution
from foerster_async.model.distributions.namespaces import Namespace, arrays
from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.plates import Stacked
from foerster_async.model.supports import Array

IN_THE_SIMULATOR = (
    "Write the censoring into the simulator instead, as in "
    "deterministic('reading', np.minimum(y, limit)). Then train with it, and observe the reading "
    "as it was recorded."
)


class Censoring(enum.Enum):
    """How a site's censored elements enter the density."""

    INTEGRATED = enum.auto()
    """By the mass of their intervals. Their values are drawn afterwards."""
    SAMPLED = enum.auto()
    """As unknowns confined to their intervals: other data depend on them, or there is no CDF."""
    SAMPLED_COUNT = enum.auto()
    """The same for whole numbers. Each is the floor of a real unknown, which has no gradient."""


def confined(xp: Namespace, point: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The value between the bounds at each coordinate, and the log of its derivative."""
    has_low, has_high = xp.isfinite(low), xp.isfinite(high)
    both, one = has_low & has_high, has_low ^ has_high
    low, high = xp.where(has_low, low, 0.0), xp.where(has_high, high, 0.0)
    width, log_distance = xp.where(both, high - low, 1.0), xp.where(one, point, 0.0)
    beyond = xp.where(has_low, low + xp.exp(log_distance), high - xp.exp(log_distance))
    value = xp.where(both, low + width * xp.ndtr(point), xp.where(one, beyond, point))
    return value, xp.where(both, xp.log(width) - point**2 / 2 - LOG_ROOT_2PI, log_distance)


@np.errstate(all="ignore")
def starting_point(value: Array, low: Array, high: Array, noise: Array) -> Array:
    """Coordinates for `confined` from a rough value, which need not lie between the bounds."""
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    log_distance = np.log(np.abs(value - np.where(has_low, low, high)))
    one_sided = np.where(np.isfinite(log_distance), log_distance, 0.0)
    return np.where(has_low & has_high, noise, np.where(has_low | has_high, one_sided, value))


def log_mass(xp: Namespace, distribution: Any, low: Array, high: Array) -> Any:
    """`distribution.log_mass`, also for the members of a plate in a single row."""
    if not isinstance(distribution, Stacked):
        return distribution.log_mass(xp, low, high)
    members = zip(distribution.parts, low, high, strict=True)
    masses = [log_mass(arrays, *member) for member in members]
    return None if masses[0] is None else np.array(masses)


def draw_between(distribution: Distribution, noise: Array, low: Array, high: Array) -> Any:
    """`distribution.push_between`, also for the members of a plate in a single row."""
    if not isinstance(distribution, Stacked):
        return distribution.push_between(noise, low, high)
    members = zip(distribution.parts, noise, low, high, strict=True)
    return np.array([draw_between(*member) for member in members])
