"""The models that are served. Put your own simulators here."""

import foerster_async as fa
from examples.volatility import volatility
from foerster_async import dist, sample


async def gaussian():
    z = yield sample("z", dist.Normal(0, 1))
    x = yield sample("x", dist.Normal(z, 1))
    yield sample("y", dist.Normal(2 * x + z, 1))


async def make_task():
    return await fa.compile(gaussian, targets=["z"])


async def make_series():
    """What `/track` follows. Its step has densities, so it needs no training."""
    return await fa.compile(volatility)
