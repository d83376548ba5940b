"""What a network knows of a task: a row of scalar slots, with their roles, graph and plates."""

import functools
import hashlib
import math
from dataclasses import dataclass, fields, is_dataclass

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array, Shape

TARGET, FREE, KNOWN, CONTEXT = range(4)
"""Roles: never observed; either; always observed; observed or absent, but never drawn."""
EDGE = math.sqrt(3)
"""A uniform slot lies between -EDGE and EDGE, which gives it a variance of one."""
FARTHEST = 30.0
"""No network is shown a standardised value beyond this."""


@dataclass(frozen=True, eq=False)
class PlateSlots:
    """The slots of one plate: of trials, groups, the steps of a series or an image's pixels."""

    slots: Array
    """(*lengths of the enclosing plates, members, slots of one member), with -1 for none."""
    parent: int | None = None
    """The position of the enclosing plate."""
    fewest: int | None = None
    """The fewest members in a row, or None if every row has them all."""
    ordered: bool = False
    independent: bool = True
    """Whether the members are independent of each other, given all that lies outside."""
    one_mechanism: bool = True
    """Whether the same code makes each member. It need not for the elements of an array."""
    image_width: int | None = None
    """The members in one line, if they form an image."""
    length_slot: int | None = None
    """For a list, the slot that holds log(1 + its length). Later members are padding."""

    @property
    def length(self) -> int:
        return self.slots.shape[-2]


@dataclass(frozen=True, eq=False)
class Layout:
    """Each element of each variable is a slot, in program order and then in C order.

    A row holds one number a slot: a standardised value, or the code of a label. Layouts are equal
    only if all their fields are, so compiled code is never reused for another graph.
    """

    variable: Array
    """(slots,) the variable that each slot belongs to."""
    classes: Array
    """(slots,) the number of labels, or 0 for a continuous slot."""
    role: Array
    """(slots,) TARGET, FREE, KNOWN or CONTEXT."""
    shapes: tuple[Shape, ...]
    """For each variable, the shape that its slots form."""
    indices: tuple[tuple[int, ...], ...]
    """For each variable, the integers in its name: (3,) for ("state", 3)."""
    mechanisms: tuple[int, ...]
    """For each variable, a number shared by those with the same expression."""
    cliques: tuple[tuple[int, ...], ...]
    """Sets of variables that all attend to one another."""
    parents: tuple[tuple[int, ...], ...] | None
    """For each variable its parents, if the variables form a sparse Bayesian network."""
    exchangeable: tuple[Array, ...] = ()
    """Symmetries that the compiler found: each is (members, slots of one member)."""
    plates: tuple[PlateSlots, ...] = ()
    """Those of `repeat` and `scan` in the problem's order, and then those of lists."""
    uniform: tuple[int, ...] = ()
    """The slots whose prior is uniform. They are kept on their own scale, from -EDGE to EDGE."""
    stems: tuple[int, ...] = ()
    """For each variable, a number shared by those whose names differ only in their integers."""
    elementwise: tuple[int, ...] = ()
    """The variables whose elements are independent of each other, given their parents."""
    hidden_causes: bool = False
    """Whether something that is no variable may join those that the graph keeps apart."""

    @property
    def slots(self) -> int:
        return len(self.variable)

    @functools.cached_property
    def columns(self) -> int:
        """The width of a row in which labels are one-hot."""
        return int(columns_per_slot(self.classes).sum())

    @functools.cached_property
    def drawable(self) -> Array:
        return self.role <= FREE

    @functools.cached_property
    def first_slots(self) -> Array:
        """Where each variable begins, and then where the last ends."""
        return np.searchsorted(self.variable, np.arange(len(self.shapes) + 1))

    @property
    def repeated(self) -> tuple[PlateSlots, ...]:
        """The plates of `repeat` and `scan`."""
        return tuple(plate for plate in self.plates if plate.length_slot is None)

    def slots_in(self, other: "Layout", beyond: int | None = -1) -> Array:
        """For each slot, the same one in a layout whose plates have other lengths.

        A member that `other` lacks gets `beyond`, or else the slots of the last member there.
        """
        parts = []
        for shape, theirs, first in zip(self.shapes, other.shapes, other.first_slots, strict=False):
            slots = first + np.arange(math.prod(theirs)).reshape(theirs)
            if shape != theirs:
                slots = slots[tuple(map(slice, shape))]
                padding = [(0, size - has) for size, has in zip(shape, slots.shape, strict=True)]
                slots = (
                    np.pad(slots, padding, "edge")
                    if beyond is None
                    else np.pad(slots, padding, constant_values=beyond)
                )
            parts.append(slots.ravel())
        return np.concatenate(parts)

    def as_normal(self, values: Array) -> Array:
        """(..., slots) with each uniform slot as its probit, for what cannot work within bounds."""
        if not self.uniform:
            return values
        values = values.copy()
        values[..., self.uniform] = scipy.special.ndtri(fractions_of(values[..., self.uniform]))
        return values

    def as_uniform(self, values: Array) -> Array:
        """The inverse of `as_normal`."""
        if not self.uniform:
            return values
        values = values.copy()
        values[..., self.uniform] = EDGE * scipy.special.erf(values[..., self.uniform] * 0.5**0.5)
        return values

    @functools.cached_property
    def digest(self) -> str:
        def plain(value: object) -> object:
            if isinstance(value, np.ndarray):
                return value.shape, hashlib.sha256(value.astype(np.int64).tobytes()).digest()
            if is_dataclass(value):
                return [plain(getattr(value, field.name)) for field in fields(value)]
            if isinstance(value, tuple) and value and not isinstance(value[0], int | tuple):
                return [plain(part) for part in value]
            return value

        return hashlib.sha256(repr(plain(self)).encode()).hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.digest == other.digest


def columns_per_slot(classes: Array) -> Array:
    """How many one-hot columns each slot takes: one if it is continuous, or else one a label."""
    return np.maximum(classes, 1)


def fractions_of(values: Array) -> Array:
    """How far uniform slots lie from their lower bound to their upper one, and never on either."""
    return (0.5 + values.astype(float) * (0.5 / EDGE)).clip(1e-12, 1 - 1e-12)
