"""Ways to cancel, and checks that nothing is left behind."""

import asyncio
import contextlib
import signal
import threading

import anyio
import psutil

import foerster_async as fa
from tests.simulation.simulators import Scripted

CANCELLATIONS = [
    ("asyncio", "scope"),
    ("trio", "scope"),
    ("asyncio", "task"),
    ("asyncio", "task twice"),
    ("asyncio", "timeout"),
    ("asyncio", "ctrl-c"),
    ("trio", "ctrl-c"),
]


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.005)


def cancelled(backend, kind, call, ready):
    """Run `call()` on a new loop, and cancel it once `ready()`. It must not return."""

    async def scope():
        with anyio.CancelScope() as outer:
            async with anyio.create_task_group() as group:
                group.start_soon(when_ready, outer.cancel)
                await call()
                raise AssertionError("The call returned.")
        return outer.cancelled_caught

    async def task():
        running = asyncio.create_task(call())
        await when_ready(running.cancel)
        if kind == "task twice":
            await asyncio.sleep(0.001)
            running.cancel()
        await asyncio.wait([running])
        return running.cancelled() and len(asyncio.all_tasks()) == 1

    async def timeout():
        try:
            async with asyncio.timeout(None) as limit:
                trigger = asyncio.create_task(when_ready(lambda: limit.reschedule(0)))
                await call()
        except TimeoutError:
            return trigger.done()

    async def when_ready(act):
        await until(ready)
        act()

    if kind != "ctrl-c":
        main = {"scope": scope, "timeout": timeout}.get(kind, task)
        return anyio.run(main, backend=backend)
    return _interrupted(backend, call, ready)


def _interrupted(backend, call, ready):
    def press():
        anyio.run(until, ready)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    finger = threading.Thread(target=press)
    finger.start()
    try:
        anyio.run(call, backend=backend)
    except KeyboardInterrupt:
        return True
    finally:
        finger.join()
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def nothing_left():
    def running():
        children = psutil.Process().children(recursive=True)
        return {*threading.enumerate(), *filter(_is_worker, children)}

    before = running()
    yield
    assert running() <= before


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _is_worker(process):
    """Python keeps one idle tracker of semaphores for as long as the program runs."""
    with contextlib.suppress(psutil.Error):
        return "resource_tracker" not in " ".join(process.cmdline())


async def undisturbed(folder, count=20):
    return await fa.simulate(Scripted(folder / "reference").task(), count, seed=3)
