"""Between correlation matrices and their partial correlations, which vary freely.

Entry (i, j) below the diagonal stands for the correlation of variables i and j given those before
j. Its *Fisher transform*, the inverse tanh, may be any real number, and any such numbers give a
valid matrix (Lewandowski, Kurowicka and Joe, 2009). They are listed row by row.
"""

import math
from typing import Any

import numpy as np

from foerster_async.model.cholesky import cholesky
from foerster_async.model.distributions.namespaces import Namespace
from foerster_async.model.supports import Array

_SHRINKAGE = 1e-13
"""Correlations are moved towards zero by this fraction, or rounding could leave them singular."""


def pairs(size: int) -> int:
    return size * (size - 1) // 2


def columns(size: int) -> Array:
    """The column of each entry below the diagonal."""
    return np.tril_indices(size, -1)[1]


def lower_triangle(xp: Namespace, entries: Array, size: int) -> Array:
    """Matrices with these entries below the diagonal, and zeros elsewhere."""
    places = np.full((size, size), pairs(size))
    places[np.tril_indices(size, -1)] = np.arange(pairs(size))
    return xp.concatenate([entries, xp.zeros((*entries.shape[:-1], 1))], -1)[..., places]


def below_diagonal(matrices: Array) -> Array:
    return matrices[(..., *np.tril_indices(matrices.shape[-1], -1))]


def correlation_factor(xp: Namespace, fisher: Array, size: int) -> Array:
    """The Cholesky factor of the correlation matrix with these Fisher transforms."""
    # Each partial correlation takes its part of what the earlier ones left of a row's unit length.
    kept = lower_triangle(xp, _log_sech(xp, fisher), size)
    left = xp.exp(xp.cumsum(kept, -1) - kept)
    return (lower_triangle(xp, xp.tanh(fisher), size) + np.eye(size)) * left


@np.errstate(all="ignore")
def fisher_transforms(matrices: Array) -> Array:
    """Of the partial correlations of correlation or covariance matrices; NaN for any other."""
    factor = cholesky(np.asarray(matrices, float))
    from_here = np.sqrt(np.cumsum(factor[..., ::-1] ** 2, -1)[..., ::-1])
    return np.arcsinh(below_diagonal(factor) / below_diagonal(np.roll(from_here, -1, -1)))


def log_sds_and_fisher_transforms(covariances: Array) -> Array:
    """As many free numbers as a covariance matrix has distinct elements."""
    log_sd = np.log(np.maximum(np.diagonal(covariances, 0, -2, -1), 1e-300)) / 2
    return np.concatenate([log_sd, fisher_transforms(covariances)], -1)


def log_correlation_volume(xp: Namespace, fisher: Array, size: int) -> Array:
    """Terms that sum to log |d correlations / d Fisher transforms|, one for each of those."""
    return (size - columns(size)) * _log_sech(xp, fisher)


def log_scale_volume(log_sd: Array) -> Array:
    """Terms that sum to log |d covariances / d (log sd, correlations)|, one for each sd."""
    return (log_sd.shape[-1] + 1) * log_sd + math.log(2)


def from_factor(xp: Namespace, factor: Array, unit_diagonal: bool = False) -> Array:
    """`factor @ factor.T`, which is symmetric to the last bit and positive definite."""
    product = xp.einsum("...ik,...jk->...ij", factor, factor)
    diagonal: Any = 1.0 if unit_diagonal else product
    apart = (product + product.mT) * ((1 - _SHRINKAGE) / 2)
    return xp.where(np.eye(factor.shape[-1], dtype=bool), diagonal, apart)


def _log_sech(xp: Namespace, x: Array) -> Array:
    return math.log(2) - xp.logaddexp(x, -x)
