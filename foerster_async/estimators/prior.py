"""The prior as data: the map from standard normal coordinates to the parameters' real values.

A saved model cannot run its simulator, so it keeps this copy. A parameter that follows from one
coordinate, as an independent one does, is read from a table. The others are regressed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from foerster_async.estimators.regression import Regression
from foerster_async.estimators.scaling import Whitening
from foerster_async.model.supports import Array

GRID = np.linspace(-8, 8, 2049)


@dataclass(frozen=True, eq=False)
class Tables:
    sources: Array
    """For each parameter, the coordinate that it follows from, or -1 if there are several."""
    values: Array
    """(parameters, grid)"""

    @classmethod
    def of(cls, push: Callable[[Array], Array], size: int, rng: np.random.Generator) -> Self:
        """`push` is the true map, for points of `size` coordinates."""
        values = push(np.repeat(GRID[:, None], size, 1)).T
        nodes = np.searchsorted(GRID, 1.5 * rng.standard_normal((256, size))).clip(0, len(GRID) - 1)
        truth = push(GRID[nodes]).T
        agrees = np.isclose(values[:, nodes], truth[..., None], 1e-9, 0, equal_nan=True).all(1)
        return cls(np.where(agrees.any(1), agrees.argmax(1), -1), np.nan_to_num(values))


@dataclass(frozen=True, eq=False)
class PriorMap:
    tables: Tables
    whitening: Whitening | None = None
    regression: Regression | None = None

    @classmethod
    def fit(cls, tables: Tables, points: Array, values: Array) -> Self:
        """It is accurate among the `points`, whose true `values` are given."""
        rows, regressed = np.isfinite(values).all(1), tables.sources < 0
        if not regressed.any():
            return cls(tables)
        weights = np.ones(rows.sum())
        whitening = Whitening.fit(points[rows], weights)
        regression = Regression.fit(whitening(points[rows]), values[rows][:, regressed], weights)
        return cls(tables, whitening, regression)

    def __call__(self, points: Array) -> Array:
        sources = self.tables.sources
        values = np.empty((len(points), len(sources)))
        for column in np.flatnonzero(sources >= 0):
            table = self.tables.values[column]
            values[:, column] = np.interp(points[:, sources[column]], GRID, table)
        if self.whitening and self.regression:
            values[:, sources < 0] = self.regression.predict(self.whitening(points))[0]
        return values
