"""`fa.infer`, `fa.infer_many` and `fa.refine`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from foerster_async.compiler.compile import designed
from foerster_async.compiler.task import Task
from foerster_async.data.failures import Failures
from foerster_async.data.reader import read_observations
from foerster_async.errors import InvalidValueError
from foerster_async.fitted.model import Fitted
from foerster_async.inference.answering import Request
from foerster_async.inference.posterior import Posterior, require_whole_series
from foerster_async.inference.posteriors import Posteriors
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name, Names
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.files import PathLike, as_path
from foerster_async.runtime.progress import OnProgress
from foerster_async.simulation.executors import ExecutorLike
from foerster_async.simulation.simulate import Options
from foerster_async.training.budget import Budget
from foerster_async.training.focusing.request import FocusRequest

DEFAULT_SECONDS = 60.0


async def infer(
    fitted: Fitted | Task,
    observed: Any,
    *,
    draws: int = 1000,
    targets: Names | None = None,
    priors: Mapping[Name, Distribution] | None = None,
    nan: str = "error",
    exact: bool | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    on_progress: OnProgress | None = None,
) -> Posterior:
    """Draw everything that an observation leaves out. Cancellation propagates.

    Args:
        fitted: A trained model. A task needs no training, and gives only exact answers.
        observed: A mapping of names to values, or a table with a row for each trial or step. A gap
            is a left-out name, `None`, `pandas.NA`, a null or a masked entry. A value that is known
            only to lie in an interval is `fa.between(low, high)`.
        draws: How many draws to give. An exact answer has about as many effective ones.
        targets: Narrows what the posterior shows.
        priors: Distributions to use in place of the simulator's own, by the name of a site or a
            stem. Nothing is trained again. A learned answer warns if they lie too far from the old.
        nan: `"missing"` makes NaN a gap. Otherwise it is an error.
        exact: By default the answer is exact wherever the joint density runs in batches, and is
            otherwise the network's. True also runs a simulator row by row, and refuses one with no
            density. False gives the network's own draws.
        seconds: Bounds the work for an exact answer, by default at 60. If that fails or runs out,
            the posterior holds the best draws found, with `exact` False and a warning.
        seed: Fixes the draws.
        on_progress: Hears how many points have been evaluated.
    """
    fitted = await designed(fitted, observed)
    options = draws, targets, exact, seconds, DEFAULT_SECONDS, seed
    request = Request.of(fitted, *options, priors=priors)

    def work(job: jobs.Job) -> Posterior:
        table = read_observations(fitted.problem, observed, nan, job, many=False, intervals=True)
        return request.answer(table, job)[0]

    if on_progress is None and isinstance(fitted, Fitted):
        return await jobs.run_quick(work)
    return await jobs.run(work, on_progress)


async def infer_many(
    fitted: Fitted | Task,
    observations: Any,
    *,
    draws: int = 1000,
    targets: Names | None = None,
    priors: Mapping[Name, Distribution] | None = None,
    nan: str = "error",
    exact: bool | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    on_progress: OnProgress | None = None,
) -> Posteriors:
    """A posterior for each of many observations. Cancellation propagates.

    Each has its own gaps and counts, and gets as much work as it needs.

    Args:
        fitted: A trained model, or a task.
        observations: A list of what `infer` takes, a mapping of columns or a DataFrame.
        draws: How many draws to give for each observation.
        targets: Narrows what the posteriors show.
        priors: Distributions to use in place of the simulator's own, as in `infer`.
        nan: `"missing"` makes NaN a gap. Otherwise it is an error.
        exact: Which kind of answer to give, as in `infer`. It is decided for each observation.
        seconds: Bounds the work for each exact answer, by default at 60.
        seed: Fixes the draws.
        on_progress: Hears how many observations have been answered.
    """
    fitted = await designed(fitted, observations)
    options = draws, targets, exact, seconds, DEFAULT_SECONDS, seed
    request = Request.of(fitted, *options, priors=priors)

    def work(job: jobs.Job) -> Posteriors:
        table = read_observations(fitted.problem, observations, nan, job, many=True, intervals=True)
        return request.answer(table, job)

    return await jobs.run(work, on_progress)


async def refine(
    fitted: Fitted | Task,
    posterior: Posterior,
    *,
    draws: int | None = None,
    seconds: float | None = None,
    simulations: int | None = None,
    executor: ExecutorLike = None,
    concurrency: int | None = None,
    store: PathLike | None = None,
    failures: Failures | None = None,
    seed: int | None = None,
    on_progress: OnProgress | None = None,
) -> Posterior:
    """`infer(..., exact=True)` for a posterior in hand, under its priors. Cancellation propagates.

    With `simulations` it needs no density. It then focuses on the observation, in rounds that start
    from `posterior`. That answer is learned and never exact, and its `fitted` is a focused model.

    Args:
        fitted: The model or the task that the posterior was inferred with.
        posterior: Its observation is answered again.
        draws: How many draws to give, by default as many as `posterior` has.
        seconds: Bounds the work, which by default has no limit. The simulator is run thousands of
            times, so give a slow one a limit.
        simulations: The most runs of the simulator to spend on rounds.
        executor: Where the rounds run, as for `simulate`.
        concurrency: How many of their runs may be in flight.
        store: A folder that keeps their runs, so that the same call again repeats none.
        failures: What to do about runs that fail. By default it is what training did.
        seed: Fixes the draws.
        on_progress: Hears how many points have been evaluated.
    """
    instance("posterior", posterior, Posterior, "fa.infer")
    require_whole_series(posterior, "fa.refine")
    count = posterior.draws if draws is None else draws
    options = count, posterior.targets, simulations is None or None, seconds, math.inf, seed
    request = Request.of(fitted, *options, priors=posterior.priors)
    if cause := fitted.problem.difference(posterior.problem):
        raise InvalidValueError(
            f"The posterior is of another task than the model. {cause} Refine it with the model "
            "that it was inferred with."
        )
    if simulations is None:
        if any(each is not None for each in (executor, concurrency, store, failures)):
            raise InvalidValueError(
                "executor=, concurrency=, store= and failures= are for rounds of simulations. Give "
                "simulations= too, or leave them out."
            )
        return await jobs.run(
            lambda job: request.answer(posterior.observation, job)[0], on_progress
        )

    trained_with = fitted.provenance.failures if isinstance(fitted, Fitted) else Failures()
    how = Options(trained_with if failures is None else failures, concurrency, executor=executor)
    folder = None if store is None else as_path("store", store)
    rounds = FocusRequest.of(simulations, Budget(seconds=seconds), how, folder)

    def work(job: jobs.Job) -> Posterior:
        focused = rounds.refine(fitted, posterior.observation, posterior.columns, seed, job)
        learned = dataclasses.replace(request, model=focused, exact=False)
        return learned.answer(posterior.observation, job)[0]

    return await jobs.run(work, on_progress)
