"""Layers whose first axis is the features, for NumPy and JAX alike.

With rows last, sums over a few features and the halves of a gate are contiguous vectors of rows,
which is several times faster on a CPU than many short sums.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from foerster_async.backends.contract import Parameters
from foerster_async.backends.layers import MATRIX, Shapes, dense_shapes, silu


def namespace(array: Any) -> Any:
    return array.__array_namespace__()


def product(matrix: Any, x: Any) -> Any:
    """`matrix` is (inputs, outputs) and `x` is (inputs, ...)."""
    flat = x.reshape(len(x), math.prod(x.shape[1:]))
    # OpenBLAS shares a larger product among threads, which takes 15 ms if a core is busy.
    step = max(2**18 // max(matrix.size, 1) // 16, 1) * 16
    if not (type(matrix) is type(x) is np.ndarray and flat.shape[1] > step):
        return (matrix.T @ flat).reshape(matrix.shape[1], *x.shape[1:])
    out = np.empty((matrix.shape[1], flat.shape[1]), np.result_type(matrix, x))
    whole = flat.shape[1] // step * step
    blocks = [a[:, :whole].reshape(len(a), whole // step, step).swapaxes(0, 1) for a in (flat, out)]
    np.matmul(matrix.T, blocks[0], out=blocks[1])
    np.matmul(matrix.T, flat[:, whole:], out=out[:, whole:])
    return out.reshape(matrix.shape[1], *x.shape[1:])


def affine(parameters: Parameters, name: str, x: Any) -> Any:
    y = product(parameters[name + MATRIX], x)
    y += parameters[f"{name}/b"].reshape(-1, *[1] * (x.ndim - 1))
    return y


def gate(x: Any) -> Any:
    """Half the features switch the other half."""
    switch, signal = namespace(x).split(x, 2)
    return silu(switch) * signal


def gated_shapes(name: str, inputs: int, outputs: int) -> Shapes:
    switch, signal = (dense_shapes(f"{name}/{part}", inputs, outputs) for part in ("on", "of"))
    return switch | signal


def gated(parameters: Parameters, name: str, x: Any) -> Any:
    """A gate between two affine maps. One map cut in two would cost copies in the gradient."""
    return silu(affine(parameters, f"{name}/on", x)) * affine(parameters, f"{name}/of", x)


def unit(x: Any) -> Any:
    """Features scaled to a root mean square of about one at most."""
    return x / namespace(x).sqrt((x * x).mean(0) + 0.25)


def log_sum_exp(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        top = x.max(0)
        return top + np.log(np.exp(x - top).sum(0))
    import jax

    return jax.nn.logsumexp(x, 0)


def iterate(count: int, step: Callable[[Any], Any], state: tuple[Any, ...]) -> tuple[Any, ...]:
    """`step` applied `count` times. JAX compiles it once."""
    if isinstance(state[0], np.ndarray):
        for _ in range(count):
            state = step(state)
        return state
    import jax

    return jax.lax.fori_loop(0, count, lambda _, carried: step(carried), state)
