"""The file that holds the work so far, for training and for source estimation."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from foerster_async.errors import StorageError
from foerster_async.runtime.files import write_atomically
from foerster_async.runtime.jobs import Job

CHECKPOINT_SECONDS = 2.0
WORK_PER_WRITE = 20
"""The gap between checkpoints is at least this many times as long as the last write took."""


class Checkpoint:
    """With no `path` it writes nothing, and is never due."""

    def __init__(self, path: Path | None, job: Job) -> None:
        self._path, self._job = path, job
        self._due = 0.0
        self._unwritable = False

    @property
    def is_due(self) -> bool:
        return self._path is not None and self._job.seconds >= self._due

    def write(self, contents: Callable[[], bytes], progressed: bool = True) -> None:
        """A run that has not `progressed` does not replace the file of an earlier one."""
        if self._path is None or (not progressed and self._path.exists()):
            return
        began = self._job.seconds
        try:
            write_atomically(self._path, contents())
        except StorageError:
            self._unwritable = True
            raise
        now = self._job.seconds
        self._due = now + max(CHECKPOINT_SECONDS, WORK_PER_WRITE * (now - began))

    @contextlib.contextmanager
    def on_interruption(self, write: Callable[[], object]) -> Iterator[None]:
        """Call `write` on an error or a cancellation, which then propagates.

        If the write fails too, an error gets a note of that, and a cancellation gives way to the
        `StorageError`.
        """
        try:
            yield
        except BaseException as error:
            try:
                if self._path is not None and not self._unwritable:
                    write()
            except StorageError as failure:
                if not isinstance(error, Exception):
                    raise
                error.add_note(f"The checkpoint is out of date. {failure}")
            raise
