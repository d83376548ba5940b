"""The learning rate of each update, when to check the holdout, and when to stop."""

import enum
import math

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.contract import Recipe
from foerster_async.training.budget import Budget

WARM_UP = 50
STALLED_SHARE, FEWEST_STALLED_CHECKS = 0.4, 4
CHECKS_PER_GAP = 6
COOLING_SHARE, SHORTEST_COOLING = 0.5, 200
NEARLY_AFFORDABLE = 0.8
"""A recipe is run whole if this share of it can be afforded."""


class Verdict(enum.Enum):
    GO_ON = enum.auto()
    REWIND = enum.auto()
    """Return to the best state, and cool down from there."""
    STOP = enum.auto()


def longest_gap(recipe: Recipe, planned: int) -> int:
    """The updates between checks, once these have thinned out."""
    return max(min(recipe.updates // 12, max(planned // 6, 100)), 1)


class Schedule:
    """One run from the step `start`. `rows` is the bank's size, or None for a stream.

    Where the budget sets no length, the recipe's is taken, up to what is `affordable`.
    """

    def __init__(
        self,
        budget: Budget,
        recipe: Recipe,
        rows: int | None,
        start: int,
        every: int | None,
        affordable: int | None = None,
    ) -> None:
        self._budget, self._recipe, self._start = budget, recipe, start
        limits = [n for n in (budget.updates, sum(s.updates for s in budget.stages)) if n]
        usual = recipe.updates
        if affordable is not None and affordable < NEARLY_AFFORDABLE * usual:
            usual = affordable
        self.shortened = usual < recipe.updates
        length = min(limits, default=math.inf if budget.seconds else usual)
        self.end = start + length
        """The step at which the budget is spent; infinite if only time limits it."""
        self.cooling = False
        self._decay = start + (1 - recipe.annealed) * length, self.end
        self._watches = rows is not None and not limits and budget.patience is None
        self._every = every
        on_trial = recipe.starts_sound and (self._watches or self.shortened)
        self.trial_end = recipe.updates // 8 if on_trial else 0
        """The run ends if it has not beaten its untrained start by this step. Zero for no trial."""
        self._longest_gap = longest_gap(recipe, min(limits, default=usual))
        self._first_gap = self._longest_gap if rows is None else max(2 * rows // recipe.batch, 50)
        self._best, self._best_step, self._stalled = math.inf, start, 0

    def rates(self, steps: Array, time_share: Array) -> Array:
        """`time_share` is the part of the budget in seconds that will be gone at each step."""
        stages = self._budget.stages
        if stages:
            ends = self._start + np.cumsum([stage.updates for stage in stages])
            rates = np.take(
                [s.rate for s in stages], np.searchsorted(ends, steps, "right"), mode="clip"
            )
            return rates * np.minimum((steps + 1) / WARM_UP, 1)
        warm_up = min(WARM_UP, 1 + (self.end - self._start) / 5)
        share = np.minimum(
            (steps - self._start + 1) / warm_up, (1 - time_share) / self._recipe.annealed
        )
        first, last = self._decay
        if last < math.inf:
            share = np.minimum(share, (last - steps) / (last - first))
        # The recipe's rate suits its own length. A longer run gains from less noise.
        patient = np.sqrt(np.minimum(self._recipe.updates / np.maximum(steps, 1), 1))
        return self._recipe.rate * patient * np.clip(share, 0, 1)

    def next_check(self, step: int) -> int:
        """Checks start close together, where a small bank overfits, and then thin out."""
        doublings = (step // (CHECKS_PER_GAP * self._first_gap)).bit_length()
        gap = self._every or min(self._first_gap << doublings, self._longest_gap)
        return int(min((step // gap + 1) * gap, self.end))

    def judge(self, step: int, loss: float) -> Verdict:
        """What a holdout loss means for the run."""
        if loss < self._best - self._budget.min_delta:
            self._best, self._best_step, self._stalled = loss, step, 0
            return Verdict.GO_ON
        self._stalled += 1
        if self._budget.patience is not None and self._stalled >= self._budget.patience:
            return Verdict.STOP
        stalled_long = step - self._best_step >= STALLED_SHARE * (self._best_step - self._start)
        if (
            self._watches
            and not self.cooling
            and self._stalled >= FEWEST_STALLED_CHECKS
            and stalled_long
        ):
            if self._best_step + self._cooling_length(self._best_step) < self.end:
                return Verdict.REWIND
            self.cooling = True  # from the best state it would take the very same steps again
        return Verdict.GO_ON

    def _cooling_length(self, step: int) -> int:
        return max(int(COOLING_SHARE * (step - self._start)), SHORTEST_COOLING)

    def cool_from(self, step: int) -> None:
        """Anneal from `step`, and end there, within the budget."""
        length = int(max(min(self._cooling_length(step), self.end - step), 1))
        first, last = self._decay
        share = 1 if last == math.inf else np.clip((last - step) / (last - first), 0.01, 1)
        self.cooling, self.end = True, step + length
        self._decay = self.end - length / share, self.end
