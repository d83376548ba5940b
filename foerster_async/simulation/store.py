"""A folder of finished rows. Each writer appends checksummed records to files of its own."""

import contextlib
import dataclasses
import logging
import os
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from foerster_async.compiler.identity.record import Identity
from foerster_async.compiler.task import Task, running_simulator
from foerster_async.data.failures import FailedRow, Failures
from foerster_async.errors import StorageError, UnsupportedError
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Finite
from foerster_async.runtime import records
from foerster_async.runtime.files import sync_folder, write_atomically
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.records import VERSION
from foerster_async.runtime.seeds import resolve_seed
from foerster_async.simulation import store_replay
from foerster_async.simulation.pieces import Piece, spans_of

MARK = bytes.fromhex("f0e257e29c41d3a86b0d7f15c8b3a964")
"""Ends each record, so that damage costs only the records that it touches."""
FILE_BYTES = 2**24
SYNC_SECONDS = 0.5


@dataclass(frozen=True)
class Header:
    fingerprint: str
    seed: int
    identity: Identity | None = None
    """None in format 1, and in the copy that each record has."""


@dataclass(frozen=True)
class Column:
    """The bytes of an array; for the type `|O`, its elements as plain data."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes
    elements: tuple[Any, ...]


@dataclass(frozen=True)
class Rows:
    header: Header
    kept: Array
    """Row numbers, as (start, stop) pairs."""
    columns: tuple[Column, ...]
    failures: Failures
    dropped: Array
    examples: tuple[FailedRow, ...]


class Store:
    """Opening creates the folder, or checks that it is for this task and seed."""

    def __init__(
        self, path: Path, task: Task, seed: int | None, failures: Failures, job: Job | None = None
    ) -> None:
        self.path = path
        self._folder = path / "rows"
        self._task = task
        self._names = [*task.schema, *task.problem.derived]
        self._failures = failures
        self._file: BinaryIO | None = None
        self._synced = time.monotonic()
        self._unsynced = False
        with self._explaining():
            if not self._folder.exists():
                self._create(Header(task.fingerprint, resolve_seed(seed), task.problem.identity))
            header = self._folder / "header"
            unsealed = records.unseal(header.read_bytes(), "store", VERSION, str(header))
        stored = records.read(unsealed, Header, str(header))
        self.header = Header(stored.fingerprint, stored.seed)
        self._of_format_1 = stored.identity is None
        if cause := task.difference(stored, job) or self._replayed(job):
            raise StorageError(
                f"The store {path} holds rows of another task. {cause} For this task's own rows, "
                "use another folder."
            )
        if seed not in (None, self.header.seed):
            raise StorageError(
                f"The store {path} holds rows of seed {self.header.seed}, not {seed}. Leave seed= "
                "out to go on with them, or use another folder."
            )

    def read(self) -> Iterator[Piece]:
        """All sound records, oldest file first. Rows in damaged ones count as missing."""
        with self._explaining():
            for file in sorted(self._folder.glob("*.rows")):
                # What follows the last mark is a write that was cut short, or is still going on.
                for data in filter(None, file.read_bytes().split(MARK)[:-1]):
                    try:
                        unsealed = records.unseal(data, "rows", VERSION, str(file))
                    except StorageError:
                        logging.getLogger("foerster_async").warning(
                            "A record in %s is damaged. Its rows are simulated again.", file
                        )
                        continue
                    yield self._piece(records.read(unsealed, Rows, str(file)), file)

    def append(self, piece: Piece) -> None:
        """Once this returns, the rows outlive the process."""
        if not len(piece.indices) and not piece.dropped:
            return
        names = self._names if len(piece.indices) else ()
        rows = Rows(
            self.header,
            _pairs(piece.indices),
            tuple(self._column(name, piece.columns[name]) for name in names),
            self._failures,
            _pairs(np.array(piece.dropped, np.int64)),
            tuple(piece.examples),
        )
        data = memoryview(records.seal("rows", VERSION, rows) + MARK)
        with self._explaining():
            self._file = self._file or self._new_file()
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                self.close()  # nothing may follow half a record
                raise
            self._unsynced = True
            if self._file.tell() > FILE_BYTES:
                self.close()

    def sync(self) -> None:
        """Call this often, and rows also outlive a power cut."""
        if self._file and self._unsynced and time.monotonic() > self._synced + SYNC_SECONDS:
            with self._explaining():
                os.fsync(self._file.fileno())
            self._synced, self._unsynced = time.monotonic(), False

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with self._explaining(), file:
                os.fsync(file.fileno())

    def _replayed(self, job: Job | None) -> str | None:
        pieces = self.read() if self._of_format_1 else ()
        piece = next((piece for piece in pieces if len(piece.indices)), None)
        if piece is None:
            return None
        with running_simulator(job):
            return store_replay.difference(self._task, self.header.seed, piece)

    def _new_file(self) -> BinaryIO:
        if self._of_format_1:  # an older release must refuse the store, not take it for damaged
            header = dataclasses.replace(self.header, identity=self._task.problem.identity)
            write_atomically(self._folder / "header", records.seal("store", VERSION, header))
            self._of_format_1 = False
        name = f"{time.time_ns():020}-{secrets.token_hex(4)}.rows"
        file = (self._folder / name).open("xb", buffering=0)
        sync_folder(self._folder)
        return file

    def _create(self, header: Header) -> None:
        """Renaming a folder fails if another writer's is there, so only one header can win."""
        partial = self.path / f".rows.{secrets.token_hex(4)}.partial"
        try:
            write_atomically(partial / "header", records.seal("store", VERSION, header))
            partial.rename(self._folder)
            sync_folder(self.path)
        except OSError:
            if not self._folder.exists():
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"Could not use the store {self.path}: {error}. The rows written so far are safe. "
                "Free some space or repair the folder, and make the same call again."
            ) from error

    def _labels(self, name: Name) -> Finite | None:
        support = getattr(self._task.schema.get(name), "support", None)
        return support if isinstance(support, Finite) else None

    def _column(self, name: Name, values: Array) -> Column:
        if labels := self._labels(name):
            values = labels.codes(values)
        if not values.dtype.hasobject:
            return Column(values.dtype.str, values.shape, values.tobytes(), ())
        elements = tuple(values.ravel().tolist())
        if not _is_plain(elements):
            raise UnsupportedError(
                f"A store holds data only, and the derived value {name!r} is {elements[0]!r}. Make "
                "it a number or a text, or list it in hidden=."
            )
        return Column("|O", values.shape, b"", elements)

    def _piece(self, rows: Rows, file: Path) -> Piece:
        if rows.header != self.header:
            raise StorageError(f"{file} comes from the store of another task or seed. Remove it.")
        try:
            piece = Piece(_indices(rows.kept))
            names = self._names if len(piece.indices) else ()
            piece.columns = {
                name: self._values(name, column, len(piece.indices))
                for name, column in zip(names, rows.columns, strict=True)
            }
            dropped = _indices(rows.dropped).tolist()
        except (ValueError, TypeError, IndexError) as error:
            raise records.malformed(str(file), error) from error
        if rows.failures == self._failures:
            piece.dropped, piece.examples = dropped, list(rows.examples)
        elif dropped and names and self._task.boundary and self._task.boundary.batched:
            raise StorageError(
                f"The store {self.path} has batches from which rows were dropped, and part of a "
                f"batch cannot be run again. Pass failures={rows.failures}, or use another folder."
            )
        return piece

    def _values(self, name: Name, column: Column, count: int) -> Array:
        if column.dtype == "|O":
            values = np.fromiter(column.elements, object, len(column.elements))
        else:
            values = np.frombuffer(column.data, column.dtype)
        site = self._task.sites[name]
        depth, shape = len(site.plates), (self._task.schema.get(name) or site).shape
        if column.shape[1 : 1 + depth] != shape[:depth]:
            raise StorageError(
                f"The store {self.path} has {name!r} for {column.shape[1 : 1 + depth]} members, "
                f"and this task has {shape[:depth]}. Resize the task, or use another folder."
            )
        if column.shape != (count, *shape):
            raise ValueError(f"{name!r} has the wrong shape")
        labels, values = self._labels(name), values.reshape(column.shape)
        return labels.labels[values] if labels else values


def _pairs(indices: Array) -> Array:
    return np.array([(span.start, span.stop) for span in spans_of(indices)], np.int64)


def _indices(pairs: Array) -> Array:
    starts, stops = pairs.reshape(-1, 2).T
    sizes = stops - starts
    return np.arange(sizes.sum()) + np.repeat(stops - np.cumsum(sizes), sizes)


def _is_plain(value: object) -> bool:
    if isinstance(value, Mapping):
        value = tuple(value.items())
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is int:
        return -(2**63) <= value < 2**64
    return value is None or type(value) in (bool, float, str, bytes)
