import dataclasses
import json
import subprocess
import sys
import threading
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import foerster_async as fa
from examples.benchmarks.deployment import FAULTS, failures, gaussian_sampler
from foerster_async import dist, sample
from foerster_async.checks.ranks import Ranks
from foerster_async.checks.verdict import Criterion, MaskFindings
from tests.models import chain
from tests.simulation.simulators import half_nan
from tests.training.samples import make


def failed(assessment):
    return {check["check"] for check in assessment.checks if not check["passed"]}


@pytest.mark.parametrize("unit", [1.0, 1000.0])
@pytest.mark.parametrize("fault", FAULTS)
async def test_only_the_exact_sampler_passes(fault, unit):
    assert await failures(fault, 1, unit) == (fault != "exact")


async def test_ranks_alone_would_pass_the_prior(gaussian_task):
    assessment = await fa.checks.calibration(sampler=gaussian_sampler("prior"))(gaussian_task)
    assert failed(assessment) == {"data", "density", "regression"}


def verdict(truth, draws, features, rng, tolerance=0.1, level=0.01):
    labels = [f"z[{i}]" for i in range(truth.shape[1])]
    ranks = Ranks(labels, ["z"] * len(labels))
    ranks.add(truth, draws, np.ones(truth.shape, bool), rng)
    findings = ranks.findings(features, tolerance, SimpleNamespace(check=int))
    return Criterion(tolerance, level).assess([MaskFindings({}, {}, findings)])


@pytest.mark.parametrize("shared", [0.0, 0.99])
def test_the_level_holds_without_tolerance_however_a_row_is_correlated(shared):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(100):
        own, common = rng.normal(size=(100, 16, 10)), rng.normal(size=(100, 16, 1))
        values = np.sqrt(1 - shared) * own + np.sqrt(shared) * common
        features = rng.normal(size=(100, 3))
        alarms += not verdict(values[:, 0], values[:, 1:], features, rng, 0, 0.05).passed
    assert alarms <= 5


def test_small_errors_pass_however_many_rows_show_them():
    rng = np.random.default_rng(0)
    truth, draws = rng.normal(size=(20_000, 1)), rng.normal(0.04, 0.96, (20_000, 31, 1))
    assert verdict(truth, draws, truth[:, :0], rng).passed
    assert not verdict(truth, draws, truth[:, :0], rng, tolerance=0).passed


def test_right_margins_with_a_lost_correlation_fail_jointly():
    rng = np.random.default_rng(0)
    truth = rng.multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 1000)
    assert failed(verdict(truth, rng.normal(size=(1000, 31, 2)), truth[:, :0], rng)) >= {"pairs"}


def test_tarp_sees_what_is_far_too_narrow():
    rng = np.random.default_rng(0)
    truth, draws = rng.normal(size=(500, 3)), rng.normal(0, 0.5, (500, 31, 3))
    assert "tarp" in failed(verdict(truth, draws, truth[:, :0], rng))


def test_one_narrow_element_among_many_is_named():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(800, 32, 40))
    values[:, 1:, 17] *= 0.7
    assessment = verdict(values[:, 0], values[:, 1:], values[:, 0, :0], rng)
    coverage = next(check for check in assessment.checks if check["check"] == "coverage")
    assert (coverage["passed"], coverage["result"]["subject"]) == (False, "z[17]")


@pytest.mark.parametrize("link", ["square", "scale", "one of many", "each its own"])
def test_ignoring_the_data_is_caught_whatever_their_link(link):
    rng = np.random.default_rng(0)
    rows, unknowns = (200, 300) if link == "each its own" else (1000, 1)
    z, noise = rng.normal(size=(rows, unknowns)), rng.normal(size=(rows, 300))
    x = {
        "square": z**2 + 0.1 * noise[:, :1],
        "scale": np.exp(z[:, :1] / 2) * noise[:, :50],
        "one of many": noise[:, :100] + 2 * z[:, :1] * (np.arange(100) == 7),
        "each its own": z + 0.5 * noise,
    }[link]
    assert failed(verdict(z, rng.normal(size=(rows, 31, unknowns)), x, rng)) == {"data"}


async def conjugate():
    exposure = yield sample("exposure", dist.Uniform(0.5, 2))
    rate = yield sample("rate", dist.Gamma(2, rate=1))
    yield sample("events", dist.Poisson(rate * exposure), shape=(3,))
    shares = yield sample("shares", dist.Dirichlet([1.0, 1.0, 1.0]))
    yield sample("label", dist.Categorical(shares, values=["a", "b", "c"]))


def conjugate_sampler(wrong):
    def sampler(observed, draws, rng):
        events, exposure = np.ma.masked_array(observed["events"]), observed["exposure"]
        rate = rng.gamma(2 + events.sum(), 1 / (1 + events.count() * exposure), draws)
        fresh = rng.poisson(
            rate[:, None] * exposure * (1.5 if wrong == "events" else 1), (draws, 3)
        )
        if "label" in observed:
            shares = rng.dirichlet(1 + (np.array(["a", "b", "c"]) == observed["label"]), draws)
            return {"rate": rate, "events": fresh, "shares": shares}
        chances = [0.6, 0.2, 0.2] if wrong == "label" else observed["shares"]
        return {
            "rate": rate,
            "events": fresh,
            "label": rng.choice(["a", "b", "c"], draws, p=chances),
        }

    return sampler


@pytest.mark.parametrize(
    ("wrong", "given"),
    [(None, "label"), (None, "shares"), ("events", "label"), ("label", "shares")],
)
async def test_counts_labels_shares_known_inputs_and_gaps(wrong, given):
    task = await fa.compile(conjugate, known_inputs=["exposure"])
    check = fa.checks.calibration(
        sampler=conjugate_sampler(wrong),
        conditionings=[{"events": [True, False, True], given: True}],
        simulations=400,
    )
    assessment = await check(task)
    assert assessment.passed == (wrong is None)
    assert assessment.checks[0]["mask"]["observed"]["events"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
def test_an_async_sampler_gets_and_gives_stems(loop):
    steps = np.arange(4)
    root = 0.6 * np.tril(0.8 ** (steps[:, None] - steps).astype(float))
    covariance = np.linalg.inv(np.linalg.inv(root @ root.T) + 4 * np.eye(4))

    async def smoother(observed, draws, rng):
        await anyio.lowlevel.checkpoint()
        mean = 4 * covariance @ observed["sensor"]
        return {"state": rng.multivariate_normal(mean, covariance, draws)}

    async def main():
        task = await fa.compile(chain, args=(4,), targets=["state"])
        return await fa.checks.calibration(sampler=smoother, simulations=150)(task)

    assert anyio.run(main, backend=loop).passed


async def test_a_default_network_passes_and_keeps_its_evidence(gaussian_fitted):
    fitted = await fa.validate(gaussian_fitted, fa.checks.calibration())
    assert fitted.deployment_status == "validation-passed"
    checks = fitted.assessment.checks
    of_ranks = {"ranks", "coverage", "tarp", "pairs", "data"}
    assert {check["check"] for check in checks} == of_ranks | {"density", "weights", "regression"}
    assert {check["mask"]["name"] for check in checks} == {"complete", "gaps"}
    assert checks[0]["mask"]["observed"] == {"z": 0, "x": 1, "y": 1}
    assert (checks[0]["data"]["rows"], checks[0]["tolerance"]) == (1000, 0.1)
    assert json.loads(json.dumps(checks, allow_nan=False)) == checks
    assert fa.thaw(fa.freeze(fitted)).assessment == fitted.assessment


async def test_a_biased_network_fails(biased):
    fitted = await fa.validate(biased, fa.checks.calibration())
    assert fitted.deployment_status == "validation-failed" and "ranks" in failed(fitted.assessment)


async def test_rows_come_from_the_plain_generator(gaussian_fitted):
    async def drifted():
        z = yield sample("z", dist.Normal(0, 1))
        x = yield sample("x", dist.Normal(z + 2, 1))
        yield sample("y", dist.Normal(2 * x + z, 1))

    task = dataclasses.replace(gaussian_fitted.task, simulator=drifted)
    check = fa.checks.calibration(simulations=200)
    assert (await check(dataclasses.replace(gaussian_fitted, task=task))).passed is False


async def test_a_bank_stands_in_for_the_simulator(gaussian_fitted):
    alone = fa.thaw(fa.freeze(gaussian_fitted))
    with pytest.raises(fa.UnsupportedError, match="simulations=, or load"):
        await fa.checks.calibration()(alone)
    many, few = [await fa.simulate(gaussian_fitted.task, rows, seed=0) for rows in (200, 20)]
    assert (await fa.checks.calibration(simulations=many)(alone)).passed is True
    assert (await fa.checks.calibration(simulations=few)(alone)).passed is None
    plan = dataclasses.replace(alone.provenance, bank=many.fingerprint)
    with pytest.raises(ValueError, match="Training has seen"):
        await fa.checks.calibration(simulations=many)(dataclasses.replace(alone, provenance=plan))


async def test_a_simulator_that_awaits_is_run_only_as_often_as_told():
    async def service(rng):
        await anyio.sleep(0)
        return {"z": rng.normal(), "x": rng.normal()}

    real = fa.support.Real()
    task = fa.boundary(service, id="service", schema={"z": real, "x": real}, targets=["z"])
    prior = gaussian_sampler("prior")

    def sampler(observed, draws, rng):
        return prior(observed | {"y": 0}, draws, rng)

    with pytest.raises(ValueError, match="how often"):
        await fa.checks.calibration(sampler=sampler)(task)
    assert (await fa.checks.calibration(sampler=sampler, simulations=100)(task)).passed


async def test_the_banks_failure_policy_is_followed(gaussian_fitted):
    async def flaky():
        z = yield sample("z", dist.Normal(0, 1))
        x = yield sample("x", dist.Normal(z, 1))
        yield sample("y", dist.Normal(2 * x + z if int(1e6 * x) % 2 else np.nan, 1))

    task = dataclasses.replace(gaussian_fitted.task, simulator=flaky)
    strict = dataclasses.replace(gaussian_fitted, task=task)
    with pytest.raises(fa.SimulationError):
        await fa.checks.calibration()(strict)
    plan = dataclasses.replace(strict.provenance, failures=fa.Failures(drop=True))
    assessment = await fa.checks.calibration(simulations=400)(
        dataclasses.replace(strict, provenance=plan)
    )
    data = assessment.checks[0]["data"]
    assert assessment.passed and data["rows"] + data["dropped"] == 400 and 150 < data["rows"] < 250


async def test_a_model_of_a_bank_with_dropped_rows_is_validated_on_rows_that_succeed():
    task = await fa.compile(half_nan, targets=["t"], hidden=["noise"])
    bank = await fa.simulate(task, 4000, seed=0, failures=fa.Failures(drop=True))
    fitted = fa.thaw(fa.freeze(await fa.train(task, simulations=bank)), task)
    validated = await fa.validate(fitted, fa.checks.calibration())
    data = validated.assessment.checks[0]["data"]
    assert data["rows"] + data["dropped"] == 1000 and 400 < data["dropped"] < 600
    assert validated.deployment_status == "validation-passed"


async def test_a_seed_fixes_the_assessment(gaussian_fitted):
    a, b, c = [
        await fa.checks.calibration(simulations=50, seed=s)(gaussian_fitted) for s in (3, 3, 4)
    ]
    assert a == b != c


async def test_the_loop_runs_meanwhile_and_can_cancel(gaussian_task):
    began, threads = threading.Event(), set(threading.enumerate())

    def endless(observed, draws, rng):
        while True:
            began.set()

    async with anyio.create_task_group() as group:
        group.start_soon(fa.checks.calibration(sampler=endless, simulations=10), gaussian_task)
        while not began.is_set():
            await anyio.sleep(0.01)
        group.cancel_scope.cancel()
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"simulations": 1}, "at least 2"),
        ({"draws": 1}, "draws"),
        ({"tolerance": 10}, "below 1"),
        ({"level": 0}, "level"),
        ({"sampler": "exact"}, "function"),
        ({"conditionings": ["x"]}, "list of lists"),
        ({"conditionings": [["X"]]}, "Did you mean 'x'"),
        ({"conditionings": [["z"]]}, "target"),
        ({"conditionings": [{"x": 1.0}]}, "bools"),
        ({"sampler": lambda observed, draws, rng: np.zeros(draws)}, "mapping"),
        ({"sampler": lambda observed, draws, rng: {"z": np.zeros(3)}}, "31 draws"),
        ({"sampler": lambda observed, draws, rng: {"z": np.full(draws, np.nan)}}, "NaN"),
        ({"sampler": lambda observed, draws, rng: {"x": np.zeros(draws)}}, "nothing to check"),
    ],
)
async def test_bad_settings_are_named(gaussian_fitted, settings, words):
    with pytest.raises(fa.FoersterError, match=words):
        await fa.checks.calibration(**{"simulations": 5} | settings)(gaussian_fitted)


def test_importing_the_checks_imports_nothing_heavy():
    code = "import sys, foerster_async.checks; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert {"jax", "sklearn", "scipy.special", "scipy.linalg"}.isdisjoint(loaded.stdout.split())


@pytest.mark.parametrize(("most_used", "passed"), [(20, True), (3, False)])
async def test_the_number_of_trials_varies_as_in_training(most_used, passed):
    async def trial(m):
        yield sample("x", dist.Normal(m, 1))

    async def trials():
        m = yield sample("m", dist.Normal(0, 1))
        yield fa.repeat("trial", trial, m, count=range(3, 21))

    counts = set()

    def sampler(observed, draws, rng):
        counts.add(len(x := observed["trial", "x"]))
        precision = 1 + len(x[:most_used])
        return {"m": rng.normal(x[:most_used].sum() / precision, precision**-0.5, draws)}

    task = await fa.compile(trials, targets=["m"])
    assert (await fa.checks.calibration(sampler=sampler)(task)).passed is passed
    assert counts == set(range(3, 21))


@pytest.mark.parametrize("name", make.BACKENDS)
async def test_both_backends_answer_every_check_on_mixed_variables(name):
    fitted = await fa.load(make.FOLDER / f"{name}-2.msgpack", await make.compiled())
    for check in fa.checks.calibration, fa.checks.predictive, fa.checks.reference:
        assessment = await check(simulations=30)(fitted)
        assert assessment.passed is not True  # so few rows certify nothing
        assert {each["mask"]["name"] for each in assessment.checks} == {"complete", "gaps"}
