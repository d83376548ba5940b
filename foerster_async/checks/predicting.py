"""`fa.checks.predictive`."""

from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np

from foerster_async.checks import answers
from foerster_async.checks.calibrating import examine
from foerster_async.checks.questions import REPLICATES, Examinee, Mask, checked_draws, checked_rows
from foerster_async.checks.ranks import Ranks
from foerster_async.checks.verdict import FEWEST_ROWS, Evidence, Finding, Standard
from foerster_async.data.bank import Bank
from foerster_async.data.codec import Columns
from foerster_async.data.failures import Failures
from foerster_async.data.layout import FREE
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.fitted.model import Assessment, Fitted
from foerster_async.inference.query import read_observations
from foerster_async.model.supports import Array
from foerster_async.runtime import jobs
from foerster_async.runtime.seeds import Stream, generator, resolve_seed
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.simulate import Options, collect

BATCHED_REPLICATES, ROW_BY_ROW_REPLICATES = 15, 3


def predictive(
    *,
    observations: Any = None,
    simulations: int | Bank | None = None,
    nan: str = "error",
    draws: int = 31,
    tolerance: float = 0.1,
    level: float = 0.01,
    seed: int | None = 0,
) -> Callable[[Fitted], Awaitable[Assessment]]:
    """A validator that compares predictions with fresh observations. It needs no true parameters.

    `observations` are real ones, read as by `fa.infer_many`, with `nan`. Without them it uses
    `simulations`: a count, by default up to 1,000, or a bank that training has not seen. Part of
    each is withheld, and ranked among `draws` predictions from the rest. Where the simulator can be
    run with its targets set, and does not await, each observation is also ranked among replicates
    of it from one posterior draw.

    The ranks get the tests of `fa.checks.calibration`: a model fails on evidence that an error
    exceeds `tolerance`, in sds, and one within that fails with a chance of at most `level`. Under
    100 observations can fail a model, but not pass it. Cancellation propagates.
    """
    if observations is not None and simulations is not None:
        raise InvalidValueError("Give predictive either observations or simulations, not both.")
    rows, standard = checked_rows(simulations), Standard(tolerance, level)
    count, chosen_seed = checked_draws(draws), resolve_seed(seed)

    def work(fitted: Fitted, job: jobs.Job) -> Assessment:
        examinee = Examinee(fitted)
        columns: Columns
        if observations is None:
            bank, data = examinee.fresh_rows(rows, chosen_seed, job)
            columns, present = bank.columns, np.ones((len(bank), examinee.slots.count), bool)
        else:
            table = read_observations(fitted.problem, observations, nan, job, many=True)
            if not table.rows:
                raise InvalidValueError("predictive needs at least one observation.")
            columns, present = table.values, examinee.slots.mask(table.present, table.rows)
            data = {"source": "observations", "rows": table.rows, "seed": chosen_seed}
        evidence = []
        for number, mask in enumerate(_masks(examinee, present, chosen_seed)):
            observed, seeds = mask.observed, (chosen_seed, number)
            withheld = present & (examinee.layout.role == FREE)
            found = {
                "withheld": examine(
                    examinee, None, columns, observed, withheld, count, standard, seeds, job
                ),
                "replicated": _replicated(examinee, columns, observed, standard, seeds, job),
            }
            enough = len(present) >= FEWEST_ROWS
            evidence += [
                Evidence(examinee.describe(mask), data | {"compared": how}, findings, enough)
                for how, findings in found.items()
            ]
        if not any(each.findings for each in evidence):
            raise UnsupportedError(
                "This model predicts no data: its conditionings withhold none, and its simulator "
                "cannot be run with the targets set. Use fa.checks.calibration()."
            )
        return standard.assess(evidence)

    async def validator(fitted: Fitted) -> Assessment:
        return await jobs.run(lambda job: work(fitted, job))

    return validator


def _masks(examinee: Examinee, present: Array, seed: int) -> list[Mask]:
    masks = examinee.usual_masks(len(present), seed)
    if examinee.problem.conditionings is None or examinee.problem.plates:
        return [Mask(mask.name, mask.observed & present) for mask in masks]
    usable = [mask for mask in masks if (present >= mask.observed).all()]
    if not usable:
        raise InvalidValueError(
            "None of the model's conditionings is there in every observation. Leave out the "
            "observations with gaps."
        )
    return usable


def _replicated(
    examinee: Examinee,
    columns: Columns,
    observed: Array,
    standard: Standard,
    seeds: tuple[int, int],
    job: jobs.Job,
) -> list[Finding]:
    """Given one exact posterior draw, an observation is just one more run of the simulator."""
    task, problem, slots = examinee.task, examinee.problem, examinee.slots
    chosen = observed.any(0) & (examinee.layout.role == FREE)
    if task is None or not chosen.any() or not _can_set_targets(examinee):
        return []
    chunks = [v for _, v in answers.answers(examinee, None, columns, observed, 1, seeds, job)]
    causes = {name: columns[name] for name in problem.known_inputs}
    causes |= {name: np.concatenate([c[name][:, 0] for c in chunks]) for name in problem.targets}
    each = BATCHED_REPLICATES if task.plan() else ROW_BY_ROW_REPLICATES
    truth = slots.reals(columns, len(observed))
    ranks, kept = Ranks(*examinee.labels(chosen)), []
    rng = generator(seeds[0], Stream.CHECKS, REPLICATES, seeds[1])
    size = max(answers.CHUNK_VALUES // (each * slots.count), 1)
    # A draw that the simulator cannot run is left out, which says nothing of its observation.
    policy = Failures(examinee.failures.retries, examinee.failures.timeout, drop=True)
    for start in range(0, len(observed), size):
        rows = np.arange(start, min(start + size, len(observed)))
        given = {name: column[rows].repeat(each, 0) for name, column in causes.items()}
        seeding = Seeding(seeds[0], Stream.CHECK_ROWS, (seeds[1], start), given)
        made = collect(task, range(len(rows) * each), seeding, Options(policy, phase=None), job)
        owner = made.kept_indices() // each
        whole = np.bincount(owner, minlength=len(rows)) == each
        if whole.any():
            replicates = slots.reals(made.bank().columns, len(owner))[whole[owner]][:, chosen]
            rows = rows[whole]
            replicates = replicates.reshape(len(rows), each, -1)
            ranks.add(truth[rows][:, chosen], replicates, observed[rows][:, chosen], rng)
            kept.append(rows)
    if not kept:
        return []
    features = slots.reals(causes, len(observed))[np.concatenate(kept)][:, slots.mask_of(causes)]
    return ranks.findings(features, standard.tolerance, job)


def _can_set_targets(examinee: Examinee) -> bool:
    """Whether setting the targets and known inputs is the same as conditioning on them."""
    task, problem = examinee.task, examinee.problem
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
