"""Makes a function of one draw into a task, so that the compiler can batch it.

Running such a function on whole columns could change its meaning unnoticed, as `v["x"].mean()`
would. The compiler traces it as one draw, and verifies the program against plain calls.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from foerster_async.compiler.plan import Plan
from foerster_async.compiler.problem import Problem, Structure
from foerster_async.compiler.task import Task
from foerster_async.errors import InvalidTypeError
from foerster_async.model.distributions import Distribution
from foerster_async.model.effects import call, deterministic, sample
from foerster_async.model.names import Name, parts
from foerster_async.model.supports import Array, Count, Finite, Real, Shape, Support
from foerster_async.runtime.jobs import Job

INPUT, OUTPUT = "the draw", "the policy's value"
ROW = (INPUT, "row")
MOST_LABELS, ATTEMPTS = 64, 4


class Columns(dict[Name, Array]):
    """The columns that were read from `source`, so that each stem is stacked once."""

    def __init__(self, source: Mapping[Name, Array]) -> None:
        self.source = source

    def __missing__(self, name: Name) -> Array:
        return self.setdefault(name, self.source[name])


class Draw(Mapping[Name, Any]):
    """One row of some columns, with the types that a simulator's own values have."""

    __slots__ = ("_columns", "_row")

    def __init__(self, columns: Columns, row: int) -> None:
        self._columns = columns
        self._row = row

    def __getitem__(self, name: Name) -> Any:
        return at(self._columns[name], self._row)

    def __iter__(self) -> Iterator[Name]:
        return iter(self._columns.source)

    def __len__(self) -> int:
        return len(self._columns.source)


def at(column: Array, row: int | Array) -> Any:
    """A Python value, or an array that may be written into."""
    return column.item(row) if column.ndim == 1 and type(row) is int else column[row].copy()


@dataclass(frozen=True)
class Lifted:
    """The task's first sites stand for the row and for each name that the function reads."""

    task: Task
    inputs: Mapping[Name, "_Picked"]

    @property
    def outputs(self) -> list[Name]:
        return [name for name in self.task.sites if parts(name)[0] != INPUT]

    def plan(self, columns: Columns) -> Plan | None:
        """The batched program, unless it reads ragged groups, whose masks a batch would lose."""
        if any(np.ma.isMaskedArray(columns[name]) for name in self.inputs):
            return None
        return self.task.plan(None, [ROW, *((INPUT, place) for place in range(len(self.inputs)))])

    def inputs_from(self, columns: Columns, count: int) -> dict[Name, Array]:
        read: dict[Name, Array] = {
            (INPUT, place): columns[name] for place, name in enumerate(self.inputs)
        }
        return {ROW: np.arange(count), **read}

    def covers(self, columns: Columns) -> bool:
        """Whether other columns have only the types and labels that were traced."""
        return all(picked.covers(columns[name]) for name, picked in self.inputs.items())


def lift(
    function: Callable[[Mapping[Name, Any]], object],
    columns: Columns,
    count: int,
    job: Job,
    simulates: bool,
) -> Lifted:
    """`function(draw)` gives a simulator's generator if it `simulates`, and otherwise a value."""
    from foerster_async.compiler.analysis import analyse

    with job.interruptible(), contextlib.suppress(Exception):  # only to see what it reads
        if inspect.iscoroutine(made := function(Draw(columns, 0))):
            made.close()
    for _ in range(ATTEMPTS):
        inputs = {name: _Picked(column) for name, column in columns.items()}
        args = function, _Inputs(columns, count, inputs), simulates
        found = analyse(_on_one_draw, args, (), job)
        if len(columns) == len(inputs) or found.compilation.awaits:
            break
    names = [found.renames.get(site.name, site.name) for site in found.sites]
    sites = {n: dataclasses.replace(s, name=n) for n, s in zip(names, found.sites, strict=True)}
    task = Task(
        Problem({}, Structure((), None, ()), ""),
        {},
        found.compilation,
        _on_one_draw,
        sites,
        args,
        program=found.program,
        renames=found.renames,
    )
    return Lifted(task, inputs)


@dataclass(frozen=True, eq=False)
class _Inputs:
    columns: Columns
    count: int
    picked: Mapping[Name, "_Picked"]


async def _on_one_draw(
    function: Callable[[Mapping[Name, Any]], object], inputs: _Inputs, simulates: bool
) -> AsyncGenerator[Any, Any]:
    row = yield sample(ROW, _Row(inputs.count))
    values = {}
    for place, (name, picked) in enumerate(inputs.picked.items()):
        values[name] = yield sample((INPUT, place), picked.with_parameters({"row": row}))
    made = function(_TracedDraw(inputs.columns, row, values))
    if not simulates:
        yield deterministic(OUTPUT, made)
    elif inspect.isasyncgen(made):
        yield call(lambda: made)
    else:
        getattr(made, "close", int)()
        raise InvalidTypeError(
            f"The function gave a {type(made).__name__}, and must give a simulator's generator. "
            "Write lambda draw: future(draw['z']), where future is an async generator function."
        )


class _TracedDraw(Mapping[Name, Any]):
    def __init__(self, columns: Columns, row: Any, values: Mapping[Name, Any]) -> None:
        self._columns = columns
        self._row = row
        self._values = values

    def __getitem__(self, name: Name) -> Any:
        if name in self._values:
            return self._values[name]
        column = self._columns[name]  # which notes it for the next attempt
        if type(self._row) is not int:
            raise LookupError(f"{name!r} is read too rarely to be traced.")
        return at(column, self._row)

    def __iter__(self) -> Iterator[Name]:
        return iter(self._columns.source)

    def __len__(self) -> int:
        return len(self._columns.source)


class _Row(Distribution):
    """Picks a draw for each of the compiler's trial runs."""

    def __init__(self, count: int) -> None:
        self.count = count

    def support(self, shape: Shape) -> Support:
        return Count(shape)

    def push(self, noise: Any) -> Any:
        row = (np.abs(noise) * 2**40).astype(np.int64) % self.count
        return row if row.ndim else int(row)


class _Picked(Distribution):
    """A column's value in one row."""

    parameters: ClassVar[Mapping[str, int]] = {"row": 0}

    def __init__(self, column: Array) -> None:
        self.row = 0
        self._at = functools.partial(at, column)  # the compiler would hash a bare array
        self._dtype = column.dtype
        self._support: Support = Real(column.shape[1:])
        with contextlib.suppress(TypeError):  # not every value is a label
            labels = dict.fromkeys(column.ravel().tolist() if column.dtype.kind != "f" else ())
            if 0 < len(labels) <= MOST_LABELS:
                self._support = Finite(labels, column.shape[1:])

    @property
    def event_shape(self) -> Shape:
        return self._support.shape

    @property
    def noise_shape(self) -> Shape:
        return ()

    def support(self, shape: Shape) -> Support:
        return self._support

    def push(self, noise: Any) -> Any:
        return self._at(self.row)

    def covers(self, column: Array) -> bool:
        labelled = isinstance(self._support, Finite)
        return column.dtype == self._dtype and (
            not labelled or bool(self._support.contains(column).all())
        )
