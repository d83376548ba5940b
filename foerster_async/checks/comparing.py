"""`fa.checks.reference`."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.checks import answers
from foerster_async.checks.cases import fresh_cases
from foerster_async.checks.columns import Paired, paired
from foerster_async.checks.ranks import INTERVALS, QUANTILES, pairs_among
from foerster_async.checks.tested_model import TestedModel, checked_rows
from foerster_async.checks.verdict import Criterion, Finding, MaskFindings, beyond
from foerster_async.data.bank import Bank
from foerster_async.data.frames import json_ready
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.fitted.model import Assessment, Fitted
from foerster_async.inference.infer import infer
from foerster_async.inference.posterior import Posterior
from foerster_async.model.names import Name, NameIndex, as_name
from foerster_async.model.supports import Array, Circular
from foerster_async.parsing.containers import is_container
from foerster_async.parsing.labels import by_site
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.seeds import Stream, generator, resolve_seed

Moments = Mapping[Any, object]
"""A number or an array for each name. A tuple of parts is a name too, so the keys are open."""

FEWEST_DRAWS = 100
_CUTS = np.unique(np.concatenate([QUANTILES, 0.5 + INTERVALS / 2, 0.5 - INTERVALS / 2]).round(3))


def reference(
    observed: object = None,
    samples: object = None,
    *,
    mean: Moments | Sequence[Moments] | None = None,
    sd: Moments | Sequence[Moments] | None = None,
    draws: int = 10_000,
    simulations: int | Bank | None = None,
    nan: str = "error",
    tolerance: float = 0.1,
    level: float = 0.01,
    seed: int | None = 0,
) -> Callable[[Fitted], Awaitable[Assessment]]:
    """A validator that compares the posterior given `observed` with an answer known otherwise.

    It judges the network's own draws, with no correction. With no observation it compares
    posteriors, pooled over fresh simulations, with those rows' own values. A network that returns
    the prior agrees with them, so that can fail a model and never passes one. Cancellation
    propagates.

    Args:
        observed: An observation, as for `fa.infer`, or a list of them. With a list, `samples`,
            `mean` and `sd` are lists too.
        samples: Independent draws of the right answer by name, or a `Posterior`.
        mean: The right means, by name.
        sd: The right standard deviations, by name.
        draws: How many draws the model makes for each observation.
        simulations: With no observation, how many rows to simulate, or a bank of them.
        nan: `"missing"` makes NaN in the observation a gap. Otherwise it is an error.
        tolerance: A model fails if a mean or a quantile is shown to be off by more than so many
            sds, or an sd by more than this share.
        level: The most chance of failing a model that is within the tolerance.
        seed: Fixes the draws.
    """
    criterion, chosen_seed = Criterion(tolerance, level), resolve_seed(seed)
    count, rows = whole_number("draws", draws, low=FEWEST_DRAWS), checked_rows(simulations)
    known = _known(observed, samples, mean, sd)
    if known and rows is not None:
        raise InvalidValueError("Give reference either an observation or simulations, not both.")

    async def validator(fitted: Fitted) -> Assessment:
        if not known:
            return await jobs.run(lambda job: _pooled(fitted, rows, criterion, chosen_seed, job))
        results = []
        for number, answer in enumerate(known):
            own_seed = int(generator(chosen_seed, Stream.CHECKS, number).integers(2**63))
            posterior = await infer(
                fitted, answer.observed, draws=count, nan=nan, seed=own_seed, exact=False
            )
            compare = functools.partial(answer.compare, posterior, criterion.tolerance, chosen_seed)
            results.append(await jobs.run(compare))
        return criterion.assess(results)

    return validator


@dataclass(frozen=True)
class _Known:
    observed: object
    samples: object
    mean: Mapping[Name, object]
    sd: Mapping[Name, object]

    def compare(
        self, posterior: Posterior, tolerance: float, seed: int, job: jobs.Job
    ) -> MaskFindings:
        table = posterior.observation
        given = {
            name: np.where(table.present[name], values.astype(object), np.array(None))[0]
            for name, values in table.values.items()
        }
        data = {"observed": given, "mean": self.mean, "sd": self.sd, "draws": posterior.draws}
        findings = self._moments(posterior, tolerance)
        if self.samples is not None:
            both = paired(posterior, self.samples, ("The posterior", "samples"))
            if len(both.second) < FEWEST_DRAWS:
                raise InvalidValueError(
                    f"samples needs at least {FEWEST_DRAWS} draws, draws first; it has "
                    f"{len(both.second)}."
                )
            findings += _samples(both, tolerance, job)
            data["samples"] = len(both.second)
        mask = {"name": "given", "observed": {n: p[0] for n, p in table.present.items()}}
        return MaskFindings(json_ready(mask), json_ready(data | {"seed": seed}), findings)

    def _moments(self, posterior: Posterior, tolerance: float) -> list[Finding]:
        columns = {}
        names = posterior.problem.names
        mean, sd = (_by_label(names, given) for given in (self.mean, self.sd))
        for name in mean | sd:
            values = posterior[name]
            if values.dtype.kind not in "biuf":
                raise InvalidValueError(f"{name!r} has labels, and so no mean. Give samples=.")
            site = names.members(name, "")[0]
            exists = ~np.ma.getmaskarray(values[:1])[0]
            given = [_moment(name, known.get(name), exists) for known in (mean, sd)]
            if (given[1] < 0).any():
                raise InvalidValueError(f"The sd of {name!r} is negative.")
            values = np.ma.getdata(values).astype(float)
            if isinstance(getattr(posterior.problem.schema.get(site), "support", None), Circular):
                values = Circular.unwrapped(values)
                turns = np.round((given[0] - values.mean(0)) / (2 * np.pi))
                given[0] = given[0] - 2 * np.pi * turns
            draws_last = np.moveaxis(values, 0, -1)
            for heading, at in posterior.members.headings(as_name(name), exists.shape).items():
                columns[heading] = draws_last[at], given[0][at], given[1][at]
        if not columns:
            return []
        draws, means, sds = map(np.array, zip(*columns.values(), strict=True))
        known = _Moments(means, sds, np.zeros(len(means)), np.zeros(len(means)))
        return _Moments.of(draws.T).against(known, list(columns), tolerance)


@dataclass(frozen=True)
class _Moments:
    """Of each column, with their standard errors. NaN marks what is not known."""

    mean: Array
    sd: Array
    mean_error: Array
    sd_error: Array

    @classmethod
    def of(cls, draws: Array) -> "_Moments":
        mean = draws[0] + (draws - draws[0]).mean(0)
        sd, root = (draws - mean).std(0), np.sqrt(len(draws))
        squares = ((draws - mean) / np.where(sd > 0, sd, 1)) ** 2
        return cls(mean, sd, sd / root, sd * squares.std(0) / (2 * root))

    def against(self, known: "_Moments", names: list[str], tolerance: float) -> list[Finding]:
        rounding = 1e-12 * np.abs(self.mean)
        allowed = tolerance * np.where(np.isnan(known.sd), self.sd, known.sd) + rounding
        findings = []
        for check, found, expected, error in (
            ("mean", self.mean, known.mean, np.hypot(self.mean_error, known.mean_error)),
            ("sd", self.sd, known.sd, np.hypot(self.sd_error, known.sd_error)),
        ):
            if len(at := np.flatnonzero(~np.isnan(expected))):
                p_values = beyond(found - expected, allowed, error)
                numbers = (array[None, at] for array in (found, expected, allowed, p_values))
                findings.append(Finding.worst(check, [names[i] for i in at], [check], *numbers))
        return findings


def _known(observed: Any, samples: Any, mean: Any, sd: Any) -> list[_Known]:
    given = {"samples": samples, "mean": mean, "sd": sd}
    if observed is None:
        if any(value is not None for value in given.values()):
            raise InvalidValueError("Say what the answer is conditional on: observed={...}.")
        return []
    if isinstance(observed, list | tuple):
        for name, value in given.items():
            if value is not None and not (
                isinstance(value, list | tuple) and len(value) == len(observed) > 0
            ):
                raise InvalidValueError(f"{name} must be a list, one for each observation.")
        if not observed:
            raise InvalidValueError("observed is an empty list. Give at least one observation.")
        lists = ([None] * len(observed) if value is None else value for value in given.values())
        return [known for case in zip(observed, *lists, strict=True) for known in _known(*case)]
    for name, value in given.items():
        if value is not None and not hasattr(value, "keys"):
            raise InvalidTypeError(f"{name} must map names to values, not {type(value).__name__}.")
    known = _Known(observed, samples, *({} if m is None else dict(m) for m in (mean, sd)))
    if samples is None and not known.mean and not known.sd:
        raise InvalidValueError("reference needs the right answer: give mean=, sd= or samples=.")
    return [known]


def _by_label(names: NameIndex, given: Mapping[Name, object]) -> dict[Name, object]:
    found: dict[Name, object] = {}
    for name, value in given.items():
        found |= by_site(names, name, value) if is_container(type(value)) else {name: value}
    return found


def _moment(name: Name, given: object, exists: Array) -> Array:
    """In the shape of a draw. Groups of different counts may be given as a list of lists."""
    values = np.full(exists.shape, np.nan)
    if given is None:
        return values
    with contextlib.suppress(TypeError, ValueError):
        if exists.all() or not isinstance(given, list | tuple):
            values[exists] = np.broadcast_to(np.asarray(given, float), exists.shape)[exists]
        elif len(numbers := _leaves(given)) == exists.sum():
            values[exists] = numbers
        if np.isfinite(values[exists]).all():
            return values
    raise InvalidValueError(
        f"The mean and sd of {name!r} must be finite numbers of shape {exists.shape}, "
        f"not {given!r}."
    )


def _leaves(nested: object) -> list[object]:
    if isinstance(nested, list | tuple):
        return [leaf for part in nested for leaf in _leaves(part)]
    return np.ravel(np.asarray(nested)).tolist()


def _samples(both: Paired, tolerance: float, job: jobs.Job) -> list[Finding]:
    findings = _Moments.of(both.first).against(_Moments.of(both.second), both.names, tolerance)
    findings.append(_quantiles("quantiles", both, tolerance, job))
    if len(chosen := np.array(pairs_among(len(both.names)))):
        centre = np.median(both.second, 0)
        spread = np.abs(both.second - centre).mean(0)
        first, second = (
            np.hstack([s[:, chosen[:, 0]] + sign * s[:, chosen[:, 1]] for sign in (1, -1)])
            for sample in (both.first, both.second)
            for s in [(sample - centre) / np.where(spread > 0, spread, 1)]
        )
        names = [f"{both.names[i]} {sign} {both.names[j]}" for sign in "+-" for i, j in chosen]
        findings.append(_quantiles("pairs", Paired(first, second, names), tolerance, job))
    return findings


def _quantiles(check: str, both: Paired, tolerance: float, job: jobs.Job) -> Finding:
    cuts = np.quantile(both.second, _CUTS, 0, method="lower")
    job.check()
    cuts += 1e-12 * np.abs(cuts)  # so that rounding cannot move an atom past its own cut
    found, expected = (
        np.array([(s <= cut).mean(0) for cut in cuts]) for s in (both.first, both.second)
    )
    sizes = len(both.first), len(both.second)
    shared = np.average([found, expected], 0, sizes)
    spread = np.sqrt(shared * (1 - shared))
    error = spread * np.sqrt(1 / sizes[0] + 1 / sizes[1])
    p_values = beyond(found - expected, tolerance * spread + 0.5 / min(sizes), error)
    statistics = [f"share up to the reference's {cut:.1%} quantile" for cut in _CUTS]
    return Finding.worst(
        check, both.names, statistics, found, expected, tolerance * spread, p_values
    )


def _pooled(
    fitted: Fitted, rows: int | Bank | None, criterion: Criterion, seed: int, job: jobs.Job
) -> Assessment:
    results: list[MaskFindings] = []
    for cases in fresh_cases(TestedModel(fitted), rows, {}, seed, job):
        tested = cases.tested
        truth = tested.reals(cases.columns, cases.rows)
        for mask in tested.usual_masks(cases.rows, seed):
            unknown = tested.unknown(mask.observed)
            if (chosen := np.asarray(unknown.any(0))).any():
                seeds = seed, len(results)
                chunks = answers.answers(tested, None, cases.columns, mask.observed, 1, seeds, job)
                drawn = np.concatenate([answers.reals(tested, each)[:, 0] for _, each in chunks])
                drawn = np.where(unknown, drawn, truth)
                both = Paired(drawn[:, chosen], truth[:, chosen], tested.labels(chosen)[0])
                findings = _samples(both, criterion.tolerance, job)
                results.append(MaskFindings(cases.describe(mask), cases.data, findings, False))
    return criterion.assess(results)
