"""What a walk tells a slot of its neighbours and of its group's earlier members."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from foerster_async.backends.contract import Parameters
from foerster_async.backends.flow.decoder import Decoder, traces_of
from foerster_async.model.supports import Array


@dataclass
class Surroundings:
    decoder: Decoder
    parameters: Parameters
    wanted: Array
    lines: Array
    """For each column, its line in `traces`. Only those that are read have one of their own."""
    traces: Array
    """(lines, TRACES, rows, draws). The first line stays zero, and the last is never read."""
    sums: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    member: tuple[int, int] | None = None

    @classmethod
    def of(
        cls,
        decoder: Decoder,
        parameters: Parameters,
        places: Array,
        wanted: Array,
        x: Array,
        seen: Array,
        draws: int,
    ) -> Self | None:
        """None if these places have no surroundings."""
        near = decoder.structure.neighbours[places]
        if not near.size or near.max() < 0:
            return None
        read = np.unique(near[near >= 0])
        lines = np.full(len(x) + 1, -1)
        lines[read], lines[-1] = np.arange(1, len(read) + 1), 0
        known = traces_of(seen[read], x[read], np.zeros_like(x[read]))
        traces = np.pad(known, ((1, 1), (0, 0), (0, 0)))[..., None].repeat(draws, 3)
        return cls(decoder, parameters, wanted, lines, traces)

    def note(self, first: int, rows: Array | slice, traces: Array) -> None:
        """The traces of a place just drawn, whose columns begin at `first`."""
        for column, own in enumerate(traces, first):
            self.traces[self.lines[column]][:, rows] = own

    def terms(self, place: int, rows: Array | slice) -> list[Array]:
        """To be added to the decoder's inputs. Ask for each place in turn."""
        decoder, structure, terms = self.decoder, self.decoder.structure, []
        if place >= structure.plain:
            previous, self.member = self.member, structure.member_at(place)
            if previous is not None and previous != self.member:
                self._pass_on(*previous)
        if (columns := structure.neighbours[place]).max() >= 0:
            terms.append(decoder.nearby(self.parameters, self._read(columns, rows)))
        for group, (total, count) in self.sums.items():
            own = (_flat(part[:, rows]) for part in (total, count))
            terms.append(decoder.members(self.parameters, group, *own))
        return [term.reshape(len(term), -1, self.traces.shape[-1]) for term in terms]

    def _read(self, columns: Array, rows: Array | slice) -> Array:
        if isinstance(rows, slice):
            return _flat(self.traces[self.lines[columns]])
        return _flat(self.traces[self.lines[columns, None], :, rows].swapaxes(1, 2))

    def _pass_on(self, index: int, member: int) -> None:
        """Add a finished member to its group's sum, in the rows that drew any of it."""
        group, shape = self.decoder.structure.groups[index], self.traces.shape[2:]
        traces = self._read(group.columns[member], slice(None))
        features = self.decoder.member(self.parameters, index, traces).reshape(-1, *shape)
        drawn = np.zeros((1, *shape), features.dtype)
        drawn[0, self.wanted[group.places[member]].any(0)] = 1
        total, count = self.sums.get(index, (0, 0))
        self.sums[index] = (total + features * drawn, count + drawn)


def _flat(array: Array) -> Array:
    """With rows and draws as one axis, which an ensemble's flows share out."""
    return array.reshape(*array.shape[:-2], -1)
