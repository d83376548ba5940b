import numpy as np
import pytest

from foerster_async.data.layout import CONTEXT, FREE, KNOWN, TARGET, PlateSlots
from foerster_async.data.masks import MaskSampler
from tests.networks.layouts import layout_of

SERIES = layout_of((TARGET, (2,), 0), (FREE, (14,), 0))


def masks(layout, rows=20_000, conditionings=None, whole=()):
    return MaskSampler(layout, conditionings, whole).draw(np.random.default_rng(0), rows)


def test_roles_and_whole_sets_are_respected():
    layout = layout_of((TARGET, (), 0), (KNOWN, (2,), 0), (FREE, (5,), 0), (CONTEXT, (4,), 0))
    observed, _ = masks(layout, whole=(np.array([4, 5, 6]),))
    assert not observed[:, 0].any() and observed[:, 1:3].all()
    for together in (observed[:, 4:7], observed[:, 8:]):
        assert (together == together[:, :1]).all()
        assert 0.3 < together.mean() < 0.9
    assert len(np.unique(observed, axis=0)) == 2**4


@pytest.mark.parametrize(
    ("pattern", "least"),
    [
        ("11111111111111", 0.3),
        ("00000000000000", 0.02),
        ("10101010101010", 0.005),
        ("11110000111111", 0.0005),
        ("11111111100000", 0.002),
        ("11111111111011", 0.002),
        ("00100000000000", 0.0005),
    ],
)
def test_common_patterns_are_common(pattern, least):
    observed, _ = masks(SERIES)
    assert (observed[:, 2:] == [digit == "1" for digit in pattern]).all(1).mean() > least


def test_kinds_name_their_rows():
    observed, kind = masks(SERIES)
    names = np.array(MaskSampler(SERIES, None, ()).kinds)[kind]
    assert observed[names == "all", 2:].all() and not observed[names == "none"].any()
    assert (np.diff(observed[names == "prefix", 2:].astype(int)) <= 0).all()


def test_parallel_series_often_share_their_gaps():
    observed, _ = masks(layout_of((TARGET, (), 0), (FREE, (20,), 0), (FREE, (20,), 0)))
    first, second = observed[:, 1:21], observed[:, 21:]
    assert ((first == second).all(1) & first.any(1) & ~first.all(1)).mean() > 0.08


def test_without_targets_every_question_is_asked_and_none_is_empty():
    observed, _ = masks(layout_of(*[(FREE, (), 0)] * 3))
    found, counts = np.unique(observed, axis=0, return_counts=True)
    assert len(found) == 7 and not observed.all(1).any()
    assert counts.min() > 0.03 * len(observed)


def test_fixed_conditionings_are_the_only_masks():
    allowed = np.array([np.arange(16) >= 2, np.arange(16) >= 9])
    observed, kind = masks(SERIES, 100, allowed)
    assert set(kind) == {0, 1} and (observed == allowed[kind]).all()


def test_trials_come_in_every_count_with_occasional_gaps():
    members = 1 + np.arange(400).reshape(2, 200).T
    variables = (TARGET, (), 0), (KNOWN, (200,), 0), (FREE, (200,), 0)
    layout = layout_of(*variables, plates=(PlateSlots(members, fewest=5),))
    observed = masks(layout)[0] & MaskSampler(layout, None).members(
        np.random.default_rng(1), 20_000
    )
    present, answered = observed[:, 1:201], observed[:, 201:]
    counts = present.sum(1)
    assert set(counts) == set(range(5, 201))
    assert (counts <= 10).mean() > 0.1 and (counts == 200).mean() > 0.03
    assert not (answered & ~present).any()
    assert 0.1 < (present & ~answered).any(1).mean() < 0.4
