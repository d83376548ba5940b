"""Gathers pieces into the columns of a bank, and passes them on to a store."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.encoding import embed
from foerster_async.data.failures import KEPT_EXAMPLES, Dropped, FailedRow
from foerster_async.data.values import typed
from foerster_async.errors import SimulationError, UnsupportedError
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Embedding, Sequence
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.pieces import Piece, RowSpec, padded_lists
from foerster_async.simulation.store import Store

MAX_BYTES = 2**36
ENCODED_AT_ONCE = 64
MISSING, KEPT, DROPPED = range(3)


class Collection:
    """The rows `indices` of one spec, in any order of arrival. For one thread at a time."""

    def __init__(self, spec: RowSpec, indices: range, job: Job, store: Store | None) -> None:
        self.spec = spec
        self.indices = indices
        self.done = 0
        self.stored = store is not None
        self.resumed = False
        """Whether an earlier run may have used up the first draws of the user's own generators."""
        self._job = job
        self._store = store
        schema = spec.task.schema
        size = len(indices) * sum(8 * math.prod(spec.task.sites[n].shape) for n in spec.names)
        if size > MAX_BYTES:
            raise UnsupportedError(
                f"{len(indices):,} rows would take {size / 2**30:,.0f} GiB, and the limit is "
                f"{MAX_BYTES // 2**30} GiB. Ask for fewer, or let train stream them."
            )
        self._columns = {
            name: np.empty((len(indices), *variable.shape), variable.support.dtype)
            for name, variable in schema.items()
        }
        self._state = np.zeros(len(indices), np.uint8)
        self._examples: list[FailedRow] = []

    def add(self, pieces: Iterable[Piece]) -> None:
        """Keep all that is valid, and only then raise the first error."""
        pieces = list(pieces)
        self.keep(pieces)
        for piece in pieces:
            if piece.error is not None:
                raise piece.error

    def keep(self, pieces: Iterable[Piece]) -> None:
        """`add`, for when the collection is ending anyway."""
        task = self.spec.task
        raw = any(task.sites[name].raw for name in task.schema)
        for piece in pieces:
            # Encoding may be slow, and cancellation should lose little of it.
            whole = self.spec.batched or not raw
            step = max(len(piece.indices), 1) if whole else ENCODED_AT_ONCE
            for start in range(0, max(len(piece.indices), 1), step):
                part = slice(start, start + step)
                columns = {name: column[part] for name, column in piece.columns.items()}
                ready = Piece(piece.indices[part], in_own_types(task, columns, self._job))
                if not start:
                    ready.dropped, ready.examples = piece.dropped, piece.examples
                if self._store is not None:
                    self._store.append(ready)
                self._place(ready)

    def sync(self) -> None:
        if self._store is not None:
            self._store.sync()

    def restore(self, piece: Piece) -> None:
        """Take from a stored piece what is wanted and still missing."""

        def wanted(indices: Array) -> Array:
            inside = (indices >= self.indices.start) & (indices < self.indices.stop)
            return inside & (self._state.take(indices - self.indices.start, mode="clip") == MISSING)

        dropped = np.array(piece.dropped, np.int64)
        new, lost = wanted(piece.indices), dropped[wanted(dropped)].tolist()
        # Two writers may have cut batches differently, and parts of both would share random draws.
        rows = np.r_[piece.indices, dropped]
        if self.spec.batched and not wanted(rows[rows < self.indices.stop]).all():
            return
        columns = {name: column[new] for name, column in piece.columns.items()}
        listed = set(lost)
        examples = [example for example in piece.examples if example.row in listed]
        self._place(Piece(piece.indices[new], columns, lost, examples))

    def missing(self, within: range | None = None) -> list[range]:
        """The rows that are neither kept nor dropped."""
        first = self.indices.start
        start = first if within is None else max(within.start, first)
        state = self._state[start - first : None if within is None else within.stop - first]
        edges = np.flatnonzero(np.diff(state == MISSING, prepend=False, append=False)) + start
        return list(map(range, edges[::2].tolist(), edges[1::2].tolist()))

    def bank(self) -> Bank:
        kept = self._state == KEPT
        count = int(np.count_nonzero(kept))
        if not count and self.done == len(self.indices) > 0:
            raise SimulationError(f"Every row failed. The first: {self._examples[0].reason}")
        rows = slice(count) if kept[:count].all() else kept
        return Bank(
            self.spec.task.problem,
            {name: self._columns[name][rows] for name in self.spec.names if name in self._columns},
            self.spec.seeding.seed,
            self.spec.failures,
            self._with_unfinished(Dropped(self.done - count, self.done, tuple(self._examples))),
            "complete" if self.done == len(self.indices) else "time-limit",
        )

    def kept_indices(self) -> Array:
        """The index of each row of the bank."""
        return np.flatnonzero(self._state == KEPT) + self.indices.start

    def _with_unfinished(self, dropped: Dropped) -> Dropped:
        """Count as dropped the rows that later ones overtook: leaving out slow rows is a bias."""
        if self.done == len(self.indices):
            return dropped
        gaps = [span for span in self.missing() if span.stop < self.indices.stop]
        count, reason = sum(map(len, gaps)), "It had not finished when time ran out."
        late = [FailedRow(row, reason) for gap in gaps for row in gap[:KEPT_EXAMPLES]]
        return dataclasses.replace(
            dropped,
            count=dropped.count + count,
            attempted=dropped.attempted + count,
            examples=tuple(_earliest([*dropped.examples, *late])),
        )

    def _place(self, piece: Piece) -> None:
        places = piece.indices - self.indices.start
        for name, values in piece.columns.items() if len(places) else ():
            if name not in self._columns:
                self._columns[name] = np.zeros((len(self.indices), *values.shape[1:]), values.dtype)
            elif name not in self.spec.task.schema:  # derived: of whatever type the values need
                old = self._columns[name]
                self._columns[name] = old.astype(np.result_type(old, values), copy=False)
            self._columns[name][places] = values
        self._state[places] = KEPT
        self.done += len(places) + len(piece.dropped)
        if piece.dropped:
            self._state[np.array(piece.dropped) - self.indices.start] = DROPPED
            self._examples = _earliest(self._examples + piece.examples)


def in_own_types(task: Task, columns: Mapping[Name, Array], job: Job) -> dict[Name, Array]:
    """What a simulator gave, as a bank holds it: raw values encoded, and lists padded."""
    ready = dict(columns)
    for name in filter(task.schema.__contains__, columns):
        support, column = task.schema[name].support, columns[name]
        if isinstance(support, Embedding) and task.sites[name].raw:
            ready[name] = embed(name, column.tolist(), support, job)
        elif isinstance(support, Sequence) and task.sites[name].raw:
            ready[name] = np.array([padded_lists(name, lists, support) for lists in column])
        else:
            ready[name] = typed(column, support)
    return ready


def _earliest(examples: list[FailedRow]) -> list[FailedRow]:
    return sorted(examples, key=lambda example: example.row)[:KEPT_EXAMPLES]
