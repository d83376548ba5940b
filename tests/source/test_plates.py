"""Sources whose individuals have any number of readings, each with a design of its own."""

import numpy as np
import pytest

import foerster_async as fa
from foerster_async import dist, given, repeat, sample


async def reading(slope):
    dose = yield given("dose")
    yield sample("y", dist.Normal(slope * dose, 1))


async def individual():
    slope = yield sample("slope", dist.Normal(0, 1))
    yield repeat("reading", reading, slope, count=range(1, 7))


def exact_posteriors(rows):
    """The means and variances under the prior N(0, 1)."""
    variances = np.array([1 / (1 + np.sum(row["reading"]["dose"] ** 2)) for row in rows])
    sums = np.array([row["reading"]["dose"] @ row["reading"]["y"] for row in rows])
    return variances * sums, variances


async def test_a_round_averages_the_posteriors_of_ragged_individuals():
    rng, rows = np.random.default_rng(0), []
    for slope in rng.normal(1, 0.5, 400):
        dose = rng.uniform(0.2, 1.5, rng.integers(1, 6))
        rows.append({"reading": {"dose": dose, "y": rng.normal(slope * dose)}})
    design = {"reading": {"dose": [0.2, 0.5, 1.0, 1.5]}}
    task = await fa.compile(individual, targets=["slope"], design=design)
    source = await fa.estimate_source(task, rows, rounds=1, simulations=3000)
    means, variances = exact_posteriors(rows)
    (entry,) = source.history
    assert entry.mean["slope"] == pytest.approx(means.mean(), abs=0.08)
    assert entry.sd["slope"] == pytest.approx(np.sqrt(means.var() + variances.mean()), abs=0.08)
    loaded = fa.thaw(fa.freeze(source), task)
    assert (await fa.infer(loaded.fitted, rows[0], seed=0))["slope"].shape == (1000,)
    assert len((await fa.resume(loaded, rounds=1, observations=rows)).history) == 2
