"""What the decoder gives for one slot: a mixture of normals, perhaps truncated, or label masses."""

import math
from typing import Any

import numpy as np

from foerster_async.networks.flow.arrays import erf, log_sum_exp, namespace, pieces

Walls = Any
"""The lowest and the highest value, at which each normal is truncated, or None."""
LOG_SDS = -9, 4
_BEYOND = 3.5
"""How many sds a normal's mean may lie outside the walls. Further out, its mass would be lost."""


class Law:
    """One law for every entry of the trailing axes."""

    def __init__(self, outputs: Any, components: int) -> None:
        self.xp = namespace(outputs)
        self.weights, self.means, self._log_sds, self.logits = pieces(outputs, components, 3)

    def log_density(self, z: Any, walls: Walls) -> Any:
        log_sds = self._log_sds.clip(*LOG_SDS)
        terms, means, sharpness = self.weights - log_sds, self.means, self.xp.exp(-log_sds)
        if walls is not None:
            means = within_reach(means, self.xp.exp(log_sds), walls)
            low, high = (erf((wall - means) * sharpness * math.sqrt(0.5)) for wall in walls)
            terms = terms - self.xp.log(0.5 * self.xp.maximum(high - low, 1e-6))
        terms = terms - 0.5 * ((z - means) * sharpness) ** 2
        return log_sum_exp(terms) - log_sum_exp(self.weights) - 0.5 * math.log(2 * math.pi)

    def log_mass(self, code: Any, classes: Any) -> Any:
        label = np.arange(len(self.logits))[:, None, None]
        logits = self.xp.where(label < classes, self.logits, -1e30)
        return self.xp.where(label == code, logits, 0).sum(0) - log_sum_exp(logits)


def within_reach(means: Any, sds: Any, walls: Walls) -> Any:
    xp, reach = namespace(means), _BEYOND * sds
    return xp.minimum(xp.maximum(means, walls[0] - reach), walls[1] + reach)
