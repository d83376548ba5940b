"""A cell is one whole number that names an element: the array that owns it, and its flat position.

Indexing, stacking and reshaping an array of cells shows where elements go, without moving any.
"""

import math

import numpy as np

from foerster_async.model.supports import Array, Shape

_SHIFT = 32


def new_cells(owner: int, shape: Shape) -> Array:
    """The cells of all the elements of one array."""
    first = owner << _SHIFT
    return np.arange(first, first + math.prod(shape)).reshape(shape)


def owner_of(cell: int) -> int:
    return cell >> _SHIFT


def by_owner(cells: Array) -> list[tuple[int, Array, Array]]:
    """Each owner in order of first appearance: its flat places in `cells`, and in its own array."""
    flat = np.ravel(cells)
    owners, positions = flat >> _SHIFT, flat & ((1 << _SHIFT) - 1)
    if not flat.size or owners.min() == owners.max():
        return [(owner, np.arange(flat.size), positions) for owner in owners[:1]]
    order = np.argsort(owners, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
    groups.sort(key=lambda places: places[0])
    return [(owners[places[0]], places, positions[places]) for places in groups]
