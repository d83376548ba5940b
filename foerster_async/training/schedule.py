"""The learning rate of each update, when to check the holdout, and when to stop."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from foerster_async.fitted.model import Check
from foerster_async.model.supports import Array
from foerster_async.networks.contract import Hyperparameters
from foerster_async.training.budget import Budget

WARM_UP = 50
OVERFITTED_CHECKS, OVERFITTED_RATIO = 4, 1.4
"""A bank is overfitted after so many checks with no better holdout loss, once the run is also this
many times as long as it was at the best."""
PASSES_TO_CHECK, CHECKS_PER_GAP = 4, 6
"""The passes over a bank between its first checks, and the checks after which that gap doubles."""
EARLIEST_FLAT, COOLDOWN = 0.15, 1.5
"""A flat holdout loss counts past this share of a run, which then ends at that multiple of its
length so far."""
NEARLY_AFFORDABLE = 0.8
"""The usual number of updates is made in full if this fraction of it can be afforded."""


class Stall(NamedTuple):
    """The lowest holdout loss of a run, its step, and the number of checks since."""

    loss: float = math.inf
    step: int = 0
    checks: int = 0


def longest_gap(usual: int, planned: int) -> int:
    """The most updates between checks, from the network's `usual` length and the `planned` one."""
    return max(min(usual // 12, max(planned // 6, 100)), 1)


@dataclass(frozen=True)
class Schedule:
    """The course of one run. Steps count a model's updates, over all its runs."""

    budget: Budget
    hyperparameters: Hyperparameters
    rows: int | None
    """The size of the bank, or None for a stream."""
    start: int = 0
    every: int | None = None
    """The updates between checks, if the user has chosen."""
    affordable: int | None = None
    """The most updates to make where the budget sets no length."""
    flat_at: int | None = None
    """The step at which the holdout loss was found flat. From there the rate falls to zero."""

    @functools.cached_property
    def _given_length(self) -> int | None:
        lengths = self.budget.updates, sum(stage.updates for stage in self.budget.stages)
        return min(filter(None, lengths), default=None)

    @property
    def _default_length(self) -> int:
        usual, affordable = self.hyperparameters.updates, self.affordable
        return affordable if affordable and affordable < NEARLY_AFFORDABLE * usual else usual

    @property
    def shortened(self) -> bool:
        """Whether the usual length was more than could be afforded."""
        return self._default_length < self.hyperparameters.updates

    @property
    def _length(self) -> float:
        return self._given_length or (math.inf if self.budget.seconds else self._default_length)

    @property
    def end(self) -> float:
        """The step at which the run ends. It is infinite if only time limits the run."""
        if self.flat_at is None:
            return self.start + self._length
        return self.start + math.ceil(COOLDOWN * (self.flat_at - self.start))

    @property
    def stops_by_itself(self) -> bool:
        """Whether the user has left it to the library when to stop."""
        return self._given_length is None and self.budget.patience is None

    @property
    def baseline_end(self) -> int:
        """The step by which training must beat an untrained network that may be right already.

        It is zero where training has no such baseline.
        """
        limited = self.shortened or (self.stops_by_itself and self.rows is not None)
        applies = (
            self.hyperparameters.untrained_may_be_exact
            and self.budget.restore_best
            and not self.start
        )
        return self.hyperparameters.updates // 8 if applies and limited else 0

    def rates(self, steps: Array, time_spent: Array, warm: bool) -> Array:
        """The default optimizer's learning rates.

        `time_spent` is the fraction of the budget in seconds that will be gone at each step, and
        `warm` says whether the optimizer's state comes from an earlier run.
        """
        if stages := self.budget.stages:
            ends = self.start + np.cumsum([stage.updates for stage in stages])
            stage = np.searchsorted(ends, steps, "right")
            age = steps if warm else steps - self.start
            ramp = np.clip((age + 1) / WARM_UP, 0, 1)
            return ramp * np.take([stage.rate for stage in stages], stage, mode="clip")
        usual, length = self.hyperparameters, self._length
        ramp = (steps - self.start + 1) / min(WARM_UP, 1 + length / 5)
        spent = np.maximum((steps - self.start) / length, time_spent)
        envelope = np.clip(np.minimum(ramp, (1 - spent) / usual.annealed), 0, 1)
        if self.flat_at is not None:
            envelope *= np.clip((self.end - steps) / (self.end - self.flat_at), 0, 1)
        # The usual rate suits the usual length. A longer run gains from less noise.
        return usual.rate * envelope * np.sqrt(np.minimum(usual.updates / np.maximum(steps, 1), 1))

    def next_check(self, step: int) -> int:
        """Checks start close together, where a small bank overfits, and then thin out."""
        usual = self.hyperparameters
        gap = longest_gap(usual.updates, self._given_length or self._default_length)
        if self.rows is not None:
            first = max(PASSES_TO_CHECK * self.rows // usual.batch, 50)
            gap = min(first << (step // (CHECKS_PER_GAP * first)).bit_length(), gap)
        gap = self.every or gap
        return int(min((step // gap + 1) * gap, self.end))

    def after(self, history: Sequence[Check]) -> Self:
        """The same, or with an earlier end if these checks show a flat holdout loss."""
        done = history[-1].step - self.start
        losses = {c.step - self.start: c.holdout for c in history if c.holdout is not None}
        halfway = max((step for step in losses if 0 < step <= done / 2), default=None)
        free = self.stops_by_itself and self.rows is not None and self.flat_at is None
        least = self.hyperparameters.flat_gain
        if not (least and free and EARLIEST_FLAT <= done / self._length < 1 / COOLDOWN):
            return self
        if halfway and done in losses and losses[halfway] - losses[done] < least:
            return dataclasses.replace(self, flat_at=history[-1].step)
        return self

    def stall_after(self, stall: Stall, step: int, loss: float) -> Stall:
        if loss < stall.loss - self.budget.min_delta:
            return Stall(loss, step)
        return stall._replace(checks=stall.checks + 1)

    def stops(self, stall: Stall, step: int) -> bool:
        """Whether the holdout loss has failed to improve for long enough."""
        if self.budget.patience is not None:
            return stall.checks >= self.budget.patience
        return (
            self.stops_by_itself
            and self.rows is not None
            and stall.checks >= OVERFITTED_CHECKS
            and step - self.start >= OVERFITTED_RATIO * (stall.step - self.start)
        )
