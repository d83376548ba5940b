"""Answers a table of observations: exactly where it can, and otherwise from the network."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.tables import Table
from foerster_async.density.unknowns import NoDensity
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.inference.drawing import Drawn, draw, unusual
from foerster_async.inference.exact import Correction, Corrector
from foerster_async.inference.guesses import Guesses
from foerster_async.inference.posterior import Posterior
from foerster_async.inference.posteriors import Posteriors
from foerster_async.inference.query import Query, usable
from foerster_async.model.names import Name, Names
from foerster_async.runtime.arguments import positive_number, whole_number
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator, resolve_seed

MAX_VALUES = 2**32
CHUNK_VALUES, CHUNK_ROWS = 2**20, 2048
NOT_CORRECTED = (
    "This model was loaded without its task, and its program has steps that a file cannot hold, so "
    "these are the learned draws. For exact ones, load it with fa.load(path, task=task)."
)


@dataclass(frozen=True)
class _Chunk:
    table: Table
    learned: Drawn | None
    corrections: dict[int, Correction]
    warnings: dict[int, list[str]]
    """Of the rows whose draws are not the learned ones."""


@dataclass(frozen=True)
class Request:
    """The checked options of a call."""

    model: Fitted | Task
    draws: int
    targets: tuple[Name, ...] | None
    exact: bool | None
    seconds: float
    seed: int

    @classmethod
    def of(
        cls,
        model: Any,
        draws: int,
        targets: Names | None,
        exact: bool | None,
        seconds: float | None,
        default_seconds: float,
        seed: int | None,
    ) -> Self:
        if not isinstance(exact, bool | np.bool_ | None):
            raise InvalidTypeError(f"exact must be True, False or None, not {exact!r}.")
        if not isinstance(model, Task):
            usable(model)
            if exact:
                model.require_priors("An exact answer", "Use the learned posterior as it is.")
                model.runnable or model.require_task("An exact answer")
        elif exact is not None and not exact:
            raise InvalidValueError(
                "exact=False asks for a network's draws, and a task has no network. Train one with "
                "fa.train(task), or leave exact out."
            )
        return cls(
            model,
            whole_number("draws", draws, low=1),
            None if targets is None else model.problem.names.expand(targets, "targets"),
            None if exact is None else bool(exact),
            default_seconds if seconds is None else positive_number("seconds", seconds),
            resolve_seed(seed),
        )

    @functools.cached_property
    def _derived(self) -> list[Name]:
        return [n for n in self.model.problem.derived if self.targets is None or n in self.targets]

    @property
    def _numbers(self) -> int:
        """Of one draw."""
        if isinstance(self.model, Fitted):
            return self.model.codec.slots.count
        return sum(math.prod(variable.shape) for variable in self.model.schema.values())

    def answer(self, table: Table, job: Job) -> Posteriors:
        each = self.draws * self._numbers
        if each * table.rows > MAX_VALUES:
            raise InvalidValueError(
                f"{table.rows:,} observations of {self.draws:,} draws make {each * table.rows:,} "
                f"numbers, and the limit is {MAX_VALUES:,}. Ask for fewer, or in several calls."
            )
        corrector, chunks = self._corrector(table.rows), []
        size = max(min(CHUNK_VALUES // each, CHUNK_ROWS), 1)
        for start in range(0, table.rows, size):
            chunks.append(
                self._chunk(table, range(start, min(start + size, table.rows)), corrector, job)
            )
        return Posteriors(table.rows, functools.partial(self._posterior, chunks, size), table.index)

    def _corrector(self, observations: int) -> Corrector | None:
        model, drops = self.model, False
        task = model if isinstance(model, Task) else None
        if isinstance(model, Fitted) and self.exact is not False:
            task = None if model.provenance.from_source else model.runnable
            drops = model.provenance.failures.drop or bool(model.provenance.dropped.count)
        with self._or_learned():
            options = self.seconds, self.seed, bool(self.exact), drops, observations
            return Corrector(task, self.draws, self._derived, *options) if task else None
        return None

    @contextlib.contextmanager
    def _or_learned(self) -> Any:
        """Where there is no density, go on if the network may answer instead."""
        try:
            yield
        except NoDensity as error:
            if self.exact and isinstance(self.model, Fitted):
                raise
            if isinstance(self.model, Task):
                raise _untrained(self.model, error) from None

    def _chunk(self, table: Table, rows: range, corrector: Corrector | None, job: Job) -> _Chunk:
        model, part = self.model, table.part(slice(rows.start, rows.stop))
        corrections, warnings, learned = {}, {}, None
        query, guesses = None, None
        if corrector and isinstance(model, Fitted):
            guesses = Guesses(model, query := Query.of(model, part), job)
        for place, row in enumerate(rows) if corrector else ():
            assert corrector
            one = slice(place, place + 1)
            rough = functools.partial(guesses.of, place) if guesses else None
            with self._or_learned():
                rng = generator(self.seed, Stream.REFINE, row)
                corrections[place] = corrector.correct(part.part(one), rough, rng, job)
            if table.rows > 1:
                job.report("infer", row + 1, table.rows)
        if isinstance(model, Fitted):
            if sum(each.columns is not None for each in corrections.values()) < len(rows):
                rngs = [generator(self.seed, Stream.INFER, row) for row in rows]
                learned = draw(model, part, self.draws, rngs, self._derived, job)
                job.report("infer", rows.stop, table.rows)
            if query and corrections:
                warnings = unusual(model, query, "the simulator may not suit these data")
        return _Chunk(part, learned, corrections, warnings)

    def _posterior(self, chunks: Sequence[_Chunk], size: int, index: int) -> Posterior:
        chunk, row = chunks[index // size], index % size
        observation, correction = chunk.table.part(slice(row, row + 1)), chunk.corrections.get(row)
        columns = correction.columns if correction else None
        warnings = chunk.warnings.get(row, [])
        if columns is None:
            assert chunk.learned
            columns = {name: column[row] for name, column in chunk.learned.values.items()}
            warnings = chunk.learned.warnings.get(row, [])
        if correction is None:
            model = self.model
            lacks_task = isinstance(model, Fitted) and model.program_left_out and not model.task
            lacks_task &= self.exact is None
            own = (*warnings, *[NOT_CORRECTED] * lacks_task)
            return Posterior(model, observation, columns, self.targets, own)
        return Posterior(
            self.model,
            observation,
            columns,
            self.targets,
            (*warnings, *correction.warnings),
            correction.diagnostics,
            correction.log_marginal,
            correction.exact,
        )


def _untrained(task: Task, error: NoDensity) -> UnsupportedError:
    """A task has no network to fall back on."""
    if error.args:
        cause = str(error).partition(" Otherwise: ")[0]
        return UnsupportedError(
            f"{cause} Otherwise train a network with fa.train, and infer with that."
        )
    return UnsupportedError(
        "This simulator runs row by row, and an exact answer would run it thousands of times. Pass "
        "exact=True to allow that, or train a network with fa.train, and infer with that. "
        "print(task.compilation) shows what keeps it from running in batches."
    )
