"""The joint density compiled by JAX, which also gives its gradient and sums labels out."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from foerster_async.compiler.expressions import Node
from foerster_async.density import elimination, lowering, rolling
from foerster_async.density.execution import Execution
from foerster_async.density.factorization import Factorization
from foerster_async.density.labels import LabelChain
from foerster_async.density.observed import Observed
from foerster_async.density.packing import Data, Packing
from foerster_async.density.padding import pad
from foerster_async.density.roles import Unknowns
from foerster_async.density.steps import Kind
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jax_settings import double_jax, jit_for_densities
from foerster_async.samplers.target import Traceable

logger = logging.getLogger(__name__)

MOST_STEPS = 1500
"""A program that is longer than this, once rolled up, would take minutes to compile."""
CACHED_VALUES, FEWEST_ROWS, MOST_ROWS = 2**16, 16, 256
"""A batch is as many rows as stay in the processor's cache."""
AHEAD = 8
"""So many batches are queued before any is waited for."""
FEW_TERMS = 4
SMALLEST_BLOCK, MOST_BLOCKS = 8, 8


class CompiledDensity:
    """It serves every observation whose padded `Unknowns` have the same structure."""

    def __init__(
        self,
        terms: Factorization,
        unknowns: Unknowns,
        order: Sequence[Node | int],
        chain: LabelChain | None,
    ) -> None:
        self._terms, self._unknowns, self._chain = terms, unknowns, chain
        self._packing = Packing(terms, unknowns)
        self._lowered = low = lowering.Lowering(terms, unknowns, self._packing, order, chain)
        self._schedule = rolling.schedule(low.steps, low.results)
        self.length = rolling.length(self._schedule)
        self._block_starts = _block_starts(unknowns)
        self._rows = self._rows_in_a_batch()
        self.traceable = Traceable(self._log_density, self._rows)
        self._values: Any = jit_for_densities(self._log_density)
        self._draw = jit_for_densities(self._labels_at)
        self._locate = jit_for_densities(self._recentred_at)

    def _rows_in_a_batch(self) -> int:
        widest = max(math.prod(kind.shape) for kind in self._lowered.kinds)
        widest *= len(elimination.settings(self._chain)) if self._chain else 1
        fitting = 1 << (max(CACHED_VALUES // widest, 1).bit_length() - 1)
        return min(max(fitting, FEWEST_ROWS if widest < CACHED_VALUES else 4), MOST_ROWS)

    def traces(self, gradient: bool) -> bool:
        """Whether JAX has all that the density needs, or all that its gradient does."""
        kinds = self._lowered.kinds[lowering.CENTRING : lowering.SETTING]
        (size,) = self._lowered.kinds[lowering.POINTS].shape
        indices = np.zeros(size, int) if self._packing.pads else None
        centring, numbers, masks = (np.zeros(kind.shape, kind.dtype) for kind in kinds)
        data = Data(centring, numbers, masks, indices, indices, np.zeros(()))
        points = np.zeros((size, self._rows))
        try:
            with double_jax():
                self._values.trace(data, points)  # the first call finds this trace again
                if gradient:
                    total = jax.jit(self._log_density)
                    jax.eval_shape(jax.grad(lambda x: total(data, x).sum()), points)
        except Exception:  # JAX has no one type for an option or a derivative that it lacks
            logger.debug("The density is left to NumPy.", exc_info=True)
            return False
        return True

    def data(self, terms: Factorization, unknowns: Unknowns, observed: Observed) -> Data:
        """One observation on the device, from its own `terms` and `unknowns`."""
        with double_jax():
            return jax.device_put(self._packing.pack(terms, unknowns, observed))

    def log_density(self, data: Data, points: Array, check: Callable[[], None]) -> Array:
        return self._in_batches(self._values, data, check, points)

    def recentred(self, data: Data, points: Array, check: Callable[[], None]) -> Array:
        """(3, points, coordinates): each recentred number's value, location and scale."""
        found = self._in_batches(self._locate, data, check, points)
        return np.moveaxis(found[..., : points.shape[1]], 1, 0)

    def draw_labels(
        self, data: Data, points: Array, rng: np.random.Generator, check: Callable[[], None]
    ) -> dict[Name, Array]:
        """Each site of labels, drawn given each point. It is padded, and void where not unknown."""
        assert self._chain
        shape = len(points), len(self._chain.sizes)
        bits = rng.bit_generator.random_raw(-(-math.prod(shape) // 2))
        uniform = bits.view(np.uint32)[: math.prod(shape)].reshape(shape)
        if shape[1] <= FEW_TERMS:  # strata make the shares of a few labels steadier
            strata = rng.permuted(np.indices(shape)[0], axis=0)
            uniform = (((strata << 32) + uniform) // len(points)).astype(np.uint32)
        codes = self._in_batches(self._draw, data, check, points, uniform)
        columns = {}
        for index, places in self._chain.places.items():
            own = codes if np.array_equal(places, np.arange(shape[1])) else codes[:, places]
            support = self._terms.labels(index)
            assert support
            labels = support.labels
            counting = labels.dtype.kind in "bi" and (labels == np.arange(len(labels))).all()
            column = own.astype(labels.dtype) if counting else labels.take(own, mode="clip")
            columns[self._terms.sites[index].name] = column
        return columns

    def _in_batches(
        self,
        function: Callable[..., jax.Array],
        data: Data,
        check: Callable[[], None],
        points: Array,
        *others: Array,
    ) -> Array:
        """Rows come first. All batches have one size, so there is one compilation."""
        count, size, results = len(points), self._rows, list[Any]()
        points = pad(points, (count, data.width(points.shape[1])))
        with double_jax():
            for start in range(0, count, size):
                if len(results) % AHEAD == 0:
                    jax.block_until_ready(results[-1:])
                    check()
                parts = [array[start : start + size] for array in (points, *others)]
                if short := size - len(parts[0]):
                    parts = [np.concatenate([part, part[:1].repeat(short, 0)]) for part in parts]
                results.append(function(data, parts[0].T.copy(), *parts[1:]))
            return np.concatenate(list(map(np.asarray, results)))[:count]

    def _labels_at(self, data: Data, points: jax.Array, bits: jax.Array) -> jax.Array:
        assert self._chain
        tables = self._run(data, points)[1]
        return elimination.draw(self._chain, tables, bits.T * 2.0**-32).T

    def _recentred_at(self, data: Data, points: jax.Array) -> jax.Array:
        run = self._executed(data, points, np.zeros(self._chain.colours if self._chain else 1, int))
        cells = np.full((3, self._unknowns.size), run.hold(np.zeros(1), ()))
        for index, values in self._lowered.recentred.items():
            role = self._unknowns.roles[index]
            assert role.columns is not None
            for row, value in zip(cells, values, strict=True):
                own, depth = run.cells[value], self._lowered.kinds[value].depth
                own = np.expand_dims(own, tuple(range(depth, depth + role.free.ndim - own.ndim)))
                row[role.columns[role.free]] = np.broadcast_to(own, role.free.shape)[role.free]
        found = run.full(cells, Kind(cells.shape, lowering.REAL))
        found = found if data.places is None else found.at[:, data.places].get(mode="clip")
        return jnp.moveaxis(found, -1, 0)

    def _log_density(self, data: Data, points: jax.Array) -> jax.Array:
        total, tables = self._run(data, points)
        if self._chain:
            total = total + elimination.log_sum(self._chain, tables) + data.constant
        return _without_nan(total)

    def _run(self, data: Data, points: jax.Array) -> tuple[Any, Any]:
        """The sum of the terms that read no labels, and the tables of those that do."""
        low, chain, rows = self._lowered, self._chain, points.shape[-1]

        def under(setting: Array) -> tuple[Any, Any]:
            run = self._executed(data, points, setting)
            total = jnp.zeros(rows)
            if low.totals:
                cells = np.stack([run.cells[value] for value in low.totals])
                total += run.read(cells, float).sum(0)
            return total, self._by_place(run, rows) if chain else None

        if not chain:
            return under(np.zeros(1, int))
        settings = elimination.settings(chain)
        if chain.linked or len(settings) > elimination.FEW:
            return jax.vmap(under, out_axes=(None, 0))(settings)
        totals, tables = zip(*map(under, settings), strict=True)
        return totals[0], list(tables)

    def _executed(self, data: Data, points: jax.Array, setting: Array) -> Execution:
        """All the steps, under one setting of the labels."""
        low, run = self._lowered, Execution(self._lowered.kinds, points.shape[-1])
        if data.columns is not None:
            points = _padded(points, data.columns, data.places)
        blocks = jnp.split(points, self._block_starts)
        run.cells[lowering.POINTS] = np.concatenate([run.hold(b, b.shape[:1]) for b in blocks])
        others = (part[:, None] for part in (data.centring, data.numbers, data.masks, setting))
        for value, array in (*enumerate(others, lowering.CENTRING), *low.constants.items()):
            run.cells[value] = run.hold(array, low.kinds[value].shape)
        run.run(self._schedule)
        return run

    def _by_place(self, run: Execution, rows: int) -> jax.Array:
        """(places, rows): the sum of the terms whose later label lies at each place."""
        assert self._chain
        count, tables = len(self._chain.sizes), self._lowered.tables
        cells = np.concatenate([run.cells[value].ravel() for value in tables.values()])
        places = np.concatenate([self._chain.terms[index].ravel() for index in tables])
        places = np.maximum(places, 0)  # an event that reads no label is a constant anywhere
        each = np.bincount(places, minlength=count)
        if count == 1:
            summed = run.read(cells, float).sum(0, keepdims=True)
        elif each.max() > FEW_TERMS:
            summed = jax.ops.segment_sum(run.read(cells, float), places, count)
        else:
            order = np.argsort(places, kind="stable")
            padded = np.full((each.max(), count), run.hold(np.zeros(1), ()))
            ranks = np.arange(len(order)) - np.repeat(each.cumsum() - each, each)
            padded[ranks, places[order]] = cells[order]
            summed = sum(run.read(layer, float, narrow=True) for layer in padded)
        return jnp.broadcast_to(summed, (count, rows))


def _block_starts(unknowns: Unknowns) -> list[int]:
    """Where to split the coordinates, so that each of the largest sites has an array of its own.

    The gradient of a split is quick. That of a slice is padded to the whole length, which is slow.
    """
    own = [r.columns[r.placed] for r in unknowns.roles.values() if r.columns is not None]
    large = sorted((each for each in own if len(each) >= SMALLEST_BLOCK), key=len)[-MOST_BLOCKS:]
    return sorted(
        {int(end) for each in large for end in (each[0], each[-1] + 1)} - {0, unknowns.size}
    )


@jax.custom_jvp
def _without_nan(total: jax.Array) -> jax.Array:
    """Its derivative ignores the test, so that a gradient can be had without the total."""
    return jnp.where(jnp.isnan(total), -jnp.inf, total)


_without_nan.defjvps(lambda tangent, *_: tangent)


@jax.custom_vjp
def _padded(points: jax.Array, columns: Array, places: Array) -> jax.Array:
    """The padded model's coordinates. Padding has no gradient, so that needs no slow scatter."""
    return points.at[columns].get(mode="promise_in_bounds")


_padded.defvjp(
    lambda points, columns, places: (_padded(points, columns, places), places),
    lambda places, slopes: (slopes.at[places].get(mode="fill", fill_value=0), None, None),
)
