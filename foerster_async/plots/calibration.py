"""`fa.plots.calibration`."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.plots.canvas import FAINT, TRUTH, grid, plain
from foerster_async.training.fitted import Assessment, Fitted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ACROSS, _MOST_PANELS, _MOST_NAMED = 4, 16, 8
_KOLMOGOROV_99 = 1.63


def calibration(assessed: Fitted | Assessment, *, figure: "Figure | None" = None) -> "Figure":
    """How often the truth fell below each quantile of the draws, less how often it should.

    It takes a model validated with `fa.checks.calibration()`, or that assessment, and has a panel
    for each pattern of observations. A calibrated line stays in the grey band 99 times in 100. An
    arch means bias; high then low means draws too narrow, and low then high too wide.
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
    for (check, passed), panel in zip(checks, axes.flat, strict=False):
        histograms = check["result"]["histograms"]
        for name, counts in histograms.items():
            quantiles = np.linspace(0, 1, len(counts) + 1)
            panel.plot(
                quantiles, np.cumsum([0, *counts]) / sum(counts) - quantiles, label=plain(name)
            )
        reach = _KOLMOGOROV_99 / math.sqrt(min(map(sum, histograms.values())))
        panel.axhspan(-reach, reach, color=FAINT, alpha=0.15, linewidth=0)
        title = plain(check["mask"]["name"]) + ("" if passed else ": failed")
        panel.set_title(title, {"fontsize": 10} | ({} if passed else {"color": TRUTH}))
        panel.set_xlabel("quantile")
        if len(histograms) <= _MOST_NAMED:
            lines = panel.get_lines()
            panel.legend(lines, [line.get_label() for line in lines], frameon=False, fontsize=7)
    for panel in axes[:, 0]:
        panel.set_ylabel("excess share below")
    for panel in axes.flat[len(checks) :]:
        panel.remove()
    return figure


def _with_ranks(assessment: Any) -> list[tuple[Any, bool]]:
    """The checks that kept their ranks, each with whether all checks of its mask passed."""
    try:
        return [
            (check, all(c["passed"] for c in assessment.checks if c["mask"] == check["mask"]))
            for check in assessment.checks
            if check["result"].get("histograms")
        ]
    except (AttributeError, LookupError, TypeError):  # a user's own validator may report anything
        return []
