"""What is special to GSDM: its Gaussian base, its attention, its sampler and its settings."""

import dataclasses
import functools
import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy import special, stats

import foerster_async as fa
from examples import state_space
from examples.benchmarks import structured
from foerster_async import dist, sample
from foerster_async.data.codec import Slots
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.networks.choice import default_backend
from foerster_async.networks.contract import FIXED
from foerster_async.networks.devices import placed
from foerster_async.networks.diffusion import GSDM, MOST_CHANNELS
from foerster_async.networks.diffusion.denoiser import Denoiser
from foerster_async.networks.diffusion.gaussian import Gaussian
from foerster_async.networks.diffusion.graph import Graph
from foerster_async.networks.diffusion.regression import Regressions
from foerster_async.networks.diffusion.sampler import (
    integrate,
    integrate_in_steps,
    integrate_with_pilot,
)
from foerster_async.networks.diffusion.tokens import Tokens
from foerster_async.networks.diffusion.transformer import Transformer
from tests.models import chain, gaussian, regimes


async def layout_of(simulator, *args, **roles):
    return Slots((await fa.compile(simulator, args=args, **roles)).problem).layout


async def hub(children):
    centre = yield sample("centre", dist.Normal(0, 1))
    for i in range(children):
        yield sample(("child", i), dist.Normal(centre, 1))


async def blurred(side):
    image = yield sample("image", dist.Normal(0, 1), shape=(side, side))
    yield sample("seen", dist.Normal(image + np.roll(image, 1, 0), 0.5))


async def series(length):
    a = yield sample("a", dist.Normal(0, 1), shape=(2,))
    yield sample("y", dist.Normal(a[0] * np.sin(np.arange(length) / 9) + a[1], 1))


async def dense_chain(steps):
    layout = await layout_of(chain, steps)
    return dataclasses.replace(layout, cliques=(tuple(range(2 * steps)),), parents=None)


def linear_rows(layout, weight, rows):
    """Standardised rows of a linear network on the layout's graph, and their exact covariance."""
    weights = np.zeros((layout.slots, layout.slots))
    for child, parents in enumerate(layout.parents):
        weights[child, list(parents)] = weight
    response = np.linalg.inv(np.eye(layout.slots) - weights)
    response /= np.linalg.norm(response, axis=1, keepdims=True)
    noise = np.random.default_rng(0).standard_normal((rows, layout.slots))
    return noise @ response.T, response @ response.T


@pytest.mark.parametrize(
    ("simulator", "args", "weight", "dense"),
    [
        (chain, (64,), 0.95, False),
        (chain, (200,), 1.0, False),
        (chain, (20,), 0.95, True),
        (structured.lattice, (), 0.48, False),
        (structured.hierarchy, (), 1.0, False),
    ],
    ids=["slow chain", "random walk", "dense", "lattice", "hierarchy"],
)
async def test_the_base_is_the_posterior_of_a_linear_model(simulator, args, weight, dense):
    layout = await layout_of(simulator, *args)
    values, covariance = linear_rows(layout, weight, 4000)
    if dense:
        layout = await dense_chain(*args)
    network = GSDM(width=4, layers=1).build(layout)
    parameters = network.initialize(np.random.default_rng(0), values)
    seen = np.arange(layout.slots) % 16 == 3
    rngs = [np.random.default_rng(1)]
    drawn = network.draw(parameters, values[:1], seen[None], ~seen[None], 1000, rngs, lambda: None)

    gain = np.linalg.solve(covariance[seen][:, seen], covariance[seen][:, ~seen])
    spread = covariance[~seen][:, ~seen] - covariance[~seen][:, seen] @ gain
    sd = np.sqrt(np.diag(spread))
    errors = (drawn[0][:, ~seen] - values[0, seen] @ gain) / sd
    assert np.sqrt(np.mean(errors.mean(0) ** 2)) < 0.1
    assert errors.var(0).mean() == pytest.approx(1, abs=0.06)
    assert np.abs(np.corrcoef(errors.T) - spread / sd / sd[:, None]).max() < 0.17


async def test_conditional_deviations_are_exact_on_a_tree():
    layout = await layout_of(structured.hierarchy)
    values, covariance = linear_rows(layout, 1.0, 4000)
    fit = Regressions(Tokens(layout), along_graph=True).fit(values.T)
    latent = np.random.default_rng(0).random(layout.slots) < 0.7
    base = Gaussian.of({FIXED + name: value for name, value in fit.items()})
    found = np.asarray(base.conditional_sds(jax.numpy.float32(latent[:, None])))[latent, 0]
    precision = np.linalg.inv(covariance)[latent][:, latent]
    np.testing.assert_allclose(found, np.sqrt(np.diag(np.linalg.inv(precision))), rtol=0.05)


async def test_a_mechanism_shares_its_slope_only_where_the_data_agree():
    tokens, rng = Tokens(await layout_of(chain, 40)), np.random.default_rng(0)
    for slopes, allowed in (np.full(40, 0.7), 0.02), (np.linspace(-1, 1, 40), 0.15):
        data = rng.standard_normal((80, 500))
        data[1::2] += slopes[:, None] * data[::2]
        found = Regressions(tokens, along_graph=True).fit(data)["slopes"][1::2, 0]
        np.testing.assert_allclose(found, slopes, atol=allowed)


async def test_the_base_finds_which_elements_of_an_array_matter():
    data = np.random.default_rng(0).standard_normal((2, 12, 12, 1000))
    data[1] += data[0] + np.roll(data[0], 1, 0)
    regressions = Regressions(Tokens(await layout_of(blurred, 12)), along_graph=True)
    found = regressions.fit(data.reshape(288, -1))["regressors"][144:, :2]
    pixels = np.arange(144)
    assert (np.sort(found) == np.sort(np.stack([pixels, (pixels - 12) % 144], 1))).all()


def randomised(shapes):
    rng = np.random.default_rng(0)
    return {name: 0.3 * rng.standard_normal(shape, "float32") for name, shape in shapes.items()}


@pytest.mark.parametrize("heads", [None, 2])
@pytest.mark.parametrize(("far", "reached"), [(False, [0, 1, 2, 3, 4]), (True, range(40))])
async def test_masked_attention_sees_one_hop_a_layer_and_the_default_sees_all(far, reached, heads):
    transformer = Transformer(Tokens(await layout_of(chain, 20)), 8, 2, far, 1, 1, heads)
    features = np.zeros((40, 2, 1), "float32")
    features[0, 1] = 5
    out = jax.jit(transformer)(randomised(transformer.shapes), features, np.ones(2))
    assert np.flatnonzero(out[:, 0, 0] != out[:, 1, 0]).tolist() == list(reached)


async def trial(centre):
    first = yield sample("first", dist.Normal(centre, 1))
    yield sample("second", dist.Normal(first, 1), shape=(2,))


async def trials(count):
    centre = yield sample("centre", dist.Normal(0, 1))
    yield fa.repeat("trial", trial, centre, count=count)


async def test_exchangeable_members_are_treated_alike():
    layout = await layout_of(trials, 6, targets=["centre"])
    tokens, rng = Tokens(layout), np.random.default_rng(0)
    members, order = layout.plates[0].slots, np.arange(layout.slots)
    order[members] = members[[3, 0, 5, 1, 4, 2]]
    data = rng.standard_normal((layout.slots, 500)) + rng.standard_normal(500)
    fit = Regressions(tokens, along_graph=True).fit(data)
    base = Gaussian.of({FIXED + name: value for name, value in fit.items()})
    transformer = Transformer(tokens, 8, 2, far=True, inputs=1, outputs=1)
    parameters = randomised(transformer.shapes)

    @jax.jit
    def both(x):
        return transformer(parameters, base.innovations(x)[..., None], np.ones(500))

    assert np.count_nonzero(fit["slopes"]) >= 18
    with placed(GSDM()):
        np.testing.assert_allclose(both(data[order]), both(data)[order], atol=1e-4)


async def test_the_denoiser_gives_the_same_without_the_observed_tokens():
    layout = await layout_of(structured.curved, 6, targets=["state"])
    denoiser = Denoiser(Tokens(layout), 4, far=True, inputs=1, encoded=3, outputs=1)
    inputs = randomised({"features": (12, 4, 1), "angle": (4,), "encoding": (12, 2, 3)})
    inputs["angle"] = abs(inputs["angle"])
    run = jax.jit(functools.partial(denoiser, randomised(denoiser.shapes), *inputs.values()))
    latent = np.tile(np.float32([[1, 1], [0, 0]]), (6, 1))
    targets_only = run(latent)
    latent[5, 1] = 1  # a gap in the second row, so that all tokens run for both
    with_gap = run(latent)
    assert np.isfinite(with_gap).all()
    assert np.all(targets_only[::2]) and not np.any(targets_only[1::2])
    np.testing.assert_allclose(with_gap[:, :2], targets_only[:, :2], atol=1e-5)
    assert not np.allclose(with_gap[::2, 2:], targets_only[::2, 2:], atol=1e-3)


async def test_a_hub_with_observed_children_is_denoised_as_it_was_trained():
    async def hub():
        noise = yield sample("noise", dist.LogNormal(0, 1))
        for step in range(16):
            yield sample(("y", step), dist.Normal(0, noise))

    tokens = Tokens(await layout_of(hub, targets=["noise"]))
    denoiser = Denoiser(tokens, 4, far=True, inputs=1, encoded=3, outputs=1)
    inputs = randomised(
        {"features": (17, 2, 1), "angle": (2,), "encoding": (len(tokens.all), 1, 3)}
    )
    inputs["angle"] = abs(inputs["angle"])
    given = randomised(denoiser.shapes), *inputs.values(), np.eye(17, 1, dtype=np.float32)
    run = jax.jit(denoiser, static_argnames="training")
    drawing, training = run(*given, training=False), run(*given, training=True)
    assert np.isfinite(drawing).all() and np.all(drawing[0])
    np.testing.assert_allclose(drawing, training, atol=1e-5)


async def test_with_a_denoiser_a_row_is_drawn_as_if_alone():
    layout = await layout_of(structured.curved, 4, targets=["state"])
    network = GSDM(width=4, layers=1, denoiser_width=4).build(layout)
    values = np.random.default_rng(0).standard_normal((200, layout.slots))
    base = network.initialize(np.random.default_rng(0), values)
    parameters = randomised(network.shapes()) | {n: base[n] for n in base if n.startswith(FIXED)}
    seen = np.tile([False, True], (5, 4))
    seen[1, 3] = False

    def drawn(rows):
        rngs = [np.random.default_rng(row) for row in rows]
        question = values[rows], seen[rows], ~seen[rows]
        return network.draw(parameters, *question, 41, rngs, lambda: None)

    alone = np.concatenate([drawn([row]) for row in range(5)])
    np.testing.assert_allclose(drawn(list(range(5))), alone, atol=1e-3)


@pytest.mark.parametrize("settings", [{"denoiser_width": 0}, {"heads": 2}, {"denoiser_width": 4}])
async def test_absent_trials_have_no_say(settings):
    layout = await layout_of(trials, range(2, 7), targets=["centre"])
    network, rng = GSDM(width=8, layers=1, **settings).build(layout), np.random.default_rng(0)
    values = rng.standard_normal((500, layout.slots)) + rng.standard_normal((500, 1))
    base = {n: p for n, p in network.initialize(rng, values).items() if n.startswith(FIXED)}
    members = layout.plates[0].slots

    def centres(absent_noise, wanted_trials):
        class Noise:
            def standard_normal(self, shape, dtype):
                white = np.random.default_rng(0).standard_normal(shape, dtype)
                white[..., members[3:]] = absent_noise
                return white

        seen = np.isin(np.arange(layout.slots), members[:3])[None]
        wanted = ~seen & ~np.isin(np.arange(layout.slots), members[wanted_trials:])
        parameters = randomised(network.shapes()) | base
        return network.draw(parameters, values[:1], seen, wanted, 5, [Noise()], lambda: None)[
            ..., 0
        ]

    np.testing.assert_array_equal(centres(0, 3), centres(2, 3))
    assert not np.allclose(centres(0, 4), centres(2, 4))


@pytest.mark.parametrize(
    ("make", "small", "large"),
    [
        (lambda n: layout_of(chain, n), 32, 256),
        (lambda n: layout_of(hub, n), 40, 320),
        (lambda n: layout_of(series, n), 125, 1000),
        (lambda n: layout_of(blurred, n), 20, 48),
        (dense_chain, 32, 256),
    ],
    ids=["chain", "hub", "series", "image", "dense"],
)
async def test_attention_grows_no_faster_than_the_task(make, small, large):
    def cost(layout):
        graph = Graph(Tokens(layout), layers=4, far=True)
        return (graph.sources.size + 4 * graph.members.size) / layout.slots

    assert cost(await make(large)) < 1.1 * cost(await make(small))


CENTRES, WEIGHTS = np.array([-1.0, 0.8]), np.array([0.3, 0.7])
RANKS = np.random.default_rng(0).permutation(np.linspace(0.001, 0.999, 999))[:, None]


def flow_of_mixture(sd, _, state, angle):
    signal, level = np.cos(angle)[:, None], np.sin(angle)[:, None]
    variance, apart = (signal * sd) ** 2 + level**2, state - signal * CENTRES
    shares = special.softmax(np.log(WEIGHTS) - apart**2 / (2 * variance), 1)
    each = signal * level * (1 - sd**2) * apart / variance - level * CENTRES
    return (shares * each).sum(1, keepdims=True)


def assert_quantiles_of_mixture(found, sd):
    np.testing.assert_allclose(stats.norm.cdf(found, CENTRES, sd) @ WEIGHTS, RANKS[:, 0], atol=0.02)


@pytest.mark.parametrize(("sd", "steps"), [(0.5, None), (0.02, None), (0.5, 16), (0.02, 100)])
def test_the_sampler_follows_the_exact_flow_of_a_mixture(sd, steps):
    velocity, start = functools.partial(flow_of_mixture, sd), stats.norm.ppf(RANKS)
    if steps:
        found = integrate_in_steps(velocity, start, steps)
    else:
        found = integrate(velocity, start, np.ones_like(start), GSDM().tolerance)
    assert_quantiles_of_mixture(found, sd)


def test_a_pilot_gives_few_steps_only_to_smooth_posteriors():
    sds = np.array([0.5, 0.02, 0.2, 0.05, 0.1, 0.3])
    passes = np.zeros(len(sds))

    def velocity(which, state, angle):
        np.add.at(passes, row := which // len(RANKS), 1 / len(RANKS))
        return flow_of_mixture(sds[row, None], which, state, angle)

    start = np.tile(stats.norm.ppf(RANKS), (len(sds), 1))
    found = integrate_with_pilot(velocity, start, np.ones_like(start), GSDM().tolerance, len(sds))
    for own, sd in zip(np.split(found, len(sds)), sds, strict=True):
        assert_quantiles_of_mixture(own, sd)
    assert passes[0] < 5 < passes[2] < 9 < passes[1]


def test_a_flow_at_rest_takes_one_step():
    calls = []

    def velocity(which, state, angle):
        calls.append(len(which))
        return np.zeros_like(state)

    integrate(velocity, np.ones((10, 3)), np.ones((10, 3)), GSDM().tolerance)
    assert sum(calls) == 4 * 10


async def test_softmax_heads_and_fixed_steps_learn_a_posterior_and_are_saved(
    gaussian_task, monkeypatch
):
    backend = GSDM(layers=2, heads=3, steps=12, attention="masked")
    trained = await fa.train(gaussian_task, backend, budget=fa.Budget(updates=250))
    fitted = fa.thaw(fa.freeze(trained))
    assert fitted.backend == dataclasses.replace(backend, width=33, denoiser_width=0)
    network, passes = fitted.network, []
    velocity = network._compiled_velocity
    monkeypatch.setattr(network, "_compiled_velocity", lambda *a: passes.append(1) or velocity(*a))
    seen = np.array([[False, True, True]])
    values = fitted.codec.encode({"x": np.array([1.0]), "y": np.array([5.0])}, 1)
    rngs = [np.random.default_rng(0)]
    drawn = network.draw(fitted.parameters, values, seen, ~seen, 500, rngs, lambda: None)
    z = fitted.codec.decode(drawn, "z")
    assert len(passes) == 12
    assert z.mean() == pytest.approx(4 / 3, abs=0.15)
    assert z.std() == pytest.approx(3**-0.5, rel=0.15)


async def test_a_denoiser_learns_a_posterior_without_the_base(gaussian_task):
    backend = GSDM(width=16, layers=1, denoiser_width=16, attention="masked")
    fitted = await fa.train(gaussian_task, backend, budget=fa.Budget(updates=300))
    z = (await fa.infer(fitted, {"x": 1.0, "y": 5.0}, seed=0, exact=False))["z"]
    assert z.mean() == pytest.approx(4 / 3, abs=0.15)
    assert z.std() == pytest.approx(3**-0.5, rel=0.15)


async def test_a_nonlinear_chain_with_heavy_tails_matches_quadrature():
    task = await fa.compile(structured.curved, args=(8,), targets=["state"])
    fitted = await fa.train(task, GSDM(layers=3))
    readings = (await fa.simulate(task, 12, seed=1))["sensor"]
    readings[6:, 1::2] = np.nan
    found = await fa.infer_many(
        fitted, {"sensor": readings}, draws=400, nan="missing", seed=0, exact=False
    )
    drawn = np.array([posterior["state"] for posterior in found])
    mean, variance = structured.smoothed(readings)
    assert np.sqrt(np.mean((drawn.mean(1) - mean) ** 2 / variance)) < 0.15
    assert np.mean(drawn.var(1) / variance) == pytest.approx(1, abs=0.1)


async def test_finite_variables_are_rejected_only_if_they_may_be_drawn():
    strict = GSDM(discrete_targets="reject")
    with pytest.raises(UnsupportedError, match='discrete_targets="reject"'):
        await fa.train(await fa.compile(regimes), strict, simulations=100)
    known = await layout_of(regimes, known_inputs=["regime"])
    assert strict.sized(known, None).discrete_targets == "reject"


async def test_a_task_past_the_limit_is_refused():
    layout = await layout_of(gaussian)
    with pytest.raises(UnsupportedError, match="at most 32,768"):
        GSDM().sized(dataclasses.replace(layout, classes=np.array([MOST_CHANNELS, 0, 0])), None)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("attention", "dense", InvalidValueError),
        ("discrete_targets", None, InvalidValueError),
        ("width", 0, InvalidValueError),
        ("layers", "4", InvalidTypeError),
        ("heads", 0, InvalidValueError),
        ("denoiser_width", -1, InvalidValueError),
        ("pilot", "no", InvalidTypeError),
        ("steps", 2.5, InvalidValueError),
        ("tolerance", float("nan"), InvalidValueError),
        ("dtype", "float16", InvalidValueError),
    ],
)
def test_bad_settings_are_refused_by_name(name, value, error):
    with pytest.raises(error, match=name):
        GSDM(**{name: value})


async def test_only_many_scalars_get_a_denoiser_and_never_in_the_forms_of_the_paper():
    many, few, array = [await layout_of(*task) for task in ((chain, 32), (chain, 8), (blurred, 8))]
    assert GSDM().sized(many, None).denoiser_width
    for backend in GSDM(attention="masked"), GSDM(heads=2), GSDM(denoiser_width=0):
        assert backend.sized(many, None).denoiser_width == 0
    assert GSDM().sized(few, None).denoiser_width == GSDM().sized(array, None).denoiser_width == 0


def test_heads_must_divide_the_width():
    with pytest.raises(InvalidValueError, match="multiple of `heads`"):
        GSDM(width=32, heads=5)


@pytest.mark.parametrize(
    ("simulator", "size", "targets", "rows", "expected"),
    [
        (series, 300, ["a"], 2048, fa.backends.Flow),
        (series, 300, None, 2048, fa.backends.Flow),
        (hub, 40, None, 2048, fa.backends.Flow),
        (chain, 8, ["state"], 2048, GSDM),
        (chain, 8, ["state"], None, fa.backends.Flow),
        (chain, 32, None, None, GSDM),
        (blurred, 20, ["image"], None, GSDM),
    ],
)
async def test_the_default_is_gsdm_for_many_linked_unknowns(
    simulator, size, targets, rows, expected
):
    layout = await layout_of(simulator, size, targets=targets)
    assert isinstance(default_backend(layout, rows), expected)


def test_the_settings_import_no_jax():
    code = "import sys, foerster_async as fa; fa.backends.GSDM(); sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


async def test_a_base_that_training_cannot_beat_is_kept():
    fitted = await state_space.fit(state_space.chain, (2, 0.8), GSDM(width=8, layers=1), seed=1)
    assert (fitted.outcome, fitted.receipt.selected_step) == ("validation-plateau", 0)
    found = await state_space.compare(fitted, state_space.chain_covariance(2, 0.8), [0], 2000)
    assert found["error in sds"] < 0.06
    assert found["variance ratio"] == pytest.approx(1, abs=0.06)
