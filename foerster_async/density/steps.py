"""The form in which a density is handed to JAX: numbered values, and the steps that make them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from foerster_async.model.supports import Array, Shape


class Kind(NamedTuple):
    """The shape and type of a value in one row."""

    shape: Shape
    dtype: np.dtype[Any]
    depth: int = 0
    """How many of its first axes are plates."""


@dataclass(frozen=True, eq=False)
class Step:
    """Steps with equal keys do the same to inputs of the same shapes."""

    key: Hashable
    inputs: Sequence[int]
    outputs: Sequence[int]
    function: Callable[..., Sequence[Any]] | None = None
    moves: Callable[..., Any] | None = None
    """In place of a function, for a step that only rearranges elements: how it does so."""
    broadcasts: bool = False
    """The function takes inputs whose axes have length one where they do not vary."""
    length: int = 1
    """How many operations JAX has to compile for its function."""


class Steps:
    """A list of steps that is being written."""

    def __init__(self, arguments: Sequence[Kind]) -> None:
        """The first values are the `arguments`."""
        self.kinds = list(arguments)
        self.constants: dict[int, Array] = {}
        self.steps: list[Step] = []
        self._keys: dict[Hashable, int] = {}

    def new(self, kind: Kind) -> int:
        """A value that no step makes yet."""
        self.kinds.append(kind)
        return len(self.kinds) - 1

    def constant(self, array: Array, depth: int = 0) -> int:
        value = self.new(Kind(array.shape, array.dtype, depth))
        self.constants[value] = array[..., None]
        return value

    def add(
        self, key: Hashable, inputs: Sequence[int], kinds: Sequence[Kind], **how: Any
    ) -> list[int]:
        """Append a step whose outputs have these `kinds`, and give those outputs."""
        key = key, tuple(self.kinds[value] for value in inputs), tuple(kinds)
        outputs = [self.new(kind) for kind in kinds]
        self.steps.append(Step(self._keys.setdefault(key, len(self._keys)), inputs, outputs, **how))
        return outputs

    def view(self, source: int, positions: Array, depth: int = 0) -> int:
        """The elements at these flat positions of a value that lies in no plate."""
        kind = Kind(positions.shape, self.kinds[source].dtype, depth)
        moves = functools.partial(rearranged, positions, [0])
        return self.add(object(), [source], [kind], moves=moves)[0]

    def for_each_member(self, value: int, lengths: Shape) -> int:
        """A value from outside some plates, repeated so that it has these `lengths`."""
        shape, dtype, depth = self.kinds[value]
        if depth == len(lengths):
            return value
        kind = Kind(lengths + shape[depth:], dtype, len(lengths))
        inserted = tuple(range(depth, len(lengths)))

        def moves(cells: Array) -> Array:
            return np.broadcast_to(np.expand_dims(cells, inserted), kind.shape)

        return self.add("for each member", [value], [kind], moves=moves)[0]


def rearranged(positions: Array, depths: Sequence[int], *cells: Array) -> Array:
    """The cells at flat `positions` of the operands, which are laid end to end in each member.

    `depths` says in how many plates each operand lies.
    """
    depth = max(depths)
    lengths = cells[depths.index(depth)].shape[:depth]
    flat = [
        each.reshape(*each.shape[:own], *[1] * (depth - own), -1)
        for each, own in zip(cells, depths, strict=True)
    ]
    if len(flat) > 1:
        flat = [np.concatenate([np.broadcast_to(f, (*lengths, f.shape[-1])) for f in flat], -1)]
    return np.asarray(flat[0][..., positions])
