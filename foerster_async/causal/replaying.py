"""Replays a compiled simulator on abducted noise, under one world's interventions."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from foerster_async.causal.changes import POLICY, REPLACE, Change, SiteType
from foerster_async.causal.compiled_facts import CompiledFacts
from foerster_async.causal.intervening import Intervening
from foerster_async.causal.lineage import Scope
from foerster_async.causal.policies import History, Policy
from foerster_async.compiler.interpreter import Interpreter, Rows, Site
from foerster_async.errors import UnsupportedError
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name, NameIndex
from foerster_async.model.plates import Stacked, split
from foerster_async.model.supports import Array, Count, Finite, Shape
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.replay import Part, as_column, join


class Replayer:
    """What the worlds of one call share. Each must give `targets`, or else every fact."""

    def __init__(self, facts: CompiledFacts, targets: Collection[Name], job: Job) -> None:
        task = facts.task
        self.facts = facts
        self.job = job
        self.names = NameIndex(task.sites)
        self._wanted = targets or {*task.schema, *task.problem.derived} - facts.unknown.keys()
        last = max((task.sites[name].index for name in targets), default=len(task.sites) - 1)
        self._stop = max([last, *facts.lineage.graph.in_scan_with(last)]) + 1
        self._run = facts.replay(job, self._stop)
        self._size = self._run.batch_size(plan) if (plan := task.plan()) else None
        # A batch and a single row round differently, so each has its own baselines.
        self._row_baselines: dict[Name, Array] = {}
        self._has_row_baseline = np.zeros(facts.count, bool)

    def type_of(self, name: Name) -> SiteType:
        site, column = self.facts.task.sites[name], self.facts.values.get(name)
        dtype = np.dtype(object if site.raw else float) if column is None else column.dtype
        return SiteType(name, site.shape, dtype)

    def prepare(self, changes: Mapping[Name, Change]) -> "World":
        """Refuses what cannot be answered, before anything is run."""
        task, changes = self.facts.task, dict(changes)
        for name, change in changes.items():
            site = task.sites[name]
            if change.kind == REPLACE:
                change.require_noise(None if site.given else site.noise_shape)
            scans = sum(axis.ordered for axis in site.plates)
            if change.kind == POLICY and scans > (site.index < task.unseen_from):
                raise UnsupportedError(
                    f"A policy cannot follow {name!r} step by step, since it lies in two scans or "
                    "after hidden randomness. Give fa.do its values."
                )
            if change.kind == POLICY:  # what it gives for absent members means nothing
                changes[name] = change.confined(self.facts.groups.ragged.get(name))
        # The trace takes a deterministic label for a constant, and so lacks its edges.
        sites = [task.sites[name] for name, change in changes.items() if not change.site.numeric]
        labels = [site.index for site in sites if not site.random]
        return self._world(changes, min(labels, default=len(task.sites)))

    def run(self, world: "World") -> tuple[dict[Name, Array], Mapping[Name, str]]:
        """The world's columns, and the reason for each site that has none."""
        while True:
            try:
                made = self._replay(world)
                break
            except _Untraced as untraced:
                world = self._world(world.changes, untraced.index)
        rest = _Replaying(slice(0, self.facts.count), world, {})
        values = rest.history.sites
        for site in self.facts.task.ordered_sites[: self._stop]:
            name = site.name
            if name in made:
                values[name] = made[name]
            elif name in world.changes and name not in world.scope.lost:
                values[name] = rest.counterfactual(site, None)  # past hidden randomness
            elif name in self.facts.values:
                values[name] = self.facts.values[name]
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
        parts: list[Part] = []
        left = np.ones(facts.count, bool)
        # A policy in a scan may read any earlier step, and only the generator runs all in order.
        stepwise = any(axis.ordered for name in world.policies for axis in task.sites[name].plates)
        if task.compilation.vectorized and world.dense_from >= len(task.sites) and not stepwise:
            # A policy has to be shown every site. Only a plan for all sites checks their guards.
            plan = task.plan(None, [] if world.policies else list(world.kept))
            batched, failed = self._batch_baselines
            parts, left = run.batches(plan, lambda r: _Replaying(r, world, batched), self._size)
            left |= failed
        indices = np.flatnonzero(left)
        baselines = self._baselines_of_rows(indices)
        for rows, columns in run.rows(indices, lambda row: _Replaying(row, world, baselines)):
            kept = {
                name: np.where(column == baselines[name][rows], facts.values[name][rows], column)
                for name, column in columns.items()
                if name in baselines and not task.sites[name].random and name not in world.changes
            }
            parts.append((rows, {**columns, **kept}))
        return join(facts.count, parts)

    @functools.cached_property
    def _batch_baselines(self) -> tuple[dict[Name, Array], Array]:
        """The baselines, and for each row whether a batch could not give them."""
        baselines, plan = self._blank_baselines(), self.facts.task.plan()
        _, failed = self._run.batches(
            plan, lambda rows: _Baseline(rows, self.facts, baselines), self._size
        )
        return baselines, failed

    def _baselines_of_rows(self, indices: Array) -> dict[Name, Array]:
        fresh = indices[~self._has_row_baseline[indices]]
        if len(fresh):
            self._row_baselines = baselines = self._row_baselines or self._blank_baselines()
            run = dataclasses.replace(self._run, names=())
            run.rows(fresh, lambda row: _Baseline(row, self.facts, baselines))
            self._has_row_baseline[fresh] = True
        return self._row_baselines

    def _blank_baselines(self) -> dict[Name, Array]:
        values, unrecovered = self.facts.values, self.facts.unrecovered
        return {
            name: np.full(values[name].shape, np.nan)
            for name in self._run.names
            if values[name].dtype.kind == "f"
            if name not in unrecovered and not self.facts.task.sites[name].given
        }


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
        self.policies = {
            name: Policy(change, replayer.facts.count, replayer.job)
            for name, change in changes.items()
            if change.kind == POLICY
        }


class _Untraced(Exception):
    """A site took a value that the trace never tried, so the graph after it says nothing."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Baseline(Interpreter):
    """Follows the facts, and writes down what each mechanism makes of them."""

    def __init__(self, rows: Rows, facts: CompiledFacts, baselines: Mapping[Name, Array]) -> None:
        super().__init__(rows, facts.values)
        self._baselines = baselines
        self._facts = facts

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        if site.name in self._baselines:
            distribution = self._facts.priors.get(site.name, distribution)
            self._baselines[site.name][self.index] = distribution.push(noise)
        return self.select(self.given[site.name])

    def deterministic(self, site: Site, value: Any) -> Any:
        if site.name in self._baselines:
            self._baselines[site.name][self.index] = value
        if type(self.rows) is int and site.name not in self._facts.unexplained:
            return value
        return self.select(self.given[site.name])


class _Replaying(Intervening):
    def __init__(self, rows: Rows, world: World, baselines: Mapping[Name, Array]) -> None:
        facts = world.replayer.facts
        super().__init__(rows, facts, world.changes, baselines)
        self.given = world.kept
        self.history = History(world.replayer.names, facts, world.scope.lost, rows)
        self._world = world
        self._facts = facts

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        if site.name in self.given:
            return self._record(site, self.fact(site.name))
        replayed = site.name in self._world.scope.replayed
        own, distribution = distribution, self._facts.priors.get(site.name, distribution)
        mechanism = functools.partial(super().sample, site, distribution, noise)
        value = self.counterfactual(site, mechanism if replayed else None)
        if site.name in self.changes:
            self._check_traced(site, own, value)
        return self._record(site, value)

    def deterministic(self, site: Site, value: Any) -> Any:
        name, scope = site.name, self._world.scope
        changed = name in self.changes and name not in self.given
        opaque = name in self._facts.unexplained or name in scope.lost
        if changed or (self.is_batch and name in scope.replayed):
            mechanism = functools.partial(super().deterministic, site, value)
            value = self.counterfactual(site, mechanism if name in scope.replayed else None)
        elif name not in scope.replayed and (self.is_batch or opaque):
            value = self.fact(name)
        # Otherwise a single row goes on with the simulator's own object, such as a list.
        if changed:
            self._check_traced(site, None, value)
        self._record(site, value if site.raw or not site.shape else np.asarray(value))
        return (
            value.copy() if changed and not self.is_batch and type(value) is np.ndarray else value
        )

    def noise_of(self, name: Name) -> Any:
        noise = self._facts.task.sites[name].noise_in(self._facts.noise[self.rows])
        return noise if noise.ndim else noise.item()

    def decide(self, change: Change) -> Any:
        policy = self._world.policies[change.site.name]
        if self.is_batch:
            return policy.in_batch(self.history, *self.batch_shape)
        site = self._facts.task.sites[change.site.name]
        return policy.in_step(self.history, site) if self.part else change.value(self.history)

    def _record(self, site: Site, value: Any) -> Any:
        if self._world.policies:
            self.history.add(site.name, value, self.part)
        return value

    def _check_traced(self, site: Site, distribution: Distribution | None, value: Any) -> None:
        """The program holds only for values that the site could have had by itself."""
        factual = self.changes[site.name].site
        kind = factual.dtype.kind
        if self.is_batch:
            if factual.numeric and value.dtype.kind != kind:
                self.doubtful = True
            elif distribution is not None:
                density = None if site.given else distribution.log_prob(value)
                if density is not None:
                    self.doubt(site, ~(density > -np.inf))
                else:
                    outside = ~distribution.support(site.shape).contains(value)
                    self.doubt(site, outside | (kind != "f" and not site.given))
        elif site.index < self._world.dense_from:
            if distribution is None:
                untraced = kind == "b" and np.asarray(value).dtype.kind != "b"
            else:
                program = self._facts.task.program
                traced = program is not None and site.index < len(program.rules)
                untraced = traced and _is_new(distribution, value, site.shape)
            if untraced:
                raise _Untraced(site.index)


def _is_new(distribution: Distribution, value: Any, shape: Shape) -> bool:
    """Whether a discrete site could never have had this value."""
    if isinstance(distribution, Stacked):
        members = zip(distribution.parts, split(value), strict=True)
        return any(_is_new(part, one, shape[1:]) for part, one in members)
    support = distribution.support(shape)
    discrete = isinstance(support, Finite | Count)
    return discrete and not support.contains(as_column([value], not shape)).all()
