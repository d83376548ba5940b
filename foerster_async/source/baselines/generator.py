"""The source that the baselines train: a network that moves draws of the current one."""

from abc import abstractmethod
from typing import ClassVar

import jax

from foerster_async.networks.contract import FIXED, Batch, Parameters, Shapes
from foerster_async.source.baselines.objective import (
    Objective,
    Values,
    perceptron,
    perceptron_shapes,
)
from foerster_async.source.baselines.surrogate import Surrogate


class SourceGenerator(Objective):
    """Its parameters include the surrogate's, fixed. It starts as the identity."""

    rate = 0.003
    reads_gaps: ClassVar[bool]
    """Whether the surrogate is asked about rows with gaps, and so has to be trained on them."""

    @property
    def surrogate(self) -> Surrogate:
        return Surrogate(self.layout)

    def shapes(self) -> Shapes:
        fixed = {FIXED + name: shape for name, shape in self.surrogate.shapes().items()}
        return perceptron_shapes(2 * len(self.targets), len(self.targets)) | fixed

    def move(self, parameters: Parameters, draws: Values, noise: Values) -> Values:
        return draws + perceptron(
            parameters, draws.__array_namespace__().concat([draws, noise], axis=1)
        )

    def loss(self, parameters: Parameters, batch: Batch, key: jax.Array) -> jax.Array:
        values, observed = batch
        first, second = jax.random.split(key)
        draws = values[:, self.targets]
        targets = self.move(parameters, draws, jax.random.normal(first, draws.shape))
        likelihood = {name: parameters[FIXED + name] for name in self.surrogate.shapes()}
        x, seen = values[:, self.data], observed[:, self.data]
        return jax.numpy.full(len(x), self.misfit(likelihood, targets, x, seen, second))

    @abstractmethod
    def misfit(
        self, likelihood: Parameters, targets: Values, x: Values, seen: Values, key: jax.Array
    ) -> Values:
        """The objective, for a batch of the source's draws and a batch of observations."""
