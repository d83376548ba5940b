"""The network's own draws, through the public calls, against closed forms."""

import numpy as np
import pytest
from scipy import special

import foerster_async as fa
from examples.benchmarks import learned
from foerster_async import dist, repeat, sample
from foerster_async.networks.flow.network import FlowNetwork


async def trained(name, updates):
    task, observations = await learned.cases(name)
    fitted = await fa.train(task, budget=fa.Budget(updates=updates))
    return await fa.infer(fitted, observations[name], draws=4000, exact=False, seed=0)


def assert_moments(draws, mean, sd, shift=0.1, ratio=0.1):
    np.testing.assert_allclose((draws.mean(0) - mean) / sd, 0, atol=shift)
    np.testing.assert_allclose(draws.std(0) / sd, 1, atol=ratio)


async def test_many_unknowns_keep_the_sum_that_was_observed():
    posterior = await trained("sum", 1200)
    assert_moments(posterior["sum"], 10 * 128 / 129, (128 / 129) ** 0.5)


async def test_equal_readings_are_like_any_others():
    assert_moments((await trained("equal", 1000))["t"], 7.75, 1)


@pytest.mark.parametrize("name", ["group", "hidden"])
async def test_many_missing_members_have_the_right_joint_spread(name):
    missing = (await trained(name, 3000))["trial", "y"][:, 2:]
    assert_moments(missing.mean(1), 1.4 / 3, (1 / 3 + 1 / 500) ** 0.5, 0.15, 0.15)
    assert missing.std(1).mean() == pytest.approx(1, abs=0.05)


async def variance_changes():
    last = yield sample("last", dist.Categorical(dict.fromkeys(range(60), 1 / 60)))
    yield sample("y", dist.Normal(0, np.where(np.arange(60) <= last, 1, 2.5)))


async def test_a_change_is_placed_to_the_step():
    task = await fa.compile(variance_changes, targets=["last"])
    fitted = await fa.train(task, fa.backends.Flow(depth=1), budget=fa.Budget(updates=400))
    rng, distances = np.random.default_rng(0), []
    for last in 10, 25, 48:
        y = rng.normal(0, np.where(np.arange(60) <= last, 1, 2.5))
        exact = special.softmax(np.cumsum(np.log(2.5) - y**2 / 2 * (1 - 2.5**-2)))
        found = (await fa.infer(fitted, {"y": y}, draws=8000, exact=False, seed=0))["last"]
        distances.append(np.abs(np.bincount(found, minlength=60) / 8000 - exact).sum() / 2)
    assert np.mean(distances) < 0.15


async def case(slopes):
    x = yield fa.given("x")
    yield sample("y", dist.Normal(x @ slopes, 1))


async def regression():
    slopes = yield sample("slopes", dist.Normal(0, 1), shape=3)
    yield repeat("case", case, slopes, count=range(5, 61))


async def test_a_regression_on_correlated_covariates_follows_its_design():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(200, 3)) @ [[1, 0.9, 0], [0, 0.4, 0.5], [0, 0, 2]] + [0, 1, 0]
    task = await fa.compile(regression, targets=["slopes"], design={"x": design})
    fitted = await fa.train(task, budget=fa.Budget(updates=800))
    for rows in 8, 50:
        x = design[:rows]
        y = rng.normal(x @ [0.5, -1, 0.3])
        covariance = np.linalg.inv(np.eye(3) + x.T @ x)
        posterior = await fa.infer(fitted, {"x": x, "y": y}, draws=4000, exact=False, seed=0)
        mean, sd = covariance @ x.T @ y, np.sqrt(np.diag(covariance))
        assert_moments(posterior["slopes"], mean, sd, 0.3, 0.25)


async def reading(level):
    yield sample("y", dist.Normal(level, 1))


async def subject(mean):
    level = yield sample("level", dist.Normal(mean, 1))
    yield repeat("reading", reading, level, count=range(1, 9))


async def study():
    mean = yield sample("mean", dist.Normal(0, 1))
    yield repeat("subject", subject, mean, count=range(2, 31))


def exact(groups):
    """The means and sds of the shared mean and of each level."""
    precision = np.diag([1.0 + len(groups), *(1 + len(group) for group in groups)])
    precision[0, 1:] = precision[1:, 0] = -1
    covariance = np.linalg.inv(precision)
    return covariance @ [0, *map(sum, groups)], np.sqrt(np.diag(covariance))


async def test_one_model_serves_any_numbers_of_groups_and_readings():
    task = await fa.compile(study, targets=["mean", ("subject", "level")])
    fitted = fa.thaw(fa.freeze(await fa.train(task, budget=fa.Budget(updates=700))))
    rng = np.random.default_rng(0)
    for count in 2, 9, 30:
        groups = [rng.normal(rng.normal(0.5), 1, rng.integers(1, 9)) for _ in range(count)]
        labels = np.repeat(np.arange(count), list(map(len, groups)))
        table = {"subject": labels, "y": np.concatenate(groups)}
        posterior = await fa.infer(fitted, table, draws=4000, exact=False, seed=0)
        draws = np.column_stack([posterior["mean"], posterior["subject", "level"]])
        assert_moments(draws, *exact(groups), 0.3, 0.25)
        assert np.corrcoef(draws[:, 0], draws[:, 1:].mean(1))[0, 1] > 0.2


async def laboratory(mean, spread):
    level = yield sample("level", dist.Normal(mean, spread))
    yield sample("y", dist.Normal(level, 0.5))


async def laboratories():
    mean = yield sample("mean", dist.Normal(0, 1))
    spread = yield sample("spread", dist.LogNormal(-2, 1.5))
    yield repeat("laboratory", laboratory, mean, spread, count=6)


async def test_members_follow_their_mean_however_small_their_spread():
    task = await fa.compile(laboratories, targets=["mean", "spread", ("laboratory", "level")])
    fitted = await fa.train(task, budget=fa.Budget(updates=300))
    y = np.array([0.2, 0.9, 0.4, -0.3, 0.6, 0.5])
    posterior = await fa.infer(fitted, {"y": y}, draws=8000, exact=False, seed=0)
    mean, spread = posterior["mean"][:, None], posterior["spread"][:, None]
    precision = spread**-2 + 4
    exact = (mean / spread**2 + 4 * y) / precision
    standard = (posterior["laboratory", "level"] - exact) * np.sqrt(precision)
    for low, high in (0.01, 0.04), (0.04, 0.2), (0.2, 1):
        assert_moments(standard[(low < spread[:, 0]) & (spread[:, 0] < high)], 0, 1, 0.3, 0.25)


async def site(effects):
    level = yield sample("level", dist.Normal(effects[0], 1))
    yield sample("y", dist.Normal(level, 1))


async def sites():
    effects = yield sample("effects", dist.Normal(0, 1), shape=10)
    yield repeat("site", site, effects, count=range(1, 9))


async def test_a_small_ragged_bank_does_not_make_members_overconfident():
    task, rng = (
        await fa.compile(sites, targets=["effects", ("site", "level")]),
        np.random.default_rng(0),
    )

    def table(count):
        effects = rng.normal(size=10)
        level = rng.normal(effects[0], 1, count)
        return {"effects": effects, "level": level, "y": rng.normal(level)}

    bank = fa.Bank.from_columns(task, [table(8 if n % 10 == 0 else 1 + n % 2) for n in range(60)])
    fitted = await fa.train(task, simulations=bank, budget=fa.Budget(updates=1))
    for truth in map(table, [1] * 20):
        given, shared = {"y": truth["y"]}, {"effects": truth["effects"]}
        both = await fa.log_prob(fitted, shared | {("site", "level"): truth["level"]}, given)
        # The exact conditional's log density is -1.07 on average.
        assert both - await fa.log_prob(fitted, shared, given) > -10


async def test_a_bank_of_ragged_groups_trains_without_its_padding(monkeypatch):
    task = await fa.compile(study, targets=["mean", ("subject", "level")])
    rng, tables = np.random.default_rng(1), []
    for mean in rng.normal(size=40):
        levels = rng.normal(mean, 1, rng.integers(2, 5))
        labels = np.repeat(np.arange(len(levels)), rng.integers(1, 4, len(levels)))
        own = {"subject": labels, "level": levels[labels], "y": rng.normal(levels[labels])}
        tables.append(own | {"mean": np.full(len(labels), mean)})
    bank = fa.Bank.from_columns(task, tables)
    shown = []

    class Stop(Exception):
        pass

    def batches(self, mix, rng):
        shown.extend(rows.exists.sum(2).max() for rows in mix)
        raise Stop

    monkeypatch.setattr(FlowNetwork, "batches", batches)
    with pytest.raises(Stop):
        await fa.train(task, simulations=bank)
    largest = max(1 + len(set(table["subject"])) + len(table["y"]) for table in tables)
    assert 4 < max(shown) <= largest


async def test_parameters_that_dropped_rows_put_in_order_are_not_interchanged():
    async def ordered():
        means = yield sample("means", dist.Normal(0, 1), shape=2)
        if means[0] > means[1]:
            raise ValueError("out of order")
        yield sample("y", dist.Normal(means, 1))

    task = await fa.compile(ordered, targets=["means"])
    fitted = await fa.train(task, failures=fa.Failures(drop=True), budget=fa.Budget(updates=300))
    fitted = fa.thaw(fa.freeze(fitted), task)
    means = (await fa.infer(fitted, {"y": [0, 0]}, exact=False, draws=4000, seed=0))["means"]
    # The expected order statistics of two normals, each with a variance of one half.
    np.testing.assert_allclose(means.mean(0), np.array([-1, 1]) / np.sqrt(2 * np.pi), atol=0.06)
