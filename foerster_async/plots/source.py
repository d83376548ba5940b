"""`fa.plots.source`."""

from typing import TYPE_CHECKING

import numpy as np

from foerster_async.data.frames import by_element
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Names
from foerster_async.plots import columns
from foerster_async.plots.canvas import FAINT, MAIN, OTHER, panels, plain
from foerster_async.runtime.arguments import instance
from foerster_async.source.result import Source

if TYPE_CHECKING:
    from matplotlib.figure import Figure

USUAL_ELEMENTS, MOST_ELEMENTS = 7, 31


def source(
    source: Source, names: Names | None = None, *, figure: "Figure | None" = None
) -> "Figure":
    """By round: the C2ST against the observations, and each target's mean within one sd.

    Args:
        source: What `fa.estimate_source` gave.
        names: The targets to show, with at most 31 elements. By default, the first seven.
        figure: A matplotlib figure to draw in.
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
    rounds = [entry.round for entry in history]
    figure, (first, *others) = panels(figure, 1 + len(shown), (3, 2.4))
    first.plot(rounds, np.array([entry.c2st for entry in history], float), ".-", color=OTHER)
    first.axhline(0.5, color=FAINT, linestyle=":")
    first.set_title("C2ST (0.5 is a match)", fontsize=10)
    for name, panel in zip(shown, others, strict=True):
        low, high = means[name] - sds[name], means[name] + sds[name]
        panel.fill_between(rounds, low, high, color=MAIN, alpha=0.25, linewidth=0)
        panel.plot(rounds, means[name], ".-", color=MAIN)
        panel.set_title(plain(name), fontsize=10)
    for panel in first, *others:
        panel.set_xlabel("round")
        panel.locator_params("x", integer=True, min_n_ticks=1)
    return figure
