"""Adaptive importance sampling."""

import math
from collections.abc import Iterator

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.samplers.mixture import Mixture
from foerster_async.samplers.modes import peaks_from
from foerster_async.samplers.starts import spread_of
from foerster_async.samplers.target import Sample, Target
from foerster_async.samplers.weights import Weights, resample, smooth, truncated

FEWEST_POINTS, LARGEST_PILOT = 1000, 20_000
POINTS_AT_ONCE = 50_000
"""The most points in one call of the density."""
GOOD_EFFICIENCY, POOR_EFFICIENCY = 0.4, 0.05
"""Effective draws per point. A poor proposal is used only once refitting no longer helps."""
ADAPTATIONS = 6
"""The most proposals that are tried."""
OUTLIERS_CLIMBED = 3
"""A new mode is sought from this many of the points with outlying weights."""
MOST_COPIES = 0.02
"""The share of the draws that may be copies of others."""
MOST_VALUES = 2**27
"""A sample stops growing at this many points times coordinates, to bound its memory."""
POOR_WEIGHTS = "the importance weights were too uneven"


class _WeightedSample:
    """A growing sample of one proposal."""

    def __init__(self, target: Target, proposal: Mixture, rng: np.random.Generator) -> None:
        self._target = target
        self._proposal = proposal
        self._rng = rng
        self.points = np.zeros((0, target.size))
        self.log_weights = np.zeros(0)

    def add(self, count: int) -> Weights:
        points, log_weights = [self.points], [self.log_weights]
        for start in range(0, count, POINTS_AT_ONCE):
            points.append(new := self._proposal.draw(min(count - start, POINTS_AT_ONCE), self._rng))
            log_weights.append(self._target.log_density(new) - self._proposal.log_prob(new))
        self.points, self.log_weights = np.concatenate(points), np.concatenate(log_weights)
        self._target.check("weigh")
        return smooth(self.log_weights)


def importance_sampling(
    target: Target,
    proposal: Mixture,
    draws: int,
    rng: np.random.Generator,
    known: Array | None = None,
) -> Iterator[Sample]:
    """Ever better samples. The proposal is refitted to its weighted draws for as long as that pays.

    Weights cannot reveal a region that their proposal never visits. So if there are `known` draws
    of the target, however rough, a proposal is trusted only if it covers them.
    """
    # Every later proposal keeps a share of `defensive`, so that a bad fit loses no region.
    defensive = proposal = Mixture.blend([(0.96, proposal), (0.04, proposal.widened(2.5))])
    pilot = min(max(math.ceil(1.25 * draws), FEWEST_POINTS), LARGEST_PILOT)
    log_known = None if known is None else target.log_density(known)
    last_efficiency = 0.0
    for round_ in range(ADAPTATIONS):
        weighted = _WeightedSample(target, proposal, rng)
        weights = weighted.add(pilot)
        if not weights.ess:
            return
        last = round_ == ADAPTATIONS - 1 or (
            round_ > 1 and weights.efficiency < 1.2 * last_efficiency
        )
        least_efficiency = POOR_EFFICIENCY if last else GOOD_EFFICIENCY
        known_weights = None if known is None else log_known - proposal.log_prob(known)
        while weights.reliable and weights.efficiency > least_efficiency:
            if known_weights is not None and _uncovered(known_weights, weights):
                break
            missing = _needed(weights, draws) - len(weighted.points)
            if missing <= 0 or weighted.points.size > MOST_VALUES:
                points = resample(weighted.points, weights.shares, draws, rng)
                doubt = None if weights.ess >= draws else POOR_WEIGHTS
                yield Sample(
                    target,
                    points,
                    "importance",
                    weights.ess,
                    doubt,
                    weights.evidence,
                    weights.pareto_k,
                )
                return
            weights = weighted.add(min(missing + pilot // 8, 8 * len(weighted.points)))
        shares = truncated(weighted.log_weights, min(10 * target.size + 30, pilot // 8))
        points = resample(weighted.points, shares, draws, rng)
        yield Sample(
            target, points, "importance", weights.ess, POOR_WEIGHTS, None, weights.pareto_k
        )
        if last:
            return
        poor_start = not round_ and weights.efficiency < POOR_EFFICIENCY
        if poor_start and len(guesses := target.guesses(FEWEST_POINTS, rng)) >= FEWEST_POINTS / 2:
            learned = Mixture.fit(guesses, np.ones(len(guesses)), rng)
            defensive = Mixture.blend([(1, defensive), (1, learned)])
        if weights.has_outliers:
            heaviest = weighted.points[np.argsort(-weighted.log_weights)[:OUTLIERS_CLIMBED]]
            peaks = peaks_from(target, heaviest, spread_of(weighted.points))
            defensive = Mixture.blend([(1, defensive), (2, peaks)])
        fit = Mixture.fit(weighted.points, shares, rng)
        # Each component of the fit is narrow, so a single wide one has to cover the tails.
        whole = Mixture.single(weighted.points, shares).widened(1.4)
        proposal = Mixture.blend([(0.7, fit), (0.2, whole), (0.1, defensive)])
        last_efficiency = weights.efficiency
        pilot = max(pilot, min(400 * target.size, LARGEST_PILOT))


def _needed(weights: Weights, draws: int) -> int:
    """How many points give `draws` effective ones, of which few are copies."""
    relative = np.sort(weights.shares)[::-1] * len(weights.shares)
    # Resampling copies a point where its weight exceeds the number of points for each draw.
    ranks = np.arange(1, len(relative) + 1)
    points_per_draw = ((relative.cumsum() - MOST_COPIES * len(relative)) / ranks).max()
    return math.ceil(
        draws * max(1 / weights.efficiency, min(points_per_draw, 4 / weights.efficiency))
    )


def _uncovered(log_weights: Array, weights: Weights) -> bool:
    """Whether the proposal misses a region: known draws often outweigh its own heaviest one."""
    largest = weights.log_mean + math.log(weights.shares.max() * len(weights.shares))
    return bool(np.mean(log_weights > largest + 1) > 0.01)
