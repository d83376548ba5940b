"""Data sets as columns with gaps, intervals, and a count for each group."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from foerster_async.compiler.problem import Plate, Problem
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Shape
from foerster_async.parsing.containers import Index


@dataclass(frozen=True)
class Table:
    """A row for each data set. Its columns have the shapes of `problem.resized(table.lengths)`.

    A method that takes a problem accepts the original one and any resized one.
    """

    rows: int
    values: dict[Name, Array]
    """(rows, *shape) for each variable that was given. Where it is not present, it is a filler."""
    present: dict[Name, Array]
    """False at each gap, interval and absent member."""
    counts: dict[Name, Array] = field(default_factory=dict)
    """For each plate, (rows, *outer lengths). A count is zero inside an absent outer member."""
    index: Index = None
    """The labels of the rows, if they came from pandas."""
    lengths: dict[Name, int] = field(default_factory=dict)
    """The length of each plate's axis. One that is left out is the problem's own."""
    labels: dict[Name, Array] = field(default_factory=dict)
    """For each labelled plate, (rows, *outer lengths, length) objects, and None for no label."""
    bounds: dict[Name, tuple[Array, Array]] = field(default_factory=dict)
    """The two ends of each `between`, in the column's shape, and NaN for every other element."""
    given_positions: dict[Name, Array] = field(default_factory=dict)
    """For each plate whose members were sorted after reading, where each of them came from."""
    unused: tuple[Name, ...] = ()
    """The headings of columns that named no site, and were left out."""

    def part(self, rows: slice) -> "Table":
        """Some of the rows, without copying them."""
        return self if rows == slice(0, self.rows) else self._of_rows(rows, range(self.rows)[rows])

    def take(self, rows: Array) -> "Table":
        """The rows at these positions."""
        return self._of_rows(rows, rows)

    def _of_rows(self, rows: slice | Array, positions: range | Array) -> "Table":
        def picked(columns: Mapping[Name, Array]) -> dict[Name, Array]:
            return {name: column[rows] for name, column in columns.items()}

        bounds = {name: (low[rows], high[rows]) for name, (low, high) in self.bounds.items()}
        return Table(
            len(positions),
            picked(self.values),
            picked(self.present),
            picked(self.counts),
            None,
            self.lengths,
            picked(self.labels),
            bounds,
            picked(self.given_positions),
            self.unused,
        )

    def length(self, plate: Plate) -> int:
        """The length of a plate's axis in these columns."""
        return self.lengths.get(plate.name, plate.most)

    def counts_of(self, problem: Problem, plate: Plate) -> Array:
        """(rows, *outer lengths): how many members each group has.

        Where `counts` does not say, a plate is full if any of its sites has a column.
        """
        if plate.name in self.counts:
            return self.counts[plate.name]
        whole = any(name in self.present for name in plate.sites)
        count = self.length(plate) if whole else min(plate.fewest, self.length(plate))
        if plate.parent is None:
            return np.full(self.rows, count)
        return count * self.members(problem, problem.plates[plate.parent])

    def members(self, problem: Problem, plate: Plate) -> Array:
        """(rows, *outer lengths, length): which members of a plate exist."""
        return np.arange(self.length(plate)) < self.counts_of(problem, plate)[..., None]

    def exists(self, problem: Problem, name: Name) -> Array:
        """(rows, *shape): which elements of a variable are part of each row, and no padding."""
        plates = problem.plates_of[name]
        own = problem.schema[name].shape[len(plates) :]
        if not plates:
            return np.broadcast_to(True, (self.rows, *own))
        members = self.members(problem, plates[-1])
        return np.broadcast_to(members[..., *[None] * len(own)], members.shape + own)

    def padded(self, problem: Problem) -> "Table":
        """With room for the most members that `problem` allows."""
        return self.resized(problem, {plate.name: plate.most for plate in problem.plates})

    def trimmed(self, problem: Problem) -> "Table":
        """With room for just the longest counts of its own rows."""
        longest = {p.name: int(self.counts_of(problem, p).max(initial=1)) for p in problem.plates}
        return self.resized(problem, longest)

    def resized(self, problem: Problem, lengths: Mapping[Name, int]) -> "Table":
        """With these lengths for the plates named. Members past a shorter length are dropped."""
        old = {plate.name: self.length(plate) for plate in problem.plates}
        new = {name: lengths.get(name, length) for name, length in old.items()}
        if new == old and self.lengths.keys() == old.keys():
            return self
        shapes: dict[Name, Shape] = {}
        for plate in problem.plates:
            outer = () if plate.parent is None else shapes[problem.plates[plate.parent].name]
            shapes[plate.name] = (*outer, new[plate.name])
        counts = {
            p.name: _fitted(
                np.minimum(self.counts_of(problem, p), new[p.name]), shapes[p.name][:-1], 0
            )
            for p in problem.plates
        }

        def by_site(columns: Mapping[Name, Array], filler: object) -> dict[Name, Array]:
            return {
                name: _fitted(column, tuple(new[p.name] for p in problem.plates_of[name]), filler)
                for name, column in columns.items()
            }

        lows, highs = (
            by_site({n: b[end] for n, b in self.bounds.items()}, np.nan) for end in (0, 1)
        )
        return dataclasses.replace(
            self,
            values=by_site(self.values, _LAST),
            present=by_site(self.present, False),
            counts=counts,
            lengths=new,
            labels={n: _fitted(each, shapes[n], None) for n, each in self.labels.items()},
            bounds={name: (lows[name], highs[name]) for name in self.bounds},
            given_positions={n: _fitted(p, shapes[n], 0) for n, p in self.given_positions.items()},
        )


_LAST = object()
"""As a filler, it copies the last member, which is a valid value of any type."""


def _fitted(column: Array, lengths: Shape, filler: object) -> Array:
    """A column whose axes after the rows are cut or padded to `lengths`."""
    column = column[:, *map(slice, lengths)]
    shape = (len(column), *lengths, *column.shape[1 + len(lengths) :])
    if shape == column.shape:
        return column
    if filler is _LAST:
        return np.pad(
            column, [(0, a - b) for a, b in zip(shape, column.shape, strict=True)], "edge"
        )
    padded = np.full(shape, filler, column.dtype)
    padded[tuple(map(slice, column.shape))] = column
    return padded


def row_words(row: int, index: Index) -> str:
    """A row by its position, and by its label where that differs."""
    shown = row if index is None else index[row : row + 1].tolist()[0]
    return f"row {row}" + ("" if str(shown) == str(row) else f" (labelled {shown!r})")
