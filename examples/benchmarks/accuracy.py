"""Training seconds and C2ST on the eight tasks of Lueckmann and others (2021).

    python examples/benchmarks/accuracy.py                  # 10,000 simulations, default training
    python examples/benchmarks/accuracy.py --black-box      # the same rows, and only the supports
    python examples/benchmarks/accuracy.py --stream --seconds 120

Each task trains in a fresh process, so its seconds include tracing and compilation. C2ST is the
accuracy of a classifier at telling our draws from the reference draws: 0.5 is perfect.
The observations and references are in the sbibm wheel (MIT), which is fetched on first use.
"""

import argparse
import bz2
import io
import multiprocessing
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anyio
import numpy as np

import foerster_async as fa
from examples.benchmarks.tasks import TASKS

SIMULATORS = {simulator.__name__: simulator for simulator in TASKS}
DRAWS = 10_000


def fetch(folder):
    """The wheel's path. Its dependencies are stale, so it is read and never installed."""
    if not any(folder.glob("sbibm-1.1.0*.whl")):
        download = ["download", "--quiet", "--no-deps", "--dest", str(folder), "sbibm==1.1.0"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    return next(folder.glob("sbibm-1.1.0*.whl"))


def read(wheel, name, path):
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(f"sbibm/tasks/{name}/files/{path}")


def table(data):
    return np.loadtxt(io.BytesIO(data), delimiter=",", skiprows=1)


def c2st(draws, reference):
    """Boosted trees, in five folds, on the coordinates and the reference's principal axes."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.model_selection import StratifiedKFold, cross_val_score

    points = (np.concatenate([draws, reference]) - reference.mean(0)) / reference.std(0)
    _, axes = np.linalg.eigh(np.corrcoef(reference.T))
    labels = np.arange(len(points)) < len(draws)
    judge = HistGradientBoostingClassifier(random_state=0)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_score(judge, np.hstack([points, points @ axes]), labels, cv=folds).mean()


async def problem(name, wheel, options):
    """The task, and what `train` gets as `simulations`."""
    simulator, args = SIMULATORS[name], ()
    if name == "bernoulli_glm":
        design = np.frombuffer(read(wheel, name, "design_matrix.pt")[-4000:], "<f4")
        args = (design.reshape(100, 10).astype(float),)
    task = await fa.compile(simulator, args=args, targets=["theta"], hidden=TASKS[simulator])
    if not options.black_box:
        return task, None if options.stream else options.simulations
    rows = await fa.simulate(task, options.simulations, seed=options.seed)
    schema = {site: task.schema[site].support for site in ("theta", "x")}
    opaque = fa.boundary(None, id=name, schema=schema, targets=["theta"])
    return opaque, fa.Bank.from_columns(opaque, {site: rows[site] for site in schema})


async def measure(name, wheel, options):
    """Seconds of training, updates, milliseconds for 1,000 draws, and the mean C2ST."""
    task, simulations = await problem(name, wheel, options)
    budget = fa.Budget(seconds=options.seconds)
    began = time.perf_counter()
    fitted = await fa.train(task, simulations=simulations, budget=budget, seed=options.seed)
    seconds = time.perf_counter() - began

    scores, latencies = [], []
    for number in range(1, options.observations + 1):
        folder = f"num_observation_{number}"
        observed = {"x": table(read(wheel, name, f"{folder}/observation.csv"))}
        observed["x"] = observed["x"].reshape(task.schema["x"].shape)
        packed = read(wheel, name, f"{folder}/reference_posterior_samples.csv.bz2")
        posterior = await fa.infer(fitted, observed, draws=DRAWS, seed=number)
        began = time.perf_counter()
        await fa.infer(fitted, observed, draws=1000)
        latencies.append(time.perf_counter() - began)
        scores.append(c2st(posterior["theta"], table(bz2.decompress(packed))))
    return seconds, fitted.receipt.updates, 1000 * np.median(latencies), np.mean(scores)


def main(options):
    wheel, results = fetch(options.cache), []
    print(f"{'task':<24} {'seconds':>8} {'updates':>8} {'ms/1000':>8} {'C2ST':>6}")
    for name in options.tasks:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            results.append(fresh.submit(anyio.run, measure, name, wheel, options).result())
        print("{:<24} {:8.1f} {:8d} {:8.1f} {:6.3f}".format(name, *results[-1]), flush=True)
    seconds, _, _, scores = np.transpose(results)
    print(f"{'total, mean':<24} {seconds.sum():8.1f} {'':17} {scores.mean():6.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", choices=SIMULATORS, default=list(SIMULATORS))
    parser.add_argument("--simulations", type=int, default=10_000)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--stream", action="store_true", help="train on fresh simulations")
    source.add_argument("--black-box", action="store_true", help="hide the simulator")
    parser.add_argument("--seconds", type=float, help="the training budget of each task")
    parser.add_argument("--observations", type=int, choices=range(1, 11), default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "sbibm-wheel")
    main(parser.parse_args())
