"""The Gaussian base given a mask: its mean, its draws and solves with its precision.

Arrays are (channels, rows). Everything costs a multiple of the number of regressors.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from foerster_async.networks.arrays import Tensor
from foerster_async.networks.contract import FIXED, Parameters
from foerster_async.networks.gaussian import conjugate_gradients

STORED = ("regressors", "slopes", "intercept", "noise", "spread")
_DENSE_ADVANTAGE = 24
_MOST_ITERATIONS = 600
_SPREAD_PASSES = 10
_ABSOLUTE_ERROR, _RELATIVE_ERROR = 3e-3, 3e-2


class Gaussian(NamedTuple):
    """Channel i is `intercept + slopes @ x[regressors]` plus normal noise of sd `noise`."""

    regressors: jax.Array
    slopes: jax.Array
    intercept: jax.Array
    noise: jax.Array
    spread: jax.Array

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
        """Without the absent channels, which are leaves: with boundless noise they say nothing."""
        return self._replace(noise=jnp.where(present, self.noise, 1e9))

    def whiten(self, x: jax.Array) -> jax.Array:
        """The linear part of the map from channels to their independent unit noises."""
        if self.matrix is not None:
            return (x - self.matrix @ x) / self.noise
        return (x - (self.slopes[:, :, None] * self._gather(x)).sum(1)) / self.noise

    def innovations(self, x: jax.Array) -> jax.Array:
        return self.whiten(x) - self.intercept / self.noise

    def pull(self, innovations: jax.Array) -> jax.Array:
        """The transpose of `whiten`."""
        own = innovations / self.noise
        if self.matrix is not None:
            return own - self.matrix.T @ own
        return own - self._scatter(self.slopes[:, :, None] * own[:, None])

    def deviations(self, latent: jax.Array) -> jax.Array:
        """Each latent channel's conditional sd, by belief propagation: exact on small trees, and a
        fair scale elsewhere, which is all that is asked of it."""
        squares, variance = self.slopes[:, :, None] ** 2, self.noise**2
        vaguest = jnp.broadcast_to(self.spread**-2, latent.shape)

        def exchange(_: int, precisions: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            from_parents, from_children, to_parents = precisions
            others = jnp.maximum(self._gather(from_children) - to_parents, 0)
            inherited = squares * self._gather(latent) / (self._gather(from_parents) + others)
            total = inherited.sum(1)
            own = variance + latent / (from_children + 1e-8)
            to_parents = squares / (own[:, None] + jnp.maximum(total[:, None] - inherited, 0))
            return (
                jnp.maximum(1 / (variance + total), vaguest),
                self._scatter(to_parents),
                to_parents,
            )

        start = (vaguest, jnp.zeros_like(latent), jnp.zeros_like(self._gather(latent)))
        from_parents, from_children, _ = jax.lax.fori_loop(0, _SPREAD_PASSES, exchange, start)
        return jnp.where(latent > 0, (from_parents + from_children) ** -0.5, 1)

    def solve(
        self, force: jax.Array, latent: jax.Array, sd: jax.Array, extra: jax.Array | float = 0.0
    ) -> jax.Array:
        """The inverse of the latent channels' precision, plus a diagonal `extra`, times `force`."""

        def product(x: jax.Array) -> jax.Array:
            return latent * (self.pull(self.whiten(x)) + extra * x)

        own = self.noise**-2
        diagonal = own + self._scatter(self.slopes[:, :, None] ** 2 * own[:, None])
        inverse = jax.lax.stop_gradient(latent / (diagonal + extra))
        most = min(3 * len(force) + 10, _MOST_ITERATIONS)

        def solved(_: object, target: jax.Array) -> Tensor:
            def error(residual: Tensor) -> Tensor:
                return jnp.abs(sd * residual).max(0)

            target = latent * target
            goal = jnp.clip(_RELATIVE_ERROR * error(target), 1e-10, _ABSOLUTE_ERROR)
            return conjugate_gradients(product, target, inverse, most, lambda r: error(r) > goal)

        return jax.lax.custom_linear_solve(product, force, solved, symmetric=True)

    def _gather(self, x: jax.Array) -> jax.Array:
        return x.at[self.regressors].get(mode="clip")

    def _scatter(self, x: jax.Array) -> jax.Array:
        return jnp.zeros_like(x[:, 0]).at[self.regressors].add(x, mode="clip")
