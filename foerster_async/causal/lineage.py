"""What the facts settle about each site, and what an intervention can reach."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import TypeVar

from foerster_async.causal.interventions import REPLACE, Change
from foerster_async.compiler import graph
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.task import Task
from foerster_async.data.tables import Table
from foerster_async.model.names import Name

T = TypeVar("T")


@dataclass(frozen=True)
class Scope:
    """One world's sites. Any that is neither here nor intervened on keeps its factual value."""

    replayed: set[Name]
    lost: dict[Name, str]
    """Sites whose value cannot be had, with the reason."""


class Lineage:
    """`known` are the sites with values in each draw; `seen` also has observed embeddings."""

    def __init__(self, task: Task, known: Container[Name], seen: Container[Name]) -> None:
        assert task.program is not None
        self._task = task
        sites = task.ordered_sites
        random, everyone = [site.random for site in sites], range(len(sites))
        self._parents = graph.dependencies(task.program.rules, random, (), everyone, 0).direct
        self.unknown: dict[Name, str] = {}
        """Sites whose factual value cannot be had."""
        self.noiseless: dict[Name, str] = {}
        """Random sites whose noise cannot be had."""
        self.unexplained: dict[Name, str] = {}
        """Sites whose factual inputs cannot be had."""
        informed, unknown = self._informed(seen), dict[int, str]()
        for site in sites:
            name = site.name
            cause = self._unseen(site) or _first(self._parents[site.index], unknown)
            if cause:
                self.unexplained[name] = cause
            if name not in known and (name in seen or (site.random and site.index in informed)):
                cause = _hidden(name, task)
            if cause and name not in known:
                self.unknown[name] = unknown[site.index] = cause
            # Noise that no fact depends on keeps its prior, wherever its site's inputs come from.
            if cause and site.random and site.index in informed:
                self.noiseless[name] = cause

    def scope(self, changes: Mapping[Name, Change], dense_from: int) -> Scope:
        """Every site after `dense_from` is taken to depend on all before it."""
        scope, touched, lost = Scope(set(), {}), dict[int, bool](), dict[int, str]()
        for site in self._task.ordered_sites:
            name, change = site.name, changes.get(site.name)
            parents = range(site.index) if site.index > dense_from else self._parents[site.index]
            reached = _first(parents, touched)
            if reached or change:
                touched[site.index] = True
            if change and change.kind == REPLACE:
                cause = self.noiseless.get(name) or self._unseen(site)
            elif change and not change.needs_mechanism:
                cause = None
            elif reached:
                cause = self._unseen(site) or _first(parents, lost) or self.noiseless.get(name)
                if not cause:
                    scope.replayed.add(name)
            else:
                cause = self.unknown.get(name)
            if cause:
                scope.lost[name] = lost[site.index] = cause
        return scope

    def _informed(self, seen: Container[Name]) -> set[int]:
        """The sites that are facts, or that some fact depends on."""
        informed, all_before = set(), 0
        for site in reversed(self._task.ordered_sites):
            if site.name in seen or site.index in informed or site.index < all_before:
                informed.add(site.index)
                parents = self._parents[site.index]
                if isinstance(parents, range):
                    all_before = max(all_before, len(parents))
                else:
                    informed.update(parents)
        return informed

    def _unseen(self, site: Site) -> str | None:
        if site.index < self._task.unseen_from:
            return None
        first = self._task.ordered_sites[self._task.unseen_from]
        return (
            "hidden randomness (an await, rng() or an unseeded generator) may reach every site "
            f"from {first.name!r} at {first.location} on, and cannot be replayed. Make each draw a "
            "site with sample(), or use fa.boundary with model=."
        )


def observed_trials(task: Task, observation: Table) -> dict[Name, int]:
    """For each site in a `repeat`, hidden ones too, the trials that the observation has."""
    counts = {
        one.name: int(observation.counts_of(task.problem, one)[0]) for one in task.problem.plates
    }
    repeated = {name: site.trials[0] for name, site in task.sites.items() if site.trials}
    return {name: counts[repeat] for name, repeat in repeated.items() if repeat in counts}


def _hidden(name: Name, task: Task) -> str:
    if name in task.schema:
        return f"{name!r} is an embedding, so the posterior does not hold its value."
    untraced = " The simulator is only partly traced: see task.compilation."
    summarised = any(not task.sites[variable].random for variable in task.schema)
    repair = (
        "A summary cannot give its noise back. To see what other parameters would do, with fresh "
        "noise, use fa.predictive."
        if summarised
        else "An exact posterior has it: use fa.refine, if the sites have densities. Or "
        "take it out of hidden=, and train again."
    )
    return (
        f"the facts depend on the hidden site {name!r}, whose value is not in the posterior. "
        f"{repair}{untraced if task.compilation.dense else ''}"
    )


def _first(parents: graph.Indices, marks: Mapping[int, T]) -> T | None:
    """The mark of the earliest parent that has one. `marks` is in ascending order."""
    if isinstance(parents, range):
        earliest = next(iter(marks), len(parents))
        return marks[earliest] if earliest < len(parents) else None
    return marks.get(min((parent for parent in parents if parent in marks), default=-1))
