"""Values with a uniform prior, which the flow sees on their own scale, between two walls.

A probit would bend a narrow posterior differently at each place in the interval, and stretch one
that touches a bound into a long tail. Truncated normals on the plain scale need neither.
"""

import math
from typing import Any

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.flow.arrays import erf, namespace

EDGE = math.sqrt(3)
"""The walls, which give a uniform value a variance of one."""
WALLS = np.array([-EDGE, EDGE])[:, None, None]


def from_probits(values: Any, boxed: Array) -> Any:
    """(places, rows), with the `boxed` places on the plain scale."""
    if not boxed.any():
        return values
    return namespace(values).where(boxed[:, None], EDGE * erf(values * math.sqrt(0.5)), values)


def share_units(boxed: Array, dtype: str) -> Array:
    """(places, 1, 1) factors that bring the `boxed` places from the plain scale to shares."""
    return np.where(boxed, 0.5 / EDGE, 1).astype(dtype)[:, None, None]


def log_slope(probits: Array) -> Array:
    """Of `from_probits`."""
    return math.log(EDGE * math.sqrt(2 / math.pi)) - 0.5 * np.square(probits, dtype=float)
