"""HMC's warm-up: the chains start far apart, adapt together, and replace those that go astray."""

import math
from collections.abc import Iterator

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.samplers.chains import CHAINS, Chains
from foerster_async.samplers.hamiltonian import State
from foerster_async.samplers.metric import Metric
from foerster_async.samplers.starts import candidates, spread_of
from foerster_async.samplers.target import Target

CANDIDATES = 8 * CHAINS
WINDOW, MOST_WINDOWS = 8, 40
"""The metric is fitted anew after each window of so many transitions."""
ACCEPTANCE = 0.85
OTHER_MODE_SDS = 5.0
"""A chain is taken to be in another mode if a coordinate lies this many sds from the others."""
NEGLIGIBLE_LOG_MASS = 7.0
"""Such a mode is of no account if its log mass falls short by this much."""


def started_chains(target: Target, starts: Array | None, rng: np.random.Generator) -> Chains | None:
    """From `starts`, or else from dispersed points. None if none is possible or has a gradient."""
    points = _dispersed_starts(target, rng) if starts is None else rng.choice(starts, CHAINS)
    if points is None:
        return None
    chains = Chains(target, points, rng)
    gradients = chains.evaluate(chains.metric.whiten(points)[None]).gradients[0]
    gradient_sizes, scales = (
        np.median(np.abs(gradients[: CHAINS // 2]), 0),
        spread_of(points[: CHAINS // 2]),
    )
    chains.metric = Metric.of_scales(
        target, chains.metric.centre, scales / np.fmax(gradient_sizes, 1) ** 0.5
    )
    return chains if gradient_sizes.any() else None


def tuned_chains(target: Target, draws: Array, rng: np.random.Generator) -> Chains:
    """Chains that start from `draws` of the target, with a metric that fits it closely."""
    chains = Chains(target, rng.choice(draws, CHAINS), rng)
    chains.metric = Metric.of_scales(target, draws.mean(0), spread_of(draws))
    for windows in 1, 2, 12:
        record = chains.run(windows * WINDOW, ACCEPTANCE)
        chains.metric = chains.metric.refined(record.positions, record.gradients)
    chains.run(WINDOW, ACCEPTANCE)
    chains.log_steps = np.full(CHAINS, np.median(chains.log_steps))
    return chains


def _dispersed_starts(target: Target, rng: np.random.Generator) -> Array | None:
    """Half are the likeliest of many points. The others are as drawn, and may find other modes."""
    points, values, _ = candidates(target, CANDIDATES, CHAINS, rng)
    if not len(values):
        return None
    best = np.argsort(-values)[: CHAINS // 2]
    return points[np.resize(np.concatenate([best, np.setdiff1d(range(len(values)), best)]), CHAINS)]


def warm_up(chains: Chains, rng: np.random.Generator) -> Iterator[Array]:
    """Adapt until the log density has stopped rising and no chain lags behind.

    It gives each window's (steps, chains, size) draws, in case the caller's time runs out.
    """
    log_density, steady_windows, unchanged = -math.inf, 0, np.arange(CHAINS)
    shortest = chains.log_steps[0] - 2
    for window in range(MOST_WINDOWS):
        # Long trajectories are wasted while the metric is still poor.
        most_leapfrogs = 4 << min(window // 2, 4)
        record = chains.run(2 * WINDOW if steady_windows else WINDOW, ACCEPTANCE, most_leapfrogs)
        before = log_density
        log_density = _upper_tercile(record.log_densities[-WINDOW // 2 :].mean(0))
        steady = abs(log_density - before) < 2 * _log_density_sd(chains)
        # A lagging chain may be on its way to another mode, so it is left alone until the others
        # have settled.
        rescued = rescue(chains, record) if steady else np.zeros(CHAINS, bool)
        rows = replacements(chains, record, rescued, rng)
        replaced = np.where((steady | _cannot_catch_up(record)) & ~rescued, rows, unchanged)
        chains.points, chains.log_steps = chains.points[replaced], chains.log_steps[replaced]
        if not steady:  # the next metric will differ, and step sizes shrink faster than they grow
            chains.log_steps = np.maximum(chains.log_steps, shortest)
        record = State(*(part[0 if steady_windows else WINDOW // 2 :, rows] for part in record))
        yield chains.metric.unwhiten(record.positions)
        log_density += adapt(chains, record)
        if steady_windows and steady and (rows == unchanged).all():
            return
        steady_windows += steady


def _upper_tercile(of_chains: Array) -> float:
    """The value that a third of the chains reach. The others may be anywhere."""
    return float(np.sort(np.nan_to_num(of_chains, nan=-np.inf, posinf=-np.inf))[-CHAINS // 3])


def _log_density_sd(chains: Chains) -> float:
    """A little over what it would be for a normal distribution."""
    return math.sqrt(chains.target.size / 2) + 1


@np.errstate(all="ignore")
def _cannot_catch_up(record: State) -> Array:
    """Which chains rise too slowly to reach the others within the warm-up."""
    first, last = record.log_densities[0], record.log_densities[-1]
    return ~(MOST_WINDOWS * (last - first) > _upper_tercile(last) - last)


@np.errstate(all="ignore")
def rescue(chains: Chains, record: State) -> Array:
    """Move the chains that are caught in a negligible mode back to the others; and say which.

    Such a chain lies apart in some coordinates. Either its mass as a whole falls short, or else,
    where that is lost in the noise of a large model, setting just those coordinates to the others'
    median shows the gain.
    """
    draws = chains.metric.unwhiten(record.positions[-WINDOW // 2 :])
    centre, sds = np.median(draws, (0, 1)), spread_of(np.concatenate(draws)) / 1.35
    apart = np.abs(draws.mean(0) - centre) > OTHER_MODE_SDS * sds
    if not len(rows := np.flatnonzero(apart.any(1))):
        return np.zeros(CHAINS, bool)
    for block in blocks.members if (blocks := chains.target.blocks()) else ():
        apart[:, block[block >= 0]] = apart[:, block[block >= 0]].any(1, keepdims=True)
    log_widths = -np.log((chains.metric.unwhitened_gradients(record.gradients) ** 2).mean(0)) / 2
    wider = log_widths - np.median(log_widths, 0)

    moved, gains = np.where(apart, centre, chains.points), np.full(CHAINS, -np.inf)
    after, before = np.split(chains.target.log_density(np.r_[moved[rows], chains.points[rows]]), 2)
    gains[rows] = after - before - np.where(apart, wider, 0).sum(1).clip(0)[rows]
    in_part = gains > NEGLIGIBLE_LOG_MASS + apart.sum(1)

    levels = record.log_densities.mean(0)
    shortfall = np.median(levels) - levels - wider.sum(1).clip(0)
    standard_error = math.sqrt(2 * chains.target.size / len(record.log_densities))
    as_a_whole = apart.any(1) & (shortfall > NEGLIGIBLE_LOG_MASS + 3 * standard_error) & ~in_part
    moved[as_a_whole] = chains.points[np.argsort(levels)[CHAINS // 2]]

    rescued = in_part | as_a_whole
    chains.points = np.where(rescued[:, None], moved, chains.points)
    chains.log_steps = np.where(rescued, np.median(chains.log_steps), chains.log_steps)
    return rescued


@np.errstate(all="ignore")
def replacements(chains: Chains, record: State, rescued: Array, rng: np.random.Generator) -> Array:
    """For each chain, the number of the chain to go on from.

    That is its own, or a random other one if it was rescued or lies where there is no mass.
    """
    recent, size = slice(-WINDOW // 2, None), chains.target.size
    log_densities = record.log_densities[recent].mean(0)
    log_masses = log_densities - np.log((record.gradients[recent] ** 2).mean(0)).sum(1) / 2
    less_density = _upper_tercile(log_densities) - log_densities
    less_mass = _upper_tercile(log_masses) - log_masses
    # A far lower density holds no mass, unless its region is far wider. The width is measured only
    # roughly, by the gradients, so the margins are large.
    lost = ~(less_density < 20 + size) & ~(less_mass < 20 + size / 2)
    # A narrower region holds no mass either, unless it is much denser. A funnel's neck is denser,
    # but not by enough, so with a funnel the masses are compared.
    narrower = chains.log_steps < np.median(chains.log_steps) - 0.5
    narrower |= record.divergent[recent].all(0)
    shortfall = less_mass if chains.target.has_funnel else less_density
    lost |= narrower & ~(shortfall < 4 * _log_density_sd(chains))
    lost |= rescued
    lost &= not lost.all()
    return np.where(lost, rng.choice(np.flatnonzero(~lost), CHAINS), np.arange(CHAINS))


def adapt(chains: Chains, record: State) -> float:
    """Choose the target's coordinates and the metric from a window's draws.

    New coordinates change the log density by their Jacobian. The typical change is returned, so
    that the caller does not mistake it for progress.
    """
    before, size = record, chains.target.size
    white, gradients = record.positions, record.gradients
    if chains.target.has_funnel:
        points = np.concatenate([chains.metric.unwhiten(white), chains.points[None]])
        unwhitened = chains.metric.unwhitened_gradients(gradients.reshape(-1, size))
        target, moved = chains.target.recentred(points.reshape(-1, size), unwhitened)
        if target is not chains.target:
            chains.target, chains.points = target, moved[-CHAINS:]
            chains.metric = Metric.of_scales(target, np.median(moved, 0), spread_of(moved))
            white = chains.metric.whiten(moved).reshape(points.shape)[:-1]
            record = chains.evaluate(white)
    chains.metric = chains.metric.refined(white, record.gradients)
    old, new = (
        _upper_tercile(each.log_densities[-WINDOW // 2 :].mean(0)) for each in (before, record)
    )
    return new - old


def trajectory_factor(record: State) -> float:
    """The factor, from 1 to 2, that takes a trajectory nearer a quarter period.

    The period is that of the slowest coordinate, judged by how far accepted moves went in it.
    """
    moves = np.diff(record.positions, axis=0)
    accepted = moves.any(2)
    if accepted.sum() < CHAINS:
        return 1.0
    jumps = (moves[accepted] ** 2).mean(0) / (2 * record.positions.var((0, 1)) + 1e-300)
    angle = math.acos(float(np.clip(1 - jumps.min(), -1, 1)))
    return float(np.clip(1.2 / (angle + 1e-9), 1, 2))
