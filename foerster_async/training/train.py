"""`fa.train`, `fa.resume` and `fa.validate`."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Awaitable, Callable
from pathlib import Path

from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.codec import Slots
from foerster_async.data.failures import Failures
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.fitted.files import freeze, require_architecture, require_storable
from foerster_async.fitted.model import FAILURE, Assessment, Fitted, Provenance
from foerster_async.model.supports import Finite
from foerster_async.networks.contract import SHORTEN_ROWS, Backend
from foerster_async.networks.devices import find_device
from foerster_async.runtime import jobs, records
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.files import PathLike, as_path, require_writable, write_atomically
from foerster_async.runtime.forks import require_jax
from foerster_async.runtime.heap import release_free_memory
from foerster_async.runtime.progress import OnProgress
from foerster_async.runtime.seeds import resolve_seed
from foerster_async.simulation.executors import ExecutorLike
from foerster_async.simulation.simulate import Options
from foerster_async.simulation.store import Store
from foerster_async.training.budget import Budget, Holdout
from foerster_async.training.data import (
    Data,
    gather,
    plan_data,
    require_usable,
    same_data,
    seed_of_store,
)
from foerster_async.training.kept_rows import with_kept_rows

Validator = Callable[[Fitted], Awaitable[Assessment] | Assessment]

DEFAULT_SECONDS, CHOSEN_SECONDS = 36.0, 72.0
"""The most work without a budget, in estimated seconds: with no settings, and once the user has
chosen the rows or the backend, or resumes."""
MOST_COLUMNS = 2**17
"""Of numbers and labels in a row. A network of that size trains in under 5 GB."""


async def train(
    task: Task,
    backend: Backend | None = None,
    *,
    simulations: int | Bank | None = None,
    budget: Budget | None = None,
    holdout: Holdout | None = None,
    executor: ExecutorLike = None,
    concurrency: int | None = None,
    store: PathLike | None = None,
    failures: Failures | None = None,
    validator: Validator | None = None,
    on_progress: OnProgress | None = None,
    checkpoint: PathLike | None = None,
    seed: int | None = 0,
) -> Fitted:
    """Train a network that draws everything unobserved, given what is observed.

    `simulations` is a count or a `Bank`, and caps the training rows. Left out, a batched simulator
    streams fresh rows, a row-wise one runs 10,000, and one that awaits is refused. `executor`,
    `concurrency`, `store` and `failures` are those of `simulate`. With no `budget` the work is
    bounded, whatever the size of a row. A spent budget returns a model whose `outcome` says so.
    Cancellation writes `checkpoint`, then propagates.
    """
    instance("task", task, Task, "fa.compile or fa.boundary")
    if backend is not None:
        instance("backend", backend, Backend, "fa.backends.Flow() or fa.backends.GSDM()")
    if validator is not None:
        _require_callable(validator)
    limits, held = _checked(budget, holdout)
    path = None if checkpoint is None else as_path("checkpoint", checkpoint)
    options, folder = _how_to_simulate(executor, concurrency, store, failures)
    chosen_seed = resolve_seed(seed)

    def work(job: jobs.Job) -> Fitted:
        _require_trainable(task)
        plan = plan_data(task, simulations, held, chosen_seed, failures, task.problem)
        require_usable(folder, plan)
        _look_ahead(task, backend, path)
        if folder is not None:
            plan = dataclasses.replace(plan, store_seed=seed_of_store(task, plan, folder, job))

        def fit(data: Data, began: float) -> Fitted:
            from foerster_async.training import session

            start, encoded = session.begin(task, backend, data, plan, limits, job)
            seconds = DEFAULT_SECONDS if backend is None and simulations is None else CHOSEN_SECONDS
            return session.carry_on(start, encoded, data, limits, seconds, path, job, began)

        return _on_rows(task, plan, simulations, held, options, folder, path, job, fit)

    fitted = await jobs.run(work, on_progress)
    if validator is None or fitted.outcome == FAILURE:
        return fitted
    try:
        fitted = await validate(fitted, validator)
    except Exception as error:
        with contextlib.suppress(AttributeError):  # the user's exception may be frozen
            error.fitted = fitted  # type: ignore[attr-defined]
            error.add_note("Training had finished: the unvalidated model is this error's `fitted`.")
        raise
    if path is not None:
        await jobs.run(lambda _: write_atomically(path, freeze(fitted)))
    return fitted


async def resume(
    fitted: Fitted,
    *,
    budget: Budget | None = None,
    simulations: int | Bank | None = None,
    holdout: Holdout | None = None,
    executor: ExecutorLike = None,
    concurrency: int | None = None,
    store: PathLike | None = None,
    failures: Failures | None = None,
    on_progress: OnProgress | None = None,
    checkpoint: PathLike | None = None,
) -> Fitted:
    """Continue from the selected state, with its scaling and optimizer state, for `budget` more.

    Generated rows are made again; a bank or a `store` that was supplied must be given again.
    `failures` defaults to that of the first run. Any validation is cleared.
    Cancellation writes `checkpoint`, then propagates.
    """
    task = instance("fitted", fitted, Fitted, "fa.train or fa.load").require_task("Resuming")
    fitted.require_priors("Resuming", "Resume the source itself.")
    limits, held = _checked(budget, holdout)
    path = None if checkpoint is None else as_path("checkpoint", checkpoint)
    options, folder = _how_to_simulate(executor, concurrency, store, failures)

    def work(job: jobs.Job) -> Fitted:
        if cause := task.problem.difference(fitted.problem):
            raise InvalidValueError(
                "The task's fingerprint does not match the one that this model was trained for. "
                f"{cause} Resume with that task, or train a new model."
            )
        plan = same_data(task, fitted, simulations, held, failures)
        require_usable(folder, plan)
        _look_ahead(task, fitted.backend, path)
        require_architecture(fitted)

        def fit(data: Data, began: float) -> Fitted:
            from foerster_async.training import session

            start = dataclasses.replace(fitted, provenance=plan, assessments=())
            encoded = session.encode_again(start, task, data, job)
            return session.carry_on(start, encoded, data, limits, CHOSEN_SECONDS, path, job, began)

        return _on_rows(task, plan, simulations, held, options, folder, path, job, fit)

    return await jobs.run(work, on_progress)


async def validate(fitted: Fitted, validator: Validator) -> Fitted:
    """A new `Fitted` that carries the validator's assessment. Cancellation propagates."""
    instance("fitted", fitted, Fitted, "fa.train or fa.load")
    told = _require_callable(validator)(fitted)
    verdict = await told if inspect.isawaitable(told) else told
    assessment = instance(
        "A validator's result", verdict, Assessment, "fa.Assessment(passed, checks)"
    )
    await jobs.run(lambda _: records.require_storable(assessment, depth=2))
    return dataclasses.replace(fitted, assessments=(*fitted.assessments, assessment))


def _on_rows(
    task: Task,
    plan: Provenance,
    simulations: int | Bank | None,
    holdout: Holdout,
    options: Options,
    store: Path | None,
    checkpoint: Path | None,
    job: jobs.Job,
    fit: Callable[[Data, float], Fitted],
) -> Fitted:
    """`fit` gets the rows, and the time from which a budget counts: after collecting a bank."""
    preparing = job.seconds

    def gather_and_fit(kept: Store | None) -> Fitted:
        data = gather(task, plan, simulations, holdout, options, store, kept, job)
        return fit(data, 0.0 if plan.simulations is None else job.seconds - preparing)

    try:
        return with_kept_rows(task, plan, None if store else checkpoint, gather_and_fit)
    finally:
        release_free_memory()


def _require_trainable(task: Task) -> None:
    columns = sum(
        math.prod(v.shape) * (len(v.support.values) if isinstance(v.support, Finite) else 1)
        for v in task.schema.values()
    )
    if columns > MOST_COLUMNS:
        raise UnsupportedError(
            f"The task has {columns:,} numbers and labels in a row, and a network takes at most "
            f"{MOST_COLUMNS:,}. {SHORTEN_ROWS}"
        )


def _look_ahead(task: Task, backend: Backend | None, checkpoint: Path | None) -> None:
    """Refuse what would fail later, before any simulation is spent."""
    require_jax("Training")
    if backend is not None:
        if backend.device is not None:
            find_device(backend.device)
        backend.sized(Slots(task.problem).layout, None)
    if checkpoint is not None:
        require_storable(task.problem, backend)
        require_writable(checkpoint)


def _checked(budget: Budget | None, holdout: Holdout | None) -> tuple[Budget, Holdout]:
    return (
        instance("budget", Budget() if budget is None else budget, Budget, "fa.Budget(...)"),
        instance("holdout", Holdout() if holdout is None else holdout, Holdout, "fa.Holdout(...)"),
    )


def _how_to_simulate(
    executor: ExecutorLike,
    concurrency: int | None,
    store: PathLike | None,
    failures: Failures | None,
) -> tuple[Options, Path | None]:
    options = Options(Failures() if failures is None else failures, concurrency, executor=executor)
    return options, None if store is None else as_path("store", store)


def _require_callable(validator: Validator) -> Validator:
    try:
        with contextlib.suppress(ValueError):  # some built-in functions have no signature
            inspect.signature(validator).bind(None)
    except TypeError:
        raise InvalidTypeError(
            "validator must be a function of one model, such as fa.checks.calibration() with its "
            f"parentheses, not {validator!r}."
        ) from None
    return validator
