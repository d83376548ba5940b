"""The flow's laws hold for any weights, and trained on known posteriors it finds them."""

import dataclasses
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anyio
import jax
import numpy as np
import pytest
from scipy import special, stats

from foerster_async.data.layout import CONTEXT, FREE, KNOWN, TARGET, Layout
from foerster_async.data.masks import MaskSampler
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.fitted.state import averaged, initial_state
from foerster_async.networks.contract import FIXED
from foerster_async.networks.devices import placed
from foerster_async.networks.flow import Flow, loss
from foerster_async.networks.flow.pruning import used_units
from foerster_async.networks.flow.structure import Structure
from foerster_async.runtime import jobs
from foerster_async.training.budget import Budget
from foerster_async.training.feed import stacked
from foerster_async.training.fit import Trained, fit
from foerster_async.training.schedule import Schedule


def layout_of(*variables, exchangeable=(), trials=()):
    """Each variable is (role, shape, classes)."""
    roles, shapes, classes = zip(*variables, strict=True)
    sizes, count = [int(np.prod(shape)) for shape in shapes], len(variables)
    return Layout(
        *(np.repeat(column, sizes) for column in (range(count), classes, roles)),
        shapes,
        ((),) * count,
        tuple(range(count)),
        (tuple(range(count)),),
        None,
        tuple(np.asarray(group) for group in exchangeable),
        trials,
    )


MIXED = layout_of((FREE, (), 0), (TARGET, (), 0), (TARGET, (), 3), (KNOWN, (), 2), (FREE, (), 2))
GROUPED = layout_of(
    (TARGET, (), 0),
    (FREE, (3,), 2),
    (TARGET, (3,), 0),
    (CONTEXT, (5,), 0),
    exchangeable=[[[1, 4], [2, 5], [3, 6]]],
)
TRIALS = layout_of(
    (TARGET, (), 0), (FREE, (40,), 0), exchangeable=[np.arange(1, 41)[:, None]], trials=((0, 2),)
)
SERIES = layout_of((TARGET, (2,), 0), (FREE, (50,), 0))
IMAGE = layout_of((TARGET, (), 0), (FREE, (13, 14), 0))
LONG_SERIES = layout_of((TARGET, (), 0), (FREE, (520,), 0), (FREE, (), 3))
NOTHING_OBSERVABLE = layout_of((TARGET, (2,), 0))
ONLY_MEMBERS = layout_of((FREE, (3,), 0), exchangeable=[[[0], [1], [2]]])
LAYOUTS = {
    "mixed": MIXED,
    "grouped": GROUPED,
    "trials": TRIALS,
    "series": SERIES,
    "long series": LONG_SERIES,
    "image": IMAGE,
    "nothing observable": NOTHING_OBSERVABLE,
    "only members": ONLY_MEMBERS,
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def rows_of(layout, count, seed=0):
    rng = np.random.default_rng(seed)
    values = 0.8 * rng.normal(size=(count, layout.slots)) + 0.6 * rng.normal(size=(count, 1))
    codes = rng.integers(np.maximum(layout.classes, 1), size=values.shape)
    return np.where(layout.classes > 0, codes, values)


def scrambled(layout, dtype="float64", members=1):
    """A network with no weight left at zero, so that every path matters."""
    network = Flow(dtype=dtype, members=members).sized(layout, None).build(layout)
    rng = np.random.default_rng(1)
    parameters = network.initialize(rng, rows_of(layout, 500))
    assert {name: value.shape for name, value in parameters.items()} == network.shapes()
    for name, value in parameters.items():
        if not name.startswith(FIXED):
            value += 0.04 * rng.normal(size=value.shape)
    return network, parameters


def question(layout, count):
    observed, _ = MaskSampler(layout, None).draw(np.random.default_rng(2), count)
    return rows_of(layout, count, 3), observed, ~observed & np.isin(layout.role, (TARGET, FREE))


def draw(network, parameters, values, observed, wanted, draws, seeds=None):
    rngs = [np.random.default_rng(seed) for seed in seeds or range(len(values))]
    return network.draw(parameters, values, observed, wanted, draws, rngs, lambda: None)


@pytest.mark.parametrize(
    ("layout", "slots"),
    [(MIXED, [1, 2]), (MIXED, [0, 4]), (MIXED, [0, 1]), (GROUPED, [4, 6]), (GROUPED, [2, 5])],
)
@pytest.mark.parametrize("members", [1, 2])
def test_draws_follow_the_density_and_it_sums_to_one(layout, slots, members):
    network, parameters = scrambled(layout, members=members)
    row, wanted = rows_of(layout, 1), np.isin(np.arange(layout.slots), slots)[None]
    observed = np.isin(layout.role, (KNOWN, CONTEXT))[None]
    line, spacing = np.linspace(-12, 12, 161, retstep=True)
    axes = [np.arange(k) if (k := layout.classes[slot]) else line for slot in slots]
    points = np.array(list(itertools.product(*axes)))
    grid = np.repeat(row, len(points), 0)
    grid[:, slots] = points
    masks = (np.broadcast_to(mask, grid.shape) for mask in (observed, wanted))
    mass = np.exp(network.log_prob(parameters, grid, *masks))
    mass *= spacing ** np.sum(layout.classes[slots] == 0)

    drawn = draw(network, parameters, row, observed, wanted, 40_000)[0][:, slots]
    on_grid = (np.abs(drawn) < line[-1]).all(1)
    assert on_grid.mean() > 0.99
    assert mass.sum() + (1 - on_grid.mean()) == pytest.approx(1, abs=1e-3)
    for statistic in (lambda a, b: a, lambda a, b: b**2, lambda a, b: a * b, np.hypot):
        sample = statistic(*drawn.T) * on_grid
        assert abs(sample.mean() - mass @ statistic(*points.T)) < 4 * stats.sem(sample)


@pytest.mark.parametrize("name", ["mixed", "grouped", "series", "long series"])
def test_training_lowers_the_very_density_that_queries_use(name, monkeypatch):
    layout = LAYOUTS[name]
    for share in ("_SKIPS_BESIDE_TARGETS", "_TARGET_SKIPS"):
        monkeypatch.setattr(loss, share, 0)
    monkeypatch.setattr(loss, "_FREE_BESIDE_TARGETS", layout.slots)
    network, parameters = scrambled(layout)
    values, observed, wanted = question(layout, 40)
    with placed(network.backend):
        losses = jax.jit(network.loss)(parameters, values, observed, jax.random.key(0))
    np.testing.assert_allclose(losses, -network.log_prob(parameters, values, observed, wanted))


@every_layout
def test_an_ensemble_has_the_mean_density_of_its_members(layout):
    ensemble, parameters = scrambled(layout, members=3)
    one, asked = Flow(dtype="float64").sized(layout, None).build(layout), question(layout, 12)
    each = [
        one.log_prob({n: p if n.startswith(FIXED) else p[k] for n, p in parameters.items()}, *asked)
        for k in range(3)
    ]
    expected = special.logsumexp(each, 0, 1 / 3)
    np.testing.assert_allclose(ensemble.log_prob(parameters, *asked), expected, atol=1e-9)
    lone_row = (array[:1] for array in asked)
    np.testing.assert_allclose(ensemble.log_prob(parameters, *lone_row), expected[:1], atol=1e-9)


@every_layout
def test_many_points_of_one_question_have_the_densities_that_each_has_alone(layout):
    network, parameters = scrambled(layout, members=2)
    values, observed, wanted = question(layout, 12)
    row = np.argmin(np.abs(wanted.sum(1) - 5))
    observed, wanted = (np.repeat(mask[row : row + 1], 1100, 0) for mask in (observed, wanted))
    values = np.where(observed, values[row], rows_of(layout, 1100))
    together = network.log_prob(parameters, values, observed, wanted)
    for at in (slice(0, 1), slice(1099, 1100)):
        alone = network.log_prob(parameters, values[at], observed[at], wanted[at])
        np.testing.assert_allclose(together[at], alone, atol=1e-9)


@pytest.mark.parametrize(("layout", "name"), [(MIXED, "traces"), (GROUPED, "member0/of/")])
def test_skipping_terms_whose_weights_are_zero_changes_no_draw(layout, name):
    network, parameters = scrambled(layout)

    def scaled(size):
        return {key: size * p if key.startswith(name) else p for key, p in parameters.items()}

    none, next_to_none = (
        draw(network, scaled(size), *question(layout, 9), 5) for size in (0, 1e-30)
    )
    np.testing.assert_allclose(none, next_to_none)


@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("share", [0.5, 1])
@pytest.mark.parametrize("layout", [MIXED, GROUPED], ids=["mixed", "grouped"])
def test_leaving_out_unused_units_changes_no_density(layout, share, members):
    network, parameters = scrambled(layout, members=members)
    unused = np.random.default_rng(0).random(parameters["inner/of/b"].shape) < share
    parameters["inner/of/b"] *= np.where(unused, 1e-12, 1)
    parameters["inner/of/w"] *= np.where(unused, 1e-12, 1)[..., None, :]
    prepared = network.prepared(parameters)
    assert used_units(prepared) == np.max((~unused).sum(-1)) < used_units(parameters)
    densities = [network.log_prob(own, *question(layout, 20)) for own in (parameters, prepared)]
    np.testing.assert_allclose(*densities, atol=1e-8)


def test_a_long_series_has_no_more_decoder_weights_than_a_shorter_one():
    def shapes(length):
        layout = layout_of((TARGET, (), 0), (FREE, (length,), 0))
        return Flow().sized(layout, None).build(layout).decoder.shapes()

    assert shapes(600) == shapes(6000)


def test_threads_that_share_a_network_get_the_draws_that_they_would_alone():
    network, parameters = scrambled(SERIES, "float32")

    def one(seed):
        return draw(network, parameters, *question(SERIES, 3), 1000, [seed] * 3)

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(one, range(12)))
    np.testing.assert_array_equal(together, [one(seed) for seed in range(12)])


@every_layout
@pytest.mark.parametrize("members", [1, 2])
def test_a_row_depends_on_its_own_question_alone(layout, members):
    network, parameters = scrambled(layout, members=members)
    values, observed, wanted = question(layout, 12)
    together = draw(network, parameters, values, observed, wanted, 5)
    hidden = np.where(observed, values, np.nan)
    for row in range(len(values)):
        own = (array[row : row + 1] for array in (hidden, observed, wanted))
        alone = draw(network, parameters, *own, 5, [row])
        np.testing.assert_allclose(alone[0], together[row], atol=1e-7, equal_nan=False)


@every_layout
@pytest.mark.filterwarnings("error")
def test_draws_stay_finite_for_absurd_observations(layout):
    network, parameters = scrambled(layout, "float32")
    values, observed, wanted = question(layout, 12)
    values = np.where(layout.classes > 0, values, values * 1e200)
    drawn = draw(network, parameters, values, observed, wanted, 20)
    assert np.isfinite(drawn).all()
    assert not np.isnan(network.log_prob(parameters, values, observed, wanted)).any()


def test_the_order_of_trials_does_not_matter_and_their_count_does():
    network, parameters = scrambled(TRIALS)
    values = np.repeat(rows_of(TRIALS, 1), 3, 0)
    observed = np.zeros(values.shape, bool)
    observed[0, 1:11] = observed[1, 21:31] = observed[2, 1:21] = True
    values[1, 21:31] = values[2, 11:21] = values[0, 10:0:-1]
    wanted = np.broadcast_to(TRIALS.role == TARGET, values.shape)
    first, moved, doubled = network.log_prob(parameters, values, observed, wanted)
    assert moved == pytest.approx(first) != doubled


def test_patches_cover_the_data_and_neighbours_are_adjacent():
    for layout in (SERIES, IMAGE):
        structure = Structure(layout)
        (patches,) = structure.patches
        assert set(patches.columns.ravel()) - {-1} == set(np.flatnonzero(layout.role == FREE))
    pixel = 1 + np.arange(13 * 14).reshape(13, 14)
    assert set(Structure(IMAGE).neighbours[pixel[0, 5]]) == {-1, *pixel[:3, 3:8].ravel()}


def trained(layout, simulate, updates, batch=128):
    rng = np.random.default_rng(0)
    network = Flow().sized(layout, None).build(layout)
    usual = dataclasses.replace(network.hyperparameters(None), batch=batch, updates=updates)
    start = initial_state(network.initialize(rng, simulate(rng, 4000)), "float32")
    masks = MaskSampler(layout, None)

    def block(number, count):
        return stacked(simulate(rng, count * batch), masks.draw(rng, count * batch)[0], batch)

    def work(job):
        rows = SimpleNamespace(block=block, refills=lambda *_: False)
        schedule = Schedule(Budget(), usual, None)
        return fit(
            network, rows, None, Trained(start), schedule=schedule, cases=None, seed=0, job=job
        )

    return network, averaged(anyio.run(jobs.run, work).state)


def test_it_learns_the_conditionals_and_marginals_of_a_normal():
    covariance = 0.8 ** np.abs(np.subtract.outer(range(4), range(4)))
    layout = layout_of(*[(FREE, (), 0)] * 4)
    network, parameters = trained(
        layout,
        lambda rng, count: rng.multivariate_normal(np.zeros(4), covariance, count),
        2000,
        256,
    )
    row = np.array([0.5, -0.3, 1.0, 0.8])
    for given, asked in (([3], [0, 1, 2]), ([0, 2], [1]), ([], [1, 3]), ([1, 2, 3], [0])):
        observed, wanted = (np.isin(range(4), slots)[None] for slots in (given, asked))
        slopes = covariance[asked][:, given] @ np.linalg.inv(covariance[given][:, given])
        exact = covariance[asked][:, asked] - slopes @ covariance[given][:, asked]
        drawn = draw(network, parameters, row[None], observed, wanted, 20_000)[0][:, asked]
        white = np.linalg.solve(np.linalg.cholesky(exact), (drawn - slopes @ row[given]).T)
        np.testing.assert_allclose(white.mean(1), 0, atol=0.1)
        np.testing.assert_allclose(np.atleast_2d(np.cov(white)), np.eye(len(asked)), atol=0.15)


def test_members_keep_a_sharp_posterior_and_the_dependence_between_them():
    def simulate(rng, count):
        theta = 0.8 * rng.normal(size=(count, 1)) + 0.6 * rng.normal(size=(count, 3))
        return np.hstack([theta, theta + 0.03 * rng.normal(size=(count, 3))])

    pairs = [[0, 3], [1, 4], [2, 5]]
    layout = layout_of((TARGET, (3,), 0), (FREE, (3,), 0), exchangeable=[pairs])
    network, parameters = trained(layout, simulate, 2500, batch=256)
    prior, row = 0.64 + 0.36 * np.eye(3), np.array([[0, 0, 0, 0.9, 0.2, -0.4]])
    for seen in ([1, 1, 1], [0, 1, 0]):
        precision = np.diag(seen) / 0.03**2
        exact = np.linalg.inv(np.linalg.inv(prior) + precision)
        observed = np.array([[0, 0, 0, *seen]], bool)
        drawn = draw(network, parameters, row, observed, layout.role[None] == TARGET, 20_000)
        errors = drawn[0, :, :3] - exact @ precision @ row[0, 3:]
        white = np.linalg.solve(np.linalg.cholesky(exact), errors.T)
        np.testing.assert_allclose(white.mean(1), 0, atol=0.15)
        np.testing.assert_allclose(np.cov(white), np.eye(3), atol=0.2)


def test_a_long_draw_can_be_interrupted():
    network, parameters = scrambled(MIXED)
    calls = []
    rngs = [np.random.default_rng(0)]
    network.draw(parameters, *question(MIXED, 1), 20_000, rngs, lambda: calls.append(None))
    assert len(calls) >= 10


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"width": 0}, InvalidValueError),
        ({"depth": 2.5}, InvalidValueError),
        ({"components": "8"}, InvalidTypeError),
        ({"dtype": "float16"}, InvalidValueError),
        ({"device": 0}, InvalidTypeError),
    ],
)
def test_bad_settings_are_refused_by_name(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        Flow(**settings)


@pytest.mark.parametrize("device", ["abacus", "cpu:4096", "cpu:x", ""])
def test_a_missing_device_is_refused(device):
    with pytest.raises(InvalidValueError, match="not there"), placed(Flow(device=device)):
        pass


def test_the_network_and_its_sampler_import_no_jax():
    code = "import sys, foerster_async.networks.flow.network; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


BOXED = dataclasses.replace(layout_of((TARGET, (2,), 0), (FREE, (), 0)), boxed=(0, 1))


@pytest.mark.parametrize("members", [1, 3])
def test_truncated_and_mixed_draws_follow_a_density_that_sums_to_one(members):
    network, parameters = scrambled(BOXED, members=members)
    observed = np.array([[False, False, True]])
    line, spacing = np.linspace(-6, 6, 241, retstep=True)
    grid = np.array([(a, b, 0.4) for a in line for b in line])
    masks = (np.broadcast_to(mask, grid.shape) for mask in (observed, ~observed))
    mass = np.exp(network.log_prob(parameters, grid, *masks)) * spacing**2
    assert mass.sum() == pytest.approx(1, abs=1e-3)

    drawn = draw(network, parameters, grid[:1], observed, ~observed, 40_000)[0]
    for statistic in (lambda a, b, _: a, lambda a, b, _: b**2, lambda a, b, _: a * b):
        sample = statistic(*drawn[:20_000].T)
        assert abs(sample.mean() - mass @ statistic(*grid.T)) < 4 * stats.sem(sample)
