"""The numbers that a regression reads from some slots, and their averages over arrays."""

from dataclasses import dataclass

import numpy as np

from foerster_async.checks.tested_model import TestedModel, family
from foerster_async.data.codec import Columns
from foerster_async.data.transforms import Transform
from foerster_async.model.names import Name, parts
from foerster_async.model.supports import Array, Finite

MOST_LABELS, MOST_AVERAGES, LARGEST = 16, 128, 1e100
OWN_UNITS, REAL_LINE = -1, -2
"""The views of a slot, beside the code of a label, which stands for its indicator."""


@dataclass(frozen=True)
class _View:
    """One way to read a variable's slots."""

    name: Name
    kind: int
    suffix: str


class Quantities:
    """First the averages, of each array or stem and along each of its axes; then some elements.

    Each is taken in its own units and on the real line, and a label by whether it is each value.
    """

    def __init__(self, tested: TestedModel, chosen: Array, most_elements: int) -> None:
        self._slots = slots = tested.slots
        self.names = [name for name, place in slots.of.items() if chosen[place].any()]
        self._views = [view for name in self.names for view in self._views_of(name)]
        self._chosen = chosen
        labels, families, sources = list[str](), list[str](), list[int]()
        groups: dict[str, list[int]] = {}
        for view in self._views:
            place, shape = slots.of[view.name], slots.transforms[view.name].shape
            sources += (place.start + np.flatnonzero(chosen[place])).tolist()
            stem, outer = family(view.name), [p for p in parts(view.name) if isinstance(p, int)]
            for element in np.argwhere(chosen[place].reshape(shape)).tolist():
                index = [*outer, *element]
                along = enumerate(index) if len(index) > 1 else ()
                for where in "", *(f" at {i} on axis {axis}" for axis, i in along):
                    groups.setdefault(f"mean of {stem}{view.suffix}{where}", []).append(len(labels))
                labels.append(tested.slot_label(view.name, tuple(element)) + view.suffix)
                families.append(stem + view.suffix)
        several = [name for name, members in groups.items() if len(members) > 1]
        averaged = sorted(several, key=lambda name: -len(groups[name]))[:MOST_AVERAGES]
        self._groups = [np.array(groups[name]) for name in averaged]
        self._sources = np.array(sources, int)
        count = min(len(labels), most_elements)
        self._kept = np.linspace(0, len(labels) - 1, count).round().astype(int)
        self.averages = len(averaged)
        self.labels = averaged + [labels[i] for i in self._kept]
        self.families = averaged + [families[i] for i in self._kept]

    def read(self, columns: Columns, present: Array) -> Array:
        """(rows, points, quantities), of the `present` slots. It is NaN where there are none."""
        values = np.concatenate([self._read(view, columns[view.name]) for view in self._views], -1)
        here = present[:, None, self._sources]
        values = np.where(here, values.clip(-LARGEST, LARGEST), 0)
        with np.errstate(invalid="ignore"):
            means = [
                values[..., group].sum(-1) / here[..., group].sum(-1) for group in self._groups
            ]
        return np.dstack([*means, np.where(here[..., self._kept], values[..., self._kept], np.nan)])

    def any_of(self, mask: Array) -> Array:
        """(rows, quantities): whether each reads a slot in `mask`."""
        here = mask[:, self._sources]
        return np.column_stack([*(here[:, g].any(1) for g in self._groups), here[:, self._kept]])

    def _views_of(self, name: Name) -> list[_View]:
        transform = self._slots.transforms[name]
        if isinstance(support := transform.support, Finite):
            labels = support.values if 2 < len(support.values) <= MOST_LABELS else ()
            indicators = [_View(name, code, f" = {label!r}") for code, label in enumerate(labels)]
            return [_View(name, REAL_LINE, ""), *indicators]
        if len(transform.shape) != len(support.shape) or not support.drawable:
            return [_View(name, REAL_LINE, "")]  # its slots are not its elements
        curved = type(transform) is not Transform
        return [_View(name, OWN_UNITS, ""), *[_View(name, REAL_LINE, ", unbounded")] * curved]

    def _read(self, view: _View, column: Array) -> Array:
        transform = self._slots.transforms[view.name]
        if view.kind != OWN_UNITS:
            column = np.nan_to_num(transform.forward(column))
        elif transform.shape:
            column = column[..., : transform.shape[-1]]  # the last of some shares has no slot
        column = column.reshape(*column.shape[:2], -1)[..., self._chosen[self._slots.of[view.name]]]
        return (column == view.kind if view.kind >= 0 else column).astype(float)
