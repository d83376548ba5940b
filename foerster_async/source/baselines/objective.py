"""A loss that the training loop can minimise, though it is no backend: it draws no posteriors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

import numpy as np

from foerster_async.data.layout import TARGET, Layout
from foerster_async.model.supports import Array
from foerster_async.networks.contract import FIXED, Network, Parameters, Recipe
from foerster_async.networks.layers import Shapes, dense, dense_shapes, initial, silu

WIDTH = 64
_PRIOR_PRECISION = 10


@dataclass(frozen=True)
class Objective(ABC):
    """It stands in for both the settings and the network, so equal ones share compiled code."""

    layout: Layout
    dtype: ClassVar[str] = "float32"
    device: ClassVar[None] = None
    rate: ClassVar[float]

    @property
    @abstractmethod
    def batch(self) -> int: ...

    @abstractmethod
    def shapes(self) -> Shapes: ...

    @abstractmethod
    def loss(self, parameters: Parameters, values: Any, observed: Any, key: Any) -> Any: ...

    def initialize(self, rng: np.random.Generator) -> Parameters:
        trained = {name: s for name, s in self.shapes().items() if not name.startswith(FIXED)}
        return initial(rng, trained, self.dtype, zero=("last", "skip"))

    def recipe(self, updates: int, rows: int) -> Recipe:
        return Recipe(self.batch, self.rate, updates, penalty=_PRIOR_PRECISION / rows)

    @property
    def targets(self) -> Array:
        return np.flatnonzero(self.layout.role == TARGET)

    @property
    def data(self) -> Array:
        return np.flatnonzero(self.layout.role != TARGET)

    @property
    def backend(self) -> Self:
        return self

    def build(self, layout: Layout) -> Self:
        return self

    def as_network(self) -> Network:
        return cast(Network, self)


def perceptron_shapes(inputs: int, outputs: int) -> Shapes:
    layers = ("first", inputs, WIDTH), ("second", WIDTH, WIDTH), ("third", WIDTH, WIDTH)
    ends = ("last", WIDTH, outputs), ("skip", inputs, outputs)
    return {n: shape for layer in (*layers, *ends) for n, shape in dense_shapes(*layer).items()}


def perceptron(parameters: Parameters, x: Any) -> Any:
    """Three residual layers beside a linear map, which is what extrapolates."""
    hidden = silu(dense(parameters, "first", x))
    for name in "second", "third":
        hidden = hidden + silu(dense(parameters, name, hidden))
    return dense(parameters, "last", hidden) + dense(parameters, "skip", x)
