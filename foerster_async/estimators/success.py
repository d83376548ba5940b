"""The chance that the simulator succeeds, as a function of its parameters.

Data exist only where it succeeded, so this chance is a factor of the likelihood.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.estimators.regression import (
    choose_centres,
    kernel,
    kernel_basis,
    with_intercept,
)
from foerster_async.estimators.scaling import Whitening
from foerster_async.model.supports import Array

PENALTIES = (1e4, 1.0, 1e-2, 1e-4)
"""On the curved part. The weakest allows the sharp edge that most solvers' failures have."""
MOST_ROWS, MOST_CENTRES, NEWTON_STEPS = 4000, 48, 25


@dataclass(frozen=True, eq=False)
class Success:
    """A logistic regression on the parameters and on kernels of them."""

    whitening: Whitening
    centres: Array
    coefficients: Array

    @classmethod
    def fit(cls, parameters: Array, succeeded: Array, weights: Array) -> Self:
        """`weights` set the scale of the kernels. The penalty is chosen by Laplace's evidence."""
        whitening = Whitening.fit(parameters, weights)
        rows = np.argsort(-weights, kind="stable")[:MOST_ROWS]
        inputs, labels = whitening(parameters[rows]), succeeded[rows]
        centres = choose_centres(inputs, weights[rows], MOST_CENTRES)
        length, width = math.sqrt(inputs.shape[1]), 1 + inputs.shape[1]
        basis = scipy.linalg.block_diag(np.eye(width), kernel_basis(centres, length))
        features = _features(inputs, centres) @ basis
        curved = np.arange(features.shape[1]) >= width
        choices = [(1e4, 1e4), (1e-4, 1e4), *((min(p, 1.0), p) for p in PENALTIES)]
        fits = [
            _logistic(features, labels, np.r_[1e-4, np.where(curved, bent, straight)[1:]])
            for straight, bent in choices
        ]
        return cls(whitening, centres, basis @ max(fits, key=lambda fit: fit[1])[0])

    def log_prob(self, parameters: Array) -> Array:
        features = _features(self.whitening(parameters), self.centres)
        return scipy.special.log_expit(features @ self.coefficients)


def _features(inputs: Array, centres: Array) -> Array:
    return np.hstack([with_intercept(inputs), kernel(inputs, centres, math.sqrt(inputs.shape[1]))])


def _logistic(features: Array, labels: Array, penalties: Array) -> tuple[Array, float]:
    """The coefficients by damped Newton steps, and the log evidence."""
    signs = np.where(labels, 1.0, -1.0)

    def score(coefficients: Array) -> float:
        fit = scipy.special.log_expit(signs * (features @ coefficients)).sum()
        return float(fit - penalties @ coefficients**2 / 2)

    coefficients = np.zeros(len(penalties))
    for _ in range(NEWTON_STEPS):
        chances, before = scipy.special.expit(features @ coefficients), score(coefficients)
        curvature = features.T * (chances * (1 - chances)) @ features + np.diag(penalties)
        slope = features.T @ (labels - chances) - penalties * coefficients
        step = np.linalg.solve(curvature, slope)
        if step @ slope < 1e-3:
            break
        steps = (coefficients + step / 2**halvings for halvings in range(12))
        coefficients = next((each for each in steps if score(each) > before), coefficients)
    volume = np.log(penalties).sum() - np.linalg.slogdet(curvature)[1]
    return coefficients, score(coefficients) + volume / 2
