"""Chooses whether to learn the likelihood of one trial, and on which runs of the simulator."""

import dataclasses
import math
from pathlib import Path

from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.failures import Failures
from foerster_async.density.trials import NotLearnable, Trials, find_trials, trial_plate
from foerster_async.model.names import Name
from foerster_async.networks.contract import Backend
from foerster_async.networks.trials import TrialLikelihood
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.jobs import Job
from foerster_async.training.budget import Holdout
from foerster_async.training.data import FEWEST_ROWS, streams

TRIALS, BATCHED_TRIALS = 100_000, 500_000
"""How many trials are simulated, unless the user asks for more runs than that."""
MANY, MANY_BATCHED = 50, 1000
"""For data sets with more trials than this, a learned likelihood is the default. A network of the
posterior is as good on fewer, and it goes further where fresh rows are free."""
GROUPS_IN_A_RUN = 32
HOLDOUT_SHARE = 0.03


def chosen_trials(
    task: Task,
    backend: Backend | None,
    simulations: int | Bank | None,
    failures: Failures | None,
    store: Path | None,
    job: Job,
) -> Trials | None:
    """The trials to learn, or None if a network of the posterior is to be trained."""
    drops = (
        simulations.dropped.count if isinstance(simulations, Bank) else failures and failures.drop
    )
    if isinstance(backend, TrialLikelihood):
        if drops:
            raise NotLearnable("dropping failed runs changes the prior in a way that it cannot see")
        return find_trials(task, job)
    has_whole_rows = isinstance(simulations, Bank) or (store and (store / "rows").exists())
    if backend is not None or drops or has_whole_rows or task.compilation.awaits:
        return None
    try:
        plate = trial_plate(task)
        most = math.prod(each.most for each in task.problem.plates_of[plate.sites[0]])
        return find_trials(task, job) if most > (MANY_BATCHED if streams(task) else MANY) else None
    except NotLearnable:
        return None


def runs_for(trials: Trials, simulations: int | Bank | None) -> tuple[Task, int | Bank | None]:
    """The task at the lengths to simulate, and its number of runs.

    Trials with inputs of their own teach the most. So a run gets only as many as are needed to
    reach the total, and it gets more groups before it gets more trials in each.
    """
    task = trials.task
    if isinstance(simulations, Bank) or (simulations is None and task.compilation.awaits):
        return task, simulations
    total, axes = BATCHED_TRIALS if streams(task) else TRIALS, trials.outputs[0].site.plates
    if simulations is None:
        runs = total // min(math.prod(axis.most for axis in axes[:-1]), GROUPS_IN_A_RUN)
    else:
        runs = whole_number("simulations, unless it is a Bank,", simulations, low=FEWEST_ROWS)
    lengths: dict[Name, int] = {}
    for axis in axes:
        lengths[axis.name] = min(max(total // (runs * math.prod(lengths.values())), 1), axis.most)
    return task.resized(lengths), runs


def holdout_for(trials: Trials, simulations: int | Bank | None, holdout: Holdout) -> Holdout:
    """These small networks hardly overfit, so by default few runs are kept from them."""
    chosen = holdout.fraction is not None or holdout.simulations is not None
    if chosen or isinstance(simulations, Bank) or streams(trials.task):
        return holdout
    return dataclasses.replace(holdout, fraction=HOLDOUT_SHARE)


def folder_for(task: Task, store: Path | None) -> Path | None:
    """Shortened runs are kept apart from whole data sets, and from runs of other lengths."""
    return store and store / "-".join(["trials", *(str(p.most) for p in task.problem.plates)])
