"""Saving, loading and resuming, for both kinds of result: a `Fitted` and a `Source`."""

from typing import Any, overload

from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.failures import Failures
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.fitted import files
from foerster_async.fitted.model import Fitted
from foerster_async.runtime import jobs, records
from foerster_async.runtime.arguments import instance
from foerster_async.runtime.files import PathLike, as_path, write_atomically
from foerster_async.runtime.progress import OnProgress
from foerster_async.simulation.executors import ExecutorLike
from foerster_async.source import storage
from foerster_async.source.estimate import resume_source
from foerster_async.source.result import Source
from foerster_async.training import train
from foerster_async.training.budget import Budget, Holdout
from foerster_async.training.optimizers import Optimizer


def freeze(fitted: Fitted | Source) -> bytes:
    """A model or a source as bytes that hold data only: no pickle, no code, no device handle."""
    return storage.freeze(fitted.state) if isinstance(fitted, Source) else files.freeze(fitted)


def thaw(data: bytes, task: Task | None = None, *, device: str | None = None) -> Any:
    """The `Fitted` or `Source` that `freeze` wrote. With its `task` it can also be resumed.

    A model runs on `device`, or else on JAX's default one, unless it was trained with
    `device="cpu"`.
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidTypeError(
            f"thaw takes bytes, not {type(data).__name__}. For a file, use load."
        )
    return _thaw(bytes(data), task, device, "The artifact")


async def save(fitted: Fitted | Source, path: PathLike) -> None:
    """Write a model or a source. The file is replaced whole or not at all, even if cancelled."""
    target = as_path("path", path)
    await jobs.run(lambda _: write_atomically(target, freeze(fitted)))


async def load(path: PathLike, task: Task | None = None, *, device: str | None = None) -> Any:
    """`thaw` a saved `Fitted` or `Source`, or a checkpoint. Cancellation propagates.

    `infer`, `sample` and `log_prob` need no `task`.
    """
    target = as_path("path", path)
    return await jobs.run(
        lambda job: _thaw(files.read_file(target), task, device, str(target), job)
    )


@overload
async def resume(
    fitted: Fitted,
    *,
    budget: Budget | None = None,
    simulations: int | Bank | None = None,
    holdout: Holdout | None = None,
    optimizer: "Optimizer | None" = None,
    executor: ExecutorLike = None,
    concurrency: int | None = None,
    store: PathLike | None = None,
    failures: Failures | None = None,
    on_progress: OnProgress | None = None,
    checkpoint: PathLike | None = None,
) -> Fitted: ...
@overload
async def resume(
    fitted: Source,
    *,
    rounds: int | None = None,
    observations: Any = None,
    nan: str = "error",
    executor: ExecutorLike = None,
    concurrency: int | None = None,
    on_progress: OnProgress | None = None,
    checkpoint: PathLike | None = None,
) -> Source: ...
async def resume(fitted: Fitted | Source, **options: Any) -> Fitted | Source:
    """Continue a model or a source. Cancellation writes `checkpoint`, then propagates.

    A model trains for `budget` more, from its selected state, with its scaling and optimizer state.
    Generated rows are made again; a bank that was supplied must be given again, as `simulations`,
    and so must a `holdout` bank. Any validation is cleared.

    A source finishes as it was planned, or runs `rounds` more than it has, on `executor`. It needs
    its `observations` again only if they were too large to be saved with it.
    """
    carry_on: Any = resume_source if isinstance(fitted, Source) else train.resume
    for name in options.keys() - carry_on.__kwdefaults__.keys():
        raise InvalidTypeError(
            f"Resuming a {type(fitted).__name__} takes no {name}=. Its options are "
            f"{', '.join(carry_on.__kwdefaults__)}."
        )
    return await carry_on(fitted, **options)


def _thaw(
    data: bytes, task: Task | None, device: str | None, where: str, job: jobs.Job | None = None
) -> Fitted | Source:
    if task is not None:
        instance("task", task, Task, "fa.compile or fa.boundary")
    if not records.holds(data, storage.KIND):
        return files.thaw(data, task, device, where, job)
    if device is not None:
        raise InvalidValueError(f"{where} is a source, which draws on the host. Leave device= out.")
    return Source(storage.thaw(data, task, where))
