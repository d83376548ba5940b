"""The prior as data: the map from standard normal coordinates to the parameters' real values.

A saved model cannot run its simulator, so it keeps this copy. A parameter that follows from one
coordinate, as an independent one does, is read from a table. Any other is a location plus a scale
times a standardised value, each regressed on what the parameter depends on. In most hierarchies
the location and the log scale are linear in that, and the copy is then exact.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from foerster_async.estimators.regression import Regression
from foerster_async.estimators.scaling import Whitening
from foerster_async.model.supports import Array

GRID = np.linspace(-8, 8, 2049)
Push = Callable[[Array], Array]
"""The true map, from rows of coordinates to rows of real values. Each is drawn after its causes."""


@dataclass(frozen=True, eq=False)
class Tables:
    depends: Array
    """(parameters, coordinates): whether the one changes with the other."""
    values: Array
    """(parameters, grid): each as all the coordinates run through the grid together."""

    @classmethod
    def of(cls, push: Push, size: int, rng: np.random.Generator) -> Self:
        points, others = 1.5 * rng.standard_normal((2, 128, size))
        before = push(points)
        changed = (push(np.where(np.arange(size) == k, others, points)) for k in range(size))
        depends = np.column_stack([(np.abs(after - before) > 0).any(0) for after in changed])
        return cls(depends, np.nan_to_num(push(np.repeat(GRID[:, None], size, 1)).T))


@dataclass(frozen=True, eq=False)
class Conditional:
    """One parameter, given other parameters and some coordinates."""

    column: int
    parents: Array
    coordinates: Array
    whitening: Whitening
    regression: Regression
    """Of its location, its log scale and its standardised value."""

    @classmethod
    def fit(cls, column: int, depends: Array, push: Push, points: Array, values: Array) -> Self:
        own = int(np.flatnonzero(depends[column])[-1])
        behind = depends[column] & (np.arange(depends.shape[1]) != own)
        parents = np.flatnonzero(depends.any(1) & (depends <= behind).all(1))
        coordinates = np.r_[np.flatnonzero(behind > depends[parents].any(0)), own]
        at = np.arange(depends.shape[1]) == own
        low, location, high = (push(np.where(at, z, points))[:, column] for z in (-1, 0, 1))
        scale = np.abs(high - low) / 2
        if len(np.unique(values[:, column])) < len(values) / 2 or not np.all(scale > 0):
            location, scale = np.zeros(len(points)), np.ones(len(points))  # as for a count
        outputs = np.column_stack([location, np.log(scale), (values[:, column] - location) / scale])
        inputs, weights = (
            np.hstack([values[:, parents], points[:, coordinates]]),
            np.ones(len(points)),
        )
        whitening = Whitening.fit(inputs, weights, compressed=False)
        regression = Regression.fit(whitening(inputs), outputs, weights)
        return cls(column, parents, coordinates, whitening, regression)

    def parts(self, points: Array, values: Array) -> tuple[Array, Array]:
        """Its value and its scale."""
        inputs = np.hstack([values[:, self.parents], points[:, self.coordinates]])
        location, log_scale, standard = self.regression.predict(self.whitening(inputs))[0].T
        scale = np.exp(np.minimum(log_scale, 300))
        return location + scale * standard, scale


@dataclass(frozen=True, eq=False)
class PriorMap:
    tables: Tables
    conditionals: tuple[Conditional, ...]
    """Each comes after those of its parents."""

    @classmethod
    def fit(cls, tables: Tables, push: Push, points: Array) -> Self:
        """It is accurate among the `points`."""
        counts, values = tables.depends.sum(1), push(points)
        rows = np.isfinite(values).all(1)
        columns = [column for column in np.argsort(counts).tolist() if counts[column] > 1]
        known = tables.depends, push, points[rows], values[rows]
        return cls(tables, tuple(Conditional.fit(column, *known) for column in columns))

    def __call__(self, points: Array) -> Array:
        sources = self.tables.depends.argmax(1)
        pairs = zip(sources, self.tables.values, strict=True)
        values = np.column_stack([np.interp(points[:, k], GRID, table) for k, table in pairs])
        for each in self.conditionals:
            values[:, each.column] = each.parts(points, values)[0]
        return values

    def error(self, push: Push, points: Array) -> float:
        """The largest median error of a parameter at these points, in units of its own scale."""
        values, errors = push(points), [0.0]
        for each in self.conditionals:
            found, scale = each.parts(points, values)
            errors.append(float(np.nanmedian(np.abs(found - values[:, each.column]) / scale)))
        return max(errors)
