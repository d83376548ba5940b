"""Draws and densities, by one walk over the wanted slots, in NumPy.

The decoder is so small that NumPy takes a tenth of a microsecond for a value, which XLA does not
beat. No mask, draw count or batch size ever costs a compilation or any padding, unwanted slots cost
nothing, and nothing here imports JAX. Draws and densities share the walk.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.contract import Parameters
from foerster_async.networks.flow import box
from foerster_async.networks.flow.arrays import product
from foerster_async.networks.flow.decoder import TRACES, tame, traces_of
from foerster_async.networks.flow.encoder import Encoder
from foerster_async.networks.flow.law import Walls
from foerster_async.networks.flow.room import Folded, Room, Rooms
from foerster_async.networks.flow.surroundings import EVERY_ROW, Rows, Surroundings

_PROMPTS_AT_ONCE = 4096


class Step(NamedTuple):
    """One place, for `rows` and all draws.

    The room holds its law: of its label, or of (value - centre) / scale - shift.
    """

    turn: int
    """The place's position among those that the walk visits."""
    place: int
    rows: Rows
    room: Room
    centre: Array
    scale: Array
    shift: Array | None
    walls: Walls


class Walk:
    """The state of some rows' draws. Iterate over the steps, and settle each before the next.

    The rows of all that it gives are those of the question, once for each flow of the ensemble.
    """

    def __init__(
        self,
        encoder: Encoder,
        rooms: Rooms,
        parameters: Parameters,
        question: tuple[Array, ...],
    ) -> None:
        """The question is the values, what is observed and what is wanted, each (places, rows)."""
        self.structure = structure = encoder.structure
        self.flows = flows = rooms.flows
        self._rooms, self._decoder, self._parameters = rooms, rooms.decoder, parameters
        if flows > 1:
            question = tuple(
                part[:, None].repeat(flows, 1).reshape(len(part), -1) for part in question
            )
        values, observed, self._wanted = question
        self.dtype = values.dtype
        self._seen = observed[structure.column_place].astype(values.dtype)
        self._x = structure.columns(np.where(observed, values, 0)) * self._seen
        self._encoded = encoder(parameters, self._x, self._seen)
        self._folded = Folded(parameters, flows)
        self.places = np.logical_or.reduce(self._wanted, 1).nonzero()[0]
        self._columns = structure.first_column[self.places]
        coupled = self._columns[: self._columns.searchsorted(self._decoder.coupled)]
        slopes = parameters["coupling"].take(coupled, -2).take(coupled, -1)
        self._slopes = slopes.reshape(flows, len(coupled), len(coupled))

    def steps(self, draws: int, check: Callable[[], None]) -> Iterator[Step]:
        """Starts afresh, so that one encoding serves many chunks of draws."""
        rooms, flows, coupled = self._rooms, self.flows, self._slopes.shape[1]
        self._whole = whole = rooms.borrow((self._x.shape[1], draws))
        self._history: Array | None = None
        self._residuals = np.zeros((coupled, *whole.shape), self.dtype)
        residuals = self._residuals.reshape(coupled, flows, whole.size // flows).swapaxes(0, 1)
        self._surroundings = None
        if self.structure.has_neighbours[self.places].any():
            question = self._wanted, self._x, self._seen
            self._surroundings = Surroundings(self._decoder, self._parameters, *question, draws)
        rows: Rows
        for turn, (place, everyone, boxed, prompt, bias, centre, scale, walls) in enumerate(
            self._plan()
        ):
            check()
            rows, room, shift = EVERY_ROW, whole, None
            if 0 < turn < coupled:
                shift = self._slopes[:, turn : turn + 1, :turn] @ residuals[:, :turn]
                shift = shift.reshape(whole.shape)
            if boxed and shift is not None:
                walls = walls - shift
            if not everyone:
                rows = self._wanted[place].nonzero()[0]
                room = rooms.borrow((len(rows), draws))
                prompt, centre, scale, walls = (
                    prompt[:, rows],
                    centre[rows],
                    scale[rows],
                    walls[:, rows],
                )
                shift = None if shift is None else shift[rows]
            self._decode(room, place, rows, prompt, bias)
            yield Step(turn, place, rows, room, centre, scale, shift, walls if boxed else None)
            if not everyone:
                rooms.take_back(room)
        rooms.take_back(whole)

    def _decode(self, room: Room, place: int, rows: Rows, prompt: Array, bias: Array) -> None:
        terms: list[Array] = []
        if self._surroundings is not None:
            constant, terms = self._surroundings.terms(place, rows)
            prompt = prompt + constant
        if self._history is not None:
            terms.append(self._history if rows is EVERY_ROW else self._history[:, rows])
        if terms:
            np.add(prompt, terms.pop(), room.inputs)
            for term in terms:
                room.inputs += term
            room.decode(self._folded, bias)
        else:  # all draws of a row have one law
            narrow = self._rooms.borrow((room.shape[0], 1))
            narrow.inputs[:] = prompt
            narrow.decode(self._folded, bias)
            room.outputs[:] = narrow.outputs
            self._rooms.take_back(narrow)

    def settle(self, step: Step, standard: Array) -> None:
        """Take the `value` in the step's room as the outcome. `standard` is it in its frame."""
        turn, place, rows, room = step[:4]
        if turn == len(self.places) - 1:
            return
        column = self._columns.item(turn)
        room.residual[...] = tame(standard) if column < len(self._encoded.centre) else 0
        if turn < len(self._residuals):
            self._residuals[turn, rows] = room.residual
        if self._surroundings is not None:
            self._surroundings.note(column, rows, room.traces[None])
        if place < self.structure.plain and self._folded.heeds_traces:
            self._remember(rows, room.term(self._table(column, 1)))

    def settle_label(self, step: Step, code: Array) -> None:
        if step.turn == len(self.places) - 1:
            return
        column, end = self.structure.first_column[step.place : step.place + 2].tolist()
        x = (code == self.structure.column_label[column:end, None, None]).astype(self.dtype)
        traces = traces_of(np.ones_like(x), x, np.zeros_like(x))
        if self._surroundings is not None:
            self._surroundings.note(column, step.rows, traces)
        if step.place < self.structure.plain:
            term = product(
                self._table(column, end - column)[:, 0].mT, traces.reshape(-1, code.size)
            )
            self._remember(step.rows, term.reshape(-1, *code.shape))

    def _table(self, column: int, count: int) -> Array:
        line = self.structure.line.item(column)
        table = self._folded.traces[..., TRACES * line : TRACES * (line + count)]
        return (
            table
            if column < self.structure.untied_end
            else table * self.structure.line_share.item(column)
        )

    def _remember(self, rows: Rows, term: Array) -> None:
        if self._history is None:
            self._history = self._whole.history
            if rows is not EVERY_ROW:
                self._history.fill(0)
            self._history[:, rows] = term
        elif rows is EVERY_ROW:
            self._history += term
        else:
            self._history[:, rows] += term

    def _plan(self) -> Iterator[tuple[int, bool, bool, Array, Array, Array, Array, Array]]:
        """What each step needs that no draw affects, worked out for many steps at once."""
        structure, decoder, (summary, *frame) = self.structure, self._decoder, self._encoded
        size = max(_PROMPTS_AT_ONCE // summary.shape[1], 1)
        for first in range(0, len(self.places), size):
            places, columns = (a[first : first + size] for a in (self.places, self._columns))
            framed = columns[: columns.searchsorted(len(frame[0]))]
            centre, log_scale = np.zeros((2, len(places), summary.shape[1]), summary.dtype)
            centre[: len(framed)], log_scale[: len(framed)] = frame[0][framed], frame[1][framed]
            kinds = structure.kind[places]
            prompts = decoder.prompt(self._parameters, summary, kinds, centre).swapaxes(0, 1)
            centre, scale = centre[..., None], np.exp(log_scale)[..., None]
            yield from zip(
                places.tolist(),
                np.logical_and.reduce(self._wanted[places], 1).tolist(),
                structure.boxed[places].tolist(),
                prompts[..., None],
                decoder.head_bias(self._parameters, kinds).swapaxes(0, -2),
                centre,
                scale,
                (box.WALLS.astype(centre.dtype) - centre[:, None]) / scale[:, None],
                strict=True,
            )
