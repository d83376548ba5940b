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
ADAPTATIONS, ADAPTED_SHARE, STRAY_SHARE = 6, 0.7, 0.25
HELD_VALUES = 2**26
SCOUT_SWEEPS, SMC_SWEEPS, FINAL_SWEEPS, FINAL_ROUNDS = 6, 30, 150, 3
ISLANDS_APART, SCOUT_AHEAD = 1.5, 0.7
"""Differences between log masses that chance does not explain."""
LOST, WITNESSES = 0.02, 256
IMPOSSIBLE = "it found almost no values that could give this observation"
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
    """One attempt, in one choice of coordinates: `explore`, and then `conclude`."""

    def __init__(self, joint: Joint, learned: Array, draws: int, rng: np.random.Generator) -> None:
        self.joint = joint
        self.merit = 0.0
        """The efficiency of the best proposal, marked down if its weights are unsound."""
        self._learned = learned
        self._draws = draws
        self._rng = rng
        thrift = 1 if joint.batched else 4  # a row of the plain generator is far dearer
        self._particles = int(np.clip(30 * joint.size, 1500, 6000)) // thrift
        self._pilot = int(np.clip(100 * joint.size, 4000, 16_000)) // thrift
        self._wanted_ess = max(4 * draws, 8000) if joint.batched else max(2 * draws, 1000)
        self._scouts: list[Population] = []
        self._scouted = False
        self._best: tuple[Proposal, Cloud, Weights] | None = None
        self._met: Cloud | None = None
        """The scout's particles, under the best proposal."""

    def explore(self) -> None:
        runner, deadline = self.joint.runner, self.joint.runner.deadline
        runner.deadline = (runner.job.seconds + deadline) / 2
        with contextlib.suppress(OutOfTime):
            self._send_scout()
        runner.deadline = deadline
        with contextlib.suppress(OutOfTime):
            self._adapt()

    def beats(self, other: "Strategy") -> bool:
        """Weights that find clearly more mass win, since the others must be missing some."""
        if self._best is None or other._best is None:
            return self._best is not None
        own, rival = self._best[2], other._best[2]
        if min(own.ess, rival.ess) >= FEWEST_EFFECTIVE:
            lead = own.log_mean - rival.log_mean
            if abs(lead) > 0.05 + 4 * math.hypot(own.log_mean_error, rival.log_mean_error):
                return lead > 0
        return self.merit > other.merit

    def conclude(self) -> Answer:
        if self._best is None:
            return self._failed("importance", TIME)
        try:
            self._second_opinion(self._best[0])
            self._extend()
            if self._trusts_weights(self._draws):
                return self._by_weights(None if self._scouted else TIME)
            return self._by_tempering(self._best[0].without_network())
        except OutOfTime:
            if not self._trusts_weights(FEWEST_EFFECTIVE):
                return self._failed("importance", TIME)
            return self._by_weights(None if self._scouted else TIME)

    def _send_scout(self) -> Population | None:
        self._scouted = False
        scout = Population(Proposal(self.joint, {"prior": 1}), self._particles, self._rng)
        if arrived := scout.temper(SCOUT_SWEEPS, 0.6):
            scout.mix(SCOUT_SWEEPS, 0.6)
            self._scouts.append(scout)
        self._scouted = True
        return scout if arrived else None

    def _second_opinion(self, proposal: Proposal) -> None:
        """A scout that mixed badly may have lost modes. Another would not keep the same ones."""
        if self._met and not self._scouts[0].always_mixed and (scout := self._send_scout()):
            self._met = Cloud.join([self._met, proposal.score(scout.cloud.points)])

    def _fit(self, points: Array, weights: Array | None = None) -> Mixture:
        weights = np.ones(len(points)) if weights is None else weights
        return Mixture.fit(self.joint.classes, points, weights, self._rng, self.joint.runner.check)

    def _adapt(self) -> None:
        """Refit the proposal to its own weighted draws, for as long as that pays."""
        joint, learned = self.joint, self._learned[np.isfinite(self._learned).all(1)]
        shares: dict[Source, float] = {"prior": 0.05}
        if len(learned):
            has_density = joint.log_learned(learned[:1]) is not None
            shares[self._fit(learned)] = 0.15 if has_density else 0.6
            shares |= {"network": 0.45} if has_density else {}
        scout = self._scouts[0] if self._scouts else None
        if scout:
            shares[survey := self._fit(scout.cloud.points)] = 0.35
            witnesses = _least_covered(scout.history, survey)
        first = proposal = Proposal(joint, shares)
        before = 0.0
        for _ in range(ADAPTATIONS):
            cloud = proposal.draw(self._pilot, self._rng)
            weights = smooth(cloud.log_weights)
            met = proposal.score(np.vstack([scout.cloud.points, witnesses])) if scout else None
            joint.runner.report("weigh")
            strays = _strays(met, weights)
            sound = weights.pareto_k < RELIABLE and not len(strays)
            if (merit := weights.efficiency * (1 if sound else 0.1)) >= self.merit:
                self._best, self.merit = (proposal, cloud, weights), merit
                # A witness is no posterior draw: it may mend a proposal, but cannot condemn one.
                self._met = met.take(slice(len(scout.cloud.points))) if scout and met else None
            stalled = weights.ess < 1.2 * before
            if not weights.ess or (sound and (stalled or weights.efficiency > GOOD_EFFICIENCY)):
                return
            if weights.efficiency < POOR_EFFICIENCY:  # its density is dear, and of little use
                first = first.without_network()
            if len(strays):
                first = first.led_by(self._fit(strays), STRAY_SHARE / 2)
                first = first.led_by(survey.around(strays), STRAY_SHARE)
            flattened = _capped(cloud.log_weights, min(20 * joint.size + 100, self._pilot // 8))
            proposal = first.led_by(self._fit(cloud.points, flattened), ADAPTED_SHARE)
            before = weights.ess

    def _extend(self) -> None:
        """Draw more, in steps that a deadline can fall between, until enough are effective."""
        assert self._best
        proposal, cloud, weights = self._best
        most = HELD_VALUES // (self.joint.size + 2)
        while weights.ess < self._wanted_ess and weights.efficiency > POOR_EFFICIENCY:
            missing = math.ceil(1.05 * (self._wanted_ess - weights.ess) / weights.efficiency)
            count = min(max(missing, 100), len(cloud.points), most - len(cloud.points))
            if count <= 0:
                return
            cloud = Cloud.join([cloud, proposal.draw(count, self._rng)])
            weights = smooth(cloud.log_weights)
            self._best = proposal, cloud, weights
            self.joint.runner.report("weigh")

    def _trusts_weights(self, needed: int) -> bool:
        assert self._best
        weights = self._best[2]
        enough = weights.ess >= max(needed, FEWEST_EFFECTIVE)
        missed = len(_strays(self._met, weights)) or self._falls_short(weights.log_mean)
        return enough and weights.pareto_k < RELIABLE and not missed

    def _falls_short(self, log_mass: float) -> bool:
        """The scout's estimates of the mass count even the modes that its particles lost."""
        return any(scout.log_masses.min() > log_mass + SCOUT_AHEAD for scout in self._scouts)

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
            return self._failed("smc", IMPOSSIBLE)
        start = population.cloud
        if not all(population.mix(FINAL_SWEEPS, 0.35) for _ in range(FINAL_ROUNDS)):
            return self._failed("smc", "the importance weights were poor, and MCMC did not mix")
        log_mass = float(np.logaddexp.reduce(population.log_masses)) - math.log(2)
        apart = float(np.ptp(population.log_masses))
        if (
            apart > ISLANDS_APART
            or self._falls_short(log_mass)
            or self._lost_a_mode(population.cloud)
        ):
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
        if self._met is None:
            return False
        half = len(cloud.points) // 2
        fit = Proposal(self.joint, {self._fit(cloud.points[:half]): 1, "prior": 0.05})
        worst = fit.score(cloud.points[half:]).log_weights.max()
        return bool(np.mean(fit.score(self._met.points).log_weights > worst + 1) > LOST)

    def _failed(self, method: str, failure: str) -> Answer:
        if self._best is None:
            return Answer(method, None, 0.0, failure=failure)
        return Answer(method, None, self._best[2].ess, self._best[2].pareto_k, failure=failure)


def _strays(scouts: Cloud | None, weights: Weights) -> Array:
    """The scout's particles that would outweigh much of a sample, if it came across them."""
    if scouts is None or not weights.ess:
        return np.zeros(0)
    order = np.argsort(-scouts.log_weights)
    heavy = scouts.log_weights[order] - weights.log_mean > math.log(len(weights.shares) / 30)
    return scouts.points[order[heavy]]


def _least_covered(history: list[Cloud], survey: Mixture) -> Array:
    """Earlier particles that are likely, and yet far from the last: witnesses of lost modes."""
    cloud = Cloud.join(history)
    cloud = cloud.take(cloud.log_joint > -np.inf)
    covered = np.logaddexp(survey.log_prob(cloud.points), cloud.log_proposal + math.log(0.05))
    return cloud.points[np.argsort(covered - cloud.log_joint)[:WITNESSES]]


def _capped(log_weights: Array, count: int) -> Array:
    """Weights of which the `count` largest are equal, so that a fit never rests on a few points."""
    finite = np.sort(log_weights[np.isfinite(log_weights)])
    cap = finite[-min(count, len(finite))]
    return np.exp(np.minimum(log_weights, cap) - cap)
