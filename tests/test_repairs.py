"""Each test makes a mistake, and then does what the error says."""

import ast
import contextlib
import functools
import inspect
import io
import re
from pathlib import Path

import anyio
import numpy as np
import pandas as pd
import pytest

import foerster_async as fa
from foerster_async import call, deterministic, dist, observe, repeat, sample, support
from foerster_async.data.reader import read_observations
from tests.inference.untrained import untrained


@contextlib.contextmanager
def advises(*words, never=()):
    with pytest.raises(fa.FoersterError) as caught:
        yield
    for word in words:
        assert word in str(caught.value)
    for word in never:
        assert word not in str(caught.value)


def read(task, observed, nan="error", many=False):
    return read_observations(task.problem, observed, nan, None, many)


def sentences():
    """Every text in the package that is no docstring."""
    for path in Path(fa.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        skipped = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                skipped.update(map(id, node.values))
                yield "".join(v.value if type(v) is ast.Constant else "_" for v in node.values)
            elif type(node) is ast.Constant and id(node) not in skipped and " " in str(node.value):
                yield str(node.value)


def test_every_function_and_keyword_that_a_message_names_exists():
    checked = set()
    for text in sentences():
        pattern = r"(?<![\w.])((?:fa|dist)(?:\.[a-zA-Z]\w*)+|\w+(?=\())(?=\(([^()]*)|)"
        for path, arguments in re.findall(pattern, text):
            if "." in path or path in fa.__all__:
                found = functools.reduce(getattr, path.removeprefix("fa.").split("."), fa)
                keywords = re.findall(r"(\w+)=", arguments)
                if keywords and "_" not in keywords:
                    inspect.signature(found).bind_partial(**dict.fromkeys(keywords))
                checked.update((path, keyword) for keyword in keywords)
    assert {("compile", "hidden"), ("fa.Failures", "drop"), ("fa.load", "task")} <= checked


async def one_trial(slope):
    dose = yield sample("dose", dist.Uniform(0, 1))
    yield sample("x", dist.Normal(slope * dose, 1))
    yield sample("pair", dist.Uniform([0, 1], [2, 3]))
    yield sample("shares", dist.Dirichlet([1, 1, 1]))
    yield sample("hits", dist.Binomial([2, 5], 0.5))
    yield sample("hand", dist.Categorical({"left": 1, "right": 1}))


async def study(most=4):
    slope = yield sample("slope", dist.Normal(0, 1))
    yield sample("design", dist.Normal(0, 1), shape=(2, 2))
    yield repeat("trial", one_trial, slope, count=range(2, most + 1))


KNOWN = ["design", ("trial", "dose")]
WHOLE = {"design": [[1, 2], [3, 4]], "dose": [0.1, 0.2, 0.3], "x": [1, 2, 3]}


@pytest.fixture(scope="module")
def free():
    return anyio.run(fa.compile, study)


@pytest.fixture(scope="module")
def known():
    return anyio.run(functools.partial(fa.compile, study, targets="slope", known_inputs=KNOWN))


@pytest.mark.parametrize(
    ("short", "padded"),
    [
        ({"dose": [0.1, 0.2]}, {"dose": [0.1, 0.2, None]}),
        ({"dose": [0.1, 0.2, np.nan]}, {"dose": [0.1, 0.2, None]}),
        ({"design": [[1, 2], [3]]}, {"design": [[1, 2], [3, None]]}),
        ({"design": [[1, 2]]}, {"design": [[1, 2], None]}),
    ],
)
def test_a_gap_is_advised_only_where_one_is_taken(free, known, short, padded):
    with advises("rite None"):
        read(free, WHOLE | short)
    read(free, WHOLE | padded)
    for observed in short, padded:
        with advises("known input", "without it in known_inputs=", never=["None", "nan="]):
            read(known, WHOLE | observed)


def test_trials_that_lack_a_known_input(known):
    with advises("leave out the trials that lack it"):
        read(known, {"x": [1, 2, 3], "dose": [0.1, 0.2], "design": WHOLE["design"]})
    assert read(known, WHOLE | {"dose": [0.1, 0.2], "x": [1, 2]}).counts["trial"] == 2
    with advises("Write None"):
        read(known, WHOLE | {"x": [1, 2]})
    assert read(known, WHOLE | {"x": [1, 2, None]}).counts["trial"] == 3
    by_heading = {f"trial[dose,{i}]": [0.5, 0.5 if i < 2 else None] for i in range(3)}
    table = read(known, by_heading | {"design": [WHOLE["design"]] * 2}, many=True)
    assert table.counts["trial"].tolist() == [3, 2]


async def test_no_gap_is_advised_for_a_bank_a_simplex_or_fixed_conditionings(free):
    with advises("Give every value", never=["None"]):
        fa.Bank.from_columns(free, {"design": [[[1, 2], [3]]]})
    with advises("None in place of them all"):
        read(free, {"shares": [[0.5, 0.5, 0], [1, 0]]})
    read(free, {"shares": [[0.5, 0.5, 0], None]})
    with advises("Give it that shape", never=["None"]):
        read(free, {"design": np.zeros((3, 2))})
    with advises("conditionings='any'", never=["None"]):
        read(await fa.compile(study, conditionings=[{"design"}]), {"design": [[1, 2]]})


async def test_too_many_trials_and_too_many_observations(free):
    with advises("wider count="):
        read(free, {"x": [0] * 5})
    assert read(await fa.compile(study, args=(5,)), {"x": [0] * 5}).counts["trial"] == 5
    for table in {"slope": [1, 2]}, pd.DataFrame({"slope": [1, 2]}):
        with advises("fa.infer_many"):
            read(free, table)
        assert read(free, table, many=True).rows == 2
    trials = pd.DataFrame({"x": [1, 2]})
    with advises("use fa.infer."):
        read(free, trials, many=True)
    with advises("Make those rows agree"):
        read(free, trials.assign(slope=[1, 2]))
    assert read(free, trials.assign(slope=1)).values["slope"] == 1
    assert read(free, {**trials, "slope": 1}).counts["trial"] == 2
    with advises("{'trial': {'dose': [...]}}"):
        read(free, {"trial": [0.1, 0.2]})
    read(free, {"trial": {"dose": [0.1, 0.2]}})


def test_labels_out_of_order(free):
    shuffled = pd.DataFrame([[3, 4], [1, 2]], [1, 0])
    with advises(".sort_index()", ".to_numpy()"):
        read(free, {"design": shuffled})
    assert read(free, {"design": shuffled.sort_index()}).values["design"][0, 0, 0] == 1
    assert read(free, {"design": shuffled.to_numpy()}).values["design"][0, 0, 0] == 3
    apart = {"dose": pd.Series([0.1, 0.2], [0, 1]), "x": pd.Series([5, 6], [1, 2])}
    with advises("one DataFrame", ".to_numpy()"):
        read(free, apart)
    assert read(free, pd.DataFrame(apart), "missing").counts["trial"] == 3
    assert read(free, {key: c.to_numpy() for key, c in apart.items()}).counts["trial"] == 2


@pytest.mark.parametrize(
    ("text", "options", "repair"),
    [
        ("slope;design[0,0]\n1500;2\n", {}, {"sep": ";"}),
        ("slope\n1500,0\n", {"sep": ";"}, {"decimal": ","}),
        ("slope\n1500\n-\n", {}, {"na_values": ["-"]}),
    ],
)
def test_a_file_is_read_again_as_advised(free, text, options, repair):
    ((keyword, value),) = repair.items()
    with advises(f"{keyword}={value!r}"):
        read(free, pd.read_csv(io.StringIO(text.replace("[0,0]", "")), **options), many=True)
    frame = pd.read_csv(io.StringIO(text), **options, **repair)
    assert read(free, frame, "missing", many=True).values["slope"][0] == 1500


def test_a_title_above_the_headings(free):
    text = "Results of the study\nslope\n1.5\n"
    with advises("skiprows="):
        read(free, pd.read_csv(io.StringIO(text)), many=True)
    assert read(free, pd.read_csv(io.StringIO(text), skiprows=1)).values["slope"] == 1.5


async def test_the_schema_that_a_task_shows_is_taken_back(free):
    assert (await fa.compile(study, schema=free.schema)).schema == free.schema
    for shape in (), (4,):
        task = await fa.compile(study, schema={("trial", "dose"): support.Interval(0, 2, shape)})
        assert task.schema["trial", "dose"].support == support.Interval(0, 2, 4)
    with advises("gives it (4, 2)", "no shape"):
        await fa.compile(study, schema={("trial", "pair"): support.Real(3)})
    with advises("bounds of one trial"):
        await fa.compile(study, schema={("trial", "dose"): support.Interval(0, [1, 2, 3, 4])})


async def output(noise=None):
    t = yield sample("t", dist.Normal(0, 1))
    if noise == "measured":
        yield sample("y", dist.Normal(2 * t, 0.1))
    else:
        raw = (yield sample("raw", dist.Normal(t, 1), shape=5)) if noise else t
        yield deterministic("y", 2 * np.mean(raw))


@pytest.mark.parametrize(
    ("noise", "words", "repaired"),
    [
        (None, "sample('y', dist.Normal(value, sd))", {"args": ("measured",)}),
        ("raw", "hidden=", {"args": ("raw",), "hidden": "raw"}),
        (None, "schema={'y': fa.support.Real()}", {"schema": {"y": support.Real()}}),
    ],
)
async def test_a_derived_value_becomes_data(noise, words, repaired):
    with advises(words):
        read(await fa.compile(output, args=(noise,), targets="t"), {"y": 1})
    task = await fa.compile(output, targets="t", **repaired)
    assert read(task, {"y": 1}).values["y"] == 1
    assert np.corrcoef(*(await fa.simulate(task, 200, seed=0)).to_pandas().T.values)[0, 1] > 0.8


async def texts():
    t = yield sample("t", dist.Normal(0, 1))
    yield deterministic("y", "up" if t + (yield sample("raw", dist.Normal(0, 1))) > 0 else "down")


async def changing():
    if (yield sample("t", dist.Normal(0, 1))) > 0:
        yield sample("extra", dist.Normal(0, 1))


async def part():
    yield sample("t", dist.Normal(0, 1))


async def twice(scope=None):
    yield call(part)
    yield call(part, scope=scope)


async def implicit(shape=()):
    yield sample("t", dist.Implicit(lambda rng: rng.normal(size=3), support=support.Real(shape)))


async def with_data():
    yield observe("y", dist.Normal((yield sample("t", dist.Normal(0, 1))), 1), 0.5)


async def capped():
    yield sample("t", dist.Normal(0, 1))
    yield sample("y", dist.Exponential(rate=1))


async def sometimes_invalid():
    yield sample("y", dist.Normal(0, (yield sample("t", dist.Normal(2, 1)))))


async def rows_of(simulator, failures=None, **options):
    task = (
        fa.boundary(simulator, **options) if "id" in options else fa.compile(simulator, **options)
    )
    task = await task if inspect.isawaitable(task) else task
    return await fa.simulate(task, 300, seed=0, **({"failures": failures} if failures else {}))


T = {"id": "t", "schema": {"t": support.Real()}}
NARROW = {"schema": {"y": support.Interval(0, 1)}}
LENGTH = support.Embedding(1, fa.Encoder("length", "1", lambda text: [len(text)]))
DROP = {"failures": fa.Failures(drop=True)}


@pytest.mark.parametrize(
    ("simulator", "options", "words", "repair"),
    [
        (texts, {"hidden": "raw"}, "Finite", {"schema": {"y": support.Finite(["up", "down"])}}),
        (texts, {"hidden": "raw"}, "Embedding", {"schema": {"y": LENGTH}}),
        (texts, {"hidden": "raw"}, "hidden=", {"hidden": ["raw", "y"]}),
        (texts, {"schema": {"y": LENGTH}, "targets": "y"}, "out of targets=", {"targets": "t"}),
        (changing, {}, "fa.boundary", T),
        (twice, {}, "scope=", {"args": ("second",)}),
        (implicit, {}, "fa.support.Real((3,))", {"args": ((3,),)}),
        (with_data, T, "simulate_observed=True", {"simulate_observed": True}),
        (lambda rng: [rng.normal()], T, "project=", {"project": lambda out: {"t": out[0]}}),
        (capped, NARROW, "widen the support", {"schema": {"y": support.Positive()}}),
        (capped, NARROW, "fa.Failures(drop=True)", DROP),
        (sometimes_invalid, {}, "fa.Failures(drop=True)", DROP),
        (part, {"known_inputs": "t"}, "known_inputs=", {"known_inputs": ()}),
    ],
)
async def test_a_simulator_gives_rows_once_repaired(simulator, options, words, repair):
    with advises(words):
        await rows_of(simulator, **options)
    assert len(await rows_of(simulator, **options | repair)) > 100


async def test_a_store_goes_on_as_advised(tmp_path):
    task = await fa.compile(part)
    first = await fa.simulate(task, 5, seed=1, store=tmp_path / "rows")
    with advises("Leave seed= out"):
        await fa.simulate(task, 9, seed=2, store=tmp_path / "rows")
    again = await fa.simulate(task, 9, store=tmp_path / "rows")
    np.testing.assert_array_equal(again["t"][:5], first["t"])


async def test_rows_and_models_of_other_tasks(tmp_path):
    task, other = [await fa.compile(texts, schema={"y": LENGTH}, version=v) for v in (1, 2)]
    bank = await fa.simulate(task, 60, seed=0)
    with advises("fa.Bank.from_columns(task, bank.columns)"):
        await untrained(other, bank=bank)
    fitted = await untrained(other, bank=fa.Bank.from_columns(other, bank.columns))
    await fa.save(fitted, tmp_path / "model")
    with advises("without task="):
        await fa.load(tmp_path / "model", task=task)
    bare = await fa.load(tmp_path / "model")
    with advises("Load the model with task=", "features themselves"):
        read(bare, {"y": "up"})
    whole = await fa.load(tmp_path / "model", task=other)
    assert read(bare, {"y": [2.0]}).values["y"] == read(whole, {"y": "up"}).values["y"]


async def test_a_hidden_site_is_left_out():
    task = await fa.compile(output, args=("raw",), hidden="raw")
    for heading in "raw", "raw[0]":
        with advises("hidden", "Leave it out"):
            read(task, {heading: 1, "y": 1})
