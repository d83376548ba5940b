"""Whether the truth has a smaller loss than the draws, as it has if they say too little.

Losses are (rows, points, subjects), and the first point is the truth. If the draws are exact, the
truth is as likely to be any of its row's points. That gives the distribution of its total loss,
however heavy the tails are.
"""

import numpy as np

from foerster_async.model.supports import Array

CANDIDATES = 4
TILTS = np.geomspace(0.5, 5000, 28)
"""The exponents at which Chernoff's bound is tried, over the sd of the total loss."""


def excess_variance(tolerance: float) -> float:
    """Of a calibrated posterior that is too wide by the tolerance, as a share of the right one.

    Its mean strays by the same variance. So its draws lose this many nats of log density in each
    direction, and their squared distance from the right mean grows by twice this share.
    """
    return (1 + tolerance) ** 2 - 1


def chance_of_less(losses: Array, totals: Array) -> Array:
    """For each subject, a bound on the chance that one point a row adds up to at most its total.

    It is Chernoff's bound for the few subjects that are furthest out, and one for the rest.
    """
    least = losses.min(1, keepdims=True)
    losses, totals = losses - least, totals - least.sum((0, 1))
    spread = np.sqrt(losses.var(1).sum(0))
    scores = (losses.mean(1).sum(0) - totals) / np.where(spread > 0, spread, np.inf)
    chances = np.ones(len(totals))
    for subject in np.argsort(-scores)[:CANDIDATES]:
        if scores[subject] > 0:
            own = losses[..., subject]
            logs = [
                tilt * max(totals[subject], 0) + np.log(np.exp(-tilt * own).mean(1)).sum()
                for tilt in TILTS / spread[subject]
            ]
            chances[subject] = np.exp(min(*logs, 0))
    return chances
