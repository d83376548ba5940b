"""`fa.checks.local` sees errors near one observation, which are rare under the prior."""

import numpy as np
import pytest

import foerster_async as fa
from tests.focusing.simulators import OBSERVED, counted_boundary, normal_posterior


def sampler_with(shift=0.0, widening=1.0, reach=1.5):
    def sampler(observed, draws, rng):
        mean, sd = normal_posterior(observed["x"])
        if abs(mean - 2.8) < reach:
            mean, sd = mean + shift * sd, widening * sd
        return {"theta": rng.normal(mean, sd, draws)}

    return sampler


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("error", "passes"),
    [({}, True), ({"shift": 1.0}, False), ({"widening": 3.0}, False), ({"widening": 0.4}, False)],
)
async def test_it_fails_only_wrong_posteriors(error, passes, seed):
    task, runs = counted_boundary()
    check = fa.checks.local(OBSERVED, sampler=sampler_with(**error), seed=seed)
    assert (await check(task)).passed is passes
    assert len(runs) == 200


@pytest.mark.parametrize(("error", "passes"), [({}, True), ({"shift": 1.0}, False)])
async def test_without_priors_it_takes_the_nearest_runs(error, passes):
    def simulator(rng):
        theta = rng.normal(0, 10)
        return {"theta": theta, "x": rng.normal(theta, 0.5, 2)}

    schema = {"theta": fa.support.Real(), "x": fa.support.Real(2)}
    task = fa.boundary(simulator, id="plain", schema=schema, targets=["theta"])
    check = fa.checks.local(OBSERVED, sampler=sampler_with(**error), simulations=1500, draws=15)
    assert (await check(task)).passed is passes


async def test_it_simulates_at_the_observed_counts_and_inputs():
    async def trial(theta):
        dose = yield fa.given("dose")
        yield fa.sample("y", fa.dist.Normal(theta * dose, 1))

    async def simulator():
        theta = yield fa.sample("theta", fa.dist.Normal(0, 10))
        yield fa.repeat("trial", trial, theta, count=range(1, 20))

    def sampler(observed, draws, rng):
        doses, values = observed["trial", "dose"], observed["trial", "y"]
        assert sorted(doses) == [1, 2, 4]
        precision = 0.01 + doses @ doses
        return {"theta": rng.normal(doses @ values / precision, precision**-0.5, draws)}

    observed = {("trial", "dose"): [1.0, 2.0, 4.0], ("trial", "y"): [2.9, 6.5, 11.0]}
    task = await fa.compile(simulator, targets=["theta"], design=observed)
    assert (await fa.checks.local(observed, sampler=sampler)(task)).passed


async def test_it_checks_a_focused_model_within_the_cap():
    task, runs = counted_boundary()
    check = fa.checks.local(OBSERVED, simulations=100, draws=7)
    fitted = await fa.train(task, observed=OBSERVED, simulations=300, validator=check)
    assert fitted.deployment_status == "validation-passed"
    assert len(runs) == 300
    assert np.median(np.abs(np.array(runs[200:]) - 2.8)) < 1
