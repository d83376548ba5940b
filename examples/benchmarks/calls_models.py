"""The models and data of `calls`. No default was tuned on them. `size` multiplies the data."""

import numpy as np
import pandas as pd

import foerster_async as fa
from foerster_async import deterministic, dist, repeat, sample


def temperature(minute, start, room, rate):
    return room + (start - room) * np.exp(-rate * minute)


async def kettle(size, noise=dist.Logistic):
    """Cooling water, with a site for each reading."""
    start = yield sample("start", dist.Uniform(70, 100))
    room = yield sample("room", dist.Normal(20, 3))
    rate = yield sample("rate", dist.LogNormal(-3, 0.4))
    for i, minute in enumerate(np.linspace(1, 60, 12 * size)):
        yield sample(("reading", i), noise(temperature(minute, start, room, rate), 1.5))


async def later(draw):
    yield sample(
        "later", dist.Normal(temperature(90, draw["start"], draw["room"], draw["rate"]), 1)
    )


async def visit(level, slope):
    warmth = yield fa.given("warmth")
    yield sample("moths", dist.Poisson(np.exp(level + slope * warmth)))


async def trap(usual, spread, slope):
    level = yield sample("level", dist.Normal(usual, spread))
    yield repeat("visit", visit, level, slope, count=range(1, 13))


async def survey(size):
    """Moths that are counted in traps, each of which has its own number of visits."""
    usual = yield sample("usual", dist.Normal(1.5, 0.5))
    spread = yield sample("spread", dist.HalfNormal(0.5))
    slope = yield sample("slope", dist.Normal(0, 0.3))
    yield repeat("trap", trap, usual, spread, slope, count=range(2, 20 * size + 1))


def catches(size, rng):
    traps = np.repeat(np.arange(20 * size), rng.integers(4, 13, 20 * size))
    warmth = rng.normal(size=len(traps))
    moths = rng.poisson(np.exp(rng.normal(1.5, 0.4, 20 * size)[traps] + 0.3 * warmth))
    return pd.DataFrame({"trap": [f"T{i}" for i in traps], "warmth": warmth, "moths": moths})


async def week(before, keep, jolt):
    demand = yield sample("demand", dist.Normal(keep * before, jolt))
    yield sample("sold", dist.Poisson(np.exp(3 + demand)))
    yield fa.result(demand)


async def shop(size):
    """Weekly sales, which follow a hidden demand."""
    keep = yield sample("keep", dist.Beta(6, 2))
    jolt = yield sample("jolt", dist.LogNormal(-1.5, 0.4))
    yield fa.scan("week", week, 0.0, keep, jolt, count=range(1, 50 * size + 1))


def sales(size, rng):
    demand = np.convolve(rng.normal(0, 0.25, 50 * size), 0.8 ** np.arange(40))[: 50 * size]
    return pd.DataFrame({"sold": rng.poisson(np.exp(3 + demand))})


def waits(size, gap, service, rng, steady=False):
    arrivals = np.cumsum(rng.exponential(gap, 10 * size))
    work = np.cumsum(rng.gamma(*((8, service / 8) if steady else (1, service)), 10 * size))
    return work + np.maximum.accumulate(arrivals - np.append(0, work[:-1])) - arrivals


async def queue(size, steady=False):
    """The times that customers spend at one counter. It has no density, and runs row by row."""
    gap = yield sample("gap", dist.Uniform(1, 3))
    service = yield sample("service", dist.Uniform(0.3, 1.5))
    yield deterministic("waits", waits(size, gap, service, (yield fa.rng()), steady))


async def errand(usual, haste):
    generator = yield fa.rng()
    yield deterministic("minutes", usual * generator.weibull(haste))


async def courier(size):
    """Many errands, none of which has a density."""
    usual = yield sample("usual", dist.Uniform(10, 40))
    haste = yield sample("haste", dist.Uniform(1.5, 4))
    yield repeat("errand", errand, usual, haste, count=range(1, 100 * size + 1))
