"""The Gaussian base given a mask: its mean, its draws and solves with its precision.

The base is a linear Gaussian Bayesian network over the channels. A channel's *innovation* is its
regression residual in units of its sd. Arrays are (channels, rows), and `latent` is one at the
unobserved channels. Everything costs a multiple of the number of regressors.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from foerster_async.networks.arrays import Tensor
from foerster_async.networks.contract import FIXED, Parameters
from foerster_async.networks.gaussian import conjugate_gradients

STORED = ("regressors", "slopes", "intercept", "noise", "spread")
_DENSE_ADVANTAGE = 24
"""A dense product is about this many times as fast per entry as gathering the regressors."""
_MOST_ITERATIONS = 600
_PROPAGATION_PASSES = 10
"""The rounds of belief propagation in `conditional_sds`."""
_ABSOLUTE_ERROR, _RELATIVE_ERROR = 3e-3, 3e-2
"""A solve ends when its residual, scaled by the conditional sds, is below both."""


class Gaussian(NamedTuple):
    """Channel i is `intercept + slopes @ x[regressors]` plus normal noise of sd `noise`."""

    regressors: jax.Array
    slopes: jax.Array
    intercept: jax.Array
    noise: jax.Array
    spread: jax.Array
    """Each channel's marginal sd."""

    matrix: jax.Array | None
    """The slopes as a full matrix, where that is the faster form."""

    @classmethod
    def of(cls, parameters: Parameters) -> "Gaussian":
        regressors, slopes, *rest = (jnp.asarray(parameters[FIXED + name]) for name in STORED)
        regressors = regressors.astype(jnp.int32)
        (channels, order), matrix = slopes.shape, None
        if channels <= _DENSE_ADVANTAGE * order:
            empty = jnp.zeros((channels, channels), slopes.dtype)
            matrix = empty.at[jnp.arange(channels)[:, None], regressors].add(slopes)
        intercept, noise, spread = (part[:, None] for part in rest)
        return cls(regressors, slopes, intercept, noise, spread, matrix)

    def restricted(self, present: jax.Array) -> "Gaussian":
        """Without the absent channels. They are leaves, so a huge noise sd marginalises them."""
        return self._replace(noise=jnp.where(present, self.noise, 1e9))

    def whiten(self, x: jax.Array) -> jax.Array:
        """The linear part of the map from channels to their independent unit noises."""
        if self.matrix is not None:
            return (x - self.matrix @ x) / self.noise
        return (x - (self.slopes[:, :, None] * self._gather(x)).sum(1)) / self.noise

    def innovations(self, x: jax.Array) -> jax.Array:
        return self.whiten(x) - self.intercept / self.noise

    def whiten_transposed(self, innovations: jax.Array) -> jax.Array:
        """The transpose of `whiten`."""
        own = innovations / self.noise
        if self.matrix is not None:
            return own - self.matrix.T @ own
        return own - self._scatter(self.slopes[:, :, None] * own[:, None])

    def conditional_sds(self, latent: jax.Array) -> jax.Array:
        """Each latent channel's conditional sd, by belief propagation.

        It is exact on small trees. Elsewhere it is rough, which will do, since it only sets scales.
        """
        squares, variance = self.slopes[:, :, None] ** 2, self.noise**2
        least_precision = jnp.broadcast_to(self.spread**-2, latent.shape)

        def exchange(_: int, precisions: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            from_parents, from_children, to_parents = precisions
            others = jnp.maximum(self._gather(from_children) - to_parents, 0)
            inherited = squares * self._gather(latent) / (self._gather(from_parents) + others)
            total = inherited.sum(1)
            own = variance + latent / (from_children + 1e-8)
            to_parents = squares / (own[:, None] + jnp.maximum(total[:, None] - inherited, 0))
            return (
                jnp.maximum(1 / (variance + total), least_precision),
                self._scatter(to_parents),
                to_parents,
            )

        start = (least_precision, jnp.zeros_like(latent), jnp.zeros_like(self._gather(latent)))
        from_parents, from_children, _ = jax.lax.fori_loop(0, _PROPAGATION_PASSES, exchange, start)
        return jnp.where(latent > 0, (from_parents + from_children) ** -0.5, 1)

    def solve(
        self, vector: jax.Array, latent: jax.Array, sd: jax.Array, extra: jax.Array | float = 0.0
    ) -> jax.Array:
        """Solves `(P + diag(extra)) x = vector`, where P is the latent channels' precision."""

        def product(x: Any) -> Any:
            return latent * (self.whiten_transposed(self.whiten(x)) + extra * x)

        own = self.noise**-2
        diagonal = own + self._scatter(self.slopes[:, :, None] ** 2 * own[:, None])
        inverse: Any = jax.lax.stop_gradient(latent / (diagonal + extra))
        most = min(3 * len(vector) + 10, _MOST_ITERATIONS)

        def solved(_: object, right_side: Any) -> Tensor:
            def error(residual: Tensor) -> Tensor:
                return abs(residual * sd).max(0)

            right_side = latent * right_side
            goal = jnp.clip(_RELATIVE_ERROR * error(right_side), 1e-10, _ABSOLUTE_ERROR)
            return conjugate_gradients(
                product, right_side, inverse, most, lambda r: error(r) > goal
            )

        return jax.lax.custom_linear_solve(product, vector, solved, symmetric=True)

    def _gather(self, x: jax.Array) -> jax.Array:
        return x.at[self.regressors].get(mode="clip")

    def _scatter(self, x: jax.Array) -> jax.Array:
        return jnp.zeros_like(x[:, 0]).at[self.regressors].add(x, mode="clip")
