"""The tails of the gamma and beta distributions, which those of many others reduce to.

NumPy takes them from normal scores. JAX's namespace has functions of the same names, which have a
gradient in every argument.
"""

import numpy as np

from foerster_async.model.distributions.intervals import Tails
from foerster_async.model.distributions.namespaces import Namespace, Numeric, arrays
from foerster_async.model.distributions.scores import beta_score, log_gamma_score
from foerster_async.model.supports import Array

MOST_SUMMED = 100_000
"""The largest `n` of a beta-binomial that has tails."""
_BLOCK = 2**18
"""How many masses are held at once."""


def normal_tails(xp: Namespace, score: Numeric) -> Tails:
    return xp.log_ndtr(score), xp.log_ndtr(-score)


def gamma_tails(xp: Namespace, shape: Numeric, log_x: Numeric) -> Tails:
    """Of a gamma distribution of scale one, at the value with this log."""
    if xp is not arrays:
        return xp.gamma_tails(shape, log_x)
    return normal_tails(xp, log_gamma_score(log_x, shape))


def beta_tails(xp: Namespace, a: Numeric, b: Numeric, log_odds: Numeric) -> Tails:
    """Of a beta distribution, at the value with these log odds."""
    if xp is not arrays:
        return xp.beta_tails(a, b, log_odds)
    return normal_tails(xp, beta_score(a, b, xp.expit(log_odds), xp.expit(-log_odds)))


def log_beta_binomial(xp: Namespace, count: Numeric, n: Numeric, a: Numeric, b: Numeric) -> Array:
    log_ways = -xp.log1p(n) - xp.betaln(count + 1, n - count + 1)
    return log_ways + xp.betaln(count + a, n - count + b) - xp.betaln(a, b)


def beta_binomial_tails(xp: Namespace, count: Array, n: Array, a: Array, b: Array) -> Tails:
    """By adding up all the masses, so the time grows with `n`."""
    n = xp.where(n <= MOST_SUMMED, n, np.nan)
    if xp is not arrays:
        return xp.beta_binomial_tails(count, n, a, b)
    shape = np.broadcast(count, n, a, b).shape
    tails = [np.full(shape, -np.inf)] * 2
    counts, size = int(np.max(n, initial=0, where=np.isfinite(n))) + 1, tails[0].size + 1
    for start in range(0, counts, step := _BLOCK // size + 1):
        block = np.arange(start, min(start + step, counts)).reshape(-1, *[1] * len(shape))
        masses = np.where(block <= n, log_beta_binomial(xp, block, n, a, b), -np.inf)
        tails = [
            np.logaddexp(tail, np.logaddexp.reduce(np.where(side, masses, -np.inf)))
            for tail, side in zip(tails, (block <= count, block > count), strict=True)
        ]
    return tails[0], tails[1]
