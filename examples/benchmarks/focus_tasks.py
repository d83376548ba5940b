"""The benchmark's tasks as a focused model meets them: black boxes, solvers and implicit data."""

import math

import numpy as np
from scipy.integrate import odeint

import foerster_async as fa
from examples.benchmarks import real_data, references
from examples.benchmarks.tasks import GLM_PRIOR
from foerster_async import call, dist, sample
from foerster_async.compiler.interpreter import Interpreter

PRIORS = {
    "two_moons": dist.Uniform(-1, 1),
    "slcp": dist.Uniform(-3, 3),
    "gaussian_linear": dist.Normal(0, math.sqrt(0.1)),
    "gaussian_linear_uniform": dist.Uniform(-1, 1),
    "gaussian_mixture": dist.Uniform(-10, 10),
    "bernoulli_glm": GLM_PRIOR,
    "sir": dist.LogNormal(np.log([0.4, 0.125]), np.array([0.5, 0.2])),
    "lotka_volterra": dist.LogNormal(np.array([-0.125, -3, -0.125, -3]), 0.5),
}


def batched(task):
    """The simulator as a plain function, whose data are plain numbers."""
    plan, sites = task.plan(), task.sites

    def simulate(rng, count, parameters=None):
        noise = rng.standard_normal((count, task.noise_width))
        drawn = plan.run(task.ordered_sites, Interpreter(slice(None), parameters), noise)
        return {
            "theta": drawn[sites["theta"].index],
            "x": drawn[sites["x"].index].reshape(count, -1),
        }

    return simulate


async def black_box(name):
    """A boundary that shows only its prior."""
    task = await references.compiled(name)
    data = fa.support.Real(math.prod(task.sites["x"].shape))
    schema, priors = {"theta": task.schema["theta"].support, "x": data}, {"theta": PRIORS[name]}
    return fa.boundary(
        batched(task), id=name, schema=schema, targets=["theta"], batched=True, priors=priors
    )


def infected_shares(theta):
    beta, gamma = map(float, theta)

    def slope(logs, _):
        return -beta * math.exp(logs[1]), beta * math.exp(logs[0]) - gamma

    return np.exp(odeint(slope, np.log([1 - 1e-6, 1e-6]), 17.0 * np.arange(10))[:, 1])


def log_populations(theta):
    birth, predation, death, conversion = map(float, theta)

    def slope(logs, _):
        return birth - predation * math.exp(logs[1]), conversion * math.exp(logs[0]) - death

    return odeint(slope, np.log([30.0, 1.0]), 2.1 * np.arange(10)).T.ravel()


async def sir():
    shares = yield call(infected_shares, (yield sample("theta", PRIORS["sir"])))
    yield sample("x", dist.Binomial(1000, np.minimum(shares, 1)))


async def lotka_volterra():
    logs = yield call(log_populations, (yield sample("theta", PRIORS["lotka_volterra"])))
    yield sample("x", dist.LogNormal(np.clip(logs, math.log(1e-10), math.log(1e4)), 0.1))


async def with_solver(name):
    return await fa.compile({"sir": sir, "lotka_volterra": lotka_volterra}[name], targets=["theta"])


def implicit_normal(means, sd):
    return dist.Implicit(lambda rng: rng.normal(means, sd), fa.support.Real(len(means)))


async def kidiq(iq):
    b = yield sample("b", dist.Normal(0, 100), shape=2)
    sigma = yield sample("sigma", dist.HalfCauchy(2.5))
    yield sample("y", implicit_normal(b[0] + b[1] * iq, sigma))


async def kilpisjarvi(year):
    a = yield sample("a", dist.Normal(9.3, 100))
    b = yield sample("b", dist.Normal(0, 1 / 30))
    sigma = yield sample("sigma", dist.HalfCauchy(2.5))
    yield sample("y", implicit_normal(a + b * year, sigma))


async def garch(days):
    mu = yield sample("mu", dist.Normal(0, 10))
    a0 = yield sample("a0", dist.HalfNormal(10))
    a1 = yield sample("a1", dist.Beta(1, 2))
    b1 = yield sample("b1", dist.Uniform(0, 1 - a1))

    def series(rng):
        variance, returns = 0.25, []
        for noise in rng.standard_normal(days).tolist():
            returns.append(noise * math.sqrt(variance))
            variance = a0 + a1 * returns[-1] ** 2 + b1 * variance
        return mu + np.array(returns)

    yield sample("y", dist.Implicit(series, fa.support.Real(days)))


async def vague():
    mu = yield sample("mu", dist.Normal(0, math.sqrt(1000)))
    tau = yield sample("tau", dist.Gamma(0.001, rate=0.001))
    yield sample("y", implicit_normal(np.full(8, mu), 1 / np.sqrt(np.maximum(tau, 1e-300))))


VAGUE_DATA = [9.1, 10.4, 11.2, 9.8, 10.9, 8.7, 10.1, 10.6]
# The means and sds of long runs of NUTS, in the order of the targets. That of tau is of its log.
IMPLICIT = {
    kidiq: ([25.7, 0.611, 18.27], [5.8, 0.058, 0.62]),
    kilpisjarvi: ([-61, 0.0177, 1.127], [30, 0.0075, 0.103]),
    garch: ([5.05, 1.46, 0.567, 0.294], [0.12, 0.56, 0.125, 0.123]),
    vague: ([10.10, 0.14], [0.36, 0.58]),
}


async def implicit(simulator, folder):
    """The task and its observation. `folder` is posteriordb's."""
    if simulator is vague:
        return await fa.compile(vague, targets=["mu", "tau"]), {"y": VAGUE_DATA}
    args, y = real_data.read(folder, simulator.__name__)
    targets = real_data.MODELS[simulator.__name__].targets
    return await fa.compile(simulator, args=args, targets=targets), {"y": y}
