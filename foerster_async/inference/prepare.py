"""`fa.prepare`: compile ahead, so that the first real call is fast."""

from collections.abc import Iterable, Iterator

import numpy as np

from foerster_async.compiler.interpreter import Interpreter
from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.tables import Table
from foerster_async.data.values import typed
from foerster_async.fitted.model import Fitted
from foerster_async.inference.answering import Request
from foerster_async.inference.drawing import draw
from foerster_async.inference.query import usable
from foerster_async.model.names import Name
from foerster_async.networks.contract import Backend
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.replay import Replay
from foerster_async.training.budget import Budget
from foerster_async.training.train import train

SIMULATED, SECONDS = 4, 10.0


async def prepare(
    model: Fitted | Task,
    backend: Backend | None = None,
    *,
    draws: int | Iterable[int] = 1000,
    simulations: int | Bank | None = None,
) -> None:
    """Compile what `infer` needs for these numbers of `draws`, by answering simulated data.

    Cancellation propagates once the compilation under way has ended.

    Args:
        model: A trained model, or a task. For a task it also compiles what `train` needs, by
            training for one update.
        backend: As it will be given to `train`.
        draws: The number of draws that `infer` will be asked for, or several such numbers.
        simulations: As it will be given to `train`.
    """
    if isinstance(model, Task):
        model = await train(model, backend, simulations=simulations, budget=Budget(updates=1))
    fitted = usable(model)
    counts = [
        whole_number("draws", n, low=1) for n in (draws if isinstance(draws, Iterable) else [draws])
    ]

    if fitted.focus is not None or fitted.likelihood:  # it has no network to compile
        return

    def work(job: jobs.Job) -> None:
        sample = fitted.sample
        for count in counts:
            for names in _usual_conditionings(fitted):
                rngs = [generator(0, Stream.INFER)]
                draw(sample, _typical(sample, names), count, rngs, fitted.problem.derived, job)
        request = Request.of(fitted, min(counts, default=1), None, None, None, SECONDS, 0)
        for table in _simulated(sample, job):
            request.answer(table, job)

    await jobs.run(work)


def _usual_conditionings(fitted: Fitted) -> Iterable[Iterable[Name]]:
    problem = fitted.problem
    unknown = set(problem.targets or list(problem.schema)[:1]) - set(problem.known_inputs)
    return problem.conditionings or [problem.known_inputs, problem.schema.keys() - unknown]


def _simulated(fitted: Fitted, job: jobs.Job) -> Iterator[Table]:
    """One row's data, whole and with a gap, if the batched program can make any. A stored one
    has no design to draw `given` inputs from."""
    task, problem = fitted.runnable, fitted.problem
    if task is None or (problem.given and task.simulator is None) or (plan := task.plan()) is None:
        return
    noise = generator(0, Stream.INFER).standard_normal((SIMULATED, task.noise_width))
    pieces, failed = Replay(task, noise, job, list(problem.schema)).batches(plan, Interpreter, 1)
    row = next((columns for rows, columns in pieces if not failed[rows].any()), None)
    if row is None or not all(problem.schema[n].support.contains(c).all() for n, c in row.items()):
        return
    lengths = {plate.name: plate.most for plate in problem.plates}
    for names in _usual_conditionings(fitted):
        values = {name: typed(row[name], problem.schema[name].support) for name in names}
        present = {name: np.ones(value.shape, bool) for name, value in values.items()}
        yield Table(1, values, present, lengths=lengths)
        data = [n for n in task.schema if n in values and n not in problem.known_inputs]
        last = data[-1] if data and problem.conditionings is None else None
        if last and present[last].size > 1 and not task.schema[last].support.event_axes:
            gap = np.arange(present[last].size).reshape(present[last].shape) > 0
            yield Table(1, values, present | {last: gap}, lengths=lengths)


def _typical(fitted: Fitted, names: Iterable[Name]) -> Table:
    centre = np.zeros((1, fitted.codec.slots.count))
    values = {name: fitted.codec.decode(centre, name) for name in names}
    return Table(1, values, {name: np.ones(value.shape, bool) for name, value in values.items()})
