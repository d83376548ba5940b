"""From each support to the real line and back, in float64. Rows come first.

A *slot* is one of the real numbers that a value becomes. One value may take fewer slots than it
has elements, as a simplex does, or more, as an angle does.
"""

import math
from collections.abc import Callable

import numpy as np

from foerster_async.model import supports
from foerster_async.model.distributions import correlations
from foerster_async.model.distributions.namespaces import arrays as special
from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.supports import Array, Shape, Support, limits

_TINY = 1e-300
_LARGEST_COUNT = 2.0**63 - 1024
_EDGE_SD = 0.8
"""Of the half-normal that spreads the lowest or highest count: it starts at a density of one."""
_LOG_RADIUS_SD = 0.15
"""Of the random radius that makes an angle a point of the plane."""


def transform_for(support: Support) -> "Transform":
    match support:
        case supports.Finite():
            return _Codes(support)
        case supports.Composition():
            return _Parts(support)
        case supports.Count():
            return Counting(support)
        case supports.Ordered():
            whole = isinstance(support.element, supports.Count)
            return _RisingCounts(support) if whole else _LogGaps(support)
        case supports.Simplex():
            return _LogRatios(support)
        case supports.Circular():
            return _OnThePlane(support)
        case supports.Correlation():
            return _PartialCorrelations(support)
        case supports.Covariance():
            return _ScalesAndCorrelations(support)
        case supports.ZeroOr():
            return _ZeroAndSize(support)
        case supports.Sequence():
            return _Items(support)
    bounded = np.isfinite(np.broadcast_arrays(*limits(support))).any()
    return Bounded(support) if bounded else Transform(support)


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


class _Codes(Transform):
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
            return np.maximum(inside - self._low, _TINY)

        def below() -> Array:
            return np.maximum(self._high - inside, _TINY)

        def probit() -> Array:
            low, high = above(), below()
            nearer = np.maximum(np.minimum(low, high) / (self._high - self._low), _TINY)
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


class Counting(Transform):
    """A log-like scale on which each count owns a cell. The first and last cells are half lines."""

    dequantises = reads_uniform = True

    def __init__(self, support: Support, slots: Shape | None = None) -> None:
        super().__init__(support, slots)
        self.low, self.high = (np.asarray(limit) for limit in limits(support))

    def forward(self, values: Array) -> Array:
        return np.arcsinh(values)

    def inverse(self, reals: Array) -> Array:
        counts = np.clip(np.rint(np.sinh(np.clip(reals, -50, 50))), self.low, self.high)
        return np.clip(counts, -_LARGEST_COUNT, _LARGEST_COUNT).astype(np.int64)

    def log_slope(self, reals: Array) -> Array:
        return math.log(2) - np.logaddexp(reals, -reals)

    def dequantise(self, values: Array, uniform: Array, wide: bool = False) -> tuple[Array, Array]:
        points, log_density = self.spread(values, uniform, wide)
        reals = np.arcsinh(points)
        return reals, self.log_slope(reals) - log_density

    def spread(self, values: Array, uniform: Array, wide: bool = False) -> tuple[Array, Array]:
        """A point in each count's cell, and its log density there."""
        counts, low, high = self._cells(values)
        side = np.where(counts <= low, -1.0, np.where(counts >= high, 1.0, 0.0))
        offsets, log_density = uniform - 0.5, np.zeros(uniform.shape)
        edge = side != 0
        normal = special.ndtri((1 + uniform[edge]) / 2)
        depth = _EDGE_SD * normal
        offsets[edge] = side[edge] * ((np.sinh(depth) if wide else depth) - 0.5)
        log_density[edge] = -(normal**2) / 2 - math.log(_EDGE_SD / 2) - LOG_ROOT_2PI
        if wide:
            log_density[edge] -= np.log(np.cosh(depth))
        return counts + offsets, log_density

    def _cells(self, values: Array) -> tuple[Array, Array, Array]:
        """The count in each slot, and the lowest and highest that `inverse` could give there."""
        return values, self.low, self.high


class _Parts(Counting):
    """All counts but the last, which takes what they leave of the total."""

    def __init__(self, support: supports.Composition) -> None:
        super().__init__(support, (support.shape[-1] - 1,))

    def forward(self, values: Array) -> Array:
        return super().forward(values[..., :-1])

    def inverse(self, reals: Array) -> Array:
        running = np.minimum(super().inverse(reals).cumsum(-1, float), self.high)
        total = np.broadcast_to(self.high, (*reals.shape[:-1], 1))
        return np.diff(running, prepend=0, append=total).astype(np.int64)

    def _cells(self, values: Array) -> tuple[Array, Array, Array]:
        counts = values[..., :-1]
        return counts, self.low, self.high - (counts.cumsum(-1) - counts)


class _RisingCounts(Counting):
    """A count that would fall below the one before it is equal to that."""

    def inverse(self, reals: Array) -> Array:
        return np.maximum.accumulate(super().inverse(reals), -1)

    def _cells(self, values: Array) -> tuple[Array, Array, Array]:
        first = np.arange(values.shape[-1]) == 0
        return values, np.where(first, self.low, np.roll(values, 1, -1)), self.high


class _LogGaps(Transform):
    """On the element's own real line: the first number, and the logs of the gaps after it."""

    def __init__(self, support: supports.Ordered) -> None:
        super().__init__(support)
        self._element = transform_for(support.element)

    def forward(self, values: Array) -> Array:
        rising = self._element.forward(values)
        return np.concatenate([rising[..., :1], np.log(np.maximum(np.diff(rising), _TINY))], -1)

    def _rising(self, reals: Array) -> Array:
        return np.concatenate([reals[..., :1], np.exp(reals[..., 1:].clip(max=700))], -1).cumsum(-1)

    def inverse(self, reals: Array) -> Array:
        return np.maximum.accumulate(self._element.inverse(self._rising(reals)), -1)

    def log_slope(self, reals: Array) -> Array:
        slopes = self._element.log_slope(self._rising(reals))
        slopes[..., 1:] -= reals[..., 1:]
        return slopes


class _LogRatios(Transform):
    """The log of each share over the last."""

    def __init__(self, support: supports.Simplex) -> None:
        super().__init__(support, (support.k - 1,))

    def forward(self, values: Array) -> Array:
        logs = np.log(np.maximum(values, _TINY))
        return logs[..., :-1] - logs[..., -1:]

    def _log_shares(self, reals: Array) -> Array:
        return special.log_softmax(np.concatenate([reals, np.zeros_like(reals[..., :1])], -1), -1)

    def inverse(self, reals: Array) -> Array:
        return np.maximum(np.exp(self._log_shares(reals)), _TINY)

    def log_slope(self, reals: Array) -> Array:
        logs = self._log_shares(reals)
        return -logs[..., :-1] - logs[..., -1:] / reals.shape[-1]


class _OnThePlane(Transform):
    """An angle as its cosine and sine, which have no cut at ±π.

    Points on a circle have no density in the plane, so a network draws them at a random radius.
    """

    dequantises = True
    reads_uniform = np.array([True, False])

    def __init__(self, support: supports.Circular) -> None:
        super().__init__(support, (2,))

    def forward(self, values: Array) -> Array:
        return np.stack([np.cos(values), np.sin(values)], -1)

    def inverse(self, reals: Array) -> Array:
        return np.arctan2(reals[..., 1], reals[..., 0])

    def dequantise(self, values: Array, uniform: Array, wide: bool = False) -> tuple[Array, Array]:
        normal = special.ndtri(np.maximum(uniform[..., :1], _TINY))
        sd = _LOG_RADIUS_SD * (1.5 if wide else 1)
        log_density = -(normal**2) / 2 - math.log(sd) - LOG_ROOT_2PI
        # An element of area is the radius squared, times those of its log and of the angle.
        log_weight = (2 * sd * normal - log_density) * self.reads_uniform
        return self.forward(values) * np.exp(sd * normal), log_weight


class _PartialCorrelations(Transform):
    """The Fisher transforms of the partial correlations."""

    support: supports.Correlation

    def __init__(self, support: supports.Correlation) -> None:
        super().__init__(support, (correlations.pairs(support.size),))

    def forward(self, values: Array) -> Array:
        return np.nan_to_num(correlations.fisher_transforms(values))  # a gap holds zeros

    def inverse(self, reals: Array) -> Array:
        factor = correlations.correlation_factor(special, reals, self.support.size)
        return correlations.from_factor(special, factor, unit_diagonal=True)

    def log_slope(self, reals: Array) -> Array:
        return -correlations.log_correlation_volume(special, reals, self.support.size)


class _ScalesAndCorrelations(Transform):
    """The logs of the standard deviations, then the Fisher transforms of partial correlations."""

    def __init__(self, support: supports.Covariance) -> None:
        super().__init__(support, (support.size + correlations.pairs(support.size),))
        self._size = support.size

    def forward(self, values: Array) -> Array:
        return np.nan_to_num(correlations.log_sds_and_fisher_transforms(values))

    def inverse(self, reals: Array) -> Array:
        log_sd, fisher = np.split(reals, [self._size], -1)
        factor = correlations.correlation_factor(special, fisher, self._size)
        return correlations.from_factor(special, np.exp(log_sd.clip(-300, 300))[..., None] * factor)

    def log_slope(self, reals: Array) -> Array:
        log_sd, fisher = np.split(reals, [self._size], -1)
        of_correlations = correlations.log_correlation_volume(special, fisher, self._size)
        return -np.concatenate([correlations.log_scale_volume(log_sd), of_correlations], -1)


class _ZeroAndSize(Transform):
    """A count of one or zero for whether the value is other than zero, then its size if it is."""

    dequantises = True

    def __init__(self, support: supports.ZeroOr) -> None:
        self._flag = Counting(supports.Count(high=1))
        self._size = transform_for(support.element)
        super().__init__(support, (1 + self._size.slots_per_value,))
        self.reads_uniform = np.append(True, self._size.reads_uniform)

    def _joined(self, values: Array, flag: Array, size: Array, nothing: float) -> Array:
        size = np.where((values == 0)[..., None], nothing, size.reshape(*values.shape, -1))
        return np.concatenate([flag[..., None], size], -1)

    def _of_size(self, slots: Array) -> Array:
        return slots[..., 1:].reshape(slots.shape[:-1] + self._size.shape)

    def forward(self, values: Array) -> Array:
        flag = self._flag.forward(1.0 * (values != 0))
        return self._joined(values, flag, self._size.forward(values), np.nan)

    def inverse(self, reals: Array) -> Array:
        size = self._size.inverse(self._of_size(reals))
        return np.where(self._flag.inverse(reals[..., 0]), size, 0.0)

    def dequantise(self, values: Array, uniform: Array, wide: bool = False) -> tuple[Array, Array]:
        flag, flag_weight = self._flag.dequantise(1.0 * (values != 0), uniform[..., 0], wide)
        size, size_weight = self._size.dequantise(values, self._of_size(uniform), wide)
        reals = self._joined(values, flag, size, np.nan)
        return reals, self._joined(values, flag_weight, size_weight, 0.0)


class _Items(Transform):
    """Each item of a list by its own transform, NaN for the padding, and last log(1 + length)."""

    support: supports.Sequence

    def __init__(self, support: supports.Sequence) -> None:
        self._item = transform_for(support.element)
        super().__init__(support, (support.most * math.prod(self._item.shape) + 1,))

    def forward(self, values: Array) -> Array:
        within, lengths = self.support.within(values), self.support.lengths(values)
        reals = np.nan_to_num(self._item.forward(np.where(within, values, 0.0)))
        items = np.where(self._item.mask(within), reals, np.nan)
        flat = items.reshape(*lengths.shape, self.slots_per_value - 1)
        return np.concatenate([flat, np.log1p(lengths)[..., None]], -1)

    def inverse(self, reals: Array) -> Array:
        most, element = self.support.most, self.support.element
        items = np.nan_to_num(reals[..., :-1]).reshape(*reals.shape[:-1], most, *self._item.shape)
        within = np.arange(most) < np.rint(np.expm1(reals[..., -1:].clip(0, 50)))
        within = within[(..., *[None] * len(element.shape))]
        return np.where(within, self._item.inverse(items), np.nan)
