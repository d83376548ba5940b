"""The networks of a learned trial likelihood, as the training loop sees them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from foerster_async.data.layout import Layout
from foerster_async.errors import UnsupportedError
from foerster_async.model.distributions.conditional import Coded, Conditional
from foerster_async.model.supports import Array, Shape
from foerster_async.networks.arrays import namespace
from foerster_async.networks.contract import Backend, Hyperparameters, Parameters
from foerster_async.runtime.arguments import whole_number

Example = tuple[Array, Coded]
"""For one number of each trial: the (trials, features) that it depends on, and its values."""
RATE, FEWEST_UPDATES, MOST_UPDATES, PASSES = 0.01, 500, 6000, 30
BATCH, LARGEST_BATCH = 512, 16_384
"""Past the most updates, more trials make larger batches. With fewer passes instead, the noise of
the updates would hide what those trials add."""
PRIOR_PRECISION = 10.0
"""Of a normal prior on each weight. An error in one trial's likelihood adds up over all trials, so
a smooth fit matters more than a close one."""
SPARSITY, NEGLIGIBLE = 5.0, 0.02
"""Each feature costs this times the log of its squared weights, beyond a negligible size. That
removes the inputs that a number does not depend on, and hardly shrinks the others."""


@dataclass(frozen=True, kw_only=True)
class TrialLikelihood(Backend):
    """Learns the likelihood of one trial of a `repeat`, and hands it to the samplers.

    It is for trials that have no density, in a simulator whose other sites all have one.

    Args:
        width: The units in each of the two hidden layers, for each number that a trial gives.
    """

    width: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "width", whole_number("width", self.width, low=1))

    def sized(self, layout: Layout, rows: int | None, seconds: float | None = None) -> Self:
        return self

    def build(self, layout: Layout) -> NoReturn:
        raise UnsupportedError(
            "This needs a network of the posterior, and this model has learned the likelihood of "
            "one trial instead. Train one with fa.train(task, fa.backends.Flow())."
        )


@dataclass(frozen=True)
class TrialNetwork:
    """A network for each number that a trial gives, to be trained on so many `trials`."""

    backend: TrialLikelihood
    conditionals: tuple[Conditional, ...]
    trials: int

    def hyperparameters(self) -> Hyperparameters:
        seen = PASSES * self.trials
        batch = int(np.clip(BATCH * round(seen / (BATCH * MOST_UPDATES)), BATCH, LARGEST_BATCH))
        updates = int(np.clip(seen // batch, FEWEST_UPDATES, MOST_UPDATES))
        return Hyperparameters(batch, RATE, updates, 0.0, PRIOR_PRECISION / self.trials)

    def shapes(self) -> dict[str, Shape]:
        return {
            f"{number}/{name}": shape
            for number, conditional in enumerate(self.conditionals)
            for name, shape in conditional.shapes(self.backend.width).items()
        }

    def initialize(self, rng: np.random.Generator) -> Parameters:
        """The output layers start at zero, which gives about a standard normal."""
        return {
            name: rng.standard_normal(shape) / math.sqrt(shape[0])
            if name.endswith(("first/w", "second/w"))
            else np.zeros(shape)
            for name, shape in self.shapes().items()
        }

    def loss(self, parameters: Parameters, batch: Sequence[Example], key: Any) -> Any:
        total: Any = 0.0
        for number, (features, coded) in enumerate(batch):
            conditional, weights = self.conditionals[number], weights_of(parameters, number)
            xp = namespace(features)
            fields = conditional.parameters(xp, weights, features.T)
            squares = sum((weights[name] ** 2).sum(1) for name in ("first/w", "shortcut/w"))
            total += SPARSITY / self.trials * xp.log1p(squares / NEGLIGIBLE**2).sum()
            total -= conditional.log_density(xp, fields, coded)
        return total


def weights_of(parameters: Mapping[str, Array], number: int) -> dict[str, Array]:
    """Those of one number's network."""
    prefix = f"{number}/"
    return {n.removeprefix(prefix): a for n, a in parameters.items() if n.startswith(prefix)}
