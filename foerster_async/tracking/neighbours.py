"""Orders particles along a space-filling curve, and gives neighbours antithetic noise.

Resampling along that order gives each small region its share almost exactly, and the noise of a
step is spread evenly over each few neighbours. Every particle is still drawn from the right
distribution. This follows the sequential quasi-Monte Carlo of Gerber and Chopin.
"""

import functools

import numpy as np

from foerster_async.model.distributions.namespaces import arrays
from foerster_async.model.supports import Array

MOST_AXES, MOST_BITS = 12, 8
"""So many coordinates decide the order, each with so many binary digits."""
REACH = 4.0
"""In standard deviations: how far from the mean places are told apart."""
SAMPLE = 1024
PAIRS = 8
"""So many pairs of neighbours share out the sizes of their noise."""


@np.errstate(all="ignore")
def order(points: Array) -> Array:
    """The particles of (coordinates, particles) along a Z-shaped curve that fills their space."""
    count = points.shape[1]
    sample = points[:, :: max(count // SAMPLE, 1)]
    means, sds = sample.mean(1), sample.std(1)
    axes = np.flatnonzero(sds > 1e-12 * np.abs(means))[:MOST_AXES]
    # A key ends in its particle's number, since sorting is several times as quick as argsort.
    keys, low = np.arange(count), count.bit_length()
    bits = min((63 - low) // max(len(axes), 1), MOST_BITS)
    for place, axis in enumerate(axes):
        start, cell = means[axis] - REACH * sds[axis], 2 * REACH * sds[axis] / 2**bits
        cells = ((points[axis] - start) * (1 / cell)).astype(np.int64)
        keys |= (_interleaved(bits, len(axes)) << (low + place)).take(cells, mode="clip")
    keys.sort()
    return keys & (2**low - 1)


@functools.cache
def _interleaved(bits: int, axes: int) -> Array:
    """Each number of so many bits, with room for those of the other axes between its own."""
    places = np.arange(bits)
    return np.asarray((np.arange(2**bits)[:, None] >> places & 1) @ (1 << axes * places))


def noise(width: int, count: int, rng: np.random.Generator) -> Array:
    """Standard normal (width, count). Each pair is opposite, and near pairs differ in size."""
    blocks = -(-count // (2 * PAIRS))
    strata = rng.permuted(np.tile(np.arange(PAIRS) / PAIRS, (width, 1, 1)), axis=-1)
    shifted = strata + rng.random((width, blocks, 1))
    sizes = arrays.ndtri((1 + np.floor(shifted) - shifted) / 2)
    pairs = np.empty((width, blocks, PAIRS, 2))
    pairs[..., 0] = np.copysign(sizes, rng.integers(-1, 1, sizes.shape, np.int8))
    pairs[..., 1] = -pairs[..., 0]
    return pairs.reshape(width, 2 * PAIRS * blocks)[:, :count]
