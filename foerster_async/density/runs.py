"""Runs some sites of a simulator under an interpreter: in batches if it can, else row by row."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.interpreter import Interpreter, Rows, Site
from foerster_async.compiler.plan import Plan
from foerster_async.compiler.task import Task
from foerster_async.density.factorization import Factorization, with_noise_of
from foerster_async.errors import FoersterError, SimulationError
from foerster_async.model.distributions import Distribution
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.replay import Part, Replay, join
from foerster_async.simulation.seeding import Seeding

ROWS_AT_ONCE = 64


@dataclass
class Runner:
    """Runs one task, resized to the observation, for one call."""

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
                pieces += self._rows(interpret, totals, rows, rng, wanted, keep, exploring)
            else:
                pieces += self._batch(plan, interpret, totals, rows, rng, keep)
        totals[np.isnan(totals)] = -np.inf
        return join(count, pieces) if keep and pieces else {}

    def _user_settings(self) -> contextlib.AbstractContextManager[Any]:
        """The user's own JAX steps run as they do in a simulation. Nothing else needs them."""
        return self.job.settings.applied() if self.terms.runs_jax else contextlib.nullcontext()

    def _noise(self, count: int, rng: np.random.Generator | None) -> Array:
        widths = (self.terms.sites[index].noise_stop for index in self.terms.priors)
        shape = count, max([self.task.noise_width, *widths])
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
        rng: np.random.Generator | None,
        wanted: Collection[int],
        keep: Sequence[Name],
        exploring: bool,
    ) -> list[Part]:
        last = self.task.ordered_sites[min(max(wanted), self.terms.own - 1)].name
        noise, priors = self._noise(rows.stop - rows.start, rng), self.terms.priors
        rngs = rng.spawn(len(noise)) if rng and priors else [None] * len(noise)

        def interpreter(index: Rows) -> Interpreter:
            assert isinstance(index, int)
            own = interpret(rows.start + index)
            return _OwnNoise(own, rngs[index], priors) if priors else own

        def fail(index: int, error: Exception) -> None:
            if not self._forgives(error, exploring):
                raise error
            totals[rows.start + index] = -np.inf

        seeding = dataclasses.replace(self.seeding, path=(*self.seeding.path, rows.start))
        replay = Replay(self.task, noise, self.job, keep, last, seeding, self.check)
        parts = replay.rows(np.arange(len(noise)), interpreter, fail)
        return [(rows.start + indices, columns) for indices, columns in parts]

    def _forgives(self, error: Exception, exploring: bool) -> bool:
        if isinstance(error, FoersterError) and not isinstance(error, SimulationError):
            return False
        return self.drops or (exploring and isinstance(error, ArithmeticError | ValueError))


class _OwnNoise(Interpreter):
    """Draws noise only for the sites that are run, which may be few of a long row.

    It also puts `priors` in place of the distributions that a plain run yields.
    """

    def __init__(
        self,
        inner: Interpreter,
        rng: np.random.Generator | None,
        priors: Mapping[int, Distribution] | None = None,
    ) -> None:
        super().__init__(inner.rows, inner.given)
        self._inner = inner
        self._rng = rng
        self._priors = priors or {}

    def deterministic(self, site: Site, value: Any) -> Any:
        self._inner.part = self.part
        return self._inner.deterministic(site, value)

    def sample(self, site: Site, distribution: Distribution, noise: Array) -> Any:
        self._inner.part = self.part
        if site.index in self._priors:
            distribution = self._priors[site.index]
            site = with_noise_of(distribution, site)
            noise = np.zeros(site.noise_shape or ())
        if self._rng is not None:
            noise = self._rng.standard_normal(np.shape(noise))
        return self._inner.sample(site, distribution, noise)
