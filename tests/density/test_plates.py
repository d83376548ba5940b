"""The density of nested groups and of series, against SciPy and the forward algorithm."""

import math

import numpy as np
import pytest
from scipy import special, stats

import foerster_async as fa
from foerster_async import dist, repeat, result, sample
from foerster_async.density.padding import padded_length
from foerster_async.model.axes import Axis
from tests.density import harness
from tests.density.harness import NAN, joint_of


def assert_right(task, observed, density):
    """At any centring, NumPy against `density(values)`, and JAX and its gradient against NumPy."""
    joint, rng = joint_of(task, observed), np.random.default_rng(0)
    assert joint.batched, str(task.compilation)
    joint._centring[:] = rng.uniform(0, 1, joint._centring.shape)
    points = harness.some_points(joint, 2)
    expected = harness.expected_density(joint, points, {}, density)
    np.testing.assert_allclose(harness.assert_jax_agrees(joint, points), expected, 1e-6)
    return joint


async def reading(level):
    time = yield fa.given("time")
    yield sample("y", dist.Normal(level[0] + math.log(time) * level[1], 0.5))


async def subject(mu, tau):
    dose = yield fa.given("dose")
    level = yield sample("level", dist.Normal(mu / dose, tau), shape=2)
    yield repeat("reading", reading, level, count=range(1, 9))


async def study():
    mu = yield sample("mu", dist.Normal(0, 2))
    tau = yield sample("tau", dist.HalfNormal(1))
    yield repeat("subject", subject, mu, tau, count=range(2, 40))


def ragged_study(counts, seed):
    rng = np.random.default_rng(seed)
    y = [rng.normal(size=count) for count in counts]
    y[1][0] = NAN
    return {
        ("subject", "dose"): rng.uniform(1, 2, len(counts)),
        ("subject", "reading", "time"): [np.sort(rng.uniform(1, 5, count)) for count in counts],
        ("subject", "reading", "y"): y,
    }


async def test_ragged_studies_of_similar_sizes_share_one_compiled_density():
    task, joints = await fa.compile(study, design=ragged_study([3, 2, 4], 0)), []
    for counts in [3, 1, 4, 2, 2], [2, 3, 3, 1, 3, 3]:
        observed = ragged_study(counts, len(counts))

        def density(values, observed=observed):
            total = stats.norm(0, 2).logpdf(values["mu"]) + stats.halfnorm.logpdf(values["tau"])
            for level, dose, time, y in zip(values["subject", "level"], *observed.values()):  # noqa: B905
                total += stats.norm(values["mu"] / dose, values["tau"]).logpdf(level).sum()
                total += np.nansum(stats.norm(level[0] + np.log(time) * level[1], 0.5).logpdf(y))
            return total

        joints.append(assert_right(task, observed, density))
        assert joints[-1].size == 2 + 2 * len(counts)
    assert joints[0]._compiled is joints[1]._compiled


def test_padding_is_modest_and_has_few_sizes():
    declared = Axis("day", 1, 2000)
    padded = np.array([padded_length(length, declared) for length in range(1, 2001)])
    assert (padded >= np.arange(1, 2001)).all()
    assert (padded[3:] < 1.5 * np.arange(4, 2001)).all()
    assert padded.max() == 2000
    assert len(set(padded)) < 32


@pytest.mark.parametrize("size", [2, 5], ids=["by the adjoint", "by a plain loop"])
async def test_hidden_vectors_in_series_of_different_lengths(size):
    mixing = np.random.default_rng(0).normal(0, 0.5, (size, size))

    async def step(state, sd):
        x = yield sample("x", dist.Normal(np.tanh(mixing @ state), sd))
        yield sample("y", dist.Normal(x[0] - state[1], 1))
        yield result(x)

    async def series(start, sd):
        yield fa.scan("day", step, start * np.ones(size), sd, count=range(1, 20))

    async def simulator():
        start = yield sample("start", dist.Normal(0, 1))
        sd = yield sample("sd", dist.LogNormal(0, 0.3))
        yield repeat("site", series, start, sd, count=range(1, 5))

    readings = [[0.3, NAN, -1.0, 0.4, 0.9], [1.2, 0.1]]

    def density(values):
        total = stats.norm.logpdf(values["start"]) + stats.lognorm(0.3).logpdf(values["sd"])
        for xs, ys in zip(values["site", "day", "x"], readings, strict=True):
            state = np.full(size, values["start"])
            for x, y in zip(xs, ys, strict=False):
                total += stats.norm(np.tanh(mixing @ state), values["sd"]).logpdf(x).sum()
                total += np.nan_to_num(stats.norm(x[0] - state[1]).logpdf(y))
                state = x
        return total

    joint = assert_right(await fa.compile(simulator), {("site", "day", "y"): readings}, density)
    assert joint.size == 2 + 7 * size


async def test_a_state_that_is_computed_from_observed_values_and_a_gap():
    async def step(state, memory):
        variance, count = state
        y = yield sample("y", dist.Normal(0.1 * count, math.sqrt(variance)))
        yield result((0.5 + 0.2 * y**2 + memory * variance, count + 1))

    async def simulator():
        memory = yield sample("memory", dist.Uniform(0, 0.7))
        yield fa.scan("day", step, (1.0, 0), memory, count=range(1, 20))

    def density(values):
        total, variance = -math.log(0.7), 1.0
        for count, y in enumerate(values["day", "y"]):
            total += stats.norm(0.1 * count, math.sqrt(variance)).logpdf(y)
            variance = 0.5 + 0.2 * y**2 + values["memory"] * variance
        return total

    assert_right(await fa.compile(simulator), {("day", "y"): [0.3, -2.0, NAN, 1.1, 0.2]}, density)


async def test_hidden_markov_chains_are_summed_out_whatever_their_lengths_and_known_states():
    moves = np.array([[0.8, 0.1, 0.1], [0.2, 0.5, 0.3], [0.1, 0.3, 0.6]])

    async def step(last, shift):
        state = yield sample("state", dist.Categorical(moves[last]))
        yield sample("y", dist.Normal(state + shift, 0.7))
        yield result(state)

    async def series(shift):
        yield fa.scan("day", step, 1, shift, count=range(1, 20))

    async def simulator():
        shift = yield sample("shift", dist.Normal(0, 1))
        yield repeat("site", series, shift, count=range(1, 5))

    readings = [[0.3, NAN, 2.0, 2.4, 0.9], [1.2, 0.1]]
    states = [[None, None, None, 0, None], [None, None]]

    def density(shift):
        total = stats.norm.logpdf(shift)
        for ys, known in zip(readings, states, strict=True):
            logs = np.array([-np.inf, 0, -np.inf])
            for y, state in zip(ys, known, strict=True):
                logs = special.logsumexp(logs[:, None] + np.log(moves), 0)
                logs += np.nan_to_num(stats.norm(np.arange(3) + shift, 0.7).logpdf(y))
                logs = np.where([state in (None, k) for k in range(3)], logs, -np.inf)
            total += special.logsumexp(logs)
        return total

    observed = {("site", "day", "y"): readings, ("site", "day", "state"): states}
    joint = joint_of(await fa.compile(simulator), observed, in_jax=True)
    assert joint.size == 1
    harness.assert_jax_agrees(
        joint, harness.some_points(joint), lambda p: np.array([*map(density, p[:, 0])])
    )
