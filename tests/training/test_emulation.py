"""Spare seconds on a bank go to a second network, which learns from an emulator."""

from unittest import mock

import numpy as np
import pytest

import foerster_async as fa
from foerster_async import dist, sample
from foerster_async.runtime.jobs import Job
from foerster_async.training import emulation
from foerster_async.training.emulator import Emulator
from foerster_async.training.feed import Encoded
from foerster_async.training.updates import Updater

SECONDS = fa.Budget(seconds=60)
SMALL = fa.backends.Flow(width=16, depth=1, decoder_width=16, components=4)


async def counts():
    exposure = yield sample("exposure", dist.Uniform(2, 4))
    rate = yield sample("rate", dist.Gamma(shape=4, rate=2))
    yield sample("count", dist.Poisson(rate * exposure))


@pytest.fixture
def now():
    return [0.0]


@pytest.fixture
async def task(monkeypatch, now):
    """With a clock that only updates move, by 50 ms each."""
    advance = Updater.advance

    def timed(*args):
        state, losses = advance(*args)
        now[0] += 0.05 * len(losses)
        return state, losses

    monkeypatch.setattr(Job, "seconds", property(lambda _: now[0]))
    monkeypatch.setattr(Updater, "advance", timed)
    return await fa.compile(counts, targets=["rate"], known_inputs=["exposure"])


async def assert_conjugate(fitted):
    rate = (await fa.infer(fitted, {"exposure": 3, "count": 8}, exact=False, seed=0))["rate"]
    assert (rate.mean(), rate.std()) == pytest.approx((12 / 5, np.sqrt(12) / 5), abs=0.12)


async def test_a_network_that_saw_only_emulated_rows_gives_the_posterior(
    task, monkeypatch, tmp_path
):
    monkeypatch.setattr(emulation, "_is_faithful", lambda *_: True)
    phases = set()
    options = {"checkpoint": tmp_path / "m", "on_progress": lambda now: phases.add(now.phase)}
    monkeypatch.setattr(emulation, "_losses", lambda fitted, *_: np.array(-fitted.receipt.updates))
    fitted = await fa.train(task, SMALL, simulations=2000, budget=SECONDS, **options)
    assert "emulate" in phases
    assert fitted.receipt.updates > 500  # the first network had time for 360
    assert 55 < fitted.receipt.seconds <= 60
    await assert_conjugate(fitted)
    loaded = await fa.load(tmp_path / "m", task)
    np.testing.assert_equal(dict(loaded.state), dict(fitted.state))
    await assert_conjugate(await fa.resume(loaded, budget=fa.Budget(updates=20)))


@pytest.mark.parametrize("noticed", ["before the second network", "after it"])
async def test_the_holdout_rejects_a_wrong_emulator(task, monkeypatch, noticed):
    pool = Emulator.pool
    if noticed == "after it":
        monkeypatch.setattr(emulation, "_is_faithful", lambda *_: True)

    def mirrored(*args, **options):
        rows = pool(*args, **options)
        return Encoded(rows.seen * np.float32([1, -1, 1]), rows.drawn * np.float32([1, -1, 1]))

    monkeypatch.setattr(Emulator, "pool", mirrored)
    streamed = mock.Mock(wraps=emulation._on_emulated_rows)
    monkeypatch.setattr(emulation, "_on_emulated_rows", streamed)
    phases = set()
    fitted = await fa.train(
        task, SMALL, simulations=2000, budget=SECONDS, on_progress=lambda p: phases.add(p.phase)
    )
    assert "emulate" in phases
    assert streamed.called == (noticed == "after it")
    await assert_conjugate(fitted)


async def test_an_interruption_leaves_the_first_network_in_the_checkpoint(task, tmp_path):
    def interrupt(progress):
        if progress.phase == "emulate":
            raise ZeroDivisionError

    options = {"simulations": 2000, "budget": SECONDS, "checkpoint": tmp_path / "m"}
    with pytest.raises(ZeroDivisionError):
        await fa.train(task, SMALL, on_progress=interrupt, **options)
    await assert_conjugate(await fa.load(tmp_path / "m", task))


async def test_time_that_a_slow_compilation_leaves_is_used(task, now, monkeypatch):
    advance = Updater.advance

    def slow_at_first(*args):
        now[0] = max(now[0], 31)
        return advance(*args)

    monkeypatch.setattr(Updater, "advance", slow_at_first)
    fitted = await fa.train(task, SMALL, simulations=2000, budget=SECONDS)
    assert fitted.receipt.updates > 300
    await assert_conjugate(fitted)
