"""Follows a scan by asking the network about its latest step."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from foerster_async.compiler.problem import Plate
from foerster_async.data.tables import Table
from foerster_async.errors import UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.inference.drawing import OUT_OF_BOUNDS, derive, joined, unlike_designs, unusual
from foerster_async.inference.query import Query
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.tracking.posterior import Answer
from foerster_async.tracking.readings import lengths_outside


@dataclass(frozen=True)
class Window:
    """The latest readings, in a table with room for the most steps that the scan allows."""

    table: Table
    readings: int
    """How many there have been, those that have left the table included."""


class LearnedFilter:
    """Every reading is a question of the same size, so its cost does not depend on the history."""

    def __init__(self, fitted: Fitted, scan: Plate, first: Table) -> None:
        if fitted.focus is not None:
            raise UnsupportedError(
                "This model was trained with observed=, so its network answers only that series. "
                "Train one without observed= to track with."
            )
        self._whole = fitted.resized(lengths_outside(fitted.problem, scan, first))
        self._scan = scan

    def advance(
        self,
        before: Window | None,
        table: Table,
        draws: int,
        rng: np.random.Generator,
        job: Job,
        check: Callable[[], None],
    ) -> tuple[Window, Answer]:
        """The window after one more reading, and draws given it."""
        for name in table.bounds:
            raise UnsupportedError(
                f"{name!r} is given by fa.between, which a network cannot use. Give a value, or "
                "None for a gap."
            )
        whole, scan = self._whole, self._scan
        window = self._appended(before, table)
        query, latest = Query.of(whole, window.table), whole.resized(table.lengths)
        slots = self._slots(latest, min(window.readings, scan.most) - 1)
        wanted = np.zeros_like(query.wanted)
        wanted[:, slots] = query.wanted[:, slots]
        values = np.zeros((1, draws, len(slots)))
        if wanted.any():
            drawn = whole.network.draw(
                whole.parameters, query.values, query.observed, wanted, draws, [rng], check
            )
            values = np.where(wanted[:, None, slots], drawn[..., slots], 0)
        if not np.isfinite(values).all():
            raise UnsupportedError("The network's draws are not finite. Train it again.")
        warnings = unusual(whole, query, "the learned posterior is an extrapolation").get(0, [])
        for _, sentences in unlike_designs(whole, window.table):
            warnings += sentences
        if window.readings > scan.most:
            warnings.append(
                f"The network was trained on at most {scan.most:,} steps, so these draws rest on "
                f"the latest {scan.most:,} readings alone, as if the series began with them. Train "
                "with a higher count= to use more."
            )
        columns = self._columns(latest, table, values, rng, job)
        if latest.problem.has_bounds and not np.all(latest.problem.within_bounds(columns)):
            warnings.append(OUT_OF_BOUNDS)
        return window, Answer(columns, tuple(warnings), {}, False)

    def _axis(self, name: Name) -> int:
        """Where the steps lie in a column of a site or a plate inside the scan."""
        problem = self._whole.problem
        site = next((p.sites[0] for p in problem.plates if p.name == name), name)
        return 1 + [plate.name for plate in problem.plates_of[site]].index(self._scan.name)

    def _appended(self, before: Window | None, reading: Table) -> Window:
        problem, scan = self._whole.problem, self._scan
        new = dataclasses.replace(reading, labels={}).padded(problem)
        if before is None:
            return Window(new, 1)
        old, position = before.table, min(before.readings, scan.most - 1)

        def written(name: Name, column: Array, source: Array) -> Array:
            axis = self._axis(name)
            column = np.roll(column, -(before.readings >= scan.most), axis)
            np.moveaxis(column, axis, 0)[position] = source.take(0, axis)
            return column

        values, present, counts = dict(old.values), dict(old.present), dict(old.counts)
        for name in set(scan.sites) & {*old.values, *new.values}:
            source = new if name in new.values else old
            nowhere = np.zeros_like(source.present[name])
            values[name] = written(name, values.get(name, source.values[name]), source.values[name])
            present[name] = written(
                name, present.get(name, nowhere), new.present.get(name, nowhere)
            )
        counts[scan.name] = new.counts[scan.name] * (position + 1)
        for name in counts.keys() - {scan.name, *lengths_outside(problem, scan, new)}:
            counts[name] = written(name, counts[name], new.counts[name])
        table = dataclasses.replace(old, values=values, present=present, counts=counts)
        return Window(table, before.readings + 1)

    def _slots(self, latest: Fitted, position: int) -> Array:
        """For each slot of the model with one step, its place in the whole model."""
        whole, found = self._whole, []
        for name, place in whole.codec.slots.of.items():
            own = np.arange(place.start, place.stop)
            if name in self._scan.sites:
                own = own.reshape(*(p.most for p in whole.problem.plates_of[name]), -1)
                own = own.take([position], self._axis(name) - 1)
                own = own[tuple(slice(p.most) for p in latest.problem.plates_of[name])]
            found.append(own.ravel())
        return np.concatenate(found)

    def _columns(
        self, latest: Fitted, table: Table, values: Array, rng: np.random.Generator, job: Job
    ) -> dict[Name, Array]:
        """A step's derived values are left out, since they may depend on the steps before."""
        problem, draws, columns = latest.problem, values.shape[1], {}
        for name, variable in problem.schema.items():
            if variable.support.drawable:
                whole = table.present.get(name, np.False_).all()
                drawn = None if whole else latest.codec.decode(values, name)
                columns[name] = joined(problem, table, name, drawn, draws)[0]
        if problem.has_bounds and (inside := np.flatnonzero(problem.within_bounds(columns))).size:
            rows = np.resize(rng.permutation(inside), draws)
            columns = {name: column[rows] for name, column in columns.items()}
        derived = [name for name in problem.derived if name not in self._scan.sites]
        if derived and latest.runnable:
            columns |= derive(latest.runnable, columns, derived, job)
        return columns
