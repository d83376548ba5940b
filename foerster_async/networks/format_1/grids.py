"""Series and images: where they are, and their patches, neighbourhoods and stretches.

A *grid* is (*axes, channels) of slots or of columns, with -1 for none.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from foerster_async.data.layout import Layout
from foerster_async.model.supports import Array

_SHORTEST_AXIS = 12
_MOST_CHANNELS = 16
# By the number of axes:
_PATCHES = {1: (12, 8), 2: (5, 4)}  # size and stride
_REACH = {1: 4, 2: 2}
_STRETCHES = {1: 16, 2: 4}  # along each axis


@dataclass(frozen=True)
class Patches:
    """Overlapping windows on a series or an image, which share weights."""

    columns: Array
    """(patches, columns per patch), with -1 for none."""
    positions: Array
    """(patches, axes), from -1 to 1."""


def grids_of(layout: Layout) -> Iterator[Array]:
    """Arrays with the same long axes are channels of one grid, as are variables with an index."""
    order = np.argsort(layout.variable, kind="stable")
    sizes = np.bincount(layout.variable, minlength=len(layout.shapes))
    arrays: dict[tuple[int, ...], list[Array]] = defaultdict(list)
    indexed: dict[int, list[int]] = defaultdict(list)
    for slots, shape, index in zip(
        np.split(order, np.cumsum(sizes)[:-1]), layout.shapes, layout.indices, strict=True
    ):
        axes = [axis for axis, size in enumerate(shape) if size >= _SHORTEST_AXIS][:2]
        if axes and len(slots):
            grid = np.moveaxis(slots.reshape(shape), axes, range(len(axes)))
            arrays[grid.shape[: len(axes)]].append(grid.reshape(*grid.shape[: len(axes)], -1))
        elif index:
            indexed[index[-1]].extend(slots)
    if len(indexed) >= _SHORTEST_AXIS:
        steps = [indexed[index][:_MOST_CHANNELS] for index in sorted(indexed)]
        arrays[len(steps),].append(np.array(list(itertools.zip_longest(*steps, fillvalue=-1))).T)
    for channels in arrays.values():
        yield np.concatenate(channels, -1)[..., :_MOST_CHANNELS]


def _windows(grid: Array, size: int, stride: int) -> Array:
    axes = tuple(range(grid.ndim - 1))
    views = np.lib.stride_tricks.sliding_window_view(grid, (size,) * len(axes), axes)
    views = views[(slice(None, None, stride),) * len(axes)]
    return views.reshape(np.prod(views.shape[: len(axes)]), -1)


def patches_of(grid: Array) -> Patches:
    size, stride = _PATCHES[grid.ndim - 1]
    padding = [(0, (size - length) % stride) for length in grid.shape[:-1]]
    padded = np.pad(grid, [*padding, (0, 0)], constant_values=-1)
    ticks = [np.linspace(-1, 1, (length - size) // stride + 1) for length in padded.shape[:-1]]
    positions = np.stack(np.meshgrid(*ticks, indexing="ij"), -1)
    return Patches(_windows(padded, size, stride), positions.reshape(-1, len(ticks)))


def neighbourhoods(grid: Array) -> Array:
    """(positions, entries): all channels of what lies around each position."""
    reach = _REACH[grid.ndim - 1]
    padding = [(reach, reach)] * (grid.ndim - 1) + [(0, 0)]
    return _windows(np.pad(grid, padding, constant_values=-1), 2 * reach + 1, 1)


def stretches(grid: Array) -> Array:
    """Cuts each channel into a few equal *stretches*, and gives the number of each entry's."""
    sides = [*[_STRETCHES[grid.ndim - 1]] * (grid.ndim - 1), grid.shape[-1]]
    parts = [
        index * side // size
        for index, side, size in zip(np.indices(grid.shape), sides, grid.shape, strict=True)
    ]
    return np.asarray(np.ravel_multi_index(parts, sides))
