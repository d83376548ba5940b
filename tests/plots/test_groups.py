"""Posteriors, their tables and their pictures follow groups and labels."""

import json

import anyio
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import deterministic, dist, repeat, sample
from tests.plots.test_plots import rendered

CONC, LEVEL = ("subject", "reading", "conc"), ("subject", "level")
TABLE = pd.DataFrame(
    {
        "subject": [7, 3, 7, 12, 7, 3],
        "time": [3.0, 1.0, 1.0, 2.0, 2.0, 4.0],
        "conc": [3.2, -0.9, 1.1, 0.3, None, -4.1],
    }
).convert_dtypes()


async def reading(level):
    time = yield fa.given("time")
    yield sample("conc", dist.Normal(level * time, 0.5))


async def subject(mu):
    level = yield sample("level", dist.Normal(mu, 1))
    yield deterministic("curve", level * np.arange(5.0))
    yield repeat("reading", reading, level, count=range(1, 5))


async def population():
    mu = yield sample("mu", dist.Normal(0, 1))
    yield repeat("subject", subject, mu, count=range(2, 6))


@pytest.fixture(scope="module")
def posterior():
    async def make():
        task = await fa.compile(population, targets=["mu", LEVEL], design=TABLE, causal=True)
        mu, *levels, gap = np.random.default_rng(0).normal([0, -1, 1, 0, 2], 1, (2000, 5)).T
        draws = {"mu": mu, LEVEL: np.transpose(levels), "subject[reading,conc,7,2]": gap}
        return await fa.Posterior.from_columns(task, draws, TABLE)

    return anyio.run(make)


async def test_each_label_has_its_own_subjects_level(posterior):
    posterior = await fa.infer(posterior.model, TABLE, draws=2000, seed=0)
    assert posterior.labels["subject"] == [3, 7, 12]
    assert posterior.labels["subject", "reading"] == [[0, 1], [0, 1, 2], [0]]
    rows = TABLE.dropna().astype(float)
    design = (rows[["subject"]].to_numpy() == [3, 7, 12]) * rows[["time"]].to_numpy()
    covariance = np.linalg.inv(np.linalg.inv(np.eye(3) + 1) + design.T @ design / 0.25)
    means, summary = covariance @ design.T @ rows["conc"] / 0.25, posterior.summary()
    for subject, mean, sd in zip([3, 7, 12], means, np.diag(covariance) ** 0.5, strict=True):
        assert summary[*LEVEL, subject].mean == pytest.approx(mean, abs=0.15 * sd)
    np.testing.assert_array_equal(posterior["subject[level]"], posterior[LEVEL])


async def test_row_order_changes_no_draw(posterior):
    posterior = await fa.infer(posterior.model, TABLE, draws=2000, seed=0)
    shuffled = await fa.infer(posterior.model, TABLE[::-1].assign(nurse="A"), draws=2000, seed=0)
    np.testing.assert_array_equal(shuffled[LEVEL], posterior[LEVEL])
    np.testing.assert_array_equal(shuffled[CONC][:, 1, ::-1], posterior[CONC][:, 1])
    assert shuffled.diagnostics["unused_columns"] == ["nurse"]


def test_absent_readings_are_not_data(posterior):
    conc, absent = posterior[CONC], [[0, 0, 1], [0, 0, 0], [0, 1, 1]]
    assert conc.shape == (2000, 3, 3)
    assert (conc.mask == np.array(absent, bool)).all()
    assert (np.isnan(np.asarray(conc)) == conc.mask).all()
    assert conc[0, 1, :2].tolist() == [3.2, 1.1]
    assert conc[:, 1, 2].std() > 0.5
    assert [row for row in posterior.summary() if "conc" in row] == ["subject[reading,conc,7,2]"]
    assert ("subject", "reading", "time") not in posterior
    plain = json.loads(json.dumps(posterior.to_dict()))
    assert plain["labels"]["subject"] == [3, 7, 12]
    assert plain["draws"]["subject[reading,conc]"][0][2] == [0.3, None, None]
    assert not posterior.to_pandas().isna().any(axis=None)


async def test_a_frame_with_labelled_headings_is_read_back(posterior):
    frame = posterior.to_pandas()
    assert frame["subject[level,3]"].tolist() == posterior[LEVEL][:, 0].tolist()
    for draws in frame[frame.columns[::-1]], dict(posterior.items()):
        again = await fa.Posterior.from_columns(posterior.model, draws, TABLE)
        pd.testing.assert_frame_equal(again.to_pandas(), frame)


async def test_a_band_for_each_group(posterior):
    replicates = await fa.predictive(posterior, targets=[CONC, (*CONC[:2], "time")], seed=0)
    figure = fa.plots.band(replicates, CONC, x="time", observed=posterior)
    assert [axes.get_title() for axes in figure.axes] == ["subject 3", "subject 7", "subject 12"]
    assert "time" in rendered(figure)
    median, points = figure.axes[1].lines
    assert median.get_xdata().tolist() == [1, 2, 3]
    np.testing.assert_allclose(
        median.get_ydata(), np.median(replicates[CONC].data[:, 1], 0)[[1, 2, 0]]
    )
    np.testing.assert_array_equal(points.get_ydata(), [1.1, np.nan, 3.2])

    (axes,) = fa.plots.band(posterior, ("subject", "curve"), x=range(10, 15), groups=[12]).axes
    np.testing.assert_allclose(
        axes.lines[0].get_ydata(), np.median(posterior[LEVEL][:, 2]) * np.arange(5)
    )
    assert axes.lines[0].get_xdata().tolist() == [10, 11, 12, 13, 14]
    assert fa.plots.band(posterior, LEVEL).axes[0].lines[0].get_xdata().tolist() == [3, 7, 12]
    with pytest.raises(fa.FoersterError, match=r"no group 4.*'3', '7', '12'"):
        fa.plots.band(posterior, CONC, groups=[4])
    with pytest.raises(fa.FoersterError, match="varies between draws"):
        fa.plots.band(posterior, CONC, x="conc")


async def test_pairs_and_worlds_name_the_groups(posterior):
    for truth in [-1, 1, 0], pd.Series({12: 0, 7: 1, 3: -1}):
        figure = fa.plots.pairs(posterior, [(*LEVEL, 7)], truth={LEVEL: truth})
        assert "subject[level,7]" in rendered(figure)
        assert figure.axes[0].lines[0].get_xdata()[0] == 1
    worlds = await fa.worlds(posterior.model, posterior, {"flat": {LEVEL: fa.do(0.0)}}, seed=0)
    (axes,) = fa.plots.worlds(worlds, [CONC]).axes
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["3", "7", "12"]


async def test_a_predictive_check_shows_the_observed_distribution_and_its_intervals():
    task = fa.boundary(
        None,
        id="check",
        schema={
            "t": fa.support.Real(),
            "y": fa.support.Real(4),
            "hand": fa.support.Finite("lr", 3),
        },
    )
    observed = {"y": [-1, 0, fa.between(1, np.inf), None], "hand": ["l", "l", "r"]}
    draws = {"t": [0], "y[2]": [2], "y[3]": [0]}
    posterior = await fa.Posterior.from_columns(task, draws, observed)
    rng = np.random.default_rng(0)
    made = {"y": rng.normal(size=(1000, 4)), "hand": np.full((1000, 3), "r")}
    figure = fa.plots.predictive(fa.Draws(made, "The prediction"), posterior)
    assert {"y", "hand", "observed"} <= set(rendered(figure))
    median, least, most = figure.axes[0].lines
    x = median.get_xdata()
    for at in -2, -0.3, 0.3, 2:
        truth = stats.binom(3, stats.norm.cdf(at)).median() / 3
        assert median.get_ydata()[np.searchsorted(x, at)] == pytest.approx(truth)
    assert [least.get_ydata()[-1], most.get_ydata()[-1]] == pytest.approx([2 / 3, 1])
    assert figure.axes[1].lines[0].get_ydata() == pytest.approx([2 / 3, 1 / 3])
    with pytest.raises(fa.FoersterError, match="observed and replicated"):
        fa.plots.predictive(fa.Draws(made, "The prediction"), posterior, "t")
