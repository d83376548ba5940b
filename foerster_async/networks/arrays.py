"""The few operations that NumPy and JAX spell differently.

Networks are written once, for both. JAX runs them in training. NumPy runs them for queries, where
it is as fast on layers this small, and where no mask or size then costs a compilation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array

Tensor: TypeAlias = Array
"""A NumPy array, or a JAX one in its place."""
State = TypeVar("State", bound=tuple[Any, ...])
_ZEROS = np.zeros(2**18, np.float32)
"""For `relu` to compare with."""
_UNTHREADED = 2**18
"""OpenBLAS shares a product of more terms among threads, which takes 15 ms if a core is busy."""


def namespace(array: Tensor) -> Any:
    """`numpy` or `jax.numpy`."""
    return np if isinstance(array, np.ndarray) else array.__array_namespace__()


def product(matrix: Tensor, x: Tensor) -> Tensor:
    """(ensemble, outputs, ...) from (ensemble, inputs, outputs) and (ensemble, inputs, ...)."""
    members, inputs, outputs = matrix.shape
    rest = x.shape[2:]
    flat, shape = x.reshape(len(x), inputs, math.prod(rest)), (members, outputs, *rest)
    if flat.size * outputs <= _UNTHREADED or not type(matrix) is type(flat) is np.ndarray:
        return (matrix.mT @ flat).reshape(shape)
    size = max(_UNTHREADED // (inputs * outputs), 16)
    out = np.empty((members, outputs, flat.shape[2]), np.result_type(matrix, flat))
    cut = flat.shape[2] // size * size
    source, target = (a[..., :cut].reshape(*a.shape[:2], -1, size) for a in (flat, out))
    np.matmul(matrix.mT[:, None], source.swapaxes(1, 2), target.swapaxes(1, 2))
    np.matmul(matrix.mT, flat[..., cut:], out[..., cut:])
    return out.reshape(shape)


def join(parts: Sequence[Tensor]) -> Tensor:
    """Along the features, which are axis 1. The other axes are broadcast."""
    xp = next((namespace(part) for part in parts if not isinstance(part, np.ndarray)), np)
    shapes = {(part.shape[0], 1, *part.shape[2:]) for part in parts}
    if len(shapes) > 1:
        members, _, *rest = np.broadcast_shapes(*shapes)
        parts = [xp.broadcast_to(part, (members, part.shape[1], *rest)) for part in parts]
    return xp.concatenate(parts, 1)


def stack(parts: Sequence[Tensor]) -> Tensor:
    """Along a new axis 2, after broadcasting them."""
    if not all(isinstance(part, np.ndarray) for part in parts):
        xp = next(namespace(part) for part in parts if not isinstance(part, np.ndarray))
        return xp.stack(xp.broadcast_arrays(*parts), 2)
    shape = np.broadcast(*parts).shape  # NumPy's own functions take ten times as long
    out = np.empty((*shape[:2], len(parts), *shape[2:]), parts[-1].dtype)
    for position, part in enumerate(parts):
        out[:, :, position] = part
    return out


def split(x: Tensor, size: int, count: int) -> list[Tensor]:
    """`count` runs of `size` features, and the rest."""
    ends = [size * (run + 1) for run in range(count)]
    if isinstance(x, np.ndarray):  # its own `split` is slow, as is JAX's gradient of a slice
        return [x[:, end - size : end] for end in ends] + [x[:, ends[-1] :]]
    return namespace(x).split(x, ends, 1)


def take(x: Tensor, indices: Tensor) -> Tensor:
    """Along the last axis."""
    return namespace(x).take(x, indices, -1, mode="clip")


def segment_sum(x: Tensor, segments: Tensor, count: int) -> Tensor:
    """Sums along the last axis. `segments` is sorted, and has each number below `count`."""
    if isinstance(x, np.ndarray):
        return np.add.reduceat(x, np.searchsorted(segments, np.arange(count)), -1)
    import jax

    return jax.ops.segment_sum(x.T, segments, count, indices_are_sorted=True, mode="clip").T


def clipped(x: Tensor, limit: float) -> Tensor:
    """Within `limit` of zero. NaN stays NaN."""
    return namespace(x).minimum(namespace(x).maximum(x, -limit), limit)


def present(x: Tensor) -> tuple[Tensor, Tensor]:
    """From values with NaN in their gaps: the values with zero there, and flags of presence."""
    there = x == x
    return namespace(x).where(there, x, 0), there.astype(x.dtype)


def sum_members(x: Tensor) -> Tensor:
    """The sum over a plate's members, which are axis 2 of (ensemble, features, members, blocks)."""
    if isinstance(x, np.ndarray):
        return x.sum(2)
    # Written as a product so that XLA stores the gradient. For a plain sum it would compute the
    # gradient again for each member.
    ensemble, features, members, blocks = x.shape
    ones = np.tile(np.repeat(np.eye(features, dtype=x.dtype), members, 0), (ensemble, 1, 1))
    return product(ones, x.reshape(ensemble, features * members, blocks))


def silu(x: Tensor) -> Tensor:
    half = 0.5 * x
    y = namespace(x).tanh(half)
    y += 1
    y *= half
    return y


def relu(x: Tensor) -> Tensor:
    if not isinstance(x, np.ndarray):
        return namespace(x).where(x > 0, x, 0)
    # A maximum is three times as fast against an array as against a number.
    return np.maximum(x, _ZEROS[: x.size].reshape(x.shape) if x.size <= _ZEROS.size else 0)


def log_sum_exp(x: Tensor, axis: int) -> Tensor:
    if isinstance(x, np.ndarray):
        top = x.max(axis, keepdims=True)
        return top.squeeze(axis) + np.log(np.exp(x - top).sum(axis))
    import jax

    return jax.nn.logsumexp(x, axis)


def erf(x: Tensor) -> Tensor:
    if isinstance(x, np.ndarray):
        return scipy.special.erf(x)
    import jax

    return jax.lax.erf(x)


def iterate(going: Callable[[State], Any], step: Callable[[State], State], state: State) -> State:
    """A while loop. It is `lax.while_loop` unless the last item of `state` is a NumPy array."""
    if isinstance(state[-1], np.ndarray):
        while going(state):
            state = step(state)
        return state
    import jax

    return jax.lax.while_loop(going, step, state)
