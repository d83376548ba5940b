"""Integrates the flow from noise to data, on a fixed grid or in steps that each draw chooses.

A draw chooses by Bogacki and Shampine's third-order pair. Where the base is already right, the
whole way is one step; sharp or multimodal posteriors get the steps that they need. A smooth
posterior takes far fewer evaluations on a grid, and a pilot of its draws finds how few.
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
_PILOT_DRAWS = 32
_PILOT_STEPS = 4, 8, 16
_MEAN_NOISE, _SHARP_SPEED = (2 / np.pi) ** 0.5, 0.5
"""Near its end the flow's speed is the size of the noise times the angle, over the width of a mode.
Above the sharp speed a grid is too coarse to tell that width, even if two grids agree."""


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


def integrate_with_pilot(
    velocity: Velocity, state: Array, scale: Array, tolerance: float, rows: int
) -> Array:
    """The same for `rows` posteriors, each with an equal run of the draws.

    A posterior takes the fewest fixed steps that its first draws accept: on average, twice as many
    must move no channel by more than `tolerance` times its scale, or times the width of its modes
    if that is less. If none will do, each draw chooses its own steps.
    """
    found = state.copy()
    pilot, rest = np.split(np.arange(len(state)).reshape(rows, -1), [_PILOT_DRAWS], 1)

    def of(draws: Array) -> Velocity:
        return lambda which, state, angle: velocity(draws[which], state, angle)

    def in_steps(draws: Array, steps: int) -> tuple[Array, Array]:
        ends, speeds = _adams(of(draws.ravel()), state[draws.ravel()], steps, corrected=True)
        return ends.reshape(shape := (*draws.shape, state.shape[1])), speeds.reshape(shape)

    coarse, _ = in_steps(pilot, _PILOT_STEPS[0])
    for steps, more in itertools.pairwise(_PILOT_STEPS):
        fine, speed = in_steps(pilot, more)
        errors, speeds = np.abs(fine - coarse) / scale[pilot], np.abs(speed) / scale[pilot]
        # The pilot is small, so its mean error gets a margin of one standard error.
        error, speed = errors.mean(1) + errors.std(1) / pilot.shape[1] ** 0.5, speeds.mean(1)
        error *= np.maximum(speed / (_MEAN_NOISE * _grid(more, corrected=True)[-2]), 1)
        good = ((error <= tolerance) & (speed <= _SHARP_SPEED)).all(1)
        found[pilot[good]], found[rest[good]] = fine[good], in_steps(rest[good], steps)[0]
        pilot, rest, coarse = pilot[~good], rest[~good], fine[~good]
        if good.all():
            return found
    left = np.concatenate([pilot, rest], 1).ravel()
    found[left] = integrate(of(left), state[left], scale[left], tolerance)
    return found


def integrate_in_steps(velocity: Velocity, state: Array, steps: int) -> Array:
    """The same by the two-step Adams-Bashforth rule, which takes one evaluation a step."""
    return _adams(velocity, state, steps, corrected=False)[0]


def _adams(velocity: Velocity, state: Array, steps: int, corrected: bool) -> tuple[Array, Array]:
    """The last states, and the last velocities that were evaluated.

    If `corrected`, the rule has three steps, and each new slope also corrects the step that led to
    it, by Adams-Moulton. That is far more accurate, but only for a smooth density.
    """
    everyone, order = np.arange(len(state)), 2 + corrected
    slopes: dict[float, Array] = {}
    predicted = state
    for angle, end in itertools.pairwise(_grid(steps, corrected)):
        slope = velocity(everyone, predicted, np.full(len(state), angle, state.dtype))
        if corrected and slopes:
            predicted = state + _integral(slopes | {angle: slope}, min(slopes), angle)
        slopes = dict([*slopes.items(), (angle, slope)][-order:])
        state, predicted = predicted, predicted + _integral(slopes, angle, end)
    if corrected:  # for a smooth density the velocity is zero at angle zero
        predicted = state + _integral(slopes | {0.0: np.zeros_like(state)}, angle, 0.0)
    return predicted, slope


def _grid(steps: int, corrected: bool) -> list[float]:
    """The angles. The steps shorten towards the end, where the flow stiffens."""
    power = 1.25 if corrected else 1.5
    return [PURE_NOISE * share**power for share in np.linspace(1, 0, steps + 1).tolist()]


def _integral(slopes: dict[float, Array], start: float, end: float) -> Array:
    """Of the polynomial that passes through the slopes at their angles."""
    powers = np.vander((np.array(list(slopes)) - start) / (end - start), increasing=True)
    weights = (end - start) * np.linalg.solve(powers.T, 1 / np.arange(1, len(slopes) + 1))
    return np.asarray(sum(map(np.multiply, weights.tolist(), slopes.values())))
