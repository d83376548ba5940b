"""The groups, steps and inputs of a prediction, and how they match those that were observed."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.causal.groups import Groups, label_key
from foerster_async.compiler.problem import Plate, Problem
from foerster_async.data.members import Members, member_of
from foerster_async.data.table_reader import TableReader
from foerster_async.data.tables import Table
from foerster_async.density.roles import with_axes_to
from foerster_async.errors import InvalidValueError
from foerster_async.model.names import Name, parts
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job

NONE = -1


@dataclass(frozen=True)
class Matches:
    """For each member of a plate, its flat index among the observed members and the given ones."""

    observed: Array
    given: Array
    exists: Array
    labels: Array


_TOP = Matches(np.array(0), np.array(0), np.array(True), np.array(None))
"""The one member outside all plates."""


class NewDesign:
    """Members are matched by label, or else by position.

    A plate of which the `given` table says nothing keeps its observed members. With `ahead`, the
    table's steps follow the observed ones.
    """

    def __init__(self, observed: Groups, given: object, ahead: int | None, job: Job) -> None:
        self._old, self._ahead = observed.members, ahead
        problem = self._old.problem
        table = Table(1, {}, {}) if given is None else _read(observed, given, job)
        self._new = Members(problem, table)
        self._constants = _constants(observed, given)
        self.matches: dict[Name, Matches] = {}
        for plate in problem.plates:
            self.matches[plate.name] = self._match(plate)
        lengths = {name: found.exists.shape[-1] for name, found in self.matches.items()}
        counts = {name: found.exists.sum(-1)[None] for name, found in self.matches.items()}
        labels = {
            name: found.labels[None]
            for name, found in self.matches.items()
            if (found.labels != np.array(None)).any()
        }
        self.problem = problem.resized(lengths)
        self.table = Table(1, {}, {}, counts, lengths=lengths, labels=labels)
        self.groups = Groups(Members(self.problem, self.table))
        self.inputs: dict[Name, Array] = {}
        """Each known input, as a column of one row."""
        self.changed: dict[Name, Array] = {}
        """For each known input, the observed members in which it now has another value."""
        for name in problem.known_inputs:
            self._add_input(name)

    def carried_over(self, name: Name, column: Array) -> tuple[Array, Array]:
        """An observed column at the new members, and which of them it says nothing about."""
        source = self._matches_of(name).observed
        return _gathered(self._old.cut(name, column), source), source == NONE

    def extended(self, plates: Sequence[Plate]) -> Plate | None:
        """Of some nested plates, the scan that `ahead` lengthens, which is the outermost."""
        return next((plate for plate in plates if plate.ordered and self._ahead), None)

    def shown(self, plates: Sequence[Plate], column: Array) -> Array:
        """A column along these plates, without the observed steps if this is a forecast."""
        if (scan := self.extended(plates)) is None:
            return column
        observed = (self.matches[scan.name].observed != NONE).sum(-1)
        steps = observed[..., None] + np.arange(self._ahead or 0)
        return np.take_along_axis(column, with_axes_to(steps[None], column.ndim), steps.ndim)

    def shown_members(self) -> Members:
        """The members of the result, in a table that also has their inputs."""
        table = Table(1, {}, {})
        for plate in self.problem.plates:
            name, plates = plate.name, self._around(plate)
            exists = self.shown(plates, self.matches[name].exists[None])
            table.counts[name], table.lengths[name] = exists.sum(-1), exists.shape[-1]
            if name in self.table.labels:
                table.labels[name] = self.shown(plates, self.table.labels[name])
        for name, value in self.inputs.items():
            table.values[name] = self.shown(self.problem.plates_of[name], value)
            table.present[name] = table.exists(self.problem, name)
        return Members(self.problem.resized(table.lengths), table)

    def _around(self, plate: Plate) -> list[Plate]:
        """A plate, after the plates that it lies in."""
        return [*self._old.problem.plates_around(plate), plate]

    def _matches_of(self, name: Name) -> Matches:
        plates = self._old.plates_of(name)
        return self.matches[plates[-1].name] if plates else _TOP

    def _match(self, plate: Plate) -> Matches:
        problem, table = self._old.problem, self._new.table
        outer = _TOP if plate.parent is None else self.matches[problem.plates[plate.parent].name]
        mentioned = plate.name in table.labels or not table.values.keys().isdisjoint(plate.sites)
        old, new = _listed(self._old, plate), _listed(self._new, plate) if mentioned else {}
        groups = {
            at: self._members(
                plate, old.get(outer.observed.item(at), []), new.get(outer.given.item(at), [])
            )
            for at in np.ndindex(outer.exists.shape)
            if outer.exists[at]
        }
        shape = (*outer.exists.shape, max(map(len, groups.values())))
        found = Matches(*(np.full(shape, filler) for filler in (NONE, NONE, False, None)))
        for at, members in groups.items():
            for place, (observed, given, own) in enumerate(members):
                index = (*at, place)
                found.observed[index], found.given[index] = observed, given
                found.exists[index], found.labels[index] = True, own
        return found

    def _members(
        self, plate: Plate, old: list[tuple[int, object]], new: list[tuple[int, object]]
    ) -> list[tuple[int, int, object]]:
        """The members of one group: the index of each in both tables, and its label."""
        name, kept = parts(plate.name)[-1], [(index, NONE, own) for index, own in old]
        if self._ahead and self.extended(self._around(plate)) is plate:
            if new and len(new) != self._ahead:
                raise InvalidValueError(
                    f"ahead={self._ahead}, and given= has {len(new):,} steps of {name!r}. Give it "
                    "only the steps to come, one for each."
                )
            steps = new or [(NONE, None)] * self._ahead
            numbers = _next_labels([own for _, own in old], self._ahead)
            return kept + [
                (NONE, index, number if own is None else own)
                for (index, own), number in zip(steps, numbers, strict=True)
            ]
        if not old and not new and plate.fewest < plate.most:
            raise InvalidValueError(
                f"A new group has no {name!r}, so their number is unknown. Give given= a row "
                "for each."
            )
        if not new:
            return kept or [(NONE, NONE, None)] * plate.most
        by_label = {label_key(p if own is None else own): p for p, (_, own) in enumerate(old)}
        members = []
        for place, (index, own) in enumerate(new):
            match = place if own is None else by_label.get(label_key(own), len(old))
            if plate.ordered and place < len(old) and match != place:
                raise InvalidValueError(
                    f"given= has {name} {own!r} in place of the observed {name} {old[place][1]!r}. "
                    "Start the series where the observed one starts, or pass ahead= to go on from "
                    "its end."
                )
            observed, known_label = old[match] if match < len(old) else (NONE, None)
            members.append((observed, index, known_label if own is None else own))
        return members

    def _add_input(self, name: Name) -> None:
        """An input comes from the table, or else from the matching member of the observation."""
        if name not in self._old.table.values:
            return
        before, is_new = self.carried_over(name, self._old.table.values[name])
        value, missing = (
            before,
            np.broadcast_to(with_axes_to(is_new[None], before.ndim), before.shape),
        )
        exists = self.groups.members.exists(name)
        if name in self._constants:
            # A forecast sets it for the new members. With none, it is meant for the observed ones.
            only_new = bool(self._ahead) and bool((is_new & exists).any())
            value = np.where(missing | (not only_new), self._constants[name], before)
            missing = np.zeros(before.shape, bool)
        elif name in (table := self._new.table).values:
            source = self._matches_of(name).given
            present = _gathered(table.present[name], source)
            present &= with_axes_to((source != NONE)[None], before.ndim)
            value = np.where(present, _gathered(table.values[name], source), before)
            missing = missing & ~present
        if (missing := missing & with_axes_to(exists[None], before.ndim)).any():
            where, _ = member_of(
                self.problem, self.table, name, 0, np.argwhere(missing)[0, 1:].tolist()
            )
            raise InvalidValueError(
                f"The prediction has no value of {name!r}{where}, which was not observed. Put it "
                "in given=."
            )
        differs = ((value != before) & (value == value)).reshape(*exists.shape, -1).any(-1)
        self.inputs[name], self.changed[name] = value, differs & exists & ~is_new


def _next_labels(labels: list[Any], count: int) -> list[object]:
    """Evenly spaced labels, such as years or dates, go on. Any others give way to positions."""
    with contextlib.suppress(TypeError):
        if len(gaps := {later - earlier for earlier, later in itertools.pairwise(labels)}) == 1:
            return [labels[-1] + steps * next(iter(gaps)) for steps in range(1, count + 1)]
    return list(range(len(labels), len(labels) + count))


def _gathered(column: Array, source: Array) -> Array:
    """A column's members at flat indices. NONE gives a filler."""
    flat = column.reshape(len(column), -1, *column.shape[1 + source.ndim :])
    return flat[:, np.maximum(source, 0)]


def _listed(members: Members, plate: Plate) -> dict[int, list[tuple[int, object]]]:
    """By the flat index of each outer member, its own members' flat indices and labels."""
    length, table = members.table.length(plate), members.table
    counts = table.counts_of(members.problem, plate).ravel().tolist()
    labels = table.labels.get(plate.name, np.full(len(counts) * length, None)).ravel()
    return {
        outer: [(index, labels[index]) for index in range(outer * length, outer * length + count)]
        for outer, count in enumerate(counts)
    }


def _depth(groups: Groups, key: Name, value: object) -> int | None:
    """How many of an input's plates its value has axes for. None if it is no plain array."""
    problem, name = groups.members.problem, groups.full_name(key)
    if name not in problem.known_inputs or not problem.plates_of[name]:
        return None
    own_axes = len(problem.schema[name].shape) - len(problem.plates_of[name])
    try:
        return None if isinstance(value, Mapping) else np.ndim(value) - own_axes  # type: ignore[arg-type]
    except ValueError:  # lists of different lengths
        return None


def _constants(groups: Groups, given: object) -> dict[Name, Array]:
    """The inputs in plates for which one value is given, to hold for every member."""
    problem, found = groups.members.problem, {}
    for key, value in given.items() if isinstance(given, Mapping) else ():
        if _depth(groups, key, value) == 0:
            name = groups.full_name(key)
            for _ in problem.plates_of[name]:
                value = [value]
            found[name] = _reader(problem, None).one({name: value}).values[name]
    return found


def _read(groups: Groups, given: object, job: Job) -> Table:
    problem, table = groups.members.problem, groups.members.table
    if isinstance(given, Mapping):
        given = {k: value for k, value in given.items() if _depth(groups, k, value) != 0}
        headings = {
            each for plate in problem.plates for each in (plate.name, parts(plate.name)[-1])
        }
        for key, value in given.items() if headings.isdisjoint(given) else ():
            # With no column of labels, values for the inner plates alone hold in every group.
            plates = problem.plates_of[groups.full_name(key)]
            if (depth := _depth(groups, key, value)) and 0 < depth < len(plates):
                outer = groups.members.table.members(problem, plates[-depth - 1])[0]
                given[key] = _nested(outer, np.asarray(value).tolist())
    read = _reader(problem, job).one(given) if len(given) else Table(1, {}, {})  # type: ignore[arg-type]
    for name in read.values:
        if (
            name not in problem.known_inputs
            and name not in table.values
            and read.present[name].any()
        ):
            raise InvalidValueError(
                f"given= sets known inputs, and {name!r} is not one. To set any other site, use "
                "fa.worlds."
            )
    return read


def _nested(exists: Array, value: object) -> list[object]:
    """Nested lists with `value` for each member that exists."""
    if exists.ndim == 1:
        return [value] * int(exists.sum())
    return [_nested(inner, value) for inner in exists if inner.any()]


def _reader(problem: Problem, job: Job | None) -> TableReader:
    return TableReader(problem, "missing", job, "given=", intervals=True, any_counts=True)
