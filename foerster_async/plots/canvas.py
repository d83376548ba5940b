"""Figures, and users' text made safe for them. matplotlib is imported on first use."""

import functools
import io
from typing import TYPE_CHECKING, Any

from foerster_async.errors import InvalidTypeError
from foerster_async.runtime.display import printable
from foerster_async.runtime.extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAIN, OTHER, TRUTH, FAINT = "C0", "C1", "C3", "0.45"
_LONGEST_TEXT = 40


def grid(
    figure: "Figure | None", rows: int, columns: int, panel: tuple[float, float], **sharing: Any
) -> tuple["Figure", Any]:
    """A figure, or the user's, and its (rows, columns) axes of about `panel` inches each."""
    if figure is None:
        size = 0.6 + columns * panel[0], 0.6 + rows * panel[1]
        figure = _shown_in_notebooks()(figsize=size, layout="constrained")
    elif not hasattr(figure, "subplots"):
        raise InvalidTypeError(f"figure must be a matplotlib Figure, not {type(figure).__name__}.")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)
    for one in axes.flat:
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes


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
