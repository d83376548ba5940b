"""`fa.compare`."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.comparison.candidates import Candidate, read_candidates
from foerster_async.comparison.evidence import Score, exact_posterior, exact_score
from foerster_async.comparison.likelihood_free import FEWEST_SIMULATIONS, bayes_factors
from foerster_async.comparison.result import Comparison
from foerster_async.comparison.simulating import Simulator
from foerster_async.compiler.compile import designed
from foerster_async.compiler.task import Task
from foerster_async.data.failures import Failures
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.model.names import label
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import instance, positive_number, whole_number
from foerster_async.runtime.progress import OnProgress
from foerster_async.runtime.seeds import Stream, generator, resolve_seed
from foerster_async.samplers.ladder import IMPOSSIBLE
from foerster_async.simulation.executors import ExecutorLike
from foerster_async.simulation.simulate import Options

MOST_MODELS, DEFAULT_SECONDS = 64, 300.0
USUAL_SIMULATIONS, USUAL_BATCHED_SIMULATIONS, USUAL_VALUES = 150_000, 300_000, 2**26
MOST_SIMULATIONS, MOST_NUMBERS = 10_000_000, 500_000
LARGE_ERROR = 0.5


async def compare(
    models: Mapping[str, Fitted | Task],
    observed: Any,
    *,
    prior: Mapping[str, float] | None = None,
    nan: str = "error",
    exact: bool | None = None,
    simulations: int | None = None,
    seconds: float | None = None,
    executor: ExecutorLike = None,
    concurrency: int | None = None,
    failures: Failures | None = None,
    seed: int | None = None,
    on_progress: OnProgress | None = None,
) -> Comparison:
    """The probability of each model given one observation. It needs no training.

    A model with densities gets its evidence from them. Where one has none, a classifier learns to
    tell the models' simulations apart. A warning says when no model makes data like these.
    Cancellation propagates.

    Args:
        models: Tasks or trained models by name. They may differ in everything but the observed
            sites, and each ignores the known inputs that it does not have.
        observed: One observation, as for `fa.infer`.
        prior: Each model's probability before the data, or numbers in that proportion. By default
            they are equal.
        nan: `"missing"` makes NaN a gap. Otherwise it is an error.
        exact: True refuses a model with no density, and False uses simulations for all.
        simulations: The most runs of each model for the classifier, which stops sooner once it is
            precise. A simulator that awaits needs this, or `exact=True`.
        seconds: Bounds the work on each evidence, and the classifier's further rounds, by default
            at 300.
        executor: Where simulators that are not batched run, as for `fa.simulate`.
        concurrency: The most runs in flight.
        failures: What to do about runs that fail, by default as in a model's training. A dropped
            run counts as one that did not make the data.
        seed: Fixes the result, unless `seconds` run out.
        on_progress: Hears of evaluations and simulations.
    """
    models = _checked_models(models)
    weights = _checked_prior(prior, list(models))
    if not isinstance(exact, bool | np.bool_ | None):
        raise InvalidTypeError(f"exact must be True, False or None, not {exact!r}.")
    if simulations is not None:
        simulations = whole_number(
            "simulations", simulations, low=FEWEST_SIMULATIONS, high=MOST_SIMULATIONS
        )
    settings = _Settings(
        None if exact is None else bool(exact),
        simulations,
        DEFAULT_SECONDS if seconds is None else positive_number("seconds", seconds),
        Options(failures or Failures(), concurrency, phase=None, executor=executor),
        resolve_seed(seed),
    )
    models = {name: await designed(model, observed) for name, model in models.items()}

    def work(job: jobs.Job) -> Comparison:
        candidates, refusals = read_candidates(models, observed, nan, failures, job)
        scores, warnings = _scores(candidates, settings, job)
        scores |= {name: Score(-math.inf, 0.0, why, True) for name, why in refusals.items()}
        return _comparison({name: scores[name] for name in models}, weights, warnings)

    return await jobs.run(work, on_progress)


@dataclass(frozen=True)
class _Settings:
    exact: bool | None
    simulations: int | None
    seconds: float
    options: Options
    seed: int

    def simulator(self, candidate: Candidate, number: int) -> Simulator:
        options = replace(self.options, failures=candidate.failures)
        return Simulator(candidate, options, self.seed, number)

    def limit(self, candidate: Candidate) -> int:
        """The most runs of this model."""
        batched = candidate.task.compilation.vectorized
        usual = USUAL_BATCHED_SIMULATIONS if batched else USUAL_SIMULATIONS
        return self.simulations or max(
            min(usual, USUAL_VALUES // candidate.size), FEWEST_SIMULATIONS
        )


def _scores(
    candidates: Sequence[Candidate], settings: _Settings, job: jobs.Job
) -> tuple[dict[str, Score], list[str]]:
    for each in candidates:
        if each.size > MOST_NUMBERS:
            raise InvalidValueError(
                f"For these data {each.name!r} has {each.size:,} numbers, and compare takes up to "
                f"{MOST_NUMBERS:,}. Compare the log_marginal of each model's fa.infer instead."
            )
        if each.task.compilation.awaits and not (settings.exact or settings.simulations):
            raise InvalidValueError(
                f"The simulator of {each.name!r} awaits something, so each run may cost time or "
                "money. Say how often to run it, as in simulations=10_000."
            )
    rng = generator(settings.seed, Stream.COMPARE)
    scores, warnings = dict[str, Score](), list[str]()
    for number, each in enumerate(candidates, len(candidates)):
        if settings.exact is False or (each.task.compilation.awaits and not settings.exact):
            continue
        try:
            posterior = exact_posterior(each, settings.seconds, int(rng.integers(2**63)), job)
        except UnsupportedError as error:
            if settings.exact or each.table.bounds:
                error.add_note(f"While working out the evidence of the model {each.name!r}.")
                raise
            continue
        if posterior.log_marginal is not None:
            # A vague prior has values at which a simulator fails, and its evidence needs none.
            forgiving = replace(each, failures=replace(each.failures, drop=True))
            simulator = settings.simulator(forgiving, number)
            scores[each.name] = exact_score(simulator, posterior, rng, job)
        elif posterior.diagnostics["failure"] == IMPOSSIBLE:
            scores[each.name] = Score(-math.inf, 0.0, "values that it rules out", True)
        elif settings.exact or each.table.bounds:
            raise UnsupportedError(f"{each.name!r} has no evidence. {' '.join(posterior.warnings)}")
        else:
            warnings.append(
                f"The evidence of {each.name!r} was estimated from simulations, since its density "
                f"gave none. {' '.join(posterior.warnings)}".strip()
            )
    warnings += _masses_beside_densities([each for each in candidates if each.name in scores])
    if len(scores) < len(candidates):
        scores = _completed(scores, candidates, settings, rng, job)
    return scores, warnings


def _completed(
    exact: Mapping[str, Score],
    candidates: Sequence[Candidate],
    settings: _Settings,
    rng: np.random.Generator,
    job: jobs.Job,
) -> dict[str, Score]:
    """The classifier ties the other models to the best of those whose evidence is known."""
    if candidates[0].table.bounds:
        raise UnsupportedError(
            "fa.between needs the models' densities. Leave out exact=False, or write the censoring "
            "into the simulators and observe what they report."
        )
    known = [name for name, score in exact.items() if score.log > -math.inf]
    anchor = max(known, key=lambda name: exact[name].log, default=None)
    chosen = [each for each in candidates if each.name == anchor or each.name not in exact]
    simulators = [settings.simulator(each, number) for number, each in enumerate(chosen)]
    limits, seconds = list(map(settings.limit, chosen)), job.seconds + settings.seconds
    estimates = bayes_factors(simulators, limits, seconds, rng, job)
    found = {each.name: estimate for each, estimate in zip(chosen, estimates, strict=True)}
    shift, error = 0.0, 0.0
    if anchor is not None:
        shift = exact[anchor].log - found[anchor].log_factor
        error = math.hypot(exact[anchor].error, found[anchor].error)
    return {
        name: Score(each.log_factor + shift, math.hypot(each.error, error), each.misfit, False)
        for name, each in found.items()
    } | dict(exact)


def _masses_beside_densities(candidates: Sequence[Candidate]) -> list[str]:
    for site in candidates[0].data if candidates else ():
        masses = {each.count_of_masses(site): each.name for each in candidates}
        if len(masses) > 1:
            return [
                f"Some values of {label(site)} are discrete in {masses[max(masses)]!r} and "
                f"continuous in {masses[min(masses)]!r}, so a probability is compared with a "
                "density. That holds only if they were rounded to whole numbers, and the density "
                "changes little from one to the next. Otherwise give them with fa.between."
            ]
    return []


def _comparison(
    scores: Mapping[str, Score], prior: Mapping[str, float], warnings: Sequence[str]
) -> Comparison:
    names, logs = list(scores), np.array([score.log for score in scores.values()])
    errors = np.array([score.error for score in scores.values()])
    with np.errstate(divide="ignore"):
        log_posterior = logs + np.log([prior[name] for name in names])
    if np.isneginf(log_posterior).all():
        raise InvalidValueError(
            "None of the models could have made these data: each one with a prior probability "
            "rules them out. Check the values and their units."
        )
    if all(score.misfit for score in scores.values()):
        likeliest = names[np.argmax(log_posterior)]
        warnings = [
            "None of the models could have made these data, so the probabilities say only which "
            f"is least wrong. {likeliest!r} fails on {scores[likeliest].misfit}. Check the values "
            "and their units, widen the priors, or add another model.",
            *warnings,
        ]
    contenders = log_posterior + 2 * errors > np.max(log_posterior - 2 * errors) - 3
    if contenders.sum() > 1 and (largest := errors[contenders].max()) > LARGE_ERROR:
        warnings = [
            *warnings,
            f"The log Bayes factors have standard errors of up to {largest:.2g}, so the "
            "probabilities are rough. Allow more simulations= and seconds=.",
        ]
    anchored = any(score.exact and score.log > -math.inf for score in scores.values())
    return Comparison(
        dict(zip(names, scipy.special.softmax(log_posterior).tolist(), strict=True)),
        dict(prior),
        dict(zip(names, (logs - logs.max()).tolist(), strict=True)),
        {name: s.log if anchored or s.exact else None for name, s in scores.items()},
        {name: score.error for name, score in scores.items()},
        {name: score.exact for name, score in scores.items()},
        {name: score.misfit for name, score in scores.items()},
        tuple(warnings),
    )


def _checked_models(models: Mapping[str, Fitted | Task]) -> dict[str, Fitted | Task]:
    if not isinstance(models, Mapping):
        raise InvalidTypeError(
            "compare takes a mapping of names to models, such as {'plain': task, 'trend': other}, "
            f"not {type(models).__name__}."
        )
    if not 0 < len(models) <= MOST_MODELS:
        raise InvalidValueError(f"compare takes 1 to {MOST_MODELS} models, not {len(models):,}.")
    for name, model in models.items():
        if not isinstance(model, Fitted):
            instance(f"The model {name!r}, unless it is trained,", model, Task, "fa.compile")
    return dict(models)


def _checked_prior(prior: Mapping[str, float] | None, names: list[str]) -> dict[str, float]:
    if prior is None:
        return dict.fromkeys(names, 1 / len(names))
    if not hasattr(prior, "keys"):
        raise InvalidTypeError(f"prior must map the models' names to probabilities, not {prior!r}.")
    given = dict(prior)
    if given.keys() != set(names):
        raise InvalidValueError(
            f"prior must have the names of the models, {names}, and it has {list(given)}."
        )
    values = list(given.values())
    if not all(isinstance(p, numbers.Real) and 0 <= p < math.inf for p in values) or not any(
        values
    ):
        raise InvalidValueError(
            f"prior must hold finite numbers that are not negative or all zero; got {given}."
        )
    return {name: float(given[name] / sum(values)) for name in names}
