"""A layout as a tree of levels: the root, which holds all slots outside plates, and each plate.

Every level has *members*, and the root has one in each row. A member's slots are ordered by role:
targets, free slots, known inputs, embeddings. The first two kinds are drawn, in that order. Nothing
here depends on how many members a question has, so one set of weights serves any lengths.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from foerster_async.data.layout import (
    CONTEXT,
    FARTHEST,
    FREE,
    TARGET,
    Layout,
    PlateSlots,
    columns_per_slot,
)
from foerster_async.data.plates import LAG, all_plates
from foerster_async.model.supports import Array, Shape
from foerster_async.networks.arrays import Tensor, clipped, namespace

_MOST_COEFFICIENTS, _MOST_REGRESSORS = 128, 32
"""Each group solves equations of its own, so the second bounds a plate that is inside another."""
_WINDOW = 8
"""About so many neighbours' observed values are read directly, for each axis of a series."""


class OneHot:
    """From slots to *columns*: one for a continuous slot, and one a label for a finite one."""

    def __init__(self, classes: Array) -> None:
        widths = columns_per_slot(classes)
        self.first = np.concatenate([[0], np.cumsum(widths)])
        self.slot = np.repeat(np.arange(len(classes)), widths)
        self.size = len(self.slot)
        position = np.arange(self.size) - self.first[self.slot]
        self.label = np.where(classes[self.slot] > 0, position, -1)
        self.has_labels = bool(classes.any())

    def __call__(self, values: Tensor) -> Tensor:
        """Along axis 1. NaN stays NaN, and other numbers are kept within reach."""
        xp = namespace(values)
        near = clipped(values, FARTHEST)
        if not self.has_labels:
            return near
        values, label = values[:, self.slot], self.label.reshape(-1, *[1] * (values.ndim - 2))
        return xp.where((label < 0) | (values != values), near[:, self.slot], values == label)


@dataclass(frozen=True, eq=False)
class Level:
    plate: PlateSlots
    """At the lengths that the network was built for."""
    parent: int | None
    children: tuple[int, ...]
    order: Array
    """The positions of a member's slots, sorted by role."""
    role: Array
    classes: Array
    uniform: Array
    """`role`, `classes` and `uniform` describe a member's slots, sorted by `order`."""

    @functools.cached_property
    def targets(self) -> int:
        return int(np.count_nonzero(self.role == TARGET))

    @functools.cached_property
    def drawable(self) -> int:
        """The number of slots that can be drawn."""
        return int(np.count_nonzero(self.role <= FREE))

    @functools.cached_property
    def sequential(self) -> bool:
        """Whether members are drawn one after another, and not all at once."""
        return not self.plate.independent

    @functools.cached_property
    def positional(self) -> bool:
        """Whether each member has a fixed place, which may matter."""
        return self.plate.ordered and self.plate.fewest is None

    @functools.cached_property
    def differenced(self) -> bool:
        """Whether the encoder also reads each member's change from the one before."""
        return self.plate.ordered and self.plate.one_mechanism and not self.plate.image_width

    @functools.cached_property
    def outcomes(self) -> int:
        """The columns of a member that may be either observed or drawn."""
        return int(columns_per_slot(self.classes[self.targets : self.drawable]).sum())

    @functools.cached_property
    def regressors(self) -> int:
        """The columns that are known before those: its inputs, and the outcomes one step back."""
        inputs = int(columns_per_slot(self.classes[self.drawable :]).sum())
        return inputs + self.outcomes * self.differenced

    @functools.cached_property
    def regressed(self) -> bool:
        """Whether the encoder regresses the outcomes on the regressors, within each group."""
        small = 0 < self.outcomes * self.regressors <= _MOST_COEFFICIENTS
        small &= not self.parent or self.regressors <= _MOST_REGRESSORS
        return small and self.plate.one_mechanism and not self.children

    @functools.cached_property
    def block(self) -> Shape:
        """The members that the encoder joins into one block, along each axis."""
        plate = self.plate
        if self.children:
            return (1, 1) if plate.image_width else (1,)
        if not plate.ordered:
            return (plate.length if plate.fewest is None else min(plate.length, 16),)
        size = int(np.clip(2 ** round(math.log2(plate.length) / 2 - 1), 4, 64))
        if plate.image_width:
            return (math.isqrt(size),) * 2
        return (min(size, 8 if plate.one_mechanism else 16),)

    @functools.cached_property
    def window(self) -> Array:
        """(neighbours, axes): the offsets of the members whose observed values a member reads."""
        if not self.plate.ordered or self.parent is None:
            return np.zeros((0, 1), int)
        reach = 1 if self.plate.image_width else max(_WINDOW // max(len(self.role), 2), 1)
        offsets = itertools.product(range(-reach, reach + 1), repeat=len(self.block))
        return np.array([offset for offset in offsets if any(offset)])

    @functools.cached_property
    def lags(self) -> Array:
        """(neighbours, axes): the offsets of the earlier members whose draws a member reads."""
        if not (self.plate.ordered and self.sequential):
            return np.zeros((0, len(self.block)), int)
        return self.window[:4] if self.plate.image_width else -np.arange(1, LAG + 1)[:, None]


def plates_of(layout: Layout) -> list[PlateSlots]:
    """One for each level, the root first."""
    plates = all_plates(layout)
    outside = np.ones(layout.slots + 1, bool)
    for plate in plates:
        outside[plate.slots] = False
    return [PlateSlots(np.flatnonzero(outside[:-1])[None]), *plates]


def levels_of(layout: Layout) -> tuple[Level, ...]:
    """The root first, and each level before those inside it."""
    plates, levels = plates_of(layout), []
    parents = [None, *(0 if plate.parent is None else plate.parent + 1 for plate in plates[1:])]
    for number, plate in enumerate(plates):
        slots = plate.slots.max(tuple(range(plate.slots.ndim - 1)))
        order = np.argsort(layout.role[slots], kind="stable")
        children = tuple(child for child, parent in enumerate(parents) if parent == number)
        slots = slots[order]
        kinds = layout.role[slots], layout.classes[slots], np.isin(slots, layout.uniform)
        levels.append(Level(plate, parents[number], children, order, *kinds))
    return tuple(levels)


def root_inputs(layout: Layout, levels: tuple[Level, ...]) -> tuple[Array, Array]:
    """The slots that the root reads one by one: ordinary ones, and those of its embeddings.

    The former include series of fixed length, since a linear answer from all their values is cheap.
    """
    plates = plates_of(layout)
    own = plates[0].slots[0, levels[0].order]
    series = [
        plates[child].slots.ravel() for child in levels[0].children if levels[child].positional
    ]
    slots = np.concatenate([own, *series])
    slots = slots[(slots >= 0) & (layout.role[slots] != TARGET)]
    lengths = [plate.length_slot for plate in plates if plate.length_slot is not None]
    embedded = (layout.role[slots] == CONTEXT) & ~np.isin(slots, lengths)
    return slots[~embedded], slots[embedded]
