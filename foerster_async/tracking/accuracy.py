"""Keeps account of how far a particle filter can be trusted, in memory that does not grow."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from foerster_async.model.supports import Array

FEWEST_EFFECTIVE = 64
"""With so many draws, two standard errors of a mean are a quarter of a standard deviation."""
REACH = 5.0
"""In standard deviations: how far from their mean the particles can stand for a posterior."""
CHECK_IT = "fa.infer on all the readings gives the exact answer."
STRAYED = (
    "The parameters have moved to where earlier readings had left no particles, so these draws may "
    "be wrong. The series may have changed its behaviour, or the simulator or its priors may not "
    f"suit it. {CHECK_IT}"
)


@dataclass(frozen=True)
class Accuracy:
    """Means and variances are those of the noise behind the real parameters."""

    smoothings: int = 0
    inherited_error: Array | float = 0.0
    """For each parameter, the variance of the error in its mean at the last smoothing, over the
    square of its variance then. That is an error in a log density, which later readings leave."""
    variances: Array | float = 1.0
    """As last seen."""
    lowest: Array | float = -math.inf
    highest: Array | float = math.inf
    """The range of means that every earlier set of particles could reach."""
    strayed: bool = False

    def seen(self, points: Array, shares: Array) -> "Accuracy":
        """After a look at (parameters, particles) with these shares of the posterior."""
        mean = points @ shares
        variances = np.maximum((points - mean[:, None]) ** 2 @ shares, 1e-100)
        return dataclasses.replace(
            self,
            variances=variances,
            lowest=np.maximum(self.lowest, mean - REACH * np.sqrt(variances)),
            highest=np.minimum(self.highest, mean + REACH * np.sqrt(variances)),
            strayed=bool(((mean < self.lowest) | (mean > self.highest)).any()),
        )

    def smoothed(self, ancestors: float) -> "Accuracy":
        """Smoothing hides the error of so few effective ancestors, and does not undo it."""
        inherited = self.inherited_error + 1 / (ancestors * self.variances)
        return dataclasses.replace(self, smoothings=self.smoothings + 1, inherited_error=inherited)

    def effective_draws(self, ancestors: float) -> float:
        """How many independent draws would give the worst parameter's mean as precisely."""
        return float(1 / (1 / ancestors + np.max(self.inherited_error * self.variances, initial=0)))

    def warnings(self, effective: float, particles: int) -> tuple[str, ...]:
        found = [STRAYED] * self.strayed
        if effective < FEWEST_EFFECTIVE:
            found.append(
                f"The filter's {particles:,} particles are now worth {effective:.0f} draws, so a "
                f"mean may be off by {2 / math.sqrt(effective):.1f} standard deviations. Track "
                f"with more particles=. {CHECK_IT}"
            )
        return tuple(found)
