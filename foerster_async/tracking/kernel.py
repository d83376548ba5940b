"""Spreads out the copies that resampling leaves, without looking at any earlier reading.

Each particle is drawn a little towards the mean and given normal noise that makes up for it, as in
the filter of Liu and West. That keeps the mean and the covariance. It is done apart in each region
that one normal distribution fits, so that separate modes, funnels and curved ridges are kept too.
"""

import math

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.tracking.regions import regions, standardised

UNDERSMOOTHING = 0.7
"""Silverman's rule suits one smoothing. The biases of many add up, while their noises cancel."""
MOST_FIXED = 2
"""So many whole numbers help to tell regions apart. More would leave no cuts for the modes."""


def _bandwidth(count: float, dimensions: int) -> float:
    """For so many independent points, as a share of their spread."""
    silverman = (4 / (count * (dimensions + 2))) ** (1 / (dimensions + 4))
    return float(UNDERSMOOTHING * min(silverman, 1.0))


def smoothed(
    points: Array,
    fixed: Array,
    distinct: float,
    least: float,
    rng: np.random.Generator,
    followers: int = 0,
) -> Array:
    """New `points`, for ones that are copies of about so many `distinct` ones.

    Both arrays are (coordinates, particles). The `fixed` coordinates are whole numbers, which
    cannot move. The points keep their dependence on them. `least` is the narrowest bandwidth. The
    last `followers` coordinates are functions of the others, so they say nothing of the shape.
    """
    moved, free = np.empty_like(points), len(points) - followers
    fixed = fixed[(fixed != fixed[:, :1]).any(1)]
    telling = np.vstack([_most_related(fixed, points[:free]), points[:free]])
    for members in regions(telling, distinct, rng):
        width = max(_bandwidth(distinct * len(members) / points.shape[1], free), least)
        own = points.take(members, 1), fixed.take(members, 1)
        moved[:, members] = _shrunk_and_spread(*own, width, rng)
    return moved


def _most_related(fixed: Array, points: Array) -> Array:
    """The `fixed` coordinates that say most about the points."""
    if len(fixed) <= MOST_FIXED:
        return fixed
    products = standardised(fixed, fixed) @ standardised(points, points).T
    return np.asarray(fixed[np.argsort(-np.square(products).sum(1))[:MOST_FIXED]])


def _shrunk_and_spread(
    points: Array, fixed: Array, width: float, rng: np.random.Generator
) -> Array:
    residuals = points - points.mean(1, keepdims=True)
    if len(fixed):
        centred = fixed - fixed.mean(1, keepdims=True)
        residuals -= residuals @ centred.T @ np.linalg.pinv(centred @ centred.T) @ centred
    covariance = residuals @ residuals.T / points.shape[1]
    sds = np.sqrt(np.diag(covariance)) + np.finfo(float).tiny ** 0.25
    variances, axes = np.linalg.eigh(covariance / np.outer(sds, sds))
    root = sds[:, None] * axes * np.sqrt(variances.clip(0))
    pull = 1 - math.sqrt(1 - width**2)
    return points - pull * residuals + width * root @ rng.standard_normal(points.shape)
