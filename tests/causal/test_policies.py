import math

import numpy as np
import pytest

import foerster_async as fa
from foerster_async import dist, sample
from foerster_async.causal import policies
from tests.causal.exact import given_nothing, identical, world


async def patient():
    yield sample("sick", dist.Flip(0.5))
    yield sample("group", dist.Categorical({"young": 3, "old": 1}))
    yield sample("visits", dist.Poisson(2.0))
    yield sample("readings", dist.Normal(0, 1), shape=3)
    x = yield sample("x", dist.Normal(0, 1))
    dose = yield sample("dose", dist.Normal(x, 1))
    yield sample("y", dist.Normal(dose, 1))


def refuses_extremes(v):
    assert abs(v["x"]) < 100
    return v["x"]


POLICIES = {
    "branch": lambda v: 1.0 if v["x"] > 0 else -v["x"],
    "mean": lambda v: v["x"] - np.mean(v["readings"]),
    "mean of a number": lambda v: v["x"] - np.mean(v["x"]),
    "first": lambda v: v["readings"][0],
    "all": lambda v: v["x"] if np.all(v["x"] < 2) else 0,
    "length": lambda v: len(v["readings"]),
    "identity": lambda v: 5 if v["sick"] is True else 0,
    "labels": lambda v: {"young": 1, "old": 2}[v["group"]] * math.exp(v["x"]),
    "count": lambda v: sum(range(v["visits"])),
    "rare read": lambda v: v["readings"][1] if v["x"] > 2.5 else 0.0,
    "later": lambda v: v.get("y", 3.0) + len(v),
    "text": lambda v: float(f"{v['x']:.1f}"),
    "assert": refuses_extremes,
}


@pytest.fixture(params=["traced", "called"])
def tracing(request, monkeypatch):
    monkeypatch.setattr(policies, "FEWEST_TRACED", 1 if request.param == "traced" else math.inf)


async def test_a_policy_means_what_it_does_to_one_draw(tracing):
    facts = await given_nothing(patient, 1000)
    worlds = await fa.worlds(
        facts.model, facts, {name: {"dose": fa.do(policy)} for name, policy in POLICIES.items()}
    )
    earlier = ["sick", "group", "visits", "x"]
    draws = [
        {"readings": facts["readings"][i], **{name: facts[name].item(i) for name in earlier}}
        for i in range(facts.draws)
    ]
    for name, policy in POLICIES.items():
        doses = np.array([policy(draw) for draw in draws], float)
        np.testing.assert_allclose(worlds[name]["dose"], doses, atol=1e-12, err_msg=name)
        np.testing.assert_allclose(worlds[name]["y"], facts["y"] - facts["dose"] + doses, atol=1e-9)


async def test_a_traceable_policy_is_not_called_for_each_draw():
    class Counter:
        calls = 0

    def policy(v):
        Counter.calls += 1
        return v["x"] if v["sick"] else 0.0

    facts = await given_nothing(patient, 20_000)
    changed = await world(facts, {"dose": fa.do(policy)})
    assert identical(changed["dose"], np.where(facts["sick"], facts["x"], 0.0))
    assert Counter.calls < 500


async def test_a_later_batch_may_bring_a_value_that_the_first_lacked():
    facts = await given_nothing(patient, 17_000)
    columns = {**facts.columns, "visits": np.r_[np.arange(16_999) % 2, 30]}
    facts = fa.Posterior(facts.model, facts.observation, columns)
    changed = await world(facts, {"dose": fa.do(lambda v: len(range(v["visits"])))})
    assert identical(changed["dose"], facts["visits"].astype(float))


async def test_a_random_policy_draws_for_each_draw(tracing):
    rng = np.random.default_rng(0)
    changed = await world(await given_nothing(patient), {"dose": fa.do(lambda _: rng.normal())})
    assert len(set(changed["dose"])) == 200


async def test_a_policy_sees_this_worlds_values_and_cannot_spoil_them(mode, tracing):
    def spoiling(v):
        v["readings"][0] = 100
        return v["x"]

    facts = await given_nothing(mode(patient))
    changed = await world(facts, {"x": fa.shift(1), "dose": fa.do(spoiling)})
    assert identical(changed["dose"], facts["x"] + 1)
    assert identical(changed["readings"], facts["readings"]) and facts["readings"].max() < 100


@pytest.mark.parametrize(
    ("policy", "error", "words"),
    [
        (lambda v: v["y"], KeyError, "only the sites before its own"),
        (lambda v: v["X"], KeyError, "Did you mean 'x'"),
        (lambda v: None, TypeError, "'dose' holds numbers"),
        (lambda v: math.nan if v["x"] > 2 else 0, ValueError, "finite"),
        (lambda v: v["readings"], ValueError, r"shape \(3,\)"),
        (lambda v: 1 / v["visits"], ZeroDivisionError, "division"),
    ],
)
async def test_a_faulty_policy(policy, error, words, tracing):
    with pytest.raises(error, match=words):
        await world(await given_nothing(patient), {"dose": fa.do(policy)})
