"""Turns what one run does with its stand-ins into expressions."""

import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.bytecode import UserCode
from foerster_async.compiler.expressions import Expressions, Node, Operation
from foerster_async.compiler.tracing import cells, indexing, numpy_rules
from foerster_async.compiler.tracing.branches import MAX_PATHS, Decision, possible_values
from foerster_async.compiler.tracing.escape import Escape, MeetsJax
from foerster_async.compiler.tracing.proxy import Proxy, leaves, map_leaves

MAX_NODES = 400_000
MAX_ELEMENTS = 50_000_000
TOO_MANY_BRANCHES = (
    f"Branches on sampled values make more than {MAX_PATHS} paths.",
    "Use np.where, np.maximum or an array index, or move the branching into call().",
)


class Recorder:
    """The state of one run. `forced` answers its first decisions; the shadows answer the rest."""

    def __init__(
        self,
        expressions: Expressions,
        user_code: UserCode,
        forced: Sequence[bool],
    ) -> None:
        self.expressions = expressions
        self.domains: dict[Node, Sequence[Any]] = {}
        self.decisions: list[Decision] = []
        self.guards: list[Node] = []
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

    def wrap(self, node: Node) -> Any:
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
            return node.shadow
        if self.plain_bools and type(node.shadow) is bool:
            return self.decide(node)
        return Proxy(self, node, None, node.dtype)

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
        if type(value) is Proxy and value.node is None:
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
            return read_only(node.shadow)
        values = None if node.shape else possible_values(node, self.domains)
        if values is None:
            raise Escape(f"{user} needs the value of a site.")
        return self.choose(node, values)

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
            step = len(self.decisions)
            answer = self._forced[step] if step < len(self._forced) else bool(condition.shadow)
            where = self._user_code.line_of(sys._getframe())
            self.decisions.append(Decision(condition, answer, self.position, where))
            self._settled[condition] = (
                answer if type(condition.shadow) is bool else np.bool_(answer)
            )
        return bool(self._settled[condition])

    def guard(self, condition: Node | None = None) -> None:
        """Leave rows on this path where `condition` holds to the plain generator."""
        yes, no = self.expressions.constant(True), self.expressions.constant(False)
        guard = condition or yes
        for decision in reversed(self.decisions):
            sides = (guard, no) if decision.answer else (no, guard)
            guard = self.expressions.where(decision.condition, *sides)
        self.guards.append(guard)

    def cast(self, value: Any, kind: type) -> Any:
        return self.wrap(cells.cast(self.expressions, self.node(value), kind))

    def record(self, operation: Operation, inputs: Sequence[Node], shadow: Any) -> Any:
        if all(node.constant for node in inputs):
            return self.wrap(self.expressions.constant(shadow))
        if np.asarray(shadow).dtype.kind not in "biuf":
            raise Escape("A value is not a real number.")
        return self.wrap(self.expressions.add(operation, inputs, shadow))

    def operator(self, python: Callable[..., Any], ufunc: np.ufunc, operands: Sequence[Any]) -> Any:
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
        """Record a ufunc. `python` is the operator that the user wrote, whose types rule."""
        inputs = [self.node(operand) for operand in operands]
        if function is np.power and inputs[1].dtype.kind != "f" and not inputs[1].constant:
            inputs[1] = cells.cast(self.expressions, inputs[1], float)  # 2**k outgrows int64
        shadows = [node.shadow for node in inputs]
        try:
            shadow = (python or function)(*shadows)
        except ArithmeticError:  # on a forced path, the shadows need not suit the branch
            shadow = function(*shadows).item()
        if type(shadow) is complex:
            shadow = float("nan")
        kind = np.asarray(shadow).dtype
        if kind.kind in "if" and not any(
            node.dtype == kind for node in inputs if not node.constant
        ):
            # Python adds bools as integers, and raises integers to negative powers as floats.
            inputs = [
                cells.cast(self.expressions, node, kind.type) if node.dtype.kind in "bi" else node
                for node in inputs
            ]
        key = getattr(function, "__name__", function)
        return self.record(Operation(key, function, True), inputs, shadow)

    def numpy(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (out := kwargs.get("out")) is not None:
            target = out[0] if type(out) is tuple else out
            if type(target) is not Proxy:
                raise Escape("A plain array is changed in place.", "Write a = a + x, not a += x.")
            target[...] = self.numpy(
                function, args, {k: v for k, v in kwargs.items() if k != "out"}
            )
            return target
        return numpy_rules.record(self, function, list(args), kwargs)

    def read(self, proxy: Proxy, key: Any) -> Any:
        return indexing.read(self, proxy, key)

    def write(self, proxy: Proxy, key: Any, value: Any) -> None:
        indexing.write(self, proxy, key, value)


def read_only(value: Any) -> Any:
    """Code outside the trace must not write into a shadow: the write would go unrecorded."""
    if type(value) is np.ndarray:
        value = value.view()
        value.flags.writeable = False
    return value
