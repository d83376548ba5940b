"""What an executor's workers run: one chunk of rows at a time."""

import collections
import contextvars
import dataclasses
import decimal
import faulthandler
import os
import secrets
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import anyio

from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Embedding
from foerster_async.runtime.interrupts import Interrupter, Stopped
from foerster_async.runtime.jobs import first_error
from foerster_async.runtime.user_settings import UserSettings
from foerster_async.simulation import shipping
from foerster_async.simulation.module_values import ModuleValues, Place, adopt
from foerster_async.simulation.pieces import Piece, RowSpec
from foerster_async.simulation.producer import RowProducer
from foerster_async.simulation.user_generators import Generators, require_same, reseed

CHUNK_SECONDS = 0.2
"""How long a chunk is meant to take."""
LAST_START = 0.3
"""After this many seconds, a worker hands back the rows that it has not started."""
WATCH_SECONDS = 0.05
AUDITS = 20
HANG_SECONDS = 5.0
KEPT_PAYLOADS = 4
_PROCESS = secrets.token_hex(8)


@dataclass(frozen=True)
class Chunk:
    rows: range
    given: Mapping[Name, Array]
    concurrency: int
    audit: bool = False
    """Run the rows more than once, to see that they depend on no copied generator."""
    values: Mapping[Place, bytes] = field(default_factory=dict)
    """The collector's globals that some worker has asked for."""


@dataclass
class Reply:
    pieces: list[Piece]
    left: range
    """The rows that were not started."""
    seconds: float
    needs_loop: bool
    stuck: bool
    moved_generators: tuple[str, list[bytes]] = ("", [])
    """Which copy of the simulator this is, and the prior states of the generators that it moved."""
    needed_globals: Sequence[Place] = ()
    """The globals that it needs before it can run any row."""


ReplyFuture = Future[Reply | bytes]
"""A reply that crosses to another process comes pickled."""


@dataclass(frozen=True)
class _Environment:
    """What a simulator may read in the collector, beyond what is pickled with it."""

    process: tuple[str, int]
    modules: ModuleValues
    decimals: decimal.Context

    def enter(self) -> None:
        self.modules.set_variables()
        decimal.setcontext(self.decimals)


class Payload:
    """What workers need to make rows. Threads share one, and each other process gets a copy."""

    def __init__(self, spec: RowSpec, backend: str, settings: UserSettings, reseed: bool) -> None:
        self.key = secrets.token_hex(8)
        self.copy = secrets.token_hex(8)
        self.spec = spec
        self.backend = backend
        self.settings = settings
        self.reseed = reseed
        """Whether a copy must move the user's generators off the streams that they start on."""
        self.context = contextvars.copy_context()
        self.needed_globals: Sequence[Place] = ()
        self.shipped: list[object] = []
        self.interrupter = Interrupter()
        self.running: dict[RowProducer, bool] = {}
        """Each producer in a thread of this process, and whether it has ended."""
        self.generators: Generators | None = None
        """The user's generators in a worker's process. None in the collector's own payload."""
        self.packed_states: list[bytes] = []
        self.pickling_error: Exception | None = None
        """The error from pickling it, kept here because executors wrap or swallow it."""
        self._packed: tuple[str, bytes] | None = None

    def packed(self) -> tuple[str, bytes]:
        # An executor may ask from a thread of its own.
        return self.context.copy().run(self._pack)

    def _pack(self) -> tuple[str, bytes]:
        if self._packed is None:
            task = self.spec.task
            try:
                environment = _Environment(
                    (_PROCESS, os.getpid()), ModuleValues(task), decimal.getcontext()
                )
                sent = (
                    _for_workers(self.spec),
                    self.backend,
                    self.settings,
                    self.reseed,
                    environment,
                )
                data, shipped = shipping.pack(sent, task.simulator)
            except Exception as error:
                self.pickling_error = error
                raise
            self.packed_states = Generators(task, shipped).states()
            self._packed = self.key, data
        return self._packed

    def __reduce__(self) -> tuple[object, ...]:
        return tuple, (self.packed(),)


def _for_workers(spec: RowSpec) -> RowSpec:
    """Leave out what only the collector needs, such as encoders, which may hold whole models."""
    task, schema = spec.task, dict(spec.task.schema)
    for name, variable in schema.items():
        if isinstance(variable.support, Embedding):
            schema[name] = dataclasses.replace(variable, support=Embedding(variable.support.size))
    problem = dataclasses.replace(task.problem, schema=schema)
    task = dataclasses.replace(task, problem=problem, parents={}, observed={})
    return RowSpec(task, dataclasses.replace(spec.seeding, given={}), spec.failures)


_copies: collections.OrderedDict[str, Payload] = collections.OrderedDict()
_copies_lock = threading.Lock()
_forgotten: collections.deque[str] = collections.deque(maxlen=64)
_is_own_worker = threading.Event()


def _copy_of(key: str, data: bytes, values: Mapping[Place, bytes]) -> Payload:
    """This process's payload. It is unpickled once, so that the simulator keeps its caches."""
    with _copies_lock:
        if key not in _copies:
            (*arguments, environment), shipped = shipping.unpack(data)
            payload = Payload(*arguments)
            payload.context.run(environment.enter)
            if environment.process != (_PROCESS, os.getpid()):  # Dask's workers may be threads
                payload.needed_globals = environment.modules.differing()
            payload.shipped, payload.generators = shipped, Generators(payload.spec.task, shipped)
            _copies[key] = payload
        _copies.move_to_end(key)
        if len(_copies) > KEPT_PAYLOADS:
            _copies.popitem(last=False)
        payload = _copies[key]
        if payload.needed_globals and values.keys() >= set(payload.needed_globals):
            payload.shipped += adopt({place: values[place] for place in payload.needed_globals})
            payload.needed_globals, payload.generators = (
                (),
                Generators(payload.spec.task, payload.shipped),
            )
        return payload


def forget(key: str) -> None:
    """Stop this process's rows of one collection, and those that are still queued."""
    _forgotten.append(key)
    if payload := _copies.pop(key, None):
        payload.interrupter.interrupt()


def start_own_worker(parent: int) -> None:
    """Set up a process of `executor="processes"`, which must never outlive the collector."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(WATCH_SECONDS)
        if hasattr(os, "killpg"):  # with any program that the simulator has started
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the collector
    _is_own_worker.set()
    threading.Thread(target=watch, daemon=True).start()


def run_chunk(sent: Payload | tuple[str, bytes], chunk: Chunk) -> Reply | bytes:
    """A thread that shares the payload leaves its rows in `running`, for the collector to take."""
    if isinstance(sent, Payload):
        return _run(sent, chunk)
    if sent[0] in _forgotten:
        return Reply([], chunk.rows, 0.0, False, False)
    payload = _copy_of(*sent, chunk.values)
    if payload.needed_globals:
        return Reply([], chunk.rows, 0.0, False, False, needed_globals=payload.needed_globals)
    assert payload.generators is not None
    if payload.reseed:
        reseed(payload.spec.task, secrets.token_bytes(16))
        payload.reseed = False
    before = payload.generators.states()
    reply = _run(payload, chunk)
    moved = [
        old for old, new in zip(before, payload.generators.states(), strict=True) if old != new
    ]
    reply.moved_generators = payload.copy, moved
    until = time.monotonic() + CHUNK_SECONDS
    for _ in range(AUDITS if chunk.audit else 0):  # a discrete row may repeat by chance
        require_same(reply.pieces, _run(payload, chunk).pieces)
        if time.monotonic() > until:
            break
    for piece in reply.pieces:
        piece.error = piece.error and shipping.portable(piece.error)
    return shipping.dumps(reply)


def _run(payload: Payload, chunk: Chunk) -> Reply:
    with payload.settings.applied():
        return payload.context.copy().run(_run_rows, payload, chunk)


def _run_rows(payload: Payload, chunk: Chunk) -> Reply:
    spec, rows, shared = payload.spec, chunk.rows, payload.generators is None
    if chunk.given and not shared:
        seeding = dataclasses.replace(spec.seeding, given=chunk.given, first_given=rows.start)
        spec = dataclasses.replace(spec, seeding=seeding)
    producer = RowProducer(spec, [rows], payload.interrupter, payload.settings, collected=False)
    began = time.monotonic()
    producer.last_start = began + LAST_START
    guarded = _is_own_worker.is_set() and spec.failures.timeout is not None
    if guarded:
        # Only exiting can stop native code that holds the interpreter lock or blocks the loop.
        limit = (spec.failures.retries + 1) * (spec.failures.timeout or 0) + HANG_SECONDS
        faulthandler.dump_traceback_later(limit, exit=True)
    if shared:
        payload.running[producer] = False
    try:
        if not producer.needs_loop:
            producer.run_in_thread()
        if producer.needs_loop:
            at_once = min(chunk.concurrency, len(rows))
            anyio.run(
                _until_stopped, producer, at_once, payload.interrupter, backend=payload.backend
            )
    except Stopped:
        pass
    finally:
        if shared:
            payload.running[producer] = True
        if guarded:
            faulthandler.cancel_dump_traceback_later()
    left, seconds = range(producer.reached, rows.stop), time.monotonic() - began
    pieces = [] if shared else producer.take()
    return Reply(pieces, left, seconds, producer.needs_loop, bool(producer.stuck))


async def _until_stopped(producer: RowProducer, concurrency: int, interrupter: Interrupter) -> None:
    async def watch() -> None:
        while not interrupter.stopped:
            await anyio.sleep(WATCH_SECONDS)
        group.cancel_scope.cancel()

    with first_error():
        async with anyio.create_task_group() as group:
            group.start_soon(watch)
            await producer.run_on_loop(concurrency)
            group.cancel_scope.cancel()
