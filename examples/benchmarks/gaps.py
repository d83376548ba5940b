"""Complete data and random gaps, beside sbi's Simformer on the same 10,000 rows.

    taskset -c 1 python -m examples.benchmarks.gaps --results runs.jsonl

Simformer would train for hours, and each of its draws takes 500 passes. So it gets a limited time,
and both methods are judged on few draws. Complete data are scored by C2ST on observation 6. Gaps
have no reference posterior: they are scored by CRPS against the true parameters of fresh rows, as a
share of the prior's, with two draws for each row. Times are CPU seconds.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anyio
import numpy as np

import foerster_async as fa
from examples.benchmarks import peers, references
from examples.benchmarks.accuracy import black_box, flat_bank
from examples.benchmarks.runs import Runs

OBSERVATION, MASKS = 6, 10


def with_gaps(rows, rng):
    """Each value is missing with chance one half, in a few patterns that have both kinds."""
    missing = rng.random((100 * MASKS, rows.shape[1])) < 0.5
    missing = missing[missing.any(1) & ~missing.all(1)][:MASKS]
    return np.where(missing[np.arange(len(rows)) % MASKS], np.nan, rows)


def crps(first, second, truth):
    """Of each row and parameter, from two draws."""
    return (abs(first - truth) + abs(second - truth) - abs(first - second)) / 2


async def ours(task, observations):
    box, bank = await black_box(task, seed=0)
    began = time.process_time()
    fitted = await fa.train(box, simulations=bank)
    seconds = time.process_time() - began
    asked = {"x": observations.reshape(-1, *task.schema["x"].shape)}
    found = await fa.infer_many(fitted, asked, draws=1, seed=0, exact=False, nan="missing")
    return {"draws": np.array([each["theta"][0] for each in found]), "seconds": seconds}


async def measure(name, method, draws, seconds):
    task = await references.compiled(name)
    fresh = await fa.simulate(task, draws // 2, seed=1)
    gappy = with_gaps(fresh["x"].reshape(draws // 2, -1), np.random.default_rng(0))
    complete = np.tile(references.observation(name, OBSERVATION), (draws, 1))
    observations, bank = np.concatenate([complete, gappy, gappy]), await flat_bank(task, seed=0)
    if method == "ours":
        answer = await ours(task, observations)
    else:
        job = {"observations": observations, "seconds": seconds, "seed": 0}
        answer = peers.run(method, references.CACHE, **bank, **job)
    whole, first, second = np.split(answer.pop("draws"), [draws, draws + len(gappy)])
    low, high = peers.bounds(task.schema["theta"]).values()
    whole = whole[((low <= whole) & (whole <= high)).all(1)]  # sbi rejects the others
    prior = crps(*(np.roll(bank["theta"], shift, 0) for shift in range(3))).mean(0)
    shares = (crps(first.clip(low, high), second.clip(low, high), fresh["theta"]) / prior).mean(1)
    return answer | {
        "c2st": references.c2st(whole, references.reference(name, OBSERVATION)[: len(whole)]),
        "inside": len(whole) / draws,
        "crps": shares.mean(),
        "crps_error": shares.std() / np.sqrt(len(shares)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    tasks, methods = list(references.ALL_SIMULATORS), ["ours", "simformer"]
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--draws", type=int, default=1000, help="for each of the two scores")
    parser.add_argument("--seconds", type=float, default=150, help="of Simformer's training")
    parser.add_argument("--results", type=Path, help="a file of runs, which are not run again")
    options = parser.parse_args()
    runs = Runs(options.results)
    for name in options.tasks:
        for method in options.methods:
            if not runs.select(task=name, method=method):
                job = name, method, options.draws, options.seconds
                with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
                    scores = fresh.submit(anyio.run, measure, *job).result()
                runs.add({"task": name, "method": method} | scores)
