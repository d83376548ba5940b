"""The Gaussian base's dependence between a member's slots, where they are too many to learn it.

Each slot is regressed on those before it, in closed form. The decoder's mixture is then moved and
narrowed as that regression says, and only has to correct it.
"""

from typing import NamedTuple

import numpy as np

from foerster_async.model.supports import Array, Shape
from foerster_async.networks.arrays import Tensor, namespace, take
from foerster_async.networks.contract import FIXED, Parameters

_BLENDS = 1, 0.7, 0.3, 0.1, 0.01, 1e-4
_MOST_NARROWING = 2


class Regression(NamedTuple):
    slopes: Tensor
    """(slots, earlier slots), on the earlier values less their locations."""
    weight: Tensor
    factor: Tensor
    """Both are (slots, members): how much the slopes count, and the factor on the scale."""


class Coupling:
    """Of a member's first `slots`, the first `targets` of which are targets."""

    def __init__(self, name: str, slots: int, targets: int) -> None:
        self.slots, self._targets = slots, targets
        self._slopes, self._narrowing = f"{FIXED}{name}/coupling", f"{FIXED}{name}/narrowing"

    def shapes(self) -> dict[str, Shape]:
        return {self._slopes: (self.slots, self.slots), self._narrowing: (self.slots,)}

    def fit(self, errors: Array) -> Parameters:
        """`errors` is (slots, members): the base's on training rows, and zero for labels."""
        errors = errors[: self.slots]
        sds = errors.std(1, keepdims=True) + 1e-9
        whitening = _shrunk_whitening((errors - errors.mean(1, keepdims=True)) / sds)
        slopes = np.eye(self.slots) - whitening / np.diag(whitening)[:, None]
        varies = sds[:, 0] > 1e-8
        return {
            self._slopes: slopes * sds / sds.T * varies,
            self._narrowing: -np.log(np.diag(whitening)).clip(max=_MOST_NARROWING) * varies,
        }

    def __call__(
        self, parameters: Parameters, slots: Tensor, gaps: Tensor, earlier_drawn: Tensor
    ) -> Regression:
        """For these slots of some members.

        It was fitted for targets given all the data, and for data given none. So a target's slopes
        fade as `gaps`, the missing fraction of the data, grows, and the others' as it shrinks.
        They apply only where all earlier slots were drawn.
        """
        xp = namespace(gaps)
        applies = (
            earlier_drawn
            * (slots < self.slots)[:, None]
            * abs((slots < self._targets)[:, None] - gaps)
        )
        slopes = xp.take(parameters[self._slopes], slots, 0, mode="clip")
        narrowing = take(parameters[self._narrowing], slots)[:, None]
        return Regression(slopes, applies, xp.exp(applies * narrowing))


def _shrunk_whitening(x: Array) -> Array:
    """The inverse Cholesky factor of the slots' correlations, shrunk as held-out columns ask."""
    x, cut = x.astype(float), 3 * x.shape[1] // 4
    held = x[:, cut:] @ x[:, cut:].T / max(x.shape[1] - cut, 1)
    kept = x[:, :cut] @ x[:, :cut].T / max(cut, 1)

    def whitening(correlation: Array, blend: float) -> Array:
        shrunk = (1 - blend) * correlation + blend * np.eye(len(x))
        return np.linalg.inv(np.linalg.cholesky(shrunk))

    def held_out_loss(blend: float) -> float:
        matrix = whitening(kept, blend)
        return 0.5 * np.sum(matrix @ held * matrix) - np.log(np.diag(matrix)).sum()

    return whitening(x @ x.T / x.shape[1], min(_BLENDS, key=held_out_loss))
