"""`fa.plots.comparison`."""

import math
from typing import TYPE_CHECKING

from foerster_async.comparison.result import Comparison
from foerster_async.plots.canvas import FAINT, MAIN, TRUTH, grid, plain
from foerster_async.runtime.arguments import instance

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def comparison(compared: Comparison, *, figure: "Figure | None" = None) -> "Figure":
    """Each model's probability, beside its log Bayes factor with two standard errors.

    A grey tick is the prior probability. A model that never makes such data is red.

    Args:
        compared: The result of `fa.compare`.
        figure: A matplotlib figure to draw in. By default there is a new one.
    """
    names = instance("compared", compared, Comparison, "fa.compare").ranking
    figure, axes = grid(figure, 1, 2, (3.4, 0.8 + 0.35 * len(names)), sharey=True)
    left, right = axes[0]
    for row, name in enumerate(names):
        colour, probability = TRUTH if compared.misfit[name] else MAIN, compared.probability[name]
        left.bar_label(left.barh(row, probability, color=colour), [f"{probability:.2g}"], padding=3)
        left.plot([compared.prior[name]] * 2, [row - 0.4, row + 0.4], color=FAINT)
        if math.isfinite(factor := compared.log_bayes_factor[name]):
            right.errorbar(factor, row, xerr=2 * compared.error[name], fmt="o", color=colour)
    left.set_yticks(range(len(names)), [plain(name) for name in names])
    left.set(xlim=(0, 1.15), ylim=(len(names) - 0.5, -0.5), xlabel="probability")
    right.axvline(0, color=FAINT, linewidth=0.8)
    right.set_xlabel("log Bayes factor against the best")
    if all(compared.misfit.values()):
        figure.suptitle("None of the models makes data like these", color=TRUTH)
    return figure
