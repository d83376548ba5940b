"""What the facts settle about each site, and what an intervention can reach."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from foerster_async.causal.changes import REPLACE, Change
from foerster_async.compiler import graph
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.task import Task
from foerster_async.model.names import Name

T = TypeVar("T")


@dataclass(frozen=True)
class Scope:
    """One world's sites. Any that is neither here nor intervened on keeps its factual value."""

    replayed: set[Name]
    lost: dict[Name, str]
    """Sites whose value cannot be had, with the reason."""


class SiteGraph:
    """The parents of all sites, hidden ones included, by index."""

    def __init__(self, task: Task) -> None:
        assert task.program is not None
        self._sites = sites = task.ordered_sites
        random, everyone = [site.random for site in sites], range(len(sites))
        self._scans = graph.scans_of(sites)
        found = graph.dependencies(task.program.rules, random, (), everyone, 0, self._scans)
        self.direct = [frozenset() if s.given else found.direct[s.index] for s in sites]
        """The earlier sites that each site reads."""
        self.lagged = {i: parents for i, parents in found.lagged.items() if not sites[i].given}
        """For a site in a scan, the later sites whose earlier steps it reads."""

    def in_scan_with(self, index: int) -> range:
        """The sites that share a scan with this one, itself included."""
        return max((scan for scan in self._scans if index in scan), key=len, default=range(0))

    def ancestors(self, children: Iterable[int], through: Container[int] | None = None) -> set[int]:
        """These sites, and all that they depend on, by paths that pass only `through` others."""
        starts = set(children)
        found, all_before, size = set(starts), 0, -1
        while size < len(found):  # the state of a scan leads back to later sites
            size = len(found)
            for index in reversed(range(len(self._sites))):
                if index < all_before:
                    found.add(index)
                if index in found and (through is None or index in through or index in starts):
                    found.update(self.lagged.get(index, ()))
                    if isinstance(parents := self.direct[index], range):
                        all_before = max(all_before, len(parents))
                    else:
                        found.update(parents)
            if not self.lagged:
                break
        return found


class Lineage:
    """`known` are the sites with values in each draw; `seen` also has observed embeddings."""

    def __init__(self, task: Task, known: Container[Name], seen: Container[Name]) -> None:
        self._task = task
        self.graph = SiteGraph(task)
        self.unknown: dict[Name, str] = {}
        """Sites whose factual value cannot be had."""
        self.noiseless: dict[Name, str] = {}
        """Random sites whose noise cannot be had."""
        self.unexplained: dict[Name, str] = {}
        """Sites whose factual inputs cannot be had."""
        sites = [site for site in task.ordered_sites if not site.given]
        informed = self.graph.ancestors(site.index for site in sites if site.name in seen)
        unknown: dict[int, str] = {}
        while True:  # to a fixed point: through a scan's state, earlier sites read later ones
            before, unknown = unknown, {}
            for site in sites:
                name, index = site.name, site.index
                cause = (
                    self._hidden_randomness(site)
                    or _first(self.graph.direct[index], unknown)
                    or _first(self.graph.lagged.get(index, ()), before)
                )
                if cause:
                    self.unexplained[name] = cause
                if name not in known and (name in seen or (site.random and index in informed)):
                    cause = _hidden(name, task)
                if cause and name not in known:
                    self.unknown[name] = unknown[index] = cause
                # Noise that no fact depends on keeps its prior, wherever its inputs come from.
                if cause and site.random and index in informed:
                    self.noiseless[name] = cause
            if not self.graph.lagged or len(unknown) == len(before):
                break

    def scope(self, changes: Mapping[Name, Change], dense_from: int) -> Scope:
        """Every site after `dense_from`, or in a scan with it, is taken to depend on it."""
        sites, lagged = self._task.ordered_sites, dict(self.graph.lagged)
        for index in range(dense_from, len(sites)):
            scan = self.graph.in_scan_with(index)
            lagged |= {i: frozenset(scan) for i in scan if not sites[i].given}
        touched: dict[int, bool] = {}
        lost: dict[int, str] = {}
        while True:
            touched_before, lost_before = touched, lost
            scope, touched, lost = Scope(set(), {}), {}, {}
            for site in sites:
                name, index, change = site.name, site.index, changes.get(site.name)
                dense = index > dense_from and not site.given
                parents, past = (
                    range(index) if dense else self.graph.direct[index],
                    lagged.get(index, ()),
                )
                reached = _first(parents, touched) or _first(past, touched_before)
                if reached or change:
                    touched[index] = True
                if change and not change.needs_mechanism:
                    cause = None
                elif reached:
                    cause = _first(parents, lost) or _first(past, lost_before)
                    cause = self._hidden_randomness(site) or cause or self.noiseless.get(name)
                    if not cause:
                        scope.replayed.add(name)
                else:
                    cause = self.unknown.get(name)
                if change and change.kind == REPLACE:
                    cause = cause or self.noiseless.get(name) or self._hidden_randomness(site)
                if cause:
                    scope.lost[name] = lost[index] = cause
            settled = touched.keys() == touched_before.keys() and lost.keys() == lost_before.keys()
            if not lagged or settled:
                return scope

    def _hidden_randomness(self, site: Site) -> str | None:
        if site.index < self._task.unseen_from:
            return None
        first = self._task.ordered_sites[self._task.unseen_from]
        return (
            "hidden randomness (an await, rng() or an unseeded generator) may reach every site "
            f"from {first.name!r} at {first.location} on, and cannot be replayed. Make each draw a "
            "site with sample(), or use fa.boundary with model=."
        )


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


def _first(parents: Iterable[int], marks: Mapping[int, T]) -> T | None:
    """The mark of the earliest parent that has one. `marks` is in ascending order."""
    if isinstance(parents, range):
        earliest = next(iter(marks), len(parents))
        return marks[earliest] if earliest < len(parents) else None
    return marks.get(min((parent for parent in parents if parent in marks), default=-1))
