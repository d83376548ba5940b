"""Sourcerer (Vetter, Moss, Schröder, Gao and Macke, 2024): the broadest source that fits."""

import jax
import jax.numpy as jnp

from foerster_async.networks.contract import Parameters
from foerster_async.source.baselines.generator import SourceGenerator
from foerster_async.source.baselines.objective import Values

_SLICES = 16
_ENTROPY = 0.02


class Sourcerer(SourceGenerator):
    """The log of the sliced Wasserstein distance, less a nearest-neighbour entropy."""

    reads_gaps = False

    @property
    def batch(self) -> int:
        return 512

    def misfit(
        self, likelihood: Parameters, targets: Values, x: Values, seen: Values, key: jax.Array
    ) -> Values:
        noise, slices = jnp.split(jax.random.normal(key, (len(x) + _SLICES, x.shape[1])), [len(x)])
        slices /= jnp.linalg.norm(slices, axis=1, keepdims=True)
        simulated = self.surrogate.draw(likelihood, targets, noise)
        real, fake = (jnp.sort(slices @ jnp.where(seen, rows, 0).T) for rows in (x, simulated))
        distance = jnp.sqrt(((real - fake) ** 2).mean())

        still = jax.lax.stop_gradient(targets)
        apart = (still**2).sum(1) - 2 * still @ still.T + 1e9 * jnp.eye(len(x))
        nearest = ((targets - targets[apart.argmin(1)]) ** 2).sum(1)
        entropy = targets.shape[1] / 2 * jnp.log(nearest + 1e-5).mean()
        return (1 - _ENTROPY) * jnp.log(distance) - _ENTROPY * entropy
