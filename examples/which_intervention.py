"""Did someone tamper with a production line: whether, where, and how strongly?

This is ordinary inference on a simulator that samples the intervention. The line has three
stages, each passing its reading on to the next. Without a sensor on the second stage, tampering
there and at the third look almost alike, and the posterior says so.
"""

import argparse

import anyio
import numpy as np
from scipy import stats

import foerster_async as fa
from foerster_async import dist, sample

STAGES = ("mixer", "oven", "cooler")
CARRIED, NOISE, STRENGTH = 0.8, 0.5, 2.0
READINGS = {
    "an ordinary day": {"mixer": 0.2, "oven": -0.1, "cooler": 0.3},
    "hot from the start": {"mixer": 2.4, "oven": 2.1, "cooler": 1.5},
    "hot from the oven on": {"mixer": 0.1, "oven": 2.6, "cooler": 2.2},
    "the same, oven unread": {"mixer": 0.1, "cooler": 2.2},
}


async def line():
    tampered = yield sample("tampered", dist.Flip(0.5))
    where = yield sample("where", dist.Categorical([1, 1, 1], values=STAGES))
    strength = yield sample("strength", dist.Normal(0, STRENGTH))
    reading = 0.0
    for stage in STAGES:
        push = strength if tampered and where == stage else 0.0
        reading = yield sample(stage, dist.Normal(CARRIED * reading + push, NOISE))


def exact(observed):
    """The chances of no tampering and of each place, and the mean strength if there was any."""
    seen = [STAGES.index(stage) for stage in observed]
    passing = np.linalg.inv(np.eye(3) - CARRIED * np.eye(3, k=-1))[seen]
    readings, quiet = np.array(list(observed.values())), NOISE**2 * passing @ passing.T
    weights, means = [stats.multivariate_normal(cov=quiet).pdf(readings) / 2], []
    for effect in passing.T:
        cov = quiet + STRENGTH**2 * np.outer(effect, effect)
        weights.append(stats.multivariate_normal(cov=cov).pdf(readings) / 6)
        means.append(STRENGTH**2 * effect @ np.linalg.solve(cov, readings))
    return [*np.divide(weights, sum(weights)), np.average(means, weights=weights[1:])]


def inferred(posterior):
    tampered, where = posterior["tampered"], posterior["where"]
    places = [np.mean(tampered & (where == stage)) for stage in STAGES]
    return [1 - tampered.mean(), *places, posterior["strength"][tampered].mean()]


async def main(updates):
    task = await fa.compile(line, targets=["tampered", "where", "strength"], causal=True)
    fitted = await fa.train(task, budget=fa.Budget(updates=updates))
    headings = "nowhere", *STAGES, "strength"
    print(
        f"{'inferred (exact)':24}" + "".join(f"{h:>14}" for h in headings) + "  cooler, untampered"
    )
    for day, observed in READINGS.items():
        posterior = await fa.infer(fitted, observed, draws=20_000, seed=0)
        worlds = await fa.worlds(fitted, posterior, {"left": {"tampered": fa.do(False)}}, seed=0)
        pairs = zip(inferred(posterior), exact(observed), strict=True)
        cells = "".join(f"{f'{ours:.2f} ({truth:.2f})':>14}" for ours, truth in pairs)
        cooler = worlds["left"]["cooler"]
        print(f"{day:24}{cells}  {cooler.mean():.2f} ± {cooler.std():.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, help="train for fewer updates than the default")
    anyio.run(main, parser.parse_args().updates)
