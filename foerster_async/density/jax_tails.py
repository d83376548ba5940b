"""The log tails of the gamma, beta and beta-binomial distributions in JAX.

JAX's own incomplete functions underflow in the far tails, and the beta one has no gradient in its
shapes. These loop until they converge, which reverse-mode differentiation cannot follow, so their
derivatives are central differences. Those are right to about 1e-8.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.scipy import special
from jax.typing import ArrayLike

Tails = tuple[Array, Array]
State = tuple[Array, ...]
_MOST_TERMS = 20_000
"""A continued fraction needs about as many as the square root of the largest shape."""
_STEP = 1e-4


def _by_differences(
    tails: Callable[..., Tails], steps: Callable[..., list[Array | None]]
) -> Callable[..., Tails]:
    """`tails`, differentiated with the `steps` of each argument. A whole number has None."""

    @jax.custom_jvp
    def function(*arguments: Array) -> Tails:
        return tails(*arguments)

    def derivative(
        arguments: tuple[Array, ...], tangents: tuple[Array, ...]
    ) -> tuple[Tails, Tails]:
        moving = [
            (place, step)
            for place, step in enumerate(steps(*arguments))
            if step is not None and not isinstance(tangents[place], SymbolicZero)
        ]
        # One call takes the point itself, and then two beside it for each argument that moves.
        stacks = [jnp.stack([argument] * (1 + 2 * len(moving))) for argument in arguments]
        for turn, (place, step) in enumerate(moving):
            pair = slice(1 + 2 * turn, 3 + 2 * turn)
            stacks[place] = stacks[place].at[pair].add(jnp.stack([step, -step]))

        def change(values: Array) -> Array:
            total = jnp.zeros_like(values[0])
            for turn, (place, step) in enumerate(moving):
                slope = (values[1 + 2 * turn] - values[2 + 2 * turn]) / (2 * step)
                total += jnp.where(jnp.isfinite(slope), slope, 0.0) * tangents[place]
            return total

        lower, upper = function(*stacks)
        return (lower[0], upper[0]), (change(lower), change(upper))

    function.defjvp(derivative, symbolic_zeros=True)

    def broadcasting(*arguments: ArrayLike) -> Tails:
        return function(*jnp.broadcast_arrays(*(jnp.asarray(a, float) for a in arguments)))

    return broadcasting


def _log_fraction(numerators: Callable[[Array], tuple[Array, Array]], like: Array) -> Array:
    """log(1 + d1 / (1 + d2 / (1 + ...))) by Lentz's method. `numerators(m)` is d(2m+1), d(2m+2)."""

    def nonzero(x: Array) -> Array:
        return jnp.where(x == 0, 1e-300, x)

    def step(state: State) -> State:
        m, value, forward, backward, _ = state
        change = jnp.zeros_like(value)
        for numerator in numerators(m):
            forward, backward = (
                nonzero(1 + numerator / forward),
                1 / nonzero(1 + numerator * backward),
            )
            value = value * forward * backward
            change = jnp.maximum(change, jnp.abs(forward * backward - 1))
        return m + 1, value, forward, backward, (change > 1e-14).any()

    ones = jnp.ones_like(like)
    start: State = jnp.zeros(()), ones, ones, jnp.zeros_like(like), jnp.array(True)
    return jnp.log(jax.lax.while_loop(lambda s: s[4] & (s[0] < _MOST_TERMS), step, start)[1])


def _both(is_lower: Array, log_tail: Array) -> Tails:
    near_one = jnp.log(-jnp.expm1(jnp.minimum(log_tail, -1e-300)))
    rest = jnp.where(log_tail < -1, jnp.log1p(-jnp.exp(log_tail)), near_one)
    return jnp.where(is_lower, log_tail, rest), jnp.where(is_lower, rest, log_tail)


def _gamma_tails(shape: Array, log_x: Array) -> Tails:
    x = jnp.exp(jnp.minimum(log_x, 700.0))
    is_lower = x < shape + 1

    def numerators(m: Array) -> tuple[Array, Array]:
        k = shape + 2 * m
        return (
            jnp.where(is_lower, -(shape + m) * x / (k * (k + 1)), (m + 1 - shape) / x),
            jnp.where(is_lower, (m + 1) * x / ((k + 1) * (k + 2)), (m + 1) / x),
        )

    front = shape * log_x - x - special.gammaln(shape) - jnp.where(is_lower, jnp.log(shape), log_x)
    return _both(is_lower, front - _log_fraction(numerators, x))


def _beta_tails(a: Array, b: Array, log_odds: Array) -> Tails:
    is_lower = log_odds < jnp.log((a + 1) / (b + 1))
    a, b = jnp.where(is_lower, a, b), jnp.where(is_lower, b, a)
    log_odds = jnp.where(is_lower, log_odds, -log_odds)
    x = jax.nn.sigmoid(log_odds)

    def numerators(m: Array) -> tuple[Array, Array]:
        k = a + 2 * m
        odd = -(a + m) * (a + b + m) * x / (k * (k + 1))
        return odd, (m + 1) * (b - m - 1) * x / ((k + 1) * (k + 2))

    powers = a * jax.nn.log_sigmoid(log_odds) + b * jax.nn.log_sigmoid(-log_odds)
    return _both(
        is_lower, powers - special.betaln(a, b) - jnp.log(a) - _log_fraction(numerators, x)
    )


def _beta_binomial_tails(count: Array, n: Array, a: Array, b: Array) -> Tails:
    def step(state: State) -> State:
        k, mass, lower, upper = state
        lower = jnp.where(k <= count, jnp.logaddexp(lower, mass), lower)
        upper = jnp.where((k > count) & (k <= n), jnp.logaddexp(upper, mass), upper)
        return k + 1, mass + jnp.log((n - k) * (k + a) / ((k + 1) * (n - k - 1 + b))), lower, upper

    nothing, last = jnp.full_like(count, -jnp.inf), jnp.where(jnp.isfinite(n), n, 0).max()
    at_zero = special.betaln(a, n + b) - special.betaln(a, b)
    start: State = jnp.zeros(()), at_zero, nothing, nothing
    _, _, lower, upper = jax.lax.while_loop(lambda state: state[0] <= last, step, start)
    return lower, upper


def _gamma_steps(shape: Array, log_x: Array) -> list[Array | None]:
    """A small part of the spread of the value's log, which narrows as the shape grows."""
    step = _STEP / jnp.sqrt(1 + shape)
    return [shape * step, step]


def _beta_steps(a: Array, b: Array, log_odds: Array) -> list[Array | None]:
    step = _STEP / jnp.sqrt(1 + jnp.minimum(a, b))
    return [a * step, b * step, step]


gamma_tails = _by_differences(_gamma_tails, _gamma_steps)
beta_tails = _by_differences(_beta_tails, _beta_steps)
beta_binomial_tails = _by_differences(
    _beta_binomial_tails, lambda count, n, a, b: [None, None, _STEP * a, _STEP * b]
)
