"""The members of one data set's plates, for showing results: counts, labels and headings."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Plate, Problem
from foerster_async.data.tables import Table
from foerster_async.errors import UnknownNameError
from foerster_async.model import supports
from foerster_async.model.names import Name, label, parts, suggest
from foerster_async.model.supports import Array, Shape
from foerster_async.parsing.arrangement import member_words
from foerster_async.parsing.containers import objects
from foerster_async.parsing.sites import Place


class Members:
    """Which members the one row of `table` has in each of the plates of `problem`.

    Columns given to it have a first axis of draws. It takes any name: one that lies in no plate is
    left as it is.
    """

    def __init__(self, problem: Problem, table: Table) -> None:
        self.problem = problem
        self.table = table.trimmed(problem) if problem.plates else table

    def plates_of(self, name: Name) -> tuple[Plate, ...]:
        """The plates of a site, outermost first."""
        problem = self.problem
        if name in problem.plates_of or name not in problem.hidden:
            return problem.plates_of[name]
        path = parts(name)
        return tuple(p for p in problem.plates if path[: len(parts(p.name))] == parts(p.name))

    def exists(self, name: Name) -> Array:
        """Along the axes of a site's plates, which members exist."""
        plates = self.plates_of(name)
        return self.table.members(self.problem, plates[-1])[0] if plates else np.array(True)

    def cut(self, name: Name, column: Array) -> Array:
        """A site's column, without the padding past the longest count of each plate."""
        plates = self.plates_of(name)
        return column[:, *(slice(self.table.length(p)) for p in plates)] if plates else column

    def without_absent(self, name: Name, column: Array) -> Array:
        """As `cut`, and masked at the absent members if groups differ in their counts.

        Under the mask numbers are NaN where their type allows, since `np.asarray` drops a mask.
        """
        column = self.cut(name, column)
        if len(self.plates_of(name)) < 2 or (exists := self.exists(name)).all():
            return column
        absent = ~exists[..., *[None] * (column.ndim - 1 - exists.ndim)]
        values = np.ma.getdata(column)
        if values.dtype.kind == "f":  # an observed site repeats one draw, and need not be copied
            distinct = values if values.strides[0] else values[:1]
            values = np.broadcast_to(np.where(absent, np.nan, distinct), column.shape)
        mask = absent | np.ma.getmask(column)
        return np.ma.masked_array(values, np.broadcast_to(mask, column.shape))

    def shown(self, name: Name, column: Array) -> Array:
        """A site's column as users get it: without absent members, and with lists as lists."""
        return self.without_absent(name, with_lists(self.problem, name, column))

    @functools.cached_property
    def labels(self) -> Mapping[Name, list[Any]]:
        """For each plate, a list of its members' labels, in a list for each outer member.

        Members that were given with no labels are numbered from zero.
        """
        found = _Labels()
        for plate in self.problem.plates:
            exists = self.table.members(self.problem, plate)[0]
            found[plate.name] = _ragged_lists(self.label_array(plate), exists)
        return found

    def label_array(self, plate: Plate) -> Array:
        """(*outer lengths, length): each member's label, or else its position."""
        shape = self.table.members(self.problem, plate).shape[1:]
        positions = np.broadcast_to(np.arange(shape[-1]).astype(object), shape)
        if (labels := self.table.labels.get(plate.name)) is None:
            return positions
        return np.where(labels[0] == np.array(None), positions, labels[0])

    def headings(self, name: Name, shape: Shape) -> dict[str, tuple[int, ...]]:
        """Each existing element's heading, such as `subject[level,Ann,0]`, and its index."""
        plates = self.plates_of(name)[: len(shape)]
        own = list(itertools.product(*map(range, shape[len(plates) :])))
        return {
            label((*parts(name), *labels, *element)): (*member, *element)
            for member, labels in self._members(plates)
            for element in own
        }

    def _members(self, plates: Sequence[Plate]) -> Iterator[tuple[list[int], tuple[Any, ...]]]:
        """The index of each member of the last plate, and its label in each of the plates."""
        if not plates:
            return iter([([], ())])
        at = np.nonzero(self.table.members(self.problem, plates[-1])[0])
        labels = [self.label_array(p)[at[:depth]] for depth, p in enumerate(plates, 1)]
        return zip(np.transpose(at).tolist(), zip(*labels, strict=True), strict=True)

    def labelled_places(self) -> dict[str, Place]:
        """The element that each heading with a label stands for."""
        problem = self.problem
        return {
            heading: (name, element)
            for name, variable in problem.schema.items()
            if any(plate.name in self.table.labels for plate in problem.plates_of[name])
            for heading, element in self.headings(name, variable.shape).items()
        }


def with_lists(problem: Problem, name: Name, column: Array) -> Array:
    """The column of a `Sequence` as objects, each an array of its own length. Others stay."""
    support = problem.schema[name].support if name in problem.schema else None
    if not isinstance(support, supports.Sequence) or column.dtype == object:
        return column
    shape = column.shape[: -support.event_axes]
    distinct = np.ma.getdata(column if column.strides[0] else column[:1])
    lists = objects([support.unpadded(p) for p in distinct.reshape(-1, *support.event_shape)])
    lists = np.broadcast_to(lists.reshape(len(distinct), *shape[1:]), shape)
    if not np.ma.is_masked(column):
        return lists
    return np.ma.masked_array(lists, np.ma.getmaskarray(column).reshape(*shape, -1).all(-1))


class _Labels(dict[Name, list[Any]]):
    """An inner plate may also go by the last part of its name."""

    def __missing__(self, name: Name) -> list[Any]:
        found = [plate for plate in self if name in (label(plate), parts(plate)[-1])]
        if len(found) == 1:
            return self[found[0]]
        offer = suggest(name, self) if self else "The simulator has none."
        raise UnknownNameError(f"{name!r} is no repeat or scan. {offer}")


def _ragged_lists(items: Array, exists: Array) -> list[Any]:
    if items.ndim == 1:
        return items[exists].tolist()
    return [_ragged_lists(*group) for group in zip(items, exists, strict=True) if group[1].any()]


def member_of(
    problem: Problem, table: Table, name: Name, row: int, element: Sequence[int]
) -> tuple[str, int]:
    """Words such as " for subject 'Ann'" for an element's member, and how deep it lies."""
    axes = tuple(plate.axis for plate in problem.plates_of[name])
    return member_words(axes, table.labels, row, element), len(axes)
