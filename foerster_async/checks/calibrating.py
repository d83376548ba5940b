"""`fa.checks.calibration`."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from foerster_async.checks import answers
from foerster_async.checks.answers import Sampler, checked_sampler
from foerster_async.checks.questions import (
    TIES,
    Examinee,
    Mask,
    checked_conditionings,
    checked_draws,
    checked_rows,
)
from foerster_async.checks.ranks import Ranks
from foerster_async.checks.sharpness import Sharpness
from foerster_async.checks.verdict import FEWEST_ROWS, Evidence, Finding, Standard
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
    conditionings: Sequence[Any] | None = None,
    sampler: Sampler | None = None,
    tolerance: float = 0.1,
    level: float = 0.01,
    seed: int | None = 0,
) -> Callable[[Fitted | Task], Awaitable[Assessment]]:
    """A validator that asks about fresh rows, and sees where their true values fall in the draws.

    It tests rank uniformity, interval coverage, the joint distribution (TARP, and sums and
    differences of pairs), and that the data do not predict the ranks, which they do when draws
    ignore them. Draws that are calibrated but say too little fail by the simulator's density and
    their importance weights, or where a cheap regression beats them. It fails a model on evidence
    that an error exceeds `tolerance`, in posterior sds, and fails one within that with a chance of
    at most `level`, all tests together. It judges the network's own draws, with no correction, and
    reports each parameter's contraction: 1 - posterior variance / prior variance.

    `simulations` is a count, by default up to 1,000, or a bank that training has not seen.
    `conditionings` lists what to observe, each entry a list of names or a mapping of names to
    elementwise bools; by default, what the model was trained for. `sampler(observed, draws, rng)`,
    plain or async, is checked in place of the model, and the validator then also takes a `Task`.
    Each row's truth is ranked among `draws` draws.

    Give the validator to `fa.validate`, or to `fa.train` as `validator=`. Under 100 rows can fail a
    model, but not pass it. Cancellation propagates.
    """
    rows, standard = checked_rows(simulations), Standard(tolerance, level)
    count, chosen_seed = checked_draws(draws), resolve_seed(seed)
    sampler, chosen = checked_sampler(sampler), checked_conditionings(conditionings)

    def work(model: Fitted | Task, job: jobs.Job) -> Assessment:
        examinee = Examinee(model, sampler is not None)
        _masks(examinee, chosen, sampler, 1, chosen_seed)  # fails before any simulation is spent
        bank, data = examinee.fresh_rows(rows, chosen_seed, job)
        evidence = []
        for number, mask in enumerate(_masks(examinee, chosen, sampler, len(bank), chosen_seed)):
            findings = examine(
                examinee,
                sampler,
                bank.columns,
                mask.observed,
                ~mask.observed,
                count,
                standard,
                (chosen_seed, number),
                job,
                sharpness=True,
            )
            described = examinee.describe(mask), data | {"draws": count}
            evidence.append(Evidence(*described, findings, len(bank) >= FEWEST_ROWS))
        if not any(each.findings for each in evidence):
            raise InvalidValueError(
                "Nothing was drawn that was not also observed, so there is nothing to check. "
                "Leave some names out of conditionings=."
            )
        return standard.assess(evidence)

    async def validator(model: Fitted | Task) -> Assessment:
        return await jobs.run(lambda job: work(model, job))

    return validator


def examine(
    examinee: Examinee,
    sampler: Sampler | None,
    columns: Columns,
    observed: Array,
    scored: Array,
    draws: int,
    standard: Standard,
    seeds: tuple[int, int],
    job: jobs.Job,
    sharpness: bool = False,
) -> list[Finding]:
    """Draw given the `observed` slots of each row, and test those of the `scored` that came.

    `sharpness` adds the checks of how much the draws say, which need every true value.
    """
    scored = scored & examinee.unknown(observed)
    chosen = scored.any(0)
    if not chosen.any():
        return []
    truth = examinee.slots.reals(columns, len(observed))
    ranks, sharp, rng = None, None, generator(seeds[0], Stream.CHECKS, TIES, seeds[1])
    for rows, values in answers.answers(examinee, sampler, columns, observed, draws, seeds, job):
        if ranks is None:
            chosen &= examinee.slots.mask_of(values)
            if not chosen.any():
                return []
            ranks = Ranks(*examinee.labels(chosen))
            if sharpness:
                question = columns, observed, scored & chosen
                sharp = Sharpness(examinee, *question, sampler is None, standard, seeds, job)
        drawn = answers.reals(examinee, values)
        ranks.add(truth[rows, chosen], drawn[..., chosen], scored[rows, chosen], rng)
        if sharp:
            sharp.add(rows, values)
    assert ranks is not None
    features = np.where(observed, truth, np.nan)[:, observed.any(0)]
    findings = ranks.findings(features, standard.tolerance, job)
    if sharp:
        findings[0] = dataclasses.replace(findings[0], contraction=sharp.contraction.by_element())
        findings += sharp.findings()
    return findings


def _masks(
    examinee: Examinee, chosen: list[Any] | None, sampler: Sampler | None, rows: int, seed: int
) -> list[Mask]:
    if chosen is not None:
        return examinee.chosen_masks(chosen, rows)
    masks = examinee.usual_masks(rows, seed)
    if sampler is None or examinee.problem.conditionings is not None:
        return masks
    if not examinee.problem.targets:
        raise InvalidValueError(
            "The task has no targets, so say what the sampler is given, as in "
            "conditionings=[['x', 'y']]."
        )
    return masks[:1]
