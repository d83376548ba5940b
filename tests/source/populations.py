"""Simulators of one target and one reading, which share their compiled networks."""

import numpy as np

import foerster_async as fa
from foerster_async import dist, sample


async def noisy(noise=1.0):
    theta = yield sample("theta", dist.Normal(0, 1))
    yield sample("x", dist.Normal(theta, noise))


def em_iterates(x, rounds, mean=0.0, variance=1.0, noise=1.0):
    """The mean and sd after each exact round for `noisy`, when the readings are normal."""
    for _ in range(rounds):
        gain = variance / (variance + noise**2)
        mean, variance = mean + gain * (x.mean() - mean), gain * noise**2 + gain**2 * x.var()
        yield mean, np.sqrt(variance)


class BlackBox:
    """`noisy` as a boundary that records its runs. It raises on the run numbered `fail_at`."""

    def __init__(self, fail_at=None):
        self.runs, self.fail_at = [], fail_at
        schema = {"theta": fa.support.Real(), "x": fa.support.Real()}
        self.task = fa.boundary(self.run, id="noisy", schema=schema, targets=["theta"])

    def run(self, rng, parameters=None):
        theta = rng.normal() if parameters is None else parameters["theta"]
        if len(self.runs) == self.fail_at:
            self.fail_at = None
            raise ConnectionError("the solver is down")
        self.runs.append(theta)
        return {"theta": theta, "x": rng.normal(theta)}
