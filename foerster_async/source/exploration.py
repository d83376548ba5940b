"""A way out for a source that has stalled without matching the data.

Averaging only reweights what the source already covers, so it can stop at a local optimum: say, at
oscillations so fast that they alias to the slow ones observed. One round then simulates widely, on
along the way that the source has come, and the posteriors of the observations pick what fits.
"""

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.codec import Columns, Slots
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Finite
from foerster_async.source import flows, population
from foerster_async.source.state import AVERAGING, SourceState

MOST_TRIES, ROUNDS_TO_RECOVER = 2, 2
MISMATCH, SLOW = 0.6, 0.3
"""A source has stalled if its C2ST is above the first, and its round removed less than the second
fraction of the C2ST's excess over one half."""
SMALL_STEP = 3.5
"""Its step must also be below this times the excess, which a Gaussian model's step would exceed."""
REVEALING = 0.3
"""And observations must have explained this fraction of the variance, or slow steps are normal."""
ONWARD, WIDER = (0.0, 2.0), (1.5, 3.5)
"""The ranges of a wide draw's shift, in distances travelled so far, and of its spread, in sds."""


def robust_moments(problem: Problem, columns: Columns) -> Array:
    """(2, target slots): the median and a robust sd, on the real line."""
    reals = Slots(flows.of_targets(problem)).reals(columns, population.length(columns))
    low, centre, high = np.quantile(reals, [0.1, 0.5, 0.9], 0)
    return np.array([centre, (high - low) / 2.563])


def step_size(before: Array, after: Array) -> float:
    """The largest change between two `robust_moments`: of a centre in sds, or of a log variance."""
    (old, old_sd), (new, new_sd) = before, after
    if not (varies := (old_sd > 0) & (new_sd > 0)).any():
        return 0.0
    shift = np.abs(new - old)[varies] / old_sd[varies]
    return float(max(shift.max(), 2 * np.abs(np.log(new_sd[varies] / old_sd[varies])).max()))


def wanted(state: SourceState) -> bool:
    """Whether the next round should explore. Slow progress alone is what exact averaging makes."""
    history, settings = state.history, state.settings
    if not settings.explore or settings.method not in AVERAGING:
        return False
    if not 2 <= len(history) < settings.rounds - ROUNDS_TO_RECOVER:
        return False
    tries = [entry.round for entry in history if entry.explored]
    if len(tries) >= MOST_TRIES or len(history) < max(tries, default=0) + ROUNDS_TO_RECOVER:
        return False
    before, excess = ((entry.c2st or 0.5) - 0.5 for entry in history[-2:])
    last = history[-1]
    stalled = excess > MISMATCH - 0.5 and excess > (1 - SLOW) * before
    # A source that has shrunk into a local optimum no longer reveals what it once did.
    revealed = max(entry.revealed or 0 for entry in history)
    return stalled and last.step < SMALL_STEP * excess and revealed > REVEALING


def spread_out(state: SourceState, draws: Columns, rng: np.random.Generator) -> dict[Name, Array]:
    """`draws` of the source, with those after the round's check rows replaced by wide ones."""
    slots, count = Slots(flows.of_targets(state.problem)), population.length(draws)
    centre, sd = robust_moments(state.problem, draws)
    onward, wider = (rng.uniform(*ends, (count, 1)) for ends in (ONWARD, WIDER))
    reals = centre + onward * (centre - state.initial_moments[0])
    reals += wider * sd * rng.standard_normal(reals.shape)
    wide = {
        name: draws[name]
        if isinstance(transform.support, Finite)
        else transform.inverse(reals[:, slots.of[name]].reshape(count, *transform.shape))
        for name, transform in slots.transforms.items()
    }
    rows = np.arange(count)
    replaced = flows.within_bounds(state.problem, wide) & (rows >= state.settings.check_rows)
    return population.pick(population.join(draws, wide), rows + count * replaced)
