"""Reads what users hand in, one observation or a table of them, into columns with gaps."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Problem, Trials
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from foerster_async.model.names import Name, as_name, label, parts
from foerster_async.model.supports import Array, Embedding, Finite, Simplex, Support
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.values import as_array, embed, is_gap, outside, typed


@dataclass(frozen=True)
class Table:
    """Columns, rows first. `present` is False at each gap, where the value is a filler."""

    rows: int
    values: dict[Name, Array]
    present: dict[Name, Array]
    counts: dict[Name, Array] = field(default_factory=dict)
    """For each `repeat` that was given, each row's number of trials. Later trials are absent."""

    def part(self, rows: slice) -> "Table":
        if rows == slice(0, self.rows):
            return self
        fields = self.values, self.present, self.counts
        return Table(
            len(range(self.rows)[rows]), *({n: c[rows] for n, c in f.items()} for f in fields)
        )

    def trial_counts(self, trials: Trials) -> Array:
        """Each row's number of trials: the fewest where nothing was said of them."""
        whole = any(name in self.present for name in trials.sites)
        unsaid = np.full(self.rows, trials.most if whole else trials.fewest)
        return np.maximum(self.counts.get(trials.name, unsaid), trials.fewest)

    def exists(self, problem: Problem, name: Name) -> Array:
        """(rows, *shape): which elements of a variable are part of each row's question."""
        shape = (self.rows, *problem.schema[name].shape)
        if (trials := problem.repeat_of.get(name)) is None:
            return np.broadcast_to(True, shape)
        within = np.arange(trials.most) < self.trial_counts(trials)[:, None]
        return np.broadcast_to(within.reshape(within.shape + (1,) * (len(shape) - 2)), shape)


class TableReader:
    """Derived names in the input are listed in `derived`, and not read."""

    def __init__(self, problem: Problem, nan: str, job: Job | None, where: str) -> None:
        if nan not in ("error", "missing"):
            raise InvalidValueError(f"nan must be 'error' or 'missing', not {nan!r}.")
        self.derived: list[Name] = []
        self._problem = problem
        self._nan = nan
        self._job = job
        self._where = where
        self._single = False
        self._repeats = {trials.name for trials in problem.repeats}

    def one(self, observation: Any) -> Table:
        """A mapping, or a row of a DataFrame, as a table of one row."""
        self._single = True
        if not hasattr(observation, "items"):
            raise InvalidTypeError(
                f"{self._where} must map names to values, such as {{'x': 1.0}}; got "
                f"{type(observation).__name__}."
            )
        return self._read(
            [(key, [value]) for key, value in _flattened(observation, self._repeats)], 1
        )

    def many(self, table: Any) -> Table:
        """A list of mappings, a mapping of columns or a DataFrame."""
        if getattr(getattr(table, "dtype", None), "names", None):
            table = {name: table[name] for name in table.dtype.names}
        if hasattr(table, "items"):
            columns = list(_flattened(table, ()))
            lengths = {key: _length(key, column) for key, column in columns}
            if len(set(lengths.values())) > 1:
                raise InvalidValueError(f"The columns have different lengths: {lengths}.")
            return self._read(columns, next(iter(lengths.values()), 0))
        rows = list(table) if hasattr(table, "__iter__") else [table]
        if not all(hasattr(row, "items") for row in rows):
            raise InvalidTypeError(
                f"{self._where} must be a list of mappings, a mapping of columns or a DataFrame."
            )
        by_key: dict[Any, list[Any]] = {}
        for position, row in enumerate(rows):
            for key, value in _flattened(row, self._repeats):
                if key not in by_key:
                    by_key[key] = [None] * len(rows)
                by_key[key][position] = value
        return self._read(list(by_key.items()), len(rows))

    def _read(self, columns: list[tuple[Any, Any]], rows: int) -> Table:
        table = Table(rows, {}, {})
        for key, column in columns:
            name, element = self._resolve(key)
            members = self._problem.names.members(name, self._where)
            if members[0] not in self._problem.schema:
                self.derived += members
            elif any(name == trials.name for trials in self._problem.repeats):
                if not all(is_gap(cell) or not len(cell) for cell in column):
                    raise InvalidValueError(
                        f"{name!r} is a repeat. Give a DataFrame, or a list for each of its sites: "
                        f"{{{name!r}: {{{parts(members[0])[-1]!r}: [...]}}}}."
                    )
            elif self._problem.names.is_stem(name):
                self._read_stem(table, name, members, column)
            else:
                support = self._problem.schema[name].support
                shape = support.shape if element is None else ()
                if name in self._problem.repeat_of and element is None:
                    column = self._padded(table, name, column)
                self._put(table, name, *self._column(name, column, support, shape, rows), element)
        for name, values in table.values.items():
            table.values[name] = self._checked(name, values, table.present[name])
        return table

    def _resolve(self, key: Any) -> tuple[Name, tuple[int, ...] | None]:
        """A column's name, and its element for a heading such as `cases[3]`."""
        names = self._problem.names
        name = as_name(key if isinstance(key, str | tuple) else str(key))
        if name in names:
            return name, None
        inside_repeats = [(*parts(r.name), *parts(name)) for r in self._problem.repeats]
        if len(found := [full for full in inside_repeats if full in names]) == 1:
            return found[0], None
        if isinstance(name, str) and (match := re.fullmatch(r"(.+?)\[(.+)\]", name.strip())):
            inside = [part.strip() for part in match[2].split(",")]
            name = (match[1], *(int(p) if re.fullmatch(r"-?\d+", p) else p for p in inside))
        path = parts(name.strip() if isinstance(name, str) else name)
        for length in range(len(path), 0, -1):
            head, tail = as_name(path[:length]), path[length:]
            variable = self._problem.schema.get(head)
            if head in names and (not tail or head in self._problem.derived):
                return head, None
            if variable and len(tail) == len(variable.shape):
                element = tuple(int(i) for i in tail if isinstance(i, int))
                inside_shape = all(map(int.__lt__, element, variable.shape))
                if len(element) == len(tail) and inside_shape and min(element) >= 0:
                    return head, element
        if key in self._problem.hidden:
            raise InvalidValueError(
                f"{key!r} is hidden, so the model knows nothing of it. Give the values derived "
                "from it."
            )
        try:
            names.members(as_name(path), self._where)
        except UnknownNameError as error:
            raise UnknownNameError(f"{error} {_repair_for(key)}") from None
        return as_name(path), None

    def _padded(self, table: Table, name: Name, column: Any) -> Array:
        """Each row's trials, with gaps up to the most that there can be."""
        trials, support = self._problem.repeat_of[name], self._problem.schema[name].support
        counts = table.counts.setdefault(trials.name, np.zeros(table.rows, int))
        dtype = float if support.dtype.kind in "biuf" else object
        padded = np.ma.masked_array(np.zeros((table.rows, *support.shape), dtype), True)
        for row, cell in enumerate(column):
            if is_gap(cell):
                continue
            values, gaps = as_array(name, cell, support)
            where = repr(name) + ("" if self._single else f" in row {row}")
            if not values.ndim or values.shape[1:] != support.shape[1:]:
                raise InvalidValueError(
                    f"{where}: expected one value of shape {support.shape[1:]} for each trial, got "
                    f"shape {values.shape} in all."
                )
            if not trials.fewest <= len(values) <= trials.most:
                raise InvalidValueError(
                    f"{where} has {len(values)} trials, and the model was trained for "
                    f"{trials.fewest} to {trials.most}. Train it with a wider count=."
                )
            if counts[row] not in (0, len(values)):
                raise InvalidValueError(
                    f"{where} has {len(values)} trials, and the repeat's other sites "
                    f"{counts[row]}. "
                    "Write None for each missing value."
                )
            counts[row] = len(values)
            padded[row, : len(values)] = np.ma.masked_array(values, gaps)
        return padded

    def _read_stem(self, table: Table, stem: Name, members: list[Name], column: Any) -> None:
        support = self._problem.schema[members[0]].support
        if isinstance(support, Embedding):
            for position, member in enumerate(members):
                cells = [None if is_gap(cell) else cell[position] for cell in column]
                self._put(table, member, *self._column(member, cells, support, (), table.rows))
            return
        shape = (*self._problem.names.stacked_shape(stem), *support.shape)
        values, present = self._column(stem, column, support, shape, table.rows)
        flat = (table.rows, len(members), *support.shape)
        values, present = values.reshape(flat), present.reshape(flat)
        for position, member in enumerate(members):
            self._put(table, member, values[:, position], present[:, position])

    def _column(
        self, name: Name, column: Any, support: Support, shape: tuple[int, ...], rows: int
    ) -> tuple[Array, Array]:
        if (
            isinstance(support, Embedding)
            and support.encoder
            and shape == support.shape[: len(shape)]
        ):
            column = self._encoded(name, column, support)
            shape = support.shape
        values, gaps = as_array(name, column, support)
        if values.shape == (rows,) and gaps.all():
            return np.zeros((rows, *shape)), np.zeros((rows, *shape), bool)
        if values.shape != (rows, *shape):
            each = "" if self._single else " in each row"
            raise InvalidValueError(
                f"{name!r}: expected shape {shape}{each}, got {values.shape[1:]}. Write None for "
                "each missing value."
            )
        if values.dtype.kind in "fO" and (unknown := (values != values) & ~gaps).any():
            if self._nan == "error":
                raise InvalidValueError(
                    f"{name!r}{self._row(unknown)} has NaN, which may be a gap or a failed "
                    "computation. For a gap, write None or pass nan='missing'."
                )
            gaps = gaps | unknown
        return values, ~gaps

    def _encoded(self, name: Name, column: Any, support: Embedding) -> list[Any]:
        """Raw values go through the encoder. Vectors of the right size are features already."""
        cells = list(column)
        todo = [
            row
            for row, cell in enumerate(cells)
            if not is_gap(cell) and not (isinstance(cell, float) and math.isnan(cell))
            if not _are_features(cell, support)
        ]
        if todo:
            features = embed(name, [cells[row] for row in todo], support, self._job)
            for row, vector in zip(todo, features, strict=True):
                cells[row] = vector
        return [np.full(support.size, c) if isinstance(c, float) else c for c in cells]

    def _put(
        self, table: Table, name: Name, values: Array, present: Array, element: Any = None
    ) -> None:
        if name not in table.values and element is None:
            table.values[name], table.present[name] = values, present
            return
        support = self._problem.schema[name].support
        shape = (table.rows, *support.shape)
        dtype = float if support.dtype.kind in "biuf" else object
        whole = table.values.get(name, np.zeros(shape)).astype(dtype, copy=element is None)
        seen = table.present.get(name, np.zeros(shape, bool)).copy()
        place = (slice(None), *(element or ()))
        if (seen[place] & present).any():
            raise InvalidValueError(f"{label(name)} is given twice. Give each value once.")
        whole[place] = np.where(present, values, whole[place])
        seen[place] |= present
        table.values[name], table.present[name] = whole, seen

    def _checked(self, name: Name, values: Array, present: Array) -> Array:
        support = self._problem.schema[name].support
        if isinstance(support, Simplex | Embedding) and (present.any(-1) != present.all(-1)).any():
            raise InvalidValueError(f"{name!r} has gaps, but can only be given whole or left out.")
        if isinstance(support, Finite) and values.dtype == np.float32:
            values = values.astype(str).astype(float)  # 0.1 as it was typed
        bad = present & ~support.contains(values)
        if bad.any():
            row = int(np.argwhere(bad)[0][0])
            where = "" if self._single else f"In row {row}, "
            raise InvalidValueError(where + outside(name, values[row, ...], support, bad[row, ...]))
        return typed(values if present.all() else np.where(present, values, 0), support)

    def _row(self, marks: Array) -> str:
        return "" if self._single else f" in row {np.argwhere(marks)[0][0]}"


def _repair_for(heading: Any) -> str:
    """What an unknown heading says of how its table was read."""
    text = re.sub(r"\[.*?\]", "", str(heading)) if isinstance(heading, str) else ""
    if separator := re.search(r"[;,|\t]", text):
        return f"If that is several headings, read the file with sep={separator[0]!r}."
    if text.startswith("Unnamed: "):
        return "A column with no heading is an index or is empty: drop it, or skip any title rows."
    return "If it is not data, leave it out."


def _flattened(
    mapping: Any, repeats: Collection[Name], prefix: tuple[Any, ...] = ()
) -> Iterator[tuple[Any, Any]]:
    """`{"left": {"x": 1}}` stands for the scoped name `("left", "x")`."""
    for key, value in mapping.items():
        if isinstance(value, list) and value and all(isinstance(v, Mapping) for v in value):
            value = (
                {name: [row.get(name) for row in value] for name in set().union(*value)}
                if key in repeats
                else value
            )
        if (isinstance(value, Mapping) or (key in repeats and hasattr(value, "columns"))) and len(
            prefix
        ) < 8:
            yield from _flattened(value, repeats, (*prefix, *parts(key)))
        else:
            yield ((*prefix, *parts(key)) if prefix else key), value


def _length(key: Any, column: Any) -> int:
    if isinstance(column, str) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
        raise InvalidValueError(
            f"The column {key!r} is a single value. Give one value for each row, in a list."
        )
    return len(column)


def _are_features(cell: Any, support: Embedding) -> bool:
    if isinstance(cell, str | bytes) or not hasattr(cell, "__len__") or len(cell) != support.size:
        return False
    return all(isinstance(item, float | np.floating) for item in np.asarray(cell, object).tolist())
