"""Whether simulations match the observations, and whether the source presses against a bound."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from foerster_async.checks.two_samples import quick_c2st
from foerster_async.compiler.problem import Problem
from foerster_async.data.codec import Codec, Columns
from foerster_async.data.tables import Table
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Interval, Positive, Simplex, limits
from foerster_async.source import flows, population

FEWEST_COMPARED = 8
TOLERATED = 0.55
"""A C2ST up to this never counts as a mismatch."""
CLOSE, PILED = 0.025, 0.15
"""`CLOSE` is a fraction of the support's width. More than `PILED` of a source there is suspect."""
SMEARED = 0.7
"""The sd of the log distance to a bound is 1 where the density is flat, and less if it fades."""


def c2st(problem: Problem, table: Table, rows: Columns, rng: np.random.Generator) -> float | None:
    """The held-out accuracy of nearest neighbours or a quadratic discriminant, whichever is better.

    The simulated rows get the gaps of observations chosen at random.
    """
    count = min(table.rows, population.length(rows))
    if count < FEWEST_COMPARED:
        return None
    real, rows = population.some(table, count, rng), population.pick(rows, slice(count))
    both = population.join(population.completed(real, rows), rows)
    codec = Codec.fit(problem, both, rng)
    gaps = population.take(table, rng.integers(table.rows, size=count))
    observed = np.concatenate([codec.slots.mask(each.present, count) for each in (real, gaps)])
    values, classes = codec.encode(both, 2 * count), codec.layout.classes
    shown = observed.any(0) & ~flows.target_slots(codec)
    columns = [(values * observed)[:, shown & (classes == 0)]]
    for slot in np.flatnonzero(shown & (classes > 0)):
        columns.append(2.0 * observed[:, [slot]] * (values[:, [slot]] == np.arange(classes[slot])))
    points = np.hstack(columns)
    return quick_c2st(points, rng) if points.shape[1] else None


def standard_error(compared: int) -> float:
    """Of a C2ST near one half, with this many rows on each side."""
    return 0.5 / math.sqrt(2 * compared)


def mismatched(accuracy: float | None, compared: int) -> bool:
    return accuracy is not None and accuracy > max(TOLERATED, 0.5 + 4 * standard_error(compared))


def margins(problem: Problem, initial: Columns) -> dict[Name, Array]:
    """For each bounded target, the distance that counts as close to a bound.

    It is a fraction of the width of its support or, if that is infinite, of its initial distance.
    """
    found = {}
    for name, low, high in _bounded(problem):
        started = np.median(np.minimum(initial[name] - low, high - initial[name]), 0)
        width = np.where(np.isfinite(high - low), high - low, started)
        found[name] = np.asarray(CLOSE * np.where(np.isfinite(width), width, 0))
    return found


def boundary_warnings(
    problem: Problem, draws: Columns, close: Mapping[Name, Array], mismatch: bool
) -> Iterator[str]:
    """A warning for each bound at which the source piles up.

    Lying near a bound is fine if the density fades towards it and the simulations match the data.
    """
    for name, low, high in _bounded(problem):
        for side, bound in ("lower", low), ("upper", high):
            distance = np.abs(draws[name] - bound)
            near = distance < close[name]
            logs = np.ma.masked_array(np.log(np.clip(distance, 1e-300, 1e300)), ~near)
            touches = (np.ma.filled(logs.std(0), 0) > SMEARED) | (logs.data < -30).any(0)
            fraction = np.where(touches | mismatch, near.mean(0), 0)
            if fraction.max() > PILED:
                element = np.unravel_index(fraction.argmax(), fraction.shape)
                place = f" (element {list(map(int, element))})" if element else ""
                yield (
                    f"The source of {name!r}{place} piles up at its {side} bound, "
                    f"{np.broadcast_to(bound, fraction.shape)[element]:g}: {fraction.max():.0%} of "
                    "it is close by. If values beyond it make sense, widen the support in the "
                    "task's schema=."
                )


def _bounded(problem: Problem) -> Iterator[tuple[Name, Array, Array]]:
    for name in problem.targets:
        if isinstance(support := problem.schema[name].support, Interval | Positive | Simplex):
            low, high = limits(support)
            yield name, np.asarray(low), np.asarray(high)
