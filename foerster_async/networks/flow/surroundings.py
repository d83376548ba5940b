"""What a walk tells a slot of its neighbours and of its group's earlier members."""

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.networks.contract import Parameters
from foerster_async.networks.flow.arrays import product
from foerster_async.networks.flow.decoder import TRACES, Decoder, traces_of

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
        self._counts: dict[int, Array] = {}
        self._means: dict[int, Array] = {}
        self._heeds_members = [
            any(parameters[f"member{index}/of/{part}"].any() for part in "wb")
            for index in range(len(decoder.structure.groups))
        ]
        """Training zeroes those weights where the members are independent."""
        self._member: tuple[int, int] | None = None

    def note(self, first: int, rows: Rows, traces: Array) -> None:
        """The traces of a place just drawn, whose columns begin at `first`."""
        for column, own in enumerate(traces, first):
            self._drawn[column] = np.zeros((TRACES, *self._shape), own.dtype)
            self._drawn[column][:, rows] = own

    def terms(self, place: int, rows: Rows) -> tuple[Array, list[Array]]:
        """What is the same for all of a row's draws, and the rest. Ask for each place in turn.

        They are (features, rows, 1) and (features, rows, draws).
        """
        decoder, structure, parameters = self._decoder, self._decoder.structure, self._parameters
        if place >= structure.plain:
            previous, self._member = self._member, structure.member_at(place)
            if previous is not None and previous != self._member:
                self._pass_on(*previous)
        columns, terms = structure.neighbours[place].tolist(), []
        constant = decoder.nearby(parameters, self._observed[columns][..., rows])
        if drawn := [at for at, column in enumerate(columns) if column in self._drawn]:
            lines = [TRACES * at + trace for at in drawn for trace in range(TRACES)]
            traces = np.concatenate([self._drawn[columns[at]][:, rows] for at in drawn])
            terms.append(product(parameters["neighbours/w"].take(lines, -2), _flat(traces)))
        for group, count in self._counts.items():
            weights = parameters[f"members{group}/w"]
            constant += product(weights[..., -1:, :], decoder.group_size(group, count[None, rows]))
            if group in self._means:
                terms.append(product(weights[..., :-1, :], _flat(self._means[group][:, rows])))
        return constant[..., None], [term.reshape(len(term), -1, self._shape[1]) for term in terms]

    def _pass_on(self, index: int, member: int) -> None:
        """Add a finished member to its group's mean, in the rows that drew any of it."""
        group = self._decoder.structure.groups[index]
        drawn = [self._drawn.pop(column, 0) for column in group.columns[member].tolist()]
        drew = self._wanted[group.places[member]].any(0).astype(self._observed.dtype)
        self._counts[index] = count = self._counts.get(index, 0) + drew
        if not self._heeds_members[index]:
            return
        traces = self._observed[group.columns[member], ..., None].repeat(self._shape[1], 3)
        for own, more in zip(traces, drawn, strict=True):
            own += more
        features = self._decoder.member(self._parameters, index, _flat(traces))
        mean = self._means.get(index, 0)
        change = features.reshape(-1, *self._shape) - mean
        change *= (drew / np.maximum(count, 1))[:, None]
        self._means[index] = mean + change


def _flat(array: Array) -> Array:
    """With rows and draws as one axis, which an ensemble's flows share out."""
    return array.reshape(*array.shape[:-2], -1)
