"""Finds whether unknown labels can be summed out: where they are independent, or form chains.

Labels are coloured so that no term of the density reads two of one colour. Setting all labels of a
colour alike, for each value in turn, then gives every entry of every term's table in a few runs.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from foerster_async.compiler.expressions import Node, outline
from foerster_async.density.factorization import Factorization, parameter_axes
from foerster_async.density.roles import Role, Unknowns
from foerster_async.density.substitutes import is_flip_by_logits
from foerster_async.density.transforms import Transform
from foerster_async.model.distributions import Categorical
from foerster_async.model.distributions.composite import limit_parameters
from foerster_async.model.supports import Array, Shape

MOST_SETTINGS, MOST_ENTRIES = 4096, 2**22
"""Limits on the joint settings of the colours, and on the entries in the tables of one row."""
_LOOKED_UP: Mapping[str | None, slice] = {
    "assemble": slice(None),
    "select": slice(None),
    "take": slice(1),
    "where": slice(1, None),
}
"""The inputs from which these operations take their elements."""
_REDUCTIONS = frozenset({"all", "any", "logsumexp", "max", "mean", "min", "prod", "sum"})


class _Entangled(Exception):
    """Some number depends on more than two labels, or they form no chain."""


@dataclass(frozen=True)
class LabelChain:
    """All unknown labels in one sequence, in which a term reads at most two neighbours."""

    sizes: Array
    """How many values the label at each place has."""
    linked: bool
    """Whether any term reads two."""
    all_links_possible: bool
    """Whether any value of a label is known to be able to follow any value of the one before."""
    places: Mapping[int, Array]
    """For each site of labels, each element's place, or -1 if it is not unknown."""
    terms: Mapping[int, Array]
    """For each site whose term reads labels, each event's later one, or -1."""

    @property
    def colours(self) -> int:
        return 2 if self.linked else 1


def find_chain(
    terms: Factorization, unknowns: Unknowns, nodes: Sequence[Node]
) -> LabelChain | None:
    """`nodes` are those that the density needs, inputs first."""
    numbers, sizes = {}, list[int]()
    for index in sorted(unknowns.labels):
        free, support = unknowns.roles[index].free, terms.labels(index)
        assert support
        numbers[index] = np.where(free, len(sizes) + free.cumsum().reshape(free.shape) - 1, -1)
        sizes += [len(support.values)] * int(free.sum())
    try:
        reads = _read_by_nodes(terms, nodes, numbers)
        read = _read_by_terms(terms, unknowns, reads, numbers)
        pairs = np.concatenate([both.reshape(-1, 2) for both in read.values()])
        links = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0)
        order = _along_links(len(sizes), links.tolist())
    except _Entangled:
        return None
    settings = max(sizes) ** (2 if len(links) else 1)
    if settings > MOST_SETTINGS or settings * len(pairs) > MOST_ENTRIES:
        return None
    place = np.append(np.argsort(order), -1)
    linking = (index for index, both in read.items() if (both[..., 0] != both[..., 1]).any())
    return LabelChain(
        np.array(sizes)[order],
        bool(len(links)),
        all(index in numbers and _is_never_zero(terms, index, reads) for index in linking),
        {index: place[own] for index, own in numbers.items()},
        {index: place[both].max(-1) for index, both in read.items()},
    )


def _is_never_zero(terms: Factorization, index: int, reads: Mapping[Node, Array]) -> bool:
    """Whether a site's chances are a sigmoid, or are looked up in tables without a zero."""
    law = terms.law(index)
    assert law
    if is_flip_by_logits(law.template):
        return True
    highest = np.inf if isinstance(law.template, Categorical) else 1
    stack, seen = list(law.parameters.values()), set[Node]()
    while stack:
        node = stack.pop()
        if not np.all((node.shadow > 0) & (node.shadow < highest)):
            return False
        if node in reads and node not in seen:
            if not node.carry and node.operation.name not in _LOOKED_UP:
                return False
            seen.add(node)
            stack += node.carry or node.inputs[_LOOKED_UP[node.operation.name]]
    return True


def _read_by_nodes(
    terms: Factorization, nodes: Sequence[Node], numbers: Mapping[int, Array]
) -> dict[Node, Array]:
    """For each element, along a last axis, the first and the last label that it reads.

    Before that is one axis for the members of all its plates. A scan's state reads what its next
    value read a step before, so with states this takes several passes.
    """
    reads: dict[Node, Array] = {}
    states = [node for node in nodes if node.carry]
    for _ in range(len(states) + 2):
        for node in nodes:
            rule = None if node.site is None else terms.rules[node.site]
            if node.site is not None and node.site in numbers:
                own = numbers[node.site].reshape(node.members, *node.shape)
                reads[node] = np.stack([np.moveaxis(own, 0, -1)] * 2, -1)
            elif isinstance(rule, Node) and rule in reads:
                reads[node] = _for_members(reads, rule, node.members)
            elif any(source in reads for source in node.inputs):
                reads[node] = _through(node, reads, (*node.shape, node.members))
        shifted = {
            n: _shifted(n, reads) for n in states if not reads.keys().isdisjoint(n.carry or ())
        }
        if all(node in reads and (reads[node] == new).all() for node, new in shifted.items()):
            return reads
        reads |= shifted
    raise _Entangled  # the state remembers a label for many steps


def _for_members(reads: Mapping[Node, Array], node: Node, members: int) -> Array:
    """A node's reads, repeated for the `members` of plates that lie inside its own."""
    own = reads.get(node, np.full((*node.shape, node.members, 2), -1))
    return np.repeat(own, members // node.members, -2)


def _shifted(state: Node, reads: Mapping[Node, Array]) -> Array:
    assert state.carry
    shape = (*state.shape, -1, state.lengths[-1], 2)
    start, later = (_for_members(reads, n, state.members).reshape(shape) for n in state.carry)
    return np.concatenate([start[..., :1, :], later[..., :-1, :]], -2).reshape(*state.shape, -1, 2)


def _read_by_terms(
    terms: Factorization,
    unknowns: Unknowns,
    reads: Mapping[Node, Array],
    numbers: Mapping[int, Array],
) -> dict[int, Array]:
    """The same for each event of each site's term."""
    found = {}
    for index in (*unknowns.roles, *unknowns.guards):
        if index in unknowns.inputs:
            continue
        site, role, rule = terms.sites[index], unknowns.roles.get(index), terms.rules[index]
        events = site.shape[: len(site.shape) - (role.event_axes if role else 0)]
        parts = [
            _by_event(reads[source], axes, events, source.lengths)
            for source, axes in zip(outline(rule)[1], parameter_axes(rule), strict=True)
            if source in reads
        ]
        if index in numbers:
            parts.append(np.stack([numbers[index]] * 2, -1))
        elif parts and role and _moves_with_labels(terms, role, reads):
            raise _Entangled
        if parts:
            found[index] = _union(np.concatenate(parts, -1))
    return found


def _moves_with_labels(terms: Factorization, role: Role, reads: Mapping[Node, Array]) -> bool:
    """Whether the value at given coordinates does, for a site whose parameters read labels."""
    law = terms.law(role.site.index)
    if not role.free.any() or role.direct:
        return False
    if role.transform is Transform.NOISE or law is None or law.template is None:
        return True
    return any(law.parameters[name] in reads for name in limit_parameters(law.template))


def _through(node: Node, reads: Mapping[Node, Array], shape: Shape) -> Array:
    """What each element of an operation's result reads."""
    name, options = node.operation.name, node.operation.options
    inputs = [
        _for_members(reads, n, node.members) if n in reads else np.full((*n.shape, 1, 2), -1)
        for n in node.inputs
    ]
    if name in ("select", "assemble"):
        operation = node.operation
        if name == "assemble":
            operation = operation.named(name, fixed=np.full(node.shape, -1), moves=options["moves"])
        assert operation.apply
        ends = [operation.apply(*(each[..., end] for each in inputs)) for end in (0, 1)]
        return np.broadcast_to(np.stack(ends, -1), (*shape, 2))
    if name == "take":
        rest = len(node.inputs[0].shape) - 1
        index = inputs[1].reshape(*node.inputs[1].shape, *[1] * rest, -1, 2)
        inputs = [_over(inputs[0], [0]), index]
    elif name == "along" and options["function"] in _REDUCTIONS and options["axes"]:
        inputs = [_over(inputs[0], options["axes"]).reshape(*node.shape, -1, 2)]
    elif not node.operation.elementwise:
        inputs = [_over(each, range(each.ndim - 2)) for each in inputs]
    return _union(np.concatenate([np.broadcast_to(each, (*shape, 2)) for each in inputs], -1))


def _by_event(reads: Array, own_axes: int, events: Shape, lengths: Shape) -> Array:
    """A parameter's reads, in the shape of its site's events."""
    reads = np.moveaxis(_over(reads, range(reads.ndim - 2 - own_axes, reads.ndim - 2)), -2, 0)
    padding = [1] * (len(events) + 2 - len(lengths) - reads.ndim)
    return np.broadcast_to(reads.reshape(*lengths, *padding, *reads.shape[1:]), (*events, 2))


def _over(reads: Array, axes: Sequence[int]) -> Array:
    """The union along these axes."""
    moved = np.moveaxis(reads, list(axes), range(-len(axes), 0))
    kept = moved.shape[: reads.ndim - 1 - len(axes)]
    return _union(moved.reshape(*kept, math.prod(moved.shape[len(kept) :])))


def _union(labels: Array) -> Array:
    """The first and the last of the labels along the last axis, among which -1 is none."""
    last = labels.max(-1, keepdims=True)
    first = np.where(labels < 0, last, labels).min(-1, keepdims=True)
    if ((labels > first) & (labels < last)).any():
        raise _Entangled
    return np.concatenate([first, last], -1)


def _along_links(count: int, links: list[list[int]]) -> list[int]:
    """An order in which linked labels are neighbours."""
    neighbours = defaultdict(list)
    for one, other in links:
        neighbours[one].append(other)
        neighbours[other].append(one)
    order: dict[int, None] = {}
    for end in range(count):
        label: int | None = end if len(neighbours[end]) < 2 else None
        while label is not None and label not in order:
            order[label] = None
            label = next((each for each in neighbours[label] if each not in order), None)
    if len(order) < count or any(len(each) > 2 for each in neighbours.values()):
        raise _Entangled
    return list(order)
