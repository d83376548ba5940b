"""The filter against Kalman filters, the forward algorithm and conjugate formulas."""

import math

import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from examples.benchmarks import tracking_models as models
from examples.benchmarks import tracking_truths as truths
from foerster_async import deterministic, dist, result, sample
from foerster_async.tracking import kernel, neighbours
from foerster_async.tracking.guide import Guide

STEPS = range(1, 6)


async def last(task, readings, particles=8192, **options):
    tracker = fa.track(task, readings, particles=particles, draws=4000, seed=0, **options)
    async for _ in tracker:
        pass
    return tracker.posterior


def assert_near(draws, mean, sd):
    assert draws.mean(0) == pytest.approx(mean, abs=0.15 * np.min(sd))
    assert draws.std(0) == pytest.approx(sd, rel=0.12)


@pytest.mark.parametrize("case", ["returns", "level", "regimes", "regression"])
async def test_it_agrees_with_a_sum_over_a_grid(case):
    model, make = models.CASES[case]
    series, at = make(40, np.random.default_rng(1))[:40], [1, 40]
    truth = getattr(truths, model.__name__)(series, at)
    readings = models.as_readings(series)
    tracker = fa.track(await models.task_of(model), readings, particles=2**15, seed=0)
    async for posterior in tracker:
        for error, ratio in models.errors(posterior, truth.get(tracker.readings, {})).values():
            assert abs(error) < 0.25
            assert ratio == pytest.approx(1, abs=0.2)
    assert posterior.warnings == ()
    if case == "regimes":
        assert (posterior["high"] > posterior["low"]).mean() == pytest.approx(0.5, abs=0.15)


async def move(state):
    slope = yield sample("slope", dist.Normal(state["slope"], 0.3))
    place = yield sample("place", dist.Normal(state["place"] + slope, 1))
    yield sample("y", dist.Normal(place, 0.02))
    yield result({"place": place, "slope": slope})


async def trend():
    yield fa.scan("t", move, {"place": 0.0, "slope": 0.0}, count=STEPS)


async def test_sharp_readings_of_two_states_past_the_longest_count_are_exact():
    ys, mean, covariance = [0.5, 2, 2.5, None, None, 7, 9, 9.5], np.zeros(2), np.zeros((2, 2))
    moves, noise = np.array([[1, 1], [0, 1]]), np.array([[1.09, 0.09], [0.09, 0.09]])
    for y in ys:
        mean, covariance = moves @ mean, moves @ covariance @ moves.T + noise
        if y is not None:
            gain = covariance[0] / (covariance[0, 0] + 0.02**2)
            mean, covariance = (
                mean + gain * (y - mean[0]),
                covariance - np.outer(gain, covariance[0]),
            )
    posterior = await last(await fa.compile(trend), [{"y": y} for y in ys])
    for i, name in enumerate(["place", "slope"]):
        assert_near(posterior["t", name][:, -1], mean[i], math.sqrt(covariance[i, i]))
    assert posterior.exact
    assert posterior.labels["t"] == [7]
    assert "Exact" in str(posterior)


async def measure(mean):
    yield sample("y", dist.Normal(mean, 1))


async def visit(state, mean):
    yield fa.repeat("probe", measure, mean, count=range(1, 5))


async def site():
    mean = yield sample("mean", dist.Normal(0, 1))
    yield deterministic("double", 2 * mean)
    yield sample("pilot", dist.Normal(mean, 0.5))
    yield sample("later", dist.Normal(mean, 1))
    yield fa.scan("day", visit, None, mean, count=STEPS)


async def test_data_outside_the_scan_count_once_and_a_step_may_hold_any_number_of_trials():
    readings = [{"y": [1, 2]}, {}, {"y": [0.5, None, 1.5]}, {"y": [3]}]
    posterior = await last(await fa.compile(site), readings, observed={"pilot": -1})
    assert_near(posterior["mean"], 0.4, math.sqrt(0.1))
    assert_near(posterior["later"], 0.4, math.sqrt(1.1))
    assert posterior["double"] == pytest.approx(2 * posterior["mean"])


async def draw(state, mean):
    yield sample("y", dist.Normal(mean, 1))


async def unit():
    mean = yield sample("mean", dist.Normal(0, 1))
    yield fa.scan("day", draw, None, mean, count=STEPS)


async def units():
    yield fa.repeat("unit", unit, count=range(1, 5))


async def test_several_series_under_a_repeat_take_a_value_each():
    task = await fa.compile(units)
    posterior = await last(task, [{"y": [1, -2]}, None, {"y": [2, None]}])
    assert_near(posterior["unit", "mean"], [1, -1], np.sqrt([1 / 3, 1 / 2]))
    with pytest.raises(ValueError, match="3 members of 'unit', and the first had 2"):
        await last(task, [{"y": [1, -2]}, {"y": [1, 2, 3]}])


async def test_a_censored_reading_counts_by_its_probability():
    posterior = await last(await fa.compile(unit), [{"y": fa.between(1, math.inf)}] * 2)
    grid = np.linspace(-5, 6, 1000)
    weights = stats.norm.pdf(grid) * stats.norm.sf(1 - grid) ** 2
    mean = np.average(grid, weights=weights)
    assert_near(posterior["mean"], mean, np.average((grid - mean) ** 2, weights=weights) ** 0.5)
    assert posterior["day", "y"].min() >= 1


async def counted(day, change, before, after):
    yield sample("n", dist.Poisson(before if day < change else after))
    yield result(day + 1)


async def change_point():
    change = yield sample("change", dist.Poisson(12))
    before = yield sample("before", dist.Gamma(2, rate=1))
    after = yield sample("after", dist.Gamma(2, rate=1))
    yield fa.scan("day", counted, 0, change, before, after, count=STEPS)


@pytest.mark.parametrize("kept", [0, 64])
async def test_a_whole_number_among_the_parameters_survives_smoothing(kept, monkeypatch):
    monkeypatch.setattr("foerster_async.tracking.filter.MOST_KEPT", kept)
    counts = np.random.default_rng(0).poisson([4] * 14 + [1] * 26)
    changes = np.arange(41)
    sums = np.r_[0, counts.cumsum()]
    log_weights = stats.poisson.logpmf(changes, 12)
    for total, days in (sums, changes), (sums[-1] - sums, 40 - changes):
        log_weights += np.vectorize(math.lgamma)(2 + total) - (2 + total) * np.log(1 + days)
    weights = np.exp(log_weights - log_weights.max())
    mean = np.average(changes, weights=weights)
    posterior = await last(await fa.compile(change_point), [{"n": n} for n in counts], 2**14)
    assert_near(
        posterior["change"], mean, np.average((changes - mean) ** 2, weights=weights) ** 0.5
    )
    assert bool(posterior.diagnostics["smoothings"]) == (not posterior.exact) == (not kept)


async def swing(state, mean, period, damping):
    pull = 2 * damping * math.cos(2 * math.pi / period) * state[0] - damping**2 * state[1]
    y = yield sample("y", dist.Normal(mean + pull, 1))
    yield result((y - mean, state[0]))


async def cycle():
    mean = yield sample("mean", dist.Uniform(-5, 15))
    period = yield sample("period", dist.Uniform(3, 50))
    damping = yield sample("damping", dist.Uniform(0, 1))
    yield fa.scan("day", swing, (0.0, 0.0), mean, period, damping, count=STEPS)


async def test_later_readings_may_move_the_posterior_into_a_thin_corner():
    """The series starts far below its mean, which at first passes for a slow drift."""
    rng, ys = np.random.default_rng(0), [-4.0, -3.5]
    for _ in range(148):
        ys.append(rng.normal(1.4 * ys[-1] - 0.7 * ys[-2], 1))
    ys = np.array(ys) + 6
    grid = np.mgrid[-5:15:200j, 3:50:200j, 0.5:1:50j]
    mean, period, damping = grid
    # Each residual is linear in the last three readings, and in the mean at those that exist.
    lagged = np.array([np.r_[[0] * lag, x][:150] for x in (ys, np.ones(150)) for lag in range(3)])
    slopes = np.array([mean**0, -2 * damping * np.cos(2 * np.pi / period), damping**2])
    slopes = np.concatenate([slopes, -mean * slopes])
    squares = (slopes * np.tensordot(lagged @ lagged.T, slopes, 1)).sum(0)
    weights = np.exp((squares.min() - squares) / 2)
    posterior = await last(await fa.compile(cycle), [{"y": y} for y in ys])
    for name, values in zip(["mean", "period", "damping"], grid, strict=True):
        centre = np.average(values, weights=weights)
        sd = np.average((values - centre) ** 2, weights=weights) ** 0.5
        assert_near(posterior[name], centre, sd)


async def test_a_hidden_cycle_is_found_after_a_start_that_misleads():
    series = models.sunspots()[:100]
    task = await models.task_of(models.cycle)
    posterior = await last(task, models.as_readings(series), particles=None)
    for error, ratio in models.errors(posterior, truths.cycle(series, [100])[100]).values():
        assert abs(error) < 0.25
        assert ratio == pytest.approx(1, abs=0.25)


async def test_it_warns_of_too_few_particles_and_of_a_series_that_changes(monkeypatch):
    monkeypatch.setattr("foerster_async.tracking.filter.MOST_KEPT", 64)
    level = models.as_readings(models.level_series(60, np.random.default_rng(0)))
    assert "more particles=" in (await last(await fa.compile(models.level), level, 256)).warnings[0]
    changing = [{"y": 0}] * 70 + [{"y": 3}] * 50
    warnings = (await last(await fa.compile(unit), changing, 2048)).warnings
    assert any("changed its behaviour" in warning for warning in warnings)


@pytest.mark.parametrize(("wholes", "values"), [(0, 1), (12, 1), (12, 2)])
def test_smoothing_keeps_modes_apart_and_parts_copies(wholes, values):
    rng = np.random.default_rng(0)
    points = (rng.normal(0, 0.01, (2, 500)) + rng.choice([-1, 1], 500)).repeat(8, 1)
    moved = kernel.smoothed(points, rng.integers(values, size=(wholes, 4000)), 500, 0, rng)
    assert len(np.unique(moved[0])) == 4000
    assert np.abs(moved).std(1) == pytest.approx(np.abs(points).std(1), rel=0.05)


def test_repeated_smoothing_keeps_the_tails_of_a_funnel():
    rng = np.random.default_rng(0)
    scale, spread = rng.standard_normal((2, 2**15))
    points = start = np.vstack([scale, np.exp(scale / 2) * spread])
    for _ in range(8):
        points = kernel.smoothed(points, np.zeros((0, 2**15)), 2000, 0, rng)
    for before, after in zip(start, points, strict=True):
        shares = [0.01, 0.1, 0.3, 0.7, 0.9, 0.99]
        assert np.quantile(after, shares) == pytest.approx(np.quantile(before, shares), rel=0.06)


def test_noise_is_normal_and_cancels_among_neighbours():
    rng = np.random.default_rng(0)
    points, noise = rng.standard_normal((2, 9999)), neighbours.noise(2, 9999, rng)
    assert min(stats.kstest(row, "norm").pvalue for row in noise) > 0.01
    assert abs(np.corrcoef(np.abs(noise))[0, 1]) < 0.05
    rows = neighbours.order(np.vstack([points, np.ones(9999)]))
    assert sorted(rows) == list(range(9999))
    # Independent noise would give sums of about 100.
    assert np.abs(points[:, rows] @ noise.T).max() < 30


def test_a_guide_grows_no_faster_than_its_parameters():
    points = np.random.default_rng(0).normal(size=(100, 1000))
    assert len(Guide.towards(points, np.full(1000, 1e-3)).slope) == 200
