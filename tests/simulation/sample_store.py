"""Makes the sample store that later releases must still read: `python -m` this module.

Run it only to add the sample of a new format version, and keep the older ones.
"""

from pathlib import Path

import anyio
import numpy as np

import foerster_async as fa
from foerster_async import deterministic, dist, rng, sample
from foerster_async.simulation.store import VERSION

FOLDER = Path(__file__).parent / "stores"
SEED, COUNT, FAILURES = 11, 12, fa.Failures(drop=True)


async def simulator():
    t = yield sample("t", dist.Uniform(-0.5, 1))
    yield sample(("count", 0), dist.Poisson(5), shape=2)
    yield sample("colour", dist.Categorical([1, 1], values=["red", "blue"]))
    yield deterministic("double", 2 * t)
    yield deterministic("root", np.sqrt(t) + (yield rng()).normal())


async def main():
    task = await fa.compile(simulator)
    await fa.simulate(task, COUNT, seed=SEED, failures=FAILURES, store=FOLDER / f"v{VERSION}")


if __name__ == "__main__":
    anyio.run(main)
