"""Grouped data reach the same table in every form, and what is ambiguous is refused by name."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import foerster_async as fa
from foerster_async import support
from foerster_async.data.ordering import in_canonical_order, in_given_order
from foerster_async.data.reader import read_observations
from foerster_async.parsing import arrangement
from foerster_async.parsing.design import Design
from tests.data.studies import (
    CONC,
    DOSE,
    READING,
    SUBJECT,
    TIME,
    X,
    contents,
    labels,
    read,
    study,
    task_of,
)

STUDY = study()
COLUMNS = {
    "subject": ["S10", "S2", "S10", "S1", "S10", "S1"],
    "dose": [30, 20, 30, 10, 30, 10],
    "time": [1, 2, 3, 4, 5, 6],
    "conc": [0.1, 0.2, None, 0.4, 0.5, 0.6],
}
FRAME = pd.DataFrame(COLUMNS).convert_dtypes()
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
NAMES, DOSES = ["S1", "S2", "S10"], [10, 20, 30]
TIMES, CONCS = [[4, 6], [2], [1, 3, 5]], [[0.4, 0.6], [0.2], [0.1, None, 0.5]]
TRUTH = {DOSE: DOSES, TIME: TIMES, CONC: CONCS}
SUBJECTS = [
    {"dose": dose, "reading": {"time": time, "conc": conc}}
    for dose, time, conc in zip(DOSES, TIMES, CONCS, strict=True)
]
READINGS, BY_SUBJECT = FRAME.drop(columns="dose"), dict(zip(NAMES, DOSES, strict=True))
FRAMES = [FRAME[FRAME["subject"] == name] for name in NAMES]

LABELLED = {
    "pandas": FRAME,
    "categories": FRAME.astype({"subject": "category"}),
    "index": FRAME.set_index("subject"),
    "two levels of index": FRAME.set_index(["subject", "dose"]),
    "polars": pl.DataFrame(COLUMNS),
    "polars categories": pl.DataFrame(COLUMNS).cast({"subject": pl.Categorical}),
    "arrow": pa.table(COLUMNS),
    "columns": COLUMNS,
    "series": {**FRAME},
    "series in other orders": {**FRAME, "conc": FRAME["conc"][::-1]},
    "series with an index": {**FRAME.set_index("subject")},
    "records": RECORDS,
    "under the plate": {"subject": FRAME},
    "records under the plate": {"subject": RECORDS},
    "under the inner plate": {"reading": FRAME},
    "whole names": FRAME.rename(columns={"dose": "subject[dose]", "time": "reading[time]"}),
    "spaces": FRAME.assign(subject=["S10", " S2", "S10 ", "S1", "S10", "S1"]).add_prefix(" "),
    "unused columns": FRAME.assign(site="north", **{"Unnamed: 0": 1}),
    "a dose on one row only": FRAME.assign(dose=pd.array([30, 20, None, 10, None, None])),
    "blank rows": FRAME.reindex(range(-1, 8)),
    "two tables": {
        "subject": pd.DataFrame({"subject": NAMES, "dose": DOSES})[::-1],
        "reading": READINGS,
    },
    "a series beside": {**READINGS, "dose": pd.Series(BY_SUBJECT)[::-1]},
    "a named index beside": {"reading": READINGS, "dose": FRAME.groupby("subject")["dose"].max()},
    "a mapping beside": {"reading": READINGS, "dose": BY_SUBJECT},
    "a table each": {"subject": FRAMES[::-1]},
    "by label": {"subject": dict(zip(NAMES, SUBJECTS, strict=True))},
    "tables by label": {
        "subject": dict(list(FRAME.drop(columns="subject").groupby(FRAME.subject)))
    },
    "labelled records": [{"subject": n} | s for n, s in zip(NAMES, SUBJECTS, strict=True)][::-1],
    "lists in cells": pl.DataFrame(COLUMNS).group_by("subject", "dose").agg("time", "conc"),
    "lists beside labels": {"subject": NAMES, "dose": DOSES, "time": TIMES, "conc": CONCS},
}
UNLABELLED = {
    "lists": {"dose": DOSES, "time": TIMES, "conc": CONCS},
    "whole names": TRUTH,
    "nested": {"subject": {"dose": DOSES, "reading": {"time": TIMES, "conc": CONCS}}},
    "short nested": {"subject": {"dose": DOSES, "time": TIMES, "conc": CONCS}},
    "members": {"subject": SUBJECTS},
    "members with tables": {
        "subject": [s | {"reading": pl.DataFrame(s["reading"])} for s in SUBJECTS]
    },
    "members with records": {
        "subject": [s | {"reading": pl.DataFrame(s["reading"]).to_dicts()} for s in SUBJECTS]
    },
    "a table each": {"subject": [frame.drop(columns="subject") for frame in FRAMES]},
    "series in other orders": {
        "dose": DOSES,
        "time": [frame["time"] for frame in FRAMES],
        "conc": [frame["conc"][::-1] for frame in FRAMES],
    },
}
FORMS = LABELLED | {f"unlabelled {name}": form for name, form in UNLABELLED.items()}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_holds_the_same_study(form):
    table = read(STUDY, FORMS[form])
    assert contents(STUDY, table) == TRUTH
    assert table.lengths == {SUBJECT: 3, READING: 3}
    assert table.counts[READING].tolist() == [[2, 1, 3]]
    assert table.values[CONC].shape == (1, *STUDY.problem.resized(table.lengths).schema[CONC].shape)
    assert labels(STUDY, table, SUBJECT) == (NAMES if form in LABELLED else [0, 1, 2])


@pytest.mark.parametrize("form", FORMS)
def test_several_studies_keep_their_own_counts_and_labels(form):
    other = {"subject": [8, 7, 7, 7, 7], "dose": [2, 1, 1, 1, 1], "time": [0, 1, 2, 3, 4]}
    table = read(STUDY, [other, FORMS[form]], many=True)
    assert contents(STUDY, table, 0) == {DOSE: [1, 2], TIME: [[1, 2, 3, 4], [0]]}
    assert contents(STUDY, table, 1) == TRUTH
    assert table.counts[READING].tolist() == [[4, 1, 0], [2, 1, 3]]
    assert labels(STUDY, table, SUBJECT, 0) == [7, 8]
    assert table.exists(STUDY.problem, X).sum((1, 2, 3)).tolist() == [10, 12]


@pytest.mark.parametrize("form", FORMS)
def test_a_design_is_read_as_an_observation_is(form):
    subject, reading = (plate.axis for plate in STUDY.problem.plates)
    for given, copies in (FORMS[form], 1), ([FORMS[form]] * 2, 2):
        design = Design(given)
        assert design.examples(DOSE, (subject,)).values.tolist() == [DOSES] * copies
        times = design.examples(TIME, (subject, reading))
        assert times.values[times.exists].tolist() == [4, 6, 2, 1, 3, 5] * copies
        assert [counts[0].tolist() for counts in times.counts] == [3, [2, 1, 3]]
        assert set(times.values.flat) == set(COLUMNS["time"])


def test_vectors_labels_and_shared_values_in_a_design():
    subject, reading = (plate.axis for plate in STUDY.problem.plates)
    frame = FRAME.assign(arm=list("babbbb"), heat=20.5, **{"x[1]": range(6), "x[0]": 9})
    lists = [record | {"x": [9, row]} for row, record in enumerate(RECORDS)]
    for given in frame, lists:
        found = Design(given).examples(X, (subject, reading))
        assert found.values[found.exists].tolist() == [[9, row] for row in (3, 5, 1, 0, 2, 4)]
    assert Design(frame).examples((SUBJECT, "arm"), (subject,)).values.tolist() == [list("bab")]
    for given in frame, frame.to_dict("records"), {"heat": 20.5}:
        assert Design(given).examples("heat", ()).values.tolist() == [20.5]
    assert Design([{"heat": 1}, {"heat": 2}]).examples("heat", ()).values.tolist() == [1, 2]
    assert Design(frame).examples("time", ()).values.tolist() == [COLUMNS["time"]]


@pytest.mark.parametrize(
    ("design", "words"),
    [
        (FRAME.drop(columns="time"), "no values for.*'time'.*'conc'"),
        (FRAME.drop(columns="subject"), "add a column 'subject'"),
        (FRAME.assign(time=[1, 2, np.nan, 4, 5, 6]), "missing for subject 'S10', reading at pos"),
        (FRAME.assign(time=["1,5", "2,5", "3", "4", "5", "6"]), "decimal=','"),
        (FRAME.assign(time=["1.5", "2.5", "-", "4", "5", "6"]), r"na_values=\['-'\]"),
        (FRAME.assign(time=pd.date_range("2020", periods=6)), "Convert it"),
        (FRAME.rename(columns={"time": "time[1]"}), r"counted from zero.*time\[0\]"),
    ],
)
def test_a_faulty_design_is_refused_by_name(design, words):
    with pytest.raises(fa.FoersterError, match=words):
        Design(design).examples(TIME, tuple(plate.axis for plate in STUDY.problem.plates))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (
            FRAME.assign(dose=[30, 20, 31, 10, 30, 10]),
            "'dose'.* for subject 'S10' is 3[01].* 3[01]",
        ),
        (FRAME.assign(sigma=[1, 1, 1, 1, 1, 2]), "'sigma' is 1 in one row and 2 in another"),
        (FRAME.drop(columns="subject"), "add a column 'subject'"),
        (FRAME.rename(columns={"subject": "id"}), "add a column 'subject'"),
        (FRAME.rename(columns={"conc": "Conc"}), "'Conc'. Did you mean 'conc'"),
        (FRAME.rename(columns={"conc": "mg/l"}), r"no values for.*\['mg/l'\].*rename it 'conc'"),
        (FRAME.assign(subject=["a", None, *"abab"]), "Row 1 .* no 'subject'.*ffill"),
        (FRAME.assign(subject="a", dose=1), "1 trial, and the repeat 'subject' allows 2 to 20"),
        (pd.concat([FRAME] * 3), "for subject 'S10' has 9 members.*'reading'.* allows 1 to 8"),
        (FRAME.assign(time=pd.array([1, None, 3, 4, 5, 6])), "missing for subject 'S2'"),
        (pd.DataFrame(COLUMNS), "'conc'.* for subject 'S10', reading at position 1 has NaN"),
        (FRAME.assign(conc=[1, -1, 1, 1, 1, 1]), "for subject 'S2'.*positive.*-1"),
        (FRAME.assign(reading=[1, 1, 2, 1, 1, 2]), "Rows 0 and 4 both have the reading 1"),
        (FRAME.assign(**{"x[2]": 1}), r"counted from zero, 'x\[0\]' to 'x\[1\]'"),
        (FRAME.assign(x=1), r"'x'.*expected shape \(2,\) for each reading"),
        (FRAME.assign(mu=1), "'mu' is a target"),
        (FRAME.assign(subject=[1, [2], 1, 2, 1, 2]), "group labels.*'list'"),
        (FRAME[:0], "has 0 trials, and the repeat 'subject'"),
        (COLUMNS | {"conc": [1, 2]}, "different lengths"),
        ({"reading": READINGS, "dose": DOSES}, "'dose'.* has no labels"),
        ({"reading": READINGS, "dose": {"S1": 1, "S2": 2}}, "missing for subject 'S10'"),
        ({"subject": [FRAME, FRAME]}, "one member.*labels 'S1' and 'S2'"),
        (TRUTH | {CONC: [[1, 2], [3, 4], [5, 6, 7]]}, "subject at position 1 has 2.* has 1"),
        (TRUTH | {TIME: [[1], [], [2]], CONC: None}, "position 1 has 0 members"),
        ({**COLUMNS, "noise": 0.5}, "unknown name 'noise'"),
    ],
)
def test_a_faulty_study_is_refused_by_name(given, words):
    with pytest.raises(fa.FoersterError, match=words):
        read(STUDY, given)


def test_one_long_table_is_not_many_data_sets():
    with pytest.raises(fa.FoersterError, match=r"use fa\.infer\. For several, give a list"):
        read(STUDY, FRAME, many=True)
    columns = {heading: [column, column] for heading, column in COLUMNS.items()}
    assert contents(STUDY, read(STUDY, columns, many=True), 1) == TRUTH


def test_shared_sites_and_vectors():
    vectors = {"x[1]": [1, 2, 3, 4, 5, 6], "x[0]": [0, 0, 0, 0, None, 0]}
    listed = {"x": [list(pair) for pair in zip(vectors["x[0]"], vectors["x[1]"], strict=True)]}
    x = [[[0, 4], [0, 6]], [[0, 2]], [[0, 1], [0, 3], [None, 5]]]
    for columns in vectors, listed:
        table = COLUMNS | columns
        for given in (
            table | {"sigma": 0.5},
            table | {"sigma": [0.5] * 6},
            pl.DataFrame(table | {"sigma": 0.5}),
            pl.DataFrame(table | {"sigma": 0.5}).to_dicts(),
            {"subject": pl.DataFrame(table), "sigma": 0.5},
        ):
            assert contents(STUDY, read(STUDY, given)) == TRUTH | {"sigma": 0.5, X: x}


def test_a_shared_vector_and_a_series_for_each_subject():
    day = ("subject", "day")
    task = task_of(
        {"w": support.Real(2), (*day, "y"): support.Real()},
        {"subject": (range(1, 5), False), day: (range(1, 5), True)},
    )
    frame = pd.DataFrame({"subject": list("babb"), "day": [9, 4, 2, 5], "y": [3, 7, 1, 2]})
    for shared in {"w[0]": 5, "w[1]": 6}, {"w": [[5, 6]] * 4}:
        table = read(task, frame.assign(**shared))
        assert contents(task, table) == {"w": [5, 6], (*day, "y"): [[7], [1, 2, 3]]}
        assert labels(task, table, day) == [[4], [2, 5, 9]]


def test_labels_that_went_through_a_file_name_the_same_groups():
    frame = FRAME.assign(subject=[10, 2, 10, 1, 10, 1])
    mixed = frame.assign(subject=[10.0, "2", "10", 1, 10, np.int8(1)])
    for given in frame, frame.astype({"subject": float}), frame.astype({"subject": str}), mixed:
        table = read(STUDY, given)
        assert contents(STUDY, table) == TRUTH
        assert list(map(str, labels(STUDY, table, SUBJECT))) == ["1", "2", "10"]


def test_the_sites_of_another_model_are_skipped():
    given = {"subject": FRAME, "heat": 3, "wind[0]": 1}
    table = read_observations(STUDY.problem, given, "error", None, False, ignored=["heat", "wind"])
    assert contents(STUDY, table) == TRUTH


DAYS = task_of({("day", "y"): support.Real()}, {"day": (range(1, 99), True)})
DATES = [datetime.date(2020, 1, 10), datetime.date(2019, 12, 31), datetime.date(2020, 1, 9)]


@pytest.mark.parametrize(
    "days",
    [
        [10, -1, 9],
        ["10", "0.5", "9"],
        ["day 10", "day 1", "day 9"],
        DATES,
        pd.to_datetime(DATES).as_unit("ns"),
        list(map(str, DATES)),
    ],
)
def test_a_column_named_for_a_scan_orders_its_steps(days):
    frame = pd.DataFrame({"day": days, "y": [3, 1, 2]})
    for given in frame, frame.set_index("day"), frame.set_index("day")["y"]:
        table = read(DAYS, given)
        assert contents(DAYS, table) == {("day", "y"): [1, 2, 3]}
    assert str(labels(DAYS, table, "day")[0]) == str(days[1])[:10]
    assert contents(DAYS, read(DAYS, frame[["y"]])) == {("day", "y"): [3, 1, 2]}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"day": ["Mon", "Tue"], "y": [1, 2]}, "no clear order"),
        ({"day": ["01/02/2020", "02/01/2020"], "y": [1, 2]}, "no clear order"),
        ({"day": ["-3 h", "-2 h"], "y": [1, 2]}, "no clear order"),
        ({"day": ["day -3", "day -2"], "y": [1, 2]}, "no clear order"),
        ({"y": pd.Series([1, 2], pd.period_range("2020-01", periods=2, freq="M")[::-1])}, "order"),
        ({"Day": [2, 1], "y": [1, 2]}, "Did you mean 'day'"),
        ({"day": [1, 1], "y": [1, 2]}, "both have the day 1"),
        ({"y": pd.Series([1, 2, 3], pd.to_datetime(DATES))}, "out of order"),
    ],
)
def test_steps_with_no_clear_order_are_refused(given, words):
    with pytest.raises(fa.FoersterError, match=words):
        read(DAYS, given)


def test_a_site_that_shares_its_plates_name_orders_nothing():
    task = task_of({("y", "y"): support.Real()}, {"y": (range(1, 9), True)})
    for given in {"y": {"y": [3, 1, 3]}}, {"y": [3, 1, 3]}, pd.DataFrame({"y": [3, 1, 3]}):
        assert contents(task, read(task, given)) == {("y", "y"): [3, 1, 3]}


ROOM, PUPIL = ("school", "room"), ("school", "room", "pupil")
SCHOOLS = task_of(
    {(*ROOM, "size"): support.Count(), (*PUPIL, "grade"): support.Finite("abc")},
    dict.fromkeys(["school", ROOM, PUPIL], (range(1, 30), False)),
)


@pytest.mark.parametrize("seed", range(10))
def test_three_levels_in_any_row_order_match_a_plain_grouping(seed):
    rng = np.random.default_rng(seed)
    schools, rooms = rng.integers(4, size=(2, int(rng.integers(1, 40))))
    grades = rng.choice(list("abc"), len(rooms))
    frame = pd.DataFrame(
        {"school": schools, "room": rooms, "size": schools + rooms, "grade": grades}
    )
    frame = pl.read_csv(io.StringIO(frame.to_csv(index=False))) if seed % 2 else frame
    groups = [[(s, r) for r in sorted(set(rooms[schools == s]))] for s in sorted(set(schools))]
    truth = {
        (*ROOM, "size"): [[s + r for s, r in school] for school in groups],
        (*PUPIL, "grade"): [
            [grades[(schools == s) & (rooms == r)].tolist() for s, r in school] for school in groups
        ],
    }
    table, problem = read(SCHOOLS, frame), SCHOOLS.problem
    assert contents(SCHOOLS, table) == contents(SCHOOLS, read(SCHOOLS, truth)) == truth
    assert labels(SCHOOLS, table, "room") == [[r for _, r in school] for school in groups]
    assert contents(SCHOOLS, table.padded(problem)) == truth
    assert table.padded(problem).trimmed(problem).lengths == table.lengths

    order = rng.permutation(len(rooms))
    shuffled = read(SCHOOLS, frame[order] if seed % 2 else frame.iloc[order])
    one, other = (in_canonical_order(problem, each) for each in (table, shuffled))
    assert contents(SCHOOLS, one) == contents(SCHOOLS, other)
    restored, columns = in_given_order(problem, one, one.values)
    assert contents(SCHOOLS, restored) == truth
    assert all(np.array_equal(columns[name], table.values[name]) for name in truth)


def test_a_bank_of_studies_keeps_each_groups_count():
    task = task_of(
        {"mu": support.Real(), DOSE: support.Real(), TIME: support.Real()},
        {SUBJECT: (range(2, 5), False), READING: (range(1, 5), False)},
    )
    small = {"mu": 2, "dose": [1, 2], "time": [[7], [8, 9]]}
    bank = fa.Bank.from_columns(task, [FRAME.assign(mu=1), small])
    assert bank.counts[READING].tolist() == [[2, 1, 3, 0], [1, 2, 0, 0]]
    assert bank[TIME].compressed().tolist() == [4, 6, 2, 1, 3, 5, 7, 8, 9]
    padded = {name: np.ma.filled(column, np.nan) for name, column in bank.columns.items()}
    for again in bank.columns, bank.to_pandas(), bank.to_dict()["columns"], padded:
        assert fa.Bank.from_columns(task, again).fingerprint == bank.fingerprint
    with pytest.raises(fa.FoersterError, match="empty or NaN for subject at position 1, reading"):
        fa.Bank.from_columns(task, [small | {"time": [[7], [None, 9]]}])


def test_counts_too_uneven_to_pad_are_refused(monkeypatch):
    monkeypatch.setattr(arrangement, "MOST_PADDING", 2)
    with pytest.raises(fa.FoersterError, match=r"too uneven.*adds 3 members"):
        read(STUDY, FRAME)
