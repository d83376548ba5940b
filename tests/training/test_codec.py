import numpy as np
import pytest

import foerster_async as fa
from foerster_async import support
from foerster_async.data.codec import Codec

RNG = np.random.default_rng(0)
ROWS = 2000
COLUMNS = [
    (support.Real(), 1e15 + 1e3 * RNG.normal(size=ROWS)),
    (support.Real(2), RNG.standard_cauchy((ROWS, 2)) ** 3),
    (support.Real(), np.where(RNG.random(ROWS) < 0.9, 0, RNG.normal(size=ROWS))),
    (support.Positive(), np.exp(30 * RNG.normal(size=ROWS))),
    (support.Interval(1000, 1001), 1000 + RNG.random(ROWS)),
    (support.Interval([0, 1, -np.inf, -np.inf], [2, np.inf, 2, np.inf]), 1 + RNG.random((ROWS, 4))),
    (support.Simplex(3, 2), RNG.dirichlet([0.5, 1, 5], (ROWS, 2))),
    (support.Count(), RNG.poisson(np.exp(4 * RNG.normal(size=ROWS)))),
    (support.Count(signed=True), RNG.integers(-5, 5, ROWS)),
    (support.Count(high=3), RNG.integers(4, size=ROWS)),
    (support.Count(), np.zeros(ROWS, int)),
    (support.Finite(range(100, 160)), RNG.integers(100, 160, ROWS)),
    (support.Finite(["a", 2]), np.array(["a", 2], object)[RNG.integers(2, size=ROWS)]),
]


@pytest.mark.parametrize(("kind", "column"), COLUMNS)
def test_round_trip_on_a_scale_that_a_network_can_learn(kind, column):
    problem = fa.boundary(None, id="one", schema={"v": kind}).problem
    codec = Codec.fit(problem, {"v": column}, np.random.default_rng(1))
    seen = codec.encode({"v": column}, ROWS)
    drawn = codec.encode_as_drawn({"v": column}, ROWS, np.random.default_rng(2))
    for values in seen, drawn:
        back = codec.decode(values, "v")
        assert back.dtype == kind.dtype
        if back.dtype.kind == "f":
            np.testing.assert_allclose(back, column, rtol=1e-9, atol=1e-12)
        else:
            assert back.tolist() == column.tolist()
    if not isinstance(kind, support.Finite):
        assert np.abs(drawn.mean(0)).max() < 0.5
        assert 0.5 < drawn.std(0).min() <= drawn.std(0).max() < 1.5
        wild = np.array([-1e30, -40, 40, 1e30])[:, None] * np.ones(codec.slots.count)
        assert kind.contains(codec.decode(wild, "v")).all()


@pytest.mark.parametrize("high", [[3.0, 5.0], [3.0, np.inf]], ids=["both uniform", "one uniform"])
def test_uniform_values_keep_their_own_scale(high):
    kind, column = support.Interval([1.0, 1.0], high), RNG.uniform(1, [3, 5], (ROWS, 2))
    if high[1] == np.inf:
        column[:, 1] = 1 + np.exp(RNG.normal(0, 5, ROWS))
    problem = fa.boundary(None, id="one", schema={"v": kind}).problem
    codec = Codec.fit(problem, {"v": column}, np.random.default_rng(1))
    values = codec.encode({"v": column}, ROWS)
    uniform = np.isfinite(high)
    assert codec.layout.uniform == tuple(np.flatnonzero(uniform))
    np.testing.assert_allclose(
        values[:, uniform], (((column - 1) / [2, 4] - 0.5) * 12**0.5)[:, uniform]
    )
    np.testing.assert_allclose(codec.decode(values, "v"), column, atol=1e-9)
    beyond = codec.decode(np.array([[-(3**0.5), 0], [2, 0]]), "v")[:, 0]
    assert 1 < beyond[0] < 1 + 1e-9 and 3 - 1e-9 < beyond[1] < 3
