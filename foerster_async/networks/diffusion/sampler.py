"""Integrates the flow from noise to data. Each draw picks its own steps, unless they are fixed.

The rule is Bogacki and Shampine's third-order pair. Where the base is already right, the whole way
is one step, four evaluations in all; sharp or multimodal posteriors get the steps that they need.
"""

import itertools
from collections.abc import Callable

import numpy as np

from foerster_async.model.supports import Array

Velocity = Callable[[Array, Array, Array], Array]
"""From the numbers of some draws, their states and their angles, to their velocities."""

PURE_NOISE = np.pi / 2
_SHORTEST_STEP = 0.004
_ERROR_FLOOR = 0.03
"""The allowed error falls with the noise that is left, but not below this times the tolerance."""


def _longest(angle: Array) -> Array:
    """The longest step where the velocity is not near zero. The ODE stiffens as the noise falls."""
    return np.clip(0.7 * angle, 0.08, PURE_NOISE / 5)


def integrate(velocity: Velocity, state: Array, scale: Array, tolerance: float) -> Array:
    """The states, (draws, channels), at angle zero. Errors are measured in units of `scale`."""
    state = state.copy()
    going = np.arange(len(state))
    angle = np.full(len(state), PURE_NOISE, state.dtype)
    # One long step is safe where the velocity is near zero. But it is also zero on the ridge
    # between two modes, so probe a shifted state too. The shift is less than the noise at that
    # angle, so it cannot reach the next zero.
    probed_speed = np.abs(velocity(going, state + 0.35 * scale, angle / 3) / scale).max(1)
    smooth = probed_speed < 3 * tolerance
    step = np.where(smooth, angle, _longest(angle))
    slope = velocity(going, state, angle)
    while len(going):
        x, at, first = state[going], angle[going], slope[going]
        length = np.where(at < 1.01 * step[going], at, step[going])
        h, end = length[:, None], at - length
        second = velocity(going, x - 0.5 * h * first, at - 0.5 * length)
        third = velocity(going, x - 0.75 * h * second, at - 0.75 * length)
        x -= h * (2 / 9 * first + 1 / 3 * second + 4 / 9 * third)
        last = np.zeros_like(x)  # for a smooth density the velocity is zero at angle zero
        last[end > 0] = velocity(going[end > 0], x[end > 0], end[end > 0])

        estimate = np.abs(-5 / 72 * first + 1 / 12 * second + 1 / 9 * third - 1 / 8 * last)
        # The estimate can vanish by chance, so a long step at a high speed counts as an error too.
        estimate += 0.06 * h / at[:, None] * (np.abs(first) + np.abs(second) + np.abs(third))
        allowed = tolerance * (np.sin(end) + 0.1 * length + _ERROR_FLOOR)
        error = np.nan_to_num(length * (estimate / scale[going]).max(1) / allowed)
        good = (error <= 1) | (step[going] <= _SHORTEST_STEP)
        state[going[good]], slope[going[good]], angle[going[good]] = x[good], last[good], end[good]
        factor = np.clip(0.85 * np.maximum(error, 1e-3) ** (-1 / 3), 0.25, 2)
        longest = np.where(smooth[going], PURE_NOISE, _longest(angle[going]))
        step[going] = np.clip(length * factor, _SHORTEST_STEP, longest)
        going = going[angle[going] > 0]
    return state


def integrate_in_steps(velocity: Velocity, state: Array, steps: int) -> Array:
    """The same by the two-step Adams-Bashforth rule, which takes one evaluation a step.

    The steps shorten towards the end, where the flow stiffens.
    """
    everyone = np.arange(len(state))
    angles = (PURE_NOISE * np.linspace(1, 0, steps + 1) ** 1.5).tolist()
    earlier, last_length = None, 0.0
    for angle, end in itertools.pairwise(angles):
        slope, length = (
            velocity(everyone, state, np.full(len(state), angle, state.dtype)),
            angle - end,
        )
        bend = 0 if earlier is None else (slope - earlier) / last_length
        state = state - length * (slope + 0.5 * length * bend)
        earlier, last_length = slope, length
    return state
