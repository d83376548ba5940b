"""An optax state as plain arrays, which a file can hold, and back.

Each leaf is named by its path in the state, such as `0/mu/encoder/w`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from foerster_async.model.supports import Array


def stored_state(state: optax.OptState) -> dict[str, Array]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): _plain(leaf)
        for path, leaf in jax.tree.leaves_with_path(state)
    }


def restored_state(fresh: optax.OptState, stored: dict[str, Array]) -> tuple[optax.OptState, bool]:
    """The `stored` state and True, if it has the names and shapes of `fresh`, or else `fresh`.

    What `optax.inject_hyperparams` keeps in the state is a setting, and so comes from `fresh`.
    """
    arrays = stored_state(fresh)
    fits = {n: a.shape for n, a in arrays.items()} == {n: a.shape for n, a in stored.items()}
    if fits:
        arrays |= {n: a for n, a in stored.items() if "hyperparams" not in n.split("/")}
    leaves, structure = jax.tree.flatten(fresh)
    pairs = zip(arrays.values(), leaves, strict=True)
    return jax.tree.unflatten(structure, [_like(array, leaf) for array, leaf in pairs]), fits


def _is_key(leaf: ArrayLike) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: ArrayLike) -> Array:
    """Random keys become their words, and types that NumPy lacks, such as bfloat16, float32."""
    array = np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
    return array if array.dtype.kind in "biufc" else array.astype(np.float32)


def _like(array: Array, leaf: ArrayLike) -> ArrayLike:
    if _is_key(leaf):
        return jax.random.wrap_key_data(
            jnp.asarray(array, np.uint32), impl=jax.random.key_impl(leaf)
        )
    return array.astype(jax.dtypes.result_type(leaf))
