"""`fa.checks.c2st`."""

from typing import Any

import numpy as np

from foerster_async.checks.columns import paired
from foerster_async.errors import InvalidValueError
from foerster_async.model.supports import Array
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.extras import require
from foerster_async.runtime.seeds import Stream, generator, resolve_seed

FEWEST_DRAWS = 50
"""The trees need 20 draws in a leaf, so fewer would always give 0.5."""
RARE = 0.01


def c2st(a: Any, b: Any, *, folds: int = 5, seed: int | None = 0) -> float:
    """A classifier's accuracy at telling two samples apart: 0.5 is alike, 1 is disjoint.

    Each is an array with the draws first, a mapping of columns, a DataFrame, a `Bank` or a
    `Posterior`; the larger is thinned to the size of the smaller. The classifier is scikit-learn's
    boosted trees, cross-validated over `folds`, on the coordinates standardised by the reference
    `b` together with their projections on its principal axes. It needs the `checks` extra.

    This takes seconds and is a plain function: in a service, call it through
    `anyio.to_thread.run_sync`.
    """
    folds = whole_number("folds", folds, low=2, high=FEWEST_DRAWS)
    rng = generator(resolve_seed(seed), Stream.CHECKS)
    samples = paired(a, b, ("a", "b"))
    count = min(len(samples.first), len(samples.second))
    if count < FEWEST_DRAWS:
        raise InvalidValueError(
            f"c2st needs at least {FEWEST_DRAWS} draws in each sample, draws first; got {count}."
        )
    trees = require("sklearn.ensemble", "checks").HistGradientBoostingClassifier
    first, second = (
        sample[np.sort(rng.choice(len(sample), count, replace=False))]
        for sample in (samples.first, samples.second)
    )
    points, side = np.concatenate([first, second]), np.repeat([0, 1], count)
    features, fold = _features(points, second), _folds(points, folds, rng)
    right = 0
    # Threads gain little at this size, and stall for long on a busy machine.
    with require("threadpoolctl", "checks").threadpool_limits(1, "openmp"):
        for held in (fold == number for number in np.unique(fold)):
            classifier = trees(random_state=int(rng.integers(2**31)))
            classifier.fit(features[~held], side[~held])
            right += int(np.sum(classifier.predict(features[held]) == side[held]))
    return float(right / len(side))


def _features(points: Array, reference: Array) -> Array:
    centre = reference.mean(0)
    size = np.abs(reference - centre).max(0)
    size = np.where(size > 0, size, 1)  # first, so that no square overflows or underflows
    spread = ((reference - centre) / size).std(0)
    scale = size * np.where(spread > 0, spread, 1)
    axes = np.linalg.svd((reference - centre) / scale, full_matrices=False).Vh
    standard = (points - centre) / scale
    return np.hstack([standard, standard @ axes.T])


def _folds(points: Array, folds: int, rng: np.random.Generator) -> Array:
    """Copies of a continuous draw share a fold, or the trees would score by remembering them."""
    fold = np.tile(rng.permutation(len(points) // 2) % folds, 2)
    if (points == np.round(points)).all():
        return fold
    _, first, which, copies = np.unique(points, True, True, True, axis=0)
    which = which.ravel()
    return np.where(copies[which] <= max(RARE * len(points), 2), fold[first[which]], fold)
