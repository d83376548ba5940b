"""Whether a model's simulations ever look like the observed data."""

from collections.abc import Callable

import numpy as np
import scipy  # its submodules load on first use

from foerster_async.comparison.summaries import Arrays, Summaries
from foerster_async.model.supports import Array

FALSE_ALARMS = 0.003
TAIL = 0.05
FEWEST_ROWS, ROWS_A_REGRESSOR = 100, 10


def misfit(
    observed: Arrays, simulated: Arrays, rng: np.random.Generator, check: Callable[[], None]
) -> str | None:
    """The statistic in which the observation is furthest out, if hardly any simulation is as far.

    Each statistic is judged alone, and given the earlier ones, which finds a spread that is wrong
    for its mean. The simulations are scored in the same way, so they set the threshold.
    """
    if len(next(iter(simulated.values()))) < FEWEST_ROWS:
        return None
    summaries = Summaries(observed, [simulated], rng, check)
    if not summaries.labels:
        return None
    alone = np.concatenate([summaries(observed), summaries(simulated)])
    alone -= alone[1:].mean(0)
    leading = alone[:, : len(alone) // ROWS_A_REGRESSOR]
    covariance = leading[1:].T @ leading[1:] / len(alone)
    factor = np.linalg.cholesky(covariance + np.diag(0.01 * np.diag(covariance) + 1e-9))
    given_earlier = scipy.linalg.solve_triangular(factor, leading.T, lower=True).T
    both = np.hstack([alone, given_earlier])
    scores = np.maximum(_depth_in_tail(both), _depth_in_tail(-both))
    threshold = np.quantile(scores[1:].max(1), 1 - FALSE_ALARMS, method="higher")
    beyond = np.flatnonzero(scores[0] > threshold)
    # The first statistics are the plainest, and what is wrong in them also upsets the later ones.
    return summaries.labels[min(beyond % alone.shape[1])] if len(beyond) else None


def _depth_in_tail(values: Array) -> Array:
    """How far each value is beyond the simulations' upper quantile, in their mean excesses."""
    simulated = values[1:]
    cut = np.quantile(simulated, 1 - TAIL, 0)
    excess = np.maximum(simulated - cut, 0)
    mean_excess = excess.sum(0) / np.maximum(np.count_nonzero(excess, 0), 1)
    return (values - cut) / (np.maximum(mean_excess, 0.3 * simulated.std(0)) + 1e-9)
