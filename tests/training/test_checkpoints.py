import asyncio
import errno
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest

import foerster_async as fa
from examples.benchmarks.deployment import ROOT, survives_kill
from foerster_async.runtime.files import write_atomically
from foerster_async.training.updates import Updater

ENDLESS = fa.Budget(stages=[fa.Stage(10**6, 1e-3)], restore_best=False)


def training(task, path, stop, backend=None):
    """Trains until `stop()`, which is called once updates are under way."""

    def watch(now):
        if now.phase == "train" and now.done > 1:
            stop()

    settings = {"simulations": 500, "budget": ENDLESS, "on_progress": watch, "checkpoint": path}
    return fa.train(task, backend, **settings)


async def by_scope(task, path, backend):
    with anyio.CancelScope() as scope:
        await training(task, path, scope.cancel, backend)
    assert scope.cancelled_caught


async def by_task_cancel(task, path, backend):
    def twice():
        running.cancel()
        asyncio.get_running_loop().call_later(0.001, running.cancel)

    running = asyncio.create_task(training(task, path, twice, backend))
    with pytest.raises(asyncio.CancelledError):
        await running


async def by_timeout(task, path, backend):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as limit:
            await training(task, path, lambda: limit.reschedule(0), backend)


async def by_ctrl_c(task, path, backend):
    await training(task, path, lambda: signal.raise_signal(signal.SIGINT), backend)


async def by_error(task, path, backend):
    with pytest.raises(ZeroDivisionError):
        await training(task, path, lambda: 1 / 0, backend)


@pytest.mark.parametrize(
    ("how", "loop"),
    [
        *[(how, loop) for how in (by_scope, by_ctrl_c, by_error) for loop in ("asyncio", "trio")],
        (by_task_cancel, "asyncio"),
        (by_timeout, "asyncio"),
    ],
)
def test_an_interrupted_run_leaves_its_work(gaussian_task, backend, tmp_path, how, loop):
    path, threads = tmp_path / "model", set(threading.enumerate())
    try:
        anyio.run(how, gaussian_task, path, backend, backend=loop)
    except KeyboardInterrupt:
        assert how is by_ctrl_c
    assert set(threading.enumerate()) <= threads and list(tmp_path.iterdir()) == [path]
    kept = fa.thaw(path.read_bytes(), gaussian_task)
    assert kept.receipt.selected_step == kept.receipt.updates > 1
    assert "unfinished" in kept.warnings[0]


async def test_a_checkpoint_resumes_as_if_nothing_had_happened(gaussian_task, tmp_path):
    await by_scope(gaussian_task, tmp_path / "model", None)
    kept = await fa.load(tmp_path / "model", gaussian_task)

    def steady(updates):
        return fa.Budget(stages=[fa.Stage(updates, 1e-3)], restore_best=False)

    resumed = await fa.resume(kept, budget=steady(9))
    whole = await fa.train(gaussian_task, simulations=500, budget=steady(kept.receipt.updates + 9))
    np.testing.assert_equal(dict(resumed.state), dict(whole.state))
    assert resumed.warnings == whole.warnings


async def test_a_checkpoint_never_holds_weights_that_are_not_finite(
    gaussian_task, tmp_path, monkeypatch
):
    advance = Updater.advance

    def spoiled(*args):
        state, losses = advance(*args)
        return state._replace(weights=state.weights * np.nan), losses

    monkeypatch.setattr(Updater, "advance", spoiled)
    with pytest.raises(ZeroDivisionError):
        await fa.train(gaussian_task, checkpoint=tmp_path / "model", on_progress=lambda _: 1 / 0)
    assert (await fa.load(tmp_path / "model")).receipt.selected_step == 0


async def test_a_run_that_never_began_leaves_the_old_file(brief, tmp_path, monkeypatch):
    await fa.save(brief, tmp_path / "model")
    monkeypatch.setattr(Updater, "advance", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await fa.train(brief.task, checkpoint=tmp_path / "model")
    assert (tmp_path / "model").read_bytes() == fa.freeze(brief)


async def test_a_kill_leaves_a_loadable_checkpoint(tmp_path):
    assert await survives_kill(tmp_path / "model", 0.1)
    assert len(list(tmp_path.iterdir())) <= 2


DIES_WRITING = """
import os, pathlib, sys
from foerster_async.runtime.files import write_atomically
os.fsync = lambda _: os.kill(os.getpid(), 9)
write_atomically(pathlib.Path(sys.argv[1]), b"a long new text")
"""


async def test_killed_writers_pile_up_nothing(tmp_path):
    path = tmp_path / "model"
    write_atomically(path, b"old")
    for _ in range(2):
        command = [sys.executable, "-c", DIES_WRITING, str(path)]
        assert (await anyio.run_process(command, cwd=ROOT, check=False)).returncode == -9
    assert path.read_bytes() == b"old" and len(list(tmp_path.iterdir())) == 2
    write_atomically(path, b"new")
    assert path.read_bytes() == b"new" and list(tmp_path.iterdir()) == [path]


def test_writers_at_once_never_mix(tmp_path):
    path, texts = tmp_path / "model", [bytes([n]) * 20_000 * (n + 1) for n in range(4)]

    def write_and_read(number):
        write_atomically(path, texts[number % 4])
        return path.read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(100))) <= set(texts)
    assert list(tmp_path.iterdir()) == [path]


async def test_saving_keeps_links_and_permissions(brief, tmp_path):
    (tmp_path / "model").touch(0o600)
    (tmp_path / "latest").symlink_to("model")
    await fa.save(brief, tmp_path / "latest")
    assert (tmp_path / "model").read_bytes() == fa.freeze(brief)
    assert (tmp_path / "model").stat().st_mode & 0o777 == 0o600


@pytest.fixture
def full_disk(monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return lambda: monkeypatch.setattr(os, "fsync", no_space)


async def test_a_full_disk_is_named_and_loses_nothing(brief, tmp_path, full_disk):
    path = tmp_path / "model"
    await fa.save(brief, path)
    full_disk()
    with pytest.raises(fa.StorageError, match=r"No space.*unchanged.*Free some") as caught:
        await fa.resume(brief, checkpoint=path)
    assert caught.value.fitted.receipt.updates > brief.receipt.updates
    with pytest.raises(fa.StorageError, match="No space"):
        await fa.save(caught.value.fitted, path)
    assert path.read_bytes() == fa.freeze(brief) and list(tmp_path.iterdir()) == [path]


async def test_a_full_disk_does_not_hide_the_users_error(gaussian_task, tmp_path, full_disk):
    with pytest.raises(ZeroDivisionError) as caught:
        await training(gaussian_task, tmp_path / "model", lambda: (full_disk(), 1 / 0))
    assert "No space" in caught.value.__notes__[0]


async def test_costly_rows_outlive_an_interruption_and_go_when_training_ends(tmp_path):
    calls = []

    def solver(rng):
        calls.append(None)
        if len(calls) == 31:
            raise ConnectionError
        z = rng.normal()
        return {"z": z, "x": rng.normal(z), "y": rng.normal(z)}

    schema = dict.fromkeys("zxy", fa.support.Real())
    task = fa.boundary(solver, id="solver", schema=schema, targets=["z"])
    settings = {"simulations": 50, "budget": fa.Budget(updates=2)}
    with pytest.raises(ConnectionError):
        await fa.train(task, checkpoint=tmp_path / "model", **settings)
    fitted = await fa.train(task, checkpoint=tmp_path / "model", **settings)
    assert len(calls) == 51
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]
    np.testing.assert_equal(dict(fitted.state), dict((await fa.train(task, **settings)).state))


async def test_costly_rows_outlive_a_numerical_failure(tmp_path):
    calls, path = [], tmp_path / "model"

    def solver(rng):
        calls.append(z := rng.normal())
        return {"z": z, "x": rng.normal(z), "y": rng.normal(z)}

    schema = dict.fromkeys("zxy", fa.support.Real())
    task = fa.boundary(solver, id="solver", schema=schema, targets=["z"])
    reckless = fa.Budget(stages=[fa.Stage(1, 1e12)])
    failed = await fa.train(task, simulations=50, budget=reckless, checkpoint=path)
    assert failed.outcome == "numerical-failure"
    await fa.resume(failed, budget=fa.Budget(stages=[fa.Stage(2, 1e-3)]), checkpoint=path)
    assert len(calls) == 50
    assert list(tmp_path.iterdir()) == [path]
