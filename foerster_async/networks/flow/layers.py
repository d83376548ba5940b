"""The flow's layers. Arrays are (ensemble, features, ...), and an ensemble may be of one.

With the features before the rows, a sum over a few features and the halves of a gate are long
contiguous vectors. On a CPU that is several times faster than many short sums.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.model.supports import Shape
from foerster_async.networks.arrays import Tensor, namespace, product, relu, silu, split
from foerster_async.networks.contract import MATRIX, Parameters

_LARGEST_INPUT = 7.0


@dataclass(frozen=True)
class Weight:
    """A trained parameter: its shape, and the normal that its first values are drawn from."""

    shape: Shape
    sd: float = 0.0
    mean: ArrayLike = 0.0


@dataclass(frozen=True)
class Scope:
    """Names a network's parameters as its layers are made, and keeps the list of them."""

    prefix: str = ""
    weights: dict[str, Weight] = field(default_factory=dict)

    def __truediv__(self, name: str) -> "Scope":
        return Scope(f"{self.prefix}/{name}".lstrip("/"), self.weights)

    def add(self, suffix: str, weight: Weight) -> str:
        self.weights[self.prefix + suffix] = weight
        return self.prefix + suffix


class Linear:
    """It starts out keeping the variance of its inputs, times the square of `gain`."""

    def __init__(
        self, scope: Scope, inputs: int, outputs: int, gain: float = 1.0, bias: bool = True
    ) -> None:
        self.outputs = outputs
        self._matrix = scope.add(MATRIX, Weight((inputs, outputs), gain / max(inputs, 1) ** 0.5))
        self._bias = scope.add("/b", Weight((outputs,))) if bias else None

    def __call__(self, parameters: Parameters, x: Tensor) -> Tensor:
        y = product(parameters[self._matrix], x)
        if self._bias:
            y += parameters[self._bias].reshape(y.shape[:2] + (1,) * (y.ndim - 2))
        return y


class Gated:
    """A gated linear unit, as two maps: splitting one would cost copies in the gradient."""

    def __init__(
        self, scope: Scope, inputs: int, outputs: int, smooth: bool = True, bias: bool = True
    ) -> None:
        self._switch = Linear(scope / "switch", inputs, outputs, bias=bias)
        self._signal = Linear(scope / "signal", inputs, outputs, bias=bias)
        self._activation = silu if smooth else relu

    def __call__(self, parameters: Parameters, x: Tensor) -> Tensor:
        y = self._activation(self._switch(parameters, x))
        y *= self._signal(parameters, x)
        return y


class Residual:
    """A linear layer and `depth` residual blocks, with outputs of about unit size."""

    def __init__(self, scope: Scope, inputs: int, width: int, depth: int) -> None:
        self._first = Linear(scope / "input", inputs, width)
        self._blocks = [
            (Gated(block / "gate", width, width), Linear(block / "out", width, width, gain=0))
            for block in (scope / f"block{number}" for number in range(depth))
        ]

    def __call__(self, parameters: Parameters, x: Tensor) -> Tensor:
        hidden = self._first(parameters, x)
        for gated, out in self._blocks:
            hidden = hidden + out(parameters, gated(parameters, limited(hidden)))
        return normalized(hidden)


def gate(x: Tensor) -> Tensor:
    """Half the features switch the other half."""
    switch, signal = split(x, x.shape[1] // 2, 1)
    y = relu(switch)
    y *= signal
    return y


def normalized(x: Tensor, size: float = 1.0, knee: float = 0.5) -> Tensor:
    """Features scaled to a root mean square that nears `size` once theirs is well past `knee`."""
    return x * (size / namespace(x).sqrt((x * x).sum(1, keepdims=True) / x.shape[1] + knee**2))


def limited(x: Tensor) -> Tensor:
    """Nearly `x`, but bounded. A gate squares its input, so a few would overflow on an outlier."""
    return normalized(x, _LARGEST_INPUT, _LARGEST_INPUT)


def start(weights: dict[str, Weight], ensemble: int, rng: np.random.Generator) -> Parameters:
    """First values for an `ensemble` of so many flows."""
    return {
        name: np.asarray(weight.mean) + weight.sd * rng.standard_normal((ensemble, *weight.shape))
        for name, weight in weights.items()
    }
