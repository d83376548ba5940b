"""Columns by site, as flat tables and as plain data."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from foerster_async.data.members import Members
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name, label, parts, require_distinct_headings
from foerster_async.model.supports import Array, Shape
from foerster_async.runtime.extras import require


def element_label(name: Name, element: tuple[int, ...]) -> str:
    return label((*parts(name), *element))


def element_headings(
    name: Name, shape: Shape, members: Members | None = None
) -> dict[str, tuple[int, ...]]:
    """Each element's heading and index. `members` adds their labels, and drops absent ones."""
    if members is not None:
        return members.headings(name, shape)
    return {element_label(name, e): e for e in itertools.product(*map(range, shape))}


def by_element(columns: Mapping[Name, Array], members: Members | None = None) -> dict[str, Array]:
    """One column for each element, under a heading such as `state[3]`."""
    found, count = {}, 0
    for name, column in columns.items():
        draws_last = np.moveaxis(column, 0, -1)
        for heading, element in element_headings(name, column.shape[1:], members).items():
            one = draws_last[element]
            found[heading], count = one if np.ma.is_masked(one) else np.ma.getdata(one), count + 1
    if len(found) < count:
        require_distinct_headings({name: column.shape[1:] for name, column in columns.items()})
        raise InvalidValueError(
            "With these labels, two elements would share a heading. Use labels without commas."
        )
    return found


def to_pandas(columns: Mapping[Name, Array], members: Members | None = None) -> Any:
    """A DataFrame with a column for each element."""
    return require("pandas", "pandas").DataFrame(by_element(columns, members))


def stacked_frames(frames: Mapping[Any, Any], level: str) -> Any:
    """DataFrames of draws as one, whose index is (`level`, draw)."""
    pandas = require("pandas", "pandas")
    if not frames:
        return pandas.DataFrame()
    keys = pandas.Index(list(frames), tupleize_cols=False, name=level)
    whole = pandas.concat(frames.values(), ignore_index=True)
    lengths = [len(frame) for frame in frames.values()]
    draws = pandas.Index(np.concatenate([np.arange(length) for length in lengths]), name="draw")
    return whole.set_index([keys.repeat(lengths), draws])


def json_ready(value: object) -> Any:
    """Plain data. NaN and masked entries become None, and names become headings."""
    if isinstance(value, np.ndarray | np.generic):
        plain = value.dtype.kind in "biuU" or (value.dtype.kind == "f" and np.isfinite(value).all())
        return value.tolist() if plain else json_ready(value.tolist())
    if isinstance(value, Mapping):
        keys = [label(key) if isinstance(key, tuple) else str(key) for key in value]
        if len(set(keys)) < len(keys):  # as the labels 1 and "1" would be
            keys = list(map(repr, value))
        return dict(zip(keys, map(json_ready, value.values()), strict=True))
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    if isinstance(value, float):
        return value if np.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)
