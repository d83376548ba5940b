"""Runs the rounds, and keeps the checkpoint. Imports JAX."""

import dataclasses
from pathlib import Path

import numpy as np

from foerster_async.data.codec import Columns, Slots
from foerster_async.data.failures import Dropped
from foerster_async.data.tables import Table
from foerster_async.fitted.model import Fitted
from foerster_async.model.supports import Finite
from foerster_async.runtime.jobs import Job
from foerster_async.samplers.weights import systematic
from foerster_async.simulation.simulate import Options
from foerster_async.source import (
    diagnostics,
    exploration,
    flows,
    learning,
    population,
    simulations,
    storage,
)
from foerster_async.source.averaging import MASKS, RoundResult, average
from foerster_async.source.randomness import Purpose, effective_sample_size, stream
from foerster_async.source.state import AVERAGING, MOVED, Round, SourceState, traced_rows
from foerster_async.training.checkpoints import Checkpoint
from foerster_async.training.data import streams
from foerster_async.training.feed import mask_sampler

SUMMARY_DRAWS = 4096
"""From the source, for its moments and its warnings."""


class Rounds:
    """Carries `state` to its end. However that ends, `checkpoint` has the work done so far."""

    def __init__(
        self, state: SourceState, options: Options, checkpoint: Path | None, job: Job
    ) -> None:
        assert state.task is not None and state.observations is not None
        self._task, self._table, self._settings = state.task, state.observations, state.settings
        self._traced = streams(state.task)
        self._options = dataclasses.replace(options, phase=None if self._traced else "simulate")
        self._checkpoint, self._job = Checkpoint(checkpoint, job), job
        self._seconds_before = state.history[-1].seconds if state.history else 0.0
        self._width = Slots(state.problem).count
        self._state = self._written = state
        self._store = simulations.MemoryStore(self._task, state.pieces, self._keep_if_due)

    def finish(self) -> SourceState:
        with self._checkpoint.on_interruption(self._keep):
            while not self._state.finished:
                if self._state.checked < len(self._state.history):
                    self._check()
                    self._keep()
                    self._report(always=True)
                elif self._state.wants_round:
                    self._learn()
                else:
                    self._finish_rounds()
        self._keep()
        self._report(always=False)
        return self._state

    def _learn(self) -> None:
        state, settings, job = self._state, self._settings, self._job
        number = len(state.history) + 1
        # A round's check simulates the first rows of the next round. Those count towards its own
        # simulations, so the first round, which inherits none, trains on fewer.
        count, explore = (
            settings.simulations - (number == 1) * settings.check_rows,
            exploration.wanted(state),
        )
        rows, dropped = self._simulate(count, explore)
        rng = stream(settings.seed, Purpose.LEARN, number)
        real = self._some_observations(rng)
        if settings.method in AVERAGING:
            step = average(state, rows, real, rng, job)
        else:
            from foerster_async.source.baselines import descend

            step = descend(state, rows, real, rng, job)
        draws = flows.sample(step.flow, SUMMARY_DRAWS, rng, job)
        numeric = [n for n in draws if not isinstance(state.problem.schema[n].support, Finite)]
        with np.errstate(all="ignore"):
            mean, sd = ({n: np.asarray(f(draws[n], 0)) for n in numeric} for f in (np.mean, np.std))
        # The first rows are the source's own, also in a round that explores.
        own = population.pick(rows, slice(settings.check_rows if explore else None))
        before = exploration.robust_moments(state.problem, own)
        size = exploration.step_size(before, exploration.robust_moments(state.problem, draws))
        moving = explore or (size > MOVED if step.moving is None else step.moving)
        spent = number * settings.simulations
        entry = Round(
            number, None, moving, size, step.gap, step.revealed, explore, mean, sd, spent, 0.0
        )
        self._state = dataclasses.replace(
            state,
            start={},
            margins=state.margins if state.history else diagnostics.margins(state.problem, rows),
            initial_moments=state.initial_moments if state.history else before,
            flow=step.flow,
            posterior=step.posterior,
            reusable_rows=self._reusable_rows(rows, step, rng),
            pieces=(),
            dropped=state.dropped + dropped,
            history=(*state.history, entry),
        )
        self._store.pieces.clear()

    def _check(self) -> None:
        """Compare the newest source with the observations."""
        rows, _ = self._simulate(self._settings.check_rows)
        state = self._state
        *earlier, entry = state.history
        assert state.flow is not None
        rng = stream(self._settings.seed, Purpose.CHECK, entry.round)
        accuracy = diagnostics.c2st(flows.under_any_source(state.problem), self._table, rows, rng)
        compared = min(self._table.rows, population.length(rows))
        best = min((e.c2st for e in earlier if e.c2st is not None), default=0)
        improved = (accuracy or 1) < best - 4 * diagnostics.standard_error(compared)
        notes = []
        if mismatch := diagnostics.mismatched(accuracy, compared):
            notes.append(
                "Simulations from the source do not match the observations: a classifier tells "
                f"them apart {accuracy:.0%} of the time. Unless more rounds mend that, the "
                "simulator cannot make such data with targets inside their supports."
            )
        draws = flows.sample(state.flow, SUMMARY_DRAWS, rng, self._job)
        notes += diagnostics.boundary_warnings(state.problem, draws, state.margins, mismatch)
        seconds = self._seconds_before + self._job.seconds
        moving = bool(entry.moving or improved)
        entry = dataclasses.replace(entry, c2st=accuracy, moving=moving, seconds=seconds)
        self._state = dataclasses.replace(
            state, history=(*earlier, entry), checked=entry.round, notes=tuple(notes)
        )

    def _finish_rounds(self) -> None:
        fitted = self._final_posterior() if self._settings.method in AVERAGING else None
        self._state = dataclasses.replace(self._state, fitted=fitted, finished=True)

    def _final_posterior(self) -> Fitted:
        """The last E-step's posterior was under the source before. This one is under the last."""
        state, settings = self._state, self._settings
        if self._traced:
            count = max(settings.simulations, traced_rows(state.problem, 4 * settings.simulations))
            rows, _ = self._simulate(count)
        else:
            rows = population.join(state.reusable_rows, self._simulate(settings.check_rows)[0])
        rng = stream(settings.seed, Purpose.CLOSE, len(state.history))
        problem, real = flows.under_any_source(state.problem), self._some_observations(rng)
        usual, _ = mask_sampler(Slots(problem)).draw(rng, 2 * MASKS)
        masks = np.concatenate([learning.masks_of(problem, real, MASKS), usual])
        before, filled = state.posterior or state.flow, population.completed(real, rows)
        fitted = learning.fit_posterior(
            problem, before, rows, filled, masks, settings, rng, self._job, last=True
        )
        provenance = dataclasses.replace(
            fitted.provenance, failures=settings.failures, dropped=state.dropped
        )
        return dataclasses.replace(fitted, provenance=provenance, task=self._task)

    def _reusable_rows(self, rows: Columns, step: RoundResult, rng: np.random.Generator) -> Columns:
        """Costly rows, resampled to follow the new source. They train the final posterior."""
        state = self._state
        if self._traced or state.flow is None or self._settings.method not in AVERAGING:
            return {}
        values = flows.as_table({name: rows[name] for name in state.problem.targets})
        new, old = (flows.log_density(flow, values, self._job) for flow in (step.flow, state.flow))
        with np.errstate(all="ignore"):
            weights = np.nan_to_num(np.exp(np.minimum(new - old, 5)))
        if weights.sum() < 1:
            return {}
        return population.pick(rows, systematic(weights, int(effective_sample_size(weights)), rng))

    def _simulate(self, count: int, explore: bool = False) -> tuple[Columns, Dropped]:
        return simulations.simulate(
            self._state, count, explore, self._options, self._store, self._job
        )

    def _some_observations(self, rng: np.random.Generator) -> Table:
        return population.some(self._table, self._settings.most_observations(self._width), rng)

    def _report(self, always: bool) -> None:
        entry, settings = self._state.history[-1], self._settings
        total = None if settings.until_settled else settings.rounds
        self._job.report("round", entry.round, total, entry.c2st, always=always)

    def _keep_if_due(self) -> None:
        if self._checkpoint.is_due:
            self._keep()

    def _keep(self) -> None:
        if len(self._state.pieces) != len(self._store.pieces):
            self._state = dataclasses.replace(self._state, pieces=tuple(self._store.pieces))
        state = self._state
        self._checkpoint.write(lambda: storage.freeze(state), state is not self._written)
        self._written = state
