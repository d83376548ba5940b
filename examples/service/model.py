"""The model that is served. Put your own simulator here."""

import foerster_async as fa
from foerster_async import dist, sample


async def gaussian():
    z = yield sample("z", dist.Normal(0, 1))
    x = yield sample("x", dist.Normal(z, 1))
    yield sample("y", dist.Normal(2 * x + z, 1))


async def make_task():
    return await fa.compile(gaussian, targets=["z"])
