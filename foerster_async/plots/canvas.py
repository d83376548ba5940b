"""Figures, and users' text made safe for them. matplotlib is imported on first use."""

import functools
import io
import math
from typing import TYPE_CHECKING, Any, Literal

from foerster_async.errors import InvalidTypeError
from foerster_async.runtime.display import printable
from foerster_async.runtime.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Sharing = Literal["row"] | bool
MAIN, OTHER, TRUTH, FAINT = "C0", "C1", "C3", "0.45"
_LONGEST_TEXT, _ACROSS = 40, 4


def grid(
    figure: "Figure | None",
    rows: int,
    columns: int,
    panel: tuple[float, float],
    sharey: Sharing = False,
) -> tuple["Figure", Any]:
    """A figure, or the user's, and its (rows, columns) axes of about `panel` inches each."""
    if figure is None:
        size = 0.6 + columns * panel[0], 0.6 + rows * panel[1]
        figure = _shown_in_notebooks()(figsize=size, layout="constrained")
    elif not hasattr(figure, "subplots"):
        raise InvalidTypeError(f"figure must be a matplotlib Figure, not {type(figure).__name__}.")
    axes = figure.subplots(rows, columns, squeeze=False, sharey=sharey)
    for one in axes.flat:
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes


def panels(
    figure: "Figure | None", count: int, panel: tuple[float, float], sharey: bool = False
) -> tuple["Figure", list["Axes"]]:
    """As `grid`, with `count` axes in rows of four."""
    figure, axes = grid(figure, math.ceil(count / _ACROSS), min(count, _ACROSS), panel, sharey)
    for spare in axes.flat[count:]:
        spare.remove()
    return figure, list(axes.flat[:count])


def plain(text: object) -> str:
    """Short text that matplotlib will not read as mathematics."""
    shown = printable(str(text))
    shown = shown if len(shown) <= _LONGEST_TEXT else shown[: _LONGEST_TEXT - 1] + "…"
    return shown.replace("$", r"\$")


@functools.cache
def _shown_in_notebooks() -> Any:
    """A notebook shows a plain `Figure` only once pyplot has been used."""

    def as_png(figure: "Figure") -> bytes:
        figure.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()

    base = require("matplotlib.figure", "plots").Figure
    return type("Figure", (base,), {"_repr_png_": as_png})
