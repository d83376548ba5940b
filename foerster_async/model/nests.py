"""Values that lie inside lists, tuples and dictionaries."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

Path = tuple[Hashable, ...]
"""The positions and keys that lead to a leaf."""


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to all inside its lists, tuples and dictionaries."""
    kind = type(value)
    if issubclass(kind, list):
        return [map_leaves(function, item) for item in value]
    if issubclass(kind, tuple):
        return getattr(kind, "_make", tuple)([map_leaves(function, item) for item in value])
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def copied(value: Any) -> Any:
    """A copy that shares no list, dictionary or array with `value`."""
    return map_leaves(lambda leaf: leaf.copy() if type(leaf) is np.ndarray else leaf, value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def leaves_by_path(value: Any, path: Path = ()) -> dict[Path, Any]:
    """The leaves in the order of `leaves`, each under the path to it."""
    if type(value) is not dict and not issubclass(type(value), list | tuple):
        return {path: value}
    found: dict[Path, Any] = {}
    for key, item in value.items() if type(value) is dict else enumerate(value):
        found |= leaves_by_path(item, (*path, key))
    return found
