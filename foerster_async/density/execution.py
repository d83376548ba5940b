"""Runs a schedule of steps on JAX's tracers, with the rows on the last axis.

A value is held as cells, each of which points at one element of some array. So selecting, stacking
and splitting cost nothing until a function needs the elements, and then take one gather.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.compiler.cells import by_owner, new_cells, owner_of
from foerster_async.compiler.operations import select
from foerster_async.density.jax_namespace import tracers
from foerster_async.density.jax_operations import mapped
from foerster_async.density.rolling import FEWEST_REPEATS, RolledLoop
from foerster_async.density.steps import Kind, Step
from foerster_async.model.supports import Array, Shape


class Execution:
    def __init__(self, kinds: Sequence[Kind], rows: int) -> None:
        self.cells: dict[int, Array] = {}
        self._kinds = kinds
        self._rows = rows
        self._arrays: list[tuple[Any, Shape]] = []

    def hold(self, array: Any, shape: Shape) -> Array:
        """The cells of an array that broadcasts to `shape` and the rows."""
        self._arrays.append((array, shape))
        return new_cells(len(self._arrays) - 1, shape)

    def read(self, cells: Array, dtype: Any, narrow: bool = False) -> Any:
        """The array that cells stand for. If `narrow`, an axis that does not vary may be short."""
        flat = cells.ravel()
        array, shape = self._arrays[owner_of(flat[0])]
        if narrow and shape == cells.shape and (np.diff(flat) == 1).all():
            return array.astype(dtype)
        parts = [
            (_select(_widened(*self._arrays[owner]), positions).astype(dtype), places)
            for owner, places, positions in by_owner(flat)
        ]
        constant = [part for part in parts if isinstance(part[0], np.ndarray)]
        parts = [part for part in parts if not isinstance(part[0], np.ndarray)]
        if constant:  # joined now, they are one operand for JAX
            values, places = map(np.concatenate, zip(*constant, strict=True))
            parts.append((values, places))
        parts.sort(key=lambda part: part[1][0])
        arrays = [array for array, _ in parts]
        rows = max(array.shape[-1] for array in arrays)
        if len(arrays) > 1:
            arrays = [jnp.concatenate([jnp.broadcast_to(a, (len(a), rows)) for a in arrays])]
        back = np.argsort(np.concatenate([places for _, places in parts]))
        return _select(arrays[0], back).reshape(*cells.shape, rows)

    def run(self, groups: Iterable[Sequence[Step]]) -> None:
        for group in groups:
            if len(group) >= FEWEST_REPEATS and group[0].function:
                self._together(group)
                continue
            for step in group:
                outputs = self._one(step, [self.cells[value] for value in step.inputs])
                self.cells.update(zip(step.outputs, outputs, strict=True))

    def _one(self, step: Step, inputs: Sequence[Array]) -> list[Array]:
        if isinstance(step, RolledLoop):
            return self._loop(step, inputs)
        if step.moves:
            return [step.moves(*inputs)]
        assert step.function
        pairs = zip(inputs, step.inputs, strict=True)
        made = step.function(
            *(self.read(c, self._kinds[v].dtype, step.broadcasts) for c, v in pairs)
        )
        kinds = [self._kinds[value] for value in step.outputs]
        return [self.hold(jnp.asarray(a), kind.shape) for a, kind in zip(made, kinds, strict=True)]

    def _together(self, group: Sequence[Step]) -> None:
        function, kinds = group[0].function, [self._kinds[v] for v in group[0].outputs]
        assert function
        arguments, varies = [], []
        for values in zip(*(step.inputs for step in group), strict=True):
            shared = len(set(values)) == 1
            cells = self.cells[values[0]] if shared else np.stack([self.cells[v] for v in values])
            arguments.append(self.read(cells, self._kinds[values[0]].dtype))
            varies.append(not shared)

        def one(*operands: Any) -> list[Any]:
            pairs = zip(function(*operands), kinds, strict=True)
            return [_widened(jnp.asarray(array), kind.shape) for array, kind in pairs]

        made = mapped(one, arguments, varies, len(group))
        for k, (array, kind) in enumerate(zip(made, kinds, strict=True)):
            cells = self.hold(array, (len(group), *kind.shape))
            self.cells.update((step.outputs[k], cells[i, ...]) for i, step in enumerate(group))

    def _loop(self, loop: RolledLoop, inputs: Sequence[Array]) -> list[Array]:
        feed = iter(inputs)
        fixed, scanned, carried = {}, {}, {}
        for (j, slot), count in loop.outer.items():
            kind = self._kinds[loop.body[j].inputs[slot]]
            cells = list(itertools.islice(feed, count))
            if (j, slot) in loop.carries:
                if cells:
                    carried[j, slot] = [self.full(each, kind) for each in cells]
            elif count == 1:
                fixed[j, slot] = self.hold(self.read(cells[0], kind.dtype), kind.shape)
            else:
                scanned[j, slot] = self.read(np.stack(cells), kind.dtype)

        def body(carried: dict[Any, list[Any]], scanned: dict[Any, Any]) -> Any:
            made: list[list[Array]] = []
            for j, step in enumerate(loop.body):
                cells = []
                for slot, value in enumerate(step.inputs):
                    place, shape = (j, slot), self._kinds[value].shape
                    if place in fixed:
                        cells.append(fixed[place])
                    elif place in scanned or place in carried:
                        array = scanned[place] if place in scanned else carried[place][0]
                        cells.append(self.hold(array, shape))
                    else:
                        cells.append(made[loop.carries[place].step][loop.carries[place].output])
                made.append(self._one(step, cells))

            def output(j: int, k: int) -> Any:
                return self.full(made[j][k], self._kinds[loop.body[j].outputs[k]])

            later = {p: [*old[1:], output(*loop.carries[p][:2])] for p, old in carried.items()}
            return later, [output(j, k) for j, k in loop.kept]

        _, stacks = jax.lax.scan(body, carried, scanned, loop.repeats)
        held = [self.hold(stack, stack.shape[:-1]) for stack in stacks]
        return [cells[i, ...] for cells in held for i in range(loop.repeats)]

    def full(self, cells: Array, kind: Kind) -> Any:
        """The array that cells stand for, with every row."""
        return jnp.broadcast_to(self.read(cells, kind.dtype), (*kind.shape, self._rows))


def _widened(array: Any, shape: Shape) -> Any:
    xp = np if isinstance(array, np.ndarray) else jnp
    return xp.broadcast_to(array, (*shape, array.shape[-1]))


def _select(array: Any, positions: Array) -> Any:
    return select(tracers, positions)(array)
