"""A long series, an image and many parameters, beside sbi's NPE on the same 4,000 rows.

    taskset -c 1 python -m examples.benchmarks.large

The number of passes over long data was tuned on these models. NPE reads the series and the image
through sbi's `CNNEmbedding`. There is no reference posterior, so draws are scored against the true
parameters of 500 fresh rows: by CRPS as a share of the prior's (lower is better), and
by 90% coverage.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anyio
import numpy as np

import foerster_async as fa
from examples.benchmarks import peers, references
from examples.benchmarks.runs import Runs
from examples.benchmarks.timing import peak_megabytes, seconds
from foerster_async import dist, sample

TESTED, DRAWS = 500, 200
TIMES = np.linspace(0, 10, 1000)
ROWS, COLUMNS = np.meshgrid(*[np.linspace(-1, 1, 32)] * 2, indexing="ij")
BLUR = np.exp(-0.5 * np.subtract.outer(range(100), range(100)) ** 2) / 2


async def series():
    """A ringing sensor: its amplitude, frequency, damping and noise."""
    theta = yield sample(
        "theta", dist.Uniform(np.array([0.5, 1, 0.05, 0.2]), np.array([2, 6, 0.5, 1]))
    )
    signal = theta[0] * np.exp(-theta[2] * TIMES) * np.sin(theta[1] * TIMES)
    yield sample("x", dist.Normal(signal, theta[3]))


async def image():
    """A star over a faint sky: its place, width and brightness."""
    theta = yield sample(
        "theta", dist.Uniform(np.array([-0.7, -0.7, 0.1, 2]), np.array([0.7, 0.7, 0.4, 10]))
    )
    distance = (ROWS - theta[0]) ** 2 + (COLUMNS - theta[1]) ** 2
    yield sample("x", dist.Poisson(1 + theta[3] * np.exp(-0.5 * distance / theta[2] ** 2)))


async def parameters():
    """A profile, seen blurred through a detector that saturates."""
    theta = yield sample("theta", dist.Normal(0, 1), shape=100)
    yield sample("x", dist.Normal(np.tanh(BLUR @ theta), 0.2))


MODELS = {model.__name__: model for model in (series, image, parameters)}


def crps(draws, truth):
    """Of each parameter, from (rows, draws, parameters) and (rows, parameters)."""
    spread = np.abs(draws - np.roll(draws, 1, 1)).mean((0, 1))
    return np.abs(draws - truth[:, None]).mean((0, 1)) - spread / 2


async def ours(task, bank, observations):
    began = time.perf_counter()
    fitted = await fa.train(task, simulations=bank)
    spent = time.perf_counter() - began
    posteriors = await fa.infer_many(fitted, {"x": observations}, draws=DRAWS, seed=0, exact=False)
    return {
        "draws": np.array([posterior["theta"] for posterior in posteriors]),
        "seconds": spent,
        "ms": 1000
        * await seconds(lambda: fa.infer(fitted, {"x": observations[0]}, exact=False), 5),
        "megabytes": peak_megabytes(),
    }


async def measure(name, method, simulations):
    task = await fa.compile(MODELS[name], targets=["theta"])
    bank, test = (
        await fa.simulate(task, simulations, seed=0),
        await fa.simulate(task, TESTED, seed=1),
    )
    if method == "ours":
        answer = await ours(task, bank, test["x"])
    else:
        answer = peers.run(
            method,
            references.CACHE,
            **{site: bank[site] for site in ("theta", "x")},
            **peers.bounds(task.schema["theta"]),
            observations=test["x"],
            draws=DRAWS,
            seed=0,
            convolve=name != "parameters",
        )
    draws, truth = answer.pop("draws"), test["theta"]
    low, high = np.quantile(draws, [0.05, 0.95], 1)
    prior = crps(np.broadcast_to(bank["theta"][:DRAWS], draws.shape), truth)
    answer |= {
        "crps": np.mean(crps(draws, truth) / prior),
        "coverage": np.mean((low < truth) & (truth < high)),
    }
    return {key: round(float(value), 3) for key, value in answer.items() if key != "version"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--methods", nargs="+", choices=["ours", "npe"], default=["ours", "npe"])
    parser.add_argument("--simulations", type=int, default=4000)
    parser.add_argument("--results", type=Path, help="a file of runs, which are not run again")
    options = parser.parse_args()
    runs = Runs(options.results)
    for name in options.models:
        for method in options.methods:
            cell = {"name": name, "method": method, "simulations": options.simulations}
            if not runs.select(**cell):
                with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
                    runs.add(cell | fresh.submit(anyio.run, measure, *cell.values()).result())
