"""`fa.infer`, `fa.infer_many` and `fa.refine`."""

import math
from typing import Any

from foerster_async.compiler.task import Task
from foerster_async.errors import InvalidValueError
from foerster_async.fitted.model import Fitted
from foerster_async.inference.answering import Request
from foerster_async.inference.posterior import Posterior
from foerster_async.inference.posteriors import Posteriors
from foerster_async.inference.query import read_observations
from foerster_async.model.names import Names
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.progress import OnProgress

DEFAULT_SECONDS = 60.0


async def infer(
    fitted: Fitted | Task,
    observed: Any,
    *,
    draws: int = 1000,
    targets: Names | None = None,
    nan: str = "error",
    exact: bool | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    on_progress: OnProgress | None = None,
) -> Posterior:
    """Draw everything that an observation leaves out. Cancellation propagates.

    Args:
        fitted: A trained model. A task needs no training, and gives only exact answers.
        observed: A mapping of names to values. A gap is a left-out name, `None`, `pandas.NA`, a
            null or a masked entry.
        draws: How many draws to give. An exact answer has about as many effective ones.
        targets: Narrows what the posterior shows.
        nan: `"missing"` makes NaN a gap. Otherwise it is an error.
        exact: By default the answer is exact wherever the joint density runs in batches, and is
            otherwise the network's. True also runs a simulator row by row, and refuses one with no
            density. False gives the network's own draws.
        seconds: Bounds the correction, by default at 60. If it fails or runs out, the posterior
            holds the best draws found, with `exact` False and a warning.
        seed: Fixes the draws.
        on_progress: Hears how many points have been evaluated.
    """
    request = Request.of(fitted, draws, targets, exact, seconds, DEFAULT_SECONDS, seed)

    def work(job: jobs.Job) -> Posterior:
        table = read_observations(fitted.problem, observed, nan, job, many=False)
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
    nan: str = "error",
    exact: bool | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    on_progress: OnProgress | None = None,
) -> Posteriors:
    """A posterior for each row of a list of mappings, a mapping of columns or a DataFrame.

    The options are those of `infer`. Each row has its own gaps, is corrected as far as it needs to
    be, and has its own `seconds`. Cancellation propagates.
    """
    request = Request.of(fitted, draws, targets, exact, seconds, DEFAULT_SECONDS, seed)

    def work(job: jobs.Job) -> Posteriors:
        table = read_observations(fitted.problem, observations, nan, job, many=True)
        return request.answer(table, job)

    return await jobs.run(work, on_progress)


async def refine(
    fitted: Fitted | Task,
    posterior: Posterior,
    *,
    draws: int | None = None,
    seconds: float | None = None,
    seed: int | None = None,
    on_progress: OnProgress | None = None,
) -> Posterior:
    """`infer(..., exact=True)` for a posterior in hand. Cancellation propagates.

    It has as many `draws` as `posterior` unless told otherwise, and no limit on its `seconds`. It
    runs the simulator thousands of times, so give a slow one a limit.
    """
    instance("posterior", posterior, Posterior, "fa.infer")
    count = posterior.draws if draws is None else draws
    request = Request.of(fitted, count, posterior.targets, True, seconds, math.inf, seed)
    if cause := fitted.problem.difference(posterior.problem):
        raise InvalidValueError(
            f"The posterior is of another task than the model. {cause} Refine it with the model "
            "that it was inferred with."
        )
    return await jobs.run(lambda job: request.answer(posterior.observation, job)[0], on_progress)
