"""`fa.checks.calibration`."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from foerster_async.checks import answers
from foerster_async.checks.answers import Sampler, checked_sampler
from foerster_async.checks.cases import Counts, checked_counts, fixed_by, fresh_cases
from foerster_async.checks.ranks import Ranks
from foerster_async.checks.sharpness import Sharpness
from foerster_async.checks.tested_model import (
    TIES,
    Conditioning,
    Mask,
    TestedModel,
    checked_conditionings,
    checked_draws,
    checked_rows,
)
from foerster_async.checks.verdict import Criterion, Finding, MaskFindings
from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.codec import Columns
from foerster_async.errors import InvalidValueError
from foerster_async.fitted.model import Assessment, Fitted
from foerster_async.model.supports import Array
from foerster_async.runtime import jobs
from foerster_async.runtime.seeds import Stream, generator, resolve_seed


def calibration(
    *,
    simulations: int | Bank | None = None,
    draws: int = 31,
    conditionings: Sequence[Conditioning] | None = None,
    counts: Counts | None = None,
    sampler: Sampler | None = None,
    tolerance: float = 0.1,
    level: float = 0.01,
    seed: int | None = 0,
) -> Callable[[Fitted | Task], Awaitable[Assessment]]:
    """A validator that asks about fresh rows, and sees where their true values fall in the draws.

    If the draws are right, the truth is like one more of them. The tests cover each element, the
    joint shape, and whether the draws use all that the data say. They judge the network's own
    draws, with no correction. The assessment also has each parameter's contraction.

    Give the validator to `fa.validate`, or to `fa.train` as `validator=`. Cancellation propagates.

    Args:
        simulations: How many rows to simulate, by default about 1,000, or a bank that training has
            not seen. Under 100 rows can fail a model, but not pass it.
        draws: Each row's truth is ranked among so many draws.
        conditionings: What to observe. Each entry is a list of names, or a mapping of names to
            bools for their elements. By default, what the model was trained for.
        counts: For some plates, by name, the count or the range of counts to check. By default
            short, middling and long data are each checked.
        sampler: `sampler(observed, draws, rng)`, plain or async, is checked in place of the model.
            The validator then also takes a `Task`.
        tolerance: The error, in posterior sds, that a model must be shown to exceed to fail.
        level: The most chance of failing a model that is within the tolerance.
        seed: Fixes the simulations and the draws.
    """
    rows, criterion = checked_rows(simulations), Criterion(tolerance, level)
    count, chosen_seed = checked_draws(draws), resolve_seed(seed)
    sampler, chosen = checked_sampler(sampler), checked_conditionings(conditionings)
    wanted_counts = checked_counts(counts)

    def work(model: Fitted | Task, job: jobs.Job) -> Assessment:
        tested = TestedModel(model, sampler is not None)
        fixed = fixed_by(tested.problem, chosen)
        smallest = {plate.name: plate.fewest for plate in tested.problem.plates} | fixed
        # A wrong conditioning fails here, before any simulation is spent.
        _masks(tested.resized(smallest), chosen, sampler, 1, chosen_seed)
        asked = {**fixed, **wanted_counts}
        results: list[MaskFindings] = []
        for cases in fresh_cases(tested, rows, asked, chosen_seed, job):
            for mask in _masks(cases.tested, chosen, sampler, cases.rows, chosen_seed):
                findings = findings_under_mask(
                    cases.tested,
                    sampler,
                    cases.columns,
                    mask.observed,
                    ~mask.observed,
                    count,
                    criterion,
                    (chosen_seed, len(results)),
                    job,
                    sharpness=True,
                )
                data = {**cases.data, "draws": count}
                results.append(MaskFindings(cases.describe(mask), data, findings, cases.conclusive))
        if not any(each.findings for each in results):
            raise InvalidValueError(
                "Nothing was drawn that was not also observed, so there is nothing to check. "
                "Leave some names out of conditionings=."
            )
        return criterion.assess(results)

    async def validator(model: Fitted | Task) -> Assessment:
        return await jobs.run(lambda job: work(model, job))

    return validator


def findings_under_mask(
    tested: TestedModel,
    sampler: Sampler | None,
    columns: Columns,
    observed: Array,
    scored: Array,
    draws: int,
    criterion: Criterion,
    seeds: tuple[int, int],
    job: jobs.Job,
    sharpness: bool = False,
) -> list[Finding]:
    """Draw given the `observed` slots of each row, and test those of the `scored` that came.

    `sharpness` adds the checks of how much the draws say, which need every true value.
    """
    scored = scored & tested.unknown(observed)
    chosen = scored.any(0)
    if not chosen.any():
        return []
    truth = tested.reals(columns, len(observed))
    ranks, sharp, rng = None, None, generator(seeds[0], Stream.CHECKS, TIES, seeds[1])
    for rows, values in answers.answers(tested, sampler, columns, observed, draws, seeds, job):
        if ranks is None:
            chosen &= tested.slots.mask_of(values)
            if not chosen.any():
                return []
            ranks = Ranks(*tested.labels(chosen))
            if sharpness:
                question = columns, observed, scored & chosen
                sharp = Sharpness(tested, *question, sampler is None, criterion, seeds, job)
        drawn = answers.reals(tested, values)
        ranks.add(truth[rows, chosen], drawn[..., chosen], scored[rows, chosen], rng)
        if sharp:
            sharp.add(rows, values)
    assert ranks is not None
    features = np.where(observed, truth, np.nan)[:, observed.any(0)]
    findings = ranks.findings(features, criterion.tolerance, job)
    if sharp:
        findings[0] = dataclasses.replace(
            findings[0],
            contraction=sharp.contraction.by_element(),
            recovery=sharp.recovery.by_element(),
        )
        findings += sharp.findings()
    return findings


def _masks(
    tested: TestedModel,
    chosen: list[Conditioning] | None,
    sampler: Sampler | None,
    rows: int,
    seed: int,
) -> list[Mask]:
    if chosen is not None:
        return tested.chosen_masks(chosen, rows)
    masks = tested.usual_masks(rows, seed)
    if sampler is None or tested.problem.conditionings is not None:
        return masks
    if not tested.problem.targets:
        raise InvalidValueError(
            "The task has no targets, so say what the sampler is given, as in "
            "conditionings=[['x', 'y']]."
        )
    return masks[:1]
