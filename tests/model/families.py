"""The newer families, each made from a real number and a positive one."""

import numpy as np

from foerster_async import dist


def matrix(m, s):
    return s * np.eye(2) + np.tanh(m) ** 2


CONTINUOUS = {
    "inverse gamma": lambda m, s: dist.InverseGamma(2 + s, 1 + m * m),
    "angle": lambda m, s: dist.VonMises(3 + m, 2 * s),
    "half t": lambda m, s: dist.Truncated(dist.StudentT(2 + s, 0, 1 + m * m), low=0),
    "cut gamma": lambda m, s: dist.Truncated(dist.Gamma(s, rate=1 + m * m), high=1 + s),
    "arc": lambda m, s: dist.Truncated(dist.VonMises(3 + m, s), -1, 2),
    "stacked": lambda m, s: dist.Mixture(np.stack([s, 1.0]), dist.Normal(np.stack([m, 2.0]), s)),
    "unlike": lambda m, s: dist.Mixture(
        logits=np.stack([m, 0.0]), components=[dist.LogNormal(m, s), dist.Uniform(-s, 1)]
    ),
    "guessed angle": lambda m, s: dist.Mixture(
        [s, 1], [dist.VonMises(m, 5), dist.Uniform(-np.pi, np.pi)]
    ),
}
VECTORS = {
    "cut points": lambda m, s: dist.Ordered(dist.Normal(m * np.arange(3), s)),
    "sorted shares": lambda m, s: dist.Ordered(dist.Uniform(0, 1 + s), 3),
    "mixed shares": lambda m, s: dist.Mixture(
        [s, 1], [dist.Dirichlet([1, 2, 3]), dist.Dirichlet(np.stack([s, 2.0, 1 + m * m]))]
    ),
}
MATRICES = {
    "correlation": lambda m, s: dist.LKJ(3, s),
    "wishart": lambda m, s: dist.Wishart(2 + s, matrix(m, s)),
    "inverse wishart": lambda m, s: dist.InverseWishart(3 + s, matrix(m, s)),
}
DISCRETE = {
    "geometric": lambda m, s: dist.Geometric(s / (1 + s)),
    "geometric logit": lambda m, s: dist.Geometric(logits=m),
    "flip logit": lambda m, s: dist.Flip(logits=m),
    "binomial logit": lambda m, s: dist.Binomial(3, logits=m),
    "categorical logit": lambda m, s: dist.Categorical(logits=np.stack([m, s, -np.inf])),
    "die": lambda m, s: dist.DiscreteUniform(-1, 4),
    "beta binomial": lambda m, s: dist.BetaBinomial(5, s, 1 + m * m),
    "inflated": lambda m, s: dist.ZeroInflated(dist.Poisson(s), logits=m),
    "inflated binomial": lambda m, s: dist.ZeroInflated(dist.Binomial(3, logits=m), s / (1 + s)),
    "hurdle": lambda m, s: dist.ZeroInflated(dist.Gamma(s, rate=2), logits=m),
    "capped": lambda m, s: dist.Truncated(dist.BetaBinomial(5, s, 1 + m * m), high=3),
}
POSITIVE_COUNTS = {
    "positive count": lambda m, s: dist.Truncated(
        dist.NegativeBinomial(mean=s, dispersion=1 + m * m), low=1
    ),
}
COUNT_VECTORS = {
    "classes": lambda m, s: dist.Multinomial(4, np.stack([s, 1 + m * m, 0.0])),
    "classes logit": lambda m, s: dist.Multinomial(4, logits=np.stack([s, m, 0.0])),
    "sorted counts": lambda m, s: dist.Ordered(dist.Poisson(s), 3),
}
BY_PARAMETERS = CONTINUOUS | VECTORS | MATRICES | DISCRETE | POSITIVE_COUNTS | COUNT_VECTORS
