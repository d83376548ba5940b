"""`fa.between` and `Sequence` in observations and banks."""

import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import foerster_async as fa
from foerster_async import support
from foerster_async.data.ordering import in_canonical_order
from foerster_async.data.reader import read_observations
from tests.data.studies import CONC, contents, read, study, task_of

WEEKS, NAN, INF = ("patient", "weeks"), np.nan, np.inf
TRIAL = task_of(
    {
        "t": support.Real(),
        "k": support.Count(),
        "x": support.Real(3),
        "die": support.Finite([1, 2, 6]),
        "hand": support.Finite("lr"),
        "shares": support.Simplex(2),
        ("patient", "treated"): support.Finite([0, 1]),
        WEEKS: support.Positive(),
    },
    {"patient": (range(1, 9), False)},
    targets=("t",),
)
CSV = "treated,weeks,relapsed\n0,1,1\n1,10,0\n0,22,1\n1,6,0\n"


def test_censored_times_from_a_table():
    frame = pd.read_csv(io.StringIO(CSV)).set_axis([7, 3, 5, 1])
    listed = [1, fa.between(10, INF), 22, fa.between(6, None)]
    polars = pl.read_csv(io.StringIO(CSV))
    limit = polars.select(pl.when(pl.col("relapsed") == 1).then("weeks")).to_series()
    for given in (
        frame.assign(weeks=fa.between(frame.weeks, np.where(frame.relapsed, frame.weeks, INF))),
        frame.assign(
            weeks=fa.between(frame.weeks, frame.weeks.where(frame.relapsed > 0, INF)[::-1])
        ),
        frame.assign(weeks=listed),
        frame.assign(weeks=listed).to_dict("records"),
        {"weeks": listed},
        {**polars.to_dict(), "weeks": fa.between(polars["weeks"], limit)},
        polars.with_columns(weeks=pl.Series(listed, dtype=pl.Object)),
    ):
        table = read(TRIAL, given)
        assert contents(TRIAL, table)[WEEKS] == [1, None, 22, None]
        truth = [[NAN, 10, NAN, 6]], [[NAN, INF, NAN, INF]]
        np.testing.assert_array_equal(table.bounds[WEEKS], truth)
    ordered = in_canonical_order(TRIAL.problem, table)
    assert (np.isnan(ordered.bounds[WEEKS][0]) == ordered.present[WEEKS]).all()
    assert np.isnan(table.padded(TRIAL.problem).bounds[WEEKS][1][0, 4:]).all()


def test_intervals_as_values_elements_and_cells_of_many_rows():
    rows = [
        {"k": fa.between(6, INF), "x": [1, fa.between(-INF, 0), None]},
        {"k": fa.between(2, 2), "x[2]": fa.between(1, 2), "die": fa.between(2, 6)},
        {"k": fa.between(None, None)},
    ]
    table = read(TRIAL, rows, many=True)
    assert [contents(TRIAL, table, row) for row in range(3)] == [
        {"x": [1, None, None]},
        {"k": 2},
        {},
    ]
    np.testing.assert_array_equal(table.bounds["k"], [[6, NAN, NAN], [INF, NAN, NAN]])
    np.testing.assert_array_equal(table.bounds["x"][1][:2], [[NAN, 0, NAN], [NAN, NAN, 2]])
    np.testing.assert_array_equal(table.part(slice(1, 2)).bounds["die"], [[2], [6]])


def test_an_interval_follows_its_row_to_its_group():
    given = {"subject": list("bab"), "dose": [1] * 3, "time": [1, 2, 3]}
    table = read(study(), given | {"conc": [4, 5, fa.between(0, 0.1)]})
    np.testing.assert_array_equal(table.bounds[CONC][1], [[[NAN, NAN], [NAN, 0.1]]])
    with pytest.raises(fa.FoersterError, match=r"'time'.* known input.*fa\.between"):
        read(study(), given | {"time": [1, 2, fa.between(3, 4)]})


@pytest.mark.parametrize(
    ("ends", "words"),
    [
        ((2, 1), "lower end first"),
        (([0, 3], 2), r"between\(3.0, 2.0\) at index 1"),
        ((1, NAN), "One end is NaN"),
        ((INF, INF), "No number"),
        (("1", 2), "low must be a number"),
        ((np.array([1, 2], "timedelta64[ns]"), INF), "low must be a number"),
        (([1, 2], [3, 4, 5]), "one shape"),
    ],
)
def test_faulty_ends_are_refused(ends, words):
    with pytest.raises(fa.FoersterError, match=words):
        fa.between(*ends)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"weeks": [1, fa.between(-3, -1)]}, "position 1: expected a positive.*-3.0 and -1.0"),
        ({"k": fa.between(1.2, 1.8)}, "'k'.*whole number"),
        ({"die": fa.between(3, 5)}, "'die'.*one of 1, 2, 6"),
        ({"hand": fa.between(0, 1)}, "'hand'.*one of 'l', 'r'"),
        ({"shares": [0.5, fa.between(0, 1)]}, "'shares' is only given whole"),
        ({"t": fa.between(0, 1)}, "'t' is a target"),
        ({"weeks": ["3", "6+"]}, r"use fa\.between"),
    ],
)
def test_intervals_that_cannot_hold_are_refused(given, words):
    with pytest.raises(fa.FoersterError, match=words):
        read(TRIAL, given)


def test_a_reader_that_would_ignore_an_interval_refuses_it():
    with pytest.raises(fa.FoersterError, match=r"'k'.*between\(1.0, 2.0\).*Only fa\.infer"):
        read_observations(TRIAL.problem, {"k": fa.between(1, 2)}, "error", None, False)


EVENTS = support.Sequence(support.Positive(), most=4)
MINES = task_of({"rate": support.Positive(), "date": EVENTS}, {})


@pytest.mark.parametrize("items", [[], [2.5], [3.0, 1.0, 2.0], [1.0, 2.0, 3.0, 4.0]])
def test_a_list_of_any_length_in_any_container(items):
    padded = [*items, *[NAN] * (4 - len(items))]
    frame = pd.DataFrame({"date": items}, range(len(items), 0, -1), dtype=float)
    forms = items, tuple(items), np.array(padded), frame["date"], pl.Series(items, dtype=pl.Float64)
    for given in *({"date": form} for form in forms), frame:
        table = read(MINES, given)
        np.testing.assert_array_equal(table.values["date"], [padded])
        assert table.present["date"].all()


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([1] * 5, "'date' has 5 items.*most=4"),
        ([1, None, 2], "'date' has a gap or NaN at index 1"),
        ([1, NAN], "'date' has a gap or NaN at index 1"),
        ([1, -2], "'date' at index 1.*positive"),
        (3.0, "'date': expected a list"),
        (["a"], "'date'.*Convert text"),
    ],
)
def test_a_faulty_list_is_refused_by_name(items, words):
    with pytest.raises(fa.FoersterError, match=words):
        read(MINES, {"date": items})


def test_lists_in_groups_and_lists_left_out():
    task = task_of(
        {"t": support.Real(), ("cell", "spikes"): EVENTS}, {"cell": (range(1, 9), False)}
    )
    table = read(task, {"cell": ["b", "a", "c"], "spikes": [[1, 2], [], None]})
    assert table.present["cell", "spikes"].all(-1).tolist() == [[True, True, False]]
    assert EVENTS.lengths(table.values["cell", "spikes"]).tolist() == [[0, 2, 0]]
    bank = fa.Bank.from_columns(task, [{"t": 0, "spikes": [[1, 2], []]}])
    assert bank.to_dict()["columns"]["cell[spikes]"] == [[[1, 2], [], *[None] * 6]]


def test_a_bank_takes_and_gives_lists():
    lists = [[1.0, 2.0], [], [3.0, 1.0, 4.0, 1.5]]
    bank = fa.Bank.from_columns(MINES, {"rate": [1, 2, 3], "date": lists})
    assert [row.tolist() for row in bank["date"]] == lists
    columns = json.loads(json.dumps(bank.to_dict()))["columns"]
    assert columns["date"] == lists
    for again in columns, bank.to_pandas(), bank.columns, pl.DataFrame(columns):
        assert fa.Bank.from_columns(MINES, again).fingerprint == bank.fingerprint
