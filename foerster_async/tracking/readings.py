"""Turns each reading into a table in which the scan has one step."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from foerster_async.compiler.problem import Plate, Problem
from foerster_async.data.reader import read_observations
from foerster_async.data.table_reader import TableReader
from foerster_async.data.tables import Table
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnknownNameError
from foerster_async.model.names import Name, label, parts
from foerster_async.parsing.containers import cells, columns_of, is_listed
from foerster_async.runtime.jobs import Job


def scans_of(problem: Problem) -> list[Plate]:
    """The scans that can be followed: those that lie in no other scan."""
    found = [
        plate
        for plate in problem.plates
        if plate.ordered and not any(outer.ordered for outer in problem.plates_around(plate))
    ]
    if not found:
        raise InvalidValueError(
            "fa.track follows the steps of a scan, and this simulator has none. Write its series "
            "with fa.scan, or use fa.infer."
        )
    return found


def as_mapping(given: object, what: str) -> Mapping[Any, Any]:
    """None is a mapping with nothing in it. A named tuple and a row of a DataFrame are mappings."""
    if given is None:
        return {}
    found = given._asdict() if hasattr(given, "_asdict") else columns_of(given)
    if not isinstance(found, Mapping):
        raise InvalidTypeError(
            f"{what} must be a mapping of names to values, such as {{'y': 1.5}}, and not "
            f"{type(given).__name__}."
        )
    return found


@dataclass(frozen=True)
class Reader:
    """Reads the steps of one scan, each together with what was observed outside it."""

    problem: Problem
    """With one step in the scan."""
    scan: Plate
    observed: Mapping[Any, Any]
    nan: str

    @classmethod
    def of(
        cls, problem: Problem, observed: Mapping[Any, Any], first: object, nan: str, job: Job
    ) -> Self:
        """Among several scans, the `first` reading says which one is followed."""
        scans = scans_of(problem)
        if len(scans) > 1:
            keys = as_mapping(first, "A reading")
            named = [s for s in scans if any(_names(key, n) for key in keys for n in s.sites)]
            if len(named) != 1:
                raise InvalidValueError(
                    f"The simulator has the scans {[scan.name for scan in scans]}, and fa.track "
                    "follows one. Give the first reading whole names, such as "
                    f"{scans[0].sites[-1]!r}, from that scan alone."
                )
            scans = named
        scan = scans[0]
        where = "observed="
        alone = TableReader(problem, nan, job, where, intervals=True, any_counts=True).one(observed)
        for name in alone.values.keys() & set(scan.sites):
            raise InvalidValueError(
                f"observed= is for what lies outside the scan, and it has {name!r}. Put earlier "
                "steps at the start of the readings instead."
            )
        return cls(problem.resized({scan.name: 1}), scan, observed, nan)

    def read(self, reading: object, position: int, job: Job) -> Table:
        """A step that has no label of its own is labelled by its `position`."""
        problem, given = self.problem, as_mapping(reading, "A reading")
        for key in given:
            site = problem.names.find(key)
            if key in self.observed or (site in problem.schema and site not in self.scan.sites):
                raise InvalidValueError(
                    f"{key!r} lies outside the scan {self.scan.name!r}, so it is the same for all "
                    "readings. Pass it once, in observed=."
                )
        depth = len(problem.plates_around(self.scan))
        steps = {key: _as_one_step(value, depth) for key, value in given.items()}
        table = read_observations(
            problem, {**self.observed, **steps}, self.nan, job, many=False, intervals=True
        )
        outcomes = [n for n in self.scan.sites if n not in problem.known_inputs]
        stray = [key for key in table.unused if key in given]
        if stray and table.values.keys().isdisjoint(outcomes):
            expected = [n for n in outcomes if n in problem.schema and n not in problem.targets]
            raise UnknownNameError(
                f"The reading has the unknown names {stray[:8]}, and none of {expected[:8]}. "
                "Rename the one that holds the data. For a gap, write None as the value."
            )
        if self.scan.name in table.labels:
            return table
        positions = np.full(table.members(problem, self.scan).shape, position, object)
        return dataclasses.replace(table, labels={**table.labels, self.scan.name: positions})


def lengths_outside(problem: Problem, scan: Plate, table: Table) -> dict[Name, int]:
    """The lengths of the plates that are the same at every step."""
    outside = (p for p in problem.plates if scan.name not in _names_of(problem, p))
    return {plate.name: table.length(plate) for plate in outside}


def with_lengths(problem: Problem, table: Table, lengths: Mapping[Name, int]) -> Table:
    """A later reading, with as many series as the first had."""
    for plate in problem.plates:
        length = lengths.get(plate.name)
        if length not in (None, table.length(plate)) and table.values.keys() & set(plate.sites):
            raise InvalidValueError(
                f"The reading has {table.length(plate):,} members of {plate.name!r}, and the first "
                f"had {length:,}. Give a value for each, with None for a gap."
            )
    if all(table.lengths[name] == length for name, length in lengths.items()):
        return table
    resized = table.resized(problem, lengths)
    counts = {
        name: np.full_like(count, resized.lengths[name]) for name, count in resized.counts.items()
    }
    return dataclasses.replace(resized, counts=counts)


def _names_of(problem: Problem, plate: Plate) -> list[Name]:
    return [each.name for each in (*problem.plates_around(plate), plate)]


def _names(key: Any, site: Name) -> bool:
    """Whether a key is a site's name, or the end of it."""
    return key in (site, label(site), parts(site)[-1])


def _as_one_step(value: Any, depth: int) -> Any:
    """A value with an axis of one step, after the axes of the `depth` plates around the scan."""
    if depth and isinstance(value, Mapping):
        return {member: _as_one_step(each, depth - 1) for member, each in value.items()}
    if depth and is_listed(value):
        return [_as_one_step(each, depth - 1) for each in cells(value)]
    return value if depth else [value]
