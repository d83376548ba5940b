"""Groups, covariates and series: the time to compile, to resize, and to make rows."""

import dataclasses
import math
import time

import anyio
import numpy as np

import foerster_async as fa
from foerster_async import dist, given, repeat, result, sample, scan


async def reading(level, dose, sigma):
    time = yield given("time")
    yield sample("conc", dist.Normal(dose * math.exp(-level * time), sigma))


async def subject(mu, sigma):
    dose = yield given("dose")
    level = yield sample("level", dist.LogNormal(mu, 0.3))
    yield repeat("reading", reading, level, dose, sigma, count=range(1, 16))


async def population():
    mu = yield sample("mu", dist.Normal(-2, 0.5))
    sigma = yield sample("sigma", dist.HalfNormal(1))
    yield repeat("subject", subject, mu, sigma, count=range(2, 201))


async def line(beta):
    yield sample("y", dist.Normal((yield given("x")) @ beta, 1))


async def regression():
    beta = yield sample("beta", dist.Normal(0, 1), shape=25)
    yield repeat("line", line, beta, count=range(10, 5001))


async def level(mean, counts):
    mean = yield sample("mean", dist.Normal(mean, 1))
    if counts:
        yield repeat("member", level, mean, counts[1:], count=range(1, counts[0] + 1))


async def day(h, phi):
    h = yield sample("h", dist.Normal(phi * h, 0.3))
    yield sample("y", dist.Normal(0, math.exp(h / 2)))
    yield result(h)


async def volatility():
    phi = yield sample("phi", dist.Uniform(0.7, 0.99))
    yield scan("day", day, 0.0, phi, count=range(1, 2001))


def cases():
    rng = np.random.default_rng(0)
    subjects = [
        {"dose": rng.uniform(3, 6), "reading": {"time": np.sort(rng.exponential(6, 10))}}
        for _ in range(12)
    ]
    yield "200 x 15", population, {"design": {"subject": subjects}}
    yield "5,000 x 25", regression, {"design": {"line": {"x": rng.normal(size=(5000, 25))}}}
    yield "50 x 20 x 100", level, {"args": (0.0, (50, 20, 100))}
    yield "scan of 2,000", volatility, {}


async def timed(awaitable):
    began = time.process_time()
    value = await awaitable
    return value, time.process_time() - began


async def ms_a_row(task, rows):
    await fa.simulate(task, 1)
    return (await timed(fa.simulate(task, rows)))[1] / rows * 1000


async def main():
    await fa.compile(volatility)  # the first call imports SciPy
    print("Processor time. A small row has a tenth of the members in its outermost plate.")
    print(f"{'':16}{'compile s':>10}{'resize ms':>10}{'row ms':>9}{'small':>9}{'small, plain':>14}")
    for title, simulator, options in cases():
        task, compiling = await timed(fa.compile(simulator, **options))
        outermost, began = task.problem.plates[0], time.process_time()
        small = task.resized({outermost.name: outermost.most // 10})
        resizing = (time.process_time() - began) * 1000
        rows = max(2**22 // task.noise_width, 1)
        full, tenth = await ms_a_row(task, rows), await ms_a_row(small, 10 * rows)
        plain = await ms_a_row(dataclasses.replace(small, program=None), 2)
        print(f"{title:16}{compiling:10.2f}{resizing:10.2f}{full:9.3f}{tenth:9.3f}{plain:14.1f}")


if __name__ == "__main__":
    anyio.run(main)
