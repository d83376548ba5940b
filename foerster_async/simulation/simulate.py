"""`fa.simulate`, and the choice of how rows are made."""

import math
from dataclasses import dataclass, field

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import instance, positive_number, whole_number
from foerster_async.runtime.progress import OnProgress
from foerster_async.runtime.seeds import resolve_seed
from foerster_async.simulation import local
from foerster_async.simulation.bank import Bank
from foerster_async.simulation.collection import Collection
from foerster_async.simulation.concurrent import DEFAULT_CONCURRENCY, run_concurrently
from foerster_async.simulation.failures import Failures
from foerster_async.simulation.rows import no_simulator
from foerster_async.simulation.seeding import Seeding

MAX_CONCURRENCY = 10_000


@dataclass(frozen=True)
class Options:
    """How to collect, which never changes what is collected."""

    failures: Failures = field(default_factory=Failures)
    concurrency: int = DEFAULT_CONCURRENCY
    seconds: float = math.inf
    phase: str | None = "simulate"
    """What progress is reported as; None reports none."""


async def simulate(
    task: Task,
    count: int,
    *,
    seed: int | None = None,
    concurrency: int | None = None,
    failures: Failures | None = None,
    seconds: float | None = None,
    on_progress: OnProgress | None = None,
) -> Bank:
    """Draw `count` rows from the simulator's priors.

    A traced simulator runs batched, and one that awaits runs `concurrency` rows at a time on this
    loop. When `seconds` run out, the bank has the rows finished so far and says so. Cancellation
    stops the rows in flight and propagates.
    """
    instance("task", task, Task, "fa.compile or fa.boundary")
    rows = range(whole_number("count", count, low=1))
    seeding = Seeding(resolve_seed(seed))
    at_once = DEFAULT_CONCURRENCY if concurrency is None else concurrency
    options = Options(
        instance("failures", failures or Failures(), Failures, "fa.Failures(...)"),
        whole_number("concurrency", at_once, low=1, high=MAX_CONCURRENCY),
        math.inf if seconds is None else positive_number("seconds", seconds),
    )
    return await jobs.run(
        lambda job: collect(task, rows, seeding, options, job).bank(), on_progress
    )


def collect(
    task: Task, rows: range, seeding: Seeding, options: Options, job: jobs.Job
) -> Collection:
    if task.simulator is None:
        raise no_simulator()
    collection = Collection(task, rows, seeding, options.failures)
    deadline = job.seconds + options.seconds

    def keep_going() -> bool:
        job.check()
        if options.phase:
            job.report(options.phase, collection.done, len(rows))
        return job.seconds < deadline

    if task.boundary and task.boundary.batched:
        local.run_batched_boundary(collection, job, keep_going)
    elif plan := task.plan():
        local.run_program(collection, plan, job, keep_going)
    else:
        left = np.arange(rows.start, rows.stop)
        if not task.needs_loop:
            left = local.run_rows(collection, left, job, keep_going)
        if len(left):
            run_concurrently(collection, left, options.concurrency, job, keep_going)
    keep_going()
    return collection
