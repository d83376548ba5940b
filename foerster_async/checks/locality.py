"""`fa.checks.local`."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.checks import answers
from foerster_async.checks.answers import Sampler, checked_sampler
from foerster_async.checks.ranks import Ranks
from foerster_async.checks.tested_model import MAX_ROWS, TIES, Mask, TestedModel, checked_draws
from foerster_async.checks.verdict import FEWEST_ROWS, Criterion, MaskFindings
from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.codec import Columns
from foerster_async.data.numbers import Numbers
from foerster_async.data.ordering import in_canonical_order
from foerster_async.data.reader import read_observations
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.estimators import sampling
from foerster_async.fitted.focus import Question
from foerster_async.fitted.model import Assessment, Fitted
from foerster_async.inference.focused import require_held
from foerster_async.inference.query import usable
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.seeds import Stream, generator, resolve_seed
from foerster_async.simulation.executors import ExecutorLike
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.simulate import Options, collect
from foerster_async.training.focusing.experiments import parameters_for
from foerster_async.training.focusing.parameters import NothingToSet
from foerster_async.training.focusing.window import Window

USUAL_ROWS, NEAREST_OF = 200, 20
POOL_A_DRAW, CENTRAL_DRAWS = 12, 1000
_PATH = 100
"""Sets its random streams apart from those of the other checks."""


def local(
    observed: Any,
    *,
    simulations: int | None = None,
    draws: int = 31,
    sampler: Sampler | None = None,
    nan: str = "error",
    executor: ExecutorLike = None,
    concurrency: int | None = None,
    tolerance: float = 0.1,
    level: float = 0.01,
    seed: int | None = 0,
) -> "LocalValidator":
    """A validator for one observation: calibration on simulations near it. It needs no density.

    The parameters are drawn from the prior, weighted towards the model's posterior for `observed`,
    and are simulated at its known inputs, counts and gaps. The model's draws for each simulation
    get the same weights, so a right model is exactly calibrated. Cancellation propagates.

    Args:
        observed: The observation, as for `fa.infer`.
        simulations: How often to run the simulator, by default 200 times. A simulator that awaits
            has no default. Under 100 runs can fail a model, but not pass it.
        draws: Each true value is ranked among so many draws.
        sampler: `sampler(observed, draws, rng)`, plain or async, is checked in place of the model.
            The validator then also takes a `Task`.
        nan: `"missing"` makes NaN a gap. Otherwise it is an error.
        executor: Where the simulator runs, as for `fa.simulate`.
        concurrency: How many simulations may run at once.
        tolerance: The error, in posterior sds, that a model must be shown to exceed to fail.
        level: The most chance of failing a model that is within the tolerance.
        seed: Fixes the simulations and the draws.
    """
    if simulations is not None:
        simulations = whole_number("simulations", simulations, low=10, high=MAX_ROWS)
    return LocalValidator(
        observed,
        nan,
        simulations,
        checked_draws(draws),
        checked_sampler(sampler),
        Options(concurrency=concurrency, executor=executor),
        Criterion(tolerance, level),
        resolve_seed(seed),
    )


@dataclass(frozen=True, eq=False)
class LocalValidator:
    observed: Any
    nan: str
    rows: int | None
    draws: int
    sampler: Sampler | None
    options: Options
    criterion: Criterion
    seed: int

    @property
    def simulations(self) -> int:
        """The runs that a focused training has to leave for it."""
        return self.rows or USUAL_ROWS

    async def __call__(self, model: Fitted | Task) -> Assessment:
        return await jobs.run(lambda job: self._assess(model, job))

    def _assess(self, model: Fitted | Task, job: jobs.Job) -> Assessment:
        tested, question, columns = self._prepared(model, job)
        task, rng = tested.task, generator(self.seed, Stream.CHECKS, _PATH)
        assert task is not None
        seen = question.observed | Numbers(task.problem).mask_of(task.known_inputs)
        asker = _Asker(tested, self.sampler, seen, self.seed, job)
        central = {name: c[0] for name, c in asker.all(columns, CENTRAL_DRAWS, 0).items()}
        try:
            parameters = parameters_for(task, question.inputs, [question.observed], job)
        except NothingToSet:
            window, bank = None, self._nearest(asker, columns, central, job)
        else:
            # With more parameters the weights vary more, unless the window is wider.
            window = Window.around(parameters, central, 0.75 * parameters.size**0.5, rng)
            count = self.simulations - parameters.probes
            points = sampling.draw(window.log_density, window.proposal, count, rng)
            bank = self._simulated(tested, parameters.columns(points), count, job)

        scored = question.unknown & tested.slots.mask_of(central)
        if not scored.any():
            raise InvalidValueError("The observation leaves nothing unknown, so there is no check.")
        kept, means = [], []
        for _, values in asker.chunks(bank.columns, self.draws * (POOL_A_DRAW if window else 1), 1):
            pool = answers.reals(tested, values)[..., scored]
            means.append(pool.mean(1))
            weights = None if window is None else window.log_weights(values)
            kept.append(pool if weights is None else _reweighted(pool, weights, self.draws, rng))
        truth, drawn = tested.reals(bank.columns, len(bank)), np.concatenate(kept)

        def judged(name: str, rows: Array) -> MaskFindings:
            ranks, ties = (
                Ranks(*tested.labels(scored)),
                generator(self.seed, Stream.CHECKS, TIES, _PATH),
            )
            ranks.add(
                truth[rows][:, scored], drawn[rows], np.ones(drawn[rows, 0].shape, bool), ties
            )
            found = ranks.findings(truth[rows][:, question.observed], self.criterion.tolerance, job)
            data = {
                "source": "simulator, near the observation",
                "rows": len(rows),
                "dropped": bank.dropped.count,
                "seed": self.seed,
                "draws": self.draws,
            }
            mask = tested.describe(Mask(name, seen[None]))
            return MaskFindings(mask, data, found, len(rows) >= FEWEST_ROWS)

        findings = [judged("near the observation", np.arange(len(bank)))]
        if window is not None:  # a posterior that is too wide makes the window too wide as well
            order = _by_distance(
                np.concatenate(means), tested.reals(central, CENTRAL_DRAWS)[:, scored]
            )
            findings.append(judged("the nearest half", order[: math.ceil(len(bank) / 2)]))
        return self.criterion.assess(findings)

    def _prepared(
        self, model: Fitted | Task, job: jobs.Job
    ) -> tuple[TestedModel, Question, Columns]:
        """The model at the observation's counts, and the observation as a row of every variable."""
        task = model if self.sampler and isinstance(model, Task) else None
        task = task or usable(model).require_task("A local check")
        if self.rows is None and task.compilation.awaits:
            raise InvalidValueError(
                "This simulator awaits something, so each run may cost time or money. Tell the "
                "check how often to run it, as in simulations=200."
            )
        table = read_observations(task.problem, self.observed, self.nan, job, many=False)
        table = in_canonical_order(task.problem, table)
        model = model.resized(table.lengths)
        if isinstance(model, Fitted):
            model.require_priors("A local check", "Use fa.checks.calibration on the source's rows.")
            if model.focus is not None and self.sampler is None:
                require_held(model, table, job)
                unrefusing = dataclasses.replace(model.focus, refuses=False)
                model = dataclasses.replace(model, focus=unrefusing)
        question, numbers = Question.of(task.problem, table), Numbers(model.problem)
        columns = {**table.values, **numbers.values(question.inputs[None], task.known_inputs)}
        blank = numbers.columns(np.zeros((1, numbers.size)), np.ones(numbers.size, bool))
        tested = TestedModel(model, self.sampler is not None, table.counts)
        return tested, question, blank | columns

    def _simulated(self, tested: TestedModel, given: Columns, count: int, job: jobs.Job) -> Bank:
        assert tested.task is not None
        seeding = Seeding(self.seed, Stream.CHECK_ROWS, (_PATH,), given)
        options = dataclasses.replace(self.options, failures=tested.failures)
        return collect(tested.task, range(count), seeding, options, job).bank()

    def _nearest(self, asker: "_Asker", columns: Columns, central: Columns, job: jobs.Job) -> Bank:
        """Where no parameter can be set: the prior's runs whose posteriors are most like its own.

        They are chosen by their data alone, so a right model stays calibrated on them.
        """
        tested, count = asker.tested, self.rows or USUAL_ROWS * NEAREST_OF
        if tested.task is None or tested.task.simulator is None:
            raise UnsupportedError(
                "A local check runs the simulator near the observation, and this task has none. "
                "Use fa.checks.calibration with a bank that training has not seen."
            )
        given = {n: np.repeat(columns[n], count, 0) for n in tested.problem.known_inputs}
        bank = self._simulated(tested, given, count, job)
        own = tested.reals(central, CENTRAL_DRAWS)
        means = answers.reals(tested, asker.all(bank.columns, self.draws, 2)).mean(1)
        unknown = tested.slots.mask_of(central) & ~asker.seen
        order = _by_distance(means[:, unknown], own[:, unknown])
        nearest = order[: max(math.ceil(count / NEAREST_OF), FEWEST_ROWS)]
        return dataclasses.replace(bank, columns={n: c[nearest] for n, c in bank.columns.items()})


@dataclass(frozen=True)
class _Asker:
    """Gets draws for rows of which the slots in `seen` are observed."""

    tested: TestedModel
    sampler: Sampler | None
    seen: Array
    seed: int
    job: jobs.Job

    def chunks(self, columns: Columns, draws: int, path: int) -> Any:
        masks = np.tile(self.seen, (len(next(iter(columns.values()))), 1))
        seeds = self.seed, _PATH + path
        return answers.answers(self.tested, self.sampler, columns, masks, draws, seeds, self.job)

    def all(self, columns: Columns, draws: int, path: int) -> Mapping[Name, Array]:
        parts = [values for _, values in self.chunks(columns, draws, path)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _by_distance(means: Array, own: Array) -> Array:
    """The rows, nearest first, by their posterior `means` in the sds of the observation's draws."""
    away = (means - own.mean(0)) / np.where(own.std(0) > 0, own.std(0), np.inf)
    return np.argsort((away**2).sum(1))


def _reweighted(drawn: Array, log_weights: Array, count: int, rng: np.random.Generator) -> Array:
    """From (rows, pool, elements), `count` draws of each row in proportion to their weights."""
    cumulative = np.exp(log_weights - log_weights.max(1, keepdims=True)).cumsum(1)
    marks = (np.arange(count) + rng.random((len(drawn), 1))) / count * cumulative[:, -1:]
    chosen = np.array([np.searchsorted(*pair) for pair in zip(cumulative, marks, strict=True)])
    return np.take_along_axis(drawn, np.minimum(chosen, drawn.shape[1] - 1)[..., None], 1)
