"""The backend, the budget and the draws of an estimation."""

import dataclasses

import numpy as np
import pytest

import foerster_async as fa
from foerster_async.source import learning
from foerster_async.training.updates import Updater
from tests.source.populations import BlackBox, em_iterates
from tests.source.samples import make


def assert_exact_round(source, x, within):
    ((mean, sd),) = em_iterates(x, 1)
    assert source.history[0].mean["theta"] == pytest.approx(mean, abs=within)
    assert source.history[0].sd["theta"] == pytest.approx(sd, abs=within)


@pytest.fixture
def fits(monkeypatch):
    """The rows and the receipt of each fit of a network."""
    found, run = [], learning.run

    def recorded(network, usual, state, feed, *rest):
        result = run(network, usual, state, feed, *rest)
        found.append((feed.rows, result[1].updates, usual.batch))
        return result

    monkeypatch.setattr(learning, "run", recorded)
    return found


async def test_gsdm_averages_as_exact_posteriors_would(noisy_task, readings):
    some, backend = {"x": readings["x"][:400]}, fa.backends.GSDM(width=16, layers=1)
    options = {"simulations": 1000, "draws": 6, "budget": fa.Budget(updates=100)}
    source = await fa.estimate_source(noisy_task, some, backend=backend, rounds=1, **options)
    assert isinstance(source.fitted.backend, fa.backends.GSDM)
    assert source.fitted.backend.width == 16
    assert_exact_round(source, some["x"], 0.12)
    grid = np.linspace(-5, 7, 600)
    density = np.exp(await fa.thaw(fa.freeze(source)).log_prob({"theta": grid}))
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("method", "reminders"), [("pa", 1), ("pa-shared", 1.25)])
async def test_every_draw_is_pooled_and_read(noisy_task, readings, fits, method, reminders):
    source = await fa.estimate_source(
        noisy_task, readings, method=method, rounds=1, simulations=4000, draws=14, accelerate=False
    )
    rows, updates, batch = fits[1]
    assert rows == 14 * 10_000 * reminders
    assert updates * batch >= rows
    assert_exact_round(source, readings["x"], 0.08)


async def test_a_large_pool_is_accelerated_as_the_usual_one_is(noisy_task):
    near = {"x": np.random.default_rng(0).normal(0.5, np.sqrt(2), 10_000)}
    options = {"rounds": 1, "simulations": 4000, "accelerate": True}
    usual, large = [
        (await fa.estimate_source(noisy_task, near, draws=draws, **options)).history[0]
        for draws in (None, 20)
    ]
    assert large.mean["theta"] == pytest.approx(usual.mean["theta"], abs=0.05)
    assert large.sd["theta"] == pytest.approx(usual.sd["theta"], abs=0.05)


@pytest.mark.parametrize(
    "budget", [fa.Budget(updates=30), fa.Budget(stages=[fa.Stage(20, 1e-3), fa.Stage(10, 1e-4)])]
)
async def test_the_budget_holds_for_each_fit_also_after_loading(readings, fits, tmp_path, budget):
    box, path = BlackBox(fail_at=50), tmp_path / "source"
    backend = fa.backends.Flow(device="cpu:0")
    options = {"backend": backend, "budget": budget, "draws": 2, "explore": False}
    with pytest.raises(ConnectionError):
        await fa.estimate_source(
            box.task, readings, rounds=2, simulations=400, checkpoint=path, **options
        )
    source = await fa.resume(await fa.load(path, task=box.task))
    assert [updates for _, updates, _ in fits] == [30] * 5
    assert fits[1][0] == fits[3][0] == 2 * 10_000
    assert not source.state.settings.explore
    assert source.fitted.backend.device is None


async def test_compiling_takes_nothing_from_a_budget_in_seconds(
    noisy_task, readings, fits, monkeypatch
):
    clock, advance, compiled = [0.0], Updater.advance, set()

    def timed(updater, state, block, rates, first, span, seed):
        clock[0] += 0.01 * len(span) + 100 * (updater.network not in compiled)
        compiled.add(updater.network)
        return advance(updater, state, block, rates, first, span, seed)

    monkeypatch.setattr(Updater, "advance", timed)
    monkeypatch.setattr(learning.Job, "seconds", property(lambda job: clock[0]))
    await fa.estimate_source(
        noisy_task, readings, rounds=1, simulations=400, budget=fa.Budget(seconds=0.5)
    )
    assert len(fits) == 3
    assert all(25 <= updates <= 50 for _, updates, _ in fits)


async def test_a_rate_that_diverges_is_named(noisy_task, readings):
    budget = fa.Budget(stages=[fa.Stage(200, 1e9)])
    with pytest.raises(fa.UnsupportedError, match="Lower the rates"):
        await fa.estimate_source(noisy_task, readings, rounds=1, simulations=400, budget=budget)


async def test_a_source_of_format_1_goes_on_with_the_settings_that_it_had():
    old = await fa.load(make.FOLDER / "source-1.msgpack", task=BlackBox().task)
    plan = dataclasses.asdict(old.state.settings)
    assert [plan[name] for name in ("explore", "backend", "budget", "draws")] == [True, *[None] * 3]
    longer = await fa.resume(old, rounds=1)
    assert longer.history[:2] == old.history
    x = np.random.default_rng(0).normal(1, 1.2, 100)
    last = old.history[-1]
    ((mean, _),) = em_iterates(x, 1, last.mean["theta"], last.sd["theta"] ** 2)
    assert longer.history[-1].mean["theta"] == pytest.approx(mean, abs=0.25)
