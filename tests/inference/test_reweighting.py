"""Learned answers under other priors, against the closed form."""

import dataclasses

import pytest

import foerster_async as fa
from foerster_async import dist, sample
from tests.inference.untrained import untrained

SEEN = {"x": 1.0, "y": 2.5}
"""They amount to a reading of z at 0.75, with a precision of 2."""


def knowing_the_prior(fitted, how):
    if how == "task":
        return fitted
    schema = dict.fromkeys("zxy", fa.support.Real())
    box = fa.boundary(None, id="box", schema=schema, priors={"z": dist.Normal(0, 1)})
    return dataclasses.replace(fitted, task=box if how == "boundary" else None, program=None)


@pytest.mark.parametrize("how", ["task", "boundary", "network"])
@pytest.mark.parametrize(("mean", "sd"), [(0, 0.5), (1, 1), (-1, 1), (0, 2)])
async def test_the_answer_is_that_of_the_new_prior(gaussian_fitted, how, mean, sd):
    model, priors = knowing_the_prior(gaussian_fitted, how), {"z": dist.Normal(mean, sd)}
    posterior = await fa.infer(model, SEEN, priors=priors, exact=False, draws=4000, seed=0)
    right_sd = (2 + sd**-2) ** -0.5
    right_mean = (1.5 + mean / sd**2) * right_sd**2
    assert posterior["z"].mean() == pytest.approx(right_mean, abs=0.15 * right_sd)
    assert posterior["z"].std() == pytest.approx(right_sd, rel=0.15)
    assert not posterior.exact and not posterior.warnings


async def test_a_prior_far_from_the_old_is_reported(gaussian_fitted):
    async def ask(prior):
        return await fa.infer(gaussian_fitted, SEEN, priors={"z": prior}, exact=False, seed=0)

    assert "too far from the old" in (await ask(dist.Normal(6, 0.5))).warnings[0]
    with pytest.raises(ValueError, match="rules out every draw"):
        await ask(dist.Uniform(100, 101))


async def test_a_prior_that_reaches_past_the_old_bounds_is_reported():
    async def bounded():
        yield sample("x", dist.Normal((yield sample("p", dist.Uniform(0, 1))), 10))

    fitted = await untrained(await fa.compile(bounded, targets=["p"]))
    for high, reported in (0.9, False), (1.5, True):
        priors = {"p": dist.Uniform(0.3, high)}
        posterior = await fa.infer(fitted, {"x": 0}, priors=priors, exact=False, seed=0)
        assert any("that the old one does not" in w for w in posterior.warnings) == reported
        assert posterior["p"].min() >= 0.3
