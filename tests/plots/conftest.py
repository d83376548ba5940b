import anyio
import pytest

import foerster_async as fa
from foerster_async import deterministic, dist, sample

HOSTILE = ["<script>alert(1)</script>", "[red]", "$\\nothing{$", "\x1b[2J"]


async def hostile():
    """Names and labels that HTML, rich, matplotlib and a terminal would obey."""
    first = yield sample(HOSTILE[0], dist.Normal(0, 1))
    yield sample(HOSTILE[1], dist.Categorical([1, 1], values=HOSTILE[2:]))
    second = yield sample(HOSTILE[2], dist.Normal(first, 1))
    yield sample(HOSTILE[3], dist.Normal(second, 1), shape=3)


async def growth():
    rate = yield sample("rate", dist.Uniform(0, 1))
    yield sample("kind", dist.Categorical([1, 3], values=["old", "new"]))
    yield deterministic("doubling", 0.69 / rate)
    for day in range(1, 5):
        yield sample(("size", day), dist.Normal(rate * day, 0.3))


def trained(simulator, targets):
    async def run():
        task = await fa.compile(simulator, targets=targets, causal=True)
        return await fa.train(task, budget=fa.Budget(updates=150))

    return anyio.run(run)


@pytest.fixture(scope="session")
def growing():
    return trained(growth, ["rate", "kind"])


@pytest.fixture(scope="session")
def unruly():
    return trained(hostile, HOSTILE[:2])
