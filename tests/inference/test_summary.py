"""Highest-density intervals, modes, angles and lists in a summary."""

import numpy as np
import pytest
from scipy import optimize, stats

import foerster_async as fa
from foerster_async import support

QUANTILES = (np.arange(4000) + 0.5) / 4000


async def posterior_of(draws, kind, **observed):
    task = fa.boundary(None, id="summary", schema={"t": kind, **observed})
    return await fa.Posterior.from_columns(task, {"t": draws}, dict.fromkeys(observed, (1, 2)))


@pytest.mark.parametrize(
    ("law", "mode"),
    [
        (stats.gamma(3), 2),
        (stats.expon(), 0),
        (stats.cauchy(1e6, 1e-3), 1e6),
        (stats.beta(5, 2), 0.8),
    ],
)
async def test_the_shortest_interval_and_the_mode(law, mode):
    summary = (await posterior_of(law.ppf(QUANTILES), support.Real())).summary(hdi=0.8, mode=True)
    best = optimize.minimize_scalar(lambda p: law.ppf(p + 0.8) - law.ppf(p), bounds=(0, 0.2)).x
    low, high = law.ppf([best, best + 0.8])
    row = summary["t"]
    assert [row.hdi_low, row.hdi_high] == pytest.approx([low, high], abs=0.01 * (high - low))
    assert row.mode == pytest.approx(mode, abs=0.05 * (high - low))
    assert repr(summary).split()[5:10] == ["80%", "HDI", "from", "to", "mode"]
    assert list(summary.to_pandas())[-3:] == ["hdi_low", "hdi_high", "mode"]


async def test_modes_of_counts_and_labels_and_only_on_request():
    counts = await posterior_of(stats.poisson(3.6).ppf(QUANTILES), support.Count())
    assert counts.summary(mode=True)["t"].mode == 3
    assert list(counts.summary()["t"]) == ["mean", "sd", "q05", "median", "q95"]
    labels = await posterior_of(list("abb"), support.Finite("abc"))
    assert labels.summary(hdi=0.5, mode=True)["t"].mode == "b"
    with pytest.raises(fa.FoersterError, match=r"hdi must be a probability"):
        counts.summary(hdi=90)


async def test_angles_around_the_cut_have_one_peak():
    law = stats.vonmises(8)
    angles = np.angle(np.exp(1j * (law.ppf(QUANTILES[2::5]) + 3.1)))
    posterior = await posterior_of(angles, support.Circular())
    row = posterior.summary(hdi=0.9, mode=True)["t"]
    assert [row.mean, row.median, row.mode] == pytest.approx([3.1] * 3, abs=0.02)
    assert row.sd == pytest.approx(stats.circstd(angles))
    for ends in (row.q05, row.q95), (row.hdi_low, row.hdi_high):
        assert ends == pytest.approx(np.add(law.interval(0.9), 3.1), abs=0.02)
    low, high = fa.plots.pairs(posterior, truth={"t": -3.1}).axes[0].get_xlim()
    assert 1.5 < low < high < 4.7


async def test_an_observed_list_comes_back_as_a_list():
    events = support.Sequence(support.Positive(), most=5)
    posterior = await posterior_of([0.0, 1.0], support.Real(), events=events)
    assert [each.tolist() for each in posterior["events"]] == [[1, 2]] * 2
    assert list(posterior) == list(posterior.summary()) == ["t"]
    assert posterior.to_arviz().observed_data["events"].to_numpy()[:2].tolist() == [1, 2]
