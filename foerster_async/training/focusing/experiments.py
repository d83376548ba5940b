"""From observations to a `Focus`: the rounds of each group that can share its simulations."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.failures import Dropped
from foerster_async.data.numbers import Numbers
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.estimators.posterior import MOST_OUTSIDE
from foerster_async.estimators.prior import Tables
from foerster_async.fitted.focus import Experiment, FocusedObservation, Question, Runs
from foerster_async.model.names import Name, label
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.row_loop import DEFAULT_CONCURRENCY
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.simulate import Options
from foerster_async.training.focusing.aim import Aim
from foerster_async.training.focusing.batches import open_batches
from foerster_async.training.focusing.interception import recording
from foerster_async.training.focusing.parameters import PROBES, SettableSites, find_parameters
from foerster_async.training.focusing.rounds import Allowance, Rounds
from foerster_async.training.focusing.window import Window

FEWEST_SIMULATIONS, MOST_DATA, MOST_NUMBERS = 20, 4096, 2**15
KEPT_VALUES = 2**21
"""Of the runs that a model holds, from which `resume` goes on."""
MOST_PRIOR_ERROR = 0.2
UNSETTLED_SHIFT, UNSETTLED_RATIO = 1.0, 2.0
MORE = "Add rounds with fa.resume(fitted, simulations=...)."


@dataclass(frozen=True)
class Setup:
    """What all the experiments of one call are run with."""

    task: Task
    seed: int
    any_seed: bool
    """A store's own seed will do, as on resuming or if the user gave none."""
    options: Options
    store: Path | None
    job: Job
    deadline: float = math.inf


class Outcome(NamedTuple):
    experiment: Experiment
    dropped: Dropped
    notes: list[str]
    settled: bool
    seed: int


def grouped(questions: Sequence[Question]) -> list[list[Question]]:
    """Questions with the same known inputs and lengths, which can share their simulations."""
    groups: list[list[Question]] = []
    for question in questions:
        group = next((each for each in groups if question.shares_inputs(each[0])), None)
        if group is None:
            groups.append([question])
        else:
            group.append(question)
    return groups


def require_focusable(questions: Sequence[Question], simulations: int) -> None:
    """Refuse what would fail later, before any simulation is spent."""
    if simulations < FEWEST_SIMULATIONS + PROBES:
        raise InvalidValueError(
            f"simulations leaves {max(simulations, 0)} runs for an observation, and focusing needs "
            f"at least {FEWEST_SIMULATIONS + PROBES}. A few hundred are usual."
        )
    for question in questions:
        if not len(question.data):
            raise InvalidValueError("observed has no data to focus on. Give the observed values.")
        if len(question.data) > MOST_DATA or len(question.observed) > MOST_NUMBERS:
            raise UnsupportedError(
                f"The observation has {len(question.data):,} numbers, and a run has "
                f"{len(question.observed):,}. Focusing takes at most {MOST_DATA:,} and "
                f"{MOST_NUMBERS:,}. Observe "
                "summaries of the data, and list long latent sites in hidden=."
            )


def parameters_for(task: Task, inputs: Array, observed: Sequence[Array], job: Job) -> SettableSites:
    """At these known inputs, for observations that have the places in `observed`."""
    numbers = Numbers(task.problem)
    known = numbers.values(inputs[None], task.known_inputs)
    return find_parameters(task, known, numbers.names(np.any(observed, 0)), job)


def begin(
    setup: Setup,
    questions: Sequence[Question],
    allowance: Allowance,
    guess: Mapping[Name, Array] | None = None,
) -> Outcome:
    """The first round is from the prior, or else from around the draws in `guess`."""
    first = questions[0]
    task = setup.task.resized(first.lengths)
    parameters = parameters_for(task, first.inputs, [q.observed for q in questions], setup.job)
    rng = generator(0, Stream.FOCUS, 0)
    tables = Tables.of(parameters.reals, parameters.size, rng)
    drawn = parameters.numbers.mask_of(n for n, v in task.schema.items() if v.support.drawable)
    aims = [
        Aim(parameters, tables, q.observed, q.data, q.unknown & drawn & ~parameters.places)
        for q in questions
    ]
    if guess and not guess.keys().isdisjoint(parameters.coordinates):
        window = Window.around(parameters, guess, 1.5, rng)
        aims[0].start_from(window.proposal, window.proposal.means)
    blank = Experiment(first.lengths, first.inputs, parameters.places, (), None, 0, True)
    return _play(setup, parameters, aims, blank, allowance)


def carry_on(setup: Setup, experiment: Experiment, allowance: Allowance) -> Outcome:
    task, earlier = setup.task.resized(experiment.lengths), experiment.observations
    parameters = parameters_for(task, experiment.inputs, [e.observed for e in earlier], setup.job)
    aims = []
    for each in earlier:
        estimate = each.estimate
        aims.append(
            Aim(parameters, estimate.prior.tables, each.observed, estimate.data, each.latent)
        )
        aims[-1].rounds, aims[-1].used = list(each.rounds), [estimate.region.mixture]
        aims[-1].start_from(estimate.region.mixture, estimate.proposal.means)
    return _play(setup, parameters, aims, experiment, allowance)


def _play(
    setup: Setup,
    parameters: SettableSites,
    aims: list[Aim],
    before: Experiment,
    allowance: Allowance,
) -> Outcome:
    task, options, job = parameters.task, setup.options, setup.job
    observed = parameters.numbers.names(np.any([aim.observed for aim in aims], 0))
    recorded, digest = recording(task, observed), _digest(before, aims)
    has_workers = task.plan() is None and (options.executor is not None or task.compilation.awaits)
    workers = options.concurrency or (DEFAULT_CONCURRENCY if task.compilation.awaits else 1)
    allowance = dataclasses.replace(
        allowance,
        simulations=allowance.simulations - parameters.probes,
        deadline=setup.deadline,
        workers=workers if has_workers else None,
    )
    if allowance.simulations < 1:
        raise InvalidValueError(
            "simulations leaves no runs for one of the observations. Allow more."
        )
    seeding = Seeding(setup.seed, Stream.FOCUS, (int(digest[:8], 16),))
    folder = setup.store and setup.store / f"focus-{digest}"
    simulated = recorded or task
    with open_batches(
        simulated, parameters, seeding, setup.any_seed, options, folder, job
    ) as batches:
        may_emulate = recorded is not None and before.emulates_call
        done = before.simulations + parameters.probes
        rounds = Rounds(parameters, aims, batches, before.runs, done, may_emulate, job)
        observations = rounds.play(allowance)
    assert rounds.runs is not None
    experiment = dataclasses.replace(
        before,
        observations=tuple(observations),
        runs=_worth_keeping(rounds.runs, observations),
        simulations=rounds.done,
        emulates_call=rounds.may_emulate,
    )
    rng = generator(batches.seed, Stream.FOCUS, 5)
    notes = [
        note
        for aim, each in zip(aims, observations, strict=True)
        for note in _warnings(parameters, aim, each, rng, job)
    ]
    return Outcome(experiment, batches.dropped, notes, rounds.settled, batches.seed)


def _digest(experiment: Experiment, aims: Sequence[Aim]) -> str:
    """Names the observations' own folder: runs aimed at them must not mix with the prior's."""
    arrays = [experiment.inputs, *(part for aim in aims for part in (aim.observed, aim.data))]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


def _worth_keeping(runs: Runs, observations: Sequence[FocusedObservation]) -> Runs:
    weights = np.max([each.estimate.region.weights(runs.points) for each in observations], 0)
    most = max(KEPT_VALUES // runs.numbers.shape[1], 500)
    return runs.take(np.sort(np.argsort(weights, kind="stable")[-most:]))


def _warnings(
    parameters: SettableSites,
    aim: Aim,
    result: FocusedObservation,
    rng: np.random.Generator,
    job: Job,
) -> list[str]:
    fit, change, notes = result.estimate.fit(rng, job.check), aim.change(0.8), []
    if not fit.plausible:
        notes.append(
            "No run came near the observation, so the simulator may not suit these data. Check "
            f"their values and units, and the priors. If those are right: {MORE}"
        )
    moving = change is None or change.shift > UNSETTLED_SHIFT or change.ratio > UNSETTLED_RATIO
    if moving or fit.outside > MOST_OUTSIDE:
        notes.append(f"The posterior had not settled when the simulations ran out. {MORE}")
    points = result.estimate.proposal.draw(200, rng).clip(-6, 6)
    if result.estimate.prior.error(parameters.reals, points) > MOST_PRIOR_ERROR:
        notes.append(
            "The parameters' priors depend on each other in a way that the model could copy only "
            "roughly. Draw independent sites, and compute the dependent ones from them."
        )
    targets = [n for n in parameters.numbers.names(aim.latent) if n in parameters.task.targets]
    if targets:
        notes.append(
            f"The rounds could not choose {', '.join(map(label, targets[:8]))}, so its posterior "
            "is only a regression on the runs. Draw it before the costly work, or make it smaller."
        )
    return notes
