"""The batched program: expressions evaluated with NumPy for many rows at once."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from foerster_async.compiler.expressions import Expressions, Node, Rule, laws, outline, with_nodes
from foerster_async.compiler.ordering import Item, Step, in_order
from foerster_async.compiler.plan import Plan
from foerster_async.model.axes import Axis
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.forks import jax_is_usable, require_jax

if TYPE_CHECKING:
    from foerster_async.compiler.origin import Origin

Check = Callable[..., Array]
"""From a step's inputs, or a site's value: where the step may not be exact."""


class Branch(NamedTuple):
    """One side of one `if`."""

    taken: Node
    reached: Node
    """Whether a row comes to the `if` at all."""
    condition: Node


class Program:
    """The rules of the first `len(rules)` sites.

    Three kinds of row are left to the plain generator. A guard is a condition under which the
    generator would raise. A check finds where NumPy's result may differ from Python's, as when an
    integer overflows. An `unverified` branch is one that no plain run has been compared with.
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

    @property
    def runs_jax(self) -> bool:
        """Whether some step is the user's own JAX code."""
        return any(node.operation.jaxpr for node in self.expressions.nodes)

    def require_runnable(self) -> None:
        """Call before a batch, whose own errors only send its rows to the generator."""
        if not jax_is_usable() and self.runs_jax:
            require_jax("A simulator written in JAX")

    def opaque_sites(self) -> list[int]:
        """The sites whose rule has a step that cannot run in a batch."""
        nodes = self.expressions.nodes
        opaque = {node for node in nodes if node.inputs and not node.operation.apply}
        # A state may come before what it is made from, so one sweep need not reach all.
        while found := len(opaque):
            for node in nodes:
                if not opaque.isdisjoint(node.sources):
                    opaque.add(node)
            if len(opaque) == found:
                break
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
        steps = self.order(wanted, given, watched)
        return None if steps is None else Plan(self, steps, given, watched)

    def order(
        self, wanted: Collection[int], given: Collection[int] = (), watched: Sequence[Node] = ()
    ) -> list[Step] | None:
        """The steps that give the sites `wanted` and the nodes `watched`; None if one is opaque."""
        roots: list[Item] = [*sorted(wanted), *reversed(watched)]
        try:
            return in_order(roots, functools.partial(self._inputs, given))
        except _Opaque:
            return None

    def _inputs(self, given: Collection[int], item: Item) -> Sequence[Item]:
        if isinstance(item, Node):
            if item.site is not None:
                return [item.site]
            if item.constant or item.carry or item.operation.apply:
                return item.sources
        elif item in given:
            return ()
        elif item < len(self.rules) and all(law.template for law in laws(self.rules[item])):
            return outline(self.rules[item])[1]
        raise _Opaque


class _Opaque(Exception):
    """A step cannot run in a batch."""
