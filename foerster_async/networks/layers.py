"""Small layers over flat dictionaries of parameters. They take NumPy and JAX arrays alike.

A dense layer `name` owns the matrix `name/w` and the bias `name/b`. The optimizer preconditions
and decays whatever ends in `/w`, so give tables and gains other names.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.contract import MATRIX, Parameters, Shapes


def dense_shapes(name: str, inputs: int, outputs: int) -> Shapes:
    return {name + MATRIX: (inputs, outputs), f"{name}/b": (outputs,)}


def dense(parameters: Parameters, name: str, x: Any) -> Any:
    """An affine map of the last axis, as one flat product: batched ones are slower on a CPU."""
    matrix = parameters[name + MATRIX]
    flat = x.reshape(-1, x.shape[-1]) @ matrix + parameters[f"{name}/b"]
    return flat.reshape(*x.shape[:-1], matrix.shape[-1])


def normalize(x: Any) -> Any:
    """Scale the last axis to a root mean square of one."""
    return x * ((x * x).mean(-1, keepdims=True) + 1e-6) ** -0.5


def initial(
    rng: np.random.Generator, shapes: Shapes, dtype: str, zero: Collection[str] = ()
) -> Parameters:
    """Random matrices that preserve variance. All else, and the layers in `zero`, start at zero."""

    def start(name: str, shape: tuple[int, ...]) -> Array:
        if name.endswith(MATRIX) and name.removesuffix(MATRIX) not in zero:
            return (rng.standard_normal(shape) / np.sqrt(max(shape[-2], 1))).astype(dtype)
        return np.zeros(shape, dtype)

    return {name: start(name, shape) for name, shape in shapes.items()}


def pad_rows(array: Array, size: int) -> Array:
    """`array` with rows of zeros added, up to `size` rows."""
    padded = np.zeros((size, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
