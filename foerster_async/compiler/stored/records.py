"""The records of a stored program. docs/formats.md describes them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.migration import program_from_2
from foerster_async.model.supports import Array

CONSTANT, SITE, STATE = -1, -2, -3
_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class StoredSite:
    name: Any
    shape: tuple[int, ...]
    random: bool
    plates: tuple[tuple[Any, int, int, bool], ...]
    """Each one's name, its fewest and most members, and whether it is a scan."""
    rule: Any
    """A node's number; or a family's name, its parameters' nodes and the detail of its record; or
    a condition's node and two rules."""
    example: Array
    """One value, from which every step's shape follows."""
    given: bool = False
    """It comes from `given`. It has no rule, and its example is a placeholder."""
    noise_shape: tuple[int, ...] | None = None
    """That of a random site, if it is not `shape`."""


@dataclass(frozen=True)
class StoredState:
    """One number, array or label of the state of a scan."""

    plates: tuple[tuple[Any, int, int, bool], ...]
    """The last is the scan."""
    example: Array
    start: int
    """The number of a node, which may come after the state's own. So may `next`."""
    next: int


@dataclass(frozen=True)
class StoredProgram:
    sites: tuple[StoredSite, ...]
    operations: tuple[tuple[str, Mapping[str, Any]], ...]
    constants: tuple[Array, ...]
    nodes: Array
    """For each node, its operation, or `CONSTANT`, `SITE` or `STATE`; and its count of `inputs`."""
    inputs: Array
    """Earlier nodes, or the number of the constant, the site or the state."""
    guards: tuple[int, ...]
    states: tuple[StoredState, ...] = ()

    from_older = staticmethod(program_from_2)


class Unstorable(Exception):
    """The program holds code, or is past the limits."""


def plain(value: Any) -> Any:
    """`value`, if a file gives it back as it is."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        if not all(type(item) in _PLAIN for item in value.flat):
            raise Unstorable
    elif isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            plain(item)
    elif type(value) not in _PLAIN and not isinstance(value, np.ndarray | np.number | np.bool_):
        raise Unstorable
    return value
