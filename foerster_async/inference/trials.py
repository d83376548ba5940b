"""Draws from a model that has learned the likelihood of one trial, by the exact samplers."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from foerster_async.data.tables import Table
from foerster_async.density.joint import Guess
from foerster_async.errors import UnsupportedError
from foerster_async.fitted.likelihood import LearnedLikelihood
from foerster_async.fitted.model import Fitted
from foerster_async.inference.drawing import unlike_designs
from foerster_async.inference.exact import Correction, Corrector
from foerster_async.inference.priors import Priors
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Finite
from foerster_async.runtime.jobs import Job

SECONDS = 600.0
"""The default limit on one answer. No network of the posterior could answer in its place."""


@dataclass(frozen=True)
class TrialSampler(Corrector):
    """Its `task` has the learned distributions, so what it gives is never exact."""

    fitted: Fitted = field(kw_only=True)

    @classmethod
    def of(
        cls,
        fitted: Fitted,
        draws: int,
        derived: Sequence[Name],
        seconds: float,
        seed: int,
        observations: int,
        priors: Priors,
        job: Job,
    ) -> "TrialSampler":
        fitted = fitted.original or fitted
        assert fitted.likelihood
        if fitted.likelihood.program is None:
            fitted.require_task("An answer from this model's learned likelihood")
        task = fitted.likelihood.task(fitted.problem, fitted.task, fitted.parameters, job)
        options = seconds, seed, False, False, observations, priors
        return cls(task, draws, derived, *options, fitted=fitted)

    def correct(
        self, observation: Table, guess: Guess | None, rng: np.random.Generator, job: Job
    ) -> Correction:
        likelihood = self.fitted.likelihood
        assert likelihood
        self._require_observed(likelihood, observation)
        found = super().correct(observation, None, rng, job)
        diagnostics = {**found.diagnostics, "refined": False, "log_marginal_error": None}
        warnings = [*found.warnings, *self._beyond_simulations(likelihood, observation)]
        warnings += [each for _, own in unlike_designs(self.fitted, observation) for each in own]
        if self.priors:
            warnings.append(
                "The likelihood was learned under the simulator's own priors. Where the new ones "
                "reach beyond those, it is an extrapolation."
            )
        return dataclasses.replace(
            found,
            diagnostics=diagnostics | {"learned_trials": likelihood.trials},
            warnings=tuple(warnings),
            log_marginal=None,
        )

    def _require_observed(self, likelihood: LearnedLikelihood, observation: Table) -> None:
        """A computed number may be a function of the others, and then no sampler can move it."""
        seen = [n for n in likelihood.outputs if observation.present.get(n, np.False_).any()]
        for name in likelihood.outputs[: likelihood.outputs.index(seen[-1])] if seen else ():
            known = name in seen or name in observation.bounds
            if name in likelihood.computed and not known:
                raise UnsupportedError(
                    f"{name!r} is missing in every trial, and the likelihood of {seen[-1]!r} was "
                    "learned given it. If it is never observed, list it in hidden= and train again."
                )

    def _beyond_simulations(
        self, likelihood: LearnedLikelihood, observation: Table
    ) -> Iterator[str]:
        """More values than chance allows lie outside the simulated range, or one lies far out."""
        for name, (low, high) in zip(likelihood.outputs, likelihood.ranges, strict=True):
            if name not in observation.values or isinstance(self.task.schema[name].support, Finite):
                continue
            values = observation.values[name][observation.present[name]]
            beyond = np.maximum(low - values, values - high)
            by_chance = 1 + 10 * len(values) / likelihood.trials
            if np.count_nonzero(beyond > 0) > by_chance or (beyond > high - low).any():
                yield (
                    f"The observed {name!r} is unlike anything simulated, which ran from {low:.3g} "
                    f"to {high:.3g}, so the learned likelihood is an extrapolation. Check the "
                    "values and their units, or widen the simulator's priors."
                )


def draws_for(
    fitted: Fitted, table: Table, draws: int, rngs: Sequence[np.random.Generator], job: Job
) -> dict[Name, Array]:
    """(rows, draws, ...) for each variable, at the lengths of `fitted`, as a network gives them."""
    sampler = TrialSampler.of(fitted, draws, (), SECONDS, 0, table.rows, {}, job)
    values = {
        name: np.zeros((table.rows, draws, *variable.shape), variable.support.dtype)
        for name, variable in fitted.problem.schema.items()
        if variable.support.drawable
    }
    for row, rng in enumerate(rngs):
        columns = sampler.correct(table.part(slice(row, row + 1)), None, rng, job).columns
        assert columns is not None
        for name, column in values.items():
            column[row][tuple(map(slice, columns[name].shape))] = columns[name]
    return values
