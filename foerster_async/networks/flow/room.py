"""The arithmetic of one step of a walk, for many draws at once, in arrays that are used again.

In NumPy a step's time goes on calls and on memory, not on sums. So the decoder's biases are folded
into its matrices, beside a feature that is always one, every view is made beforehand, and every
array starts on a cache line. The flows of an ensemble are a batch axis of each product.
"""

import itertools
import math

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array
from foerster_async.networks.contract import Parameters
from foerster_async.networks.flow.arrays import blocks
from foerster_async.networks.flow.decoder import TRACES, Decoder
from foerster_async.networks.flow.law import LOG_SDS, Law, Walls, within_reach
from foerster_async.networks.flow.pruning import used_units
from foerster_async.networks.flow.structure import FARTHEST

_CACHE_LINE = 64
_KEPT, _LARGEST_KEPT = 4, 2**19


class Folded:
    """The decoder's matrices, each (flows, 1, outputs, inputs), with biases as a last column."""

    def __init__(self, parameters: Parameters, flows: int) -> None:
        head = parameters["head/w"]
        width, outputs = head.shape[-2:]
        self.used = used = used_units(parameters)
        both = np.empty((flows, width + 1, 2 * used + outputs), head.dtype)
        for name, own in ("inner/on", both[..., :used]), ("inner/of", both[..., used : 2 * used]):
            own[:, :-1] = parameters[name + "/w"][..., :used]
            own[:, -1] = parameters[name + "/b"][..., :used]
        both[:, :-1, 2 * used :] = head
        table = parameters["traces"]
        self.traces = table.reshape(flows, 1, TRACES * table.shape[-3], 2 * width).mT
        self.heeds_traces = bool(np.count_nonzero(table))
        """Training zeroes them where the unknowns depend on one another linearly, or not at all."""
        self.head_bias = both[:, -1, 2 * used :]
        self.inner, self.head = both[:, None, :, : 2 * used].mT, both[:, None, :, 2 * used :].mT


class Room:
    """For (rows, draws), where the flows share out the rows. Each call overwrites the last."""

    def __init__(
        self, decoder: Decoder, flows: int, shape: tuple[int, int], dtype: np.dtype
    ) -> None:
        def lines(count: int, value: float | None = None) -> Array:
            array = _aligned((count, *shape), dtype)
            if value is not None:
                array.fill(value)
            return array

        width, components, outputs = decoder.width, decoder.components, decoder.outputs_each
        self.shape, self.size, self._components = shape, math.prod(shape), components
        # The outputs take the place of the inputs, so that everything stays in the cache.
        shared, hidden = lines(max(2 * width, outputs)), lines(width + 1, 1)
        self.inputs, self.outputs = shared[: 2 * width], shared[:outputs]
        self.history, self.traces = lines(2 * width), lines(TRACES, 1)
        _, self.value, self.residual = self.traces
        self._products = (
            blocks(self.traces, self.inputs, flows),
            blocks(hidden, self.inputs, flows),
            blocks(hidden, self.outputs, flows),
        )
        self._gate = shared[:width], shared[width : 2 * width], hidden[:-1]
        # A maximum is three times as fast against an array as against a number.
        self._zeros, (self._spare,) = lines(width, 0), lines(1)
        self._log_sd_limits = [lines(1, limit)[0] for limit in LOG_SDS]
        self._value_limits = [lines(1, limit)[0] for limit in (-FARTHEST, FARTHEST)]
        self._weights = shared[:components], list(shared[:components])
        self._passed = np.empty(shape, bool)
        self._counted = self._passed.view(np.uint8)
        self._means, self._log_sds = shared[components:], shared[2 * components :]
        self._stride, self._positions = np.array(self.size), np.arange(self.size).reshape(shape)

    def term(self, table: Array) -> Array:
        """What `traces` add to the inputs of later steps."""
        for source, target in self._products[0]:
            np.matmul(table, source, target)
        return self.inputs

    def decode(self, folded: Folded, head_bias: Array) -> None:
        """`Decoder.outputs`, from `inputs` to `outputs`."""
        switch, signal, hidden = self._gate
        np.maximum(switch, self._zeros, out=switch)
        np.multiply(switch, signal, hidden)
        if used := folded.used:
            for source, target in self._products[1]:
                np.matmul(folded.inner, source, target[:, :, : 2 * used])
            switch, hidden = switch[:used], hidden[:used]
            np.maximum(switch, self._zeros[:used], out=switch)
            switch *= self.inputs[used : 2 * used]
            hidden += switch
        folded.head_bias[...] = head_bias
        for source, target in self._products[2]:
            np.matmul(folded.head, source, target)

    @property
    def law(self) -> Law:
        return Law(self.outputs, self._components)

    def draw(self, uniform: Array, normal: Array, second: Array, walls: Walls) -> Array:
        """From `law`. The `second` uniforms are for the draws that fall outside the walls."""
        index = self._choice(*self._weights, uniform)
        index *= self._stride
        index += self._positions
        mean, sd = self._means.take(index), self._log_sds.take(index)
        lowest, highest = self._log_sd_limits
        np.exp(np.minimum(np.maximum(sd, lowest, out=sd), highest, out=sd), sd)
        if walls is not None:
            mean = within_reach(mean, sd, walls)
            _truncate(normal, second, (walls - mean) / sd)
        sd *= normal
        sd += mean
        return sd

    def draw_label(self, uniform: Array, classes: int) -> Array:
        logits = self.law.logits[:classes]
        return self._choice(logits, list(logits), uniform)

    def set_value(self, standard: Array, centre: Array, scale: Array) -> Array:
        value, (lowest, highest) = np.multiply(standard, scale, self.value), self._value_limits
        value += centre
        return np.minimum(np.maximum(value, lowest, out=value), highest, out=value)

    def _choice(self, logits: Array, lines: list[Array], uniform: Array) -> Array:
        """Line by line, which is faster than NumPy's reductions along a short first axis."""
        spare, passed = self._spare, self._passed
        top = lines[0]
        for line in lines[1:]:
            top = np.maximum(top, line, out=spare)
        logits -= top
        np.exp(logits, logits)
        for before, total in itertools.pairwise(lines):
            total += before
        np.multiply(uniform, lines[-1], spare)
        chosen = np.zeros(self.shape, np.uint8 if len(lines) <= 256 else int)
        for total in lines[:-1]:
            np.less_equal(total, spare, passed)
            chosen += self._counted
        return chosen.astype(np.intp)


class Rooms:
    """Lends rooms to walks on any thread, and keeps the last few that came back."""

    def __init__(self, decoder: Decoder, flows: int, dtype: str) -> None:
        self.decoder, self.flows, self._dtype = decoder, flows, np.dtype(dtype)
        self._free: dict[tuple[int, int], Room] = {}

    def borrow(self, shape: tuple[int, int]) -> Room:
        return self._free.pop(shape, None) or Room(self.decoder, self.flows, shape, self._dtype)

    def take_back(self, room: Room) -> None:
        if room.inputs.size <= _LARGEST_KEPT:
            self._free[room.shape] = room
            for shape in list(self._free)[:-_KEPT]:
                self._free.pop(shape, None)


def _truncate(normal: Array, uniform: Array, ends: Array) -> None:
    """A normal between the ends is a truncated one already. Only the others pay for quantiles."""
    outside = ((normal <= ends[0]) | (normal >= ends[1])).ravel().nonzero()[0]
    if len(outside):
        edges = scipy.special.ndtr(ends.reshape(2, -1).take(outside, 1).astype(float))
        # Half a step of float32's uniforms keeps the draw off the wall.
        share = uniform.take(outside).astype(float) * (1 - 2**-24) + 2**-25
        normal.put(outside, scipy.special.ndtri(edges[0] + (edges[1] - edges[0]) * share))


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """An empty array that starts on a cache line."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _CACHE_LINE)
