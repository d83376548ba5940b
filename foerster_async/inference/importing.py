"""Reads a table of draws that were made elsewhere."""

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.members import Members
from foerster_async.data.reader import read_observations
from foerster_async.data.table_reader import TableReader
from foerster_async.data.tables import Table
from foerster_async.errors import InvalidValueError
from foerster_async.fitted.model import Fitted
from foerster_async.inference.drawing import joined, with_derived
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.jobs import Job


def read_draws(
    fitted: Fitted | Task, draws: object, observed: object, nan: str, job: Job
) -> tuple[Table, dict[Name, Array]]:
    """The observation, and a column for every variable and derived value."""
    if not isinstance(fitted, Task):
        instance("fitted", fitted, Fitted, "fa.train or fa.load")
    problem, task = fitted.problem, fitted if isinstance(fitted, Task) else fitted.runnable
    seen = read_observations(problem, observed, nan, job, many=False, intervals=True)
    reader = TableReader(
        problem,
        "missing",
        job,
        "The draws",
        complete=True,
        ignored=[n for n in problem.derived if n in problem.plates_of],
        any_counts=True,
        beside=seen,
    )
    given = reader.many(draws)
    if not given.rows:
        raise InvalidValueError("The table has no draws. Give it a row for each.")
    given, problem = given.resized(problem, seen.lengths), problem.resized(seen.lengths)
    task = task and task.resized(seen.lengths)
    values = {}
    for name, variable in problem.schema.items():
        if not variable.support.drawable:
            continue
        known = given.present.get(name, np.False_) | seen.present.get(name, np.False_)
        if (lacking := seen.exists(problem, name) & ~known).any():
            row, *element = np.argwhere(lacking)[0].tolist()
            headings = Members(problem, seen).headings(name, variable.shape)
            heading = next(heading for heading, at in headings.items() if list(at) == element)
            raise InvalidValueError(
                f"{heading!r} is neither observed nor in row {row} of the draws. Give every "
                "variable in one or the other."
            )
        drawn = given.values[name][None] if name in given.values else None
        values[name] = joined(problem, seen, name, drawn, given.rows)
    values = with_derived(task, values, list(problem.derived), job)
    return seen, {name: np.array(column[0]) for name, column in values.items()}
