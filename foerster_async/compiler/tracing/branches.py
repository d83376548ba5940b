"""The answers given to one run's `if` statements, and the small sets of values worth trying."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from foerster_async.compiler.expressions import Node
from foerster_async.model.axes import Axes
from foerster_async.model.effects import Location

MAX_PATHS = 64


class Decision(NamedTuple):
    condition: Node
    answer: bool
    position: int
    """The number of sites that it cannot affect."""
    location: Location | None
    plates: Axes
    """Those in which it was made."""


def possible_values(
    node: Node, known: dict[Node, Sequence[Any]], depth: int = 8
) -> Sequence[Any] | None:
    """Every value that a scalar can take, if those are few. `known` has them for some nodes."""
    if node in known:
        return known[node]
    if node.constant and not node.shape:
        return [node.shadow]
    if node.dtype.kind == "b":
        return [False, True]
    apply = node.operation.apply
    if not depth or node.shape or apply is None:
        return None
    if not node.operation.elementwise:
        key: Any = node.operation.key
        return known.get(node.inputs[0]) if key[0] == "select" else None
    options = []
    for source in node.inputs:
        if (values := possible_values(source, known, depth - 1)) is None:
            return _remainders(node)
        options.append(values)
    if math.prod(map(len, options)) > MAX_PATHS**2:
        return None
    columns = map(np.array, zip(*itertools.product(*options), strict=True))
    results = np.unique(apply(*columns))
    return results.tolist() if len(results) <= MAX_PATHS and np.isfinite(results).all() else None


def _remainders(node: Node) -> range | None:
    """The values of `day % 7`, whatever the day."""
    divisor = node.inputs[-1]
    if node.operation.name == "remainder" and node.dtype.kind == "i" and divisor.constant:
        return range(divisor.shadow) if 0 < divisor.shadow <= MAX_PATHS else None
    return None
