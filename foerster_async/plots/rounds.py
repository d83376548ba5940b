"""`fa.plots.rounds`."""

from typing import TYPE_CHECKING

import numpy as np

from foerster_async.data.frames import by_element
from foerster_async.errors import InvalidValueError
from foerster_async.fitted.model import Fitted
from foerster_async.model.names import Names
from foerster_async.plots import columns
from foerster_async.plots.canvas import MAIN, panels, plain
from foerster_async.runtime.arguments import instance, whole_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

USUAL_ELEMENTS = 8


def rounds(
    fitted: Fitted,
    names: Names | None = None,
    *,
    observation: int = 0,
    figure: "Figure | None" = None,
) -> "Figure":
    """The posterior of a focused model, round by round: medians, and 50% and 90% intervals.

    Args:
        fitted: What `fa.train(task, observed=...)` gave.
        names: The parameters to show. By default they are the first eight numbers.
        observation: Which of a list of observations to show, by its position in `fitted.focus`.
        figure: A matplotlib figure to draw in.
    """
    if (focus := instance("fitted", fitted, Fitted, "fa.train").focus) is None:
        raise InvalidValueError(
            "This model was not trained in rounds. Draw its losses with fa.plots.training, or "
            "train with observed=."
        )
    observations = len(focus.observations)
    position = whole_number("observation", observation, high=observations - 1)
    simulations, quantiles = focus.history(fitted.problem, position)
    numeric = {
        n: c.reshape(-1, *c.shape[2:]) for n, c in quantiles.items() if c.dtype.kind in "biuf"
    }
    bands = by_element(numeric)
    shown = list(bands)[:USUAL_ELEMENTS] if names is None else list(columns.chosen(bands, names))
    if not shown:
        raise InvalidValueError("The parameters are all labels, which have no intervals to draw.")
    figure, axes = panels(figure, len(shown), (3, 2.4))
    for name, panel in zip(shown, axes, strict=True):
        lowest, low, median, high, highest = np.reshape(bands[name], (len(simulations), -1)).T * 1.0
        for lower, upper in (lowest, highest), (low, high):
            panel.fill_between(simulations, lower, upper, color=MAIN, alpha=0.25, linewidth=0)
        panel.plot(simulations, median, ".-", color=MAIN)
        panel.set_title(plain(name), fontsize=10)
        panel.set_xlabel("simulations")
    return figure
