"""Threads, processes and Dask give the bank that the collector would have made itself."""

import asyncio
import functools
import importlib.util
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import anyio
import numpy as np
import psutil
import pytest
import sniffio
from scipy import stats

import foerster_async as fa
from foerster_async import deterministic, dist, sample
from foerster_async.runtime import jobs
from foerster_async.simulation.executors import THREAD_LIMITS
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.simulate import Options, collect
from tests.simulation import simulators
from tests.simulation.harness import alive, cancelled, nothing_left, undisturbed, until
from tests.simulation.simulators import SCHEMA, Awaiting, Refusal, Scripted

NOTEBOOK = """
import enum
from foerster_async import deterministic, dist, rng, sample

class Side(enum.Enum):
    LEFT, RIGHT = "left", "right"

def blur(value, generator):
    return value + SPREAD * generator.normal()

SPREAD = 0.5

async def simulator():
    z = yield sample("z", dist.Normal(0, 1))
    yield sample("side", dist.Categorical([1, 1], values=list(Side)))
    yield deterministic("x", blur(z, (yield rng())))
"""


def local_cluster(**options):
    import distributed

    return distributed.LocalCluster(
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
        **options,
    )


@pytest.fixture(scope="module")
def dask():
    with local_cluster(n_workers=2) as cluster, cluster.get_client() as client:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = [socket for process in family for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        yield client


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def executor(request):
    return "processes" if request.param == "processes" else request.getfixturevalue(request.param)


def on(*names):
    return pytest.mark.parametrize("executor", names, indirect=True)


def boundary(function, **options):
    return fa.boundary(function, id="test", schema=SCHEMA, **options)


@on("threads", "processes", "pool", "dask")
async def test_an_awaiting_simulator_gives_the_same_bank(executor):
    task = await fa.compile(simulators.sleepy_gaussian)
    bank = await fa.simulate(task, 300, seed=7, executor=executor, concurrency=2)
    assert bank.fingerprint == (await fa.simulate(task, 300, seed=7)).fingerprint


@on("threads", "pool", "dask")
async def test_every_kind_of_task_gives_the_same_bank(executor, gaussian_task):
    drop = fa.Failures(drop=True)
    for task, count in [
        (gaussian_task, 100),
        (await fa.compile(simulators.row_wise), 400),
        (boundary(simulators.batches, batched=True), 2500),
        (boundary(lambda rng: {"z": (z := rng.normal()), "x": np.sqrt(z)}), 100),
    ]:
        here = await fa.simulate(task, count, seed=7, failures=drop)
        there = await fa.simulate(task, count, seed=7, failures=drop, executor=executor)
        assert there.fingerprint == here.fingerprint
        assert repr(there.dropped) == repr(here.dropped)


@on("threads", "pool")
@pytest.mark.parametrize("batched", [False, True])
async def test_sites_that_are_set_reach_the_workers(executor, batched):
    def shifted(rng, count=None, parameters=None):
        return {"x": parameters["z"] + 1}

    task = boundary(shifted, batched=True) if batched else await fa.compile(simulators.row_wise)
    seeding = Seeding(0, given={"z": 100.0 * np.arange(1500)})
    options = Options(executor=executor)
    bank = await jobs.run(lambda job: collect(task, range(1500), seeding, options, job).bank())
    np.testing.assert_allclose(bank["x"], seeding.given["z"], atol=6)


@on("threads", "pool")
def test_workers_run_the_callers_kind_of_loop(executor):
    async def simulator(rng):
        await anyio.sleep(0)
        return {"z": float(sniffio.current_async_library() == "trio"), "x": 0}

    collect = functools.partial(fa.simulate, boundary(simulator), 3, executor=executor)
    assert anyio.run(collect, backend="trio")["z"].tolist() == [1, 1, 1]
    assert anyio.run(collect, backend="asyncio")["z"].tolist() == [0, 0, 0]


async def test_concurrency_counts_the_rows_of_all_workers(threads):
    flying, seen, full = set(), [], threading.Event()

    async def service(rng):
        flying.add(rng)
        seen.append(len(flying))
        if len(flying) == 10:
            full.set()
        await until(full.is_set)
        flying.discard(rng)
        return {"z": 0.0, "x": 0.0}

    await fa.simulate(boundary(service), 200, concurrency=10, executor=threads)
    assert (max(seen), len(seen)) == (10, 200)


async def test_an_executor_that_does_not_pickle_shares_the_simulator(threads):
    class Wrapper(Executor):
        submit = threads.submit

    lock, names = threading.Lock(), []

    def simulator(rng):
        with lock:
            names.append(threading.current_thread().name)
        return {"z": 0, "x": 0}

    await fa.simulate(boundary(simulator), 30, executor=Wrapper())
    assert len(names) == 30
    assert all(name.startswith("ThreadPoolExecutor") for name in names)


@on("processes", "pool", "dask")
async def test_a_simulator_that_cannot_be_sent_is_refused(executor):
    lock = threading.Lock()
    with pytest.raises(fa.UnsupportedError, match=r"cannot be sent.*lock.*ThreadPoolExecutor"):
        await fa.simulate(boundary(lambda rng: lock), 5, executor=executor)


async def test_a_simulator_with_no_source_file_runs_on_processes():
    cell = {"__name__": "__main__"}
    exec(NOTEBOOK, cell)
    task = await fa.compile(cell["simulator"])
    with nothing_left():
        bank = await fa.simulate(task, 50, seed=1, executor="processes", concurrency=1)
    assert bank.fingerprint == (await fa.simulate(task, 50, seed=1)).fingerprint
    assert set(bank["side"]) == set(cell["Side"])


async def test_a_module_that_workers_cannot_import_is_sent_whole(pool, tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(NOTEBOOK)
    spec = importlib.util.spec_from_file_location("model_from_a_path", tmp_path / "model.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    task = await fa.compile(module.simulator)
    bank = await fa.simulate(task, 20, seed=1, executor=pool)
    assert bank.fingerprint == (await fa.simulate(task, 20, seed=1)).fingerprint


async def test_workers_import_no_jax_and_get_no_encoder(pool):
    lock = threading.Lock()

    def encode(text):
        with lock:
            return [len(text)]

    def simulator(rng):
        return {"z": 0, "text": "jax" * ("jax" in sys.modules)}

    schema = {"z": SCHEMA["z"], "text": fa.support.Embedding(1, fa.Encoder("length", "1", encode))}
    bank = await fa.simulate(fa.boundary(simulator, id="text", schema=schema), 3, executor=pool)
    assert bank["text"].tolist() == [[0], [0], [0]]


@on("processes", "dask")
async def test_a_closed_over_generator_is_refused(executor):
    generator = np.random.default_rng(0)

    async def simulator():
        z = yield sample("z", dist.Normal(0, 1))
        yield deterministic("x", z + generator.normal())

    with pytest.raises(fa.SimulatorError, match=r"'x' depends on a random generator.*rng\(\)"):
        await fa.simulate(await fa.compile(simulator), 40, executor=executor, concurrency=2)


@pytest.mark.parametrize("source", [np.random.RandomState(0), random.Random(0)])
async def test_a_boundarys_own_generator_is_refused_even_for_a_coin(pool, source):
    task = boundary(lambda rng: {"z": 0, "x": float(source.random() < 0.5)})
    with pytest.raises(fa.SimulatorError, match=r"rng\(\)"):
        await fa.simulate(task, 40, executor=pool, failures=fa.Failures(drop=True))


async def test_a_generator_that_each_worker_makes_on_import_is_refused():
    simulators.MODULE_GENERATOR.normal()  # so that only the workers' copies are alike
    with pytest.raises(fa.SimulatorError, match=r"rng\(\)"):
        await fa.simulate(boundary(simulators.module_noise), 9, executor="processes", concurrency=2)


async def test_generators_that_leave_the_rows_repeatable_are_accepted(pool):
    legacy, jitter, frozen = np.random.RandomState(), random.Random(0), stats.norm()

    def simulator(rng):
        legacy.seed(rng.integers(2**32))
        jitter.random()
        return {"z": legacy.normal(), "x": frozen.rvs(random_state=rng)}

    bank = await fa.simulate(boundary(simulator), 40, seed=0, executor=pool)
    assert bank.fingerprint == (await fa.simulate(boundary(simulator), 40, seed=0)).fingerprint


@on("threads", "processes", "dask")
async def test_a_users_error_arrives_as_itself(executor, tmp_path):
    reference, store = await undisturbed(tmp_path), tmp_path / "store"
    script = Scripted(tmp_path / "log", reference["z"][7], "raises")
    with pytest.raises(Refusal, match="solver said 503") as caught:
        await fa.simulate(script.task(), 20, seed=3, executor=executor, concurrency=1, store=store)
    assert (caught.value.status, caught.value.__notes__[0]) == (503, "In row 7 of seed 3.")
    bank = await fa.simulate(Scripted(tmp_path / "log").task(), 20, store=store)
    assert bank.fingerprint == reference.fingerprint
    assert sorted(script.finished()) == sorted(reference["z"])


@pytest.mark.parametrize(
    ("executor", "kind", "trouble", "backend", "how"),
    [
        ("threads", Scripted, "spins", "trio", "scope"),
        ("threads", Awaiting, "spins", "asyncio", "task twice"),
        ("processes", Scripted, "sleeps", "asyncio", "ctrl-c"),
        ("dask", Scripted, "spins", "trio", "scope"),
        ("dask", Awaiting, "spins", "asyncio", "timeout"),
    ],
    indirect=["executor"],
)
def test_cancellation_frees_the_workers(executor, kind, trouble, backend, how, tmp_path):
    reference, store = anyio.run(undisturbed, tmp_path), tmp_path / "store"
    script = kind(tmp_path / "log", reference["z"][7], trouble)

    def collect(script=script):
        return fa.simulate(script.task(), 20, seed=3, executor=executor, concurrency=1, store=store)

    assert cancelled(backend, how, collect, (tmp_path / "log.hung").exists)
    if executor == "processes":
        assert not any(map(psutil.pid_exists, script.processes()))
        executor = None
    elif isinstance(executor, ThreadPoolExecutor):
        together = threading.Barrier(4)
        assert sorted(executor.map(together.wait, [30] * 4)) == [0, 1, 2, 3]
    else:
        executing = functools.partial(
            executor.run, lambda dask_worker: dask_worker.state.executing_count
        )
        anyio.run(until, lambda: not any(executing().values()))
    assert anyio.run(collect, kind(tmp_path / "log")).fingerprint == reference.fingerprint
    assert sorted(script.finished()) == sorted(reference["z"])


@pytest.mark.parametrize(
    ("executor", "trouble"),
    [
        ("threads", "spins"),
        ("dask", "spins"),
        ("processes", "sleeps"),
        ("processes", "holds_the_interpreter"),
    ],
    indirect=["executor"],
)
async def test_a_row_that_takes_too_long_is_dropped(executor, trouble, tmp_path):
    reference = await undisturbed(tmp_path, 9)
    task = Scripted(tmp_path / "log", reference["z"][8], trouble).task()
    failures = fa.Failures(timeout=0.5, drop=True)
    bank = await fa.simulate(task, 9, seed=3, executor=executor, concurrency=1, failures=failures)
    np.testing.assert_array_equal(bank["x"], reference["x"][:8])
    assert "0.5 s" in bank.dropped.examples[0].reason


async def test_processes_divide_the_cores_and_take_their_programs_with_them(monkeypatch):
    for name in THREAD_LIMITS:
        monkeypatch.delenv(name, raising=False)

    def simulator(rng):
        solver = subprocess.Popen(["sleep", "600"])
        return {"z": solver.pid, "x": int(os.environ["OPENBLAS_NUM_THREADS"])}

    bank = await fa.simulate(boundary(simulator), 1, executor="processes")
    assert bank["x"][0] == 1
    await until(lambda: not alive(int(bank["z"][0])))


async def test_a_crash_is_traced_to_its_row(tmp_path):
    reference = await undisturbed(tmp_path, 300)
    task = Scripted(tmp_path / "log", reference["z"][250], "crashes").task()
    with nothing_left(), pytest.raises(fa.SimulationError, match="crashed, in row 250 of seed 3"):
        await fa.simulate(task, 300, seed=3, executor="processes", concurrency=1)


async def test_a_crash_is_retried(tmp_path):
    reference = await undisturbed(tmp_path)
    task = Scripted(tmp_path / "log", reference["z"][7], "crashes_once").task()
    failures = fa.Failures(retries=1)
    bank = await fa.simulate(
        task, 20, seed=3, executor="processes", concurrency=1, failures=failures
    )
    assert bank.fingerprint == reference.fingerprint


@on("threads", "dask")
async def test_a_spent_budget_returns_the_rows_so_far(executor, tmp_path):
    script = Scripted(tmp_path / "log", seconds=0.005)
    bank = await fa.simulate(script.task(), 10**6, seed=3, executor=executor, seconds=1)
    assert bank.outcome == "time-limit"
    assert set() < set(bank["z"]) <= set(script.finished())


async def test_killing_a_dask_worker_changes_nothing(dask, tmp_path):
    script = Scripted(tmp_path / "log", seconds=0.005)
    collecting = asyncio.create_task(fa.simulate(script.task(), 300, seed=3, executor=dask))
    await until(lambda: len(script.finished()) > 50)
    os.kill(min(script.processes()), signal.SIGKILL)
    assert len(script.finished()) < 300
    assert (await collecting).fingerprint == (await undisturbed(tmp_path, 300)).fingerprint


async def test_an_asynchronous_dask_client_works_on_the_callers_loop(tmp_path):
    import distributed

    async with (
        local_cluster(
            n_workers=1, processes=False, protocol="tcp://", asynchronous=True
        ) as cluster,
        distributed.Client(cluster, asynchronous=True, set_as_default=False) as client,
    ):
        bank = await fa.simulate(Scripted(tmp_path / "log").task(), 20, seed=3, executor=client)
    assert bank.fingerprint == (await undisturbed(tmp_path)).fingerprint
