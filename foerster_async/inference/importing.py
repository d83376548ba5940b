"""Reads a table of draws that were made elsewhere."""

from typing import Any

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.frames import element_label
from foerster_async.data.tables import Table, TableReader
from foerster_async.errors import InvalidValueError
from foerster_async.fitted.model import Fitted
from foerster_async.inference.drawing import joined, with_derived
from foerster_async.inference.query import read_observations
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Embedding
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.jobs import Job


def read_draws(
    fitted: Fitted | Task, draws: Any, observed: Any, nan: str, job: Job
) -> tuple[Table, dict[Name, Array]]:
    """The observation, and a column for every variable and derived value."""
    if not isinstance(fitted, Task):
        instance("fitted", fitted, Fitted, "fa.train or fa.load")
    problem, task = fitted.problem, fitted if isinstance(fitted, Task) else fitted.runnable
    seen = read_observations(problem, observed, nan, job, many=False)
    given = TableReader(problem, "missing", job, "The draws", complete=True).many(draws)
    if not given.rows:
        raise InvalidValueError("The table has no draws. Give it a row for each.")
    values = {}
    for name, variable in problem.schema.items():
        if isinstance(variable.support, Embedding):
            continue
        known = given.present.get(name, np.False_) | seen.present.get(name, np.False_)
        if (lacking := seen.exists(problem, name) & ~known).any():
            row, *element = np.argwhere(lacking)[0].tolist()
            raise InvalidValueError(
                f"{element_label(name, tuple(element))!r} is neither observed nor in row {row} of "
                "the draws. Give every variable in one or the other."
            )
        drawn = given.values[name][None] if name in given.values else None
        values[name] = joined(problem, seen, name, drawn, given.rows)
    values = with_derived(task, values, list(problem.derived), job)
    return seen, {name: np.array(column[0]) for name, column in values.items()}
