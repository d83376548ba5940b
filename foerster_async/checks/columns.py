"""Two samples, however they are held, as two matrices with the same columns."""

import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.data.bank import Bank
from foerster_async.data.frames import element_label
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.names import Name, as_name, label, suggest
from foerster_async.model.supports import Array
from foerster_async.parsing.containers import Frame, columns_of, is_gap, opened, without_labels
from foerster_async.parsing.labels import Orders, by_heading

MAX_LABELS = 1000


@dataclass(frozen=True)
class Paired:
    """Labels that are not numbers have a column each, of zeros and ones."""

    first: Array
    second: Array
    names: list[str]


def paired(first: Any, second: Any, called: tuple[str, str]) -> Paired:
    """Where one sample has more names than the other, the rest are left out."""
    first, second = (columns_of(s) if isinstance(opened(s), Frame) else s for s in (first, second))
    keys = _keys(first), _keys(second)
    columns: list[tuple[Name, Any, Any]]
    if keys[0] is not None and keys[1] is not None:
        names = min(keys[0], keys[1], key=len)
        if not all(name in first and name in second for name in names):
            names = max(keys[1], keys[0], key=len)
        for name in names:
            for sample, known, side in zip((first, second), keys, called, strict=True):
                if name not in sample:
                    offer = suggest(_name(name), [_name(key) for key in known or ()])
                    raise InvalidValueError(f"{side} has no draws of {name!r}. {offer}")
        columns = [
            column
            for name in sorted(names, key=repr)
            for column in _by_heading(_name(name), first[name], second[name], (first, second))
        ]
    else:
        columns = [("column", _whole(first, called[0]), _whole(second, called[1]))]
    parts = [_numeric(name, a, b, called) for name, a, b in columns]
    sizes = [len(part.first) for part in parts], [len(part.second) for part in parts]
    for side, lengths in zip(called, sizes, strict=True):
        if len(set(lengths)) > 1:
            raise InvalidValueError(f"The columns of {side} have different lengths: {lengths[:8]}.")
    if not any(part.names for part in parts):
        raise InvalidValueError(
            f"There is nothing to compare: {called[0]} or {called[1]} is empty."
        )
    return Paired(
        np.hstack([part.first for part in parts]),
        np.hstack([part.second for part in parts]),
        [name for part in parts for name in part.names],
    )


def _by_heading(name: Name, first: Any, second: Any, samples: Any) -> list[tuple[Name, Any, Any]]:
    """Where the draws of one name are a frame, its headings say which is which."""
    both = [opened(first), opened(second)]
    frames = [column for column in both if isinstance(column, Frame)]
    for side, sample in enumerate(samples if frames else ()):
        problem = getattr(getattr(sample, "fitted", sample), "problem", None)
        if problem is not None and problem.names.is_stem(name):
            pairs = [(s, sample[s], c) for s, c in by_heading(problem.names, name, frames[0])]
            return [(site, b, a) if side else (site, a, b) for site, a, b in pairs]
    orders = Orders()
    first, second = (orders.rows(name, c) if isinstance(c, Frame) else c for c in both)
    return [(name, first, second)]


def _keys(sample: Any) -> list[Any] | None:
    if isinstance(sample, Bank) or (hasattr(sample, "keys") and getattr(sample, "ndim", 2) == 2):
        return list(sample)
    return None


def _name(key: object) -> Name:
    return as_name(key if isinstance(key, tuple) else str(key))


def _whole(sample: Any, side: str) -> Any:
    """A sample with names as one matrix, in the order of its names, to match a bare array."""
    if (keys := _keys(sample)) is None:
        return sample
    arrays = [_array(sample[key], side) for key in keys]
    if len({len(array) for array in arrays}) != 1:
        raise InvalidValueError(f"{side} needs one or more columns, all of one length.")
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


def _array(column: object, side: str) -> Array:
    if np.ma.is_masked(column):
        raise InvalidValueError(f"{side} has masked values. Leave out those draws.")
    try:
        array = np.asarray(without_labels(column))
    except ValueError as error:
        raise InvalidValueError(f"The draws of {side} have different shapes.") from error
    if not array.ndim or not len(array):
        forgotten = " The `await` is missing." if hasattr(column, "__await__") else ""
        raise InvalidTypeError(
            f"{side} must hold draws along its first axis, as an array, a mapping of columns or a "
            f"posterior; got {repr(column)[:60]}.{forgotten}"
        )
    return array


def _numeric(name: Name, first: Any, second: Any, called: tuple[str, str]) -> Paired:
    """An element that is masked in every draw is an absent member of a group, and is left out."""
    absent = [np.ma.getmaskarray(c).all(0) for c in (first, second) if np.ma.is_masked(c)]
    exists = ~absent[0] if absent and absent[0].any() and not absent[0].all() else None
    if exists is not None:
        first, second = (
            np.ma.asarray(c)[:, exists] if np.shape(c)[1:] == exists.shape else c
            for c in (first, second)
        )
    first, second = _array(first, called[0]), _array(second, called[1])
    if first[0:1].size != second[0:1].size:
        raise InvalidValueError(
            f"A draw of {label(name)} has shape {first.shape[1:]} in {called[0]} and "
            f"{second.shape[1:]} in {called[1]}. Put the draws first, and the same things in both."
        )
    elements = (
        np.ndindex(first.shape[1:]) if exists is None else map(tuple, np.argwhere(exists).tolist())
    )
    names = [element_label(name, element) for element in elements]
    both = np.concatenate(
        [
            array.reshape(len(array), -1).astype(
                object if array.dtype.kind not in "biuf" else float
            )
            for array in (first, second)
        ]
    )
    if both.dtype == object:
        items = both.ravel().tolist()
        if any(is_gap(item) for item in items):
            raise InvalidValueError(f"{label(name)} has gaps. Leave out those draws.")
        if not all(isinstance(item, numbers.Real) for item in items):
            codes = {item: code for code, item in enumerate(dict.fromkeys(items))}
            if len(codes) > MAX_LABELS:
                raise InvalidValueError(
                    f"{label(name)} has over {MAX_LABELS:,} different labels. Convert text to "
                    "numbers, or leave that column out."
                )
            coded = np.reshape([codes[item] for item in items], (*both.shape, 1))
            both = (coded == np.arange(len(codes))).reshape(len(both), -1)
            names = [f"{each} = {item!r}" for each in names for item in codes]
    both = both.astype(float, copy=False)
    if not np.isfinite(both).all():
        raise InvalidValueError(f"{label(name)} has NaN or infinity. Leave out those draws.")
    return Paired(both[: len(first)], both[len(first) :], names)
