"""Partial pooling: a member's targets are drawn towards what the targets above them predict.

Where a hierarchy's spread is small, a member must follow its parent too closely for a network to
learn. So the members' prior is fitted by weighted least squares, as a normal whose mean and log sd
depend on the targets above. It is multiplied by a second normal, which the decoder gives and which
stands for the member's own data.
"""

import numpy as np

from foerster_async.model.supports import Array, Shape
from foerster_async.networks.arrays import Tensor, join, namespace, take
from foerster_async.networks.contract import FIXED, Parameters

_POWERS, _REACH = 3, 5
"""The targets above may have been transformed, so their powers enter too, clipped at five sds."""
_ROUNDS, _LEAST_LOG_SD = 30, -7


class Shrinkage:
    """For a member with `slots` drawable slots, under `above` continuous targets."""

    def __init__(self, name: str, slots: int, above: int) -> None:
        self._name, self._shape = f"{FIXED}{name}/prior", (2, 1 + _POWERS * above, slots)

    def shapes(self) -> dict[str, Shape]:
        return {self._name: self._shape}

    def fit(self, values: Array, above: Array, row: Array) -> Parameters:
        """The first two are (slots, members), and `row` numbers each member's row.

        Held-out rows choose among a constant, a linear and a polynomial prior, since one that is
        overfitted is far too narrow. A NaN among `values` is left out.
        """
        basis, weights = _basis(above[None].astype(float))[0].T, np.zeros(self._shape)
        sizes = 1, 1 + len(above), basis.shape[1]
        for slot, own in enumerate(values):
            there = np.isfinite(own)
            x, y, held = basis[there], own[there], row[there] % 3 == 0
            size = sizes[np.argmin([_held_out_loss(x[:, :size], y, held) for size in sizes])]
            weights[:, :size, slot] = _heteroscedastic(x[:, :size], y)
        return {self._name: weights}

    def __call__(
        self,
        parameters: Parameters,
        slots: Tensor,
        above: Tensor,
        applies: Tensor,
        evidence: Tensor,
        centre: Tensor,
        scale: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The centre and the scale of these slots, which stay as they are unless it `applies`.

        `evidence` has the log precision of the data's normal and its precision times its mean,
        in units of the `scale` around the `centre`.
        """
        xp, basis = namespace(evidence), _basis(above)
        mean, log_sd = (
            (weights.T @ basis.reshape(*basis.shape[:2], -1)).reshape(
                -1, len(slots), *basis.shape[2:]
            )
            for weights in take(parameters[self._name], slots)
        )
        prior = applies * scale**2 * xp.exp(-2 * xp.maximum(log_sd, _LEAST_LOG_SD))
        precision = prior + xp.exp(applies * (evidence[:, 0] - 1).clip(-10, 10))
        moved = prior * (mean - centre) + applies * evidence[:, 1] * scale
        return centre + moved / precision, scale / xp.sqrt(precision)


def _basis(above: Tensor) -> Tensor:
    xp = namespace(above)
    near = above.clip(-_REACH, _REACH) / _REACH
    powers = [near**power for power in range(2, _POWERS + 1)]
    return join([xp.ones_like(above[:, :1]), above, *powers])


def _held_out_loss(basis: Array, values: Array, held: Array) -> float:
    mean, log_sd = _heteroscedastic(basis[~held], values[~held]) @ basis[held].T
    log_sd = np.maximum(log_sd, _LEAST_LOG_SD)
    return float(np.sum(log_sd + 0.5 * ((values[held] - mean) * np.exp(-log_sd)) ** 2))


def _heteroscedastic(basis: Array, values: Array) -> Array:
    """The weights of the mean and of the log sd, by Fisher scoring with a unit ridge."""
    ridge, (mean, log_sd) = np.eye(basis.shape[1]), np.zeros((2, basis.shape[1]))
    information = 2 * basis.T @ basis + ridge
    for _ in range(_ROUNDS):
        precision = np.exp(-2 * np.maximum(basis @ log_sd, _LEAST_LOG_SD))
        weighted = basis.T * precision
        mean = np.linalg.solve(weighted @ basis + ridge, weighted @ values)
        # Bounded, or one outlier would throw the step far.
        score = np.minimum(precision * (values - basis @ mean) ** 2, 25) - 1
        log_sd += np.linalg.solve(information, basis.T @ score - log_sd)
    return np.array([mean, log_sd])
