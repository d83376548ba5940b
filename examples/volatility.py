"""Volatility: how nervous is a market today, given its daily returns so far?

The log variance of the returns wanders about a mean. `fa.track` follows it, and learns the three
parameters, as 750 daily returns arrive from a feed. They are those of the S&P 500 in the 1990s,
centred, from Venables and Ripley, Modern Applied Statistics with S.
"""

import argparse
import math
from pathlib import Path

import anyio
import numpy as np

import foerster_async as fa
from foerster_async import dist, result, sample

RETURNS = Path(__file__).with_name("data") / "returns.csv"
PARAMETERS = {"mu": "mean log variance", "phi": "persistence", "s": "spread"}


async def day(state, mu, phi, s):
    h = yield sample("h", dist.Normal(*state))
    yield sample("y", dist.Normal(0, math.exp(h / 2)))
    yield result((mu + phi * (h - mu), s * math.sqrt(1 - phi**2)))


async def volatility():
    mu = yield sample("mu", dist.Normal(0, 1))
    phi = yield sample("phi", dist.Uniform(0.7, 0.99))
    s = yield sample("s", dist.Uniform(0.1, 1.2))
    yield fa.scan("day", day, (mu, s), mu, phi, s, count=range(20, 2001))


async def feed(days, pause):
    """Stands in for a socket or a queue."""
    for line in (await anyio.Path(RETURNS).read_text()).splitlines()[1:][:days]:
        await anyio.sleep(pause)
        yield {"y": float(line)}


def draw(returns, bands, path):
    from matplotlib.figure import Figure

    figure, days = Figure(figsize=(8, 7), layout="constrained"), np.arange(1, len(returns) + 1)
    panels = figure.subplots(4, sharex=True, height_ratios=[3, 1, 1, 1])
    panels[0].plot(days, np.abs(returns), "k.", markersize=2, label="size of the return")
    titles = ["volatility, %", *PARAMETERS.values()]
    for axes, title, (low, middle, high) in zip(panels, titles, np.transpose(bands), strict=True):
        axes.fill_between(days, low, high, alpha=0.3, linewidth=0, label="90%, as known that day")
        axes.plot(days, middle)
        axes.set_ylabel(title.replace(" log", "\nlog"))
    panels[0].legend(frameon=False)
    panels[-1].set_xlabel("day")
    figure.savefig(path, dpi=100)


async def main(picture, days=750, pause=0.0, seed=0):
    task, returns, bands = await fa.compile(volatility), [], []
    async for posterior in fa.track(task, feed(days, pause), seed=seed):
        today = np.exp(posterior["day", "h"][:, -1] / 2)
        returns.append(posterior["day", "y"][0, -1])
        columns = [today, *(posterior[name] for name in PARAMETERS)]
        bands.append(np.quantile(columns, [0.05, 0.5, 0.95], axis=1))
        if len(returns) % 50 == 0:
            print(
                f"Day {len(returns):3}: the volatility is {today.mean():.2f} ± {today.std():.2f}%"
            )
    print(posterior.summary())
    await anyio.to_thread.run_sync(draw, returns, bands, picture)
    print(f"\nWhat was known on each day is drawn in {picture}")
    return posterior


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="volatility.png")
    parser.add_argument("--days", type=int, default=750)
    parser.add_argument("--pause", type=float, default=0.0, help="seconds between two readings")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    anyio.run(main, options.picture, options.days, options.pause, options.seed)
