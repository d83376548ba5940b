"""How many updates default training can afford. Unlike a clock, a count of operations repeats.

The prices are seconds on one core of a server's processor, fitted to models with rows of 3 to
50,000 numbers. They are rough, and err on the dear side for small flows and for the diffusion.
"""

import math
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from foerster_async.fitted.state import State
from foerster_async.networks.contract import Hyperparameters
from foerster_async.networks.devices import on_cpu
from foerster_async.training.feed import Cases
from foerster_async.training.optimizers import Optimizer
from foerster_async.training.schedule import longest_gap
from foerster_async.training.timing import CHUNK_SECONDS
from foerster_async.training.updates import Batches, Trainable, Updater

_ELEMENT, _GATHERED, _PRODUCT = 0.15e-9, 2.1e-9, 0.004e-9
"""For each element that an operation gives, each that it looks up, and each term of a product."""
_VIEWS = {"reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "stop_gradient", "iota"}
_SOLVER_ITERATIONS = 40
_COMPILED_OPERATION = 2.5e-3
"""To compile one operation."""
_COPIED = 2e-9
"""For each number of a batch that is put together, and of the state that a chunk returns."""
_ACCELERATION = 8
"""How many times faster a GPU is taken to be."""


class _Cost(NamedTuple):
    seconds: float
    operations: int


def affordable_updates(
    network: Trainable,
    batches: Batches,
    optimizer: "Optimizer | None",
    state: State,
    hyperparameters: Hyperparameters,
    cases: Cases | None,
    simulating: float,
    seconds: float,
) -> int:
    """The updates that fit in `seconds`, beside compilation and the checks of the holdout.

    `simulating` is the time that it takes to simulate the rows of one update.
    """
    updater = Updater(network, optimizer, hyperparameters, batches)
    start, _ = updater.unpack(state)
    block = batches.block(0, updater.block_batches)
    compute, operations = _cost(updater.traced(start, block), iterations=1)
    if not on_cpu(network.backend):
        compute /= _ACCELERATION
    call = _COPIED * sum(leaf.size for leaf in jax.tree.leaves(start))
    chunk = min(max(CHUNK_SECONDS // (compute + call), 1), updater.block)
    update = compute + call / chunk + simulating + _COPIED * updater.parts * updater.batch_values
    check = updater.updates_in(cases) * (compute + call)
    left = seconds - _COMPILED_OPERATION * operations
    gap = longest_gap(hyperparameters.updates, max(int(left / update), 1))
    return max(int((left - math.ceil(left / update / gap) * check) / update), 1)


def _cost(jaxpr: Jaxpr, iterations: int) -> _Cost:
    """A loop of unknown length counts `iterations` times. Any inside it is a linear solver's.

    A branch is taken to be rare, as is the one in which SOAP computes its eigenvectors.
    """
    seconds, operations = 0.0, 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if not (parts := list(jaxprs_in_params(equation.params))):
            seconds, operations = seconds + _seconds(equation), operations + 1
        for part in parts:
            inner = _cost(part, _SOLVER_ITERATIONS if name == "while" else iterations)
            times = {"while": iterations, "cond": 0}.get(name, equation.params.get("length", 1))
            seconds, operations = seconds + times * inner.seconds, operations + inner.operations
    return _Cost(seconds, operations)


def _seconds(equation: JaxprEqn) -> float:
    name = equation.primitive.name
    price = 0.0 if name in _VIEWS else _GATHERED if name == "gather" else _ELEMENT
    if name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        price += _PRODUCT * math.prod(_shape(equation.invars[0].aval)[axis] for axis in summed)
    return price * sum(math.prod(_shape(result.aval)) for result in equation.outvars)


def _shape(value: object) -> tuple[int, ...]:
    return getattr(value, "shape", ())
