"""The error, time and memory of `fa.track`: `python -m examples.benchmarks.tracking`."""

import argparse
import time

import anyio
import numpy as np
import psutil

import foerster_async as fa
from examples.benchmarks import tracking_models as models
from examples.benchmarks import tracking_truths as truths

CHECKED_AT = {"returns": [100, 750], "volatility": [100, 2000], "sunspots": [100, 200, 309]}
OTHERWISE_AT = [100, 500]


async def measure(case, seeds, updates):
    model, make = models.CASES[case]
    at = CHECKED_AT.get(case, OTHERWISE_AT)
    series = make(at[-1], np.random.default_rng(1))
    truth, followed = getattr(truths, model.__name__)(series, at), await models.task_of(model)
    if updates:
        followed = await fa.train(followed, budget=fa.Budget(updates=updates), seed=0)
    errors, memory, seconds = {count: [] for count in at}, {}, np.zeros((seeds, at[-1]))
    for seed in range(seeds):
        tracker = fa.track(followed, models.as_readings(series), exact=not updates, seed=seed)
        began = time.process_time()
        async for posterior in tracker:
            seconds[seed, tracker.readings - 1] = time.process_time() - began
            if (count := tracker.readings) in at:
                known = {name: each for name, each in truth[count].items() if name in posterior}
                errors[count].append(
                    np.abs([e for e, _ in models.errors(posterior, known).values()])
                )
                memory[count] = psutil.Process().memory_info().rss / 2**20
            began = time.process_time()
    for count in at:
        worst, recent = np.max(errors[count], 1), 1000 * seconds[:, count - 90 : count]
        print(
            f"{case}, {count} readings: the worst mean is off by {np.median(worst):.2f} sd "
            f"({worst.max():.2f} in the worst run); {recent.mean():.1f} ms of CPU a reading "
            f"({np.quantile(recent, 0.99):.0f} for the slowest 1%); {memory[count]:.0f} MiB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=models.CASES, default=list(models.CASES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--updates", type=int, help="train a network for so many, and ask it")
    options = parser.parse_args()
    for case in options.cases:
        anyio.run(measure, case, options.seeds, options.updates)
