"""`fa.to_arviz`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from foerster_async.causal.replicating import replicate
from foerster_async.errors import UnsupportedError
from foerster_async.inference import exports
from foerster_async.inference.exports import Columns, Container, Dims, Export
from foerster_async.inference.pointwise import log_likelihood, log_prior
from foerster_async.inference.posterior import Posterior, require_whole_series
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.progress import OnProgress
from foerster_async.runtime.seeds import resolve_seed


async def to_arviz(
    posterior: Posterior,
    *,
    dims: Dims | None = None,
    coords: Mapping[str, Any] | None = None,
    predictive: bool = True,
    seed: int | None = None,
    on_progress: OnProgress | None = None,
) -> Container:
    """ArviZ's container, with all that its predictive plots, `loo` and sensitivity tools need.

    Beside the draws and the data it has `posterior_predictive`, `log_likelihood` and `log_prior`,
    for the sites that have them. Known inputs are in `constant_data`. The data and those groups
    hold only what was observed, with no gaps. It needs the `arviz` extra. Cancellation propagates.

    Args:
        posterior: The result of `fa.infer`.
        dims: For some sites, a name for each axis. A plate's axis has its name by default.
        coords: For some axes, a label for each entry. A plate's has its members' labels.
        predictive: Whether to replicate the data, which runs the simulator once for each draw.
        seed: Fixes the replicates.
        on_progress: Hears of each group that is done.
    """
    instance("posterior", posterior, Posterior, "fa.infer")
    require_whole_series(posterior, "fa.to_arviz")
    chosen_seed = resolve_seed(seed)

    def work(job: jobs.Job) -> Container:
        export = exports.of_posterior(posterior, dims, coords, filled_apart=True)
        seen = exports.observed(posterior, export)
        names, inputs = posterior.problem.names, set(posterior.problem.known_inputs)
        data = {n: c for n, c in seen.items() if not inputs.issuperset(names.members(n, ""))}
        export.add("constant_data", {name: seen[name] for name in seen if name not in data})
        intervals = _intervals(posterior, export, data)
        data |= {name: _reported(data[name], *ends) for name, ends in intervals.items()}
        terms = _among(export.stacked(log_likelihood(posterior, job)), data)
        terms = {name: term for name, term in terms.items() if _kept(data[name], term).any()}
        kept = {name: _kept(column, terms.get(name)) for name, column in data.items()}
        export.add("observed_data", data, kept)
        export.add("log_likelihood", terms, kept)
        for name, (low, high) in intervals.items():
            # ArviZ's tools for survival times look for this flag under the data's own name.
            exact = ~np.ma.getmaskarray(seen[name])
            for suffix, column in ("", exact), ("_low", low), ("_high", high):
                export.add("constant_data", {name: column}, kept, suffix)
        job.report("export", 1, 3)
        priors = export.stacked(log_prior(posterior, job))
        export.add("log_prior", {name: term for name, term in priors.items() if name not in seen})
        job.report("export", 2, 3)
        if predictive:
            replicates = export.stacked(_replicates(posterior, chosen_seed, job))
            export.add("posterior_predictive", _among(replicates, data), kept)
        job.report("export", 3, 3)
        return export.container()

    return await jobs.run(work, on_progress)


def _among(columns: Columns, data: Columns) -> dict[Name, Array]:
    return {name: columns[name] for name in data if name in columns}


def _kept(data: Array, term: Array | None) -> Array:
    """The observed places, which have a likelihood if the site has. A vector is then one place."""
    if term is None:
        return np.asarray(~np.ma.getmaskarray(data)[0])
    return np.asarray(~np.isnan(np.ma.filled(term[:1], np.nan)[0]))


def _intervals(posterior: Posterior, export: Export, data: Columns) -> dict[Name, list[Array]]:
    """The two ends of each `between`, stacked like the data, and NaN elsewhere."""
    bounds = posterior.observation.bounds
    ends = [export.stacked({name: both[end] for name, both in bounds.items()}) for end in (0, 1)]
    return {
        name: [np.ma.filled(end[name], np.nan) for end in ends] for name in _among(ends[0], data)
    }


def _reported(values: Array, low: Array, high: Array) -> Array:
    """With each interval shown by its middle, or by its one finite end."""
    with np.errstate(invalid="ignore"):
        middle = np.where(np.isinf(low), high, np.where(np.isinf(high), low, (low + high) / 2))
    shown = np.isfinite(middle)
    filled = np.where(shown, middle, np.ma.getdata(values))
    return np.ma.masked_array(filled, np.ma.getmaskarray(values) & ~shown)


def _replicates(posterior: Posterior, seed: int, job: jobs.Job) -> Columns:
    """Empty where the simulator is not at hand, or cannot be run at the draws."""
    try:
        return replicate(posterior, seed, job).columns
    except UnsupportedError:
        return {}
