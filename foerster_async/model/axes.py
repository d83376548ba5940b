"""The axis that a `repeat` or a `scan` adds to each of its sites."""

from collections.abc import Mapping
from typing import NamedTuple

from foerster_async.model.names import Name
from foerster_async.model.supports import Shape


class Axis(NamedTuple):
    """A plate's name and counts. Arrays have room for `most` members. A scan is `ordered`."""

    name: Name
    fewest: int
    most: int
    ordered: bool = False

    def resized(self, length: int) -> "Axis":
        return self._replace(fewest=min(self.fewest, length), most=length)


Axes = tuple[Axis, ...]
"""Plates that lie inside each other, outermost first."""
Part = tuple[slice, ...]
"""Some members of a site, as an index on its leading axes. Empty for all of them."""


def lengths_of(plates: Axes) -> Shape:
    return tuple(axis.most for axis in plates)


def encloses(outer: Axes, inner: Axes) -> bool:
    """Whether what lies in the plates `inner` may read what lies in `outer`."""
    return inner[: len(outer)] == outer


def lengths_in(plates: Axes, part: Part) -> Shape:
    """The lengths of the axes of `plates` that `part` leaves."""
    cut = (len(range(axis.most)[index]) for axis, index in zip(plates, part, strict=False))
    return (*cut, *lengths_of(plates[len(part) :]))


def with_axes(plates: Axes, axes: Mapping[Name, Axis]) -> Axes:
    """`plates`, with those named in `axes` replaced."""
    return tuple(axes.get(axis.name, axis) for axis in plates)
