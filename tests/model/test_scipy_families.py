"""Every SciPy family against its own `rvs`."""

import numpy as np
import pytest
from scipy import special, stats
from scipy.stats._distr_params import distcont, distdiscrete

import foerster_async as fa
from foerster_async import dist, sample
from foerster_async.model.distributions.scipy_univariate import defines
from foerster_async.model.handlers import concrete
from foerster_async.model.supports import limits
from tests.compiler.plain import assert_batched_like_plain

pytestmark = pytest.mark.filterwarnings("ignore")

EXAMPLES = {name: shapes for name, shapes in distcont + distdiscrete if isinstance(name, str)}
SLOW = {"ksone": 60, "kstwo": 60, "studentized_range": 2}
"""Families whose own draws take milliseconds."""
COV = np.array([[2.0, 0.8, 0.1], [0.8, 1.0, -0.3], [0.1, -0.3, 0.5]])
MULTIVARIATE = {
    "dirichlet": ([1.0, 2.0, 0.5],),
    "invwishart": (5, COV),
    "matrix_normal": (np.ones((3, 2)), COV, COV[:2, :2]),
    "matrix_t": (np.ones((3, 2)), COV, COV[:2, :2], 4),
    "multinomial": (10, [0.2, 0.3, 0.5]),
    "multivariate_hypergeom": ([5, 0, 8, 3], 6),
    "multivariate_normal": ([1.0, 2.0, 3.0], COV),
    "multivariate_t": ([1.0, 2.0, 3.0], COV, 3),
    "normal_inverse_gamma": (1, 2, 3, 4),
    "ortho_group": (3,),
    "random_correlation": ([0.5, 0.8, 1.7],),
    "random_table": ([3, 5], [2, 2, 4]),
    "special_ortho_group": (3,),
    "uniform_direction": (3,),
    "vonmises_fisher": ([0.5, 0.5, -0.5, 0.5], 3),
    "wishart": (3.5, COV),
}


def draws_of(frozen, count):
    ours = concrete("x", frozen)
    assert np.all(ours.valid())
    noise = np.random.default_rng(0).standard_normal((count, *ours.batch_shape, *ours.noise_shape))
    return ours, noise, ours.push(noise)


def assert_same_law(ours, theirs):
    """Each element, and products of pairs of them, which show their dependence."""
    assert ours.shape == theirs.shape
    assert ours.dtype.kind == theirs.dtype.kind
    ours, theirs = (x.reshape(len(x), -1) for x in (ours, theirs))
    for shift in range(min(ours.shape[1], 4)):
        a, b = (np.round(x * np.roll(x, shift, 1) if shift else x, 9) for x in (ours, theirs))
        assert stats.ks_2samp(a, b, method="asymp").pvalue.min() > 1e-4


def test_no_family_is_left_out():
    kinds = {"rv_generic", "multi_rv_generic"}
    found = {n for n in dir(stats) if kinds & {k.__name__ for k in type(getattr(stats, n)).__mro__}}
    assert found <= {*EXAMPLES, *MULTIVARIATE, "unitary_group", "dirichlet_multinomial"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_family_of_one_number_has_the_law_of_its_rvs(name):
    family = getattr(stats, name)
    frozen = family(*EXAMPLES[name], loc=3, **({"scale": 1.5} if hasattr(family, "pdf") else {}))
    count = SLOW.get(name, 2000 if defines(family, "_rvs", "_ppf") else 130)
    ours, noise, draws = draws_of(frozen, count)
    assert_same_law(draws, frozen.rvs(size=count, random_state=1))
    assert ours.support(()).contains(draws).all()
    np.testing.assert_allclose(ours.push(noise[1]), draws[1], 1e-8)


@pytest.mark.parametrize(
    "frozen",
    [
        stats.exponnorm(np.linspace(0.1, 9, 40), 2),
        stats.argus(np.linspace(0.5, 3, 40)),
        stats.foldnorm(np.linspace(0, 300, 40), scale=2),
        stats.betabinom(np.arange(40) * 20, 2, 3),
        stats.skellam(np.linspace(1, 500, 40), 30),
        stats.zipf(np.linspace(2, 6, 40)),
    ],
    ids=lambda frozen: frozen.dist.name,
)
def test_draws_with_different_shapes_are_scipys_own_quantiles(frozen):
    _, noise, draws = draws_of(frozen, 1)
    np.testing.assert_allclose(draws, frozen.ppf(special.ndtr(noise)), 1e-8)


@pytest.mark.parametrize("parameterization", ["S0", "S1"])
@pytest.mark.parametrize("alpha", [0.6, 1.0, 2.0])
def test_stable_laws(alpha, parameterization, monkeypatch):
    monkeypatch.setattr(stats.levy_stable, "parameterization", parameterization)
    frozen = stats.levy_stable(alpha, 0.7, 1, 4)
    assert_same_law(draws_of(frozen, 4000)[2], frozen.rvs(size=4000, random_state=1))


@pytest.mark.parametrize(
    "frozen",
    [stats.vonmises(4, loc=3), stats.vonmises(1, 9, 2.5), stats.wrapcauchy(0.4, -1, 0.5)],
)
def test_an_angle_has_the_density_of_its_wrapped_draws(frozen):
    ours, _, draws = draws_of(frozen, 200)
    support = ours.support(())
    grid = np.linspace(*limits(support), 20_001)
    cdf = np.cumsum(np.exp(ours.log_prob(grid))) * (grid[1] - grid[0])
    theirs = frozen.rvs(size=4000, random_state=1)
    assert cdf[-1] == pytest.approx(1, abs=1e-3)
    assert stats.kstest(theirs, lambda x: np.interp(x, grid, cdf)).pvalue > 1e-3
    np.testing.assert_allclose(ours.push(ours.abduct(draws, np.random.default_rng(0))), draws, 1e-6)


@pytest.mark.parametrize("name", [name for name in MULTIVARIATE if hasattr(stats, name)])
def test_a_family_of_vectors_or_matrices_has_the_law_of_its_rvs(name):
    frozen, rng = getattr(stats, name)(*MULTIVARIATE[name]), np.random.default_rng(1)
    count = 300 if name.startswith("random_") else 3000
    if name == "random_correlation":
        theirs = np.array([frozen.rvs(random_state=rng) for _ in range(count)])
    else:
        theirs = frozen.rvs(size=count, random_state=rng)
    ours, noise, draws = draws_of(frozen, count)
    assert isinstance(ours, dist.Implicit) == name.startswith("random_")
    assert_same_law(draws, np.stack(theirs, -1) if isinstance(theirs, tuple) else theirs)
    assert ours.support(ours.event_shape).contains(draws).all()
    np.testing.assert_allclose(ours.push(noise[1]), draws[1], 1e-9, 1e-12)


def test_families_without_real_draws_of_their_own():
    with pytest.raises(TypeError, match="unitary_group"):
        concrete("x", stats.unitary_group(2))
    frozen = stats.dirichlet_multinomial([1, 2, 3], 12)
    draws = draws_of(frozen, 20_000)[2]
    np.testing.assert_allclose(draws.mean(0), frozen.mean(), 0.03)
    np.testing.assert_allclose(np.cov(draws.T), frozen.cov(), 0.08)


def test_the_densities_of_counts_in_classes():
    for frozen in stats.multinomial(10, [0.2, 0.3, 0.5]), stats.poisson_binom([0.2, 0.5, 0.9], 2):
        ours, _, draws = draws_of(frozen, 20)
        np.testing.assert_allclose(ours.log_prob(draws), frozen.logpmf(draws))


def test_a_users_family_that_only_draws():
    class Doubled(stats.rv_continuous):
        def _rvs(self, size=None, random_state=None):
            return 2 * random_state.standard_normal(size)

    assert stats.kstest(draws_of(Doubled()(loc=1), 300)[2], stats.norm(1, 2).cdf).pvalue > 1e-3


NEWER = [
    lambda: stats.Normal(),
    lambda: stats.Normal(mu=[1.0, 5.0], sigma=2),
    lambda: stats.Uniform(a=1, b=3),
    lambda: stats.Binomial(n=9, p=0.3),
    lambda: stats.make_distribution(stats.gamma)(a=2.5),
    lambda: stats.make_distribution(stats.nbinom)(n=3, p=0.4),
    lambda: stats.truncate(stats.Normal(mu=1, sigma=2), lb=0),
    lambda: stats.truncate(stats.Normal(), lb=[0.0, 1.0], ub=2),
    lambda: stats.Mixture([stats.Normal(mu=-3), stats.Uniform(a=1, b=2)], weights=[0.3, 0.7]),
    lambda: stats.exp(2 * stats.Normal() + 1),
    lambda: abs(stats.Normal(mu=1)),
    lambda: stats.order_statistic(stats.Normal(), r=2, n=5),
]


@pytest.mark.skipif(not hasattr(stats, "Binomial"), reason="needs SciPy 1.16")
@pytest.mark.parametrize("make", NEWER)
def test_scipys_newer_objects(make):
    variable = make()
    ours, noise, draws = draws_of(variable, 2000)
    assert_same_law(draws.astype(float), variable.sample(2000, rng=1).astype(float))
    assert ours.support(ours.batch_shape).contains(draws).all()
    np.testing.assert_allclose(ours.push(noise[1]), draws[1], 1e-8)
    few = draws[:5]
    density = variable.logpmf if few.dtype.kind == "i" else variable.logpdf
    np.testing.assert_allclose(ours.log_prob(few), density(few))
    np.testing.assert_allclose(ours.push(ours.abduct(few, np.random.default_rng(0))), few, 1e-6)


@pytest.mark.skipif(not hasattr(stats, "Binomial"), reason="needs SciPy 1.16")
async def test_families_with_sampled_arguments_are_batched():
    gamma, prior = stats.make_distribution(stats.gamma), stats.truncate(stats.Normal(), 0.2, 0.9)

    async def simulator():
        p = yield sample("p", prior)
        a = yield sample("a", gamma(a=1 + p))
        z = yield sample("z", stats.Normal(mu=a, sigma=p))
        yield sample("angle", stats.vonmises(4 * p, loc=z))
        yield sample("hits", stats.poisson_binom([p, 0.5, 0.9]))
        yield sample("stable", stats.levy_stable(1 + p, 0.5))
        yield sample("classes", stats.multinomial(7, [p, 1 - p]))
        matrix = yield sample("matrix", stats.invwishart(4 + p, a * np.eye(2)))
        yield sample("vector", stats.multivariate_t([z, 0], matrix, df=5))

    task = await fa.compile(simulator, hidden=["matrix"])
    bank = await assert_batched_like_plain(task, 30, 1e-7)
    assert task.schema["a"].support == fa.support.Positive()
    assert task.schema["angle"].support == fa.support.Circular()
    assert bank["hits"].shape == (30,)


async def test_a_wishart_matrix_is_a_covariance_and_an_orthogonal_one_is_refused():
    async def simulator(prior):
        matrix = yield sample("matrix", prior)
        yield sample("x", dist.Normal(matrix[0, 1], 1))

    task = await fa.compile(simulator, args=(stats.invwishart(5, np.eye(2)),))
    assert task.schema["matrix"].support == fa.support.Covariance(2)
    turned = (stats.ortho_group(2),)
    with pytest.raises(fa.SimulatorError, match=r"'matrix'.*ortho_group.*orthogonal.*schema="):
        await fa.compile(simulator, args=turned)
    assert "matrix" in (await fa.compile(simulator, args=turned, known_inputs=["matrix"])).schema
