"""Posteriors from few simulations that are all spent on one observation.

    python -m examples.benchmarks.focus boxes --simulations 1000 --results runs.jsonl
    python -m examples.benchmarks.focus solvers --simulations 200
    python -m examples.benchmarks.focus sbi --observations 3 --draws 2000
    python -m examples.benchmarks.focus implicit --simulations 50000 --posteriordb FOLDER
    python -m examples.benchmarks.focus coverage --simulations 500 --observations 200
    python -m examples.benchmarks.focus local --observations 100
    python -m examples.benchmarks.focus busy --simulations 1000

`boxes`, `solvers` and `sbi` give the C2ST of boosted trees and of sbi's random forest, where 0.5
is perfect. `sbi` runs its truncated NPE and sequential NLE on the black boxes. Seconds are of the
processor, and ours include the simulator's.
"""

import argparse
import itertools
import time
from pathlib import Path

import anyio
import numpy as np

import foerster_async as fa
from examples.benchmarks import focus_peers, focus_tasks, references
from examples.benchmarks.runs import Runs
from foerster_async import dist, sample


def forest_c2st(draws, reference):
    """sbi's judge: a random forest with its defaults. It is slow, so on the first of five folds."""
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import KFold

    points, labels = np.vstack([draws, reference]), np.arange(2 * len(draws)) < len(draws)
    taught, tested = next(KFold(5, shuffle=True, random_state=1).split(points))
    judge = RandomForestClassifier(random_state=1).fit(points[taught], labels[taught])
    return judge.score(points[tested], labels[tested])


async def focused(task, observed, simulations, draws, seed):
    """The posterior, and the seconds that training took."""
    began = time.process_time()
    fitted = await fa.train(task, observed=observed, simulations=simulations, seed=seed)
    seconds = round(time.process_time() - began, 1)
    return await fa.infer(fitted, observed, draws=draws, exact=False, seed=seed), seconds


async def accuracy(options, names, answer, **setting):
    """`answer(name, x)` gives draws and seconds."""
    runs, means, names = Runs(options.results), [], options.tasks or names
    setting |= {key: vars(options)[key] for key in ("kind", "simulations", "draws", "seed")}
    judges = {"trees": references.c2st, "forest": forest_c2st}
    numbers = range(options.first, options.observations + 1)
    for number, name in itertools.product(numbers, names):
        if not runs.select(task=name, observation=number, **setting):
            draws, seconds = await answer(name, references.observation(name, number))
            pair = draws, references.reference(name, number)[: options.draws]
            scores = {judge: round(judges[judge](*pair), 4) for judge in options.judges}
            runs.add({"task": name, "observation": number, **setting, "seconds": seconds, **scores})
    for name in names:
        own = [run for run in runs.select(task=name, **setting) if run["observation"] in numbers]
        keys = ["seconds", *options.judges]
        means.append((name, [np.mean([run[key] for run in own if key in run]) for key in keys]))
    for name, figures in [*means, ("mean", np.mean([figures for _, figures in means], 0))]:
        print(f"| {name} | {figures[0]:.1f} s |", *(f"{score:.3f} |" for score in figures[1:]))


async def our_accuracy(options, names, make):
    async def answer(name, x):
        sizes = options.simulations, options.draws
        posterior, seconds = await focused(await make(name), {"x": x}, *sizes, options.seed)
        for warning in posterior.warnings:
            print(f"{name}: {warning}")
        return posterior["theta"], seconds

    await accuracy(options, names, answer)


async def boxes(options):
    await our_accuracy(options, list(focus_tasks.PRIORS), focus_tasks.black_box)


async def solvers(options):
    await our_accuracy(options, ["sir", "lotka_volterra"], focus_tasks.with_solver)


async def sbi(options):
    job = {key: vars(options)[key] for key in ("simulations", "rounds", "draws", "seed")}
    for method in options.methods:

        async def answer(name, x, method=method):
            return await focus_peers.run(name, method=method, observed=x.tolist(), **job)

        print(method)
        names = list(focus_tasks.PRIORS)
        await accuracy(options, names, answer, method=method, rounds=options.rounds)


async def implicit(options):
    for simulator, (means, sds) in focus_tasks.IMPLICIT.items():
        if options.tasks and simulator.__name__ not in options.tasks:
            continue
        task, observed = await focus_tasks.implicit(simulator, options.posteriordb)
        posterior, seconds = await focused(task, observed, options.simulations, 4000, options.seed)
        draws = np.column_stack([np.log(c) if n == "tau" else c for n, c in posterior.items()])
        shifts, ratios = (draws.mean(0) - means) / sds, draws.std(0) / sds
        print(
            simulator.__name__,
            f"{seconds} s",
            shifts.round(2),
            ratios.round(2),
            *posterior.warnings,
        )


def smallest_mode(name, theta):
    """The share of the draws in the smallest of the modes that the simulator's symmetry makes."""
    sides = {"two_moons": theta.sum(1, keepdims=True), "slcp": theta[:, 2:4]}.get(
        name, theta[:, :0]
    )
    return np.bincount(
        (sides > 0) @ 2 ** np.arange(sides.shape[1]), None, 2 ** sides.shape[1]
    ).min()


async def coverage(options):
    runs, names = Runs(options.results), options.tasks or ["two_moons", "slcp", "sir"]
    tasks = {name: await focus_tasks.black_box(name) for name in names}
    setting = {key: vars(options)[key] for key in ("kind", "simulations", "seed")}
    for number, name in itertools.product(range(options.observations), names):
        if runs.select(task=name, observation=number, **setting):
            continue
        seed = 1000 * (options.seed + 1) + number
        truth = await fa.simulate(tasks[name], 1, seed=seed)
        observed = {"x": truth["x"][0]}
        draws = (await focused(tasks[name], observed, options.simulations, 1000, seed))[0]["theta"]
        found = {
            "ranks": (draws < truth["theta"]).mean(0).tolist(),
            "smallest_mode": smallest_mode(name, draws) / len(draws),
        }
        runs.add({"task": name, "observation": number, **setting, **found})
    for name in names:
        own = runs.select(task=name, **setting)
        inside = np.abs(np.array([run["ranks"] for run in own]) - 0.5) <= 0.45
        error = inside.mean(1).std() / len(own) ** 0.5
        print(
            f"{name}, {len(own)} observations: 90% intervals cover {inside.mean():.1%} ± "
            f"{error:.1%}, by parameter {inside.mean(0).round(2)}; the smallest mode ever has "
            f"{min(run['smallest_mode'] for run in own):.1%}"
        )


async def regression():
    x = yield sample("x", dist.Uniform(-2, 2), shape=20)
    line = yield sample("line", dist.Normal(0, 30), shape=2)
    yield sample("y", dist.Normal(line[0] + line[1] * x, 1))


async def local(options):
    """The posterior of a regression, in closed form, and spoiled only near one observation."""
    task = await fa.compile(regression, targets=["line"], known_inputs=["x"])
    x = np.linspace(-1, 2, 20)
    design = np.column_stack([np.ones(20), x])
    covariance = np.linalg.inv(design.T @ design + np.eye(2) / 30**2)
    sds, observed = np.sqrt(covariance.diagonal()), {"x": x, "y": 3 - 2 * x + np.cos(9 * x)}
    for error, shift, widening in ("exact", 0, 1), ("1 sd off", 1, 1), ("3 times too wide", 0, 3):

        def sampler(seen, draws, rng, shift=shift, widening=widening):
            mean, own = (covariance @ design.T @ each["y"] for each in (seen, observed))
            noise = rng.multivariate_normal([0, 0], covariance, draws)
            near = (np.abs(mean - own) < 5 * sds).all()
            return {"line": mean + (widening * noise + [shift * sds[0], 0] if near else noise)}

        checks = (
            fa.checks.local(observed, sampler=sampler, seed=s) for s in range(options.observations)
        )
        failed = [not (await check(task)).passed for check in checks]
        print(f"{error}: fails in {sum(failed)} of {len(failed)} runs")


async def busy(options, concurrency=50):
    async def simulator():
        theta = yield sample("theta", dist.Normal(0, 3), shape=2)
        await anyio.sleep(1)
        yield sample("x", focus_tasks.implicit_normal(theta, 0.3))

    task = await fa.compile(simulator, targets=["theta"])
    began, cpu = time.perf_counter(), time.process_time()
    runs = options.simulations
    await fa.train(task, observed={"x": [1.0, -1.0]}, simulations=runs, concurrency=concurrency)
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    print(f"Workers were busy for {runs / concurrency / seconds:.0%} of {seconds:.1f} s.")
    print(f"The processor worked for {cpu:.1f} s.")


if __name__ == "__main__":
    kinds = {each.__name__: each for each in (boxes, solvers, sbi, implicit, coverage, local, busy)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--simulations", type=int, default=1000)
    parser.add_argument("--first", type=int, default=1, help="the first observation")
    parser.add_argument("--observations", type=int, default=10, help="the last, or their number")
    parser.add_argument("--draws", type=int, default=references.DRAWS, help="for the judges")
    parser.add_argument(
        "--judges", nargs="+", choices=["trees", "forest"], default=["trees", "forest"]
    )
    parser.add_argument(
        "--methods", nargs="+", choices=focus_peers.METHODS, default=focus_peers.METHODS
    )
    parser.add_argument("--rounds", type=int, default=4, help="of sbi's methods")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--posteriordb", type=Path, help="its folder posterior_database")
    parser.add_argument("--results", type=Path, help="a file of runs, which are not run again")
    given = parser.parse_args()
    anyio.run(kinds[given.kind], given)
