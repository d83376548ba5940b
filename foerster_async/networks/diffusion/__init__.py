"""Settings of the graph-structured diffusion model. Importing them does not import JAX."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from foerster_async.data.layout import CONTEXT, FREE, TARGET, Layout, columns_per_slot
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.networks.contract import KEPT_NETWORKS, SHORTEN_ROWS, Backend, Network
from foerster_async.runtime.arguments import positive_number, whole_number
from foerster_async.runtime.records import FORMERLY

MOST_CHANNELS = 32_768
_DEFAULT_WIDTH, _DEFAULT_DENOISER_WIDTH = 32, 24
_WITH_DENOISER = range(33, 257)
"""Counts of variables. On fewer the transformer alone is quick enough, and the more accurate. On
more, default training affords a denoiser too few updates."""
_LARGEST = {"width": 1024, "layers": 32, "heads": 1024, "steps": 10_000, "denoiser_width": 1024}


@dataclass(frozen=True, kw_only=True)
class GSDM(Backend):
    """A diffusion transformer whose attention and weight sharing follow the compiled graph.

    `attention="multiscale"` adds far neighbours and a global path to the graph's edges, and starts
    from a Gaussian fitted along them. `"masked"` uses the edges alone, as Weilbach, Harvey and
    Wood (2023) do, so that a layer sees one hop. `discrete_targets="relax"` draws finite variables
    as one-hot vectors and takes the largest entry; `"reject"` refuses them. Attention is linear,
    unless `heads` asks for softmax attention with so many heads, as in that paper. `tolerance` is
    the error allowed in one step of the sampler, in standard deviations. `steps` replaces that
    control with a fixed number of steps, each one pass of the network. With `pilot`, a few draws
    of each posterior first try short fixed grids, and the rest take one that meets `tolerance`.
    `denoiser_width` sizes a narrow network that makes the passes, so that the transformer runs only
    once for each observation. With 0 there is none, and the transformer makes them.
    """

    width: int | None = None
    layers: int | None = None
    attention: str = "multiscale"
    discrete_targets: str = "relax"
    tolerance: float = 0.05
    heads: int | None = None
    steps: int | None = None
    denoiser_width: int | None = field(default=None, metadata={FORMERLY: 0})
    pilot: bool = field(default=True, metadata={FORMERLY: False})

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, high in _LARGEST.items():
            if (size := getattr(self, name)) is not None:
                low = 0 if name == "denoiser_width" else 1
                object.__setattr__(self, name, whole_number(name, size, low=low, high=high))
        if self.width and self.heads and self.width % self.heads:
            raise InvalidValueError(
                f"`width` must be a multiple of `heads`, and {self.width} is not a multiple of "
                f"{self.heads}. Change one, or leave `width` out."
            )
        if not isinstance(self.pilot, bool):
            raise InvalidTypeError(f"`pilot` must be True or False, not {self.pilot!r}.")
        object.__setattr__(self, "tolerance", positive_number("tolerance", self.tolerance))
        for name, choices in (
            ("attention", ("multiscale", "masked")),
            ("discrete_targets", ("relax", "reject")),
        ):
            if not isinstance(choice := getattr(self, name), str) or choice not in choices:
                raise InvalidValueError(
                    f'`{name}` must be "{choices[0]}" or "{choices[1]}", not {choice!r}.'
                )

    def sized(self, layout: Layout, rows: int | None, seconds: float | None = None) -> Self:
        finite = (layout.classes > 0) & np.isin(layout.role, (TARGET, FREE))
        if self.discrete_targets == "reject" and finite.any():
            raise UnsupportedError(
                f"Variable {layout.variable[finite][0] + 1} of the task's schema is finite and may "
                'have to be drawn, which discrete_targets="reject" forbids. Use Flow, whose masses '
                'are exact, or discrete_targets="relax", or list it in `known_inputs`.'
            )
        if any(plate.ordered or plate.parent is not None for plate in layout.plates):
            raise UnsupportedError(
                "GSDM takes no scan, no Sequence and no repeat inside another. Use Flow, which is "
                "the default for those."
            )
        if (channels := channels_of(layout)) > MOST_CHANNELS:
            raise UnsupportedError(
                f"The task has {channels:,} numbers and labels in a row, and GSDM takes at most "
                f"{MOST_CHANNELS:,}. {SHORTEN_ROWS}"
            )
        width = self.width or _DEFAULT_WIDTH + -_DEFAULT_WIDTH % (self.heads or 1)
        narrow = self.denoiser_width
        if narrow is None:
            plain = self.attention == "multiscale" and not self.heads
            narrow = _DEFAULT_DENOISER_WIDTH if plain and _has_many_scalars(layout) else 0
        layers = self.layers or (2 if narrow else 4)
        return dataclasses.replace(self, width=width, layers=layers, denoiser_width=narrow)

    def build(self, layout: Layout) -> Network:
        return _network(self, layout)


def _has_many_scalars(layout: Layout) -> bool:
    """Whether the row is many continuous scalars, which is where a denoiser is known to do well."""
    scalars = layout.slots == len(layout.shapes) and not layout.classes.any()
    return scalars and not layout.plates and layout.slots in _WITH_DENOISER


def channels_of(layout: Layout) -> int:
    """The numbers that diffuse: one for each continuous slot, and one for each label."""
    return int(columns_per_slot(layout.classes)[layout.role != CONTEXT].sum())


@functools.lru_cache(maxsize=KEPT_NETWORKS)
def _network(backend: GSDM, layout: Layout) -> Network:
    from foerster_async.networks.diffusion.network import Diffusion

    return Diffusion(backend, layout)
