"""The test of movement, the longer step, the C2ST and the warning, on exact samples."""

from types import SimpleNamespace

import numpy as np
import pytest

import foerster_async as fa
from foerster_async import support
from foerster_async.data.tables import Table
from foerster_async.source import diagnostics, flows
from foerster_async.source.acceleration import Features, MomentGap, tilt

JOB = SimpleNamespace(check=lambda: None)
NOISE = 3.0
GAIN = 1 / (1 + NOISE**2)


def problem_of(**schema):
    return fa.boundary(None, id="exact", schema=schema, targets=["theta"]).problem


def exact_round(true_mean, rng, rows=16_000):
    """From the source N(0, 1), through noise so large that a reading reveals a tenth."""
    theta = rng.normal(size=(rows, 1))
    features = Features(theta, np.zeros(1, int), rows)
    real, simulated = rng.normal(true_mean, GAIN**-0.5, (rows, 1)), rng.normal(theta, NOISE)
    spread = np.sqrt(1 - GAIN) * rng.normal(size=(1, 8, 1))
    statistics = [features.means(GAIN * x[:, None] + spread, JOB) for x in (real, simulated)]
    return (
        MomentGap(*statistics, features(theta)),
        features,
        rng.normal(GAIN * real, np.sqrt(1 - GAIN)),
    )


def test_a_matching_source_is_seldom_said_to_move():
    rng = np.random.default_rng(0)
    assert sum(exact_round(0, rng, 2000)[0].significant for _ in range(100)) <= 4
    assert all(exact_round(0.6, rng, 2000)[0].significant for _ in range(10))


def test_one_long_step_does_the_work_of_many_rounds():
    score, features, pooled = exact_round(0.5, np.random.default_rng(1))
    assert pooled.mean() == pytest.approx(0.05, abs=0.02)
    assert score.revealed(1) == pytest.approx(GAIN, abs=0.02)
    weights = tilt(features(pooled), score, 0, JOB)
    assert np.average(pooled[:, 0], weights=weights) == pytest.approx(0.45, abs=0.12)


def arc(rng, blur):
    angle = rng.uniform(-1.5, 1.5, 1000)
    return np.column_stack([np.cos(angle), np.sin(angle)]) + rng.normal(0, blur, (1000, 2))


def accuracy(real, simulated, present=True):
    problem = problem_of(theta=support.Real(), x=support.Real(real.shape[1]))
    table = Table(len(real), {"x": real}, {"x": np.broadcast_to(present, real.shape)})
    rows = {"theta": np.arange(len(simulated), dtype=float), "x": simulated}
    return diagnostics.c2st(problem, table, rows, np.random.default_rng(0))


def test_c2st_is_near_the_best_possible():
    rng = np.random.default_rng(2)
    first, second = rng.normal(size=(2, 1000, 20))
    assert accuracy(first, second) == pytest.approx(0.5, abs=0.04)
    assert 0.72 < accuracy(first, second + 1.5 / np.sqrt(20)) < 0.8  # the best is 0.773
    assert accuracy(arc(rng, 0.02), arc(rng, 0.06)) > 0.65
    assert accuracy(1e12 * first[:, :2], 1e12 * second[:, :2]) == pytest.approx(0.5, abs=0.04)


def test_c2st_is_not_fooled_by_gaps_or_ties():
    rng = np.random.default_rng(3)
    first, second = rng.poisson(0.5, (2, 1000, 3)).astype(float)
    assert accuracy(first, second) == pytest.approx(0.5, abs=0.04)
    present = rng.random(first.shape) < 0.6
    assert accuracy(first * present, second, present) == pytest.approx(0.5, abs=0.04)
    assert accuracy(first[:3], second) is None


@pytest.mark.parametrize(
    ("bounds", "draw", "side"),
    [
        (support.Interval(0, 100), lambda rng: rng.uniform(0, 100, 4000), None),
        (support.Interval(0, 100), lambda rng: rng.normal(2, 0.2, 4000), None),
        (support.Interval(0, 100), lambda rng: 100 - rng.exponential(2, 4000), "upper"),
        (support.Positive(), lambda rng: rng.lognormal(2, 1, 4000), None),
        (support.Positive(), lambda rng: rng.gamma(0.2, 50, 4000), "lower"),
    ],
)
def test_only_a_source_that_touches_a_bound_is_piled_up(bounds, draw, side):
    rng, problem = np.random.default_rng(4), problem_of(theta=bounds, x=support.Real())
    close = diagnostics.margins(problem, {"theta": rng.uniform(0, 100, 4000)})
    found = list(
        diagnostics.boundary_warnings(problem, {"theta": draw(rng)}, close, mismatch=False)
    )
    assert [f"its {side} bound" in warning for warning in found] == [True] * bool(side)


async def test_the_source_keeps_only_the_bounds_between_targets():
    async def ordered():
        low = yield fa.sample("low", fa.dist.Uniform(0, 1))
        high = yield fa.sample("high", fa.dist.Uniform(low, 2))
        x = yield fa.sample("x", fa.dist.Normal(high, 1))
        yield fa.sample("later", fa.dist.Uniform(x, x + 1))

    problem = (await fa.compile(ordered, targets=["low", "high", "later"])).problem
    columns = {"low": np.array([0.2, 0.8]), "high": np.full(2, 0.5), "later": np.zeros(2)}
    assert flows.within_bounds(problem, columns).tolist() == [True, False]
