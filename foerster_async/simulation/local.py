"""Rows made in this process: by the batched program, in a thread, or on the caller's loop."""

import threading
import time
from collections.abc import Sequence

import numpy as np

from foerster_async.compiler.interpreter import Interpreter
from foerster_async.compiler.plan import Plan
from foerster_async.runtime.interrupts import Interrupter, Stopped, UserThread, end_all
from foerster_async.simulation.collection import Collection
from foerster_async.simulation.deadline import FLUSH_SECONDS, Deadline
from foerster_async.simulation.pieces import Piece, invalid_rows, spans_of
from foerster_async.simulation.producer import RowProducer
from foerster_async.simulation.row_loop import DEFAULT_CONCURRENCY
from foerster_async.simulation.spot_check import Block, spot_check


def run_rows(
    collection: Collection,
    spans: Sequence[range],
    deadline: Deadline,
    concurrency: int | None = None,
) -> None:
    """This thread only collects, so finished rows reach the store even while another hangs."""
    if not spans or not deadline.may_start:
        return
    interrupter = Interrupter()
    producer = RowProducer(
        collection.spec, spans, interrupter, deadline.job.settings, collected=True
    )
    producer.last_start = deadline.last_start

    def collect() -> bool:
        """Whether running ended before time did."""
        while not producer.wait(FLUSH_SECONDS):
            collection.add(producer.take())
            if not deadline.keep_going():
                return False
        return True

    try:
        if not producer.needs_loop:
            thread = UserThread(producer.run_in_thread, interrupter)
            try:
                if collect():
                    thread.join()
            finally:
                if thread.is_alive():
                    end_all([thread])
                end_all(producer.stuck)
            if thread.error is not None and not isinstance(thread.error, Stopped):
                raise thread.error
        if producer.needs_loop and deadline.may_start:
            at_once = min(concurrency or DEFAULT_CONCURRENCY, sum(map(len, spans)))
            with deadline.job.beside(lambda: producer.run_on_loop(at_once)) as ended:
                if collect():
                    ended(threading.TIMEOUT_MAX)
    except BaseException:
        collection.keep(producer.take())
        raise
    collection.add(producer.take())


def run_program(collection: Collection, plan: Plan, deadline: Deadline) -> None:
    """Whole blocks are run, so that a row's rounding never depends on how many were asked for."""
    spec, wanted = collection.spec, collection.indices
    task, seeding = spec.task, spec.seeding
    size, checker = plan.rows(task.noise_width), None
    for start in range(wanted.start // size * size, wanted.stop, size):
        spans = collection.missing(range(start, start + size))
        if not spans:
            continue
        if not (deadline.keep_going() and deadline.may_start):
            return
        checker, began = checker or spot_check(task, deadline.job), time.thread_time()
        block, inside = np.arange(start, start + size), np.zeros(size, bool)
        for span in spans:
            inside[span.start - start : span.stop - start] = True
        given = {name: c.take(block, 0, mode="clip") for name, c in seeding.given.items()}
        interpreter = Interpreter(slice(None), given)
        noise = seeding.noise(task.noise_width, start, start + size)
        try:
            drawn = plan.run(task.ordered_sites, interpreter, noise)
        except Exception:  # one singular matrix fails its whole batch
            drawn = None
        if drawn is not None:
            columns = {name: drawn[task.sites[name].index] for name in spec.names}
            sure = inside & ~np.broadcast_to(interpreter.doubtful, size)
            sure[list(invalid_rows(task, columns))] = False
            seconds = time.thread_time() - began
            checker.check(Block(interpreter, noise, drawn, sure), seconds, deadline.job)
            kept = columns if sure.all() else {name: c[sure] for name, c in columns.items()}
            collection.add([Piece(block[sure], kept)])
            spans = spans_of(block[inside & ~sure])
        # The plain generator is the definition: it gives these rows, or their true errors.
        run_rows(collection, spans, deadline.with_grace())
