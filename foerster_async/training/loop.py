"""The one training loop. It runs in a job's thread, in chunks short enough to stop between."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from foerster_async.fitted.model import (
    EXHAUSTED,
    FAILURE,
    PLATEAU,
    TIME_LIMIT,
    Check,
    MaskLoss,
    Receipt,
)
from foerster_async.model.supports import Array
from foerster_async.networks.contract import WIDENING
from foerster_async.runtime.jobs import Job
from foerster_async.training.budget import Budget
from foerster_async.training.feed import Cases, Feed
from foerster_async.training.packing import State
from foerster_async.training.schedule import Schedule, Verdict
from foerster_async.training.updates import Updater

CHUNK_SECONDS = 0.08
RECENT = 20
DIVERGED = 100
"""A run has failed once its typical loss has risen by this many times the size of its first."""
RUINED = 3
"""A state is not worth keeping at this many."""
LARGEST_WEIGHT = 1e6
WIDENINGS = (0.1, 0.2, 0.3, 0.45, 0.6)
GRACE_SECONDS = 0.1
"""How long after the deadline a holdout check may go on."""


@dataclass(frozen=True)
class Snapshot:
    state: State
    step: int
    losses: Array | None = None
    """Of each holdout case."""

    @property
    def loss(self) -> float:
        return math.inf if self.losses is None else float(self.losses.mean(dtype=float))

    def beats(self, other: "Snapshot") -> bool:
        """Whether its holdout loss is lower by more than two standard errors."""
        if self.losses is None or other.losses is None:
            return self.losses is not None
        gains = other.losses - self.losses
        return bool(gains.mean() > 2 * gains.std() / math.sqrt(len(gains)))


def _widened(state: State, amount: float) -> State:
    return state | {WIDENING: np.full_like(state[WIDENING], amount)}


class Loop:
    """Trains from `state`, whose story so far is `before`. Time counts from `began` on the job."""

    def __init__(
        self,
        updater: Updater,
        state: State,
        before: Receipt,
        feed: Feed,
        cases: Cases | None,
        budget: Budget,
        every: int | None,
        seed: int,
        job: Job,
        began: float,
        affordable: int | None = None,
    ) -> None:
        self._updater, self._feed, self._cases, self._budget = updater, feed, cases, budget
        self._seed, self._job, self._began, self._before = seed, job, began, before
        rows = feed.rows if feed.finite else None
        self._schedule = Schedule(
            budget, updater.recipe, rows, before.selected_step, every, affordable
        )
        self.shortened = self._schedule.shortened
        """Whether the default length was more than could be afforded."""
        self._widens = WIDENING in state and rows is not None and budget.restore_best
        state = _widened(state, 0) if WIDENING in state else state
        self._now = self._good = self._best = Snapshot(state, before.selected_step)
        self._unbeaten: Snapshot | None = None
        """The untrained start of a network that may be right already, until training beats it."""
        self._history = list(before.history)
        self.updates = 0
        self._failed = False
        self._refill_seconds = 0.0
        self._block: tuple[int, Array, Array] | None = None
        self._unchecked: list[float] = []
        self._recent: deque[float] = deque(maxlen=RECENT)
        self._first_loss = math.nan
        self._pace = 0.0
        self._deadline = began + (budget.seconds or math.inf)
        self._warm_at: float | None = None

    def run(self, after_chunk: Callable[[], None], phase: str | None = "train") -> str:
        """Train, and give the outcome. After any exception, `selected` is still sound."""
        schedule, job = self._schedule, self._job
        if self._now.step and self._cases is not None:
            self._check()  # so that a resumed run never ends worse than it began
        elif schedule.trial_end and self._cases is not None:
            self._check()
            self._unbeaten = self._now
        while True:
            due = schedule.next_check(self._now.step)
            self._advance(due)
            out_of_time = job.seconds + self._seconds_ahead() >= self._deadline
            verdict = Verdict.GO_ON
            if not self._failed and (self._now.step == due or out_of_time):
                verdict = self._check()
            if phase:
                planned = self.updates + schedule.end - self._now.step
                total = None if planned == math.inf else int(planned)
                holdout = self._history[-1].holdout if self._history else None
                loss = float(np.mean(self._recent))
                job.report(phase, self.updates, total, loss, holdout_loss=holdout)
            spent = verdict is Verdict.STOP or self._now.step >= schedule.end
            if (spent or out_of_time) and self._training_loss_above(RUINED):
                # A short resumed run may end shaken by its rate, and falls back on a good state.
                self._failed |= bool(self._budget.stages) or not self._good.step
            if self._failed:
                return FAILURE
            if spent:
                return PLATEAU if verdict is Verdict.STOP or schedule.cooling else EXHAUSTED
            if out_of_time:
                return TIME_LIMIT
            if verdict is Verdict.REWIND:
                self._now = self._best
                schedule.cool_from(self._now.step)
            after_chunk()

    def selected(self, interrupted: bool = False) -> Snapshot:
        """The state to keep. Updates since the last check count unless that check was no best."""
        if self._unbeaten is not None and self._budget.restore_best and not interrupted:
            return self._unbeaten
        sound = not (self._failed or self._training_loss_above(RUINED)) and self._finite()
        unchecked = interrupted or self._now.losses is None
        improving = unchecked and sound and self._best is self._good
        if sound and not unchecked and self._annealed_and_as_good():
            return self._now
        if self._budget.restore_best and self._best.losses is not None and not improving:
            return self._best
        return self._now if sound else self._good

    def widened(self, selected: Snapshot) -> Snapshot:
        """A network is surer on its own rows than on new ones. The holdout says by how much."""
        for amount in WIDENINGS if self._widens and selected.losses is not None else ():
            state = _widened(selected.state, amount)
            wider = Snapshot(state, selected.step, self._holdout_losses(state))
            if not wider.loss < selected.loss:
                break
            selected = wider
        return selected

    def _annealed_and_as_good(self) -> bool:
        """An earlier state often wins the holdout by luck, while the annealed one is less noisy."""
        budget = self._budget
        planned = budget.updates or budget.stages or budget.patience
        return not planned and self._best.losses is not None and not self._best.beats(self._now)

    def receipt(self, selected: Snapshot) -> Receipt:
        by_mask = {}
        if self._cases is not None and selected.losses is not None:
            for number, kind in enumerate(self._cases.kinds):
                if len(losses := selected.losses[self._cases.kind == number]):
                    by_mask[kind] = MaskLoss(float(losses.mean(dtype=float)), len(losses))
        updates = self._before.updates + self.updates
        return Receipt(updates, self._seconds(), selected.step, tuple(self._history), by_mask)

    def _seconds(self) -> float:
        return self._before.seconds + self._job.seconds - self._began

    def _seconds_ahead(self) -> float:
        """What one more update would take, with the fresh rows before it and the check after."""
        batch, block = self._updater.recipe.batch, self._updater.block
        cases = 0 if self._cases is None else len(self._cases.values)
        number, start = divmod(self._now.step, block)
        refills = not start and self._feed.refills(number, block * batch)
        checks = 1 + 2 * self._widens
        return self._pace * (1 + checks * cases / batch) + refills * self._refill_seconds

    def _advance(self, due: int) -> None:
        updater, job, step = self._updater, self._job, self._now.step
        job.check()
        number, start = divmod(step, updater.block)
        if self._block is None or self._block[0] != number:
            shape = updater.block, updater.recipe.batch, -1
            asked = job.seconds
            values, observed = self._feed.block(number, shape[0] * shape[1])
            if self._feed.refills(number, len(values)):
                self._refill_seconds = job.seconds - asked
            self._block = number, values.reshape(shape), observed.reshape(shape)
        count = max(int(CHUNK_SECONDS / self._pace), 1) if self._pace else 1
        stop = min(start + count, updater.block, due - step + start)
        began = job.seconds
        ahead = np.arange(updater.block) - start
        warm_at = self._warm_at or began
        spent = (began - warm_at + self._pace * ahead) / max(self._deadline - warm_at, 1e-3)
        rates = self._schedule.rates(step + ahead, spent)
        state, losses = updater.advance(
            self._now.state, *self._block[1:], rates, step - start, start, stop, self._seed
        )
        if self._warm_at is None:  # that call compiled
            self._warm_at = job.seconds
        else:
            self._pace = (job.seconds - began) / (stop - start)
        self._now = Snapshot(state, step + stop - start)
        self.updates += stop - start
        self._unchecked += losses.tolist()
        self._recent.extend(np.nan_to_num(losses, nan=math.inf, neginf=math.inf).tolist())
        if math.isnan(self._first_loss):
            self._first_loss = float(losses[0])
        self._failed = len(self._recent) >= RECENT // 2 and self._training_loss_above(DIVERGED)

    def _above(self, losses: ArrayLike, times: float) -> bool:
        """Whether the typical loss has risen so far. Single batches may be far worse."""
        loss = float(np.median(np.asarray(losses)))
        # A loss is a sum over slots, whose terms may happen to cancel.
        unit = abs(self._first_loss) + math.sqrt(self._updater.network.layout.slots)
        return not math.isfinite(loss) or loss > self._first_loss + times * unit

    def _training_loss_above(self, times: float) -> bool:
        return bool(self._recent) and self._above(self._recent, times)

    def _finite(self) -> bool:
        """Huge weights count as infinite: a network whose outputs saturate would hide them."""
        return all(
            (np.abs(array) < (LARGEST_WEIGHT if name.startswith("weights/") else np.inf)).all()
            for name, array in self._now.state.items()
        )

    def _check(self) -> Verdict:
        now = Snapshot(self._now.state, self._now.step, self._holdout_losses(self._now.state))
        training = float(np.mean(self._unchecked)) if self._unchecked else None
        holdout = None if now.losses is None else now.loss
        self._history.append(Check(now.step, self._seconds(), training, holdout))
        self._unchecked = []
        latest = list(self._recent)[-3:]
        # A large holdout loss is no sign of failure: overfitting gives one too.
        diverged = bool(latest) and self._above(latest, DIVERGED)
        if diverged or math.isnan(now.loss) or not self._finite():
            self._failed = True
            return Verdict.STOP
        self._now = now
        overdue = self._cases is not None and holdout is None
        if not overdue and not self._training_loss_above(RUINED):
            self._good = now
            if now.loss <= self._best.loss:
                self._best = now
        if self._unbeaten is not None:
            if now.beats(self._unbeaten):
                self._unbeaten = None
            elif now.step >= self._schedule.trial_end:
                return Verdict.STOP
        return Verdict.GO_ON if holdout is None else self._schedule.judge(now.step, holdout)

    def _holdout_losses(self, state: State) -> Array | None:
        if (cases := self._cases) is None:
            return None
        size, losses = self._updater.recipe.batch, []
        for first in range(0, len(cases.values), size):
            self._job.check()
            if self._job.seconds > self._deadline + GRACE_SECONDS:
                return None
            values, observed = (a[first : first + size] for a in (cases.values, cases.observed))
            seed = self._seed + 1 + first
            losses.append(self._updater.losses(state, values, observed, seed))
        return np.concatenate(losses)
