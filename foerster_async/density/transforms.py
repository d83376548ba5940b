"""From unconstrained coordinates to a site's value, given its distribution, and back.

Each transform may use the distribution's parameters, so a bound that another site sets is never
crossed. A site has one coordinate for each number of its noise.
"""

import enum
from typing import Any

import numpy as np

from foerster_async.density.centring import (
    Centring,
    coordinates,
    standardise,
    value_and_log_density,
)
from foerster_async.model import distributions as dist
from foerster_async.model.distributions import Distribution
from foerster_async.model.distributions.base import has_formula
from foerster_async.model.distributions.namespaces import Namespace, arrays
from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.distributions.univariate import Continuous
from foerster_async.model.supports import Array

_TINY = 1e-300


class Transform(enum.Enum):
    IDENTITY = enum.auto()
    ABOVE = enum.auto()
    """The log of the distance from a lower bound."""
    BELOW = enum.auto()
    BETWEEN = enum.auto()
    """A probit."""
    SIMPLEX = enum.auto()
    """The logs of the shares, plus a standard normal offset that they all have."""
    RECENTRED = enum.auto()
    """Between the centred and the non-centred form of a hierarchy: see `centring`."""
    NOISE = enum.auto()
    """The noise that the distribution pushes forward. It suits any, but has no gradient."""


def transform_for(distribution: Distribution) -> Transform:
    if isinstance(distribution, dist.MultivariateNormal):
        return Transform.IDENTITY
    if not has_formula(distribution):
        return Transform.NOISE
    if isinstance(distribution, dist.Dirichlet):
        return Transform.SIMPLEX
    if not isinstance(distribution, Continuous):
        return Transform.NOISE
    low, high = map(np.isfinite, distribution.limits(arrays))
    if low.any() != low.all() or high.any() != high.all():
        return Transform.NOISE
    if low.all():
        return Transform.BETWEEN if high.all() else Transform.ABOVE
    return Transform.BELOW if high.all() else Transform.IDENTITY


def constrain(
    xp: Namespace, transform: Transform, distribution: Any, point: Any, centring: Centring
) -> tuple[Any, Any]:
    """The value at these coordinates, and the coordinates' log density for each event."""
    if transform is Transform.IDENTITY:
        return point, distribution.log_density(xp, point)[0]
    if transform is Transform.NOISE:
        event = tuple(range(-len(distribution.noise_shape), 0))
        return distribution.push(point), np.sum(_log_standard(point), event)
    if transform is Transform.SIMPLEX:
        offset = xp.logsumexp(point, axis=-1)
        logs = point - offset[..., None]
        density = distribution.log_density_of_logs(xp, logs) + logs.sum(-1)
        return xp.exp(logs), density + _log_standard(offset)
    if transform is Transform.RECENTRED:
        return value_and_log_density(xp, distribution, point, centring)
    low, high = distribution.limits(xp)
    if transform is Transform.BETWEEN:
        log_width = xp.log(high - low)
        above, below = log_width + xp.log_ndtr(point), log_width + xp.log_ndtr(-point)
        value = xp.where(point < 0, low + xp.exp(above), high - xp.exp(below))
        log_slope = log_width + _log_standard(point)
    else:
        value = low + xp.exp(point) if transform is Transform.ABOVE else high - xp.exp(point)
        above = below = log_slope = point
    return value, distribution.log_density_inside(xp, value, above, below) + log_slope


@np.errstate(all="ignore")
def unconstrain(
    transform: Transform,
    distribution: Any,
    value: Any,
    centring: Centring,
    rng: np.random.Generator,
) -> Array | None:
    """Coordinates that give `value`, or None if there is no way to tell."""
    if transform is Transform.NOISE:
        return distribution.abduct(value, rng)
    value = np.asarray(value, float)
    if transform is Transform.IDENTITY:
        return value
    if transform is Transform.SIMPLEX:
        return np.log(np.maximum(value, _TINY)) + rng.standard_normal((*value.shape[:-1], 1))
    if transform is Transform.RECENTRED:
        return coordinates(standardise(distribution, value), centring)
    low, high = distribution.limits(arrays)
    above, below = np.maximum(value - low, _TINY), np.maximum(high - value, _TINY)
    if transform is Transform.BETWEEN:
        return np.copysign(arrays.ndtri(np.minimum(above, below) / (high - low)), above - below)
    return np.log(above if transform is Transform.ABOVE else below)


def _log_standard(noise: Any) -> Any:
    return -0.5 * noise**2 - LOG_ROOT_2PI
