"""The checks on nested, ragged and ordered plates, and on structured values."""

import functools
import json

import numpy as np
import pytest

import foerster_async as fa
from foerster_async import dist, repeat, sample
from tests.checks.test_calibration import failed
from tests.inference.untrained import untrained

SCORES, LEVELS = ("school", "room", "pupil", "score"), ("school", "room", "level")


async def pupil(level):
    yield sample("score", dist.Normal(level, 1))


async def room(mean):
    level = yield sample("level", dist.Normal(mean, 1))
    yield repeat("pupil", pupil, level, count=range(1, 5))


async def school(overall):
    mean = yield sample("mean", dist.Normal(overall, 1))
    yield repeat("room", room, mean, count=range(1, 4))


async def district(most=6):
    overall = yield sample("overall", dist.Normal(0, 1))
    yield repeat("school", school, overall, count=range(2, most + 1))


def levels(observed, draws, rng, spread=1.0):
    """From the top down. The rooms' levels are `spread` times too wide."""
    schools = observed[SCORES]
    of_rooms = [np.array([(r.mean(), 1 / (1 + 1 / len(r))) for r in rooms]).T for rooms in schools]
    of_schools = np.array([(m @ p / p.sum(), 1 / (1 + 1 / p.sum())) for m, p in of_rooms]).T

    def conditional(prior, means, precisions, spread=1.0):
        precision = 1 + np.sum(precisions)
        centre = (prior + np.sum(means * precisions)) / precision
        return rng.normal(centre, spread * precision**-0.5, draws)

    overall = conditional(0, *of_schools)
    means = [conditional(overall, *each) for each in of_rooms]
    inner = [
        np.transpose([conditional(mean, each, np.ones(len(each)), spread) for each in rooms])
        for mean, rooms in zip(means, schools, strict=True)
    ]
    by_draw = [[each[draw] for each in inner] for draw in range(draws)]
    return {"overall": overall, ("school", "mean"): np.transpose(means), LEVELS: by_draw}


def compiled(most=6):
    return fa.compile(district, args=(most,), targets=["overall", ("school", "mean"), LEVELS])


@pytest.mark.parametrize("spread", [1.0, 0.6])
async def test_three_ragged_levels(spread):
    sampler = functools.partial(levels, spread=spread)
    check = fa.checks.calibration(sampler=sampler, simulations=150, draws=15)
    assessment = await check(await compiled())
    assert assessment.passed is (spread == 1)
    assert {"density", "regression"} <= {each["check"] for each in assessment.checks}
    assert list(assessment.contraction) == ["overall", "school[mean]", "school[room,level]"]
    json.dumps(assessment.checks, allow_nan=False)
    assert 0.3 < assessment.contraction["overall"] < assessment.contraction["school[room,level]"]
    assert assessment.checks[0]["mask"]["counts"]["school[room,pupil]"] == [1, 4]
    if spread < 1:
        worst = next(each for each in assessment.checks if each["check"] == "coverage")
        assert "level" in worst["result"]["subject"]


async def walk(level):
    yield fa.result((yield sample("y", dist.Normal(level, 1))) * 0 + level)


async def series():
    yield fa.scan("day", walk, (yield sample("m", dist.Normal(0, 1))), count=range(1, 401))


async def test_a_fault_that_only_long_series_show_is_found_and_few_rows_are_long():
    lengths = []

    def forgetful(observed, draws, rng):
        lengths.append(len(y := observed["day", "y"]))
        return {"m": rng.normal(y[:60].sum() / (1 + len(y[:60])), (1 + len(y)) ** -0.5, draws)}

    check = functools.partial(fa.checks.calibration, sampler=forgetful, draws=15)
    task = await fa.compile(series, targets=["m"])
    assessment = await check(simulations=200)(task)
    wrong = {each["mask"]["name"] for each in assessment.checks if not each["passed"]}
    assert wrong == {"complete, long"}
    assert len(lengths) == 200 and np.mean(np.array(lengths) > 54) <= 0.5
    lengths.clear()
    assert (await check(simulations=150, counts={"day": range(20, 23)})(task)).passed
    assert set(lengths) == {20, 21, 22}


async def test_huge_plates_are_checked_at_affordable_counts():
    seen = []

    def prior(observed, draws, rng):
        seen.append(len(observed[SCORES]))
        return {"overall": rng.normal(size=draws)}

    assessment = await fa.checks.calibration(sampler=prior, simulations=50, draws=7)(
        await compiled(500_000)
    )
    assert 100 < max(seen) < 8192 and assessment.checks[0]["mask"]["counts"]["school"][1] == max(
        seen
    )


async def reading(slope):
    yield sample("y", dist.Normal(slope * (yield fa.given("x")), 1))


async def line():
    yield repeat("row", reading, (yield sample("slope", dist.Normal(0, 1))), count=range(4, 13))


@pytest.mark.parametrize("uses_inputs", [True, False])
@pytest.mark.parametrize("banked", [False, True])
async def test_a_design(uses_inputs, banked):
    def sampler(observed, draws, rng):
        x, y = observed["row", "x"], observed["row", "y"]
        x = x if uses_inputs else np.full(len(x), 0.5)
        return {"slope": rng.normal(x @ y / (1 + x @ x), (1 + x @ x) ** -0.5, draws)}

    task = await fa.compile(line, targets=["slope"], design={"row": {"x": np.linspace(-1, 2, 10)}})
    rows = await fa.simulate(task, 200, seed=1) if banked else 200
    assessment = await fa.checks.calibration(sampler=sampler, simulations=rows)(task)
    assert assessment.passed is uses_inputs
    assert ("density" in failed(assessment)) is not uses_inputs


@pytest.mark.parametrize(
    ("counts", "words"),
    [(3, "must map"), ({"schol": 3}, "school"), ({"school": 7}, "within 2 to 6")],
)
async def test_bad_counts_are_named(counts, words):
    with pytest.raises(fa.FoersterError, match=words):
        await fa.checks.calibration(sampler=levels, counts=counts)(await compiled())


async def test_every_check_runs_a_network_on_ragged_groups():
    fitted = await untrained(await compiled())
    for check in fa.checks.calibration, fa.checks.predictive, fa.checks.reference:
        assessment = await check(simulations=12)(fitted)
        assert assessment.checks and assessment.passed is not True
    observed = {SCORES: [[[0.1, 0.3], [1.0]], [[-0.5]]]}
    real = await fa.checks.predictive(observations=[observed] * 10)(fitted)
    assert real.checks[0]["mask"]["counts"]["school[room]"] == [1, 2]

    own = await fa.infer(fitted, observed, exact=False, draws=2000, seed=0)
    assert (await fa.checks.reference(observed, own, draws=2000)(fitted)).passed
    means = own[LEVELS].mean(0)
    for shift in 0, 100:
        known = {LEVELS: [[means[0, 0], means[0, 1]], [means[1, 0] + shift]]}
        assessment = await fa.checks.reference(observed, mean=known, draws=2000)(fitted)
        assert assessment.passed is (shift == 0)


@pytest.mark.parametrize("concentration", [4, 16])
async def test_angles_and_matrices(concentration):
    async def compass():
        heading = yield sample("heading", dist.VonMises(3.0, 1.0))
        yield sample("reading", dist.VonMises(heading, 4.0))
        yield sample("unrelated", dist.LKJ(2, 1.0))

    def sampler(observed, draws, rng):
        pull = np.exp(3j) + concentration * np.exp(1j * observed["reading"])
        r = rng.uniform(-1, 1, (draws, 1, 1))
        return {
            "heading": rng.vonmises(np.angle(pull), abs(pull), draws),
            "unrelated": np.where(np.eye(2), 1, r),
        }

    task = await fa.compile(compass, targets=["heading", "unrelated"])
    assessment = await fa.checks.calibration(sampler=sampler, simulations=400)(task)
    assert assessment.passed is (concentration == 4)
    assert assessment.contraction["heading"] > 0.6
    assert abs(assessment.contraction["unrelated[0,1]"]) < 0.15


async def test_recovery_has_each_truth_beside_its_estimate(gaussian_task):
    def exact(observed, draws, rng):
        return {"z": rng.normal((observed["y"] - observed["x"]) / 3, 3**-0.5, draws)}

    assessment = await fa.checks.calibration(sampler=exact, simulations=250)(gaussian_task)
    z = {
        key: np.array(values)
        for key, values in assessment.checks[0]["result"]["recovery"]["z"].items()
    }
    assert len(z["truth"]) == 200 and np.std(z["truth"] - z["estimate"]) == pytest.approx(
        0.58, abs=0.1
    )
    assert np.mean((z["low"] < z["truth"]) & (z["truth"] < z["high"])) == pytest.approx(
        0.76, abs=0.1
    )
