"""The posterior near one observation, as a density over the prior's standard normal coordinates.

It is the prior, times a learned likelihood, times the chance that the simulator succeeds. A
likelihood can be learned from parameters that were chosen in any way, so no round needs a
correction for its proposal, and no draw can leave the prior.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.estimators import sampling
from foerster_async.estimators.likelihood import Likelihood
from foerster_async.estimators.prior import PriorMap
from foerster_async.estimators.sampling import LogDensity, Region
from foerster_async.estimators.success import Success
from foerster_async.model.supports import Array
from foerster_async.samplers.mixture import Mixture

Check = Callable[[], None]
MOST_OUTSIDE = 0.2
"""The share of a posterior that may lie outside the region that was simulated."""


@dataclass(frozen=True, eq=False)
class Features:
    """The parameters as the estimators see them."""

    bounded: Array
    """Which real values are probits. Those are seen on their own scale, where most models are
    simpler."""
    classes: Array
    """For each value, its number of labels, or 0."""
    hidden: Array
    """The coordinates of hidden sites, which are seen as they are."""

    def __call__(self, reals: Array, points: Array) -> Array:
        plain = np.where(self.bounded, scipy.special.ndtr(reals), reals)[:, self.classes == 0]
        indicators = [
            np.rint(reals[:, [column]]) == np.arange(1, self.classes[column])
            for column in np.flatnonzero(self.classes)
        ]
        return np.hstack([plain, *indicators, points[:, self.hidden]])


class Fit(NamedTuple):
    """How well an estimate suits some data."""

    outside: float
    """The share of their posterior that lies outside the simulated region."""
    plausible: bool
    """Whether any parameters give such data."""

    @property
    def holds(self) -> bool:
        return self.plausible and self.outside <= MOST_OUTSIDE


@dataclass(frozen=True, eq=False)
class Estimate:
    prior: PriorMap
    features: Features
    likelihood: Likelihood
    success: Success | None
    region: Region
    """Where the simulations were, and so where the likelihood can be trusted."""
    data: Array
    """The observation."""
    proposal: Mixture
    """Close to the observation's posterior."""

    def log_density(self, data: Array, check: Check, power: float = 1.0) -> LogDensity:
        """With the likelihood to a `power`.

        The likelihood is made to fade outside the region. An estimate may level off out there, and
        under a wide prior the least level would outweigh the whole posterior.
        """

        def at(points: Array) -> Array:
            features = self.features(self.prior(points), points)
            logs = self.likelihood.log_prob(features, data, check) + self.region.log_share(points)
            logs = power * logs - (points**2).sum(1) / 2
            return logs if self.success is None else logs + self.success.log_prob(features)

        return at

    def adapted(self, data: Array, rng: np.random.Generator, check: Check) -> "Estimate":
        """The estimate for other data, which `fit` may or may not accept."""
        start = Mixture.blend([(0.7, self.region.mixture), (0.3, self.proposal)])
        proposal = sampling.adapt(self.log_density(data, check), start, rng)
        return dataclasses.replace(self, data=data, proposal=proposal)

    def draw(self, count: int, rng: np.random.Generator, check: Check) -> Array:
        """Coordinates, which `prior` turns into real values."""
        proposal = Mixture.blend([(0.9, self.proposal), (0.1, self.region.mixture)])
        return sampling.draw(self.log_density(self.data, check), proposal, count, rng)

    def fit(self, rng: np.random.Generator, check: Check) -> Fit:
        points = self.draw(250, rng, check)
        logs = self.likelihood.log_prob(self.features(self.prior(points), points), self.data, check)
        outside = float(np.mean(self.region.log_share(points) < 0))
        return Fit(outside, bool(np.median(logs) >= self.likelihood.lowest))
