"""`fa.abduct`."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from foerster_async.causal.boundaries import BoundaryFacts
from foerster_async.causal.compiled_facts import CompiledFacts
from foerster_async.causal.draws import Draws, require_room
from foerster_async.causal.facts import Facts
from foerster_async.causal.groups import Groups
from foerster_async.causal.known import known_columns, observed_sites
from foerster_async.compiler.task import Task
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.inference.posterior import Posterior, require_whole_series
from foerster_async.model.names import Name, Names, label
from foerster_async.model.supports import Array
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.display import Card, Displayed
from foerster_async.runtime.progress import OnProgress
from foerster_async.runtime.seeds import resolve_seed


@dataclass(frozen=True, eq=False, repr=False)
class Abduction(Displayed):
    """The noise behind each draw of a posterior, from `fa.abduct`. `fa.worlds` replays it."""

    posterior: Posterior
    """The posterior whose draws the noise explains."""
    seed: int
    """The seed of the noise that had to be drawn: that of discrete and hidden sites."""
    kept: Array
    """Indices into the posterior's draws: all of them, unless impossible ones were dropped."""
    facts: Facts
    """The library's own form of the noise. Read `noise` and `values` instead."""

    @functools.cached_property
    def noise(self) -> Draws:
        """Each random site's noise, which is standard normal under the prior."""
        columns = self.facts.noise_columns()
        absent = {name: why for name, why in self.facts.unrecovered.items() if name not in columns}
        return self.draws_of(columns, "The noise", absent)

    @functools.cached_property
    def values(self) -> Draws:
        """Each site's factual value."""
        return self.draws_of(self.facts.value_columns(), "The factual world", self.facts.unknown)

    def draws_of(
        self, columns: Mapping[Name, Array], where: str, absent: Mapping[Name, str]
    ) -> Draws:
        """Columns as `Draws`, with these warnings and the observation's groups."""
        return Draws(columns, where, absent, self.warnings, self.facts.groups.members)

    @property
    def couplings(self) -> Mapping[Name, str]:
        """For each site with noise, how that noise becomes its value."""
        return {name: self.facts.couplings[name] for name in self.noise}

    @property
    def draws(self) -> int:
        """The number of draws, less any that were dropped as impossible."""
        return len(self.kept)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The posterior's warnings, and one more if draws were dropped as impossible."""
        total = self.posterior.draws
        dropped = f"{total - self.draws:,} of {total:,} draws were impossible, and were dropped."
        return (*self.posterior.warnings, *([dropped] if self.draws < total else []))

    def _card(self) -> Card:
        rows = ((label(name), coupling) for name, coupling in self.couplings.items())
        return Card(repr(self)[1:-1], ("site", "coupling"), rows, len(self.noise), self.warnings)

    def __repr__(self) -> str:
        return f"<Abduction of {len(self.noise):,} sites in {self.draws:,} draws>"


async def abduct(
    fitted: Fitted | Task,
    posterior: Posterior,
    *,
    targets: Names | None = None,
    impossible: str = "error",
    seed: int | None = None,
    on_progress: OnProgress | None = None,
) -> Abduction:
    """Recover each draw's noise from all its latents and the data.

    Discrete noise is drawn from its conditional distribution. Pass the result to `fa.worlds` in
    place of the posterior, so that several calls share their noise. Cancellation propagates.

    Args:
        fitted: The model or task that the posterior came from. It must be declared `causal=True`.
        posterior: What `infer` gave.
        targets: The sites whose noise must be found, or else it is an error. By default they are
            all the variables.
        impossible: What to do with a draw that the simulator cannot give: `"error"` or `"drop"`.
        seed: Fixes the noise that has to be drawn, which is that of discrete and hidden sites.
        on_progress: A plain or async function that is given each `Progress`.
    """
    task = causal_task(fitted, posterior, "abduct")
    if impossible not in ("error", "drop"):
        raise InvalidValueError(f"impossible must be 'error' or 'drop', not {impossible!r}.")
    needed = task.schema if targets is None else task.problem.names.expand(targets, "targets")
    fixed = resolve_seed(seed)

    def work(job: jobs.Job) -> Abduction:
        abduction = recover(task, posterior, impossible == "drop", fixed, job)
        for name, reason in abduction.facts.unrecovered.items():
            if name in needed and name not in task.problem.given:
                raise UnsupportedError(
                    f"The noise behind {name!r} cannot be abducted: {reason} To do without it, "
                    "pass targets=, or give the posterior straight to fa.worlds."
                )
        return abduction

    return await jobs.run(work, on_progress)


def causal_task(fitted: Fitted | Task, posterior: Posterior, action: str) -> Task:
    if not isinstance(fitted, Task):
        instance("fitted", fitted, Fitted, "fa.train or fa.load")
    instance("posterior", posterior, Posterior, "fa.infer")
    require_whole_series(posterior, f"fa.{action}")
    # A task with no design= was compiled anew for the observation, and the posterior has that one.
    request = getattr(fitted, "request", None)
    if request and posterior.task and request.simulator is posterior.task.simulator:
        fitted = posterior.model
    task = fitted if isinstance(fitted, Task) else fitted.require_task(f"fa.{action}")
    if not task.causal:
        raise UnsupportedError(
            f"fa.{action} needs a task that is declared causal, since data cannot tell which way "
            "causes run. If each site is a mechanism with its own noise, pass causal=True to "
            f"fa.{'boundary' if task.boundary else 'compile'}, and train again."
        )
    if cause := task.problem.difference(posterior.problem):
        raise InvalidValueError(
            f"The posterior comes from another task than the model. {cause} Pass the model that "
            "made it."
        )
    return task


def recover(task: Task, posterior: Posterior, drop: bool, seed: int, job: jobs.Job) -> Abduction:
    """All the noise that can be had."""
    count, groups = posterior.draws, Groups(posterior.members)
    table = groups.members.table
    task = task.resized(table.lengths)
    require_room(count * task.noise_width)
    job.report("abduct", 0, count)
    known, observed = known_columns(task, posterior, groups), observed_sites(posterior)
    facts = (
        BoundaryFacts(task, groups, known, seed)
        if task.boundary
        else CompiledFacts(task, groups, known, observed | set(known), seed)
    )
    for name in (name for name in known if name in observed and not task.sites[name].raw):
        value = table.values[name]  # which is NaN past the end of a list
        wrong = (known[name] != value) & (value == value) & table.present[name]
        facts.contradict(name, slice(None), wrong, "contradicts its observed value")
        if name in table.bounds:
            low, high = table.bounds[name]
            outside = (known[name] < low) | (known[name] > high)
            facts.contradict(name, slice(None), outside, "lies outside its observed interval")
    facts.priors = posterior.priors
    facts.abduct(job)
    job.report("abduct", count, count)
    faults = facts.impossible
    kept = np.flatnonzero(~np.any([np.zeros(count, bool), *faults.values()], 0))
    if faults and not (drop and len(kept)):
        words, wrong = next(iter(faults.items()))
        repair = (
            "Refine the posterior, or leave them out with fa.abduct(..., impossible='drop')."
            if len(kept)
            else "Check the data. An observed site needs noise of its own to have counterfactuals."
        )
        raise UnsupportedError(
            f"{words} in {wrong.sum():,} of {count:,} draws, first in draw {np.argmax(wrong)}. "
            f"Over all sites, no noise explains {count - len(kept):,} of the draws. {repair}"
        )
    if faults:
        facts.keep(kept)
    return Abduction(posterior, seed, kept, facts)
