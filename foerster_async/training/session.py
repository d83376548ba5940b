"""One run of training, from rows to a `Fitted`, with its checkpoints. This imports JAX."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.codec import Codec, Columns
from foerster_async.data.failures import Dropped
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
from foerster_async.fitted.novelty.detector import NoveltyDetector
from foerster_async.fitted.state import initial_state
from foerster_async.model.names import Name
from foerster_async.networks.choice import default_backend
from foerster_async.networks.contract import Backend
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.training import feed
from foerster_async.training.batches import TrainingBatches
from foerster_async.training.budget import Budget
from foerster_async.training.checkpoints import Checkpoint
from foerster_async.training.cost import affordable_updates
from foerster_async.training.data import Data, cut_to, sample_lengths
from foerster_async.training.feed import Encoded
from foerster_async.training.fit import Run, Trained, fit
from foerster_async.training.schedule import Schedule
from foerster_async.training.updates import Batches, Trainable, parts_of, rows_per_batch

INITIAL_VALUES = 4_000_000
"""A network is initialised from the first rows, up to so many numbers."""
PREPARATION_SECONDS = 1e-4
"""For each number in a row: scaling, initialising, and the test for unusual observations."""
FEW_UPDATES, FEW_OF_THE_USUAL = 100, 0.1
"""A network is undertrained below this count, or this share of the usual if time ran out."""
FEW_DROPPED = 0.01
"""Dropping up to this share of the rows changes their distribution by no more than that share."""
_UNFINISHED = "This checkpoint is of unfinished training. Continue it with fa.resume."
_SHORTENED = "Training without a budget is kept short"


def begin(
    task: Task,
    backend: Backend | None,
    data: Data,
    provenance: Provenance,
    budget: Budget,
    job: Job,
) -> tuple[Fitted, Encoded]:
    """An untrained model for these rows, and the rows encoded."""
    problem = task.problem
    if data.dropped.count > FEW_DROPPED * data.dropped.attempted:
        # The rows that are left need not share the prior's symmetry: a simulator may raise unless
        # its parameters are in order.
        names, parents = list(problem.schema), problem.structure.parents
        causes = names if parents is None else [names[p] for some in parents for p in some]
        problem = problem.without_groups_of({*problem.targets, *causes})
    lengths, rng = sample_lengths(problem, backend), _rng(provenance, feed.SPREAD, 0)
    columns = cut_to(problem.resized(lengths), data.training, rng)
    sample = Codec.fit(problem.resized(lengths), columns, _rng(provenance, feed.SCALING))
    codec, rows = sample.for_problem(problem), _bank_rows(provenance, data.training)
    # Beside a count of updates, seconds are only a safety limit.
    seconds = None if budget.updates or budget.stages else budget.seconds
    backend = (backend or default_backend(codec.layout, rows)).sized(codec.layout, rows, seconds)
    encoded = Encoded.of(sample, columns, backend.dtype, rng, job)
    provenance = dataclasses.replace(provenance, sample_means=_sample_means(sample, encoded))
    fitted = untrained(codec, backend, encoded, provenance, _rng(provenance, feed.WEIGHTS), lengths)
    return dataclasses.replace(fitted, task=task), encoded


def untrained(
    codec: Codec,
    backend: Backend,
    encoded: Encoded,
    provenance: Provenance,
    rng: np.random.Generator,
    lengths: dict[Name, int] | None = None,
) -> Fitted:
    """A model with the starting weights for these rows, whose plates may have other `lengths`."""
    sample = codec.resized(lengths or {})
    network = backend.build(codec.layout).resized(sample.layout)
    rows = encoded.drawn[: max(INITIAL_VALUES // sample.slots.count, 256)]
    if backend.any_lengths and encoded.exists is not None:
        rows = np.where(encoded.exists[: len(rows)], rows, np.nan)
    state = initial_state(network.initialize(rng, rows), backend.dtype)
    parts = state, NoveltyDetector.fit(sample, encoded.seen), TIME_LIMIT, Receipt(), provenance
    return Fitted(codec, backend, *parts, sample_lengths=tuple((lengths or {}).values()))


def encode_again(fitted: Fitted, task: Task, data: Data, job: Job) -> Encoded:
    """The rows of a resumed run. Those that the task made itself must have come out as before."""
    provenance, sample = fitted.provenance, fitted.sample.codec
    rng = _rng(provenance, feed.SPREAD, 0)
    columns = cut_to(sample.slots.problem, data.training, rng)
    encoded = Encoded.of(sample, columns, fitted.backend.dtype, rng, job)
    repeatable = not (task.compilation.awaits or task.compilation.unseeded)
    if repeatable and not np.allclose(
        _sample_means(sample, encoded), provenance.sample_means, atol=1e-4
    ):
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
    path: Path | None,
    job: Job,
    began: float,
) -> Fitted:
    """Train `start` further. However this ends, the checkpoint at `path` has the work done so far.

    A budget that sets no length gets at most the updates that fit in `default_seconds`.
    """
    provenance, network = start.provenance, start.network
    rows = _bank_rows(provenance, data.training)
    usual = network.hyperparameters(rows)
    rows_of = TrainingBatches(start, data, encoded, rows_per_batch(network, usual), job)
    batches, cases = rows_of.training(), rows_of.holdout(parts_of(network, usual))
    affordable = None
    if not (budget.updates or budget.seconds or budget.stages):
        simulating = parts_of(network, usual) * rows_of.simulating_seconds()
        seconds = default_seconds - PREPARATION_SECONDS * start.sample.codec.slots.count
        affordable = affordable_updates(
            network, batches, start.optimizer, start.state, usual, cases, simulating, seconds
        )
    schedule = Schedule(
        budget, usual, rows, start.receipt.selected_step, provenance.every, affordable
    )

    def completed(fitted: Fitted) -> Fitted:
        updated = _with_dropped(provenance, list(rows_of.dropped.values()))
        return dataclasses.replace(fitted, provenance=updated)

    widen = rows is not None and budget.restore_best
    return run_training(
        start, network, batches, cases, schedule, completed, path, job, began, widen
    )


def run_training(
    start: Fitted,
    network: Trainable,
    batches: Batches,
    cases: feed.Cases | None,
    schedule: Schedule,
    completed: Callable[[Fitted], Fitted],
    path: Path | None,
    job: Job,
    began: float,
    widen: bool = False,
) -> Fitted:
    """`fit` with checkpoints. `completed` brings the rest of a model up to date with its state."""
    budget = schedule.budget
    checkpoint, before = Checkpoint(path, job), Trained(start.state, start.receipt)
    so_far: Callable[[], Trained] | None = None

    def keep(trained: Trained, notes: tuple[str, ...], progressed: bool = True) -> Fitted:
        if budget.patience is not None and cases is None:
            notes += (NO_PATIENCE,)
        fitted = completed(dataclasses.replace(start, notes=notes, **trained._asdict()))
        write(fitted, checkpoint, progressed)
        return fitted

    def keep_unfinished() -> None:
        trained = so_far()._replace(outcome=TIME_LIMIT) if so_far else before
        keep(trained, (_UNFINISHED,), progressed=so_far is not None)

    def on_chunk(run: Run, result: Callable[[], Trained]) -> None:
        nonlocal so_far
        so_far = result
        total = None if schedule.end == math.inf else int(schedule.end - schedule.start)
        holdout = run.history[-1].holdout if run.history else None
        job.report("train", run.updates, total, float(np.mean(run.recent)), holdout_loss=holdout)
        if run.outcome is None and checkpoint.is_due:
            keep_unfinished()

    with checkpoint.on_interruption(keep_unfinished):
        trained = fit(
            network,
            batches,
            start.optimizer,
            before,
            schedule=schedule,
            cases=cases,
            seed=start.provenance.seed,
            job=job,
            began=began,
            widen=widen,
            on_chunk=on_chunk,
        )
    return keep(trained, _notes(start, trained, schedule))


def write(fitted: Fitted, checkpoint: Checkpoint, progressed: bool = True) -> None:
    try:
        checkpoint.write(lambda: freeze(fitted), progressed)
    except StorageError as error:
        error.fitted = fitted  # type: ignore[attr-defined]
        error.add_note("The model so far is this error's `fitted`.")
        raise


def _notes(start: Fitted, trained: Trained, schedule: Schedule) -> tuple[str, ...]:
    """Why the network is not fully trained, if it is not."""
    (_, receipt, outcome), usual = trained, schedule.hyperparameters.updates
    if outcome == FAILURE:
        lower = "Budget(stages=[Stage(updates, rate)])"
        if start.optimizer is not None:
            lower = "optimizer=optax.adam(1e-4), for example"
        return (
            f"The loss diverged; this is the last good state, from step {receipt.selected_step}. "
            f"Resume it at a lower rate: {lower}.",
        )
    shortened = schedule.shortened or any(_SHORTENED in note for note in start.notes)
    few = receipt.updates < max(FEW_UPDATES, FEW_OF_THE_USUAL * usual * (outcome == TIME_LIMIT))
    if outcome == PLATEAU or not (few or (shortened and receipt.updates < usual)):
        return ()
    cause = "Time ran out" if outcome == TIME_LIMIT else "The budget ran out"
    return (
        f"{_SHORTENED if shortened else cause}, so the network is undertrained: it had "
        f"{receipt.updates:,} of the usual {usual:,} updates. Train it further with "
        f"fa.resume(fitted, budget=fa.Budget(updates={usual - receipt.updates})).",
    )


def _with_dropped(provenance: Provenance, pools: list[Dropped]) -> Provenance:
    dropped = sum(pools, Dropped())
    if dropped.count <= provenance.dropped.count:  # a resumed run makes some of the same rows again
        return provenance
    return dataclasses.replace(provenance, dropped=dropped)


def _bank_rows(provenance: Provenance, training: Columns) -> int | None:
    return None if provenance.simulations is None else len(next(iter(training.values())))


def _sample_means(codec: Codec, encoded: Encoded) -> tuple[float, ...]:
    return tuple(codec.layout.as_normal(encoded.seen[:1024]).mean(0, dtype=float).tolist())


def _rng(provenance: Provenance, *path: int) -> np.random.Generator:
    return generator(provenance.seed, Stream.NETWORK, *path)
