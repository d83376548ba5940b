"""A source as a file, in the envelope of all files. See docs/source.md for what it holds."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from foerster_async.compiler.probe import MAX_ELEMENTS
from foerster_async.compiler.problem import Problem
from foerster_async.compiler.task import Task
from foerster_async.data.codec import Columns, Slots
from foerster_async.data.failures import Dropped, FailedRow
from foerster_async.data.tables import Table
from foerster_async.fitted import files, migrations
from foerster_async.fitted.files import Model
from foerster_async.fitted.model import Fitted
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Finite
from foerster_async.runtime import records
from foerster_async.runtime.records import VERSION, require
from foerster_async.simulation.pieces import Piece
from foerster_async.source import flows, population
from foerster_async.source.state import (
    AVERAGING,
    METHODS,
    MOST_POOLED_VALUES,
    Round,
    Settings,
    SourceState,
)

KIND = "source"
MOST_OBSERVED_VALUES = 2**21
"""Larger observations are not stored, and must be given again on resuming."""


@dataclass(frozen=True)
class Finished:
    """The rows simulated from the current source so far."""

    indices: Array
    columns: Mapping[Name, Array]
    dropped: Array
    examples: tuple[FailedRow, ...]


@dataclass(frozen=True)
class Estimation:
    """A stored `SourceState`, with labels as their codes. A changed field is a new format."""

    settings: Settings
    problem: Problem
    values: Mapping[Name, Array]
    present: Mapping[Name, Array]
    digest: str
    start: Mapping[Name, Array]
    margins: Mapping[Name, Array]
    initial_moments: Array
    flow: Model | None
    posterior: Model | None
    reusable_rows: Mapping[Name, Array]
    rows: Finished
    dropped: Dropped
    history: tuple[Round, ...]
    checked: int
    notes: tuple[str, ...]
    fitted: Model | None
    finished: bool

    from_older = staticmethod(migrations.source_from_2)


_AS_THEY_ARE = (
    "digest",
    "margins",
    "initial_moments",
    "dropped",
    "history",
    "checked",
    "notes",
    "finished",
)


def freeze(state: SourceState) -> bytes:
    problem, table, pieces = state.problem, state.observations, state.pieces
    settings = state.settings
    files.require_storable(problem, settings.backend)
    if (
        settings.backend and settings.backend.device != "cpu"
    ):  # as for a model: the reader may lack it
        settings = dataclasses.replace(
            settings, backend=dataclasses.replace(settings.backend, device=None)
        )
    if table is None or sum(column.size for column in table.values.values()) > MOST_OBSERVED_VALUES:
        table = Table(0, {}, {})

    def coded(columns: Columns) -> Columns:
        return _relabelled(problem, columns, lambda support, column: support.codes(column))

    def model(flow: Fitted | None) -> Model | None:
        return None if flow is None else Model.of(flow)

    rows = Finished(
        np.concatenate([np.zeros(0, np.int64), *(piece.indices for piece in pieces)]),
        coded(population.join(*(piece.columns for piece in pieces if len(piece.indices)))),
        np.array([index for piece in pieces for index in piece.dropped], np.int64),
        tuple(example for piece in pieces for example in piece.examples),
    )
    record = Estimation(
        settings=settings,
        problem=files.with_plain_labels(problem),
        values=coded(table.values),
        present=table.present,
        start=coded(state.start),
        flow=model(state.flow),
        posterior=model(state.posterior),
        reusable_rows=coded(state.reusable_rows),
        rows=rows,
        fitted=model(state.fitted),
        **{name: getattr(state, name) for name in _AS_THEY_ARE},
    )
    return records.seal(KIND, VERSION, record)


def thaw(data: bytes, task: Task | None, where: str) -> SourceState:
    unsealed = records.unseal(data, KIND, VERSION, where)
    stored = records.read(unsealed, Estimation, where, files.VARIANTS)
    problem = stored.problem if task is None else files.joined(stored.problem, task, where)
    with records.checking(where):
        _check(stored, problem)
    whole = flows.under_any_source(problem)

    def labelled(columns: Columns) -> dict[Name, Array]:
        return _relabelled(problem, columns, lambda s, codes: s.labels.take(codes, mode="clip"))

    def flow(model: Model | None, of: Problem) -> Fitted | None:
        return dataclasses.replace(model, problem=of).restore(None, where) if model else None

    rows, fitted = stored.rows, flow(stored.fitted, whole)
    piece = Piece(rows.indices, labelled(rows.columns), rows.dropped.tolist(), list(rows.examples))
    table = Table(population.length(stored.values), labelled(stored.values), dict(stored.present))
    shared = stored.settings.method == "pa-shared"
    return SourceState(
        settings=stored.settings,
        problem=problem,
        task=task,
        observations=table if table.rows else None,
        start=labelled(stored.start),
        flow=flow(stored.flow, whole if shared else flows.of_targets(whole)),
        posterior=flow(stored.posterior, whole),
        reusable_rows=labelled(stored.reusable_rows),
        pieces=(piece,),
        fitted=fitted and dataclasses.replace(fitted, task=task),
        **{name: getattr(stored, name) for name in _AS_THEY_ARE},
    )


def _relabelled(
    problem: Problem, columns: Columns, change: Callable[[Finite, Array], Array]
) -> dict[Name, Array]:
    supports = {name: problem.schema[name].support for name in columns}
    return {
        name: change(support, columns[name]) if isinstance(support, Finite) else columns[name]
        for name, support in supports.items()
    }


def _check(stored: Estimation, problem: Problem) -> None:
    def fit(columns: Columns, rows: int, kinds: str) -> bool:
        return all(
            column.shape == (rows, *problem.schema[name].shape)
            and column.dtype.kind in kinds
            and (column.dtype.kind != "f" or not isinstance(problem.schema[name].support, Finite))
            for name, column in columns.items()
        )

    require(sum(math.prod(v.shape) for v in problem.schema.values()) <= MAX_ELEMENTS, "size")
    problem.check()
    settings, done, rows = stored.settings, len(stored.history), stored.rows
    require(settings.method in METHODS and problem.targets and settings.seed >= 0, "plan")
    require(settings.check_rows > 0 and settings.rounds >= max(done, 1), "plan")
    require(settings.draws is None or 0 < settings.draws <= MOST_POOLED_VALUES, "plan")
    require(max(done - 1, 0) <= stored.checked <= done, "history")
    require(done or not stored.finished, "history")
    require((stored.flow is None) == (done == 0), "source")
    slots = Slots(flows.of_targets(problem)).count
    require(
        stored.initial_moments.shape == (2, slots * bool(done))
        and stored.initial_moments.dtype == float,
        "start",
    )
    expected = stored.finished and settings.method in AVERAGING
    require((stored.fitted is not None) == expected, "posterior")
    observed = population.length(stored.values)
    require(stored.values.keys() == stored.present.keys(), "table")
    require(fit(stored.values, observed, "bif") and fit(stored.present, observed, "b"), "table")
    require(fit(stored.start, settings.simulations, "if"), "start")
    require(fit(stored.reusable_rows, population.length(stored.reusable_rows), "if"), "bank")
    require(rows.indices.ndim == rows.dropped.ndim == 1, "bank")
    require(rows.indices.dtype.kind == rows.dropped.dtype.kind == "i", "bank")
    require(fit(rows.columns, len(rows.indices), "if"), "bank")
    require(not len(rows.indices) or rows.columns.keys() == problem.schema.keys(), "bank")
