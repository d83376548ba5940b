"""The one training loop. It runs in a job's thread, in chunks short enough to stop between."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.training.budget import Budget
from foerster_async.training.feed import Cases, Feed
from foerster_async.training.fitted import (
    EXHAUSTED,
    FAILURE,
    PLATEAU,
    TIME_LIMIT,
    Check,
    MaskLoss,
    Receipt,
)
from foerster_async.training.schedule import Schedule, Verdict
from foerster_async.training.updates import State, Updater

CHUNK_SECONDS = 0.08
RECENT = 20
DIVERGED = 100
"""A run has failed once its loss is typically this many times its first."""


@dataclass(frozen=True)
class Snapshot:
    state: State
    step: int
    losses: Array | None = None
    """Of each holdout case."""

    @property
    def loss(self) -> float:
        return math.inf if self.losses is None else float(self.losses.mean())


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
    ) -> None:
        self._updater, self._feed, self._cases, self._budget = updater, feed, cases, budget
        self._seed, self._job, self._began, self._before = seed, job, began, before
        rows = feed.rows if feed.finite else None
        self._schedule = Schedule(budget, updater.recipe, rows, before.selected_step, every)
        self._now = self._good = self._best = Snapshot(state, before.selected_step)
        self._history = list(before.history)
        self._updates = 0
        self._failed = False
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
        while True:
            due = schedule.next_check(self._now.step)
            self._advance(due)
            out_of_time = job.seconds + self._check_seconds() >= self._deadline
            verdict = Verdict.GO_ON
            if not self._failed and (self._now.step == due or out_of_time):
                verdict = self._check()
            if phase:
                planned = self._updates + schedule.end - self._now.step
                total = None if planned == math.inf else int(planned)
                job.report(phase, self._updates, total, float(np.mean(self._recent)))
            if self._failed:
                return FAILURE
            if verdict is Verdict.STOP or self._now.step >= schedule.end:
                return PLATEAU if verdict is Verdict.STOP or schedule.cooling else EXHAUSTED
            if out_of_time:
                return TIME_LIMIT
            if verdict is Verdict.REWIND:
                self._now = self._best
                schedule.cool_from(self._now.step)
            after_chunk()

    def selected(self, interrupted: bool = False) -> Snapshot:
        """The state to keep. Updates since the last check count unless that check was no best."""
        improving = interrupted and self._best is self._good and not self._failed
        if self._budget.restore_best and self._best.losses is not None and not improving:
            return self._best
        return self._good if self._failed else self._now

    def receipt(self, selected: Snapshot) -> Receipt:
        by_mask = {}
        if self._cases is not None and selected.losses is not None:
            for number, kind in enumerate(self._cases.kinds):
                if len(losses := selected.losses[self._cases.kind == number]):
                    by_mask[kind] = MaskLoss(float(losses.mean()), len(losses))
        updates = self._before.updates + self._updates
        return Receipt(updates, self._seconds(), selected.step, tuple(self._history), by_mask)

    def _seconds(self) -> float:
        return self._before.seconds + self._job.seconds - self._began

    def _check_seconds(self) -> float:
        cases = 0 if self._cases is None else len(self._cases.values)
        return self._pace * (1 + cases / self._updater.recipe.batch)

    def _advance(self, due: int) -> None:
        updater, job, step = self._updater, self._job, self._now.step
        job.check()
        number, start = divmod(step, updater.block)
        if self._block is None or self._block[0] != number:
            shape = updater.block, updater.recipe.batch, -1
            values, observed = self._feed.block(number, shape[0] * shape[1])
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
        self._updates += stop - start
        self._unchecked += losses.tolist()
        self._recent.extend(np.nan_to_num(losses, nan=math.inf, neginf=math.inf).tolist())
        if math.isnan(self._first_loss):
            self._first_loss = float(losses[0])
        self._failed = len(self._recent) >= RECENT // 2 and self._diverged(np.median(self._recent))

    def _diverged(self, loss: float) -> bool:
        return not math.isfinite(loss) or loss > DIVERGED * (1 + abs(self._first_loss))

    def _check(self) -> Verdict:
        now = Snapshot(self._now.state, self._now.step, self._holdout_losses())
        training = float(np.mean(self._unchecked)) if self._unchecked else None
        holdout = None if now.losses is None else now.loss
        self._history.append(Check(now.step, self._seconds(), training, holdout))
        self._unchecked = []
        finite = all(np.isfinite(array).all() for array in now.state.values())
        latest = [list(self._recent)[-3:]] if self._recent else []
        typical = [np.median(x) for x in (*latest, now.losses) if x is not None]
        if not finite or math.isnan(now.loss) or any(map(self._diverged, typical)):
            self._failed = True
            return Verdict.STOP
        self._now = self._good = now
        if now.loss <= self._best.loss:
            self._best = now
        return Verdict.GO_ON if holdout is None else self._schedule.judge(now.step, holdout)

    def _holdout_losses(self) -> Array | None:
        if (cases := self._cases) is None:
            return None
        size, losses = self._updater.recipe.batch, []
        for first in range(0, len(cases.values), size):
            self._job.check()
            values, observed = (a[first : first + size] for a in (cases.values, cases.observed))
            seed = self._seed + 1 + first
            losses.append(self._updater.losses(self._now.state, values, observed, seed))
        return np.concatenate(losses)
