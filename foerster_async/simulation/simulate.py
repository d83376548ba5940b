"""`fa.simulate`, and the choice of how rows are made."""

import contextlib
import math
from dataclasses import dataclass, field

from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.failures import Failures
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import instance, positive_number, whole_number
from foerster_async.runtime.files import PathLike, as_path
from foerster_async.runtime.progress import OnProgress
from foerster_async.runtime.seeds import resolve_seed
from foerster_async.simulation import local
from foerster_async.simulation.collection import Collection
from foerster_async.simulation.dispatch import run_on_executor
from foerster_async.simulation.executors import ExecutorLike, checked_executor
from foerster_async.simulation.pace import Pace
from foerster_async.simulation.pieces import Recipe
from foerster_async.simulation.rows import no_simulator
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.store import Store

MAX_CONCURRENCY = 10_000


@dataclass(frozen=True)
class Options:
    """How to collect, which never changes what row i is."""

    failures: Failures = field(default_factory=Failures)
    concurrency: int | None = None
    seconds: float = math.inf
    phase: str | None = "simulate"
    """What progress is reported as; None reports none."""
    executor: ExecutorLike = None

    def __post_init__(self) -> None:
        instance("failures", self.failures, Failures, "fa.Failures(...)")
        checked_executor(self.executor)
        if self.concurrency is not None:
            at_once = whole_number("concurrency", self.concurrency, low=1, high=MAX_CONCURRENCY)
            object.__setattr__(self, "concurrency", at_once)


async def simulate(
    task: Task,
    count: int,
    *,
    seed: int | None = None,
    executor: ExecutorLike = None,
    concurrency: int | None = None,
    store: PathLike | None = None,
    failures: Failures | None = None,
    seconds: float | None = None,
    on_progress: OnProgress | None = None,
) -> Bank:
    """Draw `count` rows from the simulator's priors.

    A traced simulator runs batched. Any other runs on `executor`, which is `"processes"`, a
    `concurrent.futures.Executor` or a Dask client; without one it runs in a thread, or on this loop
    if it awaits. At most `concurrency` rows are in flight. Row i is the same however it is run.

    `store` is a folder that keeps finished rows, so that the same call again runs only the missing
    ones; it supplies the seed if none is given. When `seconds` run out, the bank has the rows
    finished so far and says so. Cancellation stops the rows in flight, stores the finished ones,
    and propagates.
    """
    instance("task", task, Task, "fa.compile or fa.boundary")
    rows = range(whole_number("count", count, low=1))
    chosen = resolve_seed(seed)
    path = None if store is None else as_path("store", store)
    options = Options(
        Failures() if failures is None else failures,
        concurrency,
        math.inf if seconds is None else positive_number("seconds", seconds),
        executor=executor,
    )

    def work(job: jobs.Job) -> Bank:
        if path is None:
            return collect(task, rows, Seeding(chosen), options, job).bank()
        opened = Store(path, task, None if seed is None else chosen, options.failures, job)
        with contextlib.closing(opened):
            return collect(task, rows, Seeding(opened.header.seed), options, job, opened).bank()

    return await jobs.run(work, on_progress)


def collect(
    task: Task,
    rows: range,
    seeding: Seeding,
    options: Options,
    job: jobs.Job,
    store: Store | None = None,
) -> Collection:
    if task.simulator is None:
        raise no_simulator()
    collection = Collection(Recipe(task, seeding, options.failures), rows, job, store)
    pace = Pace(collection, job, options.seconds, options.phase)
    for piece in store.read() if store else ():
        collection.restore(piece)
        job.check()
    pace.keep_going()
    if plan := task.plan():
        with job.settings.applied():
            local.run_program(collection, plan, pace)
    elif options.executor is None:
        local.run_rows(collection, collection.missing(), pace, options.concurrency)
    else:
        run_on_executor(collection, pace, options.executor, options.concurrency)
    pace.keep_going()
    return collection
