"""Who depends on whom: parents and attention edges, with hidden and derived sites taken out."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from types import MappingProxyType

from foerster_async.compiler.expressions import Node, Rule, outline
from foerster_async.compiler.interpreter import Site
from foerster_async.model.names import Name

WIDEST = 1024
"""A site with more parents than this is taken to depend on all before the last of them."""

Indices = frozenset[int] | range


def union(sets: Iterable[Indices]) -> Indices:
    """Wide unions become ranges from zero, which keeps long cumulative sums linear."""
    distinct = list({id(indices): indices for indices in sets if indices}.values())
    if len(distinct) == 1:
        return distinct[0]
    if not any(isinstance(indices, range) for indices in distinct):
        joined = frozenset[int]().union(*distinct)
        if len(joined) <= WIDEST:
            return joined
    return range(max(len(s) if isinstance(s, range) else max(s) + 1 for s in distinct))


@dataclass(frozen=True)
class Dependencies:
    """By site index. Derived sites are transparent: nothing lists one, except within a range."""

    direct: Sequence[Indices]
    """The earlier sites that each site reads."""
    derived: frozenset[int]
    lagged: Mapping[int, frozenset[int]]
    """For some sites of a scan, those from itself on whose earlier steps it reads."""


def scans_of(sites: Iterable[Site]) -> list[range]:
    """The indices of the sites of each scan."""
    spans: dict[Name, range] = {}
    for site in sites:
        for axis in site.plates:
            if axis.ordered:
                spans[axis.name] = range(spans.get(axis.name, [site.index])[0], site.index + 1)
    return list(spans.values())


def dependencies(
    rules: Sequence[Rule],
    random: Sequence[bool],
    hidden: Collection[int],
    declared: Collection[int],
    unseen_from: int,
    scans: Sequence[range] = (),
) -> Dependencies:
    """Sites with no rule depend on all before them, and on all of any of `scans` that they lie in.

    A deterministic site is derived unless it is hidden, `declared` a variable, or depends on a
    hidden site or on unseen randomness, which may reach any site from `unseen_from` on.
    """
    first_hidden = min(hidden, default=len(random))
    carried: dict[Node, Indices] = {}
    """What each state is known to depend on. It grows from sweep to sweep."""

    def resolve(root: Node) -> Indices:
        stack = [root]
        while stack:
            node = stack[-1]
            if missing := [source for source in node.inputs if source not in needs]:
                stack += missing
            elif (site := stack.pop().site) is not None:
                needs[node] = read[site] if site in derived else frozenset([site])
            elif node.carry:
                needs[node] = carried.setdefault(node, frozenset())
            elif node not in needs:
                needs[node] = union(needs[source] for source in node.inputs)
        return needs[root]

    while True:
        needs: dict[Node, Indices] = {}
        read: list[Indices] = []
        derived: set[int] = set()
        for index, is_random in enumerate(random):
            if index < len(rules):
                found = union(map(resolve, outline(rules[index])[1]))
            else:
                found = range(max((scan.stop for scan in scans if index in scan), default=index))
            read.append(found)
            if not (is_random or index in hidden or index in declared or index >= unseen_from):
                wide = isinstance(found, range)
                if not (first_hidden < len(found) if wide else any(i in hidden for i in found)):
                    derived.add(index)
        known = dict(carried)
        for state, before in known.items():
            carried[state] = union([before, *map(resolve, state.sources)])
        if carried == known:
            return _split(read, frozenset(derived), bool(carried or scans))


def _split(read: list[Indices], derived: frozenset[int], has_scans: bool) -> Dependencies:
    lagged = {}
    for index, found in enumerate(read) if has_scans else ():
        wide = isinstance(found, range)
        later = frozenset(range(index, len(found)) if wide else (i for i in found if i >= index))
        if later:
            lagged[index] = later
            read[index] = range(index) if wide else frozenset(found) - later
    return Dependencies(read, derived, lagged)


@dataclass(frozen=True)
class VariableGraph:
    """The variables' graph, by position in the schema."""

    parents: Sequence[Indices]
    cliques: tuple[tuple[int, ...], ...]
    factorizes: bool
    """The variables form a sparse Bayesian network by themselves."""


def visible_graph(
    direct: Sequence[Indices],
    variables: Sequence[int],
    hidden: Collection[int],
    lagged: Mapping[int, frozenset[int]] = MappingProxyType({}),
) -> VariableGraph:
    """Take out the hidden sites. All that touch one connected set of them are joined."""
    place = {site: position for position, site in enumerate(variables)}
    before = [0]
    for site in range(len(direct)):
        before.append(before[-1] + (site in place))
    leader = {site: site for site in hidden}

    def lead(site: int) -> int:
        while leader[site] != site:
            leader[site] = leader[leader[site]]
            site = leader[site]
        return site

    through: dict[int, Indices] = {}
    families: list[tuple[list[int], list[int]]] = []
    dense_to = 0
    for site in sorted([*variables, *hidden]):
        found = direct[site]
        if isinstance(found, range):
            through[site] = range(before[len(found)])
            dense_to = max(dense_to, site + 1, *(i + 1 for i in lagged.get(site, ())))
            continue
        seen = frozenset(place[parent] for parent in found if parent in place)
        behind = [through[parent] for parent in found if parent in leader]
        through[site] = union([seen, *behind])
        later = [i for i in lagged.get(site, ()) if i != site]
        family = [site, *found, *later]
        families.append(
            ([m for m in family if m in leader], [place[m] for m in family if m in place])
        )
    if dense_to:
        families.append(([s for s in hidden if s < dense_to], list(range(before[dense_to]))))
    for unseen, _ in families:
        for site in unseen[1:]:
            leader[lead(site)] = lead(unseen[0])
    joined: dict[int, set[int]] = {}
    cliques = []
    for unseen, members in families:
        if unseen:
            joined.setdefault(lead(unseen[0]), set()).update(members)
        elif max(members, default=-1) >= before[dense_to] or len(members) == before[dense_to]:
            cliques.append(members)
    causes = [
        cause
        for site in variables
        if not isinstance(direct[site], range)
        for cause in {lead(parent) for parent in direct[site] if parent in leader}
    ]
    feeds_back = any(later - {site} for site, later in lagged.items())
    if feeds_back:
        _add_lagged(through, direct, lagged, place)
    parents = [through[site] for site in variables]
    wide = dense_to or any(isinstance(found, range) for found in parents)
    distinct = dict.fromkeys(tuple(sorted(c)) for c in [*cliques, *map(list, joined.values())] if c)
    return VariableGraph(
        parents, tuple(distinct), not (wide or feeds_back) and len(set(causes)) == len(causes)
    )


def _add_lagged(
    parents: dict[int, Indices],
    direct: Sequence[Indices],
    lagged: Mapping[int, frozenset[int]],
    place: Mapping[int, int],
) -> None:
    """Add the variables that each site reads through a scan's state, or through hidden sites."""
    known = None
    while known != parents:
        known = dict(parents)
        for site in parents:
            read = [
                *(() if isinstance(direct[site], range) else direct[site]),
                *lagged.get(site, ()),
            ]
            seen = frozenset(place[i] for i in read if i in place)
            behind = (parents[i] for i in read if i in parents and i not in place)
            parents[site] = union([parents[site], seen, *behind])


class Parents(Mapping[Name, frozenset[Name]]):
    """Name to set of names. Each set is made when asked for, since a dense graph is quadratic."""

    def __init__(self, names: Sequence[Name], parents: Sequence[Indices]) -> None:
        self._names = names
        self._parents = dict(zip(names, parents, strict=True))

    def __getitem__(self, name: Name) -> frozenset[Name]:
        return frozenset(self._names[parent] for parent in self._parents[name]) - {name}

    def __iter__(self) -> Iterator[Name]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return repr({name: set(parents) for name, parents in self.items()})


class Edges(Set[tuple[Name, Name]]):
    """The ordered pairs of names that share a clique."""

    def __init__(self, names: Sequence[Name], cliques: Sequence[Sequence[int]]) -> None:
        self._cliques: dict[Name, list[frozenset[Name]]] = {name: [] for name in names}
        for clique in cliques:
            members = frozenset(names[member] for member in clique)
            for name in members:
                self._cliques[name].append(members)

    @classmethod
    def _from_iterable(cls, pairs: Iterable[object]) -> frozenset[object]:  # type: ignore[override]
        return frozenset(pairs)

    def _neighbours(self, name: Name) -> frozenset[Name]:
        first, *others = self._cliques[name]
        return first.union(*others) if others else first

    def __contains__(self, pair: object) -> bool:
        if not isinstance(pair, tuple) or len(pair) != 2:
            return False
        return any(pair[1] in clique for clique in self._cliques.get(pair[0], ()))

    def __iter__(self) -> Iterator[tuple[Name, Name]]:
        return ((name, other) for name in self._cliques for other in self._neighbours(name))

    def __len__(self) -> int:
        return sum(len(self._neighbours(name)) for name in self._cliques)

    def __repr__(self) -> str:
        return f"<{len(self):,} attention edges>"
