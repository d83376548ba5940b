"""Gathers finished rows, checks them against the schema, and applies the failure policy."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.errors import SimulationError, SimulatorError, UnsupportedError
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Embedding, Finite
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.bank import Bank
from foerster_async.simulation.failures import KEPT_EXAMPLES, Dropped, FailedRow, Failures
from foerster_async.simulation.rows import Row
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.values import embed, outside, typed

MAX_BYTES = 2**36
KEPT_VALUES = 32


def stack(
    task: Task, rows: Sequence[Mapping[Name, Any]], names: Sequence[Name]
) -> dict[Name, Array]:
    """Rows of values as columns."""
    columns = {}
    for name in names:
        values = [row[name] for row in rows]
        support = task.schema[name].support if name in task.schema else None
        labels = isinstance(support, Finite) and support.dtype.kind == "O" and not support.shape
        if task.sites[name].raw or labels:
            values = [v.item() if labels and isinstance(v, np.ndarray) else v for v in values]
            columns[name] = np.fromiter(values, object, len(values))
        else:
            columns[name] = np.array(values)
    return columns


def invalid_rows(task: Task, columns: Mapping[Name, Array]) -> dict[int, str]:
    """The position of each row with a value outside its support, and what is wrong there."""
    found: dict[int, str] = {}
    for name, variable in task.schema.items():
        if task.sites[name].raw:
            continue
        column, support = columns[name], variable.support
        if column.dtype.kind not in "biuf" and not isinstance(support, Finite):
            numbers = [
                v if isinstance(v, int | float) else math.nan for v in column.ravel().tolist()
            ]
            bad = ~support.contains(np.array(numbers, float).reshape(column.shape))
        else:
            bad = ~support.contains(column)
        for row in np.flatnonzero(bad.reshape(len(bad), -1).any(1)) if bad.any() else ():
            if row not in found:
                found[int(row)] = "Site " + outside(name, column[row, ...], support, bad[row, ...])
    return found


class Collection:
    """The rows `indices` of one seeding, in any order of arrival. For one thread at a time."""

    def __init__(self, task: Task, indices: range, seeding: Seeding, failures: Failures) -> None:
        self.task = task
        self.indices = indices
        self.seeding = seeding
        self.failures = failures
        self.names = [*task.schema, *task.problem.derived]
        self.done = 0
        size = len(indices) * sum(
            8 * math.prod(variable.shape) for variable in task.schema.values()
        )
        if size > MAX_BYTES:
            raise UnsupportedError(
                f"{len(indices):,} rows would take {size / 2**30:,.0f} GiB, and the limit is "
                f"{MAX_BYTES // 2**30} GiB. Ask for fewer, or let train stream them."
            )
        self._columns = {
            name: np.empty((len(indices), *variable.shape), variable.support.dtype)
            for name, variable in task.schema.items()
        }
        self._kept = np.zeros(len(indices), bool)
        self._dropped = 0
        self._examples: list[FailedRow] = []

    def add_rows(self, rows: Sequence[Row], job: Job | None) -> None:
        if rows:
            columns = stack(self.task, [row.values for row in rows], self.names)
            self.add(np.array([row.index for row in rows]), columns, job)

    def add(self, indices: Array, columns: Mapping[Name, Array], job: Job | None) -> None:
        """Keep the valid rows, and only then fail on the others."""
        invalid = invalid_rows(self.task, columns)
        good = np.delete(np.arange(len(indices)), list(invalid)) if invalid else slice(None)
        self.keep(indices[good], {name: column[good] for name, column in columns.items()}, job)
        for position, reason in sorted(invalid.items()):
            index = int(indices[position])
            error = SimulationError(
                f"{reason} This is row {index} of seed {self.seeding.seed}. Repair the simulator, "
                "widen the support with schema=, or pass failures=fa.Failures(drop=True)."
            )
            self.fail(index, error, {name: column[position] for name, column in columns.items()})

    def keep(self, indices: Array, columns: Mapping[Name, Array], job: Job | None) -> None:
        """Keep rows that are known to be valid."""
        places = indices - self.indices.start
        for name in self.names:
            self._write(name, places, columns[name], job)
        self._kept[places] = True
        self.done += len(places)

    def fail(self, index: int, error: Exception, values: Mapping[Name, Any]) -> None:
        """Drop a row, or raise its error."""
        if not self.failures.drop or isinstance(error, SimulatorError | UnsupportedError):
            raise error
        self.done += 1
        self._dropped += 1
        if len(self._examples) < KEPT_EXAMPLES or index < self._examples[-1].row:
            scalars = {n: v.item() if isinstance(v, np.generic) else v for n, v in values.items()}
            kept = [(n, v) for n, v in scalars.items() if isinstance(v, int | float | str)]
            reason = f"{type(error).__name__}: {error}".partition(" This is row")[0][:300]
            self._examples.append(FailedRow(index, reason, dict(kept[:KEPT_VALUES])))
            self._examples.sort(key=lambda example: example.row)
            del self._examples[KEPT_EXAMPLES:]

    def bank(self) -> Bank:
        whole = self._kept.all()
        if self._dropped == len(self.indices) > 0:
            raise SimulationError(f"Every row failed. The first: {self._examples[0].reason}")
        return Bank(
            self.task.problem,
            {
                name: column if whole else column[self._kept]
                for name, column in self._columns.items()
            },
            self.seeding.seed,
            self.failures,
            Dropped(self._dropped, self.done, tuple(self._examples)),
            "complete" if self.done == len(self.indices) else "time-limit",
        )

    def kept_indices(self) -> Array:
        """The index of each row of the bank."""
        return np.flatnonzero(self._kept) + self.indices.start

    def _write(self, name: Name, places: Array, values: Array, job: Job | None) -> None:
        variable = self.task.schema.get(name)
        if variable is None:  # derived, so its type is whatever the values need
            old = self._columns.get(name)
            dtype = values.dtype if old is None else np.result_type(old, values)
            empty = old is None
            shape = (len(self.indices), *values.shape[1:])
            self._columns[name] = np.zeros(shape, dtype) if empty else old.astype(dtype, copy=False)  # type: ignore[union-attr]
        elif isinstance(variable.support, Embedding) and self.task.sites[name].raw:
            values = embed(name, values.tolist(), variable.support, job)
        else:
            values = typed(values, variable.support)
        self._columns[name][places] = values
