"""Learned answers on a two-level model, beside BayesFlow's multilevel estimator in equal time.

    taskset -c 0 python -m examples.benchmarks.multilevel

BayesFlow gets its rows ready-made, and we simulate ours within the time. Errors are against exact
answers, as root mean squares over data sets from the prior. Spreads are judged as logs.
BayesFlow has that estimator from release 2.1, which needs Python 3.12 or later.
"""

import argparse

import anyio
import numpy as np

import foerster_async as fa
from examples.benchmarks import peers, references
from foerster_async import dist, repeat, sample

GROUPS, READINGS, DRAWS = 12, 10, 2000


async def reading(level, sigma):
    yield sample("y", dist.Normal(level, sigma))


async def group(mean, spread, sigma):
    level = yield sample("level", dist.Normal(mean, spread))
    yield repeat("reading", reading, level, sigma, count=READINGS)


async def two_levels():
    mean = yield sample("mean", dist.Normal(0, 1))
    spread = yield sample("spread", dist.HalfNormal(1))
    sigma = yield sample("sigma", dist.HalfNormal(1))
    yield repeat("group", group, mean, spread, sigma, count=GROUPS)


def unknowns(columns):
    shared = [columns["mean"], np.log(columns["spread"]), np.log(columns["sigma"])]
    return np.column_stack([*shared, columns["group", "level"]])


def report(name, draws, exact):
    shifts = (draws.mean(1) - exact.mean(1)) / exact.std(1)
    ratios = np.log(draws.std(1) / exact.std(1))
    for part, some in ("shared", slice(3)), ("levels", slice(3, None)):
        shift, ratio = (np.sqrt(np.mean(x[:, some] ** 2)) for x in (shifts, ratios))
        print(f"{name}, {part}: means {shift:.2f} sd, log sds {ratio:.2f}", flush=True)


async def main(options):
    task = await fa.compile(two_levels, targets=["mean", "spread", "sigma", ("group", "level")])
    site = "group", "reading", "y"
    observations = np.asarray((await fa.simulate(task, options.data_sets, seed=1))[site])

    async def answers(model, exact):
        asked = [{site: y} for y in observations]
        found = await fa.infer_many(model, asked, draws=DRAWS, exact=exact, seed=0)
        return np.array([unknowns(posterior) for posterior in found])

    exact = await answers(task, True)
    fitted = await fa.train(task, budget=fa.Budget(seconds=options.seconds), seed=0)
    report("Ours", await answers(fitted, False), exact)
    bank = await fa.simulate(task, 30_000, seed=2)
    theta, levels = np.split(unknowns(bank), [3], 1)
    theirs = peers.run(
        "bayesflow",
        references.CACHE,
        **{"theta": theta, "levels": levels, "x": np.asarray(bank[site]), "seed": 0},
        observations=observations,
        draws=DRAWS,
        seconds=options.seconds,
    )
    report(f"{theirs['version']} in {theirs['seconds']:.0f} s", theirs["draws"], exact)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--data-sets", type=int, default=12)
    anyio.run(main, parser.parse_args())
