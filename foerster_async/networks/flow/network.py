"""The flow under the contract of all backends: its training loss, its draws and its density."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.data.layout import Layout, probits_of
from foerster_async.model.supports import Array
from foerster_async.networks.contract import Hyperparameters, Network, Parameters
from foerster_async.networks.flow import box
from foerster_async.networks.flow.decoder import Decoder
from foerster_async.networks.flow.encoder import Encoder
from foerster_async.networks.flow.pruning import used_first
from foerster_async.networks.flow.room import Rooms
from foerster_async.networks.flow.sampler import log_densities, sample
from foerster_async.networks.flow.sizes import default_recipe
from foerster_async.networks.flow.structure import Structure
from foerster_async.networks.flow.walk import Walk
from foerster_async.networks.layers import Shapes, initial

if TYPE_CHECKING:
    from foerster_async.networks.flow import Flow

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
        self.flows = backend.members or 1
        """The trained parameters of more than one are stacked."""
        self._rooms = Rooms(self.decoder, self.flows, backend.dtype)
        self._share_units = box.share_units(self.structure.boxed, backend.dtype)
        most = min(_CHUNK_COLUMNS // len(self.structure.column_place), _CHUNK)
        self._most_rows = max(most // self.flows, 1)

    def hyperparameters(self, rows: int | None) -> Hyperparameters:
        return default_recipe(self.layout, rows, self.encoder.width, self.encoder.depth, self.flows)

    def shapes(self) -> Shapes:
        return self.encoder.shapes() | self.decoder.shapes()

    def initialize(self, rng: np.random.Generator, values: Array) -> Parameters:
        structure = self.structure
        parameters = initial(rng, FlowNetwork.shapes(self), "float64", zero=self.encoder.silent)
        self.decoder.initialize(rng, parameters)
        x = structure.columns(self._places(values))
        parameters |= self.encoder.fit(x)
        return {name: value.astype(self.backend.dtype) for name, value in parameters.items()}

    def loss(self, parameters: Parameters, batch: Any, key: Any) -> Any:
        from foerster_async.networks.flow.loss import loss

        values, observed = batch
        return loss(self.encoder, self.decoder, parameters, values, observed, key)

    def prepared(self, parameters: Parameters) -> Parameters:
        return used_first(parameters)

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
        drawn = self.draw_shares(parameters, values, observed, wanted, draws, rngs, check)
        for slot in self.layout.boxed:
            if (rows := wanted[:, slot] & ~observed[:, slot]).any():
                drawn[rows, :, slot] = probits_of(drawn[rows, :, slot])
        return drawn

    def draw_shares(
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
        structure, together = self.structure, min(_DRAWS_TOGETHER, 8 * self._most_rows * self.flows)
        rows_at_once = min(max(together // max(draws, self.flows), 1), self._most_rows)
        for first in range(0, len(values), rows_at_once):
            rows = slice(first, first + rows_at_once)
            walk, asked = self._walk(parameters, values[rows], observed[rows], wanted[rows])
            places = walk.places
            for done in range(0, draws if len(places) else 0, _CHUNK):
                count = min(_CHUNK, draws - done)
                found = sample(walk, asked[places], count, rngs[rows], check)
                if structure.draws_boxed:
                    found *= self._share_units[places]
                drawn[structure.slot[places], rows, done : done + count] = found
        return drawn.transpose(1, 2, 0)

    def log_prob(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array
    ) -> Array:
        total = np.zeros(len(values))
        if len(values) > 1 and _one_question(values, observed, wanted):
            # Such rows are the draws of one row, and share its encoding.
            walk, asked = self._walk(parameters, values[:1], observed[:1], wanted[:1])
            for first in range(0, len(values), _CHUNK):
                rows = slice(first, first + _CHUNK)
                total[rows] = self._log_probs(walk, asked, values[None, rows])[0]
            return total
        for first in range(0, len(values), self._most_rows):
            rows = slice(first, first + self._most_rows)
            walk, asked = self._walk(parameters, values[rows], observed[rows], wanted[rows])
            total[rows] = self._log_probs(walk, asked, values[rows, None])[:, 0]
        return total

    def _log_probs(self, walk: Walk, asked: Array, values: Array) -> Array:
        """(rows, draws) from (rows, draws, slots)."""
        boxed, (rows, draws, _) = self.structure.boxed[walk.places], values.shape
        given = np.moveaxis(values[..., self.structure.slot[walk.places]], 2, 0).astype(float)
        plain = box.from_probits(given.reshape(len(given), rows * draws), boxed).reshape(
            given.shape
        )
        each = log_densities(walk, np.tile(plain, (1, self.flows, 1)))
        mixed = np.logaddexp.reduce(each.reshape(self.flows, rows, draws)) - math.log(self.flows)
        slopes = np.where(asked[walk.places[boxed], :, None], box.log_slope(given[boxed]), 0)
        return mixed + slopes.sum(0)

    def _places(self, values: Array) -> Array:
        """(places, rows) in float64, from (rows, slots)."""
        structure = self.structure
        return box.from_probits(np.asarray(values, float).T[structure.slot], structure.boxed)

    def _walk(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array
    ) -> tuple[Walk, Array]:
        order = self.structure.slot
        observed = observed.T[order]
        asked = wanted.T[order] & ~observed & self.structure.drawable[:, None]
        places = self._places(values).clip(-1e30, 1e30).astype(self.backend.dtype)
        return Walk(self.encoder, self._rooms, parameters, (places, observed, asked)), asked


def _one_question(values: Array, observed: Array, wanted: Array) -> bool:
    same_masks = all((mask == mask[:1]).all() for mask in (observed, wanted))
    return same_masks and bool(((values == values[:1]) | ~observed[:1]).all())
