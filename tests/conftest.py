import functools

import anyio
import pytest

import foerster_async as fa
from tests.models import gaussian


@pytest.fixture(scope="session")
def gaussian_task():
    return anyio.run(functools.partial(fa.compile, gaussian, targets=["z"], causal=True))


@pytest.fixture(scope="session")
def gaussian_fitted(gaussian_task):
    """Trained with no settings."""
    return anyio.run(fa.train, gaussian_task)
