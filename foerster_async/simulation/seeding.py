"""Where each row's randomness comes from. Row i is the same however the rows are shared out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.seeds import Stream, generator

# These fix what a seed means, in stored banks too.
BLOCK_ROWS, BLOCK_ELEMENTS = 4096, 2**16
_NOISE, _ROW, _BATCH = range(3)


@dataclass(frozen=True)
class Seeding:
    seed: int
    stream: Stream = Stream.SIMULATE
    path: tuple[int, ...] = ()
    """Counters that set apart several collections in one stream, such as rounds."""
    given: Mapping[Name, Array] = field(default_factory=dict)
    """Sites that are set, not drawn: a column each, indexed by row."""
    first_given: int = 0
    """The row with which those columns start. A worker is sent only its own part of them."""

    def noise(self, width: int, start: int, stop: int) -> Array:
        """(stop - start, width) standard normal noise."""
        rows = min(BLOCK_ROWS, 1 << max((BLOCK_ELEMENTS // max(width, 1)).bit_length() - 1, 0))
        first = start // rows * rows
        noise = np.empty((stop - first, width))
        for row in range(first, stop, rows):
            block = generator(self.seed, self.stream, _NOISE, row // rows, *self.path)
            block.standard_normal(out=noise[row - first : row - first + rows])
        return noise[start - first :]

    def row_rng(self, row: int) -> np.random.Generator:
        return generator(self.seed, self.stream, _ROW, row, *self.path)

    def batch_rng(self, first_row: int) -> np.random.Generator:
        return generator(self.seed, self.stream, _BATCH, first_row, *self.path)
