"""What a prediction by the posterior's own simulator keeps, draws afresh and shows."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from foerster_async.causal.conditioned import ConditionedRuns
from foerster_async.causal.draws import Draws, require_room
from foerster_async.causal.groups import Groups
from foerster_async.causal.known import known_columns, observed_sites
from foerster_async.causal.lineage import SiteGraph
from foerster_async.causal.new_design import NewDesign
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.task import Task
from foerster_async.data.bank import stems_of
from foerster_async.data.failures import Failures
from foerster_async.density.roles import with_axes_to
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.inference.posterior import Posterior
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name, Names
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job

SECOND_SIMULATOR = (
    "Write the prediction as a simulator of its own: fa.predictive(posterior, future)."
)


def replicate(
    posterior: Posterior,
    seed: int,
    job: Job,
    given: object = None,
    ahead: int | None = None,
    targets: Names | None = None,
) -> Draws:
    """The blocking work of `fa.predictive` without a second simulator."""
    task, problem = _runnable(posterior), posterior.problem
    if ahead and not any(plate.ordered for plate in problem.plates):
        raise InvalidValueError(f"ahead= continues a scan, and there is none. {SECOND_SIMULATOR}")
    observed = Groups(posterior.members)
    design = NewDesign(observed, given, ahead, job)
    task, outcomes = task.resized(design.table.lengths), _outcomes(posterior)
    require_room(posterior.draws * sum(math.prod(site.shape) for site in task.ordered_sites))
    fixed, fresh = {}, {}
    for name, column in known_columns(task, posterior, observed, design.inputs).items():
        if name in design.inputs:
            fixed[name] = design.groups.padded(name, column)
        elif name not in problem.derived and (ahead or name not in outcomes):
            column, fresh[name] = design.carried_over(name, column)
            fixed[name] = column
    everything = [*problem.schema, *problem.derived]
    if ahead:
        shown = [name for name in everything if design.extended(observed.members.plates_of(name))]
    else:
        shown = outcomes if given is None else everything
    if targets is not None:
        shown = list(problem.names.expand(targets, "targets"))
    failures = posterior.fitted.provenance.failures if posterior.fitted else Failures()
    warnings = posterior.warnings
    if task.boundary is None:
        graph = SiteGraph(task)
        fresh = _with_affected(task, graph, design, fresh, ahead)
        warnings += _untraced_inputs(task, graph, design, fresh)
        _require_known_causes(task, graph, fixed, fresh, shown, observed_sites(posterior), ahead)
    priors = _replaced_priors(task, posterior, fresh)
    runs = ConditionedRuns(task, fixed, fresh, priors, design.groups, shown, failures, job)
    columns = runs.columns(posterior.draws, seed)
    columns = {name: design.shown(problem.plates_of[name], columns[name]) for name in shown}
    why = "it was not asked for. Name it in targets=."
    absent = {name: why for name in everything if name not in columns}
    members = posterior.members if given is None and not ahead else design.shown_members()
    return Draws(columns, "The prediction", absent, warnings, members)


def _runnable(posterior: Posterior) -> Task:
    model = posterior.model
    task = (
        model if isinstance(model, Task) else model.runnable or model.require_task("fa.predictive")
    )
    if task.simulator is None and task.program is None:
        raise UnsupportedError(f"This task has no simulator to run. {SECOND_SIMULATOR}")
    return task


def _replaced_priors(
    task: Task, posterior: Posterior, fresh: Mapping[Name, Array]
) -> dict[Name, Distribution]:
    """Those of `infer(priors=)` from which some new member has to be drawn."""
    priors = {n: prior for n, prior in posterior.priors.items() if n in fresh and fresh[n].any()}
    for name, prior in priors.items():
        site = task.sites[name]
        batch = site.shape[: len(site.shape) - len(prior.event_shape)]
        if batch + prior.noise_shape != site.noise_shape:
            raise UnsupportedError(
                f"New values of {name!r} cannot be drawn from {prior!r}, which takes other noise "
                "than the simulator's own prior. Write the new prior in the simulator."
            )
    return priors


def _outcomes(posterior: Posterior) -> list[Name]:
    """The sites that were observed, with their gaps, or else all that could have been."""
    problem = posterior.problem
    candidates = [n for n in problem.schema if n not in {*problem.targets, *problem.known_inputs}]
    observed = observed_sites(posterior)
    stems = [sites for sites in stems_of(candidates).values() if not observed.isdisjoint(sites)]
    return [name for sites in stems for name in sites] or candidates


def _with_affected(
    task: Task, graph: SiteGraph, design: NewDesign, fresh: dict[Name, Array], ahead: int | None
) -> dict[Name, Array]:
    """Also draw afresh the latent values that no longer hold, now that inputs have changed."""
    changed = {name: mask for name, mask in design.changed.items() if mask.any()}
    if not changed:
        return fresh
    if ahead:
        raise InvalidValueError(
            f"given= changes {next(iter(changed))!r}, on which the observed steps depend. With "
            "ahead=, give only the inputs of the steps to come."
        )
    members, affected = design.groups.members, {task.sites[n].index: m for n, m in changed.items()}

    def add(site: Site, mask: Array) -> None:
        axes = max(mask.ndim, len(members.plates_of(site.name)))
        before = affected.get(site.index, np.array(False))
        affected[site.index] = with_axes_to(before, axes) | with_axes_to(mask, axes)

    for name, mask in changed.items():
        # A trial without a label has nothing but its inputs to be known by.
        plate = next(reversed(members.plates_of(name)), None)
        names = plate.sites if plate and plate.name not in design.table.labels else ()
        if all(members.plates_of(other)[-1] == plate for other in names):
            for other in names:
                add(task.sites[other], mask)
    for site in task.ordered_sites:
        parents = graph.direct[site.index]
        for parent in () if isinstance(parents, range) else affected.keys() & parents:
            add(site, affected[parent])
    for index, mask in list(affected.items()):  # a scan's state carries a change to all later steps
        ordered = [plate.ordered for plate in members.plates_of(task.ordered_sites[index].name)]
        for later in graph.in_scan_with(index) if any(ordered) else ():
            axis = ordered.index(True)
            steps = mask.any(tuple(range(axis + 1, mask.ndim)))
            add(task.ordered_sites[later], np.logical_or.accumulate(steps, axis))
    return {n: mask | affected.get(task.sites[n].index, False) for n, mask in fresh.items()}


def _untraced_inputs(
    task: Task, graph: SiteGraph, design: NewDesign, fresh: Mapping[Name, Array]
) -> tuple[str, ...]:
    """A warning if a latent value was kept that may depend on a changed input."""
    for changed in (task.sites[name] for name, mask in design.changed.items() if mask.any()):
        for site in (task.sites[name] for name, mask in fresh.items() if not mask.all()):
            parents = graph.direct[site.index]
            if isinstance(parents, range) and changed.index in parents:
                return (
                    f"{site.name!r} keeps its posterior values, which is wrong if it depends on "
                    f"{changed.name!r}. Tracing stopped before it: see task.compilation.",
                )
    return ()


def _require_known_causes(
    task: Task,
    graph: SiteGraph,
    fixed: Mapping[Name, Array],
    fresh: Mapping[Name, Array],
    shown: Sequence[Name],
    observed: set[Name],
    ahead: int | None,
) -> None:
    """A site that the posterior lacks is drawn from its prior, so nothing kept may inform it."""
    sites = task.ordered_sites
    if ahead and any(axis.ordered for site in sites[task.unseen_from :] for axis in site.plates):
        raise UnsupportedError(
            "Hidden randomness (an await, rng() or an unseeded generator) may reach the scan's "
            "state, so the posterior does not tell where it ended. Make each draw a site with "
            f"sample(). {SECOND_SIMULATOR}"
        )
    lacking = {s.index for s in sites if s.name not in fixed and s.name not in observed}
    if not any(sites[index].random and sites[index].name not in shown for index in lacking):
        return
    kept = [task.sites[name].index for name, mask in fresh.items() if not mask.all()]
    informed = graph.ancestors(kept, through=lacking)
    for name in shown:
        site = task.sites[name]
        if name in fixed and not (name in fresh and fresh[name].any()):
            continue
        for index in graph.ancestors([site.index], through=lacking) & informed & lacking:
            # A new member of a plate has new hidden sites, unless a scan's state brings old ones.
            own = name in fixed and sites[index].plates == site.plates
            carried = any(index in graph.ancestors(past, lacking) for past in graph.lagged.values())
            if sites[index].random and (carried or not own):
                raise UnsupportedError(
                    f"{name!r} may depend on {sites[index].name!r}, about which the data say "
                    "something, but which the posterior does not hold. Take it out of hidden=, or "
                    f"use an exact posterior. {SECOND_SIMULATOR}"
                )
