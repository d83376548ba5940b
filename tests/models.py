"""Simulators that many tests share."""

from foerster_async import dist, sample


async def gaussian():
    z = yield sample("z", dist.Normal(0, 1))
    x = yield sample("x", dist.Normal(z, 1))
    yield sample("y", dist.Normal(2 * x + z, 1))


async def chain(steps, correlation=0.8):
    state = 0.0
    for i in range(steps):
        state = yield sample(("state", i), dist.Normal(correlation * state, 0.6))
        yield sample(("sensor", i), dist.Normal(state, 0.5))


async def regimes():
    regime = yield sample("regime", dist.Flip(0.5))
    x = yield sample("x", dist.Normal(2 if regime else 0, 0.5))
    yield sample("y", dist.Normal(3 * x, 0.5))
