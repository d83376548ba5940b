"""The values that a variable can take, for `schema=`."""

from foerster_async.model.supports import (
    Circular,
    Composition,
    Correlation,
    Count,
    Covariance,
    Embedding,
    Encoder,
    Finite,
    Integers,
    Interval,
    Ordered,
    Positive,
    Real,
    Sequence,
    Simplex,
    Support,
    ZeroOr,
)

__all__ = [
    "Circular", "Composition", "Correlation", "Count", "Covariance", "Embedding", "Encoder",
    "Finite", "Integers", "Interval", "Ordered", "Positive", "Real", "Sequence", "Simplex",
    "Support", "ZeroOr",
]  # fmt: skip
