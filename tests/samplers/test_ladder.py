"""The samplers on bare log densities, with no simulator behind them."""

import math

import numpy as np
import pytest
from scipy import special, stats

from foerster_async.samplers import ladder, modes
from foerster_async.samplers.ladder import samples
from foerster_async.samplers.target import Target


class Plain(Target):
    def __init__(self, size, log_density):
        self.size, self.function = size, log_density

    def log_density(self, points):
        return self.function(points)

    def dispersed(self, count, rng):
        return rng.normal(0, 10, (count, self.size))


def accepted(target, seed, draws=2000):
    return next(s for s in samples(target, draws, np.random.default_rng(seed)) if s.doubt is None)


@pytest.mark.parametrize("seed", range(6))
def test_any_normal_distribution_whatever_its_units(seed):
    random = np.random.default_rng(seed)
    size = int(random.integers(1, 12))
    factor = 10 ** random.uniform(-3, 2, (size, 1)) * random.normal(size=(size, size))
    mean, whitening = random.normal(0, 30, size), np.linalg.inv(factor)
    found = accepted(Plain(size, lambda x: -(((x - mean) @ whitening.T) ** 2).sum(1) / 2), seed)
    white = (found.points - mean) @ whitening.T
    assert np.abs(white.mean(0)).max() < 0.1
    assert np.abs(white.T @ white / len(white) - np.eye(size)).max() < 0.15
    mass = np.linalg.slogdet(factor)[1] + size * math.log(2 * math.pi) / 2
    assert found.evidence.log == pytest.approx(mass, abs=0.05)


@pytest.mark.parametrize("seed", range(6))
def test_separate_modes_get_their_shares(seed):
    random = np.random.default_rng(seed)
    centres = np.array([[-8, 0], [8, 5], [3, -9]]) + random.normal(size=(3, 2))
    shares, sd = random.dirichlet([3, 3, 3]), 10 ** random.uniform(-2, -0.5)

    def log_density(points):
        each = stats.norm(centres, sd).logpdf(points[:, None]).sum(2)
        return special.logsumexp(each + np.log(shares), 1)

    points = accepted(Plain(2, log_density), seed).points
    nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(1)
    assert np.bincount(nearest, minlength=3) / 2000 == pytest.approx(shares, abs=0.04)


def test_a_density_that_is_nowhere_gives_no_sample():
    nowhere = Plain(2, lambda points: np.full(len(points), -np.inf))
    assert list(samples(nowhere, 100, np.random.default_rng(0))) == []
    assert ladder.why_no_sample(nowhere, np.random.default_rng(0)) == ladder.IMPOSSIBLE


def test_a_possible_target_without_a_sample_is_not_called_impossible():
    class Needle(Plain):
        def guesses(self, count, rng):
            return rng.uniform(50, 50.001, (count, self.size))

    needle = Needle(2, lambda x: np.where((np.abs(x - 50) < 0.002).all(1), 0, -np.inf))
    large = Plain(1025, lambda x: -(x**2).sum(1))
    rng = np.random.default_rng(0)
    assert list(samples(large, 100, rng)) == []
    assert ladder.why_no_sample(large, rng) == ladder.TOO_LARGE
    assert ladder.why_no_sample(needle, rng) == ladder.DIED_OUT


def test_a_climb_ends_with_the_density_of_its_last_place():
    target, start = Plain(2, lambda x: -(x**2).sum(1) / 2), np.full((1, 2), 0.2)
    climbs = modes.Climbs.at(start, target.log_density(start), np.full(2, 4.0), 1)
    end = modes._climb(target, climbs, [])
    assert end.log_densities == pytest.approx(target.log_density(end.places), abs=1e-6)


def test_guesses_at_one_mode_do_not_complete_the_search():
    """About 3% of the prior is possible, in two equal parts."""

    class OneSided(Plain):
        def guesses(self, count, rng):
            return rng.normal(10, 0.05, (count, 1))

    def log_density(points):
        offsets = np.abs(points[:, 0]) - 10
        return np.where(np.abs(offsets) < 0.5, -((offsets / 0.1) ** 2) / 2, -np.inf)

    searches = [
        modes.find_modes(OneSided(1, log_density), np.random.default_rng(s)) for s in range(20)
    ]
    assert {len(found.laplace.shares) for found in searches if found.complete} == {2}
