"""The rounds of one experiment: simulate a batch, learn from it, and aim the next."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from foerster_async.errors import SimulationError
from foerster_async.estimators.posterior import Check
from foerster_async.fitted.focus import FocusedObservation, Runs
from foerster_async.model.supports import Array
from foerster_async.runtime.interrupts import Stopped
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.training.focusing.aim import FEWEST_RUNS, Aim
from foerster_async.training.focusing.batches import BatchRunner
from foerster_async.training.focusing.calls import CallEmulator
from foerster_async.training.focusing.interception import NotEmulable
from foerster_async.training.focusing.parameters import SettableSites

T = TypeVar("T")

ROUNDS, GROWTH, SMALLEST_BATCH = 10, 0.2, 16
SETTLED_SHIFT, SETTLED_RATIO, FEWEST_TO_SETTLE = 0.12, 1.12, 2000
TWINS = 3
"""Pairs of runs with the same parameters, which show whether a call is random."""
_PROPOSE, _FIT, _FINISH = range(2, 5)


@dataclass(frozen=True)
class Allowance:
    """The limits on one experiment's rounds."""

    simulations: int
    until_settled: bool = False
    """Stop earlier, once further rounds no longer change the answer."""
    deadline: float = math.inf
    """No round starts after this many of the job's seconds."""
    workers: int | None = None
    """How many runs are in flight, if there are workers to keep busy while a round is fitted."""


def batch_sizes(done: int, allowance: Allowance) -> Iterator[int]:
    """About ten equal batches of a small allowance. A large one has more, and they grow."""
    total, unit = allowance.simulations, allowance.workers or 1
    usual = max(min(total / ROUNDS, max(100, total / 50)), SMALLEST_BATCH)
    usual, stop = 200 if allowance.until_settled else usual, done + total
    while left := stop - done:
        size = math.ceil(max(usual, GROWTH * done))
        # Whole waves leave no worker idle, unless there would then be too few rounds.
        size = max(round(size / unit), 1) * unit if unit <= total / 4 else size
        size = left if left < 1.5 * size else size
        done += size
        yield size


class Rounds:
    def __init__(
        self,
        parameters: SettableSites,
        aims: Sequence[Aim],
        batches: BatchRunner,
        runs: Runs | None,
        done: int,
        may_emulate: bool,
        job: Job,
    ) -> None:
        """`runs` are those of earlier rounds, and `done` counts all that were made."""
        self.runs, self.done = runs, done
        self.settled = False
        self.may_emulate = may_emulate
        self._resumed = runs is not None
        self._parameters = parameters
        self._aims = aims
        self._batches = batches
        self._job = job

    def play(self, allowance: Allowance) -> list[FocusedObservation]:
        """With workers, a batch runs while those before it are being fitted."""
        job, unfitted, stop = self._job, self.runs is not None, self.done + allowance.simulations
        for number, size in enumerate(batch_sizes(self.done, allowance)):
            if number and (job.seconds > allowance.deadline or self.settled):
                break
            if unfitted and not (allowance.workers and number):
                self._update(self.runs, self.done, job.check)
                unfitted = False
            points, used = self._propose(size), [aim.proposals[-1] for aim in self._aims]
            earlier, done = self.runs, self.done
            update = functools.partial(self._update, earlier, done)
            with _meanwhile(update, job) if unfitted else contextlib.nullcontext():
                new = self._batches.run(self.done, points)
            self.runs, self.done = earlier.joined(new) if earlier else new, done + size
            for aim, proposal in zip(self._aims, used, strict=True):
                aim.used.append(proposal)
            unfitted, total = True, None if allowance.until_settled else stop
            job.report("focus", self.done, total, always=True)
            self.settled = allowance.until_settled and self._has_settled()
        assert self.runs is not None
        if (successes := np.count_nonzero(self.runs.succeeded)) < FEWEST_RUNS:
            first = "".join(f" The first: {e.reason}" for e in self._batches.dropped.examples[:1])
            raise SimulationError(
                f"Only {successes} of {len(self.runs):,} runs succeeded, and an estimate needs "
                f"{FEWEST_RUNS}. Narrow the priors to where the simulator works.{first}"
            )
        return self._each(Aim.finish, self.runs, self.done, _FINISH, job.check)

    def _propose(self, size: int) -> Array:
        rng = generator(self._batches.seed, Stream.FOCUS, _PROPOSE, self.done)
        owners = np.bincount((self.done + np.arange(size)) % len(self._aims))
        shares = [aim.propose(n, rng) for aim, n in zip(self._aims, owners, strict=False) if n]
        points = rng.permutation(np.vstack(shares))
        if self.may_emulate and self.runs is None:
            twins = min(TWINS, size // 8)
            points[size - twins :] = points[:twins]
        return points

    def _update(self, runs: Runs | None, done: int, check: Check) -> None:
        self._each(Aim.update, runs, done, _FIT, check)

    def _each(
        self, step: Callable[..., T], runs: Runs | None, done: int, path: int, check: Check
    ) -> list[T]:
        assert runs is not None
        results = []
        for position, aim in enumerate(self._aims):
            rng = generator(self._batches.seed, Stream.FOCUS, path, done, position)
            known = self._parameters, runs, self._resumed, self._job
            if emulator := self.may_emulate and CallEmulator.of(*known):
                with contextlib.suppress(NotEmulable):
                    results.append(step(aim, runs, done, emulator, rng, check))
                    continue
            self.may_emulate = False
            results.append(step(aim, runs, done, None, rng, check))
        return results

    def _has_settled(self) -> bool:
        changes = [aim.change(0.7) if aim.rounds else None for aim in self._aims]
        return self.done >= FEWEST_TO_SETTLE and all(
            change and change.shift < SETTLED_SHIFT and change.ratio < SETTLED_RATIO
            for change in changes
        )


@contextlib.contextmanager
def _meanwhile(work: Callable[[Check], object], job: Job) -> Iterator[None]:
    """Do `work` in another thread. Leaving waits for it, or stops it if there was an error."""
    unwanted = threading.Event()

    def check() -> None:
        if unwanted.is_set():
            raise Stopped

    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(work, check)
            yield
            while wait([future], 0.05).not_done:
                job.check()
            future.result()
        finally:
            unwanted.set()
