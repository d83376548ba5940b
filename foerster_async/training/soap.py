"""SOAP (Vyas and others, 2024): Adam in the eigenbases of each matrix's gradient covariances.

Matrices are cut into square tiles, and each tile has a basis for its rows and one for its columns.
All tiles form one stack, so the compiled code does not grow with the number of layers.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from foerster_async.model.supports import Array
from foerster_async.training.packing import Packing, Vector

TILE = 32
_COVARIANCE_DECAY, _SECOND_MOMENT_DECAY = 0.98, 0.99
_MOMENTUM = optax.linear_schedule(0.9, 0.95, transition_steps=700, transition_begin=300)
"""Early updates must turn quickly, and later ones gain from averaging out noise."""
_EARLY_REFRESHES, _REFRESH_EVERY = (1, 4, 10, 25), 50
"""The updates before which the bases are computed again."""


class SoapState(NamedTuple):
    bases: Vector
    """(2, tiles, TILE, TILE): eigenvectors as columns, for the tiles' rows and columns."""
    covariances: Vector
    """The same shape: running sums of G G' and G' G, for gradients G in those bases."""
    adam: optax.ScaleByAdamState
    """Its moments are pairs: the tiles in their bases, and all the other parameters."""


def scale_by_soap(packing: Packing, weight_decay: float) -> optax.GradientTransformation:
    """The preconditioned gradient, not yet negated, for parameters that are one vector.

    Only matrices decay.
    """
    tiles, end = _tile_indices(packing), packing.matrix_size
    untile = np.argsort(tiles, None)[tiles.size - end :]

    def init(weights: Vector) -> SoapState:
        zeros = functools.partial(np.zeros, dtype=weights.dtype)
        moments = zeros(tiles.shape), zeros(packing.size - end)
        square = zeros((2, *tiles.shape))
        adam = optax.ScaleByAdamState(np.zeros((), np.int32), moments, moments)
        return SoapState(square + np.eye(TILE, dtype=weights.dtype), square, adam)

    def update(
        gradient: Vector, state: SoapState, weights: Vector | None = None
    ) -> tuple[Vector, SoapState]:
        gradient, count = jnp.asarray(gradient), state.adam.count
        if end:
            due = jnp.any(count == np.array(_EARLY_REFRESHES)) | (count % _REFRESH_EVERY == 0)
            state = jax.lax.cond(due & (count > 0), _refreshed, lambda same: same, state)
        left, right = state.bases
        rotated = left.mT @ (gradient[tiles] * (tiles >= 0)) @ right
        # A product with a stored transpose is three times as fast as one that transposes.
        turned = jax.lax.optimization_barrier(rotated.mT)
        products = jnp.stack([rotated @ turned, turned @ rotated])
        covariances = _COVARIANCE_DECAY * state.covariances + products
        (step, rest), moments = _nadam((rotated, gradient[end:]), state.adam)
        step = (left @ step @ right.mT).ravel()[untile]
        if weight_decay and weights is not None:
            step += weight_decay * weights[:end]
        return jnp.concatenate([step, rest]), SoapState(state.bases, covariances, moments)

    return optax.GradientTransformation(init, update)


def scale_tree_by_soap(weight_decay: float) -> optax.GradientTransformation:
    """The same for any pytree, in which each leaf whose last two axes exceed 1 is a matrix."""

    def by_name(tree: optax.Params) -> dict[str, Vector]:
        return {str(i): jnp.asarray(leaf) for i, leaf in enumerate(jax.tree.leaves(tree))}

    def packing_of(leaves: dict[str, Vector]) -> Packing:
        shapes = {name: leaf.shape for name, leaf in leaves.items()}
        return Packing(shapes, lambda name: min((1, 1, *shapes[name])[-2:]) > 1)

    def init(params: optax.Params) -> SoapState:
        packing = packing_of(leaves := by_name(params))
        return scale_by_soap(packing, weight_decay).init(packing.join(leaves))

    def update(
        updates: optax.Updates, state: SoapState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, SoapState]:
        if weight_decay and params is None:
            raise ValueError("With a weight_decay, update() needs the parameters too.")
        packing = packing_of(leaves := by_name(updates))
        weights = packing.join(by_name(params)) if weight_decay else None
        soap = scale_by_soap(packing, weight_decay)
        direction, state = soap.update(packing.join(leaves), state, weights)
        found = packing.split(direction)
        ordered = [found[name].astype(leaf.dtype) for name, leaf in leaves.items()]
        return jax.tree.unflatten(jax.tree.structure(updates), ordered), state

    return optax.GradientTransformation(init, update)


def _nadam(
    gradients: tuple[Vector, Vector], state: optax.ScaleByAdamState
) -> tuple[tuple[Vector, Vector], optax.ScaleByAdamState]:
    """optax's `scale_by_adam(nesterov=True)`, whose four divisions an element are slow on a CPU."""
    count = (state.count + 1).astype(gradients[0].dtype)
    decay = jnp.asarray(_MOMENTUM(state.count), count.dtype)
    first = optax.tree.update_moment(gradients, state.mu, decay, 1)
    second = optax.tree.update_moment(gradients, state.nu, _SECOND_MOMENT_DECAY, 2)
    kept, fresh, unbiased = jax.lax.optimization_barrier(
        (
            decay / (1 - decay ** (count + 1)),
            (1 - decay) / (1 - decay**count),
            1 / (1 - _SECOND_MOMENT_DECAY**count),
        )
    )

    def step(gradient: Vector, mean: Vector, square: Vector) -> Vector:
        return (kept * mean + fresh * gradient) * jax.lax.rsqrt(unbiased * square + 1e-14)

    moments = optax.ScaleByAdamState(state.count + 1, first, second)
    return jax.tree.map(step, gradients, first, second), moments


def _refreshed(state: SoapState) -> SoapState:
    """Rotate the bases so that the covariances are diagonal in them, and Adam's moments along."""
    identity = jnp.eye(TILE, dtype=state.bases.dtype)
    # The SVD of a covariance is its eigendecomposition. OpenBLAS runs `eigh` on several threads,
    # which is fifty times slower when a core is busy.
    rotation, variances, _ = jnp.linalg.svd(jnp.nan_to_num(state.covariances, posinf=0, neginf=0))
    # LAPACK gives up on about one tile in a million, which then keeps its basis.
    found = jnp.isfinite(variances[..., :1, None])
    rotation = jnp.where(found, rotation, identity)
    covariances = jnp.where(found, variances[..., None] * identity, state.covariances)
    bases = state.bases @ rotation
    bases = 1.5 * bases - 0.5 * bases @ (bases.mT @ bases)  # a Newton step keeps them orthogonal
    left, right = rotation
    (first, other_first), (second, other_second) = state.adam.mu, state.adam.nu
    adam = state.adam._replace(
        mu=(left.mT @ first @ right, other_first),
        nu=(left.mT**2 @ second @ right**2, other_second),
    )
    return SoapState(bases, covariances, adam)


def _tile_indices(packing: Packing) -> Array:
    """(tiles, TILE, TILE) positions in the vector, with -1 for padding."""
    tiles, start = [np.zeros((0, TILE, TILE), np.int32)], 0
    for shape in packing.matrices.values():
        rows, columns = shape[-2:]
        positions = start + np.arange(math.prod(shape), dtype=np.int32).reshape(-1, rows, columns)
        padding = ((0, 0), (0, -rows % TILE), (0, -columns % TILE))
        padded = np.pad(positions, padding, constant_values=-1)
        cut = padded.reshape(-1, TILE, padded.shape[2] // TILE, TILE)
        tiles.append(cut.swapaxes(1, 2).reshape(-1, TILE, TILE))
        start += positions.size
    return np.concatenate(tiles)
