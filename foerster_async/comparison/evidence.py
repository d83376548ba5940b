"""The evidence of a model that has densities."""

import math
from dataclasses import dataclass

import numpy as np

from foerster_async.causal.replicating import replicate
from foerster_async.comparison.candidates import Candidate, Readout
from foerster_async.comparison.likelihood_free import pilot_rows
from foerster_async.comparison.misfit import misfit
from foerster_async.comparison.simulating import Simulator
from foerster_async.errors import SimulationError, UnsupportedError
from foerster_async.inference.answering import Request
from foerster_async.inference.pointwise import log_densities
from foerster_async.inference.posterior import Posterior
from foerster_async.runtime.jobs import Job

WANTED_ERROR, WANTED_ERROR_A_PARAMETER, ROW_BY_ROW_ERROR = 0.003, 0.001, 0.02


@dataclass(frozen=True)
class Score:
    """One model's log evidence, which is known only up to a shared constant unless `exact`."""

    log: float
    error: float
    misfit: str | None
    exact: bool


def exact_posterior(candidate: Candidate, seconds: float, seed: int, job: Job) -> Posterior:
    """Raises `UnsupportedError` where there is no density."""
    task = candidate.task
    # A trained model knows that its failed runs were dropped, which a task does not.
    model = candidate.model if candidate.failures.drop else task
    unknowns = candidate.size - sum(map(np.count_nonzero, candidate.table.present.values()))
    error = max(WANTED_ERROR, WANTED_ERROR_A_PARAMETER * math.sqrt(unknowns))
    error = error if task.compilation.vectorized else max(error, ROW_BY_ROW_ERROR)
    draws = pilot_rows([candidate])
    request = Request.of(model, draws, None, True, seconds, seconds, seed, evidence_error=error)
    return request.answer(candidate.table, job)[0]


def exact_score(
    simulator: Simulator, posterior: Posterior, rng: np.random.Generator, job: Job
) -> Score:
    """Of a posterior that has a `log_marginal`."""
    candidate, log = simulator.candidate, posterior.log_marginal
    assert log is not None
    if modelled := set(candidate.inputs) - set(candidate.task.problem.given):
        terms = log_densities(posterior, modelled, job).values()
        log -= sum(float(np.nansum(term[0])) for term in terms)
    found = _first_misfit(simulator, posterior, rng, job)
    return Score(log, posterior.diagnostics["log_marginal_error"], found, True)


def _first_misfit(
    simulator: Simulator, posterior: Posterior, rng: np.random.Generator, job: Job
) -> str | None:
    """The prior's simulations show a conflict with the prior, and the posterior's finer faults."""
    candidate, seed = simulator.candidate, int(rng.integers(2**63))
    # One draw stands in for the values that are known only to lie in an interval.
    readout = Readout([candidate], {name: posterior.columns[name][:1] for name in candidate.data})
    for simulate in (
        lambda: simulator.run(posterior.draws, job).columns,
        lambda: {**posterior.columns, **replicate(posterior, seed, job).columns},
    ):
        try:
            simulated = readout(simulate())
        except (SimulationError, UnsupportedError):  # the evidence holds without these runs
            continue
        if found := misfit(readout.observed, simulated, rng, job.check):
            return found
    return None
