"""`fa.plots.source`."""

import math
from typing import TYPE_CHECKING

import numpy as np

from foerster_async.data.frames import by_element
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Names
from foerster_async.plots import columns
from foerster_async.plots.canvas import FAINT, MAIN, OTHER, grid, plain
from foerster_async.runtime.arguments import instance
from foerster_async.source.result import Source

if TYPE_CHECKING:
    from matplotlib.figure import Figure

USUAL_ELEMENTS, MOST_ELEMENTS, _ACROSS = 7, 31, 4


def source(
    source: Source, names: Names | None = None, *, figure: "Figure | None" = None
) -> "Figure":
    """By round: the C2ST against the observations, and each target's mean within one sd.

    `names` may hold up to 31 elements; without it, the first seven are shown.
    """
    history = instance("source", source, Source, "fa.estimate_source or fa.load").history
    if not history:
        raise InvalidValueError("No round of this source has ended. Continue it with fa.resume.")
    means, sds = (
        by_element({n: np.array([getattr(e, moment)[n] for e in history]) for n in history[0].mean})
        for moment in ("mean", "sd")
    )
    shown = list(means)[:USUAL_ELEMENTS] if names is None else list(columns.chosen(means, names))
    if len(shown) > MOST_ELEMENTS:
        raise InvalidValueError(
            f"The picture holds {MOST_ELEMENTS} elements, not {len(shown):,}. Name fewer."
        )
    count, rounds = 1 + len(shown), [entry.round for entry in history]
    figure, axes = grid(figure, math.ceil(count / _ACROSS), min(count, _ACROSS), (3, 2.4))
    first, *others = axes.flat
    first.plot(rounds, np.array([entry.c2st for entry in history], float), ".-", color=OTHER)
    first.axhline(0.5, color=FAINT, linestyle=":")
    first.set_title("C2ST (0.5 is a match)", fontsize=10)
    for name, panel in zip(shown, others, strict=False):
        low, high = means[name] - sds[name], means[name] + sds[name]
        panel.fill_between(rounds, low, high, color=MAIN, alpha=0.25, linewidth=0)
        panel.plot(rounds, means[name], ".-", color=MAIN)
        panel.set_title(plain(name), fontsize=10)
    for panel in axes.flat[:count]:
        panel.set_xlabel("round")
        panel.locator_params("x", integer=True, min_n_ticks=1)
    for panel in axes.flat[count:]:
        panel.remove()
    return figure
