"""Hamiltonian Monte Carlo with many short chains, which adapt together and check each other."""

import dataclasses
import math
from collections.abc import Generator, Iterator

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.samplers import warmup
from foerster_async.samplers.chains import CHAINS, Chains
from foerster_async.samplers.convergence import UNMIXED, bridge, mixing
from foerster_async.samplers.hamiltonian import State
from foerster_async.samplers.target import Evidence, Sample, Target

TRIAL_TRANSITIONS = 48
"""The length of the short run that judges the settings, before the chains sample with them."""
ATTEMPTS = 6
"""How often the chains are tuned and tried before HMC gives up."""
ACCEPTANCES = warmup.ACCEPTANCE, 0.93, 0.98
"""The acceptance rates to aim at. Divergences call for the next one, and so for shorter steps."""
MOST_DIVERGENT, LARGEST_R_HAT, FEWEST_EFFECTIVE = 0.005, 1.05, 400
GOOD_EFFICIENCY = 0.2
"""Efficiency is effective draws per transition. Below this, short trajectories are lengthened."""
POOR_EFFICIENCY = 0.025
"""Below this, sampling is interrupted to tune again."""
HOPELESS_EFFICIENCY = 0.003
"""Below this, even the last attempt is abandoned."""
BRIDGED_STEPS = 64
"""So many draws of each chain, at most, go into the evidence."""
DIVERGED = "its trajectories diverged, so there are regions that they cannot enter"


def hmc(
    target: Target, starts: Array | None, draws: int, rng: np.random.Generator
) -> Iterator[Sample]:
    """Ever better samples, from `starts` or else from dispersed points."""
    chains = warmup.started_chains(target, starts, rng)
    if chains is None:
        return
    for points in warmup.warm_up(chains, rng):
        yield _unchecked(chains, points, draws, rng)
    acceptance_index = 0
    for attempt in range(ATTEMPTS):
        chains.run(warmup.WINDOW, ACCEPTANCES[acceptance_index])
        chains.log_steps = np.full(
            CHAINS, np.quantile(chains.log_steps, 0.5 / (1 + 2 * acceptance_index))
        )
        record = chains.run(TRIAL_TRANSITIONS)
        efficiency = mixing(record.positions).ess / record.log_densities.size
        diverged = record.divergent.mean() > 2 * MOST_DIVERGENT
        too_short = warmup.trajectory_factor(record) > 1.1
        may_improve = efficiency < (GOOD_EFFICIENCY if too_short else 2 * POOR_EFFICIENCY)
        if (last := attempt == ATTEMPTS - 1) or not (diverged or may_improve):
            least_efficiency = HOPELESS_EFFICIENCY if last else POOR_EFFICIENCY
            diverged = yield from _sample(chains, record, draws, least_efficiency, rng)
        else:
            yield _unchecked(chains, chains.metric.unwhiten(record.positions), draws, rng)
        acceptance_index = min(acceptance_index + diverged, len(ACCEPTANCES) - 1)
        rescued = warmup.rescue(chains, record)
        rows = warmup.replacements(chains, record, rescued, rng)
        chains.points = np.where(rescued[:, None], chains.points, chains.points[rows])
        record = State(*(part[:, rows] for part in record))
        chains.trajectory_length *= warmup.trajectory_factor(record)
        warmup.adapt(chains, record)


def _sample(
    chains: Chains,
    trial: State,
    draws: int,
    least_efficiency: float,
    rng: np.random.Generator,
) -> Generator[Sample, None, bool]:
    """Ever longer samples, until they diverge or become too inefficient. True if they diverged."""
    wanted, stride = max(draws, FEWEST_EFFECTIVE), 1
    divergent, done = trial.divergent.sum(), trial.divergent.size
    kept = chains.metric.unwhiten(trial.positions)
    steps = math.ceil(2 * wanted / CHAINS) - len(kept)
    while True:
        parts = [kept]
        for start in range(0, steps, at_once := max(TRIAL_TRANSITIONS // stride, 1)):
            record = chains.run(min(steps - start, at_once) * stride)
            parts.append(chains.metric.unwhiten(record.positions[stride - 1 :: stride]))
            divergent, done = divergent + record.divergent.sum(), done + record.divergent.size
        kept = np.concatenate(parts)
        del parts
        ess, r_hat = mixing(kept)
        doubt = DIVERGED if divergent > MOST_DIVERGENT * done else None
        doubt = doubt or (None if ess >= 0.9 * wanted and r_hat < LARGEST_R_HAT else UNMIXED)
        sample = _unchecked(chains, kept, draws, rng)
        evidence = None if doubt else _evidence(chains, kept, rng)
        yield dataclasses.replace(sample, ess=ess, doubt=doubt, evidence=evidence, r_hat=r_hat)
        if doubt == DIVERGED or ess < least_efficiency * done:
            return doubt == DIVERGED
        if len(kept) * CHAINS > 3 * wanted:  # thin them, so that memory follows the draws asked for
            kept, stride = kept[1::2], 2 * stride
        steps = math.ceil(len(kept) * float(np.clip(wanted / ess - 1, 0.25, 1)))


def _unchecked(chains: Chains, kept: Array, draws: int, rng: np.random.Generator) -> Sample:
    """A sample that is still in doubt, of draws as far apart in each chain as they can be."""
    places = rng.permutation(np.linspace(0, len(kept) * CHAINS - 1, draws).astype(int))
    return Sample(chains.target, kept[places % len(kept), places // len(kept)], "hmc", 0.0, UNMIXED)


def _evidence(chains: Chains, kept: Array, rng: np.random.Generator) -> Evidence | None:
    """By bridge sampling against the metric's normal, which was fitted to earlier draws."""
    metric, points = chains.metric, kept[:: math.ceil(len(kept) / BRIDGED_STEPS)]
    white = metric.whiten(points.reshape(-1, chains.target.size))
    of_target, of_proposal = (
        chains.target.log_density(metric.unwhiten(each)) - metric.log_normal(each)
        for each in (white, rng.standard_normal(white.shape))
    )
    return bridge(of_target.reshape(-1, CHAINS), of_proposal)
