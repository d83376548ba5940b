"""A likelihood pooled from several estimators, with exponents that held-out rows choose.

The candidates are the emulator, a network on the emulator's residuals, and a network on the data.
They are judged by the posteriors that they give: how well each held-out row's data pick out its
own parameters among those of other rows. The exponents sum to at most one, so estimators that are
too sure of themselves are tempered.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.estimators.autoregressive import Autoregressive, Rows
from foerster_async.estimators.emulator import Emulator, choose_transform, resolution, whole_numbers
from foerster_async.estimators.scaling import LINEAR_RANGE, PowerTransform, Whitening, compress
from foerster_async.model.supports import Array

ESTIMATORS = "emulator", "emulator with learned noise", "learned likelihood"
FOLDS, CONTRASTS = 5, 16
FEWEST_HELD_OUT, MOST_HELD_OUT, HELD_OUT_VALUES = 150, 600, 2**15
FEWEST_FOR_NETWORKS = 40
NEGLIGIBLE = 0.08
"""An estimator with a smaller share of the exponents is not worth evaluating."""
LEAST_GAIN, MANY_ROWS = 0.01, 2000
"""In log density for each number of the data. Networks that gain less still average out some of
the emulator's error, but with many rows that is not worth their time."""
AT_ONCE = 2**17


@dataclass(frozen=True)
class Effort:
    """How much work a fit gets."""

    steps: int
    """The most updates of a network."""
    members: int = 1
    """How many of the folds are held out in turn."""
    networks: tuple[bool, bool] = (True, True)
    """Whether to try the network on the residuals, and that on the data."""


@dataclass(frozen=True, eq=False)
class Member:
    """The three estimators, fitted to all rows but one fold."""

    emulator: Emulator
    of_residuals: Autoregressive | None
    of_data: Autoregressive | None

    @classmethod
    def fit(
        cls,
        rows: Rows,
        held_out: Rows,
        least_sd: Array,
        effort: Effort,
        rng: np.random.Generator,
        check: Callable[[], None],
    ) -> Self:
        check()
        emulator, left_out = Emulator.fit(*rows, least_sd)
        residuals = emulator.residuals(held_out.inputs, held_out.values)[0]
        typical_sd = np.median(emulator.predict(held_out.inputs)[1], 0)
        of_residuals = (
            rows._replace(values=compress(left_out)),
            held_out._replace(values=compress(residuals)),
            least_sd / typical_sd,
        )
        enough = len(rows.inputs) >= FEWEST_FOR_NETWORKS
        first, second = (
            Autoregressive.fit(*examples, effort.steps, rng, check) if tried and enough else None
            for tried, examples in zip(
                effort.networks, (of_residuals, (rows, held_out, least_sd)), strict=True
            )
        )
        return cls(emulator, first, second)

    @property
    def tried(self) -> Array:
        return np.array([True, bool(self.of_residuals), bool(self.of_data)])

    def terms(self, inputs: Array, values: Array, check: Callable[[], None]) -> Array:
        """(rows, estimators) log densities. `values` has a row for each input, or one for all."""
        terms, size = np.zeros((len(inputs), len(ESTIMATORS))), max(AT_ONCE // values.shape[1], 1)
        for start in range(0, len(inputs), size):
            check()
            rows = slice(start, start + size)
            given, own = inputs[rows], values[rows] if len(values) > 1 else values
            residuals, jacobian = self.emulator.residuals(given, own)
            terms[rows, 0] = jacobian - (residuals**2 + math.log(2 * math.pi)).sum(1) / 2
            if self.of_residuals:
                bounded = compress(residuals)
                jacobian -= np.maximum(np.abs(bounded) - LINEAR_RANGE, 0).sum(1)
                terms[rows, 1] = jacobian + self.of_residuals.log_prob(given, bounded)
            if self.of_data:
                terms[rows, 2] = self.of_data.log_prob(given, own)
        return terms

    def contrasts(
        self, held_out: Rows, count: int, rng: np.random.Generator, check: Callable[[], None]
    ) -> Array:
        """(rows, count, estimators): each row's data, under its parameters and then others'."""
        order = rng.permutation(len(held_out.inputs))
        others = order[(np.arange(len(order))[:, None] + np.arange(count)) % len(order)]
        values = np.repeat(held_out.values[order], count, 0)
        return self.terms(held_out.inputs[others.ravel()], values, check).reshape(*others.shape, -1)

    def keeping(self, exponents: Array) -> "Member":
        first, second = exponents[1:] > 0
        return Member(
            self.emulator, self.of_residuals if first else None, self.of_data if second else None
        )


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The density of transformed data given parameters: the geometric mean over its members."""

    whitening: Whitening
    transform: PowerTransform
    members: tuple[Member, ...]
    exponents: Array
    """One for each of `ESTIMATORS`."""
    lowest: float
    """Data whose log likelihood is below this are unlike those of any simulation."""

    @classmethod
    def fit(
        cls,
        parameters: Array,
        data: Array,
        weights: Array,
        observed: Array,
        effort: Effort,
        rng: np.random.Generator,
        check: Callable[[], None],
    ) -> Self:
        """Fit it for use near the `observed` data.

        `weights`, from 0 to 1, say how much each row matters. They may not depend on its `data`.
        """
        whitening, whole = Whitening.fit(parameters, weights), whole_numbers(data)
        inputs = whitening(parameters)
        transform = choose_transform(inputs, data, weights, whole).resolving(
            observed, data, weights
        )
        rows, least_sd = Rows(inputs, transform(data), weights), resolution(transform, data, whole)
        most = int(np.clip(HELD_OUT_VALUES // data.shape[1], FEWEST_HELD_OUT, MOST_HELD_OUT))
        central = np.flatnonzero(weights >= np.median(weights) / 2)[::-1]
        members, judged = [], []
        for fold in range(min(effort.members, len(central))):
            held = central[fold::FOLDS][:most]
            training = Rows(*(np.delete(part, held, 0) for part in rows))
            held_out = Rows(*(part[held] for part in rows))
            members.append(Member.fit(training, held_out, least_sd, effort, rng, check))
            count = int(np.clip(len(central) // FOLDS, 1, CONTRASTS))
            judged.append(members[-1].contrasts(held_out, count, rng, check))
            decides = not fold and weights.sum() >= MANY_ROWS
            if decides and _emulator_suffices(judged[0], members[0].tried, data.shape[1]):
                members[0] = Member(members[0].emulator, None, None)
                effort = dataclasses.replace(effort, networks=(False, False))
        tried = np.all([member.tried for member in members], 0)
        terms = np.concatenate(judged)
        exponents = _chosen_exponents(terms, tried)
        low, middle = np.quantile(terms[:, 0] @ exponents, [0.02, 0.5]).tolist()
        kept = tuple(member.keeping(exponents) for member in members)
        return cls(whitening, transform, kept, exponents, low - 2 * (middle - low) - 3)

    def log_prob(self, parameters: Array, data: Array, check: Callable[[], None]) -> Array:
        """For each row of `parameters`, given the one vector of `data`."""
        inputs, values = self.whitening(parameters), self.transform(data[None])
        return np.mean([m.terms(inputs, values, check) @ self.exponents for m in self.members], 0)


def _emulator_suffices(terms: Array, tried: Array, columns: int) -> bool:
    """Whether no network fits held-out data better, or tells their parameters from others' better.

    `terms` are what `Member.contrasts` gives. The fit alone would miss one column among many.
    """
    own = terms[:, 0]
    picks = own - scipy.special.logsumexp(terms, 1)
    fit, contrast = ((each - each[:, :1])[:, tried] for each in (own, picks))
    hopes = fit.mean(0) + fit.std(0) / math.sqrt(len(fit))
    shown = contrast.mean(0) - contrast.std(0) / math.sqrt(len(contrast))
    return bool(hopes.max() < LEAST_GAIN * columns and shown.max() < LEAST_GAIN)


def _chosen_exponents(terms: Array, tried: Array) -> Array:
    """`terms` are what `Member.contrasts` gives."""
    gains, own = terms - terms[:, :1], terms[:, 0]
    # Where every estimator picks out every row, only their fit to the data tells them apart.
    fits = np.where(tried, (own - own[:, :1]).clip(-10, 10).mean(0), -np.inf)
    exponents = _best_exponents(gains, scipy.special.softmax(10 * fits), tried)
    kept = exponents >= NEGLIGIBLE * exponents.sum()
    if (kept != tried).any():
        exponents = _best_exponents(gains, exponents * kept / (exponents @ kept), kept)
    return exponents


def _best_exponents(gains: Array, expected: Array, allowed: Array) -> Array:
    """Minimise the contrastive loss, which is convex, under a weak prior around `expected`.

    `gains` is (rows, contrasts, estimators): the log likelihood of other rows' parameters, less
    that of the row's own.
    """

    def loss(exponents: Array) -> tuple[float, Array]:
        logits, away = gains @ exponents, exponents - expected
        chances = scipy.special.softmax(logits, 1)
        value = scipy.special.logsumexp(logits, 1).sum() + away @ away + 4 * away.sum() ** 2
        slope = np.einsum("rc,rce->e", chances, gains) + 2 * away + 8 * away.sum()
        return value / len(gains), slope / len(gains)

    found = scipy.optimize.minimize(
        loss,
        expected / 2,
        jac=True,
        method="SLSQP",
        bounds=[(0, float(each)) for each in allowed],
        constraints=scipy.optimize.LinearConstraint(np.ones(len(expected)), 1e-3, 1),
    )
    exponents = found.x.clip(0, 1) * allowed
    return exponents if np.isfinite(found.fun) and exponents.any() else expected
