"""Models with groups, series and long arrays, whose exact answers judge the network's own draws."""

import math

import numpy as np

import foerster_async as fa
from foerster_async import deterministic, dist, repeat, result, sample

YEARS, TIMES = np.arange(1851, 1962), np.linspace(0, 1, 1024)
STEP = 0.1


async def a_sum():
    z = yield sample("z", dist.Normal(0, 1), shape=128)
    yield sample("total", dist.Normal((yield deterministic("sum", z.sum())), 1))


async def equal_readings():
    t = yield sample("t", dist.Normal(10, 2))
    yield sample("y", dist.Normal(t, 2), shape=3)


async def trial(level):
    yield sample("y", dist.Normal(level, 1))


async def group():
    level = yield sample("level", dist.Normal(0, 1))
    yield repeat("trial", trial, level, count=range(1, 506))


async def change_point():
    year = yield sample("year", dist.Categorical(dict.fromkeys(YEARS.tolist(), 1 / len(YEARS))))
    rates = yield sample("rates", dist.Exponential(rate=1), shape=2)
    yield sample("counts", dist.Poisson(np.where(year >= YEARS, rates[0], rates[1])))


def chirp_at(frequency, phase):
    return 0.6 * np.sin(2 * np.pi * (frequency * TIMES + 10 * TIMES**2) + phase)


async def chirp():
    frequency = yield sample("frequency", dist.Uniform(20, 60))
    phase = yield sample("phase", dist.Uniform(0, 2 * np.pi))
    yield sample("y", dist.Normal(chirp_at(frequency, phase), 1))


async def euler_step(x, drift, sigma):
    x = yield sample("x", dist.Normal(x + STEP * drift(x), sigma * math.sqrt(STEP)))
    yield result(x)


async def linear_sde():
    pull = yield sample("pull", dist.Uniform(0.1, 3))
    level = yield sample("level", dist.Normal(0, 1))
    sigma = yield sample("sigma", dist.LogNormal(-0.5, 0.5))
    yield fa.scan(
        "step", euler_step, 0.0, lambda x: pull * (level - x), sigma, count=range(1, 1001)
    )


async def double_well():
    push = yield sample("push", dist.Uniform(0, 2))
    wall = yield sample("wall", dist.Uniform(0.2, 1))
    sigma = yield sample("sigma", dist.Uniform(0.3, 1))
    yield fa.scan(
        "step", euler_step, 0.5, lambda x: push * x - wall * x**3, sigma, count=range(1, 1001)
    )


async def patient(intercept, slopes, sigma):
    x = yield fa.given("x")
    yield sample("y", dist.Normal(intercept + x @ slopes, sigma))


async def regression():
    intercept = yield sample("intercept", dist.Normal(0, 100))
    slopes = yield sample("slopes", dist.Normal(0, 1), shape=10)
    sigma = yield sample("sigma", dist.LogNormal(3.5, 0.5))
    yield repeat("patient", patient, intercept, slopes, sigma, count=range(10, 5001))


REGRESSION = {
    "intercept": lambda rng: rng.normal(0, 100),
    "slopes": lambda rng: rng.normal(0, 1, 10),
    "sigma": lambda rng: rng.lognormal(3.5, 0.5),
}
"""The same priors, to draw truths without the library."""


def covariates():
    """Ten unscaled measurements of 442 patients with diabetes (Efron and others, 2004)."""
    from sklearn.datasets import load_diabetes

    return load_diabetes(scaled=False).data


async def pupil(level, sigma):
    yield sample("score", dist.Normal(level, sigma))


async def school_class(school, spread, sigma):
    level = yield sample("level", dist.Normal(school, spread))
    yield repeat("pupil", pupil, level, sigma, count=range(1, 13))


async def school(mean, spreads, sigma):
    level = yield sample("level", dist.Normal(mean, spreads[0]))
    yield repeat("class", school_class, level, spreads[1], sigma, count=range(1, 7))


async def three_levels():
    mean = yield sample("mean", dist.Normal(0, 1))
    spreads = yield sample("spreads", dist.HalfNormal(1), shape=2)
    sigma = yield sample("sigma", dist.LogNormal(0, 0.4))
    yield repeat("school", school, mean, spreads, sigma, count=range(2, 21))
