"""Each row's truth beside its draws, for the checks that treat them alike."""

from dataclasses import dataclass

import numpy as np

from foerster_async.checks.tested_model import TestedModel
from foerster_async.data.codec import Columns
from foerster_async.model.names import Name
from foerster_async.model.supports import Array


@dataclass(frozen=True)
class Points:
    """A chunk of rows. Each has its truth as the first point, and then its draws."""

    tested: TestedModel
    rows: slice
    truth: Columns
    draws: Columns
    observed: Array
    drawn: Array
    """(rows, slots), like `observed`."""

    def parameters(self) -> dict[Name, Array]:
        """The drawn elements of the targets, or else of all that is drawn."""
        names = [name for name in self.tested.problem.targets if name in self.draws]
        drawn = {name: self.tested.elements(self.drawn, name) for name in names or self.draws}
        return {name: mask for name, mask in drawn.items() if mask.any()}

    def column(self, name: Name, most: int | None = None) -> Array:
        """(rows, points, ...). An element that was not drawn has its true value at every point."""
        truth = self.truth[name][:, None]
        count = next(iter(self.draws.values()))[:, :most].shape[1]
        if name not in self.draws or not self.drawn[:, self.tested.slots.of[name]].any():
            return np.broadcast_to(truth, (len(truth), 1 + count, *truth.shape[2:]))
        drawn = self.tested.elements(self.drawn, name)[:, None]
        return np.concatenate([truth, np.where(drawn, self.draws[name][:, :most], truth)], 1)
