"""The second attempt, for simulators written in `jax.numpy`: a run on JAX's own tracers."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from foerster_async.compiler.expressions import Node, Rule, given_law
from foerster_async.compiler.program import Program
from foerster_async.compiler.reach import Reach
from foerster_async.compiler.tracing.cells import cast
from foerster_async.compiler.tracing.escape import Escape
from foerster_async.compiler.tracing.guards import Guards
from foerster_async.compiler.tracing.handler import TraceContext, Tracer, law_of, site_shadow
from foerster_async.compiler.tracing.jax_guards import GuardedDialect, record_guarded
from foerster_async.compiler.tracing.proxy import is_builtin
from foerster_async.compiler.tracing.states import StateForm, set_carries
from foerster_async.model import effects
from foerster_async.model.distributions import Distribution, as_distribution
from foerster_async.model.names import Name
from foerster_async.model.nests import leaves


class _JaxTracer(Tracer):
    """The whole simulator as one JAX function, from its sites and states to what they read."""

    def __init__(self, context: TraceContext, dialect: Any, values: Mapping[Any, Any]) -> None:
        """`values` has the tracer of each site by its index, and of each state by its key."""
        super().__init__(context, dialect, len(context.visits))
        self.effects: list[tuple[effects.Sample, Distribution] | None] = []
        self.outputs: list[Any] = []
        self.states: list[tuple[Name, int]] = []
        self.carried: list[Any] = []
        """The start of each of `states` where it first comes, and its next where it comes again."""
        self._values = values

    def sample(self, name: Name, effect: effects.Sample) -> Any:
        self.expect(name, random=True)
        given = as_distribution(effect.distribution)
        self.effects.append((effect, given))
        return self._keep([getattr(given, key) for key in given.parameters])

    def deterministic(self, name: Name, value: Any) -> Any:
        self.expect(name, random=False)
        self.effects.append(None)
        return self._keep([value])

    def given(self, name: Name) -> Any:
        self.expect(name, random=True, given=True)
        self.effects.append(None)
        return self._keep([])

    def first_state(self, form: StateForm, start: Any) -> Any:
        self.next_state(form, start)
        keys = [(self.plates[-1].name, place) for place in range(len(form.leaves))]
        pairs = zip(keys, form.leaves.values(), strict=True)
        return form.filled(
            [leaf.labels[0] if leaf.labels else self._values[k] for k, leaf in pairs]
        )

    def next_state(self, form: StateForm, state: Any) -> None:
        pairs = zip(form.leaves.values(), form.leaves_of(state), strict=True)
        for place, (leaf, value) in enumerate(pairs):
            if leaf.labels is None:
                self.states.append((self.plates[-1].name, place))
                self.carried.append(value)
            elif leaf.labels != [value]:
                raise Escape("A label in a state cannot be traced in JAX code.", "Use an integer.")

    def _keep(self, outputs: list[Any]) -> Any:
        self.outputs += outputs
        self.advance()
        return self._values[self.reached - 1]


def _inputs(context: TraceContext) -> dict[Any, tuple[Node, bool]]:
    """The node of each site and each state, and whether the plain run has a Python number there."""
    expressions = context.expressions
    found: dict[Any, tuple[Node, bool]] = {}
    for index, visit in enumerate(context.visits):
        found[index] = expressions.site(visit.site, site_shadow(visit)), is_builtin(visit.value)
        plates = visit.site.plates
        for depth, axis in enumerate(plates, 1):
            leaves = context.states[axis.name].leaves.values() if axis.ordered else ()
            for place, leaf in enumerate(leaves):
                node = expressions.state(place, plates[:depth], leaf.shadow)
                found[axis.name, place] = node, leaf.builtin
    return found


def trace_with_jax(context: TraceContext) -> Program:
    expressions, dialect, inputs = context.expressions, GuardedDialect(), _inputs(context)
    runs: list[_JaxTracer] = []

    def is_traced(value: Any) -> bool:
        return any(map(dialect.owns, leaves(value)))

    def function(*values: Any) -> list[Any]:
        runs.append(_JaxTracer(context, dialect, dict(zip(inputs, values, strict=True))))
        runs[0].execute()
        outputs = (*runs[0].outputs, *runs[0].carried)
        return [jnp.asarray(output) for output in outputs if is_traced(output)]

    guards = Guards(expressions, [], context.checks)
    sites, builtin = zip(*inputs.values(), strict=True)
    traced = iter(record_guarded(guards, function, sites, builtin, dialect.results))
    guards.close_segment()
    if context.watch.saw_identity and any(site.dtype.kind == "b" for site in sites):
        raise Escape("`is` cannot be traced in JAX code.", "Use jnp.where.")
    # What JAX never touched keeps its double precision.
    nodes = (
        next(traced) if is_traced(output) else expressions.constant(np.asarray(output)[()])
        for output in (*runs[0].outputs, *runs[0].carried)
    )
    rules: list[Rule] = []
    for visit, sampled in zip(context.visits, runs[0].effects, strict=True):
        if sampled is None:
            site = visit.site
            rules.append(given_law(site.index, visit.distribution) if site.given else next(nodes))
            continue
        effect, given = sampled
        others = [item for key, item in vars(given).items() if key not in given.parameters]
        if any(map(dialect.owns, Reach(others, context.user_code, dialect.owns).objects)):
            raise Escape(f"The distribution of {visit.site.name!r} hides a JAX value.")
        rules.append(law_of(visit, effect, given, {key: next(nodes) for key in given.parameters}))
    states = [inputs[key][0] for key in runs[0].states]
    pairs = zip(states, nodes, strict=True)
    set_carries(states, [cast(expressions, node, state.dtype.type) for state, node in pairs])
    return Program(expressions, rules, guards.found)
