"""Some parameters' estimates beside their true values, for a picture."""

import itertools
from types import EllipsisType

import numpy as np

from foerster_async.checks.points import Points
from foerster_async.data.frames import element_label, json_ready
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Finite

MOST_ELEMENTS, MOST_ROWS = 8, 200
KEYS, QUANTILES = ("truth", "estimate", "low", "high"), (0.5, 0.1, 0.9)


class Recovery:
    """The posterior median and the central 80% interval, in the user's units."""

    def __init__(self) -> None:
        self._parts: dict[tuple[Name, tuple[int, ...]], list[Array]] = {}
        self._rows = 0

    def add(self, points: Points) -> None:
        if self._rows >= MOST_ROWS:
            return
        if not self._rows:
            self._parts = {place: [] for place in _first_elements(points)}
        self._rows += len(points.drawn)
        for (name, element), parts in self._parts.items():
            at: tuple[EllipsisType | int, ...] = (..., *element)
            drawn = points.tested.elements(points.drawn, name)[at]
            draws = points.draws[name][at][drawn].astype(float)
            estimates = np.quantile(draws, QUANTILES, 1).reshape(len(QUANTILES), -1)
            parts.append(np.vstack([points.truth[name][at][drawn], estimates]))

    def by_element(self) -> dict[str, dict[str, list[float]]]:
        return {
            element_label(*place): json_ready(
                dict(zip(KEYS, np.hstack(parts)[:, :MOST_ROWS], strict=True))
            )
            for place, parts in self._parts.items()
        }


def _first_elements(points: Points) -> list[tuple[Name, tuple[int, ...]]]:
    """Of the numeric parameters: the first of each, then the second of each, and so on."""
    by_name = [
        [(name, tuple(element)) for element in np.argwhere(drawn.any(0))[:MOST_ELEMENTS].tolist()]
        for name, drawn in points.parameters().items()
        if points.draws[name].dtype.kind in "iuf"
        and not isinstance(points.tested.problem.schema[name].support, Finite)
    ]
    in_turn = itertools.chain(*itertools.zip_longest(*by_name))
    return list(itertools.islice(filter(None, in_turn), MOST_ELEMENTS))
