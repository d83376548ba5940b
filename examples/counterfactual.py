"""What would y have been, had z been 0?

Given x = 1 and y = 2.5, the answer has mean 1 and variance 3. Setting z to 0 in a fresh
simulation, which forgets what was seen, gives mean 0 and variance 5.
"""

import argparse

import anyio

import foerster_async as fa
from foerster_async import dist, sample


async def simulator():
    z = yield sample("z", dist.Normal(0, 1))
    x = yield sample("x", dist.Normal(z, 1))
    yield sample("y", dist.Normal(2 * x + z, 1))


async def another_run(z):
    x = yield sample("x", dist.Normal(z, 1))
    yield sample("y", dist.Normal(2 * x + z, 1))


# Each world, with the exact mean and variance of y in it.
WORLDS = {
    "as it was": ({}, 2.5, 0),
    "had z been 0": ({"z": fa.do(0.0)}, 1, 3),
    "had x been 1 higher": ({"x": fa.shift(1.0)}, 4.5, 0),
    "had x followed z": ({"x": fa.do(lambda values: values["z"])}, 1.5, 4 / 3),
    "had z been half as wide": ({"z": fa.replace(dist.Normal(0, 0.5))}, 1.75, 0.75),
}


async def main(updates):
    task = await fa.compile(simulator, targets=["z"], causal=True)
    fitted = await fa.train(task, budget=fa.Budget(updates=updates))
    posterior = await fa.infer(fitted, {"x": 1.0, "y": 2.5}, draws=20_000, seed=0)
    worlds = await fa.worlds(fitted, posterior, {name: w[0] for name, w in WORLDS.items()})
    again = await fa.predictive(posterior, lambda draw: another_run(draw["z"]), seed=0)

    rows = [(name, worlds[name]["y"], *exact) for name, (_, *exact) in WORLDS.items()]
    print(f"{'y':26}{'mean':>8}{'exact':>8}{'variance':>10}{'exact':>8}")
    for name, y, mean, variance in [*rows, ("in a new run, same z", again["y"], 1.5, 8)]:
        print(f"{name:26}{y.mean():8.3f}{mean:8.3f}{y.var():10.3f}{variance:8.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, help="train for fewer updates than the default")
    anyio.run(main, parser.parse_args().updates)
