"""What a network knows of a task: a row of scalar slots, with their roles and their graph."""

import functools
import hashlib
from dataclasses import dataclass, fields

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array

TARGET, FREE, KNOWN, CONTEXT = range(4)
"""Roles: never observed; either; always observed; observed or absent, but never drawn."""
_LARGEST_SHARE = 0.5 - 1e-12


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
    shapes: tuple[tuple[int, ...], ...]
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
    """Groups, each (members, slots per member), whose members can be permuted freely."""
    trials: tuple[tuple[int, int], ...] = ()
    """For each `repeat`, its group's position in `exchangeable` and its fewest members. Members are
    independent given the other slots. An absent one is neither observed nor wanted."""
    boxed: tuple[int, ...] = ()
    """The slots that hold exactly the probit of a value spread evenly between two bounds."""

    @property
    def slots(self) -> int:
        return len(self.variable)

    @functools.cached_property
    def digest(self) -> str:
        def plain(value: object) -> object:
            if isinstance(value, tuple) and value and isinstance(value[0], np.ndarray):
                return [part.tolist() for part in value]
            return value.tolist() if isinstance(value, np.ndarray) else value

        described = [plain(getattr(self, field.name)) for field in fields(self)]
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.digest == other.digest


def fractions_of(shares: Array) -> Array:
    """How far each value lies from its lower bound to its upper one, and never on either.

    A boxed slot's *share* is its value less the middle, over the width: from -1/2 to 1/2.
    """
    return 0.5 + shares.astype(float).clip(-_LARGEST_SHARE, _LARGEST_SHARE)


def probits_of(shares: Array) -> Array:
    return scipy.special.ndtri(fractions_of(shares))


def shares_of(probits: Array) -> Array:
    return scipy.special.ndtr(probits.astype(float)) - 0.5
