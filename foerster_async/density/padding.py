"""Pads plates to a few lengths, so that data sets of similar sizes share one compiled density.

In a padded model every element of a plate's site has room for a coordinate. Which of them exist,
were observed or are unknown is then data, and not a part of the compiled code.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Site
from foerster_async.density.roles import Role, Unknowns, numbered
from foerster_async.model.axes import Axis
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Shape

SHORTEST, LONG = 4, 64
"""There are two padded lengths to each doubling, and from `LONG` on four: by then evaluating the
padding costs more than compiling."""


def padded_length(length: int, declared: Axis) -> int:
    """The room for `length` members in a plate that the simulator `declared`."""
    step = max((1 << length.bit_length()) // (8 if length >= LONG else 4), 1)
    padded = max(math.ceil(length / step) * step, SHORTEST)
    return min(padded, declared.most) if length <= declared.most else padded


def padded_unknowns(
    unknowns: Unknowns, sites: Sequence[Site], declared: Mapping[Name, Axis]
) -> Unknowns:
    """The structure that `unknowns` share with all data sets that fit into the padded `sites`."""

    def padded(role: Role, site: Site) -> Role:
        axes = (declared[axis.name] for axis in site.plates)
        unmasked = role.whole and all(axis.fewest == axis.most for axis in axes)
        if not site.plates or (unmasked and site.shape == role.site.shape):
            return dataclasses.replace(role, site=site)
        everywhere, nowhere = np.ones(site.shape, bool), np.zeros(site.shape, bool)
        free = everywhere if role.free.any() else nowhere
        role = dataclasses.replace(role, exists=everywhere, seen=nowhere, censored=nowhere)
        return dataclasses.replace(role, site=site, free=free, whole=False)

    roles, size = numbered({i: padded(role, sites[i]) for i, role in unknowns.roles.items()}, ())
    guards = {index: np.ones(sites[index].shape, bool) for index in unknowns.guards}
    return dataclasses.replace(unknowns, roles=roles, guards=guards, size=size, members={})


def pad(array: Array, shape: Shape, filler: Any = 0) -> Array:
    """`array` in the leading corner of an array of `shape`."""
    if array.shape == shape:
        return array
    padded = np.full(shape, filler, array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def like_first(array: Array, usable: Array, depth: int, otherwise: Any) -> Array:
    """Each element that is not `usable` copied from the first member in which it is.

    The first `depth` axes are plates. Padding that resembles real members keeps the simulator's
    arithmetic finite there, and with it the gradient.
    """
    members, mask = (each.reshape(-1, *array.shape[depth:]) for each in (array, usable))
    first = np.take_along_axis(members, mask.argmax(0)[None], 0)[0, ...]
    return np.where(usable, array, np.where(mask.any(0), first, otherwise))
