"""`fa.predictive` with no second simulator, censored facts, and the export to ArviZ."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import deterministic, dist, sample
from foerster_async.support import Real, Sequence
from tests.causal.exact import explaining, identical, world
from tests.inference.untrained import untrained


async def sensors():
    level = yield sample("level", dist.Normal(0, 1))
    yield sample("y", dist.Normal(level, 1), shape=3)


async def test_replicates_follow_the_posterior_predictive_distribution():
    task = await fa.compile(sensors, targets=["level"])
    posterior = await fa.infer(task, {"y": [1.0, None, 2.0]}, draws=4000, seed=0)
    reports = []
    found = await fa.predictive(posterior, seed=0, on_progress=reports.append)
    assert list(found) == ["y"] and (reports[-1].phase, reports[-1].done) == ("predict", 4000)
    np.testing.assert_allclose(found["y"].mean(0), 1, atol=0.08)
    np.testing.assert_allclose(np.cov(found["y"].T), np.eye(3) + 1 / 3, atol=0.1)
    assert identical(found["y"], (await fa.predictive(posterior, seed=0))["y"])
    with pytest.raises(fa.FoersterError, match="Name it in targets="):
        found["level"]
    with pytest.raises(ValueError, match="there is none"):
        await fa.predictive(posterior, ahead=3)


async def test_a_loaded_model_replicates_from_its_stored_program():
    fitted = await untrained(sensors, targets=["level"])
    found = []
    for model in fitted, fa.thaw(fa.freeze(fitted)):
        posterior = await fa.infer(model, {"y": [1.0, 0.0, 2.0]}, seed=0, exact=False)
        found.append((await fa.predictive(posterior, seed=0))["y"])
    assert model.task is None and identical(*found)


async def test_an_observed_series_is_replicated_whole_through_its_gaps(mode):
    async def walk():
        y = yield sample("start", dist.Normal(0, 1))
        for step in range(3):
            y = yield sample(("y", step), dist.Normal(y, 1))

    task = await fa.compile(mode(walk), targets=["start"])
    latent = {"start": np.zeros(500), ("y", 1): np.full(500, 50)}
    found = await fa.predictive(explaining(task, {"y": [50.0, None, 50.0]}, latent), seed=0)
    assert stats.kstest(np.diff(found["y"], prepend=0).ravel(), "norm").pvalue > 1e-3


async def test_hidden_noise_is_drawn_again_unless_the_posterior_says_something_of_it():
    async def model(shared):
        cause = yield sample("cause", dist.Normal(0, 1))
        z = yield sample("z", dist.Normal(cause if shared else 0, 1))
        yield deterministic("total", z + cause)

    tasks = [await fa.compile(model, args=(shared,), hidden=["cause"]) for shared in (False, True)]
    own, shared = (explaining(task, {"total": 9.0}, {"z": np.full(500, 5)}) for task in tasks)
    found = await fa.predictive(own, seed=0)
    assert stats.kstest(found["total"] - 5, "norm").pvalue > 1e-3
    with pytest.raises(fa.UnsupportedError, match="may depend on 'cause'"):
        await fa.predictive(shared)


async def fragile():
    level = yield sample("level", dist.Normal(0, 1))
    y = yield sample("y", dist.Normal(level, 1))
    if y < level:
        raise ArithmeticError


def fragile_function(rng, parameters=None):
    level = parameters["level"] if parameters else rng.normal()
    error = rng.normal()
    return {"level": level, "y": level + (error if error > 0 else np.nan)}


@pytest.mark.parametrize("kind", ["boundary", "compiled"])
async def test_a_model_of_the_successful_runs_replicates_only_those(kind):
    schema, options = {"level": Real(), "y": Real()}, {"targets": ["level"]}
    task = fa.boundary(fragile_function, id="fragile", schema=schema, **options)
    if kind == "compiled":
        task = await fa.compile(fragile, **options)
    facts = explaining(task, {"y": 0.0}, {"level": np.arange(400)})
    with pytest.raises((ArithmeticError, fa.SimulationError)):
        await fa.predictive(facts)
    quick = {"simulations": 100, "budget": fa.Budget(updates=1), "holdout": fa.Holdout(0)}
    fitted = await fa.train(task, failures=fa.Failures(drop=True), seed=0, **quick)
    found = await fa.predictive(dataclasses.replace(facts, model=fitted), seed=0)
    assert stats.kstest(found["y"] - np.arange(400), "halfnorm").pvalue > 1e-3


def events(rng, parameters=None):
    rate = parameters["rate"] if parameters else rng.uniform(1, 5)
    return {"rate": rate, "times": sorted(rng.random(rng.poisson(rate)))}


async def compiled_events():
    rate = yield sample("rate", dist.Uniform(1, 5))
    yield deterministic("times", events((yield fa.rng()), {"rate": rate})["times"])


@pytest.mark.parametrize("kind", ["boundary", "compiled"])
async def test_lists_are_simulated_stored_and_replicated(kind, tmp_path):
    async def task_of(most):
        schema = {"times": Sequence(Real(), most=most)}
        if kind == "compiled":
            return await fa.compile(compiled_events, targets=["rate"], schema=schema)
        return fa.boundary(events, id="events", schema={"rate": Real(), **schema}, targets=["rate"])

    task = await task_of(30)
    bank = await fa.simulate(task, 200, seed=0, store=tmp_path)
    assert (await fa.simulate(task, 200, store=tmp_path)).fingerprint == bank.fingerprint
    lengths = np.isfinite(bank.columns["times"]).sum(1)
    assert lengths.min() == 0 and lengths.mean() == pytest.approx(3, abs=0.4)
    posterior = explaining(task, {"times": [0.5]}, {"rate": np.full(300, 4)})
    found = await fa.predictive(
        fa.Posterior(task, posterior.observation, {"rate": posterior["rate"]}), seed=0
    )
    assert np.mean([len(times) for times in found["times"]]) == pytest.approx(4, abs=0.4)
    short = await task_of(6)
    with pytest.raises(fa.FoersterError, match=r"'times' has \d+ items.*most=6"):
        await fa.simulate(short, 200, seed=0)
    kept = await fa.simulate(short, 200, seed=0, failures=fa.Failures(drop=True))
    assert kept.dropped.count == (lengths > 6).sum()


async def test_a_censored_fact_stays_inside_its_interval():
    task = await fa.compile(sensors, targets=["level"], causal=True)
    observed = {"y": [0.0, fa.between(2, np.inf), fa.between(-1, -0.5)]}
    posterior = await fa.infer(task, observed, draws=2000, seed=0)
    worlds = await fa.worlds(task, posterior, {"up": {"level": fa.shift(1)}})
    y, level = worlds.factual["y"], worlds.factual["level"]
    assert (y[:, 1] >= 2).all() and (np.abs(y[:, 2] + 0.75) <= 0.25).all()
    tail = stats.norm.sf(y[:, 1] - level) / stats.norm.sf(2 - level)
    assert stats.kstest(tail, "uniform").pvalue > 1e-3
    np.testing.assert_allclose(worlds["up"]["y"], y + 1)
    wrong = explaining(task, observed, {"level": [0], "y": [[0, 1, -0.7]]})
    with pytest.raises(fa.UnsupportedError, match="outside its observed interval"):
        await world(wrong, {})


async def test_a_new_group_is_drawn_from_a_replaced_prior():
    async def group():
        level = yield sample("level", dist.Normal(0, 1))
        yield sample("y", dist.Normal(level + (yield fa.given("dose")), 1))

    async def study():
        yield fa.repeat("group", group, count=range(1, 5))

    task = await fa.compile(study, targets=["level"], design={"dose": [0.0, 1.0]})
    table, priors = (
        {"group": ["a", "b"], "dose": [0, 1], "y": [9.0, 11.0]},
        {("group", "level"): dist.Normal(10, 2)},
    )
    posterior = await fa.infer(task, table, priors=priors, draws=4000, seed=0)
    y = (await fa.predictive(posterior, given={"group": ["new"], "dose": [0]}, seed=0))[
        "group", "y"
    ]
    assert (y.mean(), y.std()) == pytest.approx((10, np.sqrt(5)), abs=0.15)
