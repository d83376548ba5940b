"""Simulators that workers import. Nothing here imports pytest, so that they start quickly."""

import ctypes
import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import anyio
import numpy as np

import foerster_async as fa
from foerster_async import deterministic, dist, rng, sample

SCHEMA = {"z": fa.support.Real(), "x": fa.support.Real()}
MODULE_GENERATOR = np.random.default_rng(80_431)  # no other module has a generator in this state


async def sleepy_gaussian():
    z = yield sample("z", dist.Normal(0, 1))
    await anyio.sleep(random.random() / 500)
    x = yield sample("x", dist.Normal(z, 1))
    yield sample("y", dist.Normal(2 * x + z, 1))


async def row_wise():
    z = yield sample("z", dist.Normal(0, 1))
    generator = yield rng()
    yield deterministic("x", z + generator.normal())


async def half_nan():
    t = yield sample("t", dist.Uniform(-1, 1))
    noise = yield sample("noise", dist.Normal(0, 0.1))
    yield deterministic("x", np.sqrt(t) + noise)


def module_noise(rng):
    z = rng.normal()
    return {"z": z, "x": z + MODULE_GENERATOR.normal(size=rng.integers(1, 50)).mean()}


def batches(rng, count):
    z = rng.normal(size=count)
    return {"z": z, "x": z + rng.normal(size=count)}


class Refusal(Exception):
    """Its constructor does not take its own `args`, which plain pickle cannot handle."""

    def __init__(self, status, *, service):
        super().__init__(f"{service} said {status}")
        self.status = status


@dataclass
class Scripted:
    """Logs each row that it finishes. The row whose z is `victim` gets into `trouble`."""

    log: Path
    victim: float | None = None
    trouble: str = ""
    seconds: float = 0.0

    def __call__(self, rng):
        z = rng.normal()
        time.sleep(self.seconds)
        if z == self.victim:
            getattr(self, self.trouble)()
        return self.finish(z, rng)

    def finish(self, z, rng):
        with self.log.open("a") as file:
            file.write(f"{z!r} {os.getpid()}\n")
        return {"z": z, "x": z + rng.normal()}

    def raises(self):
        raise Refusal(503, service="solver")

    def spins(self):
        self.log.with_suffix(".hung").touch()
        while True:
            time.sleep(0.01)

    def sleeps(self):
        self.log.with_suffix(".hung").touch()
        time.sleep(600)

    def holds_the_interpreter(self):
        ctypes.PyDLL(None).sleep(600)

    def crashes(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def crashes_once(self):
        if not (mark := self.log.with_suffix(".crashed")).exists():
            mark.touch()
            self.crashes()

    def task(self):
        return fa.boundary(self, id="scripted", schema=SCHEMA)

    def finished(self):
        return [float(line.split()[0]) for line in self._lines()]

    def processes(self):
        return {int(line.split()[1]) for line in self._lines()}

    def _lines(self):
        return self.log.read_text().splitlines() if self.log.exists() else []


class Awaiting(Scripted):
    async def __call__(self, rng):
        z = rng.normal()
        await anyio.sleep(self.seconds)
        if z == self.victim and self.trouble == "raises":
            self.raises()
        if z == self.victim:
            self.log.with_suffix(".hung").touch()
            await anyio.sleep_forever()
        return self.finish(z, rng)
