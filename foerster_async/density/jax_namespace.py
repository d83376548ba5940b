"""JAX's functions under the names of NumPy and SciPy, so that one formula serves both."""

import math

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.scipy import linalg, special

from foerster_async.density import jax_tails
from foerster_async.model.distributions.namespaces import Function, Namespace
from foerster_async.model.distributions.scores import LOG_ROOT_2PI, deviance_value

_ROOT_HALF = 0x3FE6A09E667F3BCD
"""The bits of the square root of a half."""
_ROUGH_RSQRT = 0x5FE6EB50C7B537A9
"""Less half of a number's bits, these are the bits of one over its root, to within 4%."""
_ROUNDER = 1.5 * 2.0**52
"""Added to a number, it leaves the nearest integer in the lowest bits."""
_LOG_2_HEAD, _LOG_2_TAIL = 0.693147180369123816490, 1.90821492927058770002e-10
"""They sum to log 2. The first has so few bits that its multiples are exact."""


def _logarithm(offset: float) -> Function:
    """`log(offset + x)`. XLA's own takes doubles one at a time, and is five times as slow."""

    @jax.custom_jvp
    @jax.jit
    def log(x: jax.Array) -> jax.Array:
        whole = offset + x
        bits = jax.lax.bitcast_convert_type(whole, jnp.int64)
        power = (bits - _ROOT_HALF) >> 52
        fraction = jax.lax.bitcast_convert_type(bits - (power << 52), jnp.float64) - 1
        fraction = jnp.where(power == 0, x, fraction) if offset else fraction
        ratio = fraction / (2 + fraction)
        series: jax.Array | float = 2 / 19
        for odd in range(17, 0, -2):
            series = series * (ratio * ratio) + 2 / odd
        found = ratio * series + power.astype(jnp.int32) * math.log(2)
        found = jnp.where(whole == 0, -jnp.inf, jnp.where(whole == jnp.inf, whole, found))
        # XLA never repeats a division, so it will not repeat all this for each use of the result.
        return found / jnp.where(whole >= 0, 1.0, jnp.nan)

    log.defjvps(lambda tangent, _, x: tangent / (offset + x))
    return lambda x: log(jnp.asarray(x, jnp.float64))


@jax.custom_jvp
@jax.jit
def _exp(x: jax.Array) -> jax.Array:
    """By a Pade approximant. On rows as short as HMC's, XLA's own takes doubles one at a time."""
    x = jnp.clip(x, -750.0, 710.0)
    power = jax.lax.bitcast_convert_type(x / math.log(2) + _ROUNDER, jnp.int64).astype(jnp.int32)
    rest = x - power * _LOG_2_HEAD - power * _LOG_2_TAIL
    square = rest * rest
    even = 1 + square * (5 / 44 + square * (1 / 792 + square / 665280))
    odd = rest * (1 / 2 + square * (1 / 66 + square / 15840))

    def two_to(exponent: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type((exponent.astype(jnp.int64) + 1023) << 52, jnp.float64)

    return (even + odd) * two_to(power >> 1) / ((even - odd) * two_to((power >> 1) - power))


_exp.defjvps(lambda tangent, found, _: tangent * found)


@jax.custom_jvp
@jax.jit
def _rsqrt(x: jax.Array) -> jax.Array:
    """One over the root of a positive number, by Newton's method, for the same reason."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int64)
    found = jax.lax.bitcast_convert_type(_ROUGH_RSQRT - (bits >> 1), jnp.float64)
    for _ in range(3):
        found = found * (1.5 - 0.5 * x * found * found)
    return 2 * found / jnp.where(x > 0, 1 + x * found * found, jnp.nan)


_rsqrt.defjvps(lambda tangent, found, _: tangent * (-0.5 * found * found * found))


@jax.custom_jvp
def _log_expit(x: jax.Array) -> jax.Array:
    return jnp.minimum(x, 0.0) - tracers.log1p(tracers.exp(-jnp.abs(x)))


_log_expit.defjvps(lambda tangent, _, x: tangent / (1 + tracers.exp(x)))


def _log_ndtr(x: jax.Array) -> jax.Array:
    """Far quicker to compile than JAX's. Beyond where `erfc` underflows, it takes the expansion."""
    near, far = jnp.maximum(x, -37.0), jnp.minimum(x, -37.0)
    tail = special.erfc(jnp.abs(near) * math.sqrt(0.5)) / 2
    series = (1 - (1 - 3 / far**2) / far**2) / -far
    found = tracers.log(jnp.where(x < -37, series, jnp.where(x < 0, tail, 1 - tail)))
    return found - jnp.where(x < -37, far**2 / 2 + LOG_ROOT_2PI, 0.0)


@jax.custom_jvp
def _deviance(count: jax.Array, mean: jax.Array, excess: jax.Array) -> jax.Array:
    return deviance_value(tracers, count, mean, excess)  # type: ignore[arg-type, return-value]


def _deviance_slope(
    arguments: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    """The excess follows from the count and the mean, so its own tangent is not read."""
    (count, mean, excess), (of_count, of_mean, _) = arguments, tangents
    found = _deviance(*arguments)
    slope = jnp.zeros_like(found)
    if not isinstance(of_mean, SymbolicZero):
        slope += jnp.where(count == 0, 1.0, excess / mean) * of_mean
    if not isinstance(of_count, SymbolicZero):
        log_ratio = tracers.log1p(jnp.abs(excess) / jnp.minimum(count, mean))
        slope -= jnp.where(count == 0, 0.0, jnp.copysign(log_ratio, excess)) * of_count
    return found, slope


_deviance.defjvp(_deviance_slope, symbolic_zeros=True)


def _solve_lower(factor: jax.Array, vector: jax.Array) -> jax.Array:
    size = vector.shape[-1]
    if factor.size == size * size:  # one matrix for all: a single call of LAPACK
        columns = vector.reshape(-1, size).T
        solved = linalg.solve_triangular(factor.reshape(size, size), columns, lower=True)
        return solved.T.reshape(vector.shape)
    shape = jnp.broadcast_shapes(factor.shape[:-1], vector.shape)
    factor, vector = jnp.broadcast_to(factor, (*shape, size)), jnp.broadcast_to(vector, shape)
    return linalg.solve_triangular(factor, vector[..., None], lower=True)[..., 0]


def _of_lower_triangle(function: Function) -> Function:
    """NumPy reads only that half of a symmetric matrix, and JAX the mean of both."""
    return lambda matrix: function(jnp.tril(matrix) + jnp.tril(matrix, -1).mT)


tracers: Namespace = Namespace(
    "jax.numpy",
    "jax.numpy.linalg",
    "jax.scipy.special",
    beta_binomial_tails=jax_tails.beta_binomial_tails,
    beta_tails=jax_tails.beta_tails,
    cholesky=_of_lower_triangle(jnp.linalg.cholesky),
    deviance=_deviance,
    eigvalsh=_of_lower_triangle(jnp.linalg.eigvalsh),
    exp=lambda x: _exp(jnp.asarray(x, jnp.float64)),
    expit=jax.nn.sigmoid,
    gamma_tails=jax_tails.gamma_tails,
    log=_logarithm(0.0),
    log1p=_logarithm(1.0),
    log_ndtr=jax.jit(_log_ndtr),
    log_expit=_log_expit,
    log_softmax=jax.nn.log_softmax,
    poch=lambda x, m: jnp.exp(special.gammaln(x + m) - special.gammaln(x)),
    psi=special.digamma,
    rsqrt=_rsqrt,
    softmax=jax.nn.softmax,
    solve_lower=_solve_lower,
)
