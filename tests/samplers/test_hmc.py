import itertools

import jax.numpy as jnp
import numpy as np

from foerster_async.samplers.hmc import hmc
from foerster_async.samplers.target import Target, Traceable, Traced


def test_chains_leave_a_negligible_mode_of_one_group():
    class Grouped(Target):
        """Each coordinate is standard normal, but has a second mode, of no mass, at 20."""

        size, has_gradient = 40, True
        density = Traceable(
            lambda _, x: jnp.logaddexp(-(x**2) / 2, -25 - (x - 20) ** 2 / 2).sum(0), 16
        )

        def log_density(self, points):
            return np.logaddexp(-(points**2) / 2, -25 - (points - 20) ** 2 / 2).sum(1)

        def dispersed(self, count, rng):
            return rng.normal(size=(count, self.size)) + 20 * (
                rng.random((count, self.size)) < 0.05
            )

        def traced(self):
            return Traced(self.density, None, self.size)

    samples = itertools.islice(hmc(Grouped(), None, 400, np.random.default_rng(0)), 20)
    assert np.abs(next(s for s in samples if s.doubt is None).points).max() < 6
