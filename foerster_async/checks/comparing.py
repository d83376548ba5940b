"""`fa.checks.reference`."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.checks import answers
from foerster_async.checks.columns import Paired, paired
from foerster_async.checks.questions import Examinee, checked_rows
from foerster_async.checks.ranks import INTERVALS, QUANTILES, pairs_among
from foerster_async.checks.verdict import Evidence, Finding, Standard, beyond
from foerster_async.data.bank import Bank
from foerster_async.data.frames import element_label, json_ready
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.fitted.model import Assessment, Fitted
from foerster_async.inference.infer import infer
from foerster_async.inference.posterior import Posterior
from foerster_async.model.names import NameIndex, as_name
from foerster_async.model.supports import Array
from foerster_async.parsing.containers import is_container
from foerster_async.parsing.labels import by_site
from foerster_async.runtime import jobs
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.seeds import Stream, generator, resolve_seed

FEWEST_DRAWS = 100
_CUTS = np.unique(np.concatenate([QUANTILES, 0.5 + INTERVALS / 2, 0.5 - INTERVALS / 2]).round(3))


def reference(
    observed: Any = None,
    samples: Any = None,
    *,
    mean: Any = None,
    sd: Any = None,
    draws: int = 10_000,
    simulations: int | Bank | None = None,
    nan: str = "error",
    tolerance: float = 0.1,
    level: float = 0.01,
    seed: int | None = 0,
) -> Callable[[Fitted], Awaitable[Assessment]]:
    """A validator that compares the posterior given `observed` with an answer known otherwise.

    It judges the network's own draws, with no correction.

    The answer is `mean` and `sd`, each a mapping of names to values, or `samples`: independent
    draws by name, or a `Posterior`. With a list of observations, each of these is a list too. It
    fails a model on evidence that a mean is off by over `tolerance` sds, an sd by over that share,
    or a quantile or a correlation by as much, and fails one within that with a chance of at most
    `level`. Each observation is read as by `fa.infer`, with `nan`, and gets `draws` draws.

    With no observation it compares posteriors, pooled over fresh `simulations`, with those rows'
    own values. A network that returns the prior agrees with them, so that can fail a model and
    never passes one. Cancellation propagates.
    """
    standard, chosen_seed = Standard(tolerance, level), resolve_seed(seed)
    count, rows = whole_number("draws", draws, low=FEWEST_DRAWS), checked_rows(simulations)
    known = _known(observed, samples, mean, sd)
    if known and rows is not None:
        raise InvalidValueError("Give reference either an observation or simulations, not both.")

    async def validator(fitted: Fitted) -> Assessment:
        if not known:
            return await jobs.run(lambda job: _pooled(fitted, rows, standard, chosen_seed, job))
        evidence = []
        for number, answer in enumerate(known):
            own_seed = int(generator(chosen_seed, Stream.CHECKS, number).integers(2**63))
            posterior = await infer(
                fitted, answer.observed, draws=count, nan=nan, seed=own_seed, exact=False
            )
            compare = functools.partial(answer.compare, posterior, standard.tolerance, chosen_seed)
            evidence.append(await jobs.run(compare))
        return standard.assess(evidence)

    return validator


@dataclass(frozen=True)
class _Known:
    observed: Any
    samples: Any
    mean: Mapping[Any, Any]
    sd: Mapping[Any, Any]

    def compare(self, posterior: Posterior, tolerance: float, seed: int, job: jobs.Job) -> Evidence:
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
        return Evidence(json_ready(mask), json_ready(data | {"seed": seed}), findings)

    def _moments(self, posterior: Posterior, tolerance: float) -> list[Finding]:
        columns = {}
        names = posterior.problem.names
        mean, sd = (_by_label(names, given) for given in (self.mean, self.sd))
        for name in mean | sd:
            values = posterior[name]
            if values.dtype.kind not in "biuf":
                raise InvalidValueError(f"{name!r} has labels, and so no mean. Give samples=.")
            given = [_moment(name, k.get(name), values.shape[1:]) for k in (mean, sd)]
            if (given[1] < 0).any():
                raise InvalidValueError(f"The sd of {name!r} is negative.")
            for element in np.ndindex(values.shape[1:]):
                column = values[(slice(None), *element)].astype(float)
                columns[element_label(as_name(name), element)] = (
                    column,
                    *(g[element] for g in given),
                )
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


def _by_label(names: NameIndex, given: Mapping[Any, Any]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for name, value in given.items():
        found |= by_site(names, name, value) if is_container(type(value)) else {name: value}
    return found


def _moment(name: Any, given: Any, shape: tuple[int, ...]) -> Array:
    if given is None:
        return np.full(shape, np.nan)
    with contextlib.suppress(TypeError, ValueError):
        if np.isfinite(values := np.broadcast_to(np.asarray(given, float), shape)).all():
            return values
    raise InvalidValueError(
        f"The mean and sd of {name!r} must be finite numbers of shape {shape}; got {given!r}."
    )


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
    fitted: Fitted, rows: int | Bank | None, standard: Standard, seed: int, job: jobs.Job
) -> Assessment:
    examinee, evidence = Examinee(fitted), []
    bank, data = examinee.fresh_rows(rows, seed, job)
    truth = examinee.slots.reals(bank.columns, len(bank))
    for number, mask in enumerate(examinee.usual_masks(len(bank), seed)):
        if (chosen := np.asarray(examinee.unknown(mask.observed).any(0))).any():
            chunks = answers.answers(
                examinee, None, bank.columns, mask.observed, 1, (seed, number), job
            )
            drawn = np.concatenate([answers.reals(examinee, values)[:, 0] for _, values in chunks])
            both = Paired(drawn[:, chosen], truth[:, chosen], examinee.labels(chosen)[0])
            findings = _samples(both, standard.tolerance, job)
            evidence.append(Evidence(examinee.describe(mask), data, findings, conclusive=False))
    return standard.assess(evidence)
