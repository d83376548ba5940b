"""One observation's part in the rounds: its estimates so far, and where to simulate next."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from foerster_async.estimators import sampling
from foerster_async.estimators.latents import Latents
from foerster_async.estimators.likelihood import FOLDS, Effort, Likelihood
from foerster_async.estimators.posterior import Check, Estimate
from foerster_async.estimators.prior import GRID, PriorMap, Tables
from foerster_async.estimators.sampling import Region
from foerster_async.estimators.success import Success
from foerster_async.fitted.focus import QUANTILES, FocusedObservation, Round, Runs
from foerster_async.model.supports import Array
from foerster_async.samplers.mixture import Mixture
from foerster_async.training.focusing.parameters import SettableSites

POWER = 0.5
"""Rounds are aimed at the prior times this power of the likelihood, which is wider than the
posterior and evens out its modes."""
LEAST_WEIGHT, FEWEST_RUNS = 0.02, 8
MOST_VALUES, MOST_FINAL_VALUES = 2**20, 2**24
USUAL_REACH = 4.5
"""No run is further out in the prior, in sds, unless the posterior is."""
REGION_ROUNDS, REGION_WIDER = 3, 3.0
SHORT_DATA = 32
"""For longer data, more members would make each draw slow."""
RETRY_NETWORKS = 3
"""A network that held-out rows rejected is tried again after so many rounds."""
STEADY_SHIFT, STEADY_RATIO, STEADY_GROWTH = 0.75, 1.3, 2
"""A fit that has all the rows it can take, and agrees with the one before to within these, is not
repeated until the runs have grown by that factor."""

Substitute = Callable[[Runs, Region, int, np.random.Generator, Check], Runs]
"""Makes so many emulated runs in a region, with an emulator fitted to the real ones."""
SUBSTITUTES, FINAL_SUBSTITUTES = 1000, 8000


class Change(NamedTuple):
    """Between two rounds, for the parameter that changed most."""

    shift: float
    """Of its mean quantile, in its sds."""
    ratio: float
    """Of its larger spread to its smaller."""


class Aim:
    def __init__(
        self, parameters: SettableSites, tables: Tables, observed: Array, data: Array, latent: Array
    ) -> None:
        self.observed, self.data, self.latent = observed, data, latent
        self.rounds: list[Round] = []
        self.used: list[Mixture] = []
        """The proposal of each batch that has been run."""
        self.proposals = [sampling.standard_normal(parameters.size)]
        self.follows_prior = True
        self._parameters = parameters
        self._tables = tables
        self._reach = np.full(parameters.size, USUAL_REACH)
        self._next_fit = 0

    def start_from(self, proposal: Mixture, points: Array) -> None:
        """Aim at `proposal`, which is near a distribution that has drawn `points`."""
        self.proposals.append(proposal)
        self.follows_prior = False
        self._reach = np.maximum(np.abs(points).max(0), USUAL_REACH).clip(0, GRID[-1])

    def propose(self, count: int, rng: np.random.Generator) -> Array:
        """Some points come from the proposal before and from the prior, to mend a wrong turn."""
        points = rng.standard_normal((count, self._parameters.size))
        if self.follows_prior:
            return points
        mixture = Mixture.blend([(0.85, self.proposals[-1]), (0.15, self.proposals[-2])])
        candidates = rng.permutation(mixture.draw(4 * count + 100, rng))
        candidates = candidates[(np.abs(candidates) <= self._reach).all(1)]
        if len(candidates):
            valid = np.isfinite(self._parameters.reals(candidates)).all(1)
            aimed = candidates[valid][: count - rng.binomial(count, 0.03)]
            points[: len(aimed)] = aimed
        return points

    def update(
        self,
        runs: Runs,
        done: int,
        substitute: Substitute | None,
        rng: np.random.Generator,
        check: Check,
    ) -> None:
        """Learn from the runs so far. Too few successes leave the proposal as it is."""
        if np.count_nonzero(runs.succeeded) < FEWEST_RUNS or done < self._next_fit:
            return
        estimate, (_, _, weights) = self._estimate(runs, substitute, False, rng, check)
        tempered = estimate.log_density(self.data, check, POWER)
        start = Mixture.blend([(0.85, estimate.region.mixture), (0.15, self.proposals[0])])
        proposal = sampling.adapt(tempered, start, rng)
        posterior = estimate.log_density(self.data, check)
        points = sampling.resample(posterior, proposal, 1500, rng)
        self.start_from(proposal, points)
        self._record(estimate, points, done)
        change = self.change(0.99) if len(weights) == self._most_rows(False) else None
        if change and change.shift < STEADY_SHIFT and change.ratio < STEADY_RATIO:
            self._next_fit = STEADY_GROWTH * done

    def finish(
        self,
        runs: Runs,
        done: int,
        substitute: Substitute | None,
        rng: np.random.Generator,
        check: Check,
    ) -> FocusedObservation:
        estimate, (features, numbers, weights) = self._estimate(runs, substitute, True, rng, check)
        estimate, latents = estimate.adapted(self.data, rng, check), None
        if self.latent.any():
            values = self._parameters.numbers.reals(numbers, self.latent)
            data = numbers[:, self.observed]
            latents = Latents.fit(estimate.likelihood, features, data, values, weights)
        self._record(estimate, estimate.draw(1000, rng, check), done)
        return FocusedObservation(self.observed, estimate, self.latent, latents, tuple(self.rounds))

    def change(self, share: float) -> Change | None:
        """Since the last round that had at most this share of the latest one's simulations."""
        earlier = [r for r in self.rounds if r.simulations <= share * self.rounds[-1].simulations]
        if not earlier:
            return None
        smooth = self._parameters.numbers.continuous[self._parameters.places]
        then, now = earlier[-1].quantiles[:, smooth], self.rounds[-1].quantiles[:, smooth]
        spreads = np.array([(each[-1] - each[0]) / 3.3 + 1e-300 for each in (then, now)])
        shifts = np.abs((now - then).mean(0)) / spreads[1]
        return Change(shifts.max(initial=0), (spreads.max(0) / spreads.min(0)).max(initial=1))

    def _record(self, estimate: Estimate, points: Array, done: int) -> None:
        quantiles = np.quantile(estimate.prior(points), QUANTILES, 0, method="nearest")
        self.rounds = [each for each in self.rounds if each.simulations < done]
        self.rounds.append(Round(done, quantiles, estimate.likelihood.exponents))

    def _estimate(
        self,
        runs: Runs,
        substitute: Substitute | None,
        final: bool,
        rng: np.random.Generator,
        check: Check,
    ) -> tuple[Estimate, tuple[Array, Array, Array]]:
        """The estimate, and the features, numbers and weights of the runs that it learned from."""
        parameters, region = self._parameters, self._region(rng)
        around = region.mixture.widened(1.3).draw(600, rng).clip(GRID[0], GRID[-1])
        prior = PriorMap.fit(self._tables, parameters.reals, around)
        success = None
        if not runs.succeeded.all():
            weights = region.weights(runs.points)
            success = Success.fit(self._features(runs), runs.succeeded, weights)
        if substitute is not None:
            runs = substitute(runs, region, FINAL_SUBSTITUTES if final else SUBSTITUTES, rng, check)
        runs, weights = nearby(runs, region, self._most_rows(final))
        features, data = self._features(runs), runs.numbers[:, self.observed]
        effort = self._effort(weights.sum() * len(self.data), final)
        likelihood = Likelihood.fit(features, data, weights, self.data, effort, rng, check)
        parts = prior, parameters.features, likelihood, success, region, self.data
        return Estimate(*parts, self.proposals[-1]), (features, runs.numbers, weights)

    def _most_rows(self, final: bool) -> int:
        return max((MOST_FINAL_VALUES if final else MOST_VALUES) // len(self.data), 2000)

    def _region(self, rng: np.random.Generator) -> Region:
        """That of the last few batches, less any that was far wider than the latest."""
        recent = self.used[-REGION_ROUNDS:]
        entropies = [-each.log_prob(each.draw(200, rng)).mean() for each in recent]
        most = entropies[-1] + self._parameters.size * np.log(REGION_WIDER)
        parts = [(2.0**k, each) for k, each in enumerate(recent) if entropies[k] <= most]
        return Region.of(Mixture.blend(parts), rng)

    def _features(self, runs: Runs) -> Array:
        parameters = self._parameters
        reals = parameters.numbers.reals(runs.numbers, parameters.places)
        return parameters.features(reals, runs.points)

    def _effort(self, values: float, final: bool) -> Effort:
        if final:
            members = FOLDS if len(self.data) <= SHORT_DATA else 3
            return Effort(int(np.clip(25 * values**0.5, 1000, 12_000)), members)
        due = len(self.rounds) % RETRY_NETWORKS == 0
        residuals, data = (due or bool(self.rounds[-1].exponents[kind]) for kind in (1, 2))
        return Effort(int(np.clip(12 * values**0.5, 400, 1200)), networks=(residuals, data))


def nearby(runs: Runs, region: Region, most: int) -> tuple[Runs, Array]:
    """The successful runs that say something of a region, and their weights. Some always do."""
    rows = np.flatnonzero(runs.succeeded)
    weights = region.weights(runs.points[rows])
    fewest = min(20 + 4 * runs.points.shape[1], len(rows))
    weights /= min(np.sort(weights)[-fewest] / (2 * LEAST_WEIGHT), 1)
    kept = np.flatnonzero(weights >= LEAST_WEIGHT)[-most:]
    return runs.take(rows[kept]), np.minimum(weights[kept], 1)
