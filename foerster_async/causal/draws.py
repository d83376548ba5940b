"""The draws of a world, a prediction or a source."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from foerster_async.data.bank import lookup
from foerster_async.data.frames import json_ready, to_pandas
from foerster_async.data.members import Members
from foerster_async.errors import InvalidValueError, UnknownNameError
from foerster_async.inference import exports
from foerster_async.inference.summary import Statistics, Summary, describe
from foerster_async.model.names import Name, NameIndex, Names, as_name
from foerster_async.model.supports import Array
from foerster_async.runtime.display import Card, Displayed

MAX_VALUES = 2**32


class Draws(Mapping[Name, Array], Displayed):
    """`draws[name]` is a read-only array, draws first. A stem stacks its sites.

    Where groups differ in their counts, the array is masked past the end of each.
    """

    def __init__(
        self,
        columns: Mapping[Name, Array],
        where: str,
        absent: Mapping[Name, str] | None = None,
        warnings: tuple[str, ...] = (),
        members: Members | None = None,
    ) -> None:
        """`where` is its title, and `absent` gives the reason for each site that has no column."""
        self.columns = {
            name: (members.without_absent(name, column) if members else column).view()
            for name, column in columns.items()
        }
        for column in self.columns.values():
            column.flags.writeable = False  # worlds share what they have in common
        self.warnings = warnings
        self.members = members
        """The counts and labels of its plates, if it comes from the posterior's own simulator."""
        self._where = where
        self._absent = absent or {}

    @functools.cached_property
    def _names(self) -> NameIndex:
        return NameIndex([*self.columns, *self._absent])

    @property
    def labels(self) -> Mapping[Name, list[Any]]:
        """For each `repeat` and `scan`, its members' labels in the order of its axis."""
        return self.members.labels if self.members else {}

    def __getitem__(self, name: Name) -> Array:
        name = self._names.find(as_name(name)) or name
        sites = self._names.members(name, self._where)
        for site in filter(self._absent.__contains__, sites):
            raise UnknownNameError(f"{self._where} has no value for {site!r}: {self._absent[site]}")
        return lookup({site: self._shown(site) for site in sites}, self._names, name, self._where)

    def _shown(self, name: Name) -> Array:
        column = self.columns[name]
        return self.members.shown(name, column) if self.members else column

    def __iter__(self) -> Iterator[Name]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    def summary(
        self, names: Names | None = None, *, hdi: float | None = None, mode: bool = False
    ) -> Summary:
        """The mean, sd and quantiles of each element.

        Args:
            names: The sites or stems to summarise, by default all.
            hdi: A probability. It adds the shortest interval that holds this share of the draws.
            mode: Adds the value at which the draws are densest.
        """
        rows: dict[str, Statistics] = {}
        for name in self if names is None else self._names.expand(names, "names"):
            column = self[name]
            if np.ma.isMaskedArray(column):  # a boundary need not reach a site in every draw
                column = column[~np.ma.getmaskarray(column).reshape(len(column), -1).all(1)]
            if len(column):
                shown = np.ones(column.shape[1:], bool)
                rows |= describe(name, column, shown, members=self.members, hdi=hdi, mode=mode)
        return Summary(rows, self.warnings, "", hdi)

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each draw, and columns such as `subject[level,Ann]`."""
        return to_pandas({name: self[name] for name in self}, self.members)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON: `draws` by name, `warnings`, and the `labels` of any plates."""
        labels = {"labels": self.labels} if self.labels else {}
        return json_ready({"draws": dict(self), "warnings": self.warnings, **labels})

    def to_arviz(
        self, dims: exports.Dims | None = None, coords: Mapping[str, Any] | None = None
    ) -> exports.Container:
        """The draws as the group `posterior` of ArviZ's container.

        Args:
            dims: Names for the axes of some sites. Those of plates are named already.
            coords: Labels for the entries of some axes.
        """
        return exports.of_draws({None: self.columns}, self.members, dims, coords)

    def _card(self) -> Card:
        return self.summary()._card(self._where)

    def __repr__(self) -> str:
        return self._card().text()


def require_room(values: int) -> None:
    if values > MAX_VALUES:
        raise InvalidValueError(
            f"The answer would have {values:,} numbers, and the limit is {MAX_VALUES:,}. Use fewer "
            "draws, or several calls."
        )
