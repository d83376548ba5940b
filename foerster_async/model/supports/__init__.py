"""The values that a variable can take."""

from collections.abc import Callable

import numpy as np

from foerster_async.model.supports.base import Array, Limit, Shape, Support, as_shape, limits
from foerster_async.model.supports.combining import narrowed, union
from foerster_async.model.supports.elementwise import (
    Circular,
    Count,
    Finite,
    Integers,
    Interval,
    Positive,
    Real,
    ZeroOr,
    continuous_support,
    integer_support,
)
from foerster_async.model.supports.inputs import Embedding, Encoder, Sequence
from foerster_async.model.supports.structured import (
    Composition,
    Correlation,
    Covariance,
    Ordered,
    Simplex,
)

__all__ = [
    "STORED", "Array", "Circular", "Composition", "Correlation", "Count", "Covariance", "Embedding",
    "Encoder", "Finite", "Integers", "Interval", "Limit", "Ordered", "Positive", "Real", "Sequence",
    "Shape", "Simplex", "Support", "ZeroOr", "as_shape", "continuous_support", "integer_support",
    "limits", "narrowed", "union",
]  # fmt: skip

_FROM_FIELDS: dict[type[Support], Callable[..., Support]] = {
    **{kind: kind for kind in (Real, Positive, Interval, Circular, Finite, Count)},
    Integers: lambda shape, high, signed, low: Integers(low, high, shape),
    ZeroOr: lambda element, shape: ZeroOr(element.with_shape(as_shape(shape))),
    Simplex: lambda k, shape: Simplex(k, shape[:-1]),
    Composition: lambda shape, high, signed: Composition(
        shape[-1], np.asarray(high)[..., 0] if np.ndim(high) else high, shape[:-1]
    ),
    Ordered: lambda element, size, shape: Ordered(element, size, shape[:-1]),
    Covariance: lambda size, shape: Covariance(size, shape[:-2]),
    Correlation: lambda size, shape: Correlation(size, shape[:-2]),
    Embedding: lambda size, encoder, shape: Embedding(size, encoder),
    Sequence: lambda element, most, shape: Sequence(
        element, most, shape[: -1 - len(element.shape)]
    ),
}
STORED = {kind.__name__: (kind, make) for kind, make in _FROM_FIELDS.items()}
"""By name, each support that a file can hold, and how to make it again from its fields."""
