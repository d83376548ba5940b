"""Series to track, each with readings and a truth in `tracking_truths`."""

import math
from pathlib import Path

import numpy as np

import foerster_async as fa
from examples.benchmarks import tracking_sunspots
from examples.volatility import volatility
from foerster_async import deterministic, dist, result, sample

STEPS = range(1, 2001)


async def walk(before, drift, step, noise):
    now = yield sample("level", dist.Normal(before + drift, step))
    yield sample("y", dist.Normal(now, noise))
    yield result(now)


async def level():
    drift = yield sample("drift", dist.Normal(0, 0.3))
    step = yield sample("step", dist.LogNormal(-0.5, 0.7))
    noise = yield sample("noise", dist.LogNormal(-0.5, 0.7))
    yield fa.scan("day", walk, 0.0, drift, step, noise, count=STEPS)


async def switch(chance, stay, low, high):
    on = yield sample("on", dist.Flip(chance))
    mean = yield deterministic("mean", high if on else low)
    yield sample("y", dist.Normal(mean, 0.7))
    yield result(stay if on else 1 - stay)


async def regimes():
    stay = yield sample("stay", dist.Uniform(0.7, 0.99))
    low = yield sample("low", dist.Normal(0, 1))
    high = yield sample("high", dist.Normal(0, 1))
    yield deterministic("gap", abs(high - low))
    yield deterministic("middle", (high + low) / 2)
    yield fa.scan("day", switch, 0.5, stay, low, high, count=STEPS)


async def respond(before, base, memory, effect, noise):
    x = yield fa.given("x")
    y = yield sample("y", dist.Normal(base + memory * before + effect * x, noise))
    yield result(y)


async def regression():
    base = yield sample("base", dist.Normal(0, 100))
    memory = yield sample("memory", dist.Normal(0, 0.3))
    effect = yield sample("effect", dist.Normal(0, 100))
    noise = yield sample("noise", dist.HalfNormal(10))
    yield fa.scan("day", respond, 0.0, base, memory, effect, noise, count=range(1, 201))


async def swing(state, mean, period, damping, push):
    last, before = state[0] - mean, state[1] - mean
    pull = 2 * damping * math.cos(2 * math.pi / period) * last - damping**2 * before
    now = yield sample("level", dist.Normal(mean + pull, push))
    yield sample("y", dist.Normal(now, 0.4))
    yield result((now, state[0]))


async def cycle():
    mean = yield sample("mean", dist.Normal(5, 5))
    period = yield sample("period", dist.Uniform(3, 50))
    damping = yield sample("damping", dist.Uniform(0, 1))
    push = yield sample("push", dist.HalfNormal(3))
    yield fa.scan("day", swing, (mean, mean), mean, period, damping, push, count=STEPS)


def sunspots():
    """Their square roots. The first years pass for a slow drift, and not for a cycle."""
    return np.sqrt(np.array(tracking_sunspots.NUMBERS.split(), float))


def returns():
    return np.loadtxt(Path(__file__).parents[1] / "data" / "returns.csv", skiprows=1)


def volatile_series(count, rng):
    h, found = rng.normal(0, 0.7), []
    for _ in range(count):
        found.append(rng.normal(0, np.exp(h / 2)))
        h = rng.normal(0.93 * h, 0.7 * np.sqrt(1 - 0.93**2))
    return found


def level_series(count, rng):
    """A tenth of the readings are gaps."""
    ys = rng.normal(rng.normal(0.1, 0.8, count).cumsum(), 0.4)
    return [None if rng.random() < 0.1 else y for y in ys]


def regime_series(count, rng):
    on = (rng.random(count) > 0.9).cumsum() % 2
    return list(rng.normal(np.where(on, 1.2, -0.8), 0.7))


def regression_series(count, rng):
    y, found = 0.0, []
    for x in rng.normal(size=count):
        y = rng.normal(3 + 0.5 * y + 2 * x, 0.3)
        found.append({"x": x, "y": y})
    return found


async def task_of(model):
    if model is regression:
        return await fa.compile(model, design={"x": np.random.default_rng(0).normal(size=50)})
    return await fa.compile(model)


def as_readings(series):
    return [each if isinstance(each, dict) else {"y": each} for each in series]


def errors(posterior, truth):
    """For each name: the error of the mean in sds, and the ratio of the sd to the true one."""
    return {
        name: ((posterior[name].mean() - mean) / sd, posterior[name].std() / sd)
        for name, (mean, sd) in truth.items()
    }


CASES = {
    "returns": (volatility, lambda count, rng: returns()),
    "volatility": (volatility, volatile_series),
    "sunspots": (cycle, lambda count, rng: sunspots()),
    "level": (level, level_series),
    "regimes": (regimes, regime_series),
    "regression": (regression, regression_series),
}
"""Each simulator has a truth of the same name."""
