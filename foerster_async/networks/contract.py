"""The one contract of all backends: draw everything unobserved, given what is observed.

A `Backend` is the user's settings, and imports no JAX. `build` turns it into a `Network`: pure
functions of a flat dictionary of arrays. The training loop owns the optimizer and the state.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from foerster_async.data.layout import Layout
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.model.supports import Array, Shape

if TYPE_CHECKING:
    import jax

Shapes = dict[str, tuple[int, ...]]
"""The shape of each of a network's parameters, by name."""
Parameters = dict[str, Any]
"""Arrays by name, in NumPy or JAX."""
Lengths = tuple[int, ...]
"""One for each `repeat` and `scan`, in the problem's order."""
MATRIX = "/w"
"""The optimizer preconditions and decays the parameters whose names end in this."""
Batch = Any
"""A pytree of arrays, which only the network itself makes and reads."""
FIXED = "fixed/"
"""Parameters whose names begin with this are set by `initialize` and never trained."""
WIDENING = FIXED + "widening"
"""An optional parameter: the log of a factor on the spread of the draws. It is zero in training,
and is then fitted to the holdout to correct overconfidence."""
KEPT_NETWORKS = 8
"""How many networks are cached with their compiled code, so that a later model can reuse it."""
SHORTEN_ROWS = (
    "List some sites in hidden=, or leave them out of a boundary's schema=, or replace long arrays "
    "with summaries."
)


class MaskedRows(NamedTuple):
    """Training rows of one layout. Each array is (batches, rows, slots)."""

    layout: Layout
    values: Array
    observed: Array
    exists: Array
    """False for the members of a plate that a row does not have."""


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
    flat_gain: float | None = None
    """The holdout loss counts as flat once doubling a run has lowered it by less than this."""
    untrained_may_be_exact: bool = False
    """Whether the untrained network may be right already, so that training has to beat it."""


@dataclass(frozen=True, kw_only=True)
class Backend(ABC):
    """Settings. Every field is a number, a string, a bool or None, so that it can be saved."""

    dtype: str = "float32"
    device: str | None = None
    any_lengths: ClassVar[bool] = False
    """Whether its networks learn from plates of any length, and not only the longest."""
    order_matters: ClassVar[bool] = False
    """Whether a member's draws depend on its place in a `repeat`, so that none may be moved."""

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
    def shapes(self) -> dict[str, Shape]:
        """The name and shape of each parameter, without allocating any."""

    @abstractmethod
    def initialize(self, rng: np.random.Generator, values: Array) -> Parameters:
        """Starting parameters, made in NumPy from a sample of training rows.

        These have no gaps. For a backend of `any_lengths`, the members that a row lacks are NaN.
        """

    def batch_mix(self, batch: int) -> list[tuple[Lengths, int]]:
        """The lengths of plates that a batch of about this size holds, and its rows at each."""
        return [(tuple(plate.length for plate in self.layout.repeated), batch)]

    def batches(self, mix: Sequence[MaskedRows], rng: np.random.Generator) -> Batch:
        """What `loss` takes, as a tree of NumPy arrays with a first axis of batches."""
        return mix[0].values, mix[0].observed

    @abstractmethod
    def loss(self, parameters: Parameters, batch: Batch, key: "jax.Array") -> "Array | jax.Array":
        """The loss of each row of one batch. It can be traced, and the caller compiles it."""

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
        takes all its randomness from `rngs[i]`. No mask or count may cost a compilation. Work is
        done in chunks of bounded memory and about 100 ms at most, with a call of `check` between.
        """

    def log_prob(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array
    ) -> Array | None:
        """(rows,) log densities of the `wanted` slots given the observed; None if there is none."""
        return None

    def resized(self, layout: Layout) -> "Network":
        """The network, with the same parameters, for questions whose plates have other lengths."""
        return self if layout == self.layout else _Padded(self, layout)


class _Padded(Network):
    """For a network of fixed lengths: the members that a question lacks are left unobserved."""

    def __init__(self, whole: Network, layout: Layout) -> None:
        self.backend, self.layout, self._whole = whole.backend, layout, whole
        self._slots = layout.slots_in(whole.layout)

    def _padded(self, *arrays: Array) -> list[Array]:
        padded = [np.zeros((len(array), self._whole.layout.slots), array.dtype) for array in arrays]
        for whole, array in zip(padded, arrays, strict=True):
            whole[:, self._slots] = array
        return padded

    def hyperparameters(self, rows: int | None) -> Hyperparameters:
        return self._whole.hyperparameters(rows)

    def shapes(self) -> dict[str, Shape]:
        return self._whole.shapes()

    def initialize(self, rng: np.random.Generator, values: Array) -> Parameters:
        return self._whole.initialize(
            rng, values[:, self._whole.layout.slots_in(self.layout, None)]
        )

    def batches(self, mix: Sequence[MaskedRows], rng: np.random.Generator) -> Batch:
        return self._whole.batches(mix, rng)

    def loss(self, parameters: Parameters, batch: Batch, key: "jax.Array") -> "Array | jax.Array":
        return self._whole.loss(parameters, batch, key)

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
        values, observed, wanted = self._padded(values, observed, wanted)
        drawn = self._whole.draw(parameters, values, observed, wanted, draws, rngs, check)
        return drawn[..., self._slots]

    def log_prob(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array
    ) -> Array | None:
        return self._whole.log_prob(parameters, *self._padded(values, observed, wanted))
