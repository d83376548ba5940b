"""What there is to learn, as plain data. It outlives the simulator, inside a saved model."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.design.summary import DesignSummary
from foerster_async.compiler.identity.record import Identified, Identity, difference
from foerster_async.compiler.migration import problem_from_2
from foerster_async.model.axes import Axis
from foerster_async.model.names import Name, NameIndex, parts
from foerster_async.model.supports import Array, Finite, Shape, Support
from foerster_async.runtime.arguments import whole_number

SIZES_KEPT = 32
"""How many resized copies a problem or a task remembers."""

# ("site", name), ("constant", number or nested lists), ("take", formula, flat positions as nested
# lists), or (a name in FORMULA_FUNCTIONS, *formulas).
Formula = tuple[Any, ...]
FORMULA_FUNCTIONS = frozenset({
    "add", "subtract", "multiply", "divide", "negative", "power", "square", "sqrt", "exp", "log",
    "log1p", "expm1", "absolute", "minimum", "maximum", "floor", "ceil", "tanh", "where", "less",
    "less_equal", "greater", "greater_equal", "equal", "not_equal",
})  # fmt: skip


@dataclass(frozen=True)
class Variable:
    """A site that the network learns. `low` and `high` are bounds that other variables set."""

    support: Support
    low: Formula | None = None
    high: Formula | None = None

    @property
    def shape(self) -> Shape:
        """The shape of one value."""
        return self.support.shape


@dataclass(frozen=True)
class Structure:
    """The graph and the symmetries of the variables, each given by its position in the schema."""

    cliques: tuple[tuple[int, ...], ...]
    """Two variables share an attention edge when a clique holds both. Each is in at least one."""

    parents: tuple[tuple[int, ...], ...] | None
    """Each variable's parents, where the variables form a sparse Bayesian network by themselves;
    None where the graph is dense or a hidden cause joins some of them."""

    mechanisms: tuple[int, ...]
    """Variables with the same number have the same expression, up to a shift of indices."""

    exchangeable: tuple[tuple[tuple[tuple[int, int], ...], ...], ...] = ()
    """Groups of members, each member a tuple of (variable, flat element). Any permutation of one
    group's members leaves the joint distribution, and each element's role, as it was. Plates are
    not among them."""

    elementwise: tuple[int, ...] = ()
    """The variables whose elements are independent of each other, given their parents."""


@dataclass(frozen=True)
class Plate:
    """One `repeat` or `scan`. Its sites have an axis for it, with room for `most` members."""

    name: Name
    sites: tuple[Name, ...]
    """The variables and derived values inside it, those of nested plates included."""
    fewest: int
    most: int
    ordered: bool = False
    """It is a `scan`."""
    parent: int | None = None
    """The position in `Problem.plates` of the plate that it lies in."""
    independent: bool = True
    """Its members are independent, given the variables outside it."""

    @property
    def axis(self) -> Axis:
        return Axis(self.name, self.fewest, self.most, self.ordered)


@dataclass(frozen=True)
class Problem:
    """The variables in program order, their roles and their structure."""

    schema: Mapping[Name, Variable]
    structure: Structure
    fingerprint: str
    targets: tuple[Name, ...] = ()
    known_inputs: tuple[Name, ...] = ()
    conditionings: tuple[frozenset[Name], ...] | None = None
    """The sets of observed names to train on, known inputs included; None for any."""
    derived: tuple[Name, ...] = ()
    """Deterministic sites that are recomputed from the variables, which needs the simulator."""
    hidden: tuple[Name, ...] = ()
    plates: tuple[Plate, ...] = ()
    """Those that hold any variable. A plate comes before the plates inside it."""
    identity: Identity | None = None
    """None in a file of format 1, which has only its fingerprint."""
    given: tuple[Name, ...] = ()
    """The known inputs that come from `given`, and so have no distribution."""
    design: DesignSummary | None = None
    """What their examples were like."""

    from_older = staticmethod(problem_from_2)

    @functools.cached_property
    def plates_of(self) -> Mapping[Name, tuple[Plate, ...]]:
        """The plates of each variable, derived value or other name, outermost first."""
        found = _PlatesOf()
        for plate in self.plates:
            found.update({name: (*found[name], plate) for name in plate.sites})
        return found

    def plates_around(self, plate: Plate) -> list[Plate]:
        """The plates that this one lies in, outermost first."""
        if plate.parent is None:
            return []
        parent = self.plates[plate.parent]
        return [*self.plates_around(parent), parent]

    def resized(self, lengths: Mapping[Name, int]) -> "Problem":
        """The same problem, with room for these numbers of members in the plates named."""
        changed = changed_axes([plate.axis for plate in self.plates], lengths)
        return self._resized(changed) if changed else self

    @functools.cached_property
    def _resized(self) -> Callable[[tuple[Axis, ...]], "Problem"]:
        return functools.lru_cache(SIZES_KEPT)(self._with_axes)

    def _with_axes(self, axes: tuple[Axis, ...]) -> "Problem":
        plates = {plate.name: plate for plate in self.plates}
        for name, fewest, most, _ in axes:
            plates[name] = dataclasses.replace(plates[name], fewest=fewest, most=most)
        schema = dict(self.schema)
        for name in self.plates_of.keys() & schema.keys():
            lengths = tuple(plates[plate.name].most for plate in self.plates_of[name])
            support = schema[name].support.with_shape(lengths + schema[name].shape[len(lengths) :])
            schema[name] = dataclasses.replace(schema[name], support=support)
        return dataclasses.replace(self, schema=schema, plates=tuple(plates.values()))

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def names(self) -> NameIndex:
        """The variables and the derived values."""
        return NameIndex([*self.schema, *self.derived])

    @functools.cached_property
    def has_bounds(self) -> bool:
        return any(variable.low or variable.high for variable in self.schema.values())

    @property
    def member_columns(self) -> int:
        """The numbers and labels in a row, if each plate has one member."""
        return sum(
            math.prod(v.shape[len(self.plates_of[name]) :])
            * (len(v.support.values) if isinstance(v.support, Finite) else 1)
            for name, v in self.schema.items()
        )

    def without_groups_of(self, names: Collection[Name]) -> "Problem":
        """The same, less the exchangeable groups that hold any of these variables."""
        places = {place for place, name in enumerate(self.schema) if name in names}
        groups = tuple(
            group
            for group in self.structure.exchangeable
            if places.isdisjoint(variable for member in group for variable, _ in member)
        )
        if groups == self.structure.exchangeable:
            return self
        structure = dataclasses.replace(self.structure, exchangeable=groups)
        return dataclasses.replace(self, structure=structure)

    def difference(self, other: Identified) -> str | None:
        """A sentence on why `other` is of another simulator; None if it is of the same."""
        return difference(self, other)

    def check(self) -> None:
        """Raise a ValueError or a LookupError unless the parts of a stored problem fit together."""
        structure, sizes = self.structure, [math.prod(v.shape) for v in self.schema.values()]
        everyone = set(range(len(sizes)))
        named = [*self.targets, *self.known_inputs, *itertools.chain(*self.conditionings or ())]
        parents = structure.parents or ((),) * len(sizes)
        members = [pair for group in structure.exchangeable for member in group for pair in member]
        fits = [
            sizes and all(map(len, map(parts, self.schema))) and self.schema.keys() >= set(named),
            set(itertools.chain(*structure.cliques)) == everyone and all(structure.cliques),
            len(structure.mechanisms) == len(sizes) and everyone >= set(structure.mechanisms),
            len(parents) == len(sizes)
            and all(0 <= p < i for i, ps in enumerate(parents) for p in ps),
            all(v in everyone and 0 <= element < sizes[v] for v, element in members),
            len(set(members)) == len(members) and all(map(all, structure.exchangeable)),
            self.conditionings != () and self.schema.keys().isdisjoint(self.derived),
            self._plates_fit(),
            everyone >= set(structure.elementwise),
            set(self.given) <= set(self.known_inputs),
        ]
        if not all(fits):
            raise ValueError("its variables and its graph do not fit together")
        if self.design:
            self.design.check({name: self.schema[name].shape for name in self.given})
        if self.has_bounds:
            small = self.resized({plate.name: 1 for plate in self.plates})
            small.within_bounds({name: np.ones((1, *v.shape)) for name, v in small.schema.items()})

    def _plates_fit(self) -> bool:
        names = {plate.name for plate in self.plates}
        fits = [len(names) == len(self.plates)]
        for position, plate in enumerate(self.plates):
            fits.append(0 < plate.fewest <= plate.most)
            fits.append(plate.parent is None or 0 <= plate.parent < position)
            fits.append(not self.schema.keys().isdisjoint(plate.sites))
        for name, plates in self.plates_of.items():
            outer = [None, *map(self.plates.index, plates[:-1])]
            fits.append([plate.parent for plate in plates] == outer)
            if name not in self.derived:
                fits.append(self.schema[name].shape[: len(plates)] == tuple(p.most for p in plates))
        return all(fits)

    def within_bounds(self, columns: Mapping[Name, Array], gaps: bool = False) -> Array | bool:
        """For each row, whether every bound that one variable sets for another holds.

        With `gaps`, NaN stands for an unknown element, which breaks no bound.
        """
        inside: Any = True
        for name, variable in self.schema.items():
            for formula, holds in (variable.low, np.greater_equal), (variable.high, np.less_equal):
                if formula is not None:
                    with np.errstate(all="ignore"):
                        value, bound = _rows_last(columns[name]), evaluate_formula(formula, columns)
                        held = holds(value, bound)
                    if gaps:
                        held |= np.isnan(value) | np.isnan(bound)
                    inside = inside & held.reshape(-1, held.shape[-1]).all(0)
        return inside


class _PlatesOf(dict[Name, tuple[Plate, ...]]):
    """Holds only the names inside plates, and gives no plates for any other."""

    def __missing__(self, name: Name) -> tuple[Plate, ...]:
        return ()


def changed_axes(axes: Iterable[Axis], lengths: Mapping[Name, int]) -> tuple[Axis, ...]:
    """The axes to which `lengths` gives another length, at that length."""
    return tuple(
        axis.resized(whole_number(f"The length of {axis.name!r}", lengths[axis.name], low=1))
        for axis in axes
        if lengths.get(axis.name, axis.most) != axis.most
    )


def _rows_last(column: Array) -> Array:
    return np.moveaxis(column, 0, -1)


def evaluate_formula(formula: Formula, columns: Mapping[Name, Array]) -> Array:
    match formula:
        case ("site", name):
            return _rows_last(columns[name])
        case ("constant", value):
            return np.asarray(value)[..., None]
        case ("take", source, positions):
            values = evaluate_formula(source, columns)
            return values.reshape(-1, values.shape[-1])[np.asarray(positions)]
    function, *arguments = formula
    if function not in FORMULA_FUNCTIONS or len(arguments) != getattr(
        getattr(np, function), "nin", 3
    ):
        raise ValueError(f"a bound uses the unknown function {function!r}")
    return getattr(np, function)(*(evaluate_formula(argument, columns) for argument in arguments))
