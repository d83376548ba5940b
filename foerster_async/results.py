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
    """A model or a source as bytes that hold data only: no pickle, no code, no device handle.

    Args:
        fitted: What `train` or `estimate_source` gave.
    """
    return storage.freeze(fitted.state) if isinstance(fitted, Source) else files.freeze(fitted)


def thaw(data: bytes, task: Task | None = None, *, device: str | None = None) -> Any:
    """The `Fitted` or `Source` that `freeze` wrote.

    Args:
        data: The bytes.
        task: The task that it was made for. Only resuming, simulating and encoders need it.
        device: Where a model runs. The default is JAX's, unless it was trained with `device="cpu"`.
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise InvalidTypeError(
            f"thaw takes bytes, not {type(data).__name__}. For a file, use load."
        )
    return _thaw(bytes(data), task, device, "The artifact")


async def save(fitted: Fitted | Source, path: PathLike) -> None:
    """Write a model or a source. The file is replaced whole or not at all, even if cancelled.

    Args:
        fitted: What `train` or `estimate_source` gave.
        path: The file to write. Missing folders are made.
    """
    target = as_path("path", path)
    await jobs.run(lambda _: write_atomically(target, freeze(fitted)))


async def load(path: PathLike, task: Task | None = None, *, device: str | None = None) -> Any:
    """Read a saved `Fitted` or `Source`, or a checkpoint. Cancellation propagates.

    Args:
        path: The file.
        task: The task that it was made for. Only resuming, simulating and encoders need it.
        device: Where a model runs. The default is JAX's, unless it was trained with `device="cpu"`.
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

    A model goes on from its selected state, with its scaling and its optimizer's state, and loses
    any validation. A source finishes as it was planned.

    Args:
        fitted: A model or a source that has its task.
        **options: Both take `executor`, `concurrency`, `on_progress` and `checkpoint`, as at first.
            A model takes a `budget` for this run, and `optimizer` and `failures`, which default to
            the last run's. A bank, a holdout bank or a store that it learned from must be given
            again, as `simulations`, `holdout` or `store`. A source takes a number of further
            `rounds`, and its `observations` and `nan` if they were too large to be saved with it.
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
