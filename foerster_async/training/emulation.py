"""Spends spare seconds on a bank: a second flow learns from an emulator's endless rows.

The data given their causes are often far simpler than the causes given the data, and so take fewer
rows to learn. Where they are not, the holdout of real rows shows it, and the second flow learns
from the bank too.
"""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.codec import Slots
from foerster_async.data.layout import CONTEXT, FREE, TARGET
from foerster_async.fitted.model import FAILURE, Fitted, Provenance
from foerster_async.model.supports import Array
from foerster_async.networks.choice import default_backend
from foerster_async.networks.contract import Backend
from foerster_async.networks.flow import Flow
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.training import feed, session
from foerster_async.training.batches import TrainingBatches
from foerster_async.training.budget import Budget
from foerster_async.training.checkpoints import Checkpoint
from foerster_async.training.data import Data
from foerster_async.training.emulator import Emulator
from foerster_async.training.feed import Encoded, Feed, Supply
from foerster_async.training.schedule import Schedule
from foerster_async.training.updates import parts_of, rows_per_batch

FEWEST_SECONDS, ROWS_A_SECOND = 60, 160
"""Training three networks in turn takes at least this long, and longer on a large bank."""
FEWEST_HELD_OUT = 200
"""Fewer rows could not tell which network is better."""
MOST_DATA = 48
"""An emulator of more numbers than this would be too slow to keep a network supplied."""
BANK_SHARE, EMULATOR_SHARE = 0.3, 0.2
"""The most of the seconds that the first flow and the emulator get."""
POOL_PASSES = 8


def suits(
    task: Task, backend: Backend | None, provenance: Provenance, data: Data, budget: Budget
) -> bool:
    """Whether the budget has time to spare, and the rows are of a kind that can be emulated."""
    rows, seconds = provenance.simulations, budget.seconds
    if not (rows and seconds and data.holdout and budget == Budget(seconds=seconds)):
        return False
    layout = Slots(task.problem).layout
    return (
        seconds >= max(FEWEST_SECONDS, rows / ROWS_A_SECOND)
        and len(next(iter(data.holdout.values()))) >= FEWEST_HELD_OUT
        and isinstance(backend or default_backend(layout, rows), Flow)
        and task.problem.conditionings is None
        and not layout.plates
        and TARGET in layout.role
        and CONTEXT not in layout.role
        and 0 < int(np.sum(layout.role == FREE)) <= MOST_DATA
    )


def train(
    task: Task,
    backend: Backend | None,
    provenance: Provenance,
    data: Data,
    budget: Budget,
    path: Path | None,
    job: Job,
    began: float,
) -> Fitted:
    """The better of the two flows. Until it is known, the checkpoint at `path` has the first."""
    seconds = budget.seconds
    assert seconds is not None and data.holdout is not None
    share = Budget(seconds=BANK_SHARE * seconds)
    start, bank = session.begin(task, backend, data, provenance, share, job)
    first = session.carry_on(start, bank, data, share, seconds, path, job, began)
    if first.outcome == FAILURE:
        return first
    rng = generator(provenance.seed, Stream.NETWORK, feed.HOLDOUT)
    holdout = Encoded.of(first.codec, data.holdout, first.backend.dtype, rng, job)
    emulator = None
    if not first.notes:  # an undertrained flow is no judge of an emulator
        emulator = Emulator.trained(first, bank, holdout, EMULATOR_SHARE * seconds, job)
    if emulator and _is_faithful(emulator, holdout, job):
        second = _on_emulated_rows(emulator, backend or Flow(), data, seconds, job, began)
    else:
        rest = Budget(seconds=max(began + seconds - job.seconds, 1e-3))
        start, _ = session.begin(task, backend, data, provenance, rest, job)
        second = session.carry_on(start, bank, data, budget, seconds, None, job, began)

    # A gain on data with gaps must not pay for a loss on complete data.
    usual, _ = feed.mask_sampler(first.codec.slots).draw(rng, len(holdout.seen))
    better = second.outcome != FAILURE and all(
        _losses(second, holdout, mask).mean() < _losses(first, holdout, mask).mean()
        for mask in (None, usual)
    )
    chosen = second if better else first
    receipt = dataclasses.replace(chosen.receipt, seconds=job.seconds - began)
    fitted = dataclasses.replace(chosen, receipt=receipt)
    session.write(fitted, Checkpoint(path, job))
    return fitted


def _is_faithful(emulator: Emulator, holdout: Encoded, job: Job) -> bool:
    """Whether the first flow finds emulated rows more like fresh ones than it finds its own bank.

    The bank's rows are too easy for it, by as much as it has learned their noise. Emulated rows are
    too hard, by as much as the emulator blurs them. Medians pass over its few stray rows.
    """
    rows = emulator.bank, holdout, emulator.pool(0, job)
    trained, fresh, emulated = (np.median(_losses(emulator.model, each)) for each in rows)
    return bool(emulated - fresh < fresh - trained)


def _on_emulated_rows(
    emulator: Emulator, backend: Backend, data: Data, seconds: float, job: Job, began: float
) -> Fitted:
    """A flow that is sized and trained as for a stream, and checked on the real holdout."""
    first, bank, layout = emulator.model, emulator.bank, emulator.model.codec.layout
    seed, backend = first.provenance.seed, backend.sized(layout, None, seconds)
    rng = generator(seed, Stream.NETWORK, feed.WEIGHTS)
    start = session.untrained(first.codec, backend, bank, first.provenance, rng)
    start = dataclasses.replace(start, task=first.task)
    network, usual = start.network, start.network.hyperparameters(None)
    size, masks = rows_per_batch(network, usual), feed.mask_sampler(first.codec.slots)
    pool = functools.partial(emulator.pool, job=job)
    batches = Feed([Supply(layout, pool, POOL_PASSES, masks, size, seed)], network.batches, seed)
    cases = TrainingBatches(start, data, bank, size, job).holdout(parts_of(network, usual))
    schedule = Schedule(Budget(seconds=seconds), usual, None, every=first.provenance.every)
    return session.run_training(
        start, network, batches, cases, schedule, lambda same: same, None, job, began, widen=True
    )


def _losses(fitted: Fitted, rows: Encoded, observed: Array | None = None) -> Array:
    """Each row's negative log density of the targets, given what is `observed` or else all data."""
    targets = np.broadcast_to(fitted.codec.layout.role == TARGET, rows.seen.shape)
    observed = ~targets if observed is None else observed
    values = rows.masked(np.arange(len(observed)), observed)
    logs = fitted.network.log_prob(fitted.parameters, values, observed, targets)
    assert logs is not None
    return -logs
