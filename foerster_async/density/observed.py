"""One observation's numbers, ready for the density to read."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.tables import Table
from foerster_async.density.censoring import IN_THE_SIMULATOR, Censoring
from foerster_async.density.padding import like_first
from foerster_async.density.roles import Role, Unknowns
from foerster_async.errors import UnsupportedError
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, ZeroOr, limits


class Observed(NamedTuple):
    values: Mapping[Name, Array]
    """Columns of one row. The absent members of a plate have the values of a real one."""
    bounds: Mapping[Name, tuple[Array, Array]]
    """The lowest and the highest value of each element of a censored site."""

    @classmethod
    def of(cls, problem: Problem, unknowns: Unknowns, observation: Table) -> "Observed":
        values, bounds = dict(observation.values), {}
        for role in unknowns.roles.values() if unknowns.members or observation.bounds else ():
            name = role.site.name
            if role.site.plates and name in values and not role.exists.all():
                column = values[name][0]
                values[name] = like_first(column, role.seen, len(role.site.plates), column)[None]
            if role.censoring:
                bounds[name] = _bounds(problem, role, *observation.bounds[name])
        return cls(values, bounds)


def _bounds(problem: Problem, role: Role, low: Array, high: Array) -> tuple[Array, Array]:
    low, high = np.where(role.censored, low[0], -np.inf), np.where(role.censored, high[0], np.inf)
    if role.censoring is not Censoring.INTEGRATED:
        support = problem.schema[role.site.name].support
        least, most = limits(support)
        low, high = np.maximum(low, least), np.minimum(high, most)
        # A continuous coordinate would never land on the mass at zero.
        if isinstance(support, ZeroOr) and (role.free & (low <= 0) & (high >= 0)).any():
            raise UnsupportedError(
                f"{role.site.name!r} at {role.site.location} may be exactly zero in one of its "
                f"intervals or gaps, which fa.between cannot sample here. {IN_THE_SIMULATOR}"
            )
    if role.censoring is Censoring.SAMPLED_COUNT:
        low, high = np.ceil(low), np.floor(high) + 1
    return np.asarray(low), np.asarray(high)
