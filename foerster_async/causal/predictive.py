"""`fa.predictive`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from foerster_async.causal.draws import Columns, Draws, require_room
from foerster_async.causal.finite_check import FiniteCheck
from foerster_async.causal.lifting import lift
from foerster_async.causal.lineage import observed_trials
from foerster_async.errors import InvalidTypeError
from foerster_async.inference.drawing import derive
from foerster_async.inference.posterior import Posterior
from foerster_async.model.names import Name
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.seeds import Stream, resolve_seed
from foerster_async.simulation.replay import Replay
from foerster_async.simulation.seeding import Seeding


async def predictive(
    posterior: Posterior, future: Callable[[Mapping[Name, Any]], Any], *, seed: int | None = None
) -> Draws:
    """Run another simulator once for each draw of a posterior, with fresh noise.

    `future(draw)` gives the simulator's generator: `lambda draw: forecast(draw["z"])`. A draw has
    every variable and derived value, observed or not. The result maps that simulator's sites to
    arrays, draws first. A run that fails is an error. Cancellation propagates.
    """
    instance("posterior", posterior, Posterior, "fa.infer")
    if not callable(future):
        raise InvalidTypeError(
            f"predictive takes a function of one draw, not {type(future).__name__}. Write "
            "lambda draw: forecast(draw['z'])."
        )
    seeding = Seeding(resolve_seed(seed), Stream.PREDICTIVE)

    def work(job: jobs.Job) -> Draws:
        count, columns = posterior.draws, Columns(_everything(posterior, job))
        lifted = lift(future, columns, count, job, simulates=True)
        task, given = lifted.task, lifted.given(columns, count)
        if not lifted.outputs:
            raise InvalidTypeError("The simulator has no sites. Yield sample(name, distribution).")
        require_room(count * sum(math.prod(site.shape) for site in task.ordered_sites))
        # A seed means the same whichever names the function reads.
        skipped = task.sites[lifted.outputs[0]].noise_start
        noise = np.pad(seeding.noise(task.noise_width - skipped, 0, count), ((0, 0), (skipped, 0)))
        run = Replay(task, noise, job, lifted.outputs, None, seeding)
        made = run.everything(task.plan(None, list(given)), lambda rows: FiniteCheck(rows, given))
        return Draws(made, "The prediction", warnings=posterior.warnings)

    return await jobs.run(work)


def _everything(posterior: Posterior, job: jobs.Job) -> Draws:
    """All that the posterior settles. A name that it lacks is an error, never a prior draw."""
    problem, task = posterior.problem, posterior.task
    columns = dict(posterior.columns)
    if task is not None and (missing := [n for n in problem.derived if n not in columns]):
        variables = {name: columns[name] for name in problem.schema if name in columns}
        columns |= derive(task, variables, missing, job)
    absent = {
        **dict.fromkeys(problem.schema, "an embedding is never drawn."),
        **dict.fromkeys(problem.derived, "it is derived, so load the model with task=."),
        **dict.fromkeys(problem.hidden, "it is hidden. Take it out of hidden=, and train again."),
    }
    columns = {name: posterior.without_absent(name, column) for name, column in columns.items()}
    if task is not None:  # only it knows the trials of the hidden sites of an exact posterior
        trials = observed_trials(task, posterior.observation)
        columns |= {name: c[:, : trials[name]] for name, c in columns.items() if name in trials}
    return Draws(columns, "The draw", {n: why for n, why in absent.items() if n not in columns})
