"""Supports of vectors and matrices whose elements constrain each other."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.errors import InvalidValueError
from foerster_async.model.cholesky import cholesky
from foerster_async.model.supports.base import (
    Array,
    Limit,
    Shape,
    Support,
    as_shape,
    limits,
    require_element,
)
from foerster_async.model.supports.elementwise import Count, Interval, Positive, Real
from foerster_async.runtime.arguments import whole_number

_ROUNDING = 1e-4
"""How far from one a sum of shares, or the diagonal of a correlation matrix, may lie."""


@dataclass(frozen=True, init=False)
class Simplex(Support):
    """The support of shares that sum to one, along the last axis.

    Args:
        k: The number of shares.
        shape: Any leading axes.
    """

    k: int
    shape: Shape

    event_axes = 1

    def __init__(self, k: int, shape: int | Iterable[int] = ()) -> None:
        k = whole_number("A simplex's k", k, low=2)
        self._set(k=k, shape=(*as_shape(shape), k))

    def contains(self, values: Array) -> Array:
        return (values >= 0) & (np.abs(values.sum(-1, keepdims=True) - 1) < _ROUNDING)

    def describe(self) -> str:
        return f"{self.k} shares that are not negative and sum to 1"

    def _limits(self) -> tuple[Limit, Limit]:
        return 0.0, 1.0


@dataclass(frozen=True, init=False)
class Composition(Count):
    """The support of counts with a fixed sum, along the last axis.

    Args:
        k: The number of counts.
        total: Their sum, or an array with one for each position on the leading axes.
        shape: Any leading axes.
    """

    event_axes = 1

    def __init__(self, k: int, total: ArrayLike, shape: int | Iterable[int] = ()) -> None:
        k, totals = whole_number("A composition's k", k, low=2), np.asarray(total, float)
        if not Count().contains(totals).all():
            raise InvalidValueError(f"A composition's total must be a count, not {total!r}.")
        super().__init__((*as_shape(shape), k), high=totals[..., None])

    def contains(self, values: Array) -> Array:
        return super().contains(values) & (values.sum(-1, keepdims=True) == self.high)

    def describe(self) -> str:
        return f"{self.shape[-1]} counts that sum to {np.squeeze(self.high).astype(int).tolist()}"


@dataclass(frozen=True, init=False)
class Ordered(Support):
    """The support of numbers that never fall along the last axis, such as cut points.

    Args:
        element: The support of each number: a `Real`, `Positive`, `Interval` or `Count`.
        size: How many numbers there are.
        shape: Any leading axes.
    """

    element: Support
    size: int
    shape: Shape

    event_axes = 1

    def __init__(self, element: Support, size: int, shape: int | Iterable[int] = ()) -> None:
        allowed = isinstance(element, Real | Positive | Interval | Count) and not element.event_axes
        require_element("Ordered", element, allowed, "one number")
        if any(np.ndim(limit) and np.ptp(limit, -1).any() for limit in limits(element)):
            raise InvalidValueError(f"Ordered numbers all have the same bounds; got {element!r}.")
        size = whole_number("The size of Ordered", size, low=1)
        full = np.broadcast_shapes((*as_shape(shape), size), element.shape)
        self._set(element=element.with_shape(()), size=size, shape=full)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element.dtype

    def contains(self, values: Array) -> Array:
        rising = (values[..., 1:] >= values[..., :-1]).all(-1, keepdims=True)
        return self.element.contains(values) & rising

    def describe(self) -> str:
        return f"{self.size} values in rising order, each {self.element.describe()}"

    def _limits(self) -> tuple[Limit, Limit]:
        return limits(self.element)


@dataclass(frozen=True, init=False)
class Covariance(Support):
    """The support of a symmetric, positive definite matrix, along the last two axes.

    Args:
        size: The number of its rows.
        shape: Any leading axes.
    """

    size: int
    shape: Shape

    event_axes = 2

    def __init__(self, size: int, shape: int | Iterable[int] = ()) -> None:
        size = whole_number("The size of a covariance matrix", size, low=1)
        self._set(size=size, shape=(*as_shape(shape), size, size))

    def contains(self, values: Array) -> Array:
        return _is_positive_definite(values)

    def describe(self) -> str:
        return "a symmetric, positive definite matrix"


@dataclass(frozen=True, init=False)
class Correlation(Support):
    """The support of a correlation matrix, along the last two axes.

    Args:
        size: The number of its rows.
        shape: Any leading axes.
    """

    size: int
    shape: Shape

    event_axes = 2

    def __init__(self, size: int, shape: int | Iterable[int] = ()) -> None:
        size = whole_number("The size of a correlation matrix", size, low=2)
        self._set(size=size, shape=(*as_shape(shape), size, size))

    def contains(self, values: Array) -> Array:
        unit = (np.abs(np.diagonal(values, 0, -2, -1) - 1) < _ROUNDING).all(-1)
        return _is_positive_definite(values) & unit[..., None, None]

    def describe(self) -> str:
        return "a symmetric, positive definite matrix with ones on its diagonal"

    def _limits(self) -> tuple[Limit, Limit]:
        return -1.0, 1.0


def _is_positive_definite(matrices: Array) -> Array:
    """The answer for each matrix, at each of its elements."""
    corner = cholesky(np.asarray(matrices, float))[..., -1:, -1:]
    return np.broadcast_to((corner > 0) & (corner < math.inf), matrices.shape)
