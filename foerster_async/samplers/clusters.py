"""Divides weighted points into clusters: first at gaps, and then by halving large clusters.

A gap is sought along one direction at a time, so a small mode is found among many coordinates
that do not show it, where distances between points would drown it.
"""

from typing import NamedTuple

import numpy as np

from foerster_async.model.supports import Array

MOST_CLUSTERS, MOST_WITHOUT_GAPS = 32, 12
"""The limit on clusters, and the count from which a cluster is split only at a gap."""
FEWEST_POINTS = 4
"""A cut at a gap leaves at least this many points on each side."""
PRINCIPAL_AXES = 8
"""Gaps are sought along this many principal axes, as well as along each coordinate."""


class _Split(NamedTuple):
    rank: tuple[bool, float]
    """Gaps come first, by their gain, and then the largest clusters."""
    rows: Array
    lower: Array | None
    """Which of the rows go to one side; None for a cluster that stays whole."""


def clusters(points: Array, weights: Array, enough: float) -> Array:
    """A (clusters, points) matrix of ones and zeros that says where each point belongs.

    A cluster without a gap is halved if that leaves about `enough` effective points in each half.
    """
    found = [_split(points, weights, np.arange(len(points)), enough)]
    while len(found) < MOST_CLUSTERS:
        found.sort(key=lambda split: split.rank)
        (at_gap, _), rows, lower = found[-1]
        if lower is None or (not at_gap and len(found) >= MOST_WITHOUT_GAPS):
            break
        found[-1:] = [_split(points, weights, rows[side], enough) for side in (lower, ~lower)]
    membership = np.zeros((len(found), len(points)))
    for row, split in zip(membership, found, strict=True):
        row[split.rows] = 1
    return membership


def _split(points: Array, weights: Array, rows: Array, enough: float) -> _Split:
    whole = _Split((False, 0.0), rows, None)
    shares = weights[rows] / weights[rows].sum()
    count = 1 / (shares @ shares)
    centred = points[rows] - shares @ points[rows]
    sds = np.sqrt(shares @ centred**2)
    if count < 4 * FEWEST_POINTS or not (sds > 1e-12).any():
        return whole
    standard = centred[:, sds > 1e-12] / sds[sds > 1e-12]
    axes = np.linalg.eigh((standard.T * shares) @ standard)[1][:, ::-1]
    projections = np.vstack([(standard @ axes[:, :PRINCIPAL_AXES]).T, standard.T])
    gains, cuts = _best_cuts(projections, shares)
    best = int(gains.argmax())
    if count * gains[best] > 10 + standard.shape[1]:  # what one more component costs to estimate
        return _Split((True, count * gains[best]), rows, projections[best] <= cuts[best])
    return _Split((False, count), rows, projections[0] < 0) if count >= 2 * enough else whole


def _best_cuts(projections: Array, shares: Array) -> tuple[Array, Array]:
    """For each projection, the gain in log likelihood of two normals over one, and the best cut."""
    order = np.argsort(projections, 1)
    ordered, mass = np.take_along_axis(projections, order, 1), shares[order]
    sums = np.cumsum([mass, mass * ordered, mass * ordered**2], 2)
    inner = np.arange(FEWEST_POINTS - 1, len(shares) - FEWEST_POINTS)
    inner = np.unique(np.r_[inner[:8], inner[:: len(inner) // 256 + 1], inner[-8:]])
    total, below = sums[..., -1:], sums[..., inner]

    def log_likelihood(moments: Array) -> Array:
        share = np.maximum(moments[0], 1e-12)
        variance = np.maximum(moments[2] / share - (moments[1] / share) ** 2, 1e-6)
        return share * (np.log(share) - np.log(variance) / 2)

    gains = log_likelihood(below) + log_likelihood(total - below) - log_likelihood(total)
    gains[ordered[:, inner] == ordered[:, -1:]] = -np.inf
    return gains.max(1), ordered[np.arange(len(projections)), inner[gains.argmax(1)]]
