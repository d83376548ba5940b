"""From a task's batched program to its records."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from foerster_async.compiler.expressions import Choice, Node, Rule, ancestry, laws, roots_of
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.operations import Operation
from foerster_async.compiler.stored.costs import MOST_NODES
from foerster_async.compiler.stored.reading import restored
from foerster_async.compiler.stored.records import (
    CONSTANT,
    SITE,
    STATE,
    StoredProgram,
    StoredSite,
    StoredState,
    Unstorable,
    plain,
)
from foerster_async.compiler.task import Task
from foerster_async.model.distributions.records import record_of
from foerster_async.model.supports import Array

_WRITTEN: "weakref.WeakKeyDictionary[Task, StoredProgram | None]" = weakref.WeakKeyDictionary()


def stored(task: Task) -> StoredProgram:
    """Raises `Unstorable`, unless `restored` will accept the result."""
    if task not in _WRITTEN:  # checkpoints ask again and again
        try:
            written = _written(task)
            restored(written, task.problem)
            _WRITTEN[task] = written
        except (Unstorable, ValueError):
            _WRITTEN[task] = None
    if (found := _WRITTEN[task]) is None:
        raise Unstorable
    return found


def _written(task: Task) -> StoredProgram:
    program = task.program
    if program is None or task.plan() is None or any(site.raw for site in task.sites.values()):
        raise Unstorable
    roots = [*program.guards, *roots_of(program.rules)]
    if (nodes := ancestry(roots, MOST_NODES)) is None:
        raise Unstorable
    nodes.sort(key=lambda node: node.index)
    values = {node.site: node for node in program.expressions.nodes if node.site is not None}
    number = {node: position for position, node in enumerate(nodes)}
    operations: dict[Any, tuple[int, Operation]] = {}
    constants: list[Array] = []
    states: list[StoredState] = []
    table, inputs = [], []
    for node in nodes:
        if node.constant:
            kind, own = CONSTANT, [len(constants)]
            constants.append(plain(np.asarray(node.shadow)))
        elif node.site is not None:
            kind, own = SITE, [node.site]
        elif node.carry:
            kind, own = STATE, [len(states)]
            start, following = (number[source] for source in node.carry)
            states.append(
                StoredState(node.plates, np.zeros(node.shape, node.dtype), start, following)
            )
        elif node.operation.name is None:
            raise Unstorable
        else:
            kind = operations.setdefault(node.operation.key, (len(operations), node.operation))[0]
            own = [number[source] for source in node.inputs]
        table.append((kind, len(own)))
        inputs += own
    sites = tuple(
        StoredSite(
            site.name,
            site.shape,
            site.random,
            site.plates,
            None if site.given else _stored_rule(rule, number),
            plain(_example(site, rule, values[site.index])),
            site.given,
            None if site.given or site.noise_shape == site.shape else site.noise_shape,
        )
        for site, rule in zip(task.ordered_sites, program.rules, strict=True)
    )
    return StoredProgram(
        sites,
        tuple((str(each.name), plain(dict(each.options))) for _, each in operations.values()),
        tuple(constants),
        np.array(table, np.int32).reshape(-1, 2),
        np.array(inputs, np.int32),
        tuple(number[guard] for guard in program.guards),
        tuple(states),
    )


def _example(site: Site, rule: Rule, value: Node) -> Array:
    """A plain run's design is close to a line of the user's table, which a file must not hold."""
    placeholder = next(laws(rule)).template if site.given else None
    if placeholder is None:
        return np.asarray(value.shadow)
    return np.asarray(placeholder.push(np.zeros((*value.shape, 0))), value.dtype)


def _stored_rule(rule: Rule, number: Mapping[Node, int]) -> Any:
    if isinstance(rule, Node):
        return number[rule]
    if isinstance(rule, Choice):
        sides = (_stored_rule(side, number) for side in (rule.true, rule.false))
        return number[rule.condition], *sides
    if (record := record_of(rule.template)) is None:
        raise Unstorable
    family, detail = plain(record)
    return family, {name: number[node] for name, node in rule.parameters.items()}, detail
