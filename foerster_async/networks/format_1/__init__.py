"""The flow that files of formats 1 and 2 hold. No new model uses it.

It takes a plate for a group of fixed size, and its layers for groups, series and images have no
counterpart in today's flow. So its forward pass is kept, for draws, densities and further training.
The names of its parameters are part of those formats.
"""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

from foerster_async.data.layout import Layout
from foerster_async.networks.contract import KEPT_NETWORKS, Network
from foerster_async.networks.flow import Flow
from foerster_async.runtime.frozen import fields_of


@dataclass(frozen=True, kw_only=True)
class FormatOneFlow(Flow):
    """The settings of a `Flow` that was saved in format 1 or 2."""

    any_lengths: ClassVar[bool] = False
    order_matters: ClassVar[bool] = True

    def sized(self, layout: Layout, rows: int | None, seconds: float | None = None) -> Any:
        """Training a new model with these settings gives the current `Flow`."""
        return Flow(**fields_of(self)).sized(layout, rows, seconds)

    def build(self, layout: Layout) -> Network:
        return _built(self, layout)


@functools.lru_cache(maxsize=KEPT_NETWORKS)
def _built(settings: FormatOneFlow, layout: Layout) -> Network:
    from foerster_async.networks.format_1.network import FormatOneNetwork

    return FormatOneNetwork(settings, layout)
