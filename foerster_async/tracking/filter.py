"""A particle filter of the parameters and the state together, at a bounded cost for a reading.

Smoothing misjudges the thin parts of a posterior, and later readings may move it into one. So the
filter keeps its first readings. When the posterior has changed much since it was smoothed, they are
replayed with new particles, which a guide holds where the posterior now lies.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from foerster_async.compiler.problem import SIZES_KEPT
from foerster_async.compiler.task import Task
from foerster_async.data.tables import Table
from foerster_async.data.values import typed
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.samplers.weights import systematic
from foerster_async.tracking.accuracy import CHECK_IT
from foerster_async.tracking.guide import Guide
from foerster_async.tracking.particles import TEMPER_BELOW, Particles, Update, taken
from foerster_async.tracking.posterior import FILTER, Answer
from foerster_async.tracking.proposals import Proposal
from foerster_async.tracking.step import Columns, Stage, StepProgram, is_observed
from foerster_async.tracking.tilts import Ellipse

PARTICLES, FEWEST_PARTICLES = 2**16, 256
USUAL_NUMBERS, MOST_NUMBERS = 2**22, 2**27
"""Particles times the numbers in each: by default, and at most."""
FIRST_REPLAY, FEWEST_KEPT, MOST_KEPT = 4, 64, 512
REPLAYED_NUMBERS = 2**29
"""Between the fewest and the most, this bounds particles times numbers times readings kept."""
STALE = 1.0
"""The divergence from the posterior that was smoothed, in nats, at which a replay is due."""
REPLAY_GROWTH = 1.25
"""The readings grow by this factor between two replays, which bounds the cost of them all."""
GOOD_REPLAY = 256
"""A replay of a stale posterior is used if it is worth so many draws, or more than before."""
ROUGH_PARTS = 3
"""A reading that is taken in so many parts leaves only a guess."""
FADES = 4
"""That is forgotten once there are so many times as many readings."""


@dataclass(frozen=True)
class Memory:
    """What the filter keeps from one reading to the next."""

    particles: Particles
    readings: int = 0
    with_unknowns: int = 0
    """The readings whose step had a hidden state or a gap."""
    early: tuple[Table, ...] = ()
    """All the readings, until they are too many to keep."""
    smoothed_for: Ellipse | None = None
    """The posterior of the parameters when these particles were first smoothed."""
    replayed_at: int = 0
    rough_at: int = 0
    """How many readings there were when one last took `ROUGH_PARTS`. Zero if none has."""


class ParticleFilter:
    """Follows one scan of a task. It raises `NoDensity` if it cannot.

    Args:
        task: The simulator.
        scan: The name of the scan.
        first: The first reading. What it says outside the scan holds for all readings.
        count: The number of particles, if the user chose one.
    """

    def __init__(self, task: Task, scan: Name, first: Table, count: int | None) -> None:
        self._task, self._scan, self._first = task, scan, first
        self._programs = functools.lru_cache(SIZES_KEPT)(self._program)
        program = self._outer = self._programs(tuple(first.lengths.items()))
        outcomes = [n for n in task.schema if task.sites[n].index in program.inside]
        outcomes = [n for n in outcomes if n not in (*task.targets, *task.known_inputs)]
        observed = [name for name in task.schema if is_observed(first, name)]
        # A first reading that is a gap does not say what later ones will hold.
        program.require_densities(observed + outcomes * set(observed).isdisjoint(outcomes))
        needed = program.inside | program.guards | {task.sites[name].index for name in observed}
        reached = program.reached(frozenset(needed), frozenset())
        self._outside = frozenset(site.index for site in reached) - program.inside
        """The sites outside the scan that bear on any data."""
        self._parameters = [s for s in reached if s.index in self._outside and s.random]
        self._parameters = [site for site in self._parameters if not site.given]
        self._followers = program.followers(self._outside)
        size = sum(math.prod(site.shape) for site in reached)
        self._count = count or min(PARTICLES, max(USUAL_NUMBERS // size, FEWEST_PARTICLES))
        if self._count * size > MOST_NUMBERS:
            raise InvalidValueError(
                f"particles must be at most {MOST_NUMBERS // size:,} for a model whose parameters "
                f"and step have {size:,} numbers. Ask for fewer, or pass exact=False."
            )
        self._kept = min(max(REPLAYED_NUMBERS // (self._count * size), FEWEST_KEPT), MOST_KEPT)
        problem = task.problem
        shown = [task.sites[n] for n in (*problem.schema, *problem.hidden, *problem.derived)]
        self._shown = [site for site in shown if not site.raw]

    def _program(self, lengths: tuple[tuple[Name, int], ...]) -> StepProgram:
        return StepProgram(self._task.resized(dict(lengths)), self._scan)

    def advance(
        self,
        before: Memory | None,
        table: Table,
        draws: int,
        rng: np.random.Generator,
        job: Job,
        check: Callable[[], None],
    ) -> tuple[Memory, Answer]:
        """The filter after one more reading, and draws from it."""
        prior = Stage(self._outer, self._first, self._outside, (), job)
        update = Update(prior, [s.name for s in self._parameters], self._followers, rng, check)
        before = before or Memory(update.started(self._count))
        readings = before.readings + 1
        memory, values = self._step(update, before, update.refreshed(before.particles), table, job)
        early = (*before.early, table) if readings <= self._kept else ()
        memory = dataclasses.replace(memory, early=early)
        if early and memory.particles.accuracy.smoothings:
            shape = memory.smoothed_for or Ellipse.of(*update.sample(before.particles))
            memory = dataclasses.replace(memory, smoothed_for=shape)
            memory, values = self._replayed_if_due(update, memory, values, job)

        particles, rough_at = memory.particles, memory.rough_at
        rows = rng.permutation(systematic(particles.shares, draws, rng))
        columns = self._columns(table, particles.parameters | values, rows, rng, job)
        accuracy = update.checked(particles)
        ess = update.effective_draws(particles, accuracy)
        warnings = accuracy.warnings(ess, self._count)
        if readings < FADES * rough_at:
            warnings += (
                f"Reading {rough_at - 1} lay far from all that the filter expected, so these draws "
                f"are rough until more readings have come. {CHECK_IT}",
            )
        found = {"ess": ess, "particles": self._count, "smoothings": accuracy.smoothings}
        exact = not (accuracy.smoothings or warnings)
        particles = dataclasses.replace(particles, accuracy=accuracy)
        memory = dataclasses.replace(memory, particles=particles)
        return memory, Answer(columns, warnings, {"method": FILTER, **found}, exact)

    def _step(
        self,
        update: Update,
        before: Memory,
        particles: Particles,
        table: Table,
        job: Job,
        at_once: bool = False,
    ) -> tuple[Memory, Columns]:
        """The memory after these particles have taken a reading, and the values of their step."""
        program = self._programs(tuple(table.lengths.items()))
        given = [site.index for site in self._parameters + program.states * bool(particles.state)]
        stage = Stage(program, table, program.inside, given, job)
        proposal = Proposal(stage, update.rng, update.check)
        particles, values = update.weighed(
            particles,
            update.noise(particles, stage.width),
            lambda some, noise: proposal.draw(some.parameters | some.state, noise),
            "this reading, after those before it",
            at_once,
        )
        pairs = zip(program.states, program.next_states, strict=True)
        state = {own.name: values[following.name] for own, following in pairs}
        readings = before.readings + 1
        after = dataclasses.replace(
            before,
            particles=dataclasses.replace(particles, state=state, in_order=False),
            readings=readings,
            with_unknowns=before.with_unknowns + update.had_unknowns,
            rough_at=readings if update.parts >= ROUGH_PARTS else before.rough_at,
        )
        update.parts = 1
        return after, values

    def _replayed_if_due(
        self, update: Update, memory: Memory, values: Columns, job: Job
    ) -> tuple[Memory, Columns]:
        """After a replay, if one is due and turns out well."""
        if memory.readings < max(REPLAY_GROWTH * memory.replayed_at, FIRST_REPLAY):
            return memory, values
        assert memory.smoothed_for is not None
        sample = update.sample(memory.particles)
        attempts: list[tuple[bool, float]] = []
        # Only a hidden state needs resampling. A replay without it is cheap, and so always due.
        if 2 * memory.with_unknowns < memory.readings:
            attempts.append((False, TEMPER_BELOW * self._count))
        if Ellipse.of(*sample).divergence(memory.smoothed_for) >= STALE:
            attempts.append((True, GOOD_REPLAY))
        for resampling, enough in attempts:
            memory = dataclasses.replace(memory, replayed_at=memory.readings)
            with contextlib.suppress(InvalidValueError):  # no particle was left
                again, own = self._replayed(update, memory, Guide.towards(*sample), resampling, job)
                new, old = (
                    update.effective_draws(each.particles, update.checked(each.particles))
                    for each in (again, memory)
                )
                if new >= min(old, enough):
                    return again, own
        return memory, values

    def _replayed(
        self, update: Update, old: Memory, guide: Guide, resampling: bool, job: Job
    ) -> tuple[Memory, Columns]:
        """From the start again, with new particles."""
        particles = update.started(self._count, guide)
        memory = Memory(particles, early=old.early, replayed_at=old.readings)
        for table in old.early:
            if resampling:
                particles, guide = update.guided(particles, guide, memory.readings / old.readings)
            memory, values = self._step(update, memory, particles, table, job, not resampling)
            particles = memory.particles
        particles = update.unguided(particles, guide)
        smoothed_for = guide.guess if particles.accuracy.smoothings else None
        return dataclasses.replace(memory, particles=particles, smoothed_for=smoothed_for), values

    def _columns(
        self,
        table: Table,
        values: Columns,
        rows: Array,
        rng: np.random.Generator,
        job: Job,
    ) -> Columns:
        """The values of these particles, and of the sites on which no data bear."""
        program = self._programs(tuple(table.lengths.items()))
        known = [site for site in self._shown if site.name in values]
        columns = taken({site.name: values[site.name] for site in known}, rows)
        if rest := [site.index for site in self._shown if site.name not in values]:
            stage = Stage(program, table, rest, [site.index for site in known], job)
            columns |= stage.run(columns, rng.standard_normal((stage.width, len(rows))))[1]
        for name, variable in program.task.schema.items():
            if name in columns and columns[name].dtype != variable.support.dtype:
                columns[name] = typed(columns[name], variable.support)
        return {site.name: columns[site.name] for site in self._shown}
