"""`fa.prepare`: compile ahead, so that the first real call is fast."""

from collections.abc import Iterable

import numpy as np

from foerster_async.backends.contract import Backend
from foerster_async.compiler.task import Task
from foerster_async.inference.drawing import draw
from foerster_async.inference.query import usable
from foerster_async.model.names import Name
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.bank import Bank
from foerster_async.simulation.tables import Table
from foerster_async.training.budget import Budget
from foerster_async.training.fitted import Fitted
from foerster_async.training.train import train


async def prepare(
    model: Fitted | Task,
    backend: Backend | None = None,
    *,
    draws: int | Iterable[int] = 1000,
    simulations: int | Bank | None = None,
) -> None:
    """Compile what `infer` needs for these numbers of `draws`.

    Given a task, also compile what `train(task, backend, simulations=simulations)` needs, by
    training for one update. Cancellation propagates once the compilation under way has ended.
    """
    if isinstance(model, Task):
        model = await train(model, backend, simulations=simulations, budget=Budget(updates=1))
    fitted = usable(model)
    counts = [
        whole_number("draws", n, low=1) for n in (draws if isinstance(draws, Iterable) else [draws])
    ]

    def work(job: jobs.Job) -> None:
        for count in counts:
            for names in _usual_conditionings(fitted):
                rngs = [generator(0, Stream.INFER)]
                draw(fitted, _typical(fitted, names), count, rngs, fitted.problem.derived, job)

    await jobs.run(work)


def _usual_conditionings(fitted: Fitted) -> Iterable[Iterable[Name]]:
    problem = fitted.problem
    unknown = set(problem.targets or list(problem.schema)[:1]) - set(problem.known_inputs)
    return problem.conditionings or [problem.known_inputs, problem.schema.keys() - unknown]


def _typical(fitted: Fitted, names: Iterable[Name]) -> Table:
    centre = np.zeros((1, fitted.codec.slots.count))
    values = {name: fitted.codec.decode(centre, name) for name in names}
    return Table(1, values, {name: np.ones(value.shape, bool) for name, value in values.items()})
