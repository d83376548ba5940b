"""Runs the rounds, and keeps the checkpoint. Imports JAX."""

import dataclasses
from pathlib import Path

import numpy as np

from foerster_async.data.codec import Columns, Slots
from foerster_async.data.failures import KEPT_EXAMPLES, Dropped
from foerster_async.data.tables import Table
from foerster_async.fitted.model import Fitted
from foerster_async.model.supports import Finite
from foerster_async.runtime.jobs import Job
from foerster_async.simulation.simulate import Options
from foerster_async.source import (
    batches,
    diagnostics,
    exploration,
    flows,
    learning,
    population,
    storage,
)
from foerster_async.source.averaging import MASKS, Step, average
from foerster_async.source.randomness import Use, effective_size, resample, stream
from foerster_async.source.state import AVERAGING, MOVED, Round, State, free_rows
from foerster_async.training.checkpoints import Checkpoint
from foerster_async.training.data import streams
from foerster_async.training.feed import mask_sampler

SUMMARY_DRAWS = 4096


class Run:
    """Carries `state` to its end. However that ends, `checkpoint` has the work done so far."""

    def __init__(self, state: State, options: Options, checkpoint: Path | None, job: Job) -> None:
        assert state.task is not None and state.observations is not None
        self._task, self._table, self._plan = state.task, state.observations, state.plan
        self._free = streams(state.task)
        self._options = dataclasses.replace(options, phase=None if self._free else "simulate")
        self._checkpoint, self._job = Checkpoint(checkpoint, job), job
        self._seconds_before = state.history[-1].seconds if state.history else 0.0
        self._width = Slots(state.problem).count
        self._state = self._written = state
        self._ledger = batches.Ledger(self._task, state.pieces, self._now_and_then)

    def finish(self) -> State:
        with self._checkpoint.on_interruption(self._keep):
            while not self._state.finished:
                if self._state.checked < len(self._state.history):
                    self._check()
                    self._keep()
                    self._report(always=True)
                elif self._state.wants_round:
                    self._learn()
                else:
                    self._close()
        self._keep()
        self._report(always=False)
        return self._state

    def _learn(self) -> None:
        state, plan, job = self._state, self._plan, self._job
        number = len(state.history) + 1
        # Each round also pays for the first rows of the next, so the first round starts short.
        count, explore = (
            plan.simulations - (number == 1) * plan.check_rows,
            exploration.wanted(state),
        )
        rows, dropped = self._simulate(count, explore)
        rng = stream(plan.seed, Use.LEARN, number)
        real = self._some_observations(rng)
        if plan.method in AVERAGING:
            step = average(state, rows, real, rng, job)
        else:
            from foerster_async.source.baselines import descend

            step = descend(state, rows, real, rng, job)
        draws = flows.sample(step.flow, SUMMARY_DRAWS, rng, job)
        numeric = [n for n in draws if not isinstance(state.problem.schema[n].support, Finite)]
        with np.errstate(all="ignore"):
            mean, sd = ({n: np.asarray(f(draws[n], 0)) for n in numeric} for f in (np.mean, np.std))
        # The first rows are the source's own, also in a round that explores.
        own = population.pick(rows, slice(plan.check_rows if explore else None))
        before = exploration.outline(state.problem, own)
        size = exploration.step_size(before, exploration.outline(state.problem, draws))
        moving = explore or (size > MOVED if step.moving is None else step.moving)
        spent = number * plan.simulations
        entry = Round(
            number, None, moving, size, step.gap, step.revealed, explore, mean, sd, spent, 0.0
        )
        self._state = dataclasses.replace(
            state,
            start={},
            reach=state.reach if state.history else diagnostics.reach(state.problem, rows),
            origin=state.origin if state.history else before,
            flow=step.flow,
            posterior=step.posterior,
            spare=self._spare(rows, step, rng),
            pieces=(),
            dropped=_total(state.dropped, dropped),
            history=(*state.history, entry),
        )
        self._ledger.pieces.clear()

    def _check(self) -> None:
        """Compare the newest source with the observations."""
        rows, _ = self._simulate(self._plan.check_rows)
        state = self._state
        *earlier, entry = state.history
        assert state.flow is not None
        rng = stream(self._plan.seed, Use.CHECK, entry.round)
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
        notes += diagnostics.piles(state.problem, draws, state.reach, mismatch)
        seconds = self._seconds_before + self._job.seconds
        moving = bool(entry.moving or improved)
        entry = dataclasses.replace(entry, c2st=accuracy, moving=moving, seconds=seconds)
        self._state = dataclasses.replace(
            state, history=(*earlier, entry), checked=entry.round, notes=tuple(notes)
        )

    def _close(self) -> None:
        fitted = self._final_posterior() if self._plan.method in AVERAGING else None
        self._state = dataclasses.replace(self._state, fitted=fitted, finished=True)

    def _final_posterior(self) -> Fitted:
        """The last E-step's posterior was under the source before. This one is under the last."""
        state, plan = self._state, self._plan
        if self._free:
            count = max(plan.simulations, free_rows(state.problem, 4 * plan.simulations))
            rows, _ = self._simulate(count)
        else:
            rows = population.join(state.spare, self._simulate(plan.check_rows)[0])
        rng = stream(plan.seed, Use.CLOSE, len(state.history))
        problem, real = flows.under_any_source(state.problem), self._some_observations(rng)
        usual, _ = mask_sampler(Slots(problem)).draw(rng, 2 * MASKS)
        masks = np.concatenate([learning.masks_of(problem, real, MASKS), usual])
        before, filled = state.posterior or state.flow, population.completed(real, rows)
        fitted = learning.fit_posterior(
            problem, before, rows, filled, masks, plan, rng, self._job, last=True
        )
        origin = dataclasses.replace(
            fitted.provenance, failures=plan.failures, dropped=state.dropped
        )
        return dataclasses.replace(fitted, provenance=origin, task=self._task)

    def _spare(self, rows: Columns, step: Step, rng: np.random.Generator) -> Columns:
        """Rows that cost something get a second use, should this round be the last."""
        state = self._state
        if self._free or state.flow is None or self._plan.method not in AVERAGING:
            return {}
        values = flows.as_table({name: rows[name] for name in state.problem.targets})
        new, old = (flows.log_density(flow, values, self._job) for flow in (step.flow, state.flow))
        with np.errstate(all="ignore"):
            weights = np.nan_to_num(np.exp(np.minimum(new - old, 5)))
        if weights.sum() < 1:
            return {}
        return population.pick(rows, resample(weights, int(effective_size(weights)), rng))

    def _simulate(self, count: int, explore: bool = False) -> tuple[Columns, Dropped]:
        return batches.simulate(self._state, count, explore, self._options, self._ledger, self._job)

    def _some_observations(self, rng: np.random.Generator) -> Table:
        return population.some(self._table, self._plan.most_observations(self._width), rng)

    def _report(self, always: bool) -> None:
        entry, plan = self._state.history[-1], self._plan
        total = None if plan.until_settled else plan.rounds
        self._job.report("round", entry.round, total, entry.c2st, always=always)

    def _now_and_then(self) -> None:
        if self._checkpoint.is_due:
            self._keep()

    def _keep(self) -> None:
        if len(self._state.pieces) != len(self._ledger.pieces):
            self._state = dataclasses.replace(self._state, pieces=tuple(self._ledger.pieces))
        state = self._state
        self._checkpoint.write(lambda: storage.freeze(state), state is not self._written)
        self._written = state


def _total(before: Dropped, now: Dropped) -> Dropped:
    examples = (before.examples + now.examples)[:KEPT_EXAMPLES]
    return Dropped(before.count + now.count, before.attempted + now.attempted, examples)
