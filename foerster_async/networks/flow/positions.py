"""The logits of a target whose labels may be places in a series, such as the year of a change.

A summary is too narrow to hold a different logit for each of a hundred labels. But the log
likelihood of such a label is a sum over the series, so here each step adds to each logit directly.
The summary only says how a step is scored, since that depends on the other parameters.
"""

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.arrays import Tensor, namespace, present
from foerster_async.networks.contract import Parameters
from foerster_async.networks.flow.layers import Linear, Scope
from foerster_async.networks.flow.levels import Level, OneHot

_FEWEST_LABELS, _MOST_PAIRS = 16, 2**18
_CORRECTION_RATE = 0.1
"""Slows the learning of the sums' many weights, whose noise would otherwise blur the logits."""


class PositionLogits:
    """For the targets of `root` that have many labels, from one series of fixed length."""

    def __init__(self, scope: Scope, root: Level, series: Level, summary: int) -> None:
        self._one_hot, self._steps = OneHot(series.classes[series.targets :]), series.plate.length
        slots, labels = _many_labels(root), int(root.classes[: root.drawable].max())
        self._slot_selector = np.arange(root.drawable)[:, None] == slots
        self._scoring = Linear(scope / "scoring", summary, 3 * self._one_hot.size, gain=0.02)
        self._sums = Linear(scope / "sums", self._steps, labels * len(slots), gain=0, bias=False)
        # The sums start as running totals, with a target's labels spread evenly along the series.
        places = (np.arange(labels)[:, None] + 1) * self._steps / root.classes[slots]
        self._running = (np.arange(self._steps) + 0.5 < places.reshape(-1, 1)) - 0.5

    @staticmethod
    def suits(root: Level, series: Level) -> bool:
        labels = len(_many_labels(root)) * root.classes[: root.drawable].max(initial=0)
        observed = len(series.role) > series.targets and not series.plate.image_width
        return series.positional and observed and 0 < labels * series.plate.length <= _MOST_PAIRS

    def __call__(self, parameters: Parameters, summary: Tensor, blocks: Tensor) -> Tensor:
        """(ensemble, labels, drawable slots, rows) from the series' `Blocks.values`."""
        xp, (ensemble, _, rows) = namespace(summary), summary.shape
        x = self._one_hot(blocks[None, : len(self._one_hot.first) - 1])
        x = x.reshape(*x.shape[:3], rows, -1).transpose(0, 1, 4, 2, 3)
        x, seen = present(x.reshape(*x.shape[:2], -1, rows)[:, :, : self._steps])
        constant, linear, square = xp.split(self._scoring(parameters, summary)[:, :, None], 3, 1)
        scores = (constant * seen + (linear + 0.5 * square * x) * x).sum(1)
        sums = self._running.astype(x.dtype) @ scores + _CORRECTION_RATE * self._sums(
            parameters, scores
        )
        return self._slot_selector.astype(x.dtype) @ sums.reshape(
            ensemble, -1, self._slot_selector.shape[1], rows
        )


def _many_labels(root: Level) -> Array:
    return np.flatnonzero(root.classes[: root.targets] >= _FEWEST_LABELS)
