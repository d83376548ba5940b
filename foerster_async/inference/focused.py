"""Draws and densities from a focused model, which refuses data that it does not hold for."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.compiler.problem import Problem
from foerster_async.data.numbers import Numbers
from foerster_async.data.tables import Table
from foerster_async.errors import InvalidValueError, UnsupportedError
from foerster_async.estimators.posterior import Estimate
from foerster_async.estimators.smoothing import NormalMixture, smooth
from foerster_async.fitted.focus import Experiment, Focus, FocusedObservation, Question
from foerster_async.fitted.model import Fitted
from foerster_async.model.names import Name
from foerster_async.model.supports import Array
from foerster_async.runtime.cache import Cache
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator

NEAREST_TRIED = 3
SAME = 1e-6
"""The squared distance, in standardised data, within which two observations count as one."""
SMOOTHED_DRAWS, FEWEST_SMOOTHED, DEQUANTISED = 8000, 50, 64
REPAIR = (
    "Train for it with fa.train(task, observed=..., simulations=...), which also takes a list, or "
    "for every observation with fa.train(task)."
)
KEPT_ANSWERS, KEPT_FITS = 16, 64
_ANSWERS: weakref.WeakKeyDictionary[Focus, Cache] = weakref.WeakKeyDictionary()
"""An answer and its fits take up to seconds, and follow from the model and the data alone."""


@dataclass(frozen=True)
class _Answer:
    numbers: Numbers
    experiment: Experiment
    focused: FocusedObservation
    estimate: Estimate
    fits: Cache = field(default_factory=lambda: Cache(KEPT_FITS))

    def sample(self, job: Job) -> Array:
        """The real values of many draws, which are the same each time."""
        rng = generator(0, Stream.FOCUS)
        return _dequantised(self.numbers, self.columns(SMOOTHED_DRAWS, rng, job), rng)[0]

    def columns(self, count: int, rng: np.random.Generator, job: Job) -> dict[Name, Array]:
        """Draws of each variable that has unknown elements, in the observation's own counts."""
        estimate, latents = self.estimate, self.focused.latents
        parameters, latent = self.experiment.parameters, self.focused.latent
        points = estimate.draw(count, rng, job.check)
        reals = np.zeros((count, self.numbers.size))
        reals[:, parameters] = estimate.prior(points)
        if latents is not None:
            features = estimate.features(reals[:, parameters], points)
            reals[:, latent] = latents.draw(estimate.likelihood, features, estimate.data, rng)
        return self.numbers.columns(reals[:, parameters | latent], parameters | latent)


def draws(
    fitted: Fitted, table: Table, count: int, rngs: Sequence[np.random.Generator], job: Job
) -> dict[Name, Array]:
    """(rows, count, ...) for each variable that some row leaves unknown, in `fitted`'s shapes."""
    values: dict[Name, Array] = {}
    for row, rng in enumerate(rngs):
        answer = _answer(fitted, table.part(slice(row, row + 1)), job)
        for name, column in answer.columns(count, rng, job).items():
            column = _padded(column, fitted.problem.schema[name].shape)
            if name not in values:
                values[name] = np.repeat(column[None], table.rows, 0)
            values[name][row] = column
    return values


def require_held(fitted: Fitted, table: Table, job: Job) -> None:
    """Refuse a table with a row that the model does not hold for."""
    for row in range(table.rows):
        _answer(fitted, table.part(slice(row, row + 1)), job)


def log_density(fitted: Fitted, values: Table, observation: Table, job: Job) -> Array:
    """For each row of `values`. It is that of a smooth fit to many of the posterior's draws."""
    answer, rng = _answer(fitted, observation, job), generator(0, Stream.FOCUS, 1)
    numbers, sample = answer.numbers, functools.cache(lambda: answer.sample(job))
    values = values.resized(fitted.problem, answer.experiment.lengths)
    unknown = answer.experiment.parameters | answer.focused.latent
    patterns, which = np.unique(
        numbers.mask(values.present, values.rows) & unknown, axis=0, return_inverse=True
    )
    random = any(numbers.transforms[n].dequantises for n in numbers.names(numbers.continuous))
    versions = [
        _dequantised(numbers, values.values, rng) for _ in range(DEQUANTISED if random else 1)
    ]
    reals, slopes = (np.array(part) for part in zip(*versions, strict=True))
    density = np.empty(values.rows)
    for number, asked in enumerate(patterns):
        discrete, continuous = asked & ~numbers.continuous, asked & numbers.continuous
        rows = np.flatnonzero(which == number)
        keys, group = np.unique(reals[0][rows][:, discrete], axis=0, return_inverse=True)
        for position, key in enumerate(keys):
            job.check()
            own = rows[group == position]
            make = functools.partial(_smoothed, sample, discrete, key, continuous)
            density[own], fit = answer.fits.get((asked.tobytes(), key.tobytes()), make)
            if fit is not None:
                logs = [fit.log_prob(version[own][:, continuous]) for version in reals]
                logs += slopes[:, own][..., continuous].sum(2)
                density[own] += scipy.special.logsumexp(logs, 0) - np.log(len(reals))
    return density


def _smoothed(
    sample: Callable[[], Array], discrete: Array, key: Array, continuous: Array
) -> tuple[float, NormalMixture | None]:
    """The log probability that the `discrete` places hold `key`, and the rest's density if so."""
    reals = sample()
    if np.isnan(reals[:, continuous]).any():
        raise UnsupportedError(
            "A focused model has no density for a list, or for a value that may be exactly "
            "zero. Leave it out of the values."
        )
    matching = (reals[:, discrete] == key).all(1)
    if not matching.any():
        return -np.inf, None
    chosen = reals[matching] if matching.sum() >= FEWEST_SMOOTHED else reals
    return np.log(matching.mean()), smooth(chosen[:, continuous]) if continuous.any() else None


def _dequantised(
    numbers: Numbers, columns: Mapping[Name, Array], rng: np.random.Generator
) -> tuple[Array, Array]:
    """Real values that have a density, with log Jacobians. Counts and labels stay as they are."""
    rows = len(next(iter(columns.values())))
    reals, slopes = numbers.of(columns, rows), np.zeros((rows, numbers.size))
    for name in columns.keys() & set(numbers.names(numbers.continuous)):
        transform, place = numbers.transforms[name], numbers.places[name]
        parts = transform.dequantise(columns[name], rng.random((rows, *transform.shape)))
        reals[:, place], slopes[:, place] = (part.reshape(rows, -1) for part in parts)
    return reals, slopes


def _answer(fitted: Fitted, row: Table, job: Job) -> _Answer:
    focus, question = fitted.focus, Question.of(fitted.problem, row)
    assert focus is not None
    arrays = question.inputs, question.observed, question.data
    key = *question.lengths.items(), *(each.tobytes() for each in arrays)
    answers = _ANSWERS.setdefault(focus, Cache(KEPT_ANSWERS))
    return answers.get(key, lambda: _new_answer(focus, fitted.problem, question, job))


def _new_answer(focus: Focus, problem: Problem, question: Question, job: Job) -> _Answer:
    experiment = next((each for each in focus.experiments if question.shares_inputs(each)), None)
    if experiment is None:
        raise _refusal("has other known inputs or counts")
    numbers = experiment.numbers(problem)
    alike = [each for each in experiment.observations if (each.observed == question.observed).all()]
    if not alike:
        raise _refusal("has other sites or gaps")

    def distance(each: FocusedObservation) -> float:
        own, other = each.estimate.likelihood.transform(
            np.array([each.estimate.data, question.data])
        )
        return float(((own - other) ** 2).sum())

    for each in sorted(alike, key=distance)[:NEAREST_TRIED]:
        # Rounding alone is no test for data whose spread is small beside their size.
        if np.allclose(question.data, each.estimate.data, 1e-6, 0) and distance(each) < SAME:
            return _Answer(numbers, experiment, each, each.estimate)
        rng = generator(0, Stream.FOCUS)
        estimate = each.estimate.adapted(question.data, rng, job.check)
        if not focus.refuses or estimate.fit(rng, job.check).holds:
            return _Answer(numbers, experiment, each, estimate)
    raise _refusal("lies outside the region that its simulations cover")


def _refusal(cause: str) -> InvalidValueError:
    return InvalidValueError(
        "This model is focused: it holds only near the observations that it was trained for, and "
        f"this one {cause}. {REPAIR}"
    )


def _padded(column: Array, shape: tuple[int, ...]) -> Array:
    """With room for the members that other rows have."""
    widths = [(0, most - own) for most, own in zip(shape, column.shape[1:], strict=True)]
    return np.pad(column, [(0, 0), *widths], "edge") if np.any(widths) else column
