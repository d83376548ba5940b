"""A particle filter of the parameters and the state together, at a fixed cost for each reading.

Under vague priors the first readings leave a posterior that is far from normal, and smoothing it
gives only a guess. So the filter keeps those readings, and goes through them again from the guess.
"""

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
from foerster_async.tracking.particles import TEMPER_BELOW, Particles, Update, taken
from foerster_async.tracking.posterior import FILTER, Answer
from foerster_async.tracking.proposals import Proposal, effective_count
from foerster_async.tracking.step import Columns, Stage, StepProgram, is_observed
from foerster_async.tracking.tilts import Ellipse

PARTICLES, FEWEST_PARTICLES = 2**16, 256
USUAL_NUMBERS, MOST_NUMBERS = 2**22, 2**27
"""Particles times the numbers in each: by default, and at most."""
FIRST_RESTART, READINGS_KEPT, MOST_KEPT = 4, 64, 512
"""A step with no unknowns is cheap to take again, so of those the filter keeps more."""
REPLAYED_NUMBERS = 2**29
"""That is, for as long as particles times numbers times readings stay below this."""
VAGUE = 0.05
"""Priors are vague if those readings narrow some direction to this share of its prior spread."""
RESTART_GROWTH = 1.4
"""The readings grow by this factor between two restarts, which bounds the cost of them all."""
ROUGH_PARTS = 3
"""A reading that is taken in so many parts leaves only a guess."""
FADES = 4
"""That is forgotten once there are so many times as many readings."""


@dataclass(frozen=True)
class Memory:
    """What the filter keeps from one reading to the next."""

    particles: Particles
    readings: int
    with_unknowns: int
    """The readings whose step had a hidden state or a gap."""
    early: tuple[Table, ...]
    """All the readings, until they are too many to keep."""
    restarted_at: int
    rough_at: int
    """How many readings there were when they were last taken in `ROUGH_PARTS`, or else zero."""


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
        self._kept = min(max(REPLAYED_NUMBERS // (self._count * size), READINGS_KEPT), MOST_KEPT)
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
        before = before or Memory(update.started(self._count), 0, 0, (), 0, 0)
        readings, restarted_at = before.readings + 1, before.restarted_at
        particles, values = self._step(update, update.refreshed(before.particles), table, job)
        with_unknowns = before.with_unknowns + update.had_unknowns
        keeps = readings <= self._kept and with_unknowns <= READINGS_KEPT
        early = (*before.early, table) if keeps else ()
        rough_at = readings if update.parts >= ROUGH_PARTS else before.rough_at
        if early and readings >= max(RESTART_GROWTH * restarted_at, FIRST_RESTART):
            guess = Ellipse.of(*update.sample(particles))
            # Smoothing misjudges the thin parts of a posterior, where later readings may move it.
            undo = particles.accuracy.smoothings and 2 * with_unknowns < readings
            restarted_at = readings if undo else restarted_at
            if undo and (again := self._reweighed(update, guess, early, job)):
                (particles, values), rough_at = again, 0
            elif guess.narrowest < VAGUE and readings <= READINGS_KEPT:
                particles, values = self._restarted(update, guess, early, job)
                restarted_at, rough_at = readings, readings * (update.parts >= ROUGH_PARTS)

        rows = rng.permutation(systematic(particles.shares, draws, rng))
        columns = self._columns(table, particles.parameters | values, rows, rng, job)
        accuracy = update.checked(particles)
        ess = accuracy.effective_draws(update.effective_particles(particles))
        warnings = accuracy.warnings(ess, self._count)
        if readings < FADES * rough_at:
            warnings += (
                f"Reading {rough_at - 1} lay far from all that the filter expected, so these draws "
                f"are rough until more readings have come. {CHECK_IT}",
            )
        found = {"ess": ess, "particles": self._count, "smoothings": accuracy.smoothings}
        exact = not (accuracy.smoothings or warnings)
        particles = dataclasses.replace(particles, accuracy=accuracy)
        memory = Memory(particles, readings, with_unknowns, early, restarted_at, rough_at)
        return memory, Answer(columns, warnings, {"method": FILTER, **found}, exact)

    def _step(
        self, update: Update, particles: Particles, table: Table, job: Job, at_once: bool = False
    ) -> tuple[Particles, Columns]:
        """The particles after a reading, and the values of their step's sites."""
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
        return dataclasses.replace(particles, state=state), values

    def _restarted(
        self, update: Update, guess: Ellipse, tables: tuple[Table, ...], job: Job
    ) -> tuple[Particles, Columns]:
        """From the start again, with the guess in place of the prior until the end."""
        update.parts = 1
        particles = update.started(self._count, guess)
        for table in tables:
            particles, values = self._step(update, update.resampled(particles), table, job)
        return update.under_prior(particles, guess), values

    def _reweighed(
        self, update: Update, guess: Ellipse, tables: tuple[Table, ...], job: Job
    ) -> tuple[Particles, Columns] | None:
        """A restart by importance sampling alone, unless that leaves too few particles.

        Resampling on the way would follow the early readings, and lose what the later ones favour.
        """
        try:
            particles = update.started(self._count, guess)
            for table in tables:
                particles, values = self._step(update, particles, table, job, at_once=True)
        except InvalidValueError:  # none was left
            return None
        particles = update.under_prior(particles, guess)
        enough = effective_count(particles.log_weights) >= TEMPER_BELOW * self._count
        return (particles, values) if enough else None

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
