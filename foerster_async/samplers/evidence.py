"""Estimates a target's total mass more precisely than a sampler does in passing.

Each estimate comes from fresh, independent repeats, so that their spread gives its standard error.
"""

import math
from collections.abc import Iterator

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.samplers.convergence import bridge
from foerster_async.samplers.mixture import Mixture
from foerster_async.samplers.target import Evidence, Sample, Target
from foerster_async.samplers.weights import smooth

LARGEST_FOR_WEIGHTS, LOWEST_EFFICIENCY = 64, 0.03
"""Beyond this many coordinates, or below this share of effective draws, annealing does better than
importance sampling."""
BATCHES, SMALLEST_BATCH, LARGEST_BATCH = 32, 64, 1000
USUAL_SECONDS, ERROR_RELAXATION = 1.0, 10
"""After this much work, as `Target.cost` estimates it, the error goal is relaxed by this factor."""
FEWEST_POWERS, MOST_POWERS = 4, 256
"""Bounds on the number of temperatures in one annealing run."""
FEWEST_RUNS = 4
"""An estimate is made after each so many pairs of annealing runs."""
TRANSITIONS_BETWEEN_RUNS = 4
"""The chains move on between runs, so that each run starts from new draws."""


def estimates(sample: Sample, error: float, rng: np.random.Generator) -> Iterator[Evidence]:
    """Ever better estimates from an accepted `sample`, until their standard error is `error`."""
    target = sample.target
    methods = [_by_weights] if 0 < target.size <= LARGEST_FOR_WEIGHTS else []
    for method in (*methods, *[_by_annealing] * (target.size > 0 and target.has_gradient)):
        for evidence, evaluations in method(target, sample.points, rng):
            yield evidence
            costly = evaluations * target.cost > USUAL_SECONDS
            if evidence.error <= error * (ERROR_RELAXATION if costly else 1):
                return


def _by_weights(
    target: Target, points: Array, rng: np.random.Generator
) -> Iterator[tuple[Evidence, int]]:
    """Importance sampling from a fit to the draws. It ends if the weights prove unreliable."""
    equal = np.ones(len(points))
    whole = Mixture.single(points, equal).widened(1.4)
    proposal = Mixture.blend([(3, Mixture.fit(points, equal, rng)), (1, whole)])
    size = int(np.clip(USUAL_SECONDS / BATCHES / target.cost, SMALLEST_BATCH, LARGEST_BATCH))
    batches: list[Array] = []
    while True:
        for _ in range(max(len(batches) // 2, BATCHES)):
            drawn = proposal.draw(size, rng)
            batches.append(target.log_density(drawn) - proposal.log_prob(drawn))
        log_weights = np.array(batches)
        smoothed = smooth(log_weights.ravel())
        if smoothed.efficiency < LOWEST_EFFICIENCY or not smoothed.reliable:
            return
        means = np.exp(log_weights - smoothed.log_mean).mean(1)  # unsmoothed, so with no bias
        error = float(means.std(ddof=1) / means.mean()) / math.sqrt(len(means))
        yield Evidence(smoothed.log_mean + math.log(means.mean()), error), log_weights.size


def _by_annealing(
    target: Target, points: Array, rng: np.random.Generator
) -> Iterator[tuple[Evidence, int]]:
    """Annealed importance sampling by HMC, from a normal fit to the target and back again.

    A bridge between the weights of the two directions gives the estimate (Bennett, 1976).
    """
    if not target.traced():
        return
    # These import JAX, which is slow.
    from foerster_async.samplers.chains import CHAINS
    from foerster_async.samplers.warmup import tuned_chains

    chains = tuned_chains(target, points, rng)
    metric = chains.metric

    def log_weights(white: Array, log_densities: Array) -> Array:
        return log_densities - metric.log_normal(white)

    def annealed(start: Array, powers: Array) -> Array:
        """Each chain's log weight for a run: the powers are evenly spaced, so it is a mean."""
        chains.points = start
        first, record = target.log_density(start), chains.run(len(powers), powers=powers)
        later = log_weights(record.positions, record.log_densities).sum(0)
        return (log_weights(metric.whiten(start), first) + later) / (len(powers) + 1)

    record = chains.run(2 * TRANSITIONS_BETWEEN_RUNS)
    variance = float(log_weights(record.positions, record.log_densities).var())
    count = int(np.clip(2 * variance, FEWEST_POWERS, MOST_POWERS))
    powers = np.arange(1, count + 1) / (count + 1)
    forward, backward = list[Array](), list[Array]()
    while True:
        chains.run(TRANSITIONS_BETWEEN_RUNS)
        posterior = chains.points
        backward.append(annealed(posterior, powers[::-1]))
        forward.append(annealed(metric.unwhiten(rng.standard_normal(posterior.shape)), powers))
        chains.points = posterior
        if len(forward) % FEWEST_RUNS == 0:
            evidence = bridge(np.array(backward), np.ravel(forward))
            if evidence:
                yield evidence, round(2 * len(forward) * CHAINS * count * chains.leapfrogs)
            elif len(forward) > 4 * FEWEST_RUNS:
                return
