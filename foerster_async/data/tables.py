"""Reads what users hand in, one observation or a table of them, into columns with gaps."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Plate, Problem
from foerster_async.data.encoding import Memo, are_features, embed
from foerster_async.data.headings import Place
from foerster_async.data.nesting import Columns, Flattener
from foerster_async.data.values import (
    WRITE_NONE,
    as_array,
    as_labels,
    is_gap,
    is_nan,
    outside,
    typed,
)
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name, label, parts
from foerster_async.model.supports import Array, Embedding, Finite, Simplex, Support
from foerster_async.parsing.containers import Index, Series, cells
from foerster_async.parsing.labels import Orders, aligned, given_twice
from foerster_async.runtime.jobs import Job


@dataclass(frozen=True)
class Table:
    """Columns, rows first. `present` is False at each gap, where the value is a filler."""

    rows: int
    values: dict[Name, Array]
    present: dict[Name, Array]
    counts: dict[Name, Array] = field(default_factory=dict)
    """For each `repeat` that was given, each row's number of trials. Later trials are absent."""
    index: Index = None
    """The labels of the rows, if they came from pandas."""

    def part(self, rows: slice) -> "Table":
        if rows == slice(0, self.rows):
            return self
        fields = self.values, self.present, self.counts
        values, present, counts = ({n: c[rows] for n, c in f.items()} for f in fields)
        return Table(len(range(self.rows)[rows]), values, present, counts)

    def trial_counts(self, trials: Plate) -> Array:
        """Each row's number of trials: the fewest where nothing was said of them."""
        whole = any(name in self.present for name in trials.sites)
        unsaid = np.full(self.rows, trials.most if whole else trials.fewest)
        return np.maximum(self.counts.get(trials.name, unsaid), trials.fewest)

    def exists(self, problem: Problem, name: Name) -> Array:
        """(rows, *shape): which elements of a variable are part of each row's question."""
        shape = (self.rows, *problem.schema[name].shape)
        if (trials := next(iter(problem.plates_of[name]), None)) is None:
            return np.broadcast_to(True, shape)
        within = np.arange(trials.most) < self.trial_counts(trials)[:, None]
        return np.broadcast_to(within.reshape(within.shape + (1,) * (len(shape) - 2)), shape)


class TableReader:
    """Reads one input. Derived names in it are listed in `derived`, and not read.

    `complete` says that the caller will take no gaps, so that no error advises one.
    """

    def __init__(
        self, problem: Problem, nan: str, job: Job | None, where: str, complete: bool = False
    ) -> None:
        if nan not in ("error", "missing"):
            raise InvalidValueError(f"nan must be 'error' or 'missing', not {nan!r}.")
        self.derived: list[Name] = []
        self._problem = problem
        self._nan = nan
        self._job = job
        self._complete = complete
        self._single = False
        self._index: Index = None
        self._orders = Orders()
        self._memo = Memo()
        self._flattener = Flattener(problem, self._orders, where)
        self._assembled: set[Name] = set()

    def one(self, observation: Any) -> Table:
        """A mapping, a row of a DataFrame or a DataFrame of trials, as a table of one row."""
        self._single = True
        return self._read(self._flattener.one(observation))

    def many(self, table: Any) -> Table:
        """A list of mappings, a mapping of columns or a DataFrame."""
        return self._read(self._flattener.many(table))

    def has_rows(self, given: Any) -> bool:
        """Whether something that may be one set of values or many is many."""
        return self._flattener.has_rows(given)

    def _read(self, columns: Columns) -> Table:
        table, problem = Table(columns.rows, {}, {}, index=columns.index), self._problem
        self._index, by_place = columns.index, columns.by_place
        for trials in problem.plates:
            by_place |= self._aligned(trials, by_place)
        for (name, element), column in by_place.items():
            if self._job is not None:
                self._job.check()
            members = problem.names.members(name, "")
            if problem.names.is_stem(name) and all(map(is_gap, column)):
                continue
            if members[0] not in problem.schema:
                self.derived += members
            elif problem.names.is_stem(name):
                self._read_stem(table, name, members, column)
            else:
                support = problem.schema[name].support
                shape = support.shape if element is None else ()
                if name in problem.plates_of and element is None:
                    column = self._padded(table, name, column)
                read = self._column(name, column, support, shape, table.rows)
                self._put(table, name, *read, element)
        for name, values in table.values.items():
            if name in self._assembled and name in problem.plates_of:
                self._count_elements(table, name)
            table.values[name] = self._checked(name, values, table.present[name])
        return table

    def _aligned(self, trials: Plate, by_place: dict[Place, Any]) -> dict[Place, Any]:
        """The columns of a repeat's sites, with the trials of each row matched by their labels."""
        columns = {name: by_place[name, None] for name in trials.sites if (name, None) in by_place}
        if not any(type(c) is list and Series in map(type, c) for c in columns.values()):
            return {}
        rows = [
            aligned(dict(zip(columns, row, strict=True)), "trials")[0]
            for row in zip(*columns.values(), strict=True)
        ]
        return {(name, None): [row[name] for row in rows] for name in columns}

    def _padded(self, table: Table, name: Name, column: Any) -> Array:
        """Each row's trials, with gaps up to the most that there can be."""
        trials, support = self._problem.plates_of[name][0], self._problem.schema[name].support
        counts = table.counts.setdefault(trials.name, np.zeros(table.rows, int))
        padded: Array = np.zeros((table.rows, *support.shape), _holder(support))
        masked, repair = np.ones(padded.shape, bool), self._for_gaps(name)
        for row, cell in enumerate(column):
            if is_nan(cell) and self._nan == "error":
                raise self._has_nan(name, row)
            if is_gap(cell) or is_nan(cell):
                continue
            values, gaps = as_array(name, cell, support, self._orders, repair)
            if not values.ndim or values.shape[1:] != support.shape[1:]:
                raise InvalidValueError(
                    f"{name!r}{self._row(row)}: expected a list with one value of shape "
                    f"{support.shape[1:]} for each trial, got shape {values.shape} in all."
                    + ("" if self._single else " If each row is a trial, use fa.infer.")
                )
            count = len(values)
            if counts[row] not in (0, count):
                other = next(s for s in trials.sites if s in table.values)
                raise InvalidValueError(
                    f"{name!r}{self._row(row)} has {count} trials, and {other!r} has "
                    f"{counts[row]}. {self._for_gaps(name if count < counts[row] else other)}"
                )
            if not trials.fewest <= count <= trials.most:
                wider = "Give the repeat a wider count=, and compile and train again."
                raise InvalidValueError(
                    f"{name!r}{self._row(row)} has {count} trials, and its repeat allows "
                    f"{trials.fewest} to {trials.most}. {wider if count else 'Leave it out.'}"
                )
            counts[row] = count
            padded[row, :count], masked[row, :count] = values, gaps
        return np.ma.masked_array(padded, masked)

    def _count_elements(self, table: Table, name: Name) -> None:
        """A value that is given by its heading belongs to a trial that exists.

        Later trials are taken to be unobserved, unless they would need known inputs.
        """
        trials, present = self._problem.plates_of[name][0], table.present[name]
        if not set(trials.sites).isdisjoint(self._problem.known_inputs):
            table.counts.setdefault(trials.name, np.zeros(table.rows, int))
        if (counts := table.counts.get(trials.name)) is not None:
            seen: Any = present.reshape(table.rows, trials.most, -1).any(2)
            last = np.where(seen.any(1), trials.most - seen[:, ::-1].argmax(1), 0)
            np.maximum(counts, last, out=counts)

    def _read_stem(self, table: Table, stem: Name, members: list[Name], column: Any) -> None:
        support = self._problem.schema[members[0]].support
        shape = (*self._problem.names.stacked_shape(stem), *support.shape)
        values, present = self._column(stem, column, support, shape, table.rows)
        flat = (table.rows, len(members), *support.shape)
        values, present = values.reshape(flat), present.reshape(flat)
        for position, member in enumerate(members):
            self._put(table, member, values[:, position], present[:, position])

    def _column(
        self, name: Name, column: Any, support: Support, shape: tuple[int, ...], rows: int
    ) -> tuple[Array, Array]:
        if isinstance(support, Embedding) and support.encoder and shape:
            column = self._encoded(name, column, support)
        repair = self._for_gaps(name)
        values, gaps = as_array(name, column, support, self._orders, repair)
        if values.dtype.kind in "fO" and (unknown := (values != values) & ~gaps).any():
            if self._nan == "error":
                raise self._has_nan(name, np.argwhere(unknown)[0][0])
            gaps = gaps | unknown
        if values.shape == (rows, *shape):
            return values, ~gaps
        if values.shape == (rows,) and gaps.all():
            return np.zeros((rows, *shape)), np.zeros((rows, *shape), bool)
        got = values.shape[1:]
        if len(got) != len(shape) or not all(map(int.__le__, got, shape)):
            many = self._single and got[1:] == shape and got[0] > 1
            repair = "For many observations, use fa.infer_many." if many else "Give it that shape."
        each = "" if self._single else " in each row"
        raise InvalidValueError(f"{name!r}: expected shape {shape}{each}, got {got}. {repair}")

    def _has_nan(self, name: Name, row: int) -> InvalidValueError:
        repair = self._for_gaps(name)
        return InvalidValueError(
            f"{name!r}{self._row(row)} has NaN, which may be a gap or a failed computation. "
            + ("For a gap, write None or pass nan='missing'." if repair == WRITE_NONE else repair)
        )

    def _for_gaps(self, name: Name) -> str:
        """What to do about a value that is missing."""
        problem = self._problem
        site = problem.names.members(name, "")[0] if problem.names.is_stem(name) else name
        if self._complete:
            return "Give every value, or remove the rows that lack some."
        if site in problem.known_inputs:
            return for_known_input(problem, site)
        if isinstance(problem.schema[site].support, Simplex | Embedding):
            return "Give all of its numbers, or None in place of them all."
        if problem.conditionings is not None:
            return "Give every value. Gaps need a task compiled with conditionings='any'."
        return WRITE_NONE

    def _encoded(self, name: Name, column: Any, support: Embedding) -> list[Any]:
        """Raw values go through the encoder. Vectors of the right size are features already."""
        given = cells(column)
        todo = [
            row
            for row, cell in enumerate(given)
            if not (is_gap(cell) or is_nan(cell) or are_features(cell, support))
        ]
        if todo:
            features = embed(name, [given[row] for row in todo], support, self._job, self._memo)
            for row, vector in zip(todo, features, strict=True):
                given[row] = vector
        return given

    def _put(
        self, table: Table, name: Name, values: Array, present: Array, element: Any = None
    ) -> None:
        if name not in table.values and element is None:
            table.values[name], table.present[name] = values, present
            return
        if name not in self._assembled:  # from here on the arrays are ours to write in
            self._assembled.add(name)
            support = self._problem.schema[name].support
            shape = (table.rows, *support.shape)
            table.values[name] = table.values.get(name, np.zeros(shape)).astype(_holder(support))
            table.present[name] = table.present.get(name, np.zeros(shape, bool)).copy()
        place = (slice(None), *(element or ()))
        whole, seen = table.values[name][place], table.present[name][place]
        if (seen & present).any():
            raise given_twice((*parts(name), *(element or ())))
        np.copyto(whole, values, where=present)
        seen |= present

    def _checked(self, name: Name, values: Array, present: Array) -> Array:
        support = self._problem.schema[name].support
        if isinstance(support, Simplex | Embedding) and (present.any(-1) != present.all(-1)).any():
            raise InvalidValueError(f"{name!r} has gaps, but can only be given whole or left out.")
        bad = present & ~support.contains(values)
        if isinstance(support, Finite) and bad.any():
            values = as_labels(values, support)
            bad = present & ~support.contains(values)
        if bad.any():
            row = int(np.argwhere(bad)[0][0])
            where = "" if self._single else f"I{self._row(row)[2:]}, "
            raise InvalidValueError(where + outside(name, values[row, ...], support, bad[row, ...]))
        return typed(values if present.all() else np.where(present, values, 0), support)

    def _row(self, row: int) -> str:
        return "" if self._single else f" in {row_words(row, self._index)}"


def row_words(row: int, index: Index) -> str:
    """A row by its position, and by its label where that differs."""
    shown = row if index is None else index[row : row + 1].tolist()[0]
    return f"row {row}" + ("" if str(shown) == str(row) else f" (labelled {shown!r})")


def for_known_input(problem: Problem, name: Name) -> str:
    trials = "leave out the trials that lack it, " if name in problem.plates_of else ""
    return (
        f"{label(name)} is a known input, which can have no gaps. Give all of it, {trials}or "
        "compile without it in known_inputs=."
    )


def _holder(support: Support) -> type:
    return float if support.dtype.kind in "biuf" else object
