"""How large a flow is, and how it is trained, when the user does not say.

Sizes follow from two numbers: the *breadth* of a task, which is how many slots have weights of
their own, and how many rows there are for each pair of targets.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from foerster_async.data.layout import Layout, columns_per_slot
from foerster_async.networks.contract import Hyperparameters, Lengths
from foerster_async.networks.flow.levels import Level, levels_of, root_inputs

_ENDLESS = 100_000
"""A stream counts as a bank of so many rows."""
_PASSES, _WIDE_ROW, _MOST_UPDATES = 100, 128, 8000
_FLAT_NATS = 0.04
_PRECISION_A_TARGET, _PRECISIONS = 5, (15, 50)
_BATCH_VALUES = 160_000
"""More would outgrow the working memory that the C library keeps from one update to the next."""
_ASKED_SLOTS, _PLATE_MULTIPLE = 12, 3
"""An update asks for so many slots of one member, and for that multiple of them in a plate."""
_MOST_LENGTHS, _LONGEST_ROW = 12, 5200


class Quota(NamedTuple):
    """How much of one level each update asks for."""

    members: int
    """The members asked for within each asked member of the parent level."""
    targets: int
    free: int
    """`targets` and `free` count the slots of each kind that are asked of one member."""
    free_weight: float
    weight: float = 1
    """Of the whole level in the loss."""


def default_sizes(layout: Layout, rows: int | None, seconds: float | None) -> dict[str, int]:
    """`rows` is None for an endless stream, and `seconds` where the budget names no time."""
    levels = levels_of(layout)
    breadth, targets = _breadth(levels)
    targets = min(targets, 10 if any(level.targets for level in levels) else 4)
    # A batch holds few rows where they may be long, and so a stream brings fewer in all.
    per_pair = (rows or _ENDLESS / 3 ** len(layout.repeated)) / targets**2
    width = 32 if breadth <= 3 else 64
    depth = min(per_pair / 90, math.log2(per_pair / 20), 1 + breadth // 4)
    sizes = {
        "width": width,
        "depth": int(np.clip(depth, 2, 5)),
        "decoder_width": int(np.clip(_power_of_two(per_pair / 7), 16, width // 2)),
        "components": int(np.clip(_power_of_two(per_pair / 28), 4, np.clip(32 // targets, 8, 16))),
        "members": 1,
    }
    if seconds is not None:
        seconds /= max(layout.slots / 40, 1)  # as a task of the usual size would see it
        if rows is not None:  # more than that would only overfit, so it goes to an ensemble
            enough = max(rows, 5000) / 200 * min(4 / targets, 1)
            sizes["members"] = int(np.clip(seconds // enough, 1, 5))
        if per_pair > 500 and seconds >= 300 * sizes["members"] and width == 64:
            sizes |= {"width": 96, "decoder_width": 48}
    return sizes


def default_hyperparameters(
    layout: Layout,
    levels: tuple[Level, ...],
    rows: int | None,
    width: int,
    depth: int,
    members: int,
) -> Hyperparameters:
    breadth, targets = _breadth(levels)
    rate = 0.01 * min(64 / width, 1) * min(2.5 / depth, 1)
    batch = int(np.clip(_power_of_two(768 / layout.slots**0.3), 128, 512))
    fitting = batch
    if not any(plate.fewest for plate in layout.repeated):
        # Each member with targets is an example of its own, so fewer rows do.
        examples = max(level.plate.length if level.targets else 1 for level in levels)
        batch = min(batch, max(_power_of_two(768 / examples), 64))
        values = layout.columns + sum(
            math.prod(level.plate.slots.shape[:-1]) * pooled_width(level, width) / 2
            for level in levels[1:]
            if level.plate.one_mechanism
        )
        fitting = max(min(batch, _power_of_two(_BATCH_VALUES / values)), 2)
        batch = min(batch, max(fitting, min(4 * fitting, 32)))
    # A label says less in each row than a number does, and a plate comes in many lengths.
    labels = any(level.classes[: level.targets].any() for level in levels)
    harder = 3 if labels or layout.plates else 1
    updates = min(500 * max(breadth, 3) * harder, _MOST_UPDATES)
    parts = (batch // fitting) << max(
        math.ceil(math.log2(members * max(width * depth / 256, 1) / 2)), 0
    )
    if rows is None and updates == _MOST_UPDATES:  # what is left at the end is mostly noise
        return Hyperparameters(batch, rate, updates, average_span=500, annealed=0.95, parts=parts)
    if rows is None:
        return Hyperparameters(batch, rate, updates, parts=parts)
    # Many numbers tell one row from another, so a network learns their noise in fewer passes.
    passes = _PASSES / max(len(root_inputs(layout, levels)[0]) / _WIDE_ROW, 1) ** 0.5
    updates = min(max(int(passes * rows / batch), 300), 2 * updates)
    # The penalty is a normal prior on the weights. Unlike decay, it yields to sharp posteriors.
    precision = float(np.clip(_PRECISION_A_TARGET * targets, *_PRECISIONS))
    return Hyperparameters(
        batch, rate, updates, penalty=precision / rows, parts=parts, flat_gain=_FLAT_NATS
    )


def quotas_of(levels: tuple[Level, ...]) -> list[Quota]:
    """Targets get nearly all the work. A task without any treats its free slots like them."""
    has_targets = any(level.targets for level in levels)
    free = 1 if has_targets else 8
    quotas, asked = [Quota(1, _ASKED_SLOTS, free, 1)], [1]
    for level in levels[1:]:
        parents, inside = asked[level.parent or 0], _subtree(levels, level)
        wanted = sum(part.targets if has_targets else part.drawable for part in inside)
        members = int(any(part.drawable for part in inside))
        if wanted:
            members = min(
                math.ceil(_PLATE_MULTIPLE * _ASKED_SLOTS / wanted / parents), level.plate.length
            )
        asked.append(parents * members)
        # A row is one example of the shared targets, whose gradient its members' would drown.
        weight = 1 / _PLATE_MULTIPLE if levels[0].targets and level.targets else 1
        quotas.append(Quota(members, _ASKED_SLOTS, free, min(free / max(asked[-1], 1), 1), weight))
    return quotas


def summary_sizes(
    levels: tuple[Level, ...], quotas: list[Quota], width: int, depth: int
) -> list[tuple[int, int] | None]:
    """The width and depth of each level's summary. One that only fills gaps is small."""
    has_targets, sizes = any(level.targets for level in levels), []
    for level, quota in zip(levels[1:], quotas[1:], strict=True):
        minor = has_targets and not any(part.targets for part in _subtree(levels, level))
        size = (max(width // 2, 1), 1) if minor else (width, min(depth, 2))
        sizes.append(size if quota.members else None)
    return [(width, depth), *sizes]


def pooled_width(level: Level, width: int) -> int:
    """Of the network that a plate's members pass through, beside an encoder of `width`.

    It is wider for more observed columns, and where the members are so few that width costs little.
    Regressors count once, since the regression has read them.
    """
    if level.children:
        return width
    columns = int(columns_per_slot(level.classes[level.targets :]).sum())
    columns = level.outcomes + 1 if level.regressed and columns > level.outcomes else columns
    cheap = level.plate.length <= width or not level.plate.one_mechanism
    return min(max(width // 4 * columns, width // 2 * cheap, 8), max(width, 8))


def batch_mix(layout: Layout, batch: int) -> list[tuple[Lengths, int]]:
    """The lengths of the plates in one batch, and the number of rows at each.

    Lengths fall by thirds from the longest allowed. Long rows are fewer, and those that cost more
    than `_LONGEST_ROW` are left out, so an update's cost does not grow with the largest count.
    """
    plates, budget = layout.repeated, 64 * batch
    if not any(plate.fewest for plate in plates):
        return [(tuple(plate.length for plate in plates), batch)]
    ladders = []
    for number, plate in enumerate(plates):
        # A block of an innermost plate is padded anyway.
        shortest = 4 if any(other.parent == number for other in plates) else 16
        ladders.append([plate.length])
        while (shorter := ladders[-1][-1] // 3) >= max(plate.fewest or math.inf, shortest * 0.75):
            ladders[-1].append(shorter)

    def cost(lengths: Lengths) -> int:
        """In innermost members. A row, and a member with plates inside, cost more."""
        members: list[int] = []
        for plate, length in zip(plates, lengths, strict=True):
            members.append(length * (1 if plate.parent is None else members[plate.parent]))
        return (
            32 + sum(members) + 3 * sum(members[p.parent] for p in plates if p.parent is not None)
        )

    ordered = sorted(itertools.islice(itertools.product(*map(reversed, ladders)), 4096), key=cost)
    ordered = [lengths for lengths in ordered if cost(lengths) <= _LONGEST_ROW] or ordered[:1]
    kept = np.unique(np.linspace(0, len(ordered) - 1, _MOST_LENGTHS).round().astype(int))
    costs = np.array([cost(ordered[at]) for at in kept])
    rows = costs**-0.75 * min(budget / np.sum(costs**0.25), 2 * batch / np.sum(costs**-0.75))
    return [(ordered[at], max(round(count), 1)) for at, count in zip(kept, rows, strict=True)]


def _subtree(levels: tuple[Level, ...], level: Level) -> list[Level]:
    return [level, *(part for child in level.children for part in _subtree(levels, levels[child]))]


def _breadth(levels: tuple[Level, ...]) -> tuple[int, int]:
    """Counts the slots with weights of their own, and the targets. Without any, all count.

    A plate counts as two members, unless its members have fixed positions.
    """
    counts = [
        level.plate.length if level.positional else min(level.plate.length, 2) for level in levels
    ]
    slots = sum(count * len(level.role) for count, level in zip(counts, levels, strict=True))
    targets = sum(
        min(count, 2) * level.targets for count, level in zip(counts, levels, strict=True)
    )
    return slots, targets or slots


def _power_of_two(number: float) -> int:
    """The largest that is at most `number`, or one."""
    return 1 << max(int(number).bit_length() - 1, 0)
