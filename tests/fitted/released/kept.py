"""Files written by release 0.1.0 in format 1, one for each layout, and the answers that it gave.

`NAME.msgpack.gz` is the saved file. `NAME.json` holds `densities`, each an observation with some
values and their `log_prob`, and `posteriors`, each an observation with the moments of its draws.
"""

import gzip
import json
from pathlib import Path

import numpy as np

import foerster_async as fa
from tests.fitted.released import models

FOLDER = Path(__file__).parent
OPTIONS = {
    "labels": (models.labels, {"targets": ["kind", "wet", "rate", "shares"]}),
    "uniform": (models.uniform, {"targets": ["a", "b"], "known_inputs": ["dose"]}),
    "groups": (models.groups, {"targets": ["mean", "spread"]}),
    "group-targets": (models.group_targets, {"targets": ["mean", "effect"]}),
    "trials": (models.trials, {"targets": ["slope"], "known_inputs": [("trial", "dose")]}),
    "series": (models.series, {"targets": ["level", "swing"]}),
    "chain": (models.chain, {"targets": ["state"]}),
    "image": (models.image, {"targets": ["centre"]}),
    "wide": (models.wide, {"targets": ["z"]}),
    "no-targets": (models.curved, {}),
    "ensemble": (models.curved, {"targets": ["a", "b", "flag"]}),
    "gsdm": (models.curved, {"targets": ["a", "b", "flag"]}),
    "gsdm-masked": (models.group_targets, {"targets": ["mean", "effect"]}),
    "source": (models.population, {"targets": ["size", "shift"]}),
}
NAMES = ["embedding", *OPTIONS]


async def task_of(name):
    if name == "embedding":
        text = fa.support.Embedding(3, encoder=fa.Encoder("letters", "1", models.letters))
        schema = {"z": fa.support.Real(), "x": fa.support.Real(), "text": text}
        return fa.boundary(models.reports, id="reports", schema=schema, targets=["z"])
    simulator, options = OPTIONS[name]
    return await fa.compile(simulator, **options)


def file_of(name):
    return gzip.decompress((FOLDER / f"{name}.msgpack.gz").read_bytes())


def answers_of(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def columns(draws, names):
    """(draws, columns): the elements of these variables. The label "a" is 1, and others are 0."""
    arrays = [np.asarray(draws[tuple(n) if isinstance(n, list) else n]) for n in names]
    arrays = [array == "a" if array.dtype.kind in "UO" else array for array in arrays]
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], 1).astype(float)


def statistics(matrix):
    """Bounded functions of the draws, whose means pin down the posterior.

    They are taken in units of the kept quartiles, so that heavy tails do not blur a comparison.
    """
    squashed = np.tanh(matrix)
    return np.concatenate([squashed, squashed**2, squashed[:, 1:] * squashed[:, :-1]], 1)
