"""Draws and densities, by one walk over the wanted slots, in NumPy.

The decoder is so small that NumPy runs it as fast as compiled code would. So no mask, draw count or
batch size ever costs a compilation or any padding, unwanted slots cost nothing, and a saved model
answers without importing JAX. Draws and densities share the walk, and so cannot disagree.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from foerster_async.backends.contract import Parameters
from foerster_async.backends.flow.arrays import product
from foerster_async.backends.flow.decoder import Decoder, Law, tame
from foerster_async.backends.flow.encoder import Encoder
from foerster_async.backends.flow.structure import FARTHEST
from foerster_async.model.supports import Array


class Step(NamedTuple):
    """One place's law: of (value - centre) / scale, or of its label, for `rows` and all draws."""

    place: int
    rows: Array | slice
    law: Law
    centre: Array
    scale: Array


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

    def steps(self, draws: int, check: Callable[[], None]) -> Iterator[Step]:
        """Starts afresh, so that one encoding serves many chunks of draws."""
        structure, decoder, parameters = self._structure, self._decoder, self._parameters
        self._shape = (self._x.shape[1], draws)
        self._history: Array | None = None
        self._residuals: dict[int, Array] = {}
        if structure.neighbours.size:
            self._values = np.repeat(self._x[..., None], draws, 2)
            self._known = self._seen.copy()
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
            if place < structure.plain:
                centre = self._encoded.centre[column, rows]
                log_scale = self._encoded.log_scale[column, rows]
            inputs = decoder.prompt(parameters, summary, kind, centre[None])[:, 0, :, None]
            for term in self._terms(place, rows):
                inputs = inputs + term
            centre, scale = centre[:, None], np.exp(log_scale)[:, None]
            if self._residuals and column < decoder.coupled:
                weights = parameters["coupling"][column]
                centre = centre + scale * sum(
                    weights[earlier] * residual[rows]
                    for earlier, residual in self._residuals.items()
                )
            yield Step(place, rows, decoder.law(parameters, inputs, kind), centre, scale)

    def settle(self, step: Step, value: Array) -> None:
        """Take `value`, (the step's rows, draws), as the outcome of a step."""
        structure, place, rows = self._structure, step.place, step.rows
        if place == self.places[-1]:
            return
        columns = slice(*structure.first_column[place : place + 2])
        x = value.clip(-FARTHEST, FARTHEST)[None]
        if structure.classes[place]:
            x = (value == structure.column_label[columns, None, None]).astype(self._x.dtype)
        if structure.neighbours.size:
            self._values[columns, rows], self._known[columns, rows] = x, 1
        if place >= structure.plain:
            return
        centre, log_scale = (part[columns, rows, None] for part in self._encoded[1:])
        residual = x if structure.classes[place] else tame((x - centre) * np.exp(-log_scale))
        traces = self._decoder.traces(x, residual)
        table = self._parameters["traces"][columns]
        term = product(table.reshape(-1, table.shape[-1]), traces.reshape(-1, *value.shape))
        if self._history is None and isinstance(rows, slice):
            self._history = term
        else:
            if self._history is None:
                self._history = np.zeros((len(term), *self._shape), term.dtype)
            self._history[:, rows] += term
        for column, part in zip(
            range(columns.start, self._decoder.coupled), residual, strict=False
        ):
            self._residuals[column] = np.zeros(self._shape, part.dtype)
            self._residuals[column][rows] = part

    def _terms(self, place: int, rows: Array | slice) -> Iterator[Array]:
        if self._history is not None:
            yield self._history[:, rows]
        columns = self._structure.neighbours[place]
        if (columns >= 0).any():
            known = (self._known[columns] * (columns >= 0)[:, None])[:, rows, None]
            x = self._values[columns][:, rows] * known
            yield self._decoder.nearby(self._parameters, x, np.broadcast_to(known, x.shape))
        for group, (total, count) in self._members.items():
            yield self._decoder.members(self._parameters, group, total[:, rows], count[rows])

    def _pass_on(self, index: int, member: int) -> None:
        """Add a finished member to its group's sum, in the rows that drew any of it."""
        group = self._structure.groups[index]
        x = self._values[group.columns[member]]
        known = np.broadcast_to(self._known[group.columns[member], :, None], x.shape)
        drawn = self._wanted[group.places[member]].any(0)[:, None].astype(x.dtype)
        total, count = self._members.get(index, (0, 0))
        features = self._decoder.member(self._parameters, index, x, known)
        self._members[index] = (total + features * drawn, count + drawn)
