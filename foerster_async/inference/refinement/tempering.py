"""Tempered SMC from a proposal to the posterior, with Metropolis moves that need no gradient.

The particles form two islands that never mix. Each moves by a mixture fitted to the other, since
a fit to the very particles that it moves would bias them. The islands also check each other.
"""

import math

import numpy as np

from foerster_async.inference.refinement.mixture import Mixture
from foerster_async.inference.refinement.pareto import systematic
from foerster_async.inference.refinement.proposals import Cloud, Proposal
from foerster_async.model.supports import Array

KEPT_SHARE = 0.5
"""Each step of temperature keeps this share of the effective particles."""
MOST_TEMPERATURES = 200
ACCEPTANCE = 0.35
UNCOVERED, FEWEST_WALKS = 4.0, 4
WATCHED, REMEMBERED = 64, 5


class Population:
    """Particles for proposal^(1 - beta) * joint^beta, with an estimate of its mass."""

    def __init__(self, proposal: Proposal, count: int, rng: np.random.Generator) -> None:
        self._proposal = proposal
        self._rng = rng
        self._half = math.ceil(count / 2)
        self._islands = slice(0, self._half), slice(self._half, None)
        self._step = self._label_chance = self._leaps = 0.5
        self.cloud = proposal.draw(2 * self._half, rng)
        self.history: list[Cloud] = []
        """The particles at the last few temperatures, when they may have held more modes."""
        self.beta = 0.0
        self.always_mixed = True
        """If not, resampling may have left only a few of many modes."""
        self.log_masses = np.zeros(2)
        """Of each island."""
        self.variance = 0.0
        """Of the mean of `log_masses`, if the moves were perfect."""

    def temper(self, sweeps: int, correlation: float) -> bool:
        """Go to beta = 1, moving as in `mix` at each step. False if the particles die out."""
        for _ in range(MOST_TEMPERATURES):
            log_weights = self.cloud.log_weights.reshape(2, -1)
            if not np.isfinite(log_weights).any(1).all():
                return False
            self.history = [*self.history[-REMEMBERED:], self.cloud]
            rise = _next_rise(self.cloud.log_weights, 1 - self.beta)
            self.beta = 1.0 if rise == 1 - self.beta else self.beta + rise
            tops = log_weights.max(1, keepdims=True)
            weights = np.exp(rise * (log_weights - tops))
            self.log_masses += rise * tops[:, 0] + np.log(weights.mean(1))
            self.variance += np.mean((weights.std(1) / weights.mean(1)) ** 2) / weights.size
            kernels = self._fit(weights)
            rows = [systematic(island, self._half, self._rng) for island in weights]
            self.cloud = self.cloud.take(np.concatenate([rows[0], rows[1] + self._half]))
            self.always_mixed &= self._move(kernels, sweeps, correlation)
            if self.beta == 1:
                return True
        return False

    def mix(self, sweeps: int, correlation: float) -> bool:
        """Move until the particles recall their start by at most `correlation`, if `sweeps` do."""
        return self._move(self._fit(np.ones((2, self._half))), sweeps, correlation)

    def memory_of(self, start: Cloud) -> float:
        """The largest correlation of the joint density, or a coordinate, with its earlier self."""
        before, after = (np.c_[c.points, c.log_joint] for c in (start, self.cloud))
        before, after = before - before.mean(0), after - after.mean(0)
        spread = np.sqrt((before**2).sum(0) * (after**2).sum(0))
        varies = spread > 1e-20 * len(before)
        correlations = np.sort((before * after).sum(0)[varies] / spread[varies])
        # Among very many, the largest is that of chance.
        return float(correlations[-1 - len(correlations) // WATCHED]) if varies.any() else 0.0

    def _fit(self, weights: Array) -> list[Mixture]:
        joint = self._proposal.joint
        return [
            Mixture.fit(
                joint.classes, self.cloud.points[island], own, self._rng, joint.runner.check
            )
            for island, own in zip(self._islands, weights, strict=True)
        ][::-1]

    def _move(self, kernels: list[Mixture], sweeps: int, correlation: float) -> bool:
        start, joint = self.cloud, self._proposal.joint
        log_kernel = self._log_kernel(kernels, start.points)
        gaps = self._log_target(start) - log_kernel
        uncovered = float(np.median(gaps)) + UNCOVERED
        fewest = min(FEWEST_WALKS, sweeps) if (gaps > uncovered).any() else 1
        for done in range(1, sweeps + 1):
            log_kernel = self._sweep(kernels, log_kernel, uncovered)
            joint.runner.report("temper")
            if done >= fewest and self.memory_of(start) <= correlation:
                return True
        return False

    def _sweep(self, kernels: list[Mixture], log_kernel: Array, uncovered: float) -> Array:
        """Each particle leaps to a fresh draw, nudges its reals, redraws some labels, or walks.

        Where the kernel does not cover the target, as in a small mode, only a walk is ever
        accepted, and without it resampling would soon lose that mode.
        """
        rng, cloud, classes = self._rng, self.cloud, self._proposal.joint.classes
        count, target = len(cloud.points), self._log_target(cloud)

        def walking(gaps: Array) -> Array:
            return np.where(gaps > uncovered, 0.8, 0.1)

        walks = rng.random(count) < walking(target - log_kernel)
        leaps = ~walks & (rng.random(count) < self._leaps)
        relabels = ~walks & ~leaps & (rng.random(count) < (classes.all() + classes.any()) / 2)
        nudges = ~walks & ~leaps & ~relabels
        # Some steps are far smaller than suits most, for particles in a mode that is narrower.
        smaller = 5 * rng.random(count) * (rng.random(count) < 0.15)
        sizes = np.exp(0.7 * rng.standard_normal(count) - smaller)
        steps = np.minimum(self._step * sizes, 1) * nudges
        chances = np.minimum(self._label_chance * sizes, 1) * relabels
        points = np.empty_like(cloud.points)
        for island, kernel in zip(self._islands, kernels, strict=True):
            points[island] = kernel.nudge(cloud.points[island], steps[island], chances[island], rng)
            points[island][leaps[island]] = kernel.draw(int(leaps[island].sum()), rng)
            points[island][walks[island]] += kernel.jitter(sizes[island][walks[island]], rng)

        moved, log_moved = self._proposal.score(points), self._log_kernel(kernels, points)
        reached = self._log_target(moved)
        forth, back = walking(target - log_kernel), walking(reached - log_moved)
        others = log_kernel - log_moved + np.log((1 - back) / (1 - forth))
        gain = reached - target + np.where(walks, np.log(back / forth), others)
        accepted = gain > -rng.standard_exponential(count)
        self.cloud = Cloud.join([cloud, moved]).take(np.arange(count) + count * accepted)

        def rate(kind: Array) -> float:
            return (accepted[kind].sum() + ACCEPTANCE) / (kind.sum() + 1)

        self._leaps = float(np.clip(3 * rate(leaps), 0.1, 0.8))
        self._step = min(self._step * math.exp(3 * (rate(nudges) - ACCEPTANCE)), 1.5)
        self._label_chance = min(
            self._label_chance * math.exp(3 * (rate(relabels) - ACCEPTANCE)), 1
        )
        return np.where(accepted, log_moved, log_kernel)

    def _log_target(self, cloud: Cloud) -> Array:
        return cloud.log_proposal + self.beta * cloud.log_weights

    def _log_kernel(self, kernels: list[Mixture], points: Array) -> Array:
        pairs = zip(self._islands, kernels, strict=True)
        return np.concatenate([kernel.log_prob(points[island]) for island, kernel in pairs])


def _next_rise(log_weights: Array, most: float) -> float:
    """By bisection of its logarithm, since a likelihood can span hundreds of orders."""
    finite = log_weights[np.isfinite(log_weights)]
    finite = finite - finite.max()

    def bearable(rise: float) -> bool:
        weights = np.exp(rise * finite)
        return bool(weights.sum() ** 2 >= KEPT_SHARE * len(finite) * (weights @ weights))

    if bearable(most):
        return most
    low, high = -700.0, math.log(most)
    while high - low > 0.02:
        middle = (low + high) / 2
        low, high = (middle, high) if bearable(math.exp(middle)) else (low, middle)
    return math.exp(low)
