"""Shares points out among overlapping regions, each of which one normal distribution fits.

Cuts find the regions, and a mixture of normals then softens their borders. A region with a sharp
border is far from normal, so smoothing it would move mass across that border, always the same way.
"""

import numpy as np

from foerster_async.model.supports import Array

SAMPLE, CUT_SAMPLE = 8192, 1024
"""So many points fit the mixture, and so many decide on a cut."""
MOST_REGIONS = 16
"""A region with less than one part in so many of the points is not cut again."""
POINTS_FOR_A_NUMBER = 8
"""Nor is one whose halves would have fewer distinct points for each number of their normals."""
MOST_AXES = 12
"""Regions are told apart by so many of the first coordinates."""
RIDGE = 1e-3
"""In units of a variance. A relation that is tighter than this is no reason for a cut."""
ROUNDS = 20
"""Of expectation and maximisation."""


def regions(points: Array, distinct: float, rng: np.random.Generator) -> list[Array]:
    """The members of each. The (coordinates, particles) are copies of so many `distinct` ones."""
    points, count = points[:MOST_AXES], points.shape[1]
    standard = np.vstack([np.ones(count), standardised(points, points)], dtype=np.float32)
    some = slice(None, None, max(count // SAMPLE, 1))
    if len(chances := _cut_up(points[:, some], distinct)) == 1:
        return [np.arange(count)]
    rows, columns = np.triu_indices(len(standard))
    products = standard[rows] * standard[columns]
    sample = products[:, some].copy()
    for _ in range(ROUNDS):
        coefficients = _log_densities(chances @ sample.T, len(standard))
        chances = _chances(coefficients @ sample)
    left, chosen = rng.random(count, np.float32), np.zeros(count, np.uint8)
    for chance in _chances(coefficients @ products)[:-1]:
        left -= chance
        chosen += left > 0
    return [np.flatnonzero(chosen == each) for each in np.flatnonzero(np.bincount(chosen))]


def standardised(points: Array, sample: Array) -> Array:
    """In the sample's standard deviations from its mean. A constant coordinate is zero."""
    mean, sds = sample.mean(1, keepdims=True), sample.std(1, keepdims=True)
    varies = sds > 1e-12 * np.abs(mean)
    return np.asarray((points - mean) * (varies / np.where(varies, sds, 1)))


def _log_densities(sums: Array, size: int) -> Array:
    """From each region's sums of products, their coefficients in its weighted log density.

    The products are those of each two of `size` coordinates, of which the first is always one.
    """
    rows, columns = np.triu_indices(size)
    sums = sums[sums[:, 0] >= 1].astype(float)
    moments = np.empty((len(sums), size, size))
    moments[:, rows, columns] = moments[:, columns, rows] = sums / sums[:, :1]
    moments[:, 1:, 1:] += RIDGE * np.eye(size - 1)
    form = -np.linalg.inv(moments) / 2
    form[:, 0, 0] += np.log(sums[:, 0]) - np.linalg.slogdet(moments)[1] / 2
    return np.asarray(form[:, rows, columns] * np.where(rows == columns, 1, 2), np.float32)


def _chances(logs: Array) -> Array:
    raised = np.exp(np.maximum(logs - logs.max(0), -50))
    return np.asarray(raised / raised.sum(0))


def _cut_up(points: Array, distinct: float) -> Array:
    """(regions, points), with a one where a point lies in a region."""
    (size, count), found = points.shape, []
    fewest = count * max(1 / MOST_REGIONS, POINTS_FOR_A_NUMBER * size * (size + 3) / distinct)
    waiting = [np.arange(count)]
    while waiting:
        members = waiting.pop()
        if len(members) >= fewest and (lower := _best_cut(points.take(members, 1))) is not None:
            waiting += members[lower], members[~lower]
        else:
            found.append(np.bincount(members, minlength=count))
    return np.array(found, np.float32)


def _best_cut(points: Array) -> Array | None:
    """Which points lie on one side of the plane through the mean that suits two normals best.

    The planes that are tried lie across each coordinate and across the main axis.
    """
    some = slice(None, None, max(points.shape[1] // CUT_SAMPLE, 1))
    points = standardised(points, points[:, some])
    sample = points[:, some]
    size, count = sample.shape
    normals = np.vstack([np.eye(size), np.linalg.eigh(sample @ sample.T)[1][:, -1]])
    lower = normals @ sample < 0
    sides = np.vstack([lower, ~lower]).astype(float)
    counts = np.maximum(sides.sum(1), 1)
    means = sides @ sample.T / counts[:, None]
    products = sides @ (sample[:, None] * sample).reshape(-1, count).T / counts[:, None]
    covariances = products.reshape(-1, size, size) - means[:, None] * means[..., None]
    log_volumes = np.linalg.slogdet(covariances + RIDGE * np.eye(size))[1] / 2
    fits = counts * (np.log(counts / count) - log_volumes)
    both = fits.reshape(2, -1).sum(0)
    both[counts.reshape(2, -1).min(0) <= 2 * size] = -np.inf
    return np.asarray(normals[both.argmax()] @ points < 0) if both.max() > -np.inf else None
