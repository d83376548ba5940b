"""The distributions: standard normal noise, pushed forward to a value."""

from foerster_async.model.distributions.base import Distribution
from foerster_async.model.distributions.bounded import Beta, TruncatedNormal, Uniform
from foerster_async.model.distributions.circular import VonMises
from foerster_async.model.distributions.counts import Binomial, NegativeBinomial, Poisson
from foerster_async.model.distributions.finite import Bernoulli, Categorical, Flip
from foerster_async.model.distributions.from_scipy import as_distribution, scipy_distribution
from foerster_async.model.distributions.implicit import Implicit
from foerster_async.model.distributions.integers import (
    BetaBinomial,
    DiscreteUniform,
    Geometric,
    Multinomial,
)
from foerster_async.model.distributions.matrices import LKJ, InverseWishart, Wishart
from foerster_async.model.distributions.mixtures import Mixture, ZeroInflated
from foerster_async.model.distributions.multivariate import Dirichlet, MultivariateNormal
from foerster_async.model.distributions.ordered import Ordered
from foerster_async.model.distributions.positive import (
    ChiSquared,
    Exponential,
    Gamma,
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    LogNormal,
    Weibull,
)
from foerster_async.model.distributions.truncated import Truncated
from foerster_async.model.distributions.unbounded import Cauchy, Laplace, Logistic, Normal, StudentT

__all__ = [
    "LKJ",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "ChiSquared",
    "Dirichlet",
    "DiscreteUniform",
    "Distribution",
    "Exponential",
    "Flip",
    "Gamma",
    "Geometric",
    "HalfCauchy",
    "HalfNormal",
    "Implicit",
    "InverseGamma",
    "InverseWishart",
    "Laplace",
    "LogNormal",
    "Logistic",
    "Mixture",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Ordered",
    "Poisson",
    "StudentT",
    "Truncated",
    "TruncatedNormal",
    "Uniform",
    "VonMises",
    "Weibull",
    "Wishart",
    "ZeroInflated",
    "as_distribution",
    "scipy_distribution",
]
