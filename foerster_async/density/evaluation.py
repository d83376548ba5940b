"""Chooses how the joint density is evaluated: by JAX, by NumPy, or row by row.

NumPy needs no compilation, so it serves small programs. The choice never depends on the clock, so
that a seed fixes a result.
"""

import functools
import math
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from foerster_async.compiler.expressions import Node, outline
from foerster_async.compiler.interpreter import axes_in
from foerster_async.compiler.task import Task
from foerster_async.density.censoring import Censoring
from foerster_async.density.factorization import Factorization
from foerster_async.density.labels import LabelChain, find_chain
from foerster_async.density.packing import form_of_priors
from foerster_async.density.padding import padded_length, padded_unknowns
from foerster_async.density.roles import Role, Unknowns
from foerster_async.density.transforms import Transform
from foerster_async.model.distributions import LogNormal, Normal
from foerster_async.model.distributions.base import has_formula, has_mass_formula
from foerster_async.model.supports import Finite
from foerster_async.runtime.forks import jax_is_usable

if TYPE_CHECKING:
    from foerster_async.density.compiled import CompiledDensity

# Rough seconds in NumPy: for each step and each site of a batch, and each number in them.
STEP, SITE, NUMBER, SCORED_NUMBER = 1e-6, 4e-5, 5e-10, 5e-9
ROW_BY_ROW = 1e-3
USUAL_BATCHES, USUAL_ROWS = 20, 5000
WORTH_COMPILING = 0.01
"""The seconds of a usual answer in NumPy, beyond which JAX takes over."""
LONG_SERIES = 32
"""NumPy follows a series one step at a time, which beyond this length is worth avoiding."""
MANY_OBSERVATIONS = 200
"""For so many, compiling pays whatever the program."""


def evaluation_for(original: Task, terms: Factorization, unknowns: Unknowns) -> "Evaluation":
    """`terms` and `unknowns` are those of the `original` task at one observation's lengths."""

    def shared() -> Evaluation:
        axes = axes_in(terms.sites)
        lengths = {name: padded_length(axes[name].most, original.axes[name]) for name in axes}
        padded = terms
        if any(length != axes[name].most for name, length in lengths.items()):
            priors = {terms.sites[index].name: prior for index, prior in terms.priors.items()}
            padded = Factorization.of(original.resized(lengths), priors)
        alike = padded_unknowns(unknowns, padded.sites, original.axes)
        key = tuple(lengths.values()), alike.structure, form_of_priors(padded, alike)
        return Factorization.of(original).remembered(key, lambda: Evaluation(padded, alike))

    return terms.remembered(unknowns, shared)


class Evaluation:
    """For all observations whose padded `Unknowns` have one structure."""

    def __init__(self, terms: Factorization, unknowns: Unknowns) -> None:
        self._terms, self._unknowns = terms, unknowns
        self.wanted = frozenset([*unknowns.roles, *unknowns.guards]) - unknowns.inputs
        self.batched = terms.plan(self.wanted, unknowns.inputs) is not None
        self._order = self._in_order() if self.batched else []
        self._nodes = [item for item in self._order if isinstance(item, Node)]
        self._lock = threading.Lock()
        self._found: dict[str, CompiledDensity | None] = {}
        nodes = [node for node in self._nodes if node.inputs]
        numbers = sum(math.prod(node.shape) * node.members for node in nodes)
        scored = sum(role.seen.size for role in unknowns.roles.values())
        self.cost = NUMBER * numbers + SCORED_NUMBER * scored if self.batched else ROW_BY_ROW
        steps = max((node.lengths[-1] for node in self._nodes if node.carry), default=1)
        overhead = (STEP * len(nodes) + SITE * len(self.wanted)) * steps
        recentred = [i for i, r in unknowns.roles.items() if r.transform is Transform.RECENTRED]
        normal = all(type(terms.examples[index]) in (Normal, LogNormal) for index in recentred)
        self.recentres_in_jax = normal and steps * len(recentred) > LONG_SERIES
        """Whether the compiled code should also give the values of the recentred sites."""
        self._slow = USUAL_BATCHES * overhead + USUAL_ROWS * self.cost > WORTH_COMPILING

    def prefers_jax(self, observations: int) -> bool:
        worth_it = (
            self._slow
            or self._may_raise
            or observations >= MANY_OBSERVATIONS
            or bool(self._unknowns.labels)
        )
        return worth_it and self.may_compile and self.compiled is not None

    @property
    def may_compile(self) -> bool:
        """As far as can be told without JAX."""
        return self._lowerable and jax_is_usable()

    @functools.cached_property
    def _lowerable(self) -> bool:
        unknowns = self._unknowns
        roles = (role for index, role in unknowns.roles.items() if index not in unknowns.inputs)
        operations = (node.operation for node in self._nodes if node.inputs)
        return (
            self.batched
            and all(map(self._has_formula, roles))
            and all(each.name or each.in_jax for each in operations)
            and (not unknowns.labels or self.chain is not None)
        )

    def _has_formula(self, role: Role) -> bool:
        terms, index = self._terms, role.site.index
        kinds = terms.distributions(index)
        if not all(map(has_formula, kinds)):
            return False
        if role.censoring is Censoring.INTEGRATED:
            if len(kinds) > 1 or not has_mass_formula(kinds[0]):
                return False
        elif role.censoring is Censoring.SAMPLED_COUNT:
            return False
        if len(kinds) > 1 and any(isinstance(s, Finite) for s in terms.supports(index)):
            return False  # the families would each need their own codes
        moved = role.free.any() and not role.direct and index not in self._unknowns.labels
        return not moved or role.transform not in (None, Transform.NOISE)

    @functools.cached_property
    def chain(self) -> LabelChain | None:
        labels = self._unknowns.labels
        return find_chain(self._terms, self._unknowns, self._nodes) if labels else None

    @property
    def compiled(self) -> "CompiledDensity | None":
        """None if it is too long, or JAX cannot trace it."""
        with self._lock:  # several threads would each compile their own
            if "values" not in self._found:
                self._found["values"] = self._compile()
            return self._found["values"]

    @property
    def differentiable(self) -> "CompiledDensity | None":
        compiled = self.compiled if self.may_compile and not self._may_raise else None
        with self._lock:
            if "gradient" not in self._found:
                self._found["gradient"] = compiled if compiled and compiled.traces(True) else None
            return self._found["gradient"]

    @functools.cached_property
    def _jaxprs(self) -> set[Any]:
        return {node.operation.jaxpr for node in self._nodes} - {None}

    @functools.cached_property
    def _may_raise(self) -> bool:
        """Whether the user's JAX code may raise. Compiled values give NaN then; gradients raise."""
        if not self._jaxprs:
            return False
        from foerster_async.density.solver_errors import calls_back  # imports JAX

        return any(map(calls_back, self._jaxprs))

    def _compile(self) -> "CompiledDensity | None":
        # These import JAX, which takes longer than a small model's whole answer.
        from foerster_async.density.compiled import MOST_STEPS, CompiledDensity
        from foerster_async.density.solver_errors import calls_back, with_nan_for_errors

        if any(calls_back(with_nan_for_errors(jaxpr)) for jaxpr in self._jaxprs):
            return None
        unknowns = self._unknowns.without_labels()
        found = CompiledDensity(self._terms, unknowns, self._order, self.chain)
        return found if found.length <= MOST_STEPS and found.traces(False) else None

    def _in_order(self) -> list[Node | int]:
        """The sites that are needed, each after its expressions, and those in the order made.

        What a scan's states are made from comes last, since it may read any site of the step.
        """
        terms, inputs = self._terms, self._unknowns.inputs
        sites = sorted(terms.ancestors(self.wanted) & terms.computed | self.wanted | inputs)
        done: set[Node] = set()
        order: list[Node | int] = []

        def add(roots: Iterable[Node]) -> None:
            stack = [node for node in roots if node not in done]
            fresh = set(stack)
            while stack:
                found = [n for n in stack.pop().inputs if n not in done and n not in fresh]
                fresh.update(found)
                stack += found
            done.update(fresh)
            order.extend(sorted(fresh, key=lambda node: node.index))

        for index in sites:
            add(() if index in inputs else outline(terms.rules[index])[1])
            order.append(index)
        for item in order:  # which grows meanwhile
            if isinstance(item, Node) and item.carry:
                add(item.carry)
        return order
