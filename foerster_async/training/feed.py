"""Batches of encoded rows and masks. Each is a function of the seed and the step alone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from foerster_async.data.codec import Codec, Columns, Slots
from foerster_async.data.masks import MaskSampler
from foerster_async.model.supports import Array
from foerster_async.networks.contract import Batch
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator

SCALING, WEIGHTS, MASKS, ORDER, SPREAD, HOLDOUT = range(6)
"""Paths within the network's random stream."""
ENCODED_AT_ONCE = 2**20


def mask_sampler(slots: Slots) -> MaskSampler:
    sets = slots.problem.conditionings
    allowed = None if sets is None else np.array([slots.mask_of(names) for names in sets])
    return MaskSampler(slots.layout, allowed, slots.whole())


@dataclass(frozen=True)
class Encoded:
    """Rows as they look when observed, and as they should be drawn."""

    seen: Array
    drawn: Array

    @classmethod
    def of(
        cls, codec: Codec, columns: Columns, dtype: str, rng: np.random.Generator, job: Job
    ) -> "Encoded":
        rows = len(next(iter(columns.values())))
        seen = np.empty((rows, codec.slots.count), dtype)
        drawn = np.empty_like(seen) if codec.spreads_values else seen
        step = max(ENCODED_AT_ONCE // codec.slots.count, 1)
        for start in range(0, rows, step):
            job.check()
            part, count = slice(start, start + step), min(step, rows - start)
            piece = {name: column[part] for name, column in columns.items()}
            seen[part] = codec.encode(piece, count)
            if drawn is not seen:
                drawn[part] = codec.encode_as_drawn(piece, count, rng)
        return cls(seen, drawn)

    def masked(self, rows: Array, observed: Array) -> Array:
        if self.drawn is self.seen:
            return self.seen[rows]
        return np.where(observed, self.seen[rows], self.drawn[rows])


class Feed:
    """Shuffled passes over a pool of rows. A stream takes a new pool after `passes` of them."""

    def __init__(
        self,
        pool: Callable[[int], Encoded],
        passes: int | None,
        masks: MaskSampler,
        seed: int,
        batch: int,
    ) -> None:
        self.batch = batch
        self._pool = functools.lru_cache(maxsize=1)(pool)
        self._passes = passes
        self._masks = masks
        self._seed = seed
        self.rows = len(self._pool(0).seen)
        self._order = functools.lru_cache(maxsize=1)(
            lambda epoch: generator(seed, Stream.NETWORK, ORDER, epoch).permutation(self.rows)
        )

    def refills(self, number: int, count: int) -> bool:
        """Whether a block needs a pool that the one before did not."""
        size, span = count * self.batch, self.rows * (self._passes or 0)
        return bool(span) and ((number + 1) * size - 1) // span > (number * size - 1) // span

    def block(self, number: int, count: int) -> Batch:
        """The values and masks of the `number`th run of `count` batches."""
        size = count * self.batch
        observed, _ = self._masks.draw(generator(self._seed, Stream.NETWORK, MASKS, number), size)
        parts, done = [], 0
        while done < size:
            epoch, offset = divmod(number * size + done, self.rows)
            rows = self._order(epoch)[offset : offset + size - done]
            pool = self._pool(epoch // self._passes if self._passes else 0)
            rows = rows % len(pool.seen)  # dropped rows make pools differ in length
            parts.append(pool.masked(rows, observed[done : done + len(rows)]))
            done += len(rows)
        return stacked(np.concatenate(parts), observed, self.batch)


@dataclass(frozen=True)
class Cases:
    """The holdout: fixed pairs of a row and a mask."""

    batches: Batch
    """A stack of whole batches."""
    kind: Array
    """The kind of each row's mask. Any rows past its length only fill up the last batch."""
    kinds: tuple[str, ...]

    @classmethod
    def of(cls, rows: Encoded, count: int, masks: MaskSampler, seed: int, batch: int) -> "Cases":
        observed, kind = masks.draw(generator(seed, Stream.NETWORK, HOLDOUT), count)
        values = rows.masked(np.arange(count) % len(rows.seen), observed)
        return cls(stacked(values, observed, batch), kind, masks.kinds)


def stacked(values: Array, observed: Array, batch: int) -> Batch:
    """Rows cut into batches. The last one is filled up with the first rows."""
    shape = -(-len(values) // batch), batch, values.shape[1]
    return tuple(
        np.resize(rows, shape) if len(rows) % batch else rows.reshape(shape)
        for rows in (values, observed)
    )
