"""Reads off simulated trials what kind of number each one is: its atoms, bounds and scale."""

from collections.abc import Iterator, Sequence

import numpy as np

from foerster_async.model.distributions.conditional import (
    ATOMS_ONLY,
    COUNT,
    REAL,
    Bound,
    Conditional,
    Input,
)
from foerster_async.model.supports import Array, Finite, Support, limits

MOST_LEVELS, MOST_ATOMS = 12, 4
STANDS_OUT = 10
"""An atom among other values is so many times as common as they are."""
FEWEST_CROSSINGS = 20
"""An input is a bound if no trial passes its own, while so many pass that of another trial."""


def conditional_for(columns: Sequence[Array], values: Array, support: Support) -> Conditional:
    """`columns` are the inputs. The `values` of labels are their positions."""
    inputs = tuple(map(_input, columns))
    if isinstance(support, Finite):
        return Conditional(inputs, ATOMS_ONLY, tuple(map(float, range(len(support.values)))))
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= MOST_LEVELS and counts.min() >= STANDS_OUT:
        return Conditional(inputs, ATOMS_ONLY, tuple(distinct.tolist()))
    if (distinct % 1 == 0).all():
        bounds = (Bound(1, None, 0.0),) if distinct[0] >= 0 else ()
        return Conditional(inputs, COUNT, (), bounds, *_centre_and_scale(np.arcsinh(values)))
    usual = np.sort(counts)[::-1][min(MOST_ATOMS, len(counts) - 1)]
    atoms = distinct[counts >= STANDS_OUT * usual]
    rest = ~np.isin(values, atoms)
    columns, values = [column[rest] for column in columns], values[rest]
    found = (_bound(side, columns, values, support) for side in (1, -1))
    unscaled = Conditional(inputs, REAL, tuple(atoms.tolist()), tuple(filter(None, found)))
    centre, scale = _centre_and_scale(unscaled.unbounded(np, values, columns)[0])
    return unscaled._replace(centre=centre, scale=scale)


def _input(column: Array) -> Input:
    if len(levels := np.unique(column)) <= MOST_LEVELS:
        return Input(tuple(levels.tolist()))
    logged = bool(levels[0] > 0 and _skew(np.log(column)) < _skew(column))
    return Input((), *_centre_and_scale(np.log(column) if logged else column), logged)


def _skew(values: Array) -> float:
    low, middle, high = np.quantile(values, [0.01, 0.5, 0.99])
    return abs(high + low - 2 * middle) / (high - low) if high > low else 1.0


def _centre_and_scale(values: Array) -> tuple[float, float]:
    low, centre, high = np.quantile(values, [0.05, 0.5, 0.95]).tolist()
    return centre, (high - low) / 3.3 or float(values.std()) or 1.0


def _bound(side: int, columns: Sequence[Array], values: Array, support: Support) -> Bound | None:
    """The input that bounds the values most tightly, or else a constant that they crowd against."""

    def gaps(bound: Bound, inputs: Sequence[Array] = columns) -> Array:
        return side * (values - bound.at(np, inputs))

    others = [np.roll(column, len(column) // 2) for column in columns]

    def crossings(bound: Bound) -> int:
        return int(np.count_nonzero(gaps(bound, others) < 0))

    candidates = [
        Bound(side, column, exponential=exponential)
        for column in range(len(columns))
        for exponential in (False, True)
    ]
    holding = [bound for bound in candidates if gaps(bound).min() > 0]
    best = max(holding, key=crossings, default=None)
    if best is None or crossings(best) < FEWEST_CROSSINGS:
        constants = (bound for bound in _constants(side, values, support) if gaps(bound).min() > 0)
        best = next(constants, None)
    return best and best._replace(margin=float(gaps(best).min()) / 2)


def _constants(side: int, values: Array, support: Support) -> Iterator[Bound]:
    declared = np.unique(limits(support)[side < 0])
    if len(declared) == 1 and np.isfinite(declared[0]):
        yield Bound(side, None, float(declared[0]))
    if side > 0 and values.min() > 0 and _skew(np.log(values)) < _skew(values):
        yield Bound(side, None, 0.0)
