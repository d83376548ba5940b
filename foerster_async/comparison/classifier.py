"""The ratio of two models' densities at the observed data, from their simulated statistics.

A classifier's log odds estimate that ratio. Only its value at the observation matters, so each fit
takes the simulations that the last one found near it and hard to tell apart (local case-control
sampling, Fithian and Hastie, 2014). The observation is at the origin throughout.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.model.supports import Array

HIDDEN_UNITS, WEIGHT_DECAY, ITERATIONS = 8, 1.0, 100
FITTED_ROWS, MOST_INPUTS = 24_000, 48
BANDWIDTH = 2.0
"""In log odds: how near the observation a simulation has to be to count fully."""


@dataclass(frozen=True)
class Simulated:
    """One model's simulations."""

    statistics: Array
    blocks: Array
    """Rows with the same number here depend on one another."""
    attempts: int
    """How many rows there would be if no run had failed."""


@dataclass(frozen=True)
class Ratio:
    """The log of the first model's density over the second's, at the observation."""

    log: float = 0.0
    error: float = 0.0
    share_of_first: float = 0.5
    """Of the variance that more simulations would remove."""


class Classifier:
    """A linear map and one hidden layer beside it, whose output is the first model's log odds."""

    def __init__(self, statistics: Array, rng: np.random.Generator) -> None:
        """`statistics` are some simulations of both models, by which the inputs are whitened."""
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(statistics.T)))
        self._whitener = (axes / np.sqrt(variances + 0.1))[:, -MOST_INPUTS:].astype(np.float32)
        self._rng, width = rng, self._whitener.shape[1] + 1
        self._weights = np.zeros(width * (HIDDEN_UNITS + 1) + HIDDEN_UNITS)
        self._weights[: width * HIDDEN_UNITS] = rng.normal(0, width**-0.5, width * HIDDEN_UNITS)

    def fit(self, first: Simulated, second: Simulated, check: Callable[[], None]) -> Ratio:
        """Go on from the last fit, with these simulations."""
        inputs, is_first, offsets, blocks = self._sample(first, second, check)

        def loss_and_gradient(weights: Array) -> tuple[float, Array]:
            check()
            odds, hidden, slopes = _forward(weights, inputs)
            errors = scipy.special.expit(odds + offsets) - is_first
            loss = np.logaddexp(0, np.where(is_first, -1, 1) * (odds + offsets)).sum()
            parts = inputs.T @ (errors[:, None] * slopes), errors @ inputs, errors @ hidden
            decay = WEIGHT_DECAY * weights
            return loss + decay @ weights / 2, np.concatenate(parts, None) + decay

        options = {"maxiter": ITERATIONS}
        self._weights = scipy.optimize.minimize(
            loss_and_gradient, self._weights, jac=True, method="L-BFGS-B", options=options
        ).x
        at_origin, gradient = _with_gradients(self._weights, np.eye(1, inputs.shape[1]))
        # The sandwich estimate of the variance, for a network that is linear in its weights.
        odds, gradients = _with_gradients(self._weights, inputs)
        chances = scipy.special.expit(odds + offsets)
        hessian = gradients.T * (chances * (1 - chances)) @ gradients
        sensitivity = np.linalg.solve(hessian + WEIGHT_DECAY * np.eye(len(hessian)), gradient[0])
        influence = np.bincount(blocks, (is_first - chances) * (gradients @ sensitivity))
        of_second, of_first = (influence[i::2] @ influence[i::2] + 1e-12 for i in (0, 1))
        variance = of_first + of_second + WEIGHT_DECAY * sensitivity @ sensitivity
        return Ratio(float(at_origin[0]), float(variance**0.5), of_first / (of_first + of_second))

    def _inputs(self, statistics: Array) -> Array:
        return np.column_stack([np.ones(len(statistics)), statistics @ self._whitener])

    def _sample(
        self, first: Simulated, second: Simulated, check: Callable[[], None]
    ) -> tuple[Array, Array, Array, Array]:
        """Inputs, classes and blocks of some rows, and the log odds that their choice adds."""
        statistics = np.concatenate([first.statistics, second.statistics])
        is_first = np.arange(len(statistics)) < len(first.statistics)
        odds = np.empty(len(statistics))
        for start in range(0, len(odds), FITTED_ROWS):
            check()
            rows = slice(start, start + FITTED_ROWS)
            odds[rows] = _forward(self._weights, self._inputs(statistics[rows]))[0]
        at_origin = _forward(self._weights, np.eye(1, self._whitener.shape[1] + 1))[0]
        nearness = (1 + ((odds - at_origin) / BANDWIDTH) ** 2) ** -2
        prior_odds = np.log(first.attempts / second.attempts)
        chances = scipy.special.expit((odds + prior_odds).clip(-20, 20))
        wishes = nearness * np.array([chances, 1 - chances])  # for a row of either class
        own, scale = np.where(is_first, wishes[1], wishes[0]), 1.0
        for _ in range(8):
            scale *= FITTED_ROWS / np.minimum(scale * own, 1).sum()
        kept = self._rng.random(len(own)) < scale * own
        logs = np.log(np.minimum(scale * wishes[:, kept], 1))
        blocks = 2 * np.concatenate([first.blocks, second.blocks])[kept] + is_first[kept]
        offsets = prior_odds + logs[1] - logs[0]
        return self._inputs(statistics[kept]), is_first[kept], offsets, blocks


def _forward(weights: Array, inputs: Array) -> tuple[Array, Array, Array]:
    """The log odds, the hidden units, and the slope of the log odds in each unit's input."""
    width = inputs.shape[1]
    inner, linear, outer = np.split(weights, [width * HIDDEN_UNITS, -HIDDEN_UNITS])
    before = inputs @ inner.reshape(width, HIDDEN_UNITS)
    hidden = np.sqrt(1 + before * before)  # quadratic near zero, as the log odds of normals are
    return inputs @ linear + hidden @ outer, hidden, before / hidden * outer


def _with_gradients(weights: Array, inputs: Array) -> tuple[Array, Array]:
    odds, hidden, slopes = _forward(weights, inputs)
    inner = (inputs[:, :, None] * slopes[:, None]).reshape(len(inputs), -1)
    return odds, np.hstack([inner, inputs, hidden])
