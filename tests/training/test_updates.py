"""The optimizer, on a linear regression whose answer is known in closed form."""

import copy
import dataclasses
import itertools
from dataclasses import dataclass

import jax
import numpy as np
import pytest

from foerster_async.data.layout import FREE
from foerster_async.networks.contract import FIXED, Backend, Network, Recipe
from foerster_async.training.updates import Updater, averaged
from tests.networks.test_flow import layout_of

INPUTS, OUTPUTS, BATCH = 40, 3, 64
LAYOUT = layout_of((FREE, (INPUTS + OUTPUTS,), 0))
RECIPE = Recipe(batch=BATCH, rate=0.05, updates=500, decay=0)


@dataclass(frozen=True, kw_only=True)
class Linear(Backend):
    def sized(self, layout, rows):
        return self

    def build(self, layout):
        return Regression(self)


class Regression(Network):
    layout = LAYOUT

    def __init__(self, backend):
        self.backend = backend

    def recipe(self, rows):
        return RECIPE

    def shapes(self):
        return {"map/b": (OUTPUTS,), "map/w": (INPUTS, OUTPUTS), FIXED + "noise": ()}

    def initialize(self, rng, values):
        return {name: np.zeros(shape) for name, shape in self.shapes().items()}

    def loss(self, parameters, values, observed, key):
        guess = values[:, :INPUTS] @ parameters["map/w"] + parameters["map/b"]
        guess += parameters[FIXED + "noise"] * jax.random.normal(key, guess.shape, guess.dtype)
        return 0.5 * ((guess - values[:, INPUTS:]) ** 2).sum(1)

    def draw(self, *question):
        raise AssertionError("Training never draws.")


def problem(recipe=RECIPE, noise=0.0, dtype="float32"):
    """An updater, its first state, and a block of rows with strongly correlated inputs."""
    rng = np.random.default_rng(0)
    network = Linear(dtype=dtype).build(LAYOUT)
    updater = Updater(network, recipe)
    x = 0.3 * rng.normal(size=(updater.block, BATCH, INPUTS))
    x += rng.normal(size=(updater.block, BATCH, 1))
    y = x @ rng.normal(0, 0.3, (INPUTS, OUTPUTS)) + 1 + 0.1 * rng.normal(size=x[..., :3].shape)
    values = np.concatenate([x, y], -1)
    state = updater.start(network.initialize(rng, values) | {FIXED + "noise": noise})
    return updater, state, (values, np.ones(values.shape, bool))


def advance(updater, state, data, start=0, stop=None, first=0, seed=0):
    steps = first + np.arange(updater.block)
    rates = updater.recipe.rate * (1 - steps / updater.recipe.updates)
    return updater.advance(state, *data, rates, first, start, stop or updater.block, seed)


@pytest.mark.parametrize(("penalty", "dtype"), [(0, "float32"), (0.1, "float64")])
def test_it_reaches_the_ridge_solution(penalty, dtype):
    updater, state, data = problem(dataclasses.replace(RECIPE, penalty=penalty), dtype=dtype)
    for first in range(0, RECIPE.updates, updater.block):
        state, _ = advance(updater, state, data, first=first)
    x, y = np.split(data[0].reshape(-1, INPUTS + OUTPUTS), [INPUTS], 1)
    x = np.hstack([x, np.ones((len(x), 1))])
    exact = np.linalg.solve(x.T @ x + penalty * len(x) * np.eye(INPUTS + 1), x.T @ y)
    weights = averaged(state)
    np.testing.assert_allclose(np.vstack([weights["map/w"], weights["map/b"]]), exact, atol=0.02)
    assert {name: array.shape for name, array in state.items()} == updater.state_shapes()
    assert {array.dtype.name for array in state.values()} == {dtype}


def test_splitting_a_range_changes_no_bit_and_spares_the_old_state():
    updater, start, data = problem(noise=0.1)
    original = copy.deepcopy(start)
    whole, losses = advance(updater, start, data)
    state, parts = start, []
    for first, last in itertools.pairwise([0, 1, 3, 10, 37, updater.block]):
        state, part = advance(updater, copy.deepcopy(state), data, first, last)
        parts.append(part)
    np.testing.assert_equal(state, whole)
    np.testing.assert_equal(np.concatenate(parts), losses)
    np.testing.assert_equal(start, original)


def test_noise_differs_with_the_seed_and_the_step():
    updater, state, data = problem(noise=1.0)
    options = {}, {"seed": 2**70}, {"first": 7}
    assert len({advance(updater, state, data, 0, 1, **given)[1][0] for given in options}) == 3


@pytest.mark.parametrize("rows", [0, 1, BATCH + 1, 4000])
def test_holdout_losses_are_those_of_the_averaged_weights(rows):
    updater, state, data = problem()
    state, _ = advance(updater, state, data)
    weights = averaged(state)
    assert not np.allclose(weights["map/w"], state["weights/map/w"])
    values = np.random.default_rng(1).normal(size=(rows, INPUTS + OUTPUTS))
    errors = values[:, :INPUTS] @ weights["map/w"] + weights["map/b"] - values[:, INPUTS:]
    found = updater.losses(state, values, np.ones(values.shape, bool), 0)
    np.testing.assert_allclose(found, 0.5 * (errors**2).sum(1), rtol=1e-4, atol=1e-6)


def test_a_batch_that_overflows_is_reported_and_does_no_harm():
    updater, state, (values, observed) = problem()
    values[5, 0, 0] = 1e38
    state, losses = advance(updater, state, (values, observed))
    assert np.flatnonzero(~np.isfinite(losses)).tolist() == [5]
    assert all(np.isfinite(array).all() for array in state.values())


def test_a_batch_in_parts_gives_the_updates_of_the_whole():
    def run(parts, noise):
        recipe = dataclasses.replace(RECIPE, parts=parts)
        updater, state, data = problem(recipe, noise, "float64")
        alike = np.broadcast_to(data[0][0, 0], data[0][0].shape)
        return advance(updater, state, data, stop=1), updater.losses(state, alike, alike > 0, 0)

    ((whole, loss), _), ((parted, same_loss), _) = run(1, 0.0), run(4, 0.0)
    assert same_loss == pytest.approx(loss)
    for name, value in whole.items():
        np.testing.assert_allclose(parted[name], value, atol=1e-9)
    assert len(set(run(4, 1.0)[1])) == BATCH  # each part has noise of its own
