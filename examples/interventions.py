"""Foerster's intervention experiment: was x pushed from 0 to 2, judging by its effect y?"""

import argparse

import anyio
import numpy as np

import foerster_async as fa
from foerster_async import dist, sample

READINGS = np.array([0.0, 2.0, 3.0, 4.0, 6.0])
EXACT = 1 / (1 + np.exp(-2.4 * (READINGS - 3)))  # y is N(0, 2.5) or N(6, 2.5), in variances
FOERSTER = np.array([0.008, 0.160, 0.512, 0.838, 0.992])


async def simulator():
    regime = yield sample("regime", dist.Flip(0.5))
    x = yield sample("x", dist.Normal(2 if regime else 0, 0.5))
    yield sample("y", dist.Normal(3 * x, 0.5))


async def fit(backend, **settings):
    task = await fa.compile(simulator, targets=["regime"])
    return await fa.train(task, backend, **settings)


async def probabilities(fitted, seed=0):
    posteriors = await fa.infer_many(fitted, {"y": READINGS}, draws=16_000, seed=seed)
    return np.array([posterior["regime"].mean() for posterior in posteriors])


async def main(updates):
    fitted = await fit(fa.backends.GSDM(), budget=fa.Budget(updates=updates))
    print(f"Trained in {fitted.receipt.seconds:.0f} s. Probability of the intervention:")
    print("y      exact  here   Foerster")
    for row in zip(READINGS, EXACT, await probabilities(fitted), FOERSTER, strict=True):
        print("  ".join(f"{number:.3f}" for number in row))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, help="train for this many updates only")
    anyio.run(main, parser.parse_args().updates)
