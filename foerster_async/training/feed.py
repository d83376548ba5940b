"""Batches of encoded rows and masks. Each is a function of the seed and the step alone."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from foerster_async.data.codec import Codec, Columns, Slots
from foerster_async.data.layout import Layout
from foerster_async.data.masks import MaskSampler
from foerster_async.model.supports import Array
from foerster_async.networks.contract import Batch, MaskedRows
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator

SCALING, WEIGHTS, MASKS, ORDER, SPREAD, HOLDOUT, EMULATED = range(7)
"""Keys of the independent generators within `Stream.NETWORK`. `SPREAD` shuffles a plate's members
and adds the noise that makes discrete values continuous."""
ENCODED_AT_ONCE = 2**20


def mask_sampler(slots: Slots) -> MaskSampler:
    sets = slots.problem.conditionings
    allowed = None if sets is None else np.array([slots.mask_of(names) for names in sets])
    return MaskSampler(slots.layout, allowed, slots.whole())


@dataclass(frozen=True)
class Encoded:
    """Rows as the network sees them when observed, and as it should draw them.

    The two differ only where the codec adds noise, to dequantise or to fill a constant.
    """

    seen: Array
    drawn: Array
    exists: Array | None = None
    """The slots that each row has, if some rows' plates are short."""

    @classmethod
    def of(
        cls, codec: Codec, columns: Columns, dtype: str, rng: np.random.Generator, job: Job
    ) -> "Encoded":
        rows = len(next(iter(columns.values())))
        seen = np.empty((rows, codec.slots.count), dtype)
        drawn = np.empty_like(seen) if codec.dequantises else seen
        step = max(ENCODED_AT_ONCE // codec.slots.count, 1)
        for start in range(0, rows, step):
            job.check()
            part, count = slice(start, start + step), min(step, rows - start)
            piece = {name: column[part] for name, column in columns.items()}
            seen[part] = codec.encode(piece, count)
            if drawn is not seen:
                drawn[part] = codec.encode_as_drawn(piece, count, rng)
        short = {
            name: np.ma.getmaskarray(column)
            for name, column in columns.items()
            if np.ma.is_masked(column)
        }
        return cls(seen, drawn, ~codec.slots.mask(short, rows) if short else None)

    def masked(self, rows: Array, observed: Array) -> Array:
        if self.drawn is self.seen:
            return self.seen[rows]
        return np.where(observed, self.seen[rows], self.drawn[rows])


class Supply:
    """Rows of one layout under fresh masks, in shuffled passes over a pool.

    A stream takes a new pool after so many `passes`, and a bank has None. A batch gets `size` rows.
    `among` is this supply's position and the number of them, where a batch mixes several lengths.
    """

    def __init__(
        self,
        layout: Layout,
        pool: Callable[[int], Encoded],
        passes: int | None,
        masks: MaskSampler,
        size: int,
        seed: int,
        among: tuple[int, int] = (0, 1),
    ) -> None:
        self.size, self.kinds = size, masks.kinds
        self._layout, self._passes, self._masks, self._among = layout, passes, masks, among
        self._pool = functools.lru_cache(maxsize=1)(pool)
        self.rows = len(self._pool(0).seen)
        self._order = functools.lru_cache(maxsize=1)(
            lambda epoch: generator(seed, Stream.NETWORK, ORDER, epoch, among[0]).permutation(
                self.rows
            )
        )

    def refills(self, number: int, count: int) -> bool:
        size, span = count * self.size, self.rows * (self._passes or 0)
        return bool(span) and ((number + 1) * size - 1) // span > (number * size - 1) // span

    def take(self, number: int, count: int, rng: np.random.Generator) -> tuple[MaskedRows, Array]:
        """The `number`th run of `count` batches, and the kind of each row's mask."""
        size = count * self.size
        observed, kind = self._masks.draw(rng, size)
        exists = self._masks.members(rng, size, evenly=self._among[1] == 1)
        observed &= exists
        parts, done = [], 0
        while done < size:
            epoch, offset = divmod(number * size + done, self.rows)
            rows = self._order(epoch)[offset : offset + size - done]
            pool = self._pool(epoch // self._passes if self._passes else 0)
            rows = rows % len(pool.seen)  # dropped rows make pools differ in length
            own = slice(done, done + len(rows))
            if pool.exists is not None:
                exists[own] &= pool.exists[rows]
                observed[own] &= exists[own]
            parts.append(pool.masked(rows, observed[own]))
            done += len(rows)
        arrays = (
            a.reshape(count, self.size, -1) for a in (np.concatenate(parts), observed, exists)
        )
        return MaskedRows(self._layout, *arrays), kind.reshape(count, self.size)


@dataclass(frozen=True)
class Cases:
    """The holdout: fixed pairs of a row and a mask."""

    batches: Batch
    """A stack of whole batches."""
    kind: Array
    """The kind of each row's mask. Any rows past its length only fill up the last batch."""
    kinds: tuple[str, ...]


class Feed:
    """Batches with some rows of each supply. `pack` is the network's `batches`."""

    def __init__(
        self,
        supplies: Sequence[Supply],
        pack: Callable[[Sequence[MaskedRows], np.random.Generator], Batch],
        seed: int,
    ) -> None:
        self._supplies, self._pack, self._seed = supplies, pack, seed
        self.batch = sum(supply.size for supply in supplies)
        self.rows = supplies[0].rows

    def refills(self, number: int, count: int) -> bool:
        """Whether a block needs a pool that the one before did not."""
        return any(supply.refills(number, count) for supply in self._supplies)

    def block(self, number: int, count: int) -> Batch:
        """The `number`th run of `count` batches."""
        return self._take(number, count, MASKS)[0]

    def cases(self, count: int) -> Cases:
        """The first so many rows, as a holdout."""
        batches, kind = self._take(0, math.ceil(count / self.batch), HOLDOUT)
        return Cases(batches, kind.ravel()[:count], self._supplies[0].kinds)

    def _take(self, number: int, count: int, purpose: int) -> tuple[Batch, Array]:
        rng = generator(self._seed, Stream.NETWORK, purpose, number)
        mix, kinds = zip(
            *(supply.take(number, count, rng) for supply in self._supplies), strict=True
        )
        return self._pack(mix, rng), np.concatenate(kinds, 1)
