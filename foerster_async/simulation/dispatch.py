"""Cuts the missing rows into chunks, keeps an executor supplied, and collects what comes back."""

import collections
import concurrent.futures
import math
import pickle
import time
from collections.abc import Iterable

from foerster_async.errors import FoersterError, SimulationError
from foerster_async.runtime.interrupts import UserThread, end_all
from foerster_async.simulation import module_values
from foerster_async.simulation.collection import Collection
from foerster_async.simulation.deadline import FLUSH_SECONDS, Deadline
from foerster_async.simulation.executors import ExecutorLike, open_workers
from foerster_async.simulation.pieces import Piece
from foerster_async.simulation.producer import backlog_limit
from foerster_async.simulation.row_loop import DEFAULT_CONCURRENCY
from foerster_async.simulation.worker import CHUNK_SECONDS, Chunk, Payload, Reply, ReplyFuture

DRAIN_SECONDS = 0.4
# A chunk has at most this many times the rows that have come back so far. With a store it stays
# small, since one row that hangs keeps all of its chunk from being stored.
GROWTH, GROWTH_WITH_STORE = 4, 1 / 16


def run_on_executor(
    collection: Collection, deadline: Deadline, executor: ExecutorLike, concurrency: int | None
) -> None:
    if not (spans := collection.missing()) or not deadline.may_start:
        return
    dispatch = _Dispatch(collection, spans, deadline, executor, concurrency)
    try:
        dispatch.run()
    finally:
        dispatch.end()


class _Dispatch:
    def __init__(
        self,
        collection: Collection,
        spans: list[range],
        deadline: Deadline,
        executor: ExecutorLike,
        concurrency: int | None,
    ) -> None:
        self._collection = collection
        self._spec = collection.spec
        self._deadline = deadline
        self._concurrency = concurrency
        self._awaits = self._spec.task.needs_loop
        self._unsent_spans = collections.deque(spans)
        self._retries: collections.deque[tuple[range, bool]] = collections.deque()
        """Rows that were handed out before, and whether each must now run alone."""
        self._unsent = sum(map(len, spans))
        self._in_flight: dict[ReplyFuture, Chunk] = {}
        self._returned = 0
        self._rate = 0.0
        self._most = backlog_limit(self._spec)
        self._crashes: collections.Counter[int] = collections.Counter()
        self._copy_by_state: dict[bytes, str] = {}
        self._audit = self._audit_passed = False
        self._stuck: list[UserThread] = []
        self._values: dict[module_values.Place, bytes] = {}
        job = deadline.job
        self._payload = Payload(self._spec, job.backend, job.settings, collection.resumed)
        self._workers = open_workers(executor, self._payload, None if self._awaits else concurrency)

    def run(self) -> None:
        while self._deadline.keep_going():
            self._supply()
            if not self._in_flight:
                return
            concurrent.futures.wait(self._in_flight, FLUSH_SECONDS, "FIRST_COMPLETED")
            self._collection.add(self._receive_all())

    def end(self) -> None:
        """Stop what can be stopped, and keep the rows that arrive within a moment."""
        try:
            self._workers.interrupt()
            for future in self._in_flight:
                self._workers.withdraw(future)
            worth_waiting = self._collection.stored or not self._workers.killable
            until = time.monotonic() + DRAIN_SECONDS * worth_waiting
            while time.monotonic() < until and not all(f.done() for f in self._in_flight):
                concurrent.futures.wait(self._in_flight, FLUSH_SECONDS)
                self._payload.interrupter.interrupt()
            for future in [
                f for f in self._in_flight if f.done() and (f.cancelled() or f.exception())
            ]:
                del self._in_flight[future]
            self._collection.keep(self._receive_all())
            end_all(self._stuck)
        finally:
            self._workers.close()

    def _supply(self) -> None:
        workers, limit = self._workers.count(), self._concurrency
        if limit is None:
            places, each = workers * self._workers.queued, DEFAULT_CONCURRENCY
        elif self._awaits:
            places = min(workers, limit)
            each = math.ceil(limit / places)
        else:
            places, each = min(limit, workers * self._workers.queued), 1
        while len(self._in_flight) < places and (
            self._retries or (self._unsent_spans and self._deadline.may_start)
        ):
            taken = sum(chunk.concurrency for chunk in self._in_flight.values())
            at_once = each if limit is None else min(each, limit - taken)
            if at_once < 1:
                return
            values = dict(self._values) if self._retries else {}
            rows = self._next_rows(at_once if self._awaits else 1, workers)
            given = self._spec.seeding.given
            parts = {name: column[rows.start : rows.stop] for name, column in given.items()}
            chunk = Chunk(rows, parts, at_once, self._audit and not self._audit_passed, values)
            self._in_flight[self._workers.submit(chunk)] = chunk

    def _next_rows(self, at_once: int, workers: int) -> range:
        again = bool(self._retries)
        span, alone = self._retries.popleft() if again else (self._unsent_spans.popleft(), False)
        rows = self._spec.first_call(span)
        if not alone and not self._spec.batched:
            seconds = min(CHUNK_SECONDS, (self._deadline.last_start - time.monotonic()) / 4)
            growth = GROWTH_WITH_STORE if self._collection.stored else GROWTH
            size = min(self._rate * seconds, self._returned * growth, self._most)
            size = max(int(size) // at_once, 1) * at_once
            rows = span[: size if again else min(size, math.ceil(self._unsent / workers))]
        if (rest := span[len(rows) :]) and again:
            self._retries.appendleft((rest, alone))
        elif rest:
            self._unsent_spans.appendleft(rest)
        self._unsent -= 0 if again else len(rows)
        return rows

    def _receive_all(self) -> Iterable[Piece]:
        pieces = []
        for future in [future for future in self._in_flight if future.done()]:
            pieces += self._receive(future, self._in_flight.pop(future))
        for producer, ended in self._payload.running.copy().items():
            pieces += producer.take()
            if ended:
                del self._payload.running[producer]
                self._stuck += producer.stuck
        return pieces

    def _receive(self, future: ReplyFuture, chunk: Chunk) -> list[Piece]:
        if future.cancelled():
            return [Piece(error=SimulationError(f"The executor cancelled {_rows(chunk)}."))]
        if (error := future.exception()) is not None:
            self._workers.release(future, broken=True)
            return self._after_failure(chunk, error)
        sent = future.result()
        reply = pickle.loads(sent) if isinstance(sent, bytes) else sent
        self._workers.release(future, reply.stuck)
        if reply.needed_globals:
            new = set(reply.needed_globals) - self._values.keys()
            self._values |= module_values.packed(new, self._spec.task.simulator)
            self._retries.append((chunk.rows, False))
            return []
        self._awaits |= reply.needs_loop
        if chunk.audit:
            self._audit_passed = True
        elif not self._audit_passed and self._shares_a_generator(reply):
            self._audit = True
            self._retries.append((chunk.rows, False))
            return []
        if reply.left:
            self._retries.append((reply.left, False))
        count = len(chunk.rows) - len(reply.left)
        self._returned += count
        self._rate = count / max(reply.seconds, 1e-6)
        return reply.pieces

    def _shares_a_generator(self, reply: Reply) -> bool:
        """Whether it drew from a state that this process, or another worker, also had."""
        copy, states = reply.moved_generators
        return any(
            state in self._payload.packed_states
            or self._copy_by_state.setdefault(state, copy) != copy
            for state in states
        )

    def _after_failure(self, chunk: Chunk, error: BaseException) -> list[Piece]:
        if not isinstance(error, Exception):
            raise error
        if not self._workers.died(error):
            if not isinstance(error, FoersterError):
                error.add_note(f"From the executor, while it ran {_rows(chunk)}.")
            return [Piece(error=self._payload.pickling_error or error)]
        rows, failures = chunk.rows, self._spec.failures
        if rows == self._spec.first_call(rows):
            self._crashes[rows.start] += 1
        if self._crashes[rows.start] <= failures.retries:
            self._retries.append((rows, True))
            return []
        late = f", or was killed for taking over {failures.timeout} s" if failures.timeout else ""
        failure = SimulationError(
            f"A worker crashed{late}, in {_rows(chunk)} of seed {self._spec.seeding.seed}. Look "
            "for a fault in native code or a lack of memory, or pass failures=fa.Failures(...) to "
            "retry or drop such rows."
        )
        failure.__cause__ = error
        return [self._spec.failed(rows, failure)]


def _rows(chunk: Chunk) -> str:
    rows = chunk.rows
    return f"row {rows[0]}" if len(rows) == 1 else f"rows {rows[0]} to {rows[-1]}"
