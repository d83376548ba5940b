"""Counterfactuals: the time for ten worlds of a chain and for long series, and a Gaussian mean."""

import argparse
import functools
import time

import anyio

import foerster_async as fa
from examples import counterfactual
from examples.benchmarks.timing import heartbeat, percentile, seconds
from foerster_async import dist, sample

STEPS, DRAWS = 32, 10_000


async def chain(steps, state=0.0):
    for i in range(steps):
        state = yield sample(("state", i), dist.Normal(0.8 * state, 0.6))
        yield sample(("sensor", i), dist.Normal(state, 0.5))


# Each starts early, so that almost the whole chain is replayed.
TEN_WORLDS = {
    **{f"do {value}": {("state", 0): fa.do(value)} for value in (-2.0, -1.0, 0.0, 1.0, 2.0)},
    "shift one": {("state", 1): fa.shift(1.0)},
    "shift all": {"state": fa.shift(0.1)},
    "replace one": {("state", 0): fa.replace(dist.Laplace(0, 1))},
    "replace all": {"sensor": fa.replace(dist.Normal(0, 1))},
    "policy": {("state", 1): fa.do(lambda v: -1.0 if v["sensor", 0] > 0 else 1.0)},
}


async def speed():
    task = await fa.compile(chain, args=(STEPS,), targets=["state"], causal=True)
    fitted = await fa.train(task, budget=fa.Budget(updates=50))  # its accuracy plays no part
    sensors = (await fa.simulate(task, 1, seed=0))["sensor"][0]
    posterior = await fa.infer(fitted, {"sensor": sensors}, draws=DRAWS, seed=0, exact=False)

    began = time.process_time()
    first = await seconds(lambda: fa.worlds(fitted, posterior, TEN_WORLDS))
    used = time.process_time() - began
    print(f"Ten worlds of {DRAWS:,} draws: {first:.3f} s, {used:.3f} s of CPU (target 0.5 s)")
    async with heartbeat() as lateness:
        await fa.worlds(fitted, posterior, TEN_WORLDS)
    print(f"  loop lag meanwhile, 99th percentile: {percentile(lateness, 99):.1f} ms")
    abducting = await seconds(lambda: fa.abduct(fitted, posterior), 3)
    print(f"  abduction alone: {abducting:.3f} s")
    ahead = await seconds(lambda: fa.predictive(posterior, lambda d: chain(8, d["state"][-1])), 3)
    print(f"  predicting 8 more steps: {ahead:.3f} s")


async def day(level, keep):
    level = yield sample("level", dist.Normal(keep * level, 1))
    yield fa.result(level)


async def series():
    keep = yield sample("keep", dist.Uniform(0, 1))
    yield fa.scan("day", day, 0.0, keep, count=range(1, 2001))


async def long_series():
    task = await fa.compile(series, targets=["keep"], causal=True)
    for days in 200, 2000:
        levels = (await fa.simulate(task.resized({"day": days}), 1, seed=0))["day", "level"][0]
        posterior = await fa.infer(task, {"day": {"level": levels}}, seed=0)
        later = {"raised": {"level": fa.shift(1.0, at={"day": slice(days // 2, None)})}}
        world = await seconds(functools.partial(fa.worlds, task, posterior, later), 3)
        forecast = await seconds(functools.partial(fa.predictive, posterior, ahead=30), 3)
        print(f"1,000 draws of {days:,} days: a world {world:.3f} s, a forecast {forecast:.3f} s")


async def accuracy(updates):
    task = await fa.compile(counterfactual.simulator, targets=["z"], causal=True)
    for backend in fa.backends.GSDM(), fa.backends.Flow():
        fitted = await fa.train(task, backend, simulations=4096, budget=fa.Budget(updates=updates))
        posterior = await fa.infer(fitted, {"x": 1.0, "y": 2.5}, draws=40_000, seed=0, exact=False)
        y = (await fa.worlds(fitted, posterior, {0: {"z": fa.do(0.0)}}))[0]["y"]
        print(
            f"{type(backend).__name__}, 4,096 simulations: counterfactual mean {y.mean():.3f} "
            f"(target 1 ± 0.05; Foerster 0.929), variance {y.var():.3f} (exact 3)"
        )


async def main(updates):
    await speed()
    await long_series()
    await accuracy(updates)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, help="train for fewer updates than the default")
    anyio.run(main, parser.parse_args().updates)
