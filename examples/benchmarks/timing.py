"""What the benchmark scripts share."""

import contextlib
import resource
import time

import anyio
import numpy as np


async def seconds(make, repeats=1):
    """The shortest time that `await make()` takes."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        await make()
        times.append(time.perf_counter() - began)
    return min(times)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


@contextlib.asynccontextmanager
async def heartbeat():
    """Gives a list that fills with the lateness, in ms, of a task that sleeps 1 ms at a time."""
    lateness = []

    async def tick():
        while True:
            began = time.perf_counter()
            await anyio.sleep(0.001)
            lateness.append(1000 * (time.perf_counter() - began) - 1)

    async with anyio.create_task_group() as group:
        group.start_soon(tick)
        yield lateness
        group.cancel_scope.cancel()


def percentile(values, share):
    return float(np.percentile(values, share))
