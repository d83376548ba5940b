import asyncio
import enum
import math
import multiprocessing
import random
import resource
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anyio
import numpy as np
import psutil
import pytest

import foerster_async as fa
from foerster_async import deterministic, dist, sample
from foerster_async.runtime import records
from foerster_async.simulation import store as stores
from tests.simulation import sample_store, simulators
from tests.simulation.harness import alive, undisturbed, until
from tests.simulation.simulators import SCHEMA, Awaiting, Scripted

COLLECTOR = """
import sys, anyio, pathlib, foerster_async as fa
from tests.simulation.simulators import Scripted
folder, victim, executor = pathlib.Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3] or None
task = Scripted(folder / "log", victim, "sleeps", 0.002).task()
anyio.run(lambda: fa.simulate(
    task, 400, seed=3, store=folder / "store", executor=executor, concurrency=1
))
"""
DROP = fa.Failures(drop=True)


def start_collector(folder, victim=0.0, executor=""):
    command = [sys.executable, "-c", COLLECTOR, str(folder), str(victim), executor]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2])


def stored_rows(path, task):
    return sum(len(piece.indices) for piece in stores.Store(path, task, None, DROP).read())


async def test_a_store_is_reused_extended_and_read_in_part(tmp_path):
    script, store = Scripted(tmp_path / "log"), tmp_path / "new" / "store"
    first = await fa.simulate(script.task(), 30, store=store)
    more = await fa.simulate(script.task(), 50, store=str(store))
    fewer = await fa.simulate(script.task(), 10, store=store, seed=first.seed)
    assert len(script.finished()) == 50
    assert more.fingerprint == (await fa.simulate(script.task(), 50, seed=first.seed)).fingerprint
    np.testing.assert_array_equal(fewer["x"], first["x"][:10])


async def test_a_store_of_another_task_or_seed_is_refused(tmp_path, gaussian_task):
    await fa.simulate(gaussian_task, 5, seed=1, store=tmp_path / "a")
    with pytest.raises(fa.StorageError, match="seed 1, not 2"):
        await fa.simulate(gaussian_task, 5, seed=2, store=tmp_path / "a")
    with pytest.raises(fa.StorageError, match="another task"):
        await fa.simulate(await fa.compile(simulators.row_wise), 5, seed=1, store=tmp_path / "a")

    await fa.simulate(gaussian_task, 5, seed=2, store=tmp_path / "b")
    shutil.copy(next(tmp_path.glob("b/rows/*.rows")), tmp_path / "a" / "rows")
    with pytest.raises(fa.StorageError, match="another task or seed"):
        await fa.simulate(gaussian_task, 5, store=tmp_path / "a")


async def test_a_file_in_place_of_the_folder_is_refused(tmp_path, gaussian_task):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(fa.StorageError, match="file"):
        await fa.simulate(gaussian_task, 5, store=tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


async def test_every_kind_of_column_survives(tmp_path):
    Side, runs = enum.Enum("Side", "LEFT RIGHT"), []

    async def simulator():
        z = yield sample("z", dist.Normal(0, 1))
        runs.append(None)
        yield sample("side", dist.Categorical([1, 1], values=list(Side)), shape=2)
        yield sample("word", dist.Categorical([1, 1], values=["a", "bcd"]))
        yield sample("flip", dist.Flip(0.5))
        yield sample(("count", 3), dist.Poisson(4))
        yield deterministic("small", np.float32([z, 1]))
        yield deterministic("sign", "positive" if z > 0 else "no")
        yield deterministic("maybe", z if z > 0 else None)
        yield deterministic("text", "x" * int(10 * abs(z)))

    async def encode(text):
        runs.append(None)
        return [len(text), 1]

    embedding = fa.support.Embedding(2, fa.Encoder("length", "1", encode))
    task = await fa.compile(simulator, schema={"text": embedding})
    made = await fa.simulate(task, 150, seed=0, store=tmp_path)
    runs.clear()
    read = await fa.simulate(task, 150, store=tmp_path)
    assert not runs
    assert list(read) == list(made)
    for name in made:
        assert (read[name].dtype, read[name].tolist()) == (made[name].dtype, made[name].tolist())


async def test_a_derived_value_that_is_no_data_is_refused(tmp_path):
    async def simulator():
        z = yield sample("z", dist.Normal(0, 1))
        yield deterministic("path", Path(str(z)))

    with pytest.raises(fa.UnsupportedError, match=r"'path'.*hidden="):
        await fa.simulate(await fa.compile(simulator), 5, store=tmp_path)


async def test_dropped_rows_stay_dropped_until_the_policy_changes(tmp_path):
    reference, store = await undisturbed(tmp_path), tmp_path / "store"
    failing = Scripted(tmp_path / "log", reference["z"][7], "raises")
    first = await fa.simulate(failing.task(), 20, seed=3, store=store, failures=DROP)
    repaired = Scripted(tmp_path / "log")
    again = await fa.simulate(repaired.task(), 20, store=store, failures=DROP)
    assert (again.fingerprint, again.dropped) == (first.fingerprint, first.dropped)
    assert again.dropped.count == 1
    assert not (await fa.simulate(repaired.task(), 7, store=store, failures=DROP)).dropped.count

    strict = await fa.simulate(repaired.task(), 20, store=store)
    assert (strict.fingerprint, len(repaired.finished())) == (reference.fingerprint, 20)
    last = await fa.simulate(repaired.task(), 20, store=store, failures=DROP)
    assert last.fingerprint == first.fingerprint


async def test_a_traced_task_keeps_its_dropped_rows_when_extended(tmp_path):
    task = await fa.compile(simulators.half_nan, hidden=["noise"])
    await fa.simulate(task, 2500, seed=0, store=tmp_path, failures=DROP)
    bank = await fa.simulate(task, 3000, store=tmp_path, failures=DROP)
    fresh = await fa.simulate(task, 3000, seed=0, failures=DROP)
    assert (bank.fingerprint, repr(bank.dropped)) == (fresh.fingerprint, repr(fresh.dropped))


async def test_batches_are_stored_whole(tmp_path):
    def simulator(rng, count):
        z = rng.normal(size=count)
        return {"z": z, "x": np.where(z > 2, math.nan, z)}

    task = fa.boundary(simulator, id="batches", schema=SCHEMA, batched=True)
    for _ in range(2):
        with pytest.raises(fa.SimulationError, match="'x'"):
            await fa.simulate(task, 1500, seed=0, store=tmp_path)
    assert not stored_rows(tmp_path, task)
    first = await fa.simulate(task, 1500, store=tmp_path, failures=DROP)
    more = await fa.simulate(task, 2500, store=tmp_path, failures=DROP)
    np.testing.assert_array_equal(more["z"][: len(first)], first["z"])
    assert len(np.unique(more["z"])) == 2500 - more.dropped.count
    with pytest.raises(fa.StorageError, match="part of a batch"):
        await fa.simulate(task, 2500, store=tmp_path)


async def test_damage_costs_only_the_record_that_it_touches(tmp_path, gaussian_task, caplog):
    task, count = gaussian_task, 3 * 8192
    whole = await fa.simulate(task, count, seed=0, store=tmp_path / "whole")
    [file] = tmp_path.glob("whole/rows/*.rows")
    data = file.read_bytes()
    places = [0, 40, len(data) // 2, len(data) - 1]
    flipped = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in places]
    for number, damaged in enumerate([*flipped, data[:-1], data[:-5000]]):
        copy = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        (copy / "rows" / file.name).write_bytes(damaged)
        assert stored_rows(copy, task) == 2 * 8192
        assert (await fa.simulate(task, count, store=copy)).fingerprint == whole.fingerprint
        assert stored_rows(copy, task) == count
    assert "is damaged" in caplog.text


@pytest.mark.parametrize(("fault", "message"), [("cut", "damaged"), ("newer", "Upgrade")])
async def test_a_header_that_cannot_be_read_is_refused(tmp_path, gaussian_task, fault, message):
    await fa.simulate(gaussian_task, 5, seed=0, store=tmp_path)
    header = stores.Header(gaussian_task.fingerprint, 0)
    data = records.seal("store", stores.VERSION + (fault == "newer"), header)
    (tmp_path / "rows" / "header").write_bytes(data[:-1] if fault == "cut" else data)
    with pytest.raises(fa.StorageError, match=message):
        await fa.simulate(gaussian_task, 5, store=tmp_path)


async def test_a_full_disk_keeps_what_was_written(tmp_path, gaussian_task):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        with pytest.raises(fa.StorageError, match="written so far are safe"):
            await fa.simulate(gaussian_task, 200_000, seed=0, store=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert stored_rows(tmp_path, gaussian_task) == 10 * 8192
    bank = await fa.simulate(gaussian_task, 200_000, store=tmp_path)
    assert bank.fingerprint == (await fa.simulate(gaussian_task, 200_000, seed=0)).fingerprint


async def test_writers_that_start_together_agree_on_one_seed(tmp_path):
    task = Awaiting(tmp_path / "log", seconds=0.01).task()
    banks = await asyncio.gather(*(fa.simulate(task, 99, store=tmp_path / "s") for _ in range(6)))
    banks += [await fa.simulate(task, 99, store=tmp_path / "s")]
    banks += [await fa.simulate(task, 99, seed=banks[0].seed)]
    assert len({bank.fingerprint for bank in banks}) == 1


async def test_two_processes_write_one_store_and_one_is_killed(tmp_path):
    script = Scripted(tmp_path / "log")
    with start_collector(tmp_path) as killed, start_collector(tmp_path) as survivor:
        try:
            await until(lambda: killed.pid in script.processes())
            await anyio.sleep(0.2)
        finally:
            killed.kill()
    assert survivor.returncode == 0
    before = len(script.finished())
    bank = await fa.simulate(script.task(), 400, store=tmp_path / "store")
    assert len(script.finished()) == before
    assert bank.fingerprint == (await undisturbed(tmp_path, 400)).fingerprint


@pytest.mark.parametrize("executor", ["", "processes"])
async def test_a_collector_killed_while_a_row_hangs_loses_nothing(tmp_path, executor):
    reference, script = await undisturbed(tmp_path), Scripted(tmp_path / "log")
    with start_collector(tmp_path, reference["z"][7], executor) as collector:
        try:
            await until((tmp_path / "log.hung").exists)
            await until(lambda: stored_rows(tmp_path / "store", script.task()) == 7)
            children = psutil.Process(collector.pid).children(recursive=True)
        finally:
            collector.kill()
    await until(lambda: not any(alive(child.pid) for child in children))
    bank = await fa.simulate(script.task(), 20, store=tmp_path / "store")
    assert (bank.fingerprint, script.finished()) == (reference.fingerprint, list(reference["z"]))


async def test_working_memory_is_small_beside_the_bank(tmp_path, gaussian_task, monkeypatch):
    monkeypatch.setattr(stores, "FILE_BYTES", 2**20)
    for _ in "writing", "reading":
        tracemalloc.start()
        try:
            bank = await fa.simulate(gaussian_task, 2_000_000, seed=0, store=tmp_path)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 1.3 * sum(column.nbytes for column in bank.columns.values())


@pytest.mark.parametrize("version", sorted(path.name for path in sample_store.FOLDER.iterdir()))
async def test_the_kept_sample_is_still_read(tmp_path, version):
    store = shutil.copytree(sample_store.FOLDER / version, tmp_path / "store")
    files, task = sorted(store.rglob("*")), await fa.compile(sample_store.simulator)
    bank = await fa.simulate(task, sample_store.COUNT, store=store, failures=DROP)
    assert sorted(store.rglob("*")) == files
    fresh = await fa.simulate(task, sample_store.COUNT, seed=sample_store.SEED, failures=DROP)
    assert 0 < bank.dropped.count == fresh.dropped.count
    for name in fresh:
        assert bank[name].ravel().tolist() == pytest.approx(fresh[name].ravel().tolist())


def seeded_at_the_top(kind):
    """What a script makes each time that it starts: a generator, and a simulator that uses it."""
    np.random.seed(0)
    random.seed(0)
    modern, legacy, plain = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    draw = {
        "Generator": modern.normal,
        "spawned": lambda: modern.spawn(1)[0].normal(),
        "RandomState": legacy.normal,
        "Random": plain.random,
        "np.random": lambda: np.random.normal(),
        "random": lambda: random.random(),
    }[kind]
    return fa.boundary(lambda rng: {"z": rng.normal(), "x": draw()}, id=kind, schema=SCHEMA)


@pytest.mark.parametrize(
    "kind", ["Generator", "spawned", "RandomState", "Random", "np.random", "random"]
)
async def test_a_seeded_generator_does_not_repeat_its_draws_after_a_restart(kind, tmp_path):
    async def three_runs(store):
        return [await fa.simulate(seeded_at_the_top(kind), n, seed=0, store=store) for n in counts]

    counts = 20, 40, 60
    first, _, last = await three_runs(tmp_path / "one")
    assert len(set(last["x"])) == 60
    assert first.fingerprint == (await fa.simulate(seeded_at_the_top(kind), 20, seed=0)).fingerprint
    assert last.fingerprint == (await three_runs(tmp_path / "other"))[-1].fingerprint


async def test_nor_does_that_of_a_compiled_simulator(tmp_path):
    async def model(generator):
        z = yield sample("z", dist.Normal(0, 1))
        yield deterministic("x", 0 * z + generator.normal())

    for count in 20, 40:
        task = await fa.compile(model, args=(np.random.default_rng(0),))
        bank = await fa.simulate(task, count, store=tmp_path)
    assert len(set(bank["x"])) == 40


async def test_nor_does_one_that_a_lone_worker_makes_on_import(tmp_path):
    simulators.MODULE_GENERATOR.normal()  # so that the worker's copy is unlike this one
    task = fa.boundary(simulators.module_noise, id="module", schema=SCHEMA)
    for count in 5, 10:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as lone:
            bank = await fa.simulate(task, count, store=tmp_path, executor=lone)
    assert len(set(bank["x"])) == 10


async def test_a_restart_leaves_alone_the_global_generators_that_it_does_not_use(tmp_path):
    for count in 5, 10:
        await fa.simulate(seeded_at_the_top("Generator"), count, store=tmp_path)
    assert np.random.random() == np.random.RandomState(0).random()
    assert random.random() == random.Random(0).random()
