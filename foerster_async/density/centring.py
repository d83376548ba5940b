"""Coordinates for a location-scale site whose scale is unknown, which remove a hierarchy's funnel.

All that lies downstream of an element (its data, and in a series the later states) is summarised as
one normal *pseudo-observation* of it. The element's coordinate is its deviation from the posterior
mean that its prior and that pseudo-observation imply, in proportion to the posterior sd. A precise
pseudo-observation gives the centred form of the model, and a vague one the non-centred form.

Where the likelihood is normal, the coordinates are then independent of each other and of the
parameters above them. Along a series this is backward filtering and forward sampling, that is, the
Cholesky factor of a tridiagonal Laplace approximation. Any pseudo-observations give the same
posterior: poor ones only slow the sampler.
"""

from typing import Any, NamedTuple

import numpy as np

from foerster_async.model import distributions as dist
from foerster_async.model.distributions.multivariate import log_normal, solve_lower, times
from foerster_async.model.distributions.namespaces import Namespace, arrays
from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.supports import Array

LOCATION_AND_SCALE: dict[type, tuple[str, str]] = {
    dist.Normal: ("mean", "sd"),
    dist.LogNormal: ("mu", "sigma"),
    dist.MultivariateNormal: ("mean", "cov"),
    **dict.fromkeys([dist.Cauchy, dist.Laplace, dist.Logistic, dist.StudentT], ("loc", "scale")),
}
VAGUEST = 100.0
"""The largest sd of a pseudo-observation, in multiples of the prior's usual scale."""
FARTHEST = 4.0
"""How many of its sds a pseudo-observation may lie from the draws. Chains that are still far from
the posterior therefore get precise ones, and so stay centred."""


class Centring(NamedTuple):
    """Each element's pseudo-observation, `offset + tracking * location`, and its sd.

    With zeros, a coordinate is just the element's value. `tracking` is near 1 where the data fix
    only the element's distance from its location, as with crossed effects that share an intercept.
    The sd is `sd * sqrt(1 + growth * scale)`: in a series, the larger the steps are, the less the
    later data say of a state.
    """

    offset: Any
    tracking: Any
    sd: Any
    growth: Any

    def factors(self, xp: Namespace, scale: Array) -> tuple[Array, Array]:
        """How far the sd has grown; and one over the sd of it and of the prior together."""
        rsqrt = (lambda x: 1 / np.sqrt(x)) if xp is arrays else xp.rsqrt
        grown = 1 + self.growth * scale
        return grown * rsqrt(grown), rsqrt(scale**2 + self.sd**2 * grown)

    def beyond(self, location: Array) -> Any:
        """How far the pseudo-observation lies above the prior's location."""
        return self.offset + (self.tracking - 1) * location


class Standardised(NamedTuple):
    """Values as `location + scale * residual`. A log-normal's value is taken as its log.

    For an element of a multivariate normal, these are conditional on the elements before it.
    """

    location: Array
    scale: Array
    residual: Array
    score: Array
    """The derivative of the residual's log density."""


def value_and_log_density(
    xp: Namespace, distribution: Any, point: Array, centring: Centring
) -> tuple[Array, Array]:
    """The value at these coordinates, and the coordinates' log density for each event."""
    if isinstance(distribution, dist.MultivariateNormal):
        mean, factor = distribution.factored(xp)
        scale = xp.diagonal(factor, 0, -2, -1)
        stretch, per_spread = centring.factors(xp, scale)
        pull = scale * per_spread
        on_diagonal = np.eye(factor.shape[-1], dtype=bool)
        below = (pull * (1 - centring.tracking))[..., None] * factor
        system = xp.where(on_diagonal, 1 / per_spread[..., None], below)
        away = stretch * point + pull * centring.beyond(mean)
        value = mean + times(xp, factor, solve_lower(xp, system, away))
        return value, log_normal(xp, system, away) + xp.log(stretch).sum(-1)
    location, scale = (getattr(distribution, n) for n in LOCATION_AND_SCALE[type(distribution)])
    stretch, per_spread = centring.factors(xp, scale)
    residual = (stretch * point + scale * per_spread * centring.beyond(location)) * per_spread
    value = location + scale * residual
    log_density = _log_standard(xp, distribution, residual) + xp.log(stretch * per_spread)
    return xp.exp(value) if isinstance(distribution, dist.LogNormal) else value, log_density


def line(xp: Namespace, scale: Array, point: Array, centring: Centring) -> tuple[Array, Array]:
    """The slope and the intercept of the same value, as a function of its location."""
    stretch, per_spread = centring.factors(xp, scale)
    pull = scale * per_spread
    return 1 + pull**2 * (centring.tracking - 1), pull * (stretch * point + pull * centring.offset)


def _log_standard(xp: Namespace, distribution: Any, residual: Array) -> Any:
    """The log density of the family's member with location 0 and scale 1."""
    if isinstance(distribution, dist.Normal | dist.LogNormal):
        return -0.5 * residual**2 - LOG_ROOT_2PI
    location, scale = LOCATION_AND_SCALE[type(distribution)]
    return distribution.with_parameters({location: 0.0, scale: 1.0}).log_density(xp, residual)[0]


@np.errstate(all="ignore")
def standardise(distribution: Any, value: Array) -> Standardised:
    if isinstance(distribution, dist.MultivariateNormal):
        mean, factor = distribution.factored(arrays)
        scale, residual = np.diagonal(factor, 0, -2, -1), solve_lower(arrays, factor, value - mean)
        return Standardised(value - scale * residual, scale, residual, -residual)
    location, scale = (getattr(distribution, n) for n in LOCATION_AND_SCALE[type(distribution)])
    value = np.log(value) if isinstance(distribution, dist.LogNormal) else value
    residual = (value - location) / scale
    if isinstance(distribution, dist.Normal | dist.LogNormal):
        return Standardised(location, scale, residual, -residual)
    up, down = (_log_standard(arrays, distribution, residual + step) for step in (1e-4, -1e-4))
    return Standardised(location, scale, residual, (up - down) / 2e-4)


@np.errstate(all="ignore")
def coordinates(values: Standardised, centring: Centring) -> Array:
    """The coordinates that give these values."""
    stretch, per_spread = centring.factors(arrays, values.scale)
    pulled = values.scale * per_spread * centring.beyond(values.location)
    return (values.residual / per_spread - pulled) / stretch


@np.errstate(all="ignore")
def fit(draws: Standardised, gradients: Array | None, current: Centring) -> Centring:
    """Pseudo-observations from (draws, elements) posterior draws.

    The slope of the log likelihood is regressed on the value and the location. With `gradients`,
    of the joint log density in the `current` coordinates, that is exact for a normal likelihood
    however few the draws are. Without them, Stein's identity gives the moments that are needed.
    """
    location, scale, residual, score = draws
    usual = np.median(scale, 0)
    weights = 1 / (1 + (usual / scale) ** 2)  # the slopes are noisy in the funnel's neck
    weights /= weights.sum(0)

    def mean(numbers: Array) -> Array:
        return (weights * numbers).sum(0)

    slopes = -score / scale
    if gradients is not None:
        slopes += gradients / (scale * np.multiply(*current.factors(arrays, scale)))
    slope, deviations = mean(slopes), scale * residual
    moves = location - mean(location)
    variance = mean(moves**2) + (1e-6 * usual) ** 2  # the location may be a constant
    shared = mean(deviations * moves) / variance
    own = deviations - mean(deviations) - shared * moves
    curvature = ((gradients is None) - mean(slopes * own)) / mean(own**2)
    precision = np.maximum(curvature, np.maximum(1 / (VAGUEST * usual), abs(slope) / FARTHEST) ** 2)
    tracking = np.clip(1 + shared + mean(slopes * moves) / variance / precision, 0, 1)
    offset = mean(deviations) + (1 - tracking) * mean(location) + slope / precision
    # One exponent of the scale in the variance is fitted for all elements, since each says little
    # of it. It applies to an element as far as its prior outweighs its data.
    vagueness = 1 / (1 + precision * usual**2)
    predicted = precision * (offset + (tracking - 1) * location - deviations)
    effect = -vagueness * np.clip(np.log(scale / usual), -1, 1) * predicted
    sums = (
        np.nansum(vagueness * usual**2 * mean(effect * y)) for y in (slopes - predicted, effect)
    )
    exponent = 0.0 if gradients is None else np.clip(np.nan_to_num(np.divide(*sums)), 0, 1)
    growing = exponent * vagueness
    sd, growth = np.sqrt((1 - growing) / precision), growing / ((1 - growing) * usual)
    fitted = np.array([offset, tracking, sd, growth])
    return Centring(*np.where(np.isfinite(fitted).all(0), fitted, current))
