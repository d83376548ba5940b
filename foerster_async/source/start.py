"""What must hold before anything is simulated, and the draws from `initial`."""

from collections.abc import Mapping

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.compiler.task import Task
from foerster_async.data.codec import Slots
from foerster_async.data.values import outside, typed
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.model.handlers import concrete
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Finite, Support
from foerster_async.networks.contract import Network
from foerster_async.networks.devices import find_device
from foerster_async.simulation.rows import no_simulator, require_parameters
from foerster_async.source import flows
from foerster_async.source.state import AVERAGING, MOST_POOLED_VALUES, Settings

MOST_PARAMETERS = 1024
MOST_BASELINE_SLOTS = 128
TESTED_DRAWS = 10_000


def require_suitable(task: Task, method: str) -> None:
    problem = task.problem
    if task.simulator is None:
        raise no_simulator()
    if not problem.targets:
        raise InvalidValueError(
            "The task has no targets, and they are the parameters whose source is estimated. "
            "Compile it with targets=[...]."
        )
    for name in problem.targets:
        if name in problem.plates_of:
            raise UnsupportedError(
                f"The target {name!r} is inside a repeat, so it is no parameter of a whole "
                "observation. Move it from targets= to hidden=."
            )
    require_parameters(task, problem.targets)
    slots = Slots(problem)
    parameters = int(slots.mask_of(problem.targets).sum())
    if parameters > MOST_PARAMETERS:
        where = "out of targets= and schema=" if task.boundary else "from targets= to hidden="
        raise UnsupportedError(
            f"The targets hold {parameters:,} numbers, and the limit is {MOST_PARAMETERS:,}. Move "
            f"those that need no estimated distribution {where}."
        )
    if method in AVERAGING:
        return
    for name in problem.targets:
        if isinstance(problem.schema[name].support, Finite):
            raise UnsupportedError(
                f"{method!r} follows gradients, and the target {name!r} has labels. Use 'pa'."
            )
    if slots.count > MOST_BASELINE_SLOTS:
        raise UnsupportedError(
            f"{method!r} takes rows of at most {MOST_BASELINE_SLOTS} numbers, and this task's have "
            f"{slots.count:,}. Use 'pa'."
        )


def require_suitable_backend(problem: Problem, settings: Settings) -> None:
    if settings.backend is None:
        return
    if settings.backend.device is not None:
        find_device(settings.backend.device)
    layout = Slots(flows.under_any_source(problem)).layout
    sized = settings.backend.sized(layout, settings.simulations)
    if settings.method == "pa-shared" and type(sized.build(layout)).log_prob is Network.log_prob:
        raise UnsupportedError(
            f"With 'pa-shared' the backend is also the source, and {type(sized).__name__} gives no "
            "density. Use method='pa', whose source is a separate flow."
        )


def require_room_for_draws(problem: Problem, settings: Settings, observations: int) -> None:
    if settings.draws is None:
        return
    slots = Slots(problem)
    rows = min(observations, settings.most_observations(slots.count))
    pooled = slots.count if settings.method == "pa-shared" else slots.mask_of(problem.targets).sum()
    # The network draws whole rows, for one observation at least.
    if settings.draws > (most := MOST_POOLED_VALUES // max(rows * int(pooled), slots.count)):
        raise InvalidValueError(
            f"With draws={settings.draws:,} for each of {rows:,} observations, a round would pool "
            f"more than the limit of {MOST_POOLED_VALUES:,} numbers. Ask for at most {most:,} "
            "draws."
        )


def draw_initial(
    task: Task, initial: object, count: int, rng: np.random.Generator
) -> dict[Name, Array]:
    """`count` draws of each target in `initial`. The simulator's priors draw the others."""
    if initial is None:
        return {}
    if not isinstance(initial, Mapping):
        raise InvalidTypeError(
            f"initial must map targets to distributions, such as {{{task.targets[0]!r}: "
            f"dist.Normal(0, 1)}}; got {type(initial).__name__}."
        )
    given = {
        name: distribution
        for key, distribution in initial.items()
        for name in task.problem.names.members(key, "initial")
    }
    for name in given:
        if name not in task.targets:
            raise InvalidValueError(
                f"initial has {name!r}, which is no target. The targets are {task.targets[:8]}."
            )
    return {
        name: _draws(name, given[name], variable.support, max(count, TESTED_DRAWS), rng)[:count]
        for name, variable in task.schema.items()
        if name in given
    }


def _draws(
    name: Name, given: object, support: Support, count: int, rng: np.random.Generator
) -> Array:
    distribution = concrete(name, given)
    batch = support.shape[: len(support.shape) - len(distribution.event_shape)]
    try:
        fits = np.broadcast_shapes(batch, distribution.batch_shape) == batch
    except ValueError:
        fits = False
    if not fits or batch + distribution.event_shape != support.shape:
        raise InvalidValueError(
            f"initial gives {name!r} a distribution that does not have its shape, {support.shape}: "
            f"{distribution!r}. Give one of that shape, or a scalar one for all its elements."
        )
    if not np.all(distribution.valid()):
        raise InvalidValueError(
            f"initial gives {name!r} {distribution!r}, but it needs {distribution.requirement}."
        )
    values = np.asarray(
        distribution.push(rng.standard_normal((count, *batch, *distribution.noise_shape)))
    )
    numeric = values.dtype.kind in "biuf" or isinstance(support, Finite)
    bad = ~support.contains(values) if numeric else np.ones(values.shape, bool)
    if bad.any():
        row = np.argwhere(bad)[0][0]
        raise InvalidValueError(
            "initial draws outside the support of "
            f"{outside(name, values[row, ...], support, bad[row, ...])} "
            "Start inside it, or widen it in the task's schema=."
        )
    if not isinstance(support, Finite) and (values == values[0]).all(0).any():
        raise InvalidValueError(
            f"initial gives {name!r} a single value, from which a source cannot move. Give it a "
            "distribution with some spread."
        )
    return typed(values, support)
