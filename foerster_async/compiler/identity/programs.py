"""A traced program as two digests: one of its steps, and one of the constants that they use."""

import re
from collections.abc import Hashable
from typing import Any

import numpy as np

from foerster_async.compiler.expressions import Choice, Law, Node, Rule, ancestry, roots_of
from foerster_async.compiler.identity.contents import Inspector
from foerster_async.compiler.identity.description import data_digest
from foerster_async.compiler.identity.digests import SCALARS, Digest, Digester
from foerster_async.compiler.identity.record import Traced
from foerster_async.compiler.operations import Operation
from foerster_async.compiler.program import Program


def traced(program: Program, vectorized: bool, inspector: Inspector) -> Traced:
    writer = _Writer(inspector)
    roots = [*roots_of(program.rules), *program.guards]
    # In the order of discovery, so that the order of the simulator's lines does not matter.
    nodes = [node for node in ancestry(roots) or () if not node.constant]
    numbers = {node: number for number, node in enumerate(nodes)}

    def operands(inputs: Any) -> list[int | None]:
        """Each use of a constant counts, or the steps would change when two become equal."""
        for node in inputs:
            if node.constant:
                writer.constant(node)
        return [numbers.get(node) for node in inputs]

    writer.steps.add(str([writer.rule(rule) for rule in program.rules]), str(operands(roots)))
    for node in nodes:
        if node.carry:
            step = f"state of {node.plates[-1].name!a}"
        else:
            step = writer.operation(node.operation) if node.site is None else f"site {node.site}"
        writer.steps.add(f"{step} {operands(node.sources)}")
    return Traced(writer.steps.digest(), writer.constants.digest(), vectorized and writer.whole)


class _Writer:
    def __init__(self, inspector: Inspector) -> None:
        self.steps, self.constants = Digester(), Digester()
        self.whole = True
        self._inspector = inspector
        self._digests: dict[Hashable, Digest] = {}
        self._jaxprs: dict[Operation, int] = {}

    def rule(self, rule: Rule) -> Any:
        if isinstance(rule, Choice):
            return self.rule(rule.true), self.rule(rule.false)
        if not isinstance(rule, Law) or rule.template is None:
            return None
        kind, parameters = type(rule.template), list(rule.parameters)
        self.whole &= not self._inspector.owns_class(kind)
        rest = {name: item for name, item in vars(rule.template).items() if name not in parameters}
        self.steps.add(self._data(rule.key, rest))
        return kind.__name__, parameters

    def constant(self, node: Node) -> None:
        plain = type(node.shadow) in SCALARS
        self.constants.add(node.shadow if plain else self._data(node, node.shadow))

    def operation(self, operation: Operation) -> str:
        if operation.jaxpr is not None:
            if operation not in self._jaxprs:
                self._jaxprs[operation] = len(self._jaxprs)
                self._jaxpr(operation.jaxpr)
            return f"jax {self._jaxprs[operation]}"
        if operation.name is None:
            picks_output = operation.in_jax is not None
            self.whole &= picks_output
            return str(operation.key) if picks_output else "code"
        if operation.options:
            self.constants.add(self._data(operation.key, dict(operation.options)))
        return operation.name

    def _data(self, key: Hashable, value: Any) -> Digest:
        if key not in self._digests:
            self._digests[key], whole = data_digest(value, self._inspector)
            self.whole &= whole
        return self._digests[key]

    def _jaxpr(self, closed: Any) -> None:
        jaxpr = getattr(closed, "jaxpr", closed)
        numbers = {v: number for number, v in enumerate([*jaxpr.constvars, *jaxpr.invars])}

        def operands(atoms: Any) -> str:
            for atom in atoms:
                if hasattr(atom, "val"):
                    self._jax_constant(atom.val)
            return str([None if hasattr(atom, "val") else numbers[atom] for atom in atoms])

        for constant in getattr(closed, "consts", ()):
            self._jax_constant(constant)
        for equation in jaxpr.eqns:
            self.whole &= not re.search("callback|ffi", equation.primitive.name)
            self.steps.add(equation.primitive.name, operands(equation.invars))
            for name, value in sorted(equation.params.items()):
                for part in value if type(value) is tuple else [value]:
                    if hasattr(getattr(part, "jaxpr", part), "eqns"):
                        self._jaxpr(part)
                    elif not callable(part) and name != "name":
                        self.steps.add(name, re.sub(" at 0x[0-9a-f]+", "", repr(part)))
            for variable in equation.outvars:
                self.steps.add(str(variable.aval))
                numbers[variable] = len(numbers)
        self.steps.add(operands(jaxpr.outvars))

    def _jax_constant(self, value: Any) -> None:
        try:
            self.constants.add(np.asarray(value))
        except TypeError:  # a random key
            self.whole = False
