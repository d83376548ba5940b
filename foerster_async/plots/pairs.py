"""`fa.plots.pairs`."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Names
from foerster_async.model.supports import Array, Circular
from foerster_async.plots import columns
from foerster_async.plots.canvas import MAIN, OTHER, TRUTH, grid, plain
from foerster_async.plots.marginals import Scale

if TYPE_CHECKING:
    from matplotlib.figure import Figure

USUAL_ELEMENTS, MOST_ELEMENTS = 8, 16
_MOST_POINTS = 2000


def pairs(
    draws: object,
    names: Names | None = None,
    *,
    reference: object = None,
    truth: object = None,
    figure: "Figure | None" = None,
) -> "Figure":
    """Each element's histogram, and a scatter of each pair.

    Args:
        draws: A posterior, a bank, a prediction, a world, a mapping of columns or a DataFrame.
        names: Sites, stems or elements, with at most 16 elements in all. By default, the first
            eight elements of the targets.
        reference: Other draws, in any of the same forms, to show beside them.
        truth: Maps names to single values, which are drawn as lines.
        figure: A matplotlib figure to draw in.
    """
    found = (
        columns.unknowns(draws) if names is None else columns.chosen(columns.elements(draws), names)
    )
    if names is not None and len(found) > MOST_ELEMENTS:
        raise InvalidValueError(
            f"A pair plot holds {MOST_ELEMENTS} elements, and these names have {len(found):,}. "
            f"Name a few, such as {list(found)[:2]}, or draw a series with fa.plots.band."
        )
    shown = list(found)[: USUAL_ELEMENTS if names is None else None]
    if not shown:
        raise InvalidValueError("There is nothing to draw: everything was observed.")
    others = _beside(reference, "reference", shown, draws)
    true = _beside(truth, "truth", shown, draws)
    _unwrap_angles(draws, shown, [found, others, true])
    scales = [Scale([part[n] for part in (found, others, true) if n in part]) for n in shown]

    side = np.clip(7 / len(shown), 1.3, 3.2)
    figure, axes = grid(figure, len(shown), len(shown), (side, side))
    for row, column in itertools.product(range(len(shown)), repeat=2):
        panel, x, y = axes[row, column], shown[column], shown[row]
        if column > row:
            panel.remove()
            continue
        layers = ((found, MAIN, "draws"), (others, OTHER, "reference"))
        for part, colour, label in (layer for layer in layers if x in layer[0] and y in layer[0]):
            if row == column:
                scales[row].histogram(panel, part[x], colour, part is found, label=label)
            else:
                points = _points(scales[column], part[x], 0), _points(scales[row], part[y], 1)
                panel.scatter(*points, 4, colour, alpha=0.3, linewidths=0, rasterized=True)
        if x in true:
            panel.axvline(scales[column].place(true[x])[0], color=TRUTH, lw=1, label="truth")
        scales[column].mark(panel, "x")
        if row != column:
            if y in true:
                panel.axhline(scales[row].place(true[y])[0], color=TRUTH, lw=1)
            scales[row].mark(panel, "y")
            panel.set_ylabel("" if column else plain(y))
        panel.set_xlabel(plain(x) if row == len(shown) - 1 else "")
        panel.tick_params(labelbottom=row == len(shown) - 1, labelleft=not column, labelsize=8)
    if others or true:
        entries = [panel.get_legend_handles_labels() for panel in axes.diagonal()]
        handles = {label: handle for each in entries for handle, label in zip(*each, strict=True)}
        figure.legend(handles.values(), handles, loc="upper right", frameon=False)
    if len(shown) < len(found):
        figure.suptitle(f"The first {len(shown)} of {len(found):,} elements", fontsize=10)
    return figure


def _beside(given: object, what: str, shown: list[str], draws: object) -> dict[str, Array]:
    if given is None:
        return {}
    found = columns.elements(given, what, draws)
    if found.keys().isdisjoint(shown):
        raise InvalidValueError(
            f"{what} has {list(found)[:6]}, and none of what is drawn, {shown}. Use those names."
        )
    return found


def _unwrap_angles(draws: object, shown: list[str], layers: list[dict[str, Array]]) -> None:
    """Move angles by whole turns, so that draws around ±π make one peak."""
    on_show = {name: layers[0][name] for name in shown}
    for site in columns.angles(draws):
        for name in columns.elements_under(on_show, site):
            having = [layer for layer in layers if name in layer]
            turned = Circular.unwrapped(np.concatenate([layer[name] for layer in having]))
            ends = np.cumsum([len(layer[name]) for layer in having])
            for layer, part in zip(having, np.split(turned, ends), strict=False):
                layer[name] = part


def _points(scale: Scale, column: Array, seed: int) -> Array:
    """An even sample of the draws. Whole numbers are spread out, so that their counts show."""
    points = scale.place(column[:: -(-len(column) // _MOST_POINTS)])
    return points + scale.discrete * np.random.default_rng(seed).uniform(-0.3, 0.3, len(points))
