"""Between the user's columns and the rows of slots that a network sees.

A value is first taken to the real line by its support's transform, and then standardised.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.problem import Problem
from foerster_async.data.layout import (
    CONTEXT,
    EDGE,
    FARTHEST,
    FREE,
    KNOWN,
    TARGET,
    Layout,
    PlateSlots,
    fractions_of,
)
from foerster_async.data.scaling import Scaling, fit_scaling
from foerster_async.data.transforms import Bounded, Transform, transform_for
from foerster_async.model.names import Name, parts
from foerster_async.model.supports import Array, Finite, Sequence

SCALING_VALUES = 4_000_000
BOUND_PROBIT = 4.0
Columns = Mapping[Name, Array]


class Slots:
    """Where each variable lies in a row, and its transform to the real line."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.transforms = {name: transform_for(v.support) for name, v in problem.schema.items()}
        self.of: dict[Name, slice] = {}
        self.count = 0
        for name, transform in self.transforms.items():
            self.of[name] = slice(self.count, self.count + math.prod(transform.shape))
            self.count = self.of[name].stop

    @functools.cached_property
    def layout(self) -> Layout:
        problem, structure = self.problem, self.problem.structure
        supports = [variable.support for variable in problem.schema.values()]
        sizes = [place.stop - place.start for place in self.of.values()]
        special = dict.fromkeys(problem.targets, TARGET)
        special |= dict.fromkeys(problem.known_inputs, KNOWN)
        roles = [
            special.get(name, FREE) if support.drawable else CONTEXT
            for name, support in zip(problem.schema, supports, strict=True)
        ]
        names = [parts(name) for name in problem.schema]
        patterns = [tuple(None if isinstance(p, int) else p for p in name) for name in names]
        stems = {pattern: number for number, pattern in enumerate(patterns)}
        return Layout(
            np.repeat(np.arange(len(sizes)), sizes),
            np.repeat([len(s.values) if isinstance(s, Finite) else 0 for s in supports], sizes),
            np.repeat(roles, sizes),
            tuple(transform.shape for transform in self.transforms.values()),
            tuple(tuple(part for part in name if isinstance(part, int)) for name in names),
            structure.mechanisms,
            structure.cliques,
            structure.parents,
            tuple(map(self._group, structure.exchangeable)),
            (*self._repeats(), *self._lists()),
            stems=tuple(stems[pattern] for pattern in patterns),
            elementwise=structure.elementwise,
            hidden_causes=bool(problem.hidden),
        )

    def _group(self, members: tuple[tuple[tuple[int, int], ...], ...]) -> Array:
        """(members, slots of one member) from each member's variables and elements."""
        names, pairs = list(self.of), np.array(members)
        columns = []
        for variable in dict.fromkeys(pairs[0, :, 0].tolist()):
            own, elements = pairs[:, pairs[0, :, 0] == variable].transpose(2, 0, 1)
            transform = self.transforms[names[variable]]
            columns.append(
                [
                    self.of[names[first]].start + transform.slots_of(some)
                    for first, some in zip(own[:, 0].tolist(), elements, strict=True)
                ]
            )
        return np.concatenate(columns, 1)

    def _repeats(self) -> Iterable[PlateSlots]:
        problem, lengths = self.problem, list[tuple[int, ...]]()
        for plate in problem.plates:
            lengths.append((*(() if plate.parent is None else lengths[plate.parent]), plate.most))
            own = [n for n in self.of if n in plate.sites and problem.plates_of[n][-1] is plate]
            slots = [self._numbers(name).reshape(*lengths[-1], -1) for name in own]
            yield PlateSlots(
                np.concatenate([np.zeros((*lengths[-1], 0), int), *slots], -1),
                plate.parent,
                plate.fewest if plate.fewest < plate.most else None,
                plate.ordered,
                plate.independent,
            )

    def _lists(self) -> Iterable[PlateSlots]:
        for name, variable in self.problem.schema.items():
            if isinstance(variable.support, Sequence) and not self.problem.plates_of[name]:
                *elements, length = self._numbers(name).tolist()
                members = np.reshape(elements, (variable.support.most, -1))
                yield PlateSlots(members, fewest=0, ordered=True, length_slot=length)

    def _numbers(self, name: Name) -> Array:
        return np.arange(self.of[name].start, self.of[name].stop)

    def _by_slot(self, flags: Callable[[Transform], Array | bool]) -> Array:
        return np.concatenate(
            [np.broadcast_to(flags(each), each.shape).ravel() for each in self.transforms.values()]
        )

    @functools.cached_property
    def probit(self) -> Array:
        return self._by_slot(lambda transform: transform.probit)

    @functools.cached_property
    def reads_uniform(self) -> Array:
        return self._by_slot(lambda transform: transform.reads_uniform)

    def whole(self) -> tuple[Array, ...]:
        """The sets of slots that are observed or missing together."""
        return tuple(
            group
            for name, transform in self.transforms.items()
            if transform.slots_per_value > 1
            for group in self._numbers(name).reshape(-1, transform.slots_per_value)
        )

    def mask_of(self, names: Iterable[Name]) -> Array:
        mask = np.zeros(self.count, bool)
        for name in names:
            mask[self.of[name]] = True
        return mask

    def mask(self, present: Columns, rows: int) -> Array:
        """(rows, slots) from each variable's elementwise presence."""
        mask = np.zeros((rows, self.count), bool)
        for name, seen in present.items():
            mask[:, self.of[name]] = self.transforms[name].mask(seen).reshape(rows, -1)
        return mask

    def reals(self, columns: Columns, rows: int, rng: np.random.Generator | None = None) -> Array:
        """(rows, slots): zero for variables left out, and NaN in slots that carry nothing.

        With `rng`, values are dequantised, so that a count fills the cell around it.
        """
        reals = np.zeros((rows, self.count))
        for name, transform in self.transforms.items():
            if name in columns:
                column = np.asarray(columns[name])  # a mask has valid values under it
                if rng is not None and transform.dequantises:
                    own, _ = transform.dequantise(column, rng.random((rows, *transform.shape)))
                else:
                    own = transform.forward(column)
                reals[:, self.of[name]] = own.reshape(rows, -1)
        return reals


@dataclass(frozen=True, eq=False)
class Codec:
    slots: Slots
    scaling: Scaling

    @classmethod
    def fit(cls, problem: Problem, columns: Columns, rng: np.random.Generator) -> "Codec":
        """Fit the scaling to training rows."""
        slots = Slots(problem)
        rows = len(columns[next(iter(problem.schema))])
        stride = math.ceil(rows / max(SCALING_VALUES // slots.count, 256))
        sample = {name: columns[name][::stride] for name in problem.schema}
        reals = slots.reals(sample, math.ceil(rows / stride), rng)
        return cls(slots, fit_scaling(reals, slots.layout, slots.probit))

    def for_problem(self, problem: Problem) -> "Codec":
        """For the same problem with plates of other lengths, whose members share one scaling."""
        if problem is self.slots.problem:
            return self
        slots = Slots(problem)
        return Codec(slots, self.scaling.of_slots(slots.layout.slots_in(self.slots.layout, None)))

    def resized(self, lengths: Mapping[Name, int]) -> "Codec":
        if self.slots.problem.resized(lengths) is self.slots.problem:
            return self
        return self._resized(tuple(lengths.items()))

    @functools.cached_property
    def _resized(self) -> Callable[[tuple[tuple[Name, int], ...]], "Codec"]:
        problem = self.slots.problem
        return functools.lru_cache(32)(lambda some: self.for_problem(problem.resized(dict(some))))

    def __getstate__(self) -> dict[str, Any]:
        return {"slots": self.slots, "scaling": self.scaling}

    @functools.cached_property
    def _uniform(self) -> Array:
        return self.slots.probit & self.scaling.untouched

    @functools.cached_property
    def layout(self) -> Layout:
        uniform = np.flatnonzero(self._uniform)
        return dataclasses.replace(self.slots.layout, uniform=tuple(uniform.tolist()))

    def standardise(self, reals: Array) -> Array:
        """Values are kept within the networks' reach, and NaN becomes zero."""
        values = self.layout.as_uniform(self.scaling.forward(reals))
        values = np.minimum(np.maximum(values, -self._reach), self._reach)
        values[values != values] = 0
        return values

    @np.errstate(all="ignore")
    def dequantise(self, columns: Columns, uniform: Array) -> tuple[Array, Array]:
        """Points at which to take a network's density, and a log weight for each of their slots.

        The weighted density, averaged over `uniform`, is that of the values in the user's units.
        All three arrays are (rows, slots), and a slot that carries nothing gives NaN.
        """
        slots, (reals, terms) = self.slots, np.zeros((2, *uniform.shape))
        for name, column in columns.items():
            place, transform = slots.of[name], slots.transforms[name]
            own = uniform[:, place].reshape(len(uniform), *transform.shape)
            found = transform.dequantise(column, own, wide=True)
            reals[:, place], terms[:, place] = (part.reshape(len(uniform), -1) for part in found)
        flattening = math.log(EDGE * math.sqrt(2 / math.pi)) - reals**2 / 2
        terms += np.where(self._uniform, flattening, self.scaling.log_slope(reals))
        return self.layout.as_uniform(self.scaling.forward(reals)), terms

    @functools.cached_property
    def _reach(self) -> Array:
        return np.maximum(self.layout.classes, FARTHEST)

    def off_the_bounds(self, reals: Array) -> Array:
        """A design often has a point on its bound, whose probit is far beyond any simulated."""
        if not self.layout.uniform:
            return reals
        return np.where(self._uniform, reals.clip(-BOUND_PROBIT, BOUND_PROBIT), reals)

    def encode(self, columns: Columns, rows: int) -> Array:
        """The rows as the network sees them when they are observed."""
        return self.standardise(self.slots.reals(columns, rows))

    def encode_as_drawn(self, columns: Columns, rows: int, rng: np.random.Generator) -> Array:
        """The rows as the network should draw them: dequantised, and with noise for constants."""
        reals = self.slots.reals(columns, rows, rng)
        values, void = self.standardise(reals), np.isnan(reals) | (self.scaling.scale == 0)
        values[void] = rng.standard_normal(np.count_nonzero(void))
        return values

    @functools.cached_property
    def dequantises(self) -> bool:
        """Whether `encode_as_drawn` differs from `encode` in any slot that is drawn."""
        constant = (self.scaling.scale == 0) & self.layout.drawable
        return any(t.dequantises for t in self.slots.transforms.values()) or bool(constant.any())

    def decode(self, values: Array, name: Name) -> Array:
        """One variable of `values`, (..., slots), in the user's units and inside its support."""
        place, transform = self.slots.of[name], self.slots.transforms[name]
        own, uniform = values[..., place], self._uniform[place]
        shape = own.shape[:-1] + transform.shape
        if isinstance(transform, Bounded) and uniform.all():  # the same, without two slow functions
            return transform.from_fractions(fractions_of(own).reshape(shape))
        if uniform.any():
            own = self.layout.as_normal(values)[..., place]
        return transform.inverse(self.scaling.inverse(own, place).reshape(shape))
