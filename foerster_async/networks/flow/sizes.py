"""How large a flow is, and how it is trained, when the user does not say."""

import functools
import math

import numpy as np

from foerster_async.data.layout import TARGET, Layout
from foerster_async.networks.contract import Hyperparameters

_TINY, _SMALL = 3, 6
"""Breadths up to which a task gets a smaller network."""
_FEW_ROWS, _PLENTY_OF_ROWS = 5000, 30_000
_FEW_TARGETS, _MANY_TARGETS = 2, 7
_FEW_SLOTS = 40
_LONG_ROW, _BATCH_COLUMNS = 1280, 2**19
"""Longer rows get small batches, or an update's working memory would be mapped afresh each time."""
_PASSES, _MOST_UPDATES = 100, 8000
_PRECISION_A_TARGET, _PRECISIONS = 5, (15, 50)
_SECONDS_A_MEMBER, _MOST_MEMBERS = 45, 5
"""A member overfits 10,000 rows in about so long, or sooner with many targets."""
_LONG_STREAM = 300
_LARGE_ENCODER = 256
"""Width times depth. Two flows of that size train within the memory of one part of a batch."""


def default_sizes(layout: Layout, rows: int | None, seconds: float | None) -> dict[str, int]:
    """`rows` is None for an endless stream, and `seconds` where the budget names no time."""
    breadth, targets = _breadth(layout), _breadth(layout, TARGET)
    sizes = {"width": 64, "depth": 2, "decoder_width": 32, "components": 8, "members": 1}
    plenty = rows is None or rows >= _PLENTY_OF_ROWS
    if breadth <= _TINY:
        sizes |= {"width": 32, "decoder_width": 16}
    elif 0 < targets <= _FEW_TARGETS and not layout.trials:
        sizes["components"] = 16
    elif targets >= _MANY_TARGETS and not plenty:
        # A bank cannot show fine shapes in so many dimensions.
        sizes |= {"decoder_width": 16, "components": 4}
    if breadth > _SMALL and (rows is None or rows >= _FEW_ROWS):
        sizes["depth"] = 5 if plenty else 2 if targets >= _MANY_TARGETS else 4
    if seconds is not None:
        # Time as a task of the usual size would see it.
        seconds /= max(layout.slots / _FEW_SLOTS, 1)
        if rows is not None:
            each = _SECONDS_A_MEMBER * max(rows, _FEW_ROWS) / 10_000
            each /= 3 if targets >= _MANY_TARGETS else 1
            sizes["members"] = int(np.clip(seconds // each, 1, _MOST_MEMBERS))
        if plenty and seconds >= _LONG_STREAM * sizes["members"] and breadth > _TINY:
            sizes |= {"width": 96, "decoder_width": 48}
    return sizes


def default_recipe(
    layout: Layout, rows: int | None, width: int, depth: int, members: int
) -> Hyperparameters:
    rate = 0.01 * min(64 / width, 1) * min(2.5 / depth, 1)
    batch = 512 if layout.slots <= _TINY else 256 if layout.slots <= _FEW_SLOTS else 128
    if (columns := int(np.maximum(layout.classes, 1).sum())) > _LONG_ROW:
        batch = int(np.clip(1 << (_BATCH_COLUMNS // columns).bit_length() >> 1, 2, 32))
    # A label says less in each row than a number does, and trials come in many counts.
    harder = 3 if layout.classes[layout.role == TARGET].any() else 2 if layout.trials else 1
    updates = min(500 * max(_breadth(layout), _TINY) * harder, _MOST_UPDATES)
    size = members * max(width * depth / _LARGE_ENCODER, 1)
    recipe = functools.partial(
        Hyperparameters, batch, rate, parts=2 ** max(math.ceil(math.log2(size / 2)), 0)
    )
    if rows is None and updates == _MOST_UPDATES:  # what is left at the end is mostly noise
        return recipe(updates, average_span=500, annealed=0.95)
    if rows is None:
        return recipe(updates)
    updates = min(max(_PASSES * rows // batch, 300), 2 * updates)
    # The penalty is a normal prior on the weights. Unlike decay, it yields to sharp posteriors.
    unknowns = _breadth(layout, TARGET) or _breadth(layout)
    precision = float(np.clip(_PRECISION_A_TARGET * unknowns, *_PRECISIONS))
    return recipe(updates, penalty=precision / rows)


def _breadth(layout: Layout, role: int | None = None) -> int:
    """How much there is to learn: the slots, with all members of a group counting as two."""
    counted = np.ones(layout.slots, bool) if role is None else layout.role == role
    for group in layout.exchangeable:
        counted[group[2:]] = False
    return int(counted.sum())
