"""The warning about observations unlike any simulation. It does not depend on the network."""

import dataclasses

import numpy as np
import pytest

import foerster_async as fa
from examples.influenza import IN_BED, outbreak
from foerster_async import deterministic, dist, repeat, sample
from foerster_async.data.tables import Table
from foerster_async.inference.drawing import unusual
from foerster_async.inference.query import Query
from foerster_async.runtime.frozen import fields_of
from tests.inference.untrained import untrained
from tests.models import chain, gaussian


async def warning(fitted, observed):
    return " ".join((await fa.infer(fitted, observed, draws=1, seed=0, exact=False)).own_warnings)


async def shapes():
    t = yield sample("t", dist.Normal(0, 1))
    yield sample("square", dist.Normal(t**2, 0.1))
    angle = yield sample("angle", dist.Uniform(0, 2 * np.pi))
    yield sample("ring", dist.Normal(np.array([np.cos(angle), np.sin(angle)]), 0.03))
    kind = yield sample("kind", dist.Categorical([1, 1, 1, 0], values=["a", "b", "c", "never"]))
    yield sample("size", dist.Normal({"a": 0, "b": 20, "c": -20, "never": 0}[kind], 1))
    yield sample("alarm", dist.Flip(0.5 if kind == "b" else 0.0))


async def three_way():
    a = yield sample("a", dist.Uniform(-1, 1))
    b = yield sample("b", dist.Uniform(-1, 1))
    yield sample("product", dist.Normal(a * b, 0.02))
    p = yield sample("p", dist.Flip(0.5))
    q = yield sample("q", dist.Flip(0.5))
    yield sample("either", dist.Flip(1.0 * (p != q)))


async def total():
    parts = yield sample("parts", dist.Normal(0, 1), shape=20)
    yield sample("total", dist.Normal(parts.sum(), 0.1))


async def awkward(size):
    scale = yield sample("scale", dist.LogNormal(0, 1))
    yield sample("heavy", dist.Cauchy(0, scale), shape=size)
    yield sample("skewed", dist.Gamma(0.3, scale=scale), shape=size)
    yield sample("sparse", dist.Poisson(0.02 * scale), shape=size)
    yield sample("rare", dist.Flip(0.002), shape=size)
    yield sample("labels", dist.Categorical(0.5 ** np.arange(12)), shape=size)
    yield sample("many", dist.Categorical(np.ones(40)))


async def trial(m):
    x = yield sample("x", dist.Normal(m, 0.2))
    yield sample("y", dist.Normal(np.abs(x), 0.05))


async def session():
    m = yield sample("m", dist.Normal(0, 1))
    yield repeat("trial", trial, m, count=range(3, 101))


@pytest.mark.parametrize(
    ("simulator", "options", "rows"),
    [
        (gaussian, {}, 10),
        (gaussian, {}, 50),
        (gaussian, {}, 300),
        (gaussian, {}, 8000),
        (shapes, {}, 200),
        (shapes, {}, 8000),
        (three_way, {}, 2000),
        (total, {}, 500),
        (outbreak, {}, 4000),
        (chain, {"args": (32,)}, 2048),
        (session, {}, 2000),
        (awkward, {"args": (2,)}, 300),
        (awkward, {"args": (10,)}, 8000),
        (awkward, {"args": (400,)}, 1000),
    ],
)
async def test_ordinary_observations_raise_it_under_one_percent(simulator, options, rows):
    fitted = await untrained(simulator, rows=rows, **options)
    count = 3000 if fitted.codec.slots.count < 1000 else 1000
    bank, rng = await fa.simulate(fitted.task, count, seed=1), np.random.default_rng(0)
    values = {name: bank[name] for name in fitted.problem.schema}
    for share in 1, rng.random(count):
        present = {n: (share > rng.random(v.shape).T).T for n, v in values.items()}
        alarms = unusual(fitted, Query.of(fitted, Table(count, values, present)), "")
        assert len(alarms) < 0.01 * count


@pytest.mark.parametrize("rows", [200, 4096])
async def test_two_ordinary_values_that_do_not_go_together(rows):
    fitted = fa.thaw(fa.freeze(await untrained(gaussian, rows=rows)))
    assert "combination of values in 'x', 'y' is" in await warning(fitted, {"x": 2, "y": -5})
    assert "observed 'x' is unlike" in await warning(fitted, {"x": 50, "y": 0})
    for ordinary in {"x": 2}, {"y": -5}, {"x": 2, "y": 5}, {"x": 1, "y": 5}, {}:
        assert not await warning(fitted, ordinary)


@pytest.mark.parametrize(
    ("simulator", "ordinary", "unusual", "named"),
    [
        (shapes, {"t": 0, "square": 0}, {"t": 0, "square": 3}, "in 't', 'square' is"),
        (shapes, {"ring": [0, None]}, {"ring": [0, 0], "t": 0}, "in 'ring' is"),
        (shapes, {"kind": "b", "size": 20}, {"kind": "a", "size": 20}, "in 'kind', 'size' is"),
        (shapes, {"kind": "b", "alarm": True}, {"kind": "c", "alarm": True}, "'kind', 'alarm' is"),
        (shapes, {"kind": "c"}, {"kind": "never"}, "observed 'kind' is"),
        (shapes, {"size": -20}, {"size": 10}, "observed 'size' is"),
        (
            three_way,
            {"a": 0.8, "b": -0.8, "product": -0.64},
            {"a": 0.8, "b": -0.8, "product": 0.64},
            "in 'a', 'b', 'product' is",
        ),
        (
            three_way,
            {"p": True, "q": True, "either": False},
            {"p": True, "q": True, "either": True},
            "in 'p', 'q', 'either' is",
        ),
        (
            total,
            {"parts": [0.1] * 20, "total": 2},
            {"parts": [0.1] * 20, "total": 0},
            "in 'parts', 'total' is",
        ),
        (
            outbreak,
            {"in_bed": IN_BED},
            {"in_bed": [None] * 9 + [600, 0, None, 600, 0]},
            "in 'in_bed' is",
        ),
        (
            session,
            {"trial": {"x": [1.0, 1.2, 0.9]}},
            {"trial": {"x": [1.0, -1.0, 0.9]}},
            "in ('trial', 'x') is",
        ),
    ],
)
async def test_curves_labels_gaps_and_sums(simulator, ordinary, unusual, named):
    fitted = await untrained(simulator, rows=8000)
    assert not await warning(fitted, ordinary)
    assert named in await warning(fitted, unusual)


async def test_each_row_is_judged_under_its_own_mask_among_thousands_of_slots():
    async def wide():
        x = yield sample("x", dist.Normal(0, 1), shape=1000)
        yield sample("y", dist.Normal(x, 0.1))

    fitted = await untrained(wide, rows=1000)
    x, y = np.ma.zeros((2, 40, 1000))
    x[[7, 8, 39], 900], y[[7, 8, 39], 900] = 1, -1
    y[8, 900] = x[39, :900] = np.ma.masked
    table = Table(40, {"x": x.data, "y": y.data}, {"x": ~x.mask, "y": ~y.mask})
    assert sorted(unusual(fitted, Query.of(fitted, table), "")) == [7, 39]
    assert sum(part.nbytes for part in fields_of(fitted.detector).values()) < 1_000_000


async def test_a_constant_that_moved_is_named():
    async def census():
        t = yield sample("t", dist.Normal(0, 1))
        noisy = yield sample("noisy", dist.Normal(t, 1))
        yield deterministic("data", np.array([762, noisy]))

    fitted = await untrained(census, hidden=["noisy"])
    assert not await warning(fitted, {"data": [762, 1]})
    assert "'data'" in await warning(fitted, {"data": [700, 1]})


async def test_a_damaged_record_is_refused():
    fitted = await untrained(shapes, rows=8000)
    for name, part in fields_of(fitted.detector).items():
        assert part.size
        spoilt = np.full_like(part, np.nan if part.dtype.kind == "f" else 100)
        for damaged in part[None], part.astype(complex), spoilt[1:] if "cells" in name else spoilt:
            detector = dataclasses.replace(fitted.detector, **{name: damaged})
            with pytest.raises(fa.StorageError, match="damaged"):
                fa.thaw(fa.freeze(dataclasses.replace(fitted, detector=detector)))


async def test_a_design_point_on_its_bound_is_ordinary():
    async def simulator():
        dose = yield sample("dose", dist.Uniform(200, 400))
        yield sample("y", dist.Normal(dose / 100 + (yield sample("a", dist.Normal(0, 1))), 1))

    fitted = await untrained(simulator, targets=["a"], known_inputs=["dose"])
    for dose in 200, 400:
        assert not (await fa.infer(fitted, {"dose": dose, "y": dose / 100}, exact=False)).warnings


@pytest.mark.parametrize(("fewest", "warns"), [(0, False), (3, True)])
async def test_an_empty_list_is_unusual_if_none_was_simulated(fewest, warns):
    async def arrivals():
        rate = yield sample("rate", dist.LogNormal(2, 1))
        generator = yield fa.rng()
        yield deterministic("times", generator.random(min(fewest + generator.poisson(rate), 60)))

    schema = {"times": fa.support.Sequence(fa.support.Interval(0, 1), most=60)}
    fitted = await untrained(arrivals, targets=["rate"], schema=schema)
    assert ("'times' is unlike" in await warning(fitted, {"times": []})) == warns
    assert not await warning(fitted, {"times": [0.2, 0.5, 0.6, 0.8]})
