"""Explores every path through a simulator, and merges them into one rule for each site."""

import dataclasses
import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.expressions import Choice, Expressions, Law, Node, Rule, outline
from foerster_async.compiler.probe import fields_of
from foerster_async.compiler.program import Branch, Program
from foerster_async.compiler.tracing.branches import Decision
from foerster_async.compiler.tracing.escape import Escape
from foerster_async.compiler.tracing.guards import branches_of, merge
from foerster_async.compiler.tracing.handler import TraceContext
from foerster_async.compiler.tracing.recorder import TOO_MANY_BRANCHES
from foerster_async.compiler.tracing.replay import (
    PathTracer,
    describe,
    is_refusal,
    went_through_jax,
)
from foerster_async.compiler.tracing.states import set_carries
from foerster_async.model.axes import encloses
from foerster_async.runtime.forks import require_jax


@dataclass(frozen=True)
class Trace:
    program: Program
    """The rules of the sites that come before `escape`; of all sites if there is none."""
    escape: Escape | None = None
    held: Mapping[str, int | None] = field(default_factory=dict)
    """The result's sampled fields, each with the index of the site that it holds directly."""


def trace(context: TraceContext, limit: int, max_paths: int) -> Trace:
    """The rules of as many of the first `limit` sites as can be had soundly."""
    found = _trace(context, limit, max_paths)
    if (index := _first_leak(found.program, context)) is None:
        return found
    escape = Escape(
        "A value from inside a repeat or a scan is used outside it.",
        "Let no trial or step hand values to the code after it, as through a list.",
    )
    escape.location = context.visits[index].site.location
    return Trace(Program(Expressions(), []), escape)


def _first_leak(program: Program, context: TraceContext) -> int | None:
    """The first site that reads a plate in which it does not lie."""
    if not context.probe.declared:
        return None
    sound: set[Node] = set()
    for index, rule in enumerate(program.rules):
        stack = [(node, context.visits[index].site.plates) for node in outline(rule)[1]]
        while stack:
            node, plates = stack.pop()
            if not encloses(node.plates, plates):
                return index
            if node not in sound:
                sound.add(node)
                stack += [(source, node.plates) for source in node.sources]
                stack += [(node.carry.start, node.plates[:-1])] if node.carry else []
    return None


def _trace(context: TraceContext, limit: int, max_paths: int) -> Trace:
    found, used_jax = _explore(context, limit, max_paths)
    if used_jax and limit == len(context.visits):
        require_jax("A simulator written in JAX")
        try:
            from foerster_async.compiler.tracing.jax_replay import trace_with_jax

            return Trace(trace_with_jax(dataclasses.replace(context, expressions=Expressions())))
        except (Escape, Exception) as error:
            found = dataclasses.replace(found, escape=_as_escape(error, context))
    return found


def _explore(context: TraceContext, limit: int, max_paths: int) -> tuple[Trace, bool]:
    runs: list[PathTracer] = []
    branches: list[Branch] = []
    escape, used_jax, first_limit = None, False, limit
    # Earliest forks first: if there are too many, the sites before the rest are still exact.
    waiting: list[tuple[int, int, list[bool], Any]] = [(0, 0, [], None)]
    order = itertools.count(1)
    while waiting and waiting[0][0] < limit + (limit == len(context.visits) and not escape):
        position, _, forced, location = heapq.heappop(waiting)
        if len(runs) == max_paths:
            limit, escape = position, Escape(*TOO_MANY_BRANCHES)
            escape.location = location
            break
        run = PathTracer(context, forced, limit)
        try:
            run.execute()
        except (Escape, Exception) as error:
            if forced and is_refusal(error, context.user_code):
                run.recorder.guard()
            else:
                used_jax |= went_through_jax(error)
                limit, escape = min(limit, run.completed), _as_escape(error, context)
        finally:
            run.recorder.closed = True
        if context.watch.saw_identity and not run.recorder.plain_bools:
            return _explore(context, first_limit, max_paths)
        runs.append(run)
        decisions = run.recorder.decisions
        with np.errstate(all="ignore"):
            run.recorder.guards.close_segment()
        branches += branches_of(context.expressions, decisions, max(len(forced) - 1, 0))
        for step, decision in enumerate(decisions[len(forced) :], len(forced)):
            other = [*(earlier.answer for earlier in decisions[:step]), not decision.answer]
            heapq.heappush(waiting, (decision.position, next(order), other, decision.location))
    paths = [(run.recorder.decisions, run.rules[:limit]) for run in runs]
    rules = _merge(context.expressions, paths, 0) if paths else []
    carried = [(run.recorder.decisions, run.carried) for run in runs]
    states = max((run.states for run in runs), key=len, default=[])
    set_carries(states, _merge(context.expressions, carried, 0) if states else [])
    guards = [] if escape else [guard for run in runs for guard in run.recorder.guards.found]
    guards = merge(context.expressions, np.logical_or, guards)
    checks = context.checks.of_all_nodes()
    program = Program(context.expressions, rules, guards, checks, () if escape else branches)
    return Trace(program, escape, {} if escape else _held(runs)), used_jax


def _as_escape(error: BaseException, context: TraceContext) -> Escape:
    escape = error if isinstance(error, Escape) else Escape(describe(error))
    escape.location = context.user_code.line_in(error.__traceback__)
    return escape.with_traceback(None)


def _held(runs: Sequence[PathTracer]) -> dict[str, int | None]:
    held: dict[str, int | None] = {}
    for run in runs:
        sites = {id(value): index for index, value in enumerate(run.given_back)}
        for name, value in fields_of(run.result).items():
            if run.recorder.owns(value):
                index = sites.get(id(value))
                held[name] = index if held.get(name, index) == index else None
    return held


def _merge(
    expressions: Expressions, paths: list[tuple[list[Decision], list[Rule]]], depth: int
) -> list[Any]:
    """`paths` agree on their first `depth` decisions. A path that raised has fewer rules."""
    going_on = [path for path in paths if len(path[0]) > depth]
    if not going_on or len(paths) == 1:
        return paths[0][1]
    sides = [
        _merge(expressions, side, depth + 1)
        for answer in (True, False)
        if (side := [path for path in going_on if path[0][depth].answer == answer])
    ]
    if len(sides) == 1:
        return sides[0]
    condition = going_on[0][0][depth].condition
    pairs = itertools.zip_longest(*sides)
    return [_either(expressions, condition, true or false, false or true) for true, false in pairs]


def _either(expressions: Expressions, condition: Node, true: Any, false: Any) -> Rule:
    if true is false:
        return true
    if isinstance(true, Node):
        return expressions.where(condition, true, false)
    if isinstance(true, Law) and isinstance(false, Law) and true.key == false.key:
        parameters = {
            key: expressions.where(condition, node, false.parameters[key])
            for key, node in true.parameters.items()
        }
        return Law(true.key, true.template, parameters)
    if isinstance(true, Choice) and isinstance(false, Choice) and true.condition is false.condition:
        sides = (true.true, false.true), (true.false, false.false)
        merged: list[Any] = [_either(expressions, condition, *side) for side in sides]
        return Choice(true.condition, *merged)
    return Choice(condition, true, false)
