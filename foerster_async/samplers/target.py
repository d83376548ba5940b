"""What a sampler is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from foerster_async.model.supports import Array


@dataclass(frozen=True, eq=False)
class Traceable:
    """`function(data, points)` is a log density that JAX can trace, for (size, rows) points."""

    function: Callable[[Any, Any], Any]
    rows: int
    """How many points at once it is quickest on, a power of two."""
    compiled: dict[str, Any] = field(default_factory=dict)
    """What samplers have compiled from it, which serves for any `data`."""


class Traced(NamedTuple):
    """One target's log density for JAX: a function that targets may share, and its own data."""

    density: Traceable
    data: Any
    width: int
    """How many coordinates the function takes. It ignores those beyond the target's own."""


class Blocks(NamedTuple):
    """Groups of coordinates that are nearly independent of each other, given a few shared ones."""

    shared: Array
    members: Array
    """A row of coordinates for each block, padded with -1. All but the shared are in one."""


class Target(ABC):
    """An unnormalised density. Points are rows of `size` real numbers.

    A subclass sets `size`, and defines `log_density` and `dispersed`. All else is optional. For
    HMC it sets `has_gradient` and defines `traced`.
    """

    size: int
    cost: float = 1e-6
    """A rough, fixed estimate of one evaluation's seconds, by which samplers size their work."""
    has_gradient: bool = False
    has_funnel: bool = False
    """Some coordinates set the spread of others, so that a mode says little of the mass."""

    @abstractmethod
    def log_density(self, points: Array) -> Array:
        """For each row, -inf where it is impossible. It may raise to stop the sampler."""

    @abstractmethod
    def dispersed(self, count: int, rng: np.random.Generator) -> Array:
        """Points from a distribution that covers the target, such as a prior."""

    def traced(self) -> Traced | None:
        """The log density for JAX to differentiate. None if that fails, or there is no gradient."""
        return None

    def blocks(self) -> Blocks | None:
        """For HMC's metric, if the target is large and has that structure."""
        return None

    def guesses(self, count: int, rng: np.random.Generator) -> Array:
        """At most `count` points from an approximation, which may be wrong."""
        return np.zeros((0, self.size))

    def recentred(self, points: Array, gradients: Array | None = None) -> tuple[Self, Array]:
        """The same target in coordinates that suit these draws better, and the draws in them.

        `gradients` are those of the log density, at the first so many of the points.
        """
        return self, points

    def check(self, phase: str, evaluations: int = 0) -> None:  # noqa: B027
        """Samplers call this between pieces of work. It may raise to stop them."""


class Section(Target):
    """A target as a function of its `free` coordinates, with the others held as in `point`."""

    def __init__(self, whole: Target, point: Array, free: Array) -> None:
        self._whole, self._point, self._free = whole, point, free
        self.size, self.cost = int(free.sum()), whole.cost

    def log_density(self, points: Array) -> Array:
        full = np.tile(self._point, (len(points), 1))
        full[:, self._free] = points
        return self._whole.log_density(full)

    def dispersed(self, count: int, rng: np.random.Generator) -> Array:
        return self._whole.dispersed(count, rng)[:, self._free]


class Evidence(NamedTuple):
    """The log of the target's total mass, with its standard error."""

    log: float
    error: float


@dataclass(frozen=True)
class Sample:
    """Equally weighted draws in the coordinates of `target`, which a sampler may have recentred."""

    target: Target
    points: Array
    method: str
    ess: float
    """The effective size of the sample that the draws were taken from."""
    doubt: str | None
    """Why the diagnostics do not accept the draws, or None if they do."""
    evidence: Evidence | None = None
    pareto_k: float | None = None
    r_hat: float | None = None
