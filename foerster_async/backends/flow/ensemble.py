"""An even mixture of flows that start from different weights.

Each fits the noise of a small bank in its own way, and the mixture averages that out.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from foerster_async.backends.contract import FIXED, Network, Parameters, Recipe
from foerster_async.backends.flow.arrays import log_sum_exp
from foerster_async.backends.flow.network import FlowNetwork
from foerster_async.backends.layers import Shapes
from foerster_async.model.supports import Array


class Ensemble(Network):
    """Trained parameters have the members as their first axis. Fixed ones are shared."""

    def __init__(self, one: FlowNetwork) -> None:
        self.backend, self.layout, self._one = one.backend, one.layout, one
        self._count = one.backend.members or 1

    def recipe(self, rows: int | None) -> Recipe:
        return self._one.recipe(rows)

    def shapes(self) -> Shapes:
        return {
            name: shape if name.startswith(FIXED) else (self._count, *shape)
            for name, shape in self._one.shapes().items()
        }

    def initialize(self, rng: np.random.Generator, values: Array) -> Parameters:
        members = [self._one.initialize(rng, values) for _ in range(self._count)]
        return {
            name: first if name.startswith(FIXED) else np.stack([one[name] for one in members])
            for name, first in members[0].items()
        }

    def loss(self, parameters: Parameters, values: Any, observed: Any, key: Any) -> Any:
        """The value is the mixture's, which the holdout judges. Each member learns on its own."""
        import jax

        axes = {name: None if name.startswith(FIXED) else 0 for name in parameters}
        each = jax.vmap(self._one.loss, (axes, None, None, None))(parameters, values, observed, key)
        still = jax.lax.stop_gradient(each)
        return math.log(self._count) - log_sum_exp(-still) + (each - still).sum(0)

    def draw(
        self,
        parameters: Parameters,
        values: Array,
        observed: Array,
        wanted: Array,
        draws: int,
        rngs: Sequence[np.random.Generator],
        check: Callable[[], None],
    ) -> Array:
        share = math.ceil(draws / self._count)
        parts = [
            self._one.draw(member, values, observed, wanted, share, rngs, check)
            for member in self._members(parameters)
        ]
        chosen = [rng.permutation(share * self._count)[:draws] for rng in rngs]
        order = np.array(chosen, int).reshape(len(values), draws)
        return np.concatenate(parts, 1)[np.arange(len(values))[:, None], order]

    def log_prob(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array
    ) -> Array:
        each = [self._one.log_prob(m, values, observed, wanted) for m in self._members(parameters)]
        return np.logaddexp.reduce(each) - math.log(self._count)

    def _members(self, parameters: Parameters) -> list[Parameters]:
        return [
            {name: p if name.startswith(FIXED) else p[member] for name, p in parameters.items()}
            for member in range(self._count)
        ]
