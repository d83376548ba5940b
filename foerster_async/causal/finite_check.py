"""The interpreter that worlds and predictions start from."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Rows, Site
from foerster_async.density.roles import with_axes_to
from foerster_async.errors import SimulationError
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.plates import Stacked
from foerster_async.model.supports import Array


class FiniteCheck(Interpreter):
    """Leaves a batch's non-finite values to the plain generator, which may raise there.

    `exists` marks the members of each site in a ragged plate. The others are never checked.
    """

    def __init__(
        self,
        rows: Rows,
        given: Mapping[Name, Array] | None = None,
        exists: Mapping[Name, Array] | None = None,
    ) -> None:
        super().__init__(rows, given)
        self.exists = exists or {}
        self.is_batch = type(rows) is slice

    def deterministic(self, site: Site, value: Any) -> Any:
        if self.is_batch and value.dtype.kind == "f" and not site.sequence:
            self.doubt(site, ~np.isfinite(value))
        return super().deterministic(site, value)

    def check(self, site: Site, distribution: Distribution, valid: Any) -> None:
        if site.name in self.exists:
            axes = len(site.shape) - len(distribution.event_shape)
            if isinstance(distribution, Stacked):
                members = distribution.members()
                valid = np.reshape([np.all(one.valid()) for one in members.flat], members.shape)
                axes = members.ndim
            valid = valid | ~self.in_part(self.exists[site.name], axes)
        if self.is_batch:
            super().check(site, distribution, valid)
        elif not np.all(valid):
            # No draw can be dropped here, so the repair is not that of a simulation.
            with np.printoptions(threshold=12):
                raise SimulationError(
                    f"Site {site.name!r} at {site.location} has {distribution!r}, but needs "
                    f"{distribution.requirement}. Keep its parameters valid for every draw."
                )

    def doubt(self, site: Site, elements: Array) -> None:
        """Leave to the generator the rows of a batch in which any of `elements` is set."""
        if site.name in self.exists:
            elements = elements & self.in_part(self.exists[site.name], elements.ndim - 1)
        if elements.any():
            self.doubtful = self.doubtful | by_row(elements)

    def in_part(self, members: Array, axes: int) -> Array:
        """A mask over a site's members, cut to the step under way and given that many axes."""
        return with_axes_to(members[self.part[: members.ndim]], axes)


def by_row(elements: Array) -> Array:
    """For each row, whether any of its elements is set."""
    return elements.reshape(len(elements), -1).any(1)  # type: ignore[return-value]
