"""Models with posteriors known by quadrature, and banks that teach a network the wrong ones.

Each model has the target `t` and the data `x`. The first element of `t` is the one judged.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

import foerster_async as fa
from foerster_async import dist, sample

GRID = np.arange(-12, 12, 0.0002)
normal = stats.norm.pdf


async def bent(curve, prior_sd, noise_sd, size):
    """The first element is seen through `curve`, and the others as they are."""
    t = yield sample("t", dist.Normal(0, prior_sd), shape=size)
    yield sample("x", dist.Normal(np.where(np.arange(size) == 0, curve(t), t), noise_sd))


@dataclass(frozen=True)
class Case:
    title: str
    curve: Callable
    prior_sd: float
    noise_sd: float
    size: int
    spoil: Callable
    """From rows of `t` and `x` to those that the network is shown."""
    observed_range: tuple[float, float]

    def observe(self, rng):
        return {"x": np.r_[rng.uniform(*self.observed_range), rng.normal(size=self.size - 1)]}


def beyond(low, high=np.inf):
    def spoil(t, x):
        kept = (low < t[:, 0]) & (t[:, 0] < high)
        return t[kept], x[kept]

    return spoil


def steep_on_the_left(t):
    return np.where(t > 0, t, -8 * t - 8)


CASES = [
    Case("one of two modes missed", np.square, 1, 0.1, 1, beyond(0), (0.5, 3)),
    Case(
        "a narrow mode missed, in 10 dimensions", steep_on_the_left, 1, 0.1, 10, beyond(0), (1, 2)
    ),
    Case("all but one of many modes missed", np.sin, 4, 0.02, 2, beyond(-1.5, 1.5), (-0.9, 0.9)),
    Case(
        "biased and overconfident",
        np.positive,
        1,
        1,
        5,
        lambda t, x: (x / 2 + t / 9 + 2, x),
        (-2, 2),
    ),
    Case("blind to the data", np.exp, 1, 0.01, 8, lambda t, x: (t[::-1], x), (0.5, 5)),
]


async def mislead(case):
    """The task, and a bank that is wrong for it."""
    arguments = case.curve, case.prior_sd, case.noise_sd, case.size
    task = await fa.compile(bent, args=arguments, targets=["t"], version=case.title)
    rows = await fa.simulate(task, 4000, seed=0)
    t, x = case.spoil(rows["t"], rows["x"])
    return task, fa.Bank.from_columns(task, {"t": t, "x": x})


def is_right(case, observed, posterior):
    """The mean within 0.1 sd, the sd within 10%, the CDF within 0.03, the evidence within 0.1."""
    first, *others = observed["x"]
    joint = normal(GRID, 0, case.prior_sd) * normal(first, case.curve(GRID), case.noise_sd)
    mass, draws = joint / joint.sum(), np.sort(posterior["t"][:, 0])
    mean = GRID @ mass
    sd = np.sqrt((GRID - mean) ** 2 @ mass)
    gap = np.abs(np.searchsorted(draws, GRID + 0.0001) / len(draws) - mass.cumsum()).max()
    rest = np.log(normal(others, 0, np.hypot(case.prior_sd, case.noise_sd))).sum()
    evidence = np.log(np.trapezoid(joint, GRID)) + rest
    return (
        abs(draws.mean() - mean) < 0.1 * sd
        and abs(draws.std() / sd - 1) < 0.1
        and gap < 0.03
        and (posterior.log_marginal is None or abs(posterior.log_marginal - evidence) < 0.1)
    )
