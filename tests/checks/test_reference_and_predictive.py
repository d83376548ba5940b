import json

import numpy as np
import pandas as pd
import pytest

import foerster_async as fa
from tests.models import gaussian

GIVEN = {"x": 1.0, "y": 2.5}
SD = 3**-0.5


def failed(assessment):
    return {check["check"] for check in assessment.checks if not check["passed"]}


@pytest.mark.parametrize(
    ("answer", "wrong"),
    [
        ({"mean": {"z": 0.5}, "sd": {"z": SD}}, set()),
        ({"mean": {"z": 0.5}}, set()),
        ({"mean": {"z": 0.7}, "sd": {"z": SD}}, {"mean"}),
        ({"sd": {"z": 1 / 3}}, {"sd"}),
    ],
)
async def test_moments(gaussian_fitted, answer, wrong):
    assessment = await fa.checks.reference(GIVEN, **answer)(gaussian_fitted)
    assert (assessment.passed, failed(assessment)) == (not wrong, wrong)
    assert json.loads(json.dumps(assessment.checks))[0]["data"]["observed"] == GIVEN


async def test_samples_show_shape_and_correlation(gaussian_fitted):
    rng = np.random.default_rng(0)
    z = rng.normal(0.5, 0.5**0.5, 3000)
    y = rng.normal(2 + z, 1)
    two_points = 0.5 + 0.5**0.5 * rng.choice([-1, 1], 3000)
    for samples, wrong in (
        (pd.DataFrame({"y": y, "z": z}), set()),
        ({"z": two_points}, {"quantiles"}),
        ({"z": z, "y": rng.permutation(y)}, {"pairs"}),
    ):
        assert failed(await fa.checks.reference({"x": 1}, samples)(gaussian_fitted)) == wrong


async def test_every_observation_of_a_list_must_agree(gaussian_fitted):
    for second, passed in (4 / 3, True), (0.5, False):
        check = fa.checks.reference([GIVEN, {"x": 1, "y": 5}], mean=[{"z": 0.5}, {"z": second}])
        assert (await check(gaussian_fitted)).passed is passed


async def test_pooled_posteriors_can_fail_a_model_but_not_pass_one(gaussian_fitted, biased):
    assert [(await fa.checks.reference()(m)).passed for m in (gaussian_fitted, biased)] == [
        None,
        False,
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"observed": GIVEN}, "right answer"),
        ({"mean": {"z": 0}}, "conditional on"),
        ({"observed": GIVEN, "mean": 0.5}, "map names"),
        ({"observed": GIVEN, "mean": {"Z": 0}}, "Did you mean 'z'"),
        ({"observed": GIVEN, "mean": {"z": [0, 1]}}, "shape"),
        ({"observed": GIVEN, "sd": {"z": np.nan}}, "finite"),
        ({"observed": GIVEN, "sd": {"z": -1}}, "negative"),
        ({"observed": GIVEN, "samples": {"z": [0.0, 1.0]}}, "at least 100"),
        ({"observed": [GIVEN], "mean": {"z": 0}}, "list"),
    ],
)
async def test_a_bad_reference_is_named(gaussian_fitted, arguments, words):
    with pytest.raises(fa.FoersterError, match=words):
        await fa.checks.reference(**arguments)(gaussian_fitted)


async def test_replicates_expose_a_wrong_posterior_without_true_parameters(gaussian_fitted, biased):
    good, bad = [await fa.checks.predictive()(model) for model in (gaussian_fitted, biased)]
    assert (good.passed, bad.passed) == (True, False)
    assert {check["data"]["compared"] for check in good.checks} == {"withheld", "replicated"}
    assert {check["data"]["compared"] for check in bad.checks if not check["passed"]} == {
        "replicated"
    }


@pytest.mark.parametrize(("noise", "passed"), [(1, True), (4, False)])
async def test_real_observations_with_gaps_need_no_simulator(gaussian_fitted, noise, passed):
    z, u, v = np.random.default_rng(0).normal(size=(3, 1000))
    frame = pd.DataFrame({"x": z + u, "y": 3 * z + 2 * u + noise * v})
    frame.loc[::7, "x"] = np.nan
    check = fa.checks.predictive(observations=frame, nan="missing")
    assert (await check(fa.thaw(fa.freeze(gaussian_fitted)))).passed is passed


async def test_one_observation_certifies_nothing(gaussian_fitted):
    assert (await fa.checks.predictive(observations=[GIVEN])(gaussian_fitted)).passed is None


async def test_targets_with_other_parents_are_never_set():
    task = await fa.compile(gaussian, targets=["x"], conditionings=[["z", "y"]])
    fitted = await fa.train(task, budget=fa.Budget(updates=1))
    with pytest.raises(fa.UnsupportedError, match="predicts no data"):
        await fa.checks.predictive(simulations=10)(fitted)
    assessment = await fa.checks.calibration(simulations=10)(fitted)
    assert {check["mask"]["slots"] for check in assessment.checks} == {"101"}
