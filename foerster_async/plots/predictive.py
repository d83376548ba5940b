"""`fa.plots.predictive`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from foerster_async.causal.draws import Draws
from foerster_async.data.bank import stems_of
from foerster_async.data.members import Members
from foerster_async.errors import InvalidValueError
from foerster_async.inference.posterior import Posterior
from foerster_async.model import supports
from foerster_async.model.names import Name, Names, label
from foerster_async.model.supports import Array
from foerster_async.plots.bands import LEVELS, draw_band
from foerster_async.plots.canvas import MAIN, panels, plain
from foerster_async.plots.marginals import Scale
from foerster_async.runtime.arguments import instance

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_SITES = 12
_MOST_DRAWS, _GRID = 1000, 200


def predictive(
    replicates: Draws,
    posterior: Posterior,
    names: Names | None = None,
    *,
    figure: "Figure | None" = None,
) -> "Figure":
    """A predictive check: the observed data against data that the fitted model makes.

    Each panel pools the observed elements of one site or stem. Numbers are shown by their
    cumulative distribution, which stays within the bands if the model fits. Values given as
    `fa.between` make it a pair of lines, with the true one between them. Labels are shown by their
    shares, and a single number against a histogram. For a series, use `band` on the replicates.

    Args:
        replicates: What `await fa.predictive(posterior)` gave.
        posterior: The posterior whose observation they replicate.
        names: The sites or stems to show, at most 12. By default, the first 12 that were observed.
        figure: A matplotlib figure to draw in.
    """
    instance("replicates", replicates, Draws, "fa.predictive")
    members = instance("posterior", posterior, Posterior, "fa.infer").members
    pools = _pools(replicates, members, names)
    figure, shown = panels(figure, len(pools), (3.6, 2.8))
    for (stem, sites), axes in zip(pools.items(), shown, strict=True):
        _draw_pool(axes, replicates, members, sites)
        axes.set_xlabel(plain(label(stem)))
    shown[0].legend(frameon=False, fontsize=8)
    return figure


def _pools(replicates: Draws, members: Members, names: Names | None) -> dict[Name, list[Name]]:
    """The observed sites that were replicated, by stem."""
    problem, table = members.problem, members.table
    pools: dict[Name, list[Name]] = {}
    for site in problem.schema if names is None else problem.names.expand(names, "names"):
        seen = site in table.bounds or (site in table.present and table.present[site].any())
        if seen and site in replicates.columns and site not in problem.known_inputs:
            pools.setdefault(next(iter(stems_of([site]))), []).append(site)
    if not pools or (names is not None and len(pools) > MOST_SITES):
        raise InvalidValueError(
            f"A predictive check shows 1 to {MOST_SITES} sites that were observed and replicated, "
            f"and there are {len(pools)}. Give what fa.predictive(posterior) returns, and choose "
            "sites with names=."
        )
    return dict(list(pools.items())[:MOST_SITES])


def _draw_pool(axes: "Axes", replicates: Draws, members: Members, sites: Sequence[Name]) -> None:
    pooled = zip(*(_paired(replicates, members, site) for site in sites), strict=True)
    made, low, high = (np.concatenate(arrays, -1) for arrays in pooled)
    support = members.problem.schema[sites[0]].support
    if made.dtype.kind not in "iuf":
        _draw_shares(axes, made, low)
    elif len(low) == 1 and not isinstance(support, supports.Sequence):
        scale = Scale([made[:, 0], low, high])
        scale.histogram(axes, made[:, 0], MAIN, True, label="replicates")
        for end in {low[0], high[0]} - {-np.inf, np.inf}:
            axes.axvline(end, color="k", label="observed")
    else:
        _draw_cumulative(axes, made, low, high, isinstance(support, supports.Sequence))


def _paired(replicates: Draws, members: Members, site: Name) -> tuple[Array, Array, Array]:
    """Of the elements that were observed: (draws, elements), and each one's two ends."""
    table, made = members.table, np.ma.getdata(replicates.columns[site])[:_MOST_DRAWS]
    low = high = table.values[site][0, ...]
    seen = table.present[site][0, ...]
    if made.shape[1:] != seen.shape:
        raise InvalidValueError(
            f"The replicates of {site!r} have the shape {made.shape[1:]}, and the observation "
            f"{seen.shape}. Make them with fa.predictive(posterior) and no other arguments."
        )
    if site in table.bounds:
        low, high = (np.where(seen, low, end[0]) for end in table.bounds[site])
        seen = ~np.isnan(low)
    return made[:, seen], low[seen], high[seen]


def _draw_cumulative(axes: "Axes", made: Array, low: Array, high: Array, lists: bool) -> None:
    """Lists differ in their lengths, which counts show and shares would hide."""
    ends = np.concatenate([np.nanquantile(made, [0.002, 0.998]), low, high])
    x = np.linspace(ends[np.isfinite(ends)].min(), ends[np.isfinite(ends)].max(), _GRID)

    def below(values: Array) -> Array:
        return np.searchsorted(np.sort(values), x, "right") / (1 if lists else len(low))

    draw_band(axes, x, np.array(list(map(below, made))), LEVELS, MAIN)
    axes.plot(x, below(high), "k", label="observed")
    if not np.array_equal(low, high, equal_nan=True):
        axes.plot(x, below(low), "k")
    axes.set_ylabel(f"{'items' if lists else 'share'} at or below")


def _draw_shares(axes: "Axes", made: Array, seen: Array) -> None:
    values = list(dict.fromkeys([*seen.tolist(), *made.ravel().tolist()]))
    code_of = {value: code for code, value in enumerate(values)}

    def shares(row: Array) -> Array:
        return np.bincount([code_of[v] for v in row.tolist()], minlength=len(values)) / len(row)

    places, found = np.arange(len(values)), np.array(list(map(shares, made)))
    for level, width in zip(LEVELS, (8, 3), strict=True):
        ends = np.quantile(found, [(1 - level) / 2, (1 + level) / 2], 0)
        axes.vlines(places, *ends, color=MAIN, alpha=0.5, lw=width, label=f"{level:.0%}")
    axes.plot(places, shares(seen), "ko", label="observed")
    axes.set_xticks(places, list(map(plain, values)))
    axes.set(ylabel="share", xlim=(-0.5, len(values) - 0.5))
