"""How long a long table takes to read. Run `python -m examples.benchmarks.tables`."""

import functools
import time

import anyio
import numpy as np
import pandas as pd

import foerster_async as fa
from foerster_async import dist, repeat, sample
from foerster_async.data.reader import read_observations


async def reading(level, dose):
    yield sample("conc", dist.Normal(level * dose * (yield fa.given("time")), 1))


async def subject(mu):
    dose = yield fa.given("dose")
    level = yield sample("level", dist.Normal(mu, 1))
    yield repeat("reading", reading, level, dose, count=range(1, 61))


async def study():
    mu = yield sample("mu", dist.Normal(0, 1))
    yield repeat("subject", subject, mu, count=range(2, 100_001))


def shuffled_table(rows):
    """About ten rows for each subject."""
    rng = np.random.default_rng(0)
    subjects = rng.integers(rows // 10, size=rows)
    times, concs = rng.random((2, rows))
    return pd.DataFrame({"subject": subjects, "dose": subjects % 7.0, "time": times, "conc": concs})


def main():
    task = anyio.run(functools.partial(fa.compile, study, design=shuffled_table(120)))
    for rows in 120, 100_000, 1_000_000:
        table = shuffled_table(rows)
        named = table.assign(subject="S" + table["subject"].astype(str))
        for form, given in {"whole-number labels": table, "text labels": named}.items():
            seconds = []
            for _ in range(3):
                start = time.process_time()
                read_observations(task.problem, given, "error", None, many=False)
                seconds.append(time.process_time() - start)
            print(f"{rows:>9,} rows, {form}: {1000 * min(seconds):,.1f} ms")


if __name__ == "__main__":
    main()
