"""Costly rows wait beside a checkpoint until training ends, so that an interruption loses none."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from foerster_async.compiler.task import Task
from foerster_async.simulation.store import Store
from foerster_async.training.data import streams
from foerster_async.training.fitted import FAILURE, Fitted, Provenance


def with_kept_rows(
    task: Task, plan: Provenance, checkpoint: Path | None, train: Callable[[Store | None], Fitted]
) -> Fitted:
    """`train` gets a store for the rows that it has to simulate one by one, if there are any."""
    if checkpoint is None or plan.bank is not None or streams(task):
        return train(None)
    parent = checkpoint.with_name(f"{checkpoint.name}.rows")
    folder = parent / f"{task.fingerprint[:12]}-{plan.seed:x}"
    with contextlib.closing(Store(folder, task, plan.seed, plan.failures)) as store:
        fitted = train(store)
    if fitted.outcome != FAILURE:  # such a model has to be resumed
        # A later run must not mistake them for its own: a fingerprint cannot see changed globals.
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # another task's rows are still there
            parent.rmdir()
    return fitted
