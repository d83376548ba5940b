"""Layers whose first axis is the features, for NumPy and JAX alike.

With rows last, sums over a few features and the halves of a gate are contiguous vectors of rows,
which is several times faster on a CPU than many short sums.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array
from foerster_async.networks.contract import Parameters
from foerster_async.networks.layers import MATRIX, Shapes, dense_shapes

_FEW_ROWS, _UNTHREADED = 16, 2**18


def namespace(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else array.__array_namespace__()


def product(matrix: Any, x: Any) -> Any:
    """`matrix` is (inputs, outputs) and `x` is (inputs, ...).

    In NumPy, an ensemble's matrices may come stacked. Each takes an even part of the last axis.
    """
    if x.ndim == matrix.ndim == 2 and x.shape[1] <= _FEW_ROWS:
        return matrix.T @ x
    shape = matrix.shape[-1], *x.shape[1:]
    if not type(matrix) is type(x) is np.ndarray:
        return (matrix.T @ x.reshape(len(x), math.prod(x.shape[1:]))).reshape(shape)
    flows = len(matrix) if matrix.ndim == 3 else 1
    if x.shape[1:] == (flows,):
        return np.matmul(x.T[:, None], matrix)[:, 0].T
    if flows > 1 and x.ndim > 2:
        turned = x.swapaxes(1, -1)
        flat = product(matrix, turned.reshape(len(x), -1))
        return flat.reshape(len(flat), *turned.shape[1:]).swapaxes(1, -1)
    out = np.empty(shape, np.result_type(matrix, x))
    for source, target in blocks(x, out, flows):
        np.matmul(matrix.mT[..., None, :, :], source, target)
    return out


def blocks(x: Array, out: Array, flows: int) -> list[tuple[Array, Array]]:
    """Views, (flows, blocks, features, rows), that cut a product from `x` into `out` into parts.

    OpenBLAS would share a larger one among threads, which takes 15 ms if a core is busy.
    """
    rows = math.prod(x.shape[1:]) // flows
    most = max(_UNTHREADED // max(len(x) * len(out), 1), _FEW_ROWS)
    fewest = max(-(-rows // most), 1)
    for count in range(fewest, fewest + 4):
        if not rows % count:
            return [(_cut(x, flows, count), _cut(out, flows, count))]
    x, out = x.reshape(len(x), flows, rows), out.reshape(len(out), flows, rows)
    whole = rows // most * most
    return [
        (_cut(x[..., part], flows, count), _cut(out[..., part], flows, count))
        for part, count in ((slice(whole), whole // most), (slice(whole, None), 1))
    ]


def _cut(x: Array, flows: int, count: int) -> Array:
    rows = math.prod(x.shape[1:]) // (flows * count)
    return x.reshape(len(x), flows, count, rows).transpose(1, 2, 0, 3)


def by_row(parameter: Any, axes: int, rows: int) -> Any:
    """A parameter of so many `axes`, or a stack of them, transposed to go with (..., rows)."""
    if parameter.ndim == axes:
        return parameter.T[..., None]
    return parameter.T if len(parameter) == rows else parameter.T.repeat(rows // len(parameter), -1)


def affine(parameters: Parameters, name: str, x: Any) -> Any:
    y = product(parameters[name + MATRIX], x)
    bias = by_row(parameters[name + "/b"], 1, x.shape[-1])
    y += bias if x.ndim == 2 else bias[:, None]
    return y


def pieces(x: Any, size: int, count: int) -> list[Any]:
    """`count` pieces and the rest. NumPy's `split` is slow, and so is JAX's gradient of slices."""
    starts = range(0, size * count + 1, size) if size else [0] * (count + 1)
    if isinstance(x, np.ndarray):
        return [x[start : start + size] for start in starts[:-1]] + [x[starts[-1] :]]
    return namespace(x).split(x, list(starts[1:]))


def halves(x: Any) -> list[Any]:
    return pieces(x, len(x) // 2, 1)


def _switched(switch: Any, signal: Any) -> Any:
    """silu(switch) * signal, in place where that is possible."""
    half = 0.5 * switch
    result = namespace(half).tanh(half)
    result += 1
    result *= half
    result *= signal
    return result


def _hinged(switch: Any, signal: Any) -> Any:
    """relu(switch) * signal, which `Room.decode` does in a sixth of the smooth form's time."""
    return namespace(switch).where(switch > 0, switch, 0) * signal


def gate(x: Any) -> Any:
    """Half the features switch the other half."""
    return _hinged(*halves(x))


def gated_shapes(name: str, inputs: int, outputs: int) -> Shapes:
    switch, signal = (dense_shapes(f"{name}/{part}", inputs, outputs) for part in ("on", "of"))
    return switch | signal


def gated(parameters: Parameters, name: str, x: Any, smooth: bool = True) -> Any:
    """A gate between two affine maps. One map cut in two would cost copies in the gradient."""
    switch, signal = affine(parameters, f"{name}/on", x), affine(parameters, f"{name}/of", x)
    return (_switched if smooth else _hinged)(switch, signal)


def gated_where(parameters: Parameters, name: str, x: Any, present: Any) -> Any:
    """`gated` times `present`, for many members: masks and biases cost no pass over the outputs."""
    xp = namespace(x)
    x = xp.concatenate([x * present, present[None]])
    switch, signal = (
        xp.concatenate(
            [parameters[f"{name}/{part}/w"], parameters[f"{name}/{part}/b"][..., None, :]], -2
        )
        for part in ("on", "of")
    )
    return _switched(product(switch, x), product(signal, x))


def unit(x: Any) -> Any:
    """Features scaled to a root mean square of about one at most."""
    return x / namespace(x).sqrt((x * x).sum(0) / len(x) + 0.25)


def limited(x: Any, size: float) -> Any:
    """Nearly `x` where its root mean square is well below `size`, and never above that."""
    return unit(x * (0.5 / size)) * size


def log_sum_exp(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        top = x.max(0)
        return top + np.log(np.exp(x - top).sum(0))
    import jax

    return jax.nn.logsumexp(x, 0)


def erf(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return scipy.special.erf(x)
    import jax

    return jax.lax.erf(x)


def iterate(count: int, step: Callable[[Any], Any], state: tuple[Any, ...]) -> tuple[Any, ...]:
    """`step` applied `count` times. JAX compiles it once."""
    if isinstance(state[0], np.ndarray):
        for _ in range(count):
            state = step(state)
        return state
    import jax

    return jax.lax.fori_loop(0, count, lambda _, carried: step(carried), state)
