"""Importance sampling where its weights can be trusted, else tempered SMC, else a failure.

Weights cannot show a mode that their proposal never visits. So a scout first tempers from the
prior, knowing nothing of the network: its particles join the proposal, and afterwards test it.
"""

import contextlib
import math
from dataclasses import dataclass

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.inference.refinement.joint import Joint
from foerster_async.inference.refinement.mixture import Mixture
from foerster_async.inference.refinement.pareto import RELIABLE, Weights, smooth, systematic
from foerster_async.inference.refinement.proposals import Cloud, Proposal, Source
from foerster_async.inference.refinement.runs import OutOfTime
from foerster_async.inference.refinement.tempering import Population
from foerster_async.model.supports import Array

FEWEST_EFFECTIVE = 200
GOOD_EFFICIENCY, POOR_EFFICIENCY = 0.4, 0.04
ADAPTATIONS, ADAPTED_SHARE, STRAY_SHARE = 6, 0.7, 0.4
HELD_VALUES = 2**26
SCOUT_SWEEPS, SMC_SWEEPS, FINAL_SWEEPS, FINAL_ROUNDS = 6, 30, 150, 3
ISLANDS_APART, SCOUT_AHEAD = 1.5, 3.0
"""Differences between log masses that chance does not explain."""
LOST = 0.02
TIME = "its time ran out"


@dataclass(frozen=True)
class Answer:
    """`points` are equally weighted. They are None if nothing beats the learned draws."""

    method: str
    points: Array | None
    ess: float
    pareto_k: float | None = None
    log_marginal: float | None = None
    log_marginal_error: float | None = None
    failure: str | None = None


class Strategy:
    def __init__(self, joint: Joint, learned: Array, draws: int, rng: np.random.Generator) -> None:
        self._joint = joint
        self._learned = learned
        self._draws = draws
        self._rng = rng
        # A row of the plain generator costs as much as a hundred of a batch.
        self._particles = 1500 if joint.batched else 400
        self._pilot = int(np.clip(8 * joint.size**2, 4000, 16_000)) // (1 if joint.batched else 4)
        self._wanted_ess = max(4 * draws, 8000) if joint.batched else max(2 * draws, 1000)
        self._scout: Population | None = None
        self._scouted = False
        self._best: tuple[Proposal, Cloud, Weights] | None = None

    def solve(self) -> Answer:
        self._send_scout()
        try:
            proposal = self._adapt()
            self._extend()
            if self._trusts_weights(self._draws):
                return self._by_weights(None)
            return self._by_tempering(proposal.without_network())
        except OutOfTime:
            self._joint.runner.deadline = math.inf
            if not self._trusts_weights(FEWEST_EFFECTIVE):
                return self._failed("importance", TIME)
            return self._by_weights(None if self._scouted else TIME)

    def _send_scout(self) -> None:
        """It may take half of the time."""
        runner = self._joint.runner
        deadline = runner.deadline
        runner.deadline = (runner.job.seconds + deadline) / 2
        with contextlib.suppress(OutOfTime):
            scout = Population(Proposal(self._joint, {"prior": 1}), self._particles, self._rng)
            if scout.temper(SCOUT_SWEEPS, 0.6):
                scout.mix(SCOUT_SWEEPS, 0.6)
                self._scout = scout
            self._scouted = True
        runner.deadline = deadline

    def _fit(self, points: Array, weights: Array | None = None) -> Mixture:
        weights = np.ones(len(points)) if weights is None else weights
        return Mixture.fit(
            self._joint.classes, points, weights, self._rng, self._joint.runner.check
        )

    def _adapt(self) -> Proposal:
        """Refit the proposal to its own weighted draws, for as long as that pays."""
        joint, learned = self._joint, self._learned[np.isfinite(self._learned).all(1)]
        shares: dict[Source, float] = {"prior": 0.05}
        if len(learned):
            has_density = joint.log_learned(learned[:1]) is not None
            shares[self._fit(learned)] = 0.15 if has_density else 0.6
            shares |= {"network": 0.45} if has_density else {}
        if self._scout:
            shares[self._fit(self._scout.cloud.points)] = 0.35
        first = proposal = Proposal(joint, shares)
        before, merit = 0.0, -1.0
        for _ in range(ADAPTATIONS):
            cloud = proposal.draw(self._pilot, self._rng)
            weights = smooth(cloud.log_weights)
            joint.runner.job.report("weigh", joint.evaluations, None)
            strays = self._strays(proposal, weights)
            sound = weights.pareto_k < RELIABLE and not len(strays)
            if weights.ess * (1 if sound else 0.1) > merit:
                self._best, merit = (proposal, cloud, weights), weights.ess * (1 if sound else 0.1)
            stalled = weights.ess < 1.2 * before
            if not weights.ess or (sound and (stalled or weights.efficiency > GOOD_EFFICIENCY)):
                break
            if len(strays):
                first = first.led_by(self._fit(strays), STRAY_SHARE)
            flattened = _capped(cloud.log_weights, min(20 * joint.size + 100, self._pilot // 8))
            proposal = first.led_by(self._fit(cloud.points, flattened), ADAPTED_SHARE)
            before = weights.ess
        assert self._best
        return self._best[0]

    def _extend(self) -> None:
        """Draw more, in steps that a deadline can fall between, until enough are effective."""
        assert self._best
        proposal, cloud, weights = self._best
        most = HELD_VALUES // (self._joint.size + 2)
        while weights.ess < self._wanted_ess and weights.efficiency > POOR_EFFICIENCY:
            missing = math.ceil(1.05 * (self._wanted_ess - weights.ess) / weights.efficiency)
            count = min(max(missing, 100), len(cloud.points), most - len(cloud.points))
            if count <= 0:
                return
            cloud = Cloud.join([cloud, proposal.draw(count, self._rng)])
            weights = smooth(cloud.log_weights)
            self._best = proposal, cloud, weights
            self._joint.runner.job.report("weigh", self._joint.evaluations, None)

    def _trusts_weights(self, needed: int) -> bool:
        if self._best is None:
            return False
        proposal, _, weights = self._best
        if weights.pareto_k > RELIABLE or weights.ess < max(needed, FEWEST_EFFECTIVE):
            return False
        return not len(self._strays(proposal, weights))

    def _strays(self, proposal: Proposal, weights: Weights) -> Array:
        """The scout's particles that would outweigh much of a sample, if it came across them."""
        if self._scout is None or not weights.ess:
            return np.zeros((0, self._joint.size))
        met = proposal.score(self._scout.cloud.points)
        return met.points[met.log_weights - weights.log_mean > math.log(len(weights.shares) / 30)]

    def _by_weights(self, failure: str | None) -> Answer:
        assert self._best
        _, cloud, weights = self._best
        rows = np.flatnonzero(weights.shares)
        # Resampling along a space-filling order adds far less noise than in a random one.
        leading = cloud.points[rows, :8]
        rows = rows[scipy.spatial.KDTree(leading / (leading.std(0) + 1e-300), 2).indices]
        rows = self._rng.permutation(rows[systematic(weights.shares[rows], self._draws, self._rng)])
        evidence = weights.log_mean, weights.log_mean_error
        return Answer(
            "importance", cloud.points[rows], weights.ess, weights.pareto_k, *evidence, failure
        )

    def _by_tempering(self, proposal: Proposal) -> Answer:
        population = Population(proposal, max(self._draws, 2 * self._particles), self._rng)
        if not population.temper(SMC_SWEEPS, 0.4):
            return self._failed("smc", "it found almost no values that could give this observation")
        start = population.cloud
        if not all(population.mix(FINAL_SWEEPS, 0.35) for _ in range(FINAL_ROUNDS)):
            return self._failed("smc", "the importance weights were poor, and MCMC did not mix")
        log_mass = float(np.logaddexp.reduce(population.log_masses)) - math.log(2)
        apart = float(np.ptp(population.log_masses))
        ahead = self._scout.log_masses.min() - log_mass if self._scout else 0
        if apart > ISLANDS_APART or ahead > SCOUT_AHEAD or self._lost_a_mode(population.cloud):
            return self._failed("smc", "independent runs disagree, so one of them missed a mode")
        memory = max(population.memory_of(start), 0)
        points = self._rng.permutation(population.cloud.points)
        ess, error = len(points) * (1 - memory) / (1 + memory), math.sqrt(population.variance)
        failure = None if self._scouted else TIME
        return Answer(
            "smc", points[: self._draws], ess, None, log_mass, max(error, apart / 2), failure
        )

    def _lost_a_mode(self, cloud: Cloud) -> bool:
        """Whether a fit to one island explains many scouts far worse than any of the other."""
        if self._scout is None:
            return False
        half = len(cloud.points) // 2
        fit = Proposal(self._joint, {self._fit(cloud.points[:half]): 1, "prior": 0.05})
        worst = fit.score(cloud.points[half:]).log_weights.max()
        return bool(np.mean(fit.score(self._scout.cloud.points).log_weights > worst + 1) > LOST)

    def _failed(self, method: str, failure: str) -> Answer:
        if self._best is None:
            return Answer(method, None, 0.0, failure=failure)
        return Answer(method, None, self._best[2].ess, self._best[2].pareto_k, failure=failure)


def _capped(log_weights: Array, count: int) -> Array:
    """Weights of which the `count` largest are equal, so that a fit never rests on a few points."""
    finite = np.sort(log_weights[np.isfinite(log_weights)])
    cap = finite[-min(count, len(finite))]
    return np.exp(np.minimum(log_weights, cap) - cap)
