"""`given` sites: how rows vary their examples, and which designs are noticed."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest

import foerster_async as fa
from foerster_async import dist, given, repeat, result, sample, scan
from foerster_async.compiler.compile import designed
from foerster_async.compiler.design import shuffled
from foerster_async.compiler.stored import restored, stored
from foerster_async.runtime import records
from tests.compiler.plain import assert_batched_like_plain

TIME, DOSE = ("subject", "reading", "time"), ("subject", "dose")


async def reading(level, dose):
    time = yield given("time")
    yield sample("conc", dist.Normal(dose * math.exp(-level * time), 0.1))


async def subject(mu):
    dose = yield given("dose")
    weight = yield given("weight")
    sex = yield given("sex")
    level = yield sample("level", dist.LogNormal(mu + {"f": 0, "m": 0.2}[sex], 0.1))
    yield repeat("reading", reading, level, dose / weight, count=range(1, 16))


async def population():
    mu = yield sample("mu", dist.Normal(-2, 0.3))
    yield repeat("subject", subject, mu, count=range(2, 41))


def study(seed=0, subjects=12):
    rng = np.random.default_rng(seed)
    weight = rng.normal(70, 10, subjects)
    times = np.array([0, 0.25, 0.5, 1, 2, 4, 8, 12, 24]) * rng.uniform(0.9, 1.1, (subjects, 9))
    columns = {
        "subject": np.arange(subjects),
        "weight": weight,
        "dose": 4 * weight + rng.normal(0, 20, subjects),
        "sex": np.resize(["f", "m"], subjects),
    }
    table = {name: np.repeat(column, 9) for name, column in columns.items()}
    return pd.DataFrame(table | {"time": times.ravel(), "conc": 1.0})


def regression(count=range(10, 301)):
    async def row(beta):
        x = yield given("x")
        yield sample("y", dist.Normal(x @ beta, 1))

    async def simulator(width):
        yield repeat("row", row, (yield sample("b", dist.Normal(0, 1), shape=width)), count=count)

    return simulator


async def regression_on(x, **options):
    design = {"row": {"x": x}}
    return await fa.compile(regression(), args=(x.shape[1],), design=design, **options)


async def test_rows_keep_the_shape_of_a_study():
    table = study()
    task = await fa.compile(population, targets=["mu", ("subject", "level")], design=table)
    task.problem.check()
    assert set(task.problem.given) == set(task.known_inputs) >= {TIME, DOSE}
    assert task.problem.identity.traced.whole
    await assert_batched_like_plain(task.resized({"subject": 3}), rows=5)
    bank = await fa.simulate(task, 200, seed=0)
    time, dose, weight = bank[TIME], bank[DOSE], bank["subject", "weight"]
    assert time.shape == (200, 40, 15)
    assert (time[..., 0] == 0).all()
    assert (np.diff(time) > 0).all()
    assert time[..., -1].mean() == pytest.approx(24, rel=0.1)
    assert set(bank["subject", "sex"].ravel()) == {"f", "m"}
    assert len(np.unique(dose)) == dose.size
    expected = np.corrcoef(table["dose"], table["weight"])[0, 1]
    assert np.corrcoef(dose.ravel(), weight.ravel())[0, 1] == pytest.approx(expected, abs=0.05)
    assert weight.std() == pytest.approx(np.std(table["weight"]), rel=0.15)

    few = (await fa.simulate(task.resized({TIME[:2]: 3}), 50, seed=0))[TIME]
    assert few[..., -1].mean() > 10
    mixed = shuffled(task.problem, bank.columns, np.random.default_rng(0))
    assert mixed[TIME][..., :3].mean() == pytest.approx(time.mean(), rel=0.05)
    order = np.argsort(mixed[TIME])
    conc = (*TIME[:2], "conc")
    assert (np.take_along_axis(mixed[conc], order, -1) == bank[conc]).all()


async def test_columns_keep_their_kinds_and_relations():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 200))
    columns = {
        "constant": np.full(200, 0.3),
        "a": a,
        "b": b,
        "sum": a + b,
        "positive": np.exp(2 * rng.normal(size=200)),
        "share": rng.beta(0.5, 0.5, 200),
        "flag": rng.random(200) < 0.3,
        "age": rng.integers(18, 90, 200),
        "levels": rng.choice([0.5, 1, 2], 200),
        "later": a + rng.exponential(0.3, 200),
        "often zero": np.maximum(rng.normal(size=200), 0),
    }
    task = await regression_on(np.column_stack(list(columns.values())))
    x = dict(zip(columns, (await fa.simulate(task, 50, seed=0))["row", "x"].T, strict=True))
    assert (x["constant"] == 0.3).all()
    np.testing.assert_allclose(x["sum"], x["a"] + x["b"], atol=1e-9)
    assert np.isin(x["a"], a).mean() < 0.2
    assert (x["later"] > x["a"]).all()
    assert x["positive"].min() > 0
    assert 0 < x["share"].min() < x["share"].max() < 1
    assert set(x["flag"].ravel()) == {0, 1}
    assert set(x["age"].ravel()) <= set(range(18, 90))
    assert set(x["levels"].ravel()) == {0.5, 1, 2}
    zeros = np.mean(columns["often zero"] == 0)
    assert np.mean(x["often zero"] == 0) == pytest.approx(zeros, abs=0.02)


async def test_what_is_constant_in_a_group_stays_so():
    async def trial():
        yield sample("y", dist.Normal((yield given("size")) + (yield given("x")), 1))

    async def group():
        yield repeat("trial", trial, count=range(1, 9))

    async def simulator():
        yield given("scale")
        yield repeat("group", group, count=range(1, 6))

    rng = np.random.default_rng(0)

    def example():
        groups = [{"trial": {"size": [rng.normal()] * n, "x": rng.random(n)}} for n in (2, 5, 3)]
        return {"scale": rng.lognormal(), "group": groups}

    task = await fa.compile(simulator, design=[example() for _ in range(6)])
    bank = await fa.simulate(task, 30, seed=0)
    size = bank["group", "trial", "size"]
    assert (size == size[..., :1]).all()
    assert len(np.unique(size)) == 30 * 5
    assert len(np.unique(bank["scale"])) == 30
    await assert_batched_like_plain(task, rows=3)


async def test_a_series_goes_on_past_its_example():
    async def step(state, rate):
        last, level = state
        time, day, warmth = (yield given("time")), (yield given("grid")), (yield given("warmth"))
        level = yield sample("level", dist.Normal(level + rate * warmth, math.sqrt(time - last)))
        yield sample("y", dist.Normal(level + day, 1))
        yield result((time, level))

    async def simulator():
        rate = yield sample("rate", dist.Normal(0, 1))
        yield scan("step", step, (0.0, 0.0), rate, count=range(1, 201))

    times = np.cumsum(np.random.default_rng(0).exponential(size=60))
    steps = {"time": times, "grid": 7 * np.arange(60), "warmth": np.sin(np.arange(60) / 9.5)}
    task = await fa.compile(simulator, design={"step": steps})
    await assert_batched_like_plain(task.resized({"step": 20}), rows=3)
    bank = await fa.simulate(task, 100, seed=0)
    gaps, warmth = np.diff(bank["step", "time"]), bank["step", "warmth"]
    assert gaps.min() > 0
    assert gaps.mean() == pytest.approx(np.diff(times).mean(), rel=0.1)
    assert (bank["step", "grid"] == 7 * np.arange(200)).all()
    assert np.corrcoef(warmth[:, 1:].ravel(), warmth[:, :-1].ravel())[0, 1] > 0.97

    def warnings(**changed):
        values = {("step", name): column for name, column in (steps | changed).items()}
        return task.problem.design.warnings(values, {})

    assert not warnings(time=times + 1000)
    assert "changes in a step" in warnings(time=100 * times)[0]


async def test_what_only_rises_in_a_few_short_series_goes_on_rising():
    async def step(last):
        time, treated = (yield given("time")), (yield given("treated"))
        yield sample("y", dist.Normal(treated, math.sqrt(time - last)))
        yield result(time)

    async def unit():
        yield scan("step", step, 0.0, count=range(1, 12))

    async def simulator():
        yield repeat("unit", unit, count=range(1, 4))

    table = {"unit": list("aaaab"), "time": [1.0, 2, 4, 7, 3], "treated": [0, 0, 1, 1, 0]}
    bank = await fa.simulate(await fa.compile(simulator, design=pd.DataFrame(table)), 50, seed=0)
    assert np.diff(bank["unit", "step", "time"]).min() > 0
    assert set(np.diff(bank["unit", "step", "treated"]).ravel()) == {0, 1}


async def test_whole_numbers_are_integers_only_where_they_must_be():
    async def trial(means):
        item, dose = (yield given("item")), (yield given("dose"))
        yield sample("y", dist.Normal(means[item] * dose, 1))

    async def simulator():
        yield repeat("trial", trial, (yield sample("m", dist.Normal(0, 1), shape=3)), count=9)

    table = {"item": [0, 2, 1, 1], "dose": [10, 40, 20, 15]}
    task = await fa.compile(simulator, design={"trial": table})
    assert task.compilation.vectorized
    assert task.schema["trial", "item"].support == fa.support.Finite([0, 1, 2], 9)
    assert task.schema["trial", "dose"].support == fa.support.Real(9)
    floats = {name: np.array(column, float) for name, column in table.items()}
    assert (await fa.compile(simulator, design={"trial": floats})).fingerprint == task.fingerprint
    other = await fa.compile(simulator, design={"trial": table | {"dose": [1, 4, 2, 3]}})
    assert "design=" in task.difference(other.problem)


async def test_unlike_designs_are_noticed_and_like_ones_are_not():
    def draw(seed, rows):
        rng = np.random.default_rng(seed)
        return np.column_stack([rng.normal(size=(rows, 3)), rng.random(rows) < 0.2, np.ones(rows)])

    summary = (await regression_on(draw(0, 200))).problem.design

    def warnings(x):
        return " ".join(summary.warnings({("row", "x"): x}, {("row", "x"): np.ones(len(x), bool)}))

    alarms = [warnings(draw(seed, rows)) for seed in range(1, 51) for rows in (10, 30, 100, 300)]
    assert sum(map(bool, alarms)) <= 2
    x = draw(1, 100)
    for change, words in [
        (x[:, [0, 0, 2, 3, 4]], "row[x,0] and row[x,1] correlate at 1.00"),
        (x * [10, 1, 1, 1, 1], "row[x,0] runs from"),
        (x * [1, 0.1, 1, 1, 1], "the sd of row[x,1]"),
        (x + np.eye(5)[2] * 1.3, "the mean of row[x,2]"),
        (x * [1, 1, 1, 1, 2], "row[x,4] runs from 2 to 2"),
        (np.column_stack([x[:, :2], (x[:, 0] + x[:, 1]) / 2**0.5, x[:, 3:]]), "row[x,2]"),
    ]:
        assert words in warnings(change)


async def test_a_worker_makes_the_same_design():
    task = (await fa.compile(population, design=study())).resized({"subject": 3})
    sent = pickle.loads(pickle.dumps(task))
    here, there = [await fa.simulate(each, 4, seed=2) for each in (task, sent)]
    assert sent.program is None
    np.testing.assert_allclose(here[TIME], there[TIME], 1e-12)


async def test_a_stored_task_has_the_summary_and_no_example():
    task = await fa.compile(population, design=study())
    data = records.seal("summary", records.VERSION, task.problem.design)
    unsealed = records.unseal(data, "summary", records.VERSION, "it")
    assert records.read(unsealed, type(task.problem.design), "it") == task.problem.design
    program = stored(task)
    assert {site.example.item() for site in program.sites if site.given} == {1.0, "f"}
    assert restored(program, task.problem).sites[TIME].given


async def test_without_a_design_an_observation_supplies_one():
    task = await fa.compile(regression(), args=(2,))
    assert "no design" in repr(task)
    with pytest.raises(ValueError, match=r"given\(\('row', 'x'\)\) at .* design=table"):
        await fa.simulate(task, 10)
    observed = {"row": {"x": np.random.default_rng(0).normal(size=(12, 2)), "y": np.zeros(12)}}
    compiled = await designed(task, observed)
    assert compiled.schema["row", "x"].shape == (300, 2)
    assert await designed(task, observed) is compiled is await designed(compiled, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": [DOSE]}, "always observed. Take it out of targets"),
        ({"hidden": ["time"]}, "always observed. Take it out of hidden"),
        ({"schema": {DOSE: fa.support.Interval(0, 1)}}, "schema= needs a number from 0"),
    ],
)
async def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        await fa.compile(population, design=study(), **options)


async def test_a_design_needs_the_columns_that_the_simulator_reads_and_no_others():
    async def plain():
        yield sample("x", dist.Normal(0, 1))

    with pytest.raises(ValueError, match=r"no values for .*'weight'"):
        await fa.compile(population, design=study().drop(columns="weight"))
    task = await fa.compile(plain, design=study())
    assert task.fingerprint == (await fa.compile(plain)).fingerprint and not task.known_inputs
