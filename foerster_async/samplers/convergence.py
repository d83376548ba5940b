"""What several Markov chains show: whether they have mixed, and the evidence."""

import math
from typing import NamedTuple

import numpy as np

from foerster_async.model.supports import Array
from foerster_async.samplers.target import Evidence

UNMIXED = "its Markov chains did not mix"
COLUMNS_AT_ONCE = 256
LARGEST_EVIDENCE_ERROR = 0.25
"""A larger standard error of a log evidence rests on so few draws that it is itself unreliable."""


class Mixing(NamedTuple):
    """The worst values over all coordinates, both of the draws and of their absolute deviations."""

    ess: float
    r_hat: float


def mixing(draws: Array) -> Mixing:
    """For (steps, chains, size) draws, with each chain split in two, as in Stan."""
    half = len(draws) // 2
    # Autocorrelations below this count as zero. Otherwise the worst of many coordinates would be
    # one whose estimates happened to stay positive for long.
    noise_floor, found = math.sqrt(2 * math.log(2 * draws.shape[2]) / draws[..., 0].size), []
    for start in range(0, draws.shape[2], COLUMNS_AT_ONCE):
        part = draws[-2 * half :, :, start : start + COLUMNS_AT_ONCE]
        part = np.concatenate([part[:half], part[half:]], 1)
        part -= part.mean((0, 1))
        with np.errstate(all="ignore"):  # single precision is quicker, and suffices once scaled
            part = (part / np.abs(part[0]).max(0)).astype(np.float32)
        found += [_mixing(part, noise_floor), _mixing(np.abs(part), noise_floor)]
    sizes, r_hats = zip(*found, strict=True)
    return Mixing(min(sizes), max(r_hats))


@np.errstate(all="ignore")
def _mixing(draws: Array, noise_floor: float) -> tuple[float, float]:
    """The smallest effective size and the largest R-hat."""
    steps, chains, _ = draws.shape
    means = draws.mean(0)
    centred = draws - means

    def autocovariance(lag: int) -> Array:
        return np.einsum("tci,tci->i", centred[lag:], centred[: steps - lag]) / (steps * chains)

    within = autocovariance(0) * steps / (steps - 1)
    total = within * (steps - 1) / steps + means.var(0, ddof=1)
    if not (within > 0).all() or not np.isfinite(total).all():
        return 0.0, math.inf
    r_hat = float(np.sqrt(total / within).max())
    # Geyer's initial monotone sequence: add up pairs of autocorrelations, none larger than the pair
    # before, until they fall below the noise floor.
    correlation_times, longest_time = np.full(len(total), -1.0), 0.5
    bounded_pair = np.full(len(total), np.inf)
    for lag in range(0, steps - 1, 2):
        pair = 2 - (2 * within - autocovariance(lag) - autocovariance(lag + 1)) / total
        bounded_pair = np.clip(pair, 0, bounded_pair)
        correlation_times += 2 * bounded_pair
        longest_time = max(longest_time, float(correlation_times.max()))
        if not (going := bounded_pair > noise_floor).any():
            break
        centred, within, total = centred[..., going], within[going], total[going]
        correlation_times, bounded_pair = correlation_times[going], bounded_pair[going]
    return steps * chains / longest_time, r_hat


def bridge(of_target: Array, of_proposal: Array) -> Evidence | None:
    """Meng and Wong's bridge sampling. None if the two distributions overlap too little.

    Args:
        of_target: (steps, chains) log importance weights at the draws of independent chains.
        of_proposal: Those at about as many independent draws of the proposal.
    """
    estimate = float(np.median(of_target))
    with np.errstate(all="ignore"):
        for _ in range(100):
            numerators = 1 / (1 + np.exp(estimate - of_proposal))
            denominators = (1 / (1 + np.exp(of_target - estimate))).mean(0)
            change = float(np.log(numerators.mean() / denominators.mean()))
            estimate += change
            if not abs(change) > 1e-4:
                break
        error = math.sqrt(
            sum(a.var(ddof=1) / a.mean() ** 2 / len(a) for a in (numerators, denominators))
        )
    return Evidence(estimate, error) if error < LARGEST_EVIDENCE_ERROR else None
