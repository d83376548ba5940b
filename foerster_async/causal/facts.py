"""Recovers the noise behind each draw of a compiled simulator."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.causal import couplings
from foerster_async.causal.finite_check import FiniteCheck, by_row
from foerster_async.causal.lineage import Lineage
from foerster_async.compiler.interpreter import Rows, Site
from foerster_async.compiler.task import Task
from foerster_async.inference.drawing import derive
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.replay import Replay, join
from foerster_async.simulation.seeding import Seeding

HELD_VISITS = 2**16


@dataclass
class Facts:
    """Each draw's values and noise. An unknown site holds a filler that nothing reported reads."""

    task: Task
    lineage: Lineage
    seed: int
    noise: Array
    values: dict[Name, Array]
    couplings: dict[Name, str] = field(default_factory=dict)
    impossible: dict[str, Array] = field(default_factory=dict)
    """For each way in which draws contradict the simulator, which do."""

    @property
    def count(self) -> int:
        return len(self.noise)

    @property
    def traced(self) -> int:
        """The number of leading sites whose parents are known exactly."""
        return len(self.task.program.rules) if self.task.program else 0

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
        return Replay(self.task, self.noise, job, names, until, Seeding(self.seed, Stream.WORLDS))


def abduct_sites(
    task: Task, known: Mapping[Name, Array], seen: set[Name], seed: int, job: Job
) -> Facts:
    count = len(next(iter(known.values())))
    lineage = Lineage(task, known, seen)
    # Each site's noise lies together in memory, since worlds read it site by site.
    noise = np.zeros((count, task.noise_width), order="F")
    facts = Facts(task, lineage, seed, noise, dict(known))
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
        made = _run(facts, run)
        _note_contradictions(facts, made, job)
        facts.values = {
            name: known[name] if name in known else made[name]
            for name in task.sites
            if name in known or name in made
        }
    return facts


def _run(facts: Facts, run: Replay) -> dict[Name, Array]:
    visits: dict[Name, dict[int, Distribution]] = {}

    def record(site: Site, rows: slice | Array, law: Distribution, noise: Array | None) -> None:
        if noise is None:
            facts.lineage.noiseless[site.name] = couplings.NO_COUPLING.format(site.name)
        else:
            _write(facts, site, rows, noise)
            facts.couplings.setdefault(site.name, couplings.describe(law))

    def visit(site: Site, rows: Rows, law: Distribution) -> None:
        if isinstance(rows, int):
            visits.setdefault(site.name, {})[rows] = law
        else:
            values = facts.values[site.name][rows]
            record(site, rows, law, couplings.recover(site.name, law, values, rng))

    rng = generator(facts.seed, Stream.ABDUCT, 1)
    pieces, left = run.batches(facts.task.plan(), lambda rows: _Abducting(rows, facts, visit))
    indices, size = np.flatnonzero(left), max(HELD_VISITS // max(facts.task.noise_width, 1), 16)
    for start in range(0, len(indices), size):
        block = indices[start : start + size]
        pieces += run.rows(block, lambda row: _Abducting(row, facts, visit))
        for name in [name for name in run.names if name in visits]:
            run.job.check()
            visited = visits.pop(name)
            laws = [visited[row] for row in block.tolist()]
            noise = couplings.recover_each(name, laws, facts.values[name][block], rng)
            record(facts.task.sites[name], block, laws[0], noise)
    return join(facts.count, pieces)


def _write(facts: Facts, site: Site, rows: slice | Array, noise: Array) -> None:
    facts.noise[rows, site.noise_start : site.noise_stop] = noise.reshape(len(noise), -1)


class _Abducting(FiniteCheck):
    """Follows the known values, and tells `visit` the distribution behind each."""

    def __init__(
        self, rows: Rows, facts: Facts, visit: Callable[[Site, Rows, Distribution], None]
    ) -> None:
        super().__init__(rows, facts.values)
        self._lineage = facts.lineage
        self._visit = visit

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        if site.name in self.given:
            if site.name not in self._lineage.unexplained:
                self._visit(site, self.rows, distribution)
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
            wrong = by_row(np.isnan(site.noise_in(facts.noise)))
            words = f"{name!r} has a value that its distribution cannot give"
        else:
            wrong = couplings.disagree(column, known[name])
            if wrong.any() and name in task.problem.derived:
                wrong &= couplings.disagree(derived_again()[name], known[name])
            words = f"{name!r} contradicts the value that the other sites give it"
        if wrong.any():
            facts.impossible[words] = wrong
