"""Hamiltonian Monte Carlo with many short chains, which adapt together and check each other."""

import dataclasses
import math
from collections.abc import Generator, Iterator

import numpy as np

from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.supports import Array
from foerster_async.samplers.chains import CHAINS, Chains
from foerster_async.samplers.convergence import bridge, mixing
from foerster_async.samplers.hamiltonian import State
from foerster_async.samplers.metric import Metric
from foerster_async.samplers.smc import UNMIXED
from foerster_async.samplers.starts import candidates, spread_of
from foerster_async.samplers.target import Evidence, Sample, Target

CANDIDATES = 8 * CHAINS
SHORT_WINDOW, LONG_WINDOW, MOST_WINDOWS = 8, 48, 40
ACCEPTANCES = 0.85, 0.93, 0.98
"""Divergences call for the next of these."""
DIVERGENT, MIXED = 0.005, 1.05
GOOD_EFFICIENCY, POOR_EFFICIENCY, NO_EFFICIENCY = 0.2, 0.025, 0.003
"""Effective draws for each transition."""
ATTEMPTS, FEWEST_EFFECTIVE, MOST_BRIDGED = 6, 400, 20_000
DIVERGED = "its trajectories diverged, so there are regions that they cannot enter"


def sample_chains(
    target: Target, starts: Array | None, draws: int, rng: np.random.Generator
) -> Iterator[Sample]:
    """Ever better samples, from `starts` or else from dispersed points."""
    points = _starts(target, rng) if starts is None else rng.choice(starts, CHAINS)
    if points is None:
        return
    chains, caution = Chains(target, points, rng), 0
    gradients = chains.gradients(chains.metric.whiten(points)[None])[0]
    slopes = np.median(np.abs(gradients[: CHAINS // 2]), 0)
    if not slopes.any():
        return
    chains.metric = Metric(chains.metric.centre, chains.metric.factor / np.fmax(slopes, 1) ** 0.5)
    yield from _warm_up(chains, draws, rng)
    for attempt in range(ATTEMPTS):
        chains.run(SHORT_WINDOW, ACCEPTANCES[caution])
        chains.log_steps = np.full(CHAINS, np.quantile(chains.log_steps, 0.5 / (1 + 2 * caution)))
        record = chains.run(LONG_WINDOW)
        efficiency = mixing(record.positions).ess / record.values.size
        diverged = record.divergent.mean() > 2 * DIVERGENT
        too_short = _suitable_time(chains.time, record) > 1.1 * chains.time
        hopeful = efficiency < (GOOD_EFFICIENCY if too_short else 2 * POOR_EFFICIENCY)
        if (last := attempt == ATTEMPTS - 1) or not (diverged or hopeful):
            least = NO_EFFICIENCY if last else POOR_EFFICIENCY
            diverged = yield from _sample(chains, record, draws, least, rng)
        else:
            yield _as_sample(chains, chains.metric.colour(record.positions), draws, rng)
        caution = min(caution + diverged, len(ACCEPTANCES) - 1)
        rows = _survivors(chains, record, rng)
        chains.points, record = chains.points[rows], State(*(part[:, rows] for part in record))
        chains.time = _suitable_time(chains.time, record)
        _adapt(chains, record)


def _starts(target: Target, rng: np.random.Generator) -> Array | None:
    """Half are the likeliest of many dispersed points. The rest, unchosen, may find other modes."""
    points, values = candidates(target, CANDIDATES, CHAINS, rng)
    if not len(values):
        return None
    best = np.argsort(-values)[: CHAINS // 2]
    return points[np.resize(np.concatenate([best, np.setdiff1d(range(len(values)), best)]), CHAINS)]


@np.errstate(all="ignore")
def _hopeless(record: State) -> Array:
    """Which chains rise too slowly ever to catch up with the others."""
    last = record.values[-1]
    return ~(MOST_WINDOWS * (last - record.values[0]) > _level(last) - last)


def _warm_up(chains: Chains, draws: int, rng: np.random.Generator) -> Iterator[Sample]:
    """Adapt in windows, until the log density has stopped rising and no chain lags."""
    level, settled, own = -math.inf, 0, np.arange(CHAINS)
    shortest = chains.log_steps[0] - 2
    for window in range(MOST_WINDOWS):
        record = chains.run(
            SHORT_WINDOW << min(settled, 1), ACCEPTANCES[0], 4 << min(window // 2, 4)
        )
        before, level = level, _level(record.values[-SHORT_WINDOW // 2 :].mean(0))
        steady = abs(level - before) < 2 * _noise(chains)
        # A chain that lags may be on its way to another mode, so it gets until the others are done.
        rows = _survivors(chains, record, rng)
        replaced = np.where(steady | _hopeless(record), rows, own)
        chains.points, chains.log_steps = chains.points[replaced], chains.log_steps[replaced]
        if not steady:  # the next metric will differ, and step sizes shrink faster than they grow
            chains.log_steps = np.maximum(chains.log_steps, shortest)
        record = State(*(part[0 if settled else SHORT_WINDOW // 2 :, rows] for part in record))
        yield _as_sample(chains, chains.metric.colour(record.positions), draws, rng)
        if done := settled and steady and (rows == own).all():
            chains.time = _suitable_time(chains.time, record)
        _adapt(chains, record)
        settled += steady
        if done:
            return


def _level(of_chains: Array) -> float:
    """A typical value among the better chains. The others may be anywhere."""
    return float(np.sort(np.nan_to_num(of_chains, nan=-np.inf, posinf=-np.inf))[-CHAINS // 3])


def _noise(chains: Chains) -> float:
    """About the sd of the log density."""
    return math.sqrt(chains.target.size / 2) + 1


@np.errstate(all="ignore")
def _survivors(chains: Chains, record: State, rng: np.random.Generator) -> Array:
    """For each chain, itself; or another if it is somewhere that holds no mass."""
    recent = slice(-SHORT_WINDOW // 2, None)
    values = record.values[recent].mean(0)
    masses = values - np.log((record.gradients[recent] ** 2).mean(0)).sum(1) / 2
    # A far lower density holds no mass, unless its place is far wider. That is measured only
    # roughly, by the gradients, so the margins are wide.
    size, lower, lighter = chains.target.size, _level(values) - values, _level(masses) - masses
    lost = ~(lower < 20 + size) & ~(lighter < 20 + size / 2)
    # Nor has a narrower place any mass unless it is denser. A funnel's neck is, by too little.
    narrower = chains.log_steps < np.median(chains.log_steps) - 0.5
    narrower |= record.divergent[recent].all(0)
    lost |= narrower & ~((lighter if chains.target.has_funnel else lower) < 4 * _noise(chains))
    lost &= not lost.all()
    return np.where(lost, rng.choice(np.flatnonzero(~lost), CHAINS), np.arange(CHAINS))


def _adapt(chains: Chains, record: State) -> None:
    """Choose the coordinates and the metric from a window's draws."""
    white, gradients = record.positions, record.gradients
    if chains.target.has_funnel:
        points = np.concatenate([chains.metric.colour(white), chains.points[None]])
        size = chains.target.size
        slopes = chains.metric.unwhitened_gradients(gradients.reshape(-1, size))
        target, moved = chains.target.recentred(points.reshape(-1, size), slopes)
        if target is not chains.target:
            points, chains.target = moved.reshape(points.shape), target
            chains.points, chains.metric = (
                points[-1],
                Metric.of_scales(np.median(moved, 0), spread_of(moved)),
            )
            white = chains.metric.whiten(moved).reshape(points.shape)[:-1]
            gradients = chains.gradients(white)
    chains.metric = chains.metric.refined(white, gradients)


def _suitable_time(time: float, record: State) -> float:
    """Nearer a quarter turn in the slowest direction, by how far accepted moves went in each."""
    moves = np.diff(record.positions, axis=0)
    moved = moves.any(2)
    if moved.sum() < CHAINS:
        return time
    jumps = (moves[moved] ** 2).mean(0) / (2 * record.positions.var((0, 1)) + 1e-300)
    turned = math.acos(float(np.clip(1 - jumps.min(), -1, 1)))
    return time * float(np.clip(1.2 / (turned + 1e-9), 1, 2))


def _sample(
    chains: Chains, first: State, draws: int, least: float, rng: np.random.Generator
) -> Generator[Sample, None, bool]:
    """Go on until the draws suffice, or fall to the `least` efficiency. True if they diverge."""
    wanted, stride = max(draws, FEWEST_EFFECTIVE), 1
    divergent, done = first.divergent.sum(), first.divergent.size
    kept = chains.metric.colour(first.positions)
    steps = math.ceil(2 * wanted / CHAINS) - len(kept)
    while True:
        parts = [kept]
        for start in range(0, steps, at_once := max(LONG_WINDOW // stride, 1)):
            record = chains.run(min(steps - start, at_once) * stride)
            parts.append(chains.metric.colour(record.positions[stride - 1 :: stride]))
            divergent, done = divergent + record.divergent.sum(), done + record.divergent.size
        kept = np.concatenate(parts)
        del parts
        ess, r_hat = mixing(kept)
        doubt = DIVERGED if divergent > DIVERGENT * done else None
        doubt = doubt or (None if ess >= 0.9 * wanted and r_hat < MIXED else UNMIXED)
        sample = _as_sample(chains, kept, draws, rng)
        evidence = None if doubt else _evidence(chains, sample.points[:MOST_BRIDGED], ess, rng)
        yield dataclasses.replace(sample, ess=ess, doubt=doubt, evidence=evidence, r_hat=r_hat)
        if doubt == DIVERGED or ess < least * done:
            return doubt == DIVERGED
        if len(kept) * CHAINS > 3 * wanted:  # so that memory follows the draws asked for
            kept, stride = kept[1::2], 2 * stride
        steps = math.ceil(len(kept) * float(np.clip(wanted / ess - 1, 0.25, 1)))


def _as_sample(chains: Chains, kept: Array, draws: int, rng: np.random.Generator) -> Sample:
    """Evenly spaced draws, as far apart in each chain as they can be, and as yet unchecked."""
    places = rng.permutation(np.linspace(0, len(kept) * CHAINS - 1, draws).astype(int))
    return Sample(chains.target, kept[places % len(kept), places // len(kept)], "hmc", 0.0, UNMIXED)


def _evidence(
    chains: Chains, points: Array, ess: float, rng: np.random.Generator
) -> Evidence | None:
    """By a bridge to the normal distribution that the metric describes, if that is dense."""
    metric = chains.metric
    if metric.factor.ndim == 1:
        return None
    noise = rng.standard_normal(points.shape)
    volume = np.linalg.slogdet(metric.factor)[1] + points.shape[1] * LOG_ROOT_2PI
    of_target, of_proposal = (
        chains.target.log_density(places) + (white**2).sum(1) / 2 + volume
        for places, white in ((points, metric.whiten(points)), (metric.colour(noise), noise))
    )
    return bridge(of_target, of_proposal, ess)
