"""A focused `Fitted`: trained for some observations, or given more rounds."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.codec import Codec
from foerster_async.data.numbers import Numbers
from foerster_async.data.ordering import in_canonical_order
from foerster_async.data.reader import read_observations
from foerster_async.data.table_reader import TableReader
from foerster_async.data.tables import Table
from foerster_async.errors import InvalidValueError
from foerster_async.fitted.focus import Focus, Focused, Question
from foerster_async.fitted.model import EXHAUSTED, PLATEAU, TIME_LIMIT, Fitted, Provenance, Receipt
from foerster_async.fitted.novelty.detector import NoveltyDetector
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.training.focusing import experiments
from foerster_async.training.focusing.experiments import Outcome, Setup
from foerster_async.training.focusing.rounds import Allowance

MOST_OBSERVATIONS = 100
DEFAULT_SIMULATIONS, DEFAULT_BATCHED_SIMULATIONS = 10_000, 50_000
"""Without `simulations=`, the rounds end here if the answer has not settled before."""


def read_focus(task: Task, observed: Any, nan: str, job: Job) -> Table:
    """One observation, or a list of them."""
    table = read_observations(task.problem, observed, nan, job, _is_many(task, observed, nan, job))
    if not 0 < table.rows <= MOST_OBSERVATIONS:
        raise InvalidValueError(
            f"observed has {table.rows:,} observations, and focusing takes 1 to "
            f"{MOST_OBSERVATIONS}. For more, train one model for them all, without observed=."
        )
    return in_canonical_order(task.problem, table)


def focus(
    setup: Setup, table: Table, simulations: int | None, guess: Mapping[Name, Array] | None = None
) -> Fitted:
    """`guess` holds draws of a rough posterior, for a table of one row."""
    task = setup.task
    questions = [
        Question.of(task.problem, table.part(slice(row, row + 1))) for row in range(table.rows)
    ]
    groups = experiments.grouped(questions)
    allowances = _allowances(task, simulations, [len(group) for group in groups])
    for group, allowance in zip(groups, allowances, strict=True):
        experiments.require_focusable(group, allowance.simulations)
    outcomes = [
        experiments.begin(setup, group, allowance, guess)
        for group, allowance in zip(groups, allowances, strict=True)
    ]
    return _with_outcomes(_blank(setup), outcomes, setup)


def add_rounds(setup: Setup, fitted: Fitted, simulations: int | None) -> Fitted:
    assert fitted.focus is not None
    earlier = fitted.focus.experiments
    allowances = _allowances(setup.task, simulations, [len(each.observations) for each in earlier])
    outcomes = [
        experiments.carry_on(setup, experiment, allowance)
        for experiment, allowance in zip(earlier, allowances, strict=True)
    ]
    return _with_outcomes(fitted, outcomes, setup)


def _is_many(task: Task, observed: Any, nan: str, job: Job) -> bool:
    """A table, or a list of records, is one observation if its rows are a plate's members."""
    problem = task.problem
    if not isinstance(observed, list | tuple):
        reader = TableReader(problem, nan, job, "The observation")
        return not problem.plates and (hasattr(observed, "columns") or reader.has_rows(observed))
    if not problem.plates:
        return True
    try:
        read_observations(problem, observed, nan, job, many=True)
    except InvalidValueError:
        return False
    return True


def _allowances(task: Task, simulations: int | None, sizes: Sequence[int]) -> list[Allowance]:
    """For groups of so many observations, each in proportion."""
    if simulations is None:
        if task.compilation.awaits:
            raise InvalidValueError(
                "This simulator awaits something, so each run may cost time or money. Say how many "
                "runs to spend, as in simulations=1000."
            )
        most = DEFAULT_BATCHED_SIMULATIONS if task.compilation.vectorized else DEFAULT_SIMULATIONS
        return [Allowance(most, until_settled=True) for _ in sizes]
    ends = np.cumsum([0, *sizes]) * simulations // sum(sizes)
    return [Allowance(share) for share in np.diff(ends).tolist()]


def _blank(setup: Setup) -> Fitted:
    """A model with no weights. Its codec only lays out the variables, so any values fit it."""
    problem, rng = setup.task.problem, generator(0, Stream.FOCUS)
    numbers = Numbers(problem)
    columns = numbers.columns(rng.random((4, numbers.size)), np.ones(numbers.size, bool))
    codec = Codec.fit(problem, columns, rng)
    provenance = Provenance(setup.seed, None)
    detector = NoveltyDetector.fit(codec, codec.encode(columns, 4))
    return Fitted(codec, Focused(), {}, detector, EXHAUSTED, Receipt(), provenance, task=setup.task)


def _with_outcomes(fitted: Fitted, outcomes: Sequence[Outcome], setup: Setup) -> Fitted:
    result = Focus(tuple(outcome.experiment for outcome in outcomes))
    dropped = sum((outcome.dropped for outcome in outcomes), fitted.provenance.dropped)
    provenance = dataclasses.replace(
        fitted.provenance,
        seed=outcomes[0].seed,
        simulations=result.simulations,
        failures=setup.options.failures,
        dropped=dataclasses.replace(dropped, attempted=result.simulations),
    )
    settled, seconds = all(outcome.settled for outcome in outcomes), setup.job.seconds
    return dataclasses.replace(
        fitted,
        focus=result,
        outcome=PLATEAU if settled else TIME_LIMIT if seconds > setup.deadline else EXHAUSTED,
        receipt=Receipt(seconds=fitted.receipt.seconds + seconds),
        provenance=provenance,
        notes=tuple(dict.fromkeys(note for outcome in outcomes for note in outcome.notes)),
        assessments=(),
    )
