"""The compiled gradient updates, as pure functions of a `TrainState`.

Batches reach the device in *blocks*: stacks that hold up to a million numbers. One compiled loop
runs any range of a block's updates. It also gives the holdout's losses, as updates at a learning
rate of zero, because compiling a second function would take longer than all the checks.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import Jaxpr

from foerster_async.fitted.state import (
    AVERAGE,
    OPTIMIZER,
    WEIGHTS,
    State,
    fixed_parameters,
    section,
)
from foerster_async.model.supports import Array, Shape
from foerster_async.networks.contract import (
    FIXED,
    KEPT_NETWORKS,
    MATRIX,
    Backend,
    Batch,
    Hyperparameters,
    Parameters,
)
from foerster_async.networks.devices import jitted, on_cpu, placed
from foerster_async.training.feed import Cases
from foerster_async.training.optimizer_state import restored_state, stored_state
from foerster_async.training.optimizers import Optimizer
from foerster_async.training.packing import Packing, Vector
from foerster_async.training.soap import scale_by_soap

_BLOCK_VALUES, _LONGEST_BLOCK = 1_000_000, 50
_LARGEST_WEIGHT = 1e6


class Trainable(Hashable, Protocol):
    """What training needs of a network. It is hashable, and equal ones share compiled code."""

    @property
    def backend(self) -> Backend:
        """Its `dtype` and `device` say where to train."""

    def shapes(self) -> Mapping[str, Shape]: ...

    def loss(self, parameters: Parameters, batch: Batch, key: jax.Array) -> Array | jax.Array:
        """(rows,) losses."""


class Batches(Protocol):
    """Training rows, as batches whose content only the network knows."""

    def block(self, number: int, count: int) -> Batch:
        """The `number`th run of `count` batches, stacked along a new first axis of each leaf."""

    def refills(self, number: int, count: int) -> bool:
        """Whether that block has to wait for fresh simulations."""


class TrainState(NamedTuple):
    weights: Vector
    average: Vector
    """The running average of `weights`."""
    optimizer: optax.OptState
    fixed: Parameters
    """The parameters that are not trained."""


class _Inputs(NamedTuple):
    """Beside a block, what its updates need. All of it is data, so that no change recompiles."""

    rates: Array
    first_step: Array
    bounds: Array
    """The range of the block's updates to run."""
    seed: Array
    penalty: Array
    average_span: Array


class _Carried(NamedTuple):
    weights: Vector
    average: Vector
    optimizer: optax.OptState
    losses: jax.Array
    """(updates of the block, rows)"""


def parts_of(network: Trainable, hyperparameters: Hyperparameters) -> int:
    """The number of batches whose gradients one update averages."""
    return hyperparameters.parts if on_cpu(network.backend) else 1


def rows_per_batch(network: Trainable, hyperparameters: Hyperparameters) -> int:
    return max(hyperparameters.batch // parts_of(network, hyperparameters), 1)


class Updater:
    """The updates of one network under one optimizer, where None stands for the default."""

    def __init__(
        self,
        network: Trainable,
        optimizer: "Optimizer | None",
        hyperparameters: Hyperparameters,
        batches: Batches,
    ) -> None:
        self.network, self._hyperparameters = network, hyperparameters
        self.parts = parts_of(network, hyperparameters)
        self.batch_values = sum(leaf.size for leaf in jax.tree.leaves(batches.block(0, 1)))
        self.block = int(
            np.clip(_BLOCK_VALUES // (self.parts * self.batch_values), 1, _LONGEST_BLOCK)
        )
        """The number of updates in a block."""
        self.block_batches = self.block * self.parts
        self._packing, self._optimizer, self._loop = _compiled(
            network, optimizer, hyperparameters.weight_decay, self.parts
        )

    @functools.cached_property
    def _fresh(self) -> optax.OptState:
        with placed(self.network.backend):
            zeros = np.zeros(self._packing.size, self.network.backend.dtype)
            return restored_state(self._optimizer.init(zeros), {})[0]

    def updates_in(self, cases: Cases | None) -> int:
        """The number of updates that would read as many batches as the holdout has."""
        return math.ceil(len(jax.tree.leaves(cases.batches)[0]) / self.parts) if cases else 0

    def unpack(self, state: State) -> tuple[TrainState, bool]:
        """A model's arrays, ready to train, and whether they held a state of this optimizer."""
        weights, average = (self._packing.join(section(state, part)) for part in (WEIGHTS, AVERAGE))
        with placed(self.network.backend):
            optimizer, found = restored_state(
                self._optimizer.init(weights), section(state, OPTIMIZER)
            )
        return TrainState(weights, average, optimizer, fixed_parameters(state)), found

    def arrays(self, state: TrainState) -> State:
        """The inverse of `unpack`."""
        with placed(self.network.backend):
            sections: dict[str, Mapping[str, Vector]] = {
                WEIGHTS: self._packing.split(np.array(state.weights)),
                AVERAGE: self._packing.split(np.array(state.average)),
                OPTIMIZER: stored_state(state.optimizer),
            }
        return state.fixed | {
            prefix + name: np.asarray(array)
            for prefix in sections
            for name, array in sections[prefix].items()
        }

    def is_finite(self, state: TrainState) -> bool:
        """Huge weights count as infinite: a network whose outputs saturate would hide them."""
        with placed(self.network.backend):
            vectors = np.asarray(state.weights), np.asarray(state.average)
        return all((np.abs(vector) < _LARGEST_WEIGHT).all() for vector in vectors)

    def advance(
        self, state: TrainState, block: Batch, rates: Array, first_step: int, span: range, seed: int
    ) -> tuple[TrainState, Array]:
        """Run the updates `span` of a block, and give their (updates, rows) losses.

        `rates` has an entry for each update of the block, whose first is at `first_step`. How a
        range is split between calls changes no bit.
        """
        with placed(self.network.backend):
            new = self._loop(state, block, self._inputs(rates, first_step, span, seed))
            losses = np.asarray(new.losses)[span.start : span.stop]
        return TrainState(new.weights, new.average, new.optimizer, state.fixed), losses

    def losses(self, state: TrainState, block: Batch, step: int, seed: int) -> Array:
        """(rows,) losses of the averaged weights, on the batches that `step` has in its block."""
        index, still = step % self.block, np.zeros(self.block)
        inputs = self._inputs(still, step - index, range(index, index + 1), seed)
        # A trained optimizer might be due for costly work, such as SOAP's eigenvectors.
        averaged = TrainState(state.average, state.average, self._fresh, state.fixed)
        with placed(self.network.backend):
            return np.asarray(self._loop(averaged, block, inputs).losses)[index]

    def traced(self, state: TrainState, block: Batch) -> Jaxpr:
        """The operations of the loop. JAX keeps the trace for the compilation that follows."""
        inputs = self._inputs(np.zeros(self.block), 0, range(0), 0)
        with placed(self.network.backend):
            return self._loop.trace(state, block, inputs).jaxpr.jaxpr

    def _inputs(self, rates: Array, first_step: int, span: range, seed: int) -> _Inputs:
        real = functools.partial(np.asarray, dtype=self.network.backend.dtype)
        return _Inputs(
            real(rates),
            np.asarray(first_step % 2**32, np.uint32),
            np.array([span.start, span.stop], np.int32),
            np.random.SeedSequence(seed).generate_state(1),
            real(self._hyperparameters.penalty),
            real(self._hyperparameters.average_span),
        )


@functools.lru_cache(maxsize=KEPT_NETWORKS)
def _compiled(
    network: Trainable, given: "Optimizer | None", weight_decay: float, parts: int
) -> tuple[Packing, optax.GradientTransformationExtraArgs, jax.stages.Wrapped]:
    trained = {n: shape for n, shape in network.shapes().items() if not n.startswith(FIXED)}
    packing = Packing(trained, lambda name: name.endswith(MATRIX))
    if given is None:
        soap = scale_by_soap(packing, weight_decay)
        optimizer = optax.chain(optax.clip_by_global_norm(1), soap, optax.scale(-1))
    else:
        optimizer = _on_one_vector(given, packing)

    @jax.jit  # so that it is traced once, for its shapes and for the loop
    def gradient_of(
        weights: Vector, fixed: Parameters, block: Batch, inputs: _Inputs, index: Vector
    ) -> tuple[Vector, Vector]:
        """The gradient of one update's mean loss with its penalty, and the rows' losses."""

        @functools.partial(jax.grad, has_aux=True)
        def of_batch(weights: Vector, number: Vector) -> tuple[Vector, Vector]:
            batch = jax.tree.map(lambda stack: _at(stack, number), block)
            # Threefry is a cipher, so distinct (seed, counter) keys give independent numbers
            # without `fold_in`.
            counter = parts * inputs.first_step + number.astype(np.uint32)
            key = jax.random.wrap_key_data(jnp.append(inputs.seed, counter), impl="threefry2x32")
            losses = network.loss(packing.split(weights) | fixed, batch, key)
            return losses.mean(), losses

        def add(total: jax.Array, part: jax.Array) -> tuple[jax.Array, Vector]:
            gradient, losses = of_batch(weights, parts * index + part)
            return total + gradient / parts, losses

        if parts == 1:
            gradient, losses = of_batch(weights, index)
        else:
            gradient, losses = jax.lax.scan(add, jnp.zeros_like(weights), jnp.arange(parts))
        return gradient + inputs.penalty * weights, losses.ravel()

    def run(state: TrainState, block: Batch, inputs: _Inputs) -> _Carried:
        def objective(weights: Vector, losses: Vector) -> Vector:
            return losses.mean() + inputs.penalty / 2 * (weights @ weights)

        def update(index: Vector, old: _Carried) -> _Carried:
            def evaluate(weights: Vector) -> tuple[Vector, Vector]:
                return gradient_of(weights, state.fixed, block, inputs, index)

            gradient, losses = evaluate(old.weights)
            change, optimizer_state = optimizer.update(
                jnp.where(jnp.isfinite(gradient @ gradient), gradient, 0),
                old.optimizer,
                old.weights,
                value=objective(old.weights, losses),
                value_fn=lambda weights: objective(weights, evaluate(weights)[1]),
            )
            weights = optax.apply_updates(old.weights, _at(inputs.rates, index) * change)
            # The average spans the last tenth of the updates so far, up to a limit.
            step = inputs.first_step.astype(weights.dtype) + index.astype(weights.dtype)
            span = jnp.clip(step / 10, 1, inputs.average_span)
            average = optax.incremental_update(weights, old.average, 1 / span)
            return _Carried(weights, average, optimizer_state, old.losses.at[index].set(losses))

        start, stop = inputs.bounds
        _, rows = gradient_of.eval_shape(state.weights, state.fixed, block, inputs, start)
        losses = jnp.zeros((len(inputs.rates), *rows.shape), rows.dtype)
        carried = _Carried(state.weights, state.average, state.optimizer, losses)
        return jax.lax.fori_loop(start, stop, update, carried)

    return packing, optimizer, cast(jax.stages.Wrapped, jitted(run, quickly=True))


def _at(stack: Vector, index: Vector) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, index, 0, False, allow_negative_indices=False)


def _on_one_vector(optimizer: Optimizer, packing: Packing) -> optax.GradientTransformationExtraArgs:
    """A user's optimizer sees the parameters by name, and the loss, as line searches need it."""
    inner = optax.with_extra_args_support(optimizer)

    def update(
        gradient: Vector,
        state: optax.OptState,
        weights: Vector,
        *,
        value: Vector,
        value_fn: Callable[[Vector], Vector],
    ) -> tuple[Vector, optax.OptState]:
        by_name = packing.split(gradient)
        change, new = inner.update(
            by_name,
            state,
            packing.split(weights),
            value=value,
            grad=by_name,
            value_fn=lambda parameters: value_fn(packing.join(parameters)),
        )
        return packing.join(change), new

    return optax.GradientTransformationExtraArgs(
        lambda weights: inner.init(packing.split(jnp.asarray(weights))), update
    )
