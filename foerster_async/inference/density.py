"""`fa.log_prob`: the learned density, in the user's units."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.reader import read_observations
from foerster_async.data.table_reader import TableReader
from foerster_async.data.tables import Table
from foerster_async.data.transforms import transform_for
from foerster_async.data.values import as_labels, typed
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.inference import focused
from foerster_async.inference.posterior import Posterior
from foerster_async.inference.query import Query, usable
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Finite, Shape, Support
from foerster_async.runtime import jobs
from foerster_async.runtime.seeds import Stream, generator

CHUNK_VALUES, CHUNK_ROWS = 2**17, 4096
CELL_NODES = {1: 48, 2: 16}
"""Gauss-Legendre nodes along each side of the cell of one or two counts."""
CELL_POINTS = 256
BOUND_DRAWS = 16_384


async def log_prob(fitted: Fitted, values: Any, observed: Any, *, nan: str = "error") -> Any:
    """The learned log density of `values` given `observed`, in the user's units.

    What neither argument holds is marginalised. Counts and labels contribute their masses, and a
    value outside its support gives -inf. Cancellation propagates.

    Args:
        fitted: A model with the `Flow` backend. It needs no simulator.
        values: A mapping from names to one value each, which gives a float, or to many along a
            leading axis, which gives an array. A DataFrame or a `Posterior` will do too.
        observed: The observation, as for `fa.infer`.
        nan: `"missing"` reads NaN as a gap, and `"error"` refuses it.
    """
    usable(fitted)

    def work(job: jobs.Job) -> Any:
        observation = read_observations(fitted.problem, observed, nan, job, many=False)
        table, outside, many = read_values(fitted.problem, values, nan, job, observation)
        density = np.where(outside, -np.inf, log_density(fitted, table, observation, job))
        return density if many else float(density[0])

    return await jobs.run(work)


def read_values(
    problem: Problem, given: Any, nan: str, job: jobs.Job, observation: Table | None = None
) -> tuple[Table, Array, bool]:
    """The values, the rows that leave a support (and hold fillers), and whether there are many."""
    if isinstance(given, Posterior):
        given = {
            name: np.ma.masked_array(column, np.broadcast_to(given.observed(name), column.shape))
            for name, column in given.items()
            if name not in problem.derived
        }
    derived = [name for name in problem.derived if problem.plates_of[name]]
    reader = _ValueReader(problem, nan, job, "The values", ignored=derived, beside=observation)
    many = hasattr(given, "columns") or isinstance(given, list | tuple) or reader.has_rows(given)
    table = reader.many(given) if many else reader.one(given)
    if reader.derived:
        raise InvalidValueError(
            f"{reader.derived[0]!r} is computed from the other sites, so it has no density of its "
            "own. Leave it out of the values."
        )
    if table.rows and not table.values:
        raise InvalidValueError("The values are empty. Give at least one, such as {'z': 0.5}.")
    return table, np.broadcast_to(reader.outside, table.rows), many


def log_density(fitted: Fitted, values: Table, observation: Table, job: jobs.Job) -> Array:
    """For each row of `values`, its learned log density given the one row of `observation`."""
    plates = fitted.problem.plates
    longest = {plate.name: observation.length(plate) for plate in plates}
    given = [plate for plate in plates if not values.present.keys().isdisjoint(plate.sites)]
    longest |= {plate.name: max(longest[plate.name], values.length(plate)) for plate in given}
    values, observation = (
        table.resized(fitted.problem, longest) for table in (values, observation)
    )
    fitted = fitted.resized(longest)
    counts = {  # a member that only the values have is one of which nothing was observed
        plate.name: np.maximum(
            observation.counts_of(fitted.problem, plate),
            values.counts_of(fitted.problem, plate).max(0, initial=0),
        )
        for plate in given
    }
    observation = dataclasses.replace(observation, counts=observation.counts | counts)
    query = Query.of(fitted, observation)
    for name in values.values:
        _require_unobserved(name, values, observation)
    if fitted.focus is not None:
        return focused.log_density(fitted, values, observation, job)
    size = _chunk_rows(fitted)
    density = np.empty(values.rows)
    fractions: dict[bytes, float] = {}
    for start in range(0, values.rows, size):
        rows = slice(start, start + size)
        part = values.part(rows)
        asked = fitted.codec.slots.mask(part.present, part.rows) & query.wanted
        density[rows] = _unbounded(fitted, query, part, asked, job)
        if not fitted.problem.has_bounds:
            continue
        # `infer` rejects the draws that break a bound, so the density is that of the others.
        for row, mask in enumerate(asked):
            if (key := mask.tobytes()) not in fractions:
                present = part.part(slice(row, row + 1)).present
                fractions[key] = _fraction_inside(fitted, query, observation, present, mask, job)
            density[start + row] -= np.log(fractions[key])
        density[rows][_breaks_bounds(fitted.problem, part, observation)] = -np.inf
    return density


def slot_density(
    fitted: Fitted, query: Query, slots: Array, asked: Array, job: jobs.Job
) -> Array | None:
    """The network's own log density of the `asked` slots, given a query of one row."""
    asked, size = np.broadcast_to(asked, slots.shape), _chunk_rows(fitted)
    density = np.empty(len(slots))
    for start in range(0, len(slots), size):
        job.check()
        rows = slice(start, start + size)
        values = np.where(asked[rows], slots[rows], query.values)
        observed = np.broadcast_to(query.observed, values.shape)
        with np.errstate(all="ignore"):
            part = fitted.network.log_prob(fitted.parameters, values, observed, asked[rows])
        if part is None:
            return None
        density[rows] = part
    return density


def _chunk_rows(fitted: Fitted) -> int:
    return min(max(CHUNK_VALUES // fitted.codec.slots.count, 16), CHUNK_ROWS)


def _unbounded(fitted: Fitted, query: Query, values: Table, asked: Array, job: jobs.Job) -> Array:
    """The network spreads each count over a cell, so a mass is an integral over those cells."""
    codec, slots = fitted.codec, fitted.codec.slots
    reals, constant = slots.reals(values.values, values.rows), codec.scaling.scale == 0
    at_centre = np.isclose(reals, codec.scaling.centre, rtol=1e-9, atol=1e-12) | np.isnan(reals)
    moved = (asked & constant & ~at_centre).any(1)
    asked = asked & ~constant & ~np.isnan(reals)
    sides = slots.reads_uniform & asked.any(0)
    nodes, log_weights = _cell_rule(int(sides.sum()))
    uniform = np.full((len(nodes), slots.count), 0.5)
    uniform[:, sides] = nodes

    density = np.full(values.rows, -np.inf)
    size = max(_chunk_rows(fitted) // values.rows, 1)
    for start in range(0, len(nodes), size):
        batch = uniform[start : start + size]
        columns = {name: np.concatenate([c] * len(batch)) for name, c in values.values.items()}
        wanted = np.tile(asked, (len(batch), 1))
        points, terms = codec.dequantise(columns, np.repeat(batch, values.rows, 0))
        learned = slot_density(fitted, query, points, wanted, job)
        if learned is None:
            raise UnsupportedError(
                f"{type(fitted.backend).__name__} draws without a density. For log_prob, train "
                "with fa.backends.Flow()."
            )
        at_nodes = (learned + np.where(wanted, terms, 0).sum(1)).reshape(len(batch), -1)
        at_nodes = np.where(np.isnan(at_nodes), -np.inf, at_nodes)  # a value too far to scale
        weighted = at_nodes + log_weights[start : start + size, None]
        density = np.logaddexp(density, np.logaddexp.reduce(weighted))
    return np.where(moved, -np.inf, density)


def _cell_rule(sides: int) -> tuple[Array, Array]:
    """Points in the unit cube, and the logs of their weights."""
    if not sides:
        return np.zeros((1, 0)), np.zeros(1)
    if sides in CELL_NODES:
        nodes, weights = np.polynomial.legendre.leggauss(CELL_NODES[sides])
        grid = np.array(list(itertools.product(range(len(nodes)), repeat=sides)))
        return (nodes[grid] + 1) / 2, np.log(weights[grid] / 2).sum(1)
    midpoints = np.tile((np.arange(CELL_POINTS)[:, None] + 0.5) / CELL_POINTS, sides)
    latin_hypercube = generator(0, Stream.INFER).permuted(midpoints, axis=0)
    return latin_hypercube, np.full(CELL_POINTS, -np.log(CELL_POINTS))


def _fraction_inside(
    fitted: Fitted,
    query: Query,
    observation: Table,
    present: Mapping[Name, Array],
    asked: Array,
    job: jobs.Job,
) -> float:
    """The fraction of the network's draws that respect the bounds, on a fixed random stream."""
    size, rngs = min(8 * _chunk_rows(fitted), BOUND_DRAWS), [generator(0, Stream.INFER)]
    broken = []
    for _ in range(BOUND_DRAWS // size):
        slots = fitted.network.draw(
            fitted.parameters, query.values, query.observed, asked[None], size, rngs, job.check
        )
        drawn = Table(size, {n: fitted.codec.decode(slots[0], n) for n in present}, dict(present))
        broken.append(_breaks_bounds(fitted.problem, drawn, observation))
    return max(1 - float(np.mean(broken)), 1 / BOUND_DRAWS)


def _breaks_bounds(problem: Problem, values: Table, observation: Table) -> Array:
    """The rows that break a bound between known elements. The others are NaN, and break none."""
    known = {}
    for name, variable in problem.schema.items():
        known[name] = np.full((values.rows, *variable.shape), np.nan)
        for table in values, observation:
            if name in table.values and table.values[name].dtype.kind in "biuf":
                known[name] = np.where(table.present[name], table.values[name], known[name])
    return ~np.broadcast_to(problem.within_bounds(known, gaps=True), values.rows)


def _require_unobserved(name: Name, values: Table, observation: Table) -> None:
    """A site with gaps may repeat its observed elements, as a posterior's draws do."""
    if name in observation.present and (seen := observation.present[name]).any():
        both = seen & values.present[name]
        differ = values.values[name] != observation.values[name]
        if (both & (differ | seen.all())).any():
            raise InvalidValueError(
                f"{name!r} is both among the values and observed. Give it in one of them."
            )


class _ValueReader(TableReader):
    """Takes note of the rows outside a support, which would be errors in an observation."""

    outside: Any = False

    def _converted(
        self, name: Name, column: Any, support: Support, shape: Shape
    ) -> tuple[Array, Array]:
        if not support.drawable:
            raise InvalidValueError(
                f"{name!r} is an embedding or a list, which can only be observed. Leave it out."
            )
        return super()._converted(name, column, support, shape)

    def _checked(self, name: Name, values: Array, present: Array) -> Array:
        support = self._problem.schema[name].support
        if isinstance(support, Finite) and not support.contains(values).all():
            values = as_labels(values, support)
        inside: Any = support.contains(values)
        self.outside = self.outside | (present & ~inside).reshape(len(values), -1).any(1)
        if isinstance(support, Finite):
            return typed(values, support)
        transform = transform_for(support)
        filler = transform.inverse(np.zeros(transform.shape))
        inside = inside.all(tuple(range(-support.event_axes, 0)), keepdims=True)
        return super()._checked(name, np.where(inside, values, filler), present)
