"""The encoder's way up: from a plate's observed members to a summary for their parent.

Members pass through one small network and are averaged, so their number costs no weights and their
order cannot matter. In a series or an image, neighbouring members first form blocks, and blocks
read each other. Each plate also reports statistics that have a closed form: the mean, the spread
and the count of its observed values, and a regression among them.
"""

from typing import NamedTuple

import numpy as np

from foerster_async.networks.arrays import (
    Tensor,
    join,
    namespace,
    present,
    segment_sum,
    sum_members,
    take,
)
from foerster_async.networks.contract import FIXED, Parameters
from foerster_async.networks.flow.batches import NEIGHBOUR_DISTANCES, Blocks, block_offsets
from foerster_async.networks.flow.layers import Gated, Linear, Scope, limited
from foerster_async.networks.flow.least_squares import LeastSquares
from foerster_async.networks.flow.levels import Level, OneHot
from foerster_async.networks.flow.sizes import pooled_width

_WAVES, _SHARED_WITH_NEIGHBOURS = 4, 8
_FLOOR_QUANTILE = 0.005
"""The floor under a plate's variances is this quantile of those in the training rows."""


class Pooled(NamedTuple):
    """The first four have a last axis of the parent level's members."""

    mean: Tensor
    log_sd: Tensor
    """Both are (1, columns, parents), and NaN where too little was observed."""
    statistics: Tensor
    """Features of each column's count, of the regression, and of a series' autocorrelations."""
    learned: Tensor
    blocks: Tensor
    """(ensemble, width, blocks): what is known of each block."""


class Pooling:
    def __init__(self, scope: Scope, level: Level, children: list["Pooling"], width: int) -> None:
        self.level, plate = level, level.plate
        self._one_hot = OneHot(level.classes[level.targets :])
        own = self._one_hot.size * (1 + level.differenced)
        self.columns: int = own + sum(2 * child.columns for child in children)
        """A member's data: its own, and the means and spreads of the plates inside it."""
        self.floor = f"{FIXED}{scope.prefix}/least variance"
        self.width = width = pooled_width(level, width)
        inputs = (3 + plate.ordered) * self.columns
        inputs += sum(child.statistics + child.width for child in children)

        self._local = 2 * self._one_hot.size * level.differenced
        """Of a series: each block's mean deviation, and the log of its root mean square."""
        self.statistics: int = 2 * self.columns + (1 + len(NEIGHBOUR_DISTANCES)) * self._local
        self._regression = LeastSquares(scope / "regression", level) if level.regressed else None
        self.statistics += self._regression.features if self._regression else 0
        self.block_features = width + (1 + 2 * len(NEIGHBOUR_DISTANCES)) * self._local

        self._members: list[Gated] = []
        if plate.one_mechanism:
            # Without biases, a member of which nothing is observed adds nothing, and needs no mask.
            sizes = [inputs + 1, width, width][: 2 + bool(children)]
            self._members = [
                Gated(scope / f"member{n}", i, width, bias=False) for n, i in enumerate(sizes)
            ]
            inputs = width
        else:
            inputs *= int(np.prod(level.block))
        self._mixing: list[tuple[Linear, Gated]] = []
        if plate.ordered:
            self._block = Gated(scope / "block", inputs + position_size(level), width)
            heard = _SHARED_WITH_NEIGHBOURS * len(block_offsets(level))
            self._mixing = [
                (
                    Linear(scope / f"offer{layer}", width, _SHARED_WITH_NEIGHBOURS, 0.5),
                    Gated(scope / f"mix{layer}", width + heard, width),
                )
                for layer in range(1 + plate.one_mechanism)
            ]

    def least_variance(self, pooled: Pooled) -> Tensor:
        """A floor under the variances, from training rows that were pooled without one.

        Equal readings would otherwise give a log spread far below any that training showed.
        """
        log_sd = np.nan_to_num(pooled.log_sd[0], nan=0.0)
        return np.maximum(np.exp(2 * np.quantile(log_sd, _FLOOR_QUANTILE, 1)), 1e-10)

    def __call__(
        self,
        parameters: Parameters,
        blocks: Blocks,
        parents: int,
        children: list[Pooled],
        learned: bool,
    ) -> Pooled:
        xp, level = namespace(blocks.values), self.level

        def total(x: Tensor) -> Tensor:
            """From blocks to parents."""
            if blocks.parent is None:
                return x.reshape(*x.shape[:2], parents, x.shape[2] // parents).sum(-1)
            return segment_sum(x, blocks.parent, parents)

        def each(x: Tensor) -> Tensor:
            """From parents to the members of their blocks."""
            if blocks.parent is None:
                return xp.repeat(x, blocks.values.shape[-1] // parents, -1)[:, :, None]
            return take(x, blocks.parent)[:, :, None]

        own, previous = self._own_and_previous(blocks.values)
        data = [own, own - previous] if level.differenced else [own]
        data += [part[:, :, None] for child in children for part in (child.mean, child.log_sd)]
        x, seen = present(join(data))
        count, sums = xp.split(total(join([seen.sum(2), x.sum(2)])), 2, 1)
        mean = sums / xp.maximum(count, 1)
        deviation = (x - each(mean)) * seen
        variance = total((deviation**2).sum(2)) / xp.maximum(count, 1)
        variance += parameters[self.floor][:, None]
        moments = (
            xp.where(count > 0, mean, np.nan),
            xp.where(count > 1, 0.5 * xp.log(variance), np.nan),
        )
        if not learned:
            return Pooled(*moments, *[mean[:, :0]] * 3)
        statistics = [xp.log1p(count) - 2, 2 / xp.sqrt(count + 1)]
        if self._regression:
            statistics.append(self._regression(parameters, own, previous, total, each))
        deviation *= each(variance**-0.5)
        features = [x, 1 - seen, deviation]
        if level.plate.ordered:  # the log size of each deviation reveals a series' volatility
            features.append(seen * (0.5 * xp.log(deviation**2 + 0.02) + 0.5))
        features += [
            part[:, :, None] for child in children for part in (child.statistics, child.learned)
        ]
        observed = seen.max(1, keepdims=True, initial=0)
        hidden, weight = self._of_blocks(parameters, join(features), observed, blocks)
        members = xp.maximum(total(weight), 1)
        pooled = limited(total(hidden * weight) / members)
        if not self._local:
            return Pooled(*moments, join(statistics), pooled, limited(hidden))
        # Dependence over many steps is faint in any one block, and would take long to learn.
        deviation = deviation[:, : self._one_hot.size]
        size = 0.5 * xp.log((deviation**2).sum(2) / xp.maximum(weight, 1) + 0.02)
        local = join([deviation.sum(2), size * weight])
        local = (local - weight * each(total(local) / members)[:, :, 0]) / level.block[0]
        near = self._neighbours(local, blocks)
        products = total(join([local * other for other in (local, *near[::2])]))
        statistics.append(xp.arcsinh(8 * products * level.block[0] / members))
        of_blocks = join([limited(hidden), 2 * join([local, *near])])
        return Pooled(*moments, join(statistics), pooled, of_blocks)

    def _neighbours(self, x: Tensor, blocks: Blocks) -> list[Tensor]:
        """`x` of each block's neighbours, and zero where there is none."""
        level, xp = self.level, namespace(x)
        width = -(-(level.plate.image_width or 0) // level.block[-1])
        shifts = block_offsets(level) @ ([width, 1] if width else [1])
        assert blocks.linked is not None
        return [
            xp.roll(x, -shift, -1) * blocks.linked[n] for n, shift in enumerate(shifts.tolist())
        ]

    def _own_and_previous(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each is (1, columns, members of a block, blocks). Only a series has previous columns."""
        slots = len(self._one_hot.first) - 1
        own = self._one_hot(values[None, :slots])
        return own, self._one_hot(values[None, slots:]) if self.level.differenced else own[:, :0]

    def _of_blocks(
        self, parameters: Parameters, hidden: Tensor, observed: Tensor, blocks: Blocks
    ) -> tuple[Tensor, Tensor]:
        """Each block's features, and the number of its members of which anything was observed."""
        xp, level, weight = namespace(hidden), self.level, observed.sum(2)
        if self._members:
            first, *others = self._members
            hidden = first(parameters, join([hidden * observed, observed]))
            for layer in others:
                hidden = hidden + layer(parameters, limited(hidden) if level.children else hidden)
            hidden = sum_members(hidden) / xp.maximum(weight, 1)
        else:
            hidden = hidden.reshape(len(hidden), hidden.shape[1] * hidden.shape[2], hidden.shape[3])
        if blocks.position is None or blocks.linked is None:
            return hidden, weight
        middle = (blocks.position + 0.5) * np.array(level.block)[:, None] - 0.5
        place = position_features(level, middle.astype(hidden.dtype))
        hidden = self._block(
            parameters, join([limited(hidden) if self._members else hidden, place])
        )
        # A block of gaps says nothing, just like one past the end of the series.
        speaks = xp.minimum(weight, 1)
        for offer, mix in self._mixing:
            near = limited(hidden)
            heard = self._neighbours(offer(parameters, near) * speaks, blocks)
            hidden = hidden + mix(parameters, join([near, *heard]))
        return hidden, weight


def position_size(level: Level) -> int:
    return position_features(level, np.zeros((len(level.block), 1))).shape[1]


def position_features(level: Level, position: Tensor) -> Tensor:
    """(1, features, members) from (axes, members)."""
    xp, plate = namespace(position), level.plate
    if not level.positional:  # the length varies, so only the distance from the start has meaning
        return xp.concatenate([2 / (1 + position), xp.log1p(position) / 2 - 1])[None]
    width = plate.image_width
    shape = np.array([plate.length // width, width] if width else [plate.length], position.dtype)
    fraction = (position + 0.5) / shape[:, None]
    waves = [xp.cos(np.pi * (2 * wave + 2) * fraction) for wave in range(_WAVES // len(shape))]
    return xp.concatenate([4 * fraction - 2, 2 / (1 + position), *waves])[None]
