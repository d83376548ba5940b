"""Training in an application's process: under its settings for JAX, and many times over."""

import contextlib
import gc
import weakref

import anyio
import jax
import numpy as np
import pytest

import foerster_async as fa
from foerster_async import dist, sample
from foerster_async.density.compiled import CompiledDensity
from foerster_async.networks.contract import KEPT_NETWORKS
from foerster_async.networks.devices import jitted
from foerster_async.runtime import jax_settings
from foerster_async.training import updates

STRICT = {
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
    "jax_transfer_guard": "disallow",
    "jax_debug_nans": True,
}


async def labelled():
    z = yield sample("z", dist.Uniform(0, 1))
    yield sample("x", dist.Flip(z), shape=2)


@pytest.mark.parametrize(
    "backend",
    [fa.backends.Flow(width=5, depth=1), fa.backends.GSDM(width=5, layers=1)],
    ids=["Flow", "GSDM"],
)
async def test_strict_settings_of_jax_do_not_reach_a_network(backend):
    task = await fa.compile(labelled, targets=["z"])
    with contextlib.ExitStack() as stack:
        for name, value in STRICT.items():
            stack.callback(jax.config.update, name, jax.config.values.get(name))
            jax.config.update(name, value)
        fitted = await fa.train(task, backend, budget=fa.Budget(updates=3))
        seen, rngs = np.array([[False, True, True]]), [np.random.default_rng(0)]
        drawn = fitted.network.draw(fitted.parameters, 1.0 * seen, seen, ~seen, 4, rngs, int)
        assert jax.config.jax_numpy_rank_promotion == "raise"
    assert fitted.outcome == "budget-exhausted" and np.isfinite(drawn[..., 0]).all()


def test_networks_and_their_code_are_let_go(brief):
    layout, references = brief.codec.layout, []
    for width in range(1, 3 * KEPT_NETWORKS):
        for kind in fa.backends.Flow, fa.backends.GSDM:
            backend = kind(width=width).sized(layout, None)
            *_, loop = updates._compiled(network := backend.build(layout), None, 0.0, 1)
            references += map(weakref.ref, (network, loop))
    gc.collect()
    assert sum(reference() is not None for reference in references) <= 3 * KEPT_NETWORKS


def test_traces_for_old_shapes_are_let_go_and_compiled_code_is_not(monkeypatch):
    from jax._src.interpreters.partial_eval import trace_to_jaxpr

    monkeypatch.setattr(jax_settings, "KEPT_TRACES", 20)
    traced = []

    @jax.jit
    def in_use(x):
        traced.append(x.shape)
        return x

    in_use(0.0)
    for size in range(1001, 1041):
        jax.eval_shape(jitted(lambda x: jax.numpy.sinc(x)), np.zeros(size))
    assert trace_to_jaxpr.cache_info().currsize < 40
    assert in_use(1.0) == 1 and len(traced) == 1


async def test_a_deleted_model_takes_its_compiled_density_with_it():
    async def wide():
        z = yield sample("z", dist.Normal(0, 1))
        yield sample("x", dist.Normal(z / 20, 1), shape=1000)

    def densities():
        gc.collect()
        return sum(type(thing) is CompiledDensity for thing in gc.get_objects())

    before, task = densities(), await fa.compile(wide, targets=["z"])
    posterior = await fa.infer(task, {"x": np.zeros(1000)}, draws=100)
    assert posterior.exact and densities() == before + 1
    del task, posterior
    for _ in range(100):  # the call's thread holds the result until it has ended
        if densities() == before:
            break
        await anyio.sleep(0.05)
    assert densities() == before
