"""The groups and steps of one observation: which exist, and which a label or a slice picks."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral

import numpy as np

from foerster_async.compiler.problem import Plate
from foerster_async.data.members import Members
from foerster_async.density.roles import with_axes_to
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.names import Name, label, parts
from foerster_async.model.supports import Array
from foerster_async.parsing.containers import Frame, Series, cells, is_listed, opened
from foerster_async.parsing.group_labels import tidy
from foerster_async.parsing.labels import is_default

Index = tuple[int, ...]


class Groups:
    def __init__(self, members: Members) -> None:
        self.members = members
        problem = members.problem
        self._in_plates = [*problem.plates_of, *filter(members.plates_of, problem.hidden)]
        exists = {name: members.exists(name) for name in self._in_plates}
        self.ragged = {name: mask for name, mask in exists.items() if not mask.all()}
        """For each site in a plate whose groups differ in their counts, the members that exist."""

    def full_name(self, key: Name) -> Name:
        """A site in a plate may go by the last part of its name, as it does in a long table."""
        found = [name for name in self._in_plates if key in (parts(name)[-1], label(name))]
        return found[0] if len(found) == 1 else key

    def padded(self, name: Name, column: Array) -> Array:
        """A column in which each absent member copies the last before it, so that it can be run."""
        column = self.members.cut(name, column)
        if name not in self.ragged:
            return column
        if len(column) > 1 and not column.strides[0]:  # observed values repeat one row
            return np.broadcast_to(self.padded(name, column[:1]), column.shape)
        table, problem = self.members.table, self.members.problem
        for axis, plate in reversed(list(enumerate(self.members.plates_of(name), 1))):
            last = np.maximum(table.counts_of(problem, plate) - 1, 0)
            source = np.minimum(np.arange(table.length(plate)), last[..., None])
            column = np.take_along_axis(column, with_axes_to(source, column.ndim), axis)
        return column

    def chosen(self, name: Name, at: Mapping[Name, object]) -> Array | None:
        """The members of a site that an intervention's `at=` picks. None stands for all."""
        plates = self.members.plates_of(name)
        chosen = self.members.exists(name) if at else None
        for key, wanted in at.items():
            plate = next((p for p in plates if key in (p.name, parts(p.name)[-1])), None)
            if plate is None or chosen is None:
                own = " and ".join(repr(parts(p.name)[-1]) for p in plates) or "no repeat or scan"
                raise InvalidValueError(f"at= names {key!r}, and {name!r} lies in {own}.")
            chosen = chosen & with_axes_to(self._picked(plate, wanted), chosen.ndim)
        if chosen is not None and not chosen.any():
            raise InvalidValueError(
                f"at={at!r} picks no member of {name!r}. A world has only the observed groups and "
                "steps. For others, use fa.predictive."
            )
        return chosen

    def split(self, name: Name, value: object, index: Index = ()) -> Iterator[tuple[Index, object]]:
        """The parts of a value that is given group by group, each with its group's index."""
        plates = self.members.plates_of(name)
        items = self._items(plates[len(index)], index, value) if len(index) < len(plates) else None
        if items is None:
            yield index, value
        for position, item in items or ():
            yield from self.split(name, item, (*index, position))

    def _items(self, plate: Plate, outer: Index, value: object) -> list[tuple[int, object]] | None:
        """Each member's part of a value. None for an array, which only has to broadcast."""
        value, positions = opened(value), self._positions(plate, outer)
        if isinstance(value, Frame) and value.index is not None:
            rows = zip(*(cells(column.values) for column in value.columns), strict=True)
            value = Series([list(row) for row in rows], value.index)
        labelled = plate.name in self.members.table.labels
        if isinstance(value, Series) and labelled and not is_default(value.index):
            value = dict(zip(value.index.tolist(), cells(value.values), strict=True))
        if isinstance(value, Mapping):
            _require_known(plate, list(value), positions)
            return [(positions[label_key(key)], item) for key, item in value.items()]
        items = value if isinstance(value, list | np.ndarray) and is_listed(value) else ()
        sizes = {len(item) if is_listed(item) else None for item in items} - {None}
        by_member = outer or len(sizes) > 1 or any(isinstance(item, Mapping) for item in items)
        return list(enumerate(items)) if by_member and len(items) == len(positions) else None

    def _picked(self, plate: Plate, wanted: object) -> Array:
        picked = np.zeros(self.members.label_array(plate).shape, bool)
        labels = [*wanted] if is_listed(wanted) else [wanted]  # type: ignore[misc]
        if isinstance(wanted, slice):
            labels, ends = [], (wanted.start, wanted.stop, wanted.step)
            if not all(end is None or isinstance(end, Integral) for end in ends):
                raise InvalidTypeError(
                    f"A slice in at= counts positions, and {wanted!r} does not. To go by labels, "
                    "give a list of them."
                )
        known: dict[str, int] = {}
        for outer in np.ndindex(picked.shape[:-1]):
            known |= (positions := self._positions(plate, outer))
            found = [positions[key] for key in map(label_key, labels) if key in positions]
            picked[outer][: len(positions)][wanted if isinstance(wanted, slice) else found] = True
        _require_known(plate, labels, known)
        return picked

    def _positions(self, plate: Plate, outer: Index) -> dict[str, int]:
        """The position of each label in one group."""
        count = self.members.table.counts_of(self.members.problem, plate)[0, *outer]
        labels = self.members.table.labels.get(plate.name)
        own = range(count) if labels is None else labels[0][outer][:count]
        return {label_key(place if each is None else each): place for place, each in enumerate(own)}


def label_key(member: object) -> str:
    """The same for 3, 3.0 and "3", which files and frames do not keep apart."""
    return str(tidy(member))


def _require_known(plate: Plate, labels: Sequence[object], known: Mapping[str, int]) -> None:
    for each in labels:
        if label_key(each) not in known:
            shown = ", ".join(list(known)[:8]) + ", ..." * (len(known) > 8)
            raise InvalidValueError(
                f"The observation has no {parts(plate.name)[-1]} {each!r}, only {shown}. For a "
                "new one, use fa.predictive(posterior, given=...)."
            )
