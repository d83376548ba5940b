import numpy as np
import pytest

from foerster_async.samplers.metric import BlockMetric
from foerster_async.samplers.target import Blocks


@pytest.mark.parametrize("shared", [0, 2])
def test_a_block_metric_makes_a_hierarchy_round(shared):
    rng = np.random.default_rng(0)
    members = shared + np.arange(150).reshape(3, 50).T
    members[-1, -1], size = -1, shared + 149
    factor = np.zeros((size, size))
    factor[:, :shared] = rng.normal(0, 0.3, (size, shared))
    for block in members:
        block = block[block >= 0]
        factor[np.ix_(block, block)] = np.eye(len(block)) + rng.uniform(0, 1, (len(block),) * 2)
    factor *= 10 ** rng.uniform(-3, 3, (size, 1))
    metric = BlockMetric.diagonal(np.zeros(size), np.ones(size), Blocks(np.arange(shared), members))
    for _ in range(2):
        noise = rng.normal(size=(64, 16, size))
        jacobian = metric.unwhiten(np.eye(size)) - metric.centre
        gradients = -noise @ np.linalg.inv(factor)
        white, slopes = metric.whiten(noise @ factor.T), gradients @ jacobian.T
        np.testing.assert_allclose(metric.unwhitened_gradients(slopes), gradients, 1e-6)
        metric = metric.refined(white, slopes)

    jacobian = metric.unwhiten(np.eye(size)) - metric.centre
    assert metric.log_determinant == pytest.approx(np.linalg.slogdet(jacobian)[1])
    lengths = np.linalg.svd(np.linalg.solve(jacobian.T, factor), compute_uv=False)
    assert lengths.max() / lengths.min() < 2
