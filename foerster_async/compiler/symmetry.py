"""Repeated mechanisms and exchangeable groups.

A missed symmetry costs efficiency and a false one biases the posterior, so each test here is a
sufficient condition on the expressions themselves.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from foerster_async.compiler.expressions import Law, Node, ancestry, outline
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.program import Program
from foerster_async.model.names import Name, parts

LARGEST_MECHANISM = 400
MOST_CANDIDATES = 8

Member = tuple[tuple[int, int], ...]
Group = tuple[Member, ...]


def pattern(name: Name) -> Hashable:
    """A name without its indices, whether they are parts of a tuple or digits in a string."""
    return tuple(re.sub(r"\d+", "#", str(part)) for part in parts(name))


def mechanisms(
    program: Program, sites: Sequence[Site], variables: Sequence[int]
) -> tuple[int, ...]:
    """Equal numbers for variables of one stem that do the same to parents of the same stems."""
    patterns = [pattern(site.name) for site in sites]

    def describe(index: int) -> Hashable:
        if index >= len(program.rules):
            return index
        form, roots = outline(program.rules[index])
        nodes = ancestry(roots, LARGEST_MECHANISM)
        if nodes is None:
            return index
        place = {node: position for position, node in enumerate(nodes)}
        steps = tuple(
            (patterns[node.site], node.shape)
            if node.site is not None
            else (node.operation.key, *(place[source] for source in node.inputs))
            for node in nodes
        )
        return patterns[index], sites[index].shape, form, tuple(place[r] for r in roots), steps

    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(describe(index), len(numbers)) for index in variables)


class _Search:
    """`roles` has an entry for each site of the joint distribution, hidden ones included."""

    def __init__(
        self, program: Program, sites: Sequence[Site], roles: Mapping[int, Hashable]
    ) -> None:
        self.program = program
        self.sites = sites
        self.roles = roles
        self.outlines = [outline(rule) for rule in program.rules]
        # A derived site matters only if the joint reads it.
        self.relevant = set(roles)
        read: set[Node] = set()
        for index in reversed(range(len(sites))):
            stack = list(self.outlines[index][1]) if index in self.relevant else []
            while stack:
                if (node := stack.pop()) not in read:
                    read.add(node)
                    stack += node.inputs
                    self.relevant.update(() if node.site is None else [node.site])
        self.nodes = sorted(read, key=lambda node: node.index)
        self.parents = {node.site for node in read}

    def whole(self, index: int) -> Member:
        return tuple((index, element) for element in range(math.prod(self.sites[index].shape)))

    def by_index(self) -> list[Group]:
        """Sites whose first indices can be permuted together: `("mean", g)` and `("y", g, j)`."""
        stems: dict[Hashable, dict[int, int]] = defaultdict(dict)
        for index in sorted(self.relevant):
            name = parts(self.sites[index].name)
            at = next((i for i, part in enumerate(name) if isinstance(part, int)), None)
            if at is not None:
                stems[name[:at], name[at + 1 :]][int(name[at])] = index
        candidates: dict[Hashable, list[list[int]]] = defaultdict(list)
        for members in stems.values():
            if len(members) > 1:
                candidates[tuple(sorted(members))].append([members[key] for key in sorted(members)])
        groups = []
        for columns in list(candidates.values())[:MOST_CANDIDATES]:
            # A swap and a rotation generate every permutation.
            swap = {a: b for c in columns for a, b in zip(c[:2], c[1::-1], strict=True)}
            turn = {a: b for c in columns for a, b in zip(c, c[1:] + c[:1], strict=True)}
            if self._is_symmetry(swap) and self._is_symmetry(turn):
                rows = zip(*columns, strict=True)
                groups.append(tuple(sum(map(self.whole, row), ()) for row in rows))
        return groups

    def _is_symmetry(self, moves: Mapping[int, int]) -> bool:
        expressions = self.program.expressions
        site_nodes = {node.site: node for node in self.nodes}
        image: dict[Node, Node | None] = {}
        for node in self.nodes:
            if node.site is not None:
                image[node] = site_nodes.get(moves.get(node.site, node.site))
            else:
                image[node] = expressions.find(node.operation, tuple(image[n] for n in node.inputs))

        def maps_onto(index: int, other: int) -> bool:
            (form, nodes), (other_form, other_nodes) = self.outlines[index], self.outlines[other]
            alike = self.roles.get(index) == self.roles.get(other) and form == other_form
            same_shape = self.sites[index].shape == self.sites[other].shape
            return alike and same_shape and [image[node] for node in nodes] == other_nodes

        return all(maps_onto(index, moves.get(index, index)) for index in self.relevant)

    def by_law(self) -> list[Group]:
        """Childless sites with the very same distribution, whatever their names."""
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for index, role in self.roles.items():
            form, nodes = self.outlines[index]
            if index not in self.parents and self.sites[index].random:
                alike[form, tuple(nodes), self.sites[index].shape, role].append(index)
        return [tuple(map(self.whole, sites)) for sites in alike.values() if len(sites) > 1]

    def by_axis(self) -> list[Group]:
        """Arrays whose first axis can be permuted, alone or with all others of that length."""
        lengths: dict[int, list[int]] = defaultdict(list)
        for index in sorted(self.relevant):
            site, rule = self.sites[index], self.program.rules[index]
            event = rule.template.event_shape if isinstance(rule, Law) and rule.template else ()
            if len(site.shape) > len(event) and site.shape[0] > 1:
                lengths[site.shape[0]].append(index)
        together = [indices for indices in lengths.values() if len(indices) > 1]
        alone = [[index] for indices in lengths.values() for index in indices]
        return [
            tuple(
                tuple(pair for i in indices for pair in self._slice(i, member))
                for member in range(self.sites[indices[0]].shape[0])
            )
            for indices in (together + alone[::-1])[:MOST_CANDIDATES]
            if self._permutes_with(set(indices))
        ]

    def _slice(self, index: int, member: int) -> list[tuple[int, int]]:
        size = math.prod(self.sites[index].shape[1:])
        return [(index, element) for element in range(member * size, (member + 1) * size)]

    def _permutes_with(self, indices: set[int]) -> bool:
        moving: set[Node] = set()
        uniform: set[Node] = set()

        def fits(node: Node, axes: int) -> bool:
            """As an operand of something with this many axes, whose first is permuted."""
            if node in moving or len(node.shape) < axes:
                return (node in moving) == (len(node.shape) == axes)
            return node.shape[0] == 1 or node in uniform

        for node in self.nodes:
            axes = len(node.shape)
            aligned = node.operation.elementwise and all(
                fits(n, axes) for n in node.inputs if n.shape
            )
            if node.site in indices:
                moving.add(node)
            elif not moving.isdisjoint(node.inputs):
                if not aligned:
                    return False
                moving.add(node)
            elif axes and (aligned or (node.constant and np.all(node.shadow == node.shadow[:1]))):
                uniform.add(node)
        for index in self.relevant:
            rule, axes = self.program.rules[index], len(self.sites[index].shape)
            if index not in indices:
                holds = moving.isdisjoint(self.outlines[index][1])
            elif isinstance(rule, Law) and rule.template:
                batch, own = axes - len(rule.template.event_shape), rule.template.parameters
                holds = all(fits(node, batch + own[key]) for key, node in rule.parameters.items())
            else:
                holds = isinstance(rule, Node) and fits(rule, axes)
            if not holds:
                return False
        return True


def exchangeable(
    program: Program, sites: Sequence[Site], variables: Sequence[int], roles: Mapping[int, Hashable]
) -> tuple[Group, ...]:
    """Disjoint groups of (variable, element). They need the rule of every site."""
    if len(program.rules) < len(sites):
        return ()
    search = _Search(program, sites, roles)
    place = {site: position for position, site in enumerate(variables)}
    groups: list[Group] = []
    taken: set[int] = set()
    finders: list[Callable[[], list[Group]]] = [search.by_index, search.by_law, search.by_axis]
    for group in (group for find in finders for group in find()):
        seen = tuple(tuple((place[i], e) for i, e in member if i in place) for member in group)
        used = {variable for member in seen for variable, _ in member}
        if used and taken.isdisjoint(used):
            groups.append(seen)
            taken |= used
    return tuple(groups)
