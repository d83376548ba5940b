"""Exact answers for groups and series, against the closed forms of normal models."""

import anyio.lowlevel
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import foerster_async as fa
from foerster_async import dist, repeat, result, sample
from foerster_async.inference.answering import Request
from foerster_async.runtime import jobs
from tests.inference.untrained import untrained


def on_a_grid(scales, log_prior, prior_covariance, design, y, noise):
    """For latent normals given one scale: the evidence, and the means and sds of them all."""
    logs, means, squares = [], [], []
    for scale in scales:
        prior = prior_covariance(scale)
        covariance = design @ prior @ design.T + noise**2 * np.eye(len(y))
        gain = prior @ design.T @ np.linalg.inv(covariance)
        logs.append(log_prior(scale) + stats.multivariate_normal(cov=covariance).logpdf(y))
        means.append(np.r_[scale, gain @ y])
        squares.append(means[-1] ** 2 + np.r_[0, np.diag(prior - gain @ design @ prior)])
    weights = special.softmax(logs)
    mean = weights @ means
    evidence = special.logsumexp(logs) + np.log(scales[1] - scales[0])
    return evidence, mean, np.sqrt(weights @ squares - mean**2)


def assert_moments(draws, mean, sd):
    assert np.abs((draws.mean(0) - mean) / sd).max() < 0.15
    assert np.abs(draws.std(0) / sd - 1).max() < 0.15


async def test_three_ragged_levels():
    async def score(ability):
        hours = yield fa.given("hours")
        yield sample("y", dist.Normal(ability * hours, 1))

    async def pupil(level):
        ability = yield sample("ability", dist.Normal(level, 0.5))
        yield repeat("test", score, ability, count=range(1, 5))

    async def school(tau):
        level = yield sample("level", dist.Normal(0, tau))
        yield repeat("pupil", pupil, level, count=range(1, 9))

    async def simulator():
        tau = yield sample("tau", dist.HalfNormal(1))
        yield repeat("school", school, tau, count=range(2, 30))

    rng = np.random.default_rng(0)
    schools = np.repeat(np.arange(5), [3, 1, 5, 2, 3])
    pupils = np.repeat(np.arange(14), rng.integers(1, 4, 14))
    hours = rng.uniform(0.5, 2, len(pupils))
    y = rng.normal((rng.normal(0, 1, 5)[schools] + rng.normal(0, 0.5, 14))[pupils] * hours)
    table = {"school": schools[pupils], "pupil": pupils, "hours": hours, "y": y}
    table = pd.DataFrame(table).sample(frac=1, random_state=0)
    posterior = await fa.infer(await fa.compile(simulator, design=table), table, seed=0)
    assert posterior.exact, posterior.warnings

    belongs = np.vstack([np.eye(5), np.eye(5)[schools]])
    evidence, *moments = on_a_grid(
        np.arange(0.01, 5, 0.02),
        stats.halfnorm.logpdf,
        lambda tau: tau**2 * belongs @ belongs.T + np.diag([0] * 5 + [0.25] * 14),
        hours[:, None] * np.eye(19)[5 + pupils],
        y,
        1.0,
    )
    abilities = posterior["school", "pupil", "ability"]
    abilities = abilities.data[:, ~abilities.mask[0]]
    draws = np.column_stack([posterior["tau"], posterior["school", "level"], abilities])
    assert_moments(draws, *moments)
    assert abs(posterior.log_marginal - evidence) < 4 * posterior.diagnostics["log_marginal_error"]


async def test_a_long_random_walk_with_gaps_and_its_evidence():
    async def day(last, sd):
        level = yield sample("level", dist.Normal(last, sd))
        yield sample("y", dist.Normal(level, 1))
        yield result(level)

    async def simulator():
        sd = yield sample("sd", dist.HalfNormal(0.5))
        yield fa.scan("day", day, 0.0, sd, count=range(1, 500))

    rng, days = np.random.default_rng(0), np.arange(1, 71)
    y, seen = rng.normal(rng.normal(0, 0.3, 70).cumsum()), rng.random(70) < 0.8
    task, observed = await fa.compile(simulator), {("day", "y"): np.ma.masked_array(y, ~seen)}
    posterior = await fa.infer(task, observed, seed=0)
    assert posterior.exact, posterior.warnings
    evidence, *moments = on_a_grid(
        np.arange(0.005, 1.5, 0.01),
        stats.halfnorm(scale=0.5).logpdf,
        lambda sd: sd**2 * np.minimum.outer(days, days),
        np.eye(70)[seen],
        y[seen],
        1.0,
    )
    assert_moments(np.column_stack([posterior["sd"], posterior["day", "level"]]), *moments)
    assert np.std((posterior["day", "y"] - posterior["day", "level"])[:, ~seen]) == pytest.approx(
        1, abs=0.05
    )

    request = Request.of(task, 400, None, None, None, 1e6, 0, evidence_error=0.01)
    precise = await jobs.run(lambda job: request.answer(posterior.observation, job)[0])
    assert (
        abs(precise.log_marginal - evidence) < 4 * precise.diagnostics["log_marginal_error"] <= 0.04
    )


@pytest.mark.parametrize("awaits", [False, True], ids=["in batches", "row by row"])
async def test_each_of_many_series_has_its_own_length(awaits):
    async def day(last, drift):
        yield result((yield sample("y", dist.Normal(last + drift, 1))))

    async def simulator():
        if awaits:
            await anyio.lowlevel.checkpoint()
        drift = yield sample("drift", dist.Normal(0, 1))
        yield fa.scan("day", day, 0.0, drift, count=range(1, 50))

    series = [[0.5, 1.5, 3.0], [-1.0]]
    task, observations = await fa.compile(simulator), [{("day", "y"): y} for y in series]
    posteriors = await fa.infer_many(task, observations, draws=500, exact=True, seed=0)
    for posterior, y in zip(posteriors, series, strict=True):
        assert posterior["day", "y"].shape == (500, len(y))
        assert_moments(posterior["drift"], y[-1] / (len(y) + 1), (len(y) + 1) ** -0.5)


async def test_a_model_loaded_without_its_task_answers_for_other_counts_and_priors():
    async def day(last, drift):
        hours = yield fa.given("hours")
        yield result((yield sample("y", dist.Normal(last + drift * hours, 1))))

    async def simulator():
        drift = yield sample("drift", dist.Normal(0, 1))
        yield fa.scan("day", day, 0.0, drift, count=range(1, 8))

    task = await fa.compile(simulator, targets=["drift"], design={("day", "hours"): [1.0, 2.5, 2]})
    loaded = fa.thaw(fa.freeze(await untrained(task)))
    observed = {("day", "hours"): [1.0, 2.0], ("day", "y"): [1.0, 4.0]}
    posterior = await fa.infer(loaded, observed, priors={"drift": dist.Normal(0, 0.5)}, seed=0)
    assert posterior.exact
    assert_moments(posterior["drift"], 7 / 9, 1 / 3)
