"""Policies: what they are shown of a run, and how they are called for a batch."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from foerster_async.causal.changes import Change, SiteType
from foerster_async.causal.facts import Facts
from foerster_async.causal.finite_check import FiniteCheck
from foerster_async.causal.lifting import OUTPUT, Columns, Draw, Lifted, lift
from foerster_async.compiler.interpreter import Rows, Site
from foerster_async.errors import UnknownNameError, UnsupportedError
from foerster_async.model.names import Name, NameIndex
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.replay import Replay, as_column, join

FEWEST_TRACED = 16_384
"""Below this many draws, calling a policy for each is quicker than tracing it."""


class History(Mapping[Name, Any]):
    """The sites that a run has passed. A stem or a scan gives those that it has so far."""

    def __init__(
        self, names: NameIndex, facts: Facts, lost: Mapping[Name, str], rows: Rows
    ) -> None:
        self.sites: dict[Name, Any] = {}
        self._names = names
        self._facts = facts
        self._lost = lost
        self._rows = rows
        self._axes = int(isinstance(rows, slice))
        """The number of axes before a site's own."""
        self._done: dict[Name, tuple[slice, ...]] = {}
        """For each site in a scan, the steps that it has taken."""

    def add(self, name: Name, value: Any, part: tuple[slice, ...] = ()) -> None:
        if not part:
            self.sites[name] = value
            return
        if name not in self._done:
            self.enter_scan(self._facts.task.sites[name])
        steps = self.sites[name]
        if steps.dtype.kind in "biu":  # an intervention may make a count fractional
            steps = steps.astype(np.result_type(steps, np.asarray(value)), copy=False)
        steps[*[slice(None)] * self._axes, *part] = value
        self.sites[name], self._done[name] = steps, tuple(slice(axis.stop) for axis in part)

    def enter_scan(self, site: Site) -> None:
        """Give each site that shares this one's scan an array, with no steps taken yet."""
        depth = [axis.ordered for axis in site.plates].index(True)
        for name, column in self._facts.values.items():
            inside = site.plates[depth] in self._facts.task.sites[name].plates
            if inside and name not in self.sites:
                dtype = column.dtype if column.dtype.kind in "biuf" else object
                self.sites[name] = column[self._rows].astype(dtype)
                self._done[name] = (*[slice(None)] * depth, slice(0))

    def __getitem__(self, name: Name) -> Any:
        name = name if name in self._names else self._facts.groups.full_name(name)
        if name in self.sites:
            if name in self._lost:
                raise UnsupportedError(f"A policy cannot read {name!r}: {self._lost[name]}")
            value = self.sites[name]
            if name in self._facts.groups.ragged:
                column = value if self._axes else value[None]
                masked = self._facts.groups.members.without_absent(name, column)
                value = masked if self._axes else masked[0]
            if name in self._done:
                value = value[*[slice(None)] * self._axes, *self._done[name]]
            return value.copy() if isinstance(value, np.ndarray) and not self._axes else value
        members = self._names.members(name, "A policy")
        passed = [np.asarray(self[member]) for member in members if member in self.sites]
        if not passed:
            raise UnknownNameError(
                f"A policy sees only the sites before its own, and {name!r} is not one of them."
            )
        stacked, axis = np.stack(passed, self._axes), self._axes
        if len(passed) < len(members):
            return stacked
        grid = self._names.stacked_shape(name)
        return stacked.reshape(*stacked.shape[:axis], *grid, *stacked.shape[axis + 1 :])

    def __iter__(self) -> Iterator[Name]:
        return (name for name in self.sites if name not in self._lost)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Policy:
    """A user's function of one draw, in a world of `draws` draws."""

    def __init__(self, change: Change, draws: int, job: Job) -> None:
        self._change = change
        self._job = job
        self._worth_tracing = draws >= FEWEST_TRACED
        self._traced: Lifted | None = None

    def in_step(self, history: History, site: Site) -> Array:
        """Its value for one step of one row. The function knows no axis of steps."""
        history.enter_scan(site)
        axis = [axis.ordered for axis in site.plates].index(True)
        step = SiteType(site.name, site.shape[:axis] + site.shape[axis + 1 :], np.dtype(object))
        return np.expand_dims(step.broadcast(np.asarray(self._change.value(history))), axis)

    def in_batch(self, history: History, count: int) -> Array:
        """Its value in each row of a batch."""
        function, job, columns = self._change.value, self._job, Columns(history)
        if self._worth_tracing and not (self._traced and self._traced.covers(columns)):
            self._traced = None
            with contextlib.suppress(Exception):  # the calls below raise it as it is
                self._traced = lift(function, columns, count, job, simulates=False)
            self._worth_tracing = bool(self._traced and self._traced.plan(columns))
        if self._worth_tracing and self._traced:
            inputs, task = self._traced.inputs_from(columns, count), self._traced.task
            run = Replay(task, np.broadcast_to(0.0, (count, task.noise_width)), job, [OUTPUT])
            parts, left = run.batches(self._traced.plan(columns), lambda r: FiniteCheck(r, inputs))
            if not left.any():
                return join(count, parts)[OUTPUT]
        with job.interruptible():
            decided = [function(Draw(columns, row)) for row in range(count)]
        return as_column(decided, not self._change.site.shape)
