"""A loss that the training loop can minimise, though it is no backend: it draws no posteriors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import numpy as np

from foerster_async.backends import Flow
from foerster_async.data.layout import TARGET, Layout
from foerster_async.model.supports import Array
from foerster_async.networks.arrays import silu
from foerster_async.networks.contract import (
    FIXED,
    Backend,
    Batch,
    Hyperparameters,
    MaskedRows,
    Parameters,
    Shapes,
)
from foerster_async.networks.layers import dense, dense_shapes, initial

Values = Array | jax.Array
WIDTH = 64
_PRIOR_PRECISION = 10
"""Of the normal prior on each weight."""


@dataclass(frozen=True)
class Objective(ABC):
    """Equal ones share compiled code."""

    layout: Layout
    backend: ClassVar[Backend] = Flow()
    """Only for its precision and its device."""
    rate: ClassVar[float]

    @property
    @abstractmethod
    def batch(self) -> int: ...

    @abstractmethod
    def shapes(self) -> Shapes: ...

    @abstractmethod
    def loss(self, parameters: Parameters, batch: Batch, key: jax.Array) -> jax.Array: ...

    def batches(self, mix: Sequence[MaskedRows], rng: np.random.Generator) -> Batch:
        return mix[0].values, mix[0].observed

    def initialize(self, rng: np.random.Generator) -> Parameters:
        trained = {name: s for name, s in self.shapes().items() if not name.startswith(FIXED)}
        return initial(rng, trained, self.backend.dtype, zero=("last", "skip"))

    def hyperparameters(self, updates: int, rows: int) -> Hyperparameters:
        return Hyperparameters(self.batch, self.rate, updates, penalty=_PRIOR_PRECISION / rows)

    @property
    def targets(self) -> Array:
        return np.flatnonzero(self.layout.role == TARGET)

    @property
    def data(self) -> Array:
        return np.flatnonzero(self.layout.role != TARGET)


def perceptron_shapes(inputs: int, outputs: int) -> Shapes:
    layers = ("first", inputs, WIDTH), ("second", WIDTH, WIDTH), ("third", WIDTH, WIDTH)
    ends = ("last", WIDTH, outputs), ("skip", inputs, outputs)
    return {n: shape for layer in (*layers, *ends) for n, shape in dense_shapes(*layer).items()}


def perceptron(parameters: Parameters, x: Values) -> Values:
    """Three residual layers beside a linear map, which is what extrapolates."""
    hidden = silu(dense(parameters, "first", x))
    for name in "second", "third":
        hidden = hidden + silu(dense(parameters, name, hidden))
    return dense(parameters, "last", hidden) + dense(parameters, "skip", x)
