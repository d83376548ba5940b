"""The compiled part of HMC: BlackJAX's integrator and dual averaging, for many chains in step.

The chains are the columns of one position matrix. The total energy is the sum of theirs, so
integrating the matrix integrates each chain. The density then runs on all chains at once, which is
several times as quick.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc.integrators import IntegratorState, velocity_verlet
from blackjax.mcmc.trajectory import static_integration
from blackjax.optimizers.dual_averaging import DualAveragingState, dual_averaging

from foerster_async.model.supports import Array
from foerster_async.runtime.jax_settings import jit_for_densities
from foerster_async.samplers.metric import SparseFactor
from foerster_async.samplers.target import Traceable

DIVERGENCE = 1000.0
"""A trajectory whose energy rises by more than this has diverged, as in Stan."""


class State(NamedTuple):
    """Where the chains stand, in whitened coordinates."""

    positions: Array
    log_densities: Array
    gradients: Array
    divergent: Array
    """Whether the last trajectory diverged."""


class Moves(NamedTuple):
    """The settings and random numbers of each transition.

    A transition with no leapfrogs takes its `momenta` for positions, and only evaluates the density
    there. That spares a second compilation.
    """

    used: Array
    """How many transitions to make. The other arrays have room for more."""
    leapfrogs: Array
    powers: Array
    """The exponent of the target in a geometric mean with the standard normal. It is 1 except
    while the evidence is estimated."""
    step_multipliers: Array
    momenta: Array
    thresholds: Array
    """The largest rise in energy that each chain accepts: minus the log of a uniform draw."""


def averaging_from(log_steps: Array) -> DualAveragingState:
    """The state of an adaptation that begins at these step sizes."""
    zeros = np.zeros(len(log_steps))
    return DualAveragingState(log_steps, log_steps, zeros + 1, zeros, log_steps)


def transitions(traceable: Traceable) -> Callable[..., tuple[State, DualAveragingState]]:
    """`_run`, compiled for one density."""
    if "hmc" not in traceable.compiled:
        traceable.compiled["hmc"] = jit_for_densities(functools.partial(_run, traceable.function))
    return traceable.compiled["hmc"]


def _sparse_times(factor: SparseFactor, white: jax.Array) -> jax.Array:
    moved = _symmetric_times(factor.neighbours, factor.weights, white)
    if len(factor.shared):
        moved += factor.columns @ white[factor.shared]
    return jnp.multiply(factor.scales[:, None], moved)


@jax.custom_vjp
def _symmetric_times(neighbours: Array, weights: Array, vectors: jax.Array) -> jax.Array:
    """A sparse symmetric product. Its gradient is the same product, which avoids a slow scatter."""
    if weights.shape[1] == 1:
        return vectors * weights
    parts = (vectors.at[own].get(mode="promise_in_bounds") for own in neighbours.T)
    return functools.reduce(jnp.add, map(jnp.multiply, weights.T[..., None], parts))


_symmetric_times.defvjp(
    lambda *arguments: (_symmetric_times(*arguments), arguments[:2]),
    lambda matrix, slopes: (None, None, _symmetric_times(*matrix, slopes)),
)


def _run(
    function: Callable[[Any, jax.Array], jax.Array],
    data: Any,
    centre: jax.Array,
    factor: jax.Array | SparseFactor,
    state: State,
    averaging: DualAveragingState,
    acceptance: jax.Array,
    moves: Moves,
) -> tuple[State, DualAveragingState]:
    """The state after each transition. Step sizes adapt to `acceptance`, if that is positive.

    The chains are on the last axis of every array.
    """

    @jax.jit  # so that it is traced once
    def log_density(white: jax.Array) -> jax.Array:
        moved = _sparse_times(factor, white) if isinstance(factor, SparseFactor) else factor @ white
        return function(data, centre[:, None] + moved)

    def half_square(vectors: Any) -> jax.Array:
        return (vectors**2).sum(0) / 2

    _, adapt, _ = dual_averaging(gamma=0.1)

    def transition(index: jax.Array, carry: Any) -> Any:
        state, averaging, record = carry
        power, momenta = moves.powers[index], moves.momenta[index]
        moving = moves.leapfrogs[index] > 0
        at_given_point = State._make([momenta, -jnp.inf, 0.0, False])
        state = jax.tree.map(functools.partial(jnp.where, moving), state, at_given_point)

        def tempered(log_densities: Any, white: Any) -> jax.Array:
            return power * log_densities - (1 - power) * half_square(white)

        verlet = velocity_verlet(
            lambda white: tempered(log_density(white), white).sum(), lambda p: half_square(p).sum()
        )
        gradients = power * state.gradients - (1 - power) * state.positions
        end = static_integration(verlet)(
            IntegratorState(state.positions, momenta, 0.0, gradients),
            jnp.exp(averaging.log_x) * moves.step_multipliers[index] * moving,
            jnp.maximum(moves.leapfrogs[index], 1),
        )
        reached = log_density(end.position)
        energy_rise = half_square(end.momentum) - half_square(momenta)
        energy_rise += tempered(state.log_densities, state.positions) - tempered(
            reached, end.position
        )
        energy_rise = jnp.where(jnp.isnan(energy_rise), jnp.inf, energy_rise)
        proposed = end.position, reached, (end.logdensity_grad + (1 - power) * end.position) / power
        accepted = energy_rise < moves.thresholds[index]
        kept = map(functools.partial(jnp.where, accepted), proposed, state)
        state = State._make([*kept, energy_rise > DIVERGENCE])
        adapted = adapt(averaging, acceptance - jnp.exp(-jnp.maximum(energy_rise, 0)))
        adapts = moving & (acceptance > 0)
        averaging = jax.tree.map(functools.partial(jnp.where, adapts), adapted, averaging)
        return state, averaging, jax.tree.map(lambda r, new: r.at[index].set(new), record, state)

    record = jax.tree.map(
        lambda part: jnp.zeros((len(moves.leapfrogs), *part.shape), part.dtype), state
    )
    _, averaging, record = jax.lax.fori_loop(0, moves.used, transition, (state, averaging, record))
    return record, averaging
