"""The mixture head: the distribution of one slot, as a decoder gives it.

A continuous slot gets a mixture of normals, and a finite one a mass for each label. Where the prior
is uniform, each normal is truncated to its bounds. A probit would instead bend a narrow posterior
differently at each place in the interval, and stretch one that touches a bound into a long tail.
"""

import functools
import math

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array
from foerster_async.networks.arrays import Tensor, erf, log_sum_exp, namespace, product, split

Bounds = tuple[Tensor, Tensor]
_LOG_SDS = -9, 4
_BEYOND = 3.5
"""How many sds a normal's mean may lie outside the bounds. Further out, its mass would be lost."""


class MixtureHead:
    """`outputs` is (ensemble, 3 * components + labels, ...), and values are (ensemble, ...)."""

    def __init__(self, outputs: Tensor, components: int) -> None:
        self._xp = namespace(outputs)
        self._weights, self._means, self._log_sds, self._logits = split(outputs, components, 3)

    def log_density(self, value: Tensor, bounds: Bounds | None) -> Tensor:
        xp, log_sds = self._xp, self._log_sds.clip(*_LOG_SDS)
        terms, means, sharpness = self._weights - log_sds, self._means, xp.exp(-log_sds)
        if bounds is not None:
            bounds = bounds[0][:, None], bounds[1][:, None]
            means = _within_reach(means, xp.exp(log_sds), bounds)
            low, high = (erf((bound - means) * sharpness * math.sqrt(0.5)) for bound in bounds)
            terms = terms - xp.log(0.5 * xp.maximum(high - low, 1e-6))
        terms = terms - 0.5 * ((value[:, None] - means) * sharpness) ** 2
        return log_sum_exp(terms, 1) - log_sum_exp(self._weights, 1) - 0.5 * math.log(2 * math.pi)

    def log_mass(self, code: Tensor, classes: Tensor | int) -> Tensor:
        """`classes` is the number of labels that the slot has."""
        xp = self._xp
        label = np.arange(self._logits.shape[1]).reshape(-1, *[1] * (code.ndim - 1))
        logits = xp.where(label < classes, self._logits, -1e30)
        return xp.where(label == code[:, None], logits, 0).sum(1) - log_sum_exp(logits, 1)

    def draw(self, noise: Array, bounds: Bounds | None) -> Array:
        """In NumPy. `noise` stacks uniforms, normals and, if there are bounds, more uniforms."""
        means, log_sds = _pick(_choose(self._weights, noise[0]), self._means, self._log_sds)
        sds = np.exp(np.minimum(np.maximum(log_sds, _LOG_SDS[0]), _LOG_SDS[1]))
        if bounds is None:
            return means + sds * noise[1]
        means = _within_reach(means, sds, bounds)
        low, high = (bounds[0] - means) / sds, (bounds[1] - means) / sds
        return means + sds * _truncated(noise[1], noise[2], low, high)

    def draw_label(self, noise: Array, classes: int) -> Array:
        return _choose(self._logits[:, :classes], noise[0])


def _within_reach(means: Tensor, sds: Tensor, bounds: Bounds) -> Tensor:
    xp, reach = namespace(means), _BEYOND * sds
    return xp.minimum(xp.maximum(means, bounds[0] - reach), bounds[1] + reach)


def _choose(logits: Tensor, uniform: Array) -> Array:
    """A position along axis 1 of `logits`, for each uniform."""
    weights = np.exp(logits - logits.max(1, keepdims=True))
    count = logits.shape[1]
    # As a product, a short running sum is several times faster.
    totals = product(_ones_above(len(logits), count), weights) if count <= 64 else weights.cumsum(1)
    passed = totals[:, :-1] <= (uniform * totals[:, -1])[:, None]
    return passed.view(np.uint8).sum(1, np.min_scalar_type(count))


@functools.cache
def _ones_above(members: int, count: int) -> Array:
    return np.triu(np.ones((members, count, count), np.float32))


def _pick(chosen: Array, *tables: Tensor) -> list[Array]:
    """`take_along_axis` on axis 1 of each table, several times faster."""
    at = np.multiply(chosen, math.prod(tables[0].shape[2:]), dtype=np.intp)
    at += _first_positions(tables[0].shape)
    return [table.take(at) for table in tables]


@functools.lru_cache(maxsize=8)
def _first_positions(shape: tuple[int, ...]) -> Array:
    """The flat positions of an array's entries at index 0 of axis 1."""
    size = math.prod(shape[2:])
    return (shape[1] * size * np.arange(shape[0])[:, None] + np.arange(size)).reshape(
        -1, *shape[2:]
    )


def _truncated(normal: Array, uniform: Array, low: Tensor, high: Tensor) -> Array:
    """Truncated normal draws: `normal` where it is within bounds, or else by the inverse CDF."""
    outside = ((normal <= low) | (normal >= high)).ravel().nonzero()[0]
    if not len(outside):
        return normal
    first, last = scipy.special.ndtr(np.array([low.take(outside), high.take(outside)], float))
    # Half a step of float32's uniforms keeps the draw off the bound.
    fraction = uniform.take(outside).astype(float) * (1 - 2**-24) + 2**-25
    normal = normal.copy()
    normal.put(outside, scipy.special.ndtri(first + (last - first) * fraction))
    return normal
