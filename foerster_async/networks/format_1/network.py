"""The older flow under the contract of all backends. Each step runs the whole decoder again."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from foerster_async.data.layout import FARTHEST, FREE, TARGET, Layout
from foerster_async.model.supports import Array
from foerster_async.networks.arrays import Tensor, log_sum_exp, namespace
from foerster_async.networks.contract import (
    FIXED,
    Hyperparameters,
    MaskedRows,
    Network,
    Parameters,
    Shapes,
)
from foerster_async.networks.flow.levels import levels_of
from foerster_async.networks.flow.network import wanted_in_training
from foerster_async.networks.flow.sampler import noise_of
from foerster_async.networks.flow.sizes import default_hyperparameters
from foerster_async.networks.format_1 import FormatOneFlow
from foerster_async.networks.format_1.decoder import Decoded, Decoder
from foerster_async.networks.format_1.encoder import Encoder
from foerster_async.networks.format_1.structure import Structure

if TYPE_CHECKING:
    import jax

_CHUNK_VALUES, _MOST_DRAWS = 2**20, 1024


class FormatOneNetwork(Network):
    def __init__(self, backend: FormatOneFlow, layout: Layout) -> None:
        assert backend.width and backend.depth and backend.decoder_width and backend.components
        self.backend, self.layout, self._ensemble = backend, layout, backend.members or 1
        self._size = backend.width, backend.depth, self._ensemble
        self._structure = structure = Structure(layout)
        self._encoder = Encoder(structure, backend.width, backend.depth)
        self._decoder = Decoder(structure, backend.width, backend.decoder_width, backend.components)

    def hyperparameters(self, rows: int | None) -> Hyperparameters:
        return default_hyperparameters(self.layout, levels_of(self.layout), rows, *self._size)

    def shapes(self) -> Shapes:
        """The trained parameters of an ensemble are stacked."""
        return {
            name: shape
            if name.startswith(FIXED) or self._ensemble == 1
            else (self._ensemble, *shape)
            for name, shape in (self._encoder.shapes() | self._decoder.shapes()).items()
        }

    def initialize(self, rng: np.random.Generator, values: Array) -> Parameters:
        raise NotImplementedError("`sized` gives the settings of a new network")

    def _each_network(self, parameters: Parameters) -> Iterator[Parameters]:
        """The parameters of each network of the ensemble."""
        for member in range(self._ensemble):
            alone = self._ensemble == 1
            yield {
                n: p if alone or n.startswith(FIXED) else p[member] for n, p in parameters.items()
            }

    def _columns(self, values: Tensor, there: Tensor) -> tuple[Tensor, Tensor]:
        """Values and flags as (columns, rows), from (rows, slots)."""
        structure, xp = self._structure, namespace(values)
        flags = there.T[structure.slot][structure.column_place].astype(self.backend.dtype)
        x = structure.columns(xp.where(there, values, 0).T[structure.slot]) * flags
        return x.astype(self.backend.dtype), flags

    def _log_densities(self, decoded: Decoded, values: Tensor, asked: Tensor) -> Tensor:
        xp, structure = namespace(values), self._structure
        value = values.T[structure.slot][asked][None]
        standard = ((value - decoded.centre) / decoded.scale).clip(-1e15, 1e15)
        logs = decoded.head.log_density(standard, decoded.bounds) - xp.log(decoded.scale)
        if not structure.classes[structure.drawable].any():
            return logs[0]
        classes = xp.asarray(structure.classes)[asked, None]
        return xp.where(classes > 0, decoded.head.log_mass(value, classes), logs)[0]

    def batches(self, mix: Sequence[MaskedRows], rng: np.random.Generator) -> tuple[Array, ...]:
        return mix[0].values, mix[0].observed, wanted_in_training(mix[0], rng)

    def loss(self, parameters: Parameters, batch: Sequence[Tensor], key: "jax.Array") -> Tensor:
        import jax

        from foerster_async.networks.flow.loss import ensemble_loss

        xp, (values, observed, wanted), structure = namespace(batch[0]), batch, self._structure
        targets, free = structure.trained(TARGET), structure.trained(FREE)
        asked = xp.concatenate(
            [
                jax.random.permutation(key, places)[:most]
                for places, most in ((targets, 12), (free, 1 if len(targets) else 8))
            ]
        )
        seen, drawn, losses = self._columns(values, observed), self._columns(values, wanted), []
        for own in self._each_network(parameters):
            decoded = self._decoder(own, self._encoder(own, *seen), asked, seen, drawn)
            logs = self._log_densities(decoded, values, asked)
            losses.append(-xp.where(wanted.T[structure.slot][asked], logs, 0).sum(0))
        return ensemble_loss(xp.stack(losses))

    @np.errstate(all="ignore")
    def log_prob(
        self, parameters: Parameters, values: Array, observed: Array, wanted: Array
    ) -> Array:
        structure, values = self._structure, np.asarray(values, float)
        wanted = wanted & ~observed & self.layout.drawable
        logs = np.zeros((self._ensemble, len(values)))
        size = max(_CHUNK_VALUES // (16 * len(structure.column_place)), 1)
        for rows in (slice(first, first + size) for first in range(0, len(values), size)):
            seen, drawn = (self._columns(values[rows], mask[rows]) for mask in (observed, wanted))
            by_place = wanted[rows].T[structure.slot]
            places = np.flatnonzero(by_place.any(1))
            for total, own in zip(logs, self._each_network(parameters), strict=True):
                encoded = self._encoder(own, *seen)
                for asked in (places[first : first + 16] for first in range(0, len(places), 16)):
                    decoded = self._decoder(own, encoded, asked, seen, drawn)
                    each = self._log_densities(decoded, values[rows], asked)
                    total[rows] += np.where(by_place[asked], each, 0).sum(0)
        return np.asarray(log_sum_exp(logs, 0)) - math.log(self._ensemble)

    @np.errstate(all="ignore")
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
        structure, ensemble, dtype = (self._structure, self._ensemble, np.dtype(self.backend.dtype))
        found = np.zeros((len(values), draws, self.layout.slots), dtype)
        asked = (wanted & ~observed & self.layout.drawable)[:, structure.slot]
        bounded = bool((structure.uniform & structure.drawable).any())
        for row in np.flatnonzero(asked.any(1)).tolist():
            places, rng = np.flatnonzero(asked[row]), rngs[row]
            seen = self._columns(values[row : row + 1], observed[row : row + 1])
            for first in range(0, draws, _MOST_DRAWS):
                count = min(_MOST_DRAWS, draws - first)
                each = math.ceil(count / ensemble)
                noise = noise_of([len(places)], [rng], ensemble, each, bounded, dtype)
                parts = [
                    self._draw(own, seen, places, noise[:, member], check)
                    for member, own in enumerate(self._each_network(parameters))
                ]
                order = rng.permutation(ensemble * each)[:count] if ensemble > 1 else slice(None)
                found[row][first : first + count, structure.slot[places]] = np.hstack(parts).T[
                    order
                ]
        return found

    def _draw(
        self,
        parameters: Parameters,
        seen: tuple[Tensor, Tensor],
        places: Array,
        noise: Array,
        check: Callable[[], None],
    ) -> Array:
        """(places, draws) for one row."""
        structure, encoded = self._structure, self._encoder(parameters, *seen)
        x, flags = np.zeros(
            (2, structure.first_column[places[-1] + 1], noise.shape[2]), noise.dtype
        )
        found = np.zeros((len(places), noise.shape[2]), x.dtype)
        for turn, (value, place) in enumerate(zip(found, places, strict=True)):
            check()
            first, last = structure.first_column[place : place + 2]
            head, bounds, centre, scale = self._decoder(
                parameters, encoded, place[None], seen, (x[:first], flags[:first])
            )
            own = noise[:, None, None, turn]
            if classes := structure.classes[place]:
                value[:] = head.draw_label(own, classes)[0, 0]
                x[first:last] = value == np.arange(classes)[:, None]
            else:
                standard = head.draw(own, bounds if structure.uniform[place] else None)
                value[:] = x[first] = (centre + scale * standard)[0, 0].clip(-FARTHEST, FARTHEST)
            flags[first:last] = 1
        return found
