"""How a row is cut up: slots into channels, and channels into the tokens that attend.

A continuous slot is one channel and a finite slot has one for each label. A small variable is one
token, a long array a token for each few elements, and an embedding one token without channels.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from foerster_async.data.layout import CONTEXT, Layout, columns_per_slot
from foerster_async.model.supports import Array

_LARGEST_TOKEN = 8
"""A variable of up to this many slots is one token."""
_PATCH = 4
"""The slots in each token of a longer one."""


def numbered(keys: Iterable[Hashable]) -> Array:
    """A number for each key, counting the distinct ones from zero as they first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)


@dataclass(frozen=True)
class Token:
    variable: int
    slots: Array
    place: tuple[int, ...]
    """Its coordinates among the patches of its array."""
    twins: int
    """A number shared by the tokens that can be exchanged with it, or -1."""


class Tokens:
    """The tokens and channels of a layout.

    `slot`, `label`, `finite`, `token`, `mechanism` and `kind` have an entry for each channel, and
    channels of one `kind` share their input and output weights. `of_slot`, `member` and `twins`
    have one for each slot, and slots with the same number in `twins` are exchangeable.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.first_slot = np.searchsorted(layout.variable, np.arange(len(layout.shapes) + 1))
        self.member, self.twins = _exchanges(layout)
        self.all = [token for v in range(len(layout.shapes)) for token in self._cut(v)]
        self.of_slot, position = np.zeros((2, layout.slots), int)
        self.of_variable: list[list[int]] = [[] for _ in layout.shapes]
        contexts: dict[Hashable, list[int]] = {}
        for number, token in enumerate(self.all):
            self.of_slot[token.slots], position[token.slots] = number, np.arange(len(token.slots))
            self.of_variable[token.variable].append(number)
            if layout.role[token.slots[0]] == CONTEXT:
                mechanism = layout.mechanisms[token.variable]
                contexts.setdefault((mechanism, len(token.slots)), []).append(number)
        self.contexts = [
            (np.array(numbers), np.stack([self.all[n].slots for n in numbers]))
            for numbers in contexts.values()
        ]

        widths = np.where(layout.role == CONTEXT, 0, columns_per_slot(layout.classes))
        self.first_channel = np.concatenate([[0], np.cumsum(widths)])
        self.slot = np.repeat(np.arange(layout.slots), widths)
        self.label = np.arange(len(self.slot)) - self.first_channel[self.slot]
        self.finite = layout.classes[self.slot] > 0
        self.token = self.of_slot[self.slot]
        self.mechanism = np.array(layout.mechanisms)[layout.variable[self.slot]]
        self.kind = numbered(
            zip(self.mechanism, position[self.slot], self.label, self.finite, strict=True)
        )

    def _cut(self, variable: int) -> list[Token]:
        slots = np.arange(*self.first_slot[variable : variable + 2])
        if not len(slots):
            return []
        members = self.member[slots]
        if members.min() < members.max():
            order = np.argsort(members, kind="stable")
            parts = np.split(slots[order], np.flatnonzero(np.diff(members[order])) + 1)
            pieces = [p[i : i + _PATCH] for p in parts for i in range(0, len(p), _PATCH)]
            return [Token(variable, piece, (), self.twins[piece[0]]) for piece in pieces]
        if len(slots) <= _LARGEST_TOKEN or self.layout.role[slots[0]] == CONTEXT:
            return [Token(variable, slots, (), self.twins[slots[0]])]
        grid = slots.reshape(self.layout.shapes[variable]).squeeze()
        patches = {
            (*outer, start // _PATCH): grid[outer][start : start + _PATCH]
            for outer in np.ndindex(grid.shape[:-1])
            for start in range(0, grid.shape[-1], _PATCH)
        }
        return [Token(variable, p, place, self.twins[p[0]]) for place, p in patches.items()]


def _exchanges(layout: Layout) -> tuple[Array, Array]:
    """For each slot, its member of an exchangeable group and the first slot that it can be
    exchanged with; -1 where there is none."""
    member, twins = np.full((2, layout.slots), -1)
    groups = [*(plate.slots for plate in layout.plates), *layout.exchangeable]
    for group in groups:
        # Of nested groups the innermost names the members, and all of them join the twins.
        inner = (member[group] < 0) | (np.bincount(member + 1)[member[group] + 1] > group.shape[1])
        numbers = member.max() + 1 + np.arange(len(group))[:, None]
        member[group] = np.where(inner, numbers, member[group])
        twins[group] = np.where(twins[group] < 0, group, twins[group])
    for _ in range(3):
        for group in groups:
            twins[group] = twins[group].min(0)
    return member, twins


class Neighbours:
    """Each variable's neighbours. A *crowd* is a clique too large for its pairs to be listed."""

    LARGEST_LISTED = 12

    def __init__(self, layout: Layout) -> None:
        self.listed: list[set[int]] = [set() for _ in layout.shapes]
        self.crowds: list[list[int]] = [[] for _ in layout.shapes]
        for number, clique in enumerate(layout.cliques):
            for variable in clique:
                if len(clique) > self.LARGEST_LISTED:
                    self.crowds[variable].append(number)
                else:
                    self.listed[variable].update(other for other in clique if other != variable)
