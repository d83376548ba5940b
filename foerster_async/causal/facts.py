"""Recovers the noise behind each draw of a compiled simulator."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.causal import couplings
from foerster_async.causal.lineage import Lineage
from foerster_async.compiler.interpreter import Interpreter, Rows, Site
from foerster_async.compiler.task import Task
from foerster_async.inference.drawing import derive
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.replay import Replay, join

HELD_VISITS = 2**16


@dataclass
class Facts:
    """Each draw's values and noise. An unknown site holds a filler that nothing reported reads."""

    task: Task
    lineage: Lineage
    noise: Array
    values: dict[Name, Array]
    couplings: dict[Name, str] = field(default_factory=dict)
    impossible: dict[str, Array] = field(default_factory=dict)
    """For each way in which draws contradict the simulator, which do."""

    @property
    def count(self) -> int:
        return len(self.noise)

    @property
    def unrecovered(self) -> dict[Name, str]:
        """The reason for each site that its noise and its parents cannot account for."""
        return self.lineage.unexplained | self.lineage.noiseless

    @property
    def unknown(self) -> Mapping[Name, str]:
        return self.lineage.unknown

    @property
    def noise_columns(self) -> dict[Name, Array]:
        sites = self.task.ordered_sites[: self.task.unseen_from]
        kept = [site for site in sites if site.random and site.name not in self.lineage.noiseless]
        return {site.name: site.noise_in(self.noise) for site in kept}

    def keep(self, rows: Array) -> None:
        self.noise = np.asfortranarray(self.noise[rows])
        self.values = {name: column[rows] for name, column in self.values.items()}

    def replay(self, job: Job, stop: int) -> Replay:
        """Runs that give the first `stop` sites, and never go on into hidden randomness."""
        names = list(self.task.sites)[: min(stop, self.task.unseen_from)]
        until = names[-1] if 0 < len(names) < len(self.task.sites) else None
        return Replay(self.task, self.noise, job, names, until)


def abduct_sites(
    task: Task, known: Mapping[Name, Array], seen: set[Name], seed: int, job: Job
) -> Facts:
    count = len(next(iter(known.values())))
    lineage = Lineage(task, known, seen)
    # Each site's noise lies together in memory, since worlds read it site by site.
    facts = Facts(task, lineage, np.zeros((count, task.noise_width), order="F"), dict(known))
    for site in task.ordered_sites[: task.unseen_from]:
        job.check()
        if site.random and site.name not in known:
            rng = generator(seed, Stream.ABDUCT, 0, site.index)
            width = site.noise_stop - site.noise_start
            _write(facts, site, slice(None), rng.standard_normal((count, width)))
            if site.name not in lineage.noiseless:
                facts.couplings[site.name] = couplings.PRIOR
    run = facts.replay(job, len(task.sites))
    if run.names:
        made = _run(facts, run, seed)
        _note_contradictions(facts, made, job)
        facts.values = {
            name: known[name] if name in known else made[name]
            for name in task.sites
            if name in known or name in made
        }
    return facts


def _run(facts: Facts, run: Replay, seed: int) -> dict[Name, Array]:
    task = facts.task
    visits: dict[Name, dict[int, Distribution]] = {}

    def recover(site: Site, rows: slice | Array, distribution: Distribution, rng: Any) -> None:
        noise = couplings.recover(site.name, distribution, facts.values[site.name][rows], rng)
        if noise is None:
            facts.lineage.noiseless[site.name] = couplings.NO_COUPLING.format(site.name)
        else:
            _write(facts, site, rows, noise)
            facts.couplings.setdefault(site.name, couplings.describe(distribution))

    def interpret(rows: Rows) -> Interpreter:
        if isinstance(rows, int):
            return _Abducting(
                rows, facts, lambda s, d: visits.setdefault(s.name, {}).update({rows: d})
            )
        rng = generator(seed, Stream.ABDUCT, 1, rows.start)
        return _Abducting(rows, facts, lambda site, law: recover(site, rows, law, rng))

    pieces, left = run.batches(task.plan(), interpret)
    indices, rng = np.flatnonzero(left), generator(seed, Stream.ABDUCT, 2)
    size = max(HELD_VISITS // len(run.names), 128)
    for start in range(0, len(indices), size):
        pieces += run.rows(indices[start : start + size], interpret)
        while visits:
            name, by_row = visits.popitem()
            site = task.sites[name]
            for rows, distribution in couplings.batched(by_row, len(site.shape)):
                run.job.check()
                recover(site, rows, distribution, rng)
    return join(facts.count, pieces)


def _write(facts: Facts, site: Site, rows: slice | Array, noise: Array) -> None:
    facts.noise[rows, site.noise_start : site.noise_stop] = noise.reshape(len(noise), -1)


class _Abducting(Interpreter):
    """Follows the known values, and tells `visit` the distribution behind each."""

    def __init__(self, rows: Rows, facts: Facts, visit: Any) -> None:
        super().__init__(rows, facts.values)
        self._lineage = facts.lineage
        self._visit = visit

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        if site.name in self.given:
            if site.name not in self._lineage.unexplained:
                self._visit(site, distribution)
        elif site.name in self._lineage.unknown:
            return distribution.push(noise)
        return super().sample(site, distribution, noise)

    def deterministic(self, site: Site, value: Any) -> Any:
        unexplained = site.name in self._lineage.unexplained
        return super().deterministic(site, value) if unexplained else value


def _note_contradictions(facts: Facts, made: Mapping[Name, Array], job: Job) -> None:
    task, known, unrecovered = facts.task, facts.values, facts.unrecovered

    @functools.cache
    def derived_again() -> Mapping[Name, Array]:
        """As inference computed them, since chaos magnifies any other rounding."""
        names = [name for name in task.problem.derived if name in known]
        return derive(task, {n: c for n, c in known.items() if n in task.schema}, names, job)

    for name, column in made.items():
        site = task.sites[name]
        if name not in known or name in unrecovered:
            continue
        if site.random:
            wrong = np.isnan(facts.noise[:, site.noise_start : site.noise_stop]).any(1)
            words = f"{name!r} has a value that its distribution cannot give"
        else:
            wrong = couplings.disagree(column, known[name])
            if wrong.any() and name not in task.schema:
                wrong &= couplings.disagree(derived_again()[name], known[name])
            words = f"{name!r} contradicts the value that the other sites give it"
        if wrong.any():
            facts.impossible[words] = wrong
