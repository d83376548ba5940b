"""Exact answers under other priors, against closed forms."""

import anyio.lowlevel
import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import deterministic, dist, sample
from tests.density import harness


def assert_moments(draws, mean, sd):
    assert np.abs((draws.mean(0) - mean) / sd).max() < 0.12
    assert np.abs(draws.std(0) / sd - 1).max() < 0.12


@pytest.mark.parametrize("awaits", [False, True], ids=["in batches", "row by row"])
async def test_a_new_prior_may_be_far_from_the_old_and_of_another_family(awaits):
    async def simulator():
        if awaits:
            await anyio.lowlevel.checkpoint()
        m = yield sample("m", dist.Uniform(0, 1))
        yield sample("y", dist.Normal(m, 1))
        yield sample("unrelated", dist.Normal(0, 1))

    task, priors = (
        await fa.compile(simulator),
        {"m": stats.norm(8, 1), "unrelated": dist.Normal(5, 2)},
    )
    posterior = await fa.infer(task, {"y": 2.0}, priors=priors, exact=True, seed=0)
    assert posterior.exact
    assert_moments(posterior["m"], 5, 0.5**0.5)
    assert_moments(posterior["unrelated"], 5, 2)
    assert posterior.log_marginal == pytest.approx(stats.norm(8, 2**0.5).logpdf(2), abs=0.05)
    if not awaits:
        assert_moments((await fa.refine(task, posterior, seed=1))["m"], 5, 0.5**0.5)
        assert (await fa.infer(task, {"y": 2.0}, seed=0))["m"].max() <= 1


async def pair():
    total = 0.0
    for k in range(2):
        total += yield sample(("b", k), dist.Normal(0, 1))
    yield sample("flag", dist.Flip(0.5))
    yield deterministic("total", total)
    yield sample("y", dist.Normal(total, 1))


async def test_a_stem_takes_parameters_for_each_site_and_each_of_many_rows_uses_them():
    priors = {"b": dist.Normal([1, -3], [1, 2])}
    many = await fa.infer_many(await fa.compile(pair), {"y": [4.0, -2.0]}, priors=priors, seed=0)
    for posterior, mean in zip(many, [[2, 1], [1, -3]], strict=True):
        assert_moments(posterior["b"], mean, np.sqrt([5 / 6, 4 / 3]))


async def test_other_parameters_of_a_prior_need_no_new_compilation():
    task, points = await fa.compile(pair), np.array([[0.3, -1.0]])
    old = harness.joint_of(task, {"y": 1.0}, in_jax=True)
    for prior, law in (
        (dist.Normal(2, 0.5), stats.norm(2, 0.5)),
        (dist.Laplace(0, 1), stats.laplace),
    ):
        new = harness.joint_of(task, {"y": 1.0}, in_jax=True, priors={("b", 0): prior})
        change = new.log_density(points) - old.log_density(points)
        assert change == pytest.approx(law.logpdf(0.3) - stats.norm.logpdf(0.3))
        assert (new._compiled is old._compiled) == isinstance(prior, dist.Normal)


@pytest.mark.parametrize(
    ("priors", "words"),
    [
        ([dist.Normal(0, 1)], "must map names"),
        ({"flagg": dist.Flip(0.2)}, "Did you mean 'flag'"),
        ({"b": 0.5}, "'b'"),
        ({"b": dist.Normal(0, -1)}, "needs"),
        ({"b": dist.Normal([0, 1, 2], 1)}, r"shape \(3,\)"),
        ({"b": dist.Normal(0, 1), ("b", 1): dist.Normal(0, 2)}, "two distributions"),
        ({"b": dist.Poisson(2)}, "same kind of value"),
        ({"flag": dist.Normal(0, 1)}, "same kind of value"),
        ({"b": dist.Implicit(lambda rng: rng.normal())}, "no density"),
        ({"total": dist.Normal(0, 1)}, "computed"),
        ({"y": dist.Normal(0, 1)}, "is observed"),
    ],
)
async def test_bad_priors_are_refused(priors, words):
    with pytest.raises(fa.FoersterError, match=words):
        await fa.infer(await fa.compile(pair), {"y": 1.0}, priors=priors)
