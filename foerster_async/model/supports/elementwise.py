"""Supports that allow or refuse each element of a variable on its own."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.supports.base import (
    Array,
    Limit,
    Shape,
    Support,
    as_limit,
    as_shape,
    limits,
    require_element,
)

LARGEST_ANGLE = 3.142
"""π, as a file may have rounded it."""


@dataclass(frozen=True, init=False)
class Real(Support):
    """The support of any finite number.

    Args:
        shape: The shape of the variable, if it is an array.
    """

    shape: Shape

    def __init__(self, shape: int | Iterable[int] = ()) -> None:
        self._set(shape=as_shape(shape))

    def contains(self, values: Array) -> Array:
        return np.isfinite(values)

    def describe(self) -> str:
        return "a finite number"


@dataclass(frozen=True, init=False)
class Positive(Support):
    """The support of numbers above zero, learned as their logs. One may round to zero.

    Args:
        shape: The shape of the variable, if it is an array.
    """

    shape: Shape

    def __init__(self, shape: int | Iterable[int] = ()) -> None:
        self._set(shape=as_shape(shape))

    def contains(self, values: Array) -> Array:
        return np.isfinite(values) & (values >= 0)

    def describe(self) -> str:
        return "a positive finite number"

    def _limits(self) -> tuple[Limit, Limit]:
        return 0.0, math.inf


@dataclass(frozen=True, init=False)
class Interval(Support):
    """The support of numbers between two bounds.

    Args:
        low: The lowest value, or an array with one for each element. It may be `-np.inf`.
        high: The highest value, likewise.
        shape: The shape of the variable, if it is an array.
    """

    low: Limit
    high: Limit
    shape: Shape

    def __init__(self, low: ArrayLike, high: ArrayLike, shape: int | Iterable[int] = ()) -> None:
        lows, highs = np.asarray(low, float), np.asarray(high, float)
        if not np.all(lows < highs):
            raise InvalidValueError(f"Interval needs low < high; got {low!r} and {high!r}.")
        full = np.broadcast_shapes(as_shape(shape), lows.shape, highs.shape)
        self._set(low=as_limit(lows), high=as_limit(highs), shape=full)

    def contains(self, values: Array) -> Array:
        return np.isfinite(values) & (values >= self.low) & (values <= self.high)

    def describe(self) -> str:
        return f"a number from {self.low} to {self.high}"

    def _limits(self) -> tuple[Limit, Limit]:
        return self.low, self.high


@dataclass(frozen=True, init=False)
class Circular(Support):
    """The support of an angle in radians, from -π to π. A network sees both ends as one direction.

    Args:
        shape: The shape of the variable, if it is an array of angles.
    """

    shape: Shape

    def __init__(self, shape: int | Iterable[int] = ()) -> None:
        self._set(shape=as_shape(shape))

    def contains(self, values: Array) -> Array:
        return np.abs(values) <= LARGEST_ANGLE

    def describe(self) -> str:
        return "an angle in radians from -pi to pi, as np.angle(np.exp(1j * radians)) gives"

    @staticmethod
    def unwrapped(angles: ArrayLike) -> Array:
        """The angles, moved by whole turns to lie within half a turn of their mean direction.

        An ordinary mean, spread or histogram of the result is not disturbed by the cut at ±π.

        Args:
            angles: Angles in radians, with the draws along the first axis.
        """
        angles = np.asarray(angles, float)
        centre = np.arctan2(np.nansum(np.sin(angles), 0), np.nansum(np.cos(angles), 0))
        return angles - math.tau * np.rint((angles - centre) / math.tau)

    def _limits(self) -> tuple[Limit, Limit]:
        return -math.pi, math.pi


@dataclass(frozen=True, init=False)
class ZeroOr(Support):
    """The support of a continuous number that is often exactly zero, such as a day's rainfall.

    A network learns whether it is zero apart from its size, and so can draw exact zeros.

    Args:
        element: The support of the other values: a `Real`, a `Positive` or an `Interval`. Its
            shape is that of the variable.
    """

    element: Support
    shape: Shape

    def __init__(self, element: Support) -> None:
        allowed = isinstance(element, Real | Positive | Interval | Circular)
        require_element("ZeroOr", element, allowed, "a continuous number")
        self._set(element=element.with_shape(()), shape=element.shape)

    def contains(self, values: Array) -> Array:
        return (values == 0) | self.element.contains(values)

    def describe(self) -> str:
        return f"zero, or {self.element.describe()}"

    def _limits(self) -> tuple[Limit, Limit]:
        low, high = limits(self.element)
        return as_limit(np.minimum(low, 0.0)), as_limit(np.maximum(high, 0.0))


@dataclass(frozen=True, init=False)
class Finite(Support):
    """The support of a few labels. Draws come back as these labels.

    Args:
        values: The labels: distinct bools, numbers, strings or other hashable values.
        shape: The shape of the variable, if it is an array of labels.
    """

    values: tuple[Any, ...]
    shape: Shape

    def __init__(self, values: Iterable[Any], shape: int | Iterable[int] = ()) -> None:
        labels = tuple(v.item() if isinstance(v, np.generic) else v for v in values)
        try:
            distinct = len(set(labels))
        except TypeError as error:
            raise InvalidTypeError(f"Labels must be hashable; got {labels!r}.") from error
        if not labels or distinct < len(labels):
            raise InvalidValueError(f"Finite needs distinct labels, at least one; got {labels!r}.")
        self._set(values=labels, shape=as_shape(shape))

    @property
    def labels(self) -> Array:
        """The labels as an array, for indexing by codes."""
        kinds = {type(value) for value in self.values}
        if kinds in ({bool}, {str}) or kinds <= {int, float}:
            return np.array(self.values)
        return np.fromiter(self.values, object, len(self.values))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.labels.dtype

    def codes(self, values: Array) -> Array:
        """The position of each of `values` among the labels, or -1 where it is none of them."""
        labels = self.labels
        if labels.dtype.kind in "biuf" and values.dtype.kind in "biuf":
            order = np.argsort(labels)
            nearest = order[np.minimum(np.searchsorted(labels[order], values), len(order) - 1)]
            return np.where(labels[nearest] == values, nearest, -1)
        position = {value: code for code, value in enumerate(self.values)}
        found = [position.get(value, -1) for value in values.ravel().tolist()]
        return np.array(found, np.int64).reshape(values.shape)

    def contains(self, values: Array) -> Array:
        return self.codes(values) >= 0

    def describe(self) -> str:
        shown = ", ".join(map(repr, self.values[:12]))
        return f"one of {shown}{', ...' if len(self.values) > 12 else ''}"

    def _limits(self) -> tuple[Limit, Limit]:
        return float(min(self.values)), float(max(self.values))


@dataclass(frozen=True, init=False)
class Count(Support):
    """The support of whole numbers from zero upward.

    Args:
        shape: The shape of the variable, if it is an array.
        high: The highest count, or an array with one for each element.
        signed: Whether negative whole numbers are allowed too.
    """

    shape: Shape
    high: Limit
    signed: bool

    def __init__(
        self, shape: int | Iterable[int] = (), *, high: ArrayLike = math.inf, signed: bool = False
    ) -> None:
        highs = np.asarray(high, float)
        full = np.broadcast_shapes(as_shape(shape), highs.shape)
        self._set(shape=full, high=as_limit(highs), signed=bool(signed))

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int64)

    def contains(self, values: Array) -> Array:
        low, high = self._limits()
        whole = (np.abs(values) < 2.0**63) & (values == np.floor(values))
        return whole & (values >= low) & (values <= high)

    def describe(self) -> str:
        low, high = self._limits()
        start = "" if low == -math.inf else " from 0" if low == 0 else f" from {low}"
        return f"a whole number{start}" + ("" if high == math.inf else f" up to {high}")

    def _limits(self) -> tuple[Limit, Limit]:
        return -math.inf if self.signed else 0.0, self.high


@dataclass(frozen=True, init=False)
class Integers(Count):
    """The support of the whole numbers between two bounds, both included.

    Args:
        low: The lowest value, or an array with one for each element. It may be `-np.inf`.
        high: The highest value, likewise.
        shape: The shape of the variable, if it is an array.
    """

    low: Limit

    def __init__(self, low: ArrayLike, high: ArrayLike, shape: int | Iterable[int] = ()) -> None:
        lows, highs = np.ceil(np.asarray(low, float)), np.floor(np.asarray(high, float))
        if not np.all(lows <= highs):
            raise InvalidValueError(f"There is no whole number from {low!r} to {high!r}.")
        full = np.broadcast_shapes(as_shape(shape), lows.shape)
        super().__init__(full, high=highs, signed=bool(np.any(lows < 0)))
        self._set(low=as_limit(lows))

    def _limits(self) -> tuple[Limit, Limit]:
        return self.low, self.high


def continuous_support(low: Limit, high: Limit, shape: Shape) -> Support:
    """The plainest continuous support with these bounds."""
    plain = type(low) is float and type(high) is float
    every = bool if plain else np.all
    if every(high == math.inf):
        if every(low == -math.inf):
            return Real(shape)
        if every(low == 0):
            return Positive(shape)
    return Interval(low, high, shape)


def integer_support(low: Limit, high: Limit, shape: Shape) -> Count:
    """The plainest support of whole numbers with these bounds."""
    lows = np.ceil(low)
    if np.all(lows == 0) or np.all(lows == -math.inf):
        return Count(shape, high=np.floor(high), signed=bool(np.any(lows)))
    return Integers(low, high, shape)
