"""One observation's draws, corrected against the joint density."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio.lowlevel
import numpy as np

from foerster_async.compiler.problem import SIZES_KEPT
from foerster_async.compiler.task import Task
from foerster_async.data.tables import Table
from foerster_async.data.values import typed
from foerster_async.density.factorization import Factorization
from foerster_async.density.joint import Guess, Joint, unknowns_of
from foerster_async.density.runs import Runner
from foerster_async.density.unknowns import INSTEAD, NoDensity, censored_elements
from foerster_async.errors import InvalidValueError, SimulationError
from foerster_async.inference.drawing import derive
from foerster_async.inference.posterior import LEARNED, PRIOR
from foerster_async.inference.priors import Priors
from foerster_async.model.names import Name
from foerster_async.model.supports import Array, Embedding
from foerster_async.runtime.jax_settings import double_jax
from foerster_async.runtime.jobs import QUICK_SECONDS, Job
from foerster_async.runtime.seeds import Stream
from foerster_async.runtime.turns import taking_turns
from foerster_async.samplers.evidence import estimates
from foerster_async.samplers.ladder import (
    DIED_OUT,
    IMPOSSIBLE,
    TOO_LARGE,
    better,
    samples,
    why_no_sample,
)
from foerster_async.samplers.smc import DISAGREE
from foerster_async.samplers.target import Evidence, Sample
from foerster_async.simulation.seeding import Seeding

MOST_VALUES = 2**26
"""Draws times unknowns. The samplers hold a few times as many numbers."""
PREFIX = "The correction failed: "
TIME = "its time ran out"
QUICK_BATCHES = 10
"""An easy observation needs fewer batches of the density than this."""
ENOUGH_SURVIVE, MOST_RUNS_A_DRAW = 0.9, 100
REPAIRS = {
    TIME: "Allow more with seconds=.",
    IMPOSSIBLE: "Check the observation against the simulator and its priors.",
    TOO_LARGE: "Use continuous unknowns with built-in distributions, or a trained model's answer.",
    DIED_OUT: "Narrow the priors to the values that can give it, or add noise to what is observed.",
    DISAGREE: "Narrow the priors. If they treat a mixture's components alike, put those in order.",
}
OTHER_REPAIR = "Give heavy-tailed or very vague priors tighter ones, or observe more."


class _OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Correction:
    """The outcome of one attempt at an exact answer."""

    observation: Table
    """With the lengths that the columns have."""
    columns: Mapping[Name, Array] | None
    """None if the learned draws are the best there are."""
    diagnostics: Mapping[str, Any]
    warnings: tuple[str, ...]
    log_marginal: float | None

    @property
    def exact(self) -> bool:
        return self.diagnostics["refined"]


@dataclass(frozen=True)
class Corrector:
    """What all the observations of one call share."""

    task: Task
    draws: int
    derived: Sequence[Name]
    seconds: float
    seed: int
    row_by_row: bool
    """Whether the simulator may be run where there is no batched program."""
    drops: bool
    """Failed simulations were left out of training, so the answer is conditional on success."""
    observations: int = 1
    priors: Priors = field(default_factory=dict)
    evidence_error: float | None = None
    """If given, the evidence is worked on until its standard error is this small."""

    def __post_init__(self) -> None:
        if self.task.boundary is not None:
            raise NoDensity(
                "A boundary is an implicit simulator: it has no densities, which an exact answer "
                f"needs. Write its sites with sample(), and use fa.compile. Otherwise: {INSTEAD}"
            )

    @functools.cached_property
    def _names(self) -> list[Name]:
        """Of the variables and hidden sites that a posterior holds."""
        task = self.task
        drawn = [n for n, v in task.schema.items() if not isinstance(v.support, Embedding)]
        return drawn + [name for name in task.problem.hidden if not task.sites[name].raw]

    @functools.cached_property
    def _terms_of(self) -> Callable[[Task], Factorization]:
        """Rows of equal lengths share one, under new priors too."""
        return functools.lru_cache(SIZES_KEPT)(lambda task: Factorization.of(task, self.priors))

    def correct(
        self, observation: Table, guess: Guess | None, rng: np.random.Generator, job: Job
    ) -> Correction:
        """Raises `NoDensity` if there is none, or none that may be run."""
        clock = _Clock(job, self.seconds, self.observations == 1)
        seeding = Seeding(self.seed, Stream.REFINE)
        observation = observation.trimmed(self.task.problem)
        task = self.task.resized(observation.lengths)
        runner = Runner(task, self._terms_of(task), job, clock.check, seeding, self.drops)
        with contextlib.ExitStack() as stack:
            unknowns = unknowns_of(runner, observation, rng, self.row_by_row)
            joint = Joint(
                self.task, runner, unknowns, observation, guess, clock.report, self.observations
            )
            batched = (
                joint.batched and runner.terms.plan(*joint.completion(self._names)) is not None
            )
            if batched:
                clock.wait = stack.enter_context(taking_turns(job.check))
            elif not self.row_by_row:
                raise NoDensity
            else:
                clock.reserved_rows = self.draws
            if self.draws * joint.size > MOST_VALUES:
                raise InvalidValueError(
                    f"draws must be at most {MOST_VALUES // joint.size:,} for an exact answer with "
                    f"{joint.size:,} unknown numbers. Ask for fewer, or pass exact=False."
                )
            if joint.in_jax:
                stack.enter_context(double_jax())
            # The network would take an interval for a gap, and knows only the old priors.
            learned = guess is not None and not censored_elements(observation) and not self.priors
            return self._solve(joint, observation, learned, clock, rng)

    def _solve(
        self,
        joint: Joint,
        observation: Table,
        learned: bool,
        clock: "_Clock",
        rng: np.random.Generator,
    ) -> Correction:
        best, columns, survived, wanted = None, None, 1.0, self.draws
        while True:
            sample, doubt = _best_sample(joint, wanted, clock, rng)
            if sample is None:
                break
            assert isinstance(sample.target, Joint)
            best = sample
            columns, kept = self._completed(sample.target, sample.points, wanted, rng)
            survived = kept / wanted
            if doubt or kept >= ENOUGH_SURVIVE * self.draws:
                break
            # Rejecting the failures conditions on success, as dropping them from training did.
            wanted = math.ceil(1.1 * self.draws * wanted / (kept + 1))
            if wanted > MOST_RUNS_A_DRAW * self.draws:
                doubt = IMPOSSIBLE
                break
        if columns is None:
            best = None
            if (
                not learned
                and (columns := self._completed(joint, None, self.draws, rng)[0]) is None
            ):
                raise SimulationError(
                    "The simulator cannot give this observation: every run with it failed, or had "
                    "invalid parameters. Check the observation against the simulator."
                )
        evidence = None if doubt or best is None else self._evidence(best, clock, rng)
        if evidence and survived < 1:
            error = math.hypot(evidence.error, math.sqrt((1 / survived - 1) / wanted))
            evidence = Evidence(evidence.log + math.log(survived), error)
        diagnostics: dict[str, Any] = {
            "refined": doubt is None,
            "failure": doubt,
            "method": best.method if best else LEARNED if learned else PRIOR,
            "ess": best.ess * survived if best else 0.0,
            "pareto_k": best and best.pareto_k,
            "r_hat": best and best.r_hat,
            "log_marginal_error": evidence and evidence.error,
            "evaluations": clock.evaluations,
        }
        warnings = (_warning(doubt, diagnostics["method"]),) if doubt else ()
        return Correction(observation, columns, diagnostics, warnings, evidence and evidence.log)

    def _evidence(
        self, sample: Sample, clock: "_Clock", rng: np.random.Generator
    ) -> Evidence | None:
        """The sampler's own estimate, or else the best that there is time for."""
        best = sample.evidence
        if self.evidence_error is not None:
            with clock.limited(), contextlib.suppress(_OutOfTime):
                for found in estimates(sample, self.evidence_error, rng):
                    best = found if best is None or found.error < 2 * best.error else best
        return best

    def _completed(
        self, joint: Joint, points: Array | None, count: int, rng: np.random.Generator
    ) -> tuple[dict[Name, Array] | None, int]:
        """Every column, from the runs at these points that succeed; and how many those are."""
        task, names = joint.runner.task, [*self._names, *self.derived]
        together = (
            not joint.batched or joint.runner.terms.plan(*joint.completion(names)) is not None
        )
        columns, good = joint.complete(points, count, names if together else self._names, rng)
        rows = np.flatnonzero(good)
        if not len(rows):
            return None, 0
        for name, column in columns.items():
            if not column.strides[0]:  # observed, so it is never copied
                column = np.broadcast_to(column[:1], (self.draws, *column.shape[1:]))
            elif len(rows) != count or count != self.draws:
                column = column[np.resize(rows, self.draws)]
            variable = task.schema.get(name)
            retype = variable is not None and column.dtype != variable.support.dtype
            columns[name] = typed(column, variable.support) if variable and retype else column
        if not together and self.derived:
            columns |= derive(task, columns, self.derived, joint.runner.job)
        return {name: columns[name] for name in names if name in columns}, len(rows)


class _Clock:
    """Counts a correction's work, tells of it, and ends it on time."""

    def __init__(self, job: Job, seconds: float, reports: bool) -> None:
        self.wait: Callable[[], None] = job.check
        self._limited = False
        self.evaluations = 0
        self.reserved_rows = 0
        """The runs of a slow simulator that have to follow, for which time is left."""
        self._job = job
        self._began = job.seconds
        self._seconds = seconds
        self._reports = reports
        self._stood_aside = not reports
        self._batches = 0

    @contextlib.contextmanager
    def limited(self) -> Iterator[None]:
        """Only inside this does running out of time stop the work."""
        self._limited = True
        try:
            yield
        finally:
            self._limited = False

    def check(self) -> None:
        self.wait()
        spent = self._job.seconds - self._began
        if not self._stood_aside and (spent > QUICK_SECONDS or self._batches > QUICK_BATCHES):
            self._stood_aside = True  # any request gives up a quick call's thread to the next
            self._job.on_loop(anyio.lowlevel.checkpoint)
        reserve = self.reserved_rows / max(self.evaluations, 4 * self.reserved_rows, 1)
        if self._limited and spent * (1 + reserve) > self._seconds:
            raise _OutOfTime

    def report(self, phase: str, evaluations: int) -> None:
        self.evaluations += evaluations
        self._batches += 1
        self.check()
        if self._reports:
            self._job.report(phase, self.evaluations, None)


def _best_sample(
    joint: Joint, draws: int, clock: _Clock, rng: np.random.Generator
) -> tuple[Sample | None, str | None]:
    """The first sample beyond doubt, or else the best; and why it is not exact."""
    best: Sample | None = None
    doubt: str | None = None
    try:
        with clock.limited():
            joint.require_sound(rng)
            for sample in samples(joint, draws, rng):
                best, doubt = better(best, sample), sample.doubt
                if doubt is None:
                    break
            if best is None:
                doubt = why_no_sample(joint, rng)
    except _OutOfTime:
        doubt = TIME
    return best, doubt


def _warning(doubt: str, method: str) -> str:
    state = {
        LEARNED: "These are the learned draws, uncorrected.",
        PRIOR: "These draws are only from the prior.",
    }.get(method, "These are the best draws that it had, and they may be wrong.")
    return f"{PREFIX}{doubt}. {state} {REPAIRS.get(doubt, OTHER_REPAIR)}"
