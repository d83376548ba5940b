import dataclasses
import math

import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import deterministic, dist, sample
from tests.causal.exact import given_nothing, holding, identical, untraced, world
from tests.models import chain, gaussian


async def test_the_two_modes_are_what_they_say():
    assert (await fa.compile(gaussian)).compilation.vectorized
    assert not (await fa.compile(untraced(gaussian))).program.rules


async def test_each_kind_of_intervention_keeps_the_noise(mode):
    facts = await given_nothing(mode(gaussian))
    z, x, y = (facts[name] for name in "zxy")
    own_x, own_y = x - z, y - 2 * x - z
    worlds = await fa.worlds(
        facts.model,
        facts,
        {
            "do": {"z": fa.do(0)},
            "shift": {"x": fa.shift(1.5)},
            "replace": {"x": fa.replace(dist.Exponential(rate=2))},
            "scipy": {"x": fa.replace(stats.expon(scale=0.5))},
            "policy": {"x": fa.do(lambda v: 1 if v["z"] > 0 else v["z"])},
            "both": {"z": fa.do(2.0), "x": fa.shift(-1)},
        },
    )
    exponential = stats.expon(scale=0.5).ppf(stats.norm.cdf(own_x))
    expected = {
        "do": (0 * z, own_x),
        "shift": (z, x + 1.5),
        "replace": (z, exponential),
        "scipy": (z, exponential),
        "policy": (z, np.where(z > 0, 1, z)),
        "both": (2 + 0 * z, 1 + own_x),
    }
    assert list(worlds) == list(expected)
    for name, (new_z, new_x) in expected.items():
        assert identical(worlds[name]["z"], new_z)
        np.testing.assert_allclose(worlds[name]["x"], new_x, atol=1e-12)
        np.testing.assert_allclose(worlds[name]["y"], 2 * new_x + new_z + own_y, atol=1e-12)
    np.testing.assert_allclose(worlds.abduction.noise["y"], own_y, atol=1e-12)


async def switched():
    on = yield sample("on", dist.Flip(0.5))
    a = yield sample("a", dist.Gamma(2.0, scale=1.0), shape=3)
    b = yield sample("b", dist.Gamma(a + 1, scale=0.7))
    total = yield deterministic("total", np.sqrt(b[1:]).sum())
    yield sample("c", dist.Beta(1 + (b[0] if on else total), 2.0))


async def test_a_value_stays_to_the_bit_wherever_its_inputs_do(mode):
    facts = await given_nothing(mode(switched))
    # A network's draws are not the push of any float, so no round trip gives them back.
    rounded = {n: np.round(facts[n], 6) + 1e-7 for n in "abc"}
    facts = holding(facts.task, {"on": facts["on"], **rounded})
    changed, on = await world(facts, {"a": fa.do([9.0, None, None])}), facts["on"]
    assert (changed["a"][:, 0] == 9).all() and identical(changed["a"][:, 1:], facts["a"][:, 1:])
    assert identical(changed["b"][:, 1:], facts["b"][:, 1:])
    assert identical(changed["total"], (await world(facts, {}))["total"])
    assert identical(changed["c"][~on], facts["c"][~on])
    assert (changed["c"][on] != facts["c"][on]).all()
    for nothing in (
        {"a": fa.shift(0)},
        {"a": fa.replace(dist.Gamma(2.0, scale=1.0))},
        {"a": fa.do([None] * 3)},
    ):
        same = await world(facts, nothing)
        assert all(identical(same[name], facts[name]) for name in "abc")


async def test_rows_that_leave_the_batch_keep_their_bits_too():
    async def model():
        u = yield sample("u", dist.Uniform(0, 1))
        v = yield sample("v", dist.Gamma(2.0, scale=1.0))
        w = yield deterministic("w", np.exp(np.sin(v)) + (u if u < 0.2 else 0))
        yield sample("y", dist.Gamma(w, scale=1.0))

    facts = await given_nothing(model)
    moved, far = await world(facts, {"u": fa.shift(0.5)}), facts["u"] >= 0.2
    assert 0 < (moved["u"] > 1).sum() < facts.draws
    assert all(identical(moved[name][far], facts[name][far]) for name in "wy")


async def test_stems(mode):
    facts = await given_nothing(mode(chain), args=(4,))
    errors = facts["sensor"] - facts["state"]
    for value, states in (1.0, [1, 1, 1, 1]), ([1, 2, 3, 4], [1, 2, 3, 4]):
        changed = await world(facts, {"state": fa.do(value)})
        np.testing.assert_allclose(changed["sensor"], errors + states, atol=1e-12)
    changed = await world(facts, {"state": fa.do([None, None, 5, None])})
    assert identical(changed["state"][:, :2], facts["state"][:, :2])
    moved = changed["state"] - facts["state"]
    np.testing.assert_allclose(moved[:, 3], 0.8 * (5 - facts["state", 2]), atol=1e-12)
    changed = await world(facts, {"state": fa.shift([1, 0, 0, 1])})
    np.testing.assert_allclose(changed["state"] - facts["state"], [[1, 0.8, 0.64, 1.512]] * 200)
    changed = await world(facts, {"sensor": fa.do(lambda v: v["state"].sum())})
    np.testing.assert_allclose(changed["sensor"], facts["state"].cumsum(1), atol=1e-12)


async def test_deterministic_sites_can_be_set(mode):
    async def model():
        a = yield sample("a", dist.Normal(0, 1))
        pair = yield deterministic("pair", [a, 2 * a])
        double = yield deterministic("double", pair[1])
        yield sample("y", dist.Normal(double + pair[0], 1))

    facts = await given_nothing(mode(model))
    a, own = facts["a"], facts["y"] - 3 * facts["a"]
    for interventions, mean in [
        ({"double": fa.do(7)}, 7 + a),
        ({"double": fa.shift(1)}, 3 * a + 1),
        ({"pair": fa.do([1, None])}, 2 * a + 1),
        ({"pair": fa.do(lambda v: [0, v["a"]])}, a),
    ]:
        changed = await world(facts, interventions)
        np.testing.assert_allclose(changed["y"], mean + own, atol=1e-12)
        assert identical(changed["a"], a)


async def test_a_single_row_keeps_the_simulators_own_containers():
    async def model():
        a = yield sample("a", dist.Normal(0, 1))
        b = yield sample("b", dist.Normal(0, 1))
        listed = yield deterministic("listed", [a])
        yield deterministic("length", len(listed + [b]) * b)  # noqa: RUF005

    facts = await given_nothing(untraced(model))
    assert ((await world(facts, {"b": fa.do(1)}))["length"] == 2).all()


async def test_a_value_that_the_trace_never_tried_runs_the_generator():
    async def model():
        other = yield sample("other", dist.Normal(0, 1))
        k = yield sample("k", dist.Categorical([1, 1, 1]))
        steps = yield deterministic("steps", float(len(range(k))))
        yield sample("y", dist.Normal(other if len(range(k)) > 5 else 0.0, 1))
        yield deterministic("twice", 2 * steps)

    facts = await given_nothing(model)
    assert facts.task.compilation.vectorized and not facts.task.parents["y"]
    seven = await world(facts, {"k": fa.do(7)})
    assert (seven["twice"] == 14).all()
    np.testing.assert_allclose(seven["y"], facts["y"] + facts["other"], atol=1e-12)
    some = await world(facts, {"k": fa.shift(4)})
    assert identical(some["steps"], facts["k"] + 4.0)
    assert identical(some["y"] != facts["y"], facts["k"] == 2)


async def test_a_label_from_another_branch_is_not_taken_for_a_traced_one():
    async def model():
        wide = yield sample("wide", dist.Flip(0.5))
        k = yield sample("k", dist.Categorical([1, 1, 1, 1]) if wide else dist.Bernoulli(0.5))
        yield deterministic("steps", len(range(k)))

    facts = await given_nothing(model)
    assert ((await world(facts, {"k": fa.do(3)}))["steps"] == 3).all()


async def test_labels_old_and_new(mode):
    async def model():
        drug = yield sample("drug", dist.Categorical({"a": 1, "bb": 1}))
        size = yield deterministic("size", "large" if len(drug) > 1 else "small")
        yield sample("y", dist.Normal(len(drug) + (10 if size == "large" else 0), 1))

    facts = await given_nothing(mode(model))
    own = facts["y"] - np.where(facts["drug"] == "a", 1, 12)
    for label, mean in ("a", 1), ("bb", 12), ("placebo", 17):
        for intervention in fa.do(label), fa.do(lambda _, label=label: label):
            changed = await world(facts, {"drug": intervention})
            assert (changed["drug"] == label).all()
            np.testing.assert_allclose(changed["y"], mean + own, atol=1e-12)
    changed = await world(facts, {"size": fa.do("large")})
    np.testing.assert_allclose(changed["y"] - facts["y"], 10 * (facts["drug"] == "a"), atol=1e-12)


async def test_tuple_and_array_labels(mode):
    async def model():
        move = yield sample("move", dist.Categorical([1, 1], values=[(0, 1), (1, 0)]))
        yield deterministic("x", float(move[0]))
        yield sample("letters", dist.Categorical({"a": 1, "b": 1}), shape=2)

    facts = await given_nothing(mode(model))
    for move in (1, 0), (5, 5):
        changed = await world(facts, {"move": fa.do(move), "letters": fa.do(["new", None])})
        assert changed["move"].tolist() == [move] * 200 and (changed["x"] == move[0]).all()
        assert changed["letters"].tolist() == [["new", old] for old in facts["letters"][:, 1]]


async def test_values_take_the_sites_type_where_they_fit(mode):
    async def model():
        flag = yield sample("flag", dist.Flip(0.5))
        k = yield sample("k", dist.Poisson(2.0))
        yield deterministic("y", flag + 2 * k)

    facts = await given_nothing(mode(model))
    for flag, k in (1, 3.0), (np.True_, np.float32(3)), (np.array(1.0), np.int8(3)):
        changed = await world(facts, {"flag": fa.do(flag), "k": fa.do(k)})
        assert identical(changed["flag"], np.ones(200, bool))
        assert identical(changed["k"], np.full(200, 3))
    assert ((await world(facts, {"flag": fa.do(0.25), "k": fa.do(0.5)}))["y"] == 1.25).all()


async def test_the_simulators_own_error_arrives_as_itself(mode):
    async def model():
        x = yield sample("x", dist.Normal(5, 0.1))
        if x > 50:
            raise OverflowError("too hot")
        yield deterministic("root", math.sqrt(x))
        yield sample("y", dist.Normal(0, x))

    facts = await given_nothing(mode(model))
    with pytest.raises(OverflowError, match="too hot") as caught:
        await world(facts, {"x": fa.do(60)})
    assert "In the world 'w'." in caught.value.__notes__
    with pytest.raises(ValueError, match=r"math domain|nonnegative"):
        await world(facts, {"x": fa.do(-1)})
    with pytest.raises(fa.SimulationError, match=r"'y'.*for every draw\.\n"):
        await world(facts, {"x": fa.do(0)})


async def test_multivariate_sites(mode):
    async def model():
        s = yield sample("s", dist.Uniform(1, 2))
        yield sample("v", dist.MultivariateNormal([s, 0], s**2 * np.array([[1, 0.5], [0.5, 1]])), 2)
        yield sample("shares", dist.Dirichlet([s, 1, 1]))

    facts = await given_nothing(mode(model), 1000)
    changed, s = await world(facts, {"s": fa.do(2)}), facts["s"][:, None, None]
    np.testing.assert_allclose(changed["v"], 2 * facts["v"] / s, atol=1e-12)
    ratios = (d["shares"][:, 1] / d["shares"][:, 2] for d in (changed, facts))
    np.testing.assert_allclose(*ratios, rtol=1e-7)
    assert stats.kstest(changed["shares"][:, 0], stats.beta(2, 2).cdf).pvalue > 1e-3
    plain = await world(facts, {"v": fa.replace(dist.Normal(0, 1))})
    assert abs(np.corrcoef(plain["v"].reshape(-1, 2).T)[0, 1]) < 0.08


async def test_a_simulator_written_in_jax():
    import jax.numpy as jnp

    async def model():
        a = yield sample("a", dist.Uniform(0, 1))
        b = yield sample("b", dist.Normal(0, 1))
        pair = yield deterministic("pair", jnp.exp(jnp.array([a, b])))
        yield sample("y", dist.Normal(pair.at[0].add(1.0), 1))

    facts = await given_nothing(model, 50)
    for a in 0.5, 2.0:
        changed = await world(facts, {"a": fa.do(a)})
        moved = changed["y"][:, 0] - facts["y"][:, 0]
        np.testing.assert_allclose(moved, np.exp(a) - np.exp(facts["a"]), atol=1e-5)
        assert identical(changed["y"][:, 1], facts["y"][:, 1])


async def test_targets_narrow_the_worlds():
    facts = await given_nothing(gaussian)
    narrow = await world(facts, {"z": fa.do(1)}, targets="x")
    assert list(narrow) == ["x"]
    assert identical(narrow["x"], (await world(facts, {"z": fa.do(1)}))["x"])
    with pytest.raises(fa.FoersterError, match="left out by targets"):
        narrow["y"]


async def test_results_are_read_only_and_can_be_shown():
    facts = await given_nothing(chain, args=(2,))
    worlds = await fa.worlds(facts.model, facts, {0.5: {("state", 1): fa.do(0.5)}})
    with pytest.raises(ValueError, match="read-only"):
        worlds[0.5]["state", 0][0] = 1
    assert identical(worlds.factual["state"], facts["state"])
    assert worlds[0.5].summary()["state[1]"].mean == 0.5
    assert worlds[0.5].to_pandas().shape == (200, 4)
    assert "sensor[1]" in repr(worlds[0.5]) and "200 draws" in repr(worlds)
    assert "state" in worlds[0.5] and "other" not in worlds[0.5] and 1 not in worlds


async def test_more_draws_than_one_batch():
    facts = await given_nothing(gaussian, 20_000)
    changed = await world(facts, {"x": fa.shift(1)})
    np.testing.assert_allclose(changed["y"], facts["y"] + 2, atol=1e-12)


async def trial(drift):
    dose = yield sample("dose", dist.Normal(0, 1))
    yield sample("rt", dist.Normal(drift + dose, 1))
    yield sample("choice", dist.Bernoulli(0.5))


async def session():
    drift = yield sample("drift", dist.Normal(0, 1))
    yield fa.repeat("trial", trial, drift, count=range(2, 6))


async def test_a_world_has_only_the_trials_that_were_observed(mode):
    facts = await given_nothing(mode(session), 30)
    rt, dose = facts["trial", "rt"], facts["trial", "dose"]
    assert rt.shape == (30, 2)
    for interventions, expected in [
        ({}, rt),
        ({"drift": fa.shift(1)}, rt + 1),
        ({("trial", "dose"): fa.do([1, 2])}, rt - dose + [1, 2]),
        ({("trial", "dose"): fa.shift([1, 0]), ("trial", "choice"): fa.do(3)}, rt + np.eye(2)[0]),
        ({("trial", "dose"): fa.replace(dist.Normal([1, 2], 1))}, rt + np.arange(1, 3)),
        ({("trial", "rt"): fa.do(lambda v: v["trial", "dose"].mean())}, dose @ np.ones((2, 2)) / 2),
    ]:
        changed = await world(facts, interventions)
        np.testing.assert_allclose(changed["trial", "rt"], expected, atol=1e-12)
    assert (await fa.abduct(facts.model, facts)).noise["trial", "choice"].shape == (30, 2)


async def test_a_traced_simulator_is_never_run_row_by_row():
    class Counter:
        runs = 0

    async def model():
        Counter.runs += 1
        yield fa.call(switched)
        kind = yield sample("kind", dist.Categorical({"x": 1, "y": 1}))
        yield sample("k", dist.Poisson(2.0) if kind == "x" else dist.Binomial(9, 0.5))
        yield fa.call(session)

    facts = await given_nothing(model)
    Counter.runs = 0
    for interventions in [
        {"on": fa.do(True), "kind": fa.do("y"), "k": fa.do(3), "drift": fa.shift(1)},
        {"a": fa.do([1, None, 2]), "total": fa.shift(1), "kind": fa.do(lambda v: "xy"[v["on"]])},
        {"a": fa.replace(dist.HalfNormal(1)), ("trial", "dose"): fa.do([1, 2])},
    ]:
        await world(facts, interventions)
    assert Counter.runs == 0


async def test_a_replaced_prior_is_the_mechanism_that_a_world_replays(mode):
    async def model():
        u = yield sample("u", dist.Uniform(0, 1))
        yield sample("y", dist.Normal(u, 1))

    facts = holding(await fa.compile(mode(model), causal=True), {"u": [0.5, 3.0], "y": [0.0, 0.0]})
    facts = dataclasses.replace(facts, priors={"u": dist.Uniform(0, 4)})
    changed = await world(facts, {"u": fa.replace(dist.Uniform(0, 8))})
    np.testing.assert_allclose(changed["y"], [0.5, 3])
