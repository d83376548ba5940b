"""Sorts the steps of a program, and finds the cycles through a scan's state, which need a loop."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from foerster_async.compiler.expressions import Node

Item = Node | int
"""An expression, or the index of a site."""
T = TypeVar("T")


class Loop(NamedTuple):
    """One cycle through the state of a scan, to be run step by step.

    It gives its `states`, and the sites in its `body`, for all steps. Everything else in the scan
    follows from those for all steps at once.
    """

    states: tuple[Node, ...]
    body: tuple[Item, ...]
    """In order, from the states to their next values."""
    inputs: tuple[Node, ...]
    """What it reads from outside the cycle, the states' starts included."""


Step = Item | Loop
InputsOf = Callable[[Item], Sequence[Item]]


def in_order(roots: Sequence[Item], inputs: InputsOf) -> list[Step]:
    """All that `roots` need, inputs first. A state on no cycle is an ordinary step."""
    items = _inputs_first(roots, inputs)
    loop_of: dict[Step, Loop] = {}
    for item in items:
        if _is_state(item) and item not in loop_of and (loop := _cycle(item, inputs)):
            sites = (each for each in loop.body if isinstance(each, int))
            loop_of.update(dict.fromkeys([*loop.states, *sites], loop))
    if not loop_of:
        return list(items)

    def sources(step: Step) -> Sequence[Step]:
        if isinstance(step, Loop):
            return step.inputs
        return [loop_of[step]] if step in loop_of else inputs(step)

    first: Sequence[Step] = roots
    return [step for step in _inputs_first(first, sources) if step not in loop_of]


def _is_state(item: Item) -> bool:
    return isinstance(item, Node) and item.carry is not None


def _cycle(state: Item, inputs: InputsOf) -> Loop | None:
    """The strongly connected component of a state, if it has more than the state alone."""
    users: dict[Item, list[Item]] = defaultdict(list)
    for item in _inputs_first([state], inputs):
        for source in inputs(item):
            users[source].append(item)
    if state not in users:
        return None
    cycle = dict.fromkeys(_inputs_first([state], users.__getitem__))

    def in_same_step(item: Item) -> list[Item]:
        return [] if _is_state(item) else [source for source in inputs(item) if source in cycle]

    ordered = _inputs_first(list(cycle), in_same_step)
    outside = (source for item in ordered for source in inputs(item) if source not in cycle)
    return Loop(
        tuple(item for item in ordered if isinstance(item, Node) and item.carry),
        tuple(item for item in ordered if not _is_state(item)),
        tuple(source for source in dict.fromkeys(outside) if isinstance(source, Node)),
    )


def _inputs_first(roots: Sequence[T], inputs: Callable[[T], Iterable[T]]) -> list[T]:
    """A depth-first walk, without recursion, since a chain of steps can be very long."""
    ordered: list[T] = []
    seen: set[T] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        item, ready = stack.pop()
        if ready:
            ordered.append(item)
        elif item not in seen:
            seen.add(item)
            stack += [(item, True), *((each, False) for each in reversed(list(inputs(item))))]
    return ordered
