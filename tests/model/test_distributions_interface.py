"""Constructors, labels, implicit distributions and SciPy's."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import special, stats

from foerster_async import dist
from foerster_async.errors import InvalidTypeError, SimulatorError
from foerster_async.model.distributions import as_distribution, scipy_distribution
from foerster_async.model.supports import (
    Count,
    Covariance,
    Finite,
    Interval,
    Positive,
    Real,
    Simplex,
    limits,
)

NOISE = np.random.default_rng(0).standard_normal((2000, 2))


class StandIn:
    """Like a traced value, it cannot be converted, compared or computed with."""

    def __init__(self, ndim=0):
        self.ndim = ndim

    def refuse(self, *args, **kwargs):
        raise AssertionError("a constructor looked at its argument")

    __array__ = __bool__ = __eq__ = __ne__ = __float__ = __iter__ = __len__ = refuse


@pytest.mark.parametrize(
    "make",
    [
        lambda x: dist.Normal(x, x),
        lambda x: dist.LogNormal(x, x),
        dist.HalfNormal,
        lambda x: dist.TruncatedNormal(x, x, low=x, high=x),
        lambda x: dist.StudentT(x, x, x),
        lambda x: dist.Cauchy(x, x),
        dist.HalfCauchy,
        lambda x: dist.Laplace(x, x),
        lambda x: dist.Logistic(x, x),
        lambda x: dist.Uniform(x, x),
        lambda x: dist.Exponential(rate=x),
        lambda x: dist.Gamma(x, rate=x),
        lambda x: dist.Gamma(x, scale=x),
        dist.ChiSquared,
        lambda x: dist.Weibull(x, x),
        lambda x: dist.Beta(x, x),
        dist.Dirichlet,
        lambda x: dist.MultivariateNormal(x, x),
        dist.Flip,
        dist.Bernoulli,
        lambda x: dist.Categorical(x, ["a", "b"]),
        lambda x: dist.Binomial(x, x),
        dist.Poisson,
        lambda x: dist.NegativeBinomial(mean=x, dispersion=x),
        lambda x: dist.InverseGamma(x, x),
        lambda x: dist.VonMises(x, x),
        lambda x: dist.LKJ(3, x),
        lambda x: dist.Wishart(x, x),
        lambda x: dist.InverseWishart(x, x),
        dist.Geometric,
        lambda x: dist.DiscreteUniform(x, x),
        lambda x: dist.BetaBinomial(x, x, x),
        lambda x: dist.Multinomial(x, logits=x),
        lambda x: dist.Binomial(x, logits=x),
        lambda x: dist.Flip(logits=x),
        lambda x: dist.Categorical(logits=x),
        lambda x: dist.Mixture(x, [dist.Normal(x, x), dist.HalfNormal(x)]),
        lambda x: dist.ZeroInflated(dist.Truncated(dist.Poisson(x), x, x), x),
        lambda x: dist.Ordered(dist.Normal(x, x)),
        lambda x: scipy_distribution(stats.norm, (x,), {"scale": x}),
        lambda x: scipy_distribution(stats.gamma, (x, x, x), {}),
        lambda x: scipy_distribution(stats.geom, (x,), {"loc": x}),
        lambda x: scipy_distribution(stats.multivariate_normal, (x, x), {}),
        lambda x: scipy_distribution(stats.multinomial, (x, x), {}),
    ],
)
def test_constructors_only_store_their_arguments(make):
    stand_in = StandIn(1)
    made = make(stand_in)
    held = {name for name, value in vars(made).items() if value is stand_in}
    assert held == set(made.parameters) != set()


@pytest.mark.parametrize(
    ("make", "repair"),
    [
        (lambda: dist.Exponential(2), r"Exponential\(rate="),
        (lambda: dist.Exponential(), r"Exponential\(rate="),
        (lambda: dist.Gamma(2, 3), r"Gamma\(shape, scale="),
        (lambda: dist.Gamma(2), r"Gamma\(shape, rate="),
        (lambda: dist.Gamma(2, scale=1, rate=1), "either"),
        (lambda: dist.NegativeBinomial(5, 0.5), "mean=..., dispersion="),
        (lambda: dist.TruncatedNormal(0, 1, 0, 2), "low=..., high="),
        (lambda: dist.Categorical({"a": 1}, ["a"]), "Leave values= out"),
        (lambda: dist.Categorical([1, 2], {"a", "b"}), "as a list"),
        (lambda: dist.Flip(0.2, logits=1), "either p or logits=, and got both"),
        (lambda: dist.Binomial(3), "either p or logits=, and got neither"),
        (lambda: dist.Mixture([dist.Normal()], [1.0]), r"Mixture\(weights, components\).*order"),
        (lambda: dist.Mixture([1.0], []), "no components"),
        (lambda: dist.ZeroInflated(0.2, dist.Poisson(1)), r"ZeroInflated\(base, p\).*order"),
        (lambda: dist.Truncated(dist.Normal, 0), r"Normal\(...\)"),
        (lambda: dist.Ordered(dist.Normal()), r"Ordered\(base, size\)"),
        (lambda: dist.Implicit(3.0), "lambda rng"),
        (lambda: dist.Implicit(print, support=Positive), r"Positive\(\)"),
        (lambda: as_distribution(stats.norm), r"norm\(...\)"),
        (lambda: as_distribution(stats.dirichlet), r"dirichlet\(...\)"),
        (lambda: as_distribution(dist.Normal), r"Normal\(...\)"),
        (lambda: as_distribution(1.5), "deterministic"),
        (lambda: scipy_distribution(stats.gamma, (), {"rate": 1}), "takes a, loc, scale"),
    ],
)
def test_a_wrong_call_is_told_the_repair(make, repair):
    with pytest.raises(InvalidTypeError, match=repair):
        make()


def test_lists_and_other_dtypes_mean_the_same_as_float_arrays():
    for make in (lambda x: dist.Normal(x, x), dist.Poisson, lambda x: dist.Binomial(x, 0.4)):
        clean = make(np.array([1.0, 200.0]))
        for other in ([1, 200], (1, 200), np.array([1, 200], np.uint8), np.float32([1, 200])):
            assert make(other).valid().all()
            np.testing.assert_allclose(make(other).push(0.3), clean.push(0.3), rtol=1e-6)
            np.testing.assert_array_equal(make(other).push(NOISE), clean.push(NOISE))
            np.testing.assert_array_equal(make(other).log_prob(1), clean.log_prob(1))


@pytest.mark.parametrize(
    "labels",
    [(10, 15, 20), ("b", "a", "c"), (0.5, 1.5, -1.0), (None, (1, 2), "x"), np.array([3, 1, 2])],
    ids=str,
)
def test_categorical_gives_its_labels(labels):
    rng = np.random.default_rng(0)
    by_mapping = dist.Categorical(dict(zip(labels, [2, 5, 3], strict=True)))
    for ours in (dist.Categorical([2, 5, 3], labels), by_mapping):
        support = ours.support(())
        assert ours.valid() and support == Finite(labels)
        singles = [ours.push(noise) for noise in (-2.0, 0.0, 2.0)]
        assert singles == list(labels) and not any(isinstance(x, np.generic) for x in singles)
        draws = ours.push(NOISE[:, 0])
        assert draws.dtype == support.dtype
        np.testing.assert_allclose(
            np.bincount(support.codes(draws)) / 2000, [0.2, 0.5, 0.3], atol=0.03
        )
        assert ours.push(ours.abduct(draws, rng)).tolist() == draws.tolist()
        assert [np.exp(ours.log_prob(x)) for x in labels] == pytest.approx([0.2, 0.5, 0.3])


def test_the_coupling_of_a_bernoulli_is_monotone():
    noise = dist.Bernoulli(0.5).abduct(np.ones(20_000), np.random.default_rng(0))
    less_likely = dist.Bernoulli(special.expit(-2))
    assert less_likely.push(noise).mean() == pytest.approx(0.238, abs=0.01)
    assert dist.Bernoulli(0.6).push(noise).all()


def test_implicit_draws_follow_the_noise():
    ours = dist.Implicit(lambda rng: rng.gamma(2.0), Positive())
    draws = ours.push(NOISE)
    assert stats.kstest(draws, stats.gamma(2).cdf).pvalue > 1e-3
    assert ours.push(NOISE[7]) == draws[7] and type(ours.push(NOISE[7])) is float
    assert ours.log_prob(1.0) is None and ours.abduct(1.0, np.random.default_rng(0)) is None


@pytest.mark.parametrize(
    ("draw", "one", "many"),
    [
        (lambda rng: rng.normal(size=2), Real(2), Real((4, 2))),
        (lambda rng: rng.dirichlet([1, 1, 1]), Simplex(3), Simplex(3, 4)),
        (lambda rng: rng.integers(5), Count(high=4), Count(4, high=4)),
        (lambda rng: rng.random(), Interval(0, 1), Interval(0, 1, 4)),
        (lambda rng: rng.choice(["a", "bc"]), Finite(["a", "bc"]), Finite(["a", "bc"], 4)),
        (lambda rng: (0, rng.integers(2)), Finite([(0, 0), (0, 1)]), Finite([(0, 0), (0, 1)], 4)),
    ],
)
def test_implicit_takes_its_shape_from_its_support(draw, one, many):
    ours = dist.Implicit(draw, support=one)
    assert ours.support(many.shape) == many
    draws = ours.push(NOISE[:12].reshape(3, 4, 2))
    assert draws.shape == (3, *many.shape) and many.contains(draws).all()


def test_implicit_refuses_a_draw_that_does_not_fit():
    async def later(rng):
        return 1.0

    with pytest.raises(SimulatorError, match=r"Real\(\(3,\)\)"):
        dist.Implicit(lambda rng: rng.random(3)).push(NOISE[0])
    with pytest.raises(SimulatorError, match="cannot be async"):
        dist.Implicit(later).push(NOISE[0])


@pytest.mark.parametrize(
    "frozen",
    [
        stats.norm(),
        stats.norm(1, scale=2),
        stats.cauchy(1, 2),
        stats.laplace(1, 2),
        stats.logistic(1, 2),
        stats.t(4, 1, 2),
        stats.halfnorm(0, 2),
        stats.halfnorm(1, 2),
        stats.halfcauchy(scale=2),
        stats.expon(scale=3),
        stats.expon(3),
        stats.gamma(2, scale=3),
        stats.gamma(2, 3),
        stats.chi2(3),
        stats.weibull_min(2, scale=3),
        stats.uniform(0, 3),
        stats.uniform(2, 3),
        stats.beta(2, 3),
        stats.beta(2, 3, 1, 4),
        stats.lognorm(0.5, scale=2),
        stats.truncnorm(-1, 2, 3, 4),
        stats.loguniform(0.1, 10),
        stats.rv_histogram(([1, 3], [0.0, 1, 2]))(),
        stats.bernoulli(0.3),
        stats.binom(9, 0.3),
        stats.poisson(4),
        stats.poisson(4, loc=-2),
        stats.nbinom(3, 0.4),
        stats.randint(-2, 5),
        stats.rv_discrete(values=([1.5, 4], [0.3, 0.7]))(),
    ],
    ids=lambda frozen: f"{frozen.dist.name}{frozen.args}{frozen.kwds}",
)
def test_a_frozen_scipy_distribution_keeps_its_law(frozen):
    ours, noise = pickle.loads(pickle.dumps(as_distribution(frozen))), NOISE[:50, 0]
    draws = ours.push(noise)
    density = frozen.logpdf if hasattr(frozen.dist, "logpdf") else frozen.logpmf
    assert ours.valid()
    np.testing.assert_allclose(draws, frozen.ppf(special.ndtr(noise)))
    np.testing.assert_allclose(ours.log_prob(draws), density(draws))
    np.testing.assert_allclose(ours.push(ours.abduct(draws, np.random.default_rng(0))), draws)
    low, high = limits(ours.support(()))
    assert high == frozen.support()[1]
    assert low == frozen.support()[0] or ours.support(()).signed


@pytest.mark.parametrize(
    ("ours", "moving", "expected"),
    [
        (dist.Uniform(0, 2), ["high"], Positive()),
        (dist.Binomial(4, 0.5), ["p"], Count(high=4)),
        (dist.Binomial(4, 0.5), ["n"], Count()),
        (as_distribution(stats.uniform(1, 2)), [], Interval(1, 3)),
        (as_distribution(stats.uniform(1, 2)), ["scale"], Interval(1, np.inf)),
        (as_distribution(stats.uniform(1, 2)), ["loc"], Real()),
        (as_distribution(stats.lognorm(1, scale=2)), ["s", "scale"], Positive()),
        (as_distribution(stats.truncnorm(-1, 2)), ["b"], Real()),
        (as_distribution(stats.geom(0.5)), ["p"], Count()),
        (as_distribution(stats.randint(0, 5)), ["low"], Count(signed=True)),
    ],
)
def test_the_widest_support_drops_only_limits_that_can_move(ours, moving, expected):
    assert ours.widest_support((), moving) == expected


@pytest.mark.parametrize("cov", [2.0, [1.0, 3.0], [[2.0, 1.0], [1.0, 3.0]]], ids=str)
def test_scipys_multivariate_normal_in_each_form(cov):
    frozen = stats.multivariate_normal([1.0, 2.0], cov)
    unfrozen = scipy_distribution(stats.multivariate_normal, ([1.0, 2.0], cov), {})
    draws = as_distribution(frozen).push(NOISE)
    batch = unfrozen.with_parameters({"cov": np.stack([cov] * 2000)})
    for ours in (as_distribution(frozen), unfrozen, batch):
        assert np.all(ours.valid())
        np.testing.assert_allclose(ours.push(NOISE), draws)
        np.testing.assert_allclose(ours.log_prob(draws), frozen.logpdf(draws))


@pytest.mark.parametrize(
    ("family", "args", "support"),
    [
        (stats.multinomial, (10, [0.2, 0.3, 0.5]), Count(3)),
        (stats.wishart, (4, np.eye(2)), Covariance(2)),
        (stats.dirichlet, ([1.0, 2.0],), Simplex(2)),
    ],
)
def test_other_multivariate_scipy_distributions_draw(family, args, support):
    frozen, unfrozen = as_distribution(family(*args)), scipy_distribution(family, args, {})
    noise = np.random.default_rng(0).standard_normal((400, *frozen.noise_shape))
    draws = frozen.push(noise)
    assert frozen.support(frozen.event_shape) == unfrozen.support(unfrozen.event_shape) == support
    np.testing.assert_allclose(
        draws.mean(0), family(*args).mean(), rtol=0.1, atol=0.3 * (draws.ndim > 2)
    )
    np.testing.assert_array_equal(unfrozen.push(noise[:5]), draws[:5])


def test_importing_the_distributions_imports_nothing_slow():
    slow = {
        "jax",
        "scipy.special",
        "scipy.stats",
        "scipy.linalg",
        "scipy.optimize",
        "pandas",
        "sklearn",
    }
    code = f"import sys, foerster_async.dist; print(sorted({slow} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
