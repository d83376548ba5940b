"""Each step of each round has a random stream of its own, so a resumed run equals a whole one."""

import enum

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.runtime.seeds import Stream, generator


class Purpose(enum.IntEnum):
    """The numbers fix seeded results. Those below 10 belong to the simulations' own noise."""

    START = 10
    PARAMETERS = 11
    INPUTS = 12
    LEARN = 13
    CHECK = 14
    CLOSE = 15
    SIMULATE = 16


def stream(seed: int, use: Purpose, round: int = 0) -> np.random.Generator:
    return generator(seed, Stream.SOURCE, int(use), round)


def new_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))


def effective_sample_size(weights: Array) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum())
