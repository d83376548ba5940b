"""Recovers the noise behind each draw of a compiled simulator."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from foerster_async.causal import couplings
from foerster_async.causal.facts import Facts
from foerster_async.causal.finite_check import FiniteCheck
from foerster_async.causal.groups import Groups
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
Visit = tuple[Any, Distribution]
"""Where a run met a site, as an index into the site's column, and its distribution there."""


class CompiledFacts(Facts):
    """`known` are the posterior's columns. `seen` also has the embeddings that were observed."""

    def __init__(
        self, task: Task, groups: Groups, known: Mapping[Name, Array], seen: set[Name], seed: int
    ) -> None:
        super().__init__(task, groups, len(next(iter(known.values()))))
        self.lineage = lineage = Lineage(task, known, seen)
        self.unknown, self.unexplained = lineage.unknown, lineage.unexplained
        self.noiseless = lineage.noiseless
        self.values = dict(known)
        # Each site's noise lies together in memory, since worlds read it site by site.
        self.noise = np.zeros((self.count, task.noise_width), order="F")
        self._seed = seed

    def value_columns(self) -> dict[Name, Array]:
        return {name: column for name, column in self.values.items() if name not in self.unknown}

    def noise_columns(self) -> dict[Name, Array]:
        return {
            site.name: site.noise_in(self.noise)
            for site in self.task.ordered_sites[: self.task.unseen_from]
            if site.random and not site.given and site.name not in self.noiseless
        }

    def keep(self, rows: Array) -> None:
        super().keep(rows)
        self.noise = np.asfortranarray(self.noise[rows])

    def replay(self, job: Job, stop: int) -> Replay:
        """Runs that give the first `stop` sites, and never go on into hidden randomness."""
        names = list(self.task.sites)[: min(stop, self.task.unseen_from)]
        until = names[-1] if 0 < len(names) < len(self.task.sites) else None
        return Replay(self.task, self.noise, job, names, until, Seeding(self._seed, Stream.WORLDS))

    def abduct(self, job: Job) -> None:
        task, known = self.task, self.values
        for site in task.ordered_sites[: task.unseen_from]:
            job.check()
            if site.random and site.name not in known:
                own = site.noise_in(self.noise)
                own[...] = generator(self._seed, Stream.ABDUCT, 0, site.index).standard_normal(
                    own.shape
                )
                if site.name not in self.noiseless:
                    self.couplings[site.name] = couplings.PRIOR
        run = self.replay(job, len(task.sites))
        if run.names:
            made = self._follow_values(run)
            self._note_contradictions(made, job)
            found = made | known
            self.values = {name: found[name] for name in task.sites if name in found}

    def _follow_values(self, run: Replay) -> dict[Name, Array]:
        rng = generator(self._seed, Stream.ABDUCT, 1)
        visits: dict[Name, list[Visit]] = {}

        def interpret(rows: Rows) -> _Abducting:
            return _Abducting(rows, self, visits, rng)

        parts, left = run.batches(self.task.plan(), interpret)
        # Single rows only note their distributions, which are then abducted a block at a time.
        indices, size = np.flatnonzero(left), max(HELD_VISITS // max(self.task.noise_width, 1), 16)
        for start in range(0, len(indices), size):
            parts += run.rows(indices[start : start + size], interpret)
            for name in [name for name in run.names if name in visits]:
                run.job.check()
                self._recover_visits(self.task.sites[name], visits.pop(name), rng)
        return join(self.count, parts)

    def _recover_visits(self, site: Site, visits: list[Visit], rng: np.random.Generator) -> None:
        # Rows that await end in any order, which must not change a seeded result.
        visits.sort(key=lambda visit: visit[0][0])
        column, own = self.values[site.name], site.noise_in(self.noise)
        indices = [(slice(row, row + 1), *part) for (row, *part), _ in visits]
        values = np.concatenate([column[index] for index in indices])
        noise = self.recover(site.name, [distribution for _, distribution in visits], values, rng)
        for place, index in enumerate(indices if noise is not None else ()):
            own[index] = noise[place]  # type: ignore[index]

    def _note_contradictions(self, made: Mapping[Name, Array], job: Job) -> None:
        task, known, unrecovered = self.task, self.values, self.unrecovered

        @functools.cache
        def derived_again() -> Mapping[Name, Array]:
            """As inference computed them, since chaos magnifies any other rounding."""
            names = [name for name in task.problem.derived if name in known]
            return derive(task, {n: c for n, c in known.items() if n in task.schema}, names, job)

        for name, column in made.items():
            site = task.sites[name]
            if name not in known or name in unrecovered or site.given:
                continue
            if site.random:
                noise = site.noise_in(self.noise)
                self.check_noise(name, slice(None), noise)
                if name in self.groups.ragged:  # padding need not be possible
                    np.nan_to_num(noise, copy=False)
            else:
                differ = couplings.disagree(column, known[name])
                if differ.any() and name in task.problem.derived:
                    differ &= couplings.disagree(derived_again()[name], known[name])
                self.compare(name, slice(None), differ)


class _Abducting(FiniteCheck):
    """Follows the known values. A batch recovers their noise, and a row adds to `visits`."""

    def __init__(
        self,
        rows: Rows,
        facts: CompiledFacts,
        visits: dict[Name, list[Visit]],
        rng: np.random.Generator,
    ) -> None:
        super().__init__(rows, facts.values, facts.groups.ragged)
        self._facts = facts
        self._visits = visits
        self._rng = rng

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        facts, name = self._facts, site.name
        distribution = facts.priors.get(name, distribution)
        if name not in self.given:
            if name in facts.unknown:
                return distribution.push(noise)
            return super().sample(site, distribution, noise)
        value, index = self.select(self.given[name]), (self.rows, *self.part)
        if site.given or name in facts.unexplained:
            return value
        if not self.is_batch:
            self._visits.setdefault(name, []).append((index, distribution))
        elif (found := facts.recover(name, distribution, value, self._rng)) is not None:
            facts.task.sites[name].noise_in(facts.noise)[index] = found
        return value

    def deterministic(self, site: Site, value: Any) -> Any:
        unexplained = site.name in self._facts.unexplained
        return super().deterministic(site, value) if unexplained else value
