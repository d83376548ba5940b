"""Rows made in the job's own thread: by the batched program, a batched boundary, or one by one."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Interpreter
from foerster_async.compiler.program import Plan
from foerster_async.compiler.task import Task
from foerster_async.model.driver import NeedsLoop, without_loop
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.collection import Collection, invalid_rows, stack
from foerster_async.simulation.rows import Row, call_boundary, outputs_by_name
from foerster_async.simulation.seeding import Seeding

BOUNDARY_BATCH = 1024
FLUSH_SECONDS = 0.1
NOISE_ELEMENTS = 2**18

KeepGoing = Callable[[], bool]
"""Reports progress, and says whether there is time for more."""


def noise_rows(task: Task, seeding: Seeding, indices: Array) -> Iterator[tuple[int, Array]]:
    """Each of these ascending rows with its noise."""
    span = max(NOISE_ELEMENTS // max(task.noise_width, 1), 1)
    start, block = 0, np.empty((0, 0))
    for index in map(int, indices):
        if not start <= index < start + len(block):
            start = index
            block = seeding.noise(task.noise_width, start, min(start + span, int(indices[-1]) + 1))
        yield index, block[index - start]


def needs_retry(task: Task, row: Row) -> bool:
    return bool(invalid_rows(task, stack(task, [row.values], list(task.schema))))


def run_rows(collection: Collection, indices: Array, job: Job, keep_going: KeepGoing) -> Array:
    """Run rows one by one. Gives back those left over once the simulator turns out to await."""
    task, seeding = collection.task, collection.seeding
    todo, finished, position = noise_rows(task, seeding, indices), [], 0
    while position < len(indices) and keep_going():
        until = job.seconds + FLUSH_SECONDS
        try:
            with job.interruptible(), np.errstate(all="ignore"):
                for index, noise in todo:
                    row, error = without_loop(attempt(collection, index, noise, False))
                    position += 1
                    if error is None:
                        finished.append(row)
                    else:
                        collection.fail(index, error, row.values)
                    if job.seconds > until:
                        break
        except NeedsLoop:
            return indices[position:]
        finally:
            rows, finished = finished, []
            collection.add_rows(rows, job)
    return indices[:0]


async def attempt(
    collection: Collection,
    index: int,
    noise: Array,
    has_loop: bool,
    limited: Callable[[Row], Any] | None = None,
) -> tuple[Row, Exception | None]:
    """One row, with its retries. `limited` runs it under a timeout."""
    for left in range(collection.failures.retries, -1, -1):
        row, error = Row(collection.task, collection.seeding, index, noise), None
        try:
            await (limited(row) if limited else row.run(has_loop))
        except Exception as raised:
            error = raised
        if not left or (error is None and not needs_retry(collection.task, row)):
            break
    return row, error


def run_program(collection: Collection, plan: Plan, job: Job, keep_going: KeepGoing) -> None:
    """Whole blocks are run, so that a row's rounding never depends on how many were asked for."""
    task, seeding, wanted = collection.task, collection.seeding, collection.indices
    size = plan.rows(task.noise_width)
    for start in range(wanted.start // size * size, wanted.stop, size):
        if not keep_going():
            return
        block = np.arange(start, start + size)
        inside = (block >= wanted.start) & (block < wanted.stop)
        given = {name: c.take(block, 0, mode="clip") for name, c in seeding.given.items()}
        interpreter = Interpreter(slice(None), given)
        try:
            drawn = plan.run(
                task.ordered_sites,
                interpreter,
                seeding.noise(task.noise_width, start, start + size),
            )
        except Exception:  # one singular matrix fails its whole batch
            run_rows(collection, block[inside], job, keep_going)
            continue
        columns = {name: drawn[task.sites[name].index] for name in collection.names}
        doubtful = np.broadcast_to(interpreter.doubtful, size).copy()
        doubtful[list(invalid_rows(task, columns))] = True
        sure = inside & ~doubtful
        kept = columns if sure.all() else {name: c[sure] for name, c in columns.items()}
        collection.keep(block[sure], kept, job)
        # The plain generator is the definition: it gives these rows, or their true errors.
        run_rows(collection, block[inside & doubtful], job, keep_going)


def run_batched_boundary(collection: Collection, job: Job, keep_going: KeepGoing) -> None:
    wanted = collection.indices
    for start in range(wanted.start, wanted.stop, BOUNDARY_BATCH):
        if not keep_going():
            return
        indices = np.arange(start, min(start + BOUNDARY_BATCH, wanted.stop))
        for left in range(collection.failures.retries, -1, -1):
            try:
                columns = _boundary_batch(collection.task, collection.seeding, indices, job)
            except Exception as error:
                error.add_note(
                    f"In rows {start} to {indices[-1]} of seed {collection.seeding.seed}."
                )
                for index in () if left else indices.tolist():
                    collection.fail(index, error, {})
            else:
                collection.add(indices, columns, job)
                break


def _boundary_batch(task: Task, seeding: Seeding, indices: Array, job: Job) -> dict[Name, Array]:
    given = {name: column[indices] for name, column in seeding.given.items()}
    args = seeding.batch_rng(int(indices[0])), len(indices)
    try:
        with job.interruptible():
            outputs = without_loop(call_boundary(task, args, given, False))
    except NeedsLoop:
        outputs = job.on_loop(lambda: call_boundary(task, args, given, True))
    columns = outputs_by_name(task, outputs, given, (len(indices),))
    return {
        name: np.fromiter(column, object, len(indices)) if task.sites[name].raw else column
        for name, column in columns.items()
    }
