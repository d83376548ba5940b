"""What the decoder gives for one slot: a mixture of normals, perhaps truncated, or label masses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.backends.flow.arrays import erf, log_sum_exp, namespace, pieces
from foerster_async.model.supports import Array

Walls = Sequence[Any] | None
"""The lowest and the highest value, at which each normal is truncated."""
_BEYOND = 3.5
"""How many sds a normal's mean may lie outside the walls. Further out, its mass would be lost."""


class Law:
    """One law for every entry of the trailing axes."""

    def __init__(self, outputs: Any, components: int) -> None:
        self.xp = namespace(outputs)
        self.weights, self.means, self._log_sds, self.logits = pieces(outputs, components, 3)

    def log_density(self, z: Any, walls: Walls) -> Any:
        log_sds = _bounded(self._log_sds)
        terms, means, sharpness = self.weights - log_sds, self.means, self.xp.exp(-log_sds)
        if walls:
            means = self._within_reach(means, self.xp.exp(log_sds), walls)
            low, high = (erf((wall - means) * sharpness * math.sqrt(0.5)) for wall in walls)
            terms = terms - self.xp.log(0.5 * self.xp.maximum(high - low, 1e-6))
        terms = terms - 0.5 * ((z - means) * sharpness) ** 2
        return log_sum_exp(terms) - log_sum_exp(self.weights) - 0.5 * math.log(2 * math.pi)

    def log_mass(self, code: Any, classes: Any) -> Any:
        label = np.arange(len(self.logits))[:, None, None]
        logits = self.xp.where(label < classes, self.logits, -1e30)
        return self.xp.where(label == code, logits, 0).sum(0) - log_sum_exp(logits)

    def draw(self, uniform: Array, noise: Array, walls: Walls) -> Array:
        """`noise` is standard normal, or between walls uniform."""
        entries = self.means[0].size
        index = _choice(self.weights, uniform) * entries
        index += np.arange(entries).reshape(self.means.shape[1:])
        mean, sd = self.means.take(index), np.exp(_bounded(self._log_sds.take(index)))
        if not walls:
            return mean + sd * noise
        mean = self._within_reach(mean, sd, walls)
        low, high = (scipy.special.ndtr((wall - mean) / sd, dtype=float) for wall in walls)
        # Half a step of float32's uniforms keeps the draw off the wall.
        share = low + (high - low) * (noise.astype(float) * (1 - 2**-24) + 2**-25)
        return mean + sd * scipy.special.ndtri(share)

    def draw_label(self, uniform: Array, classes: int) -> Array:
        return _choice(self.logits[:classes], uniform)

    def _within_reach(self, means: Any, sds: Any, walls: Sequence[Any]) -> Any:
        reach = _BEYOND * sds
        return self.xp.minimum(self.xp.maximum(means, walls[0] - reach), walls[1] + reach)


def _bounded(log_sds: Any) -> Any:
    return log_sds.clip(-9, 4)


def _choice(logits: Array, uniform: Array) -> Array:
    totals = np.exp(logits - logits.max(0))
    for index in range(1, len(totals)):  # much faster than cumsum along a short first axis
        totals[index] += totals[index - 1]
    return (totals[:-1] <= uniform * totals[-1]).sum(0)
