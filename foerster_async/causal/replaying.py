"""Replays a compiled simulator on abducted noise, under one world's interventions.

Noise gives a factual value back only up to rounding. So the facts are replayed first, which gives
each site's *echo*, and wherever a world's replay equals the echo it keeps the factual value. A
batch and a single row round differently, so each has its own echoes.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from foerster_async.causal.draws import Columns, Draw, SoFar
from foerster_async.causal.facts import Facts
from foerster_async.causal.finite_check import FiniteCheck
from foerster_async.causal.interventions import POLICY, REPLACE, Change, Kind
from foerster_async.causal.lifting import OUTPUT, Lifted, lift
from foerster_async.causal.lineage import Scope
from foerster_async.compiler.interpreter import Interpreter, Rows, Site
from foerster_async.errors import UnsupportedError
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name, NameIndex
from foerster_async.model.plates import Stacked, split
from foerster_async.model.supports import Array, Count, Finite, Shape
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.replay import Replay, as_column, join

FEWEST_TRACED = 16_384
"""Below this many draws, calling a policy for each is quicker than tracing it."""


class Replayer:
    """What the worlds of one call share. Each must give `targets`, or else every fact."""

    def __init__(
        self, facts: Facts, trials: Mapping[Name, int], targets: Collection[Name], job: Job
    ) -> None:
        task = facts.task
        self.facts = facts
        self.job = job
        self.names = NameIndex(task.sites)
        self.trials = trials
        self._wanted = targets or {*task.schema, *task.problem.derived} - facts.unknown.keys()
        self._stop = max((task.sites[name].index + 1 for name in targets), default=len(task.sites))
        self._run = facts.replay(job, self._stop)
        self._size = plan.rows(task.noise_width) if (plan := task.plan()) else None
        unrecovered = facts.unrecovered
        self._echoing = [
            name
            for name in self._run.names
            if facts.values[name].dtype.kind == "f" and name not in unrecovered
        ]
        self._batch_echoes: dict[Name, Array] | None = None
        self._batch_failed = np.ones(facts.count, bool)
        self._row_echoes: dict[Name, Array] = {}
        self._row_echoed = np.zeros(facts.count, bool)

    def kind_of(self, name: Name) -> Kind:
        site, column = self.facts.task.sites[name], self.facts.values.get(name)
        dtype = np.dtype(object if site.raw else float) if column is None else column.dtype
        if name in self.trials:
            return Kind(name, (self.trials[name], *site.shape[1:]), dtype, site.shape[0])
        return Kind(name, site.shape, dtype)

    def prepare(self, changes: Mapping[Name, Change]) -> "World":
        """Refuses what cannot be answered, before anything is run."""
        sites = self.facts.task.sites
        for name, change in changes.items():
            if change.kind == REPLACE:
                change.require_noise(sites[name].noise_shape)
        # The trace takes a deterministic label for a constant, and so lacks its edges.
        labels = [n for n, c in changes.items() if not c.site.numeric and not sites[n].random]
        return self._world(changes, min((sites[n].index for n in labels), default=len(sites)))

    def run(self, world: "World") -> tuple[dict[Name, Array], Mapping[Name, str]]:
        """The world's columns, and the reason for each site that has none."""
        while True:
            try:
                made = self._replay(world)
                break
            except _Untraced as untraced:
                world = self._world(world.changes, untraced.index)
        values: dict[Name, Array] = {}
        rest = _Intervening(slice(0, self.facts.count), world, {})
        rest.values = values
        for site in self.facts.task.ordered_sites[: self._stop]:
            name, fact = site.name, self.facts.values.get(site.name)
            if name in made:
                values[name] = made[name]
            elif name in world.changes and name not in world.scope.lost:
                values[name] = rest.intervene(world.changes[name], fact)  # past hidden randomness
            elif fact is not None:
                values[name] = fact
        return {n: c for n, c in values.items() if n not in world.scope.lost}, world.scope.lost

    def _world(self, changes: Mapping[Name, Change], dense_from: int) -> "World":
        scope = self.facts.lineage.scope(changes, dense_from)
        for name, reason in scope.lost.items():
            if name in self._wanted:
                raise UnsupportedError(
                    f"{name!r} cannot be replayed: {reason} To ask only for other sites, pass "
                    "targets=."
                )
        return World(self, changes, scope, dense_from)

    def _replay(self, world: "World") -> dict[Name, Array]:
        facts, task = self.facts, self.facts.task
        names = [name for name in self._run.names if name not in world.kept]
        if not names:
            return {}
        run = dataclasses.replace(self._run, names=names)
        plan = None
        if task.compilation.vectorized and world.dense_from >= len(task.sites):
            # A policy has to be shown every site. Only a plan for all sites checks their guards.
            policies = any(change.kind == POLICY for change in world.changes.values())
            plan = task.plan(None, [] if policies else list(world.kept))
        echoes = self._echo_batches() if plan else {}
        pieces, left = run.batches(plan, lambda rows: _Intervening(rows, world, echoes), self._size)
        indices = np.flatnonzero(left | self._batch_failed)
        plain = self._echo_rows(indices)
        for rows, columns in run.rows(indices, lambda row: _Intervening(row, world, plain)):
            kept = {
                name: np.where(column == plain[name][rows], facts.values[name][rows], column)
                for name, column in columns.items()
                if name in plain and not task.sites[name].random and name not in world.changes
            }
            pieces.append((rows, {**columns, **kept}))
        return join(facts.count, pieces)

    def _echo_batches(self) -> dict[Name, Array]:
        if self._batch_echoes is None:
            self._batch_echoes = echoes = self._blank()
            _, self._batch_failed = self._run.batches(
                self.facts.task.plan(), lambda rows: _Echoing(rows, self.facts, echoes), self._size
            )
        return self._batch_echoes

    def _echo_rows(self, indices: Array) -> dict[Name, Array]:
        fresh = indices[~self._row_echoed[indices]]
        if len(fresh):
            self._row_echoes = echoes = self._row_echoes or self._blank()
            run = dataclasses.replace(self._run, names=())
            run.rows(fresh, lambda row: _Echoing(row, self.facts, echoes))
            self._row_echoed[fresh] = True
        return self._row_echoes

    def _blank(self) -> dict[Name, Array]:
        return {name: np.full(self.facts.values[name].shape, np.nan) for name in self._echoing}


class World:
    """One world's interventions, with all that follows from them before any run."""

    def __init__(
        self, replayer: Replayer, changes: Mapping[Name, Change], scope: Scope, dense_from: int
    ) -> None:
        self.replayer = replayer
        self.changes = changes
        self.scope = scope
        self.dense_from = dense_from
        self.kept = {
            name: column
            for name, column in replayer.facts.values.items()
            if name in scope.lost or not (name in changes or name in scope.replayed)
        }
        self._policies: dict[Name, Lifted | None] = {}

    def decide(self, change: Change, so_far: SoFar, count: int) -> Array:
        """A policy's value in each row of a batch."""
        job, name, columns = self.replayer.job, change.site.name, Columns(so_far)
        lifted = self._policies.get(name)
        untried = name not in self._policies and self.replayer.facts.count >= FEWEST_TRACED
        if untried or (lifted and not lifted.covers(columns)):
            lifted = None
            with contextlib.suppress(Exception):  # the calls below raise it as it is
                lifted = lift(change.value, columns, count, job, simulates=False)
            lifted = self._policies[name] = lifted if lifted and lifted.task.plan() else None
        if lifted:
            given, task = lifted.given(columns, count), lifted.task
            run = Replay(task, np.broadcast_to(0.0, (count, task.noise_width)), job, [OUTPUT])
            pieces, left = run.batches(
                task.plan(None, list(given)), lambda r: FiniteCheck(r, given)
            )
            if not left.any():
                return join(count, pieces)[OUTPUT]
        with job.interruptible():
            decided = [change.value(Draw(columns, row)) for row in range(count)]
        return as_column(decided, not change.site.shape)


class _Untraced(Exception):
    """A site took a value that the trace never tried, so the graph after it says nothing."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Echoing(Interpreter):
    def __init__(self, rows: Rows, facts: Facts, echoes: Mapping[Name, Array]) -> None:
        super().__init__(rows, facts.values)
        self._echoes = echoes
        self._unexplained = facts.lineage.unexplained

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        if site.name in self._echoes:
            self._echoes[site.name][self.rows] = distribution.push(noise)
        return self.select(self.given[site.name])

    def deterministic(self, site: Site, value: Any) -> Any:
        if site.name in self._echoes:
            self._echoes[site.name][self.rows] = value
        if type(self.rows) is int and site.name not in self._unexplained:
            return value
        return self.select(self.given[site.name])


class _Intervening(FiniteCheck):
    def __init__(self, rows: Rows, world: World, echoes: Mapping[Name, Array]) -> None:
        super().__init__(rows, world.kept)
        self.values: dict[Name, Any] = {}
        self._world = world
        self._facts = world.replayer.facts
        self._echoes = echoes
        self._batch = () if isinstance(rows, int) else (rows.stop - rows.start,)

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        name, change = site.name, self._world.changes.get(site.name)
        if change and change.kind == REPLACE and name not in self.given:
            value = self._unless_echo(name, change.push(noise, self._batch))
        elif name in self._world.scope.replayed:
            value = self._unless_echo(name, super().sample(site, distribution, noise))
        else:
            value = self.select(self._facts.values[name])
        if change and name not in self.given:
            value = self.intervene(change, value)
            self._check_traced(site, change, distribution, value)
        self.values[name] = value
        return value

    def deterministic(self, site: Site, value: Any) -> Any:
        name, change = site.name, self._world.changes.get(site.name)
        replayed = name in self._world.scope.replayed
        if replayed and (self._batch or change):
            value = self._unless_echo(name, super().deterministic(site, value))
        elif not replayed and (self._batch or change or self._is_opaque(name)):
            value = self.select(self._facts.values[name])
        # Otherwise a single row goes on with the simulator's own object, such as a list.
        if change and name not in self.given:
            value = self.intervene(change, value)
            self._check_traced(site, change, None, value)
        self.values[name] = value if site.raw or not site.shape else np.asarray(value)
        return value.copy() if change and not self._batch and type(value) is np.ndarray else value

    def intervene(self, change: Change, made: Any) -> Any:
        if change.kind == POLICY:
            world = self._world
            names, trials = world.replayer.names, world.replayer.trials
            so_far = SoFar(names, self.values, world.scope.lost, trials, len(self._batch))
            made = (
                world.decide(change, so_far, *self._batch) if self._batch else change.value(so_far)
            )
        return change.apply(made, self._batch)

    def _is_opaque(self, name: Name) -> bool:
        return name in self._facts.lineage.unexplained or name in self._world.scope.lost

    def _unless_echo(self, name: Name, value: Any) -> Any:
        if name not in self._echoes:
            return value
        same = np.asarray(value == self._echoes[name][self.rows])
        if not self._batch and not same.ndim:
            return self.select(self._facts.values[name]) if same else value
        return np.where(same, self._facts.values[name][self.rows], value) if same.any() else value

    def _check_traced(
        self, site: Site, change: Change, distribution: Distribution | None, value: Any
    ) -> None:
        """The program holds only for values that the site could have had by itself."""
        kind = change.site.dtype.kind
        if self._batch:
            if change.site.numeric and value.dtype.kind != kind:
                self.doubtful = True
            elif distribution is not None:
                density = distribution.log_prob(value)
                if density is None:
                    self.doubt(~distribution.support(site.shape).contains(value) | (kind != "f"))
                else:
                    self.doubt(~(density > -np.inf))
        elif site.index < self._world.dense_from:
            if distribution is None:
                untraced = kind == "b" and np.asarray(value).dtype.kind != "b"
            else:
                untraced = site.index < self._facts.traced and _is_new(
                    distribution, value, site.shape
                )
            if untraced:
                raise _Untraced(site.index)


def _is_new(distribution: Distribution, value: Any, shape: Shape) -> bool:
    """Whether a discrete site could never have had this value."""
    if isinstance(distribution, Stacked):
        trials = zip(distribution.parts, split(value), strict=True)
        return any(_is_new(part, one, shape[1:]) for part, one in trials)
    support = distribution.support(shape)
    discrete = isinstance(support, Finite | Count)
    return discrete and not support.contains(as_column([value], not shape)).all()
