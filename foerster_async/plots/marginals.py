"""One element's axis: its bins, and histograms on them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.plots.canvas import plain
from foerster_async.plots.columns import is_numeric, numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BINS, _TAIL = 40, 0.002
_MOST_TICKS = 20


class Scale:
    """Bins that suit all of `columns`. Labels are placed at 0, 1, 2 and so on."""

    def __init__(self, columns: Sequence[Array]) -> None:
        self.labels: list[str] = []
        if not all(map(is_numeric, columns)):
            self.labels = sorted({str(value) for column in columns for value in column.tolist()})
        finite = [x[np.isfinite(x)] for x in map(self.place, columns)]
        finite = [x for x in finite if len(x)] or [np.zeros(1)]
        ends = np.array([np.quantile(x, [_TAIL, 1 - _TAIL], method="nearest") for x in finite])
        low, high = (0, len(self.labels) - 1) if self.labels else (ends.min(), ends.max())
        self.discrete = high - low < 1e9 and all((x == np.rint(x)).all() for x in finite)
        if self.discrete:
            step = np.ceil((high - low + 1) / _BINS)
            self.edges = low - 0.5 + step * np.arange(np.ceil((high - low + 1) / step) + 1)
        else:
            margin = 0.04 * (high - low) or 0.05 * abs(low) or 0.5
            self.edges = np.linspace(low - margin, high + margin, _BINS + 1)

    def place(self, column: Array) -> Array:
        if not self.labels:
            return numbers(column)
        places = {text: place for place, text in enumerate(self.labels)}
        return np.array([places[str(value)] for value in column.tolist()], float)

    def histogram(
        self, axes: "Axes", column: Array, colour: str, filled: bool, **style: Any
    ) -> None:
        counts, _ = np.histogram(self.place(column), self.edges)
        alpha = 0.45 if filled else 1
        shares = counts / len(column)
        axes.stairs(
            shares, self.edges, fill=filled, color=colour, alpha=alpha, linewidth=1.3, **style
        )
        axes.set_yticks([])
        axes.spines["left"].set_visible(False)

    def mark(self, axes: "Axes", side: Literal["x", "y"]) -> None:
        """Set the range and the ticks of the "x" or the "y" axis."""
        axes.set(**{f"{side}lim": self.edges[[0, -1]]})
        axis = getattr(axes, f"{side}axis")
        if 0 < len(self.labels) <= _MOST_TICKS:
            axis.set_ticks(range(len(self.labels)), list(map(plain, self.labels)))
        else:
            axes.locator_params(side, nbins=4, integer=self.discrete)
