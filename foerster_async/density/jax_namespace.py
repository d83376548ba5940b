"""JAX's functions under the names of NumPy and SciPy, so that one formula serves both."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import linalg, special

from foerster_async.density import jax_tails
from foerster_async.model.distributions.namespaces import Namespace
from foerster_async.model.distributions.scores import LOG_ROOT_2PI

_ROOT_HALF = 0x3FE6A09E667F3BCD
"""The bits of the square root of a half."""


def _logarithm(offset: float) -> Any:
    """`log(offset + x)`. XLA's own takes doubles one at a time, and is five times as slow."""

    @jax.custom_jvp
    @jax.jit
    def log(x: Any) -> Any:
        whole = offset + x
        bits = jax.lax.bitcast_convert_type(whole, jnp.int64)
        power = (bits - _ROOT_HALF) >> 52
        fraction = jax.lax.bitcast_convert_type(bits - (power << 52), jnp.float64) - 1
        fraction = jnp.where(power == 0, x, fraction) if offset else fraction
        ratio = fraction / (2 + fraction)
        series: Any = 2 / 19
        for odd in range(17, 0, -2):
            series = series * (ratio * ratio) + 2 / odd
        found = ratio * series + power.astype(jnp.int32) * math.log(2)
        found = jnp.where(whole == 0, -jnp.inf, jnp.where(whole == jnp.inf, whole, found))
        # XLA never repeats a division, so it will not repeat all this for each use of the result.
        return found / jnp.where(whole >= 0, 1.0, jnp.nan)

    log.defjvps(lambda tangent, _, x: tangent / (offset + x))
    return lambda x: log(jnp.asarray(x, jnp.float64))


@jax.custom_jvp
def _log_expit(x: Any) -> Any:
    return jnp.minimum(x, 0.0) - tracers.log1p(jnp.exp(-jnp.abs(x)))


_log_expit.defjvps(lambda tangent, _, x: tangent / (1 + jnp.exp(x)))


def _log_ndtr(x: Any) -> Any:
    """Far quicker to compile than JAX's. Beyond where `erfc` underflows, it takes the expansion."""
    near, far = jnp.maximum(x, -37.0), jnp.minimum(x, -37.0)
    tail = special.erfc(jnp.abs(near) * math.sqrt(0.5)) / 2
    series = (1 - (1 - 3 / far**2) / far**2) / -far
    found = tracers.log(jnp.where(x < -37, series, jnp.where(x < 0, tail, 1 - tail)))
    return found - jnp.where(x < -37, far**2 / 2 + LOG_ROOT_2PI, 0.0)


def _solve_lower(factor: Any, vector: Any) -> Any:
    size = vector.shape[-1]
    if factor.size == size * size:  # one matrix for all: a single call of LAPACK
        columns = vector.reshape(-1, size).T
        solved = linalg.solve_triangular(factor.reshape(size, size), columns, lower=True)
        return solved.T.reshape(vector.shape)
    shape = jnp.broadcast_shapes(factor.shape[:-1], vector.shape)
    factor, vector = jnp.broadcast_to(factor, (*shape, size)), jnp.broadcast_to(vector, shape)
    return linalg.solve_triangular(factor, vector[..., None], lower=True)[..., 0]


def _of_lower_triangle(function: Any) -> Any:
    """NumPy reads only that half of a symmetric matrix, and JAX the mean of both."""
    return lambda matrix: function(jnp.tril(matrix) + jnp.tril(matrix, -1).mT)


tracers = Namespace(
    "jax.numpy",
    "jax.numpy.linalg",
    "jax.scipy.special",
    beta_binomial_tails=jax_tails.beta_binomial_tails,
    beta_tails=jax_tails.beta_tails,
    cholesky=_of_lower_triangle(jnp.linalg.cholesky),
    eigvalsh=_of_lower_triangle(jnp.linalg.eigvalsh),
    expit=jax.nn.sigmoid,
    gamma_tails=jax_tails.gamma_tails,
    log=_logarithm(0.0),
    log1p=_logarithm(1.0),
    log_ndtr=jax.jit(_log_ndtr),
    log_expit=_log_expit,
    log_softmax=jax.nn.log_softmax,
    poch=lambda x, m: jnp.exp(special.gammaln(x + m) - special.gammaln(x)),
    psi=special.digamma,
    softmax=jax.nn.softmax,
    solve_lower=_solve_lower,
)
