import numpy as np
from scipy import special

from foerster_async.samplers.evidence import estimates
from tests.samplers.test_ladder import Plain, accepted


def test_the_stated_errors_are_the_real_ones():
    skewed = Plain(2, lambda logs: ([2, 5] * logs - np.exp(np.minimum(logs, 50))).sum(1))
    truth, scores = special.gammaln([2, 5]).sum(), []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        sample = accepted(skewed, rng, 1000)
        *_, precise = estimates(sample, 0.003, rng)
        assert precise.error <= 0.003
        scores.append([(each.log - truth) / each.error for each in (sample.evidence, precise)])
    in_passing, when_asked = np.sqrt(np.square(scores).mean(0))
    assert in_passing < 1.3  # its formula ignores that the proposal's draws are stratified
    assert 0.7 < when_asked < 1.3
