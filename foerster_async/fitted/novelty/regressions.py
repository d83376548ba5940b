"""Linear regressions of one slot on others. They notice a broken correlation, or a wrong sum.

All the regressions are stored end to end: `members` has their slots, `weights` the coefficients of
their residuals, and `starts` the position at which each begins.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from foerster_async.fitted.novelty import CHUNK_VALUES, FALSE_ALARMS, FEW_SLOTS
from foerster_async.model.supports import Array

MOST_REGRESSORS = 64
_MOST_UNEXPLAINED = 0.8
"""A regression that leaves more than this fraction of the variance is not kept."""

Members = tuple[int, ...]


def residuals(columns: Array, members: Array, weights: Array, starts: Array) -> Array:
    """(regressions, rows): weighted sums of consecutive runs of `members`."""
    return np.add.reduceat(columns[members] * weights[:, None], starts)


def candidates(related: Sequence[Sequence[int]], variable: Array) -> list[Members]:
    """Sets of slots, smallest first, in which the last is regressed on the others."""
    sets: set[Members] = set()
    for slot, others in enumerate(related):
        choices = [[other] for other in others] + [others[:size] for size in (2, 4, 8)]
        if slot < MOST_REGRESSORS:
            choices += [
                list(range(slot)),
                np.flatnonzero(variable[:slot] == variable[slot]).tolist(),
            ]
        if len(related) <= FEW_SLOTS:
            choices += map(list, itertools.combinations(range(slot), 2))
        sets.update((*sorted(choice), slot) for choice in choices if choice)
    return sorted(sets, key=lambda members: (len(members), members))


def fit(columns: Array, sets: Sequence[Members]) -> tuple[Array, Array, Array, Array]:
    """Members, weights, starts and centres. A residual more than 1 from its centre is unusual."""
    half = columns.shape[1] // 2
    mean = columns[:, :half].mean(1)
    centred = columns - mean[:, None]
    kept: list[Array] = []
    slopes: list[Array] = []
    worst = np.zeros(columns.shape[1] - half)
    for size, group in itertools.groupby(sets, len):
        alike = np.array(list(group)) if size <= half // 4 else np.zeros((0, size), int)
        step = max(CHUNK_VALUES // (size * columns.shape[1]), 1)
        for members in (alike[start : start + step] for start in range(0, len(alike), step)):
            useful, weights, errors = _regress(centred[members], half)
            kept += list(members[useful])
            slopes += list(weights)
            worst = np.maximum(worst, errors.max(0, initial=0))
    # The largest of few rows says little about the next, so the margin grows as they get fewer.
    limit = max(np.sort(worst)[-1 - int(FALSE_ALARMS * len(worst))], 1) * (1.15 + 30 / half)
    flat = np.concatenate([np.zeros(0, int), *kept]).astype(np.int32)
    weights = (np.concatenate([np.zeros(0), *slopes]) / limit).astype(np.float32)
    starts = np.cumsum([0, *map(len, kept)], dtype=np.int32)[:-1]
    return flat, weights, starts, residuals(mean[:, None], flat, weights, starts)[:, 0]


def _regress(values: Array, half: int) -> tuple[Array, Array, Array]:
    """Fit on the first `half` of the rows of `values`, which is (sets, members, rows).

    It gives a mask of the sets worth keeping, their weights, and their absolute residuals on the
    other rows. The last two are in units of a high quantile of the residuals that were fitted.
    """
    first = values[..., :half].astype(float)
    moments = first @ first.swapaxes(1, 2) / half
    among = moments[:, :-1, :-1] + 1e-9 * np.eye(values.shape[1] - 1)
    weights = np.c_[-np.linalg.solve(among, moments[:, :-1, -1:])[..., 0], np.ones(len(values))]
    variance = np.einsum("si,sij,sj->s", weights, moments, weights)
    useful = variance < _MOST_UNEXPLAINED * moments[:, -1, -1]
    errors = np.abs(weights[useful, None].astype(values.dtype) @ values[useful])[:, 0]
    rank = half - 1 - math.floor(FALSE_ALARMS * half)
    large = np.partition(errors[:, :half], rank, 1)[:, rank]
    # No less than a normal distribution would give.
    large = np.maximum(large, 3.3 * np.sqrt(np.maximum(variance[useful], 1e-8)))[:, None]
    return useful, weights[useful] / large, errors[:, half:] / large
