import copy
import dataclasses
import pickle

import anyio
import numpy as np
import pytest

import foerster_async as fa
from foerster_async import dist, sample
from foerster_async.fitted.model import Check
from foerster_async.networks.contract import WIDENING, Hyperparameters
from foerster_async.runtime.jobs import Job
from foerster_async.training import feed
from foerster_async.training.schedule import Schedule, Stall
from foerster_async.training.updates import Updater
from tests.models import gaussian

NO_HOLDOUT = fa.Holdout(simulations=0)


async def test_updates_are_spent_exactly_and_accounted_for(gaussian_task, backend):
    reports = []
    fitted = await fa.train(
        gaussian_task,
        backend,
        budget=fa.Budget(updates=73),
        holdout=fa.Holdout(simulations=100, every=30, cases=300),
        on_progress=reports.append,
    )
    receipt = fitted.receipt
    assert (fitted.outcome, receipt.updates) == ("budget-exhausted", 73)
    assert [check.step for check in receipt.history] == [30, 60, 73]
    best = min(receipt.history, key=lambda check: check.holdout)
    assert receipt.selected_step == best.step
    masks = receipt.losses_by_mask.values()
    assert len(masks) > 1 and sum(mask.cases for mask in masks) == 300
    assert sum(mask.loss * mask.cases for mask in masks) / 300 == pytest.approx(best.holdout, 1e-4)
    assert [report.final for report in reports] == [False] * (len(reports) - 1) + [True]
    assert (reports[-1].done, reports[-1].total) == (73, 73)
    assert reports[0].holdout_loss is None
    assert reports[-1].holdout_loss == receipt.history[-1].holdout


async def test_holdout_losses_compare_over_time(gaussian_task, backend):
    standing = fa.Budget(stages=[fa.Stage(30, 1e-30)])
    fitted = await fa.train(gaussian_task, backend, budget=standing, holdout=fa.Holdout(every=10))
    losses = [check.holdout for check in fitted.receipt.history]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-6)


async def test_patience_counts_checks_that_miss_min_delta(gaussian_task, backend):
    budget = fa.Budget(updates=1000, patience=3, min_delta=100)
    fitted = await fa.train(gaussian_task, backend, budget=budget, holdout=fa.Holdout(every=5))
    assert (fitted.outcome, fitted.receipt.updates) == ("validation-plateau", 20)
    assert "converge" not in repr(fitted)


async def test_patience_without_a_holdout_is_not_ignored_in_silence(gaussian_task):
    budget = fa.Budget(updates=2, patience=1)
    fitted = await fa.train(gaussian_task, budget=budget, holdout=NO_HOLDOUT)
    assert "patience" in fitted.warnings[-1] and not fitted.receipt.losses_by_mask


async def test_overfitting_is_no_failure_and_the_best_state_comes_back_whole(
    gaussian_task, monkeypatch
):
    async def trained(updates, restore_best):
        losses = iter([3.0, 1.0, 2.0, 1e6])
        monkeypatch.setattr(Updater, "losses", lambda *_: np.full(1, next(losses)))
        budget = fa.Budget(stages=[fa.Stage(updates, 1e-3)], restore_best=restore_best)
        return await fa.train(gaussian_task, budget=budget, holdout=fa.Holdout(every=10, cases=1))

    best, last = await trained(40, True), await trained(40, False)
    assert best.outcome == last.outcome == "budget-exhausted"
    assert (best.receipt.selected_step, last.receipt.selected_step) == (20, 40)
    np.testing.assert_equal(dict(best.state), dict((await trained(20, False)).state))


@pytest.fixture
def clock(monkeypatch):
    """Time that only the work moves: 5 ms an update or holdout batch, and 0.5 s a fresh pool."""
    now = [0.0]

    def costing(owner, name, seconds):
        function = getattr(owner, name)

        def timed(*args):
            result = function(*args)
            now[0] += seconds(args, result)
            return result

        monkeypatch.setattr(owner, name, timed)

    monkeypatch.setattr(Job, "seconds", property(lambda _: now[0]))
    costing(Updater, "advance", lambda _, result: 0.005 * len(result[1]))
    return now, costing


@pytest.mark.parametrize("seconds", [0.3, 1.7, 2.1, 2.5])
async def test_seconds_cover_updates_checks_and_fresh_rows(gaussian_task, clock, seconds):
    now, costing = clock
    costing(Updater, "losses", lambda *_: 0.005)
    costing(feed.Feed, "block", lambda args, _: 0.5 * args[0].refills(*args[1:]) * (args[1] > 0))
    fitted = await fa.train(gaussian_task, budget=fa.Budget(seconds=seconds + 0.5))
    assert fitted.outcome == "time-limit"
    assert seconds - 0.2 < now[0] <= seconds + 0.5 + 0.3
    assert fitted.receipt.seconds == pytest.approx(now[0])


async def test_a_slow_holdout_is_cut_short_and_the_updates_are_kept(gaussian_task, clock):
    now, costing = clock
    costing(Updater, "losses", lambda *_: 0.1)
    fitted = await fa.train(gaussian_task, budget=fa.Budget(seconds=0.3))
    assert now[0] <= 0.6
    assert fitted.receipt.selected_step == fitted.receipt.updates > 0
    assert "Time ran out" in fitted.warnings[0]


@pytest.mark.parametrize("stage", [(60, 1e6), (1, 1e12), (30, 1e35), (200, 30)])
async def test_a_numerical_failure_blocks_infer_and_resumes_lower(gaussian_task, backend, stage):
    failed = await fa.train(gaussian_task, backend, budget=fa.Budget(stages=[fa.Stage(*stage)]))
    assert failed.outcome == "numerical-failure" and "lower rate" in failed.warnings[0]
    failed = fa.thaw(fa.freeze(failed), gaussian_task)
    with pytest.raises(fa.UnsupportedError, match="numerical failure"):
        await fa.infer(failed, {"x": 1.0}, exact=False)
    healed = await fa.resume(failed, budget=fa.Budget(stages=[fa.Stage(60, 1e-3)]))
    assert healed.outcome == "budget-exhausted" and "diverged" not in " ".join(healed.warnings)
    z = (await fa.infer(healed, {"x": 1.0, "y": 5.0}, seed=0, exact=False))["z"]
    assert z.mean() == pytest.approx(4 / 3, abs=0.25)


async def test_a_late_failure_keeps_the_last_good_state(gaussian_task, backend):
    calm, holdout = fa.Stage(40, 1e-3), fa.Holdout(every=20)
    budgets = (fa.Budget(stages=s, restore_best=False) for s in ([calm], [calm, fa.Stage(60, 1e6)]))
    good, failed = [
        await fa.train(gaussian_task, backend, budget=b, holdout=holdout) for b in budgets
    ]
    assert (failed.outcome, failed.receipt.selected_step) == ("numerical-failure", 40)
    np.testing.assert_equal(dict(failed.state), dict(good.state))


async def test_a_seed_fixes_the_result_and_the_default_is_zero(gaussian_task, brief):
    budget = fa.Budget(updates=20)
    same, other = [await fa.train(gaussian_task, budget=budget, seed=seed) for seed in (0, 1)]
    np.testing.assert_equal(same.parameters, brief.parameters)
    assert any((other.parameters[name] != value).any() for name, value in brief.parameters.items())


async def test_simulations_cap_the_rows_and_no_stream_is_shared():
    seen = []

    def counted(rng):
        seen.append(z := rng.normal())
        return {"z": z, "x": z + rng.normal()}

    real = fa.support.Real()
    task = fa.boundary(counted, id="counted", schema={"z": real, "x": real}, targets=["z"])
    fitted = await fa.train(task, simulations=200, budget=fa.Budget(updates=1))
    assert len(seen) == 200
    await fa.train(task, simulations=200, budget=fa.Budget(updates=1), holdout=fa.Holdout(50))
    await fa.validate(fitted, fa.checks.calibration(simulations=100, seed=0))
    assert len(seen) == 550 and len(set(seen)) == 350


async def test_a_simulator_that_awaits_is_not_run_unasked():
    async def service(rng):
        await anyio.sleep(0)
        raise AssertionError

    task = fa.boundary(service, id="service", schema={"x": fa.support.Real()})
    with pytest.raises(ValueError, match="simulations="):
        await fa.train(task)


async def test_a_supplied_bank_is_never_split_in_silence(gaussian_task):
    made = await fa.simulate(gaussian_task, 300, seed=0)
    bank, budget = fa.Bank.from_columns(gaussian_task, made.columns), fa.Budget(updates=2)
    fitted = await fa.train(gaussian_task, simulations=bank, budget=budget)
    assert "last 30 rows" in fitted.warnings[0]
    again = await fa.resume(
        fa.thaw(fa.freeze(fitted), gaussian_task), simulations=bank, budget=budget
    )
    assert again.warnings[0] == fitted.warnings[0]
    for holdout, set_aside in (fa.Holdout(fraction=0.2), 60), (NO_HOLDOUT, 0):
        fitted = await fa.train(gaussian_task, simulations=bank, budget=budget, holdout=holdout)
        assert (fitted.warnings, fitted.provenance.set_aside) == (
            fitted.network_warnings,
            set_aside,
        )


def test_a_model_cannot_be_changed(brief):
    name = next(iter(brief.parameters))
    for change in (
        lambda: setattr(brief, "outcome", "time-limit"),
        lambda: brief.state.clear(),
        lambda: brief.receipt.losses_by_mask.clear(),
        lambda: brief.parameters[name].fill(0),
        lambda: brief.codec.scaling.centre.fill(0),
    ):
        with pytest.raises((dataclasses.FrozenInstanceError, TypeError, ValueError)):
            change()
    brief.parameters.clear()
    assert name in brief.parameters


async def test_a_model_can_be_copied_and_pickled(brief):
    loaded = fa.thaw(fa.freeze(brief))
    await fa.infer(loaded, {}, exact=False)
    for twin in copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded)):
        assert fa.freeze(twin) == fa.freeze(brief)
        assert not any(array.flags.writeable for array in twin.state.values())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: fa.Budget(updates=0), "updates"),
        (lambda: fa.Budget(updates=2.5), "whole number"),
        (lambda: fa.Budget(updates=10**30), "at most"),
        (lambda: fa.Budget(seconds=float("nan")), "seconds"),
        (lambda: fa.Budget(min_delta=-1), "min_delta"),
        (lambda: fa.Budget(restore_best="no"), "restore_best"),
        (lambda: fa.Budget(stages=[(100, 0.01)]), "Stage"),
        (lambda: fa.Budget(stages=100), "Stage"),
        (lambda: fa.Stage(0.01, 100), "updates"),
        (lambda: fa.Holdout(simulations=0.1), "whole number"),
        (lambda: fa.Holdout(simulations=10, fraction=0.1), "not both"),
        (lambda: fa.Holdout(fraction=1), "below 1"),
        (lambda: fa.Holdout(cases=10**10), "at most"),
        (lambda: fa.Assessment("yes"), "True, False or None"),
        (lambda: fa.Assessment(np.array([True, False])), "True, False or None"),
    ],
)
def test_bad_settings_are_named(make, words):
    with pytest.raises(fa.FoersterError, match=words) as caught:
        make()
    assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"backend": fa.backends.Flow}, "Flow"),
        ({"backend": fa.backends.Flow(device="tpu:9")}, "not there"),
        ({"backend": fa.backends.GSDM(discrete_targets="reject")}, "reject"),
        ({"budget": 100}, "Budget"),
        ({"holdout": 0.1}, "Holdout"),
        ({"simulations": 1}, "at least 2"),
        ({"validator": fa.checks.calibration}, "parentheses"),
        ({"checkpoint": 3}, "path"),
        ({"checkpoint": ""}, "path"),
        ({"checkpoint": "."}, "folder"),
        ({"checkpoint": __file__ + "/model"}, "Could not write"),
    ],
)
async def test_bad_arguments_fail_before_any_simulation(settings, words):
    def never(rng):
        raise AssertionError

    schema = {"c": fa.support.Finite([0, 1]), "x": fa.support.Real()}
    with pytest.raises(fa.FoersterError, match=words):
        await fa.train(fa.boundary(never, id="never", schema=schema), **settings)


async def test_a_bank_of_another_task_is_refused(gaussian_task):
    async def other():
        yield sample("z", dist.Normal(0, 1))

    for task in await fa.compile(other), await fa.compile(gaussian, targets=["x"]):
        with pytest.raises(ValueError, match="another task"):
            await fa.train(gaussian_task, simulations=await fa.simulate(task, 10))


async def test_a_model_that_is_surer_than_its_holdout_allows_is_widened(gaussian_task, tmp_path):
    def bank(noise):
        """z is half of x, give or take the noise, and y says nothing."""
        x, y, unit = np.random.default_rng(int(10 * noise)).standard_normal((3, 3000))
        return fa.Bank.from_columns(gaussian_task, {"z": x / 2 + noise * unit, "x": x, "y": y})

    sds = []
    for noise in 0.5, 0.75:
        rows = {"simulations": bank(0.5), "holdout": fa.Holdout(simulations=bank(noise))}
        fitted = await fa.train(gaussian_task, budget=fa.Budget(updates=200), **rows)
        sds.append(
            (await fa.infer(fitted, {"x": 0, "y": 0}, draws=4000, seed=0, exact=False))["z"].std()
        )
    assert sds[0] == pytest.approx(0.5, abs=0.04)
    assert 0.58 < sds[1] < 0.8

    def interrupt(progress):
        if progress.phase == "train":
            raise ZeroDivisionError

    path = tmp_path / "checkpoint"
    with pytest.raises(ZeroDivisionError):
        await fa.resume(
            fitted, budget=fa.Budget(updates=200), checkpoint=path, on_progress=interrupt, **rows
        )
    out_of_time = await fa.resume(fitted, budget=fa.Budget(seconds=1e-3), **rows)
    for unfinished in await fa.load(path), out_of_time:
        assert unfinished.parameters[WIDENING].max() >= fitted.parameters[WIDENING].max() > 0


@pytest.mark.parametrize(("best", "stop"), [(100, 180), (400, 560), (800, None)])
def test_a_bank_is_overfitted_once_the_best_check_lies_far_enough_back(best, stop):
    def stops_at(rows):
        schedule, stall = Schedule(fa.Budget(), Hyperparameters(64, 0.01, 1000), rows), Stall()
        for step in range(20, 1001, 20):
            if schedule.stops(stall := schedule.stall_after(stall, step, abs(step - best)), step):
                return step

    assert (stops_at(5000), stops_at(None)) == (stop, None)


def test_only_a_bank_with_no_set_length_cools_down_once_its_holdout_is_flat():
    usual = Hyperparameters(batch=100, rate=0.01, updates=3000, flat_gain=0.04)
    flat, falling = ([Check(300, 0, 1, 1.0), Check(600, 0, 1, loss)] for loss in (0.99, 0.9))
    free = Schedule(fa.Budget(), usual, rows=1000)
    cooling = free.after(flat)
    assert (free.end, free.after(falling).end, cooling.end) == (3000, 3000, 900)
    steps = np.array([600, 750, 900])
    assert cooling.rates(steps, 0, True) / free.rates(steps, 0, True) == pytest.approx([1, 0.5, 0])
    for other in Schedule(fa.Budget(updates=3000), usual, 1000), Schedule(fa.Budget(), usual, None):
        assert other.after(flat).end == 3000
    no_scale = Schedule(fa.Budget(), Hyperparameters(100, 0.01, 3000), 1000)
    assert no_scale.after(flat).end == 3000
