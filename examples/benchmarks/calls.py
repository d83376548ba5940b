"""Every public call that does real work, cold and warm, with the memory that it adds.

    taskset -c 1 python -m examples.benchmarks.calls

Each model and size has a fresh process, in which a call's first run is cold and its second warm.
Times are CPU seconds. `calls_table` lists the calls, and `calls_models` has the models.
"""

import argparse
import inspect
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import anyio
import psutil

import foerster_async as fa
from examples.benchmarks.calls_table import TABLES, Setting
from examples.benchmarks.runs import Runs

SIZES = {"usual": (1, 1), "10x data": (10, 1), "10x job": (1, 10)}
QUICK = 0.3
"""A call gets no row if at every size it takes under so many seconds warm, and one cold."""


class NotMade(Exception):
    """A call needs the result of one that has not run."""


class Results(dict):
    def __missing__(self, name):
        raise NotMade(name)


async def watched(call, results):
    """The call's result, its CPU seconds, and the most megabytes that it added."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.05):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    began = time.process_time()
    try:
        value = call(results)
        value = await value if inspect.isawaitable(value) else value
        spent = time.process_time() - began
    finally:
        done.set()
        watcher.join()
    return value, spent, (max(*sizes, process.memory_info().rss) - sizes[0]) / 2**20


async def measure(model, size, names=None, backend="Flow"):
    """For each call, or each of `names`: its cold seconds, warm seconds and megabytes."""
    results = Results()

    async def run(name):
        while True:
            try:
                results[name], *cost = await watched(calls[name], results)
                return cost
            except NotMade as missing:
                await run(*missing.args)

    cells = {}
    with tempfile.TemporaryDirectory() as folder:
        setting = Setting(*SIZES[size], Path(folder), getattr(fa.backends, backend)())
        calls = TABLES[model](setting)
        for name in filter((names or calls).__contains__, calls):
            (cold, megabytes), (warm, _) = await run(name), await run(name)
            cells[name] = [round(cold, 4), round(warm, 4), round(megabytes)]
    return cells


def print_table(model, columns):
    """`columns` has what `measure` gave, by size."""
    print(f"\n| `{model}` | {' | '.join(columns)} |\n|" + "---|" * (1 + len(columns)))
    quick = []
    for name in next(iter(columns.values())):
        call, comma, rest = name.partition(",")
        label, cells = f"`{call}`{comma}{rest}", [each[name] for each in columns.values()]
        if max(warm for _, warm, _ in cells) < QUICK and max(cold for cold, _, _ in cells) < 1:
            quick.append(f"`{call}` ({rest.strip()})" if rest else label)
        else:
            texts = (f"{cold:.2f} / {warm:.3f} / {megabytes}" for cold, warm, megabytes in cells)
            print(f"| {label} | {' | '.join(texts)} |")
    if quick:
        print(f"\nQuick: {', '.join(quick)}.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--calls", nargs="+", help="only these, as calls_table names them")
    parser.add_argument("--backend", choices=["Flow", "GSDM"], default="Flow")
    parser.add_argument("--results", type=Path, help="a file that keeps finished columns")
    chosen = parser.parse_args()
    runs, options = Runs(chosen.results), {"names": chosen.calls, "backend": chosen.backend}
    for model in chosen.models:
        for size in chosen.sizes:
            if not runs.select(model=model, size=size, **options):
                with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
                    cells = fresh.submit(anyio.run, measure, model, size, *options.values())
                runs.add({"model": model, "size": size, **options, "cells": cells.result()})
    print("\nCold seconds / warm seconds / megabytes added")
    for model in chosen.models:
        own = {size: runs.select(model=model, size=size, **options) for size in chosen.sizes}
        print_table(model, {size: found[0]["cells"] for size, found in own.items()})
