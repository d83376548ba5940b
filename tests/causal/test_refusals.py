import dataclasses
import json
from typing import ClassVar

import anyio
import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import deterministic, dist, sample
from foerster_async.data.tables import Table
from tests.causal.exact import given_nothing, holding, identical, world
from tests.models import chain, gaussian


async def test_a_task_that_is_not_causal():
    facts = await given_nothing(gaussian, causal=False)
    with pytest.raises(fa.UnsupportedError, match="causal=True"):
        await fa.abduct(facts.model, facts)
    with pytest.raises(fa.UnsupportedError, match="causal=True"):
        await world(facts, {})


async def test_a_posterior_of_another_task():
    one, other = await given_nothing(gaussian), await given_nothing(chain, args=(2,))
    for facts in other, await fa.abduct(other.model, other):
        with pytest.raises(ValueError, match="another task"):
            await fa.worlds(one.model, facts, {})


async def implicit():
    a = yield sample("a", dist.Normal(0, 1))
    b = yield sample("b", dist.Implicit(lambda rng: a + rng.normal()))
    c = yield sample("c", dist.Normal(b, 1))
    yield sample("d", dist.Normal(c + a, 1))


async def test_a_site_with_no_coupling_matters_only_on_the_path():
    facts = await given_nothing(implicit)
    for interventions in {"a": fa.do(0)}, {"b": fa.replace(dist.Implicit(lambda rng: 0.0))}:
        with pytest.raises(fa.UnsupportedError, match="'b' has no coupling"):
            await world(facts, interventions)
    with pytest.raises(fa.UnsupportedError, match="'b' has no coupling"):
        await fa.abduct(facts.model, facts)
    abduction = await fa.abduct(facts.model, facts, targets=["c", "d"])
    assert list(abduction.noise) == list(abduction.couplings) == ["a", "c", "d"]
    np.testing.assert_allclose((await world(facts, {"b": fa.shift(1)}))["d"], facts["d"] + 1)
    cut = await world(facts, {"a": fa.shift(1), "b": fa.do(0)})
    np.testing.assert_allclose(cut["d"], facts["d"] - facts["b"] + 1, atol=1e-12)


async def with_hidden():
    a = yield sample("a", dist.Normal(0, 1))
    h = yield sample("h", dist.Normal(a, 1))
    x = yield sample("x", dist.Normal(h, 1))
    y = yield sample("y", dist.Normal(x + a, 1))
    twice = yield deterministic("twice", 2 * y)
    yield sample("after", dist.Normal(twice, 1))


async def test_a_hidden_site_matters_only_on_the_path():
    facts = await given_nothing(with_hidden, hidden=["h"])
    for site in "ah":
        with pytest.raises(fa.UnsupportedError, match="hidden site 'h'"):
            await world(facts, {site: fa.do(0)})
    with pytest.raises(fa.UnsupportedError, match="hidden site 'h'"):
        await fa.abduct(facts.model, facts)
    with pytest.raises(fa.UnsupportedError, match="policy cannot read 'h'"):
        await world(facts, {"y": fa.do(lambda v: v["h"])})
    changed = await world(facts, {"x": fa.do(0), "a": fa.shift(1)})
    np.testing.assert_allclose(changed["y"], facts["y"] - facts["x"] + 1, atol=1e-12)
    with pytest.raises(fa.FoersterError, match="no value for 'h'"):
        changed["h"]
    same = await world(facts, {})
    assert "h" not in same and all(identical(same[name], facts[name]) for name in facts)


async def test_hidden_noise_that_no_fact_depends_on_keeps_its_prior(mode):
    facts = await given_nothing(mode(with_hidden), 1000, hidden=["after"])
    worlds = await fa.worlds(facts.model, facts, {0: {}, 1: {"y": fa.shift(1)}}, seed=0)
    np.testing.assert_allclose(worlds[1]["after"], worlds[0]["after"] + 2, atol=1e-12)
    assert stats.kstest(worlds[0]["after"] - 2 * facts["y"], "norm").pvalue > 1e-3


async def test_a_hidden_deterministic_site_is_recomputed():
    facts = await given_nothing(with_hidden, hidden=["twice"])
    changed = await world(facts, {"y": fa.shift(1)})
    np.testing.assert_allclose(changed["after"], facts["after"] + 2, atol=1e-12)


async def test_setting_a_hidden_site_settles_its_summary():
    async def model():
        a = yield sample("a", dist.Normal(0, 1))
        coin = yield sample("coin", dist.Bernoulli(0.5))
        total = yield deterministic("total", a + coin)
        yield sample("y", dist.Normal(total, 1))

    facts = await given_nothing(model, hidden=["coin"])
    assert identical((await world(facts, {"coin": fa.do(1)}))["total"], facts["a"] + 1)
    with pytest.raises(fa.UnsupportedError, match="hidden site 'coin'"):
        await world(facts, {"a": fa.do(1)})


@pytest.mark.parametrize("source", ["rng", "await", "unseeded"])
async def test_hidden_randomness_matters_only_on_the_path(source):
    class Service:
        calls = 0

    async def model():
        a = yield sample("a", dist.Normal(0, 1))
        b = yield sample("b", dist.Normal(a, 1))
        if source == "await":
            await anyio.sleep(0)
        extra = (yield fa.rng()).normal() if source == "rng" else np.random.normal()
        Service.calls += 1
        reply = yield deterministic("reply", b + extra)
        yield sample("y", dist.Normal(reply, 1))

    facts = await given_nothing(model, 50)
    Service.calls = 0
    with pytest.raises(fa.UnsupportedError, match="hidden randomness"):
        await world(facts, {"a": fa.do(0)})
    with pytest.raises(fa.UnsupportedError, match="hidden randomness"):
        await fa.abduct(facts.model, facts)
    before = await world(facts, {"a": fa.do(0)}, targets=["b"])
    np.testing.assert_allclose(before["b"], facts["b"] - facts["a"], atol=1e-12)
    last = await world(facts, {"y": fa.do(lambda v: v["reply"])})
    assert identical(last["y"], facts["reply"])
    assert identical((await world(facts, {}))["y"], facts["y"])
    assert Service.calls == 0


async def test_an_embedding_is_a_fact_only_where_its_features_were_given():
    async def model():
        a = yield sample("a", dist.Normal(0, 1))
        yield sample("features", dist.Normal(a, 1), shape=2)

    task = await fa.compile(model, causal=True, schema={"features": fa.support.Embedding(2)})
    facts = holding(task, {"a": [0.0, 1.0]})
    seen = Table(1, {"features": np.array([[3.0, 4.0]])}, {"features": np.ones((1, 2), bool)})
    changed = await world(dataclasses.replace(facts, observation=seen), {"a": fa.do(1)})
    assert changed["features"].tolist() == [[4, 5], [3, 4]]


@pytest.mark.parametrize("where", ["middle", "end"])
async def test_a_newly_reached_site(where):
    async def model():
        k = yield sample("k", dist.Categorical([1, 1]))
        if where == "end":
            yield sample("y", dist.Normal(0, 1))
        for i in range(2, k):
            yield sample(("extra", i), dist.Normal(0, 1))
        if where == "middle":
            yield sample("y", dist.Normal(0, 1))

    with pytest.raises(fa.UnsupportedError, match=r"newly reached.*\('extra', 2\)"):
        await world(await given_nothing(model), {"k": fa.do(3)})


async def test_draws_that_break_a_bound(mode):
    async def model():
        u = yield sample("u", dist.Exponential(rate=1))
        yield sample("x", dist.Uniform(0, json.loads(json.dumps(u))), shape=3)

    task = await fa.compile(mode(model), causal=True)
    facts = holding(task, {"u": [1.0, 0.8, 2.0], "x": [[0.2, 0.5, 0.9]] * 3}, ["x"])
    with pytest.raises(fa.UnsupportedError, match=r"'x' has a value.* 1 of 3 draws.*draw 1"):
        await world(facts, {})
    abduction = await fa.abduct(facts.model, facts, impossible="drop")
    assert abduction.kept.tolist() == [0, 2]
    worlds = await fa.worlds(facts.model, abduction, {"w": {"u": fa.do(4)}})
    np.testing.assert_allclose(worlds["w"]["x"], [[0.8, 2, 3.6], [0.4, 1, 1.8]])
    assert "1 of 3 draws were impossible" in worlds.warnings[0]


async def test_a_draw_that_contradicts_a_derived_or_an_observed_value(mode):
    facts = await given_nothing(mode(with_hidden))
    wrong = holding(facts.task, {**facts.columns, "twice": facts["twice"] + 0.01})
    with pytest.raises(fa.UnsupportedError, match="'twice' contradicts"):
        await fa.abduct(wrong.model, wrong, impossible="drop")
    with pytest.raises(fa.UnsupportedError, match="'x' contradicts its observed value in 199"):
        await world(holding(facts.task, facts.columns, ["x"]), {})


class Doubled(dist.Distribution):
    parameters: ClassVar = {"loc": 0}

    def __init__(self, loc):
        self.loc = loc

    def push(self, noise):
        return self.loc + 2 * noise


class Coupled(Doubled):
    def abduct(self, value, rng):
        return (value - self.loc) / 2


class Mistaken(Doubled):
    def abduct(self, value, rng):
        return value - self.loc


async def custom(kind):
    a = yield sample("a", dist.Normal(0, 1))
    yield sample("y", kind(a), shape=2)


async def test_a_custom_mechanism(mode):
    facts = await given_nothing(mode(custom), args=(Coupled,))
    np.testing.assert_allclose((await world(facts, {"a": fa.shift(1)}))["y"], facts["y"] + 1)
    assert "Coupled" in (await fa.abduct(facts.model, facts)).couplings["y"]
    for kind, words in (Doubled, "has no coupling"), (Mistaken, "does not invert"):
        with pytest.raises(fa.UnsupportedError, match=words):
            await world(await given_nothing(mode(custom), args=(kind,)), {"a": fa.shift(1)})


async def assorted():
    yield sample("flag", dist.Flip(0.5))
    yield sample("shares", dist.Dirichlet([1, 1, 1]))
    yield fa.call(chain, 3)
    x = yield sample("x", dist.Normal(0, 1), shape=3)
    yield deterministic("total", x.sum())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: [], "must be a mapping"),
        (lambda: {"x": fa.do(0)}, "Name each world"),
        (lambda: {"w": {"x": 0.0}}, "Wrap it in fa.do"),
        (lambda: {"w": {"totl": fa.do(0)}}, "Did you mean 'total'"),
        (lambda: {"w": {"x": fa.do([1, 2])}}, r"'x' has the shape \(2,\)"),
        (lambda: {"w": {"x": fa.do([[1], [2], [3]])}}, r"'x' has the shape \(3, 1\)"),
        (lambda: {"w": {"state": fa.do([1, 2])}}, r"'state' has the shape \(2,\)"),
        (lambda: {"w": {"total": fa.do(np.zeros(20))}}, "give fa.do a function"),
        (lambda: {"w": {"total": fa.do(np.nan)}}, "'total' must be set to finite"),
        (lambda: {"w": {"total": fa.shift(np.inf)}}, "'total' must be set to finite"),
        (lambda: {"w": {"total": fa.do("1")}}, "'total'.*Convert text"),
        (lambda: {"w": {"flag": fa.shift(1)}}, "no shift"),
        (lambda: {"w": {"state": fa.do(0), ("state", 1): fa.do(1)}}, "intervenes twice"),
        (lambda: {"w": {"total": fa.replace(dist.Normal(0, 1))}}, "is deterministic"),
        (lambda: {"w": {"x": fa.replace(dist.Normal([0, 0], 1))}}, "cannot replace"),
        (lambda: {"w": {"flag": fa.replace(dist.Dirichlet([1, 1]))}}, "cannot replace"),
        (lambda: {"w": {"x": fa.replace(dist.Normal(0, -1))}}, "needs .*positive"),
        (lambda: fa.replace(3.0), "distribution"),
        (lambda: fa.do(dist.Normal(0, 1)), "fa.replace"),
        (lambda: fa.do(None), "sets nothing"),
        (lambda: fa.do(anyio.sleep), "not async"),
        (lambda: fa.shift(abs), "a number or an array"),
    ],
)
async def test_bad_interventions(make, words):
    facts = await given_nothing(assorted, 20)
    with pytest.raises(fa.FoersterError, match=words) as caught:
        await fa.worlds(facts.model, facts, make())
    assert isinstance(caught.value, ValueError | TypeError)


async def test_bad_arguments():
    facts = await given_nothing(gaussian)
    with pytest.raises(TypeError, match="must be a Fitted"):
        await fa.worlds(facts, facts.model, {})
    with pytest.raises(TypeError, match="must be a Posterior"):
        await fa.abduct(facts.model, {"x": 1.0})
    with pytest.raises(ValueError, match="'error' or 'drop'"):
        await fa.abduct(facts.model, facts, impossible="ignore")
    with pytest.raises(ValueError, match="targets is empty"):
        await world(facts, {}, targets=[])
    huge = holding(facts.task, dict.fromkeys("zxy", np.broadcast_to(0.0, 2**31)))
    with pytest.raises(ValueError, match="the limit is"):
        await world(huge, {})
