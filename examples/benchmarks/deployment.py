"""What a deployed model must withstand: faulty samplers, deadlines, kills and damaged files.

Each part prints its figures beside their targets. The default counts take under two minutes;
`--full` trains to the end, and runs 200 repetitions, 50 kills and 10,000 mutations.
"""

import argparse
import contextlib
import hashlib
import math
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections import Counter
from pathlib import Path

import anyio
import msgpack
import numpy as np

import foerster_async as fa
from examples.influenza import IN_BED, outbreak
from foerster_async import dist, sample

ROOT = Path(__file__).parents[2]
FAULTS = ("exact", "shifted", "narrow", "prior")
BACKENDS = {"Flow": fa.backends.Flow, "GSDM": fa.backends.GSDM}


async def gaussian(unit=1.0):
    z = yield sample("z", dist.Normal(0, unit))
    x = yield sample("x", dist.Normal(z, unit))
    yield sample("y", dist.Normal(2 * x + z, unit))


def gaussian_sampler(fault, unit=1.0):
    """The posterior of z given x and y: exact, shifted by one sd, 30% too narrow, or the prior."""

    def sampler(observed, draws, rng):
        mean, sd = (observed["y"] - observed["x"]) / 3, unit / math.sqrt(3)
        laws = {"exact": (mean, sd), "shifted": (mean + sd, sd), "narrow": (mean, 0.7 * sd)}
        return {"z": rng.normal(*laws.get(fault, (0, unit)), draws)}

    return sampler


async def failures(fault, repetitions, unit=1.0, **settings):
    """How many of so many calibrations, each on fresh rows, fail a sampler."""
    task = await fa.compile(gaussian, args=(unit,), targets=["z"])
    sampler = gaussian_sampler(fault, unit)
    checks = (
        fa.checks.calibration(sampler=sampler, seed=s, **settings) for s in range(repetitions)
    )
    return sum([(await check(task)).passed is False for check in checks])


def sealed(payload, version=1):
    """An artifact around any payload, written from docs/formats.md alone."""
    header = {"format": "foerster_async", "kind": "model", "version": version}
    return msgpack.packb(
        header | {"checksum": hashlib.sha256(payload).digest(), "payload": payload}
    )


def with_other_bytes(data, rng):
    """Flips, overwrites, inserts, deletes or cuts; mostly near the ends, where the records are."""
    changed, reach = bytearray(data), int(rng.choice([120, 4000, len(data)]))
    at = int(rng.integers(min(reach, len(data))))
    at = len(data) - 1 - at if rng.random() < 0.4 else at
    noise, how = rng.bytes(int(rng.choice([1, 1, 4, 9]))), rng.integers(5)
    if how == 0:
        changed[at] ^= 1 << int(rng.integers(8))
    else:
        span = [len(noise), 0, len(noise), len(data)][how - 1]
        changed[at : at + span] = noise if how < 3 else b""
    return bytes(changed) if changed != data else with_other_bytes(data, rng)


ODD_VALUES = [
    *(None, True, -1, 0, 1, 2, 7, 999, 10**6, 2**31, 2**63, -(2**63), 0.0, -1.5, 1e-300, 1e308),
    *(
        math.nan,
        math.inf,
        "",
        "x",
        "Flow",
        "GSDM",
        "Finite",
        "<f8",
        "object",
        "gpu",
        b"",
        b"\0" * 8,
    ),
    *([], [[]], [0], [10**5], [2**40, 0], {}, {"pairs": []}, {"integer": "0x" + "f" * 400}),
]


def with_other_value(payload, rng):
    """Replaces, removes or repeats one value, anywhere in the tree. The result is valid msgpack."""
    tree = parent = msgpack.unpackb(payload)
    while True:
        keys = list(parent) if isinstance(parent, dict) else range(len(parent))
        key = keys[rng.integers(len(keys))]
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.92):
            break
        parent = parent[key]
    how = rng.random()
    if how < 0.1:
        del parent[key]
    elif how < 0.2 and isinstance(parent, list):
        parent.append(parent[key])
    elif how < 0.3:
        parent[key] = parent[keys[rng.integers(len(keys))]]
    else:
        alike = [value for value in ODD_VALUES if type(value) is type(parent[key])]
        choices = alike if alike and how < 0.8 else ODD_VALUES
        parent[key] = choices[rng.integers(len(choices))]
    return msgpack.packb(tree)


def mutated(artifact, seed):
    """Odd seeds recompute the checksum."""
    rng = np.random.default_rng(seed)
    if seed % 2 == 0:
        return with_other_bytes(artifact, rng)
    change = with_other_bytes if seed % 4 == 1 else with_other_value
    return sealed(change(msgpack.unpackb(artifact)["payload"], rng))


async def fate(data, draw):
    """Whether it was refused or loaded. Any error that is not the library's own is raised."""
    try:
        fitted = fa.thaw(data)
    except fa.StorageError:
        return "refused"
    again = fa.thaw(fa.freeze(fitted))
    assert (repr(again), again.warnings) == (repr(fitted), fitted.warnings)
    if draw:
        with contextlib.suppress(fa.FoersterError), warnings.catch_warnings(action="ignore"):
            (await fa.infer(fitted, {}, draws=4, seed=0)).to_dict()
    return "loaded"


KILLED = """
import anyio, sys
import foerster_async as fa
from examples.benchmarks.deployment import gaussian
from foerster_async.training import checkpoints

async def main():
    task = await fa.compile(gaussian, targets=["z"])
    # Checkpoints as often as they can be written, so that many kills land in the middle of one.
    checkpoints.CHECKPOINT_SECONDS = checkpoints.WORK_PER_WRITE = 0
    await fa.train(
        task,
        budget=fa.Budget(seconds=60),
        holdout=fa.Holdout(every=2, cases=64),
        checkpoint=sys.argv[1],
        on_progress=lambda now: now.done > 4 and print(flush=True),
    )

anyio.run(main)
"""


async def survives_kill(path, delay):
    """Kill a training `delay` seconds after its first checkpoints, and load what it left."""
    command = [sys.executable, "-c", KILLED, str(path)]
    async with await anyio.open_process(command, cwd=ROOT, stderr=None) as child:
        try:
            await child.stdout.receive()
            await anyio.sleep(delay)
        finally:
            child.kill()
    return (await fa.load(path)).receipt.updates > 0


COLD = """
import sys, time
import jax
began = time.perf_counter()
import anyio
import foerster_async as fa

async def main():
    await fa.infer(await fa.load(sys.argv[1]), {"in_bed": %r})
    print(time.perf_counter() - began)

anyio.run(main)
"""


async def calibrations(options, folder):
    for fault in FAULTS:
        failed = await failures(fault, options.repetitions)
        target = "at most 5%" if fault == "exact" else "at least 95%"
        print(
            f"calibration fails the {fault} sampler: {failed} of {options.repetitions} ({target})"
        )


async def influenza(options, folder):
    task = await fa.compile(outbreak, targets=["beta", "gamma", "overdispersion"])
    fitted = await fa.train(task, fa.backends.Flow(), budget=fa.Budget(updates=options.updates))
    began = time.perf_counter()
    fitted = await fa.validate(fitted, fa.checks.calibration())
    took = time.perf_counter() - began
    print(f"calibration on influenza: {took:.1f} s (at most 10), {fitted.deployment_status}")
    await fa.save(fitted, folder / "influenza.msgpack")
    command = [sys.executable, "-c", COLD % IN_BED, str(folder / "influenza.msgpack")]
    took = float((await anyio.run_process(command, cwd=ROOT, stderr=subprocess.STDOUT)).stdout)
    print(f"first posterior in a new process: {took:.2f} s after importing JAX (at most 1.5)")


async def deadlines(options, folder):
    task = await fa.compile(outbreak, targets=["beta", "gamma", "overdispersion"])
    for name, backend in BACKENDS.items():
        await fa.prepare(task, backend())
        overruns = []
        for seconds in (0.5, 1.0, 2.0):
            budget, began = fa.Budget(seconds=seconds), time.perf_counter()
            await fa.train(task, backend(), budget=budget, checkpoint=folder / "timed.msgpack")
            overruns.append(time.perf_counter() - began - seconds)
        print(f"{name} overruns a budget in seconds by {max(overruns):.2f} s (at most 0.3)")


async def kills(options, folder):
    path, rng = folder / "killed" / "model.msgpack", np.random.default_rng(0)
    loadable = sum([await survives_kill(path, 0.3 * rng.random()) for _ in range(options.kills)])
    left = len(list(path.parent.iterdir())) - 1
    print(f"loadable after kill -9: {loadable} of {options.kills} (all); {left} partial files left")


async def mutations(options, folder):
    samples = sorted((ROOT / "tests" / "training" / "samples").glob("*.msgpack"))
    artifacts = [path.read_bytes() for path in samples]
    for artifact in artifacts:
        fa.thaw(artifact)
    fates, slowest, largest = Counter(), 0.0, 0
    for seed in range(options.mutations):
        data = mutated(artifacts[seed // 4 % len(artifacts)], seed)
        tracemalloc.start()
        began = time.process_time()
        fates[seed % 2, await fate(data, draw=False)] += 1
        slowest = max(slowest, time.process_time() - began)
        largest = max(largest, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    print(
        f"mutations with the old checksum: {fates[0, 'loaded']} loaded (none), "
        f"{fates[0, 'refused']} refused; with a new one: {fates[1, 'loaded']} well-formed, "
        f"{fates[1, 'refused']} refused; at worst {slowest:.2f} s and {largest / 2**20:.1f} MiB"
    )


PARTS = {part.__name__: part for part in (calibrations, influenza, deadlines, kills, mutations)}


async def main(options):
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts or PARTS:
            await PARTS[name](options, Path(folder))


def parse(arguments=None):
    sizes = argparse.ArgumentParser(add_help=False)
    sizes.add_argument("--full", action="store_true")
    full = sizes.parse_known_args(arguments)[0].full
    parser = argparse.ArgumentParser(description=__doc__, parents=[sizes])
    parser.add_argument("--parts", nargs="+", choices=PARTS)
    parser.add_argument("--updates", type=int, default=None if full else 1000)
    for name, usual, most in (
        ("repetitions", 10, 200),
        ("kills", 3, 50),
        ("mutations", 1000, 10_000),
    ):
        parser.add_argument(f"--{name}", type=int, default=most if full else usual)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    anyio.run(main, parse())
