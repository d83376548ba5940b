"""Runs a compiled simulator under any interpreter: batched where it can, else row by row."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Rows
from foerster_async.compiler.plan import Plan
from foerster_async.compiler.task import Task
from foerster_async.errors import UnsupportedError
from foerster_async.model.distributions.namespaces import PLAIN_NUMBERS
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream
from foerster_async.simulation.row_loop import DEFAULT_CONCURRENCY, each_row
from foerster_async.simulation.rows import Row
from foerster_async.simulation.seeding import Seeding

Interpret = Callable[[Rows], Interpreter]
OnError = Callable[[int, Exception], None] | None
Part = tuple[slice | Array, Mapping[Name, Array]]
"""Some rows, and their columns."""

HELD_VALUES = 2**16
STEP_ELEMENTS = 4096


def replay(
    task: Task,
    noise: Array,
    interpret: Interpret,
    job: Job,
    wanted: Sequence[Name] | None = None,
    given: Sequence[Name] = (),
) -> dict[Name, Array]:
    """The `wanted` sites, by default all, for each row of `noise`.

    `interpret(rows)` makes the interpreter of one row or one batch. A row that a batch leaves
    doubtful is run again alone, so an interpreter that keeps results must overwrite them. Sites in
    `given` are only read from the interpreter's own `given`, so their parents need not be run.
    """
    names = list(task.sites if wanted is None else wanted)
    until = None if wanted is None else max(names, key=lambda name: task.sites[name].index)
    return Replay(task, noise, job, names, until).everything(task.plan(wanted, given), interpret)


@dataclass(frozen=True)
class Replay:
    """Runs on one matrix of noise that keep the sites in `names`. A row ends at `until`."""

    task: Task
    noise: Array
    job: Job
    names: Sequence[Name]
    until: Name | None = None
    seeding: Seeding = field(default_factory=lambda: Seeding(0, Stream.WORLDS))
    check: Callable[[], None] = lambda: None
    """Called before each row that runs in the job's thread. It may block, or raise to stop."""
    phase: str | None = None
    """What its progress is reported as, if at all."""

    def everything(
        self, plan: Plan | None, interpret: Interpret, on_error: OnError = None
    ) -> dict[Name, Array]:
        parts, left = self.batches(plan, interpret)
        parts += self.rows(np.flatnonzero(left), interpret, on_error)
        self._report(len(self.noise))
        return join(len(self.noise), parts) if parts else {}

    def batch_size(self, plan: Plan) -> int:
        """A scan's steps run in a Python loop, so its batches must not shrink as it gets longer."""
        width = self.task.noise_width
        steps = max((axis.most for axis in self.task.axes.values() if axis.ordered), default=0)
        return max(plan.rows(width), STEP_ELEMENTS * steps // max(width, steps, 1))

    def batches(
        self, plan: Plan | None, interpret: Interpret, size: int | None = None
    ) -> tuple[list[Part], Array]:
        """What the program gives, and for each row whether it is left to the plain generator."""
        task, count = self.task, len(self.noise)
        parts: list[Part] = []
        left = np.ones(count, bool)
        if plan is None:
            return parts, left
        if task.program:
            task.program.require_runnable()
        size = size or self.batch_size(plan)
        for start in range(0, count, size):
            self._report(start)
            rows = slice(start, min(start + size, count))
            interpreter = interpret(rows)
            try:
                with self.job.settings.applied():
                    drawn = plan.run(task.ordered_sites, interpreter, self.noise[rows])
            except Exception:  # one bad row fails its batch; the generator gives the true error
                continue
            left[rows] = interpreter.doubtful
            if not left[rows].all():
                parts.append((rows, {n: drawn[task.sites[n].index] for n in self.names}))
        return parts, left

    def rows(self, indices: Array, interpret: Interpret, on_error: OnError = None) -> list[Part]:
        """These rows, from the plain generator.

        `on_error(row, error)` may raise the error or forgive it. A forgiven row, like one that its
        interpreter ended early, holds a copy of another row's values. A block that has only such
        rows gives no part.
        """

        async def run(index: int, has_loop: bool) -> Mapping[Name, object] | None:
            if not has_loop:
                self.check()
            row = Row(self.task, self.seeding, index, self.noise[index])
            try:
                await row.run(has_loop, interpret(index), self.until)
            except Exception as error:
                if on_error is None:
                    raise
                on_error(index, error)
            return row.values if on_error is None or row.values.keys() >= wanted else None

        if len(indices) and self.task.simulator is None and self.task.program is not None:
            raise UnsupportedError(
                f"The saved program cannot run {len(indices):,} of the draws, for which the "
                "simulator may fail. Load the model with task=, so that it can run them itself."
            )
        parts: list[Part] = []
        wanted, sites = set(self.names), [self.task.sites[name] for name in self.names]
        size = max(HELD_VALUES // len(self.task.sites), 8 * DEFAULT_CONCURRENCY)
        for start in range(0, len(indices), size):
            self._report(len(self.noise) - len(indices) + start)
            block = indices[start : start + size]
            done = each_row(block.tolist(), run, self.job)
            if filler := next(filter(None, done), None):
                columns = {
                    s.name: as_column(
                        [(row or filler)[s.name] for row in done], not s.shape or s.raw
                    )
                    for s in sites
                }
                parts.append((block, columns))
        return parts

    def _report(self, done: int) -> None:
        self.job.check()
        if self.phase:
            self.job.report(self.phase, done, len(self.noise))


def as_column(values: Sequence[Any], single: bool) -> Array:
    """One value for each row, as an array. If `single`, each is one element, even a tuple."""
    kinds = set(map(type, values))
    if kinds <= PLAIN_NUMBERS:
        return np.array(values)
    if single:
        values = [v.item() if getattr(v, "shape", None) == () else v for v in values]
        kinds = set(map(type, values))
        if kinds != {str} and not kinds <= PLAIN_NUMBERS:
            return np.fromiter(values, object, len(values))
    return np.array(values)


def join(count: int, parts: Sequence[Part]) -> dict[Name, Array]:
    """Whole columns. A later part overwrites an earlier one, and a row in no part is arbitrary."""
    if len(parts) == 1 and len(np.arange(count)[parts[0][0]]) == count:
        return dict(parts[0][1])
    columns = {}
    for name, first in parts[0][1].items():
        dtypes = {part[name].dtype for _, part in parts}
        alike = len({dtype.kind in "biuf" for dtype in dtypes}) == 1
        columns[name] = np.empty(
            (count, *first.shape[1:]), np.result_type(*dtypes) if alike else object
        )
        for rows, part in parts:
            columns[name][rows] = part[name]
    return columns
