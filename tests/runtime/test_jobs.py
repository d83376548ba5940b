import asyncio
import contextvars
import gc
import logging
import sys
import threading
import time

import anyio
import pytest
import sniffio

from foerster_async.runtime import jobs
from tests.simulation.harness import CANCELLATIONS, cancelled, nothing_left, until

on_both_loops = pytest.mark.parametrize("backend", ["asyncio", "trio"])


@on_both_loops
def test_work_runs_in_a_thread_and_its_requests_on_the_callers_loop(backend):
    variable = contextvars.ContextVar("variable")

    async def where():
        return sniffio.current_async_library(), threading.current_thread()

    def work(job):
        own_loop = anyio.run(where)[0]
        return threading.current_thread(), job.on_loop(where), job.backend, variable.get(), own_loop

    async def main():
        variable.set(5)
        return await jobs.run(work)

    with nothing_left():
        thread, *rest = anyio.run(main, backend=backend)
    assert thread is not threading.main_thread()
    assert rest == [(backend, threading.main_thread()), backend, 5, "asyncio"]


@on_both_loops
@pytest.mark.parametrize("place", ["work", "request", "side task", "progress"])
def test_an_error_arrives_as_itself(backend, place):
    error = KeyError(place)

    async def fail(*_):
        raise error

    def work(job):
        if place == "request":
            job.on_loop(fail)
        if place == "side task":
            with job.beside(fail) as ended:
                ended(60)
        job.report("test", 0, 1)
        if place == "work":
            raise error

    with nothing_left(), pytest.raises(KeyError) as caught:
        anyio.run(jobs.run, work, fail if place == "progress" else None, backend=backend)
    assert caught.value is error


@pytest.mark.parametrize(("backend", "kind"), CANCELLATIONS)
@pytest.mark.parametrize("busy", ["checking", "user code", "request", "side task"])
def test_cancellation_lets_the_job_save_and_then_propagates(backend, kind, busy):
    events = []

    async def wait():
        try:
            events.append("started")
            await anyio.sleep_forever()
        finally:
            events.append("unwound")

    def spin(check):
        try:
            events.append("started")
            while True:
                time.sleep(0.002)
                check()
        finally:
            events.append("unwound")

    def work(job):
        try:
            if busy == "checking":
                spin(job.check)
            elif busy == "user code":
                with job.interruptible():
                    spin(int)
            elif busy == "request":
                job.on_loop(wait)
            else:
                with job.beside(wait) as ended:
                    ended(60)
        finally:
            time.sleep(0.02)
            events.append("saved")

    with nothing_left():
        assert cancelled(backend, kind, lambda: jobs.run(work), lambda: events)
    assert events == ["started", "unwound", "saved"]


@pytest.mark.parametrize("started", [False, True])
def test_ctrl_c_while_the_thread_starts_leaves_nothing_running(monkeypatch, started):
    start, working = threading.Thread.start, threading.Event()

    def interrupted_start(thread):
        if started:
            start(thread)
            working.wait(60)
        raise KeyboardInterrupt

    def work(job):
        working.set()
        while job.seconds < 60:
            time.sleep(0.002)
            job.check()
        working.clear()

    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    with nothing_left(), pytest.raises(KeyboardInterrupt):
        anyio.run(jobs.run, work, backend="trio")
    assert working.is_set() == started


def test_an_import_is_never_cut_short(tmp_path, monkeypatch):
    source = "import time\nfor _ in range(30):\n    time.sleep(0.01)\nwhole = True\n"
    (tmp_path / "slow_to_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)

    def work(job):
        with job.interruptible():
            __import__("slow_to_import")
            while True:
                time.sleep(0.002)

    assert cancelled(
        "asyncio", "scope", lambda: jobs.run(work), lambda: "slow_to_import" in sys.modules
    )
    assert sys.modules.pop("slow_to_import").whole


def test_an_error_while_saving_is_logged_and_cancellation_still_propagates(caplog):
    started = threading.Event()

    def work(job):
        started.set()
        while not job.stopping:
            time.sleep(0.002)
        raise OSError("no space")

    with caplog.at_level(logging.ERROR):
        assert cancelled("asyncio", "task", lambda: jobs.run(work), started.is_set)
    assert "no space" in caplog.text


@on_both_loops
def test_progress_is_awaited_in_order_and_once_more_at_the_end(backend, monkeypatch):
    monkeypatch.setattr(jobs, "REPORT_INTERVAL", 0)
    heard = []

    async def listen(progress):
        await anyio.sleep(0.005 * (3 - progress.done))
        heard.append((progress.done, progress.final))

    def work(job):
        for done in range(3):
            job.report("test", done, 2)

    anyio.run(jobs.run, work, listen, backend=backend)
    assert heard == [(0, False), (1, False), (2, False), (2, True)]


async def test_quick_work_waits_neither_for_long_jobs_nor_for_those_that_await():
    release, waiting = threading.Event(), []

    async def reply():
        waiting.append(None)
        await until(release.is_set)

    long = [jobs.run(lambda job: release.wait(60)) for _ in range(50)]
    awaiting = [jobs.run_quick(lambda job: job.on_loop(reply)) for _ in range(8)]
    everything = asyncio.gather(*long, *awaiting)
    try:
        await until(lambda: len(waiting) == 8)
        assert await asyncio.wait_for(jobs.run_quick(lambda job: 7), 30) == 7
    finally:
        release.set()
        await everything


@on_both_loops
def test_a_thread_that_waits_for_more_quick_work_goes_with_its_loop(backend):
    async def main():
        return {await jobs.run_quick(lambda job: threading.current_thread()) for _ in range(20)}

    used = anyio.run(main, backend=backend)
    gc.collect()
    for thread in used:
        thread.join(30)
    assert len(used) < 20
    assert not any(thread.is_alive() for thread in used)


async def test_quick_work_passes_one_that_proves_slow():
    release = threading.Event()
    slow = asyncio.create_task(jobs.run_quick(lambda job: release.wait(60)))
    await asyncio.sleep(0)
    await jobs.run_quick(lambda job: release.set())
    assert await slow


@pytest.mark.parametrize(("patience", "at_once"), [(60, 1), (0, jobs.QUICK_THREADS)])
async def test_quick_work_takes_turns_also_after_cancellations(monkeypatch, patience, at_once):
    monkeypatch.setattr(jobs, "QUICK_SECONDS", patience)
    running, most = set(), []

    def work(job):
        running.add(job)
        most.append(len(running))
        time.sleep(0.02)
        running.discard(job)

    calls = [asyncio.create_task(jobs.run_quick(work)) for _ in range(60)]
    await asyncio.sleep(0)
    for call in calls[::2]:
        call.cancel()
    await asyncio.wait(calls)
    assert [call.cancelled() for call in calls] == [True, False] * 30
    assert max(most) == at_once
