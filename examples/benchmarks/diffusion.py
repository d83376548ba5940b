"""Drift-diffusion by `rng()` alone, from 100,000 simulated trials, against the Wiener density.

    python -m examples.benchmarks.diffusion one      # one participant, at 100 and 1,000 trials
    python -m examples.benchmarks.diffusion many     # 30 participants of 50 to 300 trials

The references are plain NumPy: importance sampling for one, and Metropolis within Gibbs for many.
"""

import argparse
import time

import anyio
import numpy as np
from scipy import stats

import foerster_async as fa
from examples import reaction_times
from foerster_async import deterministic, dist, repeat, rng, sample

PRIORS = {"drift": (-2, 2), "separation": (0.5, 2), "start": (0.3, 0.7), "delay": (0.2, 1.8)}
HYPERPRIORS = np.array([(1, -1, 0.7, 0.4, -1.8, -1.2, -1.8), (0.5, 0.3, 0.4, 0.2, 0.3, 0.2, 0.3)])
"""The means and sds of the example's shared parameters, with each spread as its log."""


def wiener(upper, rt, drift, separation, start, delay):
    """The log density of a first passage, by the series for short times or that for long ones."""
    drift, start = np.where(upper, -drift, drift), np.where(upper, 1 - start, start)
    time = np.maximum(rt - delay, 1e-9)
    scaled = time / separation**2
    with np.errstate(all="ignore"):
        images = (start + 2 * k for k in (-2, -1, 1))
        short = start + sum(x * np.exp((start**2 - x**2) / (2 * scaled)) for x in images)
        short = np.log(short) - start**2 / (2 * scaled) - np.log(2 * np.pi * scaled**3) / 2
        long = np.log(np.pi * np.sin(np.pi * start)) - np.pi**2 * scaled / 2
    unit = np.where(scaled < 0.8, short, long)
    return unit - drift * separation * start - drift**2 * time / 2 - 2 * np.log(separation)


async def trial(drift, separation, start, delay):
    upper, time = reaction_times.first_passage((yield rng()), drift, separation, start)
    yield deterministic("upper", upper)
    yield deterministic("rt", delay + time)


async def session():
    parameters = []
    for name, ends in PRIORS.items():
        parameters.append((yield sample(name, dist.Uniform(*ends))))
    yield repeat("trial", trial, *parameters, count=range(1, 1001))


def reference_for_one(data, rough, generator, count=6000):
    """Draws, from a proposal that is fitted first to `rough` and then to its own weights."""
    low, high = np.transpose(list(PRIORS.values()))
    for size in count // 4, count:
        proposal = stats.multivariate_t(rough.mean(0), 1.5 * np.cov(rough.T), df=6, seed=generator)
        points = proposal.rvs(size)
        points = points[((points > low) & (points < high)).all(1)]
        logs = np.concatenate(
            [wiener(*data, *part.T[..., None]).sum(1) for part in np.array_split(points, 100)]
        )
        logs -= proposal.logpdf(points)
        weights = np.exp(logs - logs.max())
        rough = generator.choice(points, 1000, replace=count < 4000, p=weights / weights.sum())
    return rough


def reference_for_many(table, own, generator, sweeps=6000):
    """Draws of the shared parameters. `own` is (participants, 3): drift, and two logs."""
    who, easy = table["participant"], table["condition"] == "easy"
    shared, steps, kept = HYPERPRIORS[0].copy(), np.tile([0.1, 0.03, 0.01], (len(own), 1)), []

    def likelihoods(own, gain):
        separation, delay = np.exp(own[who, 1:].T)
        drift = own[who, 0] + gain * easy
        return np.bincount(
            who, wiener(table["correct"], table["rt"], drift, separation, 0.5, delay)
        )

    def priors(own, shared):
        standard = (own - shared[[0, 3, 5]]) / np.exp(shared[[1, 4, 6]])
        return -(standard**2 / 2 + shared[[1, 4, 6]]).sum(1)

    def outer(own, shared):
        return (
            priors(own, shared).sum()
            - (((shared - HYPERPRIORS[0]) / HYPERPRIORS[1]) ** 2).sum() / 2
        )

    def accepted(gain):
        return np.log(generator.random(np.shape(gain))) < gain

    current = likelihoods(own, shared[2])
    for _ in range(sweeps):
        moved = own + steps * generator.standard_normal(own.shape)
        found = likelihoods(moved, shared[2])
        taken = accepted(found + priors(moved, shared) - current - priors(own, shared))
        own, current = np.where(taken[:, None], moved, own), np.where(taken, found, current)
        for place, step in enumerate([0.12, 0.25, 0.06, 0.06, 0.25, 0.06, 0.25]):
            change = np.eye(7)[place] * step * generator.standard_normal()
            moved, found = own, current
            if place == 2:  # the gain trades off against all the drifts
                moved = own - [change[2] / 2, 0, 0]
                change[0] = -change[2] / 2
                found = likelihoods(moved, shared[2] + change[2])
            if accepted(
                (found - current).sum() + outer(moved, shared + change) - outer(own, shared)
            ):
                own, shared, current = moved, shared + change, found
        kept.append(np.where(np.isin(range(7), [1, 4, 6]), np.exp(shared), shared))
    return np.array(kept[sweeps // 10 :])


async def timed(call):
    began = time.process_time()
    return await call, time.process_time() - began


def errors(draws, reference):
    """Of the means in reference sds, and of the sds as shares."""
    spread = reference.std(0)
    return (draws.mean(0) - reference.mean(0)) / spread, draws.std(0) / spread - 1


async def one(fitted, task, sessions):
    generator = np.random.default_rng(0)
    for count in 100, 1000:
        rows, found = await fa.simulate(task.resized({"trial": count}), sessions, seed=1), []
        for upper, rt in zip(rows["trial", "upper"], rows["trial", "rt"], strict=True):
            observed = {"trial": {"upper": upper, "rt": rt}}
            posterior, seconds = await timed(fa.infer(fitted, observed, seed=0))
            draws = np.stack([posterior[name] for name in PRIORS], 1)
            size = 20_000 if count == 100 else 2500
            reference = reference_for_one((upper, rt), draws, generator, size)
            found.append(means := np.abs(errors(draws, reference)[0]))
            score = f"C2ST {fa.checks.c2st(draws, reference):.3f}, " if count == 100 else ""
            print(
                f"{count} trials: {score}means off by {means.round(2)} sd, "
                f"{(posterior['delay'] >= rt.min()).sum()} draws of the delay past the fastest "
                f"response, {seconds:.1f} s by {posterior.diagnostics['method']}",
                *posterior.warnings,
                flush=True,
            )
        print(f"Means are off by {np.mean(found):.2f} sd on average, {np.max(found):.2f} at most.")


async def many(fitted, task):
    generator = np.random.default_rng(0)
    truth, table = await reaction_times.simulated_study(task, generator.integers(50, 301, 30), 1)
    posterior, seconds = await timed(fa.infer(fitted, table, seed=0))
    print(f"{len(table['rt']):,} trials in {seconds:.0f} s. {posterior.kind}", *posterior.warnings)
    drift, *others = (truth["participant", n][0] for n in ("drift", "separation", "delay"))
    reference = reference_for_many(table, np.stack([drift, *np.log(others)], 1), generator)
    draws = np.stack([posterior[name] for name in reaction_times.SHARED], 1)
    for name, mean, spread in zip(reaction_times.SHARED, *errors(draws, reference), strict=True):
        print(f"{name:12} mean off by {mean:+.2f} sd (target 0.3), sd by {spread:+.0%} (25%)")
    fastest = [table["rt"][table["participant"] == who].min() for who in range(30)]
    print((posterior["participant", "delay"] >= fastest).sum(), "draws past the fastest response")


async def main(which, sessions, simulations):
    is_one = which == "one"
    task = await (
        fa.compile(session, targets=list(PRIORS)) if is_one else reaction_times.compiled()
    )
    fitted, seconds = await timed(fa.train(task, simulations=simulations, seed=0))
    print(f"Simulated and trained in {seconds:.0f} s.", flush=True)
    await (one(fitted, task, sessions) if is_one else many(fitted, task))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["one", "many"])
    parser.add_argument("--sessions", type=int, default=6)
    parser.add_argument("--simulations", type=int, help="runs of the simulator")
    options = parser.parse_args()
    anyio.run(main, options.which, options.sessions, options.simulations)
