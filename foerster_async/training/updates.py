"""Gradient updates by SOAP (Vyas and others, 2024), with a running average of the weights.

SOAP is Adam in the principal axes of each matrix's gradients. Compilation is most of the cost of a
short training, and grows with the number of kernels. So matrices are cut into square tiles that
form one stack, all trained parameters travel as one vector, the axes are renewed now and then in
NumPy, and a single compiled loop with traced bounds serves every range of updates and the holdout.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.data.layout import Layout
from foerster_async.model.supports import Array
from foerster_async.networks.contract import (
    FIXED,
    KEPT_NETWORKS,
    Backend,
    Network,
    Parameters,
    Recipe,
)
from foerster_async.networks.devices import jitted, on_cpu, placed
from foerster_async.networks.layers import Shapes, pad_rows
from foerster_async.training.packing import TILE, Packing, State

_NEGLIGIBLE = 1e-7
_ODD_WORD = 0x9E3779B9
_BLOCK_VALUES = 500_000
_LONGEST_BLOCK = 50
_SQUARE_MOMENTUM = 0.99
_MOMENTUM_BY_STEP = (300, 1000), (0.9, 0.95)
"""Early updates must turn quickly, and later ones gain from averaging out noise."""
_EARLY_RENEWALS, RENEWAL = (1, 4, 10, 25), 50


def averaged(state: State) -> Parameters:
    """The weights that inference uses.

    The penalty takes unused ones towards zero. They are set to it, since their products would be
    subnormal numbers, on which some processors are a hundred times slower.
    """
    return {name: np.asarray(value) for name, value in state.items() if name.startswith(FIXED)} | {
        name.removeprefix("average/"): np.where(np.abs(value) < _NEGLIGIBLE, 0, value)
        for name, value in state.items()
        if name.startswith("average/")
    }


class Updater:
    """Runs the updates of one network. It keeps no state of its own."""

    def __init__(self, network: Network, recipe: Recipe) -> None:
        self.network, self.recipe = network, recipe
        self.block = min(
            max(_BLOCK_VALUES // (recipe.batch * network.layout.slots), 1), _LONGEST_BLOCK
        )
        self._packing = Packing(network.shapes())

    def state_shapes(self) -> Shapes:
        packing = self._packing
        shapes = packing.fixed | packing.optimizer
        for part in ("weights/", "average/"):
            shapes |= {part + name: shape for name, shape in packing.trained.items()}
        return shapes

    def start(self, parameters: Parameters) -> State:
        dtype = self.network.backend.dtype
        state = {name: np.zeros(shape, dtype) for name, shape in self._packing.optimizer.items()}
        state["axes"] += np.eye(TILE, dtype=dtype)
        for name, value in parameters.items():
            for part in ("",) if name.startswith(FIXED) else ("weights/", "average/"):
                state[part + name] = np.array(value, dtype)
        return state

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
        packing, losses = self._packing, [np.zeros(0)]
        run = self._runner(state, values, observed, rates, first_step, seed)
        packed = packing.pack(state, "weights/")
        renewals = [j for j in range(start, stop) if _renews(first_step + j)]
        for first, last in itertools.pairwise(sorted({start, *renewals, stop})):
            if first in renewals:
                packed = _with_new_axes(packed)
            packed, found = run(packed, first, last)
            losses.append(found[first:last].mean(1))
        return state | packing.unpack(packed), np.concatenate(losses)

    def losses(self, state: State, values: Array, observed: Array, seed: int) -> Array:
        """(rows,) losses of the averaged weights, from updates at a rate of zero."""
        batch, size = self.recipe.batch, self.block * self.recipe.batch
        packed, losses = self._packing.pack(state, "average/"), [np.zeros(0)]
        for first in range(0, len(values), size):
            count = min(size, len(values) - first)
            data, masks = (
                pad_rows(array[first : first + size], size).reshape(self.block, batch, -1)
                for array in (values, observed)
            )
            run = self._runner(state, data, masks, np.zeros(self.block), first // batch, seed)
            losses.append(run(packed, 0, math.ceil(count / batch))[1].ravel()[:count])
        return np.concatenate(losses)

    def traced(self, state: State) -> Any:
        """The jaxpr of the loop of updates. JAX keeps it for the compilation that follows."""
        nothing = np.zeros((self.block, self.recipe.batch, self.network.layout.slots))
        inputs = self._inputs(state, nothing, nothing, np.zeros(self.block), 0, 0)
        packed = self._packing.pack(state, "weights/")
        with placed(self.network.backend):
            return self._loop().trace(packed, *inputs, np.zeros(2, np.int32)).jaxpr.jaxpr

    def _loop(self) -> Any:
        backend = self.network.backend
        parts = math.gcd(self.recipe.batch, self.recipe.parts) if on_cpu(backend) else 1
        return _compiled(backend, self.network.layout, parts)

    def _runner(
        self, state: State, values: Array, observed: Array, rates: Array, first_step: int, seed: int
    ) -> Callable[[State, int, int], tuple[State, Array]]:
        inputs = self._inputs(state, values, observed, rates, first_step, seed)

        def run(packed: State, start: int, stop: int) -> tuple[State, Array]:
            with placed(self.network.backend):
                bounds = np.array([start, stop], np.int32)
                return jax.device_get(self._loop()(packed, *inputs, bounds))

        return run

    def _inputs(
        self, state: State, values: Array, observed: Array, rates: Array, first_step: int, seed: int
    ) -> tuple[Parameters, tuple[Array, ...]]:
        """The fixed parameters, and what each update of a block gets."""
        backend = self.network.backend
        steps = first_step + np.arange(self.block)
        # A key is a pair of words, and the generator is a cipher: (seed, step) needs no mixing.
        word = np.random.SeedSequence(seed).generate_state(1)[0]
        inertia = np.interp(steps, *_MOMENTUM_BY_STEP)
        schedule = [
            rates * np.sqrt(1 - _SQUARE_MOMENTUM ** (steps + 1)) / (1 - inertia ** (steps + 2)),
            inertia,
            rates * self.recipe.decay,
            np.full(self.block, self.recipe.penalty),
            1 / np.clip(steps / 10, 1, self.recipe.memory),
        ]
        fixed = {name: state[name] for name in self._packing.fixed}
        block = (
            np.asarray(values, backend.dtype),
            np.asarray(observed, bool),
            np.stack([np.full(self.block, word), steps], 1).astype(np.uint32),
            np.stack(schedule, 1).astype(backend.dtype),
        )
        return fixed, block


def _renews(step: int) -> bool:
    return step in _EARLY_RENEWALS or (step > 0 and step % RENEWAL == 0)


def _with_new_axes(packed: State) -> State:
    """Turn each tile's axes so that the spread of its gradients is diagonal in them."""
    if not np.isfinite(packed["spread"]).all():
        return packed
    try:
        # The same as `eigh` here, which OpenBLAS threads: fifty times slower when a core is busy.
        turn, sizes, _ = np.linalg.svd(packed["spread"])
    except np.linalg.LinAlgError:  # LAPACK gives up on about one tile in a million
        return packed
    left, right = turn
    axes = packed["axes"] @ turn
    return packed | {
        "axes": 1.5 * axes - 0.5 * axes @ (axes.mT @ axes),  # or rounding errors would pile up
        "spread": sizes[..., None] * np.eye(TILE, dtype=turn.dtype),
        "tile_momentum": left.mT @ packed["tile_momentum"] @ right,
        "tile_square": left.mT**2 @ packed["tile_square"] @ right**2,
    }


def _adam(momentum: Any, square: Any, gradient: Any, inertia: Any) -> tuple[Any, Any, Any]:
    momentum = inertia * momentum + (1 - inertia) * gradient
    square = _SQUARE_MOMENTUM * square + (1 - _SQUARE_MOMENTUM) * gradient**2
    ahead = inertia * momentum + (1 - inertia) * gradient  # Nesterov
    return momentum, square, ahead * jax.lax.rsqrt(square + 1e-14)


@functools.lru_cache(maxsize=KEPT_NETWORKS)
def _compiled(backend: Backend, layout: Layout, parts: int) -> Callable[..., Any]:
    network = backend.build(layout)
    packing = Packing(network.shapes())
    tiles, entries = packing.tiles(), packing.matrix_entries
    untile = np.argsort(tiles, None)[tiles.size - entries :]

    def objective(weights: Any, fixed: Parameters, values: Any, observed: Any, key: Any) -> Any:
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        losses = network.loss(packing.split(weights) | fixed, values, observed, key)
        return losses.mean(), losses

    def gradient_of(weights: Any, fixed: Parameters, values: Any, observed: Any, key: Any) -> Any:
        of_rows = functools.partial(jax.grad(objective, has_aux=True), weights, fixed)
        if parts == 1:
            return of_rows(values, observed, key)

        def add(total: Any, part: Any) -> Any:
            gradient, losses = of_rows(*part)
            return total + gradient / parts, losses

        keys = key + np.outer(range(parts), [_ODD_WORD, 0]).astype(np.uint32)
        cut = (array.reshape(parts, -1, array.shape[-1]) for array in (values, observed))
        total, losses = jax.lax.scan(add, jnp.zeros_like(weights), (*cut, keys))
        return total, losses.ravel()

    def update(old: State, transposed: Any, gradient: Any, schedule: Any) -> State:
        rate, inertia, shrink, penalty, blend = schedule
        new, weights = dict(old), old["weights"]
        (left, right), (left_back, right_back) = old["axes"], transposed
        gradient += penalty * weights
        norm = jnp.sqrt(gradient @ gradient)
        gradient = jnp.where(jnp.isfinite(norm), gradient / jnp.maximum(norm, 1), 0)
        turned = left_back @ (gradient[tiles] * (tiles >= 0)) @ right
        both = jnp.stack([turned, turned.mT])
        new["spread"] = 0.98 * old["spread"] + both @ both.mT
        new["tile_momentum"], new["tile_square"], step = _adam(
            old["tile_momentum"], old["tile_square"], turned, inertia
        )
        new["momentum"], new["square"], rest = _adam(
            old["momentum"], old["square"], gradient[entries:], inertia
        )
        step = (left @ step @ right_back).ravel()[untile]
        change = jnp.concatenate([rate * step + shrink * weights[:entries], rate * rest])
        new["weights"] = weights - change
        new["average"] = old["average"] + blend * (new["weights"] - old["average"])
        return new

    def run(packed: State, fixed: Parameters, block: Any, bounds: Any) -> Any:
        transposed = packed["axes"].mT

        def step(j: Any, carried: Any) -> Any:
            packed, losses = carried
            *batch, schedule = (
                jax.lax.dynamic_index_in_dim(part, j, 0, False, allow_negative_indices=False)
                for part in block
            )
            gradient, found = gradient_of(packed["weights"], fixed, *batch)
            return update(packed, transposed, gradient, schedule), losses.at[j].set(found)

        losses = jnp.zeros(block[1].shape[:2], packed["weights"].dtype)
        return jax.lax.fori_loop(bounds[0], bounds[1], step, (packed, losses))

    return jitted(run, quickly=True)
