"""The values that a variable can take."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.runtime.arguments import whole_number

Shape = tuple[int, ...]
Array = NDArray[Any]
# A float, or nested tuples of floats, so that supports can be compared and hashed.
Limit = Any


def as_shape(shape: int | Iterable[int]) -> Shape:
    if type(shape) is tuple and not shape:
        return ()
    sizes = shape if isinstance(shape, Iterable) else (shape,)
    return tuple(whole_number("Each size in a shape", size, low=1) for size in sizes)


class Support(ABC):
    """The values that a variable can take: the base of the supports that `schema=` accepts.

    `shape` is that of the whole variable. Bounds are closed, because draws can round onto them.
    """

    shape: Shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of this variable's columns in banks and posteriors."""
        return np.dtype(np.float64)

    @abstractmethod
    def contains(self, values: Array) -> Array:
        """For each element of `values`, shaped `(..., *shape)`, whether it is allowed."""

    @abstractmethod
    def describe(self) -> str:
        """The allowed values in words, such as "a finite number", for error messages."""

    def _set(self, **fields: object) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True, init=False)
class Real(Support):
    """The support of any finite number, or of an array of them with this `shape`."""

    shape: Shape

    def __init__(self, shape: int | Iterable[int] = ()) -> None:
        self._set(shape=as_shape(shape))

    def contains(self, values: Array) -> Array:
        return np.isfinite(values)

    def describe(self) -> str:
        return "a finite number"


@dataclass(frozen=True, init=False)
class Positive(Support):
    """The support of numbers above zero, learned as their logs. One may round to zero."""

    shape: Shape

    def __init__(self, shape: int | Iterable[int] = ()) -> None:
        self._set(shape=as_shape(shape))

    def contains(self, values: Array) -> Array:
        return np.isfinite(values) & (values >= 0)

    def describe(self) -> str:
        return "a positive finite number"


@dataclass(frozen=True, init=False)
class Interval(Support):
    """The support of numbers from `low` to `high`. A bound may be an array, and may be infinite."""

    low: Limit
    high: Limit
    shape: Shape

    def __init__(self, low: ArrayLike, high: ArrayLike, shape: int | Iterable[int] = ()) -> None:
        lows, highs = np.asarray(low, float), np.asarray(high, float)
        if not np.all(lows < highs):
            raise InvalidValueError(f"Interval needs low < high; got {low!r} and {high!r}.")
        full = np.broadcast_shapes(as_shape(shape), lows.shape, highs.shape)
        self._set(low=_as_limit(lows), high=_as_limit(highs), shape=full)

    def contains(self, values: Array) -> Array:
        return np.isfinite(values) & (values >= self.low) & (values <= self.high)

    def describe(self) -> str:
        return f"a number from {self.low} to {self.high}"


@dataclass(frozen=True, init=False)
class Simplex(Support):
    """The support of `k` shares that sum to one, along the last axis. `shape` adds leading axes."""

    k: int
    shape: Shape

    def __init__(self, k: int, shape: int | Iterable[int] = ()) -> None:
        k = whole_number("A simplex's k", k, low=2)
        self._set(k=k, shape=(*as_shape(shape), k))

    def contains(self, values: Array) -> Array:
        return (values >= 0) & (np.abs(values.sum(-1, keepdims=True) - 1) < 1e-4)

    def describe(self) -> str:
        return f"{self.k} shares that are not negative and sum to 1"


@dataclass(frozen=True, init=False)
class Finite(Support):
    """The support of a few labels, `values`: bools, numbers, strings or other hashable values.

    Draws come back as these labels.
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


@dataclass(frozen=True, init=False)
class Count(Support):
    """The support of whole numbers from zero up to `high`. With `signed`, negative ones too."""

    shape: Shape
    high: Limit
    signed: bool

    def __init__(
        self, shape: int | Iterable[int] = (), *, high: ArrayLike = math.inf, signed: bool = False
    ) -> None:
        highs = np.asarray(high, float)
        full = np.broadcast_shapes(as_shape(shape), highs.shape)
        self._set(shape=full, high=_as_limit(highs), signed=bool(signed))

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int64)

    def contains(self, values: Array) -> Array:
        whole = (np.abs(values) < 2.0**63) & (values == np.floor(values))
        return whole & (self.signed | (values >= 0)) & (values <= self.high)

    def describe(self) -> str:
        start = "" if self.signed else " from 0"
        return f"a whole number{start}" + ("" if self.high == math.inf else f" up to {self.high}")


@dataclass(frozen=True)
class Encoder:
    """Turns a raw value, such as a text, into the features of an `Embedding`.

    `encode` takes one value, gives a vector, and may be async. `id` and `version` are stored with a
    trained model, which refuses any other encoder.
    """

    id: str
    version: str
    encode: Callable[[Any], Any] | None = field(default=None, compare=False)


@dataclass(frozen=True, init=False)
class Embedding(Support):
    """The support of an observation that the network sees as `size` features, and never draws.

    `encoder` makes the features from a raw value. Without one, the values are the features.
    """

    size: int
    encoder: Encoder | None
    shape: Shape

    def __init__(self, size: int, encoder: Encoder | None = None) -> None:
        size = whole_number("An embedding's size", size, low=1)
        if encoder is not None and not isinstance(encoder, Encoder):
            raise InvalidTypeError(
                f"encoder must be Encoder(id, version, encode), not {encoder!r}."
            )
        self._set(size=size, encoder=encoder, shape=(size,))

    def contains(self, values: Array) -> Array:
        return np.isfinite(values)

    def describe(self) -> str:
        return "a finite number"


def between(low: Limit, high: Limit, shape: Shape) -> Support:
    """The plainest continuous support with these bounds."""
    plain = type(low) is float and type(high) is float
    every = bool if plain else np.all
    if every(high == math.inf):
        if every(low == -math.inf):
            return Real(shape)
        if every(low == 0):
            return Positive(shape)
    return Interval(low, high, shape)


def limits(support: Support) -> tuple[Limit, Limit]:
    """The lowest and highest value of a numeric support."""
    match support:
        case Interval():
            return support.low, support.high
        case Count():
            return -math.inf if support.signed else 0.0, support.high
        case Positive():
            return 0.0, math.inf
        case Simplex():
            return 0.0, 1.0
        case Finite():
            return float(min(support.values)), float(max(support.values))
    return -math.inf, math.inf


def _as_limit(values: Array) -> Limit:
    if np.all(values == values.flat[0]):
        return float(values.flat[0])

    def nest(part: Array) -> Limit:
        return tuple(map(nest, part)) if part.ndim else float(part)

    return nest(values)
