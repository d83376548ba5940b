"""The protocol that every support follows."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from foerster_async.errors import InvalidTypeError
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

    drawable: ClassVar[bool] = True
    """Whether a network can draw such a value. If not, it only reads it."""

    @property
    def event_axes(self) -> int:
        """How many trailing axes make up one value, which is observed or missing as a whole."""
        return 0

    @property
    def event_shape(self) -> Shape:
        """The shape of one value."""
        return self.shape[len(self.shape) - self.event_axes :]

    @property
    def batch_shape(self) -> Shape:
        """The leading axes, along which values do not constrain each other."""
        return self.shape[: len(self.shape) - self.event_axes]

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

    def with_shape(self, shape: Shape) -> Self:
        """The same support for a variable of another `shape`, which ends in `event_shape`."""
        changed = copy.copy(self)
        changed._set(shape=shape)
        return changed

    def _limits(self) -> tuple[Limit, Limit]:
        return -math.inf, math.inf

    def _set(self, **fields: object) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)


def limits(support: Support) -> tuple[Limit, Limit]:
    """The lowest and highest value of a numeric support."""
    return support._limits()


def as_limit(values: Array) -> Limit:
    if np.all(values == values.flat[0]):
        return float(values.flat[0])

    def nest(part: Array) -> Limit:
        return tuple(map(nest, part)) if part.ndim else float(part)

    return nest(values)


def require_element(owner: str, element: object, allowed: bool, kinds: str) -> None:
    """Refuse what cannot be the `element` of a support that is built from another."""
    if not allowed:
        raise InvalidTypeError(
            f"{owner} needs the support of {kinds}, such as fa.support.Positive(), not {element!r}."
        )
