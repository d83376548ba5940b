"""Runs a task once for each draw, with some sites held at that draw's values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.causal.finite_check import FiniteCheck
from foerster_async.causal.groups import Groups
from foerster_async.compiler.interpreter import Rows, Site
from foerster_async.compiler.task import Task
from foerster_async.data.failures import Failures
from foerster_async.errors import SimulationError
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream
from foerster_async.simulation.collection import in_own_types
from foerster_async.simulation.pieces import RowSpec
from foerster_async.simulation.replay import Part, Replay, join
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.simulate import Options, collect

MOST_ATTEMPTS = 100
Columns = Mapping[Name, Array]


@dataclass(frozen=True)
class ConditionedRuns:
    task: Task
    fixed: Columns
    fresh: Mapping[Name, Array]
    """For a fixed site, the members that are drawn all the same."""
    priors: Mapping[Name, Distribution]
    """What those members are drawn from, where the posterior replaced the simulator's prior."""
    groups: Groups
    shown: Sequence[Name]
    failures: Failures
    """As in training. Where failed rows were dropped, the model is that of the successful runs."""
    job: Job

    def columns(self, count: int, seed: int) -> dict[Name, Array]:
        """The `shown` sites. A draw whose failure may be dropped is run again, on fresh noise."""
        parts: list[Part] = []
        left, fixed = np.arange(count), self.fixed
        run = self._run_boundary if self.task.boundary else self._run_compiled
        for attempt in range(MOST_ATTEMPTS):
            done, made = run(len(left), Seeding(seed, Stream.PREDICTIVE, (attempt,), fixed))
            parts += [(left[done], made)] if len(done) else []
            if not len(left := np.delete(left, done)):
                return join(count, parts)
            fixed = {name: column[left] for name, column in self.fixed.items()}
        raise SimulationError(
            f"The simulator failed {MOST_ATTEMPTS} times in a row for {len(left):,} of the draws, "
            f"the first being draw {left[0]}. Repair it for those values, or train for longer."
        )

    def _run_compiled(self, count: int, seeding: Seeding) -> tuple[Array, Columns]:
        """The draws that succeeded, and their values."""
        task, fixed, succeeded = self.task, seeding.given, np.ones(count, bool)
        fresh = {name: mask for name, mask in self.fresh.items() if mask.any()}

        def fail(row: int, error: Exception) -> None:
            if RowSpec(task, seeding, self.failures).is_fatal(error):
                raise error
            succeeded[row] = False

        noise = noise_from(task.ordered_sites[0], task, seeding, count)
        run = Replay(task, noise, self.job, self.shown, None, seeding, phase="predict")
        plan = task.plan(None, [name for name in fixed if name not in fresh])
        made = run.everything(
            plan, lambda rows: _Holding(rows, fixed, fresh, self.priors, self.groups), fail
        )
        made = made if succeeded.all() else {name: c[succeeded] for name, c in made.items()}
        raw = {name: column for name, column in made.items() if task.sites[name].raw}
        return np.flatnonzero(succeeded), made | in_own_types(task, raw, self.job)

    def _run_boundary(self, count: int, seeding: Seeding) -> tuple[Array, Columns]:
        task = self.task
        assert task.boundary is not None
        if task.boundary.model is not task.simulator and task.targets:  # a function takes no others
            given = {name: seeding.given[name] for name in (*task.targets, *task.known_inputs)}
            seeding = Seeding(seeding.seed, seeding.stream, seeding.path, given)
        rows = collect(
            task, range(count), seeding, Options(self.failures, phase="predict"), self.job
        )
        return rows.kept_indices(), rows.bank().columns if len(rows.kept_indices()) else {}


def noise_from(first: Site, task: Task, seeding: Seeding, count: int) -> Array:
    """Noise that is zero before a site, so that a seed means the same whatever comes before it.

    That may be the inputs of a second simulator, or a design, which a saved program lacks.
    """
    noise = seeding.noise(task.noise_width - first.noise_start, 0, count)
    return np.pad(noise, ((0, 0), (first.noise_start, 0))) if first.noise_start else noise


class _Holding(FiniteCheck):
    """Holds the `fixed` sites at their values, except for the members that `fresh` marks."""

    def __init__(
        self,
        rows: Rows,
        fixed: Columns,
        fresh: Mapping[Name, Array],
        priors: Mapping[Name, Distribution],
        groups: Groups,
    ) -> None:
        super().__init__(rows, {n: c for n, c in fixed.items() if n not in fresh}, groups.ragged)
        self._fixed = fixed
        self._fresh = fresh
        self._priors = priors

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        if site.name in self._fresh and not self.in_part(self._fresh[site.name], 0).any():
            return self.select(self._fixed[site.name])
        distribution = self._priors.get(site.name, distribution)
        return self._mixed(site, super().sample(site, distribution, noise))

    def deterministic(self, site: Site, value: Any) -> Any:
        return self._mixed(site, super().deterministic(site, value))

    def _mixed(self, site: Site, made: Any) -> Any:
        if site.name not in self._fresh:
            return made
        fresh = self.in_part(self._fresh[site.name], len(site.shape))
        return made if fresh.all() else np.where(fresh, made, self.select(self._fixed[site.name]))
