import numpy as np
import pytest
from scipy import special, stats

from foerster_async.samplers import smc
from foerster_async.samplers.target import Target

PAIRS, PRIOR_SD, ESTIMATE, ERROR = 3, 6.0, 2.6, 1.0


class Selection(Target):
    """Each effect counts only where its flag is positive, and is then far narrower."""

    size = 2 * PAIRS

    def log_density(self, points):
        flags, effects = points[:, :PAIRS], points[:, PAIRS:]
        misfit = (ESTIMATE - (flags > 0) * PRIOR_SD * effects) / ERROR
        return -((points**2).sum(1) + (misfit**2).sum(1)) / 2

    def dispersed(self, count, rng):
        return rng.standard_normal((count, self.size))


def test_chains_go_on_until_narrow_regions_have_their_share():
    rng, target = np.random.default_rng(0), Selection()
    on, off = stats.norm.logpdf(ESTIMATE, 0, [np.hypot(PRIOR_SD, ERROR), ERROR])
    points = target.dispersed(1000, rng)
    kernel = smc.Mixture.single(points, np.ones(1000))
    points[:, :PAIRS] = -np.abs(points[:, :PAIRS])
    points[:100, :PAIRS] *= -1
    points[:100, PAIRS:] = ESTIMATE / PRIOR_SD
    particles = smc._Particles(target, kernel, points, 1.0)
    *earlier, last = smc._run_as_chains(particles, kernel, smc.Evidence(0.0, 1.0), 1000, rng)
    assert all(sample.doubt == smc.UNMIXED for sample in earlier)
    assert last.doubt is None
    assert last.ess > 900
    assert (last.points[:, :PAIRS] > 0).mean() == pytest.approx(special.expit(on - off), abs=0.03)


def test_runs_are_pooled_by_their_evidence_whatever_their_sizes():
    runs = [
        smc._Particles(Selection(), None, np.full((size, 2 * PAIRS), place), 1.0, np.log(mass))
        for place, size, mass in [(0.0, 1000, 3), (1.0, 4000, 1)]
    ]
    assert smc._pooled(runs, 1000, np.random.default_rng(0)).mean() == pytest.approx(0.25, abs=0.01)
