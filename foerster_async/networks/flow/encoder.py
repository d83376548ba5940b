"""From whatever is observed to a summary of each asked member, once for each question.

Plates are pooled from the innermost up to the root. Then summaries pass down again, so that each
asked member knows its own data, its neighbours' and all that its parent knows. A summary corrects
the Gaussian base's location and scale for each slot of the member.
"""

from typing import NamedTuple

import numpy as np

from foerster_async.data.layout import Layout
from foerster_async.model.supports import Shape
from foerster_async.networks.arrays import Tensor, join, namespace, present, split, take
from foerster_async.networks.contract import Parameters
from foerster_async.networks.flow.batches import Asked, Batch
from foerster_async.networks.flow.layers import Linear, Residual, Scope, Weight
from foerster_async.networks.flow.levels import Level, OneHot, root_inputs
from foerster_async.networks.flow.pooling import (
    Pooled,
    Pooling,
    position_features,
    position_size,
)
from foerster_async.networks.flow.positions import PositionLogits
from foerster_async.networks.gaussian import GaussianBase

_EMBEDDING_FEATURES, _PLACE_FEATURES = 32, 16
_LOUDEST_INPUTS = 64
"""More inputs than this are scaled down together, or they would swamp the pooled features."""


class Encoded(NamedTuple):
    summary: Tensor
    """(ensemble, width, asked)"""
    location: Tensor
    log_scale: Tensor
    """Both are (ensemble, drawable slots, asked)."""
    gaps: Tensor
    """(1, asked): the fraction of the member's inputs that is missing."""
    logits: Tensor | None = None
    """(ensemble, labels, drawable slots, asked), which add to the decoder's own."""


class Summary:
    """The encoder's downward pass for one level: a summary of each asked member."""

    def __init__(
        self,
        scope: Scope,
        level: Level,
        inputs: OneHot,
        children: list[Pooling],
        others: int,
        size: tuple[int, int],
    ) -> None:
        """`inputs` describes `Asked.inputs`, and `others` counts the features from elsewhere."""
        self._level, self._inputs, self.width = level, inputs, size[0]
        self.drawn = drawn = OneHot(level.classes[: level.drawable])
        targets = int(drawn.first[level.targets])
        means = sum(child.columns for child in children)
        self.base = GaussianBase(scope.prefix, targets, drawn.size - targets, inputs.size + means)
        features = (
            self.base.features
            + 1
            + others
            + sum(c.columns + c.statistics + c.width for c in children)
        )
        if level.sequential:
            features += level.drawable * len(level.lags) + 2 * drawn.size
        if level.plate.ordered:
            features += position_size(level) + len(level.block)
        self._places = None
        if level.positional and not level.plate.one_mechanism:
            self._places = scope.add("/places", Weight((_PLACE_FEATURES, level.plate.length)))
            features += _PLACE_FEATURES
        self._network = Residual(scope, features, *size)
        self._correction = Linear(scope / "correction", self.width, 2 * level.drawable, gain=0)
        self._direct = None
        if level.targets and any(child.level.regressed for child in children):
            # A posterior's mean is nearly linear in coefficients, and a deep path would blur that.
            statistics = sum(child.statistics for child in children)
            self._direct = Linear(scope / "direct", statistics, 2 * level.drawable, 0, bias=False)

    def linear_inputs(self, asked: Asked, children: list[Pooled]) -> Tensor:
        """(columns, asked) for the Gaussian base, with NaN in the gaps."""
        return join([self._inputs(asked.inputs[None]), *(child.mean for child in children)])[0]

    def __call__(
        self, parameters: Parameters, asked: Asked, children: list[Pooled], others: list[Tensor]
    ) -> Encoded:
        xp, level, base = namespace(asked.inputs), self._level, self.base
        x, seen = present(self.linear_inputs(asked, children))
        linear, location, log_scale = base(parameters, x, seen)
        damping = min(1, _LOUDEST_INPUTS / max(base.features - base.gap_features, 1))
        gaps = (1 - seen).sum(0, keepdims=True) / max(len(seen), 1)
        features = [damping * linear[None], gaps[None], *others]
        for child in children:
            features += [present(child.log_sd + 1)[0], child.statistics, child.learned]
        if asked.lagged is not None and asked.moments is not None:
            lagged = (asked.lagged == asked.lagged).astype(x.dtype).reshape(1, -1, x.shape[1])
            count = asked.moments[:1]
            features += [lagged, xp.log1p(count) / 2, 2 / xp.sqrt(count + 1)]
        if level.plate.ordered:
            position, block = (
                asked.position.astype(x.dtype),
                np.array(level.block, x.dtype)[:, None],
            )
            features += [position_features(level, position), (position % block / block)[None]]
        if self._places:
            width = level.plate.image_width
            place = asked.position[0] * width + asked.position[1] if width else asked.position[0]
            features.append(take(parameters[self._places], place))
        summary = self._network(parameters, join(features))
        if self.drawn.has_labels:
            location, log_scale = location[self.drawn.first[:-1]], log_scale[self.drawn.first[:-1]]
        correction = self._correction(parameters, summary)
        if self._direct:
            correction += self._direct(parameters, join([child.statistics for child in children]))
        shift, stretch = split(correction, level.drawable, 1)
        return Encoded(summary, location + shift * xp.exp(log_scale), log_scale + stretch, gaps)


class Encoder:
    """`sizes` has the width and the depth of each level's summary, or None if it is never asked."""

    def __init__(
        self,
        scope: Scope,
        layout: Layout,
        levels: tuple[Level, ...],
        sizes: list[tuple[int, int] | None],
    ) -> None:
        self._levels = levels
        assert sizes[0]
        self.poolings: dict[int, Pooling] = {}
        for number, level in reversed(list(enumerate(levels))[1:]):
            inner = [self.poolings[child] for child in level.children]
            self.poolings[number] = Pooling(scope / f"pool{number}", level, inner, sizes[0][0])
        slots, embedded = root_inputs(layout, levels)
        self._embedding_starts = np.unique(layout.variable[embedded], return_index=True)[1]
        self._embedding = None
        if len(embedded):
            self._embedding = Linear(scope / "embedding", len(embedded), _EMBEDDING_FEATURES)
        self.summaries: dict[int, Summary] = {}
        for number, (level, size) in enumerate(zip(levels, sizes, strict=True)):
            if size is None:
                continue
            classes = layout.classes[slots]
            others = bool(self._embedding) * _EMBEDDING_FEATURES + len(self._embedding_starts)
            if level.parent is not None:
                classes = np.tile(level.classes[level.targets :], 1 + len(level.window))
                others = self.summaries[level.parent].width
                others += self.poolings[number].block_features * _reads_its_block(level)
            inner = [self.poolings[child] for child in level.children]
            own = scope / f"level{number}"
            self.summaries[number] = Summary(own, level, OneHot(classes), inner, others, size)
        self._positions = {
            child: PositionLogits(
                scope / f"positions{child}", levels[0], levels[child], sizes[0][0]
            )
            for child in levels[0].children
            if PositionLogits.suits(levels[0], levels[child])
        }

    def fixed_shapes(self) -> dict[str, Shape]:
        shapes = {pooling.floor: (pooling.columns,) for pooling in self.poolings.values()}
        return shapes | {k: v for s in self.summaries.values() for k, v in s.base.shapes().items()}

    def pool(self, parameters: Parameters, batch: Batch, learned: bool = True) -> dict[int, Pooled]:
        """Without `learned`, it gives only the statistics of the data, which cost far less."""
        pooled: dict[int, Pooled] = {}
        for number, pooling in self.poolings.items():
            level, blocks = self._levels[number], batch.blocks[number]
            outer = batch.blocks[level.parent or 0]
            parents = batch.embeddings.shape[-1] if outer is None else outer.values.shape[-1]
            assert blocks is not None
            inner = [pooled[child] for child in level.children]
            pooled[number] = pooling(parameters, blocks, parents, inner, learned)
        return pooled

    def inside(self, number: int, pooled: dict[int, Pooled], asked: Asked) -> list[Pooled]:
        """What was pooled inside the asked members of one level."""
        inner = [pooled[child] for child in self._levels[number].children]
        if not number:
            return inner
        return [Pooled._make([*(take(x, asked.member) for x in p[:-1]), p.blocks]) for p in inner]

    def __call__(self, parameters: Parameters, batch: Batch) -> dict[int, Encoded]:
        """For each level that has anything asked."""
        xp, pooled = namespace(batch.embeddings), self.pool(parameters, batch)
        encoded: dict[int, Encoded] = {}
        for number, summary in self.summaries.items():
            level, asked, others = self._levels[number], batch.asked[number], []
            if asked is None:
                continue
            if level.parent is not None:
                outer = encoded[level.parent].summary
                others.append(xp.tile(outer, len(asked.member) // outer.shape[-1]))
                if _reads_its_block(level):
                    others.append(take(pooled[number].blocks, asked.block))
            elif self._embedding:
                x, seen = present(batch.embeddings[None])
                others += [self._embedding(parameters, x), 1 - seen[:, self._embedding_starts]]
            encoded[number] = summary(parameters, asked, self.inside(number, pooled, asked), others)
        for number, positions in self._positions.items():
            root, blocks = encoded[0], batch.blocks[number]
            assert blocks is not None
            logits = positions(parameters, root.summary, blocks.values)
            encoded[0] = root._replace(
                logits=logits if root.logits is None else root.logits + logits
            )
        return encoded


def _reads_its_block(level: Level) -> bool:
    """Otherwise a block is only some members that happen to be stored together."""
    return level.plate.ordered or bool(level.children)
