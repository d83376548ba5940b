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
from foerster_async.runtime.seeds import Stream, resolve_seed
from foerster_async.simulation import local
from foerster_async.simulation.collection import Collection
from foerster_async.simulation.deadline import Deadline
from foerster_async.simulation.dispatch import run_on_executor
from foerster_async.simulation.executors import ExecutorLike, checked_executor
from foerster_async.simulation.pieces import RowSpec
from foerster_async.simulation.rows import no_simulator
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.store import Store
from foerster_async.simulation.user_generators import reseeded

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

    Row i is the same however it is run. Cancellation stops the rows in flight, stores the finished
    ones, and propagates.

    Args:
        task: What `compile` or `boundary` gave.
        count: The number of rows to attempt.
        seed: Fixes every row. Left out, it is the store's seed, or else a fresh one.
        executor: Where a simulator that is not batched runs: `"processes"`, a
            `concurrent.futures.Executor` or a Dask client. Without one it runs in a thread, or on
            this event loop if it awaits.
        concurrency: The most rows in flight, over all workers.
        store: A folder that keeps finished rows, so that the same call again runs only the
            missing ones.
        failures: What to do about rows that fail. By default the first failure is raised.
        seconds: A time budget. When it runs out, the bank has the rows finished so far and says so.
        on_progress: A plain or async function that is given each `Progress`.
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
    """Make the `rows` that the store lacks, and give them together with those that it has."""
    if task.simulator is None:
        raise no_simulator()
    collection = Collection(RowSpec(task, seeding, options.failures), rows, job, store)
    deadline = Deadline(collection, job, options.seconds, options.phase)
    for piece in store.read() if store else ():
        collection.restore(piece)
        job.check()
    # Training's other streams and rounds may follow rows that came from another store.
    is_first = seeding.stream == Stream.SIMULATE and not seeding.path
    collection.resumed = store is not None and (collection.done > 0 or not is_first)
    deadline.keep_going()
    if plan := task.plan():
        with job.settings.applied():
            local.run_program(collection, plan, deadline)
    else:
        missing = collection.missing()
        key = repr((seeding.seed, int(seeding.stream), seeding.path, missing)).encode()
        with reseeded(task, key) if collection.resumed else contextlib.nullcontext():
            if options.executor is None:
                local.run_rows(collection, missing, deadline, options.concurrency)
            else:
                run_on_executor(collection, deadline, options.executor, options.concurrency)
    deadline.keep_going()
    return collection
