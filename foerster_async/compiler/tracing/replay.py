"""One run of the simulator on stand-ins, which gives a rule for each site that it reaches."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.bytecode import UserCode, raised_by_statement, steps
from foerster_async.compiler.expressions import Law, Node, Rule, given_law
from foerster_async.compiler.operations import Operation
from foerster_async.compiler.probe import Visit
from foerster_async.compiler.reach import Reach
from foerster_async.compiler.tracing.branches import MAX_PATHS
from foerster_async.compiler.tracing.escape import ChangedSites, Escape, MeetsJax, UsesLabels
from foerster_async.compiler.tracing.handler import TraceContext, Tracer, law_of, site_shadow
from foerster_async.compiler.tracing.proxy import is_builtin, typed
from foerster_async.compiler.tracing.recorder import Recorder, read_only
from foerster_async.compiler.tracing.states import StateForm, StateLeaf
from foerster_async.model import effects
from foerster_async.model.axes import Axis
from foerster_async.model.distributions import as_distribution
from foerster_async.model.names import Name
from foerster_async.model.nests import leaves, map_leaves
from foerster_async.model.supports import Count, Finite

_JAX_SAYS = ("abstract array", "valid JAX type")


class PathTracer(Tracer):
    """One path through the simulator."""

    def __init__(self, context: TraceContext, forced: Sequence[bool], limit: int) -> None:
        self.recorder = Recorder(context.expressions, context.user_code, forced, context.checks)
        self.recorder.plain_bools = context.watch.saw_identity
        self.rules: list[Rule] = []
        self.states: list[Node] = []
        self.carried: list[Rule] = []
        """The start of each of `states` where it first comes, and its next where it comes again."""
        self.given_back: list[Any] = []
        self._calls = 0
        self._follows_the_probe = not forced
        super().__init__(context, self.recorder, limit)

    def sample(self, name: Name, effect: effects.Sample) -> Any:
        visit, recorder = self.expect(name, random=True), self.recorder
        given = as_distribution(effect.distribution)
        nodes = {key: recorder.node(getattr(given, key)) for key in given.parameters}
        others = {key: item for key, item in vars(given).items() if key not in nodes}
        if captured := self._captured(others):
            reason = f"The distribution of {name!r} uses a site outside its `parameters`."
            self.context.opaque[self.location] = reason
            law = Law(
                object(), None, {str(i): n for i, n in enumerate([*nodes.values(), *captured])}
            )
        else:
            law = law_of(visit, effect, given.with_parameters(recorder.plain(others)), nodes)
        return self._random_site(visit, law)

    def given(self, name: Name) -> Any:
        visit = self.expect(name, random=True, given=True)
        return self._random_site(visit, given_law(visit.site.index, visit.distribution))

    def _random_site(self, visit: Visit, law: Law) -> Any:
        recorder = self.recorder
        node = self._add(law, site_shadow(visit))
        recorder.guards.sampled(node, law)
        values = _few_values(law, visit)
        if values is not None:
            recorder.domains[node] = values
        if node.dtype.kind in "biuf" or node.shape:
            self.given_back.append(recorder.wrap(node, is_builtin(visit.value)))
        elif values is None:
            raise UsesLabels
        else:
            self.given_back.append(recorder.choose(node, values))
        return self.given_back[-1]

    def deterministic(self, name: Name, value: Any) -> Any:
        visit, rule = self.expect(name, random=False), self.recorder.node(value)
        if visit.site.raw and rule.shape:
            raise Escape("An encoder takes one row at a time.", "Give the embedding no encoder.")
        if rule.shape != visit.site.shape:
            raise ChangedSites
        node = self._add(rule, rule.shadow)
        self.given_back.append(None)
        return self.recorder.wrap(node, is_builtin(value)) if rule.dtype.kind in "biuf" else value

    def enter_plate(self, axis: Axis, start: Any) -> Any:
        self._follows_the_probe = False
        self.recorder.guards.move_to((*self.plates, axis))
        return super().enter_plate(axis, start)

    def leave_plate(self, axis: Axis, state: Any) -> None:
        super().leave_plate(axis, state)
        self.recorder.guards.move_to(self.plates)
        self.recorder.position = self.completed

    def first_state(self, form: StateForm, start: Any) -> Any:
        recorder, leaves = self.recorder, form.leaves.values()
        if form.starts_otherwise:
            starts = [recorder.expressions.constant(leaf.shadow) for leaf in leaves]
        else:
            pairs = zip(leaves, form.leaves_of(start), strict=True)
            starts = [leaf.node_for(value, recorder) for leaf, value in pairs]
        nodes = self._carry(form, starts, is_first=True)
        if form.starts_otherwise and recorder.decide(nodes[-1]):
            return map_leaves(self._own_copy, start)
        return form.filled([self._stand_in(*pair) for pair in zip(leaves, nodes, strict=False)])

    def next_state(self, form: StateForm, state: Any) -> None:
        pairs = zip(form.leaves.values(), form.leaves_of(state), strict=True)
        self._carry(form, [leaf.node_for(v, self.recorder) for leaf, v in pairs], is_first=False)

    def _carry(self, form: StateForm, values: list[Node], is_first: bool) -> list[Node]:
        """Note the start, or the next value, of each state of the innermost plate."""
        expressions = self.recorder.expressions
        shadows = [leaf.shadow for leaf in form.leaves.values()]
        if form.starts_otherwise:  # a further state says whether this is the first step
            shadows, values = [*shadows, True], [*values, expressions.constant(is_first)]
        nodes = [expressions.state(i, self.plates, shadow) for i, shadow in enumerate(shadows)]
        self.states += nodes
        self.carried += values
        return nodes

    def _stand_in(self, leaf: StateLeaf, node: Node) -> Any:
        if leaf.labels is not None:
            return leaf.labels[self.recorder.choose(node, range(len(leaf.labels)))]
        if leaf.values is not None:
            self.recorder.domains[node] = sorted(leaf.values)
        return self.recorder.wrap(node, leaf.builtin)

    def _own_copy(self, leaf: Any) -> Any:
        return self.recorder.lift(leaf) if type(leaf) is np.ndarray else copy.copy(leaf)

    def call(self, effect: effects.Call) -> Any:
        function, recorder = effect.function, self.recorder
        self._calls += 1
        if inspect.isasyncgenfunction(function) or inspect.iscoroutinefunction(function):
            return super().call(effect)
        try:
            recorder.may_fork = False
            with self.context.watch.watching():  # an escape raised by the watch also ends it
                return super().call(effect)
        except (Escape, Exception) as error:
            if getattr(error, "random", False):
                raise
            with self.context.watch.watching(False):
                return self._whole_call(effect, error)
        finally:
            recorder.may_fork = True

    def _whole_call(self, effect: effects.Call, error: BaseException) -> Any:
        """Record a function that cannot be followed as one step."""
        recorder, arguments = self.recorder, (effect.args, effect.kwargs)
        function = self.rewire.original(effect.function)
        sampled = [leaf for leaf in leaves(arguments) if recorder.owns(leaf)]
        inputs = [recorder.node(leaf) for leaf in sampled]
        captured = self._captured(
            [function, [v for v in leaves(arguments) if not recorder.owns(v)]]
        )

        def run(*values: Any) -> Any:
            feed = iter(values)
            args, kwargs = map_leaves(
                lambda v: next(feed) if recorder.owns(v) else self.rewire.original(v), arguments
            )
            return recorder.plain(function(*args, **kwargs))

        if went_through_jax(error) and not captured:
            with contextlib.suppress(Exception):  # it may still run on plain numbers
                return self._jax_call(run, sampled)
        if not self.context.steady_calls:
            raise Escape("The result of call() changes its shape.", "Return arrays of fixed shape.")
        if not captured:
            pairs = zip(inputs, sampled, strict=True)
            returned = run(*(read_only(typed(node.shadow, leaf.builtin)) for node, leaf in pairs))
        elif self._follows_the_probe:
            returned = self.context.probe.returned[self._calls - 1]
        else:
            raise error
        sources = [*inputs, *captured] or [recorder.expressions.constant(0.0)]
        step = recorder.expressions.add(Operation(object()), sources, 0)
        self.context.opaque[self.location] = f"The function in call() is opaque. {describe(error)}"

        def output(leaf: Any) -> Any:
            if not isinstance(leaf, int | float) and not hasattr(leaf, "__array__"):
                raise Escape(
                    f"call() gave a {type(leaf).__name__}.",
                    "Return numbers, arrays, or tuples or dictionaries of them.",
                )
            shadow = leaf if isinstance(leaf, int | float) else np.asarray(leaf)[()]
            return recorder.record(Operation(object()), [step], shadow, is_builtin(leaf))

        return map_leaves(output, returned)

    def _jax_call(self, run: Callable[..., Any], sampled: list[Any]) -> Any:
        from foerster_async.compiler.tracing.jax_guards import record_guarded

        returned: list[Any] = []

        def flat(*values: Any) -> list[Any]:
            returned.append(run(*values))
            return leaves(returned[0])

        inputs, builtin = list(map(self.recorder.node, sampled)), list(map(is_builtin, sampled))
        outputs = iter(record_guarded(self.recorder.guards, flat, inputs, builtin))
        return map_leaves(lambda _: self.recorder.wrap(next(outputs)), returned[0])

    def _captured(self, value: Any) -> list[Node]:
        """The sampled values that an object holds, however deep."""
        if not value:
            return []
        reach = Reach(value, self.context.user_code, self.recorder.owns)
        if not reach.complete:
            raise Escape("An object is too large to search for sampled values.")
        return self._sampled_in(reach)

    def _sampled_in(self, reach: Reach) -> list[Node]:
        # A log may still hold the stand-ins of an earlier trace.
        held = [v for v in reach.objects if self.recorder.owns(v) and not v.recorder.closed]
        return [node for node in map(self.recorder.node, held) if not node.constant]

    def _add(self, rule: Rule, shadow: Any) -> Node:
        self.rules.append(rule)
        self.advance()
        self.recorder.position = self.completed
        return self.context.expressions.site(self.context.visits[self.reached - 1].site, shadow)


def _few_values(law: Law, visit: Visit) -> Sequence[Any] | None:
    """The values of a site on this path, where they are few and certain."""
    shape, template = visit.site.shape, law.template
    if template is None or visit.distribution is None:
        return None
    if not isinstance(visit.distribution.support(shape), Finite | Count):
        return None
    support = template.widest_support(shape, law.moving)
    if isinstance(support, Count) and not support.signed and np.max(support.high) < MAX_PATHS:
        return range(int(np.max(support.high)) + 1)
    return support.values if isinstance(support, Finite) else None


def went_through_jax(error: BaseException) -> bool:
    modules = [step.tb_frame.f_globals.get("__name__", "") for step in steps(error.__traceback__)]
    names = [type(error).__module__, *modules]
    said = isinstance(error, TypeError) and any(words in str(error) for words in _JAX_SAYS)
    return (
        said
        or isinstance(error, MeetsJax)
        or any(name.partition(".")[0] in ("jax", "equinox", "diffrax") for name in names)
    )


def describe(error: BaseException) -> str:
    if isinstance(error, Escape):
        return error.reason
    first_line = str(error).partition("\n")[0][:160]
    return f"On a stand-in for a sampled value it raised {type(error).__name__}: {first_line}."


def is_refusal(error: BaseException, user_code: UserCode) -> bool:
    """Whether the simulator itself gives up on this path, as it would in a plain run."""
    return isinstance(error, Exception) and raised_by_statement(error, user_code)
