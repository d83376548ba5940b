"""Training seconds and C2ST on the ten tasks of Lueckmann and others (2021), beside the peers.

    taskset -c 1 python -m examples.benchmarks.accuracy --results runs.jsonl

Each run has a fresh process, so its seconds include tracing and compilation. C2ST is the accuracy
of a classifier at telling a method's draws from the reference draws: 0.5 is perfect.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anyio
import numpy as np

import foerster_async as fa
from examples.benchmarks import comparison, peers, references
from examples.benchmarks.references import ALL_SIMULATORS, DRAWS, VARIANTS
from examples.benchmarks.runs import Runs
from examples.benchmarks.timing import peak_megabytes, seconds

SIMULATIONS = 10_000
METHODS = list(comparison.TITLES)


async def flat_bank(task, seed):
    rows = await fa.simulate(task, SIMULATIONS, seed=seed)
    return {site: rows[site].reshape(SIMULATIONS, -1) for site in ("theta", "x")}


async def black_box(task, seed):
    """A task that knows only the supports, and the peers' rows as its bank."""
    rows = await fa.simulate(task, SIMULATIONS, seed=seed)
    schema = {site: task.schema[site].support for site in ("theta", "x")}
    box = fa.boundary(None, id="black box", schema=schema, targets=["theta"])
    return box, fa.Bank.from_columns(box, {site: rows[site] for site in schema})


async def theirs(name, method, observations, seed):
    task = await references.compiled(name)
    return peers.run(
        method,
        references.CACHE,
        **await flat_bank(task, seed),
        **peers.bounds(task.schema["theta"]),
        observations=observations,
        draws=DRAWS,
        seed=seed,
    )


async def ours(name, method, observations, seed, budget):
    task, simulations = await references.compiled(name), None
    if method == "simulator":
        simulations = SIMULATIONS
    elif method == "black-box":
        task, simulations = await black_box(task, seed)
    began = time.perf_counter()
    fitted = await fa.train(
        task, simulations=simulations, budget=fa.Budget(seconds=budget), seed=seed
    )
    spent = time.perf_counter() - began

    asked = [{"x": x.reshape(task.schema["x"].shape)} for x in observations]
    posteriors = await fa.infer_many(fitted, asked, draws=DRAWS, seed=seed, exact=False)
    megabytes = peak_megabytes()
    latencies = [
        await seconds(lambda x=x: fa.infer(fitted, x, draws=1000, exact=False)) for x in asked * 3
    ]
    thousand = await seconds(
        lambda: fa.infer_many(fitted, (asked * 1000)[:1000], draws=1000, exact=False)
    )
    return {
        "draws": np.array([posterior["theta"] for posterior in posteriors]),
        "seconds": spent,
        "ms": 1000 * np.median(latencies),
        "millions_a_second": 1 / thousand,
        "megabytes": megabytes,
    }


def budget_of(name, method, runs):
    """A stream has its stated seconds, and a run from the simulator has as many as NPE took."""
    if method in comparison.STREAMS:
        return float(method.removeprefix("stream-"))
    npe = runs.select(task=name, method="npe")
    return npe[0]["seconds"] if npe and method == "simulator" else None


def one_run(name, method, runs, options):
    numbers = range(1, options.observations + 1)
    observations = np.array([references.observation(name, number) for number in numbers])
    job = name, method, observations, options.seed
    if method in peers.LIBRARIES:
        answer = anyio.run(theirs, *job)
    else:
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
            answer = fresh.submit(anyio.run, ours, *job, budget_of(name, method, runs)).result()
    pairs = [
        (draws, references.reference(name, number))
        for draws, number in zip(answer.pop("draws"), numbers, strict=True)
    ]
    scores = {"c2st": [round(references.c2st(*pair), 4) for pair in pairs]}
    if method == ("black-box" if name in VARIANTS else "simulator") and options.published:
        judged = pairs[: options.published]
        scores["published_c2st"] = [round(references.published_c2st(*pair), 4) for pair in judged]
    figures = {key: value if key == "version" else round(value, 2) for key, value in answer.items()}
    return {"task": name, "method": method, "seed": options.seed} | figures | scores


def main(options):
    runs = Runs(options.results)
    for name in options.tasks:
        for method in options.methods:
            if not runs.select(task=name, method=method, seed=options.seed):
                runs.add(one_run(name, method, runs, options))
    comparison.print_tables(runs.select(seed=options.seed))
    if options.picture:
        comparison.draw(runs.select(seed=options.seed), options.picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", choices=ALL_SIMULATORS, default=list(ALL_SIMULATORS))
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--observations", type=int, choices=range(1, 11), default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--published", type=int, default=10, help="observations for the paper's slow classifier"
    )
    parser.add_argument("--results", type=Path, help="a file of runs, which are not run again")
    parser.add_argument("--picture", help="where to draw accuracy against time")
    main(parser.parse_args())
