"""Runs sbi and BayesFlow on our rows. Each has an environment of its own, made on first use."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import foerster_async as fa

ENVIRONMENTS = {"sbi": ["sbi"], "bayesflow": ["bayesflow", "jax"]}
LIBRARIES = {"npe": "sbi", "fmpe": "sbi", "simformer": "sbi", "bayesflow": "bayesflow"}
SCRIPTS = LIBRARIES | {"simformer": "simformer"}
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


def interpreter(library, cache):
    python = cache / library / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", cache / library], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *ENVIRONMENTS[library]], check=True)
    return python


def bounds(variable):
    """What a peer is told of the parameters: their support."""
    support = variable.support
    low = getattr(support, "low", 0.0 if isinstance(support, fa.support.Positive) else -np.inf)
    ends = {"low": low, "high": getattr(support, "high", np.inf)}
    return {side: np.broadcast_to(end, variable.shape) for side, end in ends.items()}


def run(method, cache, **job):
    """Train a peer on `theta` and `x`, and take `draws` draws for each of `observations`.

    `low` and `high` bound the parameters. Gives the draws, the seconds of training, the
    milliseconds that 1,000 draws take, the peak memory in megabytes, and the library's version.
    Simformer takes `seconds` for its training, and gives one draw for each observation.
    """
    library = LIBRARIES[method]
    script = Path(__file__).with_name(f"with_{SCRIPTS[method]}.py")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "job.npz"), method=method, **job)
        finished = subprocess.run(
            [interpreter(library, cache), script],
            cwd=folder,
            env=os.environ | ONE_THREAD | {"KERAS_BACKEND": "jax"},
            capture_output=True,
            text=True,
        )
        if finished.returncode:
            raise RuntimeError(f"{method} failed:\n{finished.stderr[-3000:]}")
        with np.load(Path(folder, "answer.npz")) as answer:
            return {name: value if value.ndim else value.item() for name, value in answer.items()}
