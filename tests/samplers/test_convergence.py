import numpy as np
import pytest
from scipy import signal, stats

from foerster_async.samplers.convergence import bridge, mixing


def autoregressive(memory, steps=2000, size=3):
    noise = np.random.default_rng(0).standard_normal((steps + 200, 16, size))
    return signal.lfilter([1], [1, -memory], noise, axis=0)[200:]


@pytest.mark.parametrize("memory", [0, 0.5, 0.9])
@pytest.mark.parametrize("size", [3, 300])
def test_the_effective_size_is_that_of_an_autoregression(memory, size):
    ess, r_hat = mixing(autoregressive(memory, size=size))
    assert ess == pytest.approx(32_000 * (1 - memory) / (1 + memory), rel=0.35)
    assert r_hat < 1.05


def test_chains_that_differ_in_place_or_in_spread_have_not_mixed():
    shifted, wider, stuck = (autoregressive(0, 200) for _ in range(3))
    shifted[:, 0, 1] += 3
    wider[:, :8, 2] *= 5
    stuck[:, :, 0] = np.arange(16)
    assert min(mixing(draws).r_hat for draws in (shifted, wider, stuck)) > 1.1


def test_a_bridge_gives_the_mass_or_else_nothing():
    random = np.random.default_rng(0)

    def across(shift):
        places = random.normal(shift, 1, 4000), random.normal(0, 1, 4000)
        own, other = (5 + stats.norm(shift).logpdf(x) - stats.norm.logpdf(x) for x in places)
        return bridge(own.reshape(-1, 16), other)

    assert abs((near := across(1)).log - 5) < 4 * near.error < 0.1
    assert across(12) is None
