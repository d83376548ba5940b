"""The plates that a simulator does not declare: symmetric groups, loops and long arrays.

A network shares its weights among a plate's members, and lets each depend only on what lies outside
the plate and on a few earlier members. So unknowns form a plate only where the graph says that
nothing is lost, or where they are too many to be treated one by one.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from foerster_async.data.layout import CONTEXT, FREE, TARGET, Layout, PlateSlots
from foerster_async.model.supports import Array, Shape

LAG = 2
"""A member of a series is drawn given so many before it."""
MOST_APART = 256
"""The most slots of one family that a network treats one by one."""
_FEWEST_SLOTS, _SHORTEST_AXIS = 48, 12


@functools.lru_cache(maxsize=64)
def all_plates(layout: Layout) -> tuple[PlateSlots, ...]:
    """The declared plates, and then those that the graph shows."""
    finder = _Finder(layout)
    for plate in layout.plates:
        finder.add(plate)
    for group in layout.exchangeable:
        finder.try_group(np.asarray(group))
    for stems in finder.loops():
        finder.try_loop(stems)
    for variables in finder.arrays():
        finder.try_arrays(variables)
    return tuple(finder.plates)


class _Finder:
    def __init__(self, layout: Layout) -> None:
        self.plates: list[PlateSlots] = []
        self._layout = layout
        self._roles = layout.role[layout.first_slots[:-1].clip(max=layout.slots - 1)]
        self._sizes = np.diff(layout.first_slots)
        self._taken = (self._roles == CONTEXT) | (self._sizes == 0)
        self._children: list[set[int]] = [set() for _ in layout.shapes]
        for child, parents in enumerate(layout.parents or ()):
            for parent in parents:
                self._children[parent].add(child)

    def add(self, plate: PlateSlots) -> None:
        self.plates.append(plate)
        self._taken[self._variables(plate.slots)] = True

    def try_group(self, slots: Array) -> None:
        variables = self._variables(slots)
        if not slots.size or self._taken[variables][self._roles[variables] != CONTEXT].any():
            return
        members: dict[int, set[int]] = defaultdict(set)
        for member, own in enumerate(self._layout.variable[slots].tolist()):
            for variable in own:
                members[variable].add(member)
        independent = self._self_contained(variables) and all(
            members[parent] == members[child] for parent, child in self._edges(variables)
        )
        if independent or self._only_data(variables) or slots.size > MOST_APART:
            self.add(PlateSlots(slots, independent=independent))

    def loops(self) -> Iterable[list[list[int]]]:
        """Families of stems that run over about the same indices, each stem as its variables."""
        layout, stems = self._layout, defaultdict(list)
        for variable, stem in enumerate(layout.stems):
            if 0 < len(layout.indices[variable]) <= 2 and not self._taken[variable]:
                alike = layout.shapes[variable], layout.classes[layout.first_slots[variable]]
                stems[stem, self._roles[variable], *alike].append(variable)
        families: dict[Shape, list[list[int]]] = {}
        for variables in stems.values():
            if len(variables) >= _SHORTEST_AXIS:
                last = np.max([layout.indices[variable] for variable in variables], 0)
                near = (k for k in families if len(k) == len(last) and np.allclose(k, last, 0.2))
                families.setdefault(next(near, tuple(last)), []).append(variables)
        return families.values()

    def try_loop(self, stems: list[list[int]]) -> None:
        indices = self._layout.indices
        variables = [variable for stem in stems for variable in stem]
        lags = [np.subtract(indices[a], indices[b]) for a, b in self._edges(variables)]
        longest = max((np.abs(lag).max() * len(lag) for lag in lags), default=0)
        markov = self._self_contained(variables) and longest <= LAG
        if not markov:
            stems = [s for s in stems if self._only_data(s) or self._sizes[s].sum() > MOST_APART]
        if sum(self._sizes[stem].sum() for stem in stems) < _FEWEST_SLOTS:
            return
        ticks = [np.unique(axis) for axis in np.array([indices[v] for s in stems for v in s]).T]
        shape, channels = tuple(map(len, ticks)), []
        if math.prod(shape) > 4 * sum(map(len, stems)):  # scattered pairs of indices are no image
            return
        for stem in stems:
            channel = np.full((*shape, self._sizes[stem[0]]), -1)
            at = tuple(map(np.searchsorted, ticks, np.array([indices[v] for v in stem]).T))
            channel[at] = self._layout.first_slots[stem, None] + np.arange(channel.shape[-1])
            channels.append(channel)
        self._add_grid(channels, independent=markov and not longest, one_mechanism=True)

    def arrays(self) -> Iterable[list[int]]:
        """Families of arrays that have the same long axes."""
        families = defaultdict(list)
        for variable, shape in enumerate(self._layout.shapes):
            fits = self._only_data([variable]) or self._sizes[variable] > MOST_APART
            if fits and not self._taken[variable] and (axes := _long_axes(shape)):
                families[tuple(shape[axis] for axis in axes)].append(variable)
        return families.values()

    def try_arrays(self, variables: list[int]) -> None:
        layout, channels = self._layout, []
        if self._sizes[variables].sum() < _FEWEST_SLOTS:
            return
        for variable in variables:
            shape = layout.shapes[variable]
            axes, slots = _long_axes(shape), np.arange(*layout.first_slots[variable : variable + 2])
            channel = np.moveaxis(slots.reshape(shape), axes, range(len(axes)))
            channels.append(channel.reshape(*channel.shape[: len(axes)], -1))
        drawn = [variable for variable in variables if self._roles[variable] <= FREE]
        independent = set(drawn) <= set(layout.elementwise) and not any(
            self._children[variable] for variable in drawn
        )
        self._add_grid(channels, independent and layout.parents is not None, one_mechanism=False)

    def _add_grid(self, channels: list[Array], independent: bool, one_mechanism: bool) -> None:
        grid = np.concatenate(channels, -1)
        self.add(
            PlateSlots(
                grid.reshape(-1, grid.shape[-1]),
                ordered=True,
                independent=independent,
                one_mechanism=one_mechanism,
                image_width=grid.shape[1] if grid.ndim == 3 else None,
            )
        )

    def _variables(self, slots: Array) -> list[int]:
        return np.unique(self._layout.variable[slots[slots >= 0]]).tolist()

    def _edges(self, variables: Sequence[int]) -> Iterator[tuple[int, int]]:
        """From parent to child, among these."""
        inside = set(variables)
        return ((v, child) for v in variables for child in self._children[v] & inside)

    def _read_outside(self, variables: Sequence[int]) -> bool:
        inside = set(variables)
        return any(self._roles[v] <= FREE and self._children[v] - inside for v in variables)

    def _self_contained(self, variables: Sequence[int]) -> bool:
        """Whether the graph is complete, and shows nothing else that depends on these."""
        complete = self._layout.parents is not None and not self._layout.hidden_causes
        return complete and not self._read_outside(variables)

    def _only_data(self, variables: Sequence[int]) -> bool:
        """Whether users will mostly observe these, so that little rests on how they are drawn."""
        return TARGET not in self._roles[list(variables)] and not self._read_outside(variables)


def _long_axes(shape: Shape) -> list[int]:
    """The first two, if any. Shorter ones are channels."""
    return [axis for axis, size in enumerate(shape) if size >= _SHORTEST_AXIS][:2]
