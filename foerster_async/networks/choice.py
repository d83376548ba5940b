"""The backend that a task gets when the user names none. docs/backends.md has the measurements."""

import numpy as np

from foerster_async.data.layout import FREE, TARGET, Layout
from foerster_async.networks.contract import Backend
from foerster_async.networks.diffusion import GSDM, MOST_CHANNELS, channels_of
from foerster_async.networks.flow import Flow

# GSDM is chosen once this many unknowns have an unknown parent. A bank needs fewer, since GSDM's
# shared weights help most when rows are scarce.
_LINKED_IN_A_BANK, _LINKED_IN_A_STREAM = 7, 24
_MOST_TARGETS_FOR_FLOW = 256


def default_backend(layout: Layout, rows: int | None) -> Backend:
    """`GSDM` for many unknowns that depend on one another, and `Flow` for the rest.

    `rows` is None for an endless stream. Without targets, the unknowns are taken to be the
    variables that have children.
    """
    if layout.plates or channels_of(layout) > MOST_CHANNELS:
        return Flow()
    parents, targets = layout.parents or (), layout.role == TARGET
    unknown = set(layout.variable[targets].tolist())
    if not unknown:
        free = set(layout.variable[layout.role == FREE].tolist())
        unknown = {parent for some in parents for parent in some} & free
    linked = sum(v in unknown and not unknown.isdisjoint(some) for v, some in enumerate(parents))
    many = linked >= (_LINKED_IN_A_STREAM if rows is None else _LINKED_IN_A_BANK)
    return GSDM() if many or np.sum(targets) > _MOST_TARGETS_FOR_FLOW else Flow()
