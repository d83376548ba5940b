"""A simulator's joint density as one term for each site, whatever is observed."""

import dataclasses
import functools
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from foerster_async.compiler import graph
from foerster_async.compiler.expressions import Choice, Law, Node, Rule, ancestry, laws, roots_of
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.plan import Plan
from foerster_async.compiler.program import Program
from foerster_async.compiler.task import Task
from foerster_async.density.substitutes import with_built_in_families, with_logits, with_priors
from foerster_async.model.distributions import Distribution
from foerster_async.model.distributions.namespaces import Namespace
from foerster_async.model.distributions.univariate import Continuous
from foerster_async.model.effects import Location
from foerster_async.model.names import Name
from foerster_async.model.plates import Stacked
from foerster_async.model.supports import Finite, Real, Support
from foerster_async.runtime.cache import Cache

GUARD = "<guard>"
REMEMBERED = 64
_KNOWN: "weakref.WeakKeyDictionary[Program, Factorization]" = weakref.WeakKeyDictionary()


class Factorization:
    """The task's sites, and then one for each guard. A row that `fails` one has no density."""

    def __init__(self, task: Task, priors: Mapping[Name, Distribution]) -> None:
        program = task.program
        assert program is not None
        self.priors = {task.sites[name].index: prior for name, prior in priors.items()}
        """The distributions that replace some sites' own."""
        whole = len(program.rules) == len(task.sites)
        guards = _separate_guards(program) if whole else []
        self.own = len(task.sites)
        self.sites = [*task.ordered_sites, *_guard_sites(task.ordered_sites, guards)]
        for index, prior in self.priors.items():
            self.sites[index] = with_noise_of(prior, self.sites[index])
        expressions, rules = with_priors(program.expressions, program.rules, self.priors)
        if whole and not program.opaque_sites():  # a plain run would meet SciPy's own
            expressions, rules = with_built_in_families(expressions, rules)
        expressions, rules = with_logits(expressions, rules)
        self.rules = [*rules, *guards]
        self.program = Program(expressions, self.rules)
        self.nodes = {
            node.site: node for node in program.expressions.nodes if node.site is not None
        }
        """The expression that stands for each site's value."""
        random = [site.random for site in self.sites]
        found = graph.dependencies(
            self.rules, random, (), range(len(random)), 0, graph.scans_of(self.sites)
        )
        self.parents, self._lagged = found.direct, found.lagged
        self.examples: dict[int, Distribution] = {
            index: template
            for index, rule in enumerate(self.rules)
            if (template := next(laws(rule), Law(None, None, {})).template)
        } | {i: prior for i, prior in self.priors.items() if i >= len(self.rules)}
        """A distribution that each random site has had. Plain runs add those with no rule."""
        self.remembered = Cache(REMEMBERED).get
        """`remembered(key, make)` keeps what is worked out or compiled for an observation."""

    @classmethod
    def of(cls, task: Task, priors: Mapping[Name, Distribution] | None = None) -> "Factorization":
        """A task's own is made only once, since it holds all that was compiled for the task."""
        assert task.program is not None
        if priors:
            return cls(task, priors)
        return _KNOWN.get(task.program) or _KNOWN.setdefault(task.program, cls(task, {}))

    def law(self, index: int) -> Law | None:
        """A site's rule, if it has the same kind of distribution in every run."""
        rule = self.rules[index] if index < len(self.rules) else None
        return rule if isinstance(rule, Law) and rule.template else None

    def supports(self, index: int) -> list[Support]:
        """Of the distributions that a random site is known to have. Bounds are left out."""
        shape, known = self.sites[index].shape, self.distributions(index)
        return [Real(shape) if isinstance(d, Continuous) else d.support(shape) for d in known]

    def labels(self, index: int) -> Finite | None:
        """A site's support, if that is a few labels."""
        support = self.supports(index)[0] if index in self.examples else None
        return support if isinstance(support, Finite) else None

    def distributions(self, index: int) -> list[Distribution]:
        """An example of each kind that a random site is known to have, for one member."""
        known = [law.template for law in laws(self.rules[index])] if index < len(self.rules) else []
        if found := list(filter(None, known)):
            return found
        example = self.examples[index]
        while isinstance(example, Stacked):
            example = example.parts[0]
        return [example]

    def has_density(self, index: int) -> bool:
        known = self.distributions(index)
        implicit = any(type(each).log_prob is Distribution.log_prob for each in known)
        return not implicit and not self.sites[index].given

    def ancestors(self, of: Collection[int]) -> set[int]:
        """A site in a scan is its own ancestor if its later steps depend on its earlier ones."""
        found: set[int] = set()
        while True:
            for index in range(max([*of, *found], default=-1), -1, -1):
                if index in of or index in found:
                    found.update(parents := self.parents[index])
                    if isinstance(parents, range) and len(parents) == index:
                        break
            lagged = {
                p for i, parents in self._lagged.items() if i in of or i in found for p in parents
            }
            if lagged <= found:
                return found
            found |= lagged

    def descendants(self, of: Collection[int], through: Collection[int]) -> set[int]:
        """The sites with a parent in `of`, directly or by way of sites in `through`."""
        sources, found = set(of), set()
        while True:
            first = min(sources, default=len(self.sites))
            for index in range(first + 1, len(self.sites)):
                parents = self.parents[index]
                all_before = isinstance(parents, range)
                if len(parents) > first if all_before else not sources.isdisjoint(parents):
                    found.add(index)
                    if index in through:
                        sources.add(index)
            lagged = {i for i, parents in self._lagged.items() if not sources.isdisjoint(parents)}
            if lagged <= found:
                return found
            found |= lagged
            sources.update(index for index in lagged if index in through)

    @functools.cached_property
    def computed(self) -> frozenset[int]:
        return frozenset(site.index for site in self.sites if not site.random)

    @functools.cached_property
    def runs_jax(self) -> bool:
        return self.program.runs_jax

    def plan(self, wanted: Iterable[int], given: Iterable[int] = ()) -> Plan | None:
        return self.program.plan(frozenset(wanted), frozenset(given))


def parameter_axes(rule: Rule) -> list[int]:
    """For each node in a rule's outline, how many of its last axes one draw uses up."""
    if isinstance(rule, Choice):
        return [0, *parameter_axes(rule.true), *parameter_axes(rule.false)]
    if isinstance(rule, Node):
        return [0]
    assert rule.template
    return [rule.template.parameters[name] for name in rule.parameters]


def fails(xp: Namespace, guard: Any) -> Any:
    """A guard is a condition under which the simulator raises, or a number that must be finite."""
    return guard if guard.dtype == bool else ~xp.isfinite(guard)


def with_noise_of(prior: Distribution, site: Site) -> Site:
    """A new prior may need more noise than the site's own distribution does, or less."""
    events = site.shape[: len(site.shape) - len(prior.event_shape)]
    return dataclasses.replace(site, noise_shape=events + prior.noise_shape, noise_start=0)


def _separate_guards(program: Program) -> list[Node]:
    """The compiler merges its guards for speed. Apart, each bears on only a few sites."""
    roots = roots_of(program.rules) if program.guards else []
    used = set(ancestry(roots) or ())
    found, stack = [], list(program.guards)
    while stack:
        guard = stack.pop()
        name = None if guard in used else guard.operation.name
        if name in ("logical_or", "add") and {part.dtype for part in guard.inputs} == {guard.dtype}:
            stack += guard.inputs
        elif name == "logical_not" and _tests_a_number(guard.inputs[0]):
            stack += guard.inputs[0].inputs
        else:
            found.append(guard)
    return sorted(set(found), key=lambda node: node.index)


def _tests_a_number(node: Node) -> bool:
    return node.operation.name == "isfinite" and node.inputs[0].dtype.kind == "f"


def _guard_sites(sites: Sequence[Site], guards: Sequence[Node]) -> Iterable[Site]:
    for index, guard in enumerate(guards, len(sites)):
        shape = (*guard.lengths, *guard.shape)
        place: Location = sites[0].location
        yield Site((GUARD, index), index, shape, place, None, plates=guard.plates)
