"""`fa.compare` on the yearly counts of great discoveries, with and without densities.

The counts are from McNeil, Interactive Data Analysis (1977), as R distributes them. Every error is
against quadrature.

    python -m examples.benchmarks.model_choice exact|implicit|simulated [--runs N]
"""

import argparse
import time
from pathlib import Path

import anyio
import numpy as np
import pandas as pd
from scipy import special, stats

import foerster_async as fa
from foerster_async import dist, sample

COUNTS = pd.read_csv(Path(__file__).parents[1] / "data/discoveries.csv")["count"].to_numpy()
DISPERSIONS = {"Poisson": None, "spread": "free", "geometric": 1.0}


async def counts(dispersion, implicit=False):
    mean = yield sample("mean", dist.LogNormal(1, 0.7))
    if dispersion == "free":
        dispersion = yield sample("dispersion", dist.LogNormal(1.5, 1))

    def draw(rng):
        if dispersion is None:
            return rng.poisson(mean, 100)
        return rng.negative_binomial(dispersion, dispersion / (dispersion + mean), 100)

    if implicit:
        yield sample("count", dist.Implicit(draw, fa.support.Count(100)))
    elif dispersion is None:
        yield sample("count", dist.Poisson(mean), shape=100)
    else:
        yield sample("count", dist.NegativeBinomial(mean=mean, dispersion=dispersion), shape=100)


async def compiled(implicit=False):
    return {name: await fa.compile(counts, args=(d, implicit)) for name, d in DISPERSIONS.items()}


def by_quadrature(data):
    """Each model's log evidence."""
    log_mean = np.log(data.mean()) + np.linspace(-1, 1, 201)
    log_free = np.linspace(-3, 7, 101)[:, None]
    mean, found = np.exp(log_mean), {}
    for name, dispersion in DISPERSIONS.items():
        total = stats.norm.logpdf(log_mean, 1, 0.7) + np.log(0.01)
        if dispersion == "free":
            dispersion = np.exp(log_free)
            total = total + stats.norm.logpdf(log_free, 1.5, 1) + np.log(0.1)
        law = stats.poisson(mean)
        if dispersion is not None:
            law = stats.nbinom(dispersion, dispersion / (dispersion + mean))
        for value, times in zip(*np.unique(data, return_counts=True), strict=True):
            total = total + times * law.logpmf(value)
        found[name] = special.logsumexp(total)
    return found


async def timed(models, data, seed):
    began = time.process_time()
    compared = await fa.compare(models, {"count": data}, seed=seed)
    return compared, time.process_time() - began


async def exact(runs):
    models, right = await compiled(), by_quadrature(COUNTS)
    results, seconds = zip(*[await timed(models, COUNTS, s) for s in range(runs)], strict=True)
    print(f"First call {seconds[0]:.2f} s, median {np.median(seconds):.2f} s")
    print(f"Runs with a warning: {sum(bool(each.warnings) for each in results)}")
    for name in models:
        errors = np.array([each.log_evidence[name] - right[name] for each in results])
        scores = errors / [each.error[name] for each in results]
        print(
            f"{name}: {right[name]:.3f}, worst error {np.abs(errors).max():.4f}; "
            f"in standard errors, mean {scores.mean():.2f} and sd {scores.std():.2f}"
        )


async def implicit(runs):
    models, right = await compiled(implicit=True), by_quadrature(COUNTS)
    print(f"Poisson against spread is {right['Poisson'] - right['spread']:.2f}")
    for seed in range(runs):
        found, seconds = await timed(models, COUNTS, seed)
        factor, error = found.log_bayes_factor["Poisson"], found.error["Poisson"]
        print(f"{factor:.2f} ± {error:.2f} in {seconds:.0f} s, {len(found.warnings)} warnings")


async def simulated(runs):
    """Each data set is made by one of the models, and is compared without densities."""
    models, rows = await compiled(implicit=True), []
    for seed in range(runs):
        name = list(models)[seed % len(models)]
        data = (await fa.simulate(models[name], 1, seed=seed))["count"][0]
        found, seconds = await timed(models, data, seed)
        right = special.softmax(list(by_quadrature(data).values()))
        off = np.abs(list(found.probability.values()) - right).max()
        right_choice, confidence = found.best == name, found.probability[found.best]
        rows.append((off, confidence, right_choice, bool(found.misfit[name]), seconds))
    headings = "error of a probability", "confidence", "right", "false misfit", "seconds"
    print(pd.DataFrame(rows, columns=headings).astype(float).agg(["mean", "median", "max"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["exact", "implicit", "simulated"])
    parser.add_argument("--runs", type=int, default=100)
    options = parser.parse_args()
    anyio.run(globals()[options.part], options.runs)
