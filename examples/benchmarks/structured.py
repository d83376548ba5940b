"""GSDM with its defaults on structured models, beside Foerster's published figures.

    python -m examples.benchmarks.structured [CASE ...] [--seeds N] [--backend Flow]

Each run has a fresh process, so its time includes tracing and compilation. Figures are medians over
the seeds, and seconds are CPU seconds: pin the command to one core to read them as elapsed time.
"""

import argparse
import functools
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anyio
import numpy as np
from scipy import stats

import foerster_async as fa
from examples import gaussian, interventions, state_space
from examples.benchmarks.runs import Runs
from examples.state_space import SENSOR_SD, STEP_SD, TRAJECTORIES
from foerster_async import dist, sample

SIDE, PULL = 16, 0.48
GROUPS, UNITS = 16, 8
CURVED_STEP_SD, CURVED_SENSOR_SD, CURVED_FREEDOM = 0.5, 0.6, 4


async def lattice():
    states = {}
    for i, j in np.ndindex(SIDE, SIDE):
        mean = PULL * (states.get((i - 1, j), 0) + states.get((i, j - 1), 0))
        states[i, j] = yield sample(("state", i, j), dist.Normal(mean, STEP_SD))
        yield sample(("sensor", i, j), dist.Normal(states[i, j], SENSOR_SD))


async def hierarchy():
    top = yield sample(("state", "top"), dist.Normal(0, STEP_SD))
    for g in range(GROUPS):
        group = yield sample(("state", "group", g), dist.Normal(top, STEP_SD))
        for i in range(UNITS):
            unit = yield sample(("state", "unit", g, i), dist.Normal(group, STEP_SD))
            yield sample(("sensor", "unit", g, i), dist.Normal(unit, SENSOR_SD))


def drift(state):
    return 0.5 * state + 0.84 * np.tanh(1.5 * state)


def reading(state):
    return state + 0.4 * state**2


async def curved(steps):
    """Two wells, seen through a sensor that folds them together and has heavy-tailed noise."""
    mean = 0.0
    for i in range(steps):
        state = yield sample(("state", i), dist.Normal(mean, CURVED_STEP_SD))
        yield sample(("sensor", i), dist.StudentT(CURVED_FREEDOM, reading(state), CURVED_SENSOR_SD))
        mean = drift(state)


def smoothed(readings):
    """The curved chain's posterior means and variances, by quadrature. NaN is a gap."""
    grid = np.linspace(-6, 6, 241)
    moves = stats.norm(drift(grid)[:, None], CURVED_STEP_SD).pdf(grid)
    sensor = stats.t(CURVED_FREEDOM, reading(grid), CURVED_SENSOR_SD)
    fits = np.nan_to_num(sensor.pdf(readings.T[..., None]), nan=1)
    forward, backward = [stats.norm(0, CURVED_STEP_SD).pdf(grid) * fits[0]], [np.ones_like(fits[0])]
    for later, earlier in zip(fits[1:], fits[:0:-1], strict=True):
        forward.append(later * (forward[-1] @ moves) / forward[-1].sum(1, keepdims=True))
        backward.append((earlier * backward[-1]) @ moves.T / backward[-1].sum(1, keepdims=True))
    weights = (np.array(forward) * backward[::-1]).swapaxes(0, 1)
    weights /= weights.sum(-1, keepdims=True)
    return weights @ grid, weights @ grid**2 - (weights @ grid) ** 2


async def timed_fit(simulator, args, backend, seed):
    began, marks = time.process_time(), []

    def mark(progress):
        if progress.phase == "train":
            marks.append((progress.done, time.process_time()))

    fitted = await state_space.fit(simulator, args, backend, seed=seed, on_progress=mark)
    updates, seconds = np.subtract(marks[-1], marks[0])
    return fitted, {
        "seconds": time.process_time() - began,
        "ms an update": 1e3 * seconds / updates,
        "step kept": fitted.receipt.selected_step,
    }


def labelled(label, figures):
    return {f"{label}: {name}": value for name, value in figures.items()}


async def gaussian_case(backend, seed):
    fitted = await gaussian.fit(backend, seed=seed)
    figures = {"seconds": time.process_time()}
    for observed, (mean, variance), _ in gaussian.QUERIES:
        found = await gaussian.moments(fitted, observed, seed)
        figures |= labelled(f"given {' and '.join(observed)}", moment_errors(found, mean, variance))
    return figures


def moment_errors(found, mean, variance):
    return {"mean error": abs(found[0] - mean), "variance error": abs(found[1] / variance - 1)}


async def interventions_case(backend, seed):
    fitted = await interventions.fit(backend, seed=seed)
    seconds = time.process_time()
    errors = await interventions.probabilities(fitted, seed) - interventions.EXACT
    return {"seconds": seconds, "worst probability error": np.abs(errors).max()}


async def linear_case(simulator, args, covariance, patterns, draws, backend, seed):
    fitted, figures = await timed_fit(simulator, args, backend, seed)
    for spacing, seen in patterns.items():
        found = await state_space.compare(fitted, covariance(), seen, draws, seed)
        figures |= labelled(f"1 sensor in {spacing}", found)
    return figures


def chain_case(variables, draws, correlation=0.8, spacings=(1, 2)):
    args = variables // 2, correlation
    covariance = functools.partial(state_space.chain_covariance, *args)
    patterns = {spacing: np.arange(0, args[0], spacing) for spacing in spacings}
    return functools.partial(linear_case, state_space.chain, args, covariance, patterns, draws)


def lattice_covariance():
    same, before = np.eye(SIDE), np.eye(SIDE, k=-1)
    return state_space.covariance_of(PULL * (np.kron(same, before) + np.kron(before, same)))


def hierarchy_covariance():
    places = np.arange(GROUPS * (UNITS + 1))
    within = places % (UNITS + 1)
    weights = np.zeros((len(places) + 1, len(places) + 1))
    weights[places + 1, np.where(within, places - within + 1, 0)] = 1
    return state_space.covariance_of(weights)


async def answer_seconds(fitted, readings, seed):
    """The median time that one observation takes."""
    marks = [time.process_time()]
    for one in readings:
        await fa.infer(fitted, {"sensor": one}, draws=1000, nan="missing", seed=seed, exact=False)
        marks.append(time.process_time())
    return np.median(np.diff(marks))


async def curved_case(steps, backend, seed, draws=256):
    fitted, figures = await timed_fit(curved, (steps,), backend, seed)
    readings = (await fa.simulate(fitted.task, TRAJECTORIES, seed=seed))["sensor"]
    began = time.process_time()
    await fa.prepare(fitted, draws=1)
    figures["seconds to prepare"] = time.process_time() - began
    for spacing in 1, 4:
        seen = np.where(np.arange(steps) % spacing, np.nan, readings)
        mean, variance = smoothed(seen)
        began = time.process_time()
        found = await fa.infer_many(
            fitted, {"sensor": seen}, draws=draws, nan="missing", seed=seed, exact=False
        )
        drawn = np.array([posterior["state"] for posterior in found])
        figures |= labelled(
            f"1 sensor in {spacing}",
            {
                "error in sds": np.sqrt(np.mean((drawn.mean(1) - mean) ** 2 / variance)),
                "variance ratio": np.mean(drawn.var(1, ddof=1) / variance),
                "ms a draw": 1000 * (time.process_time() - began) / (TRAJECTORIES * draws),
                "ms for 1,000 draws": 1000 * await answer_seconds(fitted, seen[:5], seed),
            },
        )
    return figures


FIRST_UNITS = 2 + np.arange(GROUPS) * (UNITS + 1)
CASES = {
    "gaussian": gaussian_case,
    "interventions": interventions_case,
    **{f"chain-{variables}": chain_case(variables, 4096) for variables in (4, 16, 64, 1024)},
    "slow-chain": chain_case(64, 1024, 0.95, [8]),
    "lattice": functools.partial(
        linear_case, lattice, (), lattice_covariance, {8: np.arange(0, SIDE**2, 8)}, 256
    ),
    "hierarchy": functools.partial(
        linear_case, hierarchy, (), hierarchy_covariance, {8: FIRST_UNITS}, 256
    ),
    **{f"curved-{2 * steps}": functools.partial(curved_case, steps) for steps in (4, 8, 32)},
    "curved-1024": functools.partial(curved_case, 512, draws=32),
}


def published():
    """Foerster's figures, by case and by the name of ours."""
    worst = np.abs(interventions.FOERSTER - interventions.EXACT).max()
    figures = {"gaussian": {}, "interventions": {"worst probability error": worst}}
    for observed, exact, theirs in gaussian.QUERIES:
        figures["gaussian"] |= labelled(
            f"given {' and '.join(observed)}", moment_errors(theirs, *exact)
        )
    for (variables, spacing), (rmse, ratio) in state_space.FOERSTER.items():
        theirs = labelled(f"1 sensor in {spacing}", {"rmse at 128": rmse, "variance ratio": ratio})
        figures.setdefault(f"chain-{variables}", {}).update(theirs)
    return figures


def run(case, backend, seed):
    figures = anyio.run(CASES[case], getattr(fa.backends, backend)(), seed)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return figures | {"peak GB": peak / (1e9 if sys.platform == "darwin" else 1e6)}


def main(cases, backend, seeds, results=None):
    medians, kept = {}, Runs(results)
    for case in cases:
        cells = [{"case": case, "backend": backend, "seed": seed} for seed in range(seeds)]
        for cell in cells:
            if not kept.select(**cell):
                with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
                    figures = pool.submit(run, **cell).result()
                kept.add(cell | {"figures": {k: round(float(v), 4) for k, v in figures.items()}})
        runs = [kept.select(**cell)[0]["figures"] for cell in cells]
        medians[case] = {name: np.median([one[name] for one in runs]) for name in runs[0]}
        print(f"\n{case:42}{backend:>9}{'Foerster':>10}   each seed")
        for name, median in medians[case].items():
            theirs = published().get(case, {}).get(name)
            beside = "" if theirs is None else f"{theirs:.3f}"
            each = " ".join(f"{one[name]:.3f}" for one in runs)
            print(f"  {name:40}{median:9.3f}{beside:>10}   {each}", flush=True)
    if {"chain-64", "chain-1024"} <= medians.keys():
        print("\nGrowth from 64 to 1,024 variables")
        for name in "ms an update", "1 sensor in 1: ms a draw":
            print(f"  {name:40}{medians['chain-1024'][name] / medians['chain-64'][name]:9.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--backend", choices=("GSDM", "Flow"), default="GSDM")
    parser.add_argument("--results", type=Path, help="a file of runs, which are not run again")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    main(options.cases or list(CASES), options.backend, options.seeds, options.results)
