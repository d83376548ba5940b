import functools

import anyio
import pytest

import foerster_async as fa

BACKENDS = {"Flow": fa.backends.Flow(), "GSDM": fa.backends.GSDM(width=8, layers=1)}


@pytest.fixture(params=BACKENDS)
def backend(request):
    return BACKENDS[request.param]


@pytest.fixture(scope="session")
def brief(gaussian_task):
    """Trained for a moment, for tests that do not look at its answers."""
    return anyio.run(functools.partial(fa.train, gaussian_task, budget=fa.Budget(updates=20)))
