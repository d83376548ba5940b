"""The default backend: an autoregressive flow whose steps are mixtures of normals.

An encoder reads whatever is observed, once for each question. A light decoder then draws the wanted
slots one after another, so draws cost little and the density is exact, with exact masses for
labels. Both follow the task's plates, so one set of weights serves any number of members.

- `levels` reads the plates as a tree, and `batches` turns rows into each level's arrays.
- `pooling` goes up that tree, and `encoder` comes down it again. `layers` has their parts.
- `least_squares` and `positions` compute for them what a network would be slow to learn.
- `decoder` gives one slot's distribution. `loss` calls it in training, and `sampler` for queries.
  `coupling` and `shrinkage` give it the dependence that least squares can find.
- `network` joins them, and `sizes` holds the defaults.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from foerster_async.data.layout import Layout
from foerster_async.networks.contract import KEPT_NETWORKS, Backend, Network
from foerster_async.networks.flow.sizes import default_sizes
from foerster_async.runtime.arguments import whole_number

_LARGEST = {"width": 4096, "depth": 64, "decoder_width": 1024, "components": 256, "members": 32}


@dataclass(frozen=True, kw_only=True)
class Flow(Backend):
    """A conditional autoregressive flow. Sizes left out are chosen from the task and the budget.

    Args:
        width: The features of the encoder, which runs once for each observation.
        depth: The encoder's residual blocks.
        decoder_width: The features of the decoder. It runs for each value drawn, so this sets the
            cost of a draw.
        components: The number of normals in each value's mixture.
        members: The size of the ensemble. So many flows train side by side, and share the draws.
        dtype: `"float32"` or `"float64"`.
        device: Where it trains, such as `"cpu"` or `"gpu:1"`. Draws and densities are computed on
            the host.
    """

    width: int | None = None
    depth: int | None = None
    decoder_width: int | None = None
    components: int | None = None
    members: int | None = None
    any_lengths: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, largest in _LARGEST.items():
            if (size := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, size, low=1, high=largest))

    def sized(self, layout: Layout, rows: int | None, seconds: float | None = None) -> Self:
        chosen = default_sizes(layout, rows, seconds)
        sizes: dict[str, Any] = {name: getattr(self, name) or chosen[name] for name in _LARGEST}
        return dataclasses.replace(self, **sizes)

    def build(self, layout: Layout) -> Network:
        return _built(self, layout)


@functools.lru_cache(maxsize=KEPT_NETWORKS)
def _built(settings: Flow, layout: Layout) -> Network:
    from foerster_async.networks.flow.network import FlowNetwork

    return FlowNetwork(settings, layout)
