"""Random streams. Two purposes never share one, even under the same seed."""

import enum
import secrets

import numpy as np

from foerster_async.runtime.arguments import whole_number


class Stream(enum.IntEnum):
    """What randomness is for. The numbers fix seeded results and stored banks: never reuse one."""

    PROBE = 0
    SIMULATE = 1
    TRAIN_ROWS = 2
    HOLDOUT_ROWS = 3
    CHECK_ROWS = 4
    NETWORK = 5
    INFER = 6
    REFINE = 7
    ABDUCT = 8
    WORLDS = 9
    PREDICTIVE = 10
    CHECKS = 11
    SOURCE = 12
    COMPARE = 14
    FOCUS = 21
    TRACK = 31


def resolve_seed(seed: int | None) -> int:
    """The user's seed, checked, or a fresh one."""
    if seed is None:
        return secrets.randbits(63)
    return whole_number("seed", seed, high=2**64 - 1)


def generator(seed: int, stream: Stream, *path: int) -> np.random.Generator:
    """An independent generator for each seed, stream and path of counters."""
    sequence = np.random.SeedSequence(seed, spawn_key=(int(stream), *path))
    return np.random.Generator(np.random.SFC64(sequence))
