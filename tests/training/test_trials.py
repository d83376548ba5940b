"""A learned trial likelihood, against densities that are known."""

import functools
import pickle
import types

import anyio
import numpy as np
import pytest
from scipy import integrate, special, stats

import foerster_async as fa
from foerster_async import deterministic, dist, given, repeat, rng, sample
from foerster_async.model.distributions.conditional import COUNT, REAL, Bound, Conditional, Input
from foerster_async.model.distributions.learned import Learned
from foerster_async.networks.trials import TrialLikelihood, TrialNetwork
from foerster_async.runtime import jobs
from foerster_async.training.data import plan_data
from foerster_async.training.trial_scaling import conditional_for
from foerster_async.training.trials import chosen_trials, runs_for


async def trial(level, delay):
    generator = yield rng()
    mean = level + 0.5 * ((yield given("kind")) == "slow")
    hit = yield deterministic("hit", bool(generator.random() < special.expit(level)))
    yield deterministic("count", int(generator.poisson(4 * np.exp(level))))
    yield deterministic("time", delay + generator.lognormal(mean - 0.3 * hit - 1, 0.5))


async def session():
    level = yield sample("level", dist.Normal(0, 0.5))
    delay = yield sample("delay", dist.Uniform(0.1, 0.5))
    yield repeat("trial", trial, level, delay, count=range(1, 201))


async def chosen(task):
    return await jobs.run(functools.partial(chosen_trials, task, None, None, None, None))


def compiled(simulator, **options):
    return anyio.run(functools.partial(fa.compile, simulator, **options))


@pytest.fixture(scope="module")
def task():
    design = {"trial": {"kind": ["fast", "slow"] * 3}}
    return compiled(session, targets=["level", "delay"], design=design)


@pytest.fixture(scope="module")
def fitted(task):
    train = functools.partial(fa.train, task, simulations=20_000, budget=fa.Budget(updates=1000))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("foerster_async.training.trials.TRIALS", 20_000)
        return anyio.run(train)


@pytest.fixture(scope="module")
def data():
    generator, slow = np.random.default_rng(1), np.arange(40) % 2
    hit = generator.random(40) < special.expit(0.2)
    time = 0.3 + generator.lognormal(0.2 + 0.5 * slow - 0.3 * hit - 1, 0.5)
    kind = np.where(slow, "slow", "fast")
    return {"kind": kind, "hit": hit, "count": generator.poisson(4.9, 40), "time": time}


async def test_the_posterior_is_that_of_the_true_density(fitted, data):
    posterior = await fa.infer(fitted, {"trial": data}, seed=0)
    level, delay = np.meshgrid(np.linspace(-0.5, 1, 120), np.linspace(0.1, 0.5, 120))
    at, shift = level[..., None], 0.5 * (data["kind"] == "slow") - 0.3 * data["hit"] - 1
    terms = (
        stats.bernoulli.logpmf(data["hit"], special.expit(at))
        + stats.poisson.logpmf(data["count"], 4 * np.exp(at))
        + stats.lognorm.logpdf(data["time"] - delay[..., None], 0.5, scale=np.exp(at + shift))
    )
    weights = special.softmax(terms.sum(-1) + stats.norm.logpdf(level, 0, 0.5))
    for name, grid in ("level", level), ("delay", delay):
        mean = (weights * grid).sum()
        sd = np.sqrt((weights * (grid - mean) ** 2).sum())
        assert posterior[name].mean() == pytest.approx(mean, abs=0.3 * sd)
        assert posterior[name].std() == pytest.approx(sd, rel=0.2)
    assert posterior["delay"].max() < data["time"].min()
    assert not posterior.exact and posterior.log_marginal is None
    assert "one trial's likelihood" in str(posterior.summary())
    with pytest.raises(fa.errors.UnsupportedError, match="density"):
        await fa.infer(fitted, {"trial": data}, exact=True)


async def test_it_is_saved_loaded_and_resumed(task, fitted, data, tmp_path):
    few = {"trial": {name: column[:5] for name, column in data.items()}}
    expected = (await fa.infer(fitted, few, seed=0))["level"]
    await fa.save(fitted, tmp_path / "model")
    with_task = await fa.load(tmp_path / "model", task=task)
    for model in with_task, await fa.load(tmp_path / "model"):
        found = await fa.infer(model, few, seed=0, exact=False)
        np.testing.assert_allclose(found["level"], expected, atol=1e-6)
    assert pickle.loads(pickle.dumps(fitted.likelihood)).outputs == fitted.likelihood.outputs
    further = await fa.resume(with_task, budget=fa.Budget(updates=20))
    assert further.receipt.updates == fitted.receipt.updates + 20


async def test_a_gap_is_drawn_and_strange_data_are_noticed(fitted, data):
    few = {name: column[:4].tolist() for name, column in data.items()}
    posterior = await fa.infer(fitted, {"trial": few | {"time": [None, *few["time"][1:]]}}, seed=0)
    drawn = posterior["trial", "time"][:, 0]
    assert (drawn > posterior["delay"]).all() and 0.4 < np.median(drawn) < 1
    strange = {"trial": few | {"time": [1000 * time for time in few["time"]]}}
    posterior = await fa.infer(fitted, strange, seed=0, draws=100)
    assert any("unlike anything simulated" in warning for warning in posterior.warnings)


async def race(speed):
    first = yield sample("first", dist.LogNormal(-speed, 0.5))
    second = yield sample("second", dist.LogNormal(0, 0.5))
    yield deterministic("time", min(first, second))


async def person(mean, sd):
    speed = mean + sd * (yield sample("z", dist.Normal(0, 1)))

    async def closure():
        yield fa.call(race, speed)

    yield repeat("trial", closure, count=range(1, 301))


async def people():
    mean = yield sample("mean", dist.Normal(0, 1))
    sd = yield sample("sd", dist.LogNormal(-1, 0.3))
    yield repeat("person", person, mean, sd, count=range(1, 31))


async def test_a_trial_reads_only_what_it_is_passed():
    task = await fa.compile(people, targets=["mean", "sd", "z"], hidden=["first", "second"])
    trials = await chosen(task)
    short, runs = runs_for(trials, None)
    assert [plate.most for plate in short.problem.plates] == [30, 1] and runs == 16_666
    rows = await fa.simulate(task.resized({"person": 3, ("person", "trial"): 2}), 4, seed=0)
    (([speed], times),) = trials.numbers({name: rows[name] for name in task.schema})
    expected = rows["mean"][:, None] + rows["sd"][:, None] * rows["person", "z"]
    np.testing.assert_allclose(speed, expected.repeat(2))
    np.testing.assert_array_equal(times, rows["person", "trial", "time"].ravel())


PACKAGE = """
settings = {}
def configure(speed): settings["speed"] = speed
def run(generator): return generator.normal(settings["speed"])
"""


async def test_a_trial_reads_what_an_installed_package_keeps_for_it():
    package = types.ModuleType("package")
    package.__file__ = "/site-packages/package.py"
    exec(compile(PACKAGE, package.__file__, "exec"), vars(package))

    async def one(delay):
        noise = stats.expon.rvs(random_state=(generator := (yield rng())))
        yield deterministic("x", delay + noise + package.run(generator))

    async def simulator():
        delay = yield sample("delay", dist.Normal(0, 1))
        package.configure((yield sample("speed", dist.Normal(0, 1))))
        yield sample("unread", dist.Normal(0, 1))
        yield repeat("trial", one, delay, count=100)

    task = await fa.compile(simulator, targets=["delay", "speed", "unread"])
    rows = await fa.simulate(task.resized({"trial": 1}), 4, seed=0)
    ((inputs, _),) = (await chosen(task)).numbers({name: rows[name] for name in task.schema})
    np.testing.assert_array_equal(inputs, [rows["delay"], rows["speed"]])


@pytest.mark.parametrize("trials", [100_000, 500_000, 2_000_000])
def test_more_trials_are_each_seen_as_often(trials):
    usual = TrialNetwork(TrialLikelihood(), (), trials).hyperparameters()
    assert usual.batch * usual.updates / trials == pytest.approx(30, rel=0.05)


async def test_runs_are_shortened_and_long_rows_are_fewer(task):
    trials = await chosen(task)
    for asked, runs, length in (None, 100_000, 1), (2000, 2000, 50), (100, 100, 200):
        short, count = runs_for(trials, asked)
        assert (count, short.problem.plates[0].most) == (runs, length)
    long = task.resized({"trial": 9000})
    assert plan_data(long, None, fa.Holdout(), 0, None, long.problem).simulations == 222


async def test_shared_randomness_is_left_to_a_network():
    async def one(shift):
        yield deterministic("x", shift + (yield rng()).normal())

    async def simulator():
        mean = yield sample("mean", dist.Normal(0, 1))
        yield repeat("trial", one, mean + (yield rng()).normal(), count=100)

    task = await fa.compile(simulator, targets=["mean"])
    assert await chosen(task) is None
    with pytest.raises(fa.errors.UnsupportedError, match="share randomness"):
        await fa.train(task, fa.backends.TrialLikelihood())


@pytest.mark.parametrize(
    ("kind", "atoms", "bounds"),
    [
        (REAL, (), ()),
        (REAL, (0.0,), (Bound(1, 0, margin=1e-12),)),
        (REAL, (), (Bound(1, 0, margin=1e-12), Bound(-1, None, 3.0, margin=1e-12))),
        (COUNT, (), (Bound(1, None),)),
    ],
)
def test_any_weights_give_a_distribution_that_its_draws_follow(kind, atoms, bounds):
    generator, conditional = np.random.default_rng(0), Conditional((Input(),), kind, atoms, bounds)
    weights = {name: generator.normal(0, 0.2, s) for name, s in conditional.shapes(8).items()}
    learned = Learned([conditional.plain()], [weights], (), None, kind == COUNT, [()], input_0=0.5)
    draws = learned.push(generator.standard_normal((20_000, 3)))
    if kind == COUNT:
        grid = np.arange(100_000.0)
        masses = np.exp(learned.log_prob(grid)).cumsum()
    else:
        grid = 0.5 + np.sinh(np.linspace(-12, 12, 40_000)) / 100
        masses = integrate.cumulative_trapezoid(np.exp(learned.log_prob(grid)), grid, initial=0)
        masses += sum(np.exp(learned.log_prob(atom)) * (grid >= atom) for atom in atoms)
    assert masses[-1] == pytest.approx(1, abs=0.002)
    found = np.searchsorted(np.sort(draws), grid, "right") / len(draws)
    assert np.abs(found - masses).max() < 0.015


def test_bounds_and_atoms_are_read_off_the_trials():
    generator = np.random.default_rng(0)
    unrelated, log_delay = generator.random(5000), generator.normal(0, 0.5, 5000)
    values = np.minimum(np.exp(log_delay) + generator.gamma(2, 1, 5000), 8)
    found = conditional_for([unrelated / 100, log_delay], values, fa.support.Real())
    assert found.atoms == (8.0,)
    assert [bound[:4] for bound in found.bounds] == [(1, 1, 0.0, True)]
    assert not conditional_for(
        [unrelated], generator.normal(100, 1, 5000) - 200, fa.support.Real()
    ).bounds
