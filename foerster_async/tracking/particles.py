"""Weighted particles of the parameters and the state, and what one reading does to them.

Parameters are held as the standard normal noise that their priors push forward. Moving that noise
can never take one out of its bounds.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.samplers.weights import effective_count, systematic
from foerster_async.tracking import kernel, neighbours, tilts
from foerster_async.tracking.accuracy import Accuracy
from foerster_async.tracking.guide import Guide
from foerster_async.tracking.step import Columns, Stage

RESAMPLE_BELOW, SMOOTH_BELOW, TEMPER_BELOW = 0.7, 1 / 16, 1 / 50
"""Shares of the particles: of effective ones, of effective ancestors, and after one reading."""
TEMPERED_WIDTH = 0.6
"""The kernel between two parts of a reading. It has to refill the tail that the next part needs."""
MOST_PARTS = 60
MOST_TILTED = 8
"""The numbers of the state whose tails are kept filled."""
SAMPLE = 2048
"""So many particles stand for all, where only the shape of the posterior is needed."""

Weigh = Callable[["Particles", Array], tuple[Array, Columns]]
"""From particles and a stage's noise: their gains in log weight, and the stage's values."""


@dataclass(frozen=True)
class Particles:
    """What the filter knows after some readings. A reading makes new ones."""

    noise: Array
    """(width, particles): the noise behind the parameters."""
    parameters: Columns
    state: Columns
    log_weights: Array
    """For the posterior times the tilt."""
    tilt: tilts.Tilt
    log_tilts: Array
    ancestors: Array
    """Which particle each one descends from, among those that the last smoothing left."""
    accuracy: Accuracy = field(default_factory=Accuracy)
    in_order: bool = False
    """Whether like ones lie together, as they do after resampling and until they move."""

    @functools.cached_property
    def tilted_shares(self) -> Array:
        return _normalised(self.log_weights)

    @functools.cached_property
    def shares(self) -> Array:
        """Of the posterior itself, which during a replay is times the guide."""
        return _normalised(self.log_weights - self.log_tilts)

    @property
    def even(self) -> bool:
        """Whether the weights are so alike that resampling would not pay."""
        return bool(1 / np.square(self.tilted_shares).sum() >= RESAMPLE_BELOW * len(self.ancestors))

    def effective_ancestors(self, shares: Array) -> float:
        return float(1 / np.square(np.bincount(self.ancestors, shares)).sum())

    def taken(self, rows: Array) -> "Particles":
        """These particles, with equal weights for the tilted posterior."""
        return dataclasses.replace(
            self,
            noise=self.noise.take(rows, 1),
            parameters=taken(self.parameters, rows),
            state=taken(self.state, rows),
            log_weights=np.zeros(len(rows)),
            log_tilts=self.log_tilts[rows],
            ancestors=self.ancestors[rows],
            in_order=False,
        )


def _normalised(log_weights: Array) -> Array:
    weights = np.exp(log_weights - log_weights.max())
    return np.asarray(weights / weights.sum())


class Update:
    """What is done to the particles in the course of one reading."""

    def __init__(
        self,
        prior: Stage,
        parameters: list[Name],
        followers: frozenset[Name],
        rng: np.random.Generator,
        check: Callable[[], None],
    ) -> None:
        self._prior, self._names, self.rng, self.check = prior, parameters, rng, check
        self._followers = followers
        """The parts of the state that are functions of the parameters."""
        self.parts = 1
        """The most parts in which any data were taken."""
        self.had_unknowns = False
        """Whether the latest step needed noise."""
        unknown = [site for site in prior.sites if site.name in prior.rows]
        real = list(filter(prior.program.is_continuous, unknown))
        self._real_rows = prior.rows_of(real)
        self._whole = [site.name for site in unknown if site not in real]
        """The parameters that are counts or labels, and so never move."""

    def started(self, count: int, guide: Guide | None = None) -> Particles:
        """From the prior, times any `guide`; weighed by the data outside the scan."""
        noise = self.rng.standard_normal((self._prior.width, count))
        if guide:
            noise[self._real_rows] = guide.starts(count, self.rng)
        equal = np.zeros(count)
        particles = self._with_parameters(
            Particles(noise, {}, {}, equal, tilts.level, equal, np.arange(count))
        )
        return self.weighed(
            particles,
            np.zeros((0, count)),
            lambda some, _: self._run_prior(some) if self._prior.observed else (equal, {}),
            "what is in observed=",
        )[0]

    def refreshed(self, particles: Particles) -> Particles:
        """Resampled if the weights are uneven, and smoothed if few ancestors are left."""
        shares, count = particles.tilted_shares, len(particles.log_weights)
        if particles.even:
            return particles
        if self._real_rows:
            rows = systematic(shares, SAMPLE, self.rng)
            some = particles.taken(rows)
            particles = self._tilted(
                particles, tilts.towards_tails(self._points(some), some.shares)
            )
        ancestors = particles.effective_ancestors(particles.tilted_shares)
        if not self._real_rows or ancestors >= SMOOTH_BELOW * count:
            return self._resampled(particles)
        return self._smoothed(particles, np.zeros((0, count)), 0.0)[0]

    def noise(self, particles: Particles, width: int) -> Array:
        """For a step. It is balanced among like particles."""
        self.had_unknowns, count = bool(width), len(particles.log_weights)
        if not width:
            return np.empty((0, count))
        balanced = neighbours.noise(width, count, self.rng)
        if particles.in_order:
            return balanced
        noise, rows = np.empty_like(balanced), self._order(particles)
        for own, numbers in zip(noise, balanced, strict=True):
            own[rows] = numbers
        return noise

    def _order(self, particles: Particles) -> Array:
        return neighbours.order(self._points(particles)[::-1])  # the state matters most

    def _survivors(self, particles: Particles) -> Array:
        """The rows that resampling takes, with like ones together."""
        rows = self._order(particles)
        return rows[systematic(particles.tilted_shares[rows], len(rows), self.rng)]

    def _resampled(self, particles: Particles) -> Particles:
        return dataclasses.replace(particles.taken(self._survivors(particles)), in_order=True)

    def guided(
        self, particles: Particles, guide: Guide, progress: float
    ) -> tuple[Particles, Guide]:
        """`refreshed` for a replay, which moves its guide on first, and smooths only if it must."""
        if particles.even:
            return particles, guide
        self.check()
        points, count = particles.noise[self._real_rows], len(particles.log_weights)
        own = particles.log_weights - guide(points)
        guide = dataclasses.replace(guide, progress=progress)
        guide = guide.centring(points, _normalised(own + guide(points)))
        particles = dataclasses.replace(particles, log_weights=own + guide(points))
        if particles.effective_ancestors(particles.tilted_shares) < TEMPER_BELOW * count:
            return self._smoothed(particles, np.zeros((0, count)), 0.0)[0], guide
        return particles if particles.even else self._resampled(particles), guide

    def unguided(self, particles: Particles, guide: Guide) -> Particles:
        """With the guide divided out."""
        log_weights = particles.log_weights - guide(particles.noise[self._real_rows])
        return dataclasses.replace(particles, log_weights=log_weights)

    def _tilted(self, particles: Particles, tilt: tilts.Tilt) -> Particles:
        log_tilts = tilt(self._points(particles))
        log_weights = particles.log_weights + log_tilts - particles.log_tilts
        return dataclasses.replace(
            particles, log_weights=log_weights, tilt=tilt, log_tilts=log_tilts
        )

    def sample(self, particles: Particles) -> tuple[Array, Array]:
        """The noise of the real parameters in some particles, and their shares of the posterior."""
        rows = systematic(particles.tilted_shares, SAMPLE, self.rng)
        points = particles.noise.take(rows, 1)[self._real_rows]
        return points, _normalised(-particles.log_tilts[rows])

    def weighed(
        self, particles: Particles, noise: Array, weigh: Weigh, what: str, at_once: bool = False
    ) -> tuple[Particles, Columns]:
        """Data that would leave too few particles are taken in parts, with smoothing between."""
        fewest, left = 0.5 if at_once else TEMPER_BELOW * noise.shape[1], 1.0
        for parts in range(1, MOST_PARTS + 1):
            self.check()
            gains, values = weigh(particles, noise)
            log_weights = particles.log_weights + left * gains
            if (effective := effective_count(log_weights)) >= fewest:
                self.parts = max(self.parts, parts)
                log_weights -= log_weights.max()
                return dataclasses.replace(particles, log_weights=log_weights), values
            if not effective:
                break
            part = _largest_part(particles.log_weights, gains, left)
            left -= part
            particles = dataclasses.replace(
                particles, log_weights=particles.log_weights + part * gains
            )
            particles, noise = self._smoothed(particles, noise, TEMPERED_WIDTH)
        raise InvalidValueError(
            f"The simulator can hardly give {what}: the filter found no values that could. Check "
            "the values and their units. If outliers are real, give the site heavier tails."
        )

    def effective_draws(self, particles: Particles, accuracy: Accuracy) -> float:
        """With parameters, copies of one ancestor count once, since no step moves them apart."""
        if self._prior.width:
            return accuracy.effective_draws(particles.effective_ancestors(particles.shares))
        return accuracy.effective_draws(effective_count(particles.log_weights))

    def checked(self, particles: Particles) -> Accuracy:
        """The particles' accuracy, which has now seen where their parameters lie."""
        return particles.accuracy.seen(*self.sample(particles))

    def _points(self, particles: Particles) -> Array:
        """What a tilt reads, and what the order goes by."""
        count = len(particles.log_weights)
        free = [column for name, column in particles.state.items() if name not in self._followers]
        state = [column.reshape(count, -1).T[:MOST_TILTED] for column in free]
        points = np.vstack([particles.noise[self._real_rows], *state])
        points[~np.isfinite(points)] = 0
        return points[: len(self._real_rows) + MOST_TILTED]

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
            log_tilts=particles.tilt(self._points(particles)),
        )

    def _smoothed(
        self, particles: Particles, noise: Array, least_width: float
    ) -> tuple[Particles, Array]:
        """Resample, and move the parameters, the state and a stage's `noise` together."""
        count, real = noise.shape[1], len(self._real_rows)
        particles = self._tilted(particles, particles.tilt)  # the state may have moved on
        accuracy = self.checked(particles).smoothed(particles.effective_ancestors(particles.shares))
        rows = self._survivors(particles)
        mean = particles.noise[self._real_rows] @ particles.shares
        copies, noise = particles.taken(rows), noise[:, rows]
        flat = [column.reshape(count, -1).T for column in copies.state.values()]
        state = np.vstack([np.zeros((0, count)), *flat])
        finite = np.isfinite(state).all(1)
        moves = finite & (state != np.round(state)).any(1)
        follows = np.repeat([n in self._followers for n in copies.state], list(map(len, flat)))
        free, following = moves & (follows == 0), moves & (follows == 1)
        codes = [_codes(copies.parameters[name]) for name in self._whole]
        points = np.vstack([copies.noise[self._real_rows], state[free], noise, state[following]])
        if len(points) > (followers := int(following.sum())):
            fixed = np.vstack([*codes, state[finite & ~moves]])
            distinct = particles.effective_ancestors(particles.tilted_shares)
            points = kernel.smoothed(points, fixed, distinct, least_width, self.rng, followers)
        own = copies.noise.copy()
        ends = np.cumsum([real, free.sum(), len(noise)])
        own[self._real_rows], moved, noise, followed = np.split(points, ends)
        for which, values in (free, moved), (following, followed):
            state[which] = _within_likely_bounds(values, state[which])
        pieces = np.split(state, np.cumsum([len(each) for each in flat], dtype=int))
        states = {
            name: piece.T.reshape(column.shape).astype(column.dtype)
            for (name, column), piece in zip(copies.state.items(), pieces, strict=False)
        }
        particles = dataclasses.replace(
            copies, noise=own, state=states, ancestors=np.arange(count), accuracy=accuracy
        )
        return self._centred(self._with_parameters(particles), mean), noise

    def _centred(self, particles: Particles, mean: Array) -> Particles:
        """Smoothing keeps the tilted mean. A slope in the log weights restores the true one."""
        points = particles.noise[self._real_rows]
        now = tilts.Ellipse.of(points, particles.shares)
        slope = now.inverse.T @ now.inverse @ (mean - now.mean[:, 0])
        log_weights = particles.log_weights + slope @ (points - now.mean)
        return dataclasses.replace(particles, log_weights=log_weights)


def taken(columns: Columns, rows: Array) -> Columns:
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
