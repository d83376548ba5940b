"""Each estimator, against the distribution that made its rows."""

import numpy as np
import pytest
from scipy import stats

from foerster_async.estimators import sampling
from foerster_async.estimators.autoregressive import Autoregressive, Rows, _initial, _Mixture
from foerster_async.estimators.descent import Soap
from foerster_async.estimators.emulator import Emulator, choose_transform, whole_numbers
from foerster_async.estimators.likelihood import (
    Effort,
    Likelihood,
    _chosen_exponents,
    _emulator_suffices,
)
from foerster_async.estimators.prior import PriorMap, Tables
from foerster_async.estimators.regression import Regression
from foerster_async.estimators.scaling import IDENTITY, LOG, ROOT, PowerTransform
from foerster_async.estimators.smoothing import smooth
from foerster_async.estimators.success import Success


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_regression_is_curved_only_where_the_rows_are(rng):
    def truth(x):
        return np.column_stack([x @ [1, 2], np.sin(x[:, 0]) * x[:, 1]])

    inputs, fresh = rng.normal(size=(400, 2)), rng.uniform(-1.5, 1.5, (200, 2))
    outputs = truth(inputs) + 0.1 * rng.normal(size=(400, 2))
    regression = Regression.fit(inputs, outputs, np.ones(400))
    assert ((regression.predict(fresh)[0] - truth(fresh)).std(0) < [0.02, 0.04]).all()
    errors, variances = regression.left_out(inputs, outputs, np.ones(400))
    np.testing.assert_allclose((errors / np.sqrt(1 + variances)).std(0), 0.1, rtol=0.1)


def test_transforms_are_found_from_the_data(rng):
    inputs = rng.normal(size=(500, 1))
    x = inputs[:, 0]
    data = np.column_stack(
        [rng.lognormal(x, 0.2), rng.poisson((8 + 2 * x) ** 2), rng.normal(20 + 4 * x, 0.5)]
    )
    transform = choose_transform(inputs, data, np.ones(500), whole_numbers(data))
    assert transform.powers.tolist() == [LOG, ROOT, IDENTITY]
    np.testing.assert_allclose(transform.inverse(transform(data * 50)), data * 50, 1e-6, 1e-6)


def test_data_over_many_orders_of_magnitude_are_resolved_near_the_observation(rng):
    data = 10 + rng.normal(size=(500, 1)) * 10.0 ** rng.uniform(-2, 12, (500, 1))
    transform = PowerTransform.fit(data, np.ones(500), np.array([IDENTITY]))
    values = transform.resolving(np.array([10.0]), data, np.ones(500))(np.array([[10.0], [11.0]]))
    assert 0.3 < values[1, 0] - values[0, 0] < 5


def test_the_emulator_learns_the_scale_and_correlation_of_noise(rng):
    inputs, root = rng.normal(size=(2000, 1)), np.linalg.cholesky([[1, 0.8], [0.8, 1]])
    values = inputs + np.exp(inputs / 2) * (rng.normal(size=(2000, 2)) @ root.T)
    emulator, _ = Emulator.fit(inputs, values, np.ones(2000), np.zeros(2))
    drawn = emulator.draw(np.ones((20_000, 1)), rng)
    np.testing.assert_allclose(np.cov(drawn.T), np.e * root @ root.T, rtol=0.15)


def test_many_columns_do_not_add_up_to_a_false_dependence(rng):
    inputs, slopes = rng.normal(size=(1000, 2)), rng.normal(0, 0.2, 200)
    values = inputs[:, :1] * slopes + rng.normal(size=(1000, 200))
    emulator, _ = Emulator.fit(inputs, values, np.ones(1000), np.zeros(200))
    means = emulator.predict(np.array([[0.0, 0], [1, 0], [0, 1]]))[0]
    assert (means[1] - means[0]) @ slopes / (slopes @ slopes) == pytest.approx(1, abs=0.06)
    assert ((means[2] - means[0]) ** 2).sum() < 0.03  # separate regressions would give 0.2


def test_a_faint_slope_between_correlated_columns_is_kept(rng):
    inputs, slopes = rng.normal(size=(1000, 1)), rng.normal(0, 0.01, 20)
    noise = rng.normal(size=(1000, 1)) + 0.01 * rng.normal(size=(1000, 20))
    emulator, _ = Emulator.fit(inputs, inputs * slopes + noise, np.ones(1000), np.zeros(20))
    found = np.diff(emulator.predict(np.array([[0.0], [1]]))[0], axis=0)[0]
    assert (found - slopes).std() < 0.001


@pytest.mark.parametrize(("freedom", "suffices"), [(1000, True), (2, False)])
def test_with_many_rows_networks_are_kept_only_where_they_gain(freedom, suffices, rng):
    theta = rng.normal(size=(2500, 1))
    data = theta + rng.standard_t(freedom, (2500, 2))
    fit = Likelihood.fit(theta, data, np.ones(2500), np.zeros(2), Effort(300, 2), rng, lambda: None)
    assert all(member.tried[1:].any() != suffices for member in fit.members)


def test_the_gradient_is_that_of_the_log_density(rng):
    weights = [w + 0.1 * rng.normal(size=w.shape) for w in _initial(3, rng)]
    features, values, least_sd = rng.normal(size=(3, 9)), rng.normal(size=9), np.full(9, 0.3)
    direction = [rng.normal(size=w.shape) for w in weights]

    def loss(step):
        moved = tuple(w + step * d for w, d in zip(weights, direction, strict=True))
        outputs = Autoregressive(moved, least_sd)._forward(features)[0]
        return -_Mixture.at(outputs, values, least_sd).log_density.mean()

    gradient = Autoregressive(tuple(weights), least_sd)._gradient(features, values, least_sd)
    slope = gradient @ np.concatenate([d.ravel() for d in direction])
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-5)


@pytest.mark.parametrize(("count", "most_lost"), [(150, 0.5), (6000, 0.15)])
def test_the_network_learns_a_series_from_few_rows_or_many(count, most_lost, rng):
    inputs, values = rng.uniform(-1, 1, (count + 150, 1)), rng.normal(size=(count + 150, 40))
    noise = values.copy()
    for day in range(1, 40):
        values[:, day] += 0.7 * inputs[:, 0] * values[:, day - 1]
    rows, held_out = (
        Rows(inputs[p], values[p], np.ones(len(inputs))[p])
        for p in (slice(count), slice(count, None))
    )
    network = Autoregressive.fit(rows, held_out, np.zeros(40), 600, rng, lambda: None)
    lost = stats.norm.logpdf(noise[count:]).sum(1) - network.log_prob(*held_out[:2])
    assert 0 < lost.mean() < most_lost  # ignoring the dependence would lose 4


def test_soap_solves_a_regression_on_nearly_collinear_inputs(rng):
    axes, truth = np.linalg.qr(rng.normal(size=(6, 6)))[0], rng.uniform(-0.5, 0.5, (2, 6))
    mixing, weights, rule = axes * np.logspace(0, -2, 6), np.zeros((2, 6)), Soap([(2, 6)])
    for step in range(1, 801):
        inputs = mixing @ rng.normal(size=(6, 64))
        gradient = (weights - truth) @ inputs @ inputs.T / 64
        weights -= rule.update(gradient.ravel(), step, rule.rate).reshape(2, 6)
    np.testing.assert_allclose(weights, truth, atol=0.02)


def test_an_estimator_that_is_too_sure_is_tempered(rng):
    own, others = rng.normal(size=(2, 1000, 16)), np.arange(16) > 0
    data = own[0, :, :1] + rng.normal(size=(1000, 1))
    logs = -((data - np.where(others, own[1], own[0, :, :1])) ** 2) / 2
    terms = np.stack([4 * logs, rng.normal(size=logs.shape), 0 * logs], 2)
    exponents = _chosen_exponents(terms, np.array([True, True, False]))
    np.testing.assert_allclose(exponents, [0.25, 0, 0], atol=0.04)


def test_held_out_rows_choose_a_network_for_noise_with_two_modes(rng):
    theta = rng.normal(size=(500, 1))
    data = theta + rng.choice([-1, 1], (500, 1)) + 0.2 * rng.normal(size=(500, 1))
    fit = Likelihood.fit(theta, data, np.ones(500), np.zeros(1), Effort(600), rng, lambda: None)
    left, middle, right = fit.log_prob(np.array([[-1.0], [0], [1]]), np.zeros(1), lambda: None)
    assert fit.exponents[1:].sum() > 0.7
    assert min(left, right) > middle + 2


def test_failures_are_located_only_if_they_depend_on_the_parameters(rng):
    points, weights = rng.normal(size=(600, 2)), np.ones(600)
    probes = np.array([[0.0, 0], [1.8, 0], [0, -1.8]])
    ring = Success.fit(points, (points**2).sum(1) < 2, weights)
    np.testing.assert_allclose(np.exp(ring.log_prob(probes)), [1, 0, 0], atol=0.05)
    random = Success.fit(points, rng.random(600) < 0.8, weights)
    np.testing.assert_allclose(np.exp(random.log_prob(probes)), 0.8, atol=0.06)


def test_the_copy_of_a_hierarchical_prior_matches_it(rng):
    def push(z):
        scale = stats.halfcauchy.ppf(stats.norm.cdf(z[:, 1]))
        mean = 5 * z[:, 0]
        skewed = np.log(stats.gamma.ppf(stats.norm.cdf(z[:, 3]), 3 + np.tanh(z[:, 0])))
        return np.column_stack([mean, np.log(scale), mean + scale * z[:, 2], skewed])

    tables, fresh = Tables.of(push, 4, rng), rng.uniform(-2, 2, (100, 4))
    copy = PriorMap.fit(tables, push, rng.normal(size=(500, 4)))
    assert [each.parents.tolist() for each in copy.conditionals] == [[0], [0, 1]]
    np.testing.assert_allclose(copy(fresh), push(fresh), atol=0.02)
    assert copy.error(push, fresh) < 0.01 < copy.error(lambda z: push(z) + np.eye(4)[2], fresh)


def test_sampling_and_smoothing_keep_two_narrow_modes(rng):
    def log_density(points):
        near, far = (stats.norm.logpdf(points, mean, 0.05).sum(1) for mean in (1, -1))
        return np.logaddexp(near + np.log(0.75), far + np.log(0.25))

    proposal = sampling.adapt(log_density, sampling.standard_normal(2), rng)
    points = sampling.draw(log_density, proposal, 4000, rng)
    assert np.mean(points[:, 0] > 0) == pytest.approx(0.75, abs=0.03)
    assert np.abs(smooth(points).log_prob(points) - log_density(points)).mean() < 0.1


@pytest.mark.parametrize(("count", "slope"), [(1, 0.5), (200, 0.06)])
def test_constant_columns_do_not_flatten_a_slope(count, slope, rng):
    inputs = rng.normal(size=(300, 1))
    noisy = slope * inputs + rng.normal(size=(300, count))
    values = np.column_stack([noisy, np.zeros((300, 200))])
    emulator, _ = Emulator.fit(inputs, values, np.ones(300), np.full(count + 200, 0.4))
    found = np.diff(emulator.predict(np.array([[0.0], [1]]))[0], axis=0)[0]
    expected = stats.linregress(inputs[:, 0], noisy.mean(1)).slope
    assert found[:count].mean() == pytest.approx(expected, rel=0.06)
    assert found[count:] == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("telling", [False, True])
def test_a_small_gain_among_many_columns_counts_if_it_tells_parameters_apart(telling, rng):
    terms = np.repeat(rng.normal(size=(400, 16, 1)), 3, 2)
    terms[:, : 1 if telling else 16, 1] += 0.5
    assert _emulator_suffices(terms, np.ones(3, bool), 200) != telling
