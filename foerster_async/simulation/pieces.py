"""Finished rows on their way to a bank: checked against the schema, and then kept or dropped."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.failures import KEPT_EXAMPLES, FailedRow, Failures
from foerster_async.data.values import outside
from foerster_async.errors import (
    InvalidValueError,
    SimulationError,
    SimulatorError,
    UnsupportedError,
)
from foerster_async.model import supports
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Finite
from foerster_async.simulation.rows import Batch, Row
from foerster_async.simulation.seeding import Seeding

KEPT_VALUES = 32
BOUNDARY_BATCH = 1024

Outcome = tuple[Row | Batch, Exception | None]
Values = Callable[[], Mapping[Name, object]]
"""Gives what a failed row had drawn, which is needed only for the first failures."""


def stack(
    task: Task, rows: Sequence[Mapping[Name, object]], names: Sequence[Name]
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
            continue
        columns[name] = np.array(values)
        kind, numeric = columns[name].dtype.kind, support and support.dtype.kind in "biuf"
        # One row's text or complex number must not turn the others into the same.
        if kind == "O" or (numeric and kind not in "biuf"):
            columns[name] = np.stack([np.asarray(value).astype(object) for value in values])
    return columns


def invalid_rows(task: Task, columns: Mapping[Name, Array]) -> dict[int, str]:
    """The position of each row with a value outside its support, and what is wrong there."""
    found: dict[int, str] = {}
    for name, variable in task.schema.items():
        column, support = columns[name], variable.support
        if isinstance(support, supports.Sequence) and task.sites[name].raw:
            column = np.zeros((len(column), *support.shape))
            for place, lists in enumerate(columns[name]):
                try:
                    column[place] = padded_lists(name, lists, support)
                except InvalidValueError as error:
                    found.setdefault(place, f"Site {error}")
        elif task.sites[name].raw:
            continue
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


def padded_lists(name: Name, lists: Any, support: supports.Sequence, depth: int = 0) -> Array:
    """One row's list, or its array of lists, as numbers padded with NaN."""
    if depth < len(support.shape) - support.event_axes:
        return np.stack([padded_lists(name, each, support, depth + 1) for each in lists])
    padded = support.padded(lists, name)
    # A whole row may come padded already. In a shorter list, NaN is a failed computation.
    if support.lengths(padded) < len(lists) < support.most:
        raise InvalidValueError(f"{name!r}: expected {support.describe()}, got NaN.")
    return padded


def spans_of(indices: Array) -> list[range]:
    """Row numbers as runs of consecutive ones, in the same order."""
    if not len(indices):
        return []
    breaks = np.flatnonzero(np.diff(indices) != 1)
    starts, lasts = indices[np.r_[0, breaks + 1]], indices[np.r_[breaks, -1]]
    return list(map(range, starts.tolist(), (lasts + 1).tolist()))


@dataclass
class Piece:
    """Valid rows, rows that were dropped, and the error that ends the collection, if any."""

    indices: Array = field(default_factory=lambda: np.empty(0, np.int64))
    columns: Mapping[Name, Array] = field(default_factory=dict)
    dropped: list[int] = field(default_factory=list)
    examples: list[FailedRow] = field(default_factory=list)
    error: Exception | None = None


@dataclass(frozen=True)
class RowSpec:
    """All that decides what row i is."""

    task: Task
    seeding: Seeding
    failures: Failures

    @property
    def names(self) -> list[Name]:
        """The bank's columns."""
        return [*self.task.schema, *self.task.problem.derived]

    @property
    def batched(self) -> bool:
        return self.task.boundary is not None and self.task.boundary.batched

    def first_call(self, span: range) -> range:
        """The rows at the start of `span` that one call of the simulator makes."""
        return span[: BOUNDARY_BATCH - span.start % BOUNDARY_BATCH if self.batched else 1]

    def is_fatal(self, error: Exception) -> bool:
        """Whether an error ends the call. Misuse of the library does, even with `drop=True`."""
        return not self.failures.drop or isinstance(error, SimulatorError | UnsupportedError)

    def valid(self, row: Row | Batch) -> bool:
        return not invalid_rows(self.task, self._columns([row]))

    def to_pieces(self, outcomes: Sequence[Outcome]) -> list[Piece]:
        """One piece for all rows, or one for each batch."""
        groups = [[one] for one in outcomes] if self.batched or not outcomes else [list(outcomes)]
        return [self._to_piece(group) for group in groups]

    def failed(self, rows: range, error: Exception) -> Piece:
        piece = Piece()
        self._fail(piece, [(index, error, dict) for index in rows])
        return piece

    def _columns(self, rows: Sequence[Row | Batch]) -> Mapping[Name, Array]:
        if self.batched:
            return rows[0].values
        return stack(self.task, [row.values for row in rows], self.names)

    def _to_piece(self, outcomes: list[Outcome]) -> Piece:
        done = [row for row, error in outcomes if error is None]
        failed: list[tuple[int, Exception, Values]] = [
            (index, error, row.values.copy)
            for row, error in outcomes
            if error is not None
            for index in row.rows
        ]
        piece = Piece()
        if done:
            indices = np.array(done[0].rows if self.batched else [row.index for row in done])
            columns = self._columns(done)
            invalid = invalid_rows(self.task, columns)
            for place, reason in invalid.items():
                error = SimulationError(
                    f"{reason} This is row {indices[place]} of seed {self.seeding.seed}. Repair "
                    "the simulator, widen the support with schema=, or pass "
                    "failures=fa.Failures(drop=True)."
                )
                failed.append((int(indices[place]), error, _values_at(columns, place)))
            # Store none of a batch that failed: a rerun of only its missing rows would draw others.
            if not (invalid and self.batched and not self.failures.drop):
                good = np.delete(np.arange(len(indices)), list(invalid)) if invalid else slice(None)
                piece = Piece(indices[good], {name: c[good] for name, c in columns.items()})
        self._fail(piece, sorted(failed, key=lambda failure: failure[0]))
        return piece

    def _fail(self, piece: Piece, failed: Sequence[tuple[int, Exception, Values]]) -> None:
        for index, error, values in failed:
            if self.is_fatal(error):
                piece.error = piece.error or error
                continue
            piece.dropped.append(index)
            if len(piece.examples) < KEPT_EXAMPLES:
                reason = f"{type(error).__name__}: {error}".partition(" This is row")[0][:300]
                piece.examples.append(FailedRow(index, reason, _scalars(values())))


def _values_at(columns: Mapping[Name, Array], place: int) -> Values:
    return lambda: {name: column[place] for name, column in columns.items()}


def _scalars(values: Mapping[Name, object]) -> dict[Name, object]:
    plain = {
        name: value.item()
        if isinstance(value, np.generic | np.ndarray) and not value.ndim
        else value
        for name, value in values.items()
    }
    kept = [
        (name, value) for name, value in plain.items() if type(value) in (bool, int, float, str)
    ]
    return dict(kept[:KEPT_VALUES])
