"""The batched program: expressions evaluated with NumPy for many rows at once."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.expressions import Choice, Expressions, Law, Node, Rule, laws, outline
from foerster_async.compiler.interpreter import Interpreter, Site
from foerster_async.model.distributions import Distribution
from foerster_async.model.supports import Array, Shape

FEWEST_ROWS, MOST_ROWS = 256, 8192
CACHED_ELEMENTS = 2**15  # of a typical step, so that it stays in the processor's cache
LIVE_ELEMENTS = 2**22


class Program:
    """The rules of the first `len(rules)` sites. Rows where a guard holds need the generator."""

    def __init__(
        self, expressions: Expressions, rules: Sequence[Rule], guards: Sequence[Node] = ()
    ) -> None:
        self.expressions = expressions
        self.rules = rules
        self.guards = guards
        self.plan = functools.lru_cache(maxsize=16)(self._plan)
        """`plan(wanted, given)`, for frozen sets of site indices: a `Plan`, or None."""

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
        steps: list[Node | int] = []
        seen: set[Node | int] = set()
        whole = len(wanted | given) == len(self.rules)
        guards = self.guards if whole and not self.opaque_sites() else ()
        stack: list[tuple[Node | int, bool]] = [(guard, False) for guard in guards]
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
        return Plan(self, steps, given, guards)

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
        guards: Sequence[Node],
    ) -> None:
        self._rules = program.rules
        self._given = given
        self._guards = guards
        self._start: dict[int, Any] = {}
        self._steps: list[tuple[Node | int, Callable[..., Any] | None, list[int], list[int]]] = []
        live, needed = 0, {guard.index for guard in guards}
        peak = 1
        for step in reversed(steps):
            inputs = program._inputs(step, frozenset()) if isinstance(step, Node) else None
            if isinstance(step, int):
                inputs = () if step in given else outline(self._rules[step])[1]
            nodes = [node for node in inputs or () if isinstance(node, Node)]
            last = {node for node in nodes if node.index not in needed and not node.constant}
            needed.update(node.index for node in last)
            live += sum(math.prod(node.shape) for node in last)
            peak = max(peak, live)
            if isinstance(step, Node) and step.constant:
                self._start[step.index] = np.asarray(step.shadow)[..., None]
                self._start[~step.index] = np.asarray(step.shadow)
                continue
            # NumPy has a faster loop for an operand with no axes at all.
            bare = isinstance(step, Node) and step.operation.elementwise
            slots = [~n.index if bare and n.constant and not n.shape else n.index for n in nodes]
            apply = step.operation.apply if isinstance(step, Node) else None
            self._steps.append((step, apply, slots, [node.index for node in last]))
            live -= math.prod(step.shape) if isinstance(step, Node) else 0
        self._steps.reverse()
        self._peak = peak
        self.cost = sum(math.prod(step.shape) for step in steps if isinstance(step, Node))
        """The number of elementary operations in a row; a step compiled by JAX counts as one."""

    def rows(self, noise_width: int) -> int:
        """How many rows to run at once, a power of two."""
        fitting = LIVE_ELEMENTS // max(self._peak, noise_width)
        fitting = min(
            fitting, max(CACHED_ELEMENTS * len(self._steps) // max(self.cost, 1), FEWEST_ROWS)
        )
        return min(MOST_ROWS, 1 << max(fitting.bit_length() - 1, 0))

    def run(
        self, sites: Sequence[Site], interpreter: Interpreter, noise: Array
    ) -> dict[int, Array]:
        """Each site reached, rows first. `noise` is (rows, width)."""
        values = self._start.copy()
        drawn: dict[int, Array] = {}
        with np.errstate(all="ignore"):
            for step, apply, slots, finished in self._steps:
                if apply is not None:
                    values[step.index] = apply(*[values[slot] for slot in slots])  # type: ignore[union-attr]
                elif isinstance(step, int):
                    drawn[step] = self._site(sites[step], interpreter, noise, values)
                else:
                    column = drawn[step.site]  # type: ignore[index]
                    values[step.index] = np.ascontiguousarray(np.moveaxis(column, 0, -1))
                for slot in finished:
                    del values[slot]
        for guard in self._guards:
            interpreter.doubtful = interpreter.doubtful | values[guard.index]
        return drawn

    def _site(
        self, site: Site, interpreter: Interpreter, noise: Array, values: dict[int, Any]
    ) -> Array:
        if site.index in self._given:
            return interpreter.select(interpreter.given[site.name])
        rule = self._rules[site.index]
        if isinstance(rule, Node):
            rows_first = np.moveaxis(values[rule.index], -1, 0)
            value = interpreter.deterministic(site, rows_first)
        else:
            value = interpreter.sample(site, _instance(rule, site, values), site.noise_in(noise))
        shape = (len(noise), *site.shape)
        return value if np.shape(value) == shape else np.broadcast_to(value, shape)


def _instance(rule: Law | Choice, site: Site, values: dict[int, Any]) -> Distribution:
    if isinstance(rule, Choice):
        true, false = _instance(rule.true, site, values), _instance(rule.false, site, values)
        return Either(values[rule.condition.index], true, false, len(site.shape))
    assert rule.template is not None
    batch_axes = len(site.shape) - len(rule.template.event_shape)
    parameters = {}
    for key, node in rule.parameters.items():
        if not node.constant:
            missing = batch_axes - len(node.shape) + rule.template.parameters[key]
            column = np.moveaxis(values[node.index], -1, 0)
            wide = column.astype(np.float64, copy=False) if column.dtype.kind == "f" else column
            parameters[key] = wide.reshape(len(column), *[1] * missing, *node.shape)
    return rule.template.with_parameters(parameters) if parameters else rule.template


class Either(Distribution):
    """For each row of a batch, one of two distributions."""

    def __init__(
        self, condition: Array, true: Distribution, false: Distribution, axes: int
    ) -> None:
        self._condition = condition
        self._true = true
        self._false = false
        self._batch_axes = axes - len(true.event_shape)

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
        return np.where(
            self._condition.reshape(-1, *[1] * (self._batch_axes + len(extra))), true, false
        )

    def valid(self) -> Any:
        return self._either((), "valid")

    def push(self, noise: Any) -> Any:
        return self._either(self.event_shape, "push", noise)

    def log_prob(self, value: Any) -> Any:
        return self._either((), "log_prob", value)

    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        return self._either(self.noise_shape, "abduct", value, rng)
