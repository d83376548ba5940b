"""The default backend: an autoregressive flow whose steps are mixtures of normals.

An encoder reads whatever is observed, once for each query. A light decoder then draws the wanted
slots one after another, so draws cost little and the density is exact, with exact masses for
labels. `structure` reads the layout, `gaussian` fits the linear answer that the network corrects,
`encoder` and `decoder` are the two halves, `sampler` runs them for queries, `loss` for training,
and `network` holds the defaults.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Self

from foerster_async.backends.contract import Backend, Network
from foerster_async.backends.flow.structure import SMALL, TINY, breadth
from foerster_async.backends.layout import Layout
from foerster_async.errors import InvalidTypeError, InvalidValueError

_PLENTY_OF_ROWS = 30_000
_LARGEST = {"width": 4096, "depth": 64, "components": 256}


@dataclass(frozen=True, kw_only=True)
class Flow(Backend):
    """A conditional autoregressive flow. Sizes left out are chosen from the task.

    `width` and `depth` are those of the encoder, and `components` is the number of normals in each
    slot's mixture. `device` is where it trains; draws and densities are computed on the host.
    """

    width: int | None = None
    depth: int | None = None
    components: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, largest in _LARGEST.items():
            size = getattr(self, name)
            if size is None and name != "components":
                continue
            if isinstance(size, bool) or not hasattr(size, "__index__"):
                raise InvalidTypeError(f"Flow's `{name}` must be an integer, not {size!r}.")
            if not 1 <= size <= largest:
                raise InvalidValueError(f"Flow's `{name}` must be from 1 to {largest}, not {size}.")
            object.__setattr__(self, name, int(size))

    def sized(self, layout: Layout, rows: int | None) -> Self:
        width, depth = 64, 2
        if breadth(layout) <= TINY:
            width = 32
        elif breadth(layout) > SMALL and (rows is None or rows >= _PLENTY_OF_ROWS):
            depth = 5
        return dataclasses.replace(self, width=self.width or width, depth=self.depth or depth)

    def build(self, layout: Layout) -> Network:
        return _built(self, layout)


@functools.lru_cache(maxsize=32)
def _built(settings: Flow, layout: Layout) -> Network:
    from foerster_async.backends.flow.network import FlowNetwork

    return FlowNetwork(settings, layout)
