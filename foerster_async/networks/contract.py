"""The one contract of all backends: draw everything unobserved, given what is observed.

A `Backend` is the user's settings, and imports no JAX. `build` turns it into a `Network`: pure
functions of a flat dictionary of arrays. The training loop owns the optimizer and the state.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from foerster_async.data.layout import Layout, shares_of
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.supports import Array

if TYPE_CHECKING:
    import jax

Parameters = dict[str, Any]
Batch = Any
"""A pytree of arrays, which the feed makes and only the network reads."""
FIXED = "fixed/"
"""Parameters whose names begin with this are set by `initialize` and never trained."""
WIDENING = FIXED + "widening"
"""An optional parameter, zero in training: the log of a factor on the spread of the draws."""
KEPT_NETWORKS = 8
"""The compiled code of so many networks outlives their models."""
SHORTEN_ROWS = (
    "List some sites in hidden=, or leave them out of a boundary's schema=, or replace long arrays "
    "with summaries."
)


@dataclass(frozen=True)
class Hyperparameters:
    """How a network likes to be trained when the user says nothing."""

    batch: int
    rate: float
    updates: int
    weight_decay: float = 0.01
    """Matrices shrink by this times the rate at each update."""
    penalty: float = 0.0
    """Half of this times the squares of all weights is added to the mean loss."""
    average_span: int = 200
    """The most updates that the weight average spans."""
    annealed: float = 0.8
    """The rate falls to zero over this last share of the budget."""
    parts: int = 1
    """On a CPU a batch's gradient is summed over so many parts, to keep XLA's working memory below
    32 MB. The C library maps a larger block afresh for each call, which doubles the time."""
    starts_sound: bool = False
    """Whether the untrained network may be right already, so that training has to beat it."""


@dataclass(frozen=True, kw_only=True)
class Backend(ABC):
    """Settings. Every field is a number, a string, a bool or None, so that it can be saved."""

    dtype: str = "float32"
    device: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, str) or self.dtype not in ("float32", "float64"):
            raise InvalidValueError(f'`dtype` must be "float32" or "float64", not {self.dtype!r}.')
        if not isinstance(self.device, str | None):
            raise InvalidTypeError(
                f'`device` must be a name such as "cpu" or "gpu:1", or None, not {self.device!r}.'
            )

    @abstractmethod
    def sized(self, layout: Layout, rows: int | None, seconds: float | None = None) -> Self:
        """These settings with every open size chosen, for a bank of `rows` or an endless stream.

        `seconds` is the budget, if it names a time.
        """

    @abstractmethod
    def build(self, layout: Layout) -> "Network":
        """The network for sized settings. Equal settings and layouts share compiled code."""


class Network(ABC):
    """`values` is (rows, slots) floats and `observed` (rows, slots) bools, as `Layout` says."""

    backend: Backend
    layout: Layout

    @abstractmethod
    def hyperparameters(self, rows: int | None) -> Hyperparameters:
        """Defaults for a bank of `rows`, or for an endless stream."""

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each parameter, without allocating any."""

    @abstractmethod
    def initialize(self, rng: np.random.Generator, values: Array) -> Parameters:
        """Starting parameters, made in NumPy. `values` is a sample of complete training rows."""

    @abstractmethod
    def loss(self, parameters: Parameters, batch: Batch, key: "jax.Array") -> "jax.Array":
        """(rows,) losses of complete rows. Traceable; the caller compiles it."""

    def prepared(self, parameters: Parameters) -> Parameters:
        """Parameters of the same shapes, less what is negligible, arranged for quick draws."""
        return parameters

    @abstractmethod
    def draw(
        self,
        parameters: Parameters,
        values: Array,
        observed: Array,
        wanted: Array,
        draws: int,
        rngs: Sequence[np.random.Generator],
        check: Callable[[], None],
    ) -> Array:
        """(rows, draws, slots) in NumPy, meaningful where `wanted`, (rows, slots), is set.

        Slots neither observed nor wanted are marginalised, and unobserved `values` ignored. Row i
        takes all its randomness from `rngs[i]`. Work is padded to a few compiled shapes, whatever
        the mask and counts, and done in chunks of bounded memory and about 100 ms at most, with a
        call of `check` between them.
        """

    def draw_shares(
        self,
        parameters: Parameters,
        values: Array,
        observed: Array,
        wanted: Array,
        draws: int,
        rngs: Sequence[np.random.Generator],
        check: Callable[[], None],
    ) -> Array:
        """`draw`, with shares in the boxed slots. That may save going to probits and back."""
        drawn = self.draw(parameters, values, observed, wanted, draws, rngs, check)
        boxed = list(self.layout.boxed)
        drawn[..., boxed] = shares_of(drawn[..., boxed])
        return drawn

    def log_prob(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array
    ) -> Array | None:
        """(rows,) log densities of the `wanted` slots given the observed; None if there is none."""
        return None
