"""To and from pandas, ArviZ and JSON."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import foerster_async as fa
from foerster_async import dist, repeat, sample
from foerster_async.errors import InvalidValueError, UnknownNameError
from tests.inference.untrained import untrained

SEEN = {"size": [0.5, None, None, 2.0]}


def through_csv(frame, **options):
    return pd.read_csv(io.StringIO(frame.to_csv(**options)))


async def test_a_bank_comes_back_from_a_file_and_from_json(growing):
    bank = await fa.simulate(growing.task, 30, seed=0)
    frame = through_csv(bank.to_pandas(), index=False)
    assert set(frame) == {"rate", "kind", "doubling", *(f"size[{day}]" for day in range(1, 5))}
    for table in frame.iloc[:, ::-1], json.loads(json.dumps(bank.to_dict()))["columns"]:
        again = fa.Bank.from_columns(growing.task, table)
        assert again["kind"].tolist() == bank["kind"].tolist()
        np.testing.assert_allclose(again["size"], bank["size"], rtol=1e-12)


async def test_a_bank_with_hidden_sites_comes_back():
    async def simulator():
        z = yield sample("z", dist.Normal(0, 1), shape=2)
        yield sample("x", dist.Normal(z.sum(), 1))

    task = await fa.compile(simulator, hidden=["z"])
    bank = await fa.simulate(task, 5)
    assert fa.Bank.from_columns(task, bank.to_pandas()).fingerprint == bank.fingerprint


@pytest.mark.parametrize(
    ("options", "repair"),
    [({"sep": ";", "index": False}, "sep=';'"), ({}, "no heading is an index")],
)
async def test_a_misread_file_names_its_cause(growing, options, repair):
    frame = through_csv((await fa.simulate(growing.task, 3)).to_pandas(), **options)
    with pytest.raises(UnknownNameError, match=repair):
        fa.Bank.from_columns(growing.task, frame)


async def test_a_posterior_comes_back_and_has_the_same_worlds(growing):
    posterior = await fa.infer(growing, SEEN, draws=40, seed=0)
    frame = through_csv(posterior.to_pandas(), index=False).drop(columns="doubling")
    again = await fa.Posterior.from_columns(growing, frame, SEEN)
    pd.testing.assert_frame_equal(again.to_pandas(), posterior.to_pandas())

    changes = {"slow": {"rate": fa.do(0.1)}, ("fast", 2): {"rate": fa.do(0.9)}}
    first, second = [await fa.worlds(growing, p, changes, seed=1) for p in (posterior, again)]
    table = first.to_pandas()
    pd.testing.assert_frame_equal(table, second.to_pandas())
    assert table.index.names == ["world", "draw"]
    np.testing.assert_array_equal(table.loc["slow", "size[4]"], first["slow"]["size", 4])
    assert json.loads(json.dumps(first.to_dict()))["worlds"]["slow"]["rate"] == [0.1] * 40
    with pytest.raises(InvalidValueError, match=r"'size\[2\]' is neither observed nor"):
        await fa.Posterior.from_columns(growing, frame.drop(columns="size[2]"), SEEN)


async def test_many_posteriors_and_a_summary_as_frames(growing):
    posteriors = await fa.infer_many(growing, [SEEN, {}], draws=20)
    np.testing.assert_array_equal(posteriors.to_pandas().loc[1, "rate"], posteriors[1]["rate"])
    summary = posteriors[0].summary().to_pandas()
    assert summary.loc["rate", "mean"] == pytest.approx(posteriors[0]["rate"].mean())


async def test_arviz_has_named_axes_and_the_observed_data(growing):
    posterior = await fa.infer(growing, SEEN | {"size": [0.5, None, 1.4, 2.0]}, draws=20)
    data = posterior.to_arviz(dims={"size": ["day"]})
    assert data.posterior["rate"].dims == ("chain", "draw")
    assert data.observed_data["size"].sel(day=4) == 2.0
    assert np.isnan(data.observed_data["size"].sel(day=2))
    np.testing.assert_array_equal(data.predictions["size"].sel(day=2)[0], posterior["size", 2])
    with pytest.raises(InvalidValueError, match="a name for each axis"):
        posterior.to_arviz(dims={"size": "day"})


async def test_trials_share_an_axis_and_come_back():
    async def one(mean):
        yield sample("rt", dist.Normal(mean, 1))
        yield sample("hit", dist.Bernoulli(0.5))

    async def session():
        yield repeat("trial", one, (yield sample("mean", dist.Normal(0, 1))), count=range(2, 9))

    fitted = await untrained(await fa.compile(session, targets=["mean"]))
    seen = {"trial": {"rt": [0.1, None, 0.3], "hit": [1, 0, 1]}}
    posterior = await fa.infer(fitted, seen, draws=10)
    assert dict(posterior.to_arviz().observed_data.sizes) == {"trial": 3}
    again = await fa.Posterior.from_columns(fitted, posterior.to_pandas(), seen)
    pd.testing.assert_frame_equal(again.to_pandas(), posterior.to_pandas())
