"""Small simulators with no density, whose posteriors are known."""

import os
import signal
import time
from pathlib import Path
from unittest import mock

import foerster_async as fa
from foerster_async import dist
from foerster_async.estimators.likelihood import Likelihood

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


async def train_logged(log, store, in_run=None, in_fit=None):
    """Each run adds its parameter to `log`.

    The process kills itself during the run that writes line `in_run`, or in the fit that follows
    line `in_fit`.
    """

    def kill_at(line):
        if len(Path(log).read_text().split()) == line:
            time.sleep(0.5)  # as slow work would, so that earlier runs have been collected
            os.kill(os.getpid(), signal.SIGKILL)

    def fails(theta):
        with open(log, "a") as file:
            print(theta, file=file)
        kill_at(in_run)

    def fit(*arguments, unpatched=Likelihood.fit):
        kill_at(in_fit)
        return unpatched(*arguments)

    task, _ = counted_boundary(fails)
    with mock.patch.object(Likelihood, "fit", fit):
        return await fa.train(task, observed=OBSERVED, simulations=48, store=store)
