"""Focused posteriors, against closed forms and quadrature."""

import math
import struct

import anyio
import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import call, dist, sample
from tests.focusing.simulators import OBSERVED, counted_boundary, implicit_normal, normal_posterior


async def focused(simulator, observed, simulations, **options):
    task = await fa.compile(simulator, **options)
    fitted = await fa.train(task, observed=observed, simulations=simulations)
    return await fa.infer(fitted, observed, draws=4000, exact=False, seed=0)


def untraceable(number):
    return struct.unpack("d", struct.pack("d", number))[0]


def assert_matches(draws, grid, log_density, shift=0.25, ratio=0.2):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weights)
    sd = np.average((grid - mean) ** 2, weights=weights) ** 0.5
    assert draws.mean() == pytest.approx(mean, abs=shift * sd)
    assert draws.std() == pytest.approx(sd, rel=ratio)


async def test_both_modes_survive_with_their_weights():
    async def simulator():
        theta = yield sample("theta", dist.Normal(0.5, 2))
        yield sample("x", implicit_normal(theta**2, 0.3))

    theta = (await focused(simulator, {"x": 4.0}, 300, targets=["theta"]))["theta"]
    assert np.mean(theta > 0) == pytest.approx(1 / (1 + math.exp(-0.5)), abs=0.08)
    grid = np.linspace(1, 3, 500)
    assert_matches(np.abs(theta), grid, stats.norm.logpdf(4, grid**2, 0.3), 0.35)


async def test_rounds_avoid_failures_and_the_posterior_allows_for_them():
    task, runs = counted_boundary(fails=lambda theta: theta > 2.9)
    failures = fa.Failures(drop=True)
    fitted = await fa.train(task, observed=OBSERVED, simulations=400, failures=failures)
    posterior = await fa.infer(fitted, OBSERVED, draws=4000, seed=0)
    grid = np.linspace(0, 2.9, 500)
    assert_matches(posterior["theta"], grid, stats.norm.logpdf(grid, *normal_posterior([3.1, 2.5])))
    assert np.mean(posterior["theta"] > 2.95) < 0.01
    assert np.mean(np.array(runs[200:]) > 2.9) < 0.2
    assert "failed" in posterior.warnings[0]


async def test_dependent_priors_labels_and_known_inputs_are_kept():
    async def simulator():
        dose = yield sample("dose", dist.Uniform(0, 5))
        kind = yield sample("kind", dist.Categorical([0.2, 0.8], ["weak", "strong"]))
        top = yield sample("top", dist.Uniform(0, 1))
        rate = yield sample("rate", dist.Uniform(0, top))
        yield sample("x", implicit_normal(dose * rate + (kind == "strong"), 0.4))

    observed, targets = {"dose": 2.0, "x": 1.2}, ["kind", "top", "rate"]
    posterior = await focused(simulator, observed, 500, targets=targets, known_inputs=["dose"])
    rng = np.random.default_rng(0)
    top, strong = rng.random(200_000), rng.random(200_000) < 0.8
    rate = top * rng.random(200_000)
    logs = stats.norm.logpdf(1.2, 2 * rate + strong, 0.4)
    assert_matches(posterior["rate"], rate, logs)
    assert_matches(posterior["top"], top, logs)
    assert_matches(posterior["kind"] == "strong", strong, logs, ratio=0.3)
    assert (posterior["rate"] <= posterior["top"]).all()
    with pytest.raises(fa.errors.InvalidValueError, match="other known inputs"):
        await fa.infer(posterior.fitted, observed | {"dose": 3.0})


@pytest.mark.parametrize("awaits", [False, True])
async def test_only_a_costly_call_is_approximated(awaits, monkeypatch):
    monkeypatch.setattr("foerster_async.training.focusing.aim.SUBSTITUTES", 300)
    monkeypatch.setattr("foerster_async.training.focusing.aim.FINAL_SUBSTITUTES", 1500)
    runs, starts = [], []

    def solver(rate):
        runs.append(untraceable(rate))
        return {"start": 40, "decay": np.exp(-runs[-1] * np.arange(1, 3))}

    async def remote(rate):
        await anyio.sleep(0)
        return solver(rate)

    async def simulator():
        starts.append(None)
        rate = yield sample("rate", dist.LogNormal(0, 1))
        solved = yield call(remote if awaits else solver, rate)
        yield sample("x", dist.Poisson(solved["start"] * solved["decay"]))

    task = await fa.compile(simulator, targets=["rate"])
    runs.clear()
    starts.clear()
    fitted = await fa.train(task, observed={"x": [25, 13]}, simulations=48)
    posterior = await fa.infer(fitted, {"x": [25, 13]}, draws=4000, seed=0)
    assert len(runs) == 48
    assert awaits or len(starts) == 48
    assert "Only the call" in repr(fitted.focus)
    grid = np.linspace(0.01, 2, 1000)
    logs = stats.poisson.logpmf([25, 13], 40 * np.exp(-np.outer(grid, [1, 2]))).sum(1)
    assert_matches(posterior["rate"], grid, logs + stats.lognorm.logpdf(grid, 1), 0.2, 0.12)


async def test_a_random_call_is_not_taken_for_a_function():
    def solver(theta, noise):
        return untraceable(theta + noise)

    async def simulator():
        theta = yield sample("theta", dist.Normal(0, 3))
        noise = yield sample("noise", dist.Normal(0, 1))
        yield sample("x", dist.Normal((yield call(solver, theta, noise)), 0.1))

    posterior = await focused(simulator, {"x": 1.0}, 200, targets=["theta"], hidden=["noise"])
    assert "Only the call" not in repr(posterior.fitted.focus)
    grid = np.linspace(-6, 8, 500)
    logs = stats.norm.logpdf(grid, 0, 3) + stats.norm.logpdf(1, grid, 1.005)
    assert_matches(posterior["theta"], grid, logs, 0.3)


async def test_trials_are_simulated_at_the_observed_count():
    async def trial(theta):
        yield sample("y", implicit_normal(theta, 0.5))

    async def simulator():
        theta = yield sample("theta", dist.Normal(0, 10))
        yield fa.repeat("trial", trial, theta, count=range(1, 50))

    values = [3.1, 2.5, 2.2, 3.0]
    posterior = await focused(simulator, {("trial", "y"): values}, 300, targets=["theta"])
    grid = np.linspace(0, 6, 500)
    assert_matches(
        posterior["theta"], grid, stats.norm.logpdf(grid, *normal_posterior(values)), 0.3
    )
    with pytest.raises(fa.errors.InvalidValueError, match="or counts"):
        await fa.infer(posterior.fitted, {("trial", "y"): values[:3]})


async def test_a_parameter_drawn_after_an_await_is_found_within_the_cap():
    runs = []

    async def simulator():
        runs.append(None)
        await anyio.sleep(0)
        theta = yield sample("theta", dist.Normal(0, 10))
        yield sample("x", implicit_normal(theta, 0.5, 2))

    task = await fa.compile(simulator, targets=["theta"])
    runs.clear()
    fitted = await fa.train(task, observed=OBSERVED, simulations=200)
    assert len(runs) == 200
    grid, posterior = np.linspace(0, 6, 500), await fa.infer(fitted, OBSERVED, draws=3000, seed=0)
    logs = stats.norm.logpdf(grid, *normal_posterior(OBSERVED["x"]))
    assert_matches(posterior["theta"], grid, logs, 0.3)


async def test_a_fit_that_is_full_and_steady_is_repeated_less_often(monkeypatch):
    monkeypatch.setattr("foerster_async.training.focusing.aim.Aim._most_rows", lambda *_: 200)
    task, runs = counted_boundary()
    fitted = await fa.train(task, observed=OBSERVED, simulations=1000)
    fits = [each.simulations for each in fitted.focus.experiments[0].observations[0].rounds]
    assert fits[:3] == [100, 200, 300]
    assert len(fits) <= 7  # of ten batches
    assert fits[-1] == len(runs) == 1000
    grid, posterior = np.linspace(0, 6, 500), await fa.infer(fitted, OBSERVED, draws=3000, seed=0)
    logs = stats.norm.logpdf(grid, *normal_posterior(OBSERVED["x"]))
    assert_matches(posterior["theta"], grid, logs, 0.3)


async def test_data_that_no_run_comes_near_are_reported():
    task, _ = counted_boundary()
    fitted = await fa.train(task, observed={"x": [-6.0, 6.0]}, simulations=100)
    assert "No run came near" in (await fa.infer(fitted, {"x": [-6.0, 6.0]})).warnings[0]


async def test_refine_starts_from_a_poor_posterior():
    task, runs = counted_boundary()
    poor = {"theta": np.random.default_rng(0).normal(3.5, 1.2, 1000)}
    posterior = await fa.Posterior.from_columns(task, poor, OBSERVED)
    better = await fa.refine(task, posterior, simulations=200, seed=0)
    assert len(runs) == 200
    assert np.median(np.abs(np.array(runs[:20]) - 3.5)) < 3
    assert not better.exact
    grid = np.linspace(0, 6, 500)
    logs = stats.norm.logpdf(grid, *normal_posterior(OBSERVED["x"]))
    assert_matches(better["theta"], grid, logs, 0.3)
