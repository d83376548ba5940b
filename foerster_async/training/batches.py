"""The batches of one training run and of its holdout, at the lengths that the network asks for.

A network that takes plates of any length learns from a mix of lengths. A stream simulates each of
them by itself, and a bank's rows are cut short.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.codec import Codec, Columns
from foerster_async.data.failures import Dropped
from foerster_async.fitted.model import Fitted
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.training import feed
from foerster_async.training.data import (
    Data,
    cut_to,
    pool_passes,
    pool_rows,
    row_seconds,
    stream_pool,
    variables,
)
from foerster_async.training.feed import Cases, Encoded, Feed, Supply

HOLDOUT_UPDATES, HOLDOUT_VALUES = 16, 2**21
"""By default a check reads at most the rows of so many updates, and so many numbers."""


class TrainingBatches:
    """`first` is `data.training`, encoded at the lengths of the model's sample."""

    def __init__(self, fitted: Fitted, data: Data, first: Encoded, batch: int, job: Job) -> None:
        self._fitted, self._data, self._first, self._job = fitted, data, first, job
        self._task, self._provenance = fitted.require_task("Training"), fitted.provenance
        names = [plate.name for plate in fitted.problem.plates]
        self._mix = [
            (dict(zip(names, lengths, strict=True)), rows)
            for lengths, rows in fitted.network.batch_mix(batch)
        ]
        self._streams = self._provenance.simulations is None
        self._pool_divisor = 1 << (len(self._mix) - 1).bit_length()
        """Each entry of the mix has a pool of its own, so the pools are this many times smaller."""
        self.dropped: dict[int, Dropped] = {0: data.dropped}
        """By the number of the pool. It grows as a stream goes on."""

    def training(self) -> Feed:
        return self._feed(self._training_pool, self._streams)

    def holdout(self, batches_per_update: int) -> Cases | None:
        """The cases of a check, or None if there is no holdout."""
        if self._data.holdout is None:
            return None
        held = self._feed(self._holdout_pool, streams=False)
        values = sum(self._fitted.codec.resized(at).slots.count * rows for at, rows in self._mix)
        updates = np.clip(
            HOLDOUT_VALUES // (values * batches_per_update), 1, HOLDOUT_UPDATES * len(self._mix)
        )
        usual = int(updates) * batches_per_update * held.batch
        rows = math.inf if self._simulates_holdout else len(next(iter(self._data.holdout.values())))
        return held.cases(self._provenance.cases or int(min(4 * rows * len(self._mix), usual)))

    def simulating_seconds(self) -> float:
        """About what a stream spends on the rows of one batch."""
        if not self._streams:
            return 0
        return sum(rows * row_seconds(self._task.resized(at)) for at, rows in self._mix)

    @property
    def _simulates_holdout(self) -> bool:
        return self._streams and self._provenance.holdout_bank is None and len(self._mix) > 1

    def _feed(self, pool: Callable[[int, int], Encoded], streams: bool) -> Feed:
        supplies = []
        for index, (lengths, rows) in enumerate(self._mix):
            codec, among = self._fitted.codec.resized(lengths), (index, len(self._mix))
            passes = pool_passes(self._task.resized(lengths)) if streams else None
            masks, own = feed.mask_sampler(codec.slots), functools.partial(pool, index)
            supplies.append(
                Supply(codec.layout, own, passes, masks, rows, self._provenance.seed, among)
            )
        return Feed(supplies, self._fitted.network.batches, self._provenance.seed)

    def _training_pool(self, index: int, number: int) -> Encoded:
        lengths = self._mix[index][0]
        as_sampled = self._fitted.resized(lengths) is self._fitted.sample
        if not number and as_sampled and len(self._mix) == 1:
            return self._first
        if not self._streams:
            return self._encoded(index, self._data.training, feed.SPREAD, 0, index)
        # Each entry of the mix gets its own pool numbers. Pool 0 was simulated beforehand, and is
        # part of the stream only if it has the one set of lengths in the mix.
        task, number = self._task.resized(lengths), 1 + number * len(self._mix) + index
        number -= len(self._mix) == 1 and as_sampled
        bank = stream_pool(task, self._provenance, number, self._job, self._pool_divisor)
        self.dropped[number] = bank.dropped
        return self._encoded(index, variables(bank), feed.SPREAD, number)

    def _holdout_pool(self, index: int, _: int) -> Encoded:
        columns = self._data.holdout
        task = self._task.resized(self._mix[index][0])
        assert columns is not None
        if self._simulates_holdout or not _long_enough(columns, task.problem):
            divisor = max(
                self._pool_divisor, pool_rows(task) // max(self._provenance.holdout_rows, 1)
            )
            bank = stream_pool(
                task, self._provenance, index, self._job, divisor, Stream.HOLDOUT_ROWS
            )
            columns = variables(bank)
        return self._encoded(index, columns, feed.HOLDOUT, 0, index)

    def _encoded(self, index: int, columns: Columns, *path: int) -> Encoded:
        codec: Codec = self._fitted.codec.resized(self._mix[index][0])
        rng = generator(self._provenance.seed, Stream.NETWORK, *path)
        columns = cut_to(codec.slots.problem, columns, rng)
        return Encoded.of(codec, columns, self._fitted.backend.dtype, rng, self._job)


def _long_enough(columns: Columns, problem: Problem) -> bool:
    """Whether the columns' plates are at least as long as the problem's."""
    return all(
        np.all(np.less_equal(v.shape, columns[n].shape[1:])) for n, v in problem.schema.items()
    )
