"""Estimated sources against closed forms and known populations."""

import numpy as np
import pytest
import scipy.stats
from matplotlib.image import imread

import foerster_async as fa
from examples import insurance
from foerster_async import dist, sample
from foerster_async.source.exploration import ROUNDS_TO_RECOVER
from tests.source.populations import em_iterates, noisy


def assert_follows_em(source, x):
    exact = list(em_iterates(x, len(source.history)))
    found = [(entry.mean["theta"], entry.sd["theta"]) for entry in source.history]
    # A round's 4,000 simulations leave about 0.02 in the middle, and more this far in their tail.
    np.testing.assert_allclose(found, exact, atol=0.07)
    assert [entry.round for entry in source.history] == [1, 2, 3]


def test_each_round_is_an_em_step(three_rounds, readings):
    assert_follows_em(three_rounds, readings["x"])
    scores = [entry.c2st for entry in three_rounds.history]
    gaps = [(2 - m) / np.hypot(sd, 1) for m, sd in em_iterates(readings["x"], 3)]
    np.testing.assert_allclose(scores, scipy.stats.norm.cdf(np.divide(gaps, 2)), atol=0.04)
    assert three_rounds.outcome == "budget-exhausted"
    assert any("still moving" in warning for warning in three_rounds.warnings)


async def test_the_shared_flow_takes_em_steps_too(noisy_task, readings):
    source = await fa.estimate_source(noisy_task, readings, method="pa-shared", rounds=3)
    assert_follows_em(source, readings["x"])
    theta = (await source.sample(20_000, seed=0))["theta"]
    normal = scipy.stats.norm(theta.mean(), theta.std())
    np.testing.assert_allclose(
        await source.log_prob({"theta": [1, 2]}), normal.logpdf([1, 2]), atol=0.1
    )


async def test_draws_follow_the_density(three_rounds):
    theta = (await three_rounds.sample(20_000, seed=0))["theta"]
    grid = np.linspace(-8, 12, 4001)
    density = np.exp(await three_rounds.log_prob({"theta": grid}))
    cdf = scipy.integrate.cumulative_trapezoid(density, grid, initial=0)
    assert cdf[-1] == pytest.approx(1, abs=1e-3)
    assert scipy.stats.kstest(theta, lambda t: np.interp(t, grid, cdf)).pvalue > 0.001
    assert await three_rounds.log_prob({"theta": 2}) == pytest.approx(np.log(density[2000]), 1e-4)


async def test_the_posterior_is_under_the_last_source(three_rounds):
    grid = np.linspace(-4, 8, 1201)
    prior = np.exp(await three_rounds.log_prob({"theta": grid}))
    for x in (0.5, 3.0, None):
        weights = prior * (1 if x is None else scipy.stats.norm.pdf(x, grid))
        mean = np.average(grid, weights=weights)
        sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
        theta = (await fa.infer(three_rounds.fitted, {"x": x}, draws=20_000, seed=0))["theta"]
        assert (theta.mean(), theta.std()) == pytest.approx((mean, sd), abs=0.05)


@pytest.mark.parametrize("method", ["pa", "pa-shared"])
async def test_two_modes_and_their_weights(method):
    rng = np.random.default_rng(1)
    theta = rng.normal(np.where(rng.random(10_000) < 0.3, -2, 1.5), 0.3)
    task = await fa.compile(noisy, args=(0.4,), targets=["theta"])
    start = {"theta": dist.Normal(0, 2)}
    source = await fa.estimate_source(
        task, {"x": rng.normal(theta, 0.4)}, method=method, initial=start, rounds=3
    )
    drawn = (await source.sample(20_000, seed=0))["theta"]
    assert np.mean(drawn < -0.25) == pytest.approx(0.3, abs=0.03)
    assert np.mean(np.abs(drawn + 0.25) < 0.5) < 0.015
    assert np.median(drawn[drawn < 0]) == pytest.approx(-2, abs=0.1)
    assert np.median(drawn[drawn > 0]) == pytest.approx(1.5, abs=0.1)


async def test_insurance_with_default_settings(tmp_path, capsys):
    log_likelihood, rates = await insurance.main(tmp_path / "fit.png")
    assert -5340.8 - 5 < log_likelihood < -5340.8 + 0.5
    assert rates[0] == pytest.approx(0.168, abs=0.02)
    assert rates[1] == pytest.approx(0.358, abs=0.04)
    assert "settled" in capsys.readouterr().out
    assert imread(tmp_path / "fit.png").std() > 0


async def test_gaps_covariates_labels_and_targets_that_only_the_prior_makes_alike():
    async def patient():
        dose = yield sample("dose", dist.Normal(0, 1))
        kind = yield sample("kind", dist.Categorical([0.5, 0.5], values=["mild", "grave"]))
        level = yield sample("level", dist.Normal(0, 1.5), shape=2)
        yield sample("x", dist.Normal(level + dose, 0.3))
        yield sample("fever", dist.Normal(3 if kind == "grave" else 0, 0.7))

    task = await fa.compile(patient, targets=["kind", "level"], known_inputs=["dose"])
    assert task.problem.structure.exchangeable
    rng = np.random.default_rng(2)
    dose, level = rng.normal(5, 0.5, 5000), rng.normal([-1, 1], [0.4, 0.8], (5000, 2))
    x = rng.normal(level + dose[:, None], 0.3)
    x[rng.random(x.shape) < 0.3] = np.nan
    fever = rng.normal(3 * (rng.random(5000) < 0.2), 0.7)
    source = await fa.estimate_source(
        task, {"dose": dose, "x": x, "fever": fever}, rounds=4, nan="missing"
    )
    drawn = await source.sample(20_000, seed=0)
    assert np.mean(drawn["kind"] == "grave") == pytest.approx(0.2, abs=0.03)
    np.testing.assert_allclose(drawn["level"].mean(0), [-1, 1], atol=0.08)
    np.testing.assert_allclose(drawn["level"].std(0), [0.4, 0.8], atol=0.08)
    assert source.history[-1].c2st < 0.55
    assert (await source.simulate(500, seed=0))["dose"].mean() == pytest.approx(5, abs=0.1)
    again = fa.thaw(fa.freeze(source))
    assert (await again.sample(50, seed=1))["kind"].tolist() == (
        (await source.sample(50, seed=1))["kind"].tolist()
    )


async def test_a_stalled_source_explores_its_way_out():
    async def cubic():
        theta = yield sample("theta", dist.Normal(3, 0.5))
        yield sample("x", dist.Normal(theta**3 / 3 - theta, 0.1))

    # Downhill from the start is a trough at theta = 1, where x is -2/3. The data lie far below.
    rng = np.random.default_rng(3)
    theta = rng.normal(-2.2, 0.05, 2000)
    task = await fa.compile(cubic, targets=["theta"])
    readings = {"x": rng.normal(theta**3 / 3 - theta, 0.1)}
    source = await fa.estimate_source(task, readings, rounds=10, simulations=2000)
    first = min(entry.round for entry in source.history if entry.explored)
    plain = await fa.estimate_source(
        task, readings, rounds=first + ROUNDS_TO_RECOVER, simulations=2000, explore=False
    )
    assert not any(entry.explored for entry in plain.history)
    before = [[entry.c2st for entry in s.history[: first - 1]] for s in (source, plain)]
    assert before[0] == before[1]
    assert np.median((await source.sample(1000, seed=0))["theta"]) == pytest.approx(-2.2, abs=0.05)


async def test_data_beyond_the_support_pile_the_source_up_at_its_bound():
    async def bounded():
        theta = yield sample("theta", dist.Uniform(-1, 1))
        yield sample("x", dist.Normal(theta, 0.3))

    task = await fa.compile(bounded, targets=["theta"])
    x = np.random.default_rng(4).normal(1.4, 0.3, 2000)
    source = await fa.estimate_source(task, {"x": x}, rounds=3, simulations=1000)
    assert any("'theta' piles up at its upper bound, 1" in w for w in source.warnings)
    assert any("do not match" in warning for warning in source.warnings)
    assert np.abs((await source.sample(5000, seed=0))["theta"]).max() <= 1
    assert await source.log_prob({"theta": 1.1}) == -np.inf


@pytest.mark.parametrize("method", ["neb", "neb-it", "sourcerer", "sourcerer-it"])
async def test_baselines_find_a_normal_source(method):
    task = await fa.compile(noisy, args=(0.4,), targets=["theta"])
    x = np.random.default_rng(5).normal(0.8, np.hypot(0.6, 0.4), 5000)
    source = await fa.estimate_source(task, {"x": x}, method=method, rounds=2, simulations=1200)
    theta = (await source.sample(20_000, seed=0))["theta"]
    assert (theta.mean(), theta.std()) == pytest.approx((0.8, 0.6), abs=0.1)
    assert source.history[-1].simulations == 2400
    assert len(source.history) == (2 if method.endswith("-it") else 1)
    with pytest.raises(fa.UnsupportedError, match="learns no posterior"):
        _ = source.fitted


async def test_the_simulators_prior_is_not_exported_as_that_of_a_source(three_rounds):
    data = await fa.to_arviz(await fa.infer(three_rounds.fitted, {"x": 1.0}, draws=50, seed=0))
    assert "theta" in data.posterior
    assert "theta" not in getattr(data, "log_prior", ())
