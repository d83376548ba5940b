"""`optimizer=` through `train`, a checkpoint and `resume`."""

import dataclasses
import pickle
import subprocess
import sys

import anyio
import numpy as np
import optax
import pytest

import foerster_async as fa
from examples.benchmarks.deployment import ROOT

ADAM = optax.adam(optax.cosine_decay_schedule(0.01, 300))


def plain(updates):
    return fa.Budget(updates=updates, restore_best=False)


@pytest.fixture(scope="module")
def halfway(gaussian_task):
    return anyio.run(lambda: fa.train(gaussian_task, optimizer=ADAM, budget=plain(130)))


async def test_two_runs_equal_one_and_learn_the_posterior(gaussian_task, halfway):
    whole = await fa.train(gaussian_task, optimizer=ADAM, budget=plain(300))
    loaded = fa.thaw(fa.freeze(halfway), gaussian_task)
    for fitted, again in (halfway, {}), (loaded, {"optimizer": ADAM}):
        both = await fa.resume(fitted, budget=plain(170), **again)
        np.testing.assert_equal(dict(both.state), dict(whole.state))
    z = (await fa.infer(whole, {"x": 1.0, "y": 5.0}, draws=4000, seed=0, exact=False))["z"]
    assert (z.mean(), z.var()) == pytest.approx((4 / 3, 1 / 3), abs=0.08)


async def test_a_file_or_a_pickle_needs_the_optimizer_again(gaussian_task, halfway):
    pickled = pickle.loads(pickle.dumps(dataclasses.replace(halfway, task=None)))
    for fitted in fa.thaw(fa.freeze(halfway)), pickled:
        with pytest.raises(ValueError, match="Give it again as optimizer="):
            await fa.resume(dataclasses.replace(fitted, task=gaussian_task))


async def test_another_optimizer_starts_afresh_from_the_same_weights(brief):
    resumed = await fa.resume(brief, optimizer=ADAM, budget=plain(3))
    assert resumed.state["optimizer/0/count"] == 3
    start = resumed.receipt.history[len(brief.receipt.history)]
    assert start.holdout == pytest.approx(brief.receipt.history[-1].holdout, rel=1e-4)
    assert resumed.receipt.selected_step == brief.receipt.selected_step + 3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer": optax.adam}, "with its learning rate"),
        ({"optimizer": optax.masked(ADAM, {"typo": True})}, "cannot update"),
        ({"optimizer": "adam"}, "optax.adam"),
        ({"optimizer": fa.soap}, "GradientTransformation"),
        ({"optimizer": ADAM, "budget": fa.Budget(stages=[fa.Stage(5, 0.1)])}, "as a schedule"),
    ],
)
async def test_a_bad_optimizer_is_refused_before_any_simulation(settings, words):
    def never(rng):
        raise AssertionError

    task = fa.boundary(never, id="never", schema={"x": fa.support.Real()})
    with pytest.raises(fa.FoersterError, match=words):
        await fa.train(task, **settings)


def test_soap_names_a_bad_setting_and_is_not_imported_before_it_is_used():
    with pytest.raises(ValueError, match="learning_rate"):
        fa.soap(-1)
    script = "import sys, foerster_async; assert not {'jax', 'optax'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
