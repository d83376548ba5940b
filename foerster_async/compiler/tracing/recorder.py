"""Turns what one run does with its stand-ins into expressions."""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.bytecode import UserCode
from foerster_async.compiler.expressions import Expressions, Node
from foerster_async.compiler.operations import Operation
from foerster_async.compiler.tracing import cells, indexing, numpy_rules
from foerster_async.compiler.tracing.branches import MAX_PATHS, Decision, possible_values
from foerster_async.compiler.tracing.escape import Escape, MeetsJax, UsesLabels
from foerster_async.compiler.tracing.guards import Checks, Guards, apply
from foerster_async.compiler.tracing.proxy import Proxy, is_builtin, typed
from foerster_async.model.nests import leaves, map_leaves

MAX_NODES = 400_000
MAX_ELEMENTS = 50_000_000
TOO_MANY_BRANCHES = (
    f"Branches on sampled values make more than {MAX_PATHS} paths.",
    "Use np.where, np.maximum or an array index, or move the branching into call().",
)
_NEED_A_REGULAR_MATRIX = (np.linalg.cholesky, np.linalg.inv, np.linalg.solve)


class Recorder:
    """The state of one run. `forced` answers its first decisions; the shadows answer the rest."""

    def __init__(
        self,
        expressions: Expressions,
        user_code: UserCode,
        forced: Sequence[bool],
        checks: Checks,
    ) -> None:
        self.expressions = expressions
        self.domains: dict[Node, Sequence[Any]] = {}
        self.decisions: list[Decision] = []
        self.guards = Guards(expressions, self.decisions, checks)
        self.position = 0
        self.may_fork = True
        self.plain_bools = False
        """Decide each bool at once, for code that asks `flag is True`."""
        self.closed = False
        self._user_code = user_code
        self._forced = forced
        self._settled: dict[Node, Any] = {}

    def owns(self, value: Any) -> bool:
        return type(value) is Proxy

    def wrap(self, node: Node, builtin: bool = False) -> Any:
        """What the simulator sees of an expression."""
        if len(self.expressions.nodes) > MAX_NODES or self.expressions.elements > MAX_ELEMENTS:
            raise Escape(
                f"The trace is past its limits of {MAX_NODES:,} operations and {MAX_ELEMENTS:,} "
                "numbers.",
                "Write the long loop with jax.lax.scan, or move it into call().",
            )
        if node.shape:
            return Proxy(self, None, cells.cells_of(node), node.dtype)
        if node.constant:
            return typed(node.shadow, builtin)
        if self.plain_bools and builtin and node.dtype.kind == "b":
            return self.decide(node)
        return Proxy(self, node, None, node.dtype, builtin)

    def as_builtin(self, value: Any) -> Any:
        """A number that NumPy computed, where the plain run has one of Python's."""
        return self.wrap(self.node(value), True)

    def view(self, held: Any, dtype: Any) -> Any:
        """The stand-in for cells, sharing them."""
        if np.ndim(held):
            return Proxy(self, None, held, dtype)
        return self.wrap(cells.gather(self.expressions, held, dtype))

    def lift(self, value: Any) -> Any:
        """A plain array as one that stand-ins can index and be written into."""
        if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biuf":
            return self.wrap(self.expressions.constant(value))
        return value

    def node(self, value: Any) -> Node:
        """The expression for a stand-in, a number, an array, or nested lists of those."""
        if _holds_labels(value):
            raise UsesLabels
        if type(value) is Proxy:
            if value.node is None:
                return cells.gather(self.expressions, value.cells, value.dtype)
            if value.node in self._settled:
                return self.expressions.constant(self._settled[value.node])
            return value.node
        if isinstance(value, list | tuple) and any(map(self.owns, leaves(value))):
            return cells.gather(self.expressions, *self.cells(value))
        return self.expressions.constant(
            value if isinstance(value, numbers.Real | np.generic | str) else np.asarray(value)[()]
        )

    def cells(self, value: Any) -> tuple[Any, np.dtype[Any]]:
        """The cells and the type of anything that `node` takes."""
        if type(value) is Proxy and value.node is None and not _holds_labels(value):
            return value.cells, value.dtype
        if isinstance(value, list | tuple) and any(map(self.owns, leaves(value))):
            parts, dtypes = zip(*map(self.cells, value), strict=True)
            return np.array(parts), np.result_type(*set(dtypes))
        node = self.node(value)
        if node.dtype.kind not in "biuf":
            raise Escape("An array holds something other than real numbers.")
        return cells.cells_of(node), node.dtype

    def is_constant(self, value: Any) -> bool:
        return all(self.node(leaf).constant for leaf in leaves(value) if type(leaf) is Proxy)

    def plain(self, value: Any, user: str = "This argument") -> Any:
        """`value` with each stand-in inside it made concrete."""
        return map_leaves(lambda v: self.concrete(v, user) if type(v) is Proxy else v, value)

    def concrete(self, proxy: Proxy, user: str) -> Any:
        """A stand-in's value: forks if it has only a few, else escapes."""
        node = self.node(proxy)
        if node.constant or self.closed:  # a stand-in can outlive its trace in the user's own list
            return read_only(typed(node.shadow, proxy.builtin))
        values = None if node.shape else possible_values(node, self.domains)
        if values is None:
            raise Escape(f"{user} needs the value of a site.")
        return typed(self.choose(node, values), proxy.builtin)

    def choose(self, node: Node, values: Sequence[Any]) -> Any:
        chosen = values[-1]
        for value in values[:-1]:
            label = np.empty((), object if node.dtype.kind in "OU" else node.dtype)
            label[()] = value
            inputs = node, self.expressions.constant(label)
            equal = Operation("equal", np.equal, True)
            if self.decide(self.expressions.add(equal, inputs, bool(node.shadow == label))):
                chosen = value
                break
        if node.dtype.kind not in "OU":
            kind = type(node.shadow)
            chosen = node.dtype.type(chosen) if kind is np.ndarray else kind(chosen)
        self._settled[node] = chosen
        return chosen

    def truth(self, proxy: Proxy) -> bool:
        node = self.node(proxy)
        if node.constant or self.closed:
            return bool(node.shadow)
        if node.shape:
            return bool(np.reshape(proxy, ()))
        if node.dtype.kind != "b":
            node = cells.cast(self.expressions, node, bool)
        return self.decide(node)

    def decide(self, condition: Node) -> bool:
        if condition not in self._settled:
            if not self.may_fork or len(self.decisions) >= MAX_PATHS:
                raise Escape(*TOO_MANY_BRANCHES)
            self.guards.close_segment()
            step = len(self.decisions)
            answer = self._forced[step] if step < len(self._forced) else bool(condition.shadow)
            where = self._user_code.line_of(sys._getframe())
            self.decisions.append(
                Decision(condition, answer, self.position, where, self.guards.plates)
            )
            self._settled[condition] = (
                answer if type(condition.shadow) is bool else np.bool_(answer)
            )
        return bool(self._settled[condition])

    def guard(self, condition: Node | None = None) -> None:
        """The plain generator raises on this path where `condition` holds."""
        self.guards.raises_if(condition or self.expressions.constant(True))

    def cast(self, value: Any, kind: type) -> Any:
        source = self.node(value)
        if source.constant and not source.shape:
            return kind(source.shadow)
        node = cells.cast(self.expressions, source, kind)
        if source.dtype.kind == "f" and node.dtype.kind in "iu" and not node.shape:
            self.guards.made_whole(node)
        return self.wrap(node, kind in (bool, int, float))

    def round(self, value: Proxy, digits: int | None) -> Any:
        rounded = np.round(value, digits or 0)
        if digits is None:
            return self.cast(rounded, int)
        if not value.builtin:
            return rounded
        if self.is_constant(value):
            return round(self.plain(value), digits)
        self.guards.rounded(self.node(rounded), self.plain(digits))
        return self.as_builtin(rounded)

    def math(self, function: Callable[..., Any], ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
        return self.elementwise(ufunc, [self.cast(value, float) for value in operands], function)

    def extreme(self, ufunc: np.ufunc, first: Any, second: Any) -> Any:
        """Python's `max` or `min`, which gives back one of the two as it is."""
        node = self.node(self.elementwise(ufunc, (first, second)))
        if node.inputs and node.dtype.kind == "f" and not is_builtin(second):
            self.guards.chosen(node)
        return self.wrap(node, is_builtin(first) or is_builtin(second))

    def record(
        self, operation: Operation, inputs: Sequence[Node], shadow: Any, builtin: bool = False
    ) -> Any:
        if all(node.constant for node in inputs):
            return self.wrap(self.expressions.constant(shadow), builtin)
        if np.asarray(shadow).dtype.kind not in "biuf":
            raise Escape("A value is not a real number.")
        return self.wrap(self.expressions.add(operation, inputs, shadow), builtin)

    def operator(self, python: Callable[..., Any], ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
        if any(map(_holds_labels, operands)):  # Python would take NotImplemented for "not equal"
            raise UsesLabels
        if ufunc is np.matmul:
            return self.numpy(ufunc, operands, {})
        for operand in operands:
            if isinstance(operand, list | tuple):
                if not any(type(other) is Proxy and other.shape for other in operands):
                    return python(*self.plain(list(operands), "Repeating a list"))
            elif not isinstance(operand, Proxy | float | int):
                if type(operand).__module__.startswith("jax"):
                    raise MeetsJax
                if not isinstance(operand, numbers.Real) and not hasattr(operand, "__array__"):
                    return NotImplemented
        return self.elementwise(ufunc, operands, python)

    def elementwise(
        self, function: Any, operands: Sequence[Any], python: Callable[..., Any] | None = None
    ) -> Any:
        """Record a ufunc. `python` is what the user wrote in its place, whose types rule."""
        inputs = [self.node(operand) for operand in operands]
        flags = [is_builtin(operand) for operand in operands]
        builtin = python is not None and all(flags)
        if function is np.power and inputs[1].dtype.kind != "f" and not inputs[1].constant:
            if not builtin and inputs[0].dtype.kind != "f":  # NumPy refuses a negative power
                negative = apply(self.expressions, np.less, inputs[1], self.node(0))
                self.guard(self.node(np.any(self.wrap(negative))) if negative.shape else negative)
            inputs[1] = cells.cast(self.expressions, inputs[1], float)  # 2**k outgrows int64
        shadows = [typed(node.shadow, flag) for node, flag in zip(inputs, flags, strict=True)]
        try:
            shadow = (python or function)(*shadows)
            if type(shadow) is complex:
                raise ValueError
        except (ArithmeticError, ValueError):  # a forced path need not suit the shadows
            shadow = function(*shadows).item()
            if all(node.constant for node in inputs):
                self.guard()
        kind = np.asarray(shadow).dtype
        if kind.kind in "if" and not any(
            node.dtype == kind for node in inputs if not node.constant
        ):
            # Python adds bools as integers, and raises integers to negative powers as floats.
            inputs = [
                cells.cast(self.expressions, node, kind.type) if node.dtype.kind in "bi" else node
                for node in inputs
            ]
        operation = Operation(getattr(function, "__name__", function), function, True)
        value = self.record(operation, inputs, shadow, builtin)
        if python and builtin and type(value) is Proxy and value.node:
            self.guards.python_step(python, function, value.node)
        return value

    def numpy(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (out := kwargs.get("out")) is not None:
            target = out[0] if type(out) is tuple else out
            if type(target) is not Proxy:
                raise Escape("A plain array is changed in place.", "Write a = a + x, not a += x.")
            target[...] = self.numpy(
                function, args, {k: v for k, v in kwargs.items() if k != "out"}
            )
            return target
        value = numpy_rules.record(self, function, list(args), kwargs)
        if function in _NEED_A_REGULAR_MATRIX and not self.is_constant(value):
            # A guard has the step run, and raise, even if nothing uses its result.
            self.guard(self.node(np.any(np.isnan(value))))
        return value

    def read(self, proxy: Proxy, key: Any) -> Any:
        return indexing.read(self, proxy, key)

    def write(self, proxy: Proxy, key: Any, value: Any) -> None:
        indexing.write(self, proxy, key, value)


def _holds_labels(value: Any) -> bool:
    """An array of labels has a stand-in only so that a simulator can draw it and leave it alone."""
    return type(value) is Proxy and value.dtype.kind in "OU"


def read_only(value: Any) -> Any:
    """Code outside the trace must not write into a shadow: the write would go unrecorded."""
    if type(value) is np.ndarray:
        value = value.view()
        value.flags.writeable = False
    return value
