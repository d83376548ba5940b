"""Runs the simulator at chosen parameters, on any executor and into a store."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.failures import Dropped, FailedRow
from foerster_async.errors import SimulationError
from foerster_async.fitted.focus import Runs
from foerster_async.model.supports import Array
from foerster_async.runtime import records
from foerster_async.runtime.files import write_atomically
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.simulate import Options, collect
from foerster_async.simulation.store import Store
from foerster_async.training.focusing.interception import REPLIES
from foerster_async.training.focusing.parameters import SettableSites

KIND = "proposed parameters"


@dataclass(frozen=True)
class Proposed:
    """The coordinates of the runs from number `start` on, stored before any of them is made."""

    start: int
    points: Array


class BatchRunner:
    """Run number i keeps the parameters that it was first given, however often it is begun."""

    def __init__(
        self,
        task: Task,
        parameters: SettableSites,
        seeding: Seeding,
        options: Options,
        store: Store | None,
        job: Job,
    ) -> None:
        self.seed = seeding.seed
        self.dropped = Dropped()
        self._task = task
        self._parameters = parameters
        self._seeding = seeding
        self._options = options
        self._store = store
        self._job = job
        self._proposed: dict[int, Array] = {}
        for file in sorted(store.path.glob("*.points")) if store else ():
            unsealed = records.unseal(file.read_bytes(), KIND, records.VERSION, str(file))
            stored = records.read(unsealed, Proposed, str(file))
            self._proposed |= enumerate(stored.points, stored.start)

    def run(self, start: int, points: Array) -> Runs:
        rows, parameters = range(start, start + len(points)), self._parameters
        if self._store is not None:
            points = np.array([self._proposed.get(row, points[row - start]) for row in rows])
            if any(row not in self._proposed for row in rows):
                data = records.seal(KIND, records.VERSION, Proposed(start, points))
                write_atomically(self._store.path / f"{start:09}-{rows.stop:09}.points", data)
        own = parameters.columns(points)
        # `given` is indexed by the run's number. Earlier runs get a filler that nothing reads.
        index = np.maximum(np.arange(rows.stop) - start, 0)
        given = {
            name: column[index]
            if column.strides[0]
            else np.broadcast_to(column[:1], (rows.stop, *column.shape[1:]))
            for name, column in own.items()
        }
        seeding = dataclasses.replace(self._seeding, given=given)
        collection = collect(self._task, rows, seeding, self._options, self._job, self._store)
        kept = collection.kept_indices() - start
        numbers, replies = parameters.numbers.of(own, len(rows)), np.full(len(rows), None)
        succeeded = np.isin(np.arange(len(rows)), kept)
        examples: tuple[FailedRow, ...]
        try:
            bank = collection.bank()
        except SimulationError as error:  # every run failed, and a later round may do better
            examples = (FailedRow(start, str(error)),)
        else:
            numbers[kept] = parameters.numbers.of(bank.columns, len(kept))
            replies[kept] = bank.columns.get(REPLIES)
            examples = bank.dropped.examples
        self.dropped += Dropped(len(rows) - len(kept), len(rows), examples)
        return Runs(points, numbers, succeeded, replies)


@contextlib.contextmanager
def open_batches(
    task: Task,
    parameters: SettableSites,
    seeding: Seeding,
    any_seed: bool,
    options: Options,
    folder: Path | None,
    job: Job,
) -> Iterator[BatchRunner]:
    """With `any_seed`, a store that exists supplies its own."""
    assert seeding.stream == Stream.FOCUS
    if folder is None:
        yield BatchRunner(task, parameters, seeding, options, None, job)
        return
    store = Store(folder, task, None if any_seed else seeding.seed, options.failures, job)
    with contextlib.closing(store):
        seeding = dataclasses.replace(seeding, seed=store.header.seed)
        yield BatchRunner(task, parameters, seeding, options, store, job)
