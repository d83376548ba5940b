"""Runs of the simulator with some sites set, and the densities of those sites."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Enough, Interpreter, Rows, Site
from foerster_async.compiler.task import Task
from foerster_async.errors import FoersterError, SimulationError, UnsupportedError
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.replay import Replay, as_column, each_row, join
from foerster_async.simulation.rows import Row
from foerster_async.simulation.seeding import Seeding

PRIOR, DATA = range(2)
INSTEAD = "Use the learned posterior, and check it with fa.validate."


class OutOfTime(Exception):
    """The deadline has passed."""


@dataclass(frozen=True)
class Setting:
    """What a run does at each site. A site that is named nowhere is drawn from its noise."""

    given: Mapping[Name, Array] = field(default_factory=dict)
    """Columns of values."""
    only: Mapping[Name, Array] = field(default_factory=dict)
    """For a site that is partly drawn, the elements that are given."""
    terms: Mapping[Name, Sequence[tuple[int, Array | None]]] = field(default_factory=dict)
    """The total, PRIOR or DATA, that a site's log density adds to, and for which events."""
    watch: Callable[[Site, Distribution, Any], None] | None = None
    """Is shown each site that is drawn."""


def no_density(site: Site) -> UnsupportedError:
    return UnsupportedError(
        f"Site {site.name!r} at {site.location} is implicit: its distribution can draw but has no "
        f"density, which refine needs. Give it a distribution with a log_prob. Otherwise: {INSTEAD}"
    )


class Scorer(Interpreter):
    """Adds log densities to `totals`, (2, rows). An impossible row gets -inf, and ends there."""

    def __init__(self, rows: Rows, setting: Setting, totals: Array) -> None:
        super().__init__(rows, setting.given)
        self._setting = setting
        self._single = isinstance(rows, int)
        self._totals = totals[:, rows]
        self._totals[:] = 0

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        axes = len(site.shape) - len(distribution.event_shape)
        if (valid := distribution.valid()) is not True and not np.all(valid):
            self._add(DATA, np.where(valid, 0, -np.inf), site.shape[:axes], None)
        if (column := self.given.get(site.name)) is None:
            value = distribution.push(noise)
            if self._setting.watch:
                self._setting.watch(site, distribution, value)
            return value
        value = self.select(column)
        if (only := self._setting.only.get(site.name)) is not None:
            value = np.where(only, value, distribution.push(noise))
        elif not self._single and not column.strides[0]:
            value = value[:1]  # what depends on the data alone is then computed once
        if terms := self._setting.terms.get(site.name):
            density = distribution.log_prob(value)
            if density is None:
                raise no_density(site)
            for total, events in terms:
                self._add(total, density, site.shape[:axes], events)
        return value

    def _add(self, total: int, density: Any, shape: tuple[int, ...], events: Array | None) -> None:
        if events is not None:
            density = np.where(events, density, 0)
        if shape:
            leading = self._totals.shape[1:]
            density = np.broadcast_to(density, leading + shape).reshape(*leading, -1).sum(-1)
        self._totals[total] += density
        if self._single and not density > -math.inf:
            raise Enough


class Runner:
    """Batched where the program allows, and otherwise row by row."""

    def __init__(self, task: Task, job: Job, seeding: Seeding, drops: bool) -> None:
        """With `drops`, failed rows were left out of training, so they are impossible."""
        self.task = task
        self.job = job
        self.seeding = seeding
        self.deadline = math.inf
        self.evaluations = 0
        self._drops = drops

    def check(self) -> None:
        self.job.check()
        if self.job.seconds > self.deadline:
            raise OutOfTime

    def report(self, phase: str) -> None:
        self.job.report(phase, self.evaluations, None)

    def run(
        self,
        noise: Array,
        setting: Setting,
        reach: Sequence[Name],
        keep: Sequence[Name] = (),
        exploring: bool = False,
    ) -> tuple[Array, dict[Name, Array]]:
        """The two totals and the columns in `keep`, which mean nothing in impossible rows.

        The sites in `reach` are run, and their ancestors. While `exploring`, the values may lie
        far beyond any that the simulator was written for, so an arithmetic error is impossibility.
        """
        self.check()
        self.evaluations += len(noise)
        task, totals = self.task, np.zeros((2, len(noise)))

        def interpret(rows: Rows) -> Interpreter:
            return Scorer(rows, setting, totals)

        async def run_row(index: int, has_loop: bool) -> Mapping[Name, Any] | None:
            if self.job.seconds > self.deadline:  # raised below, since this may be on the loop
                return None
            row = Row(task, self.seeding, index, noise[index])
            try:
                await row.run(has_loop, interpret(index), last)
            except Exception as error:
                if not self._forgives(error, exploring):
                    raise
                totals[DATA, index] = -np.inf
            return {n: row.values[n] for n in keep} if totals[:, index].sum() > -np.inf else None

        last = max(reach, key=lambda name: task.sites[name].index)
        guarded = task.compilation.vectorized and task.program and task.program.guards
        plan = task.plan(None if guarded else reach)
        pieces, left = Replay(task, noise, self.job, keep).batches(plan, interpret)
        indices = np.flatnonzero(left)
        with np.errstate(all="ignore"):
            rows = each_row(indices.tolist(), run_row, self.job) if len(indices) else []
            totals[:, ~(totals.sum(0) > -np.inf)] = -np.inf
        self.check()
        if filler := next(filter(None, rows), None):
            single = {name: not task.sites[name].shape or task.sites[name].raw for name in keep}
            columns = {n: as_column([(row or filler)[n] for row in rows], single[n]) for n in keep}
            pieces.append((indices, columns))
        return totals, join(len(noise), pieces) if pieces else {}

    def _forgives(self, error: Exception, exploring: bool) -> bool:
        if isinstance(error, FoersterError) and not isinstance(error, SimulationError):
            return False
        return self._drops or (exploring and isinstance(error, ArithmeticError | ValueError))
