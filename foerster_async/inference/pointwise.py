"""Each site's log density at a posterior's draws, for leave-one-out and for prior sensitivity.

All three functions block. They give (draws, *events) arrays, for the sites whose terms the batched
program can compute from what the posterior holds. They follow the posterior's own `priors`.
"""

from collections.abc import Collection

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.density.factorization import Factorization
from foerster_async.density.pointwise import scorable, site_terms
from foerster_async.density.roles import existing_members, with_axes_to
from foerster_async.density.runs import Runner
from foerster_async.density.unknowns import censored_elements
from foerster_async.inference.posterior import Posterior
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream
from foerster_async.simulation.seeding import Seeding


def log_densities(posterior: Posterior, names: Collection[Name], job: Job) -> dict[Name, Array]:
    """Data count as far as they were seen, as in `site_terms`. An absent member has NaN."""
    model, observation = posterior.model, posterior.observation
    task = model if isinstance(model, Task) else model.runnable
    if task is None or task.program is None:
        return {}
    task = task.resized(observation.lengths)
    terms = Factorization.of(task, posterior.priors)
    sites = [site for site in scorable(terms, posterior.columns.keys()) if site.name in names]
    if not sites:
        return {}
    runner = Runner(task, terms, job, job.check, Seeding(0, Stream.CHECKS), False)
    found = site_terms(runner, sites, posterior.columns, observation)
    members = {p.name: observation.members(task.problem, p)[0] for p in task.problem.plates}
    for name, term in found.items():
        exists = with_axes_to(existing_members(members, task.sites[name]), term.ndim - 1)
        found[name] = np.where(exists, term, np.nan)
    return found


def log_likelihood(posterior: Posterior, job: Job) -> dict[Name, Array]:
    """The terms of the sites with any observed or censored element. Their gaps have NaN."""
    data, found = _data_elements(posterior), {}
    for name, term in log_densities(posterior, data.keys(), job).items():
        counted = data[name].reshape(*term.shape[1:], -1).any(-1)
        found[name] = np.where(counted, term, np.nan)
    return found


def log_prior(posterior: Posterior, job: Job) -> dict[Name, Array]:
    """The terms of the sites of which nothing was observed."""
    left_out = set(_data_elements(posterior))
    if posterior.fitted and posterior.fitted.provenance.from_source:
        left_out.update(posterior.problem.targets)  # their prior is not the simulator's
    return log_densities(posterior, posterior.columns.keys() - left_out, job)


def _data_elements(posterior: Posterior) -> dict[Name, Array]:
    observation = posterior.observation
    masks = {name: mask for name, mask in observation.present.items() if mask.any()}
    for name, mask in censored_elements(observation).items():
        masks[name] = mask | masks.get(name, False)
    return masks
