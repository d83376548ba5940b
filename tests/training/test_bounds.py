"""Training without a budget is bounded by a count of its work, and says when that cut it short."""

import importlib

import numpy as np
import pytest

import foerster_async as fa
from examples import influenza
from examples.benchmarks import tasks
from foerster_async import dist, sample
from foerster_async.networks.contract import Hyperparameters
from foerster_async.training import session
from foerster_async.training.schedule import Schedule

train = importlib.import_module("foerster_async.training.train")


async def line(points):
    slope = yield sample("slope", dist.Normal(0, 1))
    yield sample("y", dist.Normal(slope * np.linspace(0, 1, points), 1))


@pytest.fixture
def planned(monkeypatch):
    """The updates that `train` would make, found without making any."""

    class Planned(Exception):
        pass

    def fit(*_, schedule, **__):
        raise Planned(schedule.end, schedule.hyperparameters.batch)

    async def updates(task, with_batch=False, **settings):
        with pytest.raises(Planned) as caught:
            await fa.train(task, **settings)
        return caught.value.args if with_batch else caught.value.args[0]

    monkeypatch.setattr(session, "fit", fit)
    return updates


async def test_small_models_keep_all_their_updates(planned):
    outbreak = await fa.compile(influenza.outbreak, targets=["beta", "gamma", "overdispersion"])
    assert await planned(outbreak) == 8000
    assert await planned(await fa.compile(tasks.lotka_volterra, targets=["theta"])) == 8000


async def test_larger_rows_and_networks_get_fewer_updates_unless_a_budget_is_given(planned):
    short, long = [await fa.compile(line, args=(n,), targets=["slope"]) for n in (400, 10_000)]
    (updates, batch), (fewer, smaller) = [await planned(t, with_batch=True) for t in (short, long)]
    assert 8000 > updates > fewer and updates * batch > 2 * fewer * smaller
    assert await planned(short, backend=fa.backends.Flow(width=256)) < updates
    assert await planned(short, budget=fa.Budget(updates=10**6)) == 10**6


def test_a_shortened_run_anneals_within_its_own_length():
    schedule = Schedule(fa.Budget(), Hyperparameters(64, 0.01, 8000), None, 0, None, affordable=500)
    assert schedule.rates(np.array([100, 300, 500]), 0, False) == pytest.approx([0.01, 0.005, 0])


async def test_a_shortened_run_repeats_and_is_undertrained_until_it_is_made_up(
    gaussian_task, monkeypatch
):
    monkeypatch.setattr("foerster_async.training.cost._COMPILED_OPERATION", 0)
    monkeypatch.setattr(train, "DEFAULT_SECONDS", 0.3)
    fitted, again = await fa.train(gaussian_task), await fa.train(gaussian_task)
    np.testing.assert_equal(fitted.parameters, again.parameters)
    updates = fitted.receipt.updates
    assert 100 < updates < 1000
    (warning,) = fa.thaw(fa.freeze(fitted)).network_warnings
    assert "undertrained" in warning and f"updates={1500 - updates})" in warning
    fitted = await fa.resume(fitted, budget=fa.Budget(updates=10))
    assert "undertrained" in fitted.warnings[0]
    assert not (await fa.resume(fitted, budget=fa.Budget(updates=1490 - updates))).warnings


def test_a_few_updates_are_called_undertrained_and_the_default_is_not(brief, gaussian_fitted):
    assert "undertrained" in brief.warnings[0]
    assert not gaussian_fitted.warnings


@pytest.mark.parametrize(
    "support",
    [fa.support.Real(999_999), fa.support.Finite(range(1000), 200)],
    ids=["numbers", "labels"],
)
async def test_a_row_past_the_limit_is_refused_before_any_simulation(support):
    def never(rng):
        raise AssertionError

    with pytest.raises(fa.UnsupportedError, match="at most 131,072"):
        await fa.train(fa.boundary(never, id="never", schema={"x": support}))
