"""Between the user's columns and the rows of slots that a network sees."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from foerster_async.compiler.problem import Plate, Problem
from foerster_async.data.layout import CONTEXT, FREE, KNOWN, TARGET, Layout, probits_of
from foerster_async.data.scaling import FARTHEST, Scaling, fit_scaling
from foerster_async.data.transforms import Bounded, Counting, transform_for
from foerster_async.model.names import Name, parts
from foerster_async.model.supports import Array, Embedding, Finite, Simplex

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
        special = dict.fromkeys(problem.targets, TARGET) | dict.fromkeys(
            problem.known_inputs, KNOWN
        )
        roles = [
            CONTEXT if isinstance(support, Embedding) else special.get(name, FREE)
            for name, support in zip(problem.schema, supports, strict=True)
        ]
        starts = [place.start for place in self.of.values()]

        def slots_of(member: Iterable[tuple[int, int]]) -> list[int]:
            """A simplex has no slot for the last of each k shares."""
            return [
                starts[variable] + element - element // k
                for variable, element in member
                if (element + 1) % (k := getattr(supports[variable], "k", self.count + 2))
            ]

        def members_of(plate: Plate) -> list[list[tuple[int, int]]]:
            sizes = {
                position: math.prod(variable.shape[1:])
                for position, (name, variable) in enumerate(problem.schema.items())
                if name in plate.sites
            }
            return [
                [(v, member * size + e) for v, size in sizes.items() for e in range(size)]
                for member in range(plate.most)
            ]

        groups = [*map(members_of, problem.plates), *structure.exchangeable]
        return Layout(
            np.repeat(np.arange(len(sizes)), sizes),
            np.repeat([len(s.values) if isinstance(s, Finite) else 0 for s in supports], sizes),
            np.repeat(roles, sizes),
            tuple(transform.shape for transform in self.transforms.values()),
            tuple(tuple(p for p in parts(name) if isinstance(p, int)) for name in problem.schema),
            structure.mechanisms,
            structure.cliques,
            structure.parents,
            tuple(np.array([slots_of(m) for m in group]) for group in groups),
            tuple((group, trials.fewest) for group, trials in enumerate(problem.plates)),
        )

    @functools.cached_property
    def probit(self) -> Array:
        parts = [np.broadcast_to(t.probit, t.shape).ravel() for t in self.transforms.values()]
        return np.concatenate(parts)

    @functools.cached_property
    def drawable(self) -> Array:
        return self.layout.role != CONTEXT

    def whole(self) -> tuple[Array, ...]:
        """The sets of slots that are observed or missing together."""
        return tuple(
            group
            for name, variable in self.problem.schema.items()
            if isinstance(variable.support, Simplex | Embedding)
            for group in np.arange(self.count)[self.of[name]].reshape(
                -1, self.transforms[name].shape[-1]
            )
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
            shape = self.transforms[name].shape
            mask[:, self.of[name]] = (seen[..., : shape[-1]] if shape else seen).reshape(rows, -1)
        return mask

    def reals(self, columns: Columns, rows: int, rng: np.random.Generator | None = None) -> Array:
        """(rows, slots), zero for variables left out. With `rng`, counts fill their cells."""
        reals = np.zeros((rows, self.count))
        for name, transform in self.transforms.items():
            if (column := columns.get(name)) is not None:
                if rng is not None and isinstance(transform, Counting):
                    column, _ = transform.spread(column, rng.random(column.shape))
                reals[:, self.of[name]] = transform.forward(column).reshape(rows, -1)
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

    @functools.cached_property
    def boxed(self) -> Array:
        return self.slots.probit & self.scaling.untouched

    @functools.cached_property
    def layout(self) -> Layout:
        boxed = np.flatnonzero(self.boxed)
        return dataclasses.replace(self.slots.layout, boxed=tuple(boxed.tolist()))

    def standardise(self, reals: Array) -> Array:
        return np.minimum(np.maximum(self.scaling.forward(reals), -self._reach), self._reach)

    @functools.cached_property
    def _reach(self) -> Array:
        return np.maximum(self.layout.classes, FARTHEST)

    def off_the_bounds(self, reals: Array) -> Array:
        """A design often has a point on its bound, whose probit is far beyond any simulated."""
        if not self.layout.boxed:
            return reals
        return np.where(self.boxed, reals.clip(-BOUND_PROBIT, BOUND_PROBIT), reals)

    def encode(self, columns: Columns, rows: int) -> Array:
        """The rows as the network sees them when they are observed."""
        return self.standardise(self.slots.reals(columns, rows))

    def encode_as_drawn(self, columns: Columns, rows: int, rng: np.random.Generator) -> Array:
        """The rows as the network should draw them: counts and constants spread out."""
        values = self.standardise(self.slots.reals(columns, rows, rng))
        constant = self.scaling.scale == 0
        values[:, constant] = rng.standard_normal((rows, np.count_nonzero(constant)))
        return values

    @functools.cached_property
    def spreads_values(self) -> bool:
        """Whether `encode_as_drawn` differs from `encode`."""
        counts = any(isinstance(t, Counting) for t in self.slots.transforms.values())
        return counts or bool((self.scaling.scale == 0).any())

    def decode(self, values: Array, name: Name) -> Array:
        """One variable of `values`, (..., slots), in the user's units and inside its support."""
        return self._decode(values[..., self.slots.of[name]], name)

    def decode_shares(self, values: Array, name: Name) -> Array:
        """The same, for `values` whose boxed slots hold shares."""
        place, transform = self.slots.of[name], self.slots.transforms[name]
        own, boxed = values[..., place], self.boxed[place]
        if isinstance(transform, Bounded) and boxed.all():
            return transform.from_shares(own.reshape(own.shape[:-1] + transform.shape))
        return self._decode(np.where(boxed, probits_of(own), own) if boxed.any() else own, name)

    def _decode(self, own: Array, name: Name) -> Array:
        place, transform = self.slots.of[name], self.slots.transforms[name]
        reals = self.scaling.inverse(own, place)
        return transform.inverse(reals.reshape(own.shape[:-1] + transform.shape))
