"""The observations and reference posteriors of Lueckmann and others (2021), and two judges.

The files are in the sbibm wheel (MIT), which is fetched on first use.
"""

import bz2
import io
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

import foerster_async as fa
from examples.benchmarks.tasks import TASKS, WIDE_TASKS

CACHE = Path(tempfile.gettempdir()) / "foerster-benchmarks"
SIMULATORS = {simulator.__name__: simulator for simulator in TASKS}
ALL_SIMULATORS = SIMULATORS | {simulator.__name__: simulator for simulator in WIDE_TASKS}
VARIANTS = {"bernoulli_glm_raw": "_raw", "slcp_distractors": "_distractors"}
"""The wheel keeps these with the task that they vary, and their observations under this ending."""
DRAWS = 10_000


def read(name, path):
    """The wheel's dependencies are stale, so it is read and never installed."""
    if not any(CACHE.glob("sbibm-1.1.0*.whl")):
        download = ["download", "--quiet", "--no-deps", "--dest", str(CACHE), "sbibm==1.1.0"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with zipfile.ZipFile(next(CACHE.glob("sbibm-1.1.0*.whl"))) as archive:
        return archive.read(f"sbibm/tasks/{name.removesuffix(VARIANTS.get(name, ''))}/files/{path}")


def _table(data):
    return np.loadtxt(io.BytesIO(data), delimiter=",", skiprows=1)


def observation(name, number):
    return _table(read(name, f"num_observation_{number}/observation{VARIANTS.get(name, '')}.csv"))


def reference(name, number):
    path = f"num_observation_{number}/reference_posterior_samples.csv.bz2"
    return _table(bz2.decompress(read(name, path)))


async def compiled(name):
    simulator, args = ALL_SIMULATORS[name], ()
    if name.startswith("bernoulli_glm"):
        design = np.frombuffer(read(name, "design_matrix.pt")[-4000:], "<f4")
        args = (design.reshape(100, 10).astype(float),)
    hidden = (TASKS | WIDE_TASKS)[simulator]
    return await fa.compile(simulator, args=args, targets=["theta"], hidden=hidden)


def _labelled(draws, reference):
    points = (np.concatenate([draws, reference]) - reference.mean(0)) / reference.std(0)
    return points, np.arange(len(points)) < len(draws)


def c2st(draws, reference):
    """Boosted trees, in five folds, on the coordinates and the reference's principal axes."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.model_selection import StratifiedKFold, cross_val_score

    points, labels = _labelled(draws, reference)
    _, axes = np.linalg.eigh(np.corrcoef(reference.T))
    judge = HistGradientBoostingClassifier(random_state=0)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    return cross_val_score(judge, np.hstack([points, points @ axes]), labels, cv=folds).mean()


def published_c2st(draws, reference):
    """The paper's perceptron, which is slow: so on the first of its five folds."""
    from sklearn.model_selection import KFold
    from sklearn.neural_network import MLPClassifier

    points, labels = _labelled(draws, reference)
    points = points.astype(np.float32)
    judge = MLPClassifier((10 * points.shape[1],) * 2, max_iter=10_000, random_state=1)
    taught, tested = next(KFold(5, shuffle=True, random_state=1).split(points))
    return judge.fit(points[taught], labels[taught]).score(points[tested], labels[tested])
