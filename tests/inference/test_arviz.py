"""ArviZ's own tools on the export. The same tests run with its releases before and after 1.0."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import foerster_async as fa
from foerster_async import dist, repeat, sample

az = pytest.importorskip("arviz")
OLD = az.__version__.startswith("0.")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _no_windows():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def elpd(data, **options):
    found = az.loo(data, **options)
    return found.elpd_loo if OLD else found.elpd


def sensitivity(data):
    return (az.stats.stats.psens if OLD else az.psense)(data)


async def reading(level):
    yield sample("y", dist.Normal(level + (yield fa.given("x")), 1))


async def site(mean, spread):
    level = yield sample("level", dist.Normal(mean, spread))
    yield repeat("reading", reading, level, count=range(1, 20))


async def survey(spread):
    mean = yield sample("mean", dist.Normal(0, 2))
    yield sample("unrelated", dist.Flip(0.5))
    yield sample("colour", dist.Categorical({"red": 1, "blue": 1}))
    yield repeat("site", site, mean, spread, count=range(2, 20))


def table():
    rng, sites = np.random.default_rng(0), np.repeat(["north", "east", "west"], [7, 5, 6])
    x = rng.normal(size=18)
    y = np.where(np.arange(18) == 3, np.nan, x + 1.5 * (sites == "east") + rng.normal(size=18))
    return pd.DataFrame({"site": sites, "x": x, "y": y})


async def test_ragged_labelled_groups_with_a_gap():
    rows, exports = table(), {}
    seen = rows.dropna()
    for spread in 1.0, 0.01:
        targets = ["mean", ("site", "level")]
        task = await fa.compile(survey, args=(spread,), design=rows, targets=targets)
        posterior = await fa.infer(task, rows, nan="missing", draws=2000, seed=0)
        data = exports[str(spread)] = await fa.to_arviz(posterior, seed=0)
        same = seen.site.to_numpy()[:, None] == seen.site.to_numpy()
        precision = np.linalg.inv(4 + spread**2 * same + np.eye(17))
        sds = np.diag(precision) ** -0.5
        left_out = stats.norm.logpdf(precision @ (seen.y - seen.x) * sds**2, 0, sds)
        assert elpd(data) == pytest.approx(left_out.sum(), abs=0.5)

    data, y = exports["1.0"], "site[reading,y]"
    assert data.posterior["site[level]"].site.values.tolist() == ["east", "north", "west"]
    assert data.observed_data[y].sel({"site[reading]": "east,0"}) == rows.y[7]
    assert data.posterior_predictive[y].shape == data.log_likelihood[y].shape == (1, 2000, 17)
    assert data.constant_data["site[reading,x]"].size == 18
    mean = data.posterior["mean"].values
    assert data.log_prior["mean"].values == pytest.approx(stats.norm.logpdf(mean, 0, 2))
    summary = az.summary(data, round_to="none")
    assert np.isfinite(summary["mean"]).all() and "site[level][east]" in summary.index
    assert az.compare(exports).index[0] == "1.0"
    assert 0 < sensitivity(data)["mean"] < 1
    az.plot_trace(data, var_names=["mean", "unrelated", "colour", "site[level]"])
    az.plot_ppc(data, num_pp_samples=3) if OLD else az.plot_ppc_dist(data, num_samples=3)


async def test_a_loop_of_flips_with_gaps_and_censored_times():
    async def trial():
        p = yield sample("p", dist.Beta(2, 2))
        for i in range(4):
            yield sample(("won", i), dist.Flip(p))
        yield sample("time", dist.Exponential(rate=p), shape=3)

    observed = {"won": [True, None, False, True], "time": [1.0, fa.between(2, np.inf), None]}
    posterior = await fa.infer(await fa.compile(trial), observed, seed=0)
    data, p = await fa.to_arviz(posterior, dims={"won": ["game"]}, seed=0), posterior["p"]
    assert list(data.posterior.data_vars) == list(data.log_prior.data_vars) == ["p"]
    assert data.observed_data["won"].to_series().to_dict() == {0: 1, 2: 0, 3: 1}
    assert data.log_likelihood["won"].sel(game=2)[0].values == pytest.approx(np.log1p(-p))
    assert data.log_likelihood["time"].values[0, :, 1] == pytest.approx(-2 * p)
    assert data.observed_data["time"].values.tolist() == [1, 2]
    assert data.constant_data["time"].values.tolist() == [1, 0]
    assert data.constant_data["time_high"][1] == np.inf
    assert np.isfinite(elpd(data, var_name="won"))


async def test_a_new_prior_is_the_one_exported(gaussian_task):
    priors = {"z": dist.Normal(1, 0.5)}
    posterior = await fa.infer(gaussian_task, {"x": 1, "y": 2}, priors=priors, draws=50)
    data = await fa.to_arviz(posterior, predictive=False)
    assert data.log_prior["z"].values[0] == pytest.approx(stats.norm.logpdf(posterior["z"], 1, 0.5))
    assert not hasattr(data, "posterior_predictive")


async def test_without_densities_there_are_still_predictions():
    async def opaque():
        m = yield sample("m", dist.Normal(0, 1))
        yield sample("y", dist.Implicit(lambda rng: rng.normal(m, 0.1)))

    task = await fa.compile(opaque)
    posterior = await fa.Posterior.from_columns(task, {"m": np.arange(5.0)}, {"y": 1})
    data = await fa.to_arviz(posterior, seed=0)
    assert data.posterior_predictive["y"].values[0, :, 0] == pytest.approx(np.arange(5), abs=0.5)
    assert not hasattr(data, "log_likelihood")


async def test_predictions_and_worlds(gaussian_task):
    posterior = await fa.infer(gaussian_task, {"x": 1, "y": 2}, draws=40, seed=0)
    prediction = await fa.predictive(posterior, seed=0)
    assert (prediction.to_arviz().posterior["y"].values[0] == prediction["y"]).all()
    worlds = await fa.worlds(gaussian_task, posterior, {k: {"x": fa.do(k)} for k in (0.0, 5.0)})
    exported = worlds.to_arviz().posterior["y"]
    assert (exported.sel(world="5.0").values[0] == worlds[5.0]["y"]).all()


async def test_the_likelihood_of_a_vector_leaves_out_what_was_not_seen():
    cov = np.array([[1, 0.8], [0.8, 2]])

    async def pairs():
        mean = yield sample("mean", dist.Normal(0, 1), shape=2)
        yield sample("x", dist.MultivariateNormal(mean, cov), shape=4)

    rows = [[0.5, 1.0], [None, -1.0], [None, None], [0.2, fa.between(1, np.inf)]]
    posterior = await fa.infer(await fa.compile(pairs), {"x": rows}, draws=50, seed=0)
    data, mean = await fa.to_arviz(posterior, seed=0), posterior["mean"]
    whole, in_part = data.log_likelihood["x"].values[0].T
    assert whole == pytest.approx(stats.multivariate_normal(cov=cov).logpdf(rows[0] - mean))
    assert in_part == pytest.approx(stats.norm.logpdf(-1, mean[:, 1], np.sqrt(2)))
    assert data.observed_data["x"].shape == (2, 2)
