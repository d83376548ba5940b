"""`fa.infer` and `fa.infer_many`."""

import operator
from collections.abc import Sequence
from typing import Any, overload

from foerster_async.errors import InvalidValueError
from foerster_async.inference.drawing import Drawn, draw
from foerster_async.inference.posterior import Posterior
from foerster_async.inference.query import read_observations, usable
from foerster_async.model.names import Name, Names
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.progress import OnProgress
from foerster_async.runtime.seeds import Stream, generator, resolve_seed
from foerster_async.simulation.frames import stacked_frames
from foerster_async.simulation.tables import Table
from foerster_async.training.fitted import Fitted

MAX_VALUES = 2**32
CHUNK_VALUES, CHUNK_ROWS = 2**20, 2048


async def infer(
    fitted: Fitted,
    observed: Any,
    *,
    draws: int = 1000,
    targets: Names | None = None,
    nan: str = "error",
    seed: int | None = None,
) -> Posterior:
    """Draw everything that `observed`, a mapping of names to values, leaves out.

    A gap is a left-out name, `None`, `pandas.NA` or a masked entry; NaN is one only with
    `nan="missing"`. `targets` narrows what the posterior shows. Cancellation propagates.
    """
    request = _Request(fitted, draws, targets, seed)

    def work(job: jobs.Job) -> Posterior:
        table = read_observations(fitted.problem, observed, nan, job, many=False)
        return request.answer(table, job)[0]

    return await jobs.run_quick(work)


async def infer_many(
    fitted: Fitted,
    observations: Any,
    *,
    draws: int = 1000,
    targets: Names | None = None,
    nan: str = "error",
    seed: int | None = None,
    on_progress: OnProgress | None = None,
) -> "Posteriors":
    """A posterior for each row of a list of mappings, a mapping of columns or a DataFrame.

    Each row has its own gaps. Cancellation propagates.
    """
    request = _Request(fitted, draws, targets, seed)

    def work(job: jobs.Job) -> Posteriors:
        table = read_observations(fitted.problem, observations, nan, job, many=True)
        return request.answer(table, job)

    return await jobs.run(work, on_progress)


class _Request:
    def __init__(self, fitted: Fitted, draws: int, targets: Names | None, seed: int | None) -> None:
        self.fitted = usable(fitted)
        self.draws = whole_number("draws", draws, low=1)
        self.targets = None if targets is None else fitted.problem.names.expand(targets, "targets")
        self.seed = resolve_seed(seed)

    def answer(self, table: Table, job: jobs.Job) -> "Posteriors":
        fitted, shown = self.fitted, self.targets
        each = self.draws * fitted.codec.slots.count
        if each * table.rows > MAX_VALUES:
            raise InvalidValueError(
                f"{table.rows:,} observations of {self.draws:,} draws make {each * table.rows:,} "
                f"numbers, and the limit is {MAX_VALUES:,}. Ask for fewer, or in several calls."
            )
        derived = [name for name in fitted.problem.derived if shown is None or name in shown]
        size = max(min(CHUNK_VALUES // each, CHUNK_ROWS), 1)
        chunks = []
        for start in range(0, table.rows, size):
            rows = range(start, min(start + size, table.rows))
            rngs = [generator(self.seed, Stream.INFER, row) for row in rows]
            part = table.part(slice(rows.start, rows.stop))
            chunks.append(draw(fitted, part, self.draws, rngs, derived, job))
            job.report("infer", rows.stop, table.rows)
        return Posteriors(fitted, chunks, shown)


class Posteriors(Sequence[Posterior]):
    """One posterior for each observation, in order."""

    def __init__(
        self, fitted: Fitted, chunks: list[Drawn], targets: tuple[Name, ...] | None
    ) -> None:
        self._fitted = fitted
        self._chunks = chunks
        self._targets = targets
        self._rows = range(sum(chunk.table.rows for chunk in chunks))

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Posterior: ...
    @overload
    def __getitem__(self, index: slice) -> list[Posterior]: ...
    def __getitem__(self, index: int | slice) -> Posterior | list[Posterior]:
        if isinstance(index, slice):
            return [self[row] for row in self._rows[index]]
        number, row = divmod(self._rows[operator.index(index)], self._chunks[0].table.rows)
        chunk = self._chunks[number]
        return Posterior(
            self._fitted,
            chunk.table.part(slice(row, row + 1)),
            {name: column[row] for name, column in chunk.values.items()},
            self._targets,
            tuple(chunk.warnings.get(row, ())),
        )

    def to_pandas(self) -> Any:
        """One DataFrame of all the draws, whose index is (observation, draw)."""
        return stacked_frames({row: one.to_pandas() for row, one in enumerate(self)}, "observation")

    def __repr__(self) -> str:
        return f"<{len(self):,} posteriors>"
