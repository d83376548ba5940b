"""Holds the parameters near a guess at their posterior, while a filter takes its readings again.

Left alone, the particles would follow the early readings, and lose what the later ones favour. A
guide is a known factor in their weights that is divided out at the end, so a poor guess costs
only precision, unless it forces a smoothing. Points are (real parameters, particles), in the noise
of their priors.
"""

import dataclasses
from dataclasses import dataclass
from typing import Self

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.tracking.tilts import Ellipse, Tilt, towards_tails

DEGREES, WIDER = 4, 1.5
"""Particles start from a Student t with these degrees of freedom, so much wider than the guess."""
RIDGE = 0.05
"""Keeps the slope finite along features in which the particles hardly vary."""
MOST_PAIRED = 8
"""More parameters get only their squares, since all pairs would take too much memory."""
REACH = 4
"""In standard deviations: where the slope levels off, since far away a likelihood may too."""


@dataclass(frozen=True)
class Guide:
    """Leads from the Student t, in place of the prior, to the posterior with its tails filled."""

    guess: Ellipse
    tails: Tilt
    targets: Array
    """The means of the features under the guess, with its tails filled."""
    slope: Array
    """Cancels the pull of the readings so far, which the later ones will take back."""
    progress: float = 0.0
    """The share of the readings that have been taken."""

    @classmethod
    def towards(cls, points: Array, shares: Array) -> Self:
        guess, tails = Ellipse.of(points, shares), towards_tails(points, shares)
        tilted = shares * np.exp(tails(points))
        targets = _features(guess, points) @ tilted / tilted.sum()
        return cls(guess, tails, targets, np.zeros(len(targets)))

    def starts(self, count: int, rng: np.random.Generator) -> Array:
        """Draws from the prior times the guide, before any reading."""
        normal = self.guess.root @ rng.standard_normal((len(self.guess.mean), count))
        return self.guess.mean + WIDER * normal * np.sqrt(DEGREES / rng.chisquare(DEGREES, count))

    def __call__(self, points: Array) -> Array:
        """The log of the factor, up to a constant."""
        spread = np.log1p(self.guess.squared_distances(points) / (DEGREES * WIDER**2))
        at_first = ((points**2).sum(0) - (DEGREES + len(points)) * spread) / 2
        between = (1 - self.progress) * at_first + self.progress * self.tails(points)
        return np.asarray(between + self.slope @ _features(self.guess, points))

    def centring(self, points: Array, shares: Array) -> Self:
        """With a slope that brings these points back to the guess, by at most their own spread."""
        features = _features(self.guess, points)
        mean = features @ shares
        covariance = (features * shares) @ features.T - np.outer(mean, mean)
        step = np.linalg.solve(covariance + RIDGE * np.eye(len(mean)), self.targets - mean)
        step /= max(np.sqrt(step @ (self.targets - mean)), 1)
        return dataclasses.replace(self, slope=self.slope + step)


def _features(guess: Ellipse, points: Array) -> Array:
    """Bounded offsets from the guess, and their products in pairs."""
    standard = guess.standard(points)
    offsets = standard / np.sqrt(1 + (standard**2).sum(0) / REACH**2)
    if len(points) > MOST_PAIRED:
        return np.vstack([offsets, offsets**2])
    rows, columns = np.triu_indices(len(points))
    return np.vstack([offsets, offsets[rows] * offsets[columns]])
