"""Collection without an executor."""

import asyncio
import itertools
import math
import threading
import time

import anyio
import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import call, deterministic, dist, sample
from tests.simulation import simulators
from tests.simulation.harness import CANCELLATIONS, cancelled, nothing_left, undisturbed
from tests.simulation.simulators import SCHEMA, Awaiting, Refusal, Scripted

on_both_loops = pytest.mark.parametrize("backend", ["asyncio", "trio"])
both_kinds = pytest.mark.parametrize("kind", [Scripted, Awaiting])


def boundary(function, **options):
    return fa.boundary(function, id="test", schema=SCHEMA, **options)


def test_a_large_numpy_integer_is_a_seed(gaussian_task):
    bank = anyio.run(lambda: fa.simulate(gaussian_task, 2, seed=np.int64(2**62 + 1)))
    assert bank.seed == 2**62 + 1


@on_both_loops
def test_a_seed_fixes_the_bank_at_any_concurrency(backend, gaussian_task):
    async def main():
        task = await fa.compile(simulators.sleepy_gaussian)
        one = await fa.simulate(task, 100, seed=7, concurrency=1)
        many = await fa.simulate(task, 100, seed=7, concurrency=16)
        other = await fa.simulate(task, 100, seed=8)
        traced = await fa.simulate(gaussian_task, 100, seed=7)
        assert one.fingerprint == many.fingerprint != other.fingerprint
        np.testing.assert_allclose(one["y"], traced["y"])

    with nothing_left():
        anyio.run(main, backend=backend)


async def test_rows_have_the_simulators_law_and_do_not_depend_on_the_count():
    task = await fa.compile(simulators.row_wise)
    bank, few = await fa.simulate(task, 9000, seed=1), await fa.simulate(task, 5, seed=1)
    assert len(np.unique(bank["x"] - bank["z"])) == 9000
    assert stats.kstest(bank["x"], "norm", (0, math.sqrt(2))).pvalue > 0.01
    np.testing.assert_array_equal(bank["x"][:5], few["x"])
    assert (await fa.simulate(task, 5)).seed != (await fa.simulate(task, 5)).seed


@pytest.mark.parametrize("concurrency", [1, 7, 200])
async def test_concurrency_is_reached_and_never_passed(concurrency):
    flying, seen, full = set(), [], asyncio.Event()

    async def service(rng):
        flying.add(rng)
        seen.append(len(flying))
        if len(flying) == concurrency:
            full.set()
        await asyncio.wait_for(full.wait(), 30)
        await asyncio.sleep(0)
        flying.discard(rng)
        return {"z": 0.0, "x": 0.0}

    await fa.simulate(boundary(service), 500, concurrency=concurrency)
    assert (max(seen), len(seen)) == (concurrency, 500)


async def test_rows_that_never_suspend_still_share_the_loop():
    ticks, seen = itertools.count(), set()
    now = 0

    async def reply():
        return 0.0

    async def busy(rng):
        time.sleep(0.001)
        seen.add(now)
        return {"z": await reply(), "x": 0.0}

    collecting = asyncio.create_task(fa.simulate(boundary(busy), 200, concurrency=4))
    while not collecting.done():
        now = next(ticks)
        await asyncio.sleep(0)
    assert len(collecting.result()) == 200
    assert len(seen) >= 40


@pytest.mark.parametrize("awaits", [False, True])
async def test_rows_pause_while_the_collector_is_held_up(awaits):
    made, counts = [], []

    def plain(rng):
        made.append(None)
        return {"z": 0.0, "x": 0.0}

    async def awaiting(rng):
        await asyncio.sleep(0)
        return plain(rng)

    async def slow(progress):
        if progress.done:
            await asyncio.sleep(1)
            counts.append(len(made) - progress.done)
            raise InterruptedError

    with pytest.raises(InterruptedError):
        await fa.simulate(boundary(awaiting if awaits else plain), 10**6, on_progress=slow)
    assert counts[0] <= 4096 + 16


@pytest.mark.parametrize(("backend", "how"), CANCELLATIONS)
@both_kinds
def test_cancellation_ends_a_hanging_row_and_a_rerun_repeats_none(backend, how, kind, tmp_path):
    reference = anyio.run(undisturbed, tmp_path)
    hanging = kind(tmp_path / "log", reference["z"][7], "spins")

    def collect(script=hanging):
        return fa.simulate(script.task(), 20, seed=3, store=tmp_path / "store")

    def ready():
        return (tmp_path / "log.hung").exists() and len(hanging.finished()) in (7, 19)

    with nothing_left():
        assert cancelled(backend, how, collect, ready)
    bank = anyio.run(collect, kind(tmp_path / "log"), backend=backend)
    assert bank.fingerprint == reference.fingerprint
    assert sorted(hanging.finished()) == sorted(reference["z"])


@on_both_loops
def test_cancellation_closes_every_generator(backend):
    open_now, hang = set(), []

    async def simulator():
        z = yield sample("z", dist.Normal(0, 1))
        open_now.add(z)
        try:
            yield call(anyio.sleep, 600 if hang else 0)
        finally:
            open_now.discard(z)

    task = anyio.run(fa.compile, simulator, backend=backend)
    hang.append(True)
    assert cancelled(backend, "scope", lambda: fa.simulate(task, 99), lambda: len(open_now) == 16)
    assert not open_now


@on_both_loops
@both_kinds
def test_a_users_error_arrives_as_itself_and_finished_rows_are_kept(backend, kind, tmp_path):
    async def main():
        reference, store = await undisturbed(tmp_path), tmp_path / "store"
        failing = kind(tmp_path / "log", reference["z"][7], "raises")
        with pytest.raises(Refusal) as caught:
            await fa.simulate(failing.task(), 20, seed=3, store=store)
        assert caught.value.__notes__ == ["In row 7 of seed 3."]
        assert len(failing.finished()) >= 7
        bank = await fa.simulate(kind(tmp_path / "log").task(), 20, store=store)
        assert bank.fingerprint == reference.fingerprint
        assert sorted(failing.finished()) == sorted(reference["z"])

    with nothing_left():
        anyio.run(main, backend=backend)


@pytest.mark.parametrize("wrong", [math.nan, None, "overflow", 1j])
async def test_one_invalid_value_costs_only_its_own_row(wrong):
    def simulator(rng):
        z = rng.normal()
        return {"z": z, "x": wrong if z > 1 else z}

    whole = await fa.simulate(boundary(lambda rng: {"z": rng.normal(), "x": 0}), 200, seed=0)
    first = np.flatnonzero(whole["z"] > 1)[0]
    with pytest.raises(fa.SimulationError, match=f"'x'.* row {first} of seed 0"):
        await fa.simulate(boundary(simulator), 200, seed=0)
    bank = await fa.simulate(boundary(simulator), 200, seed=0, failures=fa.Failures(drop=True))
    np.testing.assert_array_equal(bank["x"], whole["z"][whole["z"] <= 1])
    assert [row.values["z"] for row in bank.dropped.examples] == list(whole["z"][whole["z"] > 1])


async def test_dropped_rows_are_reported_by_every_posterior(tmp_path):
    task = await fa.compile(simulators.half_nan, targets=["t"], hidden=["noise"])
    with pytest.raises(fa.SimulationError, match=r"'x'.* row \d+ of seed 4"):
        await fa.simulate(task, 2000, seed=4)
    bank = await fa.simulate(task, 2000, seed=4, failures=fa.Failures(drop=True))
    assert len(bank) + bank.dropped.count == bank.dropped.attempted == 2000
    assert 900 < bank.dropped.count < 1100
    assert bank["t"].min() >= 0 > max(row.values["t"] for row in bank.dropped.examples)

    fitted = await fa.train(task, simulations=bank, budget=fa.Budget(updates=20))
    await fa.save(fitted, tmp_path / "model")
    for model in fitted, await fa.load(tmp_path / "model"):
        posterior = await fa.infer(model, {"x": 0.5})
        assert any(f"{bank.dropped.count:,} of 2,000" in text for text in posterior.warnings)


async def test_a_bank_with_no_row_left_is_an_error():
    task = boundary(lambda rng: 1 / 0)
    with pytest.raises(fa.SimulationError, match=r"Every row failed.*ZeroDivisionError"):
        await fa.simulate(task, 5, failures=fa.Failures(drop=True))


async def test_a_broken_rule_is_never_dropped():
    with pytest.raises(fa.SimulatorError, match="no value for 'x'"):
        await fa.simulate(boundary(lambda rng: {"z": 0}), 5, failures=fa.Failures(drop=True))


@pytest.mark.parametrize("batched", [False, True])
async def test_retries_use_the_same_noise(batched):
    tries = {}

    def flaky(rng, count=None):
        z = rng.normal(size=count)
        attempt = tries[np.sum(z)] = tries.get(np.sum(z), 0) + 1
        if attempt == 1:
            raise ConnectionError
        return {"z": z, "x": z * math.nan if attempt == 2 else z}

    task = boundary(flaky, batched=batched)
    bank = await fa.simulate(task, 10, seed=0, failures=fa.Failures(retries=2))
    assert set(tries.values()) == {3}
    assert bank.fingerprint == (await fa.simulate(task, 10, seed=0)).fingerprint
    with pytest.raises(fa.SimulationError):
        await fa.simulate(task, 10, seed=1, failures=fa.Failures(retries=1))


@on_both_loops
@both_kinds
def test_a_row_that_takes_too_long_is_an_error_or_dropped(backend, kind, tmp_path):
    async def main():
        reference = await undisturbed(tmp_path)
        task = kind(tmp_path / "log", reference["z"][7], "spins").task()
        with pytest.raises(fa.SimulationError, match=r"more than 0.4 s. In row 7 of seed 3"):
            await fa.simulate(task, 20, seed=3, failures=fa.Failures(timeout=0.4))
        bank = await fa.simulate(task, 20, seed=3, failures=fa.Failures(timeout=0.4, drop=True))
        np.testing.assert_array_equal(bank["x"], np.delete(reference["x"], 7))

    with nothing_left():
        anyio.run(main, backend=backend)


async def test_a_row_stuck_in_native_code_is_passed_by(caplog):
    gate, calls = threading.Lock(), itertools.count()

    def simulator(rng):
        if next(calls) == 2:
            gate.acquire()
        return {"z": 0.0, "x": 0.0}

    with nothing_left():
        with gate:
            failures = fa.Failures(timeout=0.4, drop=True)
            bank = await fa.simulate(boundary(simulator), 5, failures=failures)
            [stuck] = [thread for thread in threading.enumerate() if thread.name == "foerster rows"]
        stuck.join()
    assert (len(bank), bank.dropped.examples[0].row) == (4, 2)
    assert "stuck in native code" in caplog.text


def test_a_row_that_swallows_its_interruption_is_not_kept(tmp_path):
    started = []

    def stubborn(rng):
        try:
            started.append(None)
            while len(started) == 1:
                time.sleep(0.002)
        except BaseException:
            return {"z": -1.0, "x": -1.0}
        return {"z": 1.0, "x": 1.0}

    def collect():
        return fa.simulate(boundary(stubborn), 3, store=tmp_path)

    assert cancelled("asyncio", "scope", collect, lambda: started)
    assert anyio.run(collect)["z"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("backend", "limit"),
    [("asyncio", asyncio.timeout), ("asyncio", anyio.fail_after), ("trio", anyio.fail_after)],
)
def test_a_yield_inside_a_timeout_block_acts_as_an_await_would(backend, limit):
    async def service(z):
        await anyio.sleep(600 if z > 0 else 0)

    async def guarded(z):
        yield sample("x", dist.Normal(z, 1))
        yield call(service, z)

    async def simulator():
        z, late = (yield sample("z", dist.Normal(0, 1))), False
        try:
            if limit is asyncio.timeout:
                async with limit(0.3):
                    yield call(guarded, z)
            else:
                with limit(0.3):
                    yield call(guarded, z)
        except TimeoutError:
            late = True
        yield deterministic("late", late)

    async def main():
        return await fa.simulate(await fa.compile(simulator), 40, seed=0, concurrency=40)

    bank = anyio.run(main, backend=backend)
    assert len(bank) == 40
    np.testing.assert_array_equal(bank["late"], bank["z"] > 0)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_timeout_block_gets_a_loop_in_a_simulator_with_no_await(backend):
    async def service(z):
        await anyio.sleep(0)
        return z

    def limit():
        return anyio.fail_after(600)

    async def through_a_helper():
        z = yield sample("z", dist.Normal(0, 1))
        with limit():
            yield deterministic("reply", (yield call(service, z)))

    async def with_a_fallback():
        z = yield sample("z", dist.Normal(0, 1))
        try:
            with anyio.fail_after(600):
                reply = yield call(service, z)
        except Exception:
            reply = 0.0
        yield deterministic("reply", reply)

    async def main(simulator):
        return await fa.simulate(await fa.compile(simulator), 20, seed=0)

    for simulator in through_a_helper, with_a_fallback:
        bank = anyio.run(main, simulator, backend=backend)
        np.testing.assert_array_equal(bank["reply"], bank["z"])


async def test_a_cancellation_from_inside_the_simulator_never_shortens_the_bank():
    async def simulator(rng):
        future = asyncio.get_running_loop().create_future()
        future.cancel() if rng.random() < 0.2 else future.set_result(0.0)
        return {"z": await future, "x": 0.0}

    with pytest.raises(fa.SimulatorError, match="cancelled from inside"):
        await fa.simulate(boundary(simulator), 50, seed=0)


@both_kinds
async def test_a_spent_budget_returns_the_first_rows(kind, tmp_path):
    script = kind(tmp_path / "log", seconds=0.002)
    bank = await fa.simulate(script.task(), 10**6, seed=3, seconds=0.3)
    assert (bank.outcome, bank.dropped.count) == ("time-limit", 0)
    assert bank.warnings == (f"Time ran out after {len(script.finished()):,} rows.",)
    np.testing.assert_array_equal(bank["x"], (await undisturbed(tmp_path, len(bank)))["x"])


async def test_rows_that_a_spent_budget_cut_off_are_accounted_for(tmp_path):
    reference, store = await undisturbed(tmp_path), tmp_path / "store"
    task = Awaiting(tmp_path / "log", reference["z"][7], "spins").task()
    bank = await fa.simulate(task, 20, seed=3, seconds=0.5, store=store)
    assert (len(bank), bank.outcome) == (19, "time-limit")
    assert (bank.dropped.count, bank.dropped.examples[0].row) == (1, 7)
    again = await fa.simulate(Awaiting(tmp_path / "log").task(), 20, store=store)
    assert (again.fingerprint, again.warnings) == (reference.fingerprint, ())


async def test_progress_rises_to_the_count(tmp_path):
    heard = []
    await fa.simulate(
        Awaiting(tmp_path / "log", seconds=0.03).task(), 160, on_progress=heard.append
    )
    counts = [progress.done for progress in heard]
    assert counts == sorted(counts)
    assert 0 < counts[1] < counts[-1] == 160
    assert [progress.final for progress in heard] == [False] * (len(heard) - 1) + [True]


async def test_batches_are_the_same_awaited_or_not_and_never_exceed_the_count():
    sizes = []

    async def remote(rng, count):
        sizes.append(count)
        await anyio.sleep(0.001)
        return simulators.batches(rng, count)

    plain = await fa.simulate(boundary(simulators.batches, batched=True), 2500, seed=1)
    awaited = await fa.simulate(boundary(remote, batched=True), 2500, seed=1)
    assert plain.fingerprint == awaited.fingerprint
    assert sum(sizes) == len(np.unique(plain["z"])) == 2500


async def test_a_function_that_only_turns_out_to_await_moves_to_the_loop():
    async def service(z):
        await anyio.sleep(0)
        return {"z": z, "x": z}

    def simulator(rng):
        z = rng.normal()
        return service(z) if z > 1 else {"z": z, "x": z}

    bank = await fa.simulate(boundary(simulator), 100, seed=0)
    plain = await fa.simulate(boundary(lambda rng: {"z": rng.normal(), "x": 0}), 100, seed=0)
    np.testing.assert_array_equal(bank["x"], plain["z"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"count": 0}, "count must be at least 1"),
        ({"count": 10**12}, "the limit is 64 GiB"),
        ({"seed": -1}, "seed"),
        ({"concurrency": 0}, "concurrency must be at least 1"),
        ({"concurrency": 10**6}, "concurrency must be at most"),
        ({"executor": "threads"}, "ThreadPoolExecutor"),
        ({"executor": 4}, "executor must be"),
        ({"store": 4}, "store must be a path"),
        ({"failures": {}}, "fa.Failures"),
        ({"seconds": 0}, "seconds must be positive"),
        ({"on_progress": True}, "on_progress"),
    ],
)
async def test_bad_arguments_are_refused(gaussian_task, arguments, message):
    with pytest.raises(fa.FoersterError, match=message) as caught:
        await fa.simulate(gaussian_task, **{"count": 5} | arguments)
    assert isinstance(caught.value, ValueError | TypeError)
