import functools

import anyio
import numpy as np
import pytest

import foerster_async as fa
from tests.source.populations import noisy


@pytest.fixture(scope="session")
def noisy_task():
    return anyio.run(functools.partial(fa.compile, noisy, targets=["theta"]))


@pytest.fixture(scope="session")
def readings():
    """Of a source that is N(2, 0.5)."""
    return {"x": np.random.default_rng(0).normal(2, np.hypot(0.5, 1), 10_000)}


@pytest.fixture(scope="session")
def three_rounds(noisy_task, readings):
    return anyio.run(functools.partial(fa.estimate_source, noisy_task, readings, rounds=3))
