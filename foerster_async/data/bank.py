"""Simulated rows, and how columns by site are looked up and stacked."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.compiler.task import Task
from foerster_async.data.failures import Dropped, Failures
from foerster_async.data.frames import json_ready, to_pandas
from foerster_async.data.members import Members, member_of, with_lists
from foerster_async.data.table_reader import TableReader
from foerster_async.data.tables import Table, row_words
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name, NameIndex, as_name, label, parts
from foerster_async.model.supports import Array, Finite
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.display import Card, Displayed


def lookup(columns: Mapping[Name, Array], names: NameIndex, name: Name, where: str) -> Array:
    """A site's column, or those of a stem's sites stacked after the rows."""
    name = names.find(as_name(name)) or name
    members = names.members(name, where)
    if not names.is_stem(as_name(name)):
        return columns[members[0]]
    shapes = {columns[member].shape for member in members}
    if len(shapes) > 1:
        raise InvalidValueError(
            f"The sites of {name!r} have different shapes. Ask for one, such as {members[0]!r}."
        )
    rows, *shape = shapes.pop()
    some = [columns[member] for member in members]
    # NumPy would make texts of the numbers beside a text.
    mixed = len({column.dtype.kind == "U" for column in some}) > 1
    stacked = np.stack(list(map(np.ma.getdata, some)), 1, dtype=object if mixed else None)
    if any(map(np.ma.isMaskedArray, some)):
        stacked = np.ma.masked_array(stacked, np.stack(list(map(np.ma.getmaskarray, some)), 1))
    return stacked.reshape(rows, *names.stacked_shape(as_name(name)), *shape)


def stems_of(names: Iterable[Name]) -> dict[Name, list[Name]]:
    """Names grouped by all that comes before their first index."""
    stems: dict[Name, list[Name]] = {}
    for name in names:
        words = tuple(itertools.takewhile(lambda part: isinstance(part, str), parts(name)))
        stems.setdefault(as_name(words or name), []).append(name)
    return stems


def by_stem(
    columns: Mapping[Name, Array], shown: Iterable[Name], names: NameIndex
) -> dict[Name, Array]:
    """The `shown` columns, with indexed sites stacked wherever all of them are there and alike."""
    stacked: dict[Name, Array] = {}
    for stem, some in stems_of(shown).items():
        members = [columns.get(member) for member in names.members(stem, "")]
        shapes = {None if c is None else (c.shape, c.dtype.kind in "biuf") for c in members}
        whole = len(shapes) == 1 and None not in shapes and names.is_stem(stem)
        stacked |= (
            {stem: lookup(columns, names, stem, "")} if whole else {n: columns[n] for n in some}
        )
    return stacked


@dataclass(frozen=True, eq=False, repr=False)
class Bank(Displayed):
    """Simulated rows. `bank[name]` is a read-only array, rows first. A stem stacks its sites.

    The column of a `Sequence` holds an array for each row, as long as that row's list.
    """

    problem: Problem
    columns: Mapping[Name, Array]
    seed: int | None = None
    """The seed that made the rows, or None for rows made elsewhere."""
    failures: Failures = field(default_factory=Failures)
    dropped: Dropped = field(default_factory=Dropped)
    outcome: str = "complete"
    """`"complete"`, or `"time-limit"` where `seconds=` ran out first."""
    counts: Mapping[Name, Array] = field(default_factory=dict)
    """As in `Table`, if any group has fewer members than its plate allows. The columns are then
    masked at the absent members, over a copy of the row's first member."""

    def __post_init__(self) -> None:
        for column in self.columns.values():
            column.flags.writeable = False

    @classmethod
    def from_columns(cls, task: Task, columns: object) -> "Bank":
        """Simulations that were made elsewhere.

        Args:
            task: Says which variables the rows hold.
            columns: A mapping of columns or a DataFrame, with a row for each simulation, or a list
                of simulations in the form of observations. Each has every variable, with no gaps.
                A group ends at its last member with any value, so arrays may be padded with NaN.
        """
        problem = instance("task", task, Task, "fa.compile or fa.boundary").problem
        table = TableReader(problem, "missing", None, "The table", complete=True).many(columns)
        if not table.rows:
            raise InvalidValueError("The table has no rows. Give it one for each simulation.")
        for name in problem.schema:
            if name not in table.values:
                raise InvalidValueError(
                    f"The table has no values for {name!r}. Give a column for every variable."
                )
        table = _without_empty_members(problem, table)
        for name in problem.schema:
            if (lacking := table.exists(problem, name) & ~table.present[name]).any():
                row, *element = np.argwhere(lacking)[0].tolist()
                member, _ = member_of(problem, table, name, row, element)
                raise InvalidValueError(
                    f"{name!r} is empty or NaN{member} in {row_words(row, table.index)}. Training "
                    "needs complete rows: fill it in or remove that row."
                )
        table = table.padded(problem)
        full = all((table.counts[plate.name] == plate.most).all() for plate in problem.plates)
        read = {name: _masked_where_absent(problem, table, name) for name in problem.schema}
        return cls(problem, read, counts={} if full else table.counts)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, name: Name) -> Array:
        return lookup(self._shown, self._names, name, "The bank")

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[Name]:
        return iter(self.columns)

    @functools.cached_property
    def members(self) -> Members:
        """The plates' members, for pictures. Each plate is full."""
        unobserved = {name: np.zeros(c[:1].shape, bool) for name, c in self.columns.items()}
        return Members(self.problem, Table(1, {}, unobserved))

    @functools.cached_property
    def _shown(self) -> Mapping[Name, Array]:
        return {name: with_lists(self.problem, name, c) for name, c in self.columns.items()}

    @functools.cached_property
    def _names(self) -> NameIndex:
        return NameIndex(self.columns)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Whether rows were dropped, or time ran out."""
        cut_short = f"Time ran out after {len(self):,} rows."
        return (*self.dropped.warnings, *([cut_short] if self.outcome == "time-limit" else []))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the task and of every variable's values."""
        digest = hashlib.sha256(self.problem.fingerprint.encode())
        for name, variable in self.problem.schema.items():
            column, support = self.columns[name], variable.support
            numbers = support.codes(column) if isinstance(support, Finite) else column
            digest.update(np.ascontiguousarray(numbers).data)
        for counts in self.counts.values():
            digest.update(counts.astype(np.int64).tobytes())
        return digest.hexdigest()

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each simulation, which `from_columns` reads back."""
        return to_pandas(self._shown)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON: `columns` by name, which `from_columns` reads back, and `warnings`."""
        return json_ready({"columns": self._shown, "warnings": self.warnings})

    def _card(self) -> Card:
        rows = ((label(name), c.shape[1:], c.dtype) for name, c in self.columns.items())
        title = f"Bank of {len(self):,} rows"
        return Card(title, ("site", "shape", "type"), rows, len(self.columns), self.warnings)

    def __repr__(self) -> str:
        return f"<Bank of {len(self):,} rows and {len(self.columns):,} sites>"


def _without_empty_members(problem: Problem, table: Table) -> Table:
    """Each group ends at its last member that has any value, though not below the fewest."""
    counts: dict[Name, Array] = {}
    for plate in problem.plates:
        shape = table.members(problem, plate).shape
        given = [
            table.present[site].reshape(*shape, -1) for site in plate.sites if site in table.present
        ]
        last = (np.concatenate(given, -1).any(-1) * np.arange(1, shape[-1] + 1)).max(-1)
        counts[plate.name] = np.maximum(last, plate.fewest)
        if plate.parent is not None:
            outer = counts[problem.plates[plate.parent].name]
            counts[plate.name] *= np.arange(shape[-2]) < outer[..., None]
    return dataclasses.replace(table, counts=counts)


def _masked_where_absent(problem: Problem, table: Table, name: Name) -> Array:
    values, exists = table.values[name], table.exists(problem, name)
    if exists.all():
        return values.copy()
    first = values[:, *[slice(1)] * len(problem.plates_of[name])]
    return np.ma.masked_array(np.where(exists, values, first), ~exists)
