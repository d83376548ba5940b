"""Notices an observation that is unlike anything simulated."""

from dataclasses import dataclass

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array
from foerster_async.training.codec import Codec

MARGIN = 0.15
FALSE_ALARMS = 0.001


@dataclass(frozen=True, eq=False)
class Familiar:
    """For each slot, the range that ordinary observations stay in, on the real line."""

    low: Array
    high: Array

    @classmethod
    def fit(cls, codec: Codec, values: Array) -> "Familiar":
        """`values` are encoded training rows. Few rows see little, so their range is widened."""
        low, high = values.min(0).astype(float), values.max(0).astype(float)
        reach = -scipy.special.ndtri(FALSE_ALARMS / (2 * len(low)))
        ends = (
            np.minimum(low - MARGIN * (high - low), -reach),
            np.maximum(high + MARGIN * (high - low), reach),
        )
        low, high = (codec.scaling.inverse(end, slice(None)) for end in ends)
        rounding, labels = 1e-6 * np.abs(low) * (low == high), codec.layout.classes > 0
        return cls(
            np.where(labels, -np.inf, low - rounding), np.where(labels, np.inf, high + rounding)
        )

    def check(self, slots: int) -> None:
        if not self.low.shape == self.high.shape == (slots,):
            raise ValueError("its ranges do not fit its variables")

    def unusual(self, reals: Array, observed: Array) -> Array:
        """(rows, slots): the observed slots that no simulation came near."""
        return observed & ((reals < self.low) | (reals > self.high))
