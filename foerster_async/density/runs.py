"""Runs some sites of a simulator under an interpreter: in batches if it can, else row by row."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Rows
from foerster_async.compiler.plan import Plan
from foerster_async.compiler.task import Task
from foerster_async.density.factorization import Factorization
from foerster_async.errors import FoersterError, SimulationError
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.replay import Part, as_column, join
from foerster_async.simulation.row_loop import each_row
from foerster_async.simulation.rows import Row
from foerster_async.simulation.seeding import Seeding

ROWS_AT_ONCE = 64


@dataclass
class Runner:
    task: Task
    terms: Factorization
    job: Job
    check: Callable[[], None]
    seeding: Seeding
    drops: bool
    """Failed rows were left out of training, so they are impossible."""

    def run(
        self,
        interpret: Callable[[Rows], Interpreter],
        totals: Array,
        wanted: Collection[int],
        given: Collection[int] = (),
        rng: np.random.Generator | None = None,
        keep: Sequence[Name] = (),
        exploring: bool = False,
    ) -> dict[Name, Array]:
        """The columns in `keep`, which mean nothing in rows whose total ends at -inf.

        The `wanted` sites are run, and their ancestors as far as those `given`. Without `rng` all
        noise is zero. While `exploring`, values may lie far beyond any that the simulator was
        written for, so an arithmetic error only means that they are impossible.
        """
        plan, count = self.terms.plan(wanted, given), len(totals)
        if plan is not None and self.terms.runs_jax:
            self.terms.program.require_runnable()
        pieces: list[Part] = []
        size = ROWS_AT_ONCE if plan is None else plan.rows(self.task.noise_width)
        for start in range(0, count, size):
            self.check()
            rows = slice(start, min(start + size, count))
            if plan is None:
                noise = self._noise(rows.stop - start, rng)
                pieces += self._rows(interpret, totals, rows, noise, wanted, keep, exploring)
            else:
                pieces += self._batch(plan, interpret, totals, rows, rng, keep)
        totals[np.isnan(totals)] = -np.inf
        if not keep or not pieces:
            return {}
        whole = len(pieces) > 1 or pieces[0][0] != slice(0, count)
        return join(count, [*pieces, pieces[0]] if whole else pieces)

    def _user_settings(self) -> contextlib.AbstractContextManager[Any]:
        """The user's own JAX steps run as they do in a simulation. Nothing else needs them."""
        return self.job.settings.applied() if self.terms.runs_jax else contextlib.nullcontext()

    def _noise(self, count: int, rng: np.random.Generator | None) -> Array:
        shape = count, self.task.noise_width
        return np.broadcast_to(0.0, shape) if rng is None else rng.standard_normal(shape)

    def _batch(
        self,
        plan: Plan,
        interpret: Callable[[Rows], Interpreter],
        totals: Array,
        rows: slice,
        rng: np.random.Generator | None,
        keep: Sequence[Name],
    ) -> list[Part]:
        interpreter, count = interpret(rows), rows.stop - rows.start
        try:
            with self._user_settings():
                noise = self._noise(count, None)
                drawn = plan.run(self.terms.sites, _OwnNoise(interpreter, rng), noise)
        except FoersterError:
            raise
        except (ArithmeticError, RuntimeError, ValueError):
            # One singular matrix, or one solver that gives up, fails its whole batch.
            self.check()
            if count == 1:
                totals[rows] = -np.inf
                return []
            halves = slice(rows.start, middle := rows.start + count // 2), slice(middle, rows.stop)
            return [
                p for half in halves for p in self._batch(plan, interpret, totals, half, rng, keep)
            ]
        return [(rows, {name: drawn[self.task.sites[name].index] for name in keep})]

    def _rows(
        self,
        interpret: Callable[[Rows], Interpreter],
        totals: Array,
        rows: slice,
        noise: Array,
        wanted: Collection[int],
        keep: Sequence[Name],
        exploring: bool,
    ) -> list[Part]:
        task = self.task
        last = task.ordered_sites[min(max(wanted), self.terms.own - 1)].name

        async def run_row(index: int, has_loop: bool) -> Mapping[Name, Any] | None:
            if not has_loop:
                self.check()
            row = Row(task, self.seeding, index, noise[index - rows.start])
            try:
                await row.run(has_loop, interpret(index), last)
            except Exception as error:
                if not self._forgives(error, exploring):
                    raise
                totals[index] = -np.inf
            return {name: row.values[name] for name in keep} if totals[index] > -np.inf else None

        done = each_row(range(rows.start, rows.stop), run_row, self.job)
        filler = next(filter(None, done), None)
        if filler is None:
            return []
        single = {name: not task.sites[name].shape or task.sites[name].raw for name in keep}
        return [
            (rows, {n: as_column([(row or filler)[n] for row in done], single[n]) for n in keep})
        ]

    def _forgives(self, error: Exception, exploring: bool) -> bool:
        if isinstance(error, FoersterError) and not isinstance(error, SimulationError):
            return False
        return self.drops or (exploring and isinstance(error, ArithmeticError | ValueError))


class _OwnNoise(Interpreter):
    """Draws noise only for the sites that are run, which may be few of a long row."""

    def __init__(self, inner: Interpreter, rng: np.random.Generator | None) -> None:
        super().__init__(inner.rows, inner.given)
        self._inner = inner
        self._rng = rng

    def deterministic(self, site: Any, value: Any) -> Any:
        return self._inner.deterministic(site, value)

    def sample(self, site: Any, distribution: Any, noise: Any) -> Any:
        fresh = noise if self._rng is None else self._rng.standard_normal(noise.shape)
        return self._inner.sample(site, distribution, fresh)
