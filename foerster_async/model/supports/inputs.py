"""Supports of observations that a network reads and never draws."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.supports.base import Array, Shape, Support, as_shape, require_element
from foerster_async.runtime.arguments import whole_number


@dataclass(frozen=True)
class Encoder:
    """Turns a raw value, such as a text, into the features of an `Embedding`.

    Args:
        id: A name for the encoder. It is stored with a trained model, which refuses any other.
        version: Stored likewise. Change it when the features change.
        encode: A function, plain or async, from one value to a vector.
    """

    id: str
    version: str
    encode: Callable[[Any], Any] | None = field(default=None, compare=False)


@dataclass(frozen=True, init=False)
class Embedding(Support):
    """The support of an observation that a network sees as a vector of features, and never draws.

    Args:
        size: The number of features.
        encoder: Makes the features from a raw value. Without one, the values are the features.
    """

    size: int
    encoder: Encoder | None
    shape: Shape

    drawable = False
    event_axes = 1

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


@dataclass(frozen=True, init=False)
class Sequence(Support):
    """The support of a list whose length is data, such as the times of events.

    It is observed whole or not at all, and a network reads it and never draws it. In an array,
    each list is padded with NaN to the length `most`.

    Args:
        element: The support of one item, which is a number or an array of numbers.
        most: The length of the longest list.
        shape: Any leading axes, for a variable that holds several lists.
    """

    element: Support
    most: int
    shape: Shape

    drawable = False

    def __init__(self, element: Support, most: int, shape: int | Iterable[int] = ()) -> None:
        allowed = isinstance(element, Support) and element.drawable and element.dtype.kind in "bif"
        require_element("Sequence", element, allowed, "a number or an array of numbers")
        most = whole_number("A sequence's most", most, low=1)
        self._set(element=element, most=most, shape=(*as_shape(shape), most, *element.shape))

    @property
    def event_axes(self) -> int:
        return 1 + len(self.element.shape)

    def lengths(self, values: Array) -> Array:
        """The length of each padded list in `values`: the place of its last item, plus one."""
        filled = ~np.isnan(values).all(tuple(range(1 - self.event_axes, 0)))
        return (filled * np.arange(1, self.most + 1)).max(-1)

    def within(self, values: Array) -> Array:
        """For each element of `values`, whether it belongs to an item and not to the padding."""
        within = np.arange(self.most) < self.lengths(values)[..., None]
        return np.broadcast_to(within[(..., *[None] * len(self.element.shape))], values.shape)

    def contains(self, values: Array) -> Array:
        values = np.asarray(values, float)
        return self.element.contains(values) | ~self.within(values)

    def describe(self) -> str:
        return f"a list of at most {self.most} items, each {self.element.describe()}"

    def padded(self, items: ArrayLike, name: object) -> Array:
        """One list as an array of `event_shape`. `name` is its site's, for errors."""
        try:
            array = np.asarray(items, float)
        except (TypeError, ValueError):
            array = np.zeros(())
        if not array.ndim or (len(array) and array.shape[1:] != self.element.shape):
            item = f"arrays of shape {self.element.shape}" if self.element.shape else "numbers"
            got = f"shape {array.shape}" if array.ndim else f"{items!r:.80}"
            raise InvalidValueError(f"{name!r}: expected a list of {item}, got {got}.")
        if len(array) > self.most:
            raise InvalidValueError(
                f"{name!r} has {len(array):,} items, and its Sequence has most={self.most}. Raise "
                "most=, or have the simulator stop at that many."
            )
        padded = np.full(self.event_shape, np.nan)
        padded[: len(array)] = array.reshape(-1, *self.element.shape)
        return padded

    def unpadded(self, padded: Array) -> Array:
        """The items of one padded list."""
        return padded[: self.lengths(padded)].astype(self.element.dtype)
