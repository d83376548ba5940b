"""Every built-in family, as data and as an unknown, against SciPy."""

import math

import numpy as np
import pytest
from scipy import integrate, special, stats

import foerster_async as fa
from foerster_async import dist, repeat, sample
from foerster_async.model.distributions.records import BUILT_IN
from tests.density import harness
from tests.density.harness import NAN, assert_density_is_right, joint_of
from tests.density.oracle import LOG_DENSITIES, log_joint
from tests.model.families import BY_PARAMETERS

# Each takes a real number and a positive one.
CONTINUOUS = {
    "beta": lambda m, s: dist.Beta(s, 1 + m * m),
    "cauchy": dist.Cauchy,
    "chi": lambda m, s: dist.ChiSquared(2 * s),
    "exponential": lambda m, s: dist.Exponential(rate=s),
    "gamma": lambda m, s: dist.Gamma(s, scale=1 + m * m),
    "half_cauchy": lambda m, s: dist.HalfCauchy(s),
    "half_normal": lambda m, s: dist.HalfNormal(s),
    "laplace": dist.Laplace,
    "log_normal": dist.LogNormal,
    "logistic": dist.Logistic,
    "normal": dist.Normal,
    "student": lambda m, s: dist.StudentT(2 + s, m, s),
    "above": lambda m, s: dist.TruncatedNormal(m, s, low=-s),
    "below": lambda m, s: dist.TruncatedNormal(m, s, high=1 + s),
    "between": lambda m, s: dist.TruncatedNormal(m, s, low=-m * m, high=1 + s),
    "uniform": lambda m, s: dist.Uniform(-m * m, 1 + s),
    "weibull": lambda m, s: dist.Weibull(s, 1 + m * m),
}
VECTORS = {
    "dirichlet": lambda m, s: dist.Dirichlet(np.stack([s, 2.0, 1 + m * m])),
    "vector": lambda m, s: dist.MultivariateNormal(
        np.stack([m, 0.0, s]), s * np.eye(3) + np.full((3, 3), 0.5)
    ),
}
DISCRETE = {
    "bernoulli": lambda m, s: dist.Bernoulli(s / (1 + s)),
    "logit": lambda m, s: dist.Bernoulli(1 / (1 + np.exp(-m))),
    "binomial": lambda m, s: dist.Binomial(3, s / (1 + s)),
    "categorical": lambda m, s: dist.Categorical(np.stack([s, 1 + m * m, 0.0])),
    "flip": lambda m, s: dist.Flip(1 / (1 + s)),
    "negative": lambda m, s: dist.NegativeBinomial(mean=s, dispersion=1 + m * m),
    "poisson": lambda m, s: dist.Poisson(s),
}
UNKNOWN, ALL = CONTINUOUS | VECTORS, CONTINUOUS | VECTORS | DISCRETE


def data_of(name, gap=False):
    rows = [[0.2, 0.3, 0.5], [0.6, 0.3, 0.1], [0.1, 0.1, 0.8]]
    data = np.array(rows if name in VECTORS else [0, 1, 1] if name in DISCRETE else rows[0], float)
    data[1] = NAN if gap else data[1]
    return data


def hierarchy(chosen, trials=None, shape=(), children=False):
    async def families(m=None, s=None):
        if m is None:
            m = yield sample("m", dist.Normal(0, 1))
            s = yield sample("s", dist.LogNormal(0, 0.3))
            if trials:
                yield repeat("trial", families, m, s, count=trials)
                return
        for name, family in chosen.items():
            value = yield sample(name, family(m, s), shape=shape)
            if children:
                yield sample(f"after {name}", dist.Normal(np.sum(np.tanh(value) ** 3), 1))

    return families


def test_every_family_is_tested():
    tested = {
        type(family(0.5, 1.0)).__name__ for family in (*ALL.values(), *BY_PARAMETERS.values())
    }
    assert tested == BUILT_IN.keys() == LOG_DENSITIES.keys()


async def test_as_data():
    chosen = {name: ALL[name] for name in (*DISCRETE, *VECTORS, "uniform")}
    observed = {name: data_of(name) for name in chosen}
    await assert_density_is_right(hierarchy(chosen, shape=3), observed)


async def test_as_data_in_some_of_the_trials():
    observed = {("trial", name): data_of(name, gap=True) for name in ALL}
    await assert_density_is_right(hierarchy(ALL, range(1, 6)), observed, {"trial": 3})


async def test_as_unknowns_with_unknown_parameters():
    observed = {f"after {name}": 0.3 for name in UNKNOWN}
    await assert_density_is_right(hierarchy(UNKNOWN, children=True), observed)


async def test_as_unknowns_in_the_gaps_of_some_of_the_trials():
    names = "gamma", "normal", "below", "uniform", *VECTORS  # one for each transform
    observed = {("trial", name): data_of(name, gap=True) for name in names}
    observed |= {("trial", f"after {name}"): [0.3, 0.1, 0.2] for name in names}
    simulator = hierarchy({name: ALL[name] for name in names}, range(1, 5), children=True)
    await assert_density_is_right(simulator, observed, {"trial": 3})


@pytest.mark.parametrize("name", CONTINUOUS)
async def test_the_evidence_is_the_integral(name):
    async def simulator():
        x = yield sample("x", CONTINUOUS[name](0.4, 1.3))
        yield sample("y", dist.Normal(x, 0.7))

    joint = joint_of(await fa.compile(simulator), {"y": 0.5})
    grid = np.linspace(-30, 30, 30_001)
    found = np.trapezoid(np.exp(joint.log_density(grid[:, None])), grid)
    family = CONTINUOUS[name](0.4, 1.3)
    # The pieces meet at every bound, pole and kink.
    ends = np.array([-8, -1.3, -0.16, 0, 0.4, 1, 2.3, 8])

    def density(x):
        log = LOG_DENSITIES[type(family).__name__](family, x) - ((0.5 - x) / 0.7) ** 2 / 2
        return np.exp(log) / (0.7 * math.sqrt(math.tau))

    expected = integrate.tanhsinh(density, ends[:-1], ends[1:]).integral.sum()
    assert found == pytest.approx(expected, rel=1e-5)


async def test_any_centring_gives_the_same_density():
    names = "cauchy", "laplace", "log_normal", "logistic", "normal", "student", "vector"
    simulator = hierarchy({name: ALL[name] for name in names}, shape=2, children=True)
    observed = {f"after {name}": 0.3 for name in names}
    joint = joint_of(await fa.compile(simulator), observed)
    assert joint.unknowns.recentred.sum() == 18
    points = harness.some_points(joint)
    means, sds = np.linspace(-2, 3, 18), np.resize([0, 1, 0.2, 30.0, 0.0], 18)
    tracking, growth = np.resize([0, 0.4, 1], 18), np.resize([0, 2], 18)
    joint._centring[:, joint.unknowns.recentred] = means, tracking, sds, growth
    expected = harness.expected_density(joint, points, observed, lambda v: log_joint(simulator, v))
    np.testing.assert_allclose(harness.assert_jax_agrees(joint, points), expected, 1e-7)

    before = harness.values_at(joint, points := harness.some_points(joint, 200), observed)[1]
    changed, moved = joint.recentred(points)
    assert changed is not joint
    np.testing.assert_allclose(harness.values_at(changed, moved, observed)[1], before, 1e-8, 1e-8)


async def test_a_vector_that_is_partly_observed():
    observed = {"vector": [[0.2, NAN, 0.5], [NAN] * 3, [NAN, 1.0, NAN]]}
    simulator = hierarchy({"vector": VECTORS["vector"]}, shape=3)
    joint = joint_of(await fa.compile(simulator), observed)
    assert joint.size == 5
    points = harness.some_points(joint)

    def density(values):
        values["vector"][1] = NAN  # it was drawn afterwards
        return log_joint(simulator, values)

    expected = harness.expected_density(joint, points, observed, density)
    np.testing.assert_allclose(harness.assert_jax_agrees(joint, points), expected, 1e-7)


async def test_shares_that_are_partly_observed_are_never_called_exact():
    task = await fa.compile(hierarchy({"dirichlet": VECTORS["dirichlet"]}))
    with pytest.raises(fa.FoersterError, match="dirichlet"):
        await fa.infer(task, {"dirichlet": [0.2, NAN, NAN]})


async def test_structural_zeros_leave_the_gradient_right():
    zero_first = np.array([0.0, 1.0, 2.0])

    async def simulator():
        m = yield sample("m", dist.Normal(0, 1))
        s = yield sample("s", dist.Uniform(0.2, 0.9))
        yield sample("poisson", dist.Poisson(s * zero_first))
        yield sample("negative", dist.NegativeBinomial(mean=s * zero_first, dispersion=1 + m * m))
        yield sample("no trials", dist.Binomial(np.array([0, 1, 4]), s))
        yield sample("certain", dist.Binomial(2, s**zero_first))
        yield sample("flip", dist.Bernoulli(s * zero_first / 2))
        yield sample("student", dist.StudentT(3, 0, s), shape=3)
        yield sample("hill", dist.Normal((zero_first / (1 + m * m)) ** s, 1))
        yield sample("root", dist.Normal(m * np.sqrt(s * zero_first), 1))
        yield sample("log", dist.Normal(np.exp(s * (np.log(zero_first) - m)), 1))
        yield sample("branch", dist.Normal(s * math.sqrt(m) if m > 0 else s, 1))
        for k, dose in enumerate([0.0, 1, 2, 3, 4, 5, 6, 7, 8]):
            yield sample(("loop", k), dist.Normal((dose / (1 + m * m)) ** s, 1 + k))

    observed = dict.fromkeys(["poisson", "negative", "no trials", "student"], (0, 0, 2))
    observed |= dict.fromkeys(["hill", "root", "log"], (0.1, 0.4, 2))
    observed |= {"certain": [2, 0, 1], "flip": [0, NAN, 1], "branch": 0.3}
    observed |= {("loop", k): 1.0 for k in range(9)}
    with np.errstate(divide="ignore"):
        await assert_density_is_right(simulator, observed, points=[[-0.7, 0.2], [0.5, -0.4]])


async def test_the_gradient_of_huge_counts_does_not_cancel():
    async def simulator():
        m = yield sample("m", dist.Normal(0, 1))
        yield sample("poisson", dist.Poisson(1e12 + 1e6 * m))
        yield sample("negative", dist.NegativeBinomial(mean=5.0, dispersion=1e9 * np.exp(m)))

    joint = joint_of(await fa.compile(simulator), {"poisson": 10**12, "negative": 3}, in_jax=True)
    m = np.array([[-2.0], [0.5]])
    # The first is as good as normal. The second is as good as a Poisson, whatever its dispersion.
    _, gradients = harness.values_and_gradients(joint, m)
    np.testing.assert_allclose(gradients, -2 * m, atol=1e-5)


async def test_a_bound_that_is_infinite_in_some_runs():
    async def simulator():
        m = yield sample("m", dist.Normal(0, 1))
        x = yield sample("x", dist.TruncatedNormal(0, 1, low=0.0 if m > 0 else -math.inf))
        yield sample("y", dist.Normal(x, 1))

    # Bounded, the evidence is the same times twice the chance that x is positive given y.
    odds = math.erfc(0.5)
    posterior = await fa.infer(await fa.compile(simulator), {"y": -1.0}, draws=4000, seed=0)
    assert posterior.exact
    assert (posterior["m"] > 0).mean() == pytest.approx(odds / (1 + odds), abs=0.03)


async def test_a_binomial_whose_chance_rounds_to_one():
    async def simulator():
        m = yield sample("m", dist.Normal(0, 30))
        yield sample("y", dist.Binomial(np.array([0, 3, 5]), 1 / (1 + np.exp(-m))))

    joint = joint_of(await fa.compile(simulator), {"y": [0, 3, 4]})
    m = np.array([-50, -1, 0.5, 50])
    expected = np.log(5) + 7 * special.log_expit(m) + special.log_expit(-m)
    found = harness.assert_jax_agrees(joint, m[:, None])
    np.testing.assert_allclose(found, expected + stats.norm.logpdf(m, 0, 30))


def in_scipy(s):
    return [
        *(stats.bernoulli(s / (1 + s)), stats.binom(3, s / (1 + s)), stats.poisson(s)),
        *(stats.beta(s, 2), stats.cauchy(s, 2), stats.chi2(s), stats.expon(scale=s)),
        *(stats.gamma(2, scale=s), stats.halfcauchy(0, s), stats.halfnorm(scale=s)),
        *(stats.invgamma(3, scale=s), stats.laplace(s), stats.logistic(1, s), stats.norm(s, 2)),
        *(stats.lognorm(2, scale=s), stats.t(3, s, 2), stats.uniform(-s, 4 * s + 1)),
        stats.weibull_min(s, scale=2),
    ]


async def test_scipys_common_families_have_a_gradient():
    async def simulator():
        s = yield sample("s", stats.invgamma(3, scale=2))
        for k, family in enumerate(in_scipy(s)):
            yield sample(("y", k), family)

    data = [1, 1, 1, *[0.4] * 15]
    joint = joint_of(await fa.compile(simulator), {("y", k): y for k, y in enumerate(data)})
    logs = np.array([-0.5, 0.3])
    expected = stats.invgamma(3, scale=2).logpdf(np.exp(logs)) + logs
    for family, y in zip(in_scipy(np.exp(logs)), data, strict=True):
        expected += family.logpmf(y) if y == 1 else family.logpdf(y)
    np.testing.assert_allclose(joint.log_density(logs[:, None]), expected)
    assert joint.has_gradient
    drawn = np.exp(joint.dispersed(2000, np.random.default_rng(0))[:, 0])
    assert stats.kstest(drawn, stats.invgamma(3, scale=2).cdf).pvalue > 1e-3


async def test_a_shifted_scipy_family_keeps_its_own_density():
    async def simulator():
        m = yield sample("m", dist.Normal(0, 1))
        yield sample("y", stats.gamma(2, loc=m))

    joint = joint_of(await fa.compile(simulator), {"y": 3.0})
    expected = stats.norm.logpdf(1) + stats.gamma.logpdf(2, 2)
    assert joint.log_density(np.ones((1, 1))) == pytest.approx(expected)
