"""A drug's concentration in a population, and volatility, as a user would write them."""

import math

import numpy as np

import foerster_async as fa
from examples.benchmarks.real_plates_data import TARGETS, TYPICAL, concentration, study
from foerster_async import dist, repeat, result, sample


async def reading(level, dose, weight, sigma):
    time = yield fa.given("time")
    yield sample("conc", dist.Normal(concentration(np, level, dose, weight, time), sigma))


async def subject(mu, omega, sigma):
    weight = yield fa.given("weight")
    dose = yield fa.given("dose")
    level = yield sample("level", dist.Normal(mu, omega))
    yield repeat("reading", reading, level, dose, weight, sigma, count=range(1, 16))


async def theophylline():
    mu = yield sample("mu", dist.Normal(TYPICAL, 0.5))
    omega = yield sample("omega", dist.HalfNormal(0.5), shape=3)
    sigma = yield sample("sigma", dist.LogNormal(-0.4, 0.5))
    yield repeat("subject", subject, mu, omega, sigma, count=range(2, 201))


async def day(state, mu, phi, s):
    h = yield sample("h", dist.Normal(*state))
    yield sample("y", dist.Normal(0, math.exp(h / 2)))
    yield result((mu + phi * (h - mu), s * math.sqrt(1 - phi**2)))


async def volatility():
    mu = yield sample("mu", dist.Normal(0, 1))
    phi = yield sample("phi", dist.Uniform(0.7, 0.99))
    s = yield sample("s", dist.Uniform(0.1, 1.2))
    yield fa.scan("day", day, (mu, s), mu, phi, s, count=range(20, 2001))


async def task_of(model):
    design = {"design": study()} if model == "theophylline" else {}
    return await fa.compile(globals()[model], targets=list(TARGETS[model].values()), **design)
