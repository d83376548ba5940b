"""Runs the sorted steps of a program with NumPy, for a batch of rows."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from foerster_async.compiler.expressions import Choice, Law, Node, outline
from foerster_async.compiler.interpreter import Interpreter, RowDesigns, Site
from foerster_async.compiler.ordering import Loop, Step
from foerster_async.model.distributions import Distribution
from foerster_async.model.supports import Array, Shape

if TYPE_CHECKING:
    from foerster_async.compiler.program import Program

FEWEST_ROWS, MOST_ROWS = 256, 8192
CACHED_ELEMENTS = 2**15  # of a typical step, so that it stays in the processor's cache
LIVE_ELEMENTS = 2**22
LIVE_ELEMENTS_WITH_LOOP = 2**24
"""A loop costs Python's overhead at each step of each batch, so its batches are larger."""

Observer = Callable[[Node, Array], Array]
"""Sees each step's values, and gives those to go on with."""
Values = dict[int, Any]
"""By the node's index. A scalar constant is also there without an axis of rows, under `~index`."""
RowsFirst = Callable[[Node, int], Array]
"""A node's values with so many axes after the rows, ready to broadcast against a site."""


@dataclass
class _Batch:
    """One run."""

    sites: Sequence[Site]
    interpreter: Interpreter
    noise: Array
    observer: Observer | None
    designs: RowDesigns
    drawn: dict[int, Array] = field(default_factory=dict)


class Plan:
    """The part of a program that gives some sites, ready to run."""

    def __init__(
        self,
        program: "Program",
        steps: Sequence[Step],
        given: Collection[int],
        watched: Sequence[Node],
    ) -> None:
        self._program = program
        self._watched = watched
        self._steps = _Steps(program, steps, given, watched)
        has_loop = any(isinstance(step, Loop) for step in steps)
        self._live = LIVE_ELEMENTS_WITH_LOOP if has_loop else LIVE_ELEMENTS
        self._constants: Values = {}
        for step in steps:
            if isinstance(step, Node) and step.constant:
                self._constants[step.index] = np.asarray(step.shadow)[..., None]
                self._constants[~step.index] = np.asarray(step.shadow)
        self.cost = sum(map(_size, steps))
        """The number of elementary operations in a row; a step compiled by JAX counts as one."""

    def rows(self, noise_width: int) -> int:
        """How many rows to run at once, a power of two."""
        cached = CACHED_ELEMENTS * self._steps.calls // max(self.cost, 1)
        fitting = min(self._live // max(self._steps.peak, noise_width), max(cached, FEWEST_ROWS))
        return min(MOST_ROWS, 1 << max(fitting.bit_length() - 1, 0))

    def run(
        self,
        sites: Sequence[Site],
        interpreter: Interpreter,
        noise: Array,
        observer: Observer | None = None,
    ) -> dict[int, Array]:
        """Each site reached, rows first. `noise` is (rows, width)."""
        values = self._constants.copy()
        batch = _Batch(sites, interpreter, noise, observer, RowDesigns(noise))
        with np.errstate(all="ignore"):
            self._steps.run(values, batch)
        seen = {node: values[node.index].reshape(-1, node.members) for node in self._watched}
        interpreter.watched = seen
        for node in (*self._program.guards, *(b.taken for b in self._program.unverified)):
            if node in seen:
                interpreter.doubtful = interpreter.doubtful | seen[node].any(1)
        return batch.drawn


class _Steps:
    """Steps in order, each with the values that nothing after it needs, apart from those `kept`.

    In the body of a loop, all values but constants have the same `lengths`, those of one step.
    """

    def __init__(
        self,
        program: "Program",
        steps: Sequence[Step],
        given: Collection[int],
        kept: Sequence[Node],
        lengths: Shape | None = None,
    ) -> None:
        self._rules, self._given, self._lengths = program.rules, given, lengths
        self._checks = {
            step: self._for_members(step, program.checks[step])
            for step in steps
            if isinstance(step, Node) and step in program.checks
        }
        self._steps: list[tuple[Any, Callable[..., Any] | None, list[int], list[int]]] = []
        self._one_step: dict[int, Site] = {}
        self.peak, self.calls = 1, 0
        """The most numbers of one row that are held at once; and the calls of NumPy in a run."""
        live, needed = 0, {node.index for node in kept}
        for step in reversed(steps):
            if isinstance(step, Node) and step.constant:
                continue
            nodes = self._read_by(step)
            last = {node for node in nodes if node.index not in needed and not node.constant}
            needed.update(node.index for node in last)
            live += sum(map(_size, last))
            self.peak = max(self.peak, live)
            # NumPy has a faster loop for an operand with no axes at all.
            bare = isinstance(step, Node) and step.operation.elementwise
            slots = [~n.index if bare and n.constant and not n.shape else n.index for n in nodes]
            finished = [node.index for node in last]
            if isinstance(step, Loop):
                loop = _Loop(program, step, given)
                self._steps.append((loop, None, slots, finished))
                self.calls += loop.calls
                live -= sum(map(_size, step.states))
            else:
                self._steps.append((step, self._function_of(step), slots, finished))
                self.calls += 1
                live -= _size(step)
        self._steps.reverse()

    def _read_by(self, step: Step) -> Sequence[Node]:
        if isinstance(step, int):
            return () if step in self._given else outline(self._rules[step])[1]
        return step.inputs if isinstance(step, Loop) else step.sources

    def _function_of(self, step: Node | int) -> Callable[..., Any] | None:
        if isinstance(step, int) or step.operation.apply is None:
            return None
        return self._for_members(step, step.operation.apply)

    def _for_members(self, node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` of a node's inputs, with those from outer plates copied for each member."""
        copies = [1 if each.constant else node.members // each.members for each in node.inputs]
        if self._lengths is not None or max(copies, default=1) == 1:
            return function

        def for_members(*arrays: Array) -> Any:
            pairs = zip(arrays, copies, strict=True)
            return function(*(np.repeat(a, count, -1) if count > 1 else a for a, count in pairs))

        return for_members

    def run(self, values: Values, batch: _Batch) -> None:
        checks, drawn, observer = self._checks, batch.drawn, batch.observer
        for step, function, slots, finished in self._steps:
            if function is not None:
                values[step.index] = function(*[values[slot] for slot in slots])
                if observer:
                    values[step.index] = observer(step, values[step.index])
            elif type(step) is int:
                drawn[step] = self._site(batch.sites[step], values, batch)
            elif type(step) is _Loop:
                step.run(values, batch)
            elif step.site is not None:
                flat = drawn[step.site].reshape(-1, *step.shape)
                values[step.index] = np.ascontiguousarray(flat.transpose(*range(1, flat.ndim), 0))
            else:
                values[step.index] = _shifted(step, len(batch.noise), *(values[s] for s in slots))
            if checks and step in checks:
                failed = checks[step](*[values[slot] for slot in slots or [step.index]])
                if failed.any():
                    by_member = failed.reshape(-1, failed.shape[-1]).any(0)
                    by_row = by_member.reshape(len(batch.noise), -1).any(1)
                    batch.interpreter.doubtful = batch.interpreter.doubtful | by_row
            for slot in finished:
                del values[slot]

    def _site(self, site: Site, values: Values, batch: _Batch) -> Array:
        interpreter, rule = batch.interpreter, self._rules[site.index]
        if site.index in self._given:
            return interpreter.select(interpreter.given[site.name])
        noise = site.noise_in(batch.noise) if site.random else None
        if self._lengths is not None:
            if site.index not in self._one_step:
                self._one_step[site.index] = site.with_lengths(self._lengths)
            site = self._one_step[site.index]
            noise = None if noise is None else noise[:, *interpreter.part]
        rows_first = functools.partial(self._rows_first, values)
        if isinstance(rule, Node):
            value = interpreter.deterministic(site, rows_first(rule, len(site.shape)))
        elif site.design:
            value = interpreter.sample(site, batch.designs.distribution(site), noise)
        else:
            value = interpreter.sample(site, _instance(rule, site, rows_first), noise)
        shape = (len(batch.noise), *site.shape)
        return value if np.shape(value) == shape else np.broadcast_to(value, shape)

    def _rows_first(self, values: Values, node: Node, axes: int) -> Array:
        lengths = node.lengths if self._lengths is None or node.constant else self._lengths
        shape = (-1, *lengths, *(1,) * (axes - len(lengths) - len(node.shape)), *node.shape)
        value = np.asarray(values[node.index])  # np.moveaxis would cost more than a small batch
        return value.transpose(-1, *range(value.ndim - 1)).reshape(shape)


class _Loop:
    """Runs a cycle one step at a time, for all rows and all members of outer plates at once."""

    def __init__(self, program: "Program", loop: Loop, given: Collection[int]) -> None:
        self._loop, self._like = loop, loop.states[0]
        self._carries = {state.index: state.carry for state in loop.states if state.carry}
        *self._outer, self._count = self._like.lengths
        kept = [*loop.inputs, *loop.states, *(carry.next for carry in self._carries.values())]
        self._body = _Steps(program, loop.body, given, kept, (*self._outer, 1))
        self.calls = self._count * self._body.calls

    def run(self, values: Values, batch: _Batch) -> None:
        series = len(batch.noise) * math.prod(self._outer)
        own = values.copy()
        by_step: dict[int, Array] = {}
        for node in self._loop.inputs:
            if node.plates == self._like.plates:
                by_step[node.index] = _steps_first(values[node.index], self._count)
            elif not node.constant:
                own[node.index] = _spread(values[node.index], series)
        state = {
            i: _spread(values[carry.start.index], series) for i, carry in self._carries.items()
        }
        states: dict[int, list[Array]] = {index: [] for index in state}
        sites: dict[int, list[Array]] = {i: [] for i in self._loop.body if isinstance(i, int)}
        outer = (slice(None),) * len(self._outer)
        try:
            for step in range(self._count):
                batch.interpreter.part = (*outer, slice(step, step + 1))
                own.update(state)
                own.update({index: steps[step] for index, steps in by_step.items()})
                self._body.run(own, batch)
                for index, steps in states.items():
                    steps.append(state[index])
                for index, steps in sites.items():
                    steps.append(batch.drawn[index])
                state = {index: own[carry.next.index] for index, carry in self._carries.items()}
        finally:
            batch.interpreter.part = ()
        for index, steps in states.items():
            values[index] = np.moveaxis(np.stack(steps), 0, -1).reshape(*steps[0].shape[:-1], -1)
        if observer := batch.observer:
            values.update({s.index: observer(s, values[s.index]) for s in self._loop.states})
        for index, steps in sites.items():
            batch.drawn[index] = np.concatenate(steps, 1 + len(outer))


def _size(step: Step) -> int:
    """The numbers that a step makes in one row."""
    if isinstance(step, Loop):
        return sum(map(_size, (*step.states, *step.body)))
    return 0 if isinstance(step, int) else math.prod(step.shape) * step.members


def _spread(values: Array, length: int) -> Array:
    """Values from outer plates, copied so that their last axis has this length."""
    return np.repeat(values, length // values.shape[-1], -1)


def _steps_first(values: Array, count: int) -> Array:
    return np.ascontiguousarray(np.moveaxis(values.reshape(*values.shape[:-1], -1, count), -1, 0))


def _shifted(state: Node, rows: int, start: Array, following: Array) -> Array:
    """A state that is on no cycle: its start, and then what each step has left for the next."""
    count = state.lengths[-1]
    by_step = _spread(following, rows * state.members).reshape(*state.shape, -1, count)
    first = _spread(start, rows * state.members // count)[..., None]
    return np.concatenate([first, by_step[..., :-1]], -1).reshape(*state.shape, -1)


def _instance(rule: Law | Choice, site: Site, rows_first: RowsFirst) -> Distribution:
    if isinstance(rule, Choice):
        true, false = (_instance(side, site, rows_first) for side in (rule.true, rule.false))
        batch_axes = len(site.shape) - len(true.event_shape)
        return Either(rows_first(rule.condition, batch_axes), true, false)
    assert rule.template is not None
    batch_axes = len(site.shape) - len(rule.template.event_shape)
    parameters = {}
    for key, node in rule.parameters.items():
        if not node.constant:
            column = rows_first(node, batch_axes + rule.template.parameters[key])
            parameters[key] = (
                column.astype(float, copy=False) if column.dtype.kind == "f" else column
            )
    return rule.template.with_parameters(parameters) if parameters else rule.template


class Either(Distribution):
    """For each draw of a batch, one of two distributions."""

    def __init__(self, condition: Array, true: Distribution, false: Distribution) -> None:
        self._condition = condition
        self._true = true
        self._false = false

    @property
    def event_shape(self) -> Shape:
        return self._true.event_shape

    @property
    def noise_shape(self) -> Shape:
        return self._true.noise_shape

    def _either(self, extra: Shape, method: str, *args: Any) -> Any:
        true, false = getattr(self._true, method)(*args), getattr(self._false, method)(*args)
        if true is None or false is None:
            return None
        return np.where(self._condition[(..., *[None] * len(extra))], true, false)

    def valid(self) -> Any:
        return self._either((), "valid")

    def push(self, noise: Any) -> Any:
        return self._either(self.event_shape, "push", noise)

    def log_prob(self, value: Any) -> Any:
        return self._either((), "log_prob", value)

    def abduct(self, value: Any, rng: np.random.Generator) -> Any:
        return self._either(self.noise_shape, "abduct", value, rng)
