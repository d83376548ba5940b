"""From each support to the real line and back, in float64. Rows come first.

A *slot* is one of the real numbers that a value becomes. One value may take fewer slots than it
has elements, as a simplex does, or more, as an angle does.
"""

import numpy as np

from foerster_async.data.transforms.base import Bounded, Codes, Transform
from foerster_async.data.transforms.counts import Counting, Parts, RisingCounts
from foerster_async.data.transforms.geometric import (
    LogRatios,
    OnThePlane,
    PartialCorrelations,
    ScalesAndCorrelations,
)
from foerster_async.data.transforms.nested import Items, LogGaps, ZeroAndSize
from foerster_async.model import supports
from foerster_async.model.supports import Support, limits

__all__ = ["Bounded", "Counting", "Transform", "transform_for"]


def transform_for(support: Support) -> Transform:
    match support:
        case supports.Finite():
            return Codes(support)
        case supports.Composition():
            return Parts(support)
        case supports.Count():
            return Counting(support)
        case supports.Ordered():
            if isinstance(support.element, supports.Count):
                return RisingCounts(support)
            return LogGaps(support, transform_for(support.element))
        case supports.Simplex():
            return LogRatios(support)
        case supports.Circular():
            return OnThePlane(support)
        case supports.Correlation():
            return PartialCorrelations(support)
        case supports.Covariance():
            return ScalesAndCorrelations(support)
        case supports.ZeroOr():
            return ZeroAndSize(support, transform_for(support.element))
        case supports.Sequence():
            return Items(support, transform_for(support.element))
    bounded = np.isfinite(np.broadcast_arrays(*limits(support))).any()
    return Bounded(support) if bounded else Transform(support)
