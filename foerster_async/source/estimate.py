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
from foerster_async.source.randomness import Use, stream
from foerster_async.source.result import Source
from foerster_async.source.state import (
    AVERAGING,
    METHODS,
    MOST_ROUNDS,
    PAID_ROUNDS,
    PAID_ROWS,
    SINGLE_ROUND,
    Plan,
    State,
    free_rows,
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
    initial: Mapping[Any, Any] | None = None,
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

    `observations` are as for `infer_many`: each row was made with its own unknown targets.
    `initial` maps targets to the distributions to start from, by default the simulator's priors.
    Each round runs `simulations` rows, by default 4,000, with the targets set. Without `rounds`, a
    traced simulator goes on until the source settles, for 40 rounds at most and by default with
    16,000 rows in each, and any other runs 8.

    `backend` is the posterior's network, and `draws` the number of its draws for each observation
    that a round pools. `budget` limits each fit of a network: a round of averaging has two.

    `accelerate` takes longer steps than plain averaging; it is on unless `rounds` is given.
    `explore` lets a source that has stalled simulate beyond itself. With both False, every round is
    plain posterior averaging.

    Cancellation writes `checkpoint`, with all finished simulations, and then propagates.
    """
    instance("task", task, Task, "fa.compile or fa.boundary")
    options = Options(Failures() if failures is None else failures, concurrency, executor=executor)
    _require_method(method, backend=backend, draws=draws, accelerate=accelerate, explore=explore)
    last, open_ended, each = _lengths(task, method, rounds, simulations)
    if backend is not None:
        instance("backend", backend, Backend, "fa.backends.Flow() or fa.backends.GSDM()")
    plan = Plan(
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
        start.require_suitable_backend(task.problem, plan)
        if (values := plan.simulations * Slots(task.problem).count) > MOST_VALUES:
            raise InvalidValueError(
                f"A round's simulations would hold {values:,} numbers, and the limit is "
                f"{MOST_VALUES:,}. Ask for fewer simulations."
            )
        table = population.read(task.problem, observations, nan, job)
        start.require_room_for_draws(task.problem, plan, table.rows)
        first = start.draw_initial(task, initial, plan.simulations, stream(plan.seed, Use.START))
        digest = population.digest(task.problem, table, job)
        return _run(State(plan, task.problem, task, table, digest, first), options, path, job)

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
    state, plan = source.state, source.state.plan
    state.require_task("Resuming")
    if rounds is not None:
        if plan.method in SINGLE_ROUND:
            raise UnsupportedError(
                f"{plan.method!r} simulates only once, so it takes no more rounds. Leave rounds= "
                f"out, or use '{plan.method}-it'."
            )
        last = len(state.history) + whole_number("rounds", rounds, low=1, high=LONGEST_RUN)
        plan = dataclasses.replace(plan, rounds=last, until_settled=False)
        state = dataclasses.replace(state, plan=plan, fitted=None, finished=False)
    options = Options(plan.failures, concurrency, executor=executor)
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
        start.require_room_for_draws(state.problem, state.plan, table.rows)
        return _run(dataclasses.replace(state, observations=table), options, path, job)

    return await jobs.run(work, on_progress)


def _require_method(method: Any, **averaging_options: Any) -> None:
    if not isinstance(method, str) or method not in METHODS:
        raise InvalidValueError(f"method must be one of {METHODS}, not {method!r}.")
    for name, value in averaging_options.items():
        if method not in AVERAGING and value is not None and value is not False:
            raise InvalidValueError(
                f"Only {AVERAGING} take {name}=, not {method!r}, which learns no posterior. Leave "
                "it out, or use method='pa'."
            )


def _switch(name: str, value: Any, default: bool) -> bool:
    if not isinstance(value, bool | None):
        raise InvalidTypeError(f"{name} must be True, False or None, not {value!r}.")
    return default if value is None else value


def _lengths(task: Task, method: str, rounds: Any, simulations: Any) -> tuple[int, bool, int]:
    """The last round, whether the source may settle before it, and each round's simulations."""
    open_ended = rounds is None and streams(task) and method not in SINGLE_ROUND
    last = MOST_ROUNDS if open_ended else PAID_ROUNDS
    if rounds is not None:
        last = whole_number("rounds", rounds, low=1, high=LONGEST_RUN)
    each = free_rows(task.problem) if open_ended else PAID_ROWS
    if simulations is not None:
        each = whole_number("simulations", simulations, low=FEWEST_SIMULATIONS)
    if method in SINGLE_ROUND:
        last, each = 1, last * each
    return last, open_ended, each


def _run(state: State, options: Options, checkpoint: Path | None, job: jobs.Job) -> Source:
    if checkpoint is not None:
        require_storable(state.problem, state.plan.backend)
        require_writable(checkpoint)
    from foerster_async.source.rounds import Run

    return Source(Run(state, options, checkpoint, job).finish())
