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
from examples.benchmarks import learned_models as models
from examples.benchmarks import real_plates_data as real
from examples.benchmarks.learned_models import YEARS
from examples.benchmarks.real_plates_models import task_of
from examples.benchmarks.references import c2st
from examples.benchmarks.timing import seconds

DIFFUSIONS = {
    "linear_sde": ["pull", "level", "sigma"],
    "double_well": ["push", "wall", "sigma"],
}


async def cases(name):
    """A task, and its observations by name."""
    rng = np.random.default_rng(0)
    if name in real.TARGETS:
        own = {case: data() for case, (model, data) in real.CASES.items() if model == name}
        return await task_of(name), own
    gaps = {"trial": {"y": [0.3, 1.1] + [None] * 500}}
    simulator, options, observation = {
        "sum": (models.a_sum, {"targets": ["z"]}, {"total": 10.0}),
        "equal": (models.equal_readings, {"targets": ["t"]}, {"y": [7.0] * 3}),
        "group": (models.group, {"targets": ["level"]}, gaps),
        "hidden": (models.group, {"hidden": ["level"]}, gaps),
        "change": (
            models.change_point,
            {"targets": ["year", "rates"]},
            {"counts": rng.poisson(np.where(YEARS <= 1890, 3.1, 0.9))},
        ),
        "chirp": (
            models.chirp,
            {"targets": ["frequency", "phase"]},
            {"y": rng.normal(models.chirp_at(51.7, 2))},
        ),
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


async def trained(name, task, options):
    began = time.process_time()
    fitted = await fa.train(task, budget=fa.Budget(seconds=options.seconds), seed=options.seed)
    spent = time.process_time() - began
    print(f"{name}: {fitted.receipt.updates:,} updates in {spent:.0f} s", flush=True)
    return fitted


async def moments(name, options):
    task, observations = await cases(name)
    fitted = await trained(name, task, options)
    for case, observed in observations.items():
        learned = await fa.infer(fitted, observed, draws=4000, exact=False, seed=0)
        exact = quantities(name, await fa.infer(task, observed, draws=4000, seed=0))
        found = quantities(name, learned)
        warm = await seconds(lambda o=observed: fa.infer(fitted, o, exact=False), 3)
        listed = "; ".join(f"{short(s)} {errors(s, found[s], exact[s])}" for s in found)
        print(f"  {case}, {1000 * warm:.1f} ms: {listed}", *learned.warnings, flush=True)


async def diffusion(name, options):
    """C2ST on series from the prior, cut to each length."""
    task = await fa.compile(getattr(models, name), targets=DIFFUSIONS[name])
    fitted, bank = await trained(name, task, options), await fa.simulate(task, 8, seed=1)
    for steps in 1, 10, 100, 1000:
        scores = []
        for series in np.asarray(bank["step", "x"]):
            observed = {"x": series[:steps]}
            both = [
                await fa.infer(fitted, observed, draws=3000, exact=exact, seed=0)
                for exact in (False, True)
            ]
            scores.append(c2st(*(np.column_stack([p[s] for s in DIFFUSIONS[name]]) for p in both)))
        print(
            f"  {steps} steps: C2ST {np.mean(scores):.3f}, at worst {max(scores):.3f}", flush=True
        )


async def regression(name, options):
    """Coverage at real designs, over parameters from the prior. Long designs repeat patients."""
    real_rows, rng, targets = models.covariates(), np.random.default_rng(0), models.REGRESSION
    task = await fa.compile(models.regression, targets=list(targets), design={"x": real_rows})
    fitted = await trained(name, task, options)
    for rows in 10, 100, 442, 5000:
        x, covered = np.resize(rng.permutation(real_rows), (rows, 10)), []
        for _ in range(400):
            truth = {site: prior(rng) for site, prior in targets.items()}
            y = rng.normal(truth["intercept"] + x @ truth["slopes"], truth["sigma"])
            posterior = await fa.infer(fitted, {"x": x, "y": y}, exact=False, seed=len(covered))
            ranks = np.hstack([(posterior[site] < truth[site]).mean(0) for site in targets])
            covered.append(np.abs(ranks - 0.5) < 0.45)
        each = np.mean(covered, 0)
        print(f"  {rows} rows: coverage {each.mean():.3f}, from {each.min()} to {each.max()}")


async def three_levels(name, options):
    targets = ["mean", "spreads", "sigma", ("school", "level"), ("school", "class", "level")]
    fitted = await trained(name, await fa.compile(models.three_levels, targets=targets), options)
    print((await fa.validate(fitted, fa.checks.calibration())).assessment)


def short(site):
    return site if isinstance(site, str) else site[-1]


async def main(options):
    for name in options.models:
        await JUDGES[name](name, options)


JUDGES = {
    **dict.fromkeys(["sum", "equal", "group", "hidden", "change", "chirp", *real.TARGETS], moments),
    **dict.fromkeys(DIFFUSIONS, diffusion),
    "regression": regression,
    "three_levels": three_levels,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=list(JUDGES), help=", ".join(JUDGES))
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--seed", type=int, default=0)
    anyio.run(main, parser.parse_args())
