"""`fa.plots.band`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.inference.posterior import Posterior
from foerster_async.model.names import Name, as_name, label
from foerster_async.model.supports import Array
from foerster_async.parsing.containers import is_gap
from foerster_async.plots import columns
from foerster_async.plots.canvas import MAIN, grid, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LEVELS = (0.5, 0.9)


def band(
    draws: Any,
    name: Name,
    *,
    x: Any = None,
    observed: Any = None,
    levels: Sequence[float] = LEVELS,
    figure: "Figure | None" = None,
) -> "Figure":
    """The median and central intervals of a series: an array-valued site, or a stem.

    `draws` is a posterior, a prediction, a world or anything else that `pairs` takes. `x` places
    the elements, and `observed` are values to draw as points, with None for gaps. A posterior
    draws its own, where the band is a point.
    """
    found = _elements_of(draws, name)
    series = np.stack([columns.numbers(column) for column in found.values()], 1)
    length = series.shape[1]
    if not len(levels) or not all(0 < level < 1 for level in levels):
        raise InvalidValueError(f"levels must lie between 0 and 1, such as (0.5, 0.9): {levels!r}.")
    x, observed = _for_each(found, name, x, "x"), _for_each(found, name, observed, "observed")
    x = np.arange(length) if x is None else np.asarray(x)
    order = np.argsort(x, kind="stable") if x.dtype.kind in "iufM" else np.arange(length)
    figure, ((axes,),) = grid(figure, 1, 1, (6, 3.2))
    draw_band(axes, x[order], series[:, order], levels, MAIN)
    if observed is None and isinstance(draws, Posterior) and len(series) > 1:
        observed = np.where((series == series[0]).all(0), series[0], np.nan)
    points = np.array([np.nan if is_gap(v) else v for v in (() if observed is None else observed)])
    if np.isfinite(points).any():
        axes.plot(x[order], points[order], "ko", markersize=4, label="observed")
    if x.dtype.kind == "M":
        axes.tick_params("x", labelrotation=30)
    axes.set_ylabel(plain(label(as_name(name))))
    axes.legend(frameon=False)
    return figure


def _for_each(found: dict[str, Array], name: Name, given: Any, what: str) -> Any:
    if given is None:
        return None
    values = columns.in_order(found, name, given) if np.iterable(given) else given
    if np.shape(values) != (len(found),):
        raise InvalidValueError(
            f"{name!r} has {len(found)} elements, and {what} has the shape {np.shape(values)}. "
            "Give one value for each."
        )
    return values


def _elements_of(draws: Any, name: Name) -> dict[str, Array]:
    found = columns.chosen(columns.elements(draws), [name])
    if len(found) < 2 or any(column.dtype.kind not in "biuf" for column in found.values()):
        raise InvalidValueError(
            f"A band needs a series of numbers, which {name!r} is not. Use fa.plots.pairs."
        )
    return found


def draw_band(axes: Any, x: Array, series: Array, levels: Sequence[float], colour: str) -> None:
    quantile = np.nanquantile if np.isnan(series).any() else np.quantile
    for rank, level in enumerate(sorted(levels, reverse=True)):
        low, high = quantile(series, [(1 - level) / 2, (1 + level) / 2], 0)
        alpha = min(0.18 + 0.12 * rank, 0.6)
        axes.fill_between(x, low, high, color=colour, alpha=alpha, lw=0, label=f"{level:.0%}")
    axes.plot(x, quantile(series, 0.5, 0), color=colour, label="median")
