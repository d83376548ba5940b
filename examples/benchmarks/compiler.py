"""The compiler's speed: batched against row by row, cost per site, and growth with size."""

import dataclasses
import itertools
import time

import anyio
import numpy as np

import foerster_async as fa
from examples.benchmarks.tasks import TASKS, bernoulli_glm
from examples.benchmarks.timing import seconds
from examples.influenza import outbreak
from foerster_async import dist, sample


async def chain(sites):
    x = 0.0
    for i in range(sites):
        x = yield sample(("x", i), dist.Normal(0.8 * x, 0.6))


async def endless():
    for i in itertools.count():
        yield sample(("x", i), dist.Normal(0, 1))


async def per_row(task, rows):
    return await seconds(lambda: fa.simulate(task, rows), repeats=3) / rows * 1e6


def row_by_row(task):
    return dataclasses.replace(task, program=None)


async def main():
    print(f"{'':26}{'compile s':>10}{'batched us':>12}{'row us':>10}{'ratio':>8}  (target 50)")
    for simulator in [*TASKS, outbreak]:
        design = np.random.default_rng(0).normal(size=(100, 10))
        args = (design,) if simulator is bernoulli_glm else ()
        began = time.perf_counter()
        task = await fa.compile(simulator, args=args, hidden=TASKS.get(simulator, ()))
        compiling = time.perf_counter() - began
        batched, plain = await per_row(task, 32768), await per_row(row_by_row(task), 300)
        figures = f"{compiling:10.2f}{batched:12.2f}{plain:10.0f}{plain / batched:8.0f}"
        print(f"{simulator.__name__:26}{figures}")

    task = row_by_row(await fa.compile(chain, args=(100,)))
    print(f"\nRow by row, a site costs {await per_row(task, 1000) / 100:.1f} us (target 5)")
    small, large = [await seconds(lambda n=n: fa.compile(chain, args=(n,))) for n in (1000, 10_000)]
    print(f"1,000 sites compile in {small:.2f} s (target 2)")
    print(f"10,000 take {large / small:.1f} times that (target 12)")
    began = time.perf_counter()
    try:
        await fa.compile(endless)
    except fa.SimulatorError:
        print(f"An endless simulator is refused in {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    anyio.run(main)
