"""The batched program: expressions evaluated with NumPy for many rows at once."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from foerster_async.compiler.expressions import (
    Choice,
    Expressions,
    Law,
    Node,
    Rule,
    laws,
    outline,
    with_nodes,
)
from foerster_async.compiler.interpreter import Interpreter, Site
from foerster_async.model.axes import Axis
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Shape
from foerster_async.runtime.forks import jax_is_usable, require_jax

if TYPE_CHECKING:
    from foerster_async.compiler.origin import Origin

FEWEST_ROWS, MOST_ROWS = 256, 8192
CACHED_ELEMENTS = 2**15  # of a typical step, so that it stays in the processor's cache
LIVE_ELEMENTS = 2**22


Check = Callable[..., Array]
"""From a step's inputs, or a site's value: where the step may not be exact."""
Observer = Callable[[Node, Array], Array]
"""Sees each step's values, and gives those to go on with."""


class Branch(NamedTuple):
    """One side of one `if`."""

    taken: Node
    reached: Node
    """Whether a row comes to the `if` at all."""
    condition: Node


class Program:
    """The rules of the first `len(rules)` sites.

    Where a guard holds, the plain generator raises. Where a check fails, or a row takes a branch
    that is `unverified`, it may well succeed. All those rows are left to it.
    """

    def __init__(
        self,
        expressions: Expressions,
        rules: Sequence[Rule],
        guards: Sequence[Node] = (),
        checks: Mapping[Node, Check] | None = None,
        branches: Sequence[Branch] = (),
    ) -> None:
        self.expressions = expressions
        self.rules = rules
        self.guards = guards
        self.checks = checks or {}
        self.branches = branches
        self.unverified: Collection[Branch] = ()
        """The branches that no plain run was found to take."""
        self.origin: Origin | None = None
        """Set on a verified program that makes whole rows."""
        self.plan = functools.lru_cache(maxsize=16)(self._plan)
        """`plan(wanted, given)`, for frozen sets of site indices: a `Plan`, or None."""

    def resized(self, axes: Mapping[Name, Axis]) -> "Program":
        """The same program with `axes` for its plates."""
        expressions = self.expressions.resized(axes)
        nodes = expressions.nodes
        branches = {b: Branch(*(nodes[node.index] for node in b)) for b in self.branches}
        program = Program(
            expressions,
            [with_nodes(rule, nodes) for rule in self.rules],
            [nodes[guard.index] for guard in self.guards],
            {nodes[node.index]: check for node, check in self.checks.items()},
            [branches[branch] for branch in self.branches],
        )
        program.unverified = [branches[branch] for branch in self.unverified]
        program.origin = self.origin and self.origin.resized(axes)
        return program

    def require_runnable(self) -> None:
        """Call before a batch, whose own errors only send its rows to the generator."""
        if not jax_is_usable() and any(node.operation.jaxpr for node in self.expressions.nodes):
            require_jax("A simulator written in JAX")

    def opaque_sites(self) -> list[int]:
        """The sites whose rule has a step that cannot run in a batch."""
        opaque: set[Node] = set()
        for node in self.expressions.nodes:
            if node.inputs and (not node.operation.apply or not opaque.isdisjoint(node.inputs)):
                opaque.add(node)
        return [
            index
            for index, rule in enumerate(self.rules)
            if not opaque.isdisjoint(outline(rule)[1])
            or any(not law.template for law in laws(rule))
        ]

    def _plan(self, wanted: frozenset[int], given: frozenset[int]) -> "Plan | None":
        """How to compute `wanted`, without evaluating the rules of `given`."""
        whole = len(wanted | given) == len(self.rules) and not self.opaque_sites()
        watched = [*self.guards, *(branch.taken for branch in self.branches)]
        return self.plan_with(wanted, given, watched if whole else ())

    def plan_with(
        self, wanted: Collection[int], given: frozenset[int], watched: Sequence[Node]
    ) -> "Plan | None":
        """A plan that also computes `watched`, which are scalars, for `Interpreter.watched`."""
        steps: list[Node | int] = []
        seen: set[Node | int] = set()
        stack: list[tuple[Node | int, bool]] = [(node, False) for node in watched]
        stack += [(index, False) for index in sorted(wanted, reverse=True)]
        while stack:
            item, ready = stack.pop()
            if ready:
                steps.append(item)
            elif item not in seen:
                seen.add(item)
                inputs = self._inputs(item, given)
                if inputs is None:
                    return None
                stack += [(item, True), *((node, False) for node in reversed(inputs))]
        return Plan(self, steps, given, watched)

    def _inputs(self, item: Node | int, given: frozenset[int]) -> Sequence[Node | int] | None:
        if isinstance(item, Node):
            if item.site is not None:
                return [item.site]
            return item.inputs if item.constant or item.operation.apply else None
        if item in given:
            return ()
        if item >= len(self.rules) or any(law.template is None for law in laws(self.rules[item])):
            return None
        return outline(self.rules[item])[1]


class Plan:
    """Steps in order, each with the values that nothing after it needs."""

    def __init__(
        self,
        program: Program,
        steps: list[Node | int],
        given: Collection[int],
        watched: Sequence[Node],
    ) -> None:
        self._program = program
        self._rules = program.rules
        self._given = given
        self._watched = watched
        self._checks = {
            node: _batched(node, program.checks[node])
            for node in steps
            if isinstance(node, Node) and node in program.checks
        }
        self._start: dict[int, Any] = {}
        self._steps: list[tuple[Node | int, Callable[..., Any] | None, list[int], list[int]]] = []
        live, needed = 0, {node.index for node in watched}
        peak = 1
        for step in reversed(steps):
            if isinstance(step, Node):
                nodes: Sequence[Node] = step.inputs
            else:
                nodes = () if step in given else outline(self._rules[step])[1]
            last = {node for node in nodes if node.index not in needed and not node.constant}
            needed.update(node.index for node in last)
            live += sum(map(_size, last))
            peak = max(peak, live)
            if isinstance(step, Node) and step.constant:
                self._start[step.index] = np.asarray(step.shadow)[..., None]
                self._start[~step.index] = np.asarray(step.shadow)
                continue
            # NumPy has a faster loop for an operand with no axes at all.
            bare = isinstance(step, Node) and step.operation.elementwise
            slots = [~n.index if bare and n.constant and not n.shape else n.index for n in nodes]
            apply = _batched(step, step.operation.apply) if isinstance(step, Node) else None
            self._steps.append((step, apply, slots, [node.index for node in last]))
            live -= _size(step) if isinstance(step, Node) else 0
        self._steps.reverse()
        self._peak = peak
        self.cost = sum(_size(step) for step in steps if isinstance(step, Node))
        """The number of elementary operations in a row; a step compiled by JAX counts as one."""

    def rows(self, noise_width: int) -> int:
        """How many rows to run at once, a power of two."""
        fitting = LIVE_ELEMENTS // max(self._peak, noise_width)
        fitting = min(
            fitting, max(CACHED_ELEMENTS * len(self._steps) // max(self.cost, 1), FEWEST_ROWS)
        )
        return min(MOST_ROWS, 1 << max(fitting.bit_length() - 1, 0))

    def run(
        self,
        sites: Sequence[Site],
        interpreter: Interpreter,
        noise: Array,
        observer: Observer | None = None,
    ) -> dict[int, Array]:
        """Each site reached, rows first. `noise` is (rows, width)."""
        values = self._start.copy()
        drawn: dict[int, Array] = {}
        checks, rows = self._checks, len(noise)
        with np.errstate(all="ignore"):
            for step, apply, slots, finished in self._steps:
                if apply is not None:
                    values[step.index] = apply(*[values[slot] for slot in slots])  # type: ignore[union-attr]
                    if observer:
                        values[step.index] = observer(step, values[step.index])  # type: ignore[union-attr,arg-type]
                elif isinstance(step, int):
                    drawn[step] = self._site(sites[step], interpreter, noise, values)
                else:
                    column = drawn[step.site]  # type: ignore[index]
                    flat = column.reshape(-1, *step.shape)
                    values[step.index] = np.ascontiguousarray(
                        flat.transpose(*range(1, flat.ndim), 0)
                    )
                if checks and isinstance(step, Node) and step in checks:
                    failed = checks[step](*[values[slot] for slot in slots or [step.index]])
                    if failed.any():
                        by_row = failed.reshape(-1, rows, max(step.trials, 1)).any((0, 2))
                        interpreter.doubtful = interpreter.doubtful | by_row
                for slot in finished:
                    del values[slot]
        seen = interpreter.watched = {node: _rows_first(node, values, 1) for node in self._watched}
        for node in (*self._program.guards, *(b.taken for b in self._program.unverified)):
            if node in seen:
                interpreter.doubtful = interpreter.doubtful | seen[node].any(1)
        return drawn

    def _site(
        self, site: Site, interpreter: Interpreter, noise: Array, values: dict[int, Any]
    ) -> Array:
        if site.index in self._given:
            return interpreter.select(interpreter.given[site.name])
        rule = self._rules[site.index]
        if isinstance(rule, Node):
            value = interpreter.deterministic(site, _rows_first(rule, values, len(site.shape)))
        else:
            value = interpreter.sample(site, _instance(rule, site, values), site.noise_in(noise))
        shape = (len(noise), *site.shape)
        return value if np.shape(value) == shape else np.broadcast_to(value, shape)


def _size(node: Node) -> int:
    return math.prod(node.shape) * max(node.trials, 1)


def _batched(node: Node, apply: Any) -> Any:
    """A node's function. Inside a `repeat`, what comes from outside is copied for each trial."""
    outer = [not source.trials and not source.constant for source in node.inputs]
    if apply is None or not node.trials or not any(outer):
        return apply

    def for_each_trial(*arrays: Array) -> Array:
        pairs = zip(arrays, outer, strict=True)
        return apply(*(np.repeat(a, node.trials, -1) if copied else a for a, copied in pairs))

    return for_each_trial


def _rows_first(node: Node, values: dict[int, Any], axes: int) -> Array:
    """A node's values with `axes` axes after the rows, ready to broadcast against its site."""
    leading = (-1, node.trials) if node.trials else (-1,)
    padding = (1,) * (axes + 1 - len(leading) - len(node.shape))
    value = np.asarray(values[node.index])  # np.moveaxis would cost more than a small batch
    return value.transpose(-1, *range(value.ndim - 1)).reshape(leading + padding + node.shape)


def _instance(rule: Law | Choice, site: Site, values: dict[int, Any]) -> Distribution:
    if isinstance(rule, Choice):
        true, false = _instance(rule.true, site, values), _instance(rule.false, site, values)
        batch_axes = len(site.shape) - len(true.event_shape)
        return Either(_rows_first(rule.condition, values, batch_axes), true, false)
    assert rule.template is not None
    batch_axes = len(site.shape) - len(rule.template.event_shape)
    parameters = {}
    for key, node in rule.parameters.items():
        if not node.constant:
            column = _rows_first(node, values, batch_axes + rule.template.parameters[key])
            parameters[key] = (
                column.astype(float, copy=False) if column.dtype.kind == "f" else column
            )
    return rule.template.with_parameters(parameters) if parameters else rule.template


class Either(Distribution):
    """For each draw of a batch, one of two distributions."""

    def __init__(self, condition: Array, true: Distribution, false: Distribution) -> None:
        self._condition = condition
        self._true = true
        self._false = false

    @property
    def event_shape(self) -> Shape:
        return self._true.event_shape

    @property
    def noise_shape(self) -> Shape:
        return self._true.noise_shape

    def _either(self, extra: Shape, method: str, *args: Any) -> Any:
        true, false = getattr(self._true, method)(*args), getattr(self._false, method)(*args)
        if true is None or false is None:
            return None
        return np.where(self._condition[(..., *[None] * len(extra))], true, false)

    def valid(self) -> Any:
        return self._either((), "valid")

    def push(self, noise: Any) -> Any:
        return self._either(self.event_shape, "push", noise)

    def log_prob(self, value: Any) -> Any:
        return self._either((), "log_prob", value)

    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        return self._either(self.noise_shape, "abduct", value, rng)
