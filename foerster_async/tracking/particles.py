"""A particle filter of the parameters and the state together, which keeps no readings.

Parameters are held as the standard normal noise that their priors push forward. Moving that noise
can never take one out of its bounds.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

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
from foerster_async.tracking import kernel
from foerster_async.tracking.accuracy import Accuracy
from foerster_async.tracking.posterior import FILTER, Answer
from foerster_async.tracking.proposals import Proposal, effective_count
from foerster_async.tracking.step import Columns, Stage, StepProgram, is_observed

PARTICLES, FEWEST_PARTICLES = 2**15, 256
USUAL_NUMBERS, MOST_NUMBERS = 2**22, 2**27
"""Particles times the numbers in each: by default, and at most."""
RESAMPLE_BELOW, SMOOTH_BELOW, TEMPER_BELOW = 1 / 2, 1 / 16, 1 / 50
"""Shares of the particles: of effective ones, of effective ancestors, and after one reading."""
TEMPERED_WIDTH = 0.6
"""The kernel between two parts of a reading. It has to refill the tail that the next part needs."""
MOST_PARTS = 60

Weigh = Callable[["Particles", Array], tuple[Array, Columns]]
"""From particles and a stage's noise: their gains in log weight, and the stage's values."""


@dataclass(frozen=True)
class Particles:
    """All that the filter knows after some readings. A reading makes new ones."""

    noise: Array
    """(width, particles): the noise behind the parameters."""
    parameters: Columns
    state: Columns
    log_weights: Array
    ancestors: Array
    """Which particle each one descends from, among those that the last smoothing left."""
    accuracy: Accuracy = field(default_factory=Accuracy)

    @functools.cached_property
    def shares(self) -> Array:
        weights = np.exp(self.log_weights - self.log_weights.max())
        return np.asarray(weights / weights.sum())

    @functools.cached_property
    def effective_ancestors(self) -> float:
        return float(1 / np.square(np.bincount(self.ancestors, self.shares)).sum())

    def taken(self, rows: Array) -> "Particles":
        """These particles, with equal weights."""
        noise, ancestors = self.noise.take(rows, 1), self.ancestors[rows]
        parameters, state = _taken(self.parameters, rows), _taken(self.state, rows)
        return Particles(noise, parameters, state, np.zeros(len(rows)), ancestors, self.accuracy)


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
        size = sum(math.prod(site.shape) for site in reached)
        self._count = count or min(PARTICLES, max(USUAL_NUMBERS // size, FEWEST_PARTICLES))
        if self._count * size > MOST_NUMBERS:
            raise InvalidValueError(
                f"particles must be at most {MOST_NUMBERS // size:,} for a model whose parameters "
                f"and step have {size:,} numbers. Ask for fewer, or pass exact=False."
            )
        problem = task.problem
        shown = [task.sites[n] for n in (*problem.schema, *problem.hidden, *problem.derived)]
        self._shown = [site for site in shown if not site.raw]

    def _program(self, lengths: tuple[tuple[Name, int], ...]) -> StepProgram:
        return StepProgram(self._task.resized(dict(lengths)), self._scan)

    def advance(
        self,
        before: Particles | None,
        table: Table,
        draws: int,
        rng: np.random.Generator,
        job: Job,
        check: Callable[[], None],
    ) -> tuple[Particles, Answer]:
        """The particles after one more reading, and draws from them."""
        prior = Stage(self._outer, self._first, self._outside, (), job)
        update = _Update(prior, [site.name for site in self._parameters], rng, check)
        particles = update.refreshed(before or update.started(self._count))
        program = self._programs(tuple(table.lengths.items()))
        given = [site.index for site in self._parameters + program.states * bool(before)]
        stage = Stage(program, table, program.inside, given, job)
        proposal = Proposal(stage, rng, check)
        particles, values = update.weighed(
            particles,
            rng.standard_normal((stage.width, self._count)),
            lambda some, noise: proposal.draw(some.parameters | some.state, noise),
            "this reading, after those before it",
        )
        pairs = zip(program.states, program.next_states, strict=True)
        state = {own.name: values[following.name] for own, following in pairs}
        rows = rng.permutation(systematic(particles.shares, draws, rng))
        columns = self._columns(program, table, particles.parameters | values, rows, rng, job)
        accuracy = update.checked(particles)
        ess = min(accuracy.effective_draws(update.effective_particles(particles)), self._count)
        diagnostics = {"method": FILTER, "ess": ess, "particles": self._count}
        warnings = accuracy.warnings(ess, self._count)
        exact = not (accuracy.smoothings or warnings)
        answer = Answer(columns, warnings, diagnostics | {"smoothings": accuracy.smoothings}, exact)
        return dataclasses.replace(particles, state=state, accuracy=accuracy), answer

    def _columns(
        self,
        program: StepProgram,
        table: Table,
        values: Columns,
        rows: Array,
        rng: np.random.Generator,
        job: Job,
    ) -> Columns:
        """The values of these particles, and of the sites on which no data bear."""
        known = [site for site in self._shown if site.name in values]
        columns = _taken({site.name: values[site.name] for site in known}, rows)
        if rest := [site.index for site in self._shown if site.name not in values]:
            stage = Stage(program, table, rest, [site.index for site in known], job)
            columns |= stage.run(columns, rng.standard_normal((stage.width, len(rows))))[1]
        for name, variable in program.task.schema.items():
            if name in columns and columns[name].dtype != variable.support.dtype:
                columns[name] = typed(columns[name], variable.support)
        return {site.name: columns[site.name] for site in self._shown}


class _Update:
    """What is done to the particles in the course of one reading."""

    def __init__(
        self,
        prior: Stage,
        parameters: list[Name],
        rng: np.random.Generator,
        check: Callable[[], None],
    ) -> None:
        self._prior, self._names, self._rng, self._check = prior, parameters, rng, check
        unknown = [site for site in prior.sites if site.name in prior.rows]
        real = list(filter(prior.program.is_continuous, unknown))
        self._real_rows = prior.rows_of(real)
        self._whole = [site.name for site in unknown if site not in real]
        """The parameters that are counts or labels, and so never move."""

    def started(self, count: int) -> Particles:
        """From the prior, weighed by what was observed outside the scan."""
        noise = self._rng.standard_normal((self._prior.width, count))
        particles = Particles(noise, {}, {}, np.zeros(count), np.arange(count))
        particles = self._with_parameters(particles)
        particles = dataclasses.replace(particles, accuracy=self.checked(particles))
        return self.weighed(
            particles,
            np.zeros((0, count)),
            lambda some, _: self._run_prior(some),
            "what is in observed=",
        )[0]

    def refreshed(self, particles: Particles) -> Particles:
        """Resampled if the weights are uneven, and smoothed if few ancestors are left."""
        count, ancestors = len(particles.shares), particles.effective_ancestors
        smooth = bool(self._real_rows) and ancestors < SMOOTH_BELOW * count
        if not smooth and 1 / np.square(particles.shares).sum() >= RESAMPLE_BELOW * count:
            return particles
        copies = particles.taken(systematic(particles.shares, count, self._rng))
        if not smooth:
            return copies
        width = kernel.bandwidth(ancestors, len(self._real_rows))
        return self._smoothed(copies, np.zeros((0, count)), width, ancestors)[0]

    def weighed(
        self, particles: Particles, noise: Array, weigh: Weigh, what: str
    ) -> tuple[Particles, Columns]:
        """Data that would leave too few particles are taken in parts, with smoothing between."""
        count, left = noise.shape[1], 1.0
        for _ in range(MOST_PARTS):
            self._check()
            gains, values = weigh(particles, noise)
            log_weights = particles.log_weights + left * gains
            if (effective := effective_count(log_weights)) >= TEMPER_BELOW * count:
                log_weights -= log_weights.max()
                return dataclasses.replace(particles, log_weights=log_weights), values
            if not effective:
                break
            part = _largest_part(particles.log_weights, gains, left)
            left -= part
            particles = dataclasses.replace(
                particles, log_weights=particles.log_weights + part * gains
            )
            rows = systematic(particles.shares, count, self._rng)
            copies, ancestors = particles.taken(rows), particles.effective_ancestors
            particles, noise = self._smoothed(copies, noise[:, rows], TEMPERED_WIDTH, ancestors)
        raise InvalidValueError(
            f"The simulator can hardly give {what}: the filter found no values that could. Check "
            "the values and their units. If outliers are real, give the site heavier tails."
        )

    def effective_particles(self, particles: Particles) -> float:
        """Since the last smoothing. A state forgets its ancestors, and a parameter never does."""
        if self._prior.width:
            return particles.effective_ancestors
        return effective_count(particles.log_weights)

    def checked(self, particles: Particles) -> Accuracy:
        """The particles' accuracy, which has now seen where their parameters lie."""
        rows = systematic(particles.shares, kernel.SAMPLE, self._rng)
        return particles.accuracy.seen(particles.noise.take(rows, 1)[self._real_rows])

    def _run_prior(self, particles: Particles) -> tuple[Array, Columns]:
        held = {
            name: column for name, column in particles.parameters.items() if name in self._whole
        }
        return self._prior.run(held, particles.noise)

    def _with_parameters(self, particles: Particles) -> Particles:
        """With the values that their noise gives."""
        log_likelihood, values = self._run_prior(particles)
        return dataclasses.replace(
            particles,
            parameters={name: values[name] for name in self._names},
            log_weights=np.where(np.isfinite(log_likelihood), 0.0, -np.inf),
        )

    def _smoothed(
        self, copies: Particles, noise: Array, width: float, ancestors: float
    ) -> tuple[Particles, Array]:
        """Move the parameters, the state and a stage's `noise` together."""
        count, real = noise.shape[1], len(self._real_rows)
        flat = [column.reshape(count, -1).T for column in copies.state.values()]
        state = np.vstack([np.zeros((0, count)), *flat])
        finite = np.isfinite(state).all(1)
        moves = finite & (state != np.round(state)).any(1)
        codes = [_codes(copies.parameters[name]) for name in self._whole]
        points = np.vstack([copies.noise[self._real_rows], state[moves], noise])
        if len(points):
            points = kernel.smoothed(
                points, np.vstack([*codes, state[finite & ~moves]]), width, self._rng
            )
        own = copies.noise.copy()
        own[self._real_rows], moved, noise = np.split(points, [real, real + moves.sum()])
        state[moves] = _within_likely_bounds(moved, state[moves])
        pieces = np.split(state, np.cumsum([len(each) for each in flat], dtype=int))
        states = {
            name: piece.T.reshape(column.shape).astype(column.dtype)
            for (name, column), piece in zip(copies.state.items(), pieces, strict=False)
        }
        accuracy = self.checked(copies).smoothed(ancestors)
        particles = Particles(
            own, copies.parameters, states, copies.log_weights, np.arange(count), accuracy
        )
        return self._with_parameters(particles), noise


def _taken(columns: Columns, rows: Array) -> Columns:
    """An observed column repeats one value, and is not copied."""
    return {
        name: column.take(rows, 0)
        if column.strides[0]
        else np.broadcast_to(column[:1], (len(rows), *column.shape[1:]))
        for name, column in columns.items()
    }


def _codes(column: Array) -> Array:
    """(elements, particles): counts or labels as numbers."""
    if column.dtype.kind not in "biuf":
        column = np.unique(column.astype(str), return_inverse=True)[1].reshape(column.shape)
    return column.reshape(len(column), -1).T


def _within_likely_bounds(moved: Array, before: Array) -> Array:
    """A state declares no bounds. One that was never negative, or a share, stays so."""
    low, high = before.min(1, keepdims=True), before.max(1, keepdims=True)
    floor = np.where(low >= 0, low / 2, -np.inf)
    ceiling = np.where((low >= 0) & (high <= 1), (1 + high) / 2, np.inf)
    return np.asarray(moved.clip(floor, ceiling))


def _largest_part(log_weights: Array, gains: Array, left: float) -> float:
    """The power of the gains, below `left`, that halves the effective particles that can live."""
    wanted = effective_count(np.where(np.isfinite(gains), log_weights, -np.inf)) / 2
    low, high = math.log(1e-30), math.log(0.999)
    for _ in range(10):
        middle = (low + high) / 2
        enough = effective_count(log_weights + left * math.exp(middle) * gains) >= wanted
        low, high = (middle, high) if enough else (low, middle)
    return left * math.exp(low)
