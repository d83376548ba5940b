"""`fa.plots.worlds`."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.causal.worlds import Worlds
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name, Names, as_name, from_heading, label, parts
from foerster_async.model.supports import Array
from foerster_async.plots import columns
from foerster_async.plots.bands import LEVELS, MOST_GROUPS, draw_band
from foerster_async.plots.canvas import FAINT, MAIN, grid, plain
from foerster_async.plots.marginals import Scale
from foerster_async.runtime.arguments import instance

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

USUAL_SITES, MOST_PANELS = 4, 12


def worlds(
    worlds: Worlds, names: Names | None = None, *, figure: "Figure | None" = None
) -> "Figure":
    """A column for each world and a row for each site, with the factual world behind in grey.

    A single value is drawn as a histogram, and a series as a band. Groups lie side by side.

    Args:
        worlds: What `fa.worlds` gave, with at most twelve worlds.
        names: At most twelve sites. A group's label may follow a site's name, as in
            `("subject", "reading", "conc", "Ann")`. By default, the last four that a world changes.
        figure: A matplotlib figure to draw in.
    """
    instance("worlds", worlds, Worlds, "fa.worlds")
    listed: Any = _changed(worlds) if names is None else names
    one = isinstance(listed, str) or (isinstance(listed, tuple) and listed in worlds.factual)
    sites = [as_name(name) for name in ([listed] if one else listed)]
    if not 0 < min(len(sites), len(worlds)) <= max(len(sites), len(worlds)) <= MOST_PANELS:
        raise InvalidValueError(
            f"The picture holds 1 to {MOST_PANELS} worlds and sites, not {len(worlds)} worlds and "
            f"{len(sites)} sites. Choose the sites with names=, and the worlds in fa.worlds."
        )
    facts, found = columns.elements(worlds.factual), [columns.elements(w) for w in worlds.values()]
    figure, axes = grid(figure, len(sites), len(worlds), (3.2, 2.2), sharey="row")
    for site, row in zip(sites, axes, strict=True):
        own = [columns.chosen(world, [site]) for world in found]
        fact = [facts[element] for element in own[0] if element in facts]
        _draw_row(row, [list(each.values()) for each in own], fact, _groups(list(own[0])))
        row[0].set_ylabel(plain(label(site)))
    for name, panel in zip(worlds, axes[0], strict=True):
        panel.set_title(plain(name), fontsize=10)
    figure.supxlabel("grey: as it happened", color=FAINT, fontsize=9)
    return figure


def _groups(headings: list[str]) -> list[tuple[str, slice]]:
    """The runs of elements whose headings differ only at their ends, each with its own label."""
    runs = [list(run) for _, run in itertools.groupby(headings, lambda h: h.rpartition(",")[0])]
    if not 1 < len(runs) <= min(MOST_GROUPS, len(headings) - 1):
        return [("", slice(None))]
    ends = itertools.accumulate(map(len, runs))
    return [
        (str(parts(from_heading(run[0]))[-2]), slice(end - len(run), end))
        for run, end in zip(runs, ends, strict=True)
    ]


def _draw_row(
    row: Sequence["Axes"],
    worlds: list[list[Array]],
    fact: list[Array],
    groups: list[tuple[str, slice]],
) -> None:
    if len(worlds[0]) == 1:
        scale = Scale([*fact, *(column for (column,) in worlds)])
        for panel, (column,) in zip(row, worlds, strict=True):
            for layer, colour in *((c, FAINT) for c in fact), (column, MAIN):
                # A fixed value would be one bar that flattens all the others.
                if scale.labels or (layer != layer[0]).any():
                    scale.histogram(panel, layer, colour, colour == MAIN)
                else:
                    panel.axvline(scale.place(layer[:1])[0], color=colour, linewidth=2)
            scale.mark(panel, "x")
            panel.set_yticks([])
        return
    for panel, world in zip(row, worlds, strict=True):
        for each, colour, levels in (fact, FAINT, LEVELS[1:]), (world, MAIN, LEVELS):
            if each:
                series = np.stack([columns.numbers(column) for column in each], 1)
                for _, run in groups:
                    draw_band(panel, np.arange(len(each))[run], series[:, run], levels, colour)
        if len(groups) > 1:
            middles = [(run.start + run.stop - 1) / 2 for _, run in groups]
            panel.set_xticks(middles, [plain(name) for name, _ in groups], fontsize=7)


def _changed(worlds: Worlds) -> list[Name]:
    facts = worlds.factual.columns
    names = dict.fromkeys([*facts, *(name for world in worlds.values() for name in world)])
    changed = [
        name
        for name in names
        if all(name in world.columns for world in worlds.values())
        if any(not np.array_equal(w.columns[name], facts.get(name, ())) for w in worlds.values())
    ]
    stems = (n if isinstance(parts(n)[-1], str) else str(parts(n)[0]) for n in changed or facts)
    return list(dict.fromkeys(stems))[-USUAL_SITES:]
