"""Tempered SMC and Metropolis moves, which need no gradient and can cross between modes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.samplers.convergence import UNMIXED, bridge
from foerster_async.samplers.importance import importance_sampling
from foerster_async.samplers.mixture import Mixture
from foerster_async.samplers.starts import central
from foerster_async.samplers.target import Evidence, Sample, Target
from foerster_async.samplers.weights import effective_count, systematic

KEPT_SHARE = 0.5
"""Each step of temperature is so large that the effective sample size falls to this share."""
MOST_TEMPERATURES, MOST_RUNS = 200, 4
SWEEPS, MOST_FINAL_SWEEPS, FINAL_ROUNDS = 10, 5000, 4
"""In a sweep, every particle is offered one Metropolis move."""
UNCORRELATED = 0.04
"""A final round ends when the particles' correlation with their starts has fallen to this."""
QUANTILES = 0.03, 0.15, 0.5, 0.85, 0.97
ACCEPTANCE = 0.3
"""The rate to which the size of the Crank-Nicolson steps adapts."""
LARGEST_COORDINATE = 1e15
"""A vague prior's draws beyond this would swamp any covariance."""
MOST_UNSHARED = 0.1
"""Two runs disagree if more than this share of one lies where the other has no particles."""
EVIDENCE_TOLERANCE = 1.5
"""Two estimates disagree if their log evidences differ by more than this."""
DISAGREE = "independent runs disagree, so there are modes that they miss"


@dataclass
class _Particles:
    """Equally weighted draws of reference^(1 - beta) * target^beta."""

    target: Target
    reference: Mixture
    points: Array
    beta: float = 0.0
    log_evidence: float = 0.0
    step: float = 0.5

    def __post_init__(self) -> None:
        self.values = self.target.log_density(self.points)

    def log_tempered(self, points: Array, values: Array) -> Array:
        if self.beta == 1:
            return values
        return (1 - self.beta) * self.reference.log_prob(points) + self.beta * values


def tempered_smc(
    target: Target, modes: Mixture | None, draws: int, rng: np.random.Generator
) -> Iterator[Sample]:
    """Ever better samples. Independent runs are made until two agree on where the mass lies.

    A mixture fitted to their particles, and blended with any known `modes`, then serves for
    importance sampling. If that fails, the particles run on as Markov chains.
    """
    count = int(np.clip(40 * target.size, 1000, 4000)) // (1 if target.cost < 1e-4 else 2)
    runs: list[_Particles] = []
    for attempt in range(MOST_RUNS):
        run = _run(target, count << max(attempt - 1, 0), rng)
        if run is None:
            continue
        agrees = any(_agree(run, other, rng) for other in runs)
        runs.append(run)
        points = _pooled(runs, max(draws, count), rng)
        # The effective size is nominal: it only ranks this among other samples in doubt.
        yield Sample(target, points[:draws], "smc", 10.0 * len(runs), DISAGREE)
        if agrees and run.log_evidence > max(r.log_evidence for r in runs) - EVIDENCE_TOLERANCE:
            break
    else:
        return
    fit = Mixture.fit(points, np.ones(len(points)), rng)
    proposal = Mixture.blend([(0.8, fit), (0.2, modes)])
    logs = np.sort([run.log_evidence for run in runs])[-2:]
    evidence = Evidence(float(np.logaddexp(*logs)) - math.log(2), max(np.ptp(logs) / 2, 0.05))
    for sample in importance_sampling(target, proposal, draws, rng, points[:count]):
        # If importance sampling finds far less mass than tempering did, it has missed a region.
        if sample.evidence is None or sample.evidence.log > evidence.log - EVIDENCE_TOLERANCE:
            yield sample
    yield from _run_as_chains(_Particles(target, fit, points, 1.0), proposal, evidence, draws, rng)


@np.errstate(all="ignore")
def _run(target: Target, count: int, rng: np.random.Generator) -> _Particles | None:
    """Particles at beta = 1, or None if they die out."""
    dispersed, near = target.dispersed(2 * count, rng), central(target, count, rng)
    dispersed = dispersed[(np.abs(dispersed) < LARGEST_COORDINATE).all(1)]
    fit = Mixture.fit(dispersed, np.ones(len(dispersed)), rng) if len(dispersed) else None
    reference = Mixture.blend([(0.95, fit), (0.05, Mixture.single(near, np.ones(count)))])
    particles = _Particles(target, reference, reference.draw(4 * count, rng))
    for _ in range(MOST_TEMPERATURES):
        log_weights = particles.values - reference.log_prob(particles.points)
        if np.count_nonzero(log_weights > -np.inf) < 3:
            return None
        rise = _next_rise(log_weights, 1 - particles.beta)
        particles.beta = 1.0 if rise == 1 - particles.beta else particles.beta + rise
        weights = np.exp(rise * (log_weights - log_weights.max()))
        particles.log_evidence += rise * log_weights.max() + math.log(weights.mean())
        kernel = Mixture.fit(particles.points, weights, rng)
        rows = systematic(weights, count, rng)
        particles.points, particles.values = particles.points[rows], particles.values[rows]
        _move(particles, kernel, SWEEPS, 0.4, rng)
        if particles.beta == 1:
            return particles
    return None


def _next_rise(log_weights: Array, most: float) -> float:
    """How far to raise beta. Its log is bisected, since that can span hundreds of orders."""
    finite = log_weights[np.isfinite(log_weights)]
    finite = finite - finite.max()

    def keeps_enough(rise: float) -> bool:
        return effective_count(rise * finite) >= KEPT_SHARE * len(finite)

    if keeps_enough(most):
        return most
    low, high = -700.0, math.log(most)
    while high - low > 0.02:
        middle = (low + high) / 2
        low, high = (middle, high) if keeps_enough(math.exp(middle)) else (low, middle)
    return math.exp(low)


def _agree(one: _Particles, other: _Particles, rng: np.random.Generator) -> bool:
    """Whether a fit to either run explains nearly all the other's points as well as its own."""
    if abs(one.log_evidence - other.log_evidence) > EVIDENCE_TOLERANCE:
        return False
    for own, foreign in (one, other), (other, one):
        fit = Mixture.fit(own.points, np.ones(len(own.points)), rng)
        worst = (own.values - fit.log_prob(own.points)).max()
        if np.mean(foreign.values - fit.log_prob(foreign.points) > worst + 1) > MOST_UNSHARED:
            return False
    return True


def _pooled(runs: list[_Particles], count: int, rng: np.random.Generator) -> Array:
    """Points from all runs. Each run's share follows the evidence that it found, not its size."""
    top = max(run.log_evidence for run in runs)
    sizes = np.array([len(run.points) for run in runs])
    weights = np.repeat(np.exp([run.log_evidence - top for run in runs]) / sizes, sizes)
    points = np.concatenate([run.points for run in runs])
    return points[rng.permutation(systematic(weights, count, rng))]


def _run_as_chains(
    particles: _Particles, kernel: Mixture, evidence: Evidence, draws: int, rng: np.random.Generator
) -> Iterator[Sample]:
    """Run each particle as a Markov chain, until it has forgotten its start several times over.

    Tempering leaves narrow regions short of particles, and they fill only as fast as chains cross
    into them. A coordinate can move far without crossing. So the correlation is measured on
    indicators, which say on which side of each of some quantiles a coordinate lies.
    """
    first, target = particles.points, particles.target
    cuts = np.quantile(first, QUANTILES, axis=0)

    def correlation_with(start: Array) -> float:
        sides = (points[:, None] > cuts for points in (start, particles.points))
        return max(_correlation(*(side.reshape(len(first), -1) for side in sides)), 0)

    def sample(doubt: str | None, evidence: Evidence | None = None) -> Sample:
        left = correlation_with(first)
        ess = len(first) * (1 - left) / (1 + left)
        return Sample(target, particles.points[:draws], "smc", ess, doubt, evidence)

    for round_ in range(FINAL_ROUNDS):
        start = particles.points
        if round_:  # the regions that have filled get components of their own
            kernel = Mixture.blend([(1, kernel), (2, Mixture.fit(start, np.ones(len(start)), rng))])
        for _ in range(MOST_FINAL_SWEEPS // SWEEPS):
            _move(particles, kernel, SWEEPS, -math.inf, rng)
            if correlation_with(start) < UNCORRELATED:
                break
            yield sample(UNMIXED)
        else:
            return
    fresh = kernel.draw(len(first), rng)
    of_target = particles.values - kernel.log_prob(particles.points)
    bridged = bridge(of_target[None], target.log_density(fresh) - kernel.log_prob(fresh))
    yield sample(None, bridged or evidence)


@np.errstate(all="ignore")
def _move(
    particles: _Particles,
    kernel: Mixture,
    sweeps: int,
    uncorrelated: float,
    rng: np.random.Generator,
) -> None:
    """Metropolis sweeps, until each correlation with the start is below `uncorrelated`."""
    start = np.column_stack([particles.points, particles.values])
    points, values = particles.points, particles.values
    count, size = points.shape
    log_target, log_kernel = particles.log_tempered(points, values), kernel.log_prob(points)
    for sweep in range(sweeps):
        kind = rng.random((count,))
        fresh, walks = kind < 0.25, kind > 0.7
        steps = np.minimum(particles.step * np.exp(0.7 * rng.standard_normal(count)), 1)
        moved = kernel.crank_nicolson(points, steps, rng)
        moved[fresh] = rng.permutation(kernel.draw(int(fresh.sum()), rng))
        moved[walks] = points[walks] + _differences(start[:, :size], int(walks.sum()), rng)

        reached, moved_kernel = particles.target.log_density(moved), kernel.log_prob(moved)
        moved_target = particles.log_tempered(moved, reached)
        gain = moved_target - log_target + np.where(walks, 0, log_kernel - moved_kernel)
        accepted = gain > -rng.standard_exponential(count)
        points = np.where(accepted[:, None], moved, points)
        values, log_target, log_kernel = np.where(
            accepted, (reached, moved_target, moved_kernel), (values, log_target, log_kernel)
        )
        rate = accepted[~fresh & ~walks].mean()
        particles.points, particles.values = points, values
        particles.step = min(particles.step * math.exp(3 * (rate - ACCEPTANCE)), 1.5)
        particles.target.check("temper")
        if sweep > 1 and _correlation(start, np.column_stack([points, values])) < uncorrelated:
            return


def _differences(points: Array, count: int, rng: np.random.Generator) -> Array:
    """Symmetric steps of differential evolution, for where the kernel fits badly.

    They come at all sizes, to suit narrow modes, and half of them change only a few coordinates.
    """
    size = points.shape[1]
    one, other = rng.integers(len(points), size=(2, count))
    lengths = np.minimum(np.exp(1 - 7 * rng.random((count, 1))), 1)
    few = rng.random((count, size)) < np.where(rng.random((count, 1)) < 0.5, 1.5 / size, 1)
    return (points[one] - points[other]) * lengths * few


def _correlation(before: Array, after: Array) -> float:
    """The largest correlation of a column with its earlier self, less what chance would give."""
    before, after = before - before.mean(0), after - after.mean(0)
    spread = np.sqrt((before**2).sum(0) * (after**2).sum(0))
    varies = spread > 1e-200
    if not varies.any():
        return 1.0
    chance = math.sqrt(2 * math.log(varies.sum()) / len(before))
    return float(((before * after).sum(0)[varies] / spread[varies]).max()) - chance
