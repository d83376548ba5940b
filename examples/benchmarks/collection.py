"""How fast rows are collected, and how many survive a kill. Run it on an idle machine."""

import argparse
import bisect
import functools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio
import numpy as np

import foerster_async as fa
from examples.benchmarks.timing import peak_megabytes, seconds
from foerster_async import dist, sample

ITSELF = [sys.executable, "-m", "examples.benchmarks.collection"]
SCHEMA = {"z": fa.support.Real(), "x": fa.support.Real()}


async def gaussian(wait=0.0):
    z = yield sample("z", dist.Normal(0, 1))
    if wait:
        await anyio.sleep(wait)
    x = yield sample("x", dist.Normal(z, 1))
    yield sample("y", dist.Normal(2 * x + z, 1))


def computes(rng):
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        sum(range(1000))
    return {"z": rng.normal(), "x": rng.normal()}


async def logs(path, wait, rng):
    z = rng.normal()
    await anyio.sleep(wait * random.random())
    with open(path, "a") as log:
        log.write(f"{z!r} {time.time()}\n")
    return {"z": z, "x": z + rng.normal()}


def logging_task(path, wait):
    return fa.boundary(functools.partial(logs, path, wait), id="logs", schema=SCHEMA)


def show(what, figure, target):
    print(f"{what:<62}{figure:>14}   {target}", flush=True)


async def awaiting(scale):
    task, rows = await fa.compile(gaussian, args=(0.05,)), max(int(12_000 * scale), 200)
    rate = rows / await seconds(lambda: fa.simulate(task, rows, concurrency=200))
    show(
        "Awaiting 50 ms at concurrency 200: share of the ideal rate", f"{rate / 4000:.0%}", ">= 80%"
    )


async def parallel(scale):
    from distributed import LocalCluster

    task, rows = fa.boundary(computes, id="computes", schema=SCHEMA), max(int(1000 * scale), 50)

    def collect(**options):
        return fa.simulate(task, rows, seed=0, **options)

    began = time.perf_counter()
    bank = await collect()
    alone = time.perf_counter() - began
    speed = alone / await seconds(lambda: collect(executor="processes", concurrency=2))
    show("Computing 10 ms on two processes, with their start: speed-up", f"{speed:.2f}", ">= 1.7")

    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    loopback["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster:
        client = cluster.get_client()
        speed = alone / await seconds(lambda: collect(executor=client))
        show("The same on two Dask workers: speed-up", f"{speed:.2f}", ">= 1.7")
        victims = [min(client.run(os.getpid).values())]

        def kill(progress):
            if victims and progress.done > rows // 3:
                os.kill(victims.pop(), signal.SIGKILL)

        disturbed = await collect(executor=client, on_progress=kill)
        same = not victims and disturbed.fingerprint == bank.fingerprint
        show("A Dask worker killed mid-run: the same bank", str(same), "True")


async def kills(scale):
    count, moments = max(int(50 * scale), 2), []
    rows = 600 * count  # more than the collectors can finish, at 16 rows each 50 ms
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        for _ in range(count):
            size = log.stat().st_size
            with subprocess.Popen([*ITSELF, "--collect", folder, str(rows)]) as collector:
                while log.stat().st_size == size and collector.poll() is None:
                    await anyio.sleep(0.005)
                await anyio.sleep(random.uniform(0, 1.2))
                collector.kill()
            moments.append(time.time())
        bank = await fa.simulate(logging_task(log, 0), rows, store=folder)
        finished, ages = {}, [0.0]
        for z, moment in map(str.split, log.read_text().splitlines()):
            if z in finished:  # run twice, so the first was lost at the next kill
                ages.append(moments[bisect.bisect(moments, finished[z])] - finished[z])
            finished[z] = float(moment)
        same = (
            bank.fingerprint == (await fa.simulate(logging_task(log, 0), rows, seed=0)).fingerprint
        )
    show(
        f"{count} kills of the collector: oldest finished row lost", f"{max(ages):.2f} s", "<= 1 s"
    )
    show("The rerun gives the same bank", str(same), "True")


async def collect_until_killed(folder, rows):
    await fa.simulate(logging_task(Path(folder, "log"), 0.1), int(rows), seed=0, store=folder)


async def large(scale):
    with tempfile.TemporaryDirectory() as folder:
        for verb in "Writing", "Reading":  # each in a process of its own, for its peak memory
            command = [*ITSELF, "--through", folder, str(int(10**7 * scale)), verb]
            await anyio.run_process(command, stdout=None, stderr=None)


async def through_a_store(folder, rows, verb):
    task, heard = await fa.compile(gaussian), []
    began = time.perf_counter()
    bank = await fa.simulate(task, int(rows), seed=0, store=folder, on_progress=heard.append)
    took = time.perf_counter() - began
    beyond = peak_megabytes() - sum(column.nbytes for column in bank.columns.values()) / 2**20
    show(f"{verb} {len(bank):,} rows: memory beyond the bank", f"{beyond:.0f} MB", "< 300 MB")
    show("  rows a second", f"{len(bank) / took:,.0f}", "")
    if verb == "Writing":
        done, times = zip(*((now.done, now.seconds) for now in heard), strict=True)
        start, half, end = np.interp([0, len(bank) / 2, len(bank)], done, times)
        show(
            "  rate of the second half over the first", f"{(half - start) / (end - half):.2f}", "~1"
        )


async def main(parts, scale):
    for part in parts:
        await PARTS[part](scale)


PARTS = {part.__name__: part for part in (awaiting, parallel, kills, large)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1.0, help="of the numbers of rows and kills")
    parser.add_argument("--collect", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--through", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.collect:
        anyio.run(collect_until_killed, *options.collect)
    elif options.through:
        anyio.run(through_a_store, *options.through)
    else:
        anyio.run(main, options.parts, options.scale)
