"""The flow under the contract of all backends: its batches, loss, draws and density."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from foerster_async.data.layout import TARGET, Layout
from foerster_async.model.supports import Array, Shape
from foerster_async.networks.arrays import Tensor, log_sum_exp, present
from foerster_async.networks.contract import (
    WIDENING,
    Hyperparameters,
    Lengths,
    MaskedRows,
    Network,
    Parameters,
)
from foerster_async.networks.flow import sizes
from foerster_async.networks.flow.batches import AskedSlots, Batch, Packer, first_batch
from foerster_async.networks.flow.decoder import Decoder
from foerster_async.networks.flow.encoder import Encoder
from foerster_async.networks.flow.layers import Scope, start
from foerster_async.networks.flow.levels import levels_of
from foerster_async.networks.flow.sampler import IN_CACHE, Drawing, Sampler, Scoring, noise_of

if TYPE_CHECKING:
    import jax

    from foerster_async.networks.flow import Flow

_SKIPS, _SKIPS_WITHOUT_TARGETS, _TARGET_SKIPS = 0.08, 0.55, 0.04
"""The shares of training rows that leave out half the slots, or all targets, to teach marginals."""
_MOST_DRAWS, _MOST_COLUMNS = 1024, 2**18
"""The most draws of one row in one pass, and the most columns of all rows encoded together."""


class FlowNetwork(Network):
    backend: "Flow"

    def __init__(self, backend: "Flow", layout: Layout) -> None:
        self.backend = backend = backend.sized(layout, None)
        self.layout = layout
        assert backend.width and backend.depth and backend.decoder_width and backend.components
        self._ensemble = backend.members or 1
        self._levels = levels = levels_of(layout)
        self._quotas = sizes.quotas_of(levels)
        self._scope = scope = Scope()
        summaries = sizes.summary_sizes(levels, self._quotas, backend.width, backend.depth)
        self._encoder = Encoder(scope / "encoder", layout, levels, summaries)
        self._decoders: dict[int, Decoder] = {}
        for number, summary in self._encoder.summaries.items():
            level = levels[number]
            outer = None if level.parent is None else self._decoders[level.parent]
            size = summary.width, backend.decoder_width, backend.components
            self._decoders[number] = Decoder(scope / f"decoder{number}", level, outer, *size)
        self._packer = functools.lru_cache(16)(functools.partial(Packer, levels))

    def resized(self, layout: Layout) -> Self:
        other = copy.copy(self)
        other.layout = layout
        return other

    def hyperparameters(self, rows: int | None) -> Hyperparameters:
        size = self._encoder.summaries[0].width, self.backend.depth or 1, self._ensemble
        return sizes.default_hyperparameters(self.layout, self._levels, rows, *size)

    def batch_mix(self, batch: int) -> list[tuple[Lengths, int]]:
        return sizes.batch_mix(self.layout, batch)

    def shapes(self) -> dict[str, Shape]:
        trained = {name: (self._ensemble, *w.shape) for name, w in self._scope.weights.items()}
        fixed = {k: v for each in self._decoders.values() for k, v in each.fixed_shapes().items()}
        return trained | fixed | self._encoder.fixed_shapes() | {WIDENING: (1,)}

    def initialize(self, rng: np.random.Generator, values: Array) -> Parameters:
        encoder, hidden = self._encoder, self.layout.role == TARGET
        parameters = {name: np.zeros(shape) + 1e-12 for name, shape in self.shapes().items()}
        parameters |= start(self._scope.weights, self._ensemble, rng) | {WIDENING: np.zeros(1)}
        parameters = {name: value.astype(self.backend.dtype) for name, value in parameters.items()}
        values = values.astype(self.backend.dtype)[None]
        most = [quota.members for quota in self._quotas]
        packer = Packer(self._levels, ((self.layout, values.shape[1]),))
        batch = first_batch(packer.pack([np.where(hidden, np.nan, values)], [values], most, rng)[0])
        pooled = encoder.pool(parameters, batch, learned=False)
        for number, pooling in encoder.poolings.items():
            parameters[pooling.floor] = pooling.least_variance(pooled[number])
        targets: dict[int | None, Array] = {None: np.zeros((1, 0, 1))}
        for number, summary in encoder.summaries.items():
            asked, decoder, base = batch.asked[number], self._decoders[number], summary.base
            assert asked is not None
            there = asked.member >= 0
            inputs = summary.linear_inputs(asked, encoder.inside(number, pooled, asked))[:, there]
            columns = decoder.one_hot(asked.values[None])[0][:, there]
            parameters |= base.fit(columns[: base.targets], inputs)
            # Targets depend on each other as the data leave them, and free slots as simulated.
            guess, residuals = base(parameters, *present(inputs))[1], np.nan_to_num(columns)
            for residual, own in zip(residuals[: base.targets], guess, strict=False):
                centred = own - own.mean()  # by a fresh slope, since the base's own are shrunk
                residual -= centred * (residual @ centred) / (centred @ centred + 1e-20)
            continuous = (decoder.classes == 0)[:, None]
            parameters |= decoder.coupling.fit(residuals[decoder.one_hot.first[:-1]] * continuous)
            above = targets[decoder.level.parent]
            above = np.tile(above, len(asked.member) // above.shape[-1])
            targets[number] = decoder.targets_with(asked.values[None], above)
            if decoder.shrinkage:
                row = np.arange(len(there)) % values.shape[1]
                parameters |= decoder.shrinkage.fit(asked.values, np.nan_to_num(above[0]), row)
        return {name: np.asarray(value, self.backend.dtype) for name, value in parameters.items()}

    def batches(self, mix: Sequence[MaskedRows], rng: np.random.Generator) -> Batch:
        observed = [np.where(rows.observed, rows.values, np.nan) for rows in mix]
        wanted = [np.where(wanted_in_training(rows, rng), rows.values, np.nan) for rows in mix]
        packer = self._packer(tuple((rows.layout, rows.values.shape[1]) for rows in mix))
        return packer.pack(observed, wanted, [quota.members for quota in self._quotas], rng)[0]

    def loss(self, parameters: Parameters, batch: Batch, key: "jax.Array") -> Tensor:
        from foerster_async.networks.flow.loss import loss

        return loss(self._encoder, self._decoders, self._quotas, parameters, batch, key)

    def draw(
        self,
        parameters: Parameters,
        values: Array,
        observed: Array,
        wanted: Array,
        draws: int,
        rngs: Sequence[np.random.Generator],
        check: Callable[[], None],
    ) -> Array:
        # With slots first, those that are not wanted never touch memory.
        drawn = np.zeros((self.layout.slots, len(values), draws), self.backend.dtype)
        ensemble, bounded = self._ensemble, bool(self.layout.uniform)
        for rows, asked, sampler in self._samplers(parameters, values, observed, wanted, draws):
            (row, slot), counts = np.nonzero(asked), asked.sum(1).tolist()
            for part in self._parts(draws):
                count = part.stop - part.start
                each = math.ceil(count / ensemble)
                noise = noise_of(counts, rngs[rows], ensemble, each, bounded, sampler.dtype)
                found = sampler.run(Drawing(noise), check).swapaxes(0, 1).reshape(len(row), -1)
                if ensemble > 1:  # shuffled, so that any part of the draws is fair
                    order = np.array([rng.permutation(ensemble * each) for rng in rngs[rows]])
                    found = np.take_along_axis(found, order[row, :count], 1)
                drawn[slot, rows.start + row, part] = found
        return drawn.transpose(1, 2, 0)

    def log_prob(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array
    ) -> Array:
        points = np.asarray(values, float)[:, None]
        if len(values) > 1 and _one_question(values, observed, wanted):
            # Such rows are the draws of one row, and share its encoding.
            points, observed, wanted = points.swapaxes(0, 1), observed[:1], wanted[:1]
        total = np.zeros(points.shape[:2])
        question = parameters, points[:, 0], observed, wanted, points.shape[1]
        for rows, asked, sampler in self._samplers(*question):
            row, slot = np.nonzero(asked)
            for part in self._parts(points.shape[1]):
                scoring = Scoring(points[rows.start + row, part, slot], self._ensemble)
                sampler.run(scoring, lambda: None)
                each = np.zeros((len(asked), self._ensemble, scoring.draws))
                np.add.at(each, row, scoring.logs[:, :-1].swapaxes(0, 1))
                with np.errstate(invalid="ignore"):
                    total[rows, part] = log_sum_exp(each, 1) - math.log(self._ensemble)
        return total.ravel()

    def _parts(self, draws: int) -> list[slice]:
        """The draws in runs, which are shorter where many members' histories must be held."""
        outer = [math.prod(plate.slots.shape[:-2]) for plate in self.layout.plates]
        size = min(max(8 * IN_CACHE // max(outer, default=1), 16), _MOST_DRAWS)
        return [slice(first, min(first + size, draws)) for first in range(0, draws, size)]

    def _samplers(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array, draws: int
    ) -> Iterator[tuple[slice, Array, Sampler]]:
        """For some rows at a time: what they want, and their encoding."""
        most = _MOST_COLUMNS // (self.layout.columns * self._ensemble)
        size = max(min(IN_CACHE // max(draws, 4 * self._ensemble), most), 1)
        nothing = np.array(np.nan, self.backend.dtype)
        for first in range(0, len(values), size):
            rows = slice(first, first + size)
            asked = wanted[rows] & ~observed[rows] & self.layout.drawable
            if not asked.any():
                continue
            near = values[rows].clip(-1e9, 1e9).astype(self.backend.dtype)
            packed: tuple[Batch, list[AskedSlots | None]] = self._packer(
                ((self.layout, len(near)),)
            ).pack(
                [np.where(observed[rows], near, nothing)[None]], [np.where(asked, 0, nothing)[None]]
            )
            batch = first_batch(packed[0])
            encoded = self._encoder(parameters, batch)
            yield rows, asked, Sampler(self._decoders, parameters, batch, encoded, packed[1], asked)


def wanted_in_training(rows: MaskedRows, rng: np.random.Generator) -> Array:
    """All that is unobserved, except in the few rows that teach the marginals."""
    layout, mode = rows.layout, rng.random(rows.values.shape[:2])
    targets, wanted = layout.role == TARGET, rows.exists & ~rows.observed & layout.drawable
    halved = mode < (_SKIPS if targets.any() else _SKIPS_WITHOUT_TARGETS)
    wanted[halved] &= rng.random((np.count_nonzero(halved), layout.slots), np.float32) < 0.5
    wanted[mode > 1 - _TARGET_SKIPS] &= ~targets
    return wanted


def _one_question(values: Array, observed: Array, wanted: Array) -> bool:
    same_masks = all((mask == mask[:1]).all() for mask in (observed, wanted))
    return same_masks and bool(((values == values[:1]) | ~observed[:1]).all())
