"""Tells the samplers which of a large model's coordinates are likely to be correlated."""

from collections import defaultdict

import numpy as np

from foerster_async.density.roles import Role, Unknowns
from foerster_async.density.transforms import Transform
from foerster_async.model.supports import Array
from foerster_async.samplers.metric import LARGEST_DENSE
from foerster_async.samplers.target import Blocks

MOST_SHARED, LARGEST_BLOCK = 16, 6
SMALLEST = 64
"""Up to this many coordinates, a dense metric is cheap and well estimated whatever the model."""


def blocks_of(unknowns: Unknowns) -> Blocks | None:
    """A block for each member of a plate, and for each row of an array. None if dense is better."""
    shared, by_plate, others = list[int](), defaultdict(list), list[Role]()
    for role in unknowns.roles.values():
        if role.columns is None:
            continue
        recentred, own = role.transform is Transform.RECENTRED, role.columns[role.placed]
        if role.site.plates:
            by_plate[role.site.plates].append(role)
        elif not recentred and len(shared) + len(own) <= MOST_SHARED:
            shared += own.tolist()
        else:
            others.append(role)
    # Recentring has made members independent of each other. Without it, only a dense metric can.
    members = (role for roles in by_plate.values() for role in roles)
    plain = others or any(role.transform is not Transform.RECENTRED for role in members)
    if unknowns.size <= (LARGEST_DENSE if plain else SMALLEST):
        return None
    tables = [np.hstack([_by_member(r, len(p)) for r in roles]) for p, roles in by_plate.items()]
    tables += [_by_member(role, min(role.placed.ndim, 1)) for role in others]
    tables = [each if each.shape[1] <= LARGEST_BLOCK else each.reshape(-1, 1) for each in tables]
    width = max(each.shape[1] for each in tables)
    rows = np.vstack(
        [np.pad(t, [(0, 0), (0, width - t.shape[1])], constant_values=-1) for t in tables]
    )
    return Blocks(np.array(shared, int), rows[(rows >= 0).any(1)])


def _by_member(role: Role, axes: int) -> Array:
    """A site's coordinates, with a row for each position along its first `axes`; -1 for none."""
    assert role.columns is not None
    columns = np.where(role.placed, role.columns, -1)
    return columns.reshape(np.prod(columns.shape[:axes], dtype=int), -1)
