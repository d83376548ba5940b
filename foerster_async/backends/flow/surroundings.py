"""What a walk tells a slot of its neighbours and of its group's earlier members."""

import numpy as np

from foerster_async.backends.contract import Parameters
from foerster_async.backends.flow.arrays import product
from foerster_async.backends.flow.decoder import TRACES, Decoder, traces_of
from foerster_async.model.supports import Array

Rows = Array | slice
EVERY_ROW = slice(None)


class Surroundings:
    """What was observed is the same for all of a row's draws, and so is read once."""

    def __init__(
        self,
        decoder: Decoder,
        parameters: Parameters,
        wanted: Array,
        x: Array,
        seen: Array,
        draws: int,
    ) -> None:
        self._decoder, self._parameters, self._wanted = decoder, parameters, wanted
        self._shape = x.shape[1], draws
        self._observed = np.zeros((len(x) + 1, TRACES, x.shape[1]), x.dtype)  # -1 is no column
        self._observed[:-1] = traces_of(seen, x, np.zeros_like(x))
        self._drawn: dict[int, Array] = {}
        self._sums: dict[int, tuple[Array, Array]] = {}
        self._member: tuple[int, int] | None = None

    def note(self, first: int, rows: Rows, traces: Array) -> None:
        """The traces of a place just drawn, whose columns begin at `first`."""
        for column, own in enumerate(traces, first):
            self._drawn[column] = np.zeros((TRACES, *self._shape), own.dtype)
            self._drawn[column][:, rows] = own

    def prompt(self, place: int, rows: Rows) -> Array:
        """(features, rows, 1): the term for the observed neighbours."""
        traces = self._observed[self._decoder.structure.neighbours[place]][..., rows]
        return self._decoder.nearby(self._parameters, traces)[..., None]

    def terms(self, place: int, rows: Rows) -> list[Array]:
        """For what has been drawn, each (features, rows, draws). Ask for each place in turn."""
        decoder, structure, terms = self._decoder, self._decoder.structure, []
        if place >= structure.plain:
            previous, self._member = self._member, structure.member_at(place)
            if previous is not None and previous != self._member:
                self._pass_on(*previous)
        columns = structure.neighbours[place].tolist()
        if drawn := [at for at, column in enumerate(columns) if column in self._drawn]:
            lines = [TRACES * at + trace for at in drawn for trace in range(TRACES)]
            traces = np.concatenate([self._drawn[columns[at]][:, rows] for at in drawn])
            terms.append(product(self._parameters["neighbours/w"].take(lines, -2), _flat(traces)))
        for group, (total, count) in self._sums.items():
            own = (_flat(part[:, rows]) for part in (total, count))
            terms.append(decoder.members(self._parameters, group, *own))
        return [term.reshape(len(term), -1, self._shape[1]) for term in terms]

    def _pass_on(self, index: int, member: int) -> None:
        """Add a finished member to its group's sum, in the rows that drew any of it."""
        group = self._decoder.structure.groups[index]
        traces = self._observed[group.columns[member], ..., None].repeat(self._shape[1], 3)
        for own, column in zip(traces, group.columns[member].tolist(), strict=True):
            own += self._drawn.pop(column, 0)
        features = self._decoder.member(self._parameters, index, _flat(traces))
        drew = np.zeros((1, *self._shape), features.dtype)
        drew[0, self._wanted[group.places[member]].any(0)] = 1
        total, count = self._sums.get(index, (0, 0))
        self._sums[index] = (total + features.reshape(-1, *self._shape) * drew, count + drew)


def _flat(array: Array) -> Array:
    """With rows and draws as one axis, which an ensemble's flows share out."""
    return array.reshape(*array.shape[:-2], -1)
