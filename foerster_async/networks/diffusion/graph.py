"""Who attends to whom, as tables of bounded width, so that cost follows the edges.

A token reads *sources*: other tokens, and *pools*, which are means over sets of tokens. Pools stand
for the children of a hub, for a whole array, for a large clique and for the whole row. Each link
has a type, which decides its weights, and links that look alike from the graph share one.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.diffusion.tokens import Neighbours, Tokens, numbered

Links = dict[Hashable, list[int]]
"""One token's related tokens, by the kind of relation."""

_MOST_LINKS = 10
_MOST_AXES = 3


class Graph:
    """`sources` and `types` are (layers, links, tokens); type 0 is padding.

    Sources past the last token are pools, and token `members[i]` belongs to pool `pools[i]`.
    Tokens of one `colour` have the same mechanism and surroundings; those of one `identity` can be
    exchanged.
    """

    def __init__(self, tokens: Tokens, layers: int, far: bool) -> None:
        """`far` adds links along each axis, doubling with each layer, and one to the whole row."""
        self._tokens, self._layout = tokens, tokens.layout
        self._neighbours = Neighbours(tokens.layout)
        self._pools: dict[tuple[int, ...], int] = {}
        self._stands_for: list[tuple[int, ...]] = [(n,) for n in range(len(tokens.all))]
        self._of_variable = [self._source(numbers) for numbers in tokens.of_variable]
        self._coordinates, self._axes = self._grids()
        self._at = {place: number for number, place in enumerate(self._coordinates)}

        related = self._related()
        mechanisms = [self._layout.mechanisms[token.variable] for token in tokens.all]
        self.colour = numbered(
            (mechanism, frozenset((relation, len(others)) for relation, others in links.items()))
            for mechanism, links in zip(mechanisms, related, strict=True)
        )
        self.identity = numbered(
            -1 - number if token.twins < 0 else token.twins
            for number, token in enumerate(tokens.all)
        )
        near = [self._bounded(links) for links in related]
        everything = {"all": self._source(range(len(near)))} if far else {}
        by_layer = [
            [links | self._along_axes(n, reach) | everything for n, links in enumerate(near)]
            for reach in (2 ** (layer + 1) if far else 0 for layer in range(layers))
        ]
        columns = max(1, *(len(links) for layer in by_layer for links in layer))
        tables = np.stack([_table(mechanisms, layer, columns) for layer in by_layer], 1)
        self.sources, self.types = tables
        self.members = np.array([member for pool in self._pools for member in pool], int)
        self.pool_sizes = np.array([len(pool) for pool in self._pools], int)
        self.pools = np.repeat(np.arange(len(self._pools)), self.pool_sizes)

    def _source(self, sources: Iterable[int]) -> int:
        """The one source that stands for these tokens."""
        members = tuple(sources)
        if len(members) == 1:
            return members[0]
        if members not in self._pools:
            self._pools[members] = len(self._stands_for)
            self._stands_for.append(members)
        return self._pools[members]

    def _grids(self) -> tuple[list[tuple[Hashable, tuple[int, ...]]], list[list[int]]]:
        """Each token's grid and its coordinates there, and the axes along which edges run.

        Variables with indices in their names form grids: the first variable at each index is in one
        grid, the second in another, and so on. Variables without an index form a line with the
        others of their mechanism.
        """
        layout = self._layout
        seen: Counter[Hashable] = Counter()
        places: list[tuple[Hashable, tuple[int, ...]]] = []
        for index, mechanism in zip(layout.indices, layout.mechanisms, strict=True):
            key = index or mechanism
            places.append(((len(index), seen[key]), index) if index else (key, (seen[key],)))
            seen[key] += 1
        edge_axes: dict[Hashable, set[int]] = {grid: set() for grid, _ in places}
        for variable, (grid, index) in enumerate(places):
            for other in self._neighbours.listed[variable]:
                other_grid, other_index = places[other]
                if other_grid == grid or len(layout.indices[other]) == len(index):
                    edge_axes[grid] |= {a for a, i in enumerate(index) if i != other_index[a]}
        coordinates, axes = [], []
        for token in self._tokens.all:
            grid, index = places[token.variable]
            coordinates.append((grid, index + token.place))
            within = range(len(index), len(index) + len(token.place))
            along = sorted(edge_axes[grid]) if token.twins < 0 else []
            axes.append([*along, *within][:_MOST_AXES])
        return coordinates, axes

    def _along_axes(self, number: int, reach: int, first_axis: int = 0) -> dict[Hashable, int]:
        grid, place = self._coordinates[number]
        found: dict[Hashable, int] = {}
        for axis in self._axes[number]:
            for step in (-reach, reach) if reach and axis >= first_axis else ():
                moved = (*place[:axis], place[axis] + step, *place[axis + 1 :])
                if (grid, moved) in self._at:
                    found["axis", axis, step] = self._at[grid, moved]
        return found

    def _related(self) -> list[Links]:
        tokens, layout = self._tokens, self._layout
        related: list[Links] = [{} for _ in tokens.all]
        for later, others in enumerate(self._neighbours.listed):
            ranks: Counter[Hashable] = Counter()
            for earlier in sorted(other for other in others if other < later):
                first, second = layout.indices[earlier], layout.indices[later]
                offset = np.subtract(second, first) if len(first) == len(second) else []
                relation = (layout.mechanisms[earlier], layout.mechanisms[later])
                # Small offsets are a stencil. Large ones are an index into a table of groups.
                key = (relation, tuple(offset) if np.all(np.abs(offset) <= 1) else None)
                self._join(related, earlier, later, (key, ranks[key]))
                ranks[key] += 1
        crowds = {
            number: self._source(t for v in layout.cliques[number] for t in tokens.of_variable[v])
            for number in sorted({n for numbers in self._neighbours.crowds for n in numbers})
        }
        for number, (token, links) in enumerate(zip(tokens.all, related, strict=True)):
            for crowd in self._neighbours.crowds[token.variable]:
                links.setdefault("crowd", []).append(crowds[crowd])
            if len(tokens.of_variable[token.variable]) > 1:
                links["array"] = [self._of_variable[token.variable]]
                first_axis = len(self._coordinates[number][1]) - len(token.place)
                links |= {
                    relation: [n] for relation, n in self._along_axes(number, 1, first_axis).items()
                }
        self._join_members(related)
        return related

    def _join(self, related: list[Links], earlier: int, later: int, relation: Hashable) -> None:
        """Link two variables: each as a whole, and element by element where they broadcast."""
        tokens = self._tokens
        for forward, (one, other) in enumerate([(earlier, later), (later, earlier)]):
            for number in tokens.of_variable[one]:
                related[number].setdefault((relation, forward), []).append(self._of_variable[other])
        if min(len(tokens.of_variable[earlier]), len(tokens.of_variable[later])) < 2:
            return
        slots = [np.arange(*tokens.first_slot[v : v + 2]) for v in (earlier, later)]
        grids = [
            tokens.of_slot[part].reshape(self._layout.shapes[v])
            for part, v in zip(slots, (earlier, later), strict=True)
        ]
        # Try to match the leading axes first, and then the trailing ones as NumPy does.
        for align in (np.transpose, np.asarray):
            try:
                pairs = np.stack(np.broadcast_arrays(*map(align, grids)), -1).reshape(-1, 2)
            except ValueError:
                continue
            for first, second in np.unique(pairs, axis=0).tolist():
                related[first].setdefault((relation, "later"), []).append(second)
                related[second].setdefault((relation, "earlier"), []).append(first)
            return

    def _join_members(self, related: list[Links]) -> None:
        """Link the tokens of one exchangeable member, which a large clique would not tell apart."""
        together: dict[int, list[int]] = {}
        for number, token in enumerate(self._tokens.all):
            if token.twins >= 0 and len(self._tokens.of_variable[token.variable]) > 1:
                together.setdefault(self._tokens.member[token.slots[0]], []).append(number)
        for numbers in together.values():
            if len(numbers) > 1:
                for number in numbers:
                    related[number]["member"] = [self._source(numbers)]

    def _bounded(self, links: Links) -> dict[Hashable, int]:
        """One source for each kind of relation, and a single one for all kinds past the limit."""
        relations = sorted(links, key=lambda relation: -len(links[relation]))
        kept = {relation: links[relation] for relation in relations[:_MOST_LINKS]}
        if rest := [source for relation in relations[_MOST_LINKS:] for source in links[relation]]:
            kept["rest"] = rest
        return {relation: self._merged(sources) for relation, sources in kept.items()}

    def _merged(self, sources: list[int]) -> int:
        if len(sources) == 1:
            return sources[0]
        return self._source(token for source in sources for token in self._stands_for[source])


def _table(mechanisms: list[int], links: list[dict[Hashable, int]], columns: int) -> Array:
    """The sources and the types of one layer."""
    table = np.zeros((2, columns, len(links)), np.int32)
    numbers: dict[Hashable, int] = {}
    for token, (mechanism, own) in enumerate(zip(mechanisms, links, strict=True)):
        for column, (relation, source) in enumerate(own.items()):
            link_type = numbers.setdefault((mechanism, relation), len(numbers) + 1)
            table[:, column, token] = source, link_type
    return table
