"""Columns of draws, and the views of them that users' functions are given."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from foerster_async.causal.finite_check import by_row
from foerster_async.data.bank import lookup
from foerster_async.data.frames import json_ready, to_pandas
from foerster_async.errors import InvalidValueError, UnknownNameError, UnsupportedError
from foerster_async.inference.summary import Statistics, Summary, describe
from foerster_async.model.names import Name, NameIndex, Names
from foerster_async.model.supports import Array
from foerster_async.runtime.display import Card, Displayed

MAX_VALUES = 2**32


class Draws(Mapping[Name, Array], Displayed):
    """`draws[name]` is a read-only array, draws first. A stem stacks its sites."""

    def __init__(
        self,
        columns: Mapping[Name, Array],
        where: str,
        absent: Mapping[Name, str] | None = None,
        warnings: tuple[str, ...] = (),
    ) -> None:
        """`absent` gives the reason for each site that has no column."""
        self.columns = {name: column.view() for name, column in columns.items()}
        for column in self.columns.values():
            column.flags.writeable = False  # worlds share what they have in common
        self.warnings = warnings
        self._where = where
        self._absent = absent or {}

    @functools.cached_property
    def _names(self) -> NameIndex:
        return NameIndex([*self.columns, *self._absent])

    def __getitem__(self, name: Name) -> Array:
        members = self._names.members(name, self._where)
        for member in members:
            if member in self._absent:
                raise UnknownNameError(
                    f"{self._where} has no value for {member!r}: {self._absent[member]}"
                )
        stacked = lookup(self.columns, self._names, name, self._where)
        if any(np.ma.isMaskedArray(self.columns[member]) for member in members):
            masks = {member: np.ma.getmaskarray(self.columns[member]) for member in members}
            mask = lookup(masks, self._names, name, self._where)
            return np.ma.masked_array(np.ma.getdata(stacked), mask)
        return stacked

    def __iter__(self) -> Iterator[Name]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    def summary(self, names: Names | None = None) -> Summary:
        """Mean, sd and quantiles of each element, or only of `names`."""
        rows: dict[str, Statistics] = {}
        for name in self if names is None else self._names.expand(names, "names"):
            column = self[name]
            reached = ~by_row(np.ma.getmaskarray(column))
            if reached.any():
                shown = np.ones(column.shape[1:], bool)
                rows |= describe(name, np.ma.getdata(column)[reached], shown, None)
        return Summary(rows, self.warnings)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each draw, and columns such as `state[3]`."""
        return to_pandas(self.columns)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON: `draws` by name, and `warnings`."""
        return json_ready({"draws": self.columns, "warnings": self.warnings})

    def _card(self) -> Card:
        return self.summary()._card(self._where)

    def __repr__(self) -> str:
        return self._card().text()


class SoFar(Mapping[Name, Any]):
    """The sites that a run has passed. A stem stacks those that it has so far, along `axis`."""

    def __init__(
        self,
        names: NameIndex,
        values: Mapping[Name, Any],
        lost: Mapping[Name, str],
        trials: Mapping[Name, int],
        axis: int,
    ) -> None:
        self._names = names
        self._values = values
        self._lost = lost
        self._trials = trials
        self._axis = axis

    def __getitem__(self, name: Name) -> Any:
        if name in self._values:
            if name in self._lost:
                raise UnsupportedError(f"A policy cannot read {name!r}: {self._lost[name]}")
            value = self._values[name]
            if name in self._trials:
                value = value[*[slice(None)] * self._axis, : self._trials[name]]
            return value.copy() if type(value) is np.ndarray and not self._axis else value
        members = self._names.members(name, "A policy")
        passed = [np.asarray(self[member]) for member in members if member in self._values]
        if not passed:
            raise UnknownNameError(
                f"A policy sees only the sites before its own, and {name!r} is not one of them."
            )
        stacked, axis = np.stack(passed, self._axis), self._axis
        if len(passed) < len(members):
            return stacked
        grid = self._names.stacked_shape(name)
        return stacked.reshape(*stacked.shape[:axis], *grid, *stacked.shape[axis + 1 :])

    def __iter__(self) -> Iterator[Name]:
        return (name for name in self._values if name not in self._lost)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Columns(dict[Name, Array]):
    """The columns that were read from `source`, so that each stem is stacked once."""

    def __init__(self, source: Mapping[Name, Array]) -> None:
        self.source = source

    def __missing__(self, name: Name) -> Array:
        return self.setdefault(name, self.source[name])


class Draw(Mapping[Name, Any]):
    """One row of some columns, with the types that a simulator's own values have."""

    __slots__ = ("_columns", "_row")

    def __init__(self, columns: Columns, row: int) -> None:
        self._columns = columns
        self._row = row

    def __getitem__(self, name: Name) -> Any:
        return at(self._columns[name], self._row)

    def __iter__(self) -> Iterator[Name]:
        return iter(self._columns.source)

    def __len__(self) -> int:
        return len(self._columns.source)


def at(column: Array, row: Any) -> Any:
    """A Python value, or an array that may be written into."""
    return column.item(row) if column.ndim == 1 and type(row) is int else column[row].copy()


def require_room(values: int) -> None:
    if values > MAX_VALUES:
        raise InvalidValueError(
            f"The answer would have {values:,} numbers, and the limit is {MAX_VALUES:,}. Use fewer "
            "draws, or several calls."
        )
