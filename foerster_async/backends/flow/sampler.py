"""Draws and densities, by one walk over the wanted slots, in NumPy.

The decoder is so small that NumPy takes under a microsecond for a value. No mask, draw count or
batch size ever costs a compilation or any padding, unwanted slots cost nothing, and nothing here
imports JAX. Draws and densities share the walk, and so cannot disagree.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from foerster_async.backends.contract import Parameters
from foerster_async.backends.flow import box
from foerster_async.backends.flow.arrays import product
from foerster_async.backends.flow.decoder import Decoder, tame, traces_of
from foerster_async.backends.flow.encoder import Encoder
from foerster_async.backends.flow.law import Law, Walls
from foerster_async.backends.flow.structure import FARTHEST
from foerster_async.model.supports import Array


class Step(NamedTuple):
    """One place's law: of (value - centre) / scale, or of its label, for `rows` and all draws."""

    place: int
    rows: Array | slice
    law: Law
    centre: Array
    scale: Array
    walls: Walls


class Walk:
    """The state of some rows' draws. Iterate over the steps, and `settle` each before the next."""

    def __init__(
        self,
        parts: tuple[Encoder, Decoder],
        parameters: Parameters,
        values: Array,
        observed: Array,
        wanted: Array,
    ) -> None:
        """The arrays are (places, rows)."""
        encoder, self._decoder = parts
        self._structure = structure = encoder.structure
        self._parameters, self._wanted = parameters, wanted
        self._seen = observed[structure.column_place].astype(values.dtype)
        self._x = structure.columns(np.where(observed, values, 0)) * self._seen
        self._encoded = encoder(parameters, self._x, self._seen)
        self.places = np.flatnonzero(wanted.any(1)).tolist()
        self._reads_drawn = bool((structure.neighbours[self.places] >= 0).any())

    def steps(self, draws: int, check: Callable[[], None]) -> Iterator[Step]:
        """Starts afresh, so that one encoding serves many chunks of draws."""
        structure, decoder, parameters = self._structure, self._decoder, self._parameters
        self._shape = (self._x.shape[1], draws)
        self._history: Array | None = None
        coupled = min(decoder.coupled, structure.first_column[max(self.places, default=0)])
        self._residuals = np.zeros((self._x.shape[1], coupled, draws), self._x.dtype)
        if self._reads_drawn:
            traces = traces_of(self._seen, self._x, np.zeros_like(self._x))
            self._traces = np.repeat(traces[..., None], draws, 3)
        self._members: dict[int, tuple[Array, Array]] = {}
        member = None
        for place in self.places:
            check()
            if place >= structure.plain:
                previous, member = member, structure.member_at(place)
                if previous not in (None, member):
                    self._pass_on(*previous)
            wanting = self._wanted[place]
            rows = slice(None) if wanting.all() else np.flatnonzero(wanting)
            column, kind = structure.first_column[place], structure.kind[place : place + 1]
            summary = self._encoded.summary[:, rows]
            centre = log_scale = np.zeros_like(summary[0])
            if column < len(self._encoded.centre):
                centre = self._encoded.centre[column, rows]
                log_scale = self._encoded.log_scale[column, rows]
            inputs = decoder.prompt(parameters, summary, kind, centre[None])[:, 0, :, None]
            for term in self._terms(place, rows):
                inputs = inputs + term
            centre, scale = centre[:, None], np.exp(log_scale)[:, None]
            if self._history is not None and column < decoder.coupled:
                slopes = parameters["coupling"][column, :column]
                centre = centre + scale * (slopes @ self._residuals[rows, :column])
            walls = None
            if structure.boxed[place]:
                walls = [(edge - centre) / scale for edge in (-box.EDGE, box.EDGE)]
            yield Step(place, rows, decoder.law(parameters, inputs, kind), centre, scale, walls)

    def settle(self, step: Step, value: Array) -> None:
        """Take `value`, (the step's rows, draws), as the outcome of a step."""
        structure, place, rows = self._structure, step.place, step.rows
        if place == self.places[-1]:
            return
        column, end = structure.first_column[place : place + 2]
        x = value.clip(-FARTHEST, FARTHEST)[None]
        if structure.classes[place]:
            x = (value == structure.column_label[column:end, None, None]).astype(x.dtype)
        residual = np.zeros_like(x)
        if column < len(self._encoded.centre) and not structure.classes[place]:
            centre, log_scale = (part[column, rows, None] for part in self._encoded[1:])
            residual = tame((x - centre) * np.exp(-log_scale))
        traces = traces_of(np.ones_like(x), x, residual)
        if self._reads_drawn:
            self._traces[column:end, :, rows] = traces
        if column < self._decoder.coupled:
            self._residuals[rows, column] = residual[0]
        if place < structure.plain:
            table = self._parameters["traces"][column:end]
            term = product(table.reshape(-1, table.shape[-1]), traces.reshape(-1, *value.shape))
            if self._history is None and isinstance(rows, slice):
                self._history = term
                return
            if self._history is None:
                self._history = np.zeros((len(term), *self._shape), term.dtype)
            self._history[:, rows] += term

    def _terms(self, place: int, rows: Array | slice) -> Iterator[Array]:
        if self._history is not None:
            yield self._history[:, rows]
        columns = self._structure.neighbours[place]
        if (columns >= 0).any():
            traces = self._traces[columns][:, :, rows]
            traces[columns < 0] = 0
            yield self._decoder.nearby(self._parameters, traces)
        for group, (total, count) in self._members.items():
            yield self._decoder.members(self._parameters, group, total[:, rows], count[rows])

    def _pass_on(self, index: int, member: int) -> None:
        """Add a finished member to its group's sum, in the rows that drew any of it."""
        group = self._structure.groups[index]
        features = self._decoder.member(
            self._parameters, index, self._traces[group.columns[member]]
        )
        drawn = self._wanted[group.places[member]].any(0)[:, None].astype(features.dtype)
        total, count = self._members.get(index, (0, 0))
        self._members[index] = (total + features * drawn, count + drawn)
