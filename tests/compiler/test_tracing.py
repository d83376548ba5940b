import enum
import math
import random

import anyio
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import call, deterministic, dist, observe, result, rng, sample, support
from tests.compiler.plain import assert_batched_like_plain, define
from tests.models import chain, gaussian, regimes


async def test_gaussian_graph():
    task = await fa.compile(gaussian, targets=["z"])
    assert task.parents == {"z": set(), "x": {"z"}, "y": {"x", "z"}}
    assert task.attention_edges == {(a, b) for a in "xyz" for b in "xyz"}
    assert task.schema["x"].support == support.Real()


@pytest.mark.parametrize(("steps", "edges"), [(2, 10), (8, 46), (32, 190)])
async def test_chain_has_exactly_its_edges(steps, edges):
    task = await fa.compile(chain, args=(steps,), targets="state")
    assert len(task.attention_edges) == len(set(task.attention_edges)) == edges
    assert task.targets == tuple(("state", i) for i in range(steps))


async def test_branch_on_a_flip():
    task = await fa.compile(regimes)
    bank = await assert_batched_like_plain(task)
    assert task.parents == {"regime": set(), "x": {"regime"}, "y": {"x"}}
    assert bank["regime"].dtype == bool


async def test_branches_with_different_distributions():
    async def simulator():
        kind = yield sample("kind", dist.Categorical([1, 1, 1]))
        if kind == 0:
            yield sample("x", dist.Gamma(2, rate=1))
        elif kind == 1:
            yield sample("x", dist.Uniform(1, 2))
        else:
            yield sample("x", dist.Poisson(3))

    task = await fa.compile(simulator)
    await assert_batched_like_plain(task)
    assert task.schema["x"].support == support.Positive()


class Weather(enum.Enum):
    DRY = 1
    WET = 2


async def test_labels_of_any_kind():
    async def simulator():
        sky = yield sample("sky", dist.Categorical([1, 3], values=["sun", "rain"]))
        soil = yield sample("soil", dist.Categorical([1, 1], values=list(Weather)))
        dose = yield sample("dose", dist.Categorical([1, 1], values=[1, 2.5]))
        mean = {"sun": 0, "rain": 5}[sky] + (1 if soil is Weather.WET else 0)
        yield sample("y", dist.Normal(mean + np.array([dose])[0], 0.1))

    task = await fa.compile(simulator)
    bank = await assert_batched_like_plain(task)
    assert set(bank["soil"]) == set(Weather)
    assert task.parents["y"] == {"sky", "soil", "dose"}


async def test_hidden_markov_model_needs_no_forks():
    transitions, means = np.array([[0.9, 0.1], [0.2, 0.8]]), [0.0, 3.0]

    async def simulator():
        state = 0
        for t in range(40):
            state = yield sample(("state", t), dist.Categorical(transitions[state]))
            yield sample(("y", t), dist.Normal(means[state], 1))

    task = await fa.compile(simulator)
    await assert_batched_like_plain(task, 50)
    assert task.parents["y", 30] == {("state", 30)}


async def test_too_many_branches_keep_the_early_sites_exact():
    async def simulator():
        x = 0.0
        for t in range(20):
            x = yield sample(("x", t), dist.Normal(1 if x > 0 else -1, 1))

    task = await fa.compile(simulator)
    assert task.parents["x", 3] == {("x", 2)}
    assert ("x", 18) in task.parents["x", 19]
    assert "paths" in task.compilation.notes[0].reason


async def test_array_sites_and_broadcasting():
    async def simulator(design):
        weights = yield sample("weights", dist.Dirichlet([1, 2, 3]))
        scale = yield sample("scale", dist.HalfNormal(1))
        effect = yield sample(
            "effect", dist.MultivariateNormal([scale, 0], scale * np.eye(2)), shape=3
        )
        group = yield sample("group", dist.Categorical(weights), shape=(5,))
        yield sample("y", dist.Normal((effect[group] * design).sum(1), scale), shape=2)

    task = await fa.compile(simulator, args=(np.arange(10.0).reshape(5, 2),))
    bank = await assert_batched_like_plain(task)
    assert bank["y"].shape == (300, 2, 5)
    assert task.schema["weights"].support == support.Simplex(3)


async def test_columns_of_a_data_frame_as_covariates():
    async def simulator(table):
        slope = yield sample("slope", dist.Normal(0, 1))
        mean = (
            slope * table["dose"]
            + np.log(table.weight) * slope
            + table.to_numpy() @ np.array([slope, 1])
        )
        yield sample("y", dist.Normal(mean, 1))

    table = pd.DataFrame({"dose": [0, 1, 2], "weight": [60.0, 70.0, 80.0]})
    await assert_batched_like_plain(await fa.compile(simulator, args=(table,)), 20)


async def test_rare_error_paths_raise_the_users_error():
    async def simulator():
        x = yield sample("x", dist.Normal(0, 1))
        if x > 3.5:
            raise RuntimeError("too big")
        yield sample("y", dist.Normal(x, 1))

    task = await fa.compile(simulator)
    assert task.compilation.vectorized
    with pytest.raises(RuntimeError, match="too big") as caught:
        await fa.simulate(task, 100_000, seed=0)
    assert "seed 0" in caught.value.__notes__[0]


async def test_index_out_of_range_is_not_clamped():
    table = np.arange(8.0)

    async def simulator():
        k = yield sample("k", dist.Poisson(2))
        yield sample("y", dist.Normal(table[k], 1))

    with pytest.raises(IndexError):
        await fa.simulate(await fa.compile(simulator), 50_000, seed=0)


async def test_chaos_is_not_taken_for_a_wrong_program():
    async def simulator():
        x = yield sample("x", dist.Uniform(0.1, 0.9))
        for _ in range(200):
            x = x * math.exp(3 * (1 - x))
        yield sample("y", dist.Normal(x, 1))

    assert (await fa.compile(simulator)).compilation.vectorized


async def test_sub_simulators_scopes_and_results():
    async def patient(mean):
        level = yield sample("level", dist.Normal(mean, 1))
        yield result(2 * level)

    async def quick(x):
        return x + 1

    async def simulator():
        mean = yield sample("mean", dist.Normal(0, 1))
        first = yield call(patient, mean, scope=("patient", 0))
        yield call(patient, await quick(mean), scope="control")
        yield sample("y", dist.Normal((yield call(quick, first)), 1))

    task = await fa.compile(simulator)
    await assert_batched_like_plain(task)
    assert task.parents["y"] == {("patient", 0, "level")}
    assert task.parents["control", "level"] == {"mean"}


async def test_unnamed_sites_take_the_results_names():
    async def simulator():
        first = yield sample(dist.Flip(0.001))
        second = yield sample(dist.Flip(0.001))
        other = yield sample(dist.Normal(first + 0.0, 1))
        yield result({"b": second, "a": first, "twice": 2 * other})

    task = await fa.compile(simulator, targets=["a"])
    assert list(task.schema) == ["a", "b", ("site", 2)]
    await assert_batched_like_plain(task)
    with pytest.raises(fa.SimulatorError, match="no name"):
        await fa.compile(simulator, causal=True)


async def test_observe_is_drawn_afresh_in_the_shape_of_its_value():
    async def simulator(data):
        mean = yield sample("mean", dist.Normal(0, 1))
        yield observe("y", dist.Normal(mean, 1), data)

    task = await fa.compile(simulator, args=([1.0, 2.0, 3.0],))
    bank = await assert_batched_like_plain(task)
    assert task.observed == {"y": [1.0, 2.0, 3.0]}
    assert bank["y"].shape == (300, 3)
    assert bank["y"].std() > 1


async def test_scipy_distributions():
    frozen = stats.gumbel_r(1, 2)

    async def simulator():
        a = yield sample("a", frozen)
        b = yield sample("b", stats.uniform(a, 2))
        yield sample("c", stats.multivariate_normal([a, b], np.eye(2)))

    task = await fa.compile(simulator)
    bank = await assert_batched_like_plain(task, 500)
    assert stats.kstest(bank["a"], frozen.cdf).pvalue > 0.01
    assert task.schema["b"].support == support.Real()


async def test_implicit_site_has_the_parents_that_it_closes_over():
    async def simulator():
        a = yield sample("a", dist.Normal(0, 1))
        b = yield sample("b", dist.Normal(0, 1))
        x = yield sample("x", dist.Implicit(lambda rng: rng.normal(a) if a < 9 else b))
        yield sample("y", dist.Normal(x, 1))

    task = await fa.compile(simulator)
    assert task.parents == {"a": set(), "b": set(), "x": {"a", "b"}, "y": {"x"}}
    bank = await fa.simulate(task, 2000, seed=0)
    assert stats.kstest(bank["x"] - bank["a"], "norm").pvalue > 0.01


async def test_own_distribution_without_declared_parameters():
    class Shifted(dist.Distribution):
        def __init__(self, by):
            self.by = by

        def push(self, noise):
            return self.by + noise

    async def simulator():
        a = yield sample("a", dist.Normal(0, 1))
        yield sample("b", dist.Normal(0, 1))
        yield sample("x", Shifted(10 * a))

    task = await fa.compile(simulator)
    assert task.parents["x"] == {"a"}
    bank = await fa.simulate(task, 500, seed=0)
    assert stats.kstest(bank["x"] - 10 * bank["a"], "norm").pvalue > 0.01


OUTSIDE = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.normal(),
        lambda: random.gauss(0, 1),
        lambda: OUTSIDE.normal(),
        lambda: np.random.default_rng().normal(),
        lambda: stats.norm(0, 1).rvs(),
        lambda: stats.norm.rvs(),
        {"box": OUTSIDE}["box"].normal,
    ],
)
async def test_shared_outside_randomness_is_noticed(draw):
    async def simulator():
        shared = draw()
        yield sample("a", dist.Normal(shared, 0.1))
        yield sample("b", dist.Normal(shared, 0.1))

    task = await fa.compile(simulator)
    assert task.compilation.unseeded
    assert "rng()" in str(task.compilation)
    assert ("a", "b") in task.attention_edges
    bank = await fa.simulate(task, 400)
    assert bank["a"].std() > 0.7
    assert np.corrcoef(bank["a"], bank["b"])[0, 1] > 0.9


async def test_rarely_felt_outside_randomness_is_noticed():
    class Source:
        def outlier(self):
            return 10.0 if np.random.rand() < 0.002 else 0.0

    async def simulator(source):
        yield sample("a", dist.Normal(source.outlier(), 1))

    task = await fa.compile(simulator, args=(Source(),))
    assert not task.compilation.vectorized
    assert task.compilation.unseeded


async def test_state_that_outlives_a_run_is_noticed():
    level = [0.0]

    async def simulator():
        level[0] += 1
        yield sample("a", dist.Normal(level[0], 1))

    assert not (await fa.compile(simulator)).compilation.vectorized


async def test_identity_test_on_a_rare_flag_in_a_method():
    class Rule:
        def mean(self, flag):
            return 50.0 if flag is True else 0.0

    async def simulator():
        flag = yield sample("flag", dist.Flip(1e-30))
        yield sample("y", dist.Normal(Rule().mean(flag), 1))

    assert (await fa.compile(simulator)).parents["y"] == {"flag"}


async def test_awaiting_simulator_is_started_four_times_and_never_baked_in():
    starts = []

    async def service(x):
        await anyio.sleep(0.001)
        return x + OUTSIDE.normal()

    async def simulator():
        starts.append(1)
        a = yield sample("a", dist.Normal(0, 1))
        b = yield sample("b", dist.Normal(0, 1))
        yield deterministic("ratio", a / b)
        try:
            reply = await service(a)
        except Exception:
            reply = 0.0
        yield deterministic("reply", reply)

    task = await fa.compile(simulator)
    assert len(starts) <= 4
    assert task.compilation.awaits
    assert task.parents == {"a": set(), "b": set(), "reply": {"a", "b"}}
    bank = await fa.simulate(task, 300)
    assert 0.8 < np.std(bank["reply"] - bank["a"]) < 1.2
    np.testing.assert_allclose(bank["ratio"], bank["a"] / bank["b"])


async def test_await_in_a_rare_branch():
    async def simulator():
        a = yield sample("a", dist.Normal(0, 1))
        shift = 0.0
        if a > 2.8:
            await anyio.sleep(0.001)
            shift = 100.0
        yield sample("y", dist.Normal(shift, 1))

    task = await fa.compile(simulator)
    bank = await fa.simulate(task, 3000, seed=0)
    assert task.parents["y"] == {"a"}
    assert np.array_equal(bank["y"] > 50, bank["a"] > 2.8)
    assert (bank["y"] > 50).any()


async def test_rng_makes_later_values_variables():
    async def simulator():
        rate = yield sample("rate", dist.Gamma(2, rate=1))
        yield deterministic("twice", 2 * rate)
        generator = yield rng()
        yield deterministic("events", generator.poisson(rate))

    task = await fa.compile(simulator)
    assert list(task.schema) == ["rate", "events"]
    assert isinstance(task.schema["events"].support, support.Count)
    first, second = [await fa.simulate(task, 50, seed=3) for _ in range(2)]
    assert first.fingerprint == second.fingerprint


async def test_simulator_with_no_source_file():
    source = """
async def simulator():
    m = yield sample("m", dist.Normal(0, 1))
    yield sample("y", dist.Normal(math.exp(m), 1))
"""
    task, again = await fa.compile(define(source)), await fa.compile(define("\n\n" + source))
    assert task.compilation.vectorized
    assert task.fingerprint == again.fingerprint
    assert task.fingerprint != (await fa.compile(define(source.replace("exp", "sin")))).fingerprint
