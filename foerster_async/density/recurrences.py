"""Makes loops for JAX of those steps of a `scan` that depend on themselves through its state.

A state is its next value shifted by one step, with its start in front. Where the next value does
not depend on the state, as when it is just a site whose values are at hand, that shift is all there
is to do, and every step of the series is evaluated at once. Only a true cycle becomes a loop.
"""

import functools
import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from foerster_async.density import rolling
from foerster_async.density.execution import Execution
from foerster_async.density.steps import Kind, Step

SMALL_STATE, SHORT_BODY = 4, 16
"""Up to so many numbers of state and steps of body, a loop's time is mostly its overhead."""


def shift(kinds: Sequence[Kind], start: int, following: int, state: int) -> Step:
    """The step that makes a `state`. Its `start` lies in all of the state's plates but the scan."""
    _, dtype, depth = kinds[state]

    def function(first: jax.Array, later: jax.Array) -> list[jax.Array]:
        return [_shifted(jnp.expand_dims(first, depth - 1), later, depth - 1).astype(dtype)]

    return Step(object(), [start, following], [state], function)


def _shifted(first: jax.Array, later: jax.Array, axis: int) -> jax.Array:
    """`first`, and then all but the last of `later`."""
    rows, parts = (
        max(first.shape[-1], later.shape[-1]),
        [first, jnp.split(later, [later.shape[axis] - 1], axis)[0]],
    )
    return jnp.concatenate([jnp.broadcast_to(p, (*p.shape[:-1], rows)) for p in parts], axis)


def in_order(
    steps: Sequence[Step], shifts: Sequence[Step], kinds: Sequence[Kind], results: Collection[int]
) -> list[Step]:
    """`steps` and `shifts` with each cycle as one step, and each step after those that it reads.

    Otherwise they keep their order. `results` are the values that are wanted in the end.
    """
    steps = [*shifts, *steps]
    made = {value: i for i, step in enumerate(steps) for value in step.outputs}
    edges = [(made[v], i) for i, step in enumerate(steps) for v in step.inputs if v in made]
    sources, users = np.array(edges, int).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(edges)), (sources, users)), (len(steps), len(steps)))
    component = sparse.csgraph.connected_components(graph, connection="strong")[1].tolist()
    members, later, waiting = defaultdict(list), defaultdict(list), defaultdict[int, int](int)
    for i, number in enumerate(component):
        members[number].append(i)
    for source, user in edges:
        if component[source] != component[user]:
            later[component[source]].append(component[user])
            waiting[component[user]] += 1
    cycles = {component[source] for source, user in edges if component[source] == component[user]}
    needed = {
        value
        for i, step in enumerate(steps)
        for value in step.inputs
        if value in made and component[made[value]] != component[i]
    } | set(results)

    ready = sorted((own[0], number) for number, own in members.items() if not waiting[number])
    ordered = []
    while ready:
        first, number = heapq.heappop(ready)
        if number in cycles:
            own = [steps[i] for i in members[number]]
            count = sum(i < len(shifts) for i in members[number])
            ordered.append(_Recurrence(own[:count], own[count:], kinds, needed).step)
        else:
            ordered.append(steps[first])
        for user in later[number]:
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, (members[user][0], user))
    return ordered


class _Recurrence:
    """Some states, and the `body` of steps that lead from them to their next values."""

    def __init__(
        self,
        shifts: Sequence[Step],
        body: Sequence[Step],
        kinds: Sequence[Kind],
        needed: Collection[int],
    ) -> None:
        self._states = [step.outputs[0] for step in shifts]
        self._starts, self._nexts = ([step.inputs[k] for step in shifts] for k in (0, 1))
        made = [*self._states, *(value for step in body for value in step.outputs)]
        read = [*self._starts, *(value for step in body for value in step.inputs)]
        self._inputs = sorted(set(read).difference(made))
        self._outputs = [value for value in made if value in needed]
        self._schedule = rolling.schedule(body, [*self._nexts, *self._outputs])
        self._kinds, self._axis = kinds, kinds[self._states[0]].depth - 1
        self._of_one_step = [
            kind._replace(shape=(*kind.shape[: self._axis], 1, *kind.shape[self._axis + 1 :]))
            if kind.depth > self._axis
            else kind
            for kind in kinds
        ]
        length = rolling.length(self._schedule)
        self._sizes = [math.prod(kinds[state].shape[self._axis + 1 :]) for state in self._states]
        real = all(kinds[state].dtype.kind == "f" for state in self._states)
        small = real and sum(self._sizes) <= SMALL_STATE and length <= SHORT_BODY
        function = self._by_adjoint if small else self._by_plain_loop
        self.step = Step(object(), self._inputs, self._outputs, function, length=length + 1)

    def _by_plain_loop(self, *operands: jax.Array) -> list[jax.Array]:
        return self._loop(dict(zip(self._inputs, operands, strict=True)), self._outputs)

    def _by_adjoint(self, *operands: jax.Array) -> list[jax.Array]:
        """The loop gives only the states. Their gradient comes from a linear recursion.

        JAX's own gradient of a loop does all of the body's work inside a second loop. This does it
        for all steps at once, which is about twice as quick.
        """
        given = dict(zip(self._inputs, operands, strict=True))
        fixed = jax.lax.stop_gradient(given)
        # A loop that stacks its new states, and not its old ones, is several times as quick.
        states = _shifted(
            self._packed(self._first(fixed)), self._packed(self._loop(fixed, self._nexts)), 0
        )

        def at_once(
            inputs: Mapping[int, jax.Array], packed: jax.Array, wanted: Sequence[int]
        ) -> list[jax.Array]:
            values = {**inputs, **dict(zip(self._states, self._unpacked(packed), strict=True))}
            return self._run(self._kinds, values, wanted)

        _, pull_back = jax.vjp(lambda s: self._packed(at_once(fixed, s, self._nexts)), states)
        one_hots = np.eye(sum(self._sizes))[..., None]
        jacobian = jnp.stack(
            [pull_back(jnp.broadcast_to(o, states.shape))[0] for o in one_hots], -3
        )
        nexts = self._packed(at_once(given, states, self._nexts))
        start = self._packed(self._first(given))
        jacobian = jnp.where(jnp.isfinite(jacobian), jacobian, 0)
        return at_once(given, _solved(states, jacobian, start, nexts), self._outputs)

    def _packed(self, arrays: Sequence[jax.Array]) -> jax.Array:
        """The parts of the state as one array: (steps, *outer plates, numbers, rows)."""
        flat = [a.reshape(*a.shape[: self._axis + 1], -1, a.shape[-1]) for a in arrays]
        return jnp.moveaxis(jnp.concatenate(flat, -2, float), self._axis, 0)

    def _unpacked(self, packed: jax.Array) -> list[jax.Array]:
        parts = jnp.split(jnp.moveaxis(packed, 0, self._axis), np.cumsum(self._sizes[:-1]), -2)
        pairs = zip(parts, self._states, strict=True)
        return [part.reshape(*self._kinds[state].shape, -1) for part, state in pairs]

    def _first(self, given: Mapping[int, jax.Array]) -> list[jax.Array]:
        """The states in the first step."""
        rows, kinds = _rows(given), [self._of_one_step[state] for state in self._states]
        starts = (jnp.expand_dims(given[start], self._axis) for start in self._starts)
        pairs = zip(starts, kinds, strict=True)
        return [jnp.broadcast_to(a, (*kind.shape, rows)).astype(kind.dtype) for a, kind in pairs]

    def _loop(self, given: Mapping[int, jax.Array], wanted: Sequence[int]) -> list[jax.Array]:
        """The `wanted` values of all steps."""
        axis, count = self._axis, len(self._states)
        scanned = {
            value: jnp.expand_dims(jnp.moveaxis(array, axis, 0), axis + 1)
            for value, array in given.items()
            if self._kinds[value].depth > axis
        }

        def body(
            states: list[jax.Array], own: dict[int, jax.Array]
        ) -> tuple[list[jax.Array], list[jax.Array]]:
            values = {**given, **own, **dict(zip(self._states, states, strict=True))}
            found = self._run(self._of_one_step, values, [*self._nexts, *wanted])
            nexts = [new.astype(old.dtype) for new, old in zip(found, states, strict=False)]
            return nexts, found[count:]

        length = self._kinds[self._states[0]].shape[axis]
        stacks = jax.lax.scan(body, self._first(given), scanned, length)[1]
        return [jnp.moveaxis(jnp.squeeze(stack, axis + 1), 0, axis) for stack in stacks]

    def _run(
        self, kinds: Sequence[Kind], values: Mapping[int, jax.Array], wanted: Sequence[int]
    ) -> list[jax.Array]:
        run = Execution(kinds, _rows(values))
        for value, array in values.items():
            run.cells[value] = run.hold(array, kinds[value].shape)
        run.run(self._schedule)
        return [run.full(run.cells[value], kinds[value]) for value in wanted]


def _rows(values: Mapping[int, jax.Array]) -> int:
    return max(array.shape[-1] for array in values.values())


@jax.custom_vjp
def _solved(
    states: jax.Array, jacobian: jax.Array, start: jax.Array, nexts: jax.Array
) -> jax.Array:
    """`states`, with the gradient that they have as the solution of their recurrence.

    `nexts` was computed from them with no gradient, and `jacobian` is its derivative in them.
    """
    return states


def _adjoint(jacobian: jax.Array, cotangents: jax.Array) -> tuple[jax.Array | None, ...]:
    """From the last step back, a state's cotangent adds that of the state after it."""

    def step(later: jax.Array, own: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        slopes, cotangent = own
        terms = (slopes[..., k, :, :] * later[..., k, None, :] for k in range(later.shape[-2]))
        total = functools.reduce(jnp.add, terms, cotangent)
        return total, total

    last = jnp.zeros_like(cotangents[0])
    totals = jax.lax.scan(step, last, (jacobian, cotangents), reverse=True)[1]
    return None, None, totals[:1], jnp.concatenate([totals[1:], last[None]])


_solved.defvjp(lambda states, jacobian, *_: (states, jacobian), _adjoint)
