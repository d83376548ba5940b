"""Every built-in distribution against `scipy.stats`, and the laws that all of them obey."""

import math

import numpy as np
import pytest
from scipy import special, stats

from foerster_async import dist
from foerster_async.model.distributions import as_distribution
from foerster_async.model.supports import limits
from tests.model.distribution_cases import (
    ALL,
    CONTINUOUS,
    COV,
    DISCRETE,
    FAR,
    NOT_BY_QUANTILE,
    UNIVARIATE,
    VECTORS,
    WRAPPED,
    label,
    negative_binomial,
    over,
)


def noise_for(ours, count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, *ours.noise_shape))


def assert_same(actual, expected):
    if np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-322)
    else:
        np.testing.assert_array_equal(actual, expected)


def test_the_table_has_every_public_distribution():
    tested = {type(ours).__name__ for ours in ALL}
    assert set(dist.__all__) - tested == {"Distribution", "Implicit"}


@over(CONTINUOUS)
def test_continuous_draws_are_scipys_quantiles(case):
    ours, theirs = case
    noise = np.linspace(-4, 4, 80)
    expected = np.where(
        noise > 0, theirs.isf(special.ndtr(-noise)), theirs.ppf(special.ndtr(noise))
    )
    np.testing.assert_allclose(ours.push(noise), expected, rtol=1e-7, atol=1e-300)


@over(DISCRETE)
def test_discrete_draws_are_scipys_quantiles(case):
    ours, theirs = case
    noise = np.concatenate([noise_for(ours, 2000), np.linspace(-4.4, 9, 200)])
    draws, tail = ours.push(noise).astype(int), special.ndtr(-np.abs(noise))
    lower = (theirs.cdf(draws - 1) < tail) & (tail <= theirs.cdf(draws))
    upper = (theirs.sf(draws) <= tail + 2e-16 * (draws == theirs.support()[1])) & (
        tail < theirs.sf(draws - 1)
    )
    assert np.where(noise > 0, upper, lower).all()


@pytest.mark.parametrize("family", ["poisson", "binomial", "logits", "negative binomial"])
def test_the_noise_of_a_count_is_uniform_within_its_step_of_the_cdf(family):
    rng = np.random.default_rng(2)
    mean, size, logits = *10 ** rng.uniform(-2, 6, (2, 5000)), rng.normal(0, 4, 5000)
    n, p = np.ceil(size), special.expit(logits)
    ours, theirs = {
        "poisson": (dist.Poisson(mean), stats.poisson(mean)),
        "binomial": (dist.Binomial(n, p), stats.binom(n, p)),
        "logits": (dist.Binomial(n, logits=logits), stats.binom(n, p)),
        "negative binomial": negative_binomial(mean, size),
    }[family]
    counts = ours.push(rng.uniform(-7, 7, 5000))
    noise = ours.abduct(counts, rng)
    np.testing.assert_array_equal(ours.push(noise), counts)
    below = special.ndtr(noise) - theirs.cdf(counts - 1)
    above = theirs.sf(counts - 1) - special.ndtr(-noise)
    shares = np.where(noise < 0, below, above) / theirs.pmf(counts)
    assert stats.kstest(shares, "uniform").pvalue > 0.001


def test_the_mass_of_a_poisson_is_right_for_small_and_large_counts_together():
    counts, rates = np.array([0, 1, 7, 200, 201, 3000])[:, None], np.array([0, 0.1, 200, 3000])
    expected = stats.poisson.logpmf(counts, rates)
    np.testing.assert_allclose(dist.Poisson(rates).log_prob(counts), expected, rtol=1e-11)


@pytest.mark.parametrize("family", ["poisson", "binomial", "negative binomial"])
def test_counts_are_exact_over_the_whole_range_of_parameters(family):
    rng = np.random.default_rng(1)
    size = 60_000
    noise, mean = rng.uniform(-6, 6, size), 10 ** rng.uniform(-6, 4, size)
    if family == "poisson":
        ours, theirs = dist.Poisson(mean), stats.poisson(mean)
    elif family == "binomial":
        n, p = np.round(10 ** rng.uniform(0, 4, size)), special.expit(rng.normal(0, 3, size))
        ours, theirs = dist.Binomial(n, p), stats.binom(n, p)
    else:
        ours, theirs = negative_binomial(mean, 10 ** rng.uniform(-1, 4, size))
    draws, goal = ours.push(noise), special.ndtr(noise)
    lower, upper = theirs.cdf(draws), theirs.sf(draws)
    assert (theirs.cdf(draws - 1) < goal + 1e-12).all()
    assert (lower > goal - 1e-12).all()
    # An approximation that is trusted too far shows first next to a step of the CDF.
    step = np.where(lower < upper, special.ndtri(lower), -special.ndtri(upper))
    clear = np.abs(step) < 20
    step = np.where(clear, step, 0)
    np.testing.assert_array_equal((ours.push(step - 1e-5) <= draws)[clear], True)
    np.testing.assert_array_equal((ours.push(step + 1e-5) > draws)[clear], True)
    for row in range(1500):
        one = ours.with_parameters({k: getattr(ours, k)[row].item() for k in ours.parameters})
        assert one.push(noise[row].item()) == draws[row]


@over(UNIVARIATE)
def test_density_is_scipys(case):
    ours, theirs = case
    values = np.concatenate([ours.push(noise_for(ours, 200)), [-50.5, -1, 0.5, 2.5, 7, 1001]])
    if isinstance(ours, dist.Gamma | dist.Beta):
        values = values[values > 1e-300]
    expected = theirs.logpmf(values) if case in DISCRETE else theirs.logpdf(values)
    np.testing.assert_allclose(ours.log_prob(values), expected, rtol=1e-7, atol=1e-7)
    assert (ours.log_prob(np.array([-np.inf, np.inf])) == -np.inf).all()


@over(UNIVARIATE)
def test_support_is_scipys(case):
    ours, theirs = case
    support = ours.support((2,))
    assert support.shape == (2,)
    assert limits(support) == pytest.approx(theirs.support())
    assert ours.push(np.zeros(2)).dtype == support.dtype


@over(ALL)
def test_abducted_noise_is_standard_normal(case):
    noise = case.abduct(case.push(noise_for(case, 4000)), np.random.default_rng(1))
    columns = noise.reshape(4000, -1).T
    assert min(stats.kstest(column, "norm").pvalue for column in columns) > 1e-3
    assert np.abs(np.corrcoef(columns) - np.eye(len(columns))).max() < 0.06


@over(ALL)
def test_abduction_then_push_returns_the_value(case):
    rng = np.random.default_rng(2)
    # Further out, an inverse overflows, and a share that underflows belongs to no component.
    limited = case in WRAPPED or isinstance(case, dist.InverseWishart | dist.Mixture)
    far = FAR[np.abs(FAR) <= 8] if limited else FAR
    far = rng.choice(far, (200, *case.noise_shape)) if case.noise_shape else far
    values = case.push(np.concatenate([noise_for(case, 300), far]))
    if values.dtype.kind == "f" and not case.event_shape:
        values = values[np.isfinite(values)]  # heavy tails overflow
    assert case.support(case.event_shape).contains(values).all()
    noise = case.abduct(values, rng)
    assert np.isfinite(noise).all()
    assert_same(case.push(noise), values)


@over([case for case in ALL if not case.event_shape and case not in WRAPPED + NOT_BY_QUANTILE])
def test_values_rise_with_the_noise(case):
    values = case.push(np.linspace(-45, 45, 901))
    assert (values[1:] >= values[:-1]).all()


@over(ALL)
def test_one_draw_agrees_with_a_batch(case):
    noise = noise_for(case, 60)
    if not case.noise_shape:
        noise = np.concatenate([noise, [0.0], FAR[::3] if case not in WRAPPED else []])
    singles = [case.push(row if row.ndim else row.item()) for row in noise]
    assert_same(singles, case.push(noise))
    if not case.noise_shape:
        assert {type(single) for single in singles} == {type(case.push(noise).item(0))}


@over([ours for ours, _ in UNIVARIATE] + VECTORS + NOT_BY_QUANTILE + WRAPPED[:3])
def test_an_invalid_row_is_found_and_leaves_the_others_alone(case):
    rng = np.random.default_rng(3)
    noise = noise_for(case, 5)
    assert case.valid()
    for name in case.parameters:
        good = np.asarray(getattr(case, name), float)
        rows = np.stack([good, *(np.full_like(good, bad) for bad in (np.nan, -1, np.inf)), good])
        with np.errstate(all="ignore"):
            batch = case.with_parameters({name: rows})
            valid, values = batch.valid(), batch.push(noise)
            density, abducted = batch.log_prob(values), batch.abduct(values, rng)
        assert batch.batch_shape == valid.shape == density.shape == (5,)
        assert abducted.shape == noise.shape
        assert valid[[0, 1, 4]].tolist() == [True, False, True]
        own = name.rpartition(".")[2]
        assert not valid[2] or own in ("mean", "loc", "mu", "low", "high", "logits")
        assert not valid[3] or own in ("high", "logits")
        assert_same(values[[0, 4]], case.push(noise[[0, 4]]))
        if not good.ndim:
            for row, expected in zip(rows.tolist(), valid, strict=True):
                one = case.with_parameters({name: row})
                with np.errstate(all="ignore"):
                    one.push(0.3 if not case.noise_shape else noise[0])
                    assert one.valid() == expected


@over(ALL)
def test_parameters_broadcast_against_leading_axes_of_the_noise(case):
    noise = noise_for(case, 24).reshape(2, 3, 4, *case.noise_shape)
    assert case.push(noise[:0]).shape == (0, 3, 4, *case.event_shape)
    for name in case.parameters:
        value = np.asarray(getattr(case, name))
        batch = case.with_parameters({name: np.broadcast_to(value, (3, 1, *value.shape))})
        values = batch.push(noise)
        assert_same(values, case.push(noise))
        assert batch.log_prob(values).shape == (2, 3, 4)
        assert batch.abduct(values, np.random.default_rng(0)).shape == noise.shape


@pytest.mark.parametrize(
    "ours",
    [
        dist.Normal(0, 0),
        dist.Uniform(1, 1),
        dist.TruncatedNormal(0, 1, low=2, high=1),
        dist.Flip(1.01),
        dist.Binomial(2.5, 0.5),
        dist.Poisson(1e19),
        dist.NegativeBinomial(mean=-1, dispersion=1),
        dist.Categorical([0, 0]),
        dist.Categorical([]),
        dist.Categorical(0.5),
        dist.Categorical([1, 1], ["a"]),
        dist.Categorical([1, 1], ["a", "a"]),
        dist.Categorical([1, 1], [["a"], ["b"]]),
        dist.Dirichlet([1]),
        dist.Geometric(0),
        dist.DiscreteUniform(0.5, 3),
        dist.DiscreteUniform(3, 2),
        dist.Categorical(logits=[-np.inf, -np.inf]),
        dist.Multinomial(3, [1.0]),
        dist.Wishart(1.9, COV),
        dist.Wishart(4, [1, 1]),
        dist.Mixture([1, 1, 1], dist.Normal([0, 1], 1)),
        dist.Mixture([1], [dist.Normal(), dist.Normal()]),
        dist.Mixture([1, 1], [dist.Normal(), dist.Poisson(1)]),
        dist.Mixture([1, 1], [dist.Normal(), dist.Dirichlet([1, 1])]),
        dist.ZeroInflated(dist.Dirichlet([1, 1]), 0.5),
        dist.Truncated(dist.Gamma(2, rate=1), high=0),
        dist.Truncated(dist.Poisson(2), 0.2, 0.8),
        dist.Truncated(dist.BetaBinomial(1e15, 1, 1), 1),
        dist.Ordered(dist.Normal([0, 1], 1), 3),
        dist.Ordered(dist.Normal(np.arange(11), 1)),
        dist.MultivariateNormal([0, 0], [[1, 0.5], [0.4, 1]]),
        dist.MultivariateNormal([0, 0], [[1, 2], [2, 1]]),
        dist.MultivariateNormal([0, 0], np.eye(3)),
        dist.MultivariateNormal([0, 0], [1, 1]),
    ],
    ids=label,
)
def test_invalid_parameters(ours):
    assert not ours.valid()


@pytest.mark.parametrize(
    ("ours", "value"),
    [
        (dist.Normal(0, 1), np.inf),
        (dist.Uniform(0, 0.8), 0.9),
        (dist.Gamma(2, rate=1), -1.0),
        (dist.Beta(2, 2), 1.1),
        (dist.TruncatedNormal(0, 1, low=0), -1e-9),
        (dist.Flip(0), True),
        (dist.Bernoulli(1), 0),
        (dist.Bernoulli(0.5), 2),
        (dist.Poisson(0), 1),
        (dist.Poisson(3), 2.5),
        (dist.Poisson(3), -1),
        (dist.Binomial(5, 0.5), 6),
        (dist.Binomial(5, 1), 4),
        (dist.Binomial(5, 0), 5),
        (dist.NegativeBinomial(mean=0, dispersion=1), 1),
        (dist.Categorical([1, 0, 1]), 1),
        (dist.Categorical([1, 0]), 1),
        (dist.Categorical([1, 1], "ab"), "c"),
        (dist.Dirichlet([1, 2]), [0.5, 0.6]),
        (dist.VonMises(0, 1), 3.2),
        (dist.LKJ(2), [[2, 0], [0, 1]]),
        (dist.Wishart(3, np.eye(2)), [[1, 2], [2, 1]]),
        (dist.Multinomial(3, [1, 1]), [1, 1]),
        (dist.Multinomial(3, [1, 0]), [2, 1]),
        (dist.BetaBinomial(3, 1, 1), 4),
        (dist.Ordered(dist.Normal(), 2), [1, 0]),
        (dist.Truncated(dist.Poisson(2), 1), 0),
        (dist.ZeroInflated(dist.LogNormal(), 0), 0),
        (dist.Mixture([1, 1], dist.Uniform([0, 2], [1, 3])), 1.5),
        (as_distribution(stats.geom(0.5)), 0),
    ],
    ids=label,
)
def test_an_impossible_value_has_no_noise_and_no_density(ours, value):
    assert np.isnan(ours.abduct(value, np.random.default_rng(0))).all()
    assert ours.log_prob(value) == -np.inf


@pytest.mark.parametrize(
    ("ours", "values"),
    [
        (dist.Poisson(1), np.arange(2000)),
        (dist.Poisson(2000), np.arange(0, 6000, 3)),
        (dist.Poisson(5e4), np.arange(99_900, 100_100)),
        (dist.Poisson(1e15), 10**15 + np.arange(-(10**10), 10**10, 10**8 + 1)),
        (dist.Binomial(1000, 1e-4), np.arange(1001)),
        (dist.Binomial(3000, 0.5), np.arange(3001)),
        (dist.NegativeBinomial(mean=1e-6, dispersion=7), np.arange(800)),
        (dist.NegativeBinomial(mean=300, dispersion=0.3), np.arange(0, 10**6, 997)),
        (dist.Gamma(2, rate=1), np.geomspace(1e-300, 1e6, 100)),
        (dist.Beta(50, 60), special.expit(np.linspace(-300, 36, 100))),
        (dist.StudentT(30), np.geomspace(1e-3, 1e200, 100)),
        (dist.Weibull(200, 1), np.geomspace(1e-5, 1.2, 100)),
        (dist.TruncatedNormal(2, 1, low=0), np.geomspace(1e-200, 500, 100)),
    ],
    ids=lambda part: "" if isinstance(part, np.ndarray) else label(part),
)
def test_values_that_are_all_but_impossible_are_abducted(ours, values):
    assert_same(ours.push(ours.abduct(values, np.random.default_rng(0))), values)


@over([CONTINUOUS[i] for i in (2, 8, 11, 12, 13, 14, 16, 18, 21, 22)])
def test_both_far_tails_are_exact(case):
    ours, theirs = case
    size = np.array([6.0, 8, 12, 20])
    np.testing.assert_allclose(theirs.cdf(ours.push(-size)), special.ndtr(-size), rtol=1e-8)
    np.testing.assert_allclose(theirs.sf(ours.push(size)), special.ndtr(-size), rtol=1e-8)


def test_far_tails_of_a_large_rate_match_sums_of_masses():
    counts = np.arange(10**8 - 5 * 10**5, 10**8 - 4 * 10**4)
    log_cdf = np.logaddexp.accumulate(stats.poisson.logpmf(counts, 1e8))
    noise = np.array([-40.0, -25, -12, -8, -5])
    expected = counts[np.searchsorted(log_cdf, special.log_ndtr(noise))]
    draws = dist.Poisson(1e8).push(noise)
    np.testing.assert_array_equal(draws[1:], expected[1:])
    assert abs(draws[0] - expected[0]) < 20  # scores past 30 are good to about 0.001


def test_masses_of_huge_counts_do_not_cancel():
    for ours, variance in ((dist.Poisson(1e15), 1e15), (dist.Binomial(2e15, 0.5), 5e14)):
        counts = 1e15 + np.array([-9e7, 0, 3e7])
        expected = stats.norm.logpdf(counts, 1e15, math.sqrt(variance))
        np.testing.assert_allclose(ours.log_prob(counts), expected, atol=1e-6)


def test_multivariate_normal_is_scipys():
    ours, theirs = VECTORS[0], stats.multivariate_normal([1, 2, 3], COV)
    draws = ours.push(noise_for(ours, 50_000))
    np.testing.assert_allclose(draws.mean(0), theirs.mean, atol=0.03)
    np.testing.assert_allclose(np.cov(draws.T), COV, atol=0.04)
    np.testing.assert_allclose(ours.log_prob(draws[:50]), theirs.logpdf(draws[:50]))
    scales = np.linspace(0.5, 3, 200)
    batch = dist.MultivariateNormal(np.zeros(3), scales[:, None, None] * COV)
    expected = [stats.multivariate_normal(cov=s * COV).logpdf(draws[0]) for s in scales]
    np.testing.assert_allclose(batch.log_prob(draws[0]), expected)


def test_dirichlet_is_scipys():
    ours, theirs = VECTORS[1], stats.dirichlet([0.5, 2, 7])
    draws = ours.push(noise_for(ours, 5000))
    for column, a in zip(draws.T, theirs.alpha, strict=True):
        assert stats.kstest(column, stats.beta(a, 9.5 - a).cdf).pvalue > 1e-3
    np.testing.assert_allclose(ours.log_prob(draws[:50]), theirs.logpdf(draws[:50].T))
    assert ours.support((4, 3)).shape == (4, 3)
    corners = VECTORS[2].push(noise_for(ours, 5000))
    np.testing.assert_allclose(corners.mean(0), [0.25, 0.5, 0.25], atol=0.025)


def test_matrices_have_the_laws_of_their_references():
    def assert_same_law(ours, theirs):
        for row, column in zip(*np.tril_indices(ours.shape[-1]), strict=True):
            pair = ours[:, row, column], theirs[:, row, column]
            assert stats.ks_2samp(*pair, method="asymp").pvalue > 1e-3

    for ours, family in (dist.Wishart, stats.wishart), (dist.InverseWishart, stats.invwishart):
        draws = ours(4.5, COV).push(noise_for(ours(4.5, COV), 3000))
        assert_same_law(draws, family(4.5, COV).rvs(3000, random_state=1))
    # The correlations of a standard Wishart matrix are LKJ, with df = 2 * concentration + size - 1.
    theirs = stats.wishart(2 * 1.5 + 3, np.eye(4)).rvs(3000, random_state=1)
    sd = np.sqrt(np.diagonal(theirs, 0, 1, 2))
    theirs, ours = theirs / (sd[:, None] * sd[..., None]), dist.LKJ(4, 1.5)
    draws = ours.push(noise_for(ours, 3000))
    assert_same_law(draws.round(9), theirs.round(9))
    assert stats.ks_2samp(np.linalg.det(draws), np.linalg.det(theirs)).pvalue > 1e-3


def test_a_correlation_that_rounds_to_one_leaves_its_matrix_usable():
    ours = dist.LKJ(3, 1e-3)
    assert dist.MultivariateNormal(np.zeros(3), ours.push(noise_for(ours, 500))).valid().all()


@over([VECTORS[7], VECTORS[11], dist.Ordered(dist.Binomial(3, 0.4), 3)])
def test_vectors_of_counts_occur_as_often_as_their_masses_say(case):
    values, counts = np.unique(case.push(noise_for(case, 20_000)), return_counts=True, axis=0)
    expected = 20_000 * np.exp(case.log_prob(values))
    assert expected.sum() == pytest.approx(20_000, 0.01)
    assert (np.abs(counts - expected) < 5 * np.sqrt(expected) + 2).all()
