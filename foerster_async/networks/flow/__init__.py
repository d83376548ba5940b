"""The default backend: an autoregressive flow whose steps are mixtures of normals.

An encoder reads whatever is observed, once for each query. A light decoder then draws the wanted
slots one after another, so draws cost little and the density is exact, with exact masses for
labels.

- `structure` and `grids` read the layout, and `sizes` holds the defaults.
- `encoder` and `decoder` are the two halves. `gaussian` is the linear answer that they correct,
  and `law` what they give for a slot.
- `loss` runs them for training. `walk` runs them for queries, with its arithmetic in `room`, what
  slots learn of their neighbours in `surroundings`, and its noise in `sampler`.
- `network` joins them, `pruning` finds what draws can skip, and `ensemble` mixes several.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Self

from foerster_async.data.layout import Layout
from foerster_async.networks.contract import KEPT_NETWORKS, Backend, Network
from foerster_async.networks.flow.sizes import default_sizes
from foerster_async.runtime.arguments import whole_number

_LARGEST = {"width": 4096, "depth": 64, "decoder_width": 1024, "components": 256, "members": 32}


@dataclass(frozen=True, kw_only=True)
class Flow(Backend):
    """A conditional autoregressive flow. Sizes left out are chosen from the task and the budget.

    `width` and `depth` are those of the encoder, which runs once for each observation. The decoder
    runs for each value drawn, so `decoder_width` sets the cost of a draw, and `components` is the
    number of normals in a value's mixture. With several `members`, so many flows train side by side
    and share the draws. `device` is where it trains; draws and densities are computed on the host.
    """

    width: int | None = None
    depth: int | None = None
    decoder_width: int | None = None
    components: int | None = None
    members: int | None = None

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
    from foerster_async.networks.flow.ensemble import Ensemble
    from foerster_async.networks.flow.network import FlowNetwork

    several = (settings.members or 1) > 1
    return (Ensemble if several else FlowNetwork)(settings, layout)
