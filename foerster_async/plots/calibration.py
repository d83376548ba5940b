"""`fa.plots.calibration`."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.fitted.model import Assessment, Fitted
from foerster_async.plots.canvas import FAINT, TRUTH, grid, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ACROSS, _MOST_PANELS = 4, 16
_KOLMOGOROV_99 = 1.63


def calibration(assessed: Fitted | Assessment, *, figure: "Figure | None" = None) -> "Figure":
    """How often the truth fell below each quantile of the draws, less how often it should.

    It takes a model validated with `fa.checks.calibration()`, or that assessment, and has a panel
    for each pattern of observations. A calibrated line stays in the grey band 99 times in 100. An
    arch means bias; high then low means draws too narrow, and low then high too wide. The
    eight worst elements are drawn. The title names a failed check, which may be of a joint shape.
    """
    found = assessed.assessments if isinstance(assessed, Fitted) else (assessed,)
    checks = next(filter(None, map(_with_ranks, reversed(found))), [])[:_MOST_PANELS]
    if not checks:
        raise InvalidValueError(
            "There are no ranks to draw. Give the model that this returns: await "
            "fa.validate(fitted, fa.checks.calibration())."
        )
    shape = math.ceil(len(checks) / _ACROSS), min(len(checks), _ACROSS)
    figure, axes = grid(figure, *shape, (3, 2.6), sharey=True)
    for (check, failed), panel in zip(checks, axes.flat, strict=False):
        histograms = check["result"]["histograms"]
        for counts in histograms.values():
            quantiles, total = np.linspace(0, 1, len(counts) + 1), sum(counts)
            excess = np.cumsum([0, *counts]) - total * quantiles
            panel.plot(quantiles, excess / (_KOLMOGOROV_99 * math.sqrt(total)))
        panel.axhspan(-1, 1, color=FAINT, alpha=0.15, linewidth=0)
        lines = [plain(check["mask"]["name"])]
        lines += [f"failed {c['check']}: {plain(c['result']['subject'])}" for c in failed[:2]]
        panel.set_title("\n".join(lines), {"fontsize": 9} | ({"color": TRUTH} if failed else {}))
        panel.set_xlabel("quantile")
        panel.legend(panel.get_lines(), map(plain, histograms), frameon=False, fontsize=7, ncols=2)
    for panel in axes[:, 0]:
        panel.set_ylabel("excess below, in band widths")
    for panel in axes.flat[len(checks) :]:
        panel.remove()
    return figure


def _with_ranks(assessment: Any) -> list[tuple[Any, list[Any]]]:
    """The checks that kept their ranks, each with the failed checks of its mask."""
    try:
        return [
            (
                check,
                [c for c in assessment.checks if c["mask"] == check["mask"] and not c["passed"]],
            )
            for check in assessment.checks
            if check["result"].get("histograms")
        ]
    except (AttributeError, LookupError, TypeError):  # a user's own validator may report anything
        return []
