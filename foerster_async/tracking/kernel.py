"""Spreads out the copies that resampling leaves, without looking at any earlier reading.

Each particle is drawn a little towards the mean and given normal noise that makes up for it, as in
the filter of Liu and West. That keeps the mean and the covariance. It is done apart in each region
that one normal distribution fits, so that separate modes, funnels and curved ridges are kept too.
"""

import math

import numpy as np

from foerster_async.model.supports import Array

SAMPLE = 1024
"""So many points decide on a cut."""
MOST_REGIONS = 16
"""A region with less than one part in so many of the points is not cut again."""
MOST_AXES = 12
"""Regions are told apart by so many of the first coordinates."""
RIDGE = 1e-3
"""In units of a variance. A relation that is tighter than this is no reason for a cut."""


def _bandwidth(count: float, dimensions: int) -> float:
    """Silverman's rule for so many independent points, as a share of their spread."""
    return float(min((4 / (count * (dimensions + 2))) ** (1 / (dimensions + 4)), 1.0))


def smoothed(
    points: Array, fixed: Array, distinct: float, least: float, rng: np.random.Generator
) -> Array:
    """New `points`, for ones that are copies of about so many `distinct` ones.

    Both arrays are (coordinates, particles). The `fixed` coordinates are whole numbers, which
    cannot move. The points keep their dependence on them. `least` is the narrowest bandwidth.
    """
    both, moved = np.vstack([fixed, points]), np.empty_like(points)
    regions = [np.arange(points.shape[1])]
    while regions:
        members = regions.pop()
        own = both.take(members, 1)
        large = len(members) * MOST_REGIONS >= points.shape[1]
        count = distinct * len(members) / points.shape[1]
        if large and (lower := _best_cut(own[:MOST_AXES], count)) is not None:
            regions += members[lower], members[~lower]
        else:
            width = max(_bandwidth(count, len(points)), least)
            moved[:, members] = _shrunk_and_spread(own[len(fixed) :], own[: len(fixed)], width, rng)
    return moved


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


def _best_cut(points: Array, distinct: float) -> Array | None:
    """Which points lie on one side of a plane through the mean, if two normals fit better than one.

    The planes that are tried lie across each coordinate and across the main axis.
    """
    sample = points[:, :: max(points.shape[1] // SAMPLE, 1)]
    mean, sds = sample.mean(1, keepdims=True), sample.std(1, keepdims=True)
    varies = sds > 1e-12 * np.abs(mean)
    scale = varies / np.where(varies, sds, 1)
    sample = (sample - mean) * scale
    size, count = sample.shape
    normals = np.vstack([np.eye(size), np.linalg.eigh(sample @ sample.T)[1][:, -1]])
    lower = normals @ sample < 0
    sides = np.vstack([lower, ~lower, np.ones((1, count), bool)]).astype(float)
    counts = np.maximum(sides.sum(1), 1)
    means = sides @ sample.T / counts[:, None]
    products = sides @ (sample[:, None] * sample).reshape(-1, count).T / counts[:, None]
    covariances = products.reshape(-1, size, size) - means[:, None] * means[..., None]
    log_volumes = np.linalg.slogdet(covariances + RIDGE * np.eye(size))[1] / 2
    fits = counts * (np.log(counts / count) - log_volumes)
    gains = fits[:-1].reshape(2, -1).sum(0) - fits[-1]
    gains[counts[:-1].reshape(2, -1).min(0) <= 2 * size] = -np.inf
    estimated = size * (size + 3) / 2  # the numbers in a further normal, by Schwarz's criterion
    if gains[best := gains.argmax()] / count * distinct <= estimated * math.log(distinct + 1) / 2:
        return None
    return np.asarray((normals[best] * scale[:, 0]) @ (points - mean) < 0)
