"""The search for modes, by Newton's method from many starts at once.

Derivatives are finite differences, so any density will do. They are taken along the axes of the
last curvature found, which makes the search blind to units and to correlations.
"""

import functools
from dataclasses import dataclass

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.samplers.mixture import Mixture
from foerster_async.samplers.starts import candidates, spread_of
from foerster_async.samplers.target import Target

DIFFERENCE_STEP = 0.1
"""The step of a finite difference, in local standard deviations."""
STEP_LENGTHS = np.array([0.02, 0.2, 1.0, 2.0, 6.0])
"""The multiples of a Newton step that the line search tries."""
MOST_ITERATIONS = 40
LARGEST_FOR_DIFFERENCES = 96
"""The most coordinates for this search, since one Hessian takes about size^2 / 2 evaluations."""
LARGEST_DROP = 50.0
"""How far below a peak, in log density, a point may lie and still be taken to be on it."""
NEGLIGIBLE_LOG_MASS = 9.0
"""A mode whose log mass lies this far below the largest is of no account."""
FEWEST_STARTS, USUAL_STARTS, MOST_STARTS, STARTS_PER_MODE = 12, 32, 128, 8
SEARCH_SECONDS = 0.005
"""A cheap density gets as many starts as this time allows, by `Target.cost`."""
GUESSES = 32
"""How many of the target's own guesses join the candidates for starts."""
CHOSEN_STARTS = 3
"""Beside the random starts, so many of the likeliest candidates are climbed from."""
COVERED_DISTANCE = 16.0
"""Within about this squared distance of a mode, its own component of the proposal suffices."""
MOST_SHOULDERS = 6
"""A shoulder is a place that may hold mass but has no peak, such as a plateau."""
WIDEST_START = 100.0
"""A cap on the scale at which a climb begins, since a vague prior's spread may be absurd."""


@dataclass(frozen=True)
class Climbs:
    """The state of some runs of Newton's method, with a row for each."""

    places: Array
    log_densities: Array
    factors: Array
    """Square roots of the local covariances."""
    at_peak: Array
    start_counts: Array
    """How many of the random starts have led to each."""

    @classmethod
    def at(cls, places: Array, log_densities: Array, scales: Array, random_starts: int) -> "Climbs":
        factors, rows = np.tile(np.diag(scales / 4), (len(places), 1, 1)), np.arange(len(places))
        return cls(places, log_densities, factors, rows < 0, 1 * (rows < random_starts))

    def take(self, rows: Array) -> "Climbs":
        return Climbs(*(part[rows] for part in vars(self).values()))

    def plus(self, other: "Climbs") -> "Climbs":
        return Climbs(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def log_masses(self) -> Array:
        """The log mass of each point's Laplace approximation, up to a constant."""
        return self.log_densities + np.linalg.slogdet(self.factors)[1]

    def near(self, index: int) -> Array:
        """Which points lie on this one's peak: close to it, and as low as its curvature says."""
        expected = _squared_distances(self.places, self.places[index], self.factors[index]) / 2
        fall = self.log_densities[index] - self.log_densities
        return (expected < LARGEST_DROP) & (np.abs(fall - expected) < 2 + expected / 4)


@dataclass(frozen=True)
class Modes:
    laplace: Mixture
    """The Laplace approximation at each mode that matters."""
    shoulders: Mixture | None
    """Local fits at places that may hold mass but have no peak."""
    complete: bool
    """Each mode that matters was found from several starts, so none is likely to be missing."""

    @property
    def proposal(self) -> Mixture:
        return Mixture.blend([(0.85, self.laplace), (0.15, self.shoulders)])


@np.errstate(all="ignore")
def find_modes(target: Target, rng: np.random.Generator) -> Modes | None:
    """None if no start has any density."""
    climb_cost = 10 * len(_stencil(target.size)[0]) * target.cost
    wanted = int(np.clip(SEARCH_SECONDS / climb_cost, FEWEST_STARTS, USUAL_STARTS))
    found, visited = None, list[Climbs]()
    while True:
        starts = _starts(target, wanted, found is None, rng)
        if starts is None:
            break
        ends = _climb(target, starts, visited)
        found = _merged(target, ends if found is None else found.plus(ends))
        masses = found.log_masses
        matters = masses > masses.max() - NEGLIGIBLE_LOG_MASS
        ended = matters | found.at_peak  # a climb that stopped short tells nothing of the modes
        tried, needed = found.start_counts.sum(), STARTS_PER_MODE * ended.sum()
        lacking = needed - found.start_counts[ended].sum()
        complete = bool(lacking <= 0 and found.start_counts[matters].min() > 1)
        if complete or max(needed, 2 * tried) > MOST_STARTS or not starts.start_counts.any():
            break
        wanted = int(max(lacking, tried / 2))
    if found is None:
        return None
    # A mode's mass is only estimated, so small ones get more than their share.
    shares = np.exp(masses[matters] - masses.max()) + 0.05
    laplace = Mixture(shares / shares.sum(), found.places[matters], found.factors[matters])
    return Modes(laplace, _shoulders(found.take(matters), visited), complete)


@np.errstate(all="ignore")
def peaks_from(target: Target, places: Array, scales: Array) -> Mixture | None:
    """The Laplace approximation at the modes that these possible points lead to."""
    if target.size > LARGEST_FOR_DIFFERENCES:
        return None
    ends = _climb(target, Climbs.at(places, target.log_density(places), scales, len(places)), [])
    return Mixture(
        np.full(len(ends.log_densities), 1 / len(ends.log_densities)), ends.places, ends.factors
    )


def _shoulders(modes: Climbs, visited: list[Climbs]) -> Mixture | None:
    """The places on the climbs' way that may hold mass which no mode accounts for.

    A plateau or a broad skirt has no peak of its own, and its mass is unseen from a narrow one.
    """
    points = functools.reduce(Climbs.plus, visited)
    least = modes.log_masses.max() - NEGLIGIBLE_LOG_MASS
    masses = points.log_masses
    points, masses = points.take(masses > least), masses[masses > least]
    left, chosen = np.ones(len(masses), bool), list[int]()
    for place, factor in zip(modes.places, modes.factors, strict=True):
        left &= _squared_distances(points.places, place, factor) > COVERED_DISTANCE + 2 * len(place)
    while left.any() and len(chosen) < MOST_SHOULDERS:
        chosen.append(best := int(np.argmax(np.where(left, masses, -np.inf))))
        left &= _squared_distances(points.places, points.places[best], points.factors[best]) > 4
    if not chosen:
        return None
    return Mixture(
        np.full(len(chosen), 1 / len(chosen)), points.places[chosen], points.factors[chosen]
    )


def _squared_distances(places: Array, centre: Array, factor: Array) -> Array:
    white = np.linalg.solve(factor, (places - centre).T)
    return np.einsum("ij,ij->j", white, white)


def _starts(target: Target, count: int, guess: bool, rng: np.random.Generator) -> Climbs | None:
    """Up to `count` random points of positive density, and the likeliest of the other candidates.

    Only dispersed points count as random starts, since guesses and central points may all lie at
    one mode. The others count too only where hardly any dispersed point is possible.
    """
    fewest = max(count // 2, 1)
    guessed = GUESSES if guess else 0
    points, log_densities, dispersed = candidates(target, 2 * count, guessed, rng, fewest)
    if not len(log_densities):
        return None
    best = count + np.argsort(-log_densities[count:])[:CHOSEN_STARTS]
    rows = np.concatenate([np.arange(min(count, len(log_densities))), best])
    scales = np.minimum(spread_of(points), WIDEST_START)
    random_starts = min(dispersed, count) if dispersed >= fewest else count
    return Climbs.at(points[rows], log_densities[rows], scales, random_starts)


def _climb(target: Target, climbs: Climbs, visited: list[Climbs]) -> Climbs:
    """Where the starts end. A climb that comes onto the best one's peak is merged into it."""
    going = np.arange(len(climbs.log_densities))
    kept, total, half_done = np.ones(len(going), bool), len(going), MOST_ITERATIONS
    for iteration in range(1, MOST_ITERATIONS + 1):
        before = climbs.log_densities.copy()
        going = going[_newton_step(target, climbs, going, visited)]
        leader = int(np.argmax(np.where(kept, climbs.log_densities, -np.inf)))
        joined = kept & climbs.near(leader)
        joined[leader] = False
        climbs.start_counts[leader] += climbs.start_counts[joined].sum()
        kept &= ~joined
        going = going[kept[going]]
        if climbs.at_peak[leader]:  # give up those that rise too slowly ever to come near it
            reach = climbs.log_densities + (MOST_ITERATIONS - iteration) * (
                climbs.log_densities - before
            )
            going = going[reach[going] > climbs.log_densities[leader] - LARGEST_DROP]
        if len(going) <= total / 2:
            half_done = min(half_done, iteration)
        stragglers = len(going) <= total / 8 and iteration > 1.5 * half_done and leader not in going
        if stragglers or not len(going):
            break
    return climbs.take(kept)


def _newton_step(target: Target, climbs: Climbs, rows: Array, visited: list[Climbs]) -> Array:
    """Move these rows in place, and add their old state to `visited`. Says which must go on."""
    places, factors = climbs.places[rows], climbs.factors[rows]
    log_densities = climbs.log_densities[rows]
    count, size = places.shape
    offsets, (first, second) = _stencil(size)
    # A huge log density needs longer steps, or rounding would swamp the differences.
    steps = np.maximum(DIFFERENCE_STEP, np.sqrt(1e-10 * np.abs(log_densities)))[:, None]
    probes = places[:, None] + steps[..., None] * (offsets @ factors.mT)
    rises = target.log_density(probes.reshape(-1, size)).reshape(count, -1) - log_densities[:, None]
    # Beside a wall of impossible points, take the density to fall steeply but smoothly.
    walled = ~np.isfinite(rises).all(1)
    rises = np.where(np.isfinite(rises), rises, -4 * steps**2) / steps**2
    up, down = rises[:, :size], rises[:, size : 2 * size]
    curvature = np.empty((count, size, size))
    curvature[:, second, first] = up[:, first] + up[:, second] - rises[:, 2 * size :]
    curvature.reshape(count, -1)[:, :: size + 1] = -up - down
    eigenvalues, axes = np.linalg.eigh(np.minimum(np.maximum(curvature, -1e100), 1e100))
    # Absolute values lead away from saddles. The floor limits how fast the axes grow or flatten.
    floor = np.maximum(0.01, 1e-10 * np.abs(eigenvalues).max(1, keepdims=True))
    axes /= np.sqrt(np.maximum(np.abs(eigenvalues), floor))[:, None]
    gradients = ((up - down) * steps / 2)[:, None] @ axes
    factors = climbs.factors[rows] = factors @ axes

    visited.append(climbs.take(rows))
    steady = ((eigenvalues > 0.1) & (eigenvalues < 10)).all(1)
    climbs.at_peak[rows] = arrived = steady & ~walled & ((gradients**2).sum((1, 2)) < 0.1)
    trials = places[:, None] + STEP_LENGTHS[:, None] * (gradients @ factors.mT)
    if arrived.all():
        climbs.places[rows] = trials[:, STEP_LENGTHS == 1][:, 0]
        climbs.log_densities[rows] += (gradients**2).sum((1, 2)) / 2  # by the quadratic model
        return ~arrived
    reached = target.log_density(trials.reshape(-1, size)).reshape(count, -1)
    best = np.arange(count), reached.argmax(1)
    gains = reached[best] - log_densities
    climbs.places[rows] = np.where(gains[:, None] > 0, trials[best], places)
    climbs.log_densities[rows] = np.maximum(reached[best], log_densities)
    stuck = (gains < 0.01) & (np.abs(eigenvalues) < 10).all(1)
    return ~(arrived | stuck | (np.abs(factors).max((1, 2)) > 1e100))


def _merged(target: Target, climbs: Climbs) -> Climbs:
    """One point for each mode. An unfinished climb joins a higher one, if no valley parts them."""
    if len(climbs.log_densities) == 1:
        return climbs
    climbs = climbs.take(np.argsort(-climbs.log_densities))
    left, leaders = np.ones(len(climbs.log_densities), bool), []
    while left.any():
        leader = int(left.argmax())
        left[leader] = False
        joined = left & climbs.near(leader)
        if len(short := np.flatnonzero(left & ~joined & ~climbs.at_peak)):
            ways = climbs.places[leader] - climbs.places[short]
            between = climbs.places[short] + np.linspace(0, 1, 8)[1:-1, None, None] * ways
            lowest = target.log_density(between.reshape(-1, target.size)).reshape(-1, len(short))
            joined[short] = lowest.min(0) > climbs.log_densities[short] - 1
        climbs.start_counts[leader] += climbs.start_counts[joined].sum()
        left &= ~joined
        leaders.append(leader)
    return climbs.take(np.array(leaders))


@functools.lru_cache(maxsize=16)
def _stencil(size: int) -> tuple[Array, tuple[Array, ...]]:
    """Steps up and down each axis, and up each pair of axes; and those pairs."""
    axes, pairs = np.eye(size), np.triu_indices(size, 1)
    return np.concatenate([axes, -axes, axes[pairs[0]] + axes[pairs[1]]]), pairs
