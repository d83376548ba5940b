"""The protocol of a transform, and the transforms of plain numbers and labels."""

import math
from collections.abc import Callable

import numpy as np

from foerster_async.model import supports
from foerster_async.model.distributions.namespaces import arrays as special
from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.supports import Array, Shape, Support, limits

TINY = 1e-300


class Transform:
    """The identity, and the base of the others."""

    dequantises = False
    """Whether a network draws the slots of `dequantise`, which are random, and not of `forward`."""
    reads_uniform: Array | bool = False
    """The slots whose uniform numbers `dequantise` uses."""
    probit: Array | bool = False
    """The slots that hold the probit of a number between two bounds."""

    def __init__(self, support: Support, slots: Shape | None = None) -> None:
        """`slots` is the shape of one value's slots, if that is not the value's own shape."""
        self.support = support
        self._slots = support.event_shape if slots is None else slots
        self.shape: Shape = support.batch_shape + self._slots
        self.slots_per_value = math.prod(self._slots)

    def forward(self, values: Array) -> Array:
        """The slots of an observed value. NaN marks one that carries nothing."""
        return values

    def inverse(self, reals: Array) -> Array:
        """The value for any real slots. It always lies in the support."""
        return reals

    def log_slope(self, reals: Array) -> Array:
        """For each slot a term of log |d forward / d value|."""
        return np.zeros_like(reals)

    def dequantise(self, values: Array, uniform: Array, wide: bool = False) -> tuple[Array, Array]:
        """Slots that `inverse` turns into `values`, chosen by `uniform`, and a log weight for each.

        A density over the slots, times the weights, averages over `uniform` to the density or the
        mass of the value. With `wide`, the slots reach further out than in training, as a network's
        own tails do.
        """
        reals = self.forward(values)
        return reals, self.log_slope(reals)

    def mask(self, present: Array) -> Array:
        """Which slots are observed, given which elements are."""
        whole = np.asarray(present.all(tuple(range(-self.support.event_axes, 0))))
        return np.broadcast_to(whole[(..., *[None] * len(self._slots))], whole.shape + self._slots)

    def slots_of(self, elements: Array) -> Array:
        """The flat numbers of the slots of these flat elements, which make up whole values."""
        size = math.prod(self.support.event_shape)
        elements = np.asarray(elements, int)
        values = elements[elements % size == 0] // size
        return (values[:, None] * self.slots_per_value + np.arange(self.slots_per_value)).ravel()


class Codes(Transform):
    support: supports.Finite

    def forward(self, values: Array) -> Array:
        return self.support.codes(values)

    def inverse(self, reals: Array) -> Array:
        return self.support.labels.take(np.rint(reals).astype(np.int64), mode="clip")


class Bounded(Transform):
    """A probit between two bounds, which makes a uniform prior normal; a log beside one."""

    def __init__(self, support: Support) -> None:
        super().__init__(support)
        self._low, self._high = (np.asarray(limit) for limit in limits(support))
        floored, capped = np.isfinite(self._low), np.isfinite(self._high)
        self.probit = floored & capped
        self._inside = np.nextafter(self._low, np.inf), np.nextafter(self._high, -np.inf)
        kinds = floored & capped, floored & ~capped, ~floored & capped
        self._kinds = [
            (k, None if here.all() else here) for k, here in enumerate(kinds) if here.any()
        ]

    def _by_kind(self, unbounded: Array, *bounded: Callable[[], Array]) -> Array:
        """Each element by its own bounds: both, a lower or an upper. Only those that occur run."""
        result = unbounded
        with np.errstate(all="ignore"):
            for kind, here in self._kinds:
                result = (
                    bounded[kind]() if here is None else np.where(here, bounded[kind](), result)
                )
        return result

    def _kept_inside(self, values: Array) -> Array:
        return np.minimum(np.maximum(values, self._inside[0]), self._inside[1])

    def forward(self, values: Array) -> Array:
        inside = self._kept_inside(values)

        def above() -> Array:
            return np.maximum(inside - self._low, TINY)

        def below() -> Array:
            return np.maximum(self._high - inside, TINY)

        def probit() -> Array:
            low, high = above(), below()
            nearer = np.maximum(np.minimum(low, high) / (self._high - self._low), TINY)
            return np.copysign(special.ndtri(nearer), low - high)

        return self._by_kind(values, probit, lambda: np.log(above()), lambda: -np.log(below()))

    def inverse(self, reals: Array) -> Array:
        def between() -> Array:
            gap = (self._high - self._low) * special.ndtr(-np.abs(reals))
            return np.where(reals < 0, self._low + gap, self._high - gap)

        values = self._by_kind(
            reals, between, lambda: self._low + np.exp(reals), lambda: self._high - np.exp(-reals)
        )
        return self._kept_inside(values)

    def from_fractions(self, fractions: Array) -> Array:
        """The values that lie so far from their lower bounds to their upper ones."""
        return self._kept_inside(self._low + (self._high - self._low) * fractions)

    def log_slope(self, reals: Array) -> Array:
        def probit() -> Array:
            return reals**2 / 2 + LOG_ROOT_2PI - np.log(self._high - self._low)

        return self._by_kind(np.zeros_like(reals), probit, lambda: -reals, lambda: reals)
