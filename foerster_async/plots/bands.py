"""`fa.plots.band`."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.inference.posterior import Posterior
from foerster_async.model.names import Name, as_name, label
from foerster_async.model.supports import Array, Circular
from foerster_async.parsing.containers import is_gap
from foerster_async.plots import columns
from foerster_async.plots.canvas import MAIN, panels, plain
from foerster_async.plots.curves import Curve, Curves, is_name, site_named

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LEVELS = (0.5, 0.9)
MOST_GROUPS = 24


def band(
    draws: object,
    name: Name,
    *,
    x: Any = None,
    observed: object = None,
    groups: Sequence[Any] | None = None,
    levels: Sequence[float] = LEVELS,
    figure: "Figure | None" = None,
) -> "Figure":
    """The median and central intervals of a series, with a panel for each group.

    Args:
        draws: A posterior, a prediction, a world or anything else that `pairs` takes.
        name: An array, a stem, or a site in a `repeat` or a `scan`.
        x: Places the elements: a value for each, or the name of a site such as `"time"`. By default
            a plate's members are placed by their labels.
        observed: Values to draw as points, with None for gaps. For a site in a plate it may be the
            name of an observed site, or a posterior. By default it is what was observed of `name`.
        groups: The labels of the outermost groups to show. At most 24 panels are drawn.
        levels: The probability that each band holds.
        figure: A matplotlib figure to draw in.
    """
    if not len(levels) or not all(0 < level < 1 for level in levels):
        raise InvalidValueError(f"levels must lie between 0 and 1, such as (0.5, 0.9): {levels!r}.")
    found = _curves(draws, as_name(name), x, observed, groups)
    size = (6, 3.2) if len(found) == 1 else (2.6, 2)
    figure, shown = panels(figure, min(len(found), MOST_GROUPS), size, sharey=True)
    angles = label(as_name(name)) in columns.angles(draws)
    for curve, axes in zip(found, shown, strict=False):
        _draw_curve(axes, curve, levels, angles)
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel(plain(label(as_name(name))))
    if is_name(x):
        figure.supxlabel(plain(label(x)), fontsize=10)
    if len(found) > MOST_GROUPS:
        figure.suptitle(f"The first {MOST_GROUPS} groups. Choose others with groups=.", fontsize=10)
    shown[0].legend(frameon=False, fontsize=None if len(found) == 1 else 7)
    return figure


def _curves(draws: object, name: Name, x: Any, observed: Any, groups: Any) -> list[Curve]:
    if columns.has_members(draws):
        members = draws.members
        site = members.problem.names.find(name) or name
        if members.plates_of(site) and site in draws.columns:
            _require_numbers(name, [draws.columns[site]])
            curves = Curves(draws, site)
            # A pandas series is matched by its labels, as it is for any other single series.
            if not (curves.single and any(hasattr(v, "to_numpy") for v in (x, observed))):
                return list(itertools.islice(curves.each(x, observed, groups), MOST_GROUPS + 1))
        elif is_name(x):
            x = np.asarray(draws.columns[site_named(members, x)][0])
    if groups is not None:
        raise InvalidValueError(f"{name!r} is a single series, so it takes no groups=.")
    return [_single_curve(draws, name, x, observed)]


def _single_curve(draws: object, name: Name, x: object, observed: object) -> Curve:
    found = columns.chosen(columns.elements(draws), [name])
    _require_numbers(name, list(found.values()) if len(found) > 1 else [])
    series = np.stack([columns.numbers(column) for column in found.values()], 1)
    x, observed = _for_each(found, name, x, "x"), _for_each(found, name, observed, "observed")
    x = np.arange(len(found)) if x is None else np.asarray(x)
    if observed is None:
        fixed = isinstance(draws, Posterior) and len(series) > 1 and (series == series[0]).all(0)
        observed = np.where(fixed, series[0], np.nan)
    return Curve("", x, series, x, np.array([np.nan if is_gap(v) else v for v in observed], float))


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


def _require_numbers(name: Name, arrays: Sequence[Array]) -> None:
    if not arrays or any(array.dtype.kind not in "biuf" for array in arrays):
        raise InvalidValueError(
            f"A band needs a series of numbers, which {name!r} is not. Use fa.plots.pairs."
        )


def _draw_curve(axes: "Axes", curve: Curve, levels: Sequence[float], angles: bool) -> None:
    x, draws = _along(curve.x, Circular.unwrapped(curve.draws) if angles else curve.draws)
    draw_band(axes, x, draws, levels, MAIN)
    if np.isfinite(curve.observed).any():
        axes.plot(*_along(curve.observed_x, curve.observed), "ko", markersize=4, label="observed")
    if x.dtype.kind in "MU":
        axes.tick_params("x", labelrotation=30)
    axes.set_title(plain(curve.title), fontsize=9)


def _along(x: Array, values: Array) -> tuple[Array, Array]:
    """In the order of `x`, if it holds numbers or dates."""
    if x.dtype.kind not in "iufM":
        return np.array(list(map(plain, x))) if x.dtype.kind == "U" else x, values
    order = np.argsort(x, kind="stable")
    return x[order], values[..., order]


def draw_band(axes: "Axes", x: Array, series: Array, levels: Sequence[float], colour: str) -> None:
    """The central intervals and the median of (draws, points)."""
    quantile = np.nanquantile if np.isnan(series).any() else np.quantile
    for rank, level in enumerate(sorted(levels, reverse=True)):
        low, high = quantile(series, [(1 - level) / 2, (1 + level) / 2], 0)
        style: dict[str, Any] = {"color": colour, "alpha": min(0.18 + 0.12 * rank, 0.6)}
        if len(x) == 1:  # a band over one point has no width
            axes.vlines(x, low, high, lw=8, label=f"{level:.0%}", **style)
        else:
            axes.fill_between(x, low, high, lw=0, label=f"{level:.0%}", **style)
    marker = "_" if len(x) == 1 else ""
    axes.plot(x, quantile(series, 0.5, 0), color=colour, marker=marker, label="median")
