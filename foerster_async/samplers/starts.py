"""Where samplers begin."""

from typing import NamedTuple

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.samplers.target import Target

CENTRAL_SHARE = 0.25
"""For each dispersed candidate, so many are drawn near the origin."""
RETRY_FACTOR = 32
"""If few candidates are possible, this many times as many are tried."""
STRETCH = 3.0
"""Every other dispersed candidate is moved this many times as far from the median."""
HUGE = 1e6
"""A draw beyond this is dropped where the prior's draws also differ by such a factor."""


class Candidates(NamedTuple):
    """Points of positive density, and their log densities. The dispersed ones come first."""

    points: Array
    values: Array
    dispersed: int
    """How many of them are dispersed."""


def central(target: Target, count: int, rng: np.random.Generator) -> Array:
    """Points near the origin, as in Stan. A vague prior's own draws may all be absurd."""
    return rng.uniform(-2, 2, (count, target.size)) * rng.random((count, 1))


def plausible(dispersed: Array) -> Array:
    """The finite rows, less those that are huge where the prior spans many orders of magnitude."""
    dispersed = dispersed[np.isfinite(dispersed).all(1)]
    if not len(dispersed) or np.abs(dispersed).max() < HUGE:
        return dispersed
    small, large = np.quantile(np.abs(dispersed), [0.1, 0.9], 0)
    return dispersed[(np.abs(dispersed[:, large > HUGE * small]) < HUGE).all(1)]


@np.errstate(all="ignore")
def candidates(
    target: Target, count: int, guessed: int, rng: np.random.Generator, fewest_dispersed: int = 0
) -> Candidates:
    """From `count` dispersed points, `guessed` guesses and some central points.

    Many more are tried if few are possible, or fewer than `fewest_dispersed` dispersed ones.
    """
    guesses = target.guesses(guessed, rng)
    for tried in count, RETRY_FACTOR * count:
        near = central(target, int(CENTRAL_SHARE * tried), rng)
        dispersed = plausible(target.dispersed(tried, rng))
        # Every other one goes further out, since a mode's basin may be a small part of the prior.
        if len(dispersed):
            dispersed[::2] += (STRETCH - 1) * (
                dispersed[::2] - np.sort(dispersed, 0)[len(dispersed) // 2]
            )
        points = np.concatenate([dispersed, near, guesses])
        values = target.log_density(points)
        possible = values > -np.inf
        kept = int(possible[: len(dispersed)].sum())
        enough = possible.sum() >= CENTRAL_SHARE * count and kept >= fewest_dispersed
        if enough or points.size * RETRY_FACTOR > 2**24:
            break
    return Candidates(points[possible], values[possible], kept)


def spread_of(points: Array) -> Array:
    """The interquartile range of each coordinate, or 1 if it has none."""
    ordered = np.sort(points, 0)
    spread = ordered[3 * len(points) // 4] - ordered[len(points) // 4]
    return np.where((spread > 0) & (spread < np.inf), spread, 1.0)
