"""The flow under the contract of all backends: its training loss, its draws and its density."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.backends.contract import Network, Parameters, Recipe
from foerster_async.backends.flow.decoder import Decoder
from foerster_async.backends.flow.encoder import Encoder
from foerster_async.backends.flow.sampler import Walk
from foerster_async.backends.flow.structure import FARTHEST, TINY, Structure, breadth
from foerster_async.backends.layers import Shapes, initial
from foerster_async.backends.layout import TARGET, Layout
from foerster_async.model.supports import Array

if TYPE_CHECKING:
    from foerster_async.backends.flow import Flow

_CHUNK, _DRAWS_TOGETHER = 1024, 6144  # of one row, and of all: the arrays then stay in the cache
_FEW_SLOTS = 40
_PASSES, _PRIOR_PRECISION = 100, 25
_CHUNK_COLUMNS = 500_000


class FlowNetwork(Network):
    def __init__(self, backend: "Flow", layout: Layout) -> None:
        self.backend = backend = backend.sized(layout, None)
        self.layout = layout
        assert backend.width and backend.depth
        self.structure = Structure(layout)
        self.encoder = Encoder(self.structure, backend.width, backend.depth)
        # The decoder runs once for every draw and slot, so its width sets the cost of `infer`.
        narrow = 16 if backend.width <= 32 else 32 * math.ceil(backend.width / 96)
        self.decoder = Decoder(self.structure, backend.width, narrow, backend.components)

    def recipe(self, rows: int | None) -> Recipe:
        slots, width, depth = self.layout.slots, self.encoder.width, self.encoder.depth
        rate = 0.01 * min(64 / width, 1) * min(2.5 / depth, 1)
        batch = 512 if slots <= TINY else 256 if slots <= _FEW_SLOTS else 128
        # A label says less in each row than a number does, and trials come in many counts.
        harder = bool(self.layout.trials) or self.layout.classes[self.layout.role == TARGET].any()
        updates = min(500 * max(breadth(self.layout), TINY) * (2 if harder else 1), 8000)
        if rows is None:
            return Recipe(batch=batch, rate=rate, updates=updates)
        updates = min(max(_PASSES * rows // batch, 300), 2 * updates)
        # The penalty is a normal prior on the weights. Unlike decay, it yields to sharp posteriors.
        return Recipe(batch=batch, rate=rate, updates=updates, penalty=_PRIOR_PRECISION / rows)

    def shapes(self) -> Shapes:
        return self.encoder.shapes() | self.decoder.shapes()

    def initialize(self, rng: np.random.Generator, values: Array) -> Parameters:
        structure = self.structure
        parameters = initial(rng, self.shapes(), "float64", zero=self.encoder.silent)
        self.decoder.initialize(rng, parameters)
        x = structure.columns(np.asarray(values, float).T[structure.slot])
        parameters |= self.encoder.fit(x)
        return {name: value.astype(self.backend.dtype) for name, value in parameters.items()}

    def loss(self, parameters: Parameters, values: Any, observed: Any, key: Any) -> Any:
        from foerster_async.backends.flow.loss import loss

        return loss(self.encoder, self.decoder, parameters, values, observed, key)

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
        structure, dtype = self.structure, self.backend.dtype
        drawn = np.zeros((len(values), draws, self.layout.slots), dtype)
        together = min(_DRAWS_TOGETHER, 8 * self._most_rows())
        rows_at_once = min(max(together // max(draws, 1), 1), self._most_rows())
        for first in range(0, len(values), rows_at_once):
            rows = slice(first, first + rows_at_once)
            walk, asked = self._walk(parameters, values[rows], observed[rows], wanted[rows])
            # A row's noise depends on its own question alone, whatever shares the call.
            turn = np.cumsum(asked, 0) - 1
            for done in range(0, draws, _CHUNK):
                count = min(_CHUNK, draws - done)
                noise = np.zeros((asked.shape[1], 2, len(walk.places), count), dtype)
                for row, (rng, size) in enumerate(zip(rngs[rows], asked.sum(0), strict=True)):
                    rng.random(dtype=noise.dtype, out=noise[row, 0, :size])
                    rng.standard_normal(dtype=noise.dtype, out=noise[row, 1, :size])
                for step in walk.steps(count, check):
                    which = np.flatnonzero(asked[step.place])
                    uniform, normal = noise[which, :, turn[step.place, which]].swapaxes(0, 1)
                    if classes := structure.classes[step.place]:
                        value = step.law.draw_label(uniform, classes).astype(dtype)
                    else:
                        value = step.centre + step.scale * step.law.draw(uniform, normal)
                        value = value.clip(-FARTHEST, FARTHEST)
                    walk.settle(step, value)
                    drawn[rows][step.rows, done : done + count, structure.slot[step.place]] = value
        return drawn

    def log_prob(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array
    ) -> Array:
        total = np.zeros(len(values))
        rows_at_once = self._most_rows()
        for first in range(0, len(values), rows_at_once):
            rows = slice(first, first + rows_at_once)
            walk, _ = self._walk(parameters, values[rows], observed[rows], wanted[rows])
            for step in walk.steps(1, lambda: None):
                value = values[rows][step.rows, self.structure.slot[step.place], None].astype(float)
                if classes := self.structure.classes[step.place]:
                    term = step.law.log_mass(value, classes)
                else:
                    z = ((value - step.centre) / step.scale).clip(-1e100, 1e100)
                    term = step.law.log_density(z) - np.log(step.scale)
                total[rows][step.rows] += term[:, 0]
                walk.settle(step, self._cast(value))
        return total

    def _most_rows(self) -> int:
        return min(max(_CHUNK_COLUMNS // len(self.structure.column_place), 1), _CHUNK)

    def _cast(self, values: Array) -> Array:
        return np.clip(values, -1e30, 1e30).astype(self.backend.dtype)

    def _walk(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array
    ) -> tuple[Walk, Array]:
        order = self.structure.slot
        observed = observed.T[order]
        asked = wanted.T[order] & ~observed & self.structure.drawable[:, None]
        parts = (self.encoder, self.decoder)
        return Walk(parts, parameters, self._cast(values.T[order]), observed, asked), asked
