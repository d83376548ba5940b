"""Rules that turn a small network's gradients into updates, in NumPy, so nothing compiles."""

import itertools
from collections.abc import Sequence

import numpy as np

from foerster_async.model.supports import Array

FIRST_TURN, TURN_EVERY = 10, 50


class Adam:
    """For all the weights in one vector."""

    rate = 0.015

    def __init__(self, size: int) -> None:
        self._first, self._second = np.zeros((2, size), np.float32)

    def update(self, gradient: Array, step: int, rate: float) -> Array:
        self._first += 0.1 * (gradient - self._first)
        self._second += max(0.01, 1 / step) * (gradient**2 - self._second)
        return rate * self._first / (np.sqrt(self._second) + 1e-7)

    def flush(self) -> None:
        """The moments of a pruned weight decay into subnormal numbers, which are slow."""
        self._first[np.abs(self._first) < 1e-12] = 0
        np.maximum(self._second, 1e-20, out=self._second)


class Soap:
    """Adam along the principal axes of each matrix's gradients (Vyas and others, 2024).

    It also makes progress where the loss is nearly flat, as in a weak dependence on a parameter.
    """

    rate = 0.005

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        ends = [0, *itertools.accumulate(rows * columns for rows, columns in shapes)]
        self._places = [slice(*pair) for pair in itertools.pairwise(ends)]
        self._matrices = [_Matrix(*shape) for shape in shapes]

    def update(self, gradient: Array, step: int, rate: float) -> Array:
        pairs = zip(self._matrices, self._places, strict=True)
        return rate * np.concatenate([each.direction(gradient[at], step) for each, at in pairs])

    def flush(self) -> None:
        for matrix in self._matrices:
            for moment in matrix.first, matrix.second, *matrix.scatters:
                moment[np.abs(moment) < 1e-20] = 0


class _Matrix:
    def __init__(self, rows: int, columns: int) -> None:
        self.first, self.second = np.zeros((2, rows, columns), np.float32)
        self.scatters = [np.zeros((size, size), np.float32) for size in (rows, columns)]
        self.axes: list[Array] = [np.eye(size, dtype=np.float32) for size in (rows, columns)]

    def direction(self, gradient: Array, step: int) -> Array:
        gradient = gradient.reshape(self.first.shape)
        for scatter, side in zip(self.scatters, (gradient, gradient.T), strict=True):
            scatter += 0.01 * (side @ side.T - scatter)
        if step % TURN_EVERY == FIRST_TURN:
            self.axes = [np.linalg.eigh(scatter)[1] for scatter in self.scatters]
        left, right = self.axes
        self.first += 0.1 * (gradient - self.first)
        self.second += max(0.02, 1 / step) * ((left.T @ gradient @ right) ** 2 - self.second)
        # Just after a turn the second moments are those of the old axes, and may be too small.
        turned = (left.T @ self.first @ right / (np.sqrt(self.second) + 1e-7)).clip(-1, 1)
        return (left @ turned @ right.T).ravel()
