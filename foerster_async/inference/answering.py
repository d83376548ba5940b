"""Answers a table of observations: exactly where it can, and otherwise from the network."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.ordering import in_canonical_order
from foerster_async.data.tables import Table
from foerster_async.density.censoring import IN_THE_SIMULATOR
from foerster_async.density.unknowns import NoDensity, censored_elements
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.inference import trials
from foerster_async.inference.drawing import Drawn, draw, unusual
from foerster_async.inference.exact import Correction, Corrector
from foerster_async.inference.focused import require_held
from foerster_async.inference.guesses import Guesses
from foerster_async.inference.posterior import Posterior
from foerster_async.inference.posteriors import Posteriors
from foerster_async.inference.priors import Priors, read_priors, require_unobserved
from foerster_async.inference.query import Query, usable
from foerster_async.inference.reweighting import reweighted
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
_ASKED = "exact=False asks for the network's draws. Leave it out."
_ROW_BY_ROW = (
    "This simulator runs row by row, and an exact answer would run it thousands of times. Pass "
    "exact=True to allow that. print(task.compilation) shows what keeps it from running in batches."
)


@dataclass(frozen=True)
class _Chunk:
    """The answers for some consecutive rows."""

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
    priors: Priors
    evidence_error: float | None
    """If given, an exact answer works on its `log_marginal` until it is this precise."""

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
        *,
        priors: Any = None,
        evidence_error: float | None = None,
    ) -> Self:
        """From the arguments of `infer`, as the user gave them."""
        if not isinstance(exact, bool | np.bool_ | None):
            raise InvalidTypeError(f"exact must be True, False or None, not {exact!r}.")
        if not isinstance(model, Task):
            usable(model)
            if model.likelihood:
                default_seconds = max(default_seconds, trials.SECONDS)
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
            read_priors(model, priors),
            evidence_error,
        )

    @functools.cached_property
    def _derived(self) -> list[Name]:
        return [n for n in self.model.problem.derived if self.targets is None or n in self.targets]

    def answer(self, table: Table, job: Job) -> Posteriors:
        """A posterior for each row. It blocks."""
        require_unobserved(self.priors, table)
        if not (isinstance(self.model, Fitted) and self.model.backend.order_matters):
            table = in_canonical_order(self.model.problem, table)
        schema = self.model.problem.resized(table.lengths).schema
        each = self.draws * sum(math.prod(variable.shape) for variable in schema.values())
        if each * table.rows > MAX_VALUES:
            raise InvalidValueError(
                f"{table.rows:,} observations of {self.draws:,} draws make {each * table.rows:,} "
                f"numbers, and the limit is {MAX_VALUES:,}. Ask for fewer, or in several calls."
            )
        corrector, chunks = self._corrector(table, job), []
        size = max(min(CHUNK_VALUES // each, CHUNK_ROWS), 1)
        for start in range(0, table.rows, size):
            chunks.append(
                self._chunk(table, range(start, min(start + size, table.rows)), corrector, job)
            )
        return Posteriors(table.rows, functools.partial(self._posterior, chunks, size), table.index)

    def _corrector(self, table: Table, job: Job) -> Corrector | None:
        model, drops = self.model, False
        if isinstance(model, Fitted) and model.likelihood and not self.exact:
            limits = self.seconds, self.seed, table.rows, self.priors
            return trials.TrialSampler.of(model, self.draws, self._derived, *limits, job)
        task = model if isinstance(model, Task) else None
        if isinstance(model, Fitted) and self.exact is not False:
            task = None if model.provenance.from_source else model.runnable
            drops = model.provenance.failures.drop or bool(model.provenance.dropped.count)
        with self._or_learned(table):
            if task is None:
                raise NoDensity(_why_not_exact(model) if self.exact is None else _ASKED)
            options = self.seconds, self.seed, bool(self.exact), drops, table.rows, self.priors
            return Corrector(task, self.draws, self._derived, *options, self.evidence_error)
        return None

    @contextlib.contextmanager
    def _or_learned(self, table: Table) -> Iterator[None]:
        """Where there is no density, go on if the network may answer instead."""
        try:
            yield
        except NoDensity as error:
            cause = str(error).partition(" Otherwise: ")[0] or _ROW_BY_ROW
            if censored := censored_elements(table):
                raise UnsupportedError(
                    f"{next(iter(censored))!r} is given by fa.between, which only an exact answer "
                    f"can use. {cause} Otherwise: {IN_THE_SIMULATOR}"
                ) from None
            if isinstance(self.model, Task):
                raise UnsupportedError(
                    f"{cause} Otherwise train a network with fa.train, and infer with that."
                ) from None
            if self.exact:
                raise

    def _chunk(self, table: Table, rows: range, corrector: Corrector | None, job: Job) -> _Chunk:
        part = table.part(slice(rows.start, rows.stop)).trimmed(self.model.problem)
        fitted = self.model.resized(part.lengths) if isinstance(self.model, Fitted) else None
        corrections, warnings, learned = {}, {}, None
        query, guesses = None, None
        if corrector and fitted and fitted.focus is not None:
            require_held(fitted, part, job)
        elif corrector and fitted and not fitted.likelihood:
            guesses = Guesses(fitted, query := Query.of(fitted, part), job)
        for place, row in enumerate(rows) if corrector else ():
            assert corrector
            observation = part.part(slice(place, place + 1))
            rough = functools.partial(guesses.of, place) if guesses else None
            with self._or_learned(observation):
                rng = generator(self.seed, Stream.REFINE, row)
                corrections[place] = corrector.correct(observation, rough, rng, job)
            if table.rows > 1:
                job.report("infer", row + 1, table.rows)
        if fitted and sum(each.columns is not None for each in corrections.values()) < len(rows):
            learned = self._learned(fitted, part, rows, job)
            job.report("infer", rows.stop, table.rows)
        if fitted and query and corrections:
            warnings = unusual(fitted, query, "the simulator may not suit these data")
        return _Chunk(part, learned, corrections, warnings)

    def _learned(self, fitted: Fitted, table: Table, rows: range, job: Job) -> Drawn:
        rngs = [generator(self.seed, Stream.INFER, row) for row in rows]
        if self.priors:
            return reweighted(fitted, table, self.priors, self.draws, rngs, self._derived, job)
        return draw(fitted, table, self.draws, rngs, self._derived, job)

    def _posterior(self, chunks: Sequence[_Chunk], size: int, index: int) -> Posterior:
        chunk, row = chunks[index // size], index % size
        correction, model = chunk.corrections.get(row), self.model
        if correction and correction.columns is not None:
            observation, columns = correction.observation, correction.columns
            warnings = chunk.warnings.get(row, [])
        else:
            assert chunk.learned
            observation = chunk.table.part(slice(row, row + 1))
            columns = {name: column[row] for name, column in chunk.learned.values.items()}
            warnings = chunk.learned.warnings.get(row, [])
        make = functools.partial(
            Posterior, model, observation, columns, self.targets, priors=self.priors
        )
        if correction:
            notes = (*warnings, *correction.warnings)
            outcome = correction.diagnostics, correction.log_marginal, correction.exact
            return make(notes, *outcome).in_given_order()
        lacks_task = isinstance(model, Fitted) and model.program_left_out and not model.task
        return make(
            (*warnings, *[NOT_CORRECTED] * (lacks_task and self.exact is None))
        ).in_given_order()


def _why_not_exact(model: Fitted | Task) -> str:
    """For a model that has no task to run."""
    if isinstance(model, Fitted) and model.provenance.from_source:
        return "The prior of an estimated source has no density, so its answers are learned."
    return "This model was loaded without its task. Load it with fa.load(path, task=task)."
