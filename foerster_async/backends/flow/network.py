"""The flow under the contract of all backends: its training loss, its draws and its density."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.backends.contract import Network, Parameters, Recipe
from foerster_async.backends.flow import box
from foerster_async.backends.flow.decoder import Decoder
from foerster_async.backends.flow.encoder import Encoder
from foerster_async.backends.flow.sampler import Walk
from foerster_async.backends.flow.sizes import default_recipe
from foerster_async.backends.flow.structure import FARTHEST, Structure
from foerster_async.backends.layers import Shapes, initial
from foerster_async.backends.layout import Layout
from foerster_async.model.supports import Array

if TYPE_CHECKING:
    from foerster_async.backends.flow import Flow

_CHUNK, _DRAWS_TOGETHER = 1024, 6144  # of one row, and of all: the arrays then stay in the cache
_CHUNK_COLUMNS = 500_000


class FlowNetwork(Network):
    backend: "Flow"

    def __init__(self, backend: "Flow", layout: Layout) -> None:
        self.backend = backend = backend.sized(layout, None)
        self.layout = layout
        assert backend.width and backend.depth and backend.decoder_width and backend.components
        self.structure = Structure(layout)
        self.encoder = Encoder(self.structure, backend.width, backend.depth)
        self.decoder = Decoder(
            self.structure, backend.width, backend.decoder_width, backend.components
        )

    def recipe(self, rows: int | None) -> Recipe:
        return default_recipe(self.layout, rows, self.encoder.width, self.encoder.depth)

    def shapes(self) -> Shapes:
        return self.encoder.shapes() | self.decoder.shapes()

    def initialize(self, rng: np.random.Generator, values: Array) -> Parameters:
        structure = self.structure
        parameters = initial(rng, self.shapes(), "float64", zero=self.encoder.silent)
        self.decoder.initialize(rng, parameters)
        x = structure.columns(self._places(values))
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
        drawn = np.zeros((len(values), draws, self.layout.slots), self.backend.dtype)
        together = min(_DRAWS_TOGETHER, 8 * self._most_rows())
        rows_at_once = min(max(together // max(draws, 1), 1), self._most_rows())
        for first in range(0, len(values), rows_at_once):
            rows = slice(first, first + rows_at_once)
            walk, asked = self._walk(parameters, values[rows], observed[rows], wanted[rows])
            for done in range(0, draws, _CHUNK):
                part = drawn[rows, done : done + _CHUNK]
                self._fill(part, walk, asked, rngs[rows], check)
        return drawn

    def _fill(
        self,
        drawn: Array,
        walk: Walk,
        asked: Array,
        rngs: Sequence[np.random.Generator],
        check: Callable[[], None],
    ) -> None:
        """One walk's draws, into (rows, draws, slots)."""
        structure, (rows, count, _) = self.structure, drawn.shape
        # A row's noise depends on its own question alone, whatever shares the call. It holds a
        # uniform for each place, then a second one for each boxed place, and normals for the rest.
        kinds = np.concatenate([asked, *(asked & (structure.boxed == b)[:, None] for b in (1, 0))])
        turns = np.cumsum(kinds, 0).reshape(3, *asked.shape) - 1
        noise = np.zeros((rows, 2 * len(walk.places), count), drawn.dtype)
        for own, rng, uniforms, end in zip(noise, rngs, *(turns[1:, -1] + 1), strict=True):
            rng.random(dtype=noise.dtype, out=own[:uniforms])
            rng.standard_normal(dtype=noise.dtype, out=own[uniforms:end])
        for step in walk.steps(count, check):
            which = np.flatnonzero(asked[step.place])
            first, second = (
                noise[which, turns[k, step.place, which]] for k in (0, 1 if step.walls else 2)
            )
            if classes := structure.classes[step.place]:
                value = step.law.draw_label(first, classes)
            else:
                value = step.centre + step.scale * step.law.draw(first, second, step.walls)
                value = value.clip(-FARTHEST, FARTHEST)
            walk.settle(step, value.astype(drawn.dtype, copy=False))
            drawn[step.rows, :, structure.slot[step.place]] = (
                box.to_probits(value) if step.walls else value
            )

    def log_prob(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array
    ) -> Array:
        total = np.zeros(len(values))
        rows_at_once = self._most_rows()
        for first in range(0, len(values), rows_at_once):
            rows = slice(first, first + rows_at_once)
            walk, _ = self._walk(parameters, values[rows], observed[rows], wanted[rows])
            places = self._places(values[rows])
            for step in walk.steps(1, lambda: None):
                value = places[step.place, step.rows, None]
                if classes := self.structure.classes[step.place]:
                    term = step.law.log_mass(value, classes)
                else:
                    z = ((value - step.centre) / step.scale).clip(-1e100, 1e100)
                    term = step.law.log_density(z, step.walls) - np.log(step.scale)
                if step.walls:
                    term += box.log_slope(
                        values[rows][step.rows, self.structure.slot[step.place], None]
                    )
                total[rows][step.rows] += term[:, 0]
                walk.settle(step, self._cast(value))
        return total

    def _most_rows(self) -> int:
        return min(max(_CHUNK_COLUMNS // len(self.structure.column_place), 1), _CHUNK)

    def _places(self, values: Array) -> Array:
        """(places, rows) in float64, from (rows, slots)."""
        structure = self.structure
        return box.from_probits(np.asarray(values, float).T[structure.slot], structure.boxed)

    def _cast(self, values: Array) -> Array:
        return np.clip(values, -1e30, 1e30).astype(self.backend.dtype)

    def _walk(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array
    ) -> tuple[Walk, Array]:
        order = self.structure.slot
        observed = observed.T[order]
        asked = wanted.T[order] & ~observed & self.structure.drawable[:, None]
        parts = (self.encoder, self.decoder)
        return Walk(parts, parameters, self._cast(self._places(values)), observed, asked), asked
