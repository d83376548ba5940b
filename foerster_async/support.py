"""The values that a variable can take, for `schema=`."""

from foerster_async.model.supports import (
    Count,
    Embedding,
    Encoder,
    Finite,
    Interval,
    Positive,
    Real,
    Simplex,
    Support,
)

__all__ = [
    "Count", "Embedding", "Encoder", "Finite", "Interval", "Positive", "Real", "Simplex", "Support"
]  # fmt: skip
