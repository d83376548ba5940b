"""Gradient updates: Muon for matrices, Adam for the rest, and a running average of the weights.

Compilation is most of the cost of a short training, and grows with the number of kernels. So all
trained parameters travel as one vector, matrices of one shape are orthogonalised together, and a
single compiled loop with traced bounds serves every range of updates and the holdout too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.backends.contract import FIXED, Backend, Network, Parameters, Recipe
from foerster_async.backends.devices import placed
from foerster_async.backends.layers import MATRIX, Shapes, pad_rows
from foerster_async.backends.layout import Layout
from foerster_async.model.supports import Array

State = dict[str, Array]
"""Each trained parameter under every prefix in `_PARTS`, and the fixed ones under their names."""

_PARTS = ("weights/", "average/", "momentum/", "square/")
_BLOCK_VALUES = 500_000
_LONGEST_BLOCK = 50
_MOMENTUM, _SQUARE_MOMENTUM = 0.9, 0.99
_THINNEST_MATRIX = 16
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # from Jordan and others, "Muon" (2024)


def averaged(state: State) -> Parameters:
    """The weights that inference uses."""
    return {
        name.removeprefix("average/"): np.asarray(value)
        for name, value in state.items()
        if name.startswith(("average/", FIXED))
    }


class Updater:
    """Runs the updates of one network. It keeps no state of its own."""

    def __init__(self, network: Network, recipe: Recipe) -> None:
        self.network, self.recipe = network, recipe
        self.block = min(
            max(_BLOCK_VALUES // (recipe.batch * network.layout.slots), 1), _LONGEST_BLOCK
        )
        self._packing = _Packing(network.shapes())

    def start(self, parameters: Parameters) -> State:
        dtype = self.network.backend.dtype
        state = {name: np.array(parameters[name], dtype) for name in self._packing.fixed}
        for part, factor in zip(_PARTS, (1, 1, 0, 0), strict=True):
            for name in self._packing.trained:
                state[part + name] = np.array(parameters[name] * factor, dtype)
        return state

    def state_shapes(self) -> Shapes:
        trained = self._packing.trained.items()
        return self._packing.fixed | {p + name: shape for p in _PARTS for name, shape in trained}

    def advance(
        self,
        state: State,
        values: Array,
        observed: Array,
        rates: Array,
        first_step: int,
        start: int,
        stop: int,
        seed: int,
    ) -> tuple[State, Array]:
        """Run updates `start` to `stop - 1` of a block. The split of a range changes no bit."""
        vectors, losses = self._run(
            state, _PARTS, values, observed, rates, first_step, start, stop, seed
        )
        new = dict(state)
        for part, vector in zip(_PARTS, vectors, strict=True):
            new |= {part + name: value for name, value in self._packing.split(vector).items()}
        return new, losses[start:stop].mean(1)

    def losses(self, state: State, values: Array, observed: Array, seed: int) -> Array:
        """(rows,) losses of the averaged weights, from updates at a rate of zero."""
        batch, size = self.recipe.batch, self.block * self.recipe.batch
        parts = ("average/", *_PARTS[1:])
        found = [np.zeros(0)]
        for first in range(0, len(values), size):
            count = min(size, len(values) - first)
            data, masks = (
                pad_rows(array[first : first + size], size).reshape(self.block, batch, -1)
                for array in (values, observed)
            )
            rates, stop = np.zeros(self.block), math.ceil(count / batch)
            _, losses = self._run(state, parts, data, masks, rates, first // batch, 0, stop, seed)
            found.append(losses.ravel()[:count])
        return np.concatenate(found)

    def _run(
        self,
        state: State,
        parts: tuple[str, ...],
        values: Array,
        observed: Array,
        rates: Array,
        first_step: int,
        start: int,
        stop: int,
        seed: int,
    ) -> tuple[list[Array], Array]:
        backend = self.network.backend
        steps = first_step + np.arange(self.block)
        # A key is a pair of words, and the generator is a cipher: (seed, step) needs no mixing.
        word = np.random.SeedSequence(seed).generate_state(1)[0]
        keys = np.stack([np.full(self.block, word), steps], 1).astype(np.uint32)
        schedule = [
            rates,
            1 - rates * self.recipe.decay,
            1 / np.clip(steps / 10, 1, self.recipe.memory),
            np.sqrt(1 - _SQUARE_MOMENTUM ** (steps + 1)) / (1 - _MOMENTUM ** (steps + 1)),
        ]
        with placed(backend):
            return jax.device_get(
                _compiled(backend, self.network.layout)(
                    [self._packing.join(state, part) for part in parts],
                    {name: state[name] for name in self._packing.fixed},
                    np.asarray(values, backend.dtype),
                    np.asarray(observed, bool),
                    np.stack(schedule, 1).astype(backend.dtype),
                    keys,
                    np.int32(start),
                    np.int32(stop),
                )
            )


class _Packing:
    """The place of each trained parameter in one vector: matrices by shape, then the rest."""

    def __init__(self, shapes: Shapes) -> None:
        self.fixed = {name: shape for name, shape in shapes.items() if name.startswith(FIXED)}
        self.stacks: dict[tuple[int, ...], int] = {}
        matrices, rest = {}, {}
        for name, shape in sorted(shapes.items(), key=lambda item: item[1][-2:]):
            if name in self.fixed:
                continue
            if name.endswith(MATRIX) and min(shape[-2:]) >= _THINNEST_MATRIX:
                matrices[name] = shape
                self.stacks[shape[-2:]] = self.stacks.get(shape[-2:], 0) + math.prod(shape)
            else:
                rest[name] = shape
        self.trained = matrices | rest
        self.ends = np.cumsum([math.prod(shape) for shape in self.trained.values()]).tolist()

    def join(self, state: State, part: str) -> Array:
        return np.concatenate([np.ravel(state[part + name]) for name in self.trained])

    def split(self, vector: Any) -> Parameters:
        pieces = vector.__array_namespace__().split(vector, self.ends[:-1])
        return {
            name: piece.reshape(shape)
            for (name, shape), piece in zip(self.trained.items(), pieces, strict=True)
        }


def _orthogonalized(matrices: jax.Array) -> jax.Array:
    """A stack of matrices with their singular values brought near one, then sized like Adam's."""
    a, b, c = _NEWTON_SCHULZ
    tall = matrices.shape[1] > matrices.shape[2]

    def iterate(_: jax.Array, x: jax.Array) -> jax.Array:
        gram = x.mT @ x if tall else x @ x.mT
        factor = b * gram + c * gram @ gram
        return a * x + (x @ factor if tall else factor @ x)

    norms = jnp.sqrt(jnp.sum(matrices**2, (1, 2), keepdims=True) + 1e-20)
    size = 0.2 * math.sqrt(max(matrices.shape[1:]))
    return size * jax.lax.fori_loop(0, 5, iterate, matrices / norms)


@functools.lru_cache(maxsize=32)
def _compiled(backend: Backend, layout: Layout) -> Callable[..., Any]:
    network = backend.build(layout)
    packing = _Packing(network.shapes())
    ends = np.cumsum(list(packing.stacks.values()), dtype=int).tolist()
    matrix_entries = ends[-1] if ends else 0

    def objective(weights: Any, fixed: Parameters, values: Any, observed: Any, key: Any) -> Any:
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        losses = network.loss(packing.split(weights) | fixed, values, observed, key)
        return losses.mean(), losses

    def update(vectors: Any, gradient: Any, schedule: Any) -> Any:
        weights, average, momentum, square = vectors
        rate, shrink, blend, debias = schedule
        norm = jnp.sqrt(gradient @ gradient)
        gradient = jnp.where(jnp.isfinite(norm), gradient / jnp.maximum(norm, 1), 0)
        momentum = _MOMENTUM * momentum + (1 - _MOMENTUM) * gradient
        square = _SQUARE_MOMENTUM * square + (1 - _SQUARE_MOMENTUM) * gradient**2
        *stacks, _ = jnp.split(_MOMENTUM * momentum + (1 - _MOMENTUM) * gradient, ends)
        directions = [
            _orthogonalized(stack.reshape(-1, *shape)).ravel()
            for stack, shape in zip(stacks, packing.stacks, strict=True)
        ]
        adam = debias * momentum[matrix_entries:] / (jnp.sqrt(square[matrix_entries:]) + 1e-8)
        weights = jnp.where(jnp.arange(len(weights)) < matrix_entries, shrink * weights, weights)
        weights = weights - rate * jnp.concatenate([*directions, adam])
        return [weights, average + blend * (weights - average), momentum, square]

    def run(vectors: Any, fixed: Parameters, values: Any, observed: Any, *timing: Any) -> Any:
        schedule, keys, start, stop = timing

        def step(j: Any, carried: Any) -> Any:
            vectors, losses = carried
            gradient, found = jax.grad(objective, has_aux=True)(
                vectors[0], fixed, values[j], observed[j], keys[j]
            )
            return update(vectors, gradient, schedule[j]), losses.at[j].set(found)

        losses = jnp.zeros(values.shape[:2], values.dtype)
        return jax.lax.fori_loop(start, stop, step, (vectors, losses))

    return jax.jit(run)
