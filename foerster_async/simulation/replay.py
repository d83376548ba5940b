"""Runs a compiled simulator under any interpreter: batched where it can, else row by row."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Rows
from foerster_async.compiler.task import Task
from foerster_async.model.driver import NeedsLoop, without_loop
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream
from foerster_async.simulation.collection import stack
from foerster_async.simulation.rows import Row
from foerster_async.simulation.seeding import Seeding


def replay(
    task: Task,
    noise: Array,
    interpret: Callable[[Rows], Interpreter],
    job: Job,
    wanted: Sequence[Name] | None = None,
    given: Sequence[Name] = (),
    seeding: Seeding | None = None,
) -> dict[Name, Array]:
    """The `wanted` sites, by default all, for each row of `noise`.

    `interpret(rows)` makes the interpreter of one row or one batch. A row that a batch leaves
    doubtful is run again alone, so an interpreter that keeps results must overwrite them. Sites in
    `given` are only read from the interpreter's own `given`, so their parents need not be run.
    `seeding` feeds `rng()`.
    """
    names = list(task.sites if wanted is None else wanted)
    until = None if wanted is None else max(names, key=lambda name: task.sites[name].index)
    seeding = seeding or Seeding(0, Stream.WORLDS)

    def one_by_one(rows: Sequence[int]) -> dict[Name, Array]:
        done = []
        for index in rows:
            row = Row(task, seeding, index, noise[index])
            try:
                with job.interruptible(), np.errstate(all="ignore"):
                    without_loop(row.run(False, interpret(index), until))
            except NeedsLoop:
                job.on_loop(functools.partial(row.run, True, interpret(index), until))
            done.append(row.values)
        return stack(task, done, names)

    plan = task.plan(wanted, given)
    if plan is None:
        return one_by_one(range(len(noise)))
    size = plan.rows(task.noise_width)
    pieces = []
    for start in range(0, len(noise), size):
        job.check()
        rows = slice(start, min(start + size, len(noise)))
        interpreter = interpret(rows)
        drawn = plan.run(task.ordered_sites, interpreter, noise[rows])
        piece = {name: drawn[task.sites[name].index] for name in names}
        if np.any(interpreter.doubtful):
            again = np.flatnonzero(np.broadcast_to(interpreter.doubtful, rows.stop - start))
            for name, column in one_by_one((again + start).tolist()).items():
                piece[name] = piece[name].astype(np.result_type(piece[name], column))
                piece[name][again] = column
        pieces.append(piece)
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in names}
