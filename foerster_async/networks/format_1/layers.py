"""The flow's layers without an ensemble axis, under the parameter names of the older files."""

import math

from foerster_async.networks.arrays import Tensor, relu, silu
from foerster_async.networks.contract import Parameters, Shapes


def product(matrix: Tensor, x: Tensor) -> Tensor:
    flat = x.reshape(len(x), math.prod(x.shape[1:]))
    return (matrix.T @ flat).reshape(matrix.shape[1], *x.shape[1:])


def affine_shapes(name: str, inputs: int, outputs: int) -> Shapes:
    return {f"{name}/w": (inputs, outputs), f"{name}/b": (outputs,)}


def affine(parameters: Parameters, name: str, x: Tensor) -> Tensor:
    bias = parameters[f"{name}/b"].reshape(-1, *[1] * (x.ndim - 1))
    return product(parameters[f"{name}/w"], x) + bias


def gated_shapes(name: str, inputs: int, outputs: int) -> Shapes:
    return affine_shapes(f"{name}/on", inputs, outputs) | affine_shapes(
        f"{name}/of", inputs, outputs
    )


def gated(parameters: Parameters, name: str, x: Tensor, smooth: bool = True) -> Tensor:
    switch, signal = affine(parameters, f"{name}/on", x), affine(parameters, f"{name}/of", x)
    return (silu if smooth else relu)(switch) * signal
