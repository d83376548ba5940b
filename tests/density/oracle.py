"""The joint density by SciPy, from a plain run of the generator. It shares no code with ours."""

import itertools
import math

import numpy as np
from scipy import integrate, special, stats


def _scale(d):
    return d.scale if d.rate is None else 1 / d.rate


def _truncated(d, x):
    return stats.truncnorm.logpdf(
        x, (d.low - d.mean) / d.sd, (d.high - d.mean) / d.sd, d.mean, d.sd
    )


def _chance(d):
    return d.p if d.logits is None else special.expit(d.logits)


def _weights(d, name="weights"):
    weights = np.asarray(getattr(d, name), float) if d.logits is None else np.exp(d.logits)
    return weights / weights.sum(-1, keepdims=True)


def _categorical(d, x):
    chances = _weights(d)
    labels = list(range(chances.shape[-1]) if d.values is None else d.values)
    if not isinstance(x, np.ndarray):
        return np.log(chances[labels.index(x)])
    return np.log(sum((x == label) * chances[..., k] for k, label in enumerate(labels)))


def _each_vector(function, x, *parameters):
    rows = x.reshape(-1, x.shape[-1])
    terms = [0.0 if np.isnan(row).any() else function(row, *parameters) for row in rows]
    return np.reshape(terms, x.shape[:-1])


def _each_matrix(function, x, *parameters):
    def of_flat(flat):
        return function(flat.reshape(x.shape[-2:]), *parameters)

    return _each_vector(of_flat, x.reshape(*x.shape[:-2], -1))


def _lkj(matrix, concentration):
    """With the constant in equation 16 of Lewandowski, Kurowicka and Joe (2009)."""
    later = len(matrix) - np.arange(1, len(matrix))
    shape = concentration + (later - 1) / 2
    terms = (2 * concentration - 2 + later) * math.log(2) + special.betaln(shape, shape)
    return (concentration - 1) * np.linalg.slogdet(matrix)[1] - (later * terms).sum()


def _of(d, x):
    return LOG_DENSITIES[type(d).__name__](d, x)


def _mixture(d, x):
    if d.is_stacked:
        terms = _of(d.components[0], np.asarray(x)[..., None])
    else:
        terms = np.stack([_of(part, x) for part in d.components], -1)
    return special.logsumexp(terms, -1, _weights(d))


def _zero_inflated(d, x):
    of_base = (1 - _chance(d)) * np.exp(_of(d.base, x))
    counts = type(d.base).__name__ != "Gamma"
    return np.log(np.where(x == 0, _chance(d) + (of_base if counts else 0), of_base))


def _within_bounds(d, x):
    def density(x):
        return np.exp(_of(d.base, np.asarray(x)))

    if "Binomial" in type(d.base).__name__:
        total = density(np.arange(max(d.low, 0), min(d.high, 500) + 1)).sum()
    else:
        low = 0 if type(d.base).__name__ == "Gamma" else d.low
        total = integrate.tanhsinh(density, low, d.high, rtol=1e-10).integral
    return np.where((x >= d.low) & (x <= d.high), _of(d.base, x) - np.log(total), -np.inf)


def _ordered(x, d):
    orders = np.array(list(set(itertools.permutations(x))))
    return special.logsumexp(_of(d.components[0], orders).sum(-1))


LOG_DENSITIES = {
    "BetaBinomial": lambda d, x: stats.betabinom.logpmf(x, d.n, d.a, d.b),
    "DiscreteUniform": lambda d, x: stats.randint.logpmf(x, d.low, d.high + 1),
    "Geometric": lambda d, x: stats.geom.logpmf(x + 1, _chance(d)),
    "InverseGamma": lambda d, x: stats.invgamma.logpdf(x, d.shape, scale=d.scale),
    "InverseWishart": lambda d, x: _each_matrix(stats.invwishart.logpdf, x, d.df, d.scale),
    "LKJ": lambda d, x: _each_matrix(_lkj, x, d.concentration),
    "Mixture": _mixture,
    "Multinomial": lambda d, x: _each_vector(stats.multinomial.logpmf, x, d.n, _weights(d, "p")),
    "Ordered": lambda d, x: _each_vector(_ordered, x, d),
    "Truncated": _within_bounds,
    "VonMises": lambda d, x: stats.vonmises.logpdf(x, d.concentration, d.mean),
    "Wishart": lambda d, x: _each_matrix(stats.wishart.logpdf, x, d.df, d.scale),
    "ZeroInflated": _zero_inflated,
    "Bernoulli": lambda d, x: stats.bernoulli.logpmf(x, _chance(d)),
    "Beta": lambda d, x: stats.beta.logpdf(x, d.a, d.b),
    "Binomial": lambda d, x: stats.binom.logpmf(x, d.n, _chance(d)),
    "Categorical": _categorical,
    "Cauchy": lambda d, x: stats.cauchy.logpdf(x, d.loc, d.scale),
    "ChiSquared": lambda d, x: stats.chi2.logpdf(x, d.df),
    "Dirichlet": lambda d, x: _each_vector(stats.dirichlet.logpdf, x, d.concentration),
    "Exponential": lambda d, x: stats.expon.logpdf(x, scale=_scale(d)),
    "Flip": lambda d, x: stats.bernoulli.logpmf(1 * x, _chance(d)),
    "Gamma": lambda d, x: stats.gamma.logpdf(x, d.shape, scale=_scale(d)),
    "HalfCauchy": lambda d, x: stats.halfcauchy.logpdf(x, scale=d.scale),
    "HalfNormal": lambda d, x: stats.halfnorm.logpdf(x, scale=d.sd),
    "Laplace": lambda d, x: stats.laplace.logpdf(x, d.loc, d.scale),
    "LogNormal": lambda d, x: stats.lognorm.logpdf(x, d.sigma, scale=np.exp(d.mu)),
    "Logistic": lambda d, x: stats.logistic.logpdf(x, d.loc, d.scale),
    "MultivariateNormal": lambda d, x: _each_vector(
        stats.multivariate_normal.logpdf, x, d.mean, d.cov
    ),
    "NegativeBinomial": lambda d, x: stats.nbinom.logpmf(
        x, d.dispersion, d.dispersion / (d.dispersion + d.mean)
    ),
    "Normal": lambda d, x: -0.5 * ((x - d.mean) / d.sd) ** 2 - np.log(math.tau * d.sd**2) / 2,
    "Poisson": lambda d, x: stats.poisson.logpmf(x, d.rate),
    "StudentT": lambda d, x: stats.t.logpdf(x, d.df, d.loc, d.scale),
    "TruncatedNormal": _truncated,
    "Uniform": lambda d, x: stats.uniform.logpdf(x, d.low, np.subtract(d.high, d.low)),
    "Weibull": lambda d, x: stats.weibull_min.logpdf(x, d.shape, scale=d.scale),
}


def _effects(generator):
    """The generator as a plain one. These simulators never wait."""
    sent = None
    while True:
        try:
            generator.asend(sent).send(None)
        except StopIteration as step:
            sent = yield step.value
        except StopAsyncIteration:
            return


def _total(generator, value_of):
    total, effects, sent = 0.0, _effects(generator), None
    while True:
        try:
            effect = effects.send(sent)
        except StopIteration:
            return total
        if hasattr(effect, "counts"):
            total, sent = total + _trials(effect, value_of), None
        elif hasattr(effect, "function"):
            sent = effect.function(*effect.args)
        elif not hasattr(effect, "distribution"):
            sent = effect.value
        elif (value := value_of(effect.name)) is None or np.all(value != value):
            sent = math.nan
        else:
            sent = value.item() if isinstance(value, np.generic) else value
            sent = sent.copy() if isinstance(sent, np.ndarray) else sent
            terms = LOG_DENSITIES[type(effect.distribution).__name__](effect.distribution, sent)
            gaps = np.asarray(sent != sent)
            gaps = gaps.any(tuple(range(np.ndim(terms), gaps.ndim)))
            total += np.sum(np.where(gaps, 0, terms))


def _trials(effect, value_of):
    count = value_of(effect.scope)

    def in_trial(k):
        return lambda name: None if (all := value_of((effect.scope, name))) is None else all[k]

    return sum(_total(effect.function(*effect.args), in_trial(k)) for k in range(count))


@np.errstate(all="ignore")
def log_joint(simulator, values):
    """A NaN or a missing name is a gap with no descendants. A repeat's name gives its count."""
    try:
        total = _total(simulator(), values.get)
    except (ArithmeticError, ValueError, IndexError):
        return -math.inf
    return -math.inf if math.isnan(total) else total


def log_sum(simulator, values, settings):
    """Summed over the `settings` of the labels."""
    return special.logsumexp([log_joint(simulator, values | setting) for setting in settings])
