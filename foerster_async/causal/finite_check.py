"""The interpreter that worlds and predictions start from."""

from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Site
from foerster_async.errors import SimulationError
from foerster_async.model.distributions import Distribution
from foerster_async.model.effects import Location
from foerster_async.model.names import Name
from foerster_async.model.supports import Array


class FiniteCheck(Interpreter):
    """Leaves a batch's non-finite values to the plain generator, which may raise there."""

    def deterministic(self, site: Site, value: Any) -> Any:
        if type(self.rows) is slice and value.dtype.kind == "f":
            self.doubt(~np.isfinite(value))
        return super().deterministic(site, value)

    def check(self, site: Site, distribution: Distribution, valid: Any) -> None:
        if type(self.rows) is slice:
            super().check(site, distribution, valid)
        elif not np.all(valid):
            raise invalid(site.name, site.location, distribution)

    def doubt(self, elements: Array) -> None:
        if elements.any():
            self.doubtful = self.doubtful | by_row(elements)


def by_row(elements: Array) -> Array:
    """For each row, whether any of its elements is set."""
    return elements.reshape(len(elements), -1).any(1)  # type: ignore[return-value]


def invalid(name: Name, where: Location, distribution: Distribution) -> SimulationError:
    """No draw can be dropped here, so the repair is not that of a simulation."""
    with np.printoptions(threshold=12):
        return SimulationError(
            f"Site {name!r} at {where} has {distribution!r}, but needs {distribution.requirement}. "
            "Keep its parameters valid for every draw."
        )
