"""Each support, and the transform that takes it to a network's slots and back."""

import math

import numpy as np
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import support as s
from foerster_async.data.transforms import transform_for
from foerster_async.model.supports import STORED
from foerster_async.runtime.frozen import fields_of

SMOOTH = [
    s.Real(2),
    s.Positive(),
    s.Interval([0, -np.inf, 1], [1, 2, np.inf]),
    s.Simplex(3, 2),
    s.Ordered(s.Real(), 3, 2),
    s.Ordered(s.Interval(0, 2), 3),
    s.Ordered(s.Interval(-np.inf, 2), 2),
    s.Correlation(2),
    s.Correlation(4, 2),
    s.Covariance(1),
    s.Covariance(3, 2),
]
DEQUANTISED = [
    s.Count(2, high=3),
    s.Integers(-2, [1, 4]),
    s.Composition(3, [2, 5]),
    s.Ordered(s.Integers(1, 3), 3),
    s.Circular(2),
    s.ZeroOr(s.Positive(2)),
    s.ZeroOr(s.Circular()),
]
OTHERS = [s.Finite("ab", 2), s.Embedding(3), s.Sequence(s.Simplex(3), most=4, shape=2)]
NAN = math.nan


def over(cases):
    return pytest.mark.parametrize("support", cases, ids=lambda case: repr(case)[:60])


def slots_for(transform, count, spread=1.0):
    return np.random.default_rng(0).normal(0, spread, (count, *transform.shape))


def test_every_support_is_tested_and_can_be_stored():
    tested = {type(support).__name__ for support in SMOOTH + DEQUANTISED + OTHERS}
    assert tested == STORED.keys() == set(s.__all__) - {"Support", "Encoder"}


@over(SMOOTH + DEQUANTISED + OTHERS)
def test_a_support_is_made_again_from_its_fields(support):
    assert STORED[type(support).__name__][1](**fields_of(support)) == support


@over(SMOOTH + DEQUANTISED + OTHERS)
@pytest.mark.parametrize("spread", [1.0, 30.0])
def test_any_slots_give_a_valid_value(support, spread):
    transform = transform_for(support)
    values = transform.inverse(slots_for(transform, 300, spread))
    assert values.shape == (300, *support.shape) and values.dtype == support.dtype
    assert support.contains(values).all()
    assert transform.mask(np.ones(values.shape, bool)).shape == (300, *transform.shape)
    slots = transform.slots_of(np.arange(math.prod(support.shape)))
    assert slots.tolist() == list(range(math.prod(transform.shape)))


@over(SMOOTH + DEQUANTISED)
def test_observed_and_drawn_slots_give_the_value_back(support):
    transform = transform_for(support)
    values = transform.inverse(slots_for(transform, 300))
    uniform = np.random.default_rng(1).random((300, *transform.shape))
    for slots in transform.forward(values), transform.dequantise(values, uniform)[0]:
        np.testing.assert_allclose(transform.inverse(np.nan_to_num(slots)), values, 1e-7, 1e-12)


@over(SMOOTH)
def test_the_slope_is_that_of_the_free_elements(support):
    transform = transform_for(support)
    free = np.ones(support.shape, bool)
    if isinstance(support, s.Simplex):
        free[..., -1] = False
    elif support.event_axes == 2:
        free = np.tril(free, -isinstance(support, s.Correlation))
    point, size = slots_for(transform, 1), math.prod(transform.shape)
    steps = 1e-6 * np.eye(size).reshape(size, *transform.shape)
    slopes = (transform.inverse(point + steps) - transform.inverse(point - steps))[:, free] / 2e-6
    expected = -np.linalg.slogdet(slopes)[1]
    assert transform.log_slope(point).sum() == pytest.approx(expected, abs=1e-6)


def density_of(support, values, law):
    """Of the values that `inverse` gives when each slot has this law."""
    transform, points = transform_for(support), 4096
    uniform = stats.qmc.Sobol(math.prod(transform.shape), seed=0).random(points)
    found = []
    for value in values:
        repeated = np.broadcast_to(value, (points, *support.shape))
        slots, weights = transform.dequantise(repeated, uniform.reshape(-1, *transform.shape), True)
        terms = np.nan_to_num(law.logpdf(slots)) + weights
        found.append(np.exp(terms.reshape(points, -1).sum(1)).mean())
    return np.array(found)


@over([s.Integers(-1, 2), s.Composition(2, 3), s.Ordered(s.Count(high=50), 2)])
def test_the_weights_of_a_count_give_its_mass(support):
    transform, law = transform_for(support), stats.norm(0.6, 0.5)
    drawn = transform.inverse(law.rvs((100_000, *transform.shape), random_state=0))
    values, counts = np.unique(drawn, return_counts=True, axis=0)
    np.testing.assert_allclose(density_of(support, values, law), counts / len(drawn), atol=0.006)


def test_the_weights_of_zero_give_its_mass_and_those_of_a_size_its_density():
    law = stats.norm(0.6, 0.5)
    zero, size = density_of(s.ZeroOr(s.Positive()), [0.0, 2.0], law)
    assert zero == pytest.approx(law.cdf(np.arcsinh(0.5)), 0.01)
    assert size == pytest.approx((1 - zero) * stats.lognorm.pdf(2, 0.5, 0, math.exp(0.6)), 0.01)


def test_the_weights_of_an_angle_give_its_density():
    class Ring:
        """A von Mises angle at a log-normal radius."""

        def logpdf(self, slots):
            point = slots[:, 0] + 1j * slots[:, 1]
            polar = stats.vonmises.logpdf(np.angle(point), 2, 3) - np.log(abs(point))
            return (polar + stats.lognorm.logpdf(abs(point), 0.17))[:, None] * [1, 0]

    angles = np.array([-math.pi, -1, 0.5, math.pi])
    expected = stats.vonmises.pdf(angles, 2, 3)
    np.testing.assert_allclose(density_of(s.Circular(), angles, Ring()), expected, 1e-3)


def test_angles_across_the_cut_are_unwrapped_about_their_mean():
    angles = np.array([[3.0, 0.1], [-3.0, -0.1], [3.1, 0.3]])
    np.testing.assert_allclose(s.Circular.unwrapped(angles)[1], [math.tau - 3, -0.1])
    assert s.Circular().contains(np.array([3.1416, np.float32(-math.pi)])).all()


@pytest.mark.parametrize(
    ("support", "value"),
    [
        (s.Circular(), 4.0),
        (s.Integers(2, 5), 1),
        (s.ZeroOr(s.Interval(1, 2)), 0.5),
        (s.Composition(2, 5), [2, 2]),
        (s.Ordered(s.Real(), 3), [0, 2, 1]),
        (s.Covariance(2), [[1, 2], [2, 1]]),
        (s.Covariance(2), [[1, 0.5], [0.4, 1]]),
        (s.Covariance(2), [[1, 0], [0, np.inf]]),
        (s.Correlation(2), [[2, 0], [0, 1]]),
        (s.Sequence(s.Positive(), most=3), [1, -1, NAN]),
        (s.Sequence(s.Positive(), most=3), [1, NAN, 2]),
        (s.Sequence(s.Real(2), most=2), [[1, NAN], [NAN, NAN]]),
    ],
    ids=str,
)
def test_a_value_outside_a_support(support, value):
    assert not support.contains(np.array(value)).all()


@pytest.mark.parametrize(
    ("element", "items"),
    [(s.Positive(), [0.5, 2]), (s.Count(), []), (s.Real(2), []), (s.Circular(2), [[1, 2]] * 3)],
)
def test_a_list_is_padded_and_the_padding_stays_in_its_slots(element, items):
    support = s.Sequence(element, most=3)
    padded, transform = support.padded(items, "events"), transform_for(support)
    assert padded.shape == support.shape and support.contains(padded).all()
    assert support.unpadded(padded).tolist() == items
    np.testing.assert_array_equal(support.padded(padded, "events"), padded)
    slots = transform.forward(padded[None])[0]
    by_item = slots[:-1].reshape(3, -1)
    assert np.isfinite(by_item[: len(items)]).all() and np.isnan(by_item[len(items) :]).all()
    assert slots[-1] == pytest.approx(math.log1p(len(items)))
    np.testing.assert_allclose(transform.inverse(slots), padded)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: s.Sequence(s.Real(), most=2).padded([1, 2, 3], "t"), "'t' has 3 items.*most=2"),
        (lambda: s.Sequence(s.Real(), most=2).padded(1.5, "t"), "'t'.*list of numbers, got 1.5"),
        (lambda: s.Sequence(s.Real(2), most=2).padded([1, 2], "t"), r"arrays of shape \(2,\)"),
        (lambda: s.Sequence(s.Real, most=2), r"Positive\(\)"),
        (lambda: s.Sequence(s.Finite("ab"), most=2), "a number or an array"),
        (lambda: s.Ordered(s.Interval(0, [1, 2]), 2), "the same bounds"),
        (lambda: s.ZeroOr(s.Count()), "continuous"),
        (lambda: s.Integers(0.2, 0.8), "no whole number"),
        (lambda: s.Composition(3, 2.5), "must be a count"),
    ],
)
def test_a_wrong_call_is_told_the_cause(make, words):
    with pytest.raises(fa.FoersterError, match=words):
        make()
