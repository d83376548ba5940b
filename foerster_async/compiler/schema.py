"""Each variable's support, and the bounds that other variables set for it."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from foerster_async.compiler.expressions import Law, Node, Rule, ancestry, laws
from foerster_async.compiler.interpreter import Site
from foerster_async.compiler.probe import Probe, Visit, embedding_in_plate
from foerster_async.compiler.problem import FORMULA_FUNCTIONS, Formula, Variable
from foerster_async.errors import InvalidTypeError, InvalidValueError, SimulatorError
from foerster_async.model.names import Name, as_name, require_distinct_headings
from foerster_async.model.supports import (
    Correlation,
    Count,
    Covariance,
    Embedding,
    Finite,
    Integers,
    Ordered,
    Real,
    Shape,
    Simplex,
    Support,
    ZeroOr,
    continuous_support,
    integer_support,
    limits,
    union,
)
from foerster_async.model.supports.base import as_limit

LARGEST_FORMULA = 200
UNBOUNDED = -math.inf, math.inf


class SchemaReader:
    def __init__(
        self,
        sites: Sequence[Site],
        rules: Sequence[Rule],
        probes: Sequence[Probe],
        variables: Collection[int],
        names: Sequence[Name],
    ) -> None:
        """`names` are the sites' final names; the probes know them by `site.name`."""
        require_distinct_headings({n: s.shape for n, s in zip(names, sites, strict=True)})
        self._sites = sites
        self._rules = rules
        self._probes = probes
        self._variables = set(variables)
        self._names = names
        self._formula_budget = 0

    def variable(self, index: int, override: Support | None) -> Variable:
        site, name = self._sites[index], self._names[index]
        if isinstance(override, Embedding) and site.plates:
            raise embedding_in_plate(name)
        if override is not None and site.raw:
            return Variable(override)
        visits = [v for probe in self._probes for v in probe.visits[site.name].by_member()]
        inner = visits[0].site
        if override is not None:
            if site.plates and override.shape == site.shape:  # as `task.schema` shows it
                override = _of_one_member(override, inner.shape, name)
            found = Variable(fitted_to(override, inner.shape, name, site.shape))
        elif site.design:
            found = Variable(site.design.supports[site.name])
        else:
            found = self._derived_from(inner, visits)
        if not site.plates:
            return found
        return dataclasses.replace(found, support=found.support.with_shape(site.shape))

    def _derived_from(self, site: Site, visits: Sequence[Visit]) -> Variable:
        rule = self._rules[site.index] if site.index < len(self._rules) else None
        if not site.random:
            return Variable(self._support_of_values(site, rule))
        templates = [law for law in (laws(rule) if rule else ()) if law.template]
        seen = list(
            dict.fromkeys(v.distribution.support(site.shape) for v in visits if v.distribution)
        )
        support = _join(site, [_widest(law, site.shape) for law in templates], seen)
        if templates and rule is templates[0]:
            return Variable(
                support, *(self._traced_bound(site, templates[0], side) for side in (0, 1))
            )
        if len(seen) > 1 and not isinstance(support, Finite):
            return Variable(support, *(self._copied_bound(site, side) for side in (0, 1)))
        return Variable(support)

    def _support_of_values(self, site: Site, rule: Rule | None) -> Support:
        kinds = {np.asarray(probe.visits[site.name].value).dtype.kind for probe in self._probes}
        kinds.update([rule.dtype.kind] if isinstance(rule, Node) else ())
        if kinds == {"b"}:
            return Finite((False, True), site.shape)
        if kinds <= set("biu"):
            return Count(site.shape, signed=True)  # a few runs cannot rule out a negative one
        if kinds <= set("biuf"):
            return Real(site.shape)
        raise SimulatorError(
            f"Site {site.name!r} at {site.location} is a variable whose values are not numbers. "
            f"Say what they can be: schema={{{site.name!r}: fa.support.Finite([...])}} for labels, "
            "or an Embedding for text. Or list it in hidden=."
        )

    def _traced_bound(self, site: Site, law: Law, side: int) -> Formula | None:
        key = law.template.bounds[side] if law.template else None
        if key is None or law.parameters[key].constant:
            return None
        # Formulas broadcast whole columns, whose axes line up only with those of the same plates.
        nodes = ancestry([law.parameters[key]], LARGEST_FORMULA) or ()
        plates = self._sites[site.index].plates  # a trial run's own are shortened
        if plates and (site.shape or any(node.plates not in ((), plates) for node in nodes)):
            return None
        self._formula_budget = LARGEST_FORMULA
        return self._formula(law.parameters[key])

    def _formula(self, node: Node) -> Formula | None:
        self._formula_budget -= 1
        if self._formula_budget < 0 or node.dtype.kind not in "biuf":
            return None
        if node.constant:
            return "constant", np.asarray(node.shadow).tolist()
        if node.site is not None:
            if node.site in self._variables:
                return "site", self._names[node.site]
            rule = self._rules[node.site]
            return self._formula(rule) if isinstance(rule, Node) else None
        inputs = [self._formula(source) for source in node.inputs]
        key: Any = node.operation.key
        if None in inputs or type(key) not in (str, tuple):
            return None
        if key in FORMULA_FUNCTIONS:
            return key, *inputs
        if key[0] == "select" and not node.plates:
            return "take", inputs[0], np.reshape(key[2], key[1]).tolist()
        if key[0] == "cast" and np.can_cast(node.inputs[0].dtype, node.dtype):
            return "multiply", inputs[0], ("constant", 1.0)
        return None

    def _copied_bound(self, site: Site, side: int) -> Formula | None:
        """An untraced bound that moves from run to run, and always equals one earlier variable."""
        drawn = [probe.visits[site.name].distribution for probe in self._probes]
        bounds = [getattr(d, d.bounds[side] or "", None) if d else None for d in drawn]
        if not all(type(bound) is float for bound in bounds) or len(set(bounds)) < len(bounds):
            return None
        for other in self._sites[max(site.index - LARGEST_FORMULA, 0) : site.index]:
            scalar = other.index in self._variables and not other.shape and not other.raw
            if scalar and [probe.visits[other.name].value for probe in self._probes] == bounds:
                return "site", self._names[other.index]
        return None


def _widest(law: Law, shape: Shape) -> Support:
    """A law's support, whatever values its bounds take."""
    assert law.template is not None
    return law.template.widest_support(shape, law.moving)


def _join(site: Site, traced: Sequence[Support], seen: Sequence[Support]) -> Support:
    """One support for all. A limit that moves in a way that no trace explains is dropped."""
    supports = list(dict.fromkeys([*traced, *seen]))
    if len(supports) == 1:
        return supports[0]
    kinds = {type(support) for support in supports}
    if kinds in ({ZeroOr}, {Ordered}):
        element = _join(site, *([_element(s) for s in each] for each in (traced, seen)))
        return ZeroOr(element) if ZeroOr in kinds else Ordered(element, site.shape[-1])
    if kinds == {Correlation, Covariance}:
        return union(supports)
    finite = [support for support in supports if isinstance(support, Finite)]
    labels = list(dict.fromkeys(value for support in finite for value in support.values))
    sampled_labels = not traced and any(type(value) is float for value in labels)
    if len(finite) == len(supports) and not sampled_labels:
        return Finite(labels, site.shape)
    numeric = all(isinstance(value, int | float) for value in labels)
    if not numeric or any(isinstance(support, Simplex) for support in supports):
        raise SimulatorError(
            f"Site {site.name!r} at {site.location} has different kinds of value in different "
            "runs. Give it one kind of distribution, or its support in schema=."
        )
    ends = []
    for side, widest in enumerate([np.min, np.max]):
        known = [
            np.broadcast_to(limits(s)[side], site.shape) for s in (*(traced or seen[:1]), *seen)
        ]
        claimed = widest(known[: len(traced) or 1], axis=0)
        holds = widest(known, axis=0) == claimed if traced else np.all(claimed == known, axis=0)
        ends.append(np.where(holds, claimed, UNBOUNDED[side]))
    whole = all(isinstance(value, int) for value in labels)
    if whole and all(isinstance(support, Finite | Count) for support in supports):
        if Integers in kinds:
            return integer_support(ends[0], ends[1], site.shape)
        return Count(site.shape, high=ends[1], signed=bool(np.any(ends[0] < 0)))
    return continuous_support(ends[0], ends[1], site.shape)


def _element(support: Support) -> Support:
    assert isinstance(support, ZeroOr | Ordered)
    return support.element.with_shape(support.shape)


def checked_supports(schema: Any) -> Mapping[Any, Support]:
    if not isinstance(schema, Mapping):
        raise InvalidTypeError(f"schema must map names to supports, not {type(schema).__name__}.")
    supports: dict[Any, Any] = {
        name: getattr(value, "support", value) for name, value in schema.items()
    }
    for name, support in supports.items():
        if not isinstance(support, Support):
            raise InvalidTypeError(
                f"schema has {schema[name]!r} for {name!r}. Give a support, such as "
                "fa.support.Real() or fa.support.Interval(0, 1)."
            )
    require_distinct_headings({as_name(name): s.shape for name, s in supports.items()})
    return supports


def fitted_to(support: Support, shape: Shape, name: Name, shown: Shape) -> Support:
    """An override in the shape of its site. One with no shape applies to every element."""
    if support.shape == shape:
        return support
    if support.event_axes and support.shape == shape[len(shape) - len(support.shape) :]:
        return support.with_shape(shape)
    if support.shape:
        raise InvalidValueError(
            f"schema gives {name!r} the shape {support.shape}, but the simulator gives it {shown}. "
            "Give a support of that shape, or one with no shape for all its elements."
        )
    return support.with_shape(shape)


def _of_one_member(support: Support, shape: Shape, name: Name) -> Support:
    one = support.with_shape(shape)
    for side in {"low", "high"} & vars(support).keys():
        if np.ndim(getattr(support, side)) > len(shape):
            bounds = np.broadcast_to(getattr(support, side), support.shape).reshape(-1, *shape)
            if (bounds != bounds[0]).any():
                raise InvalidValueError(
                    f"schema gives {name!r} bounds that differ between trials, and trials are "
                    "alike. Give the bounds of one trial."
                )
            one._set(**{side: as_limit(bounds[0])})
    return one
