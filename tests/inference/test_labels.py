"""Labels, masks and nulls mean what they mean in the library that the values come from."""

import datetime
import decimal
import enum
import functools
import io
import json
import tracemalloc

import anyio
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import foerster_async as fa
from foerster_async import call, dist, repeat, sample, support
from foerster_async.data.reader import read_observations
from foerster_async.errors import InvalidValueError
from foerster_async.inference.density import read_values

S = pd.Series


async def inner():
    yield sample("noise", dist.Normal(0, 1))


async def trial(t):
    dose = yield sample("dose", dist.Normal(0, 1))
    yield sample("rt", dist.Normal(t * dose, 1))
    yield sample("pair", dist.Normal(t, 1), shape=2)
    yield call(inner, scope="inner")
    for eye in 0, 1:
        yield sample(("eye", eye), dist.Normal(t, 1))


async def survey():
    t = yield sample("t", dist.Normal(0, 1))
    yield sample("k", dist.Poisson(3))
    yield sample("x", dist.Normal(t, 1), shape=3)
    yield sample("m", dist.Normal(t, 1), shape=(2, 3))
    yield sample("grade", dist.Categorical([1, 1, 1], values=["1", "2", "other"]))
    for region in "north", "east", "New York, NY":
        yield sample(("r", region), dist.Normal(t, 1))
        yield sample(("v", region), dist.Normal(t, 1), shape=2)
    for year in 2003, 2001, 2002:
        yield sample(("y", year), dist.Normal(t, 1))
    for i, j in np.ndindex(2, 2):
        yield sample(("grid", i, j + 1), dist.Normal(t, 1))
    yield sample(("person", "age"), dist.Normal(t, 1))
    yield sample(("person", "sex"), dist.Categorical([1, 1], values=["f", "m"]))
    yield repeat("trial", trial, t, count=range(2, 6))


@pytest.fixture(scope="module")
def task():
    return anyio.run(functools.partial(fa.compile, survey))


def seen(table):
    """For each row, each value that was given, by its site and element."""
    return [
        {
            (name, element): values[row, *element]
            for name, values in table.values.items()
            for element in np.ndindex(values.shape[1:])
            if table.present[name][row, *element]
        }
        for row in range(table.rows)
    ]


def one(task, given, nan="error"):
    return seen(read_observations(task.problem, given, nan, None, many=False))[0]


def many(task, given, nan="error"):
    return seen(read_observations(task.problem, given, nan, None, many=True))


def sites(stem, **values):
    return {((stem, part), ()): value for part, value in values.items()}


def elements(name, *values):
    array = np.array(values, object)
    return {(name, at): value for at, value in np.ndenumerate(array) if value is not None}


R = sites("r", north=1, east=2)
Y = {(("y", 2001), ()): 1, (("y", 2002), ()): 2, (("y", 2003), ()): 3}
GRID = {(("grid", i, j + 1), ()): 10 * i + j for i, j in np.ndindex(2, 2)}
V = elements(("v", "north"), 1, 2) | elements(("v", "east"), 3, 4)
X, M = elements("x", 1, None, 3), elements("m", [1, None, 3], [4, 5, None])
TRIALS = elements(("trial", "dose"), 1, 2, 3) | elements(("trial", "rt"), 10, None, 30)
EYES = elements(("trial", "eye", 0), 1, 3) | elements(("trial", "eye", 1), 2, 4)
MASKED = np.ma.masked_equal([[1, -9, 3], [4, 5, -9]], -9)
DOSE = S([1, 2, 3], list("abc"))
TRIAL_FRAME = {"dose": [1, 2, 3], "rt": [10, None, 30]}


@pytest.mark.parametrize(
    ("given", "truth"),
    [
        ({"r": S({"east": 2, "north": 1})}, R),
        ({"r": S({"r[east]": 2, "r[north]": 1})}, R),
        ({"r": xr.DataArray([2, 1], {"region": ["east", "north"]})}, R),
        ({"r": pl.Series([1, 2, None])}, R),
        (S({("r", "east"): 2, ("r", "north"): 1}), R),
        (pl.DataFrame({"r[east]": 2, "r[north]": 1}), R),
        ({"r[New York, NY]": 1}, sites("r", **{"New York, NY": 1})),
        ({"y": S({2003: 3, 2001: 1, 2002: 2})}, Y),
        ({"y": S({2003.0: 3, 2001.0: 1, 2002.0: 2})}, Y),
        ({"y": {"2003": 3, "2001": 1, "2002": 2}}, Y),
        ({"y": S([1, 2, 3])}, Y),
        (pd.DataFrame({"y": [3, 1, 2]}, [2003, 2001, 2002]), Y),
        ({"grid": pd.DataFrame([[11, 10], [1, 0]], [1, 0], [2, 1])}, GRID),
        ({"grid": pd.DataFrame([[11, 10], [1, 0]], [1, 0], [2, 1]).stack()}, GRID),
        ({"grid": pd.DataFrame([[0, 1], [10, 11]])}, GRID),
        ({"grid": [S({2: 1, 1: 0}), S({1: 10, 2: 11})]}, GRID),
        ({"v": pd.DataFrame({"east": [3, 4], "north": [1, 2]})}, V),
        ({"v": pl.DataFrame({"east": [3, 4], "north": [1, 2]})}, V),
        ({"v": pd.DataFrame([[3, 4], [1, 2]], ["east", "north"], ["a", "b"])}, V),
        ({"person": [40, "m"]}, sites("person", age=40, sex="m")),
        ({"person": S({"sex": "m", "age": 40})}, sites("person", age=40, sex="m")),
        ({"x": S([1, None, 3], [7, 8, 20], "Int64")}, X),
        ({"x": S([1, None, 3], pd.date_range("2020", periods=3), "Float64")}, X),
        ({"x": S([3, 1, None], ["x[2]", "x[0]", "x[1]"], "Float64")}, X),
        ({"x": pl.Series([1, None, 3])}, X),
        ({"x": pl.Series([decimal.Decimal(1), None, decimal.Decimal(3)])}, X),
        ({"x": list(MASKED[0])}, X),
        (pl.Series("x", [1, None, 3]), X),
        (pl.DataFrame({"x": [[1, None, 3]]}), X),
        ({"m": list(MASKED)}, M),
        ({"m": tuple(map(list, MASKED))}, M),
        ({"m": [MASKED[0], [4, 5, None]]}, M),
        ({"m": [pd.array([1, None, 3]), pl.Series([4, 5, None])]}, M),
        ({"m": pd.DataFrame([[1, None, 3], [4, 5, None]], dtype="Int64")}, M),
        ({"m": pl.DataFrame({"a": [1, 4], "b": [None, 5], "c": [3, None]})}, M),
        ({"trial": {"dose": DOSE, "rt": S({"c": 30, "b": None, "a": 10}, dtype="Int64")}}, TRIALS),
        ({"rt": S({"c": 30, "a": 10}), "dose": DOSE}, TRIALS),
        ({"trial": pl.DataFrame(TRIAL_FRAME)}, TRIALS),
        ({"trial": pl.LazyFrame(TRIAL_FRAME)}, TRIALS),
        (pl.DataFrame(TRIAL_FRAME), TRIALS),
        (pd.DataFrame(TRIAL_FRAME, [9, 4, 6], dtype="Int64"), TRIALS),
        ({"trial": pd.DataFrame(TRIAL_FRAME, dtype="Int64").set_index("dose")}, TRIALS),
        ({"trial": [S({"dose": 1, "rt": 10}), {"dose": 2}, S({"rt": 30, "dose": 3})]}, TRIALS),
        ({"trial": [{"eye": [1, 2]}, {"eye": [3, 4]}]}, EYES),
        ({"trial": {"eye": [[1, 3], [2, 4]]}}, EYES),
        ({"trial": pd.DataFrame({"eye[1]": [2, 4], "eye[0]": [1, 3]})}, EYES),
        ({"trial": pl.DataFrame({"eye": [[1, 2], [3, 4]]})}, EYES),
        (
            {"trial": [{"inner": {"noise": 1}}, {"inner": {"noise": 2}}]},
            elements(("trial", "inner", "noise"), 1, 2),
        ),
        (
            {"pair": pd.DataFrame({"pair[1]": [2, 4, 6], "pair[0]": [1, 3, 5]})},
            elements(("trial", "pair"), [1, 2], [3, 4], [5, 6]),
        ),
        ({"grade": 2.0}, {("grade", ()): "2"}),
    ],
)
def test_a_value_reaches_the_site_that_its_label_names(task, given, truth):
    assert one(task, given) == truth
    assert many(task, [{}, given, given]) == [{}, truth, truth]
    if isinstance(given, dict):
        columns = {key: [None, value] for key, value in given.items()}
        assert many(task, columns) == [{}, truth]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"r": S({"North": 1, "East": 2})}, "label 'North'.*'north', 'east'"),
        ({"r": S([1, 2], ["north", "north"])}, r"r\[north\] is given twice"),
        ({"r": S([1, 2])}, "'r' takes 3 values"),
        ({"y": S([1, 2, 3], [2002, 2003, 2004])}, "label 2004"),
        ({"y": S([1, 2, 3], pd.RangeIndex(3, name="year"))}, "label 0"),
        ({"x": S([1, 2, 3], [2, 0, 1])}, "'x'.*out of order"),
        ({"x": S([1, 2, 3], pd.date_range("2020", periods=3)[::-1])}, "'x'.*out of order"),
        ({"m": pd.DataFrame(np.zeros((2, 3)), columns=["2", "1", "3"])}, "'m'.*out of order"),
        ({"x": S([1, 2, 3], ["x[3]", "x[1]", "x[2]"])}, "'x'.*out of order"),
        ({"x": S([1, 2, 3], pd.period_range("2020-01", periods=3, freq="M")[::-1])}, "of order"),
        ({"m": [DOSE, DOSE[::-1]]}, "'m'.*came earlier"),
        ({"dose": DOSE, "rt": S([1, 2, 3], list("abd"))}, "label their trials differently"),
        ({"dose": DOSE, "rt": S([1, 2, 3], list("aab"))}, "some of them twice"),
        ({"dose": DOSE, "rt": DOSE[::-1], "inner[noise]": [1, 2, 3]}, "has no labels"),
        ({"r": {"north": 1}, ("r", "north"): 2}, "given twice"),
        ({"x[3]": 1}, r"counted from zero, 'x\[0\]' to 'x\[2\]'"),
        ({"t": 1 + 2j}, r"'t'.*\(1\+2j\).*complex"),
        ({"x": np.ones(3, complex)}, "'x'.*complex"),
        ({"x": S(np.ones(3, np.complex64))}, "'x'.*complex"),
        ({"x": S(pd.to_timedelta([1, 2, 3], "ns"))}, "'x'.*Convert times"),
        ({"x": pl.Series([datetime.date(2020, 1, 1)] * 3)}, "'x'.*Convert times"),
        ({"t": pd.Timestamp(0)}, "'t'.*Convert times"),
        ({"x": {1, 2, 3}}, "'x'.*in lists or arrays"),
        ({"grade": {"1"}}, "'grade'.*one of"),
        ({"x": S(["1", "2", "n.a."])}, r"'x'.*na_values=\['n.a.'\]"),
        ({"person": [40, "m", 3]}, "'person' takes 2 values"),
        (pd.DataFrame([[1, 2]], columns=["t", "t"]), "(?s)'t'.*one column of each name"),
    ],
)
def test_what_is_ambiguous_or_no_number_is_refused_by_name(task, given, words):
    for read, argument in (one, given), (many, [given]):
        with pytest.raises(fa.FoersterError, match=words):
            read(task, argument)


def test_arrays_labelled_in_another_order_in_each_row_are_refused(task):
    with pytest.raises(InvalidValueError, match=r"'x'.*came earlier"):
        many(task, [{"x": DOSE}, {"x": DOSE[::-1]}])


def test_a_null_is_a_gap_and_nan_is_not(task):
    frame = pl.DataFrame({"t": [None, np.nan, 1.0], "grade": ["other", None, None]})
    truth = [{("grade", ()): "other"}, {}, {("t", ()): 1}]
    assert many(task, frame, "missing") == truth
    assert many(task, frame.cast({"grade": pl.Categorical}).fill_nan(None)) == truth
    with pytest.raises(InvalidValueError, match="'t' in row 1 has NaN"):
        many(task, frame)
    with pytest.raises(InvalidValueError, match=r"'t' in row 1 \(labelled 'bo'\) has NaN"):
        many(task, pd.DataFrame({"t": [1, np.nan]}, ["al", "bo"]))


def test_what_pandas_fills_in_for_an_absent_stem_or_repeat_is_nan(task):
    frame = pd.DataFrame([{"trial": TRIAL_FRAME}, {"r": {"north": 1, "east": 2}}, {"y": [1, 2, 3]}])
    assert many(task, frame, "missing") == [TRIALS, R, Y]
    with pytest.raises(InvalidValueError, match="row 1 has NaN"):
        many(task, frame)


def test_arrow_tables_and_arrays(task):
    pa = pytest.importorskip("pyarrow")
    assert one(task, {"trial": pa.table(TRIAL_FRAME)}) == TRIALS
    for array in pa.array([1, None, 3]), pa.chunked_array([[1], [None, 3]]):
        assert one(task, {"x": array}) == X
    table = pa.table({"x": [[1, None, 3], None], "r": [None, {"east": 2, "north": 1}]})
    assert many(task, table) == many(task, table.to_pandas(types_mapper=pd.ArrowDtype)) == [X, R]


@pytest.mark.parametrize("seed", range(12))
def test_shuffled_tables_of_every_kind_hold_the_same_rows(task, seed):
    rng = np.random.default_rng(seed)
    places = {"t": ("t", ()), "k": ("k", ())}
    places |= {f"x[{i}]": ("x", (i,)) for i in range(3)}
    places |= {f"y[{year}]": (("y", year), ()) for year in (2001, 2002, 2003)}
    rows = int(rng.integers(1, 6))
    data = np.ma.masked_array(rng.integers(99, size=(rows, 8)), rng.random((rows, 8)) < 0.3)
    truth = [
        {p: v for p, v in zip(places.values(), row, strict=True) if v is not None}
        for row in data.tolist()
    ]
    frame = pd.DataFrame(data.tolist(), rng.permutation(50)[:rows], list(places), "Int64")
    frame = frame.iloc[:, rng.permutation(8)]
    stems = {stem: frame.filter(like=f"{stem}[") for stem in "xy"}
    stems["y"].columns = [int(heading[2:-1]) for heading in stems["y"]]

    def shuffled(part):
        return part.sample(frac=1, random_state=rng)

    forms = [
        frame,
        frame.set_index("k"),
        pl.read_csv(io.StringIO(frame.to_csv(index=False))),
        [shuffled(row) for _, row in frame.iterrows()],
        {"t": frame["t"]} | {h: shuffled(frame[h].dropna()) for h in frame if h != "t"},
        {"t": frame["t"], "k": shuffled(frame["k"])} | {s: shuffled(f) for s, f in stems.items()},
        {"t": data[:, 0], "k": list(data[:, 1]), "x": list(data[:, 2:5]), "y": data[:, 5:]},
        pd.concat({"y": stems["y"]} | {h: frame[h].rename("") for h in "tk"}, axis=1).join(
            pd.concat({"x": stems["x"].rename(columns=lambda h: int(h[2]))}, axis=1)
        ),
    ]
    for form in forms:
        assert many(task, form) == truth


def test_densities_take_one_labelled_value_or_many(task):
    def read(given):
        table, _, several = read_values(task.problem, given, "error", None)
        return seen(table), several

    assert read({"r": S({"east": 2, "north": 1})}) == ([R], False)
    assert read({"r": pl.DataFrame({"east": [2, 2], "north": [1, 1]})}) == ([R, R], True)
    assert read(pl.DataFrame({"r[east]": [2], "r[north]": [1]})) == ([R], True)


def test_a_wide_table_is_not_copied_for_each_column():
    """Memory is measured as each column is taken, since no test may measure time."""
    task = fa.boundary(None, id="wide", schema={"x": support.Real(200)})
    values, spikes = np.random.default_rng(0).normal(size=(2000, 200)), []

    class Watching:
        def check(self):
            now, peak = tracemalloc.get_traced_memory()
            spikes.append(peak - now)
            tracemalloc.reset_peak()

    frame = pd.DataFrame({f"x[{i}]": values[:, i] for i in range(200)})
    tracemalloc.start()
    try:
        table = read_observations(task.problem, frame, "error", Watching(), many=True)
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(table.values["x"], values)
    assert np.median(spikes) < values.size / 4


class Kind(enum.Enum):
    OLD = 1
    NEW = 2


async def test_odd_names_and_labels_come_back_from_a_file_and_from_json():
    schema = {
        "theta[0]": support.Real(2),
        ("y", "1"): support.Real(),
        ("place", "a, [b]", 2): support.Real((1, 2)),
        "kind": support.Finite(Kind),
        "cell": support.Finite([(0, 1), (1, 0)]),
        "grade": support.Finite(["1", "2"]),
    }
    task = fa.boundary(None, id="odd", schema=schema)
    row = dict(zip(schema, [[1, 2], 3, [[4, 5]], Kind.NEW, (1, 0), "2"], strict=True))
    bank = fa.Bank.from_columns(task, [row, row])
    assert bank["cell"].tolist() == [(1, 0)] * 2
    text = bank.to_pandas().to_csv(index=False)
    columns = json.loads(json.dumps(bank.to_dict()))["columns"] | {"cell": bank["cell"]}
    for table in pd.read_csv(io.StringIO(text)), pl.read_csv(io.StringIO(text)), columns:
        assert fa.Bank.from_columns(task, table).fingerprint == bank.fingerprint


@pytest.mark.parametrize(
    "shapes",
    [
        {"z": 2, "z[0]": ()},
        {"z": 2, ("z", 1): ()},
        {"z": (2, 2), ("z", 1): 3},
        {("y", 1): (), ("y", "1"): ()},
        {("y", "a", "b"): (), ("y", "a,b"): ()},
        {("y", "a", 0): (), "y[a]": ()},
    ],
)
async def test_sites_that_would_share_a_heading_are_refused(shapes):
    async def simulator():
        for name, shape in shapes.items():
            yield sample(name, dist.Normal(0, 1), shape=shape)

    with pytest.raises(InvalidValueError, match="would both have the heading"):
        await fa.compile(simulator)
    with pytest.raises(InvalidValueError, match="would both have the heading"):
        fa.boundary(None, id="clash", schema={n: support.Real(s) for n, s in shapes.items()})


REGIONS = {("r", "north"): support.Real(), ("r", "east"): support.Real(), "t": support.Real()}


@pytest.mark.parametrize(
    ("simulator", "batched"),
    [
        (lambda rng: {"r": S({"east": 2.0, "north": 1.0}), "t": 0.0}, False),
        (lambda rng: {"r": {"east": 2.0, "north": 1.0}, "t": 0.0}, False),
        (lambda rng, n: {"r": pd.DataFrame({"east": [2] * n, "north": 1}), "t": [0] * n}, True),
        (lambda rng, n: {"r": pl.DataFrame({"east": [2] * n, "north": 1}), "t": [0] * n}, True),
    ],
)
async def test_a_boundary_returns_a_stem_by_label(simulator, batched):
    bank = await fa.simulate(fa.boundary(simulator, id="r", schema=REGIONS, batched=batched), 3)
    assert bank["r"].tolist() == [[1, 2]] * 3


@pytest.mark.parametrize(
    "table", [pl.DataFrame, lambda columns: {"a": S(columns["a"]), "b": S(columns["b"])[::-1]}]
)
async def test_a_batched_boundary_keeps_its_rows_together(table):
    def simulator(rng, count):
        a = rng.normal(size=count)
        return table({"a": a, "b": 2 * a})

    schema = dict.fromkeys("ab", support.Real())
    bank = await fa.simulate(fa.boundary(simulator, id="rows", schema=schema, batched=True), 5)
    np.testing.assert_array_equal(bank["b"], 2 * bank["a"])
