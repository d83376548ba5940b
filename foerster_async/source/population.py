"""The real observations: reading them, and taking the bounded samples that a round works on."""

import hashlib

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.codec import Codec, Columns
from foerster_async.data.reader import read_observations
from foerster_async.data.tables import Table
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Finite
from foerster_async.runtime.jobs import Job

_HASHED_ROWS = 2**14


def read(problem: Problem, observations: object, nan: str, job: Job) -> Table:
    table = read_observations(problem, observations, nan, job, many=True).padded(problem)
    data = [name for name in table.present if name not in problem.known_inputs]
    if not table.rows or not any(table.present[name].any() for name in data):
        wanted = [n for n in problem.schema if n not in (*problem.targets, *problem.known_inputs)]
        raise InvalidValueError(
            "There are no observations to match. Give a row for each member of the population, "
            f"with values for some of {wanted[:8]}."
        )
    return table


def digest(problem: Problem, table: Table, job: Job) -> str:
    """Equal for the same observations, whatever container they came in."""
    found = hashlib.sha256()
    for position, (name, variable) in enumerate(problem.schema.items()):
        if name not in table.present or not table.present[name].any():
            continue
        for start in range(0, table.rows, _HASHED_ROWS):
            job.check()
            rows = slice(start, start + _HASHED_ROWS)
            values, present = table.values[name][rows], table.present[name][rows]
            if isinstance(variable.support, Finite):
                values = variable.support.codes(values)
            found.update(str(position).encode() + present.tobytes() + values[present].tobytes())
    return found.hexdigest()


def some(table: Table, most: int, rng: np.random.Generator) -> Table:
    """At most `most` different rows, in random order."""
    return take(table, rng.choice(table.rows, min(most, table.rows), replace=False))


def take(table: Table, rows: Array) -> Table:
    return Table(len(rows), pick(table.values, rows), pick(table.present, rows))


def pick(columns: Columns, rows: Array | slice) -> dict[Name, Array]:
    return {name: column[rows] for name, column in columns.items()}


def join(*parts: Columns) -> dict[Name, Array]:
    filled = [part for part in parts if part]
    return {
        name: np.concatenate([part[name] for part in filled]) for name in next(iter(filled), ())
    }


def length(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


def completed(table: Table, simulated: Columns) -> dict[Name, Array]:
    """The observations as whole rows: simulated rows, in turn, supply whatever they lack."""
    rows = pick(simulated, np.arange(table.rows) % length(simulated))
    for name, values in table.values.items():
        rows[name] = np.where(table.present[name], values, rows[name])
    return rows


def encoded(codec: Codec, table: Table) -> tuple[Array, Array]:
    """The rows as a network sees them, and which slots are observed."""
    observed = codec.slots.mask(table.present, table.rows)
    return np.where(observed, codec.encode(table.values, table.rows), 0), observed
