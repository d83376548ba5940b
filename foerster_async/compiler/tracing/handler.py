"""What tracing with stand-ins and tracing with JAX share: each follows the sites of a plain run."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foerster_async.compiler.bytecode import UserCode
from foerster_async.compiler.expressions import (
    Expressions,
    Law,
    Node,
    static_key,
)
from foerster_async.compiler.interpreter import Enough
from foerster_async.compiler.probe import Probe, Visit, shortened
from foerster_async.compiler.tracing.escape import ChangedSites, Escape
from foerster_async.compiler.tracing.guards import Checks
from foerster_async.compiler.tracing.rewiring import Rewiring
from foerster_async.compiler.tracing.shims import Dialect
from foerster_async.compiler.tracing.states import StateForm, StateForms
from foerster_async.compiler.tracing.watch import Watch
from foerster_async.model import effects, supports
from foerster_async.model.axes import Axis
from foerster_async.model.distributions import Distribution
from foerster_async.model.driver import drive, start, without_loop
from foerster_async.model.effects import Location
from foerster_async.model.handlers import Handler, NeedsLoop, concrete, draw_shape
from foerster_async.model.names import Name
from foerster_async.model.supports import Finite


@dataclass
class TraceContext:
    """What all the runs of one compilation share."""

    simulator: Callable[..., Any]
    args: tuple[Any, ...]
    probe: Probe
    """The plain run that gives the shadows."""
    steady_calls: bool
    """Each `call` gave the same shapes in all plain runs."""
    user_code: UserCode
    states: StateForms
    expressions: Expressions = field(default_factory=Expressions)
    opaque: dict[Location, str] = field(default_factory=dict)
    """Steps whose inputs are known and whose workings are not, with the reason."""

    def __post_init__(self) -> None:
        self.visits = [visit.by_member()[0] for visit in self.probe.visits.values()]
        self.checks = Checks()
        self.watch = Watch(self.user_code)


class Tracer(Handler):
    """Follows the plain run's sites, up to `limit` of them."""

    one_member_stands_for_all = True
    has_loop = True  # so that an `await` is tried: one that really waits ends the trace

    def __init__(self, context: TraceContext, dialect: Dialect, limit: int) -> None:
        self.context = context
        self.rewire = Rewiring(dialect, context.user_code)
        self.reached = 0
        self.completed = 0
        """The sites before any scan under way, whose rules need nothing that is still to come."""
        self.result: Any = None
        self._limit = limit
        self._scans: set[Name] = set()

    def execute(self) -> None:
        context = self.context
        simulator, args = self.rewire(context.simulator), tuple(map(self.rewire, context.args))
        try:
            with context.watch.watching(), np.errstate(all="ignore"):
                self.generator = start(simulator, args)
                self.result = without_loop(drive(self.generator, self))
        except Enough:
            return
        except NeedsLoop:
            raise Escape("The simulator awaits in some runs.", random=True) from None
        if self.reached < len(context.visits):
            raise ChangedSites

    def rng(self) -> np.random.Generator:
        raise Escape(
            "What is drawn from rng() cannot be seen.",
            "For a batched program and an exact graph, make each draw a site and list it in "
            "hidden=.",
            random=True,
        )

    def call(self, effect: effects.Call) -> Any:
        return self.rewire(effect.function)(*effect.args, **effect.kwargs)

    def sequence_at(self, name: Name) -> supports.Sequence | None:
        visit = self.context.probe.visits.get(name)
        return visit.site.sequence if visit else None

    def axis(self, declared: Axis) -> Axis:
        if self.context.probe.declared.get(declared.name) != declared:
            raise ChangedSites
        return shortened(declared)

    def enter_plate(self, axis: Axis, start: Any) -> Any:
        if axis.name in self._scans:
            raise Escape("Two scans have one name.", "Give each its own.")
        self.plates += (axis,)
        if not axis.ordered:
            return None
        self._scans.add(axis.name)
        return self.first_state(self.context.states[axis.name], start)

    def leave_plate(self, axis: Axis, state: Any) -> None:
        if axis.ordered:
            self.next_state(self.context.states[axis.name], state)
        self.plates = self.plates[:-1]
        self._note_progress()

    @abstractmethod
    def first_state(self, form: StateForm, start: Any) -> Any:
        """Record where a scan starts, and give the state of the step that stands for all."""

    @abstractmethod
    def next_state(self, form: StateForm, state: Any) -> None:
        """Record what that step leaves for the next."""

    def expect(self, name: Name, random: bool, given: bool = False) -> Visit:
        visits = self.context.visits
        site = visits[self.reached].site if self.reached < len(visits) else None
        if site is None or (site.name, site.random, site.given) != (name, random, given):
            raise ChangedSites
        return visits[self.reached]

    def advance(self) -> None:
        self.reached += 1
        self._note_progress()

    def _note_progress(self) -> None:
        if not any(axis.ordered for axis in self.plates):
            self.completed = self.reached
            if self._limit <= self.reached and self._limit < len(self.context.visits):
                raise Enough


def law_of(
    visit: Visit, effect: effects.Sample, given: Distribution, nodes: dict[str, Node]
) -> Law:
    site = visit.site
    template = concrete(site.name, given.with_parameters({k: n.shadow for k, n in nodes.items()}))
    if draw_shape(site.name, effect, template) + template.noise_shape != site.noise_shape:
        raise ChangedSites
    others = {key: item for key, item in vars(template).items() if key not in nodes}
    shapes = tuple(node.shape for node in nodes.values())
    return Law((type(template), static_key(others), shapes), template, nodes)


def site_shadow(visit: Visit) -> Any:
    """A site's value, in the type of its whole column."""
    support = visit.distribution and visit.distribution.support(visit.site.shape)
    if not isinstance(support, Finite):
        return visit.value
    labels = support.labels
    if visit.site.shape:
        return np.asarray(visit.value, labels.dtype)
    shadow = np.empty((), labels.dtype)
    shadow[()] = visit.value
    return shadow.item() if labels.dtype.kind in "biuf" else shadow
