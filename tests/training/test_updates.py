"""The updates and their optimizers, on a linear regression whose answer is known in closed form."""

import copy
import dataclasses
import itertools
from dataclasses import dataclass

import jax
import numpy as np
import optax
import pytest

import foerster_async as fa
from foerster_async.fitted.state import averaged, initial_state
from foerster_async.networks.contract import FIXED, Backend, Hyperparameters
from foerster_async.training.updates import Updater

INPUTS, OUTPUTS, BATCH = 40, 3, 64
USUAL = Hyperparameters(batch=BATCH, rate=0.05, updates=500, weight_decay=0)


@dataclass(frozen=True)
class Regression:
    backend: Backend

    def shapes(self):
        return {"map/b": (OUTPUTS,), "map/w": (INPUTS, OUTPUTS), FIXED + "noise": ()}

    def loss(self, parameters, batch, key):
        """The rows are the last axis of `y`, since the loop must not care where they are."""
        guess = batch["x"] @ parameters["map/w"] + parameters["map/b"]
        guess += parameters[FIXED + "noise"] * jax.random.normal(key, guess.shape, guess.dtype)
        return 0.5 * ((guess.T - batch["y"]) ** 2).sum(0)


class Rows:
    """The same rows in every block, with strongly correlated inputs."""

    def __init__(self, batch, dtype):
        rng, size = np.random.default_rng(0), 50 * BATCH
        x = 0.3 * rng.normal(size=(size, INPUTS)) + rng.normal(size=(size, 1))
        y = x @ rng.normal(0, 0.3, (INPUTS, OUTPUTS)) + 1 + 0.1 * rng.normal(size=(size, OUTPUTS))
        self.x, self.y, self.batch = x.astype(dtype), y.astype(dtype), batch

    def block(self, number, count):
        x, y = (a.reshape(-1, self.batch, a.shape[1])[:count] for a in (self.x, self.y))
        return {"x": x, "y": y.mT}


class Problem:
    def __init__(self, usual=USUAL, noise=0.0, dtype="float32", optimizer=None):
        network = Regression(fa.backends.Flow(dtype=dtype, device="cpu"))
        self.rows, self.annealed = Rows(BATCH // usual.parts, dtype), optimizer is None
        self.updater = Updater(network, optimizer, usual, self.rows)
        self.block = self.rows.block(0, self.updater.block_batches)
        zeros = {name: np.zeros(shape) for name, shape in network.shapes().items()}
        self.start, _ = self.updater.unpack(initial_state(zeros | {FIXED + "noise": noise}, dtype))

    def advance(self, state, span=range(50), first=0, seed=0):
        annealed = USUAL.rate * (1 - (first + np.arange(50)) / USUAL.updates)
        rates = annealed if self.annealed else np.ones(50)
        return self.updater.advance(state, self.block, rates, first, span, seed)

    def trained(self):
        state = self.start
        for first in range(0, USUAL.updates, 50):
            state, _ = self.advance(state, first=first)
        return self.updater.arrays(state)

    def assert_ridge_solution(self, arrays, penalty):
        x, weights = np.hstack([self.rows.x, np.ones((len(self.rows.x), 1))]), averaged(arrays)
        gram = x.T @ x + penalty * len(x) * np.eye(INPUTS + 1)
        exact = np.linalg.solve(gram, x.T @ self.rows.y)
        found = np.vstack([weights["map/w"], weights["map/b"]])
        np.testing.assert_allclose(found, exact, atol=0.02)


@pytest.mark.parametrize(("penalty", "dtype"), [(0, "float32"), (0.1, "float64")])
def test_it_reaches_the_ridge_solution(penalty, dtype):
    problem = Problem(dataclasses.replace(USUAL, penalty=penalty), dtype=dtype)
    problem.assert_ridge_solution(arrays := problem.trained(), penalty)
    assert {array.dtype.name for array in arrays.values()} == {dtype, "int32"}


@pytest.mark.parametrize(
    "optimizer",
    [optax.sgd(0.02), fa.soap(optax.linear_schedule(0.05, 0, 500))],
    ids=["sgd", "soap"],
)
def test_a_users_optimizer_reaches_it_too(optimizer):
    problem = Problem(dataclasses.replace(USUAL, penalty=0.5), optimizer=optimizer)
    problem.assert_ridge_solution(problem.trained(), 0.5)


def test_a_users_optimizer_gets_the_plain_gradient_and_keeps_its_rate():
    problem = Problem(optimizer=optax.sgd(0.25))
    state, _ = problem.advance(problem.start, range(1))
    x, y = problem.rows.x[:BATCH], problem.rows.y[:BATCH]
    found = problem.updater.arrays(state)["weights/map/w"]
    np.testing.assert_allclose(found, 0.25 * x.T @ y / BATCH, rtol=1e-4, atol=1e-6)


def test_an_optimizer_can_search_along_a_line():
    search = optax.scale_by_backtracking_linesearch(max_backtracking_steps=20)
    problem = Problem(optimizer=optax.chain(optax.sgd(10.0), search))
    _, losses = problem.advance(problem.start)
    assert losses[-1].mean() < losses[0].mean() / 2


UNUSUAL = optax.chain(
    optax.add_noise(0.01, 0.5, jax.random.key(3)),
    optax.scale_by_adam(mu_dtype="bfloat16"),
    optax.contrib.reduce_on_plateau(),
    optax.scale(-0.01),
)


@pytest.mark.parametrize("optimizer", [None, UNUSUAL], ids=["default", "unusual"])
def test_splitting_a_range_and_storing_the_state_change_no_bit(optimizer):
    problem = Problem(noise=0.1, optimizer=optimizer)
    arrays, original = problem.updater.arrays, copy.deepcopy(problem.updater.arrays(problem.start))
    whole, losses = problem.advance(problem.start)
    state, parts = problem.start, []
    for first, last in itertools.pairwise([0, 1, 3, 10, 37, 50]):
        assert all(array.dtype.kind in "iuf" for array in arrays(state).values())
        state, restored = problem.updater.unpack(arrays(state))
        state, part = problem.advance(state, range(first, last))
        parts.append(part)
        assert restored
    np.testing.assert_equal(arrays(state), arrays(whole))
    np.testing.assert_equal(np.concatenate(parts), losses)
    np.testing.assert_equal(arrays(problem.start), original)


def test_another_optimizers_state_is_not_taken_and_injected_settings_are_the_new_ones():
    def updater(optimizer):
        return Problem(optimizer=optimizer).updater

    fast, slow = (updater(optax.inject_hyperparams(optax.adam)(rate)) for rate in (0.5, 0.25))
    arrays = fast.arrays(fast.unpack(Problem().trained())[0])
    arrays["optimizer/count"] = np.array(7, np.int32)
    state, restored = slow.unpack(arrays)
    assert restored and state.optimizer.count == 7
    assert state.optimizer.hyperparams["learning_rate"] == 0.25
    assert not updater(None).unpack(arrays)[1]


def test_noise_differs_with_the_seed_and_the_step():
    problem, options = Problem(noise=1.0), ({}, {"seed": 2**70}, {"first": 7})
    found = {problem.advance(problem.start, range(1), **given)[1][0, 0] for given in options}
    assert len(found) == 3


def test_holdout_losses_are_those_of_the_averaged_weights():
    problem = Problem()
    state, _ = problem.advance(problem.start)
    weights = averaged(arrays := problem.updater.arrays(state))
    assert not np.allclose(weights["map/w"], arrays["weights/map/w"])
    errors = problem.block["x"][3] @ weights["map/w"] + weights["map/b"] - problem.block["y"][3].T
    found = problem.updater.losses(state, problem.block, 53, 0)
    np.testing.assert_allclose(found, 0.5 * (errors**2).sum(1), rtol=1e-4, atol=1e-5)


def test_a_batch_that_overflows_is_reported_and_does_no_harm():
    problem = Problem()
    problem.block["x"][5, 0, 0] = 1e38
    state, losses = problem.advance(problem.start)
    assert np.flatnonzero(~np.isfinite(losses).all(1)).tolist() == [5]
    assert all(np.isfinite(array).all() for array in problem.updater.arrays(state).values())


def test_a_batch_in_parts_gives_the_updates_of_the_whole():
    def first_update(parts, noise=0.0):
        problem = Problem(dataclasses.replace(USUAL, parts=parts), noise, "float64")
        if noise:
            problem.rows.x[:] = problem.rows.y[:] = 0
        state, losses = problem.advance(problem.start, range(1))
        return problem.updater.arrays(state), losses[0]

    (whole, losses), (parted, same_losses) = first_update(1), first_update(4)
    np.testing.assert_allclose(same_losses, losses)
    for name, value in whole.items():
        np.testing.assert_allclose(parted[name], value, atol=1e-9)
    assert len(set(first_update(4, noise=1.0)[1])) == BATCH  # each part has noise of its own


def test_soap_serves_any_pytree_and_beats_adam_on_correlated_inputs():
    rows = Rows(BATCH, "float32")
    x, y = rows.x[:400], rows.y[:400]

    def loss(parameters):
        (matrix, bias), gain = parameters["layer"], parameters["gain"]
        return ((x @ matrix + bias - y) ** 2).mean() + (gain - 1) ** 2

    def final_loss(optimizer):
        def step(carried, _):
            parameters, state = carried
            change, state = optimizer.update(jax.grad(loss)(parameters), state, parameters)
            return (optax.apply_updates(parameters, change), state), loss(parameters)

        layer = np.zeros((INPUTS, OUTPUTS), "float32"), np.zeros(OUTPUTS, "float32")
        start = {"layer": layer, "gain": np.float32(0.9)}
        return jax.lax.scan(step, (start, optimizer.init(start)), length=150)[1][-1]

    assert final_loss(fa.soap(0.01, weight_decay=0.001)) < final_loss(optax.adam(0.01))
