"""Unrolled programs, rolled up again for JAX."""

import numpy as np
import pytest

import foerster_async as fa
from foerster_async import dist, sample
from foerster_async.density import rolling
from foerster_async.density.execution import Execution, Kind
from foerster_async.density.rolling import RolledLoop, Step
from tests.density import harness
from tests.density.harness import assert_density_is_right


def length_of(joint):
    return joint._evaluation.compiled.length


async def test_nested_loops_with_gaps_in_the_data():
    async def simulator():
        rate = yield sample("rate", dist.LogNormal(0, 0.3))
        state = np.array([1.0, 0.2])
        for day in range(30):
            for _ in range(12):
                state = state + 0.02 * np.array([-rate * state[0] * state[1], state[0] - state[1]])
            yield sample(("y", day), dist.Normal(state[1], 0.3))

    observed = {("y", day): 0.4 for day in range(30) if day % 7}
    assert length_of(await assert_density_is_right(simulator, observed)) < 80


@pytest.mark.parametrize("lags", [(2, 8), (1, 11)])
async def test_lags(lags):
    async def simulator():
        a = yield sample("a", dist.Normal(0, 1))
        levels = [a * k / 10 for k in range(max(lags))]
        for t in range(36):
            levels.append(np.sin(levels[-lags[0]]) * a - 0.4 * levels[-lags[1]] + t % 3)
            yield sample(("y", t), dist.Normal(levels[-1], 1))

    await assert_density_is_right(simulator, {("y", t): np.cos(t) for t in range(36)})


async def test_a_latent_series_whose_steps_differ_and_share_nodes():
    doses = [0, 0, 1.5, 0, 2, 2, 0, 1.5, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2, 0]

    async def simulator():
        rate = yield sample("rate", dist.LogNormal(-1, 0.3))
        level = yield sample("start", dist.Normal(0, 1))
        for t, dose in enumerate(doses):
            level = level * np.exp(-rate * (1 + t % 2))
            if dose:
                level = level + dose * rate
            level = yield sample(("x", t), dist.Normal(level, rate))
            yield sample(("y", t), dist.Normal(level, 0.5))

    await assert_density_is_right(simulator, {("y", t): 0.1 * t for t in range(20) if t != 5})


async def test_a_long_ode_is_a_short_program():
    async def simulator():
        rate = yield sample("rate", dist.Uniform(0, 2))
        x = 1.0
        for day in range(25):
            x = np.tanh(x + day % 2)
            for _ in range(400):
                x = x * (1 - rate / 5000)
            yield sample(("y", day), dist.Normal(x, 1))

    joint = harness.joint_of(await fa.compile(simulator), {("y", day): 0.5 for day in range(25)})
    harness.assert_jax_agrees(joint, harness.some_points(joint))
    assert length_of(joint) < 30


def random_steps(rng, flaws):
    """Loops within loops with random wiring, and now and then a step that breaks the pattern."""
    steps, count = [], 12

    def body(size):
        return [(rng.integers(3), rng.integers(1, 3 * size, 2), rng.random()) for _ in range(size)]

    def emit(pattern):
        nonlocal count
        for key, back, fixed in pattern:
            inputs = [max(count - distance, 0) for distance in back]
            inputs[1] = 3 if fixed < 0.2 else rng.integers(12) if fixed < 0.4 else inputs[1]
            inputs[0] = rng.integers(count) if rng.random() < 0.002 * flaws else inputs[0]
            steps.append(Step(key, inputs, [count], MIXES[key]))
            count += 1

    inner, outer = body(rng.integers(1, 3)), body(rng.integers(1, 3))
    for _ in range(15):
        for _ in range(26):
            emit(inner)
        emit(outer)
    return steps, count


MIXES = [lambda a, b, k=k: [(a * (k + 2) + b + 1) % 1009] for k in range(3)]


def plain_scan(body, carried, scanned, length):
    outputs = []
    for i in range(length):
        carried, made = body(carried, {key: array[i] for key, array in scanned.items()})
        outputs.append(made)
    return carried, [np.stack(column) for column in zip(*outputs, strict=True)]


def test_a_schedule_computes_what_its_steps_do(monkeypatch):
    """JAX is replaced by NumPy, so that many programs can be tried."""
    monkeypatch.setattr("foerster_async.density.execution.jnp", np)
    monkeypatch.setattr("jax.lax.scan", plain_scan)
    monkeypatch.setattr(
        "foerster_async.density.execution.mapped", lambda f, operands, *_: f(*operands)
    )
    monkeypatch.setattr("foerster_async.density.execution.FEWEST_REPEATS", np.inf)
    monkeypatch.setattr(rolling, "LONG", 0)
    nested = 0
    for seed in range(14):
        steps, count = random_steps(rng := np.random.default_rng(seed), seed % 2)
        values = dict(enumerate(rng.integers(1009, size=(12, 1))))
        run = Execution([Kind((), int)] * count, 1)
        run.cells.update({value: run.hold(array, ()) for value, array in values.items()})
        for step in steps:
            (values[step.outputs[0]],) = step.function(*(values[v] for v in step.inputs))
        results = [count - 1, *rng.integers(count, size=seed % 3)]
        groups = rolling.schedule(steps, results)
        run.run(groups)
        assert [run.read(run.cells[v], int) for v in results] == [values[v] for v in results]
        loops = [step for group in groups for step in group if isinstance(step, RolledLoop)]
        nested += any(isinstance(step, RolledLoop) for loop in loops for step in loop.body)
    assert nested
