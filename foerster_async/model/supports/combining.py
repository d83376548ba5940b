"""The support that holds several others, and the part of one that lies between two bounds."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.model.supports.base import Support, limits
from foerster_async.model.supports.elementwise import (
    LARGEST_ANGLE,
    Circular,
    Count,
    Finite,
    ZeroOr,
    continuous_support,
    integer_support,
)
from foerster_async.model.supports.structured import Correlation, Covariance, Ordered


def union(supports: Sequence[Support]) -> Support:
    """The narrowest support that holds all of these. It has the shape of the last."""
    last, kinds = supports[-1], {type(support) for support in supports}
    if len(set(supports)) == 1:
        return last
    if kinds == {Finite}:
        labels = (value for s in supports if isinstance(s, Finite) for value in s.values)
        return Finite(dict.fromkeys(labels), last.shape)
    if kinds == {Correlation, Covariance}:
        return Covariance(last.shape[-1], last.batch_shape)
    if kinds in ({ZeroOr}, {Ordered}):
        wrappers = [s for s in supports if isinstance(s, ZeroOr | Ordered)]
        element = union([s.element.with_shape(s.shape) for s in wrappers])
        return ZeroOr(element) if ZeroOr in kinds else Ordered(element, last.shape[-1])
    lows, highs = zip(*map(limits, supports), strict=True)
    low, high = functools.reduce(np.minimum, lows), functools.reduce(np.maximum, highs)
    if Circular in kinds and np.all(np.maximum(np.negative(low), high) <= LARGEST_ANGLE):
        return Circular(last.shape)
    whole = all(support.dtype.kind in "bi" for support in supports)
    return (integer_support if whole else continuous_support)(low, high, last.shape)


def narrowed(support: Support, low: ArrayLike, high: ArrayLike) -> Support:
    """A support for those of its numbers that lie from `low` to `high`."""
    low, high = np.asarray(low, float), np.asarray(high, float)
    if isinstance(support, Finite):  # labels keep their positions
        return support
    if isinstance(support, ZeroOr):
        element = narrowed(support.element.with_shape(support.shape), low, high)
        return ZeroOr(element) if np.any((low <= 0) & (high >= 0)) else element
    if isinstance(support, Circular) and np.all((low <= -math.pi) & (high >= math.pi)):
        return support
    lowest, highest = limits(support)
    make = integer_support if isinstance(support, Count) else continuous_support
    return make(np.maximum(low, lowest), np.minimum(high, highest), support.shape)
