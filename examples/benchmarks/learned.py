"""The network's own draws on groups and series, against exact answers.

    taskset -c 0 python -m examples.benchmarks.learned [MODEL ...]

Each model is trained with no settings, or for `--seconds`. Errors are the worst over a site's
elements: of a mean in posterior sds, and of an sd.
"""

import argparse
import time

import anyio
import numpy as np

import foerster_async as fa
from examples.benchmarks import real_plates_data as real
from examples.benchmarks.real_plates_models import task_of
from examples.benchmarks.timing import seconds
from foerster_async import deterministic, dist, repeat, sample

YEARS, TIMES = np.arange(1851, 1962), np.linspace(0, 1, 1024)


async def a_sum():
    z = yield sample("z", dist.Normal(0, 1), shape=128)
    yield sample("total", dist.Normal((yield deterministic("sum", z.sum())), 1))


async def equal_readings():
    t = yield sample("t", dist.Normal(10, 2))
    yield sample("y", dist.Normal(t, 2), shape=3)


async def trial(level):
    yield sample("y", dist.Normal(level, 1))


async def group():
    level = yield sample("level", dist.Normal(0, 1))
    yield repeat("trial", trial, level, count=range(1, 506))


async def change_point():
    year = yield sample("year", dist.Categorical(dict.fromkeys(YEARS.tolist(), 1 / len(YEARS))))
    rates = yield sample("rates", dist.Exponential(rate=1), shape=2)
    yield sample("counts", dist.Poisson(np.where(year >= YEARS, rates[0], rates[1])))


def chirp_at(frequency, phase):
    return 0.6 * np.sin(2 * np.pi * (frequency * TIMES + 10 * TIMES**2) + phase)


async def chirp():
    frequency = yield sample("frequency", dist.Uniform(20, 60))
    phase = yield sample("phase", dist.Uniform(0, 2 * np.pi))
    yield sample("y", dist.Normal(chirp_at(frequency, phase), 1))


async def cases(name):
    """A task, and its observations by name."""
    rng = np.random.default_rng(0)
    if name in real.TARGETS:
        own = {case: data() for case, (model, data) in real.CASES.items() if model == name}
        return await task_of(name), own
    gaps = {"trial": {"y": [0.3, 1.1] + [None] * 500}}
    simulator, options, observation = {
        "sum": (a_sum, {"targets": ["z"]}, {"total": 10.0}),
        "equal": (equal_readings, {"targets": ["t"]}, {"y": [7.0] * 3}),
        "group": (group, {"targets": ["level"]}, gaps),
        "hidden": (group, {"hidden": ["level"]}, gaps),
        "change": (
            change_point,
            {"targets": ["year", "rates"]},
            {"counts": rng.poisson(np.where(YEARS <= 1890, 3.1, 0.9))},
        ),
        "chirp": (chirp, {"targets": ["frequency", "phase"]}, {"y": rng.normal(chirp_at(51.7, 2))}),
    }[name]
    return await fa.compile(simulator, **options), {name: observation}


def quantities(name, posterior):
    if name == "sum":
        return {"sum": posterior["sum"], "z": posterior["z"]}
    if name in ("group", "hidden"):
        missing = posterior["trial", "y"][:, 2:]
        return {"their mean": missing.mean(1), "their sd": missing.std(1)}
    return {site: posterior[site] for site in posterior.problem.targets}


def errors(site, found, exact):
    if site == "year":
        shares = [(draws[:, None] == YEARS).mean(0) for draws in (found, exact)]
        return f"total variation {np.abs(shares[0] - shares[1]).sum() / 2:.2f}"
    shift, ratio = (found.mean(0) - exact.mean(0)) / exact.std(0), found.std(0) / exact.std(0)
    worst = np.ravel(ratio)[np.abs(np.log(ratio)).argmax()]
    return f"{np.abs(shift).max():.2f} sd, {worst - 1:+.0%}"


async def main(options):
    for name in options.models:
        task, observations = await cases(name)
        began = time.process_time()
        fitted = await fa.train(task, budget=fa.Budget(seconds=options.seconds))
        spent, receipt = time.process_time() - began, fitted.receipt
        print(f"{name}: {receipt.updates:,} updates in {spent:.0f} s", flush=True)
        for case, observed in observations.items():
            learned = await fa.infer(fitted, observed, draws=4000, exact=False, seed=0)
            exact = quantities(name, await fa.infer(task, observed, draws=4000, seed=0))
            found = quantities(name, learned)
            warm = await seconds(lambda f=fitted, o=observed: fa.infer(f, o, exact=False), 3)
            listed = "; ".join(f"{short(s)} {errors(s, found[s], exact[s])}" for s in found)
            print(f"  {case}, {1000 * warm:.1f} ms: {listed}", *learned.warnings, flush=True)


def short(site):
    return site if isinstance(site, str) else site[-1]


if __name__ == "__main__":
    names = ["sum", "equal", "group", "hidden", "change", "chirp", *real.TARGETS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--seconds", type=float)
    anyio.run(main, parser.parse_args())
