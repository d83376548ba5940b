"""Files of format 1 keep their densities and posteriors, and resume.

Resuming compiles, so the suite resumes three of them. `RESUME_ALL=1 pytest` resumes every one.
"""

import os

import numpy as np
import pytest

import foerster_async as fa
from tests.fitted.released import kept

DRAWS = 2000
MODELS = [name for name in kept.NAMES if name != "source"]
RESUMED = MODELS if os.environ.get("RESUME_ALL") else ["labels", "trials", "ensemble"]


async def opened(name):
    """With the task only where an encoder needs it."""
    result = fa.thaw(kept.file_of(name), await kept.task_of(name) if name == "embedding" else None)
    return result.fitted if name == "source" else result


def assert_same_moments(draws, old):
    matrix = kept.columns(draws, old["names"])
    found = kept.statistics((matrix - old["centre"]) / old["scale"])
    error = np.array(old["sd"]) * np.sqrt(1 / len(found) + 1 / old["draws"])
    np.testing.assert_array_less(np.abs(found.mean(0) - old["mean"]), 5 * error + 1e-9)


@pytest.mark.parametrize("name", [name for name in kept.NAMES if not name.startswith("gsdm")])
async def test_the_densities_are_the_old_ones(name):
    fitted = await opened(name)
    for old in kept.answers_of(name)["densities"]:
        found = [await fa.log_prob(fitted, point, old["observed"]) for point in old["values"]]
        np.testing.assert_allclose(found, old["log_prob"], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", kept.NAMES)
async def test_the_posteriors_are_the_old_ones(name):
    fitted = await opened(name)
    for old in kept.answers_of(name)["posteriors"]:
        posterior = await fa.infer(fitted, old["observed"], draws=DRAWS, seed=100, exact=False)
        assert_same_moments(posterior, old)


@pytest.mark.parametrize("name", RESUMED)
async def test_a_model_resumes_from_its_old_weights(name):
    fitted = fa.thaw(kept.file_of(name), await kept.task_of(name))
    gently = fa.Budget(stages=[fa.Stage(5, 1e-5)], restore_best=False)
    resumed = fa.thaw(fa.freeze(await fa.resume(fitted, budget=gently)), fitted.task)
    assert resumed.outcome == "budget-exhausted"
    assert resumed.receipt.updates == fitted.receipt.updates + 5
    assert resumed.receipt.selected_step == fitted.receipt.selected_step + 5
    start, end = resumed.receipt.history[-2:]
    assert start.holdout != end.holdout == pytest.approx(start.holdout, rel=0.05, abs=0.05)


async def test_a_source_keeps_its_density_and_draws_and_resumes():
    source = fa.thaw(kept.file_of("source"), await kept.task_of("source"))
    old = kept.answers_of("source")["source"]
    found = [await source.log_prob(point) for point in old["values"]]
    np.testing.assert_allclose(found, old["log_prob"], rtol=1e-5, atol=1e-5)
    assert_same_moments(await source.sample(DRAWS, seed=100), old)
    assert [entry.round for entry in (await fa.resume(source, rounds=1)).history] == [1, 2, 3]
