"""`fa.abduct`."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from foerster_async.causal.boundaries import Traces, abduct_boundary
from foerster_async.causal.draws import Draws, require_room
from foerster_async.causal.facts import Facts, abduct_sites
from foerster_async.causal.finite_check import by_row
from foerster_async.causal.lineage import observed_trials
from foerster_async.compiler.task import Task
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.inference.posterior import Posterior
from foerster_async.model.names import Name, Names
from foerster_async.model.supports import Array
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.seeds import resolve_seed


@dataclass(frozen=True, eq=False, repr=False)
class Abduction:
    """The noise behind each draw of a posterior, from `fa.abduct`. `fa.worlds` replays it."""

    posterior: Posterior
    """The posterior whose draws the noise explains."""
    seed: int
    """The seed of the noise that had to be drawn: that of discrete and hidden sites."""
    kept: Array
    """Indices into the posterior's draws: all of them, unless impossible ones were dropped."""
    record: Facts | Traces
    """The library's own form of the noise. Read `noise` and `values` instead."""

    @functools.cached_property
    def noise(self) -> Draws:
        """Each random site's noise, which is standard normal under the prior."""
        columns = self.record.noise_columns
        absent = {name: why for name, why in self.record.unrecovered.items() if name not in columns}
        return self.draws_of(columns, "The noise", absent)

    @functools.cached_property
    def values(self) -> Draws:
        """Each site's factual value."""
        unknown = self.record.unknown
        columns = {name: c for name, c in self.record.values.items() if name not in unknown}
        return self.draws_of(columns, "The factual world", unknown)

    @functools.cached_property
    def trials(self) -> Mapping[Name, int]:
        """For each site in a `repeat`, the number of trials that the observation has."""
        return observed_trials(self.record.task, self.posterior.observation)

    def draws_of(
        self, columns: Mapping[Name, Array], where: str, absent: Mapping[Name, str]
    ) -> Draws:
        """Columns as `Draws` with these warnings, less the trials that the observation lacks."""
        trimmed = {
            name: c[:, : self.trials[name]] for name, c in columns.items() if name in self.trials
        }
        return Draws({**columns, **trimmed}, where, absent, self.warnings)

    @property
    def couplings(self) -> Mapping[Name, str]:
        """For each site with noise, how that noise becomes its value."""
        return {name: self.record.couplings[name] for name in self.noise}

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

    def __repr__(self) -> str:
        return f"<Abduction of {len(self.noise):,} sites in {self.draws:,} draws>"


async def abduct(
    fitted: Fitted | Task,
    posterior: Posterior,
    *,
    targets: Names | None = None,
    impossible: str = "error",
    seed: int | None = None,
) -> Abduction:
    """Recover each draw's noise from all its latents and the data.

    Discrete noise is drawn from its conditional law. It is an error if the noise behind one of
    `targets`, by default every variable, cannot be had. So is a draw that the simulator cannot
    give, unless `impossible="drop"`. The task must be declared `causal=True`.

    Pass the result to `fa.worlds` in place of the posterior, so that several calls share their
    noise. Cancellation propagates.
    """
    task = causal_task(fitted, posterior, "abduct")
    if impossible not in ("error", "drop"):
        raise InvalidValueError(f"impossible must be 'error' or 'drop', not {impossible!r}.")
    needed = task.schema if targets is None else task.problem.names.expand(targets, "targets")
    fixed = resolve_seed(seed)

    def work(job: jobs.Job) -> Abduction:
        abduction = recover(task, posterior, impossible == "drop", fixed, job)
        for name, reason in abduction.record.unrecovered.items():
            if name in needed:
                raise UnsupportedError(
                    f"The noise behind {name!r} cannot be abducted: {reason} To do without it, "
                    "pass targets=, or give the posterior straight to fa.worlds."
                )
        return abduction

    return await jobs.run(work)


def causal_task(fitted: Fitted | Task, posterior: Posterior, action: str) -> Task:
    if not isinstance(fitted, Task):
        instance("fitted", fitted, Fitted, "fa.train or fa.load")
    instance("posterior", posterior, Posterior, "fa.infer")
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
    count, observation = posterior.draws, posterior.observation
    require_room(count * task.noise_width)
    known = dict(posterior.columns)
    observed = {name for name, present in observation.present.items() if present.any()}
    contradicted = {}
    for name in observed:
        value, present = observation.values[name], observation.present[name]
        if name in known:
            wrong = by_row((known[name] != value) & present)
            contradicted[f"{name!r} contradicts its observed value"] = wrong
        elif not task.sites[name].raw:  # an embedding that is its own features
            known[name] = np.broadcast_to(value, (count, *value.shape[1:]))
    record = (
        abduct_boundary(task, known, seed, job)
        if task.boundary
        else abduct_sites(task, known, observed | set(known), seed, job)
    )
    faults = {words: w for words, w in (contradicted | record.impossible).items() if w.any()}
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
            "Over "
            f"all sites, no noise explains {count - len(kept):,} of the draws. {repair}"
        )
    if faults:
        record.keep(kept)
    return Abduction(posterior, seed, kept, record)
