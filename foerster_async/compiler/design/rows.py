"""Each row's design, as a function of the first part of its noise."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from foerster_async.compiler.design.variation import Variation
from foerster_async.model.axes import Axes
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Finite, Shape, Support

if TYPE_CHECKING:
    from foerster_async.compiler.problem import Problem


class DesignLevel(NamedTuple):
    """One plate, or the whole data set, with the columns that vary between its members."""

    plates: Axes
    parent: int | None
    variation: Variation


class Placement(NamedTuple):
    """Where the elements of one site come from."""

    level: int
    sources: tuple[tuple[int, Array | slice, slice], ...]
    """A level, some flat elements of the site, and their columns in that level. An element that
    is constant within each group comes from an outer level."""
    ascending: bool
    """Each value is a sorted vector."""


@dataclass(frozen=True, eq=False)
class DesignSampler:
    """Varies the examples of all `given` sites together, for plates of these `lengths`."""

    levels: tuple[DesignLevel, ...]
    """Each comes after its parent."""
    placements: Mapping[Name, Placement]
    supports: Mapping[Name, Support]
    """Of one member."""
    lengths: Mapping[Name, int]

    def resized(self, lengths: Mapping[Name, int]) -> "DesignSampler":
        return dataclasses.replace(self, lengths={**self.lengths, **lengths})

    @property
    def noise_width(self) -> int:
        return sum(map(self._width_of, self.levels))

    def _lengths_of(self, level: DesignLevel) -> Shape:
        return tuple(self.lengths[axis.name] for axis in level.plates)

    def _width_of(self, level: DesignLevel) -> int:
        *outer, length = self._lengths_of(level) or (1,)
        return math.prod(outer) * level.variation.noise_width(length)

    def draw(self, noise: Array) -> dict[Name, Array]:
        """The value of each site, for one row of noise or for a batch of rows."""
        rows, start = math.prod(noise.shape[:-1]), 0
        picks: list[Array] = []
        members: list[Array] = []
        for level in self.levels:
            groups = np.zeros(rows, int) if level.parent is None else picks[level.parent].ravel()
            lengths, stop = self._lengths_of(level), start + self._width_of(level)
            own = np.asarray(noise[..., start:stop], float)
            picked, values = level.variation.draw(groups, (lengths or (1,))[-1], own)
            picks.append(picked)
            members.append(values.reshape(*noise.shape[:-1], *lengths, values.shape[-1]))
            start = stop
        return {name: self._column(name, members) for name in self.placements}

    def _column(self, name: Name, members: list[Array]) -> Array:
        placement, support = self.placements[name], self.supports[name]
        leading = members[placement.level].shape[:-1]
        flat = np.empty((*leading, math.prod(support.shape)))
        for level, elements, columns in placement.sources:
            own = members[level][..., columns]
            flat[..., elements] = own.reshape(*own.shape[:-1], *[1] * (flat.ndim - own.ndim), -1)
        values = (np.sort(flat) if placement.ascending else flat).reshape(leading + support.shape)
        if isinstance(support, Finite):
            return support.labels[values.astype(int).ravel()].reshape(values.shape)
        return values.astype(support.dtype, copy=False)


class Given(Distribution):
    """Stands where a `given` site has no distribution. It uses no noise, and adds no density.

    `values()` is what it draws. Without them it draws a placeholder: one, or the first label.
    """

    def __init__(self, support: Support, values: Callable[[], Array] | None = None) -> None:
        self._support = support
        self._values = values

    @property
    def noise_shape(self) -> Shape:
        return (0,)

    @property
    def batch_shape(self) -> Shape:
        return self._support.shape

    def support(self, shape: Shape) -> Support:
        return self._support.with_shape(shape)

    def push(self, noise: Any) -> Any:
        if self._values is not None:
            values = self._values()
        else:
            support = self._support
            one = support.labels[:1] if isinstance(support, Finite) else np.ones(1, support.dtype)
            values = one[np.zeros(math.prod(noise.shape[:-1]), int)].reshape(noise.shape[:-1])
        return values if values.ndim else values.item()

    def log_prob(self, value: Any) -> Any:
        """Zero, but for a label that the examples lack, since no trace has followed that."""
        if isinstance(self._support, Finite):
            return np.where(self._support.contains(np.asarray(value)), 0.0, -np.inf)[()]
        return np.zeros(np.shape(value))[()]

    def __repr__(self) -> str:
        return "a given value"


def shuffled(
    problem: "Problem", columns: Mapping[Name, Array], rng: np.random.Generator
) -> Mapping[Name, Array]:
    """Simulated rows in which the first members of any `repeat` are a fair sample of them all.

    They are so already, except where the design keeps the members sorted, as by their times.
    """
    changed = dict(columns)
    for plate in problem.plates if problem.design else ():
        names = [name for name in plate.sites if name in columns]
        if problem.design and plate.name in problem.design.sorted_plates and names:
            axis = 1 + problem.plates_of[names[0]].index(plate)
            order = np.argsort(rng.random(columns[names[0]].shape[: axis + 1]), axis)
            index = (*np.indices(order.shape, sparse=True)[:-1], order)
            changed |= {name: changed[name][index] for name in names}
    return changed
