"""Cholesky factors of many matrices at once, with NaN in place of an error."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray


def cholesky(matrices: NDArray[np.float64]) -> NDArray[np.float64]:
    """The lower factor of each matrix, or NaN where one is not symmetric and positive definite."""
    if matrices.size <= 1024:  # row by row, one small matrix is met again and again
        return _remembered(matrices.tobytes(), matrices.shape)
    return _checked(matrices)


@functools.lru_cache(maxsize=64)
def _remembered(data: bytes, shape: tuple[int, ...]) -> NDArray[np.float64]:
    return _checked(np.frombuffer(data).reshape(shape))


@np.errstate(all="ignore")
def _checked(matrices: NDArray[np.float64]) -> NDArray[np.float64]:
    sd = np.sqrt(np.diagonal(matrices, 0, -2, -1))
    # The tolerance lets through a matrix that was computed in single precision.
    symmetric = np.abs(matrices - matrices.mT) < 1e-5 * sd[..., None] * sd[..., None, :]
    stack, usable = matrices.reshape(-1, *matrices.shape[-2:]), symmetric.all((-2, -1)).ravel()
    if usable.all():
        return _factors(stack).reshape(matrices.shape)
    factors = np.full(stack.shape, np.nan)
    factors[usable] = _factors(stack[usable])
    return factors.reshape(matrices.shape)


def _factors(stack: NDArray[np.float64]) -> Any:
    try:
        return np.linalg.cholesky(stack)
    except np.linalg.LinAlgError:  # NumPy does not say which matrix failed
        if len(stack) == 1:
            return np.full(stack.shape, np.nan)
        return np.concatenate([_factors(half) for half in np.array_split(stack, 2)])
