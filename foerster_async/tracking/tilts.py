"""Functions by which a filter keeps more particles in some places than others.

The particles follow the posterior times the tilt, and their weights divide it out again. A tilt
takes (coordinates, particles), and gives a log for each particle. The coordinates are the noise
behind the real parameters, and then the state.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from foerster_async.model.supports import Array

Tilt = Callable[[Array], Array]

TAIL_POWER, THINNEST_TAIL = 0.6, 1e-4
"""Where the posterior has the mass m further out, the tilt is (m + THINNEST_TAIL) ** -TAIL_POWER.
That costs the share TAIL_POWER ** 2 of the effective particles, in any number of dimensions."""
KNOTS = 16


def level(points: Array) -> Array:
    """No tilt."""
    return np.zeros(points.shape[1])


@dataclass(frozen=True)
class Ellipse:
    """The mean of weighted points, and a root of their covariance with its inverse."""

    mean: Array
    root: Array
    inverse: Array

    @classmethod
    def of(cls, points: Array, shares: Array) -> Self:
        mean = (points @ shares)[:, None]
        covariance = ((points - mean) * shares) @ (points - mean).T
        sds = np.sqrt(np.diag(covariance))[:, None] + 1e-9 * np.abs(mean) + 1e-100
        variances, axes = np.linalg.eigh(covariance / sds / sds.T)
        lengths = np.sqrt(variances.clip(1e-9))
        return cls(mean, sds * axes * lengths, (axes / lengths / sds).T)

    def standard(self, points: Array) -> Array:
        """In coordinates in which the ellipse is the unit sphere."""
        return np.asarray(self.inverse @ (points[: len(self.mean)] - self.mean))

    def squared_distances(self, points: Array) -> Array:
        standard = self.standard(points)
        return np.asarray(np.einsum("ij,ij->j", standard, standard))

    def divergence(self, earlier: "Ellipse") -> float:
        """That of Kullback and Leibler between their normals. It counts moving and narrowing."""
        root = earlier.inverse @ self.root
        squares = earlier.squared_distances(self.mean)[0] + np.square(root).sum() - len(root)
        return float(squares / 2 - np.linalg.slogdet(root)[1])


def towards_tails(points: Array, shares: Array) -> Tilt:
    """Keeps the tails of this posterior well filled, since later readings may move it there."""
    ellipse = Ellipse.of(points, shares)
    distances = ellipse.squared_distances(points)
    order = np.argsort(-distances)
    masses = np.geomspace(1, THINNEST_TAIL, KNOTS)
    knots = np.interp(masses, np.cumsum(shares[order]), distances[order])
    logs = -TAIL_POWER * np.log(masses + THINNEST_TAIL)
    return lambda others: np.interp(ellipse.squared_distances(others), knots, logs)
