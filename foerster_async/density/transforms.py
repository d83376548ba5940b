"""From unconstrained coordinates to a site's value, given its distribution, and back.

Each transform may use the distribution's parameters, so a bound that another site sets is never
crossed.
"""

import enum
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from foerster_async.density.centring import (
    Centring,
    coordinates,
    standardise,
    value_and_log_density,
)
from foerster_async.errors import InvalidValueError
from foerster_async.model import distributions as dist
from foerster_async.model import supports
from foerster_async.model.distributions import Distribution, correlations
from foerster_async.model.distributions.base import Differentiable, has_formula
from foerster_async.model.distributions.composite import Composite, Measure, measure_of
from foerster_async.model.distributions.matrices import PositiveDefinite
from foerster_async.model.distributions.namespaces import Namespace, Numeric, arrays
from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.supports import Array, Shape

_TINY = 1e-300
_LOG_RADIUS_SD = 0.25
"""Small enough that a narrow wedge is nearly normal, and large enough that the ring is not thin."""


class Transform(enum.Enum):
    IDENTITY = enum.auto()
    ABOVE = enum.auto()
    """The log of the distance from a lower bound."""
    BELOW = enum.auto()
    BETWEEN = enum.auto()
    """A probit."""
    ORDERED = enum.auto()
    """The first number and the logs of the gaps after it."""
    ORDERED_ABOVE = enum.auto()
    """`ORDERED`, and then `ABOVE` on each number. The next two use `BELOW` and `BETWEEN`."""
    ORDERED_BELOW = enum.auto()
    ORDERED_BETWEEN = enum.auto()
    SIMPLEX = enum.auto()
    """The logs of the shares, plus a standard normal offset that they all have."""
    ANGLE = enum.auto()
    """A point of the plane in that direction, at a log-normal radius. There is no cut at ±π."""
    CORRELATION = enum.auto()
    """The Fisher transforms of the partial correlations."""
    COVARIANCE = enum.auto()
    """The logs of the standard deviations, and then those."""
    RECENTRED = enum.auto()
    """Between the centred and the non-centred form of a hierarchy: see `centring`."""
    NOISE = enum.auto()
    """The noise that the distribution pushes forward. It suits any, but has no gradient."""


_BY_SUPPORT = {
    supports.Simplex: Transform.SIMPLEX,
    supports.Circular: Transform.ANGLE,
    supports.Correlation: Transform.CORRELATION,
    supports.Covariance: Transform.COVARIANCE,
}
_BY_BOUNDS = {
    (False, False): (Transform.IDENTITY, Transform.ORDERED),
    (True, False): (Transform.ABOVE, Transform.ORDERED_ABOVE),
    (False, True): (Transform.BELOW, Transform.ORDERED_BELOW),
    (True, True): (Transform.BETWEEN, Transform.ORDERED_BETWEEN),
}
"""By whether there is a lower and an upper bound: for one number, and for ordered ones."""
_OF_EACH_NUMBER = {ordered: single for single, ordered in _BY_BOUNDS.values()}


def transform_for(distribution: Distribution, moving: Collection[str] = ()) -> Transform:
    """`moving` names the parameters that differ from run to run."""
    if isinstance(distribution, dist.MultivariateNormal):
        return Transform.IDENTITY
    if not has_formula(distribution) or measure_of(distribution) is not Measure.DENSITY:
        return Transform.NOISE
    assert isinstance(distribution, Differentiable)
    event, support = distribution.event_shape, None
    if event or isinstance(distribution, dist.VonMises | Composite):
        try:
            support = distribution.widest_support(distribution.batch_shape + event, moving)
        except InvalidValueError:  # a row with invalid parameters has no density anyway
            return Transform.NOISE
        if type(support) in _BY_SUPPORT:
            return _BY_SUPPORT[type(support)]
    ordered = isinstance(support, supports.Ordered)
    if event and not ordered:
        return Transform.IDENTITY if isinstance(support, supports.Real) else Transform.NOISE
    low, high = map(np.isfinite, distribution.limits(arrays))
    if low.any() != low.all() or high.any() != high.all():
        return Transform.NOISE
    return _BY_BOUNDS[bool(low.all()), bool(high.all())][ordered]


def transform_for_row(distribution: Distribution) -> Transform:
    """For a site whose distribution is not traced, and whose coordinates are shaped like noise."""
    transform = transform_for(distribution)
    fits = coordinate_shape(transform, distribution.event_shape) == distribution.noise_shape
    return transform if fits else Transform.NOISE


def coordinate_shape(transform: Transform | None, event: Shape) -> Shape | None:
    """Of one draw's coordinates, given that of the draw. None stands for that of its noise."""
    match transform:
        case None | Transform.NOISE:
            return None
        case Transform.ANGLE:
            return (2,)
        case Transform.CORRELATION:
            return (correlations.pairs(event[0]),)
        case Transform.COVARIANCE:
            return (event[0] + correlations.pairs(event[0]),)
    return event


def constrain(
    xp: Namespace, transform: Transform, distribution: Any, point: Array, centring: Centring
) -> tuple[Array, Array]:
    """The value at these coordinates, and the coordinates' log density for each event."""
    match transform:
        case Transform.IDENTITY:
            return point, distribution.log_density(xp, point)[0]
        case Transform.NOISE:
            event = tuple(range(-len(distribution.noise_shape), 0))
            return distribution.push(point), np.sum(_log_standard(point), event)
        case Transform.RECENTRED:
            return value_and_log_density(xp, distribution, point, centring)
        case Transform.SIMPLEX:
            return _shares(xp, distribution, point)
        case Transform.ANGLE:
            return _angle(xp, distribution, point)
        case Transform.CORRELATION | Transform.COVARIANCE:
            return _matrix(xp, distribution, point, transform is Transform.COVARIANCE)
        case _ if transform in _OF_EACH_NUMBER:
            return _ordered(xp, distribution, point, _OF_EACH_NUMBER[transform])
    value, above, below, log_slope = _bounded(xp, transform, point, *distribution.limits(xp))
    return value, distribution.log_density_inside(xp, value, above, below) + log_slope


def _bounded(
    xp: Namespace, transform: Transform, point: Array, low: Numeric, high: Numeric
) -> tuple[Array, Array, Array, Array]:
    """The value, and the logs of its distances from the two bounds and of its derivative."""
    if transform is Transform.BETWEEN:
        log_width = xp.log(high - low)
        above, below = log_width + xp.log_ndtr(point), log_width + xp.log_ndtr(-point)
        value = xp.where(point < 0, low + xp.exp(above), high - xp.exp(below))
        return value, above, below, log_width + _log_standard(point)
    value = low + xp.exp(point) if transform is Transform.ABOVE else high - xp.exp(point)
    return value, point, point, point


def _ordered(
    xp: Namespace, distribution: Composite, point: Array, each: Transform
) -> tuple[Array, Array]:
    value = xp.cumsum(xp.concatenate([point[..., :1], xp.exp(point[..., 1:])], -1), -1)
    log_slope = point[..., 1:].sum(-1)
    if each is not Transform.IDENTITY:
        low, high = (xp.asarray(limit)[..., None] for limit in distribution.limits(xp))
        value, _, _, own = _bounded(
            xp, each, -value if each is Transform.BELOW else value, low, high
        )
        log_slope = log_slope + own.sum(-1)
    return value, distribution.log_density_inside(xp, value) + log_slope


def _shares(
    xp: Namespace, distribution: dist.Dirichlet | Composite, point: Array
) -> tuple[Array, Array]:
    offset = xp.logsumexp(point, axis=-1)
    logs = point - offset[..., None]
    if isinstance(distribution, Composite):
        density = distribution.log_density_inside(xp, xp.exp(logs))
    else:
        density = distribution.log_density_of_logs(xp, logs)
    return xp.exp(logs), density + logs.sum(-1) + _log_standard(offset)


def _angle(xp: Namespace, distribution: Differentiable, point: Array) -> tuple[Array, Array]:
    x, y = point[..., 0] + 1e-150, point[..., 1]  # the origin has no direction, and no gradient
    angle, log_radius = xp.arctan2(y, x), xp.log(x**2 + y**2) / 2
    radial = _log_standard(log_radius / _LOG_RADIUS_SD) - math.log(_LOG_RADIUS_SD) - 2 * log_radius
    return angle, distribution.log_density(xp, angle)[0] + radial


def _matrix(
    xp: Namespace, distribution: PositiveDefinite | Composite, point: Array, has_scales: bool
) -> tuple[Array, Array]:
    size = distribution.event_shape[0]
    log_sd, fisher = point[..., : size * has_scales], point[..., size * has_scales :]
    factor = correlations.correlation_factor(xp, fisher, size)
    log_volume = correlations.log_correlation_volume(xp, fisher, size).sum(-1)
    if has_scales:
        factor = xp.exp(log_sd)[..., None] * factor
        log_volume = log_volume + correlations.log_scale_volume(log_sd).sum(-1)
    matrix = correlations.from_factor(xp, factor, unit_diagonal=not has_scales)
    if isinstance(distribution, Composite):
        return matrix, distribution.log_density_inside(xp, matrix) + log_volume
    return matrix, distribution.log_density_of_factor(xp, factor) + log_volume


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
    match transform:
        case Transform.RECENTRED:
            return coordinates(standardise(distribution, value), centring)
        case Transform.SIMPLEX:
            return np.log(np.maximum(value, _TINY)) + rng.standard_normal((*value.shape[:-1], 1))
        case Transform.ANGLE:
            radius = np.exp(_LOG_RADIUS_SD * rng.standard_normal((*value.shape, 1)))
            return radius * np.stack([np.cos(value), np.sin(value)], -1)
        case Transform.CORRELATION:
            return correlations.fisher_transforms(value)
        case Transform.COVARIANCE:
            return correlations.log_sds_and_fisher_transforms(value)
        case _ if transform in _OF_EACH_NUMBER:
            each = _OF_EACH_NUMBER[transform]
            low, high = (np.asarray(limit)[..., None] for limit in distribution.limits(arrays))
            rising = _unbounded(each, value, low, high) * (-1 if each is Transform.BELOW else 1)
            return np.concatenate([rising[..., :1], np.log(np.maximum(np.diff(rising), _TINY))], -1)
        case Transform.IDENTITY:
            return value
    return _unbounded(transform, value, *distribution.limits(arrays))


def _unbounded(transform: Transform, value: Array, low: Numeric, high: Numeric) -> Array:
    if transform is Transform.IDENTITY:
        return value
    above, below = np.maximum(value - low, _TINY), np.maximum(high - value, _TINY)
    if transform is Transform.BETWEEN:
        return np.copysign(arrays.ndtri(np.minimum(above, below) / (high - low)), above - below)
    return np.log(above if transform is Transform.ABOVE else below)


def _log_standard(noise: Array) -> Array:
    return -0.5 * noise**2 - LOG_ROOT_2PI
