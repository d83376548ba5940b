"""One run of training, from rows to a `Fitted`, with its checkpoints. This imports JAX."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.codec import Codec, Columns
from foerster_async.data.failures import KEPT_EXAMPLES, Dropped
from foerster_async.errors import InvalidValueError, StorageError
from foerster_async.fitted.files import freeze
from foerster_async.fitted.model import (
    FAILURE,
    NO_PATIENCE,
    PLATEAU,
    TIME_LIMIT,
    Fitted,
    Provenance,
    Receipt,
)
from foerster_async.fitted.novelty import Familiar
from foerster_async.networks.choice import default_backend
from foerster_async.networks.contract import Backend
from foerster_async.runtime.files import write_atomically
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.training import feed
from foerster_async.training.budget import Budget
from foerster_async.training.cost import affordable_updates
from foerster_async.training.data import Data, pool_passes, row_seconds, stream_pool, variables
from foerster_async.training.feed import Cases, Encoded, Feed
from foerster_async.training.loop import Loop
from foerster_async.training.updates import Updater

CHECKPOINT_SECONDS = 2.0
WORK_PER_WRITE = 20
"""A large model or a slow disk spaces checkpoints further apart."""
HOLDOUT_BATCHES, HOLDOUT_VALUES = 16, 2**21
INITIAL_VALUES = 4_000_000
FEW_UPDATES, FEW_OF_THE_USUAL = 100, 0.1
_SHORTENED = "Training without a budget is kept short"


def begin(
    task: Task, backend: Backend | None, data: Data, plan: Provenance, budget: Budget, job: Job
) -> tuple[Fitted, Encoded]:
    """An untrained model for these rows, and the rows encoded."""
    codec = Codec.fit(task.problem, data.training, _rng(plan, feed.SCALING))
    rows = _bank_rows(plan, data.training)
    # Beside a count of updates, seconds are only a safety limit.
    seconds = None if budget.updates or budget.stages else budget.seconds
    backend = (backend or default_backend(codec.layout, rows)).sized(codec.layout, rows, seconds)
    network = backend.build(codec.layout)
    encoded = Encoded.of(codec, data.training, backend.dtype, _rng(plan, feed.SPREAD, 0), job)
    sample = encoded.drawn[: max(INITIAL_VALUES // codec.slots.count, 256)]
    parameters = network.initialize(_rng(plan, feed.WEIGHTS), sample)
    state = Updater(network, network.recipe(rows)).start(parameters)
    plan = dataclasses.replace(plan, sample_means=_sample_means(encoded))
    familiar = Familiar.fit(codec, encoded.seen)
    return Fitted(codec, backend, state, familiar, TIME_LIMIT, Receipt(), plan, task=task), encoded


def encode_again(fitted: Fitted, task: Task, data: Data, job: Job) -> Encoded:
    """The rows of a resumed run. Those that the task made itself must have come out as before."""
    plan = fitted.provenance
    rng = _rng(plan, feed.SPREAD, 0)
    encoded = Encoded.of(fitted.codec, data.training, fitted.backend.dtype, rng, job)
    repeatable = not (task.compilation.awaits or task.compilation.unseeded)
    if repeatable and not np.allclose(_sample_means(encoded), plan.sample_means, atol=1e-4):
        raise InvalidValueError(
            "The bank differs: the simulator no longer gives the rows that this model was trained "
            "on. Undo the change to its globals, or compile with a new version= and train again."
        )
    return encoded


def carry_on(
    start: Fitted,
    encoded: Encoded,
    data: Data,
    budget: Budget,
    default_seconds: float,
    checkpoint: Path | None,
    job: Job,
    began: float,
) -> Fitted:
    """Train `start` further. However this ends, `checkpoint` has the work done so far.

    A budget that sets no length gets at most the updates that fit in `default_seconds`.
    """
    dropped = {0: data.dropped}
    loop = _loop(start, encoded, data, dropped, budget, default_seconds, job, began)
    due, unwritable = 0.0, False
    was_shortened = any(_SHORTENED in note for note in start.notes)

    def model(outcome: str, interrupted: bool = False) -> Fitted:
        selected = loop.selected(interrupted)
        if not interrupted and outcome != FAILURE:
            selected = loop.widened(selected)
        receipt = loop.receipt(selected)
        usual = start.network.recipe(_bank_rows(start.provenance, data.training)).updates
        notes = _notes(outcome, receipt, interrupted, usual, loop.shortened or was_shortened)
        if budget.patience is not None and data.holdout is None:
            notes += (NO_PATIENCE,)
        return dataclasses.replace(
            start,
            state=selected.state,
            outcome=outcome,
            receipt=receipt,
            provenance=_with_dropped(start.provenance, list(dropped.values())),
            notes=notes,
        )

    def keep(fitted: Fitted) -> Fitted:
        nonlocal unwritable
        try:
            if checkpoint is not None:
                write_atomically(checkpoint, freeze(fitted))
        except StorageError as error:
            unwritable = True
            error.fitted = fitted  # type: ignore[attr-defined]
            error.add_note("The model so far is this error's `fitted`.")
            raise
        return fitted

    def now_and_then() -> None:
        nonlocal due
        if checkpoint is not None and (before := job.seconds) >= due:
            keep(model(TIME_LIMIT, interrupted=True))
            due = job.seconds + max(CHECKPOINT_SECONDS, WORK_PER_WRITE * (job.seconds - before))

    try:
        fitted = model(loop.run(now_and_then))
    except BaseException as error:
        # A run that has learned nothing yet must not replace an earlier run's file.
        if checkpoint is not None and not unwritable and (loop.updates or not checkpoint.exists()):
            try:
                keep(model(TIME_LIMIT, interrupted=True))
            except StorageError as failure:
                if not isinstance(error, Exception):
                    raise
                error.add_note(f"The checkpoint is out of date. {failure}")
        raise
    return keep(fitted)


def _loop(
    start: Fitted,
    first: Encoded,
    data: Data,
    dropped: dict[int, Dropped],
    budget: Budget,
    default_seconds: float,
    job: Job,
    began: float,
) -> Loop:
    """A stream enters the dropped rows of each pool in `dropped`, by the pool's number."""
    plan, codec, task = start.provenance, start.codec, start.require_task("Training")
    rows = _bank_rows(plan, data.training)
    recipe, masks = start.network.recipe(rows), feed.mask_sampler(codec.slots)

    def encode(columns: Columns, *path: int) -> Encoded:
        return Encoded.of(codec, columns, start.backend.dtype, _rng(plan, *path), job)

    def pool(number: int) -> Encoded:
        if not number:
            return first
        bank = stream_pool(task, plan, number, job)
        dropped[number] = bank.dropped
        return encode(variables(bank), feed.SPREAD, number)

    cases = None
    if data.holdout is not None:
        held = encode(data.holdout, feed.HOLDOUT, 0)
        batches = np.clip(HOLDOUT_VALUES // (codec.slots.count * recipe.batch), 1, HOLDOUT_BATCHES)
        count = plan.cases or min(4 * len(held.seen), int(batches) * recipe.batch)
        cases = Cases.of(held, count, masks, plan.seed)
    fed = Feed(pool, None if rows else pool_passes(task), masks, plan.seed)
    updater, state = Updater(start.network, recipe), dict(start.state)
    affordable = None
    if not (budget.updates or budget.seconds or budget.stages):
        checked, simulating = len(cases.values) if cases else 0, 0 if rows else row_seconds(task)
        affordable = affordable_updates(updater, state, checked, simulating, default_seconds)
    before, every, seed = start.receipt, plan.every, plan.seed
    return Loop(updater, state, before, fed, cases, budget, every, seed, job, began, affordable)


def _notes(
    outcome: str, receipt: Receipt, interrupted: bool, usual: int, shortened: bool
) -> tuple[str, ...]:
    """Why the network is not fully trained, if it is not. `usual` is the recipe's updates."""
    if interrupted:
        return ("This checkpoint is of unfinished training. Continue it with fa.resume.",)
    if outcome == FAILURE:
        return (
            f"The loss diverged; this is the last good state, from step {receipt.selected_step}. "
            "Resume it at a lower rate: Budget(stages=[Stage(updates, rate)]).",
        )
    few = receipt.updates < max(FEW_UPDATES, FEW_OF_THE_USUAL * usual * (outcome == TIME_LIMIT))
    if outcome == PLATEAU or not (few or (shortened and receipt.updates < usual)):
        return ()
    cause = "Time ran out" if outcome == TIME_LIMIT else "The budget ran out"
    return (
        f"{_SHORTENED if shortened else cause}, so the network is undertrained: it had "
        f"{receipt.updates:,} of the usual {usual:,} updates. Train it further with "
        f"fa.resume(fitted, budget=fa.Budget(updates={usual - receipt.updates})).",
    )


def _with_dropped(plan: Provenance, pools: list[Dropped]) -> Provenance:
    count = sum(pool.count for pool in pools)
    if count <= plan.dropped.count:  # a resumed run makes some of the same rows again
        return plan
    examples = itertools.chain.from_iterable(pool.examples for pool in pools)
    first = tuple(itertools.islice(examples, KEPT_EXAMPLES))
    attempted = sum(pool.attempted for pool in pools)
    return dataclasses.replace(plan, dropped=Dropped(count, attempted, first))


def _bank_rows(plan: Provenance, training: Columns) -> int | None:
    return None if plan.simulations is None else len(next(iter(training.values())))


def _sample_means(encoded: Encoded) -> tuple[float, ...]:
    return tuple(encoded.seen[:1024].mean(0, dtype=float).tolist())


def _rng(plan: Provenance, *path: int) -> np.random.Generator:
    return generator(plan.seed, Stream.NETWORK, *path)
