"""`fa.plots.calibration` and `fa.plots.recovery`."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.fitted.model import Assessment, Fitted
from foerster_async.plots.canvas import FAINT, MAIN, TRUTH, panels, plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Check = dict[str, Any]
_MOST_PANELS = 16
_KOLMOGOROV_99 = 1.63
"""Uniform ranks keep their distribution function within this over the root of their number."""


def calibration(assessed: Fitted | Assessment, *, figure: "Figure | None" = None) -> "Figure":
    """How often the truth fell below each quantile of the draws, less how often it should.

    There is a panel for each pattern of observations, with its eight worst elements. A calibrated
    line stays in the grey band 99 times in 100. An arch means bias. High and then low means that
    the draws are too narrow, and low and then high that they are too wide. A red title names a
    failed check, which may be one that these lines do not show.

    Args:
        assessed: A model that was validated with `fa.checks.calibration()`, or that assessment.
        figure: A matplotlib figure to draw in.
    """
    checks = _latest(assessed, "histograms", "ranks")[:_MOST_PANELS]
    figure, shown = panels(figure, len(checks), (3, 2.6), sharey=True)
    for (check, failed), panel in zip(checks, shown, strict=True):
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
        names = list(map(plain, histograms))
        panel.legend(panel.get_lines(), names, frameon=False, fontsize=7, ncols=2)
    figure.supylabel("excess below, in band widths", fontsize=10)
    return figure


def recovery(assessed: Fitted | Assessment, *, figure: "Figure | None" = None) -> "Figure":
    """Estimates against the true values, on the simulations of a calibration.

    Each point is a posterior median, with its central 80% interval. Points along the diagonal mean
    that the data determine the parameter, and a flat cloud that they say little about it. It shows
    up to eight parameters, for the first pattern of observations that was checked.

    Args:
        assessed: A model that was validated with `fa.checks.calibration()`, or that assessment.
        figure: A matplotlib figure to draw in.
    """
    check, _ = _latest(assessed, "recovery", "estimates")[0]
    found = check["result"]["recovery"]
    figure, shown = panels(figure, len(found), (2.8, 2.8))
    for (name, points), panel in zip(found.items(), shown, strict=True):
        truth, estimate, low, high = (
            np.array(points[key], float) for key in ("truth", "estimate", "low", "high")
        )
        panel.vlines(truth, low, high, color=MAIN, alpha=0.25, linewidth=1)
        panel.plot(truth, estimate, ".", color=MAIN, markersize=4)
        panel.axline((truth[0], truth[0]), slope=1, color=FAINT, linestyle=":")
        panel.set_title(plain(name), fontsize=10)
    figure.suptitle(plain(check["mask"]["name"]), fontsize=10)
    figure.supxlabel("truth", fontsize=10)
    figure.supylabel("median and 80% interval", fontsize=10)
    return figure


def _latest(assessed: Fitted | Assessment, key: str, what: str) -> list[tuple[Check, list[Check]]]:
    """What `_checks_with` gives for the latest assessment that has any."""
    for assessment in reversed(
        assessed.assessments if isinstance(assessed, Fitted) else [assessed]
    ):
        if checks := _checks_with(assessment, key):
            return checks
    raise InvalidValueError(
        f"There are no {what} to draw. Give the model that this returns: await "
        "fa.validate(fitted, fa.checks.calibration())."
    )


def _checks_with(assessment: Any, key: str) -> list[tuple[Check, list[Check]]]:
    """The checks whose result has `key`, each with the failed checks of its mask."""
    try:
        return [
            (
                check,
                [c for c in assessment.checks if c["mask"] == check["mask"] and not c["passed"]],
            )
            for check in assessment.checks
            if check["result"].get(key)
        ]
    except (AttributeError, LookupError, TypeError):  # a user's own validator may report anything
        return []
