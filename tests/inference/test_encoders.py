import collections

import numpy as np
import pandas as pd
import pytest

import foerster_async as fa
from foerster_async import deterministic, dist, sample, support
from foerster_async.data import encoding
from foerster_async.data.reader import read_observations


class Counting:
    """It gives one array each time, as a runtime with an output buffer does."""

    def __init__(self, scale=1):
        self.calls, self.scale, self.buffer = collections.Counter(), scale, np.zeros(2)

    def __call__(self, text):
        self.calls[text] += 1
        self.buffer[:] = self.scale * int(text), 1
        return self.buffer

    def embedding(self):
        return support.Embedding(2, fa.Encoder("number", "1", self))


async def report():
    k = yield sample("k", dist.Categorical(np.ones(100)))
    yield deterministic("text", str(k))


def one_report(rng):
    k = int(rng.integers(100))
    return {"k": k, "text": str(k)}


def many_reports(rng, count):
    k = rng.integers(100, size=count)
    return {"k": k, "text": list(map(str, k))}


@pytest.mark.parametrize("simulator", [report, one_report, many_reports])
async def test_each_distinct_text_of_a_simulation_is_encoded_once(simulator):
    encode = Counting()
    schema = {"k": support.Count(), "text": encode.embedding()}
    if simulator is report:
        task = await fa.compile(report, schema=schema)
    else:
        task = fa.boundary(simulator, id="r", schema=schema, batched=simulator is many_reports)
    encode.calls.clear()
    bank = await fa.simulate(task, 3000, seed=0)
    np.testing.assert_array_equal(bank["text"][:, 0], bank["k"])
    assert encode.calls == dict.fromkeys(map(str, range(100)), 1)


def test_sites_share_the_texts_of_one_encoder_and_not_of_another():
    encode, other = Counting(), Counting(scale=10)
    schema = {("text", i): encode.embedding() for i in range(2)}
    schema |= {"title": other.embedding(), "k": support.Count()}
    table = {"text": [["1", "2"], ["2", "1"]], "title": pd.Series(["1", "1"]), "k": [0, 0]}
    bank = fa.Bank.from_columns(fa.boundary(None, id="r", schema=schema), table)
    assert bank["text"][..., 0].tolist() == [[1, 2], [2, 1]]
    assert bank["title"][:, 0].tolist() == [10, 10]
    assert (encode.calls, other.calls) == ({"1": 1, "2": 1}, {"1": 1})


def test_a_full_memo_forgets_the_texts_that_it_used_longest_ago(monkeypatch):
    monkeypatch.setattr(encoding, "REMEMBERED_BYTES", 1000)
    encode, texts = Counting(), [text for k in (*range(1, 9), 1) for text in ("0", str(k))]
    features = encoding.embed("text", texts, encode.embedding(), None)
    assert features[:, 0].tolist() == list(map(int, texts))
    assert (encode.calls["0"], encode.calls["1"]) == (1, 2)


@pytest.mark.parametrize("raw", [{"a": 3, "b": 4}, pd.Series({"b": 4, "a": 3})])
def test_an_encoder_gets_a_mapping_or_a_series_as_it_is(raw):
    encoder = fa.Encoder("fields", "1", lambda record: [record["a"], record["b"]])
    schema = {"t": support.Real(), "record": support.Embedding(2, encoder)}
    problem = fa.boundary(None, id="r", schema=schema).problem
    for given, many in (
        ({"record": raw}, False),
        ([{"record": raw}], True),
        ({"record": [raw]}, True),
    ):
        table = read_observations(problem, given, "error", None, many)
        assert table.values["record"].tolist() == [[3, 4]]


async def test_raw_values_that_look_like_features_are_refused():
    schema = {"t": support.Real(), "x": support.Embedding(3, fa.Encoder("sums", "1", np.cumsum))}
    task = fa.boundary(lambda rng: {"t": 0.0, "x": rng.normal(size=3)}, id="r", schema=schema)
    with pytest.raises(fa.UnsupportedError, match=r"'x'.*could be either"):
        await fa.simulate(task, 2)
