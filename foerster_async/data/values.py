"""From values as people give them to typed arrays inside a support."""

import collections
import contextlib
import datetime
import decimal
import itertools
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from foerster_async.data.intervals import Between, IntervalEnd
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.names import MOST_AXES, Name
from foerster_async.model.supports import Array, Finite, Sequence, Support
from foerster_async.parsing.containers import Series, is_container, is_gap, is_nan, opened
from foerster_async.parsing.labels import Orders
from foerster_async.parsing.texts import repair_for_text, spells_a_number

_NUMBERS = int, float, np.integer, np.floating, np.bool_
WRITE_NONE = "Write None for each missing value."


def as_array(
    name: Name,
    given: object,
    support: Support,
    orders: Orders | None = None,
    repair: str = WRITE_NONE,
    end: IntervalEnd | None = None,
) -> tuple[Array, Array]:
    """`given` as an array of numbers or labels, and where it has gaps. NaN stays NaN.

    `repair` is the advice for rows of different lengths. `end` turns each interval into one of its
    ends, and without it an interval is an error.
    """
    if type(given) is np.ndarray and given.dtype == np.float64:
        return given, np.zeros(given.shape, bool)
    return _Converter(name, support, orders or Orders(), repair, end).convert(given, 0)


class _Converter:
    def __init__(
        self, name: Name, support: Support, orders: Orders, repair: str, end: IntervalEnd | None
    ) -> None:
        self._name = name
        self._support = support
        self._orders = orders
        self._repair = repair
        self._end = end
        labels = support.values if isinstance(support, Finite) else ()
        self._labelled = not all(isinstance(label, int | float) for label in labels)
        self._tuples = [label for label in labels if isinstance(label, tuple)]

    def convert(self, given: object, depth: int) -> tuple[Array, Array]:
        if is_container(type(given)):
            given = self._orders.values(self._name, opened(given))
        if isinstance(given, list | tuple) and not self._is_label(given):
            return self._nested(given, (len(given),), depth)
        if not isinstance(given, np.ndarray):
            scalar = isinstance(given, tuple | str | Mapping) or is_gap(given)
            given = np.fromiter([given], object, 1).reshape(()) if scalar else np.asarray(given)
        gaps, array = np.ma.getmaskarray(given), np.asarray(given)
        if array.dtype == np.float32 and isinstance(self._support, Finite):
            array = array.astype(str).astype(float)  # 0.1 as it was typed
        if array.dtype.kind in "biuf":
            return array, gaps
        # `tolist` would make plain integers of dates and durations.
        items = list(array.flat) if array.dtype.kind in "mM" else array.ravel().tolist()
        for place in np.flatnonzero(gaps).tolist():
            items[place] = None
        return self._nested(items, array.shape, depth) if array.ndim else self._scalars(items, ())

    def _is_label(self, item: object) -> bool:
        return bool(self._tuples) and isinstance(item, tuple) and item in self._tuples

    def _nested(self, items: Any, shape: tuple[int, ...], depth: int) -> tuple[Array, Array]:
        """`items` fill `shape`. `np.asarray` would drop the masks and labels of what they hold."""
        kinds = set(map(type, items))
        while depth + len(shape) <= MOST_AXES:
            lists = kinds <= ({list} if self._tuples else {list, tuple})
            if not lists or len(lengths := set(map(len, items))) != 1:
                break
            items = items[0] if len(items) == 1 else list(itertools.chain.from_iterable(items))
            shape, kinds = (*shape, *lengths), set(map(type, items))
        else:
            raise InvalidValueError(
                f"{self._name!r} has lists over {MOST_AXES} deep. Flatten them."
            )
        if kinds == {np.ndarray} and all(d.kind in "biuf" for d in {i.dtype for i in items}):
            with contextlib.suppress(ValueError):  # of different shapes
                return self.convert(np.array(items).reshape(*shape, *items[0].shape), depth)
        if any(hasattr(kind, "__len__") and not issubclass(kind, str | bytes) for kind in kinds):
            return self._stacked([self.convert(item, depth + len(shape)) for item in items], shape)
        return self._scalars(items, shape, kinds)

    def _stacked(self, parts: list[tuple[Array, Array]], shape: Any) -> tuple[Array, Array]:
        """A single gap stands for a whole item, and so does a single NaN."""
        shapes = {v.shape for v, gaps in parts if v.shape or not (gaps or is_nan(v[()]))}
        if len(shapes) > 1:
            raise InvalidValueError(
                f"{self._name!r}: its rows have different shapes, {sorted(shapes)[:8]}. "
                + self._repair
            )
        inner = shapes.pop() if shapes else ()
        values, gaps = (
            np.stack([p if p.shape == inner else np.full(inner, p) for p in side])
            for side in zip(*parts, strict=True)
        )
        return values.reshape((*shape, *inner)), gaps.reshape((*shape, *inner))

    def _scalars(self, items: Any, shape: Any, kinds: Any = None) -> tuple[Array, Array]:
        kinds = kinds or set(map(type, items))
        if Between in kinds and self._end is not None and not self._labelled:
            items = self._end.of(self._name, items)
            kinds = set(map(type, items))
        others = {
            kind for kind in kinds if not issubclass(kind, _NUMBERS) or kind is np.timedelta64
        }
        gaps = np.zeros(shape, bool)
        if others:
            gaps = np.array([type(i) in others and is_gap(i) for i in items], bool).reshape(shape)
        if self._labelled:
            self._require(items, {k for k in others if k.__hash__ is None or k is Between})
            labels = np.fromiter(items, object, len(items)).reshape(shape)
            return np.where(gaps, np.array(None), labels), gaps
        if others:
            real = numbers.Real, decimal.Decimal
            self._require(
                items, {k for k in others if not issubclass(k, real) or k is np.timedelta64}
            )
            items = [0.0 if gap else item for item, gap in zip(items, gaps.flat, strict=True)]
        if np.float32 in kinds and isinstance(self._support, Finite):
            items = [float(str(item)) if type(item) is np.float32 else item for item in items]
        whole = not others and all(issubclass(kind, int | np.integer | np.bool_) for kind in kinds)
        try:
            array = np.array(items) if whole else None
            if array is None or array.dtype.kind == "O":
                array = np.fromiter(items, float, len(items))
        except OverflowError as error:
            raise InvalidValueError(f"{self._expected()}; {error}.") from None
        return array.reshape(shape), gaps

    def _require(self, items: Any, refused: set[type]) -> None:
        wrong = [item for item in items if type(item) in refused and not is_gap(item)]
        if wrong:
            # One cell that is no number makes a whole column of a file text: show that one.
            item = next((item for item in wrong if not spells_a_number(item)), wrong[0])
            finite = isinstance(self._support, Finite)
            repair = " Convert it to one of those." if finite else _repair_for(item)
            raise InvalidTypeError(f"{self._expected()}, got {repr(item)[:80]}.{repair}")

    def _expected(self) -> str:
        return f"{self._name!r}: expected {self._support.describe()}"


def _repair_for(item: object) -> str:
    if isinstance(item, str):
        return repair_for_text(item)
    if isinstance(item, Between):
        return " Only fa.infer and fa.infer_many take intervals. Give a value, or leave it out."
    if isinstance(item, numbers.Complex) and not isinstance(item, np.timedelta64):
        return " No site holds complex numbers: give the real and imaginary parts a site each."
    if isinstance(item, np.datetime64 | np.timedelta64 | datetime.date | datetime.timedelta):
        return " Convert times to numbers, in the unit that the simulator uses."
    return " Give numbers, in lists or arrays."


def padded_list(name: Name, given: object, support: Sequence, orders: Orders) -> Array:
    """One list, padded with NaN. An array of the full length may be padded already."""
    given = opened(given)
    items = given.values if isinstance(given, Series) else given  # a list's order is its own
    values, gaps = as_array(name, items, support.element, orders, "Give all items one shape.")
    padded = support.padded(np.where(gaps, np.nan, values) if values.ndim else given, name)
    end = support.lengths(padded) if len(values) == support.most else len(values)
    if np.isnan(padded[:end]).any():
        raise InvalidValueError(
            f"{name!r} has a gap or NaN at index {np.argwhere(np.isnan(padded))[0][0]}, and a list "
            "is observed whole or not at all. Remove that item, or leave the list out."
        )
    return padded


def as_labels(values: Array, support: Finite) -> Array:
    """Labels that went through a file or JSON, where 1 and "1" are one, as they were before."""
    texts = collections.Counter(map(str, support.values))
    spelled = {str(label): label for label in support.values if texts[str(label)] == 1}
    items = [
        item if code >= 0 else spelled.get(_spelling(item), item)
        for item, code in zip(values.ravel().tolist(), support.codes(values).flat, strict=True)
    ]
    return np.fromiter(items, object, len(items)).reshape(values.shape)


def _spelling(item: object) -> str:
    return str(int(item) if isinstance(item, float) and item.is_integer() else item).strip()


def typed(values: Array, support: Support) -> Array:
    """Values that the support contains, in its own type."""
    if isinstance(support, Finite):
        return support.labels[support.codes(values)]
    return values.astype(support.dtype, copy=False)


def outside(name: Name, values: Array, support: Support, bad: Array, member: str = "") -> str:
    """Words for the first element of one value where `bad` is set. `member` says whose it is."""
    whole = 0 if isinstance(support, Sequence) else support.event_axes  # show all of a simplex
    position = tuple(np.argwhere(bad)[0].tolist())[: max(bad.ndim - whole, 0)]
    value = values[position]
    where = f" at index {position[0] if len(position) == 1 else position}" if position else ""
    shown = repr(value.tolist() if isinstance(value, np.generic | np.ndarray) else value)
    shown = shown if len(shown) <= 120 else f"{shown[:117]}..."
    return f"{name!r}{member}{where}: expected {support.describe()}, got {shown}."
