"""The one training loop.

`fit` makes updates in chunks, each short enough that it can be stopped promptly. Now and then it
checks the averaged weights on the holdout, and it ends with the best state that it has seen. All
that it knows between two chunks is in an immutable `Run`.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foerster_async.fitted.model import EXHAUSTED, FAILURE, PLATEAU, TIME_LIMIT, Check, Receipt
from foerster_async.fitted.state import State
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.training.feed import Cases
from foerster_async.training.holdout import HoldoutLoss, Snapshot, widening_of, with_widening
from foerster_async.training.optimizers import Optimizer
from foerster_async.training.schedule import Schedule, Stall
from foerster_async.training.timing import Timer
from foerster_async.training.updates import Batches, Trainable, Updater

RECENT = 20
"""The training loss is judged by its median over so many updates. Single ones may be far worse."""
RISE_TO_DISCARD, RISE_TO_FAIL = 3, 100
"""A state is not kept, or the run has failed, once the training loss has risen by this many times
the magnitude of the first update's loss."""


class Trained(NamedTuple):
    """A network's arrays, and how they came about."""

    state: State
    receipt: Receipt = Receipt()
    outcome: str = TIME_LIMIT


@dataclass(frozen=True)
class Run:
    last: Snapshot
    best: Snapshot
    """The best state at any check, or the start."""
    history: tuple[Check, ...]
    improving: bool = True
    """Whether the latest check found a new best, so that the updates since can be trusted too."""
    baseline: bool = False
    """Whether `best` is still the untrained network, which only a clear gain may replace."""
    stall: Stall = Stall()  # noqa: RUF009
    updates: int = 0
    recent: tuple[float, ...] = ()
    """The training losses of the latest updates."""
    unchecked: tuple[float, int] = (0.0, 0)
    """The sum and the number of the training losses since the latest check."""
    first_losses: Array | None = None
    """Of the rows of the first update."""
    outcome: str | None = None

    def loss_rose(self, times: float, updates: int = RECENT) -> bool:
        """Whether the recent median loss exceeds the first by `times` the first's magnitude."""
        if self.first_losses is None:
            return False
        with np.errstate(all="ignore"):
            first = self.first_losses.mean(dtype=float)
            # A loss is a sum of terms that may happen to cancel, so its spread counts as size too.
            size = abs(first) + self.first_losses.std(dtype=float) + 1
            loss = np.median(self.recent[-updates:])
        return bool(not np.isfinite(loss) or loss > first + times * size)


def fit(
    network: Trainable,
    batches: Batches,
    optimizer: "Optimizer | None",
    start: Trained,
    *,
    schedule: Schedule,
    cases: Cases | None,
    seed: int,
    job: Job,
    began: float | None = None,
    widen: bool = False,
    on_chunk: Callable[[Run, Callable[[], Trained]], None] = lambda *_: None,
) -> Trained:
    """Train `network` from `start`, until the schedule ends or the loss diverges.

    Args:
        network: What gives the loss of a batch.
        batches: The training rows.
        optimizer: An optax optimizer with its own learning rate, or None for SOAP at the rates of
            the schedule.
        start: The arrays to start from, with the receipt of any earlier runs.
        schedule: The length of the run, its rates and the steps of its checks.
        cases: The holdout, if there is one.
        seed: For the loss's own noise.
        job: For the time, and for cancellation, which is raised between chunks.
        began: The job's time from which a budget in seconds counts. By default it is now.
        widen: Whether to end by fitting the network's widening, if it has one, to the holdout.
        on_chunk: Gets the run after each chunk, and a function that gives the result so far.
    """
    began = job.seconds if began is None else began
    updater = Updater(network, optimizer, schedule.hyperparameters, batches)
    timer = Timer(job, began + (schedule.budget.seconds or math.inf), updater, batches)
    holdout = HoldoutLoss(updater, cases, seed + 1, job, timer.deadline)
    state, warm = updater.unpack(start.state)
    first = Snapshot(with_widening(state, 0), schedule.start)
    widen, earlier_widening = widen and holdout.can_widen(state), widening_of(state)

    def seconds() -> float:
        return start.receipt.seconds + job.seconds - began

    def advanced(run: Run, due: int) -> Run:
        step = run.last.step
        number, offset = divmod(step, updater.block)
        block = timer.block(number)
        span = range(offset, min(offset + timer.chunk, offset + due - step, updater.block))
        ahead = np.arange(updater.block) - offset
        rates = np.ones(updater.block)
        if optimizer is None:
            rates = schedule.rates(step + ahead, timer.spent(ahead), warm)
        with timer.timing(len(span)):
            state, losses = updater.advance(run.last.state, block, rates, step - offset, span, seed)
        return _after_updates(run, Snapshot(state, step + len(span)), losses)

    def checked(run: Run) -> Run:
        run = dataclasses.replace(run, last=holdout.scored(run.last))
        finite = updater.is_finite(run.last.state)
        return _after_check(run, schedule, finite, cases is not None, seconds())

    def selected(run: Run) -> Snapshot:
        usable = run.improving and run.outcome != FAILURE and not run.loss_rose(RISE_TO_DISCARD)
        return run.last if usable and updater.is_finite(run.last.state) else run.best

    def without_refit(run: Run) -> Snapshot:
        """The start's widening stays with the start's weights, and until a new one is fitted."""
        chosen = selected(run)
        return chosen.widened_to(earlier_widening if widen or chosen.step == first.step else 0)

    def result(run: Run, chosen: Snapshot) -> Trained:
        updates, by_mask = start.receipt.updates + run.updates, holdout.by_mask(chosen)
        receipt = Receipt(updates, seconds(), chosen.step, run.history, by_mask)
        return Trained(updater.arrays(chosen.state), receipt, run.outcome or TIME_LIMIT)

    run = Run(first, first, start.receipt.history)
    if cases is not None and (schedule.start or schedule.baseline_end):
        run = checked(run)  # so that the run never ends worse than it began
        if schedule.baseline_end:
            run = dataclasses.replace(run, baseline=True, improving=False)
        elif schedule.stops_by_itself:
            # The start was annealed. A run at a higher rate stays above it long before it overfits.
            run = dataclasses.replace(run, stall=Stall())
    while run.outcome is None:
        job.check()
        due = schedule.next_check(run.last.step)
        run = advanced(run, due)
        out_of_time = timer.is_up(run.last.step, holdout.updates * (3 if widen else 1))
        if run.outcome is None and (run.last.step == due or out_of_time):
            run = checked(run)
            schedule = schedule.after(run.history)
        run = _with_outcome(run, schedule, out_of_time)
        on_chunk(run, lambda run=run: result(run, without_refit(run)))  # type: ignore[misc]
    if widen and run.outcome != FAILURE:
        return result(run, holdout.widened(selected(run), earlier_widening))
    return result(run, without_refit(run))


def _after_updates(run: Run, last: Snapshot, losses: Array) -> Run:
    """`losses` is (updates, rows)."""
    with np.errstate(all="ignore"):
        means = losses.mean(1, dtype=float)
        total, count = run.unchecked[0] + float(means.sum()), run.unchecked[1] + len(means)
    run = dataclasses.replace(
        run,
        last=last,
        updates=run.updates + len(means),
        recent=(*run.recent, *np.where(np.isfinite(means), means, math.inf).tolist())[-RECENT:],
        unchecked=(total, count),
        first_losses=losses[0] if run.first_losses is None else run.first_losses,
    )
    diverged = len(run.recent) >= RECENT // 2 and run.loss_rose(RISE_TO_FAIL)
    return dataclasses.replace(run, outcome=FAILURE) if diverged else run


def _after_check(
    run: Run, schedule: Schedule, finite: bool, has_holdout: bool, seconds: float
) -> Run:
    """Record the check of `run.last`, and see whether it is the best and whether to stop."""
    last, (total, count) = run.last, run.unchecked
    loss = None if last.losses is None else last.loss
    check = Check(last.step, seconds, total / count if count else None, loss)
    run = dataclasses.replace(run, history=(*run.history, check), unchecked=(0.0, 0))
    # A large holdout loss is no sign of failure, since overfitting gives one too.
    if not finite or math.isnan(last.loss) or run.loss_rose(RISE_TO_FAIL, updates=3):
        return dataclasses.replace(run, outcome=FAILURE)
    if has_holdout and loss is None:  # time ran out during the check
        return run
    if not run.loss_rose(RISE_TO_DISCARD) and _replaces_best(run, schedule):
        run = dataclasses.replace(run, best=last, improving=True, baseline=False)
    else:
        run = dataclasses.replace(run, improving=not schedule.budget.restore_best)
    if loss is None:
        return run
    stall = schedule.stall_after(run.stall, last.step, loss)
    stops = schedule.stops(stall, last.step) or (
        run.baseline and last.step >= schedule.baseline_end
    )
    return dataclasses.replace(run, stall=stall, outcome=PLATEAU if stops else None)


def _replaces_best(run: Run, schedule: Schedule) -> bool:
    if run.baseline:
        return run.last.clearly_beats(run.best)
    return not schedule.budget.restore_best or run.last.loss <= run.best.loss


def _with_outcome(run: Run, schedule: Schedule, out_of_time: bool) -> Run:
    ended = EXHAUSTED if schedule.flat_at is None else PLATEAU
    spent = ended if run.last.step >= schedule.end else TIME_LIMIT if out_of_time else None
    outcome = run.outcome or spent
    # Ending with a risen loss is a failure, unless the rates were the default ones and there is a
    # trained state to go back to: a short resumed run may not recover from its warm-up in time.
    if outcome and run.loss_rose(RISE_TO_DISCARD) and (schedule.budget.stages or not run.best.step):
        outcome = FAILURE
    return dataclasses.replace(run, outcome=outcome)
