"""`fa.checks.predictive`."""

from collections.abc import Awaitable, Callable

import numpy as np

from foerster_async.checks import answers
from foerster_async.checks.calibrating import findings_under_mask
from foerster_async.checks.cases import Cases, Counts, checked_counts, fresh_cases
from foerster_async.checks.ranks import Ranks
from foerster_async.checks.tested_model import (
    REPLICATES,
    Mask,
    TestedModel,
    checked_draws,
    checked_rows,
)
from foerster_async.checks.verdict import FEWEST_ROWS, Criterion, Finding, MaskFindings
from foerster_async.data.bank import Bank
from foerster_async.data.codec import Columns
from foerster_async.data.failures import Failures
from foerster_async.data.reader import read_observations
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.fitted.model import Assessment, Fitted
from foerster_async.model.supports import Array
from foerster_async.runtime import jobs
from foerster_async.runtime.seeds import Stream, generator, resolve_seed
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.simulate import Options, collect

BATCHED_REPLICATES, ROW_BY_ROW_REPLICATES = 15, 3
"""Of each observation. A simulator that runs row by row is slow, and so is run less."""


def predictive(
    *,
    observations: object = None,
    simulations: int | Bank | None = None,
    counts: Counts | None = None,
    nan: str = "error",
    draws: int = 31,
    tolerance: float = 0.1,
    level: float = 0.01,
    seed: int | None = 0,
) -> Callable[[Fitted], Awaitable[Assessment]]:
    """A validator that compares predictions with fresh observations. It needs no true parameters.

    Part of each observation is withheld, and ranked among predictions from the rest. Where the
    simulator can be run with its targets set, and does not await, each observation is also ranked
    among replicates of it from one posterior draw. Cancellation propagates.

    Args:
        observations: Real ones, as for `fa.infer_many`. Under 100 can fail a model, but never
            pass it.
        simulations: Without real ones, how many to simulate, by default about 1,000, or a bank that
            training has not seen.
        counts: For some plates, by name, the count or the range of counts to simulate.
        nan: `"missing"` makes NaN in the observations a gap. Otherwise it is an error.
        draws: Each withheld value is ranked among so many predictions.
        tolerance: The error, in sds, that a model must be shown to exceed to fail.
        level: The most chance of failing a model that is within the tolerance.
        seed: Fixes the simulations, the masks and the draws.
    """
    if observations is not None and (simulations is not None or counts is not None):
        raise InvalidValueError("Give predictive either observations or simulations, not both.")
    rows, criterion = checked_rows(simulations), Criterion(tolerance, level)
    count, chosen_seed = checked_draws(draws), resolve_seed(seed)
    wanted_counts = checked_counts(counts)

    def work(fitted: Fitted, job: jobs.Job) -> Assessment:
        model = TestedModel(fitted)
        if observations is None:
            simulated = fresh_cases(model, rows, wanted_counts, chosen_seed, job)
            sets = [(cases, cases.tested.exists) for cases in simulated]
        else:
            sets = [_real(model, observations, nan, chosen_seed, job)]
        results: list[MaskFindings] = []
        for cases, present in sets:
            tested, columns = cases.tested, cases.columns
            for mask in _masks(cases, present, chosen_seed):
                observed, seeds = mask.observed, (chosen_seed, len(results) // 2)
                withheld = present & tested.data
                found = {
                    "withheld": findings_under_mask(
                        tested, None, columns, observed, withheld, count, criterion, seeds, job
                    ),
                    "replicated": _replicated(tested, columns, observed, criterion, seeds, job),
                }
                for how, findings in found.items():
                    data = {**cases.data, "compared": how}
                    results.append(
                        MaskFindings(cases.describe(mask), data, findings, cases.conclusive)
                    )
        if not any(each.findings for each in results):
            raise UnsupportedError(
                "This model predicts no data: its conditionings withhold none, and its simulator "
                "cannot be run with the targets set. Use fa.checks.calibration()."
            )
        return criterion.assess(results)

    async def validator(fitted: Fitted) -> Assessment:
        return await jobs.run(lambda job: work(fitted, job))

    return validator


def _real(
    model: TestedModel, observations: object, nan: str, seed: int, job: jobs.Job
) -> tuple[Cases, Array]:
    """The user's observations, and which of their slots have values."""
    table = read_observations(model.problem, observations, nan, job, many=True)
    if not table.rows:
        raise InvalidValueError("predictive needs at least one observation.")
    counts = {plate.name: table.counts_of(model.problem, plate) for plate in model.problem.plates}
    tested = model.resized(table.lengths, counts)
    data = {"source": "observations", "rows": table.rows, "seed": seed}
    present = tested.slots.mask(table.present, table.rows)
    if not present.any():
        raise InvalidValueError("predictive needs observations with some values.")
    return Cases(tested, table.values, data, table.rows >= FEWEST_ROWS), present


def _masks(cases: Cases, present: Array, seed: int) -> list[Mask]:
    masks = cases.tested.usual_masks(cases.rows, seed)
    if cases.tested.problem.conditionings is None:
        return [Mask(mask.name, mask.observed & present) for mask in masks]
    usable = [mask for mask in masks if (present >= mask.observed).all()]
    if not usable:
        raise InvalidValueError(
            "None of the model's conditionings is there in every observation. Leave out the "
            "observations with gaps."
        )
    return usable


def _replicated(
    tested: TestedModel,
    columns: Columns,
    observed: Array,
    criterion: Criterion,
    seeds: tuple[int, int],
    job: jobs.Job,
) -> list[Finding]:
    """Given one exact posterior draw, an observation is just one more run of the simulator."""
    task, problem, slots = tested.task, tested.problem, tested.slots
    chosen = observed.any(0) & tested.data
    if task is None or not chosen.any() or not _can_set_targets(tested):
        return []
    chunks = [v for _, v in answers.answers(tested, None, columns, observed, 1, seeds, job)]
    causes = {name: columns[name] for name in problem.known_inputs}
    causes |= {name: np.concatenate([c[name][:, 0] for c in chunks]) for name in problem.targets}
    each = BATCHED_REPLICATES if task.plan() else ROW_BY_ROW_REPLICATES
    truth = tested.reals(columns, len(observed))
    ranks, kept = Ranks(*tested.labels(chosen)), []
    rng = generator(seeds[0], Stream.CHECKS, REPLICATES, seeds[1])
    size = max(answers.CHUNK_VALUES // (each * slots.count), 1)
    # A draw that the simulator cannot run is left out, which says nothing of its observation.
    policy = Failures(tested.failures.retries, tested.failures.timeout, drop=True)
    for start in range(0, len(observed), size):
        rows = np.arange(start, min(start + size, len(observed)))
        given = {name: column[rows].repeat(each, 0) for name, column in causes.items()}
        seeding = Seeding(seeds[0], Stream.CHECK_ROWS, (seeds[1], start), given)
        made = collect(task, range(len(rows) * each), seeding, Options(policy, phase=None), job)
        owner = made.kept_indices() // each
        whole = np.bincount(owner, minlength=len(rows)) == each
        if whole.any():
            replicates = tested.reals(made.bank().columns, len(owner))[whole[owner]][:, chosen]
            rows = rows[whole]
            replicates = replicates.reshape(len(rows), each, -1)
            ranks.add(truth[rows][:, chosen], replicates, observed[rows][:, chosen], rng)
            kept.append(rows)
    if not kept:
        return []
    features = tested.reals(causes, len(observed))[np.concatenate(kept)][:, slots.mask_of(causes)]
    return ranks.findings(features, criterion.tolerance, job)


def _can_set_targets(tested: TestedModel) -> bool:
    """Whether setting the targets and known inputs is the same as conditioning on them."""
    task, problem = tested.task, tested.problem
    if task is None or task.boundary or task.compilation.awaits or not problem.targets:
        return False
    causes = {*problem.targets, *problem.known_inputs}
    if any(task.sites[name].raw for name in causes):
        return False
    if (parents := problem.structure.parents) is not None:
        places = {place for place, name in enumerate(problem.schema) if name in causes}
        return all(places.issuperset(parents[place]) for place in places)
    first = [site for site in task.ordered_sites if site.name not in problem.derived][: len(causes)]
    return all(site.random and site.name in causes for site in first)
