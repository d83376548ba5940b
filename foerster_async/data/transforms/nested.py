"""Transforms that are built on the transform of an `element`."""

import math

import numpy as np

from foerster_async.data.transforms.base import TINY, Transform
from foerster_async.data.transforms.counts import Counting
from foerster_async.model import supports
from foerster_async.model.supports import Array


class LogGaps(Transform):
    """On the element's own real line: the first number, and the logs of the gaps after it."""

    def __init__(self, support: supports.Ordered, element: Transform) -> None:
        super().__init__(support)
        self._element = element

    def forward(self, values: Array) -> Array:
        rising = self._element.forward(values)
        return np.concatenate([rising[..., :1], np.log(np.maximum(np.diff(rising), TINY))], -1)

    def _rising(self, reals: Array) -> Array:
        return np.concatenate([reals[..., :1], np.exp(reals[..., 1:].clip(max=700))], -1).cumsum(-1)

    def inverse(self, reals: Array) -> Array:
        return np.maximum.accumulate(self._element.inverse(self._rising(reals)), -1)

    def log_slope(self, reals: Array) -> Array:
        slopes = self._element.log_slope(self._rising(reals))
        slopes[..., 1:] -= reals[..., 1:]
        return slopes


class ZeroAndSize(Transform):
    """A count of one or zero for whether the value is other than zero, then its size if it is."""

    dequantises = True

    def __init__(self, support: supports.ZeroOr, element: Transform) -> None:
        self._flag = Counting(supports.Count(high=1))
        self._size = element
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


class Items(Transform):
    """Each item of a list by its own transform, NaN for the padding, and last log(1 + length)."""

    support: supports.Sequence

    def __init__(self, support: supports.Sequence, element: Transform) -> None:
        self._item = element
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
