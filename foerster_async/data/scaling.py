"""Brings each slot to about zero mean and unit spread, in float64, whatever its tails."""

import functools
from dataclasses import dataclass

import numpy as np

from foerster_async.data.layout import CONTEXT, FARTHEST, Layout
from foerster_async.model.distributions.namespaces import arrays as special
from foerster_async.model.supports import Array
from foerster_async.runtime.frozen import fields_of

POOLED_VALUES = 200_000
LIGHT_TAIL = 5.0
"""A slot is left linear if its 0.1% tails lie within this many robust deviations."""
SOFTNESS = 2.0
_NORMAL_IQR = 1.349
_NO_SCALING = (0, 1, False, 0, 1)
_UNEVEN = 0.03


@dataclass(frozen=True, eq=False)
class Scaling:
    """`(soften((x - centre) / scale) - shift) / stretch`, with one entry of each for each slot.

    Softening is an asinh, where `heavy`. A scale of zero marks a slot that never varied.
    """

    centre: Array
    scale: Array
    heavy: Array
    shift: Array
    stretch: Array

    @property
    def untouched(self) -> Array:
        """The slots that pass through as they are."""
        own = fields_of(self).values()
        return np.all([a == b for a, b in zip(own, _NO_SCALING, strict=True)], 0)

    def of_slots(self, slots: Array) -> "Scaling":
        return Scaling(*(field[slots] for field in fields_of(self).values()))

    @functools.cached_property
    def _divisor(self) -> Array:
        return np.where(self.scale > 0, self.scale, np.inf)

    def _standard(self, reals: Array) -> Array:
        with np.errstate(over="ignore"):
            return (reals - self.centre) / self._divisor

    def forward(self, reals: Array) -> Array:
        """Unclipped; networks get at most `FARTHEST`."""
        values = self._standard(reals)
        if len(heavy := self.heavy.nonzero()[0]):
            values[..., heavy] = SOFTNESS * np.arcsinh(values[..., heavy] / SOFTNESS)
        return (values - self.shift) / self.stretch

    def inverse(self, values: Array, slots: slice) -> Array:
        values = values * self.stretch[slots] + self.shift[slots]
        if len(heavy := self.heavy[slots].nonzero()[0]):
            softened = (values[..., heavy] / SOFTNESS).clip(-300, 300)
            values[..., heavy] = SOFTNESS * np.sinh(softened)
        values *= self.scale[slots]
        values += self.centre[slots]
        return values

    def log_slope(self, reals: Array) -> Array:
        """log |d forward / d real| for each slot."""
        softened = np.zeros(reals.shape)
        if len(heavy := self.heavy.nonzero()[0]):
            softened[..., heavy] = np.log(np.hypot(1, self._standard(reals)[..., heavy] / SOFTNESS))
        return -softened - np.log(np.where(self.scale > 0, self.scale, 1) * self.stretch)


def fit_scaling(reals: Array, layout: Layout, probit: Array) -> Scaling:
    """From training rows. Slots that share weights or are exchangeable share one scaling.

    A `probit` of evenly spread values is standard already, and is left exactly as it is.
    """
    fields = _fit_columns(_without_gaps(reals))
    centre, scale = fields[0].copy(), fields[1].copy()
    mechanism = np.asarray(layout.mechanisms)[layout.variable]
    order = np.argsort(mechanism, kind="stable")
    pools = [
        slots
        for slots in np.split(order, np.flatnonzero(np.diff(mechanism[order])) + 1)
        if len(slots) > 1 and layout.role[slots[0]] != CONTEXT
        if 0 < scale[slots].max() <= 2 * scale[slots].min() >= np.ptp(centre[slots]) * 2
    ]
    pooled = np.zeros(layout.slots, bool)
    pooled[np.concatenate([np.zeros(0, int), *pools])] = True
    pools += [
        slots for group in layout.exchangeable for slots in group.T if not pooled[slots].all()
    ]
    for plate in layout.plates:
        pools += list(plate.slots.reshape(-1, plate.slots.shape[-1]).T) if plate.slots.size else []
    even = probit.copy()
    even[probit] = _even(_without_gaps(reals[:, probit]))
    for slots in pools:
        even[slots] = even[slots].all()
        values = reals[: max(POOLED_VALUES // len(slots), 1), slots].reshape(-1, 1)
        for field, shared in zip(fields, _fit_columns(_without_gaps(values)), strict=True):
            field[slots] = shared
    lengths = [plate.length_slot for plate in layout.plates if plate.length_slot is not None]
    for field, plain in zip(fields, _NO_SCALING, strict=True):
        field[even | (layout.classes > 0)] = field[lengths] = plain
    return Scaling(*fields)


def _without_gaps(reals: Array) -> Array:
    """Each NaN is replaced by another value of its column, in turn, or by zero if there is none."""
    gaps = np.isnan(reals)
    if not gaps.any():
        return reals
    others = np.take_along_axis(reals, np.argsort(gaps, 0, kind="stable"), 0)
    turns = np.arange(len(reals))[:, None] % np.maximum((~gaps).sum(0), 1)
    return np.nan_to_num(np.take_along_axis(others, turns, 0))


def _even(probits: Array) -> Array:
    """Whether each column is near enough to uniform, by the Kolmogorov distance."""
    shares, rows = special.ndtr(np.sort(probits, 0)), len(probits)
    distance = np.abs(shares - (np.arange(rows)[:, None] + 0.5) / rows).max(0)
    return distance < _UNEVEN + 2 / np.sqrt(rows)


def _fit_columns(reals: Array) -> list[Array]:
    low_tail, lower, centre, upper, high_tail = np.quantile(
        reals, [0.001, 0.25, 0.5, 0.75, 0.999], 0
    )
    away = np.abs(reals - centre)
    # Where most values are one and the same, the others set the scale.
    typical = away.sum(0) / np.maximum(np.count_nonzero(away, 0), 1)
    scale = np.where(upper > lower, (upper - lower) / _NORMAL_IQR, typical)
    heavy = np.maximum(high_tail - centre, centre - low_tail) > LIGHT_TAIL * scale
    heavy |= away.max(0) > FARTHEST * scale
    unshifted = Scaling(centre, scale, heavy, np.zeros_like(scale), np.ones_like(scale))
    softened = unshifted.forward(reals)
    stretch = softened.std(0)
    return [centre, scale, heavy, softened.mean(0), np.where(stretch > 0, stretch, 1.0)]
