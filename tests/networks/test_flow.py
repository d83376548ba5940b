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

from foerster_async.data.layout import CONTEXT, EDGE, FREE, KNOWN, TARGET
from foerster_async.data.masks import MaskSampler
from foerster_async.data.plates import all_plates
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.fitted.state import averaged, initial_state
from foerster_async.networks.contract import FIXED, MaskedRows
from foerster_async.networks.devices import placed
from foerster_async.networks.flow import Flow
from foerster_async.networks.flow import network as flow_network
from foerster_async.networks.flow.batches import first_batch
from foerster_async.networks.flow.sizes import Quota
from foerster_async.runtime import jobs
from foerster_async.training.budget import Budget
from foerster_async.training.fit import Trained, fit
from foerster_async.training.schedule import Schedule
from tests.networks.layouts import (
    CHANGE,
    GROUPED,
    IMAGE,
    LAYOUTS,
    MIXED,
    NESTED,
    SCANNED,
    SERIES,
    TRIALS,
    every_layout,
    layout_of,
    nested,
    scanned,
    trials,
)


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
    masks, rng = MaskSampler(layout, None), np.random.default_rng(2)
    observed, exists = masks.draw(rng, count)[0], masks.members(rng, count)
    return rows_of(layout, count, 3), observed & exists, ~observed & exists & layout.drawable


def draw(network, parameters, values, observed, wanted, draws, seeds=None):
    rngs = [np.random.default_rng(seed) for seed in seeds or range(len(values))]
    return network.draw(parameters, values, observed, wanted, draws, rngs, lambda: None)


@pytest.mark.parametrize(
    ("layout", "slots"),
    [
        *[(MIXED, [1, 2]), (MIXED, [0, 4]), (MIXED, [0, 1]), (GROUPED, [4, 6]), (GROUPED, [2, 5])],
        *[(NESTED, [2, 25]), (SCANNED, [3, 4]), (IMAGE, [6, 20]), (CHANGE, [0, 1])],
    ],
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
    on_grid = ((np.abs(drawn) < line[-1]) | (layout.classes[slots] > 0)).all(1)
    assert on_grid.mean() > 0.99
    assert mass.sum() + (1 - on_grid.mean()) == pytest.approx(1, abs=1e-3)
    for statistic in (lambda a, b: a, lambda a, b: b**2, lambda a, b: a * b, np.hypot):
        sample = statistic(*drawn.T) * on_grid
        assert abs(sample.mean() - mass @ statistic(*points.T)) < 4 * stats.sem(sample)


@pytest.mark.parametrize(
    "name",
    [
        *["mixed", "grouped", "trials with a hidden cause", "nested", "scan", "image"],
        *["many targets", "a place in a series", "three levels"],
    ],
)
def test_training_lowers_the_very_density_that_queries_use(name, monkeypatch):
    layout = LAYOUTS[name]
    network, parameters = scrambled(layout)
    values, observed, wanted = question(layout, 20)
    everything = [Quota(level.plate.length, 20, 20, 1) for level in network._levels]
    monkeypatch.setattr(network, "_quotas", everything)
    monkeypatch.setattr(flow_network, "wanted_in_training", lambda *_: wanted[None])
    rows = MaskedRows(layout, values[None], observed[None], (observed | wanted)[None])
    batch = jax.tree.map(lambda stack: stack[0], network.batches([rows], np.random.default_rng(0)))
    with placed(network.backend):
        losses = jax.jit(network.loss)(parameters, batch, jax.random.key(0))
    np.testing.assert_allclose(losses, -network.log_prob(parameters, values, observed, wanted))


@pytest.mark.parametrize(
    ("whole", "part"), [(TRIALS, trials(19)), (NESTED, nested(2, 2)), (SCANNED, scanned(11))]
)
def test_absent_members_change_nothing(whole, part):
    network, parameters = scrambled(whole)
    asked = question(part, 12)
    padded = [np.zeros((12, whole.slots), array.dtype) for array in asked]
    for wide, array in zip(padded, asked, strict=True):
        wide[:, part.slots_in(whole)] = array
    short = network.resized(part).log_prob(parameters, *asked)
    np.testing.assert_allclose(short, network.log_prob(parameters, *padded), atol=1e-9)


def test_a_batch_of_mixed_lengths_gives_each_row_its_own_loss(monkeypatch):
    network, parameters = scrambled(NESTED)
    monkeypatch.setattr(network, "_quotas", [Quota(4, 9, 9, 1)] * 3)
    monkeypatch.setattr(flow_network, "wanted_in_training", lambda r, _: r.exists & ~r.observed)
    mix, expected = [], []
    for layout in nested(2, 3), NESTED, nested(3, 1):
        values, observed, wanted = question(layout, 5)
        mix.append(MaskedRows(layout, values[None], observed[None], (observed | wanted)[None]))
        expected += list(-network.resized(layout).log_prob(parameters, values, observed, wanted))
    batch = jax.tree.map(lambda stack: stack[0], network.batches(mix, np.random.default_rng(0)))
    with placed(network.backend):
        np.testing.assert_allclose(
            jax.jit(network.loss)(parameters, batch, jax.random.key(0)), expected
        )


@every_layout
def test_an_ensemble_has_the_mean_density_of_its_members(layout):
    ensemble, parameters = scrambled(layout, members=3)
    one, asked = Flow(dtype="float64").sized(layout, None).build(layout), question(layout, 12)
    each = [
        one.log_prob(
            {n: p if n.startswith(FIXED) else p[[k]] for n, p in parameters.items()}, *asked
        )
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


@pytest.mark.parametrize("make", [trials, scanned, lambda count: nested(count, count)])
def test_longer_plates_have_no_more_weights_and_no_larger_batches(make):
    short, long = (Flow().sized(make(count), None).build(make(count)) for count in (100, 1000))
    assert short.shapes() == long.shapes()
    members = [sum(rows * np.prod(at) for at, rows in n.batch_mix(128)) for n in (short, long)]
    assert members[1] < 3 * members[0] + 8192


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


def test_each_group_gets_the_least_squares_of_its_complete_members():
    layout = nested(3, 40)
    network, parameters = scrambled(layout)
    parameters["encoder/pool2/regression/log ridge"][:] = [-20, -20, *[20] * 6]
    values, rng = rows_of(layout, 1), np.random.default_rng(0)
    observed = (layout.role != TARGET) & (rng.random(layout.slots) < 0.8) | (layout.role == KNOWN)
    seen = np.where(observed, values, np.nan)[None]
    batch = first_batch(network._packer(((layout, 1),)).pack([seen], [np.nan * seen])[0])
    statistics = network._encoder.pool(parameters, batch)[2].statistics[0, 4:]
    for group, (times, readings) in enumerate(seen[0, 0, 7:].reshape(2, 3, 40).swapaxes(0, 1)):
        there = np.isfinite(readings)
        line = stats.linregress(times[there], readings[there])
        residuals = readings[there] - line.intercept - line.slope * times[there]
        np.testing.assert_allclose(statistics[:2, group], [line.intercept, line.slope], atol=1e-3)
        assert statistics[8, group] == pytest.approx(np.log(residuals.std(ddof=2)) + 2, abs=1e-3)


def test_unknowns_form_a_plate_only_where_their_dependence_survives():
    pairs = [[[0, 3], [1, 4], [2, 5]]]
    variables = (TARGET, (3,), 0), (FREE, (3,), 0)
    (plate,) = all_plates(layout_of(*variables, parents=((), (0,)), exchangeable=pairs))
    assert plate.independent
    hidden = layout_of(*variables, parents=((), (0,)), exchangeable=pairs, hidden_causes=True)
    assert not all_plates(hidden)
    assert not all_plates(layout_of((FREE, (128,), 0), (FREE, (), 0), parents=((), (0,))))
    (image,) = all_plates(IMAGE)
    assert image.image_width == 14 and not image.independent


def trained(layout, simulate, updates, batch=128):
    rng = np.random.default_rng(0)
    network = Flow().sized(layout, None).build(layout)
    usual = dataclasses.replace(network.hyperparameters(None), batch=batch, updates=updates)
    start = initial_state(network.initialize(rng, simulate(rng, 4000)), "float32")
    masks = MaskSampler(layout, None)

    def block(number, count):
        arrays = simulate(rng, count * batch).astype("f4"), masks.draw(rng, count * batch)[0]
        values, observed = (array.reshape(count, batch, -1) for array in arrays)
        return network.batches([MaskedRows(layout, values, observed, observed | True)], rng)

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
        4000,
        512,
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


UNIFORM = layout_of((TARGET, (2,), 0), (FREE, (), 0), uniform=(0, 1))


@pytest.mark.parametrize("members", [1, 3])
def test_truncated_and_mixed_draws_follow_a_density_that_sums_to_one(members):
    network, parameters = scrambled(UNIFORM, members=members)
    observed = np.array([[False, False, True]])
    line, spacing = np.linspace(-EDGE, EDGE, 240, endpoint=False, retstep=True)
    line += spacing / 2
    grid = np.array([(a, b, 0.4) for a in line for b in line])
    masks = (np.broadcast_to(mask, grid.shape) for mask in (observed, ~observed))
    mass = np.exp(network.log_prob(parameters, grid, *masks)) * spacing**2
    assert mass.sum() == pytest.approx(1, abs=1e-3)

    drawn = draw(network, parameters, grid[:1], observed, ~observed, 40_000)[0]
    for statistic in (lambda a, b, _: a, lambda a, b, _: b**2, lambda a, b, _: a * b):
        sample = statistic(*drawn[:20_000].T)
        assert abs(sample.mean() - mass @ statistic(*grid.T)) < 4 * stats.sem(sample)
