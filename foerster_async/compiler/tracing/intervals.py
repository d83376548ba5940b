"""Interval arithmetic on expressions, which shows that most steps cannot fail."""

import itertools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from foerster_async.compiler.expressions import Law, Node
from foerster_async.model.supports import limits

Range = tuple[float, float]
ANYTHING: Range = (-math.inf, math.inf)
LARGEST = sys.float_info.max
DEPTH = 8

_INCREASING = frozenset({
    "exp", "expm1", "exp2", "sqrt", "log", "log1p", "tanh", "arctan", "expit", "floor", "ceil",
    "positive",
})  # fmt: skip
_AT_CORNERS: dict[Any, Callable[[float, float], float]] = {
    "add": float.__add__,
    "subtract": float.__sub__,
    "multiply": float.__mul__,
    "divide": float.__truediv__,
    "maximum": max,
    "minimum": min,
    "less": float.__lt__,
    "less_equal": float.__le__,
    "greater": float.__gt__,
    "greater_equal": float.__ge__,
}


class Intervals:
    """The lowest and highest value of each expression on one path, NaN apart."""

    def __init__(self, assumed: dict[Node, Range]) -> None:
        self.laws: dict[Node, Law] = {}
        self._assumed = assumed
        """The supports that were relied on, over all paths."""
        self._known: dict[Node, Range] = {}

    def of(self, node: Node, depth: int = DEPTH) -> Range:
        if node not in self._known:
            low, high = map(float, self._derive(node, depth))
            least, most = (0.0, 1.0) if node.dtype.kind == "b" else ANYTHING
            self._known[node] = (max(low, least), min(high, most)) if low <= high else (least, most)
        return self._known[node]

    def _derive(self, node: Node, depth: int) -> Range:
        if node.dtype.kind not in "biuf" or 0 in node.shape:
            return ANYTHING
        if node.constant and not node.shape:
            return node.shadow, node.shadow
        if node.constant:
            return np.min(node.shadow), np.max(node.shadow)
        if node in self.laws:
            return self._support(node)
        if not depth or not node.inputs or len(node.inputs) > 3:
            return ANYTHING
        return _image(node, [self.of(source, depth - 1) for source in node.inputs])

    def _support(self, node: Node) -> Range:
        law = self.laws[node]
        if law.template is None or not type(law.template).__module__.startswith("foerster_async"):
            return ANYTHING  # nothing holds a user's distribution to the support that it claims
        low, high = limits(law.template.widest_support(node.shape, law.moving))
        low, high = float(np.min(low)), float(np.max(high))
        if (low, high) == ANYTHING:
            return -LARGEST, LARGEST
        before = self._assumed.get(node, (low, high))
        self._assumed[node] = min(low, before[0]), max(high, before[1])
        return max(low, -LARGEST), min(high, LARGEST)


def _image(node: Node, inputs: list[Range]) -> Range:
    key: Any = node.operation.key
    name = key[0] if type(key) is tuple else key
    (low, high), last = inputs[0], inputs[-1]
    squared = name == "square" or (name == "multiply" and node.inputs[0] is node.inputs[1])
    if squared or name == "absolute" or (name == "power" and last == (2, 2)):
        near, far = max(low, -high, 0.0), max(-low, high)
        return (near, far) if name == "absolute" else (near * near, far * far)
    if name in _AT_CORNERS and not (name == "divide" and last[0] <= 0 <= last[1]):
        corners = [_AT_CORNERS[name](*pair) for pair in itertools.product(*inputs)]
        return ANYTHING if any(map(math.isnan, corners)) else (min(corners), max(corners))
    if name in _INCREASING and node.operation.apply:
        return tuple(node.operation.apply(np.array([low, high])))
    if name in ("sin", "cos"):
        return -1, 1
    if name == "negative":
        return -high, -low
    if name == "power" and low >= 0:
        return 0, math.inf
    if name == "where":
        return min(inputs[1][0], last[0]), max(inputs[1][1], last[1])
    if name == "bitwise_or" and node.dtype.kind == "b":
        return max(low, last[0]), max(high, last[1])
    widened = name == "cast" and np.can_cast(node.inputs[0].dtype, node.dtype)
    of_bools = name == "any" and node.inputs[0].dtype.kind == "b"
    return (low, high) if widened or of_bools or name in ("select", "take") else ANYTHING
