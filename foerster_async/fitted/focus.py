"""What a model holds in place of a network when it was trained for particular observations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn, Self

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.layout import Layout
from foerster_async.data.numbers import Numbers
from foerster_async.data.tables import Table
from foerster_async.errors import UnsupportedError
from foerster_async.estimators.latents import Latents
from foerster_async.estimators.likelihood import ESTIMATORS
from foerster_async.estimators.posterior import Estimate
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.networks.contract import Backend
from foerster_async.runtime.display import Card, Displayed
from foerster_async.runtime.records import require


@dataclass(frozen=True, kw_only=True)
class Focused(Backend):
    """Stands where a network's settings would, in a model that has a `Focus` instead."""

    dtype: str = "float64"

    def sized(self, layout: Layout, rows: int | None, seconds: float | None = None) -> Self:
        return self

    def build(self, layout: Layout) -> NoReturn:
        raise UnsupportedError(
            "This needs a network, and a focused model has none. Use a model that was trained "
            "without observed=."
        )

    def __repr__(self) -> str:
        return "Focused()"


@dataclass(frozen=True, eq=False)
class Runs:
    """Simulations, one to a row."""

    points: Array
    """The coordinates of their parameters."""
    numbers: Array
    """Their variables, as `Numbers` lays them out. A run that failed has only its parameters."""
    succeeded: Array
    replies: Array
    """What the costly `call` gave, as sealed plain data; None where it was not recorded."""

    def __len__(self) -> int:
        return len(self.points)

    def take(self, rows: Array | slice) -> "Runs":
        return Runs(*(part[rows] for part in vars(self).values()))

    def joined(self, later: "Runs") -> "Runs":
        return Runs(
            *map(np.concatenate, zip(vars(self).values(), vars(later).values(), strict=True))
        )


@dataclass(frozen=True, eq=False)
class Round:
    simulations: int
    """How many runs had finished."""
    quantiles: Array
    """(QUANTILES, parameters): of the posterior then, on the real line."""
    exponents: Array
    """The weight of each estimator."""


QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


@dataclass(frozen=True, eq=False)
class FocusedObservation:
    observed: Array
    """The places of its data. Known inputs are not among them."""
    estimate: Estimate
    latent: Array
    """The places of the unknowns that are not parameters."""
    latents: Latents | None
    rounds: tuple[Round, ...]


@dataclass(frozen=True, eq=False)
class Experiment:
    """Observations with the same counts and known inputs, which can share their simulations."""

    lengths: Mapping[Name, int]
    inputs: Array
    """(places,) the known inputs, and zero elsewhere."""
    parameters: Array
    """The places of the parameters."""
    observations: tuple[FocusedObservation, ...]
    runs: Runs | None
    """Those that a further round would learn from."""
    simulations: int
    """All the runs that were made for it."""
    emulates_call: bool

    def numbers(self, problem: Problem) -> Numbers:
        return Numbers(problem.resized(self.lengths))


@dataclass(frozen=True, eq=False, repr=False)
class Focus(Displayed):
    """The account of a focused model: its rounds, and the estimators that were chosen."""

    experiments: tuple[Experiment, ...]
    refuses: bool = field(default=True, compare=False)
    """Whether data that it does not hold for are an error. Only a check turns this off."""

    @property
    def simulations(self) -> int:
        """How many times the simulator was run."""
        return sum(experiment.simulations for experiment in self.experiments)

    @property
    def observations(self) -> list[tuple[Experiment, FocusedObservation]]:
        """In the order given, except that those with the same known inputs stand together."""
        return [(group, each) for group in self.experiments for each in group.observations]

    def history(self, problem: Problem, position: int) -> tuple[list[int], dict[Name, Array]]:
        """For one observation, each round's simulations, and (rounds, QUANTILES, ...) by site."""
        experiment, each = self.observations[position]
        reals = np.vstack([one.quantiles for one in each.rounds])
        columns = experiment.numbers(problem).columns(reals, experiment.parameters)
        shaped = {n: c.reshape(-1, len(QUANTILES), *c.shape[1:]) for n, c in columns.items()}
        return [one.simulations for one in each.rounds], shaped

    def check(self, problem: Problem) -> None:
        """Raise a ValueError, a LookupError or a TypeError unless the stored parts fit together."""
        require(self.experiments, "focus")
        for experiment in self.experiments:
            size, runs = experiment.numbers(problem).size, experiment.runs
            if runs is None:
                raise ValueError("its focus has no runs")
            require(experiment.inputs.shape == experiment.parameters.shape == (size,), "focus")
            require(experiment.observations and runs.numbers.shape == (len(runs), size), "focus")
            require(runs.succeeded.shape == runs.replies.shape == (len(runs),), "focus")
            for each in experiment.observations:
                masks = experiment.parameters, each.observed, each.latent
                require(all(m.dtype == bool and m.shape == (size,) for m in masks), "focus")
                estimate, points = each.estimate, each.estimate.proposal.means
                require(estimate.data.shape == (each.observed.sum(),) and each.rounds, "focus")
                require(estimate.prior(points).shape[1] == experiment.parameters.sum(), "focus")
                require(runs.points.shape[1:] == points.shape[1:], "focus")
                logs = estimate.log_density(estimate.data, lambda: None)(points)
                require(np.isfinite(logs + estimate.proposal.log_prob(points)).all(), "focus")

    def _rows(self) -> list[tuple[int, int, int, str]]:
        return [
            (position, number, one.simulations, _described(one.exponents))
            for position, (_, each) in enumerate(self.observations)
            for number, one in enumerate(each.rounds, 1)
        ]

    def _card(self) -> Card:
        rows, headings = self._rows(), ("observation", "round", "simulations", "estimators")
        emulated = any(experiment.emulates_call for experiment in self.experiments)
        caption = "Only the call is approximated." if emulated else ""
        title = f"Focus of {self.simulations:,} simulations"
        return Card(title, headings, rows, len(rows), caption=caption)

    def __repr__(self) -> str:
        return self._card().text()


def _described(exponents: Array) -> str:
    pairs = zip(ESTIMATORS, exponents.tolist(), strict=True)
    return ", ".join(f"{name} {exponent:.2f}" for name, exponent in pairs if exponent)


@dataclass(frozen=True, eq=False)
class Question:
    """One observation, as numbers in the shapes of its own counts."""

    lengths: Mapping[Name, int]
    inputs: Array
    observed: Array
    data: Array
    unknown: Array
    """The places that exist and were not given."""

    @classmethod
    def of(cls, problem: Problem, row: Table) -> "Question":
        row = row.trimmed(problem)
        problem = problem.resized(row.lengths)
        numbers = Numbers(problem)
        exists = numbers.mask({name: row.exists(problem, name) for name in problem.schema}, 1)[0]
        # An absent member copies the first, so that the simulator can run on its inputs.
        filled = {
            name: np.where(
                row.exists(problem, name),
                column,
                column[:, *[slice(1)] * len(problem.plates_of[name])],
            )
            for name, column in row.values.items()
        }
        present, values = numbers.mask(row.present, 1)[0], numbers.of(filled, 1)[0]
        known = numbers.mask_of(problem.known_inputs)
        observed = present & exists & ~known
        inputs = np.where(known, values, 0)
        return cls(dict(row.lengths), inputs, observed, values[observed], exists & ~present)

    def shares_inputs(self, other: "Question | Experiment") -> bool:
        alike = self.lengths == other.lengths and self.inputs.shape == other.inputs.shape
        if not alike:
            return False
        # Either may have been rounded, in a file or to single precision. But large inputs, such as
        # times, can differ by a small share and still matter.
        with np.errstate(over="ignore"):
            own, theirs = self.inputs.astype(np.float32), other.inputs.astype(np.float32)
        close = abs(self.inputs - other.inputs) <= 1e-6 * np.minimum(abs(other.inputs), 1e4)
        return bool((close | (own == other.inputs) | (self.inputs == theirs)).all())
