"""Writes the joint density as steps for JAX: the program's operations, and two for each site."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from foerster_async.compiler.expressions import Choice, Law, Node, laws, outline
from foerster_async.density import jax_operations, jax_sites
from foerster_async.density.centring import Centring
from foerster_async.density.execution import Kind
from foerster_async.density.factorization import Factorization
from foerster_async.density.gradients import is_linear, is_singular
from foerster_async.density.labels import Chain
from foerster_async.density.rolling import Step
from foerster_async.density.terms import Form, Inputs
from foerster_async.density.transforms import Transform
from foerster_async.density.unknowns import Role, Unknowns
from foerster_async.model.distributions.log_odds import LogOdds
from foerster_async.model.distributions.univariate import Continuous
from foerster_async.model.supports import Array, Shape

POINTS, CENTRING, DATA, SEEN, SETTING = range(5)
"""The first values. `DATA` and `SEEN` hold the sites in `Lowering.offsets`, end to end."""
REAL, FLAG, WHOLE = np.dtype(float), np.dtype(bool), np.dtype(int)


class Lowering:
    """Values are numbered, and each has a `Kind`."""

    def __init__(
        self,
        terms: Factorization,
        unknowns: Unknowns,
        order: Sequence[Node | int],
        chain: Chain | None,
    ) -> None:
        """`order` has the nodes and sites that the density needs, as the program made them."""
        self._terms, self._unknowns, self._chain = terms, unknowns, chain
        self.offsets: dict[int, int] = {}
        observed, total = [i for i, role in unknowns.roles.items() if role.observed], 0
        for index in (*observed, *unknowns.guards):
            self.offsets[index], total = total, total + math.prod(terms.sites[index].shape)
        coordinates = Kind((unknowns.size,), REAL)
        colours = Kind((chain.colours if chain else 1,), WHOLE)
        centring = Kind((len(Centring._fields) * unknowns.size,), REAL)
        self.kinds = [coordinates, centring, Kind((total,), REAL), Kind((total,), FLAG), colours]
        self.constants: dict[int, Array] = {}
        self.steps: list[Step] = []
        self.totals: list[int] = []
        """The terms that read no labels, each summed."""
        self.tables: dict[int, int] = {}
        """By site, the terms that do, for each event."""
        self._of_node: dict[Node, int] = {}
        self._of_site: dict[int, int] = {}
        self._singular: set[int] = set()
        """The values that may be infinite or NaN, or have such a slope."""
        self._label_numbers: dict[Any, int] = {}
        self._functions: dict[Hashable, Any] = {}
        self._keys: dict[Hashable, int] = {}
        self._lower(order)

    def _lower(self, order: Sequence[Node | int]) -> None:
        outputs: dict[Node, list[Node]] = {}
        for item in order:
            if isinstance(item, Node) and item.inputs and item.inputs[0].operation.jaxpr:
                outputs.setdefault(item.inputs[0], []).append(item)
        for item in order:
            if isinstance(item, int):
                self._site(item)
            elif item.constant:
                self._of_node[item] = self._constant(self._numeric(item.shadow))
                if is_singular(item):
                    self._singular.add(self._of_node[item])
            elif item.site is not None:
                self._of_node[item] = self._of_site[item.site]
            elif item.operation.name in ("select", "assemble"):
                self._rearrangement(item)
            elif item not in self._of_node:
                self._operation(item, outputs.get(item, ()))

    def _new(self, kind: Kind) -> int:
        self.kinds.append(kind)
        return len(self.kinds) - 1

    def _constant(self, array: Array) -> int:
        value = self._new(Kind(array.shape, array.dtype))
        self.constants[value] = array[..., None]
        return value

    def _step(
        self, key: Hashable, inputs: Sequence[int], kinds: Sequence[Kind], **how: Any
    ) -> list[int]:
        key = key, tuple(self.kinds[value] for value in inputs), tuple(kinds)
        outputs = [self._new(kind) for kind in kinds]
        self.steps.append(Step(self._keys.setdefault(key, len(self._keys)), inputs, outputs, **how))
        return outputs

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
        return Kind((node.trials, *node.shape) if node.trials else node.shape, dtype)

    def _rearrangement(self, node: Node) -> None:
        inputs = [self._of_node[source] for source in node.inputs]
        in_trials = [bool(source.trials) for source in node.inputs]
        positions = node.operation.options.get("positions")
        singular = not self._singular.isdisjoint(inputs)
        if positions is None:
            fixed, positions = node.operation.options["fixed"], jax_operations.assembled_from(node)
            inputs, in_trials = [*inputs, self._constant(fixed)], [*in_trials, False]
            singular |= not np.isfinite(fixed).all()
        moves = functools.partial(jax_operations.moved, positions, in_trials, node.trials)
        key = node.operation.key, tuple(in_trials)
        (self._of_node[node],) = made = self._step(key, inputs, [self._kind(node)], moves=moves)
        self._singular.update(made if singular else ())

    def _operation(self, node: Node, outputs: Sequence[Node]) -> None:
        """`outputs` are the results that are used of a step of the user's own JAX code."""
        inputs = [self._of_node[source] for source in node.inputs]
        kinds = [self._kind(each) for each in outputs or [node]]
        real = any(kind.dtype.kind == "f" for kind in kinds)
        singular = real and (is_singular(node) or not self._singular.isdisjoint(inputs))
        guarded = singular and not is_linear(node)
        operations = tuple(each.operation.key for each in (node, *outputs))
        key = operations, tuple(bool(n.trials) for n in node.inputs), guarded, kinds[0].dtype
        if key not in self._functions:
            dtype = kinds[0].dtype
            self._functions[key] = jax_operations.function_of(node, dtype, outputs, guarded)
        function, elementwise = self._functions[key], node.operation.elementwise
        made = self._step(key, inputs, kinds, function=function, broadcasts=elementwise)
        self._of_node.update(zip(outputs or [node], made, strict=True))
        self._singular.update(made if singular else ())

    def _view(self, source: int, positions: Array) -> int:
        kind = Kind(positions.shape, self.kinds[source].dtype)
        moves = functools.partial(jax_operations.moved, positions, [False], 0)
        return self._step(object(), [source], [kind], moves=moves)[0]

    def _part(self, source: int, index: int) -> int:
        """A site's part of `DATA` or of `SEEN`."""
        shape = self._terms.sites[index].shape
        positions = self.offsets[index] + np.arange(math.prod(shape))
        return self._view(source, positions.reshape(shape))

    def _site(self, index: int) -> None:
        if index in self._unknowns.inputs:
            self._of_site[index] = self._from_data(index, self._part(DATA, index))
            return
        site, rule = self._terms.sites[index], self._terms.rules[index]
        if not isinstance(rule, Node):
            self._random(self._unknowns.roles[index], rule)
            return
        value = self._of_node[rule]
        if site.trials and not rule.trials:
            spread = functools.partial(np.broadcast_to, shape=site.shape)
            kind = Kind(site.shape, self.kinds[value].dtype)
            (value,) = self._step("for each trial", [value], [kind], moves=spread)
            self._singular.update([value] if self._of_node[rule] in self._singular else ())
        self._of_site[index] = value
        if index in self._unknowns.guards:
            inputs = [value, self._part(SEEN, index)]
            self._term(index, "guard", inputs, site.shape, jax_sites.guard_term)

    def _random(self, role: Role, rule: Law | Choice) -> None:
        index, shape = role.site.index, role.site.shape
        transform = None if role.partial or role.columns is None else role.transform
        given = self._inputs(role, transform)
        others = [value for value in given if value is not None]
        functions = jax_sites.SiteFunctions(
            role.site,
            rule,
            Form(transform, given.known is not None, role.whole, role.event_axes),
            tuple(value is not None for value in given),
            self._needs_guard(role, rule),
        )
        inputs = [*(self._of_node[node] for node in functions.parameters), *others]
        self._term(index, functions.key, inputs, functions.events, functions.term)
        if not transform:
            self._of_site[index] = self._from_data(index, given.known)
        elif transform is Transform.IDENTITY and role.whole:
            self._of_site[index] = given.point
        else:
            inputs = [*(self._of_node[n] for n in functions.value_parameters.values()), *others]
            key, kinds = ("value", functions.key), [Kind(shape, REAL)]
            (self._of_site[index],) = self._step(
                key, inputs, kinds, function=functions.value, broadcasts=True
            )

    def _needs_guard(self, role: Role, rule: Law | Choice) -> bool:
        """Whether a site's term may be infinite or NaN where the density is not."""
        template = next(laws(rule)).template
        assert template
        if isinstance(rule, Choice) or not isinstance(template, Continuous | LogOdds):
            parameters = outline(rule)[1]
            return not role.event_axes and not all(node.constant for node in parameters)
        masked = not role.whole or bool(self._chain and role.site.index in self._chain.terms)
        singular = any(self._of_node[node] in self._singular for node in rule.parameters.values())
        return masked and (any(template.bounds) or (singular and not role.whole))

    def _inputs(self, role: Role, transform: Transform | None) -> Inputs:
        known, counted = self._known(role)
        point = free = None
        centring: list[int | None] = [None] * len(Centring._fields)
        if transform:
            assert role.columns is not None
            point = self._view(POINTS, role.columns)
            if transform is Transform.RECENTRED:
                starts = self._unknowns.size * np.arange(len(centring))
                centring = [self._view(CENTRING, start + role.columns) for start in starts]
            free = None if role.whole else self._constant(role.free)
        if role.whole:
            counted = None
        elif counted is None:
            counted = self._constant(np.zeros(role.site.shape, bool))
        return Inputs(point, *centring, free, known, counted)

    def _known(self, role: Role) -> tuple[int | None, int | None]:
        """The values that are set outright, with labels as their codes, and where they count."""
        index, shape = role.site.index, role.site.shape
        data = seen = None
        if role.observed:
            data, seen = self._part(DATA, index), self._part(SEEN, index)
        if role.partial:
            assert role.columns is not None
            unknown = self._view(POINTS, role.columns)
        elif self._chain and index in self._chain.places:
            unknown = self._labels(index, self._chain)
        else:
            return data, seen
        free = self._constant(role.free)
        if data is None or seen is None:
            return unknown, free
        kinds = [Kind(shape, REAL), Kind(shape, FLAG)]
        known, counted = self._step("fill", [data, seen, unknown, free], kinds, function=_filled)
        return known, counted

    def _labels(self, index: int, chain: Chain) -> int:
        """A site's codes under the current setting of the colours."""
        shape, support = self._terms.sites[index].shape, self._terms.labels(index)
        assert support
        colours = np.zeros((1,) * len(shape), int)
        if chain.linked:
            colours = np.asarray(np.maximum(chain.places[index], 0) % 2)
        inputs = [self._view(SETTING, colours), self._constant(np.array(len(support.values) - 1))]
        kinds = [Kind(shape, REAL)]
        return self._step("label", inputs, kinds, function=_at_most, broadcasts=True)[0]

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
        kind = Kind(terms.sites[index].shape, dtype)
        return self._step(key, [known], [kind], function=value, broadcasts=True)[0]

    def _term(
        self, index: int, key: Hashable, inputs: list[int], events: Shape, term_of: Any
    ) -> None:
        reads_labels = bool(self._chain and index in self._chain.terms)
        finish = jax_sites.by_event if reads_labels else jax_sites.summed
        (value,) = self._step(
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


def _numeric_type(dtype: Any) -> Any:
    return dtype if dtype.kind in "biuf" else WHOLE


def _filled(data: Any, seen: Any, unknown: Any, free: Any) -> list[Any]:
    return [jnp.where(seen, data, unknown), seen | free]


def _at_most(code: Any, highest: Any) -> list[Any]:
    return [jnp.minimum(code, highest)]
