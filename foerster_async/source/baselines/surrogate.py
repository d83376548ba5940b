"""The learned likelihood: an even mixture of affine autoregressive flows, given the targets.

The baselines ask what `Flow` cannot give: draws with gradients, and the density of every
observation under every one of many targets. Here the network reads only the targets, so each such
pair costs one small product.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.networks.contract import Batch, Parameters, Shapes
from foerster_async.source.baselines.objective import (
    Objective,
    Values,
    perceptron,
    perceptron_shapes,
)


class Surrogate(Objective):
    rate = 0.01

    @property
    def batch(self) -> int:
        return 256

    @property
    def components(self) -> int:
        return int(np.clip(24 // len(self.data), 1, 6))

    def shapes(self) -> Shapes:
        size = len(self.data)
        outputs = self.components * (2 * size + size * (size - 1) // 2)
        return perceptron_shapes(len(self.targets), outputs) | {"widening": (size, size)}

    def initialize(self, rng: np.random.Generator) -> Parameters:
        parameters = super().initialize(rng)
        parameters["last/b"] += 0.1 * rng.standard_normal(parameters["last/b"].shape, np.float32)
        return parameters

    def loss(self, parameters: Parameters, batch: Batch, key: jax.Array) -> jax.Array:
        values, observed = batch
        x, seen = (part[:, None, self.data] for part in (values, observed))
        return -self.log_density(parameters, values[:, self.targets], x, seen)[:, 0]

    def log_density(
        self, parameters: Parameters, targets: Values, x: Values, seen: Values
    ) -> jax.Array:
        """(targets, rows), for `x` and `seen` of shape (targets or 1, rows, data)."""
        mean, log_sd, coupling = self._mixture(parameters, targets)
        x, seen = (part.astype(x.dtype).mT[:, None] for part in (x, seen))
        # Zeroing the gaps keeps the map triangular, so it is still a density. `widening` lets the
        # values after a gap have a larger sd.
        log_sd = log_sd[..., None] + parameters["widening"] @ (1 - seen)
        z = coupling @ ((x - mean[..., None]) * seen) * jnp.exp(-log_sd)
        terms = -(seen * (log_sd + 0.5 * z * z)).sum(2)
        return jax.nn.logsumexp(terms, 1) - math.log(self.components)

    def draw(self, parameters: Parameters, targets: Values, noise: Values) -> Values:
        """(rows, data). The rows take the components in turn."""
        rows = np.arange(len(targets))
        mean, log_sd, coupling = (
            part[rows, rows % self.components] for part in self._mixture(parameters, targets)
        )
        spread = (noise * jnp.exp(log_sd))[..., None]
        return mean + jax.scipy.linalg.solve_triangular(coupling, spread, lower=True)[..., 0]

    def _mixture(self, parameters: Parameters, targets: Values) -> tuple[Values, Values, Values]:
        size = len(self.data)
        outputs = perceptron(parameters, targets).reshape(len(targets), self.components, -1)
        mean, log_sd, below = jnp.split(outputs, [size, 2 * size], -1)
        place = np.zeros((size, size), int)
        place[np.tril_indices(size, -1)] = np.arange(below.shape[-1])
        coupling = jnp.broadcast_to(jnp.eye(size), (*mean.shape, size))
        if size > 1:
            coupling += below[..., place] * np.tri(size, k=-1, dtype=np.float32)
        return mean, 7 * jnp.tanh(log_sd / 7), coupling
