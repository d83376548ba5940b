"""The network's draws as rough starting points for the samplers."""

from collections.abc import Sequence

import numpy as np

from foerster_async.fitted.model import Fitted
from foerster_async.inference.query import Query
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job

FEW = 64


class Guesses:
    """For a chunk of observations. Every row asks for a few, so those are drawn for all at once."""

    def __init__(self, fitted: Fitted, query: Query, job: Job) -> None:
        self._fitted = fitted
        self._query = query
        self._job = job
        self._few: dict[tuple[int | Name, ...], dict[Name, Array]] = {}

    def of(
        self, row: int, names: Sequence[Name], count: int, rng: np.random.Generator
    ) -> dict[Name, Array]:
        """Draws of just these variables, unchecked. Their observed elements are void."""
        if count > FEW:
            drawn, row = self._draw(slice(row, row + 1), names, count, rng), 0
        elif not (drawn := self._few.get((count, *names), {})):
            drawn = self._few[count, *names] = self._draw(slice(None), names, count, rng)
        return {name: column[row] for name, column in drawn.items()}

    def _draw(
        self, rows: slice, names: Sequence[Name], count: int, rng: np.random.Generator
    ) -> dict[Name, Array]:
        fitted, query = self._fitted, self._query
        wanted = query.wanted[rows] & fitted.codec.slots.mask_of(names)
        arguments = fitted.parameters, query.values[rows], query.observed[rows], wanted
        slots = fitted.network.draw(*arguments, count, [rng] * len(wanted), self._job.check)
        with np.errstate(all="ignore"):
            slots = np.where(wanted[:, None] & np.isfinite(slots), slots, 0)
            return {name: fitted.codec.decode(slots, name) for name in names}
