"""Default training against posteriors that are known exactly."""

import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import deterministic, dist, sample
from foerster_async.data.codec import Slots
from tests.models import gaussian, regimes

DRAWS = 20_000


def assert_moments(draws, mean, sd):
    assert abs(np.mean(draws) - mean) < 0.1 * sd
    assert np.std(draws) == pytest.approx(sd, rel=0.1)


async def trained(simulator, *targets):
    return await fa.train(await fa.compile(simulator, targets=targets or None))


async def posterior_of(fitted, **observed):
    return await fa.infer(fitted, observed, draws=DRAWS, seed=0, exact=False)


GAUSSIAN = [
    ({"x": 1}, 0.5, 0.5),
    ({"x": 1, "y": 2.5}, 0.5, 1 / 3),
    ({"x": 1, "y": 5}, 4 / 3, 1 / 3),
    ({"y": 5}, 15 / 14, 5 / 14),
    ({}, 0, 1),
]


@pytest.mark.parametrize(("observed", "mean", "variance"), GAUSSIAN)
async def test_gaussian(gaussian_fitted, observed, mean, variance):
    posterior = await posterior_of(gaussian_fitted, **observed)
    assert_moments(posterior["z"], mean, variance**0.5)
    assert not posterior.warnings


async def test_without_targets_anything_can_be_asked():
    fitted = await trained(gaussian)
    for observed, mean, variance in GAUSSIAN:
        assert_moments((await posterior_of(fitted, **observed))["z"], mean, variance**0.5)
    assert_moments((await posterior_of(fitted, z=1))["y"], 3, 5**0.5)
    assert_moments((await posterior_of(fitted, z=1, y=1))["x"], 0.2, 0.2**0.5)


async def test_heavy_tailed_counts():
    async def simulator():
        u = yield sample("u", dist.Normal(0, 3))
        yield sample("k", dist.Poisson(np.exp(u)))

    fitted = await trained(simulator, "u")
    assert_moments((await posterior_of(fitted, k=0))["u"], -2.53, 1.92)
    assert_moments((await posterior_of(fitted, k=5))["u"], 1.47, 0.47)
    counts = (await posterior_of(fitted))["k"]
    assert counts.dtype == np.int64
    assert counts.min() == 0


async def test_two_modes():
    async def simulator():
        t = yield sample("t", dist.Normal(0, 1))
        yield sample("x", dist.Normal(t**2, 0.1))

    t = (await posterior_of(await trained(simulator, "t"), x=1))["t"]
    assert_moments(np.abs(t), 0.994, 0.051)
    assert np.mean(t > 0) == pytest.approx(0.5, abs=0.04)


async def test_mass_near_a_bound():
    async def simulator():
        p = yield sample("p", dist.Uniform(0, 1))
        yield sample("k", dist.Binomial(20, p))

    fitted = await trained(simulator, "p")
    p = (await posterior_of(fitted, k=0))["p"]
    assert_moments(p, 1 / 22, (21 / (22**2 * 23)) ** 0.5)
    assert 0 < p.min() < p.max() < 1
    assert np.mean(p < 1e-4) < 0.006  # 0.0021 exactly
    assert (await posterior_of(fitted))["k"].max() == 20


async def test_draws_that_round_onto_a_bound():
    async def simulator():
        p = yield sample("p", dist.Beta(0.01, 0.01))
        yield sample("k", dist.Binomial(5, p))

    fitted = await trained(simulator, "p")
    assert fitted.outcome == "budget-exhausted"
    assert np.isfinite([check.holdout for check in fitted.receipt.history]).all()
    assert (await posterior_of(fitted, k=5))["p"].mean() > 0.98
    assert (await posterior_of(fitted, k=0))["p"].mean() < 0.02


async def test_constant_column():
    async def simulator():
        t = yield sample("t", dist.Normal(0, 1))
        noise = yield sample("noise", dist.Normal(t, 1))
        yield deterministic("data", [762, noise])

    fitted = await fa.train(await fa.compile(simulator, targets=["t"], hidden=["noise"]))
    usual, unusual = [await posterior_of(fitted, data=[first, 1]) for first in (762, 700)]
    assert_moments(usual["t"], 0.5, 0.707)
    assert not usual.warnings
    assert "'data'" in unusual.warnings[0]
    assert ((await posterior_of(fitted))["data"][:, 0] == 762).all()


async def test_extreme_scales():
    priors = {"a": (1e15, 1e14), "b": (0.02, 0.001), "c": (1e9, 1)}

    async def simulator():
        for name, (mean, sd) in priors.items():
            value = yield sample(name, dist.Normal(mean, sd))
            yield sample(f"seen_{name}", dist.Normal(value, sd))

    observed = {f"seen_{name}": mean + sd for name, (mean, sd) in priors.items()}
    posterior = await posterior_of(await trained(simulator, *priors), **observed)
    for name, (mean, sd) in priors.items():
        assert_moments(posterior[name], mean + sd / 2, 0.707 * sd)


async def test_labels():
    async def simulator():
        c = yield sample("c", dist.Categorical([1, 1, 1], values=[10, 15, 20]))
        yield sample("x", dist.Normal(c, 1))

    fitted = await trained(simulator, "c")
    whole, real = [(await posterior_of(fitted, x=x))["c"] for x in (15, 15.0)]
    assert set(whole.tolist()) <= {10, 15, 20}
    assert np.mean(whole == 15) > 0.99
    assert np.array_equal(whole, real)


async def test_which_regime():
    fitted = await trained(regimes, "regime")
    for y, chance in zip([0, 2, 3, 4, 6], [0.001, 0.083, 0.5, 0.917, 0.999], strict=True):
        assert abs((await posterior_of(fitted, y=y))["regime"].mean() - chance) < 0.02


async def test_a_bound_set_by_another_site_is_honoured_without_the_simulator():
    async def simulator():
        u = yield sample("u", dist.Exponential(rate=1))
        yield sample("x", dist.Uniform(0, u), shape=3)

    fitted = fa.thaw(fa.freeze(await trained(simulator, "u")))
    grid = np.linspace(0.9, 30, 100_000)
    weights = np.exp(-grid) / grid**3
    mean = np.average(grid, weights=weights)
    u = (await posterior_of(fitted, x=[0.2, 0.5, 0.9]))["u"]
    assert u.min() >= 0.9
    assert_moments(u, mean, np.average((grid - mean) ** 2, weights=weights) ** 0.5)
    partly = await posterior_of(fitted, x=[0.2, None, None])
    assert (partly["x"] <= partly["u"][:, None]).all()


async def test_an_observation_far_outside_is_answered_in_bounds_and_flagged():
    async def simulator():
        t = yield sample("t", dist.Uniform(-1, 1))
        yield sample("x", dist.Normal(t, 0.1))

    fitted = await trained(simulator, "t")
    for x in (50, -1e300):
        posterior = await posterior_of(fitted, x=x)
        assert np.abs(posterior["t"]).max() < 1
        assert "'x'" in posterior.warnings[0]
        assert "Warning" in str(posterior.summary())


async def test_spare_time_buys_an_ensemble_whose_posterior_ends_sharply_at_a_uniform_bound():
    async def simulator():
        t = yield sample("t", dist.Uniform(-1, 1))
        yield sample("x", dist.Normal(t, 0.1))

    task = await fa.compile(simulator, targets=["t"])
    backend = fa.backends.Flow().sized(Slots(task.problem).layout, 5000, seconds=50)
    fitted = await fa.train(task, backend, simulations=5000)
    assert fitted.backend.members == 2
    exact = stats.truncnorm(-19.5, 0.5, 0.95, 0.1)
    for model in fitted, fa.thaw(fa.freeze(fitted)):
        draws = (await fa.infer(model, {"x": 0.95}, draws=4000, seed=0, exact=False))["t"]
        assert stats.kstest(draws, exact.cdf).statistic < 0.05
    points = [0.8, 0.95, 0.9999]
    found = await fa.log_prob(fitted, {"t": points}, {"x": 0.95})
    assert found == pytest.approx(exact.logpdf(points), abs=0.2)
