import json
import threading

import anyio
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import foerster_async as fa
from examples.benchmarks.model_choice import COUNTS, DISPERSIONS, by_quadrature, compiled, counts
from foerster_async import dist, repeat, sample
from foerster_async.comparison.simulating import recombined
from foerster_async.comparison.summaries import Summaries
from tests.inference.untrained import untrained


@pytest.fixture(scope="module")
def models():
    return anyio.run(compiled)


async def test_evidences_are_those_of_quadrature(models):
    prior = {"Poisson": 200, "spread": 1, "geometric": 1}
    compared = await fa.compare(models, {"count": COUNTS}, prior=prior, seed=0)
    right = by_quadrature(COUNTS)
    assert compared.log_evidence == pytest.approx(right, abs=0.02)
    assert max(compared.error.values()) < 0.005 and not compared.warnings
    odds = compared.probability["Poisson"] / compared.probability["spread"]
    assert odds == pytest.approx(200 * np.exp(right["Poisson"] - right["spread"]), rel=0.03)
    assert compared.misfit["geometric"] and not compared.misfit["spread"]
    assert compared.ranking[-1] == compared.to_pandas().index[-1] == "geometric"
    assert json.loads(json.dumps(compared.to_dict()))["exact"]["spread"] is True
    assert "-214.09" in compared.summary() and "-214.09" in compared._repr_html_()
    assert len(fa.plots.comparison(compared).axes) == 2


@pytest.mark.parametrize("exact", [None, False])
@pytest.mark.parametrize(
    "data", [[3] * 100, [0, 12] * 50, np.random.default_rng(0).poisson(900, 100)]
)
async def test_data_that_no_model_makes_are_flagged(models, data, exact):
    compared = await fa.compare(models, {"count": data}, exact=exact, simulations=1000, seed=0)
    assert compared.warnings[0].startswith("None of the models could have made")


async def row(intercept, slope):
    mean = intercept + (0 if slope is None else slope * (yield fa.given("x")))
    yield sample("y", dist.Normal(mean, 1))


async def line(sloped):
    intercept = yield sample("intercept", dist.Normal(0, 30))
    slope = (yield sample("slope", dist.Normal(0, 30))) if sloped else None
    yield repeat("row", row, intercept, slope, count=range(2, 500))


@pytest.mark.parametrize("exact", [None, False])
async def test_a_covariate_that_one_model_lacks_under_vague_priors(exact):
    rng = np.random.default_rng(1)
    x = rng.normal(size=20)
    table = pd.DataFrame({"x": x, "y": 4 + 0.7 * x + rng.normal(size=20)})
    flat = await fa.compile(line, args=(False,))
    sloped = await fa.compile(line, args=(True,), design=table)
    compared = await fa.compare(
        {"flat": flat, "sloped": sloped}, table, exact=exact, simulations=15_000, seed=0
    )
    right = [
        stats.multivariate_normal(cov=np.eye(20) + 900 + 900 * k * np.outer(x, x)).logpdf(table.y)
        for k in (0, 1)
    ]
    factor = compared.log_bayes_factor["sloped"] - compared.log_bayes_factor["flat"]
    assert factor == pytest.approx(right[1] - right[0], abs=0.3 if exact is False else 0.02)
    assert not compared.warnings and (compared.log_evidence["flat"] is None) == (exact is False)


async def noisy(sd, implicit, input_sd=1.0):
    x = yield sample("x", dist.Normal(0, input_sd))
    mean = x + (yield sample("m", dist.Normal(0, 1)))
    yield sample(
        "y", dist.Implicit(lambda r: r.normal(mean, sd)) if implicit else dist.Normal(mean, sd)
    )


async def test_an_implicit_model_gets_its_evidence_beside_an_exact_one_given_the_inputs():
    settings = {"narrow": (0.5, False), "wide": (2, True), "other inputs": (0.5, False, 50)}
    tasks = {n: await fa.compile(noisy, args=a, known_inputs=["x"]) for n, a in settings.items()}
    compared = await fa.compare(tasks, {"x": 1.5, "y": 3.5}, simulations=8000, seed=0)
    for name, (sd, implicit, *_) in settings.items():
        right = stats.norm.logpdf(2, 0, np.hypot(1, sd))
        assert compared.log_evidence[name] == pytest.approx(right, abs=0.2 if implicit else 0.02)
        assert compared.exact[name] is not implicit


async def test_a_prior_under_which_most_runs_fail_still_has_an_evidence():
    async def vague():
        yield sample("k", dist.Poisson(np.exp((yield sample("log rate", dist.Normal(0, 300))))))

    compared = await fa.compare({"vague": await fa.compile(vague)}, {"k": 4}, seed=0)
    right = stats.norm.logpdf(0, 0, 300) - np.log(4)
    assert compared.log_evidence["vague"] == pytest.approx(right, abs=0.02)


async def test_a_model_that_was_loaded_without_its_task_takes_part(gaussian_fitted):
    models = {"loaded": fa.thaw(fa.freeze(gaussian_fitted)), "task": gaussian_fitted.task}
    for exact in None, False:
        options = {"exact": exact, "simulations": 4000, "seed": 0}
        compared = await fa.compare(models, {"x": 1, "y": 2.5}, **options)
        assert compared.probability["loaded"] == pytest.approx(0.5, abs=0.1)
    assert (await fa.compare(models, {"x": 1, "y": 25}, seed=0)).misfit["loaded"]


async def test_censored_data_and_a_model_that_rules_the_data_out():
    async def wait(law):
        yield sample("t", law, shape=3)

    laws = {
        "fast": dist.Exponential(rate=1),
        "slow": dist.Exponential(rate=0.2),
        "short": dist.Uniform(0, 1),
    }
    tasks = {name: await fa.compile(wait, args=(law,)) for name, law in laws.items()}
    observed = {"t": [0.5, 2.0, fa.between(3, np.inf)]}
    compared = await fa.compare(tasks, observed, seed=0)
    right = {"fast": -5.5, "slow": 2 * np.log(0.2) - 1.1, "short": -np.inf}
    assert compared.log_evidence == pytest.approx(right, abs=0.01)
    assert compared.probability["short"] == 0 and not compared.warnings
    with pytest.raises(fa.UnsupportedError, match="between needs"):
        await fa.compare(tasks, observed, exact=False)
    with pytest.raises(ValueError, match="'t'"):
        await fa.compare(tasks, {"t": [-1, 1, 1]})


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_boundaries_that_differ_only_in_the_order_of_their_data(loop):
    lags = np.abs(np.arange(30)[:, None] - np.arange(30))
    laws = {"white": np.eye(30), "red": 0.3**lags}
    y = np.random.default_rng(6).normal(size=30) @ np.linalg.cholesky(laws["red"]).T

    def task(name):
        def simulator(rng, count):
            return {"y": rng.multivariate_normal(np.zeros(30), laws[name], count)}

        return fa.boundary(simulator, id=name, schema={"y": fa.support.Real(30)}, batched=True)

    async def main():
        return await fa.compare(
            {name: task(name) for name in laws}, {"y": y}, simulations=10_000, seed=0
        )

    compared = anyio.run(main, backend=loop)
    found, error = compared.log_bayes_factor, max(compared.error.values())
    white, red = (stats.multivariate_normal(cov=cov).logpdf(y) for cov in laws.values())
    assert found["red"] - found["white"] == pytest.approx(red - white, abs=3 * error)
    assert error < 0.5 and red - white > 2.5


def test_summaries_of_exchangeable_data_ignore_their_order():
    rng = np.random.default_rng(0)
    simulated = {"y": rng.poisson(rng.lognormal(1, 0.3, (500, 1)), (500, 100)).astype(float)}
    summaries = Summaries({"y": 1.0 * COUNTS[None]}, [simulated], rng, lambda: None)
    assert summaries({"y": 1.0 * np.sort(COUNTS)[None]}) == pytest.approx(0, abs=1e-4)


def test_recombined_trials_stay_in_their_block_and_place_and_with_their_partners():
    codes = np.arange(12.0)[:, None] + 100 * np.arange(5)
    mixed = next(recombined({"a": codes, "b": -codes}, 4, np.random.default_rng(0)))
    assert (mixed["a"] // 100 == np.arange(5)).all() and (mixed["a"] == -mixed["b"]).all()
    assert (mixed["a"] % 100 // 4 == np.arange(12)[:, None] // 4).all()
    assert (mixed["a"] != codes).any()


async def test_a_simulator_that_awaits_is_run_no_more_than_allowed_and_can_be_cancelled():
    runs, threads = [], set(threading.enumerate())

    async def service(rng):
        await anyio.lowlevel.checkpoint()
        runs.append(None)
        return {"y": rng.normal()}

    tasks = {n: fa.boundary(service, id=n, schema={"y": fa.support.Real()}) for n in "ab"}
    with pytest.raises(ValueError, match="how often"):
        await fa.compare(tasks, {"y": 0.3})
    first, second = [await fa.compare(tasks, {"y": 0.3}, simulations=1000, seed=1) for _ in "12"]
    assert first == second and len(runs) <= 4000
    assert first.probability["a"] == pytest.approx(0.5, abs=0.1)
    with anyio.CancelScope() as scope:
        await fa.compare(tasks, {"y": 0.3}, simulations=10**6, on_progress=lambda _: scope.cancel())
    assert scope.cancelled_caught and set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"models": []}, "mapping of names"),
        ({"models": {"a": counts}}, "'a'.* must be a Task"),
        ({"prior": {"Poisson": 1}}, "names of the models"),
        ({"prior": dict.fromkeys(DISPERSIONS, -1)}, "not negative"),
        ({"observed": {}}, "no data"),
        ({"observed": {"count": COUNTS, "dispersion": 1}}, "dispersion"),
        ({"simulations": 10}, "at least 1000"),
    ],
)
async def test_bad_arguments_are_named(models, change, words):
    with pytest.raises(fa.FoersterError, match=words):
        await fa.compare(**{"models": models, "observed": {"count": COUNTS}} | change)


async def test_nested_models_take_one_table_as_their_design_or_none():
    table = pd.DataFrame({"x": [0.0, 1, 2], "y": [0.1, 2.2, 3.9]})
    cov = np.eye(3) + 900 + 900 * np.outer(table.x, table.x)
    for design in table, None:
        tasks = {str(k): await fa.compile(line, args=(k,), design=design) for k in (False, True)}
        found = (await fa.compare(tasks, table, seed=0)).log_evidence["True"]
        assert found == pytest.approx(stats.multivariate_normal(cov=cov).logpdf(table.y), abs=0.02)


async def dosed(explained):
    m = yield sample("m", dist.Normal(0, 1))
    x = yield (sample("x", dist.Normal(m, 1)) if explained else fa.given("x"))
    yield sample("y", dist.Normal(m + x, 1))


async def test_a_covariate_cannot_be_data_in_only_one_model():
    tasks = {str(k): await fa.compile(dosed, args=(k,), design={"x": 1.5}) for k in (False, True)}
    with pytest.raises(ValueError, match="x is given in the model 'False' and is data in 'True'"):
        await fa.compare(tasks, {"x": 1.5, "y": 2.0})


async def test_a_label_that_a_design_lacks_is_no_evidence_against_its_model():
    async def treated(effect):
        arm = (yield fa.given("arm")) if effect else None
        yield sample("y", dist.Normal(effect * (arm == "drug"), 1))

    design = [{"arm": "drug"}, {"arm": "placebo"}]
    tasks = {str(k): await fa.compile(treated, args=(k,), design=design) for k in (0, 1)}
    with pytest.raises(ValueError, match="'arm'"):
        await fa.compare(tasks, {"arm": "Drug", "y": 1.0})


async def test_a_mass_at_zero_beside_a_density_is_pointed_out():
    async def rain(law):
        yield sample("y", law, shape=2)

    laws = {"hurdle": dist.ZeroInflated(dist.HalfNormal(1), 0.5), "plain": dist.Normal(0, 1)}
    tasks = {name: await fa.compile(rain, args=(law,)) for name, law in laws.items()}
    (warning,) = (await fa.compare(tasks, {"y": [0.0, 0.7]}, seed=0)).warnings
    assert "discrete in 'hurdle' and continuous in 'plain'" in warning
    for no_exact_zero in 0.3, fa.between(0, 0.05):
        assert not (await fa.compare(tasks, {"y": [no_exact_zero, 0.7]}, seed=0)).warnings


async def test_an_array_of_text_labels_is_batched_and_saved_with_its_program():
    async def poll():
        shares = yield sample("shares", dist.Dirichlet([1, 1]))
        yield sample("vote", dist.Categorical(shares, ["yes", "no"]), shape=4)

    loaded = fa.thaw(fa.freeze(await untrained(poll, rows=64)))
    compared = await fa.compare({"loaded": loaded}, {"vote": ["yes", "no", "yes", None]}, seed=0)
    assert compared.log_evidence["loaded"] == pytest.approx(-np.log(12), abs=0.02)


@pytest.mark.parametrize(
    "use",
    [lambda v: np.sum(v == "yes"), lambda v: v[0] == "yes", lambda v: list(v).count("yes")],
)
async def test_what_is_computed_from_an_array_of_text_labels_depends_on_it(use):
    async def poll():
        votes = yield sample("vote", dist.Categorical([1, 1], ["yes", "no"]), shape=4)
        yield sample("y", dist.Normal(use(votes), 1e-9))

    task = await fa.compile(poll)
    bank = await fa.simulate(task, 20, seed=0)
    assert task.parents["y"] == {"vote"} and "array of labels" in str(task.compilation)
    assert bank["y"] == pytest.approx([float(use(row)) for row in bank["vote"]], abs=1e-6)
