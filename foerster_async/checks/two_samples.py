"""The classifier two-sample test: `fa.checks.c2st`, and a quick form that needs no extra."""

from collections.abc import Callable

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
"""A point that makes up more of the samples than this share is an atom, and no copied draw."""
NEIGHBOURS, MOST_AXES, QUICK_FOLDS = 15, 48, 8

Classifier = Callable[[Array, Array, Array], Array]
"""From known points, their sides and new points, to a guess at the side of each new one."""


def c2st(a: object, b: object, *, folds: int = 5, seed: int | None = 0) -> float:
    """A classifier's accuracy at telling two samples apart: 0.5 is alike, 1 is disjoint.

    The classifier is scikit-learn's boosted trees, so it needs the `checks` extra. This takes
    seconds and is a plain function: in a service, call it through `anyio.to_thread.run_sync`.

    Args:
        a: An array with the draws first, a mapping of columns, a DataFrame, a `Bank` or a
            `Posterior`. The larger sample is thinned to the size of the smaller.
        b: The reference, in any of those forms. The classifier sees the coordinates standardised
            by it, and their projections on its principal axes.
        folds: Of the cross-validation.
        seed: Fixes the thinning, the folds and the trees.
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
    points = np.concatenate([first, second])

    def by_trees(known: Array, sides: Array, new: Array) -> Array:
        return trees(random_state=int(rng.integers(2**31))).fit(known, sides).predict(new)

    # Threads gain little at this size, and stall for long on a busy machine.
    with require("threadpoolctl", "checks").threadpool_limits(1, "openmp"):
        return _accuracy(by_trees, _features(points, second), _folds(points, folds, rng))


def quick_c2st(points: Array, rng: np.random.Generator) -> float:
    """By nearest neighbours or a quadratic discriminant, whichever does better, in milliseconds.

    `points` are standardised, and their two halves are the two samples.
    """
    points = points - points.mean(0)
    if points.shape[1] > MOST_AXES:
        points = points @ np.linalg.svd(points, full_matrices=False).Vh[:MOST_AXES].T
    points += 1e-2 * rng.standard_normal(points.shape)  # or ties would be broken by row order
    fold = _folds(points, QUICK_FOLDS, rng)
    return max(_accuracy(each, points, fold) for each in (_by_neighbours, _by_discriminant))


def _accuracy(classify: Classifier, points: Array, fold: Array) -> float:
    """Each fold is guessed from the others. The second half of the points is the other side."""
    sides, right = np.arange(len(points)) >= len(points) // 2, 0
    for held in (fold == number for number in np.unique(fold)):
        guesses = classify(points[~held], sides[~held], points[held])
        right += int(np.count_nonzero(guesses == sides[held]))
    return right / len(points)


def _by_neighbours(known: Array, sides: Array, new: Array) -> Array:
    known, new = known.astype(np.float32), new.astype(np.float32)
    distances = (known**2).sum(1) - 2 * new @ known.T
    count = min(NEIGHBOURS, len(known) // 8 * 2 + 1)
    return sides[np.argpartition(distances, count, 1)[:, :count]].mean(1) > 0.5


def _by_discriminant(known: Array, sides: Array, new: Array) -> Array:
    costs = []
    for own in known[~sides], known[sides]:
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(own.T)))
        variances = variances + 1e-4 + 0.1 * (len(variances) / len(own)) ** 2
        scores = (new - own.mean(0)) @ axes
        costs.append((scores**2 / variances).sum(1) + np.log(variances).sum())
    return costs[1] < costs[0]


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
