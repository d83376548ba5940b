"""Each step of each round has a random stream of its own, so a resumed run equals a whole one."""

import enum

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.runtime.seeds import Stream, generator


class Use(enum.IntEnum):
    """The numbers fix seeded results. Those below 10 belong to the simulations' own noise."""

    START = 10
    PARAMETERS = 11
    INPUTS = 12
    LEARN = 13
    CHECK = 14
    CLOSE = 15
    SIMULATE = 16


def stream(seed: int, use: Use, round: int = 0) -> np.random.Generator:
    return generator(seed, Stream.SOURCE, int(use), round)


def new_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))


def resample(weights: Array, count: int, rng: np.random.Generator) -> Array:
    """`count` ascending indices in proportion to `weights`, by systematic resampling."""
    totals = np.cumsum(weights, dtype=float)
    points = (rng.random() + np.arange(count)) * (totals[-1] / count)
    return np.minimum(np.searchsorted(totals, points, "right"), len(weights) - 1)


def effective_size(weights: Array) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum())
