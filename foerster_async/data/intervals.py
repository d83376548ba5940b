"""`fa.between`: an observed value that is only known to lie in an interval."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.parsing.containers import is_gap, objects, opened
from foerster_async.parsing.labels import aligned


@dataclass(frozen=True, slots=True)
class Between:
    """A value from `low` to `high`, both included. `fa.between` makes it."""

    low: float
    high: float

    def __repr__(self) -> str:
        return f"between({self.low}, {self.high})"


def between(low: object, high: object) -> Any:
    """An observed value known only to lie in an interval: censored, rounded or under a limit.

    Two numbers give one such value. Arrays or columns give one for each element, ready to be a
    column of a table. Where the two ends are equal, the value is that number, and is observed as
    any other. So survival times, of which some are censored, are
    `fa.between(weeks, np.where(relapsed, weeks, np.inf))`.

    Args:
        low: The lowest that the value can be. `-np.inf` or None sets no limit.
        high: The highest that it can be. `np.inf` or None sets no limit. Both ends are included,
            so a count above 5 is `fa.between(6, np.inf)`.

    Returns:
        One value, or an array of them. It is a pandas series if either end is one.
    """
    ends, index = aligned({"low": opened(low), "high": opened(high)}, "rows")
    lows, highs = _end("low", ends["low"], -np.inf), _end("high", ends["high"], np.inf)
    try:
        lows, highs = np.broadcast_arrays(lows, highs)
    except ValueError:
        raise InvalidValueError(
            f"between: low has the shape {lows.shape} and high {highs.shape}. Give them one shape, "
            "or a single number for either."
        ) from None
    _require_intervals(lows, highs)
    pairs = zip(lows.ravel().tolist(), highs.ravel().tolist(), strict=True)
    values = objects([Between(a, b) if a < b else a for a, b in pairs]).reshape(lows.shape)
    if index is not None and values.ndim == 1 and len(values) == len(index):
        return sys.modules["pandas"].Series(values, index)
    return values[()]


def _end(which: str, given: object, unlimited: float) -> Array:
    array = np.asarray(given.tolist() if np.ma.isMaskedArray(given) else given, object)
    items = [unlimited if is_gap(item) else item for item in array.flat]
    # As objects, times in nanoseconds have become plain integers.
    times = isinstance(given, np.ndarray | np.generic) and given.dtype.kind in "mM"
    refused = str, bytes, complex, np.datetime64, np.timedelta64
    if not times and not any(isinstance(item, refused) for item in items):
        try:
            return np.array(items, float).reshape(array.shape)
        except (TypeError, ValueError, OverflowError):
            pass
    raise InvalidTypeError(
        f"between: {which} must be a number, or an array or a column of numbers, not "
        f"{repr(given)[:80]}."
    )


def _require_intervals(lows: Array, highs: Array) -> None:
    """Two NaNs pass, as one NaN in the table, where `nan=` says what it means."""
    faults = {
        "One end is NaN. For no limit, write np.inf or -np.inf.": np.isnan(lows) != np.isnan(highs),
        "Give the lower end first.": lows > highs,
        "No number lies there.": (lows == highs) & np.isinf(lows),
    }
    for repair, wrong in faults.items():
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            where = f" at index {at[0] if len(at) == 1 else at}" if at else ""
            raise InvalidValueError(f"between({lows[at]}, {highs[at]}){where}: {repair}")


@dataclass
class IntervalEnd:
    """Reads each interval as one of its ends, and remembers which sites had any."""

    which: Literal["low", "high"]
    names: set[Name] = field(default_factory=set)

    def of(self, name: Name, items: Iterable[Any]) -> list[Any]:
        self.names.add(name)
        return [getattr(item, self.which) if type(item) is Between else item for item in items]
