"""How many updates default training can afford. Unlike a clock, a count of operations repeats.

The prices are seconds on one core of a server's processor. They were fitted to both backends on
25 models with rows of 3 to 50,000 numbers, and give the time of an update within about a quarter.
"""

import math
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from foerster_async.networks.devices import on_cpu
from foerster_async.training.loop import CHUNK_SECONDS
from foerster_async.training.packing import State
from foerster_async.training.schedule import longest_gap
from foerster_async.training.updates import RENEWAL, Updater

_ELEMENT, _GATHERED, _PRODUCT = 0.18e-9, 2.1e-9, 0.004e-9
"""For each element that an operation gives, each that it looks up, and each term of a product."""
_VIEWS = {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "stop_gradient", "iota"}
_SOLVER_ITERATIONS = 40
_COMPILED_OPERATION = 3e-3
_PREPARED_SLOT = 1e-4
"""Scaling, the linear fit and the test for unusual observations."""
_FED_VALUE, _COPIED_VALUE, _RENEWED_TILE = 5e-9, 1.9e-9, 2.5e-4
_ACCELERATION = 8


class _Cost(NamedTuple):
    seconds: float
    operations: int


def affordable_updates(
    updater: Updater, state: State, cases: int, row_seconds: float, seconds: float
) -> int:
    """The updates that fit in `seconds`, beside preparation, compilation and holdout checks.

    A check has so many `cases`, and each row of a batch takes `row_seconds` to simulate.
    """
    recipe, slots = updater.recipe, updater.network.layout.slots
    network, operations = _cost(updater.traced(state), iterations=1)
    if not on_cpu(updater.network.backend):
        network /= _ACCELERATION
    call = _COPIED_VALUE * sum(array.size for array in state.values())
    update = (
        network
        + call / min(max(CHUNK_SECONDS // (network + call), 1), updater.block)
        + recipe.batch * (row_seconds + _FED_VALUE * slots)
        + _RENEWED_TILE * len(state["tile_square"]) / RENEWAL
    )
    check = math.ceil(cases / recipe.batch) * (network + call)
    left = seconds - _COMPILED_OPERATION * operations - _PREPARED_SLOT * slots
    checks = math.ceil(left / update / longest_gap(recipe, max(int(left / update), 1)))
    return max(int((left - checks * check) / update), 1)


def _cost(jaxpr: Any, iterations: int) -> _Cost:
    """A loop of unknown length counts `iterations` times. Any inside it is a linear solver's."""
    seconds, operations = 0.0, 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if not (parts := list(jaxprs_in_params(equation.params))):
            seconds, operations = seconds + _seconds(equation), operations + 1
        for part in parts:
            inner = _cost(part, _SOLVER_ITERATIONS if name == "while" else iterations)
            times = iterations if name == "while" else equation.params.get("length", 1)
            seconds, operations = seconds + times * inner.seconds, operations + inner.operations
    return _Cost(seconds, operations)


def _seconds(equation: Any) -> float:
    name = equation.primitive.name
    price = 0.0 if name in _VIEWS else _GATHERED if name == "gather" else _ELEMENT
    if name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        price += _PRODUCT * math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
    return price * sum(math.prod(result.aval.shape) for result in equation.outvars)
