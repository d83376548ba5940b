"""Worlds and forecasts for a `scan`, and for many series under one `repeat`."""

import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import deterministic, dist, repeat, sample
from tests.causal.exact import explaining, identical, world

PUSH, X, Y = (("day", site) for site in ("push", "x", "y"))
DAYS = {"push": [0.0, 1.0, 0.0, 2.0, 0.0, 1.0], "y": [0.3, 1.4, 0.2, 2.6, 1.0, 1.9]}


async def day(state, keep):
    push = yield fa.given("push")
    x = yield sample("x", dist.Normal(keep * state + push, 0.1))
    yield sample("y", dist.Normal(x, 0.5))
    yield fa.result(x)


async def series():
    keep = yield sample("keep", dist.Uniform(0, 1))
    yield fa.scan("day", day, 0.0, keep, count=range(1, 9))


async def facts_of(simulator, draws=20):
    task = await fa.compile(simulator, targets=["keep", X], design={"day": DAYS}, causal=True)
    states = np.random.default_rng(0).normal(DAYS["y"], 0.3, (draws, 6))
    return explaining(task, {"day": DAYS}, {"keep": np.full(draws, 0.5), X: states})


async def test_an_intervention_from_a_step_on(mode):
    facts = await facts_of(mode(series))
    later = {"day": slice(3, None)}
    for interventions, effect in [
        ({"push": fa.shift(1, at=later)}, [1, 1.5, 1.75]),
        ({"push": fa.do(0, at=later)}, [-2, -1, -1.5]),
        ({"x": fa.shift(4, at={"day": 3})}, [4, 2, 1]),
        ({"x": fa.do([None] * 3 + [9, None, None])}, (9 - facts[X][:, 3:4]) * [1, 0.5, 0.25]),
    ]:
        changed = await world(facts, interventions)
        for site in X, Y:
            assert identical(changed[site][:, :3], facts[site][:, :3])
            np.testing.assert_allclose((changed[site] - facts[site])[:, 3:] - effect, 0, atol=1e-9)
    noise = (await fa.abduct(facts.model, facts)).noise[X]
    free = fa.replace(dist.Normal(np.arange(6.0), 1), at=later)
    replaced = await world(facts, {"x": free}, targets=[X])
    np.testing.assert_allclose(replaced[X][:, 3:], (noise + np.arange(6))[:, 3:])
    assert identical(replaced[X][:, :3], facts[X][:, :3])


async def test_a_policy_sees_the_steps_so_far(mode):
    def cancel_the_state(values):
        assert len(values["x"]) == len(values["push"])
        return -0.5 * values["x"][-1] if len(values["x"]) else 0.0

    facts = await facts_of(mode(series))
    noise = (await fa.abduct(facts.model, facts)).noise[X]
    changed = await world(facts, {"push": fa.do(cancel_the_state)})
    np.testing.assert_allclose(changed[X], 0.1 * noise, atol=1e-9)


async def test_an_observed_state_carries_a_change_back_to_earlier_sites(mode):
    async def step(last):
        yield deterministic("before", last)
        yield fa.result((yield sample("y", dist.Normal(last, 1))))

    async def walk():
        yield sample("unused", dist.Normal(0, 1))
        yield fa.scan("day", step, 0.0, count=4)

    task = await fa.compile(mode(walk), causal=True)
    facts = explaining(task, {"day": {"y": [1.0, 2.0, 3.0, 4.0]}}, {"unused": [0, 0]})
    changed = await world(facts, {"y": fa.do(10, at={"day": 1})}, targets=[("day", "before")])
    np.testing.assert_allclose(changed["day", "before"], [[0, 1, 10, 11]] * 2)
    forecast = await fa.predictive(facts, ahead=2)
    assert (forecast["day", "before"][:, 0] == 4).all()
    assert identical(forecast["day", "before"][:, 1], forecast[Y][:, 0])


async def test_a_forecast_goes_on_from_each_draws_last_state(mode):
    facts = await facts_of(mode(series), 300)
    found = await fa.predictive(facts, ahead=4, given={"push": [1.0, 2.0, 3.0, 4.0]}, seed=0)
    assert found.labels["day"] == [6, 7, 8, 9] and list(found) == [PUSH, X, Y]
    before = np.c_[facts[X][:, -1], found[X][:, :-1]]
    steps = (found[X] - 0.5 * before - [1, 2, 3, 4]) / 0.1
    assert stats.kstest(steps.ravel(), "norm").pvalue > 1e-3
    assert stats.kstest(((found[Y] - found[X]) / 0.5).ravel(), "norm").pvalue > 1e-3
    constant = await fa.predictive(facts, ahead=2, given={"push": 100})
    np.testing.assert_allclose(constant[X][:, 0], 100 + 0.5 * facts[X][:, -1], atol=0.6)
    for options, words in ({}, "no value of .*'push'"), ({"given": {"push": [1.0]}}, "has 1 steps"):
        with pytest.raises(ValueError, match=words):
            await fa.predictive(facts, ahead=2, **options)


async def test_new_inputs_draw_the_states_again_from_the_first_that_differs():
    facts = await facts_of(series)
    found = await fa.predictive(facts, given={"push": [0, 1, 100, 2, 0, 1, 0, 0, 0, 0]})
    assert identical(found[X][:, :2], facts[X][:, :2])
    assert found[X].shape == (20, 10) and (found[X][:, 2:5] > 20).all()


async def test_many_series_of_different_lengths(mode):
    async def step(left, chance):
        cases = yield sample("cases", dist.Binomial(left, chance))
        yield fa.result(left - cases)

    async def town(chance):
        yield fa.scan("day", step, 20, chance, count=range(1, 7))

    async def towns():
        chance = yield sample("chance", dist.Uniform(0, 1))
        yield repeat("town", town, chance, count=range(1, 4))

    cases = ("town", "day", "cases")
    table = {"town": ["b", "a", "a", "a", "a", "a"], "cases": [15, 4, 3, 3, 2, 1]}
    task = await fa.compile(mode(towns), targets=["chance"], causal=True)
    facts = explaining(task, table, {"chance": np.full(300, 0.4)})
    same = await world(facts, {"chance": fa.shift(0)})
    assert same[cases].tolist() == facts[cases].tolist()
    stopped = await world(facts, {"cases": fa.do(20, at={"town": "a", "day": 0})})
    assert stopped[cases][0].tolist() == [[20, 0, 0, 0, 0], [15, None, None, None, None]]
    found = await fa.predictive(facts, ahead=2, seed=0)
    assert found.labels["day"] == [[5, 6], [1, 2]]
    expected = np.outer([7, 5], [0.4, 0.24])
    np.testing.assert_allclose(found[cases].mean(0), expected, atol=0.25)
    assert (await fa.predictive(facts))[cases].mask[0].sum() == 4


async def test_a_forecast_goes_on_with_the_dates_and_with_the_trials_of_each_step():
    async def reading(x):
        yield sample("y", dist.Normal(x, 0.001))

    async def step(x):
        x = yield sample("x", dist.Normal(x + 1, 0.001))
        yield repeat("reading", reading, x, count=2)
        yield fa.result(x)

    async def climb():
        yield fa.scan("day", step, 0.0, count=range(1, 4))

    dates = np.array(["2020-01-01", "2020-01-08"], "datetime64[D]")
    table = {"day": dates.repeat(2), "y": [1.0, 1.0, 2.0, 2.0]}
    facts = explaining(await fa.compile(climb, causal=True), table, {X: [[1, 2]]})
    found = await fa.predictive(facts, ahead=3)
    assert list(map(str, found.labels["day"])) == ["2020-01-15", "2020-01-22", "2020-01-29"]
    np.testing.assert_allclose(found["day", "reading", "y"], [[[3, 3], [4, 4], [5, 5]]], atol=0.02)
    with pytest.raises(ValueError, match="pass ahead="):
        await fa.predictive(facts, given={**table, "day": table["day"] + 14})
    changed = await world(facts, {"x": fa.do(5, at={"day": dates[1]})})
    np.testing.assert_allclose(changed["day", "reading", "y"], [[[1, 1], [5, 5]]])


async def test_a_forecast_needs_the_state():
    async def step(level):
        level += (yield fa.rng()).normal()
        yield sample("y", dist.Normal(level, 1))
        yield fa.result(level)

    async def hidden_step(level):
        level = yield sample("level", dist.Normal(level, 1))
        yield sample("y", dist.Normal(level, 1))
        yield fa.result(level)

    async def walk(step):
        yield fa.scan("day", step, (yield sample("start", dist.Normal(0, 1))), count=3)

    for function, hidden in (step, []), (hidden_step, [("day", "level")]):
        task = await fa.compile(walk, args=(function,), hidden=hidden)
        facts = explaining(task, {"day": {"y": [1.0, 2.0, 3.0]}}, {"start": [0, 1]})
        assert (await fa.predictive(facts))[Y].shape == (2, 3)
        with pytest.raises(fa.UnsupportedError, match=r"Hidden randomness|does not hold"):
            await fa.predictive(facts, ahead=1)


async def test_a_forecast_does_not_ignore_a_new_constant_for_the_observed_groups():
    async def step(x, dose):
        x = yield sample("x", dist.Normal(x + dose, 0.001))
        yield fa.result(x)

    async def subject():
        yield fa.scan("day", step, 0.0, (yield fa.given("dose")), count=range(1, 4))

    async def study():
        yield sample("mu", dist.Normal(0, 1))
        yield repeat("subject", subject, count=range(1, 3))

    table = {"subject": [0, 0], "day": [0, 1], "dose": [1.0, 1.0], "x": [1.0, 2.0]}
    facts = explaining(await fa.compile(study, causal=True, design=table), table, {"mu": [0]})
    same = await fa.predictive(facts, ahead=1, given={"dose": 1.0})
    np.testing.assert_allclose(same["subject", "day", "x"], 3, atol=0.02)
    with pytest.raises(ValueError, match="dose"):
        await fa.predictive(facts, ahead=1, given={"dose": 5.0})
