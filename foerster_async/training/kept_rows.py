"""Stores costly rows beside a checkpoint during training, so that an interruption loses none."""

import contextlib
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from foerster_async.compiler.task import Task
from foerster_async.errors import StorageError
from foerster_async.fitted.model import FAILURE, Fitted, Provenance
from foerster_async.simulation.store import Store
from foerster_async.training.data import streams


def with_kept_rows(
    task: Task,
    provenance: Provenance,
    checkpoint: Path | None,
    train: Callable[[Store | None], Fitted],
) -> Fitted:
    """`train` gets a store for the rows that it has to simulate one by one, if there are any."""
    if checkpoint is None or provenance.bank is not None or streams(task):
        return train(None)
    parent = checkpoint.with_name(f"{checkpoint.name}.rows")
    with contextlib.closing(_own_store(parent, task, provenance)) as store:
        fitted = train(store)
    if fitted.outcome != FAILURE:  # such a model has to be resumed
        shutil.rmtree(store.path, ignore_errors=True)
        with contextlib.suppress(OSError):  # another task's rows are still there
            parent.rmdir()
    return fitted


def _own_store(parent: Path, task: Task, provenance: Provenance) -> Store:
    """The store of an interrupted run of this task, whatever its fingerprint was, or a new one."""
    for folder in sorted(parent.glob(f"*-{provenance.seed:x}")):
        with contextlib.suppress(StorageError):
            return Store(folder, task, provenance.seed, provenance.failures)
    return Store(
        parent / f"{secrets.token_hex(6)}-{provenance.seed:x}",
        task,
        provenance.seed,
        provenance.failures,
    )
