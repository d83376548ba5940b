"""HMC's metric: a linear map that whitens a target, estimated from draws and gradients.

For a normal target the gradients' covariance is the inverse of the draws'. So the geometric mean of
the two estimates is good from few points, even before the chains have settled.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.supports import Array
from foerster_async.samplers.target import Blocks, Target

LARGEST_DENSE = 256
FEWEST_FOR_BLOCKS = 128
"""From fewer draws than these, only the scales of a block metric are estimated."""


class SparseFactor(NamedTuple):
    """The matrix `scales * (a symmetric block-diagonal one + a few dense columns)`."""

    scales: Array
    neighbours: Array
    """(size, block size): the coordinates in each one's block."""
    weights: Array
    """The symmetric matrix's entries in those columns."""
    shared: Array
    """The positions of the dense columns."""
    columns: Array


class Metric(ABC):
    """A point is `centre` plus a matrix, the factor, times a whitened vector."""

    centre: Array

    @staticmethod
    def of_scales(target: Target, centre: Array, scales: Array) -> "Metric":
        """A diagonal one, of the kind that suits the target."""
        blocks = target.blocks()
        if blocks is None and target.size <= LARGEST_DENSE:
            return DenseMetric(centre, np.diag(scales))
        blocks = blocks or Blocks(np.zeros(0, int), np.arange(target.size)[:, None])
        return BlockMetric.diagonal(centre, scales, blocks)

    @abstractmethod
    def unwhiten(self, white: Array) -> Array: ...

    @abstractmethod
    def whiten(self, points: Array) -> Array: ...

    @abstractmethod
    def unwhitened_gradients(self, gradients: Array) -> Array:
        """Gradients in whitened coordinates, as gradients in the target's own."""

    @abstractmethod
    def refined(self, white: Array, gradients: Array) -> "Metric":
        """Fitted to (steps, chains, size) draws and gradients, in its own whitened coordinates."""

    @abstractmethod
    def padded_factor(self, width: int) -> Array | SparseFactor:
        """For the compiled code, with zeros for the coordinates beyond the target's own."""

    @property
    @abstractmethod
    def log_determinant(self) -> float: ...

    def log_normal(self, white: Array) -> Array:
        """The log density of the normal distribution that it whitens, at whitened points."""
        return -(white**2).sum(-1) / 2 - self.log_determinant - len(self.centre) * LOG_ROOT_2PI


@dataclass(frozen=True)
class DenseMetric(Metric):
    centre: Array
    factor: Array

    def unwhiten(self, white: Array) -> Array:
        return self.centre + _times(white, self.factor.T)

    def whiten(self, points: Array) -> Array:
        return _times(points - self.centre, self._inverse.T)

    def unwhitened_gradients(self, gradients: Array) -> Array:
        return _times(gradients, self._inverse)

    def padded_factor(self, width: int) -> Array:
        extra = width - len(self.centre)
        return np.pad(self.factor, (0, extra)) if extra else self.factor

    @property
    def log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.factor)[1])

    @functools.cached_property
    def _inverse(self) -> Array:
        return np.linalg.inv(self.factor)

    @np.errstate(all="ignore")
    def refined(self, white: Array, gradients: Array) -> "DenseMetric":
        """Half of the chains estimate the axes, and the other half the scales along them.

        An axis that was only noise thus gets a scale near one, and does no harm.
        """
        halves = [[_centred(part[:, first::2]) for part in (white, gradients)] for first in (0, 1)]
        scales = _scales(_centred(white), _centred(gradients))
        change, inverse = np.diag(scales), np.diag(1 / scales)
        for for_axes, for_lengths in halves, halves[::-1]:
            deviations, scores = for_axes[0] @ inverse, for_axes[1] @ change
            excess = deviations.T @ deviations - scores.T @ scores
            if not np.isfinite(excess).all():
                break
            axes = np.linalg.eigh(excess)[1]
            change, inverse = change @ axes, inverse @ axes
            scales = _scales(for_lengths[0] @ inverse, for_lengths[1] @ change)
            change, inverse = (change * scales) @ axes.T, (inverse / scales) @ axes.T
        return DenseMetric(self.unwhiten(white.mean((0, 1))), self.factor @ change)


@dataclass(frozen=True)
class BlockMetric(Metric):
    """For a large hierarchy or series: blocks that are independent given the shared coordinates.

    Its cost, and the noise of its estimate, grow only in proportion to the size.
    """

    centre: Array
    scales: Array
    blocks: Blocks
    roots: Array
    """For each block, the symmetric square root of its covariance, in units of `scales`."""
    columns: Array
    """(size, shared): how each whitened shared coordinate moves every coordinate."""

    @classmethod
    def diagonal(cls, centre: Array, scales: Array, blocks: Blocks) -> "BlockMetric":
        count, size = blocks.members.shape
        columns = (np.arange(len(centre))[:, None] == blocks.shared).astype(float)
        return cls(centre, scales, blocks, np.tile(np.eye(size), (count, 1, 1)), columns)

    def unwhiten(self, white: Array) -> Array:
        shared = _times(white[..., self.blocks.shared], self.columns.T)
        return self.centre + self.scales * (_by_blocks(self.blocks, self.roots, white) + shared)

    def whiten(self, points: Array) -> Array:
        away, (of_blocks, of_shared) = (points - self.centre) / self.scales, self._inverses
        shared = _times(away[..., self.blocks.shared], of_shared.T)
        white = _by_blocks(self.blocks, of_blocks, away - _times(shared, self.columns.T))
        white[..., self.blocks.shared] = shared
        return white

    def unwhitened_gradients(self, gradients: Array) -> Array:
        of_blocks, of_shared = self._inverses
        found = _by_blocks(self.blocks, of_blocks, gradients)
        own = gradients[..., self.blocks.shared] - _times(found, self.columns)
        found[..., self.blocks.shared] = _times(own, of_shared)
        return found / self.scales

    def padded_factor(self, width: int) -> SparseFactor:
        neighbours, weights = _as_rows(self.blocks, self.roots, width)
        rows = 0, width - len(self.centre)
        scales, columns = np.pad(self.scales, rows), np.pad(self.columns, [rows, (0, 0)])
        return SparseFactor(scales, neighbours, weights, self.blocks.shared, columns)

    @property
    def log_determinant(self) -> float:
        parts = self.roots, self.columns[self.blocks.shared]
        return float(sum(np.linalg.slogdet(p)[1].sum() for p in parts) + np.log(self.scales).sum())

    @functools.cached_property
    def _inverses(self) -> tuple[Array, Array]:
        return np.linalg.inv(self.roots), np.linalg.inv(self.columns[self.blocks.shared])

    @np.errstate(all="ignore")
    def refined(self, white: Array, gradients: Array) -> "BlockMetric":
        points, blocks = self.unwhiten(white), self.blocks
        deviations = _centred(points) / self.scales
        scores = _centred(self.unwhitened_gradients(gradients)) * self.scales
        change = _scales(deviations, scores)
        centre, scales = points.mean((0, 1)), self.scales * change
        deviations, scores = deviations / change, scores * change
        if len(deviations) < FEWEST_FOR_BLOCKS or not np.isfinite(
            (deviations**2 + scores**2).sum()
        ):
            return self.diagonal(centre, scales, blocks)
        # Adding the block's covariance times its gradient changes no expectation, and cancels
        # nearly all of the noise in the regression on the shared coordinates.
        roots = _roots(blocks.members, deviations, scores)
        steadied = deviations + _by_blocks(blocks, roots @ roots, scores)
        effects = _regression(deviations[:, blocks.shared], steadied)
        effects[:, blocks.shared] = 0
        deviations -= deviations[:, blocks.shared] @ effects
        scores[:, blocks.shared] += scores @ effects.T
        effects[:, blocks.shared] = np.eye(len(blocks.shared))
        columns = effects.T @ _roots(blocks.shared[None], deviations, scores)[0]
        return BlockMetric(
            centre, scales, blocks, _roots(blocks.members, deviations, scores), columns
        )


def _times(vectors: Array, matrix: Array) -> Array:
    """`vectors @ matrix` in one call of BLAS, whatever leading axes there are."""
    flat = vectors.reshape(np.prod(vectors.shape[:-1], dtype=int), len(matrix))
    return (flat @ matrix).reshape(*vectors.shape[:-1], matrix.shape[1])


def _centred(draws: Array) -> Array:
    return (draws - draws.mean((0, 1))).reshape(-1, draws.shape[-1])


def _scales(deviations: Array, scores: Array) -> Array:
    """Each coordinate's sd, from centred draws and centred gradients (`scores`).

    It is the geometric mean of the draws' sd and the reciprocal of the gradients' sd.
    """
    scales = ((deviations**2).sum(0) / (scores**2).sum(0)) ** 0.25
    return np.where((scales > 0) & (scales < np.inf), scales, 1.0)


def _as_rows(blocks: Blocks, matrices: Array, size: int) -> tuple[Array, Array]:
    """A block-diagonal matrix, as each row's columns and its entries in them."""
    members, real = blocks.members, blocks.members >= 0
    neighbours, weights = np.zeros((size, real.shape[1]), int), np.zeros((size, real.shape[1]))
    neighbours[members[real]] = np.broadcast_to(members.clip(0)[:, None], matrices.shape)[real]
    weights[members[real]] = (matrices * real[:, None])[real]
    return neighbours, weights


def _by_blocks(blocks: Blocks, matrices: Array, vectors: Array) -> Array:
    """A block-diagonal matrix times each vector. The shared coordinates become zero."""
    neighbours, weights = _as_rows(blocks, matrices, vectors.shape[-1])
    if weights.shape[1] == 1:
        return vectors * weights[:, 0]
    pairs = zip(neighbours.T, weights.T, strict=True)
    return functools.reduce(np.add, (own * vectors.take(columns, -1) for columns, own in pairs))


def _roots(members: Array, deviations: Array, scores: Array) -> Array:
    """For each block, the root of the geometric mean of the two estimates of its covariance."""

    def covariances(draws: Array) -> Array:
        own = draws.T[members] * (members >= 0)[..., None]
        found = own @ own.mT / len(draws)
        # The ridge also gives a padded or motionless coordinate a root of one.
        return found + 1e-8 * np.eye(members.shape[1]) * (found + 1)

    def power(matrices: Array, exponent: float) -> Array:
        values, axes = np.linalg.eigh(matrices)
        return (axes * np.maximum(values, 1e-20)[:, None] ** exponent) @ axes.mT

    half = power(covariances(scores), 0.5)
    inverse_half = np.linalg.inv(half)
    return power(
        inverse_half @ power(half @ covariances(deviations) @ half, 0.5) @ inverse_half, 0.5
    )


def _regression(inputs: Array, outputs: Array) -> Array:
    """Least squares, shrunk by as much as the odd and the even chains disagree.

    Summed over thousands of outputs, mere noise would otherwise do real harm.
    """
    if not inputs.shape[1]:
        return np.zeros((0, outputs.shape[1]))
    whitening = np.linalg.pinv(np.linalg.qr(inputs, "r"))
    one, other = (np.linalg.pinv(inputs[k::2] @ whitening) @ outputs[k::2] for k in (0, 1))
    both = (one + other) / 2
    trust = np.clip((one * other).sum(1) / ((both**2).sum(1) + 1e-300), 0, 1)
    return whitening @ (trust[:, None] * both)
