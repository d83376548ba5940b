"""`fa.predictive`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from foerster_async.causal.conditioned import noise_from
from foerster_async.causal.draws import Draws, require_room
from foerster_async.causal.finite_check import FiniteCheck
from foerster_async.causal.groups import Groups
from foerster_async.causal.lifting import Columns, lift
from foerster_async.causal.replicating import replicate
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.inference.drawing import derive
from foerster_async.inference.posterior import Posterior, require_whole_series
from foerster_async.model.names import Name, NameIndex, Names
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import instance, whole_number
from foerster_async.runtime.progress import OnProgress
from foerster_async.runtime.seeds import Stream, resolve_seed
from foerster_async.simulation.replay import Replay
from foerster_async.simulation.seeding import Seeding

MOST_AHEAD = 100_000
Future = Callable[[Mapping[Name, Any]], object]


async def predictive(
    posterior: Posterior,
    future: Future | None = None,
    *,
    given: object = None,
    ahead: int | None = None,
    targets: Names | None = None,
    seed: int | None = None,
    on_progress: OnProgress | None = None,
) -> Draws:
    """Simulate once for each draw of a posterior, with fresh noise.

    By default it replicates the observed sites, for a check of the fit. The result maps sites to
    arrays, draws first. A run that fails is an error. Cancellation propagates.

    Args:
        posterior: What `infer` gave.
        future: Another simulator to run in place of the posterior's own. It is a function of one
            draw that gives the simulator's generator: `lambda draw: forecast(draw["z"])`.
        given: New values of the known inputs, in the form of an observation. A group whose label
            was observed keeps its own parameters, and any other is drawn from the population. The
            result then has every site.
        ahead: The number of steps by which to continue each `scan` past its observed end. The
            result then has those steps, and `given` holds their inputs.
        targets: The sites to give, in place of those defaults.
        seed: Fixes the noise.
        on_progress: A plain or async function that is given each `Progress`.
    """
    instance("posterior", posterior, Posterior, "fa.infer")
    if future is None:
        require_whole_series(posterior, "fa.predictive, without a simulator of the future,")
    if future is not None and not callable(future):
        raise InvalidTypeError(
            f"predictive takes a function of one draw, not {type(future).__name__}. Write "
            "lambda draw: forecast(draw['z']), or pass new inputs as given=."
        )
    if future is not None and (given is not None or ahead is not None):
        raise InvalidValueError(
            "given= and ahead= are for the posterior's own simulator. Leave the second one out, "
            "or pass it its inputs as arguments."
        )
    steps = None if ahead is None else whole_number("ahead", ahead, low=1, high=MOST_AHEAD)
    fixed = resolve_seed(seed)

    def work(job: jobs.Job) -> Draws:
        if future is None:
            return replicate(posterior, fixed, job, given, steps, targets)
        return _run_other(posterior, future, targets, Seeding(fixed, Stream.PREDICTIVE), job)

    return await jobs.run(work, on_progress)


def _run_other(
    posterior: Posterior, future: Future, targets: Names | None, seeding: Seeding, job: jobs.Job
) -> Draws:
    count, columns = posterior.draws, Columns(_everything(posterior, job))
    lifted = lift(future, columns, count, job, simulates=True)
    task, inputs, outputs = lifted.task, lifted.inputs_from(columns, count), lifted.outputs
    if not outputs:
        raise InvalidTypeError("The simulator has no sites. Yield sample(name, distribution).")
    require_room(count * sum(math.prod(site.shape) for site in task.ordered_sites))
    noise = noise_from(task.sites[outputs[0]], task, seeding, count)
    shown = outputs if targets is None else NameIndex(outputs).expand(targets, "targets")
    run = Replay(task, noise, job, shown, None, seeding, phase="predict")
    made = run.everything(lifted.plan(columns), lambda rows: FiniteCheck(rows, inputs))
    return Draws(made, "The prediction", warnings=posterior.warnings)


def _everything(posterior: Posterior, job: jobs.Job) -> Draws:
    """All that the posterior settles. A name that it lacks is an error, never a prior draw."""
    problem, groups = posterior.problem, Groups(posterior.members)
    columns = {name: groups.padded(name, column) for name, column in posterior.columns.items()}
    if posterior.task is not None and (missing := [n for n in problem.derived if n not in columns]):
        variables = {name: columns[name] for name in problem.schema if name in columns}
        columns |= derive(
            posterior.task.resized(groups.members.table.lengths), variables, missing, job
        )
    reasons = {
        **dict.fromkeys(problem.schema, "an embedding or a list is never drawn."),
        **dict.fromkeys(problem.derived, "it is derived, so load the model with task=."),
        **dict.fromkeys(problem.hidden, "it is hidden. Take it out of hidden=, and train again."),
    }
    absent = {name: why for name, why in reasons.items() if name not in columns}
    return Draws(columns, "The draw", absent, members=groups.members)
