"""An even mixture of flows that start from different weights.

Each fits the noise of a small bank in its own way, and the mixture averages that out.
"""

import math
from typing import Any

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.contract import FIXED, Parameters
from foerster_async.networks.flow.arrays import log_sum_exp
from foerster_async.networks.flow.network import FlowNetwork
from foerster_async.networks.layers import Shapes


class Ensemble(FlowNetwork):
    """Trained parameters have the members as their first axis. Fixed ones are shared."""

    def shapes(self) -> Shapes:
        return {
            name: shape if name.startswith(FIXED) else (self.flows, *shape)
            for name, shape in super().shapes().items()
        }

    def initialize(self, rng: np.random.Generator, values: Array) -> Parameters:
        one_flow = super().initialize
        members = [one_flow(rng, values) for _ in range(self.flows)]
        return {
            name: first if name.startswith(FIXED) else np.stack([one[name] for one in members])
            for name, first in members[0].items()
        }

    def loss(self, parameters: Parameters, batch: Any, key: Any) -> Any:
        """The value is the mixture's, which the holdout judges. Each member learns on its own."""
        import jax

        axes = {name: None if name.startswith(FIXED) else 0 for name in parameters}
        each = jax.vmap(super().loss, (axes, None, None))(parameters, batch, key)
        still = jax.lax.stop_gradient(each)
        return math.log(self.flows) - log_sum_exp(-still) + (each - still).sum(0)
