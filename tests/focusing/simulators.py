"""Small simulators with no density, whose posteriors are known."""

import os
import signal
import time

import foerster_async as fa
from foerster_async import dist

OBSERVED = {"x": [3.1, 2.5]}


def normal_posterior(values, noise=0.5, prior=10.0):
    variance = 1 / (1 / prior**2 + len(values) / noise**2)
    return variance * sum(values) / noise**2, variance**0.5


def counted_boundary(fails=lambda theta: False):
    """Two normal readings of a wide normal parameter; and the parameter of each run."""
    runs = []

    def simulator(rng, parameters=None):
        theta = rng.normal(0, 10) if parameters is None else parameters["theta"]
        runs.append(theta)
        if fails(theta):
            raise ArithmeticError("The solver gave up.")
        return {"theta": theta, "x": rng.normal(theta, 0.5, 2)}

    schema = {"theta": fa.support.Real(), "x": fa.support.Real(2)}
    priors = {"theta": dist.Normal(0, 10)}
    return fa.boundary(simulator, id="two", schema=schema, targets=["theta"], priors=priors), runs


def implicit_normal(mean, sd, shape=()):
    return dist.Implicit(lambda rng: rng.normal(mean, sd, shape), fa.support.Real(shape))


async def train_logged(log, store, killed_at=None):
    """Each run writes its parameter to `log`, and the process kills itself at one of them."""

    def fails(theta):
        with open(log, "a") as file:
            print(theta, file=file)
        if len(runs) == killed_at:
            time.sleep(1)  # as a slow run would, so that those before it have been collected
            os.kill(os.getpid(), signal.SIGKILL)

    task, runs = counted_boundary(fails)
    return await fa.train(task, observed=OBSERVED, simulations=100, store=store)
