"""One call of the plain simulator: a generator of effects, or a boundary's function."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from types import AsyncGeneratorType
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Enough, Interpreter, RowHandler, invalid_parameters
from foerster_async.compiler.probe import fields_of
from foerster_async.compiler.task import Task
from foerster_async.errors import SimulatorError, UnsupportedError
from foerster_async.model.distributions.namespaces import PLAIN_NUMBERS
from foerster_async.model.driver import drive, start
from foerster_async.model.effects import Observe, Sample
from foerster_async.model.handlers import Handler, concrete, draw_shape, resolved
from foerster_async.model.names import Name, NameIndex, as_name
from foerster_async.model.supports import Array, Shape
from foerster_async.parsing.containers import (
    Frame,
    columns_of,
    holds_containers,
    is_container,
    opened,
    without_labels,
)
from foerster_async.parsing.labels import aligned, by_heading, by_site
from foerster_async.simulation.seeding import Seeding


class Row:
    """One attempt at one row. `values` keeps what was drawn, also after an error."""

    def __init__(self, task: Task, seeding: Seeding, index: int, noise: Array) -> None:
        self.index = index
        self.values: dict[Name, Any] = {}
        self._task = task
        self._seeding = seeding
        self._noise = noise

    async def run(
        self, has_loop: bool, interpreter: Interpreter | None = None, until: Name | None = None
    ) -> None:
        """Raises `NeedsLoop` if the simulator may await and there is no loop."""
        task, seeding = self._task, self._seeding
        if task.simulator is None:
            raise no_simulator()
        interpreter = interpreter or Interpreter(self.index - seeding.first_given, seeding.given)
        try:
            if task.boundary is not None:
                await self._run_boundary(has_loop, interpreter)
                return
            make_rng = functools.partial(seeding.row_rng, self.index)
            handler = RowHandler(task.sites, interpreter, self._noise, make_rng)
            handler.has_loop, handler.renames, handler.last_wanted = has_loop, task.renames, until
            self.values = handler.values
            await drive(start(task.simulator, task.args), handler)
            handler.finish()
        except Enough:
            pass
        except Exception as error:
            error.add_note(self.describe())
            raise

    @property
    def rows(self) -> range:
        return range(self.index, self.index + 1)

    def again(self) -> "Row":
        """A new attempt, on the same noise."""
        return Row(self._task, self._seeding, self.index, self._noise)

    def describe(self) -> str:
        names = list(self.values)  # at once, since a row that timed out may still be running
        last = f", after site {names[-1]!r}" if names else ""
        return f"In row {self.index} of seed {self._seeding.seed}{last}."

    async def _run_boundary(self, has_loop: bool, interpreter: Interpreter) -> None:
        task, rng = self._task, self._seeding.row_rng(self.index)
        given = {name: interpreter.select(column) for name, column in interpreter.given.items()}
        assert task.simulator and task.boundary
        if inspect.isasyncgenfunction(task.simulator):
            handler = _BoundaryHandler(rng, given, task.boundary.simulate_observed, has_loop)
            self.values = handler.values
            returned = await drive(start(task.simulator, ()), handler)
            outputs = handler.values if returned is None else returned
            if task.boundary.project is None and returned is not None:
                outputs = {**handler.values, **fields_of(returned)}
        else:
            self.values = dict(given)
            outputs = await call_boundary(task, (rng,), given, has_loop)
        self.values = outputs_by_name(task, outputs, given, ())


class Batch:
    """One attempt at one call of a batched boundary. Its `values` are columns."""

    def __init__(self, task: Task, seeding: Seeding, rows: range) -> None:
        self.index = rows.start
        self.rows = rows
        self.values: dict[Name, Any] = {}
        self._task = task
        self._seeding = seeding

    async def run(self, has_loop: bool) -> None:
        task, seeding, count = self._task, self._seeding, len(self.rows)
        places = np.array(self.rows) - seeding.first_given
        given = {name: column[places] for name, column in seeding.given.items()}
        try:
            args = seeding.batch_rng(self.index), count
            outputs = await call_boundary(task, args, given, has_loop)
            self.values = {
                name: np.fromiter(column, object, count) if task.sites[name].raw else column
                for name, column in outputs_by_name(task, outputs, given, (count,)).items()
            }
        except Exception as error:
            error.add_note(self.describe())
            raise

    def again(self) -> "Batch":
        return Batch(self._task, self._seeding, self.rows)

    def describe(self) -> str:
        return f"In rows {self.index} to {self.rows[-1]} of seed {self._seeding.seed}."


def require_parameters(task: Task, names: Sequence[Name]) -> None:
    """Refuse a boundary's function that could not be told the values of these sites."""
    function = task.simulator
    if not names or not task.boundary or not function or inspect.isasyncgenfunction(function):
        return
    if "parameters" not in inspect.signature(function).parameters:
        raise UnsupportedError(
            f"The boundary must be run with {', '.join(map(repr, names))} set. Give its function "
            "the keyword `parameters=None`, which then holds them by name."
        )


async def call_boundary(
    task: Task, args: tuple[object, ...], given: Mapping[Name, object], has_loop: bool
) -> object:
    """Call a boundary's function. Sites that are set reach it as `parameters`."""
    assert task.simulator is not None
    require_parameters(task, list(given))
    outputs = task.simulator(*args, **({"parameters": given} if given else {}))
    if isinstance(outputs, AsyncGeneratorType):
        raise SimulatorError("A boundary's generator takes no arguments. Use `yield rng()` in it.")
    return await resolved(outputs, has_loop)


def outputs_by_name(
    task: Task, outputs: Any, given: Mapping[Name, object], rows: Shape
) -> dict[Name, Any]:
    """The schema's values among a boundary's outputs, which have the leading shape `rows`."""
    assert task.boundary is not None
    if task.boundary.project is not None:
        outputs = task.boundary.project(outputs)
    outputs = columns_of(outputs)
    found = dict(outputs.items() if hasattr(outputs, "items") else fields_of(outputs).items())
    names = task.problem.names
    for stem in [key for key in found if names.is_stem(key)]:
        found |= _unstacked(names, as_name(stem), found[stem], rows)
    if rows and any(map(is_container, map(type, found.values()))):
        columns, _ = aligned({n: opened(found[n]) for n in task.sites if n in found}, "rows")
        found |= {name: without_labels(column) for name, column in columns.items()}
    for name in given.keys() & found.keys():
        asked, used = np.asarray(given[name]), np.asarray(found[name])
        comparable = asked.shape == used.shape and {asked.dtype.kind, used.dtype.kind} <= set("iuf")
        if comparable and not np.allclose(used, asked, 1e-4, 1e-30):
            raise SimulatorError(
                f"The boundary was given {name!r} in `parameters`, and returned another value for "
                "it. Simulate with the given value, and draw one only if `parameters` is None."
            )
    found.update(given)
    values = {}
    for name, site in task.sites.items():
        if name not in found:
            gave = list(found)[:12] if found else type(outputs).__name__
            raise SimulatorError(
                f"The boundary gave no value for {name!r}; it gave {gave}. Return a mapping with "
                "every name in the schema, or adapt the result with project=."
            )
        as_it_is = site.raw or (type(found[name]) in PLAIN_NUMBERS and not rows + site.shape)
        if not as_it_is and np.ma.is_masked(found[name]):
            raise SimulatorError(
                f"The boundary gave {name!r} with masked entries, and a simulation has no gaps. "
                "Fill them in, or declare a fa.support.Sequence for a list of varying length."
            )
        values[name] = found[name] if as_it_is else np.array(found[name])
        if not as_it_is and values[name].shape != rows + site.shape:
            raise SimulatorError(
                f"The boundary gave {name!r} the shape {values[name].shape}, where the schema "
                f"needs {rows + site.shape}. Pad or summarise it to a fixed shape, or correct the "
                "schema."
            )
    return values


def _unstacked(names: NameIndex, stem: Name, value: object, rows: Shape) -> dict[Name, Any]:
    """The sites' parts of what was returned for a stem. One of the wrong shape gives none."""
    if not rows and (is_container(type(value)) or holds_containers(value)):
        return {site: without_labels(part) for site, part in by_site(names, stem, value).items()}
    if isinstance(frame := opened(value), Frame):
        return dict(by_heading(names, stem, frame))
    members, stacked = names.members(stem, "The outputs"), np.asarray(value)
    grid = len(rows) + len(names.stacked_shape(stem))
    if stacked.shape[len(rows) : grid] != names.stacked_shape(stem):
        return {}
    flat = stacked.reshape(*rows, len(members), *stacked.shape[grid:])
    return dict(zip(members, np.moveaxis(flat, len(rows), 0), strict=True))


def no_simulator() -> UnsupportedError:
    return UnsupportedError(
        "This task has no simulator. Pass its rows instead: fa.Bank.from_columns(task, columns)."
    )


class _BoundaryHandler(Handler):
    """Runs a boundary's generator, whose sites may differ from row to row."""

    def __init__(
        self, rng: np.random.Generator, given: Mapping[Name, object], redraw: bool, has_loop: bool
    ) -> None:
        self.values: dict[Name, Any] = {}
        self._rng = rng
        self._given = given
        self._redraw = redraw
        self.has_loop = has_loop

    def sample(self, name: Name, effect: Sample) -> Any:
        if isinstance(effect, Observe) and not self._redraw:
            raise SimulatorError(
                f"observe({name!r}) at {self.location} is inside a boundary, where fixed data "
                "would become unweighted training rows. Pass simulate_observed=True to draw it "
                "afresh."
            )
        distribution = concrete(name, effect.distribution)
        if not np.all(distribution.valid()):
            raise invalid_parameters(name, self.location, distribution)
        shape = draw_shape(name, effect, distribution) + distribution.noise_shape
        return self.deterministic(name, distribution.push(self._rng.standard_normal(shape or None)))

    def deterministic(self, name: Name, value: Any) -> Any:
        if name in self.values:
            raise self.repeated(name)
        value = self._given.get(name, value)
        self.values[name] = value.copy() if isinstance(value, np.ndarray) else value
        return value

    def rng(self) -> np.random.Generator:
        return self._rng
