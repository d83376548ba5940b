"""`fa.train`, `fa.resume` and `fa.validate`."""

import contextlib
import dataclasses
import inspect
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from foerster_async.compiler.compile import designed
from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.codec import Slots
from foerster_async.data.failures import Failures
from foerster_async.density.trials import Trials, find_trials
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.fitted.files import freeze, require_architecture, require_storable
from foerster_async.fitted.model import FAILURE, Assessment, Fitted, Provenance
from foerster_async.networks.choice import default_backend
from foerster_async.networks.contract import SHORTEN_ROWS, Backend
from foerster_async.networks.devices import find_device
from foerster_async.networks.trials import TrialLikelihood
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
from foerster_async.training.focusing.request import FocusRequest
from foerster_async.training.kept_rows import with_kept_rows
from foerster_async.training.optimizers import (
    Optimizer,
    require_fitting_optimizer,
    require_usable_optimizer,
)
from foerster_async.training.trials import chosen_trials, folder_for, holdout_for, runs_for

Validator = Callable[[Fitted], Awaitable[Assessment] | Assessment]

DEFAULT_SECONDS, CHOSEN_SECONDS = 36.0, 72.0
"""The most work without a budget, in estimated seconds: with no settings, and once the user has
chosen the rows or the backend, or resumes."""
ANY_LENGTH_SECONDS = 90.0
"""The same where counts vary. A batch then holds few rows, and one model serves many studies."""
MOST_COLUMNS = 2**17
"""Of numbers and labels in a row. A network of that size trains in under 5 GB."""


async def train(
    task: Task,
    backend: Backend | None = None,
    *,
    observed: Any = None,
    nan: str = "error",
    simulations: int | Bank | None = None,
    budget: Budget | None = None,
    holdout: Holdout | None = None,
    optimizer: "Optimizer | None" = None,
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

    A spent budget is no error: the model's `outcome` says why training ended. Cancellation writes
    `checkpoint`, then propagates.

    Args:
        task: What `fa.compile` or `fa.boundary` gave.
        backend: The network's settings, from `fa.backends`. By default they follow from the task.
            Where many trials have no density, it is `TrialLikelihood`. See docs/trials.md.
        observed: An observation, or a list of them, to focus on. The simulations are then spent in
            rounds, where they matter for it, and the model holds only near it. `simulations` caps
            every run; without it the rounds go on until the answer settles. See docs/focusing.md.
        nan: `"missing"` makes NaN in `observed` a gap. Otherwise it is an error.
        simulations: The number of rows to simulate, or a `Bank` of them. Left out, a batched
            simulator streams fresh rows and a row-wise one runs 10,000. One that awaits needs it.
            For a `TrialLikelihood` the runs are shortened, down to one trial each at 100,000.
        budget: When to stop. Without one, the work is bounded whatever the size of a row.
        holdout: The rows that choose the state to keep.
        optimizer: Any optax optimizer. It is used as it is, with its own learning rate. The default
            is SOAP with clipped gradients, at a rate that warms up and anneals within the budget.
        executor: Where the simulator runs, as for `simulate`.
        concurrency: How many simulations may run at once, as for `simulate`.
        store: A folder that keeps the simulated rows, so that none is run twice.
        failures: What to do about simulations that fail, as for `simulate`.
        validator: A function that gets the trained model and gives an `Assessment`.
        on_progress: Gets a `Progress` now and then. It may be async.
        checkpoint: A file that always holds the model so far, for `load` and `resume`.
        seed: Fixes the result, unless the budget is in seconds. None takes a fresh one.
    """
    instance("task", task, Task, "fa.compile or fa.boundary")
    if observed is not None:
        task = await designed(task, observed)
    if backend is not None:
        instance("backend", backend, Backend, "fa.backends.Flow() or fa.backends.GSDM()")
    if validator is not None:
        _require_callable(validator)
    limits, held = _checked(budget, holdout, optimizer)
    path = None if checkpoint is None else as_path("checkpoint", checkpoint)
    options, folder = _how_to_simulate(executor, concurrency, store, failures)
    chosen_seed = resolve_seed(seed)

    def work(job: jobs.Job) -> Fitted:
        if observed is not None:
            unused = {"backend": backend, "holdout": holdout, "optimizer": optimizer}
            request = FocusRequest.of(simulations, limits, options, folder, path, **unused)
            return request.train(task, observed, nan, seed, validator, job)
        _require_trainable(task)
        if trials := chosen_trials(task, backend, simulations, failures, folder, job):
            return learn_trials(trials, job)
        provenance = plan_data(task, simulations, held, chosen_seed, failures, task.problem)
        require_usable(folder, provenance)
        _look_ahead(task, backend, path)
        if optimizer is not None:
            layout = Slots(task.problem).layout
            rows = provenance.simulations and provenance.simulations - provenance.set_aside
            sized = (backend or default_backend(layout, rows)).sized(layout, rows)
            require_fitting_optimizer(optimizer, sized.build(layout).shapes())
        if folder is not None:
            provenance = dataclasses.replace(
                provenance, store_seed=seed_of_store(task, provenance, folder, job)
            )

        def learn(data: Data, began: float) -> Fitted:
            from foerster_async.training import emulation, session

            if optimizer is None and emulation.suits(task, backend, provenance, data, limits):
                return emulation.train(task, backend, provenance, data, limits, path, job, began)
            start, encoded = session.begin(task, backend, data, provenance, limits, job)
            start = _with_optimizer(start, optimizer)
            seconds = _most_work(task, chosen=backend is not None or simulations is not None)
            return session.carry_on(start, encoded, data, limits, seconds, path, job, began)

        return _on_rows(
            task, backend, provenance, simulations, held, options, folder, path, job, learn
        )

    def learn_trials(trials: Trials, job: jobs.Job) -> Fitted:
        own = backend if isinstance(backend, TrialLikelihood) else TrialLikelihood()
        short, runs = runs_for(trials, simulations)
        few = holdout_for(trials, simulations, held)
        provenance = plan_data(short, runs, few, chosen_seed, failures, task.problem)
        require_usable(kept := folder_for(short, folder), provenance)
        _look_ahead(task, own, path)
        if kept is not None:
            provenance = dataclasses.replace(
                provenance, store_seed=seed_of_store(short, provenance, kept, job)
            )

        def learn(data: Data, began: float) -> Fitted:
            from foerster_async.training import trial_session

            start = trial_session.begin(trials, short.problem, own, data, provenance)
            start = _with_optimizer(start, optimizer)
            return trial_session.carry_on(start, trials, data, limits, path, job, began)

        return _on_rows(short, own, provenance, runs, held, options, kept, path, job, learn)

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
    optimizer: "Optimizer | None" = None,
    executor: ExecutorLike = None,
    concurrency: int | None = None,
    store: PathLike | None = None,
    failures: Failures | None = None,
    on_progress: OnProgress | None = None,
    checkpoint: PathLike | None = None,
) -> Fitted:
    """Continue from the selected state, with its scaling and optimizer state, for `budget` more.

    Generated rows are made again; a bank or a `store` that was supplied must be given again.
    `failures` defaults to that of the first run. Any validation is cleared. A focused model gets
    further rounds, of `simulations` more runs in all.
    Cancellation writes `checkpoint`, then propagates.
    """
    task = instance("fitted", fitted, Fitted, "fa.train or fa.load").require_task("Resuming")
    fitted.require_priors("Resuming", "Resume the source itself.")
    optimizer = fitted.optimizer if optimizer is None else optimizer
    if optimizer is None and fitted.provenance.own_optimizer:
        raise InvalidValueError(
            "This model was trained with an optimizer of your own, and a file holds its state but "
            "not its code. Give it again as optimizer=, or give another, such as fa.soap()."
        )
    limits, held = _checked(budget, holdout, optimizer)
    path = None if checkpoint is None else as_path("checkpoint", checkpoint)
    options, folder = _how_to_simulate(executor, concurrency, store, failures)

    def work(job: jobs.Job) -> Fitted:
        if cause := task.problem.difference(fitted.problem):
            raise InvalidValueError(
                "The task's fingerprint does not match the one that this model was trained for. "
                f"{cause} Resume with that task, or train a new model."
            )
        if fitted.focus is not None:
            unused = {"holdout": holdout, "optimizer": optimizer}
            how = dataclasses.replace(options, failures=failures or fitted.provenance.failures)
            request = FocusRequest.of(simulations, limits, how, folder, path, **unused)
            return request.resume(fitted, job)
        provenance = same_data(task, fitted, simulations, held, failures)
        if fitted.likelihood is not None:
            return learn_trials(find_trials(task, job), provenance, job)
        require_usable(folder, provenance)
        _look_ahead(task, fitted.backend, path)
        require_architecture(fitted)
        if optimizer is not None:
            require_fitting_optimizer(optimizer, fitted.network.shapes())

        def learn(data: Data, began: float) -> Fitted:
            from foerster_async.training import session

            start = dataclasses.replace(fitted, provenance=provenance, assessments=())
            start = _with_optimizer(start, optimizer)
            encoded = session.encode_again(start, task, data, job)
            seconds = _most_work(task, chosen=True)
            return session.carry_on(start, encoded, data, limits, seconds, path, job, began)

        return _on_rows(
            task, fitted.backend, provenance, simulations, held, options, folder, path, job, learn
        )

    def learn_trials(trials: Trials, provenance: Provenance, job: jobs.Job) -> Fitted:
        short = fitted.sample.require_task("Resuming")
        require_usable(kept := folder_for(short, folder), provenance)
        _look_ahead(task, fitted.backend, path)

        def learn(data: Data, began: float) -> Fitted:
            from foerster_async.training import trial_session

            start = dataclasses.replace(fitted, provenance=provenance, assessments=())
            start = _with_optimizer(start, optimizer)
            return trial_session.carry_on(start, trials, data, limits, path, job, began)

        backend = fitted.backend
        return _on_rows(
            short, backend, provenance, simulations, held, options, kept, path, job, learn
        )

    return await jobs.run(work, on_progress)


async def validate(fitted: Fitted, validator: Validator) -> Fitted:
    """A new `Fitted` that carries the validator's assessment. Cancellation propagates.

    Args:
        fitted: The model to judge.
        validator: A plain or async function from a model to an `Assessment`, such as
            `fa.checks.calibration()`.
    """
    instance("fitted", fitted, Fitted, "fa.train or fa.load")
    result = _require_callable(validator)(fitted)
    verdict = await result if inspect.isawaitable(result) else result
    assessment = instance(
        "A validator's result", verdict, Assessment, "fa.Assessment(passed, checks)"
    )
    await jobs.run(lambda _: records.require_storable(assessment, depth=2))
    return dataclasses.replace(fitted, assessments=(*fitted.assessments, assessment))


def _on_rows(
    task: Task,
    backend: Backend | None,
    provenance: Provenance,
    simulations: int | Bank | None,
    holdout: Holdout,
    options: Options,
    store: Path | None,
    checkpoint: Path | None,
    job: jobs.Job,
    learn: Callable[[Data, float], Fitted],
) -> Fitted:
    """Gather the rows, and call `learn` with them and the time from which its budget counts.

    That start is put later by the time that collecting a bank took, which a budget does not cover.
    """
    seconds_before = job.seconds

    def gather_and_learn(kept: Store | None) -> Fitted:
        data = gather(task, provenance, simulations, holdout, options, store, kept, backend, job)
        return learn(data, 0.0 if provenance.simulations is None else job.seconds - seconds_before)

    try:
        return with_kept_rows(task, provenance, None if store else checkpoint, gather_and_learn)
    finally:
        release_free_memory()


def _require_trainable(task: Task) -> None:
    """A declared plate counts as one member, since its members share their weights."""
    if (columns := task.problem.member_columns) > MOST_COLUMNS:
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


def _checked(
    budget: Budget | None, holdout: Holdout | None, optimizer: "Optimizer | None"
) -> tuple[Budget, Holdout]:
    limits = instance("budget", Budget() if budget is None else budget, Budget, "fa.Budget(...)")
    require_usable_optimizer(optimizer, limits)
    held = Holdout() if holdout is None else holdout
    return limits, instance("holdout", held, Holdout, "fa.Holdout(...)")


def _most_work(task: Task, chosen: bool) -> float:
    if any(plate.fewest < plate.most for plate in task.problem.plates):
        return ANY_LENGTH_SECONDS
    return CHOSEN_SECONDS if chosen else DEFAULT_SECONDS


def _with_optimizer(fitted: Fitted, optimizer: "Optimizer | None") -> Fitted:
    provenance = dataclasses.replace(fitted.provenance, own_optimizer=optimizer is not None)
    return dataclasses.replace(fitted, provenance=provenance, optimizer=optimizer)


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
