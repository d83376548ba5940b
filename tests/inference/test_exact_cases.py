"""Wide priors, long data and separate modes, with default settings, against independent answers."""

import math

import numpy as np
import pytest
from scipy import special, stats

import foerster_async as fa
from foerster_async import dist, repeat, sample
from tests.inference.untrained import untrained


@pytest.fixture(params=["task", "poor network"])
def exact(request):
    async def infer(simulator, observed, draws=1000, **options):
        task = await fa.compile(simulator, **options)
        model = task if request.param == "task" else await untrained(task)
        posterior = await fa.infer(model, observed, draws=draws, seed=0)
        assert posterior.exact, posterior.warnings
        return posterior

    return infer


def assert_moments(draws, mean, sd):
    assert np.abs((draws.mean(0) - mean) / sd).max() < 0.1
    assert np.abs(draws.std(0) / sd - 1).max() < 0.1


def moments(values, log_mass):
    mass = special.softmax(log_mass)
    mean = (mass * values).sum()
    return mean, math.sqrt((mass * (values - mean) ** 2).sum())


async def test_a_precision_whose_prior_underflows(exact):
    async def simulator():
        mu = yield sample("mu", dist.Normal(0, math.sqrt(1000)))
        tau = yield sample("tau", dist.Gamma(0.001, rate=0.001))
        yield sample("y", dist.Normal(mu, 1 / math.sqrt(tau)), shape=8)

    y = np.array([9.1, 10.4, 11.2, 9.8, 10.9, 8.7, 10.1, 10.6])
    posterior = await exact(simulator, {"y": y}, targets=["mu", "tau"])
    mu, log = np.meshgrid(np.linspace(0, 20, 801), np.linspace(-6, 4, 401))
    squares = ((y - mu[..., None]) ** 2).sum(-1)
    log_mass = 4.001 * log - np.exp(log) * (squares / 2 + 0.001) - mu**2 / 2000
    assert_moments(posterior["mu"], *moments(mu, log_mass))
    assert_moments(np.log(posterior["tau"]), *moments(log, log_mass))


@pytest.mark.parametrize("counts", [[14, 6, 0, 0, 0], [20, 0, 0, 0, 0]])
async def test_a_sparse_dirichlet(exact, counts):
    async def simulator():
        p = yield sample("p", dist.Dirichlet([0.005] * 5))
        yield sample("labels", dist.Categorical(p), shape=20)

    observed = {"labels": np.repeat(range(5), counts)}
    posterior = await exact(simulator, observed, draws=4000, targets=["p"])
    first = stats.beta(counts[0] + 0.005, 20 - counts[0] + 0.02)
    assert abs(posterior["p"][:, 0].mean() - first.mean()) < 0.1 * first.std()
    for level in 0.5, 0.99, 1 - 1e-6:  # the sd rests on a few draws where nearly all lie at 1
        assert np.mean(posterior["p"][:, 0] < level) == pytest.approx(first.cdf(level), abs=0.025)
    evidence = stats.dirichlet_multinomial([0.005] * 5, 20).logpmf(counts)
    orders = special.gammaln(21) - special.gammaln(np.add(counts, 1)).sum()
    assert posterior.log_marginal == pytest.approx(evidence - orders, abs=0.1)


YEARS = np.arange(1851, 1962)


@pytest.mark.parametrize(
    "prior",
    [dist.Categorical(np.ones(111), YEARS), stats.randint(1851, 1962)],
    ids=["labels", "count"],
)
async def test_a_change_point(exact, prior):
    async def simulator():
        change = yield sample("change", prior)
        rates = yield sample("rates", dist.Exponential(rate=1), shape=2)
        yield sample("counts", dist.Poisson(np.where(change >= YEARS, rates[0], rates[1])))

    counts = np.random.default_rng(0).poisson(np.where(YEARS <= 1890, 3.1, 0.9))
    posterior = await exact(simulator, {"counts": counts}, targets=["change", "rates"])
    events, years = counts.cumsum(), np.arange(1, 112)
    sides = (events, years), (events[-1] - events, 111 - years)
    mass = special.softmax(sum(special.gammaln(k + 1) - (k + 1) * np.log1p(n) for k, n in sides))
    found = np.bincount(posterior["change"] - 1851, minlength=111) / posterior.draws
    assert np.abs(found - mass).sum() / 2 < 0.05


async def test_a_chirp(exact):
    times = np.linspace(0, 1, 1024)

    def wave(f, phase):
        return 0.6 * np.sin(2 * np.pi * (f * times + 10 * times**2) + phase)

    async def simulator():
        f = yield sample("f", dist.Uniform(20, 60))
        phase = yield sample("phase", dist.Uniform(0, 2 * np.pi))
        yield sample("y", dist.Normal(wave(f, phase), 1))

    y = np.random.default_rng(0).normal(wave(51.7, 2))
    posterior = await exact(simulator, {"y": y}, targets=["f", "phase"])
    f, phase = np.meshgrid(np.linspace(51.2, 52.2, 81), np.linspace(0.5, 3.5, 81))
    log_mass = -((y - wave(f[..., None], phase[..., None])) ** 2).sum(-1) / 2
    assert_moments(posterior["f"], *moments(f, log_mass))
    assert_moments(posterior["phase"], *moments(phase, log_mass))


async def test_a_sum_of_many(exact):
    async def simulator():
        z = yield sample("z", dist.Normal(0, 1), shape=128)
        yield sample("total", dist.Normal(z.sum(), 1))

    posterior = await exact(simulator, {"total": 10}, targets=["z"])
    assert_moments(posterior["z"].sum(1), 1280 / 129, math.sqrt(128 / 129))
    assert posterior.log_marginal == pytest.approx(stats.norm(0, 129**0.5).logpdf(10), abs=0.1)


async def test_equal_readings(exact):
    async def simulator():
        t = yield sample("t", dist.Normal(10, 2))
        yield sample("y", dist.Normal(t, 2), shape=3)

    assert_moments((await exact(simulator, {"y": [7, 7, 7]}, targets=["t"]))["t"], 7.75, 1)


async def test_almost_no_noise(exact):
    async def simulator():
        t = yield sample("t", dist.Normal(0, 1))
        yield sample("x", dist.Normal(t, 1e-8))

    assert_moments((await exact(simulator, {"x": 0.7}, targets=["t"]))["t"], 0.7, 1e-8)


async def test_covariates_unlike_the_simulated_ones(exact):
    async def trial(b):
        x = yield sample("x", dist.Normal(0, 1), shape=2)
        yield sample("y", dist.Bernoulli(1 / (1 + np.exp(-(x @ b)))))

    async def simulator():
        b = yield sample("b", dist.Normal(0, 2), shape=2)
        yield repeat("row", trial, b, count=range(10, 121))

    random = np.random.default_rng(0)
    x = random.normal(size=100)
    y = random.binomial(1, special.expit(x))
    observed = {"row": {"x": np.c_[x, x], "y": y}}
    b = (await exact(simulator, observed, targets=["b"], known_inputs=[("row", "x")]))["b"]
    total = np.linspace(-2, 5, 701)  # only the sum is seen, so the difference keeps its prior
    log_mass = stats.bernoulli.logpmf(y, special.expit(total[:, None] * x)).sum(1) - total**2 / 16
    assert_moments(b.sum(1), *moments(total, log_mass))
    assert_moments(b[:, 0] - b[:, 1], 0, math.sqrt(8))


async def test_both_labellings_of_a_symmetric_mixture(exact):
    async def simulator():
        means = yield sample("means", dist.Normal(0, 5), shape=2)
        sds = yield sample("sds", dist.HalfNormal(2), shape=2)
        share = yield sample("share", dist.Beta(2, 2))
        which = yield sample("which", dist.Bernoulli(share), shape=200)
        yield sample("y", dist.Normal(means[which], sds[which]))

    y = np.random.default_rng(0).normal(np.where(np.arange(200) < 70, -3, 3))
    posterior = await exact(simulator, {"y": y}, targets=["means", "sds", "share"])
    first_is_low = posterior["means"][:, 0] < 0
    assert first_is_low.mean() == pytest.approx(0.5, abs=0.05)
    assert np.mean(posterior["which"][:, 0] == ~first_is_low) > 0.99


@pytest.mark.parametrize("noise", [0.27, 0.35])
async def test_a_peak_beside_a_plateau(exact, noise):
    dose = 2.0 ** np.arange(5)

    async def simulator():
        k = yield sample("k", dist.Normal(0, 30))
        yield sample("y", dist.Normal(dose / (np.exp(k) + dose), noise))

    y = dose / (3 + dose) + [0.1, -0.1, 0.05, 0.1, -0.1]
    # Under 1% of the draws lie on the plateau, and they make most of the sd.
    posterior = await exact(simulator, {"y": y}, 60_000, targets=["k"])
    k = np.linspace(-150, 150, 30_001)
    fit = stats.norm.logpdf(y, dose / (np.exp(k[:, None]) + dose), noise).sum(1)
    assert_moments(posterior["k"], *moments(k, fit + stats.norm.logpdf(k, 0, 30)))


async def test_the_larger_mode_in_the_tail_of_the_prior(exact):
    async def simulator():
        x = yield sample("x", dist.Normal(1.8, 1))
        yield sample("square", dist.Normal(x * x, 0.05))
        yield sample("rough", dist.Normal(x, 1))

    posterior = await exact(simulator, {"square": 4.0, "rough": -2.0}, targets=["x"])
    assert (posterior["x"] < 0).mean() == pytest.approx(special.expit(0.8), abs=0.04)


async def test_a_reading_that_is_either_precise_or_a_glitch(exact):
    async def simulator():
        x = yield sample("x", dist.Normal(0, 10))
        sound = yield sample("sound", dist.Flip(0.5))
        yield sample("y", dist.Normal(x if sound else 0.0, 0.01 if sound else 10.0))

    posterior = await exact(simulator, {"y": 7.0}, targets=["x", "sound"])
    assert posterior["sound"].mean() == pytest.approx(0.5, abs=0.05)


async def test_a_random_walk_in_large_units():
    random, steps = np.random.default_rng(0), 60
    y = 1000 + np.cumsum(random.normal(0, 40, steps)) + random.normal(0, 120, steps)

    async def simulator():
        drift = yield sample("drift", dist.LogNormal(4, 1))
        level = yield sample("start", dist.Normal(0, 10_000))
        for step in range(steps):
            level = yield sample(("level", step), dist.Normal(level, drift))
            yield sample(("y", step), dist.Normal(level, 120))

    posterior = await fa.infer(await fa.compile(simulator), {"y": y}, seed=0)
    assert posterior.exact, posterior.warnings
    log, times = np.linspace(0, 7, 141), np.arange(1, steps + 1)
    walk, rest = np.minimum.outer(times, times), 1e8 + 120**2 * np.eye(steps)
    fit = [stats.multivariate_normal(cov=math.exp(2 * s) * walk + rest).logpdf(y) for s in log]
    assert_moments(np.log(posterior["drift"]), *moments(log, fit + stats.norm.logpdf(log, 4)))
