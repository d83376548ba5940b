import json

import anyio
import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import deterministic, dist, sample
from tests.causal.exact import given_nothing, holding, identical
from tests.models import chain, gaussian


async def forecast(state, steps=3):
    for step in range(steps):
        state = yield sample(("ahead", step), dist.Normal(state, 1))
    yield deterministic("last", state)


async def test_each_draw_goes_on_with_fresh_noise(mode):
    facts = await given_nothing(chain, 2000, args=(4,))
    future = mode(forecast)
    found = await fa.predictive(facts, lambda draw: future(100 * draw["state"][-1]), seed=0)
    assert list(found) == [("ahead", 0), ("ahead", 1), ("ahead", 2), "last"]
    steps = np.diff(found["ahead"], prepend=100 * facts["state"][:, -1:])
    assert stats.kstest(steps.ravel(), "norm").pvalue > 1e-3
    # The facts were simulated with the same seed.
    assert np.abs(np.corrcoef(steps.T, facts["state"].T)[:3, 3:]).max() < 0.08


async def test_a_seed_fixes_the_noise_however_the_function_runs():
    facts = await given_nothing(gaussian)

    async def run(function, seed):
        return (await fa.predictive(facts, function, seed=seed))["last"]

    batched = await run(lambda draw: forecast(draw["z"]), 1)
    plain = await run(lambda draw: forecast(json.loads(json.dumps(dict(draw)))["z"]), 1)
    np.testing.assert_allclose(batched, plain, atol=1e-12)
    assert not identical(batched, await run(lambda draw: forecast(draw["z"]), 2))
    assert not identical(*[await run(lambda draw: forecast(0), None) for _ in range(2)])


async def test_a_traceable_simulator_is_batched_with_its_branches_and_labels():
    class Counter:
        runs = 0

    async def past():
        yield sample("kind", dist.Categorical({"low": 1, "high": 1}))
        yield sample("k", dist.Binomial(3, 0.5))
        yield sample("a", dist.Normal(0, 1))
        yield sample("b", dist.Normal(0, 1))

    async def future(draw):
        Counter.runs += 1
        level = {"low": 1, "high": 10}[draw["kind"]] * len(range(draw["k"]))
        yield deterministic("y", level + (draw["b"] if draw["a"] > 3.5 else 0.0))

    facts = await given_nothing(past, 30_000)
    level = np.where(facts["kind"] == "low", 1, 10) * facts["k"]
    expected = level + np.where(facts["a"] > 3.5, facts["b"], 0)
    assert identical((await fa.predictive(facts, future))["y"], expected)
    assert Counter.runs < 1000


async def test_a_simulator_that_awaits_runs_many_draws_at_a_time():
    waiting, most = 0, 0

    async def future(draw):
        nonlocal waiting, most
        most = max(most, waiting := waiting + 1)
        await anyio.sleep(0.001)
        waiting -= 1
        yield deterministic("y", draw["z"] + (yield fa.rng()).uniform())

    facts = await given_nothing(gaussian)
    first, second = [(await fa.predictive(facts, future, seed=0))["y"] for _ in range(2)]
    assert identical(first, second) and most > 1
    assert stats.kstest(first - facts["z"], "uniform").pvalue > 1e-3


async def test_a_simulator_written_in_jax():
    import jax.numpy as jnp

    facts = await given_nothing(gaussian)

    async def future(draw):
        yield deterministic("y", jnp.tanh(draw["z"]))

    found = await fa.predictive(facts, future)
    np.testing.assert_allclose(found["y"], np.tanh(facts["z"]), atol=1e-6)


async def test_a_draw_has_derived_values_and_never_a_hidden_one():
    async def past():
        a = yield sample("a", dist.Normal(0, 1))
        yield deterministic("twice", 2 * a)
        yield sample("h", dist.Normal(a, 1))

    facts = holding(await fa.compile(past, hidden=["h"]), {"a": [1.0, 2.0]})
    found = await fa.predictive(facts, lambda draw: forecast(draw["twice"], 0))
    assert found["last"].tolist() == [2, 4]
    for name, words in ("h", "it is hidden"), ("twise", "Did you mean 'twice'"):
        with pytest.raises(fa.FoersterError, match=words):
            await fa.predictive(facts, lambda draw, name=name: forecast(draw[name]))


async def test_a_draw_that_fails_is_an_error_and_is_not_replaced(mode):
    async def future(z):
        yield sample("y", dist.Normal(0, z))

    facts = holding(await fa.compile(gaussian), dict.fromkeys("zxy", np.r_[np.ones(999), -1]))
    with pytest.raises(fa.SimulationError, match=r"(?s)'y'.*row 999"):
        await fa.predictive(facts, lambda draw: mode(future)(draw["z"]))


async def test_bad_functions():
    async def nothing():
        yield fa.result(1)

    facts = await given_nothing(gaussian)
    for function, words in [
        ({"z": 1.0}, "a function of one draw"),
        (lambda draw: draw["z"], "must give a simulator's generator"),
        (lambda draw: anyio.sleep(0), "gave a coroutine"),
        (lambda draw: nothing(), "no sites"),
        (lambda draw: forecast(0, 1 + (draw["z"] > 0)), "only some runs"),
    ]:
        with pytest.raises(fa.FoersterError, match=words):
            await fa.predictive(facts, function)
