"""Simulations whose targets are drawn from the current source."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.codec import Columns
from foerster_async.data.failures import Dropped
from foerster_async.fitted.model import Fitted
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream
from foerster_async.simulation.pieces import Piece
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.simulate import Options, collect
from foerster_async.source import exploration, flows, population
from foerster_async.source.randomness import Purpose, new_seed, stream
from foerster_async.source.state import SourceState
from foerster_async.training.data import streams


class MemoryStore:
    """A store in memory, from which finished rows go into the checkpoint."""

    def __init__(self, task: Task, pieces: tuple[Piece, ...], on_sync: Callable[[], None]) -> None:
        self.pieces = list(pieces)
        self.sync = on_sync
        self._schema = task.schema

    def read(self) -> Iterator[Piece]:
        return iter(tuple(self.pieces))

    def append(self, piece: Piece) -> None:
        if len(piece.indices) or piece.dropped:
            columns = {n: np.array(c) for n, c in piece.columns.items() if n in self._schema}
            self.pieces.append(dataclasses.replace(piece, columns=columns))


def simulate(
    state: SourceState, count: int, explore: bool, options: Options, kept: MemoryStore, job: Job
) -> tuple[Columns, Dropped]:
    """The first `count` rows from the source that the latest round gave."""
    task, seed, number = state.task, state.settings.seed, len(state.history)
    assert task is not None
    given, most = dict(state.start), max(count, state.settings.simulations)
    if state.flow is not None:
        rng = stream(seed, Purpose.PARAMETERS, number)
        given = flows.sample(state.flow, most, rng, job)
        if explore:
            given = exploration.spread_out(state, given, rng)
            # The simulator never promised to work that far out.
            failures = dataclasses.replace(options.failures, drop=True)
            options = dataclasses.replace(options, failures=failures)
    given |= _inputs(task, state, most, stream(seed, Purpose.INPUTS, number))
    seeding = Seeding(seed, Stream.SOURCE, (number,), given)
    store: Any = None if streams(task) else kept  # traced rows are cheaper to make again
    try:
        bank = collect(task, range(count), seeding, options, job, store).bank()
    except Exception as error:
        if number and hasattr(error, "__notes__"):
            error.add_note(
                f"The targets came from the source of round {number}, which may be anywhere in "
                "their supports."
            )
        raise
    return {
        name: bank.columns[name] for name in task.schema
    }, Dropped() if explore else bank.dropped


def fresh_bank(
    state: SourceState, flow: Fitted, count: int, seed: int, options: Options, job: Job
) -> Bank:
    """Rows from the source, on a stream that no round uses."""
    assert state.task is not None
    rng = stream(seed, Purpose.SIMULATE)
    given = flows.sample(flow, count, rng, job) | _inputs(state.task, state, count, rng)
    bank = collect(
        state.task, range(count), Seeding(new_seed(rng), given=given), options, job
    ).bank()
    return dataclasses.replace(bank, seed=None)  # no seed would make these rows from the priors


def _inputs(
    task: Task, state: SourceState, count: int, rng: np.random.Generator
) -> dict[Name, Array]:
    """Known inputs are taken from the observations, unless they depend on a simulated site."""
    table, problem = state.observations, task.problem
    hidden_parents = problem.hidden and problem.structure.parents is None
    if table is None or task.boundary is not None or hidden_parents:
        return {}
    free: list[Name] = []
    for name in problem.schema:
        site = task.sites[name]
        settable = name in problem.known_inputs and site.random and not site.raw
        if settable and task.parents[name] <= set(free):
            free.append(name)
    rows = population.take(table, rng.integers(table.rows, size=count)) if free else table
    # Simulations have every member of a plate, so an absent one repeats the first.
    first = {
        name: rows.values[name][:, *[np.s_[:1]] * len(problem.plates_of[name])] for name in free
    }
    return {name: np.where(rows.present[name], rows.values[name], first[name]) for name in free}
