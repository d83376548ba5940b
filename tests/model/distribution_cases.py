"""Every built-in distribution, each beside its reference where SciPy has one."""

import math

import numpy as np
import pytest
from scipy import special, stats

from foerster_async import dist
from foerster_async.model.distributions import as_distribution

COV = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])


def negative_binomial(mean, dispersion):
    ours = dist.NegativeBinomial(mean=mean, dispersion=dispersion)
    return ours, stats.nbinom(dispersion, dispersion / (dispersion + mean))


CONTINUOUS = [
    (dist.Normal(1, 2), stats.norm(1, 2)),
    (dist.LogNormal(0.5, 0.7), stats.lognorm(0.7, scale=math.exp(0.5))),
    (dist.HalfNormal(2), stats.halfnorm(scale=2)),
    (dist.TruncatedNormal(2, 1, low=0), stats.truncnorm(-2, np.inf, 2, 1)),
    (dist.TruncatedNormal(1, 2, low=-1, high=2), stats.truncnorm(-1, 0.5, 1, 2)),
    (dist.TruncatedNormal(0, 1, low=40), stats.truncnorm(40, np.inf)),
    (dist.TruncatedNormal(0, 1, low=-41, high=-40), stats.truncnorm(-41, -40)),
    (dist.TruncatedNormal(0, 1e12, low=0, high=1), stats.uniform()),
    (dist.StudentT(3, 1, 2), stats.t(3, 1, 2)),
    (dist.StudentT(0.5), stats.t(0.5)),
    (dist.StudentT(1e7), stats.t(1e7)),
    (dist.Cauchy(1, 2), stats.cauchy(1, 2)),
    (dist.HalfCauchy(2), stats.halfcauchy(scale=2)),
    (dist.Laplace(1, 2), stats.laplace(1, 2)),
    (dist.Logistic(1, 2), stats.logistic(1, 2)),
    (dist.Uniform(-1, 3), stats.uniform(-1, 4)),
    (dist.Exponential(rate=4), stats.expon(scale=0.25)),
    (dist.Exponential(scale=4), stats.expon(scale=4)),
    (dist.Gamma(2.5, scale=3), stats.gamma(2.5, scale=3)),
    (dist.Gamma(0.01, rate=4), stats.gamma(0.01, scale=0.25)),
    (dist.Gamma(2e5, rate=1), stats.gamma(2e5)),
    (dist.ChiSquared(3), stats.chi2(3)),
    (dist.Weibull(1.5, 2), stats.weibull_min(1.5, scale=2)),
    (dist.Beta(2, 5), stats.beta(2, 5)),
    (dist.Beta(0.01, 0.01), stats.beta(0.01, 0.01)),
    (dist.Beta(3000, 0.5), stats.beta(3000, 0.5)),
    (dist.InverseGamma(3, 2), stats.invgamma(3, scale=2)),
    (dist.Truncated(dist.Normal(1, 2), -1, 2), stats.truncnorm(-1, 0.5, 1, 2)),
    (dist.Truncated(dist.Normal(0, 1), low=40), stats.truncnorm(40, np.inf)),
    (dist.Truncated(dist.Weibull(1.5, 2), high=3), stats.truncweibull_min(1.5, 0, 1.5, scale=2)),
    (dist.Truncated(dist.Truncated(dist.Cauchy(0, 2), low=-1), low=0), stats.halfcauchy(0, 2)),
]
DISCRETE = [
    (dist.Flip(0.3), stats.bernoulli(0.3)),
    (dist.Bernoulli(0.8), stats.bernoulli(0.8)),
    (dist.Categorical([2, 1, 4, 3]), stats.rv_discrete(values=(range(4), [0.2, 0.1, 0.4, 0.3]))),
    (dist.Flip(logits=-0.7), stats.bernoulli(special.expit(-0.7))),
    (dist.Bernoulli(logits=2), stats.bernoulli(special.expit(2))),
    (dist.Binomial(30, logits=1.5), stats.binom(30, special.expit(1.5))),
    (dist.Categorical(logits=np.log([1, 3]) + 900), stats.bernoulli(0.75)),
    (dist.Geometric(0.3), stats.geom(0.3, loc=-1)),
    (dist.Geometric(logits=-9), stats.geom(special.expit(-9), loc=-1)),
    (dist.DiscreteUniform(-2, 5), stats.randint(-2, 6)),
    (dist.Truncated(dist.DiscreteUniform(0, 9), 1.5, 6), stats.randint(2, 7)),
    (dist.Truncated(dist.Geometric(0.3), low=4), stats.geom(0.3, loc=3)),
    *((dist.Poisson(rate), stats.poisson(rate)) for rate in (1e-3, 0.7, 4, 60, 3e5)),
    *(
        (dist.Binomial(n, p), stats.binom(n, p))
        for n, p in ((1, 0.4), (20, 0.3), (1000, 0.002), (1000, 0.4), (1000, 0.999), (10**6, 0.3))
    ),
    *(
        negative_binomial(*pair)
        for pair in ((1e-3, 2), (5, 0.3), (1000, 0.3), (200, 8), (30, 1e6), (2, 0.01))
    ),
]
UNIVARIATE = CONTINUOUS + DISCRETE
VECTORS = [
    dist.MultivariateNormal([1, 2, 3], COV),
    dist.Dirichlet([0.5, 2, 7]),
    dist.Dirichlet([1e-3, 2e-3, 1e-3]),
    dist.LKJ(2, 0.7),
    dist.LKJ(4, 2),
    dist.Wishart(4.5, COV),
    dist.InverseWishart(5, COV),
    dist.Multinomial(12, [0.2, 0, 0.5, 0.3]),
    dist.Multinomial(500, logits=[1, -2, 0]),
    dist.Ordered(dist.Gamma(2, rate=3), 4),
    dist.Ordered(dist.Normal([2, 0, 1], 0.7)),
    dist.Ordered(dist.Poisson([1, 3, 2])),
    dist.Ordered(dist.Mixture([1, 2], dist.Normal([0, 3], 1)), 2),
    dist.Mixture([1, 2], [dist.Dirichlet([1, 2, 3]), dist.Dirichlet([5, 1, 1])]),
    dist.Mixture([1, 2], dist.MultivariateNormal([[0, 0, 0], [1, 2, 3]], COV)),
]
NOT_BY_QUANTILE = [
    dist.VonMises(3, 4),
    dist.VonMises(-20, 0),
    dist.VonMises(0.5, 1e6),
    dist.BetaBinomial(20, 0.7, 2),
    dist.Mixture([1, 3], [dist.Normal(0, 1), dist.Gamma(2, rate=1)]),
    dist.Mixture(logits=[0, 1, -1], components=dist.Poisson([1, 5, 30])),
    dist.ZeroInflated(dist.Poisson(2), 0.3),
    dist.ZeroInflated(dist.LogNormal(0, 1), logits=0.5),
    dist.Truncated(dist.VonMises(0.5, 0.8), -3, 2),
    dist.Truncated(dist.BetaBinomial(9, 2, 3), low=1),
    dist.Truncated(dist.Mixture([1, 1], dist.Normal([-2, 2], 1)), low=-1),
    dist.Truncated(dist.ZeroInflated(dist.Normal(1, 1), 0.2), -1, 2),
    dist.Truncated(dist.Categorical([1, 2, 3, 4], [7, 1, 3, 5]), 2, 6),
]
EXTREME = [
    dist.Poisson(0),
    dist.Poisson(1e15),
    dist.Binomial(0, 0.5),
    dist.Binomial(7, 0),
    dist.Binomial(7, 1),
    dist.Binomial(85_599, 0.999992),
    dist.Binomial(10**15, 0.25),
    dist.Binomial(10**15, 1e-14),
    dist.NegativeBinomial(mean=0, dispersion=2),
    dist.NegativeBinomial(mean=1e-6, dispersion=1e6),
    dist.NegativeBinomial(mean=1e9, dispersion=0.5),
    dist.NegativeBinomial(mean=2.5, dispersion=4e9),
    dist.NegativeBinomial(mean=2000, dispersion=1e200),
    dist.Flip(0),
    dist.Flip(1),
    dist.Bernoulli(1e-30),
    dist.Categorical([0, 1e-30, 1, 0, 2, 1e-30, 0], "abcdefg"),
    dist.Flip(logits=50),
    dist.Binomial(7, logits=45),
    dist.Binomial(7, logits=-np.inf),
    dist.Geometric(1),
    dist.DiscreteUniform(3, 3),
    dist.Gamma(1e12, rate=1),
    dist.Beta(1e7, 2e7),
]
WRAPPED = [
    as_distribution(frozen)
    for frozen in (stats.gumbel_r(1, 2), stats.uniform(1, 2), stats.geom(0.3), stats.dlaplace(0.8))
]
ALL = [ours for ours, _ in UNIVARIATE] + VECTORS + NOT_BY_QUANTILE + EXTREME + WRAPPED
FAR = np.array([-60.0, -38, -30.0, -29, -20, -12, -8, -6, 6, 8, 12, 20, 29, 30.0, 38, 60])


def label(case):
    return " ".join(repr(case[0] if isinstance(case, tuple) else case).split())[:70]


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=label)
