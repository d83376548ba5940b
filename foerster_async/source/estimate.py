"""`fa.estimate_source`, and `fa.resume` for a source."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from foerster_async.compiler.task import Task
from foerster_async.data.codec import Slots
from foerster_async.data.failures import Failures
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.fitted.files import require_storable
from foerster_async.model.names import Name
from foerster_async.networks.contract import Backend
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import instance, whole_number
from foerster_async.runtime.files import PathLike, as_path, require_writable
from foerster_async.runtime.forks import require_jax
from foerster_async.runtime.progress import OnProgress
from foerster_async.runtime.seeds import resolve_seed
from foerster_async.simulation.executors import ExecutorLike
from foerster_async.simulation.simulate import Options
from foerster_async.source import population, start
from foerster_async.source.randomness import Purpose, stream
from foerster_async.source.result import Source
from foerster_async.source.state import (
    AVERAGING,
    COSTLY_ROUNDS,
    COSTLY_ROWS,
    METHODS,
    MOST_ROUNDS,
    SINGLE_ROUND,
    Settings,
    SourceState,
    traced_rows,
)
from foerster_async.training.budget import Budget
from foerster_async.training.data import streams

FEWEST_SIMULATIONS = 32
MOST_VALUES = 2**27
"""In one round's simulations."""
LONGEST_RUN = 10_000


async def estimate_source(
    task: Task,
    observations: Any,
    *,
    method: str = "pa",
    backend: Backend | None = None,
    initial: Mapping[Name, Any] | None = None,
    rounds: int | None = None,
    simulations: int | None = None,
    budget: Budget | None = None,
    draws: int | None = None,
    accelerate: bool | None = None,
    explore: bool | None = None,
    nan: str = "error",
    executor: ExecutorLike = None,
    concurrency: int | None = None,
    failures: Failures | None = None,
    on_progress: OnProgress | None = None,
    checkpoint: PathLike | None = None,
    seed: int | None = 0,
) -> Source:
    """Find a distribution of the task's targets whose simulations match `observations`.

    Cancellation writes `checkpoint`, with all finished simulations, and then propagates.

    Args:
        task: A task whose `targets` are the parameters.
        observations: Rows as for `infer_many`, each made with its own unknown targets.
        method: `"pa"` or `"pa-shared"` for posterior averaging, or one of the baselines `"neb"`,
            `"neb-it"`, `"sourcerer"` and `"sourcerer-it"`.
        backend: The network of the posterior. The default is `Flow()`.
        initial: For some or all targets, the distribution to start from in place of the prior.
        rounds: How many to run. Left out, a traced simulator goes on until the source settles, for
            40 rounds at most, and any other runs 8.
        simulations: The rows of each round. The default is 4,000, or 16,000 for a traced simulator
            without `rounds`.
        budget: Limits each fit of a network. A round of averaging has two.
        draws: How many draws of each observation's posterior a round pools.
        accelerate: Whether to take longer steps than plain averaging. It is on unless `rounds` is
            given.
        explore: Whether a source that has stalled may simulate beyond itself. It is on by default.
        nan: `"missing"` reads NaN as a gap, and `"error"` refuses it.
        executor: Where the simulator runs, as for `simulate`.
        concurrency: How many simulations may run at once, as for `simulate`.
        failures: What to do about simulations that fail, as for `simulate`.
        on_progress: Gets a `Progress` after each round, and during costly simulations.
        checkpoint: A file that always holds the work so far, for `load` and `resume`.
        seed: Fixes the result. None takes a fresh one.
    """
    instance("task", task, Task, "fa.compile or fa.boundary")
    options = Options(Failures() if failures is None else failures, concurrency, executor=executor)
    _require_method(method, backend=backend, draws=draws, accelerate=accelerate, explore=explore)
    last, open_ended, each = _lengths(task, method, rounds, simulations)
    if backend is not None:
        instance("backend", backend, Backend, "fa.backends.Flow() or fa.backends.GSDM()")
    settings = Settings(
        method=method,
        rounds=last,
        until_settled=open_ended,
        accelerate=_switch("accelerate", accelerate, method in AVERAGING and rounds is None),
        simulations=each,
        failures=options.failures,
        seed=resolve_seed(seed),
        explore=_switch("explore", explore, True),
        backend=backend,
        budget=None if budget is None else instance("budget", budget, Budget, "fa.Budget(...)"),
        draws=None if draws is None else whole_number("draws", draws, low=1),
    )
    path = None if checkpoint is None else as_path("checkpoint", checkpoint)

    def work(job: jobs.Job) -> Source:
        start.require_suitable(task, method)
        require_jax("Source estimation")
        start.require_suitable_backend(task.problem, settings)
        if (values := settings.simulations * Slots(task.problem).count) > MOST_VALUES:
            raise InvalidValueError(
                f"A round's simulations would hold {values:,} numbers, and the limit is "
                f"{MOST_VALUES:,}. Ask for fewer simulations."
            )
        table = population.read(task.problem, observations, nan, job)
        start.require_room_for_draws(task.problem, settings, table.rows)
        first = start.draw_initial(
            task, initial, settings.simulations, stream(settings.seed, Purpose.START)
        )
        digest = population.digest(task.problem, table, job)
        return _run(
            SourceState(settings, task.problem, task, table, digest, first), options, path, job
        )

    return await jobs.run(work, on_progress)


async def resume_source(
    source: Source,
    *,
    rounds: int | None = None,
    observations: Any = None,
    nan: str = "error",
    executor: ExecutorLike = None,
    concurrency: int | None = None,
    on_progress: OnProgress | None = None,
    checkpoint: PathLike | None = None,
) -> Source:
    """Finish an estimation as it was planned, or run `rounds` more than it has.

    `observations` are needed only if they were too large to be saved with the source.
    Cancellation writes `checkpoint`, then propagates.
    """
    state, settings = source.state, source.state.settings
    state.require_task("Resuming")
    if rounds is not None:
        if settings.method in SINGLE_ROUND:
            raise UnsupportedError(
                f"{settings.method!r} simulates only once, so it takes no more rounds. Leave "
                f"rounds= out, or use '{settings.method}-it'."
            )
        last = len(state.history) + whole_number("rounds", rounds, low=1, high=LONGEST_RUN)
        settings = dataclasses.replace(settings, rounds=last, until_settled=False)
        state = dataclasses.replace(state, settings=settings, fitted=None, finished=False)
    options = Options(settings.failures, concurrency, executor=executor)
    path = None if checkpoint is None else as_path("checkpoint", checkpoint)

    def work(job: jobs.Job) -> Source:
        require_jax("Source estimation")
        table = state.observations
        if observations is not None:
            table = population.read(state.problem, observations, nan, job)
        if table is None:
            raise InvalidValueError(
                "The observations were too large to be saved with the source. Give them again, as "
                "observations=."
            )
        if population.digest(state.problem, table, job) != state.digest:
            raise InvalidValueError(
                "The observations differ from those that this source was estimated from. Give the "
                "same rows in the same order, or start anew with fa.estimate_source."
            )
        start.require_room_for_draws(state.problem, state.settings, table.rows)
        return _run(dataclasses.replace(state, observations=table), options, path, job)

    return await jobs.run(work, on_progress)


def _require_method(method: object, **averaging_options: object) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise InvalidValueError(f"method must be one of {METHODS}, not {method!r}.")
    for name, value in averaging_options.items():
        if method not in AVERAGING and value is not None and value is not False:
            raise InvalidValueError(
                f"Only {AVERAGING} take {name}=, not {method!r}, which learns no posterior. Leave "
                "it out, or use method='pa'."
            )


def _switch(name: str, value: object, default: bool) -> bool:
    if not isinstance(value, bool | None):
        raise InvalidTypeError(f"{name} must be True, False or None, not {value!r}.")
    return default if value is None else value


def _lengths(
    task: Task, method: str, rounds: int | None, simulations: int | None
) -> tuple[int, bool, int]:
    """The last round, whether the source may settle before it, and each round's simulations."""
    open_ended = rounds is None and streams(task) and method not in SINGLE_ROUND
    last = MOST_ROUNDS if open_ended else COSTLY_ROUNDS
    if rounds is not None:
        last = whole_number("rounds", rounds, low=1, high=LONGEST_RUN)
    each = traced_rows(task.problem) if open_ended else COSTLY_ROWS
    if simulations is not None:
        each = whole_number("simulations", simulations, low=FEWEST_SIMULATIONS)
    if method in SINGLE_ROUND:
        last, each = 1, last * each
    return last, open_ended, each


def _run(state: SourceState, options: Options, checkpoint: Path | None, job: jobs.Job) -> Source:
    if checkpoint is not None:
        require_storable(state.problem, state.settings.backend)
        require_writable(checkpoint)
    from foerster_async.source.rounds import Rounds

    return Source(Rounds(state, options, checkpoint, job).finish())
