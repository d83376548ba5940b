"""Where a batch and the plain generator part ways.

Python's numbers raise where NumPy's give infinity or NaN, so each step that can raise gets a guard.
Python's integers never overflow, so each step that can gets a check, which leaves the row to the
generator without saying that it fails.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.expressions import Expressions, Law, Node
from foerster_async.compiler.operations import Operation
from foerster_async.compiler.program import Branch, Check
from foerster_async.compiler.tracing.branches import Decision
from foerster_async.compiler.tracing.intervals import LARGEST, Intervals, Range
from foerster_async.model.axes import Axes, encloses
from foerster_async.model.distributions.univariate import Univariate

LARGEST_INTEGER, LARGEST_EXACT = 2.0**62, 2.0**53
_NEVER_RAISE = frozenset({
    np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute, np.less,
    np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal, np.bitwise_and,
    np.bitwise_or, np.bitwise_xor, np.invert,
})  # fmt: skip
# How many of the first operands give a result that is not finite if they are not.
_PROPAGATING: dict[Any, int] = {
    **dict.fromkeys([np.add, np.subtract, np.multiply], 2),
    **dict.fromkeys([np.negative, np.absolute, np.divide, np.sqrt, np.log, np.sin, np.cos], 1),
}


@dataclass
class Checks:
    """What all the paths of one trace leave for `Program.checks`."""

    steps: dict[Node, Check] = field(default_factory=dict)
    supports: dict[Node, Range] = field(default_factory=dict)

    def of_all_nodes(self) -> dict[Node, Check]:
        """An intervention can put a site outside the support that made a guard needless."""
        return self.steps | {
            node: lambda value, low=low, high=high: (value < low) | (value > high)
            for node, (low, high) in self.supports.items()
        }


class Guards:
    """The guards of one path. Those between two branches are merged into one."""

    def __init__(self, expressions: Expressions, decisions: list[Decision], checks: Checks) -> None:
        self.found: list[Node] = []
        self.plates: Axes = ()
        """Those that the path is now in."""
        self.intervals = Intervals(checks.supports)
        self.expressions = expressions
        self._decisions = decisions
        self._checks = checks.steps
        self._conditions: list[Node] = []
        self._suspects: set[Node] = set()
        """The row raises if one of these is not finite."""
        self._carriers: dict[Node, Sequence[Node]] = {}
        """Suspects, and the values that cannot be finite unless certain inputs are."""

    def raises_if(self, condition: Node) -> None:
        if self.intervals.of(condition)[1]:
            self._conditions.append(condition)

    def raises_unless_finite(self, node: Node) -> None:
        self._suspects.add(node)
        self._carriers.setdefault(node, ())

    def python_step(self, python: Callable[..., Any], ufunc: Any, node: Node) -> None:
        """`node` is what `python` makes of Python's own numbers, and `ufunc` of a batch."""
        inputs, whole = node.inputs, node.dtype.kind == "i"
        if self._carriers and (count := _propagating(ufunc, inputs)):
            carried = [source for source in inputs[:count] if source in self._carriers]
            if carried:
                self._carriers[node] = carried
        if whole and ufunc in (np.add, np.subtract, np.multiply, np.power):
            if max(map(abs, self.intervals.of(node))) >= LARGEST_INTEGER:
                self._checks[node] = lambda a, b: abs(ufunc(a, b, dtype=float)) >= LARGEST_INTEGER
        elif ufunc not in _NEVER_RAISE and node.dtype.kind != "b" and self._may_raise(python, node):
            if whole:
                zero = self.expressions.constant(0)
                self.raises_if(apply(self.expressions, np.equal, inputs[1], zero))
            else:
                self.raises_unless_finite(node)
        if ufunc in (np.remainder, np.floor_divide) and not whole:
            self._checks[node] = lambda a, _: _too_large(a)  # 3**k is traced as a float

    def made_whole(self, node: Node) -> None:
        """`node` is a float turned into an integer."""
        self._checks[node] = _too_large
        if node.inputs[0].site is None:
            self.raises_unless_finite(node.inputs[0])

    def rounded(self, node: Node, digits: int) -> None:
        """Python rounds the exact decimal, and NumPy a product that may itself round to a tie."""
        self._checks[node] = lambda value: abs(value * 10.0**digits % 1 - 0.5) < 1e-6

    def chosen(self, node: Node) -> None:
        """Python's `max` and `min` pass over a NaN that does not come first."""
        self._checks[node] = lambda _, second: np.isnan(second)

    def sampled(self, node: Node, law: Law) -> None:
        """A parameter that the distribution refuses unless it is finite needs no guard."""
        self.intervals.laws[node] = law
        if self._carriers and isinstance(law.template, Univariate):
            for key, parameter in law.parameters.items():
                if parameter in self._carriers and _must_be_finite(law.template, key):
                    self._cover(parameter)

    def move_to(self, plates: Axes) -> None:
        """The path enters or leaves a plate."""
        self.close_segment()
        self.plates = plates

    def close_segment(self) -> None:
        """Call before each decision, and at the end of the path."""
        add = functools.partial(apply, self.expressions)
        # One test of the end of a chain stands for all of it, so a long loop needs few.
        ends = []
        for node in reversed(list(self._carriers)):
            if covered := self._cover(node):
                ends.append(covered[0] if len(covered) == 1 else node)
        totals = merge(self.expressions, np.add, reversed(ends))
        self._conditions += [add(np.logical_not, add(np.isfinite, total)) for total in totals]
        for condition in merge(self.expressions, np.logical_or, self._conditions):
            taken = path_condition(self.expressions, self._decisions, self.plates)
            self.found.append(both(self.expressions, taken, condition))
        self._conditions = []

    def _cover(self, root: Node) -> list[Node]:
        """Forget the suspects that `root` carries, and list them."""
        covered, stack = [], [root]
        while stack:
            node = stack.pop()
            stack += self._carriers.pop(node, ())
            if node in self._suspects:
                self._suspects.remove(node)
                covered.append(node)
        return covered

    def _may_raise(self, python: Callable[..., Any], node: Node) -> bool:
        """Apart from poles, each function's domain is an interval, so trying the ends is enough."""
        intervals = [self.intervals.of(source) for source in node.inputs]
        name, last = node.operation.key, node.inputs[-1]
        if name in ("divide", "floor_divide", "remainder"):
            return intervals[1][0] <= 0 <= intervals[1][1]
        fractional = name in ("power", "float_power") and not last.constant
        if intervals[0][0] < 0 and (fractional or name in ("gamma", "gammaln")):
            return True
        points = [
            {low, high, max(low, -LARGEST), min(high, LARGEST), min(max(low, 0.0), high)}
            for low, high in intervals
        ]
        try:
            return any(type(python(*at)) is complex for at in itertools.product(*points))
        except (ArithmeticError, ValueError):
            return True


def apply(expressions: Expressions, ufunc: np.ufunc, *inputs: Node) -> Node:
    shadow = ufunc(*(node.shadow for node in inputs))
    return expressions.add(Operation(ufunc.__name__, ufunc, True), inputs, shadow)


def both(expressions: Expressions, first: Node, second: Node) -> Node:
    """`first and second`, where a constant is always True."""
    if first.constant or second.constant:
        return second if first.constant else first
    return apply(expressions, np.logical_and, first, second)


def merge(expressions: Expressions, ufunc: np.ufunc, nodes: Iterable[Node]) -> list[Node]:
    """`nodes` reduced to one for each plate, since those of different plates cannot be mixed."""
    merged: dict[Axes, Node] = {}
    for node in dict.fromkeys(nodes):
        earlier = merged.get(node.plates)
        merged[node.plates] = apply(expressions, ufunc, earlier, node) if earlier else node
    return list(merged.values())


def path_condition(expressions: Expressions, decisions: Sequence[Decision], plates: Axes) -> Node:
    """Whether a member of `plates` makes these decisions. Those of other plates do not reach it."""
    taken = expressions.constant(True)
    for condition, answer, *_ in decisions:
        if encloses(condition.plates, plates):
            side = condition if answer else apply(expressions, np.logical_not, condition)
            taken = both(expressions, taken, side)
    return taken


def branches_of(
    expressions: Expressions, decisions: Sequence[Decision], first: int
) -> list[Branch]:
    """The sides that a path takes at its decisions, from number `first` on."""
    return [
        Branch(
            path_condition(expressions, decisions[: step + 1], last.plates),
            path_condition(expressions, decisions[:step], last.plates),
            last.condition,
        )
        for step, last in enumerate(decisions[first:], first)
    ]


def _propagating(ufunc: Any, inputs: Sequence[Node]) -> int:
    if ufunc is np.power and inputs[1].constant:
        return int(inputs[1].shadow > 0)
    return _PROPAGATING.get(ufunc, 0)


def _too_large(values: Any) -> Any:
    return (abs(values) > LARGEST_EXACT) & np.isfinite(values)


def _must_be_finite(template: Univariate, key: str) -> bool:
    changed = (template.with_parameters({key: bad}) for bad in (math.nan, math.inf, -math.inf))
    return bool(np.all(template.valid())) and not any(np.any(d.valid()) for d in changed)
