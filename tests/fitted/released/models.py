"""The simulators of the kept samples. A file holds a digest of this code, so it must not change."""

import numpy as np

from foerster_async import dist, repeat, sample


async def labels():
    kind = yield sample("kind", dist.Categorical([0.2, 0.5, 0.3], values=["a", "b", "c"]))
    wet = yield sample("wet", dist.Flip(0.4))
    rate = yield sample("rate", dist.Gamma(3, rate=1))
    yield sample("shares", dist.Dirichlet([2.0, 3.0, 4.0]))
    yield sample("events", dist.Poisson(rate))
    yield sample("alarm", dist.Flip(0.8 if wet else 0.3))
    yield sample("x", dist.Normal(1.0 if kind == "a" else -rate / 3, 0.7))


async def uniform():
    a = yield sample("a", dist.Uniform(-1, 2))
    b = yield sample("b", dist.Uniform(0, 5))
    dose = yield sample("dose", dist.Uniform(0, 1))
    yield sample("free", dist.Uniform(2, 3))
    yield sample("x", dist.Normal(a * a + dose * b, 0.3))
    yield sample("y", dist.StudentT(2, a - b, 0.5))


async def groups():
    mean = yield sample("mean", dist.Normal(0, 1))
    spread = yield sample("spread", dist.LogNormal(0, 0.4))
    for i in range(5):
        x = yield sample(("x", i), dist.Normal(mean, spread))
        yield sample(("high", i), dist.Flip(0.8 if x > 0 else 0.2))
    yield sample("many", dist.Normal(mean, 4.0), shape=140)


async def group_targets():
    mean = yield sample("mean", dist.Normal(0, 1))
    for i in range(6):
        effect = yield sample(("effect", i), dist.Normal(mean, 0.7))
        yield sample(("y", i), dist.Normal(effect, 0.5))


async def one_trial(slope):
    dose = yield sample("dose", dist.Uniform(0, 1))
    yield sample("x", dist.Normal(slope * dose, 0.5))
    yield sample("hit", dist.Flip(0.7 if slope > 0 else 0.3))


async def trials():
    slope = yield sample("slope", dist.Normal(0, 1))
    yield sample("pilot", dist.Normal(slope, 2))
    yield repeat("trial", one_trial, slope, count=range(2, 25))


async def series():
    level = yield sample("level", dist.Normal(0, 1))
    swing = yield sample("swing", dist.LogNormal(0, 0.3))
    yield sample("y", dist.Normal(level + swing * np.sin(np.arange(600) / 20), 2.0))


async def chain():
    state = 0.0
    for i in range(26):
        state = yield sample(("state", i), dist.Normal(0.8 * state, 0.6))
        yield sample(("sensor", i), dist.Normal(state, 0.5))


async def image():
    centre = yield sample("centre", dist.Normal(0, 0.4), shape=2)
    ticks = np.linspace(-1, 1, 14)
    distance = (ticks[:, None] - centre[0]) ** 2 + (ticks[None, :] - centre[1]) ** 2
    yield sample("pixels", dist.Normal(np.exp(-3 * distance), 0.5))


async def wide():
    z = yield sample("z", dist.Normal(0, 1))
    yield sample("block", dist.Normal(z * np.linspace(-1, 1, 300).reshape(10, 10, 3), 3.0))


def letters(text):
    return [text.count("a"), text.count("b"), len(text)]


def reports(rng):
    z = rng.normal()
    text = "a" * rng.poisson(np.exp(z / 2 + 1)) + "b" * rng.poisson(3)
    return {"z": z, "x": rng.normal(z, 1.5), "text": text}


async def curved():
    a = yield sample("a", dist.Normal(0, 1))
    b = yield sample("b", dist.Uniform(-2, 2))
    flag = yield sample("flag", dist.Flip(0.3))
    yield sample("x", dist.Normal(a * b, 1.0 if flag else 0.4))
    yield sample("y", dist.Normal(a + b, 0.5))


async def population():
    size = yield sample("size", dist.LogNormal(0, 0.5))
    shift = yield sample("shift", dist.Uniform(-2, 2))
    yield sample("x", dist.Normal(size + shift, 0.3))
    yield sample("y", dist.Normal(shift, 0.5))
