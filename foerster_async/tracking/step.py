"""One step of a scan as a batched program of its own, which takes a state and gives the next."""

import contextlib
import functools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Site
from foerster_async.compiler.program import Program
from foerster_async.compiler.task import Task
from foerster_async.data.tables import Table
from foerster_async.density.censoring import IN_THE_SIMULATOR
from foerster_async.density.factorization import Factorization, fails
from foerster_async.density.unknowns import INSTEAD, NoDensity, no_density
from foerster_async.model.distributions import Distribution
from foerster_async.model.distributions.namespaces import arrays
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Embedding
from foerster_async.runtime.jobs import Job

Columns = dict[Name, Array]
"""Each has a first axis of particles."""


class StepProgram:
    """The program of a task whose scan has one step, with the scan's state cut open.

    Each part of the state becomes two sites. The one in `states` is the start, unless a run is
    given its value. The one in `next_states` is what the step leaves.
    """

    def __init__(self, task: Task, scan: Name) -> None:
        if task.program is None or task.plan() is None:
            raise NoDensity(
                "This simulator runs row by row, and a filter runs its step thousands of times for "
                "each reading. print(task.compilation) shows what keeps it from running in batches."
            )
        self.task, self.terms = task, Factorization.of(task)
        copy = self.terms.program.resized({})  # whose nodes in plates are ours to change
        self.sites, rules = list(self.terms.sites), list(copy.rules)
        self.states: list[Site] = []
        self.next_states: list[Site] = []
        for node in copy.expressions.nodes:
            if node.carry and node.plates[-1].name == scan:
                shape, place = (*node.lengths, *node.shape), self.sites[0].location
                for kind, rule in zip((self.states, self.next_states), node.carry, strict=True):
                    index = len(self.sites)
                    kind.append(
                        Site(("<state>", index), index, shape, place, None, False, node.plates)
                    )
                    self.sites.append(kind[-1])
                    rules.append(rule)
                node.carry, node.site = None, self.states[-1].index
        self.program = Program(copy.expressions, rules)
        self.inside = frozenset(
            site.index for site in self.sites if any(axis.name == scan for axis in site.plates)
        )
        """The sites of the step."""
        self.guards = frozenset(range(self.terms.own, len(self.terms.sites)))
        self.reached = functools.lru_cache(64)(self._reached)
        """`reached(wanted, given)`: the sites that a run for `wanted` goes through, in order."""

    def _reached(self, wanted: frozenset[int], given: frozenset[int]) -> list[Site]:
        found: set[int] = set()
        for step in self.program.order(wanted, given) or ():
            found.update(each for each in getattr(step, "body", [step]) if isinstance(each, int))
        return [self.sites[index] for index in sorted(found - given)]

    def followers(self, outside: frozenset[int]) -> frozenset[Name]:
        """The parts of the state that each step computes afresh from the sites `outside` it."""
        return frozenset(
            own.name
            for own, following in zip(self.states, self.next_states, strict=True)
            if not any(
                (site.random and not site.given) or site in self.states
                for site in self.reached(frozenset([following.index]), outside)
            )
        )

    def is_continuous(self, site: Site) -> bool:
        supports = self.terms.supports(site.index)
        return not self.terms.labels(site.index) and supports[0].dtype.kind == "f"

    def require_densities(self, names: Iterable[Name]) -> None:
        """Raise `NoDensity` unless each of these variables can weigh a particle."""
        for name in set(names) - set(self.task.known_inputs):
            site = self.task.sites[name]
            if not site.random or isinstance(self.task.schema[name].support, Embedding):
                raise NoDensity(
                    f"The observed {name!r} at {site.location} is computed, so it has no density, "
                    "which a filter needs. Sample it from a distribution with a density. "
                    f"Otherwise: {INSTEAD}"
                )
            if not self.terms.has_density(site.index):
                raise no_density(site)


class Stage:
    """Some sites of a step program, with what one table says of them.

    Noise has the shape (`width`, particles). Each site that is not wholly observed has its rows.

    Args:
        program: What is run.
        table: The observation, of one row.
        wanted: The sites to give. Those that they depend on are run too.
        given: The sites whose values each run is handed.
        job: The call that runs it.
    """

    def __init__(
        self,
        program: StepProgram,
        table: Table,
        wanted: Collection[int],
        given: Collection[int],
        job: Job,
    ) -> None:
        self.program, self.table, self._job = program, table, job
        inputs = [program.task.sites[name] for name in program.task.problem.given]
        self._inputs = {site.name: table.values[site.name] for site in inputs}
        self.wanted = frozenset(wanted)
        self._given = frozenset([*given, *(site.index for site in inputs)])
        self.sites = program.reached(self.wanted, self._given)
        self.observed = frozenset(s.index for s in self.sites if is_observed(table, s.name))
        program.require_densities(program.sites[index].name for index in self.observed)
        self.rows: dict[Name, slice] = {}
        self.width = 0
        for site in self.sites:
            if site.random and not table.present.get(site.name, np.False_).all():
                size = math.prod(site.noise_shape or ())
                self.rows[site.name] = slice(self.width, self.width + size)
                self.width += size

    @property
    def causes(self) -> list[Site]:
        """The sites that are not observed, and on which an observed one depends."""
        reached = self.program.reached(self.observed, self._given)
        return [s for s in reached if s.random and s.index not in self.observed]

    def rows_of(self, sites: Iterable[Site]) -> list[int]:
        """Where the noise of these sites lies."""
        return [row for s in sites for row in range(self.width)[self.rows.get(s.name, slice(0))]]

    def run(
        self,
        given: Columns,
        noise: Array,
        labels: Columns | None = None,
        wanted: frozenset[int] | None = None,
    ) -> tuple[Array, Columns]:
        """Each particle's log likelihood, and the values of the sites.

        `labels` set the values of some sites, whose probability then counts too. `wanted` narrows
        the run to fewer sites.
        """
        program, count = self.program, noise.shape[1]
        plan = program.program.plan(self.wanted if wanted is None else wanted, self._given)
        assert plan is not None
        inputs = {n: np.broadcast_to(v, (count, *v.shape[1:])) for n, v in self._inputs.items()}
        weigher = _Weigher(self, given | inputs, noise, labels or {})
        with contextlib.ExitStack() as stack:
            if program.terms.runs_jax:
                program.program.require_runnable()
                stack.enter_context(self._job.settings.applied())
            unused = np.broadcast_to(0.0, (count, program.task.noise_width))
            drawn = plan.run(program.sites, weigher, unused)
        total = weigher.total
        for index in program.guards & drawn.keys():
            total[fails(arrays, drawn[index]).reshape(count, -1).any(1)] = -np.inf
        total[weigher.doubtful | ~(total < np.inf)] = -np.inf
        return total, {program.sites[index].name: column for index, column in drawn.items()}


def is_observed(table: Table, name: Name) -> bool:
    return name in table.bounds or bool(table.present.get(name, np.False_).any())


class _Weigher(Interpreter):
    """Adds up the log densities of what was observed, and draws the rest from the noise."""

    def __init__(
        self, stage: Stage, given: Mapping[Name, Array], noise: Array, labels: Columns
    ) -> None:
        super().__init__(slice(None), given)
        self.total = np.zeros(noise.shape[1])
        self._stage, self._noise, self._labels = stage, noise, labels

    def sample(self, site: Site, distribution: Distribution, noise: Any) -> Any:
        stage, name = self._stage, site.name
        if name in self.given:
            return self.select(self.given[name])
        if (valid := distribution.valid()) is not True:
            self.check(site, distribution, valid)
        if name in self._labels:
            self._add(site, distribution, distribution.log_prob(self._labels[name]))
            return self._labels[name]
        if name not in stage.rows:
            known = self.select(stage.table.values[name])
            if (term := distribution.log_prob(known)) is not None:
                self._add(site, distribution, term)
            return known
        shape = stage.program.sites[site.index].noise_shape or ()
        noise = self.select(self._noise[stage.rows[name]].T.reshape(-1, *shape))
        if site.index in stage.observed:
            return self._partly_observed(site, distribution, noise)
        return distribution.push(noise)

    def _partly_observed(self, site: Site, distribution: Distribution, noise: Array) -> Array:
        table, event = self._stage.table, tuple(range(-len(distribution.event_shape), 0))
        present = self.select(table.present[site.name])
        if (present.any(event) != present.all(event)).any():
            raise NoDensity(
                f"{site.name!r} at {site.location} is one draw of several numbers, and a filter "
                "needs all of them or none. Give the rest too, or None in place of them all."
            )
        value = np.where(present, self.select(table.values[site.name]), distribution.push(noise))
        term = np.where(present.all(event), distribution.log_prob(value), 0.0)
        if site.name in table.bounds:
            low, high = map(self.select, table.bounds[site.name])
            censored = ~np.isnan(low)
            low, high = np.where(censored, low, -np.inf), np.where(censored, high, np.inf)
            if (mass := distribution.log_mass(arrays, low, high)) is None:
                raise NoDensity(
                    f"fa.between needs the probability of an interval, and {site.name!r} at "
                    f"{site.location} has none. {IN_THE_SIMULATOR}"
                )
            term = np.where(censored, mass, term)
            value = np.where(censored, distribution.push_between(noise, low, high), value)
        self._add(site, distribution, term)
        return value

    def _add(self, site: Site, distribution: Distribution, term: Array) -> None:
        draws = site.shape[: len(site.shape) - len(distribution.event_shape)]
        terms = np.broadcast_to(term, (len(self.total), *draws)).reshape(len(self.total), -1)
        self.total += terms[:, 0] if terms.shape[1] == 1 else terms.sum(1)
