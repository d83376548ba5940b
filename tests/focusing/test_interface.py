"""A focused model is an ordinary one, within its cap of runs and near its observation."""

import functools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import dist, sample
from foerster_async.inference import focused
from foerster_async.training.focusing.rounds import Allowance, batch_sizes
from tests.focusing.simulators import (
    OBSERVED,
    counted_boundary,
    implicit_normal,
    normal_posterior,
    train_logged,
)


@pytest.fixture(scope="module")
def trained():
    task, runs = counted_boundary()
    fitted = anyio.run(functools.partial(fa.train, task, observed=OBSERVED, simulations=300))
    return fitted, list(runs), runs


def assert_right(posterior, values, shift=0.25, ratio=0.15):
    mean, sd = normal_posterior(values)
    assert posterior["theta"].mean() == pytest.approx(mean, abs=shift * sd)
    assert posterior["theta"].std() == pytest.approx(sd, rel=ratio)


async def test_the_runs_go_where_they_matter_and_give_the_posterior(trained):
    fitted, runs, _ = trained
    assert len(runs) == fitted.focus.simulations == 300
    assert np.mean(np.abs(np.array(runs[150:]) - 2.8) < 2) > 0.8
    posterior = await fa.infer(fitted, OBSERVED, draws=4000, seed=0)
    assert_right(posterior, OBSERVED["x"])
    assert not posterior.exact
    assert posterior.warnings == ()
    assert len(np.unique(posterior["theta"])) > 3900


async def test_it_answers_nearby_data_and_refuses_the_rest(trained):
    assert_right(await fa.infer(trained[0], {"x": [2.4, 2.7]}, draws=4000, seed=0), [2.4, 2.7])
    for observed, cause in (
        ([-8.0, -8.2], "outside the region"),
        ([9.0, -3.4], "outside the region"),
        ([3.1, None], "other sites or gaps"),
    ):
        with pytest.raises(fa.errors.InvalidValueError, match=f"{cause}.*observed="):
            await fa.infer(trained[0], {"x": observed})


async def test_calls_that_suit_only_a_network_cost_it_no_runs(trained):
    fitted, _, runs = trained
    before = len(runs)
    await fa.prepare(fitted)
    with pytest.raises(fa.errors.UnsupportedError, match=r"fa\.checks\.local"):
        await fa.validate(fitted, fa.checks.calibration())
    assert len(runs) == before


async def test_with_a_density_its_answers_are_exact_and_it_still_refuses():
    async def simulator():
        yield sample("x", dist.Normal((yield sample("theta", dist.Normal(0, 10))), 0.5))

    task = await fa.compile(simulator, targets=["theta"])
    fitted = await fa.train(task, observed={"x": 2.0}, simulations=100)
    assert (await fa.infer(fitted, {"x": 2.0})).exact
    with pytest.raises(fa.errors.InvalidValueError, match="is focused"):
        await fa.infer(fitted, {"x": -15.0})


async def test_its_density_is_that_of_the_posterior(trained):
    truth = stats.norm(*normal_posterior(OBSERVED["x"]))
    points = truth.ppf([0.1, 0.5, 0.9])
    found = await fa.log_prob(trained[0], {"theta": points}, OBSERVED)
    np.testing.assert_allclose(found, truth.logpdf(points), atol=0.3)


async def test_its_density_is_fitted_once_for_each_observation(trained, monkeypatch):
    fits, smooth = [], focused.smooth
    monkeypatch.setattr(focused, "smooth", lambda points: fits.append(1) or smooth(points))
    for values in [2.3, 2.6], [3.0, 3.3], [2.3, 2.6]:
        truth = stats.norm(*normal_posterior(values))
        points = truth.ppf([0.2, 0.8])
        found = await fa.log_prob(trained[0], {"theta": points}, {"x": values})
        np.testing.assert_allclose(found, truth.logpdf(points), atol=0.3)
    assert len(fits) == 2


async def test_it_is_saved_whole_and_resumed(trained, tmp_path):
    fitted, _, runs = trained
    await fa.save(fitted, tmp_path / "model")
    alone = await fa.load(tmp_path / "model")
    draws = [(await fa.infer(each, OBSERVED, seed=1))["theta"] for each in (fitted, alone)]
    np.testing.assert_array_equal(*draws)
    assert "emulator" in repr(alone.focus)
    assert "rounds" in alone._repr_html_()

    runs.clear()
    resumed = await fa.resume(await fa.load(tmp_path / "model", fitted.task), simulations=40)
    assert (len(runs), resumed.focus.simulations) == (40, 340)
    assert np.median(np.abs(np.array(runs) - 2.8)) < 1
    assert_right(await fa.infer(resumed, OBSERVED, draws=4000, seed=0), OBSERVED["x"])


def test_the_picture_has_each_round(trained):
    (panel,) = fa.plots.rounds(trained[0]).axes
    simulations, medians = panel.lines[0].get_data()
    assert [*simulations[:3], simulations[-1]] == [30, 60, 90, 300]
    assert medians[-1] == pytest.approx(2.8, abs=0.15)


async def test_a_list_shares_the_runs_between_its_observations():
    task, runs = counted_boundary()
    observations = [OBSERVED, {"x": [-12.0, None]}]
    fitted = await fa.train(task, observed=observations, simulations=300)
    first, second = await fa.infer_many(fitted, observations, draws=3000, seed=0)
    assert len(runs) == 300
    assert_right(first, OBSERVED["x"], 0.3, 0.2)
    assert_right(second, [-12.0], 0.3, 0.2)
    assert second["x"][:, 1].std() == pytest.approx(0.5 * 2**0.5, rel=0.2)


async def test_groups_whose_stored_runs_have_different_seeds_are_resumed(tmp_path):
    async def simulator():
        dose = yield sample("dose", dist.Uniform(0, 2))
        theta = yield sample("theta", dist.Normal(0, 1))
        yield sample("x", implicit_normal(dose * theta, 0.5))

    task = await fa.compile(simulator, targets=["theta"], known_inputs=["dose"])
    observations = [{"dose": 1.0, "x": 0.5}, {"dose": 1.5, "x": 0.5}]
    await fa.train(task, observed=observations[0], simulations=40, store=tmp_path, seed=77)
    fitted = await fa.train(task, observed=observations, simulations=80, store=tmp_path, seed=None)
    assert (await fa.resume(fitted, simulations=20, store=tmp_path)).focus.simulations == 100


def test_a_kill_in_any_round_repeats_no_finished_simulation(tmp_path):
    log, store = str(tmp_path / "log"), str(tmp_path / "store")
    # Three rounds of 16. A run that is cut short is made again, and so takes two lines of the log.
    for in_run, in_fit in (5, None), (None, 17), (25, None), (45, None), (None, 51):
        arguments = f"m.train_logged, *{(log, store, in_run, in_fit)!r}"
        code = f"import anyio, {train_logged.__module__} as m; anyio.run({arguments})"
        killed = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
        assert killed.returncode == -signal.SIGKILL
    fitted = anyio.run(train_logged, log, store)
    runs = Path(log).read_text().split()
    assert [line for line, theta in enumerate(runs, 1) if theta in runs[line:]] == [5, 25, 45]
    assert len(set(runs)) == fitted.focus.simulations == 48


async def test_a_batch_runs_while_the_one_before_is_fitted(monkeypatch):
    from foerster_async.training.focusing.aim import Aim

    task, runs = counted_boundary()
    update, overlapped = Aim.update, []

    def slow_update(self, known, *others):
        for _ in range(1000):
            if len(runs) > len(known):
                overlapped.append(len(known))
                break
            threading.Event().wait(0.01)
        update(self, known, *others)

    monkeypatch.setattr(Aim, "update", slow_update)
    with ThreadPoolExecutor(2) as pool:
        await fa.train(task, observed=OBSERVED, simulations=48, executor=pool)
    assert overlapped == [16, 32]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancellation_leaves_nothing_running(backend):
    async def main():
        calls = []

        async def simulator():
            theta = yield sample("theta", dist.Normal(0, 1))
            await anyio.sleep(0.001)
            calls.append(theta)
            if len(calls) == 70:
                scope.cancel()
            yield sample("x", implicit_normal(theta, 1))

        task = await fa.compile(simulator, targets=["theta"])
        with pytest.raises(fa.errors.InvalidValueError, match="simulations=1000"):
            await fa.train(task, observed={"x": 0.0})
        before = set(threading.enumerate())
        with anyio.CancelScope() as scope:
            await fa.train(task, observed={"x": 0.0}, simulations=300)
        assert scope.cancelled_caught
        assert set(threading.enumerate()) <= before

    anyio.run(main, backend=backend)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"simulations": 5}, "at least 24"),
        ({"backend": fa.backends.Flow()}, "no backend="),
        ({"budget": fa.Budget(updates=5)}, "other than seconds"),
        ({"observed": {}}, "no data"),
        ({"observed": []}, "0 observations"),
        ({"observed": {"theta": 1.0}}, "is a target"),
    ],
)
async def test_bad_requests_cost_no_runs(options, words):
    task, runs = counted_boundary()
    with pytest.raises(fa.errors.InvalidValueError, match=words):
        await fa.train(task, **{"observed": OBSERVED, "simulations": 100} | options)
    assert runs == []


async def test_a_simulator_that_always_fails_is_reported_with_its_error():
    task, _ = counted_boundary(fails=lambda theta: True)
    with pytest.raises(fa.errors.SimulationError, match=r"Only 0 of 40.*The solver gave up"):
        await fa.train(task, observed=OBSERVED, simulations=40, failures=fa.Failures(drop=True))


async def test_a_boundary_needs_its_priors():
    task = fa.boundary(
        lambda rng: {}, id="none", schema={"a": fa.support.Real(), "x": fa.support.Real()}
    )
    with pytest.raises(fa.errors.UnsupportedError, match="priors="):
        await fa.train(task, observed={"x": 1.0}, simulations=100)


def test_batches_always_add_up_to_the_allowance():
    rng = np.random.default_rng(0)
    for _ in range(300):
        total, done = int(np.exp(rng.uniform(0, 12))), int(rng.choice([0, 4, 777]))
        sizes = list(batch_sizes(done, Allowance(total, workers=rng.choice([None, 1, 16, 50]))))
        assert sum(sizes) == total
        assert min(sizes) > 0
        assert len(sizes) < 40


async def test_large_numbers_that_differ_little_are_not_taken_for_the_same():
    async def clock():
        start = yield sample("start", dist.Uniform(1.6e9, 1.8e9))
        mean = yield sample("mean", dist.Normal(1e7, 10))
        yield sample("y", dist.Normal(mean + (start - 1.7e9) / 1000, 1))

    task = await fa.compile(clock, targets=["mean"], known_inputs=["start"])
    fitted = await fa.train(task, observed={"start": 1.7e9, "y": 1e7}, simulations=200)
    near = await fa.infer(fitted, {"start": 1.7e9, "y": 1e7 + 1}, exact=False, seed=0)
    assert near["mean"].mean() - 1e7 == pytest.approx(1, abs=0.4)
    with pytest.raises(fa.FoersterError, match="Train for it"):
        await fa.infer(fitted, {"start": 1.7e9 + 1000, "y": 1e7}, exact=False)
