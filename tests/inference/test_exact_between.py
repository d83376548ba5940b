"""Exact answers for values that are known only to lie in an interval, against quadrature."""

import math

import anyio.lowlevel
import numpy as np
import pytest
from scipy import special, stats

import foerster_async as fa
from foerster_async import deterministic, dist, repeat, sample
from foerster_async.inference.pointwise import log_likelihood, log_prior
from foerster_async.runtime import jobs
from tests.density import harness
from tests.inference.untrained import untrained

GRID = np.linspace(-6, 6, 1201)


async def exact(simulator, observed, draws=2000, **options):
    task = await fa.compile(simulator)
    posterior = await fa.infer(task, observed, draws=draws, seed=0, **options)
    assert posterior.exact, posterior.warnings
    return posterior


def assert_posterior(posterior, log_likelihoods):
    """Of `m`, whose prior is standard normal."""
    logs = stats.norm.logpdf(GRID) + log_likelihoods
    mean = special.softmax(logs) @ GRID
    sd = math.sqrt(special.softmax(logs) @ (GRID - mean) ** 2)
    assert posterior["m"].mean() == pytest.approx(mean, abs=0.1 * sd)
    assert posterior["m"].std() == pytest.approx(sd, rel=0.1)
    assert posterior.log_marginal == pytest.approx(
        special.logsumexp(logs) - math.log(100), abs=0.08
    )


@pytest.mark.parametrize("awaits", [False, True], ids=["in batches", "row by row"])
async def test_censored_rounded_and_undetected_trials(awaits):
    async def trial(m):
        yield sample("y", dist.Weibull(shape=1.5, scale=math.exp(m)))

    async def simulator():
        if awaits:
            await anyio.lowlevel.checkpoint()
        m = yield sample("m", dist.Normal(0, 1))
        yield repeat("t", trial, m, count=range(1, 30))

    y = [1.3, fa.between(3, math.inf), None, fa.between(-math.inf, 0.4), fa.between(1.5, 2.5)]
    posterior = await exact(simulator, {("t", "y"): y}, 500 if awaits else 2000, exact=True)
    law = stats.weibull_min(1.5, scale=np.exp(GRID))
    with np.errstate(divide="ignore"):
        rounded = np.log(law.sf(1.5) - law.sf(2.5))
    assert_posterior(posterior, law.logpdf(1.3) + law.logsf(3) + law.logcdf(0.4) + rounded)

    law, drawn = stats.weibull_min(1.5, scale=np.exp(posterior["m"])), posterior["t", "y"].T
    assert stats.kstest(law.sf(drawn[1]) / law.sf(3), "uniform").pvalue > 1e-3
    assert stats.kstest(law.cdf(drawn[3]) / law.cdf(0.4), "uniform").pvalue > 1e-3
    assert (drawn[1] >= 3).all()
    assert (abs(drawn[4] - 2) <= 0.5).all()
    if not awaits:
        terms = (await jobs.run(lambda job: log_likelihood(posterior, job)))["t", "y"]
        np.testing.assert_allclose(terms[:, :2].T, [law.logpdf(1.3), law.logsf(3)])
        assert np.isnan(terms[:, 2]).all()
        terms = await jobs.run(lambda job: log_prior(posterior, job))
        assert list(terms) == ["m"]
        np.testing.assert_allclose(terms["m"], stats.norm.logpdf(posterior["m"]))


async def test_an_interval_of_counts_includes_both_ends():
    async def simulator():
        m = yield sample("m", dist.Normal(0, 1))
        yield sample("k", dist.Poisson(3 * math.exp(m)), shape=3)

    posterior = await exact(simulator, {"k": [2, fa.between(3, 5), fa.between(4, math.inf)]})
    law = stats.poisson(3 * np.exp(GRID))
    middle = special.logsumexp(law.logpmf(np.arange(3, 6)[:, None]), 0)
    assert_posterior(posterior, law.logpmf(2) + middle + law.logsf(3))
    assert set(posterior["k"][:, 1].tolist()) == {3, 4, 5}
    assert posterior["k"][:, 2].min() == 4


async def test_a_censored_value_on_which_other_data_depend():
    async def simulator():
        m = yield sample("m", dist.Normal(0, 1))
        x = yield sample("x", dist.Normal(m, 1))
        yield sample("y", dist.Normal(x, 1))

    posterior = await exact(simulator, {"x": fa.between(1, math.inf), "y": 0.5})
    beyond = stats.norm((GRID + 0.5) / 2, 0.5**0.5).logsf(1)
    assert_posterior(posterior, stats.norm(GRID, 2**0.5).logpdf(0.5) + beyond)
    assert posterior["x"].min() >= 1


async def test_a_censored_count_on_which_other_data_depend():
    async def simulator():
        m = yield sample("m", dist.Normal(0, 1))
        k = yield sample("k", dist.Poisson(3 * math.exp(m)))
        yield sample("y", dist.Normal(k, 2))

    posterior, k = (
        await exact(simulator, {"k": fa.between(2, 5), "y": 6.0}),
        np.arange(2, 6)[:, None],
    )
    terms = stats.poisson(3 * np.exp(GRID)).logpmf(k) + stats.norm(k, 2).logpdf(6)
    assert_posterior(posterior, special.logsumexp(terms, 0))
    assert set(posterior["k"].tolist()) == {2, 3, 4, 5}


async def test_a_censored_element_of_a_correlated_vector():
    async def simulator():
        m = yield sample("m", dist.Normal(0, 1))
        yield sample("x", dist.MultivariateNormal(m * np.ones(2), [[1, 0.8], [0.8, 1]]))

    posterior = await exact(simulator, {"x": [1.0, fa.between(-0.5, 0.5)]})
    other = stats.norm(GRID + 0.8 * (1 - GRID), 0.6)
    assert_posterior(
        posterior, stats.norm(GRID).logpdf(1) + np.log(other.cdf(0.5) - other.cdf(-0.5))
    )


async def test_jax_agrees_on_intervals_in_padded_plates():
    async def trial(m):
        x = yield sample("x", dist.Gamma(2, scale=math.exp(m)))
        yield sample("y", dist.Normal(math.log(x), 1 + m**2))

    async def simulator():
        m = yield sample("m", dist.Normal(0, 1))
        yield repeat("t", trial, m, count=range(1, 30))

    x = [1.0, fa.between(2, math.inf), None, fa.between(-math.inf, 1), 0.3]
    y = [fa.between(0, 1), 0.2, fa.between(-math.inf, -1), None, fa.between(3, math.inf)]
    joint = harness.joint_of(await fa.compile(simulator), {("t", "x"): x, ("t", "y"): y})
    assert joint.size == 4
    harness.assert_jax_agrees(joint, harness.some_points(joint))


async def test_an_interval_is_never_taken_for_a_gap():
    async def simulator():
        m = yield sample("m", dist.Normal(0, 1))
        x = yield sample("x", dist.Normal(m, 1))
        yield sample("opaque", dist.Implicit(lambda rng: rng.normal()))
        yield deterministic("total", x + (yield fa.rng()).normal())

    task, interval = await fa.compile(simulator), fa.between(0, 1)
    fitted = await untrained(task)
    for model, name, options in [
        (task, "opaque", {}),
        (fitted, "total", {}),
        (fitted, "x", {"exact": False}),
    ]:
        with pytest.raises(fa.UnsupportedError, match=f"'{name}'.*censoring into the simulator"):
            await fa.infer(model, {name: interval}, **options)


async def test_a_sampled_interval_that_holds_a_mass_at_zero_is_refused():
    async def simulator():
        p = yield sample("p", dist.Uniform(0, 1))
        x = yield sample("x", dist.ZeroInflated(dist.Exponential(rate=1), p))
        yield sample("y", dist.Normal(x, 0.01))

    with pytest.raises(fa.UnsupportedError, match="may be exactly zero"):
        await fa.infer(await fa.compile(simulator), {"x": fa.between(0, 1), "y": 0.0})
