"""Choices and reaction times of several participants in two conditions, by drift-diffusion.

Evidence starts midway between two boundaries and drifts, with noise, until it reaches one. The
simulator only walks that path, so a trial has no density. Training therefore learns the likelihood
of one trial, which then serves for any numbers of participants and trials.
"""

import argparse

import anyio
import numpy as np

import foerster_async as fa
from foerster_async import deterministic, dist, given, repeat, rng, sample

STEP = 0.0005
SHARED = ["drift", "drift_sd", "easy_gain", "caution", "caution_sd", "delay", "delay_sd"]


def first_passage(generator, drift, separation, start=0.5):
    """Whether the path ends at the upper boundary, and when. `start` is a share of the way up."""
    # A path may cross and return between two steps. Nearer boundaries make up for that.
    reach = separation / 2 - 0.5826 * STEP**0.5
    position, steps = (start - 0.5) * separation, 0
    while True:
        path = position + generator.normal(drift * STEP, STEP**0.5, 1000).cumsum()
        if (outside := np.abs(path) >= reach).any():
            first = outside.argmax()
            return bool(path[first] > 0), (steps + first + 0.5 + generator.random()) * STEP
        position, steps = path[-1], steps + len(path)


async def trial(drift, easy_gain, separation, delay):
    condition = yield given("condition")
    drift = drift + easy_gain if condition == "easy" else drift
    correct, time = first_passage((yield rng()), drift, separation)
    yield deterministic("correct", correct)
    yield deterministic("rt", delay + time)


async def participant(drift, drift_sd, easy_gain, caution, caution_sd, delay, delay_sd):
    own_drift = yield sample("drift", dist.Normal(drift, drift_sd))
    separation = yield sample("separation", dist.LogNormal(caution, caution_sd))
    own_delay = yield sample("delay", dist.LogNormal(delay, delay_sd))
    yield repeat("trial", trial, own_drift, easy_gain, separation, own_delay, count=range(1, 301))


async def study():
    drift = yield sample("drift", dist.Normal(1, 0.5))
    drift_sd = yield sample("drift_sd", dist.LogNormal(-1, 0.3))
    easy_gain = yield sample("easy_gain", dist.Normal(0.7, 0.4))
    caution = yield sample("caution", dist.Normal(0.4, 0.2))
    caution_sd = yield sample("caution_sd", dist.LogNormal(-1.8, 0.3))
    delay = yield sample("delay", dist.Normal(-1.2, 0.2))
    delay_sd = yield sample("delay_sd", dist.LogNormal(-1.8, 0.3))
    shared = drift, drift_sd, easy_gain, caution, caution_sd, delay, delay_sd
    yield repeat("participant", participant, *shared, count=range(2, 31))


async def compiled():
    design = {"participant": ["Ann"] * 4 + ["Bo"] * 4, "condition": ["hard", "easy"] * 4}
    own = [("participant", name) for name in ("drift", "separation", "delay")]
    return await fa.compile(study, targets=[*SHARED, *own], design=design)


async def simulated_study(task, counts, seed):
    """The true values, and a long table with a row for each trial."""
    lengths = {"participant": len(counts), ("participant", "trial"): max(counts)}
    truth = await fa.simulate(task.resized(lengths), 1, seed=seed)
    ran = np.arange(max(counts)) < np.array(counts)[:, None]
    table = {n: truth["participant", "trial", n][0][ran] for n in ("condition", "correct", "rt")}
    return truth, {"participant": np.nonzero(ran)[0], **table}


async def main(participants, trials, simulations, updates):
    task = await compiled()
    fitted = await fa.train(task, simulations=simulations, budget=fa.Budget(updates=updates))

    counts = np.linspace(trials // 2, trials, participants).astype(int)
    truth, table = await simulated_study(task, counts, seed=3)
    posterior = await fa.infer(fitted, table, seed=0)
    print("Simulated from", ", ".join(f"{name} {truth[name][0]:.2f}" for name in SHARED))
    print(posterior.summary(SHARED))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--participants", type=int, default=10)
    parser.add_argument("--trials", type=int, default=100, help="the most for one participant")
    parser.add_argument("--simulations", type=int, help="runs of the simulator")
    parser.add_argument("--updates", type=int)
    options = parser.parse_args()
    anyio.run(main, options.participants, options.trials, options.simulations, options.updates)
