"""`fa.plots.training`."""

from typing import TYPE_CHECKING

import numpy as np

from foerster_async.fitted.model import Fitted
from foerster_async.plots.canvas import FAINT, MAIN, OTHER, grid, plain
from foerster_async.runtime.arguments import instance

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def training(fitted: Fitted, *, figure: "Figure | None" = None) -> "Figure":
    """The losses by update, with the step that was kept, and its holdout loss by kind of mask.

    Args:
        fitted: A trained model.
        figure: A matplotlib figure to draw in.
    """
    receipt = instance("fitted", fitted, Fitted, "fa.train or fa.load").receipt
    figure, (panels,) = grid(figure, 1, 1 + bool(receipt.losses_by_mask), (4.4, 3.2))
    steps = np.array([check.step for check in receipt.history], float)
    # A run that overfits goes back to its best state, and its line breaks there.
    rewinds = np.flatnonzero(np.diff(steps) <= 0) + 1
    for kind, colour in ("training", MAIN), ("holdout", OTHER):
        losses = np.array([getattr(check, kind) for check in receipt.history], float)
        if np.isfinite(losses).any():
            line = (np.insert(values, rewinds, np.nan) for values in (steps, losses))
            panels[0].plot(*line, ".-", color=colour, label=kind)
    panels[0].axvline(receipt.selected_step, color=FAINT, linestyle=":", label="kept")
    panels[0].set(xlabel="update", ylabel="loss", title=fitted.outcome)
    panels[0].legend(frameon=False)
    if receipt.losses_by_mask:
        kinds = [f"{plain(kind)} ({m.cases:,})" for kind, m in receipt.losses_by_mask.items()]
        panels[1].barh(kinds, [m.loss for m in receipt.losses_by_mask.values()], color=OTHER)
        panels[1].set(xlabel="holdout loss", title="by mask (cases)")
        panels[1].invert_yaxis()
    return figure
