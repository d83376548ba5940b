"""The variables of a problem as one row of numbers, in the user's own units where it has any."""

import functools
import math
from collections.abc import Iterable, Mapping

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.transforms import transform_for
from foerster_async.data.values import typed
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Finite, limits


class Numbers:
    """A label is its code, and a constrained array such as a simplex is its free real values."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.transforms = {name: transform_for(v.support) for name, v in problem.schema.items()}
        self.places: dict[Name, slice] = {}
        self.size = 0
        for name, transform in self.transforms.items():
            self.places[name] = slice(self.size, self.size + math.prod(transform.shape))
            self.size = self.places[name].stop
        self._in_units = {
            name
            for name, variable in problem.schema.items()
            if self.transforms[name].shape == variable.shape
            and not (variable.support.event_axes or isinstance(variable.support, Finite))
        }

    def of(self, columns: Mapping[Name, Array], rows: int) -> Array:
        """(rows, size), with zeros for the variables that `columns` lacks and for padding."""
        numbers = np.zeros((rows, self.size))
        for name in self.places.keys() & columns.keys() if rows else ():
            column = columns[name]
            own = column if name in self._in_units else self.transforms[name].forward(column)
            numbers[:, self.places[name]] = np.reshape(own, (rows, -1))
        return np.nan_to_num(numbers, copy=False)

    def reals(self, numbers: Array, chosen: Array) -> Array:
        """The `chosen` places of rows of numbers, each moved to the whole real line."""
        reals = numbers.copy()
        for name in self._in_units.intersection(self.names(chosen)):
            own = reals[:, self.places[name]]
            own[:] = self.transforms[name].forward(self._shaped(numbers, name)).reshape(own.shape)
        return reals[:, chosen]

    def columns(self, reals: Array, chosen: Array) -> dict[Name, Array]:
        """The variables that have `chosen` places, from the real values of those places."""
        whole = np.zeros((len(reals), self.size))
        whole[:, chosen] = reals
        return {n: self.transforms[n].inverse(self._shaped(whole, n)) for n in self.names(chosen)}

    def values(self, numbers: Array, names: Iterable[Name]) -> dict[Name, Array]:
        """The inverse of `of`, for these variables."""
        columns = {}
        for name in names:
            own, support = self._shaped(numbers, name), self.problem.schema[name].support
            in_units = name in self._in_units
            columns[name] = typed(own, support) if in_units else self.transforms[name].inverse(own)
        return columns

    def names(self, chosen: Array) -> list[Name]:
        return [name for name, place in self.places.items() if chosen[place].any()]

    def mask_of(self, names: Iterable[Name]) -> Array:
        mask = np.zeros(self.size, bool)
        for name in names:
            mask[self.places[name]] = True
        return mask

    def mask(self, present: Mapping[Name, Array], rows: int) -> Array:
        """(rows, size) from each variable's elementwise mask. A constrained array goes whole."""
        mask = np.zeros((rows, self.size), bool)
        for name, seen in present.items():
            mask[:, self.places[name]] = self.transforms[name].mask(seen).reshape(rows, -1)
        return mask

    @functools.cached_property
    def classes(self) -> Array:
        """For each place, its number of labels, or 0."""
        classes = np.zeros(self.size, int)
        for name, variable in self.problem.schema.items():
            if isinstance(variable.support, Finite):
                classes[self.places[name]] = len(variable.support.values)
        return classes

    @functools.cached_property
    def continuous(self) -> Array:
        """The places that hold neither a label nor a count."""
        schema = self.problem.schema
        floats = [name for name, variable in schema.items() if variable.support.dtype.kind == "f"]
        return self.mask_of(floats) & (self.classes == 0)

    @functools.cached_property
    def bounded(self) -> Array:
        """The places whose real values are probits between two bounds."""
        bounded = np.zeros(self.size, bool)
        for name in self._in_units:
            support = self.problem.schema[name].support
            low, high = limits(support)
            both = np.isfinite(low) & np.isfinite(high) & (support.dtype.kind == "f")
            bounded[self.places[name]] = np.broadcast_to(both, support.shape).ravel()
        return bounded

    def _shaped(self, numbers: Array, name: Name) -> Array:
        return numbers[:, self.places[name]].reshape(len(numbers), *self.transforms[name].shape)
