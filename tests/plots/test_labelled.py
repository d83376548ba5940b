"""Pictures and ArviZ put each value where its name says."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest

import foerster_async as fa
from foerster_async import deterministic, dist, sample
from foerster_async.inference.summary import Statistics, Summary
from tests.inference.untrained import untrained

DRAWS = {("size", day): day + np.linspace(-0.1, 0.1, 11) for day in (3, 1, 10, 2)}
DAYS = [1, 2, 3, 10]
HEADED = {f"size[{day}]": column for (_, day), column in DRAWS.items()}


@pytest.mark.parametrize("draws", [DRAWS, pd.DataFrame(HEADED), pl.DataFrame(HEADED)])
@pytest.mark.parametrize(
    "observed", [[1, None, 3, 10], pl.Series([1, None, 3, 10]), pd.Series({10: 10, 1: 1, 3: 3})]
)
def test_a_band_follows_the_indices_of_its_sites(draws, observed):
    median, points = fa.plots.band(draws, "size", observed=observed).axes[0].lines
    np.testing.assert_allclose(median.get_ydata(), DAYS)
    np.testing.assert_array_equal(points.get_ydata(), [1, np.nan, 3, 10])


@pytest.mark.parametrize("truth", [DAYS, pd.Series(DAYS[::-1], DAYS[::-1])])
def test_the_truth_and_the_reference_of_a_stem_lie_beside_its_sites(truth):
    reference = {"size": np.tile(DAYS, (5, 1))}
    names = [("size", 1), ("size", 2)]
    corner = fa.plots.pairs(DRAWS, names, truth={"size": truth}, reference=reference).axes[1]
    assert (corner.lines[0].get_xdata()[0], corner.lines[1].get_ydata()[0]) == (1, 2)
    assert corner.collections[1].get_offsets().tolist() == [[1, 2]] * 5


async def test_arviz_summarises_labels_and_flips():
    async def simulator():
        flip = yield sample("flip", dist.Flip(0.3))
        yield sample("colour", dist.Categorical([1, 1, 1], values=["red", "blue", None]), shape=2)
        yield deterministic("side", "heads" if flip else "tails")
        for i in range(2):
            yield sample(("mixed", i), dist.Categorical({"a": 1, "b": 1}) if i else dist.Flip(0.5))

    posterior = await fa.infer(await untrained(simulator, rows=50), {}, draws=200, seed=0)
    data = posterior.to_arviz()
    with warnings.catch_warnings(action="ignore"):
        summary = pytest.importorskip("arviz").summary(data, round_to="none")
    assert summary.loc["flip", "mean"] == pytest.approx(posterior["flip"].mean())
    for name, key in ("colour", "colour"), ("side", "side"), ("mixed[1]", ("mixed", 1)):
        codes = data.posterior[name]
        labels = np.array(codes.attrs["labels"])[codes[0].to_numpy()]
        assert labels.tolist() == posterior[key].astype(str).tolist()
    assert posterior["mixed"][:, 0].tolist() == posterior["mixed", 0].tolist()


def test_a_summary_says_its_kind_between_its_table_and_its_warnings():
    summary = Summary({"t": Statistics(0, 1, -2, 0, 2)}, ("Careful.",), "Exact: <weighed>.")
    assert repr(summary).splitlines()[2:] == ["Exact: <weighed>.", "Warning: Careful."]
    assert "Exact: &lt;weighed&gt;.</p><p" in summary._repr_html_()


async def test_a_site_that_was_left_out_is_a_gap_in_its_observed_stem():
    task = fa.boundary(None, id="y", schema={n: fa.support.Real() for n in ("t", *DRAWS)})
    draws = {name: [0.0] for name in ("t", ("size", 1), ("size", 3))}
    posterior = await fa.Posterior.from_columns(task, draws, {("size", 10): 5, ("size", 2): 1})
    data = posterior.to_arviz().observed_data["size"]
    np.testing.assert_equal(data.to_numpy(), [np.nan, 1, np.nan, 5])
