"""Checks of the plain arguments that many public calls share."""

import math
import numbers
from collections.abc import Callable
from typing import TypeVar, cast

from foerster_async.errors import InvalidTypeError, InvalidValueError

T = TypeVar("T")


def whole_number(name: str, value: object, *, low: int = 0, high: float = math.inf) -> int:
    """`value` as an int. `1e4` counts as whole; `True` does not."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} must be a whole number, not {value!r}.")
    if isinstance(value, numbers.Integral):  # `math.floor` rounds a NumPy integer above 2**53
        whole = int(value)
    elif math.isfinite(value) and value == math.floor(value):
        whole = int(math.floor(value))  # noqa: RUF046
    else:
        raise InvalidValueError(f"{name} must be a whole number, not {value!r}.")
    if not low <= whole <= high:
        limit = f"at least {low}" if whole < low else f"at most {high:,}"
        raise InvalidValueError(f"{name} must be {limit}, not {whole:,}.")
    return whole


def positive_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} must be a number, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise InvalidValueError(f"{name} must be positive and finite, not {value!r}.")
    return float(value)


def instance(name: str, value: object, kind: Callable[..., T], source: str) -> T:
    """`value`, if it is a `kind`. `source` is the call that makes one, such as `fa.compile`."""
    if isinstance(kind, type) and isinstance(value, kind):
        return cast(T, value)
    forgotten = " The `await` is missing." if hasattr(value, "__await__") else ""
    raise InvalidTypeError(
        f"{name} must be a {kind.__name__} from {source}, not {type(value).__name__}.{forgotten}"
    )
