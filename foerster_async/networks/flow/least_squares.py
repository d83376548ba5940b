"""A ridge regression within each group, of its members' outcomes on what is known before them.

An average of the members' features depends as much on the design as on the parameters. Coefficients
and the size of the residuals hardly do, and for a linear model they are sufficient. The regressors
are a member's known inputs, a series' previous outcomes, and a few learned functions of those.
"""

from collections.abc import Callable

import numpy as np

from foerster_async.networks.arrays import Tensor, join, namespace, present, silu
from foerster_async.networks.contract import Parameters
from foerster_async.networks.flow.layers import Linear, Scope, Weight
from foerster_async.networks.flow.levels import Level

_LEARNED_REGRESSORS, _WIDTH = 6, 16
_LEAST_RIDGE = 1e-4
"""Added once for each member. It keeps the equations solvable in single precision."""


class LeastSquares:
    def __init__(self, scope: Scope, level: Level) -> None:
        self._outcomes, self._size = level.outcomes, 1 + level.regressors + _LEARNED_REGRESSORS
        self._hidden = Linear(scope / "hidden", level.regressors, _WIDTH, gain=2)
        self._learned = Linear(scope / "learned", _WIDTH, _LEARNED_REGRESSORS, gain=0.5)
        self._log_ridge = scope.add("/log ridge", Weight((self._size,), mean=-2))
        self.features = (self._size + 2) * self._outcomes + self._size + 1

    def __call__(
        self,
        parameters: Parameters,
        own: Tensor,
        previous: Tensor,
        total: Callable[[Tensor], Tensor],
        each: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """(ensemble, features, groups). Only the members without gaps count.

        `own` and `previous` are (1, columns, members of a block, blocks), with NaN in the gaps.
        `total` sums from blocks to groups, and `each` spreads from groups to their members.
        """
        xp, size, outcomes = namespace(own), self._size, self._outcomes
        x, seen = present(join([own, previous[:, :outcomes]]))
        complete = seen.min(1, keepdims=True)
        y, inputs = x[:, :outcomes] * complete, x[:, outcomes:]
        learned = self._learned(parameters, silu(self._hidden(parameters, inputs)))
        design = join([complete, inputs, learned]) * complete
        ensemble, blocks = len(design), design.shape[-1]

        products = xp.moveaxis(design, -1, 1) @ xp.moveaxis(join([design, y]), -1, 1).mT
        products = total(products.reshape(ensemble, blocks, -1).mT).mT
        products = products.reshape(ensemble, -1, size, size + outcomes)
        count = products[..., :1, 0]
        ridge = xp.exp(parameters[self._log_ridge])[:, None] + _LEAST_RIDGE * (count + 1)
        ridged = products[..., :size] + ridge[..., None] * np.eye(size, dtype=x.dtype)
        inverse = xp.linalg.inv(ridged)
        coefficients = (inverse @ products[..., size:]).reshape(ensemble, -1, size * outcomes).mT

        terms = each(coefficients).reshape(ensemble, size, outcomes, 1, blocks) * design[:, :, None]
        squares = total(((y - terms.sum(1)) ** 2).sum(2))
        # The fraction of each coefficient's prior variance that the data leave.
        variance_left = xp.maximum(xp.diagonal(inverse, 0, -2, -1) * ridge, 1e-8).mT
        freedom = xp.maximum(count.mT - size + variance_left.sum(1, keepdims=True), 0)
        sd = xp.sqrt((squares + 1e-6) / (freedom + 1e-4))
        # The offsets and factors bring each feature near zero and to about unit size.
        sizes = [xp.log(sd) + 2, 4 * sd, 0.25 * xp.log(variance_left) + 1, xp.log1p(freedom) - 2]
        return join([coefficients, *sizes])
