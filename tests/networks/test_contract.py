"""What every backend promises, on the CPU and on a GPU where there is one."""

import dataclasses
import functools

import anyio
import jax
import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import dist, sample
from foerster_async.data.layout import CONTEXT, FREE, KNOWN
from foerster_async.errors import InvalidValueError
from foerster_async.networks.contract import MaskedRows
from foerster_async.networks.devices import placed

BACKENDS = [fa.backends.Flow(), fa.backends.GSDM(layers=2)]
DEVICES = sorted({"cpu", jax.default_backend()})
WEIGHTS = np.array([0.3, 0.5, 0.2])
TOPICS = np.linspace(-0.5, 0.5, 12)


async def mixed():
    """A label, a real, an array, a count, a sign that is lost, and an embedding."""
    regime = yield sample("regime", dist.Categorical(WEIGHTS))
    shift = yield sample("shift", dist.Normal(0, 1))
    yield sample("pair", dist.Normal(shift + regime, 1), shape=(2,))
    yield sample("count", dist.Poisson(np.exp(1 + 0.5 * shift)))
    yield sample("square", dist.Normal(shift**2, 0.7))
    yield sample("note", dist.Normal(regime * TOPICS, 1))


def exact(observed):
    """The posterior on a grid: its shifts, and its masses by regime and shift."""
    regime, shift = np.arange(3)[:, None], np.linspace(-5, 5, 1001)
    masses = WEIGHTS[:, None] * stats.norm.pdf(shift)
    for value in observed.get("pair", ()):
        masses = masses * (1 if value is None else stats.norm.pdf(value, shift + regime))
    if "count" in observed:
        masses = masses * stats.poisson.pmf(observed["count"], np.exp(1 + 0.5 * shift))
    if "square" in observed:
        masses = masses * stats.norm.pdf(observed["square"], shift**2, 0.7)
    if "note" in observed:
        masses = masses * stats.norm.pdf(observed["note"], regime * TOPICS).prod(1, keepdims=True)
    return shift, masses / masses.sum()


@pytest.fixture(scope="module")
def task():
    schema = {"note": fa.support.Embedding(len(TOPICS))}
    return anyio.run(
        functools.partial(fa.compile, mixed, targets=["regime", "shift"], schema=schema)
    )


@pytest.fixture(
    scope="module",
    params=[dataclasses.replace(b, device=device) for b in BACKENDS for device in DEVICES],
    ids=lambda backend: f"{type(backend).__name__}-{backend.device}",
)
def fitted(request, task):
    return anyio.run(
        functools.partial(fa.train, task, request.param, budget=fa.Budget(updates=1500))
    )


def question(layout, rows):
    rng = np.random.default_rng(0)
    values = np.where(layout.classes > 0, 1, rng.standard_normal((rows, layout.slots)))
    observed = (layout.role == FREE) & (rng.random(values.shape) < 0.6) | (layout.role >= KNOWN)
    return values, observed, ~observed & (layout.role != CONTEXT)


def draw(network, parameters, values, observed, wanted, seeds, draws=50, check=lambda: None):
    rngs = [np.random.default_rng(seed) for seed in seeds]
    drawn = network.draw(parameters, values, observed, wanted, draws, rngs, check)
    assert isinstance(drawn, np.ndarray) and drawn.shape == (len(values), draws, values.shape[1])
    return np.where(wanted[:, None], drawn, 0)


@pytest.mark.parametrize(
    "observed",
    [
        {},
        {"pair": [0.5, 1.5], "count": 3, "square": 0.2, "note": TOPICS},
        {"pair": [None, 2.5]},
        {"count": 0},
        {"square": 2.0},
        {"note": 2.5 * TOPICS},
    ],
    ids=lambda observed: "+".join(observed) or "nothing",
)
async def test_any_mask_gives_the_exact_posterior(fitted, observed):
    posterior = await fa.infer(fitted, observed, draws=3000, seed=0, exact=False)
    shift, masses = exact(observed)
    shares = np.bincount(posterior["regime"], minlength=3) / 3000
    np.testing.assert_allclose(shares, masses.sum(1), atol=0.06)
    below = np.mean(posterior["shift"][:, None] <= shift, 0)
    np.testing.assert_allclose(below, masses.sum(0).cumsum(), atol=0.06)
    covariance = np.arange(3) @ masses @ (shift - masses.sum(0) @ shift)
    found = np.cov(posterior["regime"], posterior["shift"])[0, 1]
    assert found == pytest.approx(covariance, abs=0.08)


async def test_missing_data_are_drawn_too(fitted):
    counts = (await fa.infer(fitted, {"square": 2.0}, draws=3000, seed=0, exact=False))["count"]
    shift, masses = exact({"square": 2.0})
    levels = np.arange(20)
    expected = stats.poisson.cdf(levels[:, None], np.exp(1 + 0.5 * shift)) @ masses.sum(0)
    assert counts.dtype.kind == "i"
    np.testing.assert_allclose(np.mean(counts[:, None] <= levels, 0), expected, atol=0.06)


def test_a_row_depends_on_its_own_observations_and_generator_alone(fitted):
    model = fitted.network, fitted.parameters
    values, observed, wanted = question(fitted.network.layout, 30)
    together = draw(*model, values, observed, wanted, range(30))
    row = slice(17, 18)
    hidden_junk = np.where(observed, values, np.nan)[row]
    alone = draw(*model, hidden_junk, observed[row], wanted[row], [17])
    np.testing.assert_allclose(alone, together[row], atol=1e-3)
    assert not np.allclose(draw(*model, values[row], observed[row], wanted[row], [18]), alone)


@pytest.mark.parametrize("size", [30, -1e6])
def test_absurd_observations_give_finite_draws_and_legal_labels(fitted, size):
    layout = fitted.network.layout
    values, observed, wanted = question(layout, 4)
    drawn = draw(fitted.network, fitted.parameters, size * values, observed, wanted, range(4))
    assert np.isfinite(drawn).all()
    assert set(np.unique(drawn[..., layout.classes > 0])) <= {0, 1, 2}


def test_a_long_draw_can_be_stopped(fitted):
    calls = []

    def check():
        calls.append(None)
        if len(calls) == 3:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        draw(
            fitted.network,
            fitted.parameters,
            *question(fitted.network.layout, 1),
            [0],
            10**6,
            check,
        )


def test_new_masks_and_counts_compile_nothing(fitted, caplog):
    def ask(rows, draws):
        draw(
            fitted.network,
            fitted.parameters,
            *question(fitted.network.layout, rows),
            range(rows),
            draws,
        )

    ask(1, 10)
    with jax.log_compiles():
        for rows, draws in (2, 7), (5, 1), (3, 300):
            ask(rows, draws)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
        assert "Compiling" in caplog.text


def test_networks_are_shared_only_by_equal_layouts(fitted):
    backend, layout = fitted.backend, fitted.network.layout
    assert backend.sized(layout, None) == backend
    assert backend.build(dataclasses.replace(layout)) is backend.build(layout)
    dense = dataclasses.replace(layout, cliques=(tuple(range(len(layout.shapes))),), parents=None)
    assert backend.build(dense) is not backend.build(layout)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_parameters_and_losses_have_the_declared_shapes_and_precision(fitted, dtype):
    backend = dataclasses.replace(fitted.backend, dtype=dtype)
    network = backend.build(fitted.network.layout)
    values, observed, wanted = question(network.layout, 64)
    parameters = network.initialize(np.random.default_rng(0), values)
    assert {name: array.shape for name, array in parameters.items()} == network.shapes()
    assert {array.dtype.name for array in parameters.values()} == {dtype}
    rows = MaskedRows(
        network.layout, values.astype(dtype)[None], observed[None], observed[None] | True
    )
    batch = jax.tree.map(lambda stack: stack[0], network.batches([rows], np.random.default_rng(0)))
    with placed(backend):
        losses = jax.eval_shape(network.loss, parameters, batch, jax.random.key(0))
    assert (losses.shape, losses.dtype.name) == ((64,), dtype)
    drawn = draw(network, parameters, values[:1], observed[:1], wanted[:1], [0])
    assert np.isfinite(drawn).all()
    assert dtype == "float32" or (drawn != drawn.astype("float32")).any()


async def test_a_saved_model_gives_the_same_draws(fitted):
    thawed = fa.thaw(fa.freeze(fitted))
    assert dataclasses.replace(thawed.backend, device=fitted.backend.device) == fitted.backend
    first, second = [
        await fa.infer(f, {"count": 2}, draws=50, seed=1, exact=False) for f in (fitted, thawed)
    ]
    np.testing.assert_allclose(first["shift"], second["shift"], atol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: type(backend).__name__)
async def test_a_missing_device_is_refused(task, backend):
    with pytest.raises(InvalidValueError, match="'gpu:99' is not there"):
        await fa.train(task, dataclasses.replace(backend, device="gpu:99"))
