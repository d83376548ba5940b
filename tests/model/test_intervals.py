"""The probability of an interval, and draws within one, in NumPy and in JAX."""

import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

from foerster_async import dist
from foerster_async.density.jax_namespace import tracers
from foerster_async.model.distributions import as_distribution
from foerster_async.model.distributions.base import has_mass, has_mass_formula
from foerster_async.model.distributions.namespaces import arrays
from foerster_async.runtime.jax_settings import double_jax
from tests.density.harness import UNOPTIMISED
from tests.model.distribution_cases import DISCRETE, NOT_BY_QUANTILE, UNIVARIATE, over

INF = np.inf


class Gumbel(dist.Distribution):
    """A user's own, whose values rise or fall with the noise."""

    def __init__(self, sign):
        self.sign = sign

    def push(self, noise):
        return -np.log(-special.log_ndtr(self.sign * noise))


class Folded(dist.Distribution):
    def push(self, noise):
        return np.abs(noise)


OTHERS = [
    (Gumbel(1), stats.gumbel_r()),
    (Gumbel(-1), stats.gumbel_r()),
    (as_distribution(stats.gumbel_r(1, 2)), stats.gumbel_r(1, 2)),
    (as_distribution(stats.geom(0.3)), stats.geom(0.3)),
    (dist.BetaBinomial(20, 0.7, 2), stats.betabinom(20, 0.7, 2)),
    (dist.VonMises(0, 3), stats.vonmises_line(3)),
]


@over(UNIVARIATE + OTHERS)
def test_the_mass_of_an_interval_is_scipys(case):
    ours, theirs = case
    discrete = case in DISCRETE or hasattr(theirs, "pmf")
    low, high = theirs.ppf([0.2, 0.9])
    lows, highs = np.array([-INF, low, low, -INF, high + 1]), np.array([low, high, INF, INF, low])
    expected = np.maximum(theirs.cdf(highs) - theirs.cdf(lows - discrete), 0)
    np.testing.assert_allclose(np.exp(ours.log_mass(arrays, lows, highs)), expected, 1e-7, 1e-12)


@over([case for case in UNIVARIATE + OTHERS if "0.01" not in repr(case[0])])
def test_draws_within_an_interval_follow_the_law_there(case):
    ours, theirs = case
    discrete = hasattr(theirs, "pmf")
    low, high = theirs.ppf([0.3, 0.95])
    noise = np.random.default_rng(0).standard_normal((2000, *ours.noise_shape))
    draws = np.sort(ours.push_between(noise, low, high) * 1)
    start, end = theirs.cdf([low - discrete, high])
    share = np.searchsorted(draws, draws[::50], "right") / len(draws)
    assert low <= draws[0] <= draws[-1] <= high
    assert np.abs(share - (theirs.cdf(draws[::50]) - start) / (end - start)).max() < 0.045


@over([case for case in NOT_BY_QUANTILE if "1000000" not in repr(case)])
def test_draws_masses_and_densities_agree(case):
    """For laws that SciPy lacks, the density is held to SciPy's parts where it is a site."""
    noise = np.random.default_rng(0).standard_normal((4000, *case.noise_shape))
    draws, low, high = case.push(noise), 0.5, 3.0
    mass = np.exp(case.log_mass(arrays, low, high))
    if draws.dtype.kind == "i":
        expected = np.exp(case.log_prob(np.arange(1, 4))).sum()
    else:
        expected = integrate.quad(lambda x: np.exp(case.log_prob(x)), low, high, points=[2])[0]
    assert mass == pytest.approx(expected, 1e-7)
    inside = (draws >= low) & (draws <= high)
    assert inside.mean() == pytest.approx(mass, abs=0.025)
    confined = case.push_between(noise[::-1], low, high)
    assert stats.ks_2samp(confined, draws[inside], method="asymp").pvalue > 1e-3


def test_far_tails_and_narrow_intervals_keep_their_digits():
    assert dist.Normal().log_mass(arrays, 100.0, INF) == pytest.approx(stats.norm.logsf(100))
    assert dist.Weibull(2, 1).log_mass(arrays, 1e3, INF) == pytest.approx(-1e6)
    assert dist.Weibull(2, 1).log_mass(arrays, -INF, 1e-200) == pytest.approx(2 * np.log(1e-200))
    assert dist.Poisson(2).log_mass(arrays, 80, 80) == pytest.approx(stats.poisson.logpmf(80, 2))
    narrow = dist.Gamma(3, rate=1).log_mass(arrays, 2.0, 2 + 2.0**-50)
    assert narrow == pytest.approx(stats.gamma.logpdf(2, 3) - 50 * np.log(2))


@pytest.mark.parametrize("concentration", [0.01, 0.7, 4, 19, 45, 3000])
def test_an_angle_is_the_quantile_of_its_offset_from_the_mean(concentration):
    noise = np.linspace(0, 6.5, 66)
    offsets = dist.VonMises(0, concentration).push(noise)

    def density(x):
        return stats.vonmises.pdf(x, concentration)

    tails = integrate.tanhsinh(density, offsets, np.pi, atol=0, minlevel=6).integral
    np.testing.assert_allclose(tails, special.ndtr(-noise), 1e-8, 1e-15)
    moved = dist.VonMises(3, np.full(66, concentration)).push(-noise)
    np.testing.assert_allclose(np.exp(1j * moved), np.exp(1j * (3 - offsets)), atol=1e-10)


def test_an_arc_may_reach_past_pi():
    ours, theirs = dist.VonMises(2.5, 2), stats.vonmises(2, 2.5)
    assert np.exp(ours.log_mass(arrays, 3.0, 3.5)) == pytest.approx(np.diff(theirs.cdf([3, 3.5])))
    draws = ours.push_between(np.linspace(-3, 3, 50), 3.0, 3.5) % (2 * np.pi)
    assert (np.diff([3, *draws, 3.5]) > 0).all()


def test_what_has_no_cdf_has_no_mass_and_cannot_be_truncated():
    for ours in Folded(), dist.Implicit(print), dist.Categorical([1, 1], "ab"), dist.LKJ(2):
        assert not has_mass(ours) and not dist.Truncated(ours, 0).valid()
    assert has_mass(Gumbel(1)) and not has_mass_formula(Gumbel(1))


# Each takes two positive numbers.
WITH_GRADIENTS = [
    *(dist.Normal, dist.LogNormal, dist.Cauchy, dist.Laplace, dist.Logistic, dist.Weibull),
    *(dist.Beta, dist.InverseGamma, dist.VonMises),
    lambda a, b: dist.Gamma(a, rate=b),
    lambda a, b: dist.Gamma(300 * a, rate=500 * b),
    lambda a, b: dist.StudentT(a, 0.4 * b, b),
    lambda a, b: dist.Exponential(rate=a * b),
    lambda a, b: dist.HalfNormal(a * b),
    lambda a, b: dist.HalfCauchy(a * b),
    lambda a, b: dist.Uniform(-a, b),
    lambda a, b: dist.TruncatedNormal(a, b, low=0.1),
    lambda a, b: dist.Poisson(a * b),
    lambda a, b: dist.Binomial(5, logits=a - b),
    lambda a, b: dist.Geometric(a / (a + b)),
    lambda a, b: dist.NegativeBinomial(mean=b, dispersion=a),
    lambda a, b: dist.ZeroInflated(dist.BetaBinomial(6, a, b), 0.2),
]


@pytest.mark.parametrize("make", WITH_GRADIENTS, ids=lambda make: type(make(1, 1)).__name__)
def test_jax_gives_the_same_mass_and_its_gradient(make):
    lows, highs = np.array([-INF, 0.4, 0.4, -INF, 1, -5]), np.array([1.2, 2.5, INF, INF, 9, 0.7])
    point = np.array([2.0, 1.0])
    counted = np.isfinite(make(*point).log_mass(arrays, lows, highs))

    def total(xp, point):
        return make(point[0], point[1]).log_mass(xp, lows[counted], highs[counted]).sum()

    with double_jax():
        both = jax.value_and_grad(lambda point: total(tracers, point))
        value, gradient = map(np.asarray, jax.jit(both, compiler_options=UNOPTIMISED)(point))
    slopes = [
        (total(arrays, point + h) - total(arrays, point - h)) / 2e-6 for h in 1e-6 * np.eye(2)
    ]
    assert value == pytest.approx(total(arrays, point), 1e-9)
    np.testing.assert_allclose(gradient, slopes, 1e-5, 1e-6)
