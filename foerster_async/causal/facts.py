"""Each draw's values and the noise behind them, for compiled simulators and boundaries alike."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from foerster_async.causal import couplings
from foerster_async.causal.finite_check import by_row
from foerster_async.causal.groups import Groups
from foerster_async.compiler.task import Task
from foerster_async.density.roles import with_axes_to
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job

Which = slice | Array
"""Some of the draws, as an index."""


class Facts(ABC):
    """What abduction finds, and worlds replay."""

    def __init__(self, task: Task, groups: Groups, count: int) -> None:
        self.task = task
        self.groups = groups
        self.count = count
        self.values: dict[Name, Array] = {}
        """Each site's value in each draw, as an interpreter reads it."""
        self.priors: Mapping[Name, Distribution] = {}
        """The distributions that the posterior used in place of the simulator's own."""
        self.couplings: dict[Name, str] = {}
        self.unknown: Mapping[Name, str] = {}
        """The reason for each site whose value cannot be had. It holds a filler in `values`."""
        self.unexplained: Mapping[Name, str] = {}
        """The reason for each site whose inputs cannot be had."""
        self.noiseless: dict[Name, str] = {}
        """The reason for each random site whose noise cannot be had."""
        self.impossible: dict[str, Array] = {}
        """For each way in which draws contradict the simulator, which do."""

    @property
    def unrecovered(self) -> dict[Name, str]:
        """The reason for each site that its noise and its parents cannot account for."""
        return {**self.unexplained, **self.noiseless}

    @abstractmethod
    def abduct(self, job: Job) -> None:
        """Fill in the noise, and the values of the sites that the posterior lacks."""

    @abstractmethod
    def value_columns(self) -> dict[Name, Array]: ...

    @abstractmethod
    def noise_columns(self) -> dict[Name, Array]: ...

    def keep(self, rows: Array) -> None:
        """Drop all other draws."""
        self.count = len(rows)
        self.values = {name: column[rows] for name, column in self.values.items()}

    def recover(
        self,
        name: Name,
        distributions: Distribution | list[Distribution],
        values: Array,
        rng: np.random.Generator,
    ) -> Array | None:
        """The noise behind rows of values, under a batch's distribution or under one each."""
        if isinstance(distributions, list):
            noise, first = (
                couplings.recover_each(name, distributions, values, rng),
                distributions[0],
            )
        else:
            noise, first = couplings.recover(name, distributions, values, rng), distributions
        if noise is None:
            self.noiseless[name] = couplings.NO_COUPLING.format(name)
        else:
            self.couplings.setdefault(name, couplings.describe(first))
        return noise

    def check_noise(self, name: Name, draws: Which, noise: Array) -> None:
        self.contradict(
            name, draws, np.isnan(noise), "has a value that its distribution cannot give"
        )

    def compare(
        self, name: Name, draws: Which, differ: Array, source: str = "the other sites give it"
    ) -> None:
        self.contradict(name, draws, differ, f"contradicts the value that {source}")

    def contradict(self, name: Name, draws: Which, elements: Array, reason: str) -> None:
        """Mark as impossible those of `draws` in which any of a site's `elements` is set."""
        if name in self.groups.ragged:
            elements = elements & with_axes_to(self.groups.ragged[name], elements.ndim - 1)
        if elements.any():
            wrong = self.impossible.setdefault(f"{name!r} {reason}", np.zeros(self.count, bool))
            wrong[draws] |= by_row(elements)
