"""One order for the members of a `repeat`, whatever order they were given in.

The order of exchangeable members does not change a posterior, but it does change which draws a
seed gives. So they are sorted before inference, and the draws are put back in the given order.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from foerster_async.compiler.problem import Plate, Problem
from foerster_async.data.members import Members
from foerster_async.data.tables import Table
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Finite

_ODD = np.uint64(0x9E3779B97F4A7C15)


def in_canonical_order(problem: Problem, table: Table) -> Table:
    """With the members of each innermost `repeat` sorted by a hash of their values.

    Labelled members are in the order of their labels already.
    """
    outer = {plate.parent for plate in problem.plates}
    for position, plate in enumerate(problem.plates):
        fixed = plate.ordered or position in outer or plate.name in table.labels
        if fixed or table.values.keys().isdisjoint(plate.sites) or not table.rows:
            continue
        absent = ~table.members(problem, plate)
        hashes = _hashes(problem, table, plate, absent.shape) >> np.uint64(1)
        order = np.argsort(np.where(absent, ~np.uint64(0), hashes), kind="stable")
        table = _permuted(table, plate, order)
        table = dataclasses.replace(
            table, given_positions=table.given_positions | {plate.name: order}
        )
    return table


def in_given_order(
    problem: Problem, table: Table, columns: Mapping[Name, Array]
) -> tuple[Table, dict[Name, Array]]:
    """Undo `in_canonical_order`, for a table of one row and for its columns of draws."""
    columns, members = dict(columns), Members(problem, table)
    for plate in problem.plates:
        if (positions := table.given_positions.get(plate.name)) is None:
            continue
        exists = table.members(problem, plate)
        order = np.argsort(np.where(exists, positions, table.length(plate)), kind="stable")
        table = _permuted(table, plate, order)
        for name, column in columns.items():
            if plate in members.plates_of(name):
                distinct = column if column.strides[0] else column[:1]  # as an observed site's is
                moved = _along_members(distinct, order)
                columns[name] = (
                    moved if distinct is column else np.broadcast_to(moved, column.shape)
                )
    return dataclasses.replace(table, given_positions={}), columns


def _hashes(problem: Problem, table: Table, plate: Plate, shape: tuple[int, ...]) -> Array:
    """A number for each member. Whole numbers wrap exactly, so no rounding depends on the order."""
    numbers = []
    for name in (name for name in plate.sites if name in table.values):
        support, values = problem.schema[name].support, table.values[name]
        values = support.codes(values) if isinstance(support, Finite) else values
        for column in np.where(table.present[name], values, np.inf), *table.bounds.get(name, ()):
            numbers.append(column.reshape(*shape, -1))
    bits = (np.concatenate(numbers, -1, dtype=np.float64) + 0.0).view(np.uint64)
    mixed = (bits ^ (bits >> np.uint64(32))) * (
        _ODD * np.arange(1, 2 * bits.shape[-1], 2).astype(np.uint64)
    )
    return ((mixed ^ (mixed >> np.uint64(29))) * _ODD).sum(-1)


def _permuted(table: Table, plate: Plate, order: Array) -> Table:
    def moved(columns: Mapping[Name, Array]) -> dict[Name, Array]:
        return {n: _along_members(c, order) if n in plate.sites else c for n, c in columns.items()}

    lows, highs = (moved({n: ends[end] for n, ends in table.bounds.items()}) for end in (0, 1))
    bounds = {name: (lows[name], highs[name]) for name in table.bounds}
    return dataclasses.replace(
        table, values=moved(table.values), present=moved(table.present), bounds=bounds
    )


def _along_members(column: Array, order: Array) -> Array:
    return np.take_along_axis(
        column, order[..., *[None] * (column.ndim - order.ndim)], order.ndim - 1
    )
