"""From stored records back to a task that has only its batched program.

The records name only operations and distributions from fixed tables. The cost of each step is known
before it is run, and the total is held to a limit.
"""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.design import Given
from foerster_async.compiler.expressions import (
    Carry,
    Choice,
    Expressions,
    Law,
    Node,
    Rule,
    given_law,
    laws,
    outline,
    static_key,
)
from foerster_async.compiler.interpreter import Interpreter, Site
from foerster_async.compiler.operations import Operation
from foerster_async.compiler.probe import MAX_ELEMENTS, MAX_NESTING
from foerster_async.compiler.problem import Problem
from foerster_async.compiler.program import Program
from foerster_async.compiler.report import Compilation
from foerster_async.compiler.stored.costs import (
    LARGEST_STEP,
    LARGEST_TOTAL,
    MOST_EVALUATIONS,
    MOST_LOOP_STEPS,
    MOST_NODES,
    cost_of,
    room_for,
)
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
from foerster_async.compiler.task import MAX_ROW, Task
from foerster_async.model.axes import Axes, Axis, encloses, lengths_of
from foerster_async.model.distributions import Categorical, Distribution
from foerster_async.model.distributions.composite import Composite
from foerster_async.model.distributions.records import evaluations, from_record
from foerster_async.model.effects import Location
from foerster_async.model.names import Name, as_name
from foerster_async.model.supports import Array, Finite
from foerster_async.runtime.records import require

DTYPES = frozenset(np.dtype(code).name for code in "?bhiqBHIQfd")
KEYWORDS = frozenset({
    "correction", "ddof", "decimals", "dx", "keepdims", "kind", "left", "method", "n", "nan",
    "neginf", "ord", "period", "posinf", "q", "right", "stable", "x",
})  # fmt: skip
_IN_A_FILE = Location("a saved model", 0)


@np.errstate(all="ignore")
def restored(program: StoredProgram, problem: Problem) -> Task:
    """Raises a ValueError if the parts do not fit."""
    try:
        sites = list(_sites(program.sites))
        _check_names(sites, problem)
        reader = _Reader(program, sites, problem)
        rules = [reader.rule(stored.rule, sites[i]) for i, stored in enumerate(program.sites)]
        guards = [reader.node(guard, len(sites)) for guard in program.guards]
        require(
            all(guard.dtype == bool and not guard.shape for guard in guards), "program's guards"
        )
        task = Task(
            problem,
            {},
            Compilation(vectorized=True, dense=False),
            None,
            {site.name: site for site in sites},
            program=Program(reader.expressions, rules, guards),
            unseen_from=len(sites),
        )
        small = task.resized({name: min(axis.most, 2) for name, axis in task.axes.items()})
        plan, noise = small.plan(), np.zeros((2, small.noise_width))
        assert plan is not None
        with contextlib.suppress(np.linalg.LinAlgError):  # a matrix may be singular at noise zero
            plan.run(small.ordered_sites, Interpreter(slice(0, 2)), noise)
    except (Unstorable, AttributeError, LookupError, TypeError, ArithmeticError) as error:
        raise ValueError(f"its program is not sound ({error})") from error
    return task


class _Reader:
    """Builds the nodes, and gives each its value in the stored example."""

    def __init__(self, program: StoredProgram, sites: Sequence[Site], problem: Problem) -> None:
        self.expressions = Expressions()
        self._schema = problem.schema
        self._nodes: list[Node] = []
        self._after: list[int] = []
        """For each node, how many sites must come before one that uses it."""
        self._total = 0
        self._values = [self._value(*pair) for pair in zip(sites, program.sites, strict=True)]
        constants = list(map(self._constant, program.constants))
        operations = [_operation(i, *entry) for i, entry in enumerate(program.operations)]
        plates = {site.plates[: depth + 1] for site in sites for depth in range(len(site.plates))}
        states = [self._state(i, state, plates) for i, state in enumerate(program.states)]
        for kind, own in _entries(program.nodes, program.inputs):
            if kind == CONSTANT:
                node, after = constants[own[0]], 0
            elif kind == SITE:
                node, after = self._values[own[0]], own[0] + 1
            elif kind == STATE:
                node, after = states[own[0]], 0
            else:
                node = self._apply(operations[kind], [self._nodes[source] for source in own])
                after = max(self._after[source] for source in own)
            self._nodes.append(node)
            self._after.append(after)
        for node, stored in zip(states, program.states, strict=True):
            self._connect(node, stored, sites)
        in_scans = [n for n in (*self._nodes, *self._values) if n.plates and n.plates[-1].ordered]
        require(sum(node.lengths[-1] for node in in_scans) <= MOST_LOOP_STEPS, "program's cost")

    def _state(self, number: int, stored: StoredState, known: Collection[Axes]) -> Node:
        plates = _axes(stored.plates)
        require(plates in known and plates[-1].ordered, "program's states")
        require(_is_numeric(stored.example.dtype), "program's states")
        self._spend(stored.example.size * math.prod(lengths_of(plates)))
        return self.expressions.state(number, plates, _shadow(stored.example))

    def _connect(self, state: Node, stored: StoredState, sites: Sequence[Site]) -> None:
        """A start is from before its scan, so the only cycles are those from step to step."""
        inside = [site.index for site in sites if encloses(state.plates, site.plates)]
        start, following = (
            self.node(stored.start, inside[0]),
            self.node(stored.next, inside[-1] + 1),
        )
        require(encloses(start.plates, state.plates[:-1]), "program's states")
        require(encloses(following.plates, state.plates), "program's states")
        require(start.shape == following.shape == state.shape, "program's states")
        require(_is_numeric(start.dtype) and _is_numeric(following.dtype), "program's states")
        state.carry = Carry(start, following)

    def _spend(self, cost: int) -> None:
        self._total += cost
        require(self._total <= LARGEST_TOTAL, "program's cost")

    def _value(self, site: Site, stored: StoredSite) -> Node:
        require(stored.example.shape == site.shape[len(site.plates) :], "program's sites")
        self._spend(math.prod(site.shape) * room_for(stored.example.dtype))
        return self.expressions.site(site, _shadow(stored.example))

    def _constant(self, value: Array) -> Node:
        self._spend(value.size * room_for(value.dtype))
        return self.expressions.constant(_shadow(value))

    def _apply(self, operation: Operation, inputs: list[Node]) -> Node:
        plates = max((node.plates for node in inputs), key=len)
        require(all(encloses(node.plates, plates) for node in inputs), "program's plates")
        numeric = all(_is_numeric(node.dtype) for node in inputs)
        require(numeric or operation.name in ("equal", "where"), "program")
        cost = cost_of(operation, inputs) * math.prod(lengths_of(plates))
        require(cost <= LARGEST_STEP, "program's cost")
        self._spend(cost)
        operands = [np.array(node.shadow)[..., None] for node in inputs]
        if operation.name == "matrix":  # the example's own may be singular
            (matrix,) = operands
            require(matrix.shape[-3] == matrix.shape[-2], "program's matrices")
            matrix[...] = np.eye(matrix.shape[-2])[..., None]
        assert operation.apply
        return self.expressions.add(operation, inputs, _shadow(operation.apply(*operands)[..., 0]))

    def node(self, number: Any, before: int) -> Node:
        """A node that reads only the first `before` sites."""
        require(type(number) is int and number >= 0 and self._after[number] <= before, "program")
        return self._nodes[number]

    def rule(self, stored: Any, site: Site) -> Rule:
        found: Rule
        if site.given:
            support = self._schema[site.name].support
            self._require_kind(site, support.dtype)
            found = given_law(site.index, Given(support.with_shape(self._values[site.index].shape)))
        elif site.random:
            found = self._distribution(stored, site)
        else:
            found, value = self.node(stored, site.index), self._values[site.index]
            require(found.shape == value.shape, "program's rules")
            self._require_kind(site, found.dtype)
        require(all(encloses(n.plates, site.plates) for n in outline(found)[1]), "program's plates")
        return found

    def _require_kind(self, site: Site, dtype: Any) -> None:
        """Arithmetic on texts or on Python's integers would have no bound on its cost."""
        numeric = _is_numeric(self._values[site.index].dtype)
        require(_is_numeric(dtype) == numeric, "program's types")
        self._spend(math.prod(site.shape) * room_for(dtype))
        if variable := self._schema.get(site.name):
            labelled = isinstance(variable.support, Finite)
            require(numeric or labelled, "program's types")

    def _distribution(self, stored: Any, site: Site) -> Law | Choice:
        if type(stored[0]) is not int:
            return self._law(site, *stored)
        number, true, false = stored
        condition = self.node(number, site.index)
        require(condition.dtype == bool and not condition.shape, "program's rules")
        sides = self._distribution(true, site), self._distribution(false, site)
        events = {law.template and law.template.event_shape for s in sides for law in laws(s)}
        require(len(events) == 1, "program's distributions")
        return Choice(condition, *sides)

    def _law(self, site: Site, family: str, given: Any, detail: Any) -> Law:
        part = "program's distributions"
        nodes = {name: self.node(number, site.index) for name, number in given.items()}
        require(all(_is_numeric(node.dtype) for node in nodes.values()), part)
        template = from_record(family, plain(detail), {k: node.shadow for k, node in nodes.items()})
        require(nodes.keys() == template.parameters.keys(), part)
        shape, event = self._values[site.index].shape, template.event_shape
        require(np.broadcast_shapes(template.batch_shape + event, shape) == shape, part)
        require(shape[len(shape) - len(event) :] == event, part)
        events = site.shape[: len(site.shape) - len(event)]
        require(events + template.noise_shape == site.noise_shape, part)
        require((work := evaluations(template)) <= MOST_EVALUATIONS, "program's cost")
        self._spend(work * math.prod(site.shape))
        for name, axes in template.parameters.items():
            own = nodes[name].shape[len(nodes[name].shape) - axes :]
            require(len(own) == axes, part)
            self._spend(math.prod(own) * math.prod(site.shape))
        require(template.valid() is not False, part)  # a plain False is for shapes that do not fit
        self._check_kind(site, template)
        key = type(template), static_key(detail), tuple(node.shape for node in nodes.values())
        return Law(key, template, {name: nodes[name] for name in template.parameters})

    def _check_kind(self, site: Site, template: Distribution) -> None:
        if isinstance(template, Composite):
            for component in template.components:
                self._check_kind(site, component)
            return
        labels = template.finite().values if isinstance(template, Categorical) else (0.0,)
        # An array pads every text to the longest.
        self._spend(len(labels) * max(len(label) if type(label) is str else 1 for label in labels))
        self._require_kind(site, Finite(labels).dtype)


def _entries(table: Array, inputs: Array) -> Iterator[tuple[int, list[int]]]:
    """Each node's kind and inputs."""
    require(table.dtype == inputs.dtype == np.int32 and len(table) <= MOST_NODES, "program")
    require(table.shape[1:] == (2,) and inputs.ndim == 1 and (inputs >= 0).all(), "program")
    kinds, counts = table.T
    require((kinds >= STATE).all() and (counts > 0).all(), "program")
    require(counts.sum() == len(inputs) <= 8 * MOST_NODES, "program")
    feed = iter(inputs.tolist())
    for kind, count in table.tolist():
        yield kind, list(itertools.islice(feed, count))


def _operation(number: int, name: str, options: Mapping[str, Any]) -> Operation:
    plain(dict(options))
    require(options.get("dtype", "bool") in DTYPES, "program's types")
    require(KEYWORDS.issuperset(options.get("kwargs", ())), "program's options")
    most = 1 if "round" in options.get("function", "") else 3  # a further one is written into
    require(len(options.get("args", ())) <= most, "program's options")
    return Operation.named(name, number, **options)


def _is_numeric(dtype: Any) -> bool:
    return dtype.kind in "biuf"


def _shadow(value: Array) -> Any:
    labels = value.dtype.kind in "OU"
    require(value.size and (labels or value.dtype.name in DTYPES), "program's types")
    return plain(value) if value.ndim or labels else value[()]


def _sites(stored: Sequence[StoredSite]) -> Iterator[Site]:
    require(all(size > 0 for site in stored for size in site.shape), "program's size")
    require(0 < sum(math.prod(site.shape) for site in stored) <= MAX_ROW, "program's size")
    of_one_member = sum(math.prod(site.shape[len(site.plates) :]) for site in stored)
    require(of_one_member <= MAX_ELEMENTS, "program's size")
    start = 0
    for index, each in enumerate(stored):
        plates = _axes(each.plates)
        require(each.shape[: len(plates)] == lengths_of(plates), "program's plates")
        drawn = each.shape if each.noise_shape is None else each.noise_shape
        noise = (*each.shape, 0) if each.given else drawn if each.random else None
        site = Site(
            as_name(each.name),
            index,
            each.shape,
            _IN_A_FILE,
            noise,
            False,
            plates,
            start,
            each.given,
        )
        start = site.noise_stop
        yield site


def _axes(stored: Sequence[tuple[Any, int, int, bool]]) -> Axes:
    plates = tuple(Axis(as_name(each[0]), *each[1:]) for each in stored)
    require(len(plates) <= MAX_NESTING, "program's plates")
    require(all(0 < axis.fewest <= axis.most for axis in plates), "program's plates")
    return plates


def _check_names(sites: Sequence[Site], problem: Problem) -> None:
    by_name: dict[Name, Site] = {site.name: site for site in sites}
    names = [*problem.schema, *problem.derived, *problem.hidden]
    require(len(by_name) == len(sites) and by_name.keys() == set(names), "program's sites")
    require(all(by_name[n].shape == v.shape for n, v in problem.schema.items()), "program's shapes")
    require(not any(by_name[name].random for name in problem.derived), "program's sites")
    require({site.name for site in sites if site.given} == set(problem.given), "program's sites")
    nests = {site.plates[: depth + 1] for site in sites for depth in range(len(site.plates))}
    require(len({plates[-1].name for plates in nests}) == len(nests), "program's plates")
    for name in (*problem.schema, *problem.derived):
        plates = tuple(plate.axis for plate in problem.plates_of[name])
        require(encloses(plates, by_name[name].plates), "program's plates")
