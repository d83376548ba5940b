"""The autoregressive sampler, in NumPy. It gives draws, or the density of given values.

It visits the levels from the root down, and a member's slots one after another. The members of a
plate are drawn together where they are independent, and otherwise in turn. Arrays are (ensemble,
features, members of each parent, parents, draws). The last axis has length one until something has
been drawn, so the first step costs the same for any number of draws.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from foerster_async.data.layout import FARTHEST
from foerster_async.model.supports import Array
from foerster_async.networks.arrays import clipped, join
from foerster_async.networks.contract import Parameters
from foerster_async.networks.flow.batches import Asked, AskedSlots, Batch
from foerster_async.networks.flow.decoder import (
    LARGEST_RESIDUAL,
    LEADING,
    Decoder,
    Inherited,
    bounds_of,
)
from foerster_async.networks.flow.encoder import Encoded
from foerster_async.networks.flow.levels import OneHot
from foerster_async.networks.mixture import Bounds, MixtureHead

IN_CACHE = 4096
"""A step is fastest for about so many values at once."""


class Values(Protocol):
    """Supplies the value of each wanted slot. An *entry* numbers those slots, row by row."""

    draws: int

    def number(
        self, entry: Array, head: MixtureHead, bounds: Bounds | None, centre: Array, scale: Array
    ) -> Array:
        """`head` and `bounds` are those of (value - centre) / scale."""

    def label(self, entry: Array, head: MixtureHead, classes: int) -> Array: ...


def noise_of(
    counts: Sequence[int],
    rngs: Sequence[np.random.Generator],
    ensemble: int,
    draws: int,
    bounded: bool,
    dtype: np.dtype,
) -> Array:
    """(kinds, ensemble, entries + 1, draws), for rows with so many wanted slots each.

    A row's noise depends on its own question alone, whatever shares the call.
    """
    noise, first = np.zeros((2 + bounded, sum(counts) + 1, ensemble, draws), dtype), 0
    for count, rng in zip(counts, rngs, strict=True):
        own, first = noise[:, first : first + count], first + count
        rng.random(dtype=dtype, out=own[0])
        rng.standard_normal(dtype=dtype, out=own[1])
        if bounded:
            rng.random(dtype=dtype, out=own[2])
    return noise.swapaxes(1, 2)


class Drawing:
    """Draws the values from `noise_of`."""

    def __init__(self, noise: Array) -> None:
        self.draws, self._noise = noise.shape[-1], noise

    def number(
        self, entry: Array, head: MixtureHead, bounds: Bounds | None, centre: Array, scale: Array
    ) -> Array:
        return centre + scale * head.draw(self._noise[:, :, entry], bounds)

    def label(self, entry: Array, head: MixtureHead, classes: int) -> Array:
        return head.draw_label(self._noise[:1, :, entry], classes)


class Scoring:
    """Takes the values from `points`, (entries, draws), and notes the log density of each."""

    def __init__(self, points: Array, ensemble: int) -> None:
        self.draws = points.shape[1]
        self._points = np.concatenate([points, np.zeros_like(points[:1])])[None]
        self.logs = np.zeros((ensemble, *self._points.shape[1:]))

    def number(
        self, entry: Array, head: MixtureHead, bounds: Bounds | None, centre: Array, scale: Array
    ) -> Array:
        value = self._points[:, entry]
        standard = ((value - centre) / scale).clip(-1e100, 1e100)
        self.logs[:, entry] = head.log_density(standard, bounds) - np.log(scale)
        return value

    def label(self, entry: Array, head: MixtureHead, classes: int) -> Array:
        self.logs[:, entry] = head.log_mass(self._points[:, entry], classes)
        return self._points[:, entry]


class Sampler:
    """For some rows that have been encoded. One encoding serves any number of runs."""

    def __init__(
        self,
        decoders: dict[int, Decoder],
        parameters: Parameters,
        batch: Batch,
        encoded: dict[int, Encoded],
        chosen: list[AskedSlots | None],
        wanted: Array,
    ) -> None:
        """`wanted` is (rows, slots)."""
        self.entries = int(np.count_nonzero(wanted))
        entry = np.full(wanted.size + 1, self.entries)
        entry[np.flatnonzero(wanted)] = np.arange(self.entries)
        self._ensemble, self.dtype = len(encoded[0].summary), encoded[0].summary.dtype
        self._levels: dict[int, _Level] = {}
        for number, own in encoded.items():
            decoder, asked, where = decoders[number], batch.asked[number], chosen[number]
            assert asked is not None and where is not None
            parent = decoder.level.parent
            parents = (own if parent is None else encoded[parent]).summary.shape[-1]
            entries = entry[where.slots[0]], entry[where.lagged[0]]
            is_parent = any(child in encoded for child in decoder.level.children)
            self._levels[number] = _Level(
                decoder, parameters, own, asked, entries, self.entries, parents, is_parent
            )

    @np.errstate(all="ignore")  # also the scope of the buffer's size
    def run(self, values: Values, check: Callable[[], None]) -> Array:
        """(ensemble, entries, draws)"""
        np.setbufsize(512)  # NumPy would copy shorter rows before it broadcasts, at twice the cost
        found = np.zeros((self._ensemble, self.entries + 1, values.draws), self.dtype)
        outer: dict[int | None, Inherited | None] = {None: None}
        for number, level in self._levels.items():
            outer[number] = level.run(values, found, outer[level.decoder.level.parent], check)
        return found[:, :-1]


class _Level:
    def __init__(
        self,
        decoder: Decoder,
        parameters: Parameters,
        encoded: Encoded,
        asked: Asked,
        entries: tuple[Array, Array],
        unwanted: int,
        parents: int,
        is_parent: bool,
    ) -> None:
        self.decoder, self.parents, self._parameters = decoder, parents, parameters
        self._length, self._is_parent = len(asked.member) // parents, is_parent

        def by_parent(x: Array) -> Array:
            length = self._length if x.shape[-1] == len(asked.member) else 1
            return x.reshape(*x.shape[:-1], length, x.shape[-1] // length, 1)

        self._entry, self._lagged = (by_parent(part)[..., 0] for part in entries[:2])
        self._unwanted, self._has_history = unwanted, decoder.has_history(parameters)
        self._slots = np.flatnonzero((entries[0] < unwanted).any(1))
        prompt = decoder.prompt(parameters, encoded, self._slots)
        self._inputs, self._slopes, self._bias = map(by_parent, prompt[:3])
        if decoder.coupling.slots:
            earlier_drawn = np.logical_and.accumulate(entries[0] < unwanted)[self._slots]
            self._coupling, *rest = decoder.coupling(
                parameters, self._slots, encoded.gaps, earlier_drawn
            )
            self._coupling_weight, self._coupling_factor = map(by_parent, rest)
        self._location, self._log_scale = by_parent(encoded.location), by_parent(encoded.log_scale)

    def run(
        self,
        values: Values,
        found: Array,
        outer: Inherited | None,
        check: Callable[[], None],
    ) -> Inherited | None:
        """Fill in `found`, and give what the plates inside inherit."""
        decoder, parameters, passed_on = self.decoder, self._parameters, []
        ensemble, sequential = len(found), decoder.level.sequential
        history = np.zeros((ensemble, decoder.inputs, 1, 1, 1), found.dtype)
        inherited = above = history[:, :0]
        if outer is not None:
            history = decoder.inherit(parameters, outer.history)[:, :, None]
            inherited, above = outer.residuals[:, :, None], outer.targets[:, :, None]
        together = 1 if sequential else max(IN_CACHE // (ensemble * self.parents * values.draws), 1)
        moments = (np.zeros((1, decoder.one_hot.size, 1, 1, 1), found.dtype),) * 3
        for first in range(0, self._length, together):
            some, own, given = slice(first, first + together), history, inherited
            if sequential:
                lagged = [self._columns(found, lag[:, some]) for lag in self._lagged]
                frame = self._location[:, :, some], self._log_scale[:, :, some]
                more, near = decoder.from_earlier_members(parameters, *frame, lagged, moments)
                own, given = history + more, join([inherited, near])
            own, residuals = self._members(some, values, found, Inherited(own, given, above), check)
            if sequential:
                x, flag = self._columns(found, self._entry[:, some])
                moments = moments[0] + flag, moments[1] + x, moments[2] + x * x
            if self._is_parent:
                entry = self._entry[:, some]
                drawn = np.where(entry[..., None] < self._unwanted, found[:, entry], np.nan)
                residuals = join([residuals, inherited])[:, :LEADING]
                passed_on.append(join([own, residuals, decoder.targets_with(drawn, above)]))
        if not self._is_parent:
            return None
        both = np.concatenate(passed_on, 2).reshape(*passed_on[0].shape[:2], -1, values.draws)
        if not len(self._slots) and (outer is None or outer.history.shape[-1] == 1):
            both = both[..., :1]
        return Inherited(*np.split(both, [decoder.inputs, decoder.inputs + decoder.passed_on], 1))

    def _columns(self, found: Array, entry: Array) -> tuple[Array, Array]:
        """The values and flags of some members, by column."""
        one_hot = self.decoder.one_hot
        flag = (entry < self._unwanted).astype(found.dtype)[None, one_hot.slot, ..., None]
        return one_hot(found[:, entry]) * flag, flag

    def _members(
        self,
        some: slice,
        values: Values,
        found: Array,
        before: Inherited,
        check: Callable[[], None],
    ) -> tuple[Array, Array]:
        """Draw the slots of some members. Give their history then, and their leading residuals."""
        decoder, parameters, entries = self.decoder, self._parameters, self._entry[:, some]
        history, shape = before.history, (*entries.shape[1:], values.draws)
        # The slopes multiply other members' residuals, and then its own.
        context = np.zeros((len(found), self._slopes.shape[1], *shape), found.dtype)
        context[:, : decoder.outside_residuals] = before.residuals
        deviations = np.zeros((len(found), decoder.coupling.slots, math.prod(shape)), found.dtype)
        wanted = entries < self._unwanted
        flags = wanted.astype(found.dtype)[:, None, None, ..., None]
        anywhere, everywhere = np.array([wanted.any((1, 2)), wanted.all((1, 2))]).tolist()
        locations, scales = self._location[:, :, some], np.exp(self._log_scale[:, :, some])
        last = -1 if self._is_parent else self._slots.item(-1)
        for turn, slot in enumerate(self._slots.tolist()):
            if not anywhere[slot]:
                continue
            check()
            inputs = self._inputs[:, :, turn, some] + history
            head = decoder.step(parameters, inputs, self._bias[:, :, turn])
            location, scale, flag = locations[:, slot], scales[:, slot], flags[slot]
            if classes := decoder.classes.item(slot):
                value = values.label(entries[slot], head, classes).astype(found.dtype)
            else:
                slopes = self._slopes[:, : decoder.outside_residuals + slot, turn, some]
                centre, spread = _weighted_sum(slopes, context[:, : slopes.shape[1]]), scale
                centre *= scale
                centre += location
                if slot < decoder.coupling.slots:
                    moved = self._coupling[turn, :slot] @ deviations[:, :slot]
                    centre += moved.reshape(centre.shape) * self._coupling_weight[turn, some]
                    spread = scale * self._coupling_factor[turn, some]
                if decoder.shrinkage:
                    one = self._slots[turn : turn + 1]
                    frame = inputs[:, :, None], before.targets, centre[:, None], spread[:, None]
                    centre, spread = (x[:, 0] for x in decoder.shrunk(parameters, one, *frame))
                bounds = bounds_of(centre, spread) if decoder.level.uniform[slot] else None
                value = values.number(entries[slot], head, bounds, centre, spread)
                value = clipped(value, FARTHEST).astype(found.dtype, copy=False)
            found[:, entries[slot]] = value if everywhere[slot] else value * flag[0]
            if slot == last:
                break
            x = value[:, None]
            if classes:
                x = OneHot(decoder.classes[slot : slot + 1])(x)
                residual = np.zeros_like(x)
            else:
                residual = clipped((value - location) / scale, LARGEST_RESIDUAL)[:, None]
            if not everywhere[slot]:
                x, residual = x * flag, residual * flag
            if slot < LEADING:
                context[:, decoder.outside_residuals + slot] = residual[:, 0]
            if slot < decoder.coupling.slots:
                deviations[:, slot] = (residual[:, 0] * scale).reshape(len(found), -1)
            if self._has_history:
                columns = slice(*decoder.one_hot.first[slot : slot + 2].tolist())
                term = decoder.history(parameters, columns, [flag, x, residual])
                term += history
                history = term
        return history, context[:, decoder.outside_residuals :]


def _weighted_sum(weights: Array, x: Array) -> Array:
    """Along axis 1, with the same weights for all draws. A product is four times as fast."""
    return (weights.transpose(0, 2, 3, 4, 1) @ x.transpose(0, 2, 3, 1, 4))[..., 0, :]
