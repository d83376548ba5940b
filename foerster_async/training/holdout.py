"""The losses of a state on the holdout, and the widening that is fitted to them."""

import math
from dataclasses import dataclass
from operator import itemgetter

import jax
import numpy as np

from foerster_async.fitted.model import MaskLoss
from foerster_async.model.supports import Array
from foerster_async.networks.contract import WIDENING, Batch
from foerster_async.runtime.jobs import Job
from foerster_async.training.feed import Cases
from foerster_async.training.updates import TrainState, Updater

WIDENINGS = (0.1, 0.2, 0.3, 0.45, 0.6)
"""The logs of the factors that are tried on the spread of a network's draws."""
GRACE_SECONDS = 0.1
"""How long after the deadline a check may go on."""


@dataclass(frozen=True)
class Snapshot:
    state: TrainState
    step: int
    losses: Array | None = None
    """Of each holdout case, if it has been checked."""

    @property
    def loss(self) -> float:
        return math.inf if self.losses is None else float(self.losses.mean(dtype=float))

    def widened_to(self, amount: float) -> "Snapshot":
        """With at least this widening. The losses stay those that were measured."""
        state = with_widening(self.state, max(amount, widening_of(self.state)))
        return Snapshot(state, self.step, self.losses)

    def clearly_beats(self, other: "Snapshot") -> bool:
        """Whether its holdout loss is lower by more than two standard errors."""
        if self.losses is None or other.losses is None:
            return self.losses is not None
        gains = other.losses - self.losses
        return bool(gains.mean() > 2 * gains.std() / math.sqrt(len(gains)))


def widening_of(state: TrainState) -> float:
    """The log factor on the spread of the state's draws, which is zero if the network has none."""
    return float(np.max(state.fixed.get(WIDENING, 0.0)))


def with_widening(state: TrainState, amount: float) -> TrainState:
    """The state with this log factor on the spread of its draws, if the network has one."""
    if WIDENING not in state.fixed:
        return state
    return state._replace(
        fixed=state.fixed | {WIDENING: np.full_like(state.fixed[WIDENING], amount)}
    )


class HoldoutLoss:
    """Scores states on `cases`, always with the same noise. Without cases it changes nothing."""

    def __init__(
        self, updater: Updater, cases: Cases | None, seed: int, job: Job, deadline: float
    ) -> None:
        self._updater, self._cases, self._seed = updater, cases, seed
        self._job, self._deadline = job, deadline
        self.updates = updater.updates_in(cases)
        """A check takes as long as so many updates."""
        self._blocks: list[Batch] = []
        if cases is not None:
            count, size = len(jax.tree.leaves(cases.batches)[0]), updater.block_batches
            for first in range(0, count, size):  # the last block is filled up with repeats
                pick = itemgetter(np.arange(first, first + size) % count)
                self._blocks.append(jax.tree.map(pick, cases.batches))

    def scored(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot with its losses, unless time runs out first."""
        if self._cases is None:
            return snapshot
        losses = []
        for number in range(self.updates):
            self._job.check()
            if self._job.seconds > self._deadline + GRACE_SECONDS:
                return snapshot
            block = self._blocks[number // self._updater.block]
            losses.append(self._updater.losses(snapshot.state, block, number, self._seed))
        counted = np.concatenate(losses)[: len(self._cases.kind)]
        return Snapshot(snapshot.state, snapshot.step, counted)

    def can_widen(self, state: TrainState) -> bool:
        return self._cases is not None and WIDENING in state.fixed

    def widened(self, snapshot: Snapshot, earlier: float) -> Snapshot:
        """A network is overconfident on rows that it was not trained on, and this corrects that.

        It is most so under the commonest mask, under which it met each row many times unchanged. So
        a gain on those cases is enough. If time runs out, it keeps at least the `earlier` widening.
        """
        assert self._cases is not None
        usual = self._cases.kind == np.bincount(self._cases.kind).argmax()
        for amount in WIDENINGS:
            wider = self.scored(Snapshot(with_widening(snapshot.state, amount), snapshot.step))
            if wider.losses is None or snapshot.losses is None:
                return snapshot.widened_to(earlier)
            gains = snapshot.losses - wider.losses
            if not (gains.mean() > 0 or gains[usual].mean() > 0):
                break
            snapshot = wider
        return snapshot

    def by_mask(self, snapshot: Snapshot) -> dict[str, MaskLoss]:
        if self._cases is None or snapshot.losses is None:
            return {}
        return {
            kind: MaskLoss(float(losses.mean(dtype=float)), len(losses))
            for number, kind in enumerate(self._cases.kinds)
            if len(losses := snapshot.losses[self._cases.kind == number])
        }
