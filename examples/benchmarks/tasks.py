"""The ten tasks of Lueckmann, Boelts, Greenberg, Goncalves and Macke (2021), as simulators."""

import math

import numpy as np
from scipy.special import expit

from foerster_async import deterministic, dist, sample


async def two_moons():
    theta = yield sample("theta", dist.Uniform(-1, 1), shape=2)
    angle = yield sample("angle", dist.Uniform(-math.pi / 2, math.pi / 2))
    radius = yield sample("radius", dist.Normal(0.1, 0.01))
    x = radius * math.cos(angle) + 0.25 - abs(theta[0] + theta[1]) / math.sqrt(2)
    y = radius * math.sin(angle) + (theta[1] - theta[0]) / math.sqrt(2)
    yield deterministic("x", np.array([x, y]))


def slcp_point(theta):
    sd1, sd2, correlation = theta[2] ** 2, theta[3] ** 2, math.tanh(theta[4])
    shared = correlation * sd1 * sd2
    cov = np.array([[sd1**2 + 1e-6, shared], [shared, sd2**2 + 1e-6]])
    return dist.MultivariateNormal(theta[:2], cov)


async def slcp():
    theta = yield sample("theta", dist.Uniform(-3, 3), shape=5)
    yield sample("x", slcp_point(theta), shape=4)


def distractor_constants():
    """The centres and factors of 20 Student's t in 92 dimensions, and the order of all numbers."""
    published = np.random.RandomState(42)
    centres, factors = 15 * published.standard_normal((20, 92)), np.empty((20, 92, 92))
    for factor in factors:
        factor[:] = 3 * np.tril(published.standard_normal((92, 92)))
        factor += 3 * np.diag(np.exp(published.standard_normal(92)))
    return centres, factors, published.permutation(100)


CENTRES, FACTORS, ORDER = distractor_constants()


async def slcp_distractors():
    theta = yield sample("theta", dist.Uniform(-3, 3), shape=5)
    points = yield sample("points", slcp_point(theta), shape=4)
    component = yield sample("component", dist.DiscreteUniform(0, 19))
    normals = yield sample("normals", dist.Normal(0, 1), shape=92)
    precision = yield sample("precision", dist.Exponential(rate=1))  # two degrees of freedom
    noise = CENTRES[component] + FACTORS[component] @ normals / math.sqrt(precision)
    yield deterministic("x", np.concatenate([points.ravel(), noise])[ORDER])


async def gaussian_linear():
    theta = yield sample("theta", dist.Normal(0, math.sqrt(0.1)), shape=10)
    yield sample("x", dist.Normal(theta, math.sqrt(0.1)))


async def gaussian_linear_uniform():
    theta = yield sample("theta", dist.Uniform(-1, 1), shape=10)
    yield sample("x", dist.Normal(theta, math.sqrt(0.1)))


async def gaussian_mixture():
    theta = yield sample("theta", dist.Uniform(-10, 10), shape=2)
    broad = yield sample("broad", dist.Flip(0.5))
    yield sample("x", dist.Normal(theta, 1.0 if broad else 0.1))


def smoothness_prior():
    difference = np.eye(9) - np.eye(9, k=-1)
    root = difference @ difference + np.diag(np.sqrt(np.arange(9) / 9))
    precision = np.zeros((10, 10))
    precision[0, 0], precision[1:, 1:] = 0.5, root.T @ root
    return dist.MultivariateNormal(np.zeros(10), np.linalg.inv(precision))


GLM_PRIOR = smoothness_prior()


async def bernoulli_glm(design):
    theta = yield sample("theta", GLM_PRIOR)
    spikes = yield sample("spikes", dist.Bernoulli(expit(design @ theta)))
    yield deterministic("x", spikes @ design)


async def bernoulli_glm_raw(design):
    theta = yield sample("theta", GLM_PRIOR)
    yield sample("x", dist.Bernoulli(expit(design @ theta)))


def solve(slope, state, interval, steps):
    """The state at ten times, `interval` apart, by the classical Runge-Kutta method."""
    h, states = interval / steps, [state]
    for step in range(1, 9 * steps + 1):
        k1 = slope(state)
        k2 = slope(state + h / 2 * k1)
        k3 = slope(state + h / 2 * k2)
        k4 = slope(state + h * k3)
        state = state + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        if step % steps == 0:
            states.append(state)
    return np.array(states)


async def sir():
    theta = yield sample("theta", dist.LogNormal(np.log([0.4, 0.125]), np.array([0.5, 0.2])))
    beta, gamma = theta

    def slope(logs):  # of the susceptible and infected shares
        susceptible, infected = np.exp(logs)
        return np.array([-beta * infected, beta * susceptible - gamma])

    logs = solve(slope, np.log([1 - 1e-6, 1e-6]), interval=17, steps=17)
    yield sample("x", dist.Binomial(1000, np.minimum(np.exp(logs[:, 1]), 1)))


async def lotka_volterra():
    theta = yield sample("theta", dist.LogNormal(np.array([-0.125, -3, -0.125, -3]), 0.5))
    birth, predation, death, conversion = theta

    def slope(logs):
        prey, predators = np.exp(logs)
        return np.array([birth - predation * predators, conversion * prey - death])

    logs = solve(slope, np.log([30.0, 1.0]), interval=2.1, steps=21)
    yield sample("x", dist.LogNormal(np.clip(logs.T.ravel(), math.log(1e-10), math.log(1e4)), 0.1))


# Each simulator with its hidden sites. The target is "theta" and the data are "x".
TASKS = {
    two_moons: ["angle", "radius"],
    slcp: [],
    gaussian_linear: [],
    gaussian_linear_uniform: [],
    gaussian_mixture: ["broad"],
    bernoulli_glm: ["spikes"],
    sir: [],
    lotka_volterra: [],
}
# The same posteriors as two of those, from 100 numbers each.
WIDE_TASKS = {
    bernoulli_glm_raw: [],
    slcp_distractors: ["points", "component", "normals", "precision"],
}
