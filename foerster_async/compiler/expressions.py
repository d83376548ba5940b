"""Expressions over sites. In a batch each holds an array with the rows on its *last* axis.

With rows last, NumPy broadcasts a batch exactly as it broadcast the user's single row, and every
elementwise operation runs over long contiguous stretches.
"""

import copy
import hashlib
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.operations import Operation
from foerster_async.model.axes import Axes, Axis, lengths_of, with_axes
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.supports import Shape


class Node:
    """One expression.

    `shadow` is an example of its value, from the plain run that the trace follows. It gives the
    shape and the type, and answers the trace's first pass through each `if`.
    """

    __slots__ = (
        "carry",
        "constant",
        "dtype",
        "index",
        "inputs",
        "operation",
        "plates",
        "shadow",
        "shape",
        "site",
    )

    def __init__(
        self, index: int, operation: Operation, inputs: tuple["Node", ...], shadow: Any
    ) -> None:
        self.index = index
        self.operation = operation
        self.inputs = inputs
        self.shadow = shadow
        array = np.asarray(shadow)
        self.shape: Shape = array.shape
        self.dtype = array.dtype
        self.constant = False
        self.site: int | None = None
        self.plates: Axes = max([node.plates for node in inputs], key=len, default=())
        """`shape` is that of one member. In a batch, the last axis has each row's in turn."""
        self.carry: Carry | None = None
        """Set if it is a part of a scan's state, as that is at the start of each step."""

    @property
    def sources(self) -> tuple["Node", ...]:
        """What it is made from. Through a state, that may lead back to the node itself."""
        return self.carry or self.inputs

    @property
    def lengths(self) -> Shape:
        return lengths_of(self.plates)

    @property
    def members(self) -> int:
        """How many values it has in each row."""
        return math.prod(self.lengths) if self.plates else 1


class Carry(NamedTuple):
    """Where a part of a scan's state comes from: in the first step, and from the step before."""

    start: Node
    next: Node


class Expressions:
    """All the nodes of one compilation, inputs first. Equal expressions are one node."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.elements = 0
        self.rounds_coarsely = False
        """Some expression is computed in single precision."""
        self._known: dict[Hashable, Node] = {}
        self.constant(0.0)  # first, so that the zeros of `np.diag` and `np.pad` refer to it

    def add(self, operation: Operation, inputs: Iterable[Node], shadow: Any) -> Node:
        inputs = tuple(inputs)
        node = self._known.get((operation.key, inputs))
        if node is None:
            node = Node(len(self.nodes), operation, inputs, shadow)
            self._known[operation.key, inputs] = node
            self.nodes.append(node)
            self.elements += getattr(shadow, "size", 1)
            self.rounds_coarsely |= node.dtype.kind == "f" and node.dtype.itemsize < 8
        return node

    def find(self, operation: Operation, inputs: tuple[Node | None, ...]) -> Node | None:
        return self._known.get((operation.key, inputs))

    def constant(self, value: Any) -> Node:
        if isinstance(value, np.ndarray):
            value = value.copy()
        node = self.add(Operation(("constant", static_key(value))), (), value)
        node.constant = True
        return node

    def site(self, site: Site, shadow: Any) -> Node:
        node = self.add(Operation(("site", site.index)), (), shadow)
        node.site, node.plates = site.index, site.plates
        return node

    def state(self, key: Hashable, plates: Axes, shadow: Any) -> Node:
        """A part of the state of the scan `plates[-1]`. Its `carry` is set once that is traced."""
        node = self.add(Operation(("state", plates[-1].name, key)), (), shadow)
        node.plates = plates
        return node

    def where(self, condition: Node, true: Node, false: Node) -> Node:
        if true is false:
            return true
        shadow = np.where(condition.shadow, true.shadow, false.shadow)[()]
        return self.add(Operation("where", np.where, True), (condition, true, false), shadow)

    def resized(self, axes: Mapping[Name, Axis]) -> "Expressions":
        """A copy with `axes` for its plates. Nodes keep their indices."""
        resized = copy.copy(self)
        resized.nodes = nodes = [copy.copy(node) if node.plates else node for node in self.nodes]
        for node in nodes:
            if node.plates:
                node.plates = with_axes(node.plates, axes)
                node.inputs = tuple(nodes[source.index] for source in node.inputs)
                node.carry = node.carry and Carry(*(nodes[source.index] for source in node.carry))
        resized._known = {(node.operation.key, node.inputs): node for node in nodes}
        return resized


@dataclass(frozen=True, eq=False)
class Law:
    """A site's distribution as a function of expressions.

    `template` is an example of it, into which a batch puts the values of `parameters`. Without one
    it cannot run in a batch, and `parameters` only lists what it reads. Laws with equal keys differ
    only in their parameters.
    """

    key: Hashable
    template: Distribution | None
    parameters: Mapping[str, Node]

    @property
    def moving(self) -> list[str]:
        """The names of the parameters that are not constants."""
        return [name for name, node in self.parameters.items() if not node.constant]


@dataclass(frozen=True, eq=False)
class Choice:
    """A site that has one of two kinds of distribution."""

    condition: Node
    true: "Law | Choice"
    false: "Law | Choice"


Rule = Node | Law | Choice
"""What makes a site: an expression for a deterministic one, else its distribution."""


def given_law(index: int, template: Distribution | None) -> Law:
    """The rule of the `given` site with this index, which no other site shares."""
    return Law(("given", index), template, {})


def laws(rule: Rule) -> Iterator[Law]:
    if isinstance(rule, Choice):
        yield from laws(rule.true)
        yield from laws(rule.false)
    elif isinstance(rule, Law):
        yield rule


def with_nodes(rule: Any, nodes: Sequence[Node]) -> Any:
    """The same rule, made of those of `nodes` that have the indices of its own."""
    if isinstance(rule, Node):
        return nodes[rule.index]
    if isinstance(rule, Choice):
        return Choice(*(with_nodes(part, nodes) for part in vars(rule).values()))
    return Law(rule.key, rule.template, {k: nodes[n.index] for k, n in rule.parameters.items()})


def outline(rule: Rule) -> tuple[Hashable, list[Node]]:
    """A rule's form, and the expressions that fill it."""
    if isinstance(rule, Node):
        return "value", [rule]
    if isinstance(rule, Law):
        return (rule.key, tuple(rule.parameters)), list(rule.parameters.values())
    (true, true_nodes), (false, false_nodes) = outline(rule.true), outline(rule.false)
    return (true, false), [rule.condition, *true_nodes, *false_nodes]


def roots_of(rules: Iterable[Rule]) -> list[Node]:
    """The expressions that these rules read directly, in order."""
    return [node for rule in rules for node in outline(rule)[1]]


def ancestry(roots: Iterable[Node], limit: float = float("inf")) -> list[Node] | None:
    """The nodes that `roots` are made of, in order of discovery; None if over `limit`."""
    found = dict.fromkeys(roots)
    stack = list(found)
    while stack:
        for node in stack.pop().sources:
            if node not in found:
                found[node] = None
                stack.append(node)
        if len(found) > limit:
            return None
    return list(found)


def static_key(value: Any) -> Any:
    """Equal only for values that behave alike: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return value.dtype.str, value.shape, hashlib.sha1(value.tobytes()).digest()
    if isinstance(value, np.ndarray):
        return value.shape, static_key(list(value.flat))
    if isinstance(value, list | tuple):
        return tuple(map(static_key, value))
    if isinstance(value, dict):
        return tuple((key, static_key(item)) for key, item in value.items())
    if isinstance(value, float | slice):
        return type(value), repr(value)
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), value
