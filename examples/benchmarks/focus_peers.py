"""Runs sbi's sequential methods in its own environment, and simulates for them in this one."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from examples.benchmarks import focus_tasks, peers, references
from foerster_async import dist

METHODS = "tsnpe", "snle"


def described(prior, size):
    """The family and its two arguments, as the peer reads them."""
    ones = np.ones(size)
    match prior:
        case dist.Uniform():
            family, *arguments = "uniform", prior.low * ones, prior.high * ones
        case dist.LogNormal():
            family, *arguments = "lognormal", prior.mu * ones, prior.sigma * ones
        case dist.Normal():
            family, *arguments = "normal", prior.mean * ones, np.diag(prior.sd**2 * ones)
        case _:
            family, *arguments = "normal", prior.mean, prior.cov
    return [family, *(np.asarray(each).tolist() for each in arguments)]


async def run(name, **job):
    """The peer's draws, and the seconds of its rounds without the simulator or those draws."""
    task, rng = await references.compiled(name), np.random.default_rng(job["seed"])
    simulate = focus_tasks.batched(task)
    job["prior"] = described(focus_tasks.PRIORS[name], *task.schema["theta"].shape)
    script = Path(peers.__file__).with_name("with_sbi_rounds.py")
    command = [peers.interpreter("sbi", references.CACHE), script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, cwd=folder, env=os.environ | peers.ONE_THREAD, stderr=log, **pipes
        ) as peer,
    ):
        print(json.dumps(job), file=peer.stdin, flush=True)
        for message in map(json.loads, peer.stdout):
            if "draws" in message:
                return np.array(message["draws"]), round(message["seconds"], 1)
            theta = np.array(message["theta"])
            data = simulate(rng, len(theta), {"theta": theta})["x"]
            print(json.dumps(data.tolist()), file=peer.stdin, flush=True)
        log.seek(0)
        raise RuntimeError(f"{job['method']} failed:\n{log.read()[-3000:]}")
