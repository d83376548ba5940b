"""Layouts of every kind of plate, built by hand for tests that need no compiler."""

import numpy as np
import pytest

from foerster_async.data.layout import CONTEXT, FREE, KNOWN, TARGET, Layout, PlateSlots


def layout_of(*variables, parents=None, **fields):
    """Each variable is (role, shape, classes)."""
    roles, shapes, classes = zip(*variables, strict=True)
    sizes, count = [int(np.prod(shape)) for shape in shapes], len(variables)
    if "exchangeable" in fields:
        fields["exchangeable"] = tuple(map(np.asarray, fields["exchangeable"]))
    return Layout(
        *(np.repeat(column, sizes) for column in (range(count), classes, roles)),
        shapes,
        ((),) * count,
        tuple(range(count)),
        (tuple(range(count)),),
        parents,
        **fields,
    )


def trials(count, **kind):
    plate = PlateSlots(np.arange(1, count + 1)[:, None], fewest=2, **kind)
    return layout_of((TARGET, (), 0), (FREE, (count,), 0), plates=(plate,))


def nested(groups, readings):
    """A shared value; each group's level and known label; its readings, each with a time."""
    inner = groups, readings
    variables = (TARGET, (), 0), (TARGET, (groups,), 0), (KNOWN, (groups,), 3)
    own = 1 + np.arange(2 * groups).reshape(2, groups).T
    leaves = 1 + 2 * groups + np.moveaxis(np.arange(2 * groups * readings).reshape(2, *inner), 0, 2)
    plates = PlateSlots(own, fewest=1), PlateSlots(leaves, parent=0, fewest=1)
    return layout_of(*variables, (KNOWN, inner, 0), (FREE, inner, 0), plates=plates)


def scanned(steps):
    """A hidden state and a label at each step."""
    slots = 1 + np.arange(2 * steps).reshape(2, steps).T
    plate = PlateSlots(slots, fewest=1, ordered=True, independent=False)
    return layout_of((TARGET, (), 0), (TARGET, (steps,), 0), (FREE, (steps,), 2), plates=(plate,))


MIXED = layout_of((FREE, (), 0), (TARGET, (), 0), (TARGET, (), 3), (KNOWN, (), 2), (FREE, (), 2))
GROUPED = layout_of(
    (TARGET, (), 0),
    (FREE, (3,), 2),
    (TARGET, (3,), 0),
    (CONTEXT, (5,), 0),
    parents=((), (0,), (0, 1), (0,)),
    exchangeable=[[[1, 4], [2, 5], [3, 6]]],
)
TRIALS, NESTED, SCANNED = trials(40), nested(4, 3), scanned(20)
SERIES = layout_of((TARGET, (2,), 0), (FREE, (50,), 0))
IMAGE = layout_of((TARGET, (), 0), (FREE, (13, 14), 0))
CHANGE = layout_of((TARGET, (), 0), (TARGET, (), 20), (FREE, (50,), 0), (FREE, (50,), 2))


def three_levels():
    """Each level has targets, among them labels and uniform ones. A group has enough to couple."""
    numbers, label = 3 + np.arange(54).reshape(3, 18), 57 + np.arange(3)[:, None]
    leaves = 60 + np.moveaxis(np.arange(18).reshape(3, 3, 2), 0, 2)
    return layout_of(
        *[(TARGET, (2,), 0), (TARGET, (), 3), (TARGET, (3, 18), 0), (TARGET, (3,), 2)],
        *[(role, (3, 2), 0) for role in (TARGET, KNOWN, FREE)],
        plates=(
            PlateSlots(np.hstack([numbers, label]), fewest=1),
            PlateSlots(leaves, parent=0, fewest=1),
        ),
        uniform=(1, *numbers[:, 17].tolist()),
    )


LAYOUTS = {
    "three levels": three_levels(),
    "mixed": MIXED,
    "grouped": GROUPED,
    "trials": TRIALS,
    "trials with a hidden cause": trials(20, independent=False),
    "nested": NESTED,
    "scan": SCANNED,
    "series": SERIES,
    "a place in a series": CHANGE,
    "long series": layout_of((TARGET, (), 0), (FREE, (300,), 0), (FREE, (), 3)),
    "image": IMAGE,
    "many targets": layout_of((TARGET, (18,), 0), (FREE, (2,), 0), uniform=(17,)),
    "nothing observable": layout_of((TARGET, (2,), 0)),
    "only targets in a group": layout_of(
        (TARGET, (2,), 0), parents=((),), exchangeable=[[[0], [1]]]
    ),
    "only members": layout_of((FREE, (3,), 0), exchangeable=[[[0], [1], [2]]]),
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
