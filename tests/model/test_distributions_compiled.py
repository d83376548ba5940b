"""The newer families with sampled parameters: traced, given their supports, and stored."""

import numpy as np
import pytest

import foerster_async as fa
from foerster_async import dist, repeat, sample
from foerster_async import support as s
from foerster_async.compiler.interpreter import Interpreter
from foerster_async.compiler.stored import restored, stored
from tests.compiler.plain import assert_batched_like_plain
from tests.model.families import BY_PARAMETERS

SUPPORTS = {
    "angle": s.Circular(),
    "guessed angle": s.Circular(),
    "correlation": s.Correlation(3),
    "wishart": s.Covariance(2),
    "classes": s.Composition(3, 4),
    "cut points": s.Ordered(s.Real(), 3),
    "sorted shares": s.Ordered(s.Positive(), 3),
    "sorted counts": s.Ordered(s.Count(), 3),
    "hurdle": s.ZeroOr(s.Positive()),
    "die": s.Integers(-1, 4),
    "positive count": s.Integers(1, np.inf),
    "half t": s.Positive(),
    "inflated binomial": s.Count(high=3),
    "mixed shares": s.Simplex(3),
}


async def families(m, scale):
    for name, family in BY_PARAMETERS.items():
        yield sample(name, family(m, scale))


async def hierarchy(in_plate):
    m = yield sample("m", dist.Normal(0, 1))
    scale = yield sample("s", dist.LogNormal(0, 0.3))
    if in_plate:
        yield repeat("trial", families, m, scale, count=2)
    else:
        yield fa.call(families, m, scale)


@pytest.mark.parametrize("in_plate", [False, True])
async def test_each_is_batched_like_the_generator_and_a_stored_program_draws_the_same(in_plate):
    task = await fa.compile(hierarchy, args=(in_plate,), targets=["m", "s"])
    await assert_batched_like_plain(task, 4, 1e-7)
    for name, support in SUPPORTS.items():
        shape = (2, *support.shape) if in_plate else support.shape
        found = task.schema[("trial", name) if in_plate else name].support
        assert found == support.with_shape(shape)
    assert task.problem.identity.traced.whole
    noise = np.random.default_rng(0).standard_normal((20, task.noise_width))
    own, again = (
        each.plan().run(each.ordered_sites, Interpreter(slice(0, 20)), noise)
        for each in (task, restored(stored(task), task.problem))
    )
    np.testing.assert_equal(again, own)


async def test_a_count_that_another_site_bounds_takes_every_branch():
    async def simulator():
        n = yield sample("n", dist.Poisson(2))
        k = yield sample("k", dist.Mixture([1, 1], [dist.Binomial(n, 0.9), dist.Binomial(1, 0.5)]))
        yield sample("x", dist.Normal(np.arange(50.0)[k], 1))
        yield sample("classes", dist.Multinomial(n, [0.5, 0.5]))

    task = await fa.compile(simulator, targets=["k"])
    assert task.schema["k"].support == s.Count()
    await assert_batched_like_plain(task, 50)
    with pytest.raises(fa.SimulatorError, match=r"'classes'.*n varies"):
        await fa.compile(simulator, targets=["classes"])


async def test_an_implicit_list_is_a_sequence():
    events = dist.Implicit(lambda rng: rng.random(rng.poisson(2)), s.Sequence(s.Real(), most=30))

    async def simulator():
        yield sample("rate", dist.HalfNormal())
        yield sample("times", events)

    bank = await fa.simulate(await fa.compile(simulator), 300, seed=0)
    assert np.mean([len(times) for times in bank["times"]]) == pytest.approx(2, abs=0.3)


async def test_an_observed_mixture_keeps_its_component_in_another_world():
    async def simulator():
        shift = yield sample("shift", dist.Normal(0, 0.1))
        yield sample("y", dist.Mixture([1, 1], [dist.Normal(shift), dist.Normal(50)]), shape=2)

    task = await fa.compile(simulator, causal=True)
    posterior = await fa.infer(task, {"y": [0.5, 49.0]}, draws=100, seed=0)
    worlds = await fa.worlds(task, posterior, {"moved": {"shift": fa.shift(3.0)}}, seed=0)
    np.testing.assert_allclose(worlds["moved"]["y"], np.tile([3.5, 49.0], (100, 1)))
