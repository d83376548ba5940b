"""One model of choices and reaction times, trained once and fitted to sessions of any length.

Two accumulators race, each with a log-normal finishing time (Rouder, Province, Morey, Gomez and
Heathcote, 2015). The strength of the stimulus is a covariate of each trial.
"""

import argparse

import anyio

import foerster_async as fa
from foerster_async import deterministic, dist, repeat, sample

TRIAL_SITES = ("strength", "right", "rt")
PARAMETERS = ["sensitivity", "caution", "delay"]


async def trial(sensitivity, caution, delay):
    strength = yield sample("strength", dist.Uniform(-1, 1))
    left = yield sample("left_time", dist.LogNormal(caution + sensitivity * strength, 0.5))
    right = yield sample("right_time", dist.LogNormal(caution - sensitivity * strength, 0.5))
    yield deterministic("right", right < left)
    yield deterministic("rt", delay + min(left, right))


async def session(most):
    sensitivity = yield sample("sensitivity", dist.Uniform(0, 1))
    caution = yield sample("caution", dist.Normal(-0.5, 0.3))
    delay = yield sample("delay", dist.Uniform(0.1, 0.5))
    yield repeat("trial", trial, sensitivity, caution, delay, count=range(10, most + 1))


async def main(most, updates):
    task = await fa.compile(
        session,
        args=(most,),
        targets=PARAMETERS,
        known_inputs=[("trial", "strength")],
        hidden=[("trial", "left_time"), ("trial", "right_time")],
        schema={("trial", "rt"): fa.support.Positive()},
    )
    fitted = await fa.train(task, budget=fa.Budget(updates=updates))

    person = await fa.simulate(task, 1, seed=3)
    print("Simulated from", ", ".join(f"{name} {person[name][0]:.3f}" for name in PARAMETERS))
    for count in 10, round((10 * most) ** 0.5), most:
        trials = {site: person["trial", site][0, :count] for site in TRIAL_SITES}
        posterior = await fa.infer(fitted, {"trial": trials}, seed=0)
        print(f"\nAfter {count} trials\n{posterior.summary()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=int, default=300, help="the most trials in a session")
    parser.add_argument("--updates", type=int)
    options = parser.parse_args()
    anyio.run(main, options.most, options.updates)
