"""Writes the joint density as steps for JAX: the program's operations, and a few for each site."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from foerster_async.compiler.expressions import Choice, Law, Node, ancestry, laws, outline
from foerster_async.density import jax_operations, jax_sites, recurrences
from foerster_async.density.centring import Centring
from foerster_async.density.factorization import Factorization
from foerster_async.density.gradients import is_linear, is_singular
from foerster_async.density.labels import LabelChain
from foerster_async.density.packing import FREE, HIGH, LOW, SEEN, VALUES, Packing, positions
from foerster_async.density.roles import Role, Unknowns
from foerster_async.density.steps import Kind, Step, Steps, rearranged
from foerster_async.density.substitutes import is_flip_by_logits
from foerster_async.density.terms import Form, Inputs
from foerster_async.density.transforms import Transform
from foerster_async.model.distributions.learned import Learned
from foerster_async.model.distributions.univariate import Continuous
from foerster_async.model.supports import Array, Shape

POINTS, CENTRING, NUMBERS, MASKS, SETTING = range(5)
"""The first values: the coordinates, three fields of `Data`, and the labels' setting."""
REAL, FLAG, WHOLE = np.dtype(float), np.dtype(bool), np.dtype(int)


class Lowering(Steps):
    """The steps of one padded model, with the values that hold its terms."""

    def __init__(
        self,
        terms: Factorization,
        unknowns: Unknowns,
        packing: Packing,
        order: Sequence[Node | int],
        chain: LabelChain | None,
    ) -> None:
        """`order` has the nodes and sites that the density needs, as the program made them."""
        super().__init__(
            [
                Kind((unknowns.size,), REAL),
                Kind((len(Centring._fields) * unknowns.size,), REAL),
                Kind((packing.number_count,), REAL),
                Kind((packing.mask_count,), FLAG),
                Kind((chain.colours if chain else 1,), WHOLE),
            ]
        )
        self._terms, self._unknowns, self._packing, self._chain = terms, unknowns, packing, chain
        self.totals: list[int] = []
        """The terms that read no labels, each summed."""
        self.tables: dict[int, int] = {}
        """By site, the terms that do, for each event."""
        self.recentred: dict[int, tuple[int, int, int]] = {}
        """By site, the value, the location and the scale of recentred numbers."""
        self._of_node: dict[Node, int] = {}
        self._of_site: dict[int, int] = {}
        self._singular: set[int] = set()
        """The values that may be infinite or NaN, or have such a slope."""
        self._label_numbers: dict[Any, int] = {}
        self._functions: dict[Hashable, Any] = {}
        self._lower(order)

    @property
    def results(self) -> list[int]:
        return [*self.totals, *self.tables.values(), *itertools.chain(*self.recentred.values())]

    def _lower(self, order: Sequence[Node | int]) -> None:
        outputs: dict[Node, list[Node]] = {}
        for item in order:
            if isinstance(item, Node) and item.inputs and item.inputs[0].operation.jaxpr:
                outputs.setdefault(item.inputs[0], []).append(item)
        for item in order:
            if isinstance(item, int):
                self._site(item)
            elif item.constant:
                self._define(item, self.constant(self._numeric(item.shadow)), is_singular(item))
            elif item.site is not None:
                self._of_node[item] = self._of_site[item.site]
            elif item.carry:
                sources = (n for n in ancestry(item.carry) or () if n.inputs or n.constant)
                self._define(item, self.new(self._kind(item)), any(map(is_singular, sources)))
            elif item.operation.name in ("select", "assemble"):
                self._rearrangement(item)
            elif item not in self._of_node:
                self._operation(item, outputs.get(item, ()))
        if shifts := [self._shift(item) for item in order if isinstance(item, Node) and item.carry]:
            self.steps = recurrences.in_order(self.steps, shifts, self.kinds, self.results)

    def _define(self, node: Node, value: int, singular: bool) -> None:
        self._of_node[node] = value
        if singular:
            self._singular.add(value)

    def _shift(self, state: Node) -> Step:
        assert state.carry
        start = self.for_each_member(self._of_node[state.carry.start], state.lengths[:-1])
        following = self.for_each_member(self._of_node[state.carry.next], state.lengths)
        return recurrences.shift(self.kinds, start, following, self._of_node[state])

    def _numeric(self, value: Any) -> Array:
        """Labels that are not numbers are only ever compared, so each gets a number."""
        array, known = np.asarray(value), self._label_numbers
        if array.dtype.kind in "biuf":
            return array
        numbers = [known.setdefault(item, len(known)) for item in array.ravel().tolist()]
        return np.reshape(numbers, array.shape)

    def _kind(self, node: Node) -> Kind:
        """A node's own type is that of one path. A site may have a wider one on another."""
        dtype, sources = _numeric_type(node.dtype), node.inputs if node.operation.name else ()
        given = [self.kinds[self._of_node[source]].dtype for source in sources]
        if given != [_numeric_type(source.dtype) for source in sources]:
            examples = map(np.astype, (self._numeric(source.shadow) for source in sources), given)
            assert node.operation.apply
            with np.errstate(all="ignore"):
                dtype = node.operation.apply(*(each[..., None] for each in examples)).dtype
        return Kind((*node.lengths, *node.shape), dtype, len(node.plates))

    def _rearrangement(self, node: Node) -> None:
        inputs = [self._of_node[source] for source in node.inputs]
        places = node.operation.options.get("positions")
        singular = not self._singular.isdisjoint(inputs)
        if places is None:
            fixed, places = node.operation.options["fixed"], jax_operations.assembled_from(node)
            inputs.append(self.constant(fixed))
            singular |= not np.isfinite(fixed).all()
        moves = functools.partial(rearranged, places, [self.kinds[v].depth for v in inputs])
        (made,) = self.add(node.operation.key, inputs, [self._kind(node)], moves=moves)
        self._define(node, made, singular)

    def _operation(self, node: Node, outputs: Sequence[Node]) -> None:
        """`outputs` are the results that are used of a step of the user's own JAX code."""
        inputs = [self._of_node[source] for source in node.inputs]
        kinds = [self._kind(each) for each in outputs or [node]]
        real = any(kind.dtype.kind == "f" for kind in kinds)
        singular = real and (is_singular(node) or not self._singular.isdisjoint(inputs))
        guarded = singular and not is_linear(node)
        operations = tuple(each.operation.key for each in (node, *outputs))
        key = operations, tuple(len(n.plates) for n in node.inputs), guarded, kinds[0].dtype
        if key not in self._functions:
            dtype = kinds[0].dtype
            self._functions[key] = jax_operations.function_of(node, dtype, outputs, guarded)
        function, elementwise = self._functions[key], node.operation.elementwise
        made = self.add(key, inputs, kinds, function=function, broadcasts=elementwise)
        for each, value in zip(outputs or [node], made, strict=True):
            self._define(each, value, singular)

    def _site_kind(self, index: int, dtype: np.dtype[Any]) -> Kind:
        site = self._terms.sites[index]
        return Kind(site.shape, dtype, len(site.plates))

    def _part(self, part: str, index: int) -> int:
        """A part of a site, from `Data`."""
        packing, depth = self._packing, len(self._terms.sites[index].plates)
        if part in (SEEN, FREE):
            return self.view(MASKS, positions(packing.masks[part, index]), depth)
        return self.view(NUMBERS, positions(packing.numbers[part, index]), depth)

    def _site(self, index: int) -> None:
        if index in self._unknowns.inputs:
            self._of_site[index] = self._from_data(index, self._part(VALUES, index))
            return
        site, rule = self._terms.sites[index], self._terms.rules[index]
        if not isinstance(rule, Node):
            self._random(self._unknowns.roles[index], rule)
            return
        self._of_site[index] = value = self.for_each_member(self._of_node[rule], site.lengths)
        if self._of_node[rule] in self._singular:
            self._singular.add(value)
        if index in self._unknowns.guards:
            inputs = [value, self._part(SEEN, index)]
            self._term(index, "guard", inputs, site.shape, jax_sites.guard_term)

    def _random(self, role: Role, rule: Law | Choice) -> None:
        index = role.site.index
        transform = None if role.direct or role.columns is None else role.transform
        given = self._inputs(role, transform)
        others = [value for value in given if value is not None]
        functions = jax_sites.SiteFunctions(
            role.site,
            rule,
            Form(transform, given.known is not None, role.whole, role.event_axes),
            tuple(value is not None for value in given),
            self._needs_guard(role, rule),
        )
        parameters = [self._of_node[node] for node in functions.parameters]
        names = list(rule.parameters) if isinstance(rule, Law) else []
        if index in self._packing.priors:
            places = (self._packing.numbers[name, index] for name in names)
            parameters = [self.view(NUMBERS, positions(place)) for place in places]
        self._term(index, functions.key, [*parameters, *others], functions.events, functions.term)
        if not transform:
            self._of_site[index] = self._from_data(index, given.known)
        elif transform is Transform.IDENTITY and not role.observed:
            self._of_site[index] = given.point
        elif transform is Transform.RECENTRED and not role.event_axes:
            self._of_site[index] = self._recentred(functions, given)
        else:
            inputs = [*(parameters[names.index(n)] for n in functions.value_parameters), *others]
            key, kinds = ("value", functions.key), [self._site_kind(index, REAL)]
            (self._of_site[index],) = self.add(
                key, inputs, kinds, function=functions.value, broadcasts=True
            )

    def _recentred(self, functions: jax_sites.SiteFunctions, given: Inputs) -> int:
        location, scale = (self._of_node[node] for node in functions.location_and_scale)
        kind, key = self._site_kind(functions.site.index, REAL), functions.key
        inputs = [scale, given.point, *given.centring]
        line = self.add(("line", key), inputs, [kind] * 2, function=functions.line, broadcasts=True)
        inputs = [location, *line, *([] if given.known is None else [given.known, given.counted])]
        (value,) = self.add(
            ("value", key), inputs, [kind], function=functions.on_line, broadcasts=True
        )
        self.recentred[functions.site.index] = value, location, scale
        return value

    def _needs_guard(self, role: Role, rule: Law | Choice) -> bool:
        """Whether a site's term may be infinite or NaN where the density is not."""
        template = next(laws(rule)).template
        assert template
        if isinstance(template, Learned):  # finite everywhere, and a guard would cost it dearly
            return False
        smooth = isinstance(template, Continuous) or is_flip_by_logits(template)
        if isinstance(rule, Choice) or not smooth:
            parameters = outline(rule)[1]
            return not role.event_axes and not all(node.constant for node in parameters)
        masked = not role.whole or bool(self._chain and role.site.index in self._chain.terms)
        singular = any(self._of_node[node] in self._singular for node in rule.parameters.values())
        risky = any(template.bounds) or role.censoring is not None
        return masked and (risky or (singular and not role.whole))

    def _inputs(self, role: Role, transform: Transform | None) -> Inputs:
        index, depth = role.site.index, len(role.site.plates)
        known, counted = self._known(role)
        if role.whole:
            counted = None
        elif counted is None:
            counted = self.constant(np.zeros(role.site.shape, bool), depth)
        given = Inputs(known=known, counted=counted)
        if role.censoring and not role.direct:
            given = given._replace(low=self._part(LOW, index), high=self._part(HIGH, index))
        if transform:
            assert role.columns is not None
            point = self.view(POINTS, role.columns, depth)
            given = given._replace(point=point, free=None if role.whole else self._free(role))
            if transform is Transform.RECENTRED:
                starts = self._unknowns.size * np.arange(len(Centring._fields))
                parts = [self.view(CENTRING, start + role.columns, depth) for start in starts]
                given = given._replace(**dict(zip(Centring._fields, parts, strict=True)))
        return given

    def _free(self, role: Role) -> int:
        if (FREE, role.site.index) in self._packing.masks:
            return self._part(FREE, role.site.index)
        return self.constant(role.free, len(role.site.plates))

    def _known(self, role: Role) -> tuple[int | None, int | None]:
        """The values that are set outright, with labels as their codes, and where they count."""
        index = role.site.index
        data = seen = None
        if role.observed:
            data, seen = self._part(VALUES, index), self._part(SEEN, index)
        if not role.direct and not (self._chain and index in self._chain.places):
            return data, seen
        free = self._free(role)
        unknown = self._directly(role, free) if role.direct else self._labels(index)
        if data is None or seen is None:
            return unknown, free
        kinds = [self._site_kind(index, REAL), self._site_kind(index, FLAG)]
        known, counted = self.add("fill", [data, seen, unknown, free], kinds, function=_filled)
        return known, counted

    def _directly(self, role: Role, free: int) -> int:
        """The values of a `direct` role's unknowns."""
        assert role.columns is not None
        index, point = role.site.index, self.view(POINTS, role.columns, len(role.site.plates))
        if not role.censoring:
            return point
        inputs = [point, self._part(LOW, index), self._part(HIGH, index), free]
        kinds = [self._site_kind(index, REAL), Kind((), REAL)]
        value, log_slope = self.add("confine", inputs, kinds, function=jax_sites.confine)
        self.totals.append(log_slope)
        return value

    def _labels(self, index: int) -> int:
        """A site's codes under the current setting of the colours."""
        kind, support, chain = self._site_kind(index, REAL), self._terms.labels(index), self._chain
        assert support and chain
        colours = np.zeros((1,) * len(kind.shape), int)
        if chain.linked:
            colours = np.asarray(np.maximum(chain.places[index], 0) % 2)
        inputs = [self.view(SETTING, colours), self.constant(np.array(len(support.values) - 1))]
        return self.add("label", inputs, [kind], function=_at_most, broadcasts=True)[0]

    def _from_data(self, index: int, known: int) -> int:
        """A site's value in its own type, from real numbers or the codes of its labels."""
        terms, table = self._terms, None
        dtype = _numeric_type(terms.nodes[index].dtype)
        if support := terms.labels(index):
            table = self._numeric(support.labels)
            table = None if (table == np.arange(len(table))).all() else table
        elif index < len(terms.rules) and isinstance(terms.rules[index], Choice):
            dtype = REAL if any(s.dtype.kind == "f" for s in terms.supports(index)) else dtype
        if table is None and dtype == REAL:
            return known

        def value(codes: Any) -> list[Any]:
            return [codes if table is None else jnp.asarray(table)[codes.astype(int)]]

        key = "from data", None if table is None else table.tobytes()
        kind = self._site_kind(index, dtype)
        return self.add(key, [known], [kind], function=value, broadcasts=True)[0]

    def _term(
        self, index: int, key: Hashable, inputs: list[int], events: Shape, term_of: Any
    ) -> None:
        reads_labels = bool(self._chain and index in self._chain.terms)
        finish = jax_sites.by_event if reads_labels else jax_sites.summed
        (value,) = self.add(
            (key, reads_labels),
            inputs,
            [Kind(events if reads_labels else (), REAL)],
            function=functools.partial(finish, term_of, events),
            broadcasts=True,
        )
        if reads_labels:
            self.tables[index] = value
        else:
            self.totals.append(value)


def _numeric_type(dtype: np.dtype[Any]) -> Any:
    return dtype if dtype.kind in "biuf" else WHOLE


def _filled(data: Any, seen: Any, unknown: Any, free: Any) -> list[Any]:
    return [jnp.where(seen, data, unknown), seen | free]


def _at_most(code: Any, highest: Any) -> list[Any]:
    return [jnp.minimum(code, highest)]
