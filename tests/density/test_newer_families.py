"""Angles, matrices and distributions built from others, as data and as unknowns, against SciPy."""

import numpy as np
import pytest
from scipy import special, stats

import foerster_async as fa
from foerster_async import dist, sample
from tests.density.harness import NAN, assert_density_is_right
from tests.density.test_families import hierarchy
from tests.model import families

UNKNOWN = families.CONTINUOUS | families.VECTORS | families.MATRICES


def data_with_a_gap(name):
    if name in families.MATRICES:
        size = families.MATRICES[name](0.0, 1.0).event_shape[0]
        data = np.array([(1 - r) * np.eye(size) + r for r in (0.3, 0, -0.2)])
    elif name in families.VECTORS:
        data = np.array([[0.2, 0.3, 0.5], [0, 0, 0], [0.1, 0.15, 0.75]])
    elif name in families.COUNT_VECTORS:
        data = np.array([[1.0, 3, 0], [0, 0, 0], [0, 4, 0]])
        data = np.sort(data) if "sorted" in name else data
    else:
        first = 0 if name in families.DISCRETE else 2 if name in families.POSITIVE_COUNTS else 0.2
        data = np.array([first, 0, 0.9 if name in families.CONTINUOUS else 1], float)
    data[1] = NAN
    return data


async def test_as_data_with_gaps():
    observed = {name: data_with_a_gap(name) for name in families.BY_PARAMETERS}
    await assert_density_is_right(hierarchy(families.BY_PARAMETERS, shape=3), observed)


async def test_as_unknowns_with_unknown_parameters():
    chosen = UNKNOWN | {"capped": lambda m, s: dist.Ordered(dist.TruncatedNormal(m, high=s), 2)}
    del chosen["half t"], chosen["arc"]  # slow to compile, and their transforms are the usual ones
    observed = {f"after {name}": 0.3 for name in chosen}
    await assert_density_is_right(hierarchy(chosen, children=True), observed)


async def test_a_heading_across_the_cut():
    async def compass():
        heading = yield sample("heading", dist.VonMises(0, 0.5))
        yield sample("reading", dist.VonMises(heading, 4), shape=4)

    readings = np.array([3.0, -2.9, 2.8, -3.1])
    posterior = await fa.infer(await fa.compile(compass), {"reading": readings}, draws=2000, seed=0)
    resultant = 0.5 + 4 * np.exp(1j * readings).sum()
    offsets = np.angle(np.exp(1j * posterior["heading"]) / resultant)
    assert posterior.exact and (np.abs(posterior["heading"]) <= np.pi).all()
    assert abs(offsets.mean()) < 0.025
    assert offsets.std() == pytest.approx(stats.vonmises(abs(resultant)).std(), rel=0.06)
    evidence = np.log(
        special.i0(abs(resultant)) / special.i0(0.5) / (2 * np.pi * special.i0(4)) ** 4
    )
    assert posterior.log_marginal == pytest.approx(evidence, abs=0.05)


async def test_a_covariance_from_twenty_rows():
    async def spread():
        cov = yield sample("cov", dist.InverseWishart(6, np.eye(3)))
        yield sample("x", dist.MultivariateNormal(np.zeros(3), cov), shape=20)

    rows = np.random.default_rng(0).normal(size=(20, 3)) @ [
        [1, 0.5, 0],
        [0, 0.7, -0.3],
        [0, 0, 0.4],
    ]
    posterior = await fa.infer(await fa.compile(spread), {"x": rows}, draws=2000, seed=0)
    truth = stats.invwishart(26, np.eye(3) + rows.T @ rows)
    assert posterior.exact and (np.linalg.eigvalsh(posterior["cov"]) > 0).all()
    assert (np.abs(posterior["cov"].mean(0) - truth.mean()) < 0.1 * truth.var() ** 0.5).all()
    np.testing.assert_allclose(posterior["cov"].std(0), truth.var() ** 0.5, 0.1)
