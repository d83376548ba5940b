"""Coal mining: how quickly did explosions in British mines become rarer, from 1851 to 1962?

The data are a list of dates whose length is itself data. The simulator draws them with `rng()`, so
it has no density, and a network learns the posterior. The dates of 191 explosions that killed ten
or more people are from Jarrett, Biometrika 66 (1979).
"""

import argparse
from pathlib import Path

import anyio
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import foerster_async as fa
from foerster_async import deterministic, dist, rng, sample

DATES = pd.read_csv(Path(__file__).with_name("data") / "coal.csv")["date"].to_numpy()
START, END = 1851, 1963
MOST = 256
"""A longer history stops here. The real one is shorter, so its posterior is unaffected."""


async def explosions():
    """A Poisson process whose rate, in explosions a century, falls exponentially."""
    rate = yield sample("rate", dist.LogNormal(5, 0.7))
    decline = yield sample("decline", dist.Uniform(0, 4))
    generator = yield rng()
    # Draw events at the first rate throughout, and keep each with the chance that is left of it.
    dates = generator.uniform(START, END, generator.poisson(rate * (END - START) / 100))
    kept = generator.random(len(dates)) < np.exp(-decline * (dates - START) / 100)
    yield deterministic("dates", np.sort(dates[kept])[:MOST])


def draw_fit(histories, path):
    figure, years = Figure(figsize=(7, 4), layout="constrained"), np.arange(START, END + 1)
    axes, so_far = figure.subplots(), [np.searchsorted(dates, years) for dates in histories]
    axes.fill_between(years, *np.quantile(so_far, [0.05, 0.95], axis=0), alpha=0.4, label="90%")
    axes.step(DATES, np.arange(1, len(DATES) + 1), "k", where="post", label="observed")
    axes.set_ylabel("explosions so far")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


async def main(picture, seed=0, **training):
    schema = {"dates": fa.support.Sequence(fa.support.Interval(START, END), most=MOST)}
    task = await fa.compile(explosions, targets=["rate", "decline"], schema=schema)
    fitted = await fa.train(task, seed=seed, **training)
    posterior = await fa.infer(fitted, {"dates": DATES}, seed=seed)
    print(posterior.summary())
    replicates = await fa.predictive(posterior, seed=seed)
    await anyio.to_thread.run_sync(draw_fit, replicates["dates"], picture)
    print(f"\nHistories that the fit would give are drawn in {picture}")
    return posterior


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", default="coal.png")
    options = parser.parse_args()
    anyio.run(main, options.picture, options.seed)
