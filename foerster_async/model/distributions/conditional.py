"""A small network for the distribution of one number given some others, in NumPy or in JAX.

The number is one of a few *atoms*, or else it comes from a mixture. The network gives the
parameters of both. It never reads the number itself, so trials that share their inputs share one
evaluation of it. In every array of features or parameters, those lie along the first axis.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from foerster_async.model.distributions.namespaces import arrays
from foerster_async.model.distributions.scores import LOG_ROOT_2PI
from foerster_async.model.supports import Array, Shape

Weights = Mapping[str, Array]
Fields = Any
"""An array for each of the network's outputs: a sequence of them, or one stacked array."""
ATOMS_ONLY, COUNT, REAL = "atoms", "count", "real"
COMPONENTS = 4
SHAPE_RATE = 0.3
"""The mixture's shape responds to the network by this much less than its location and scale do."""
LINEAR_RANGE = 4.0
"""Standardised values beyond about this grow only as their logarithm."""
UNSEEN = 1e-12
"""The probability of a value that no simulation gave."""
WALL = 20.0
"""How far the log density falls between a bound's `margin` and the bound."""


class Input(NamedTuple):
    """How one number becomes features."""

    levels: tuple[float, ...] = ()
    """Its values in ascending order, if they are few. Each then has a feature."""
    centre: float = 0.0
    scale: float = 1.0
    logged: bool = False

    @property
    def width(self) -> int:
        return len(self.levels) or 1

    def features(self, xp: Any, value: Array) -> list[Array]:
        """A value between two levels is shared between their features."""
        if not self.levels:
            value = xp.log(xp.maximum(value, 1e-300)) if self.logged else value
            return [_compressed(xp, (value - self.centre) / self.scale)]
        pairs = itertools.pairwise(self.levels)
        passed = [xp.clip((value - low) / (high - low), 0.0, 1.0) for low, high in pairs]
        return [a - b for a, b in itertools.pairwise([1 + 0 * value, *passed, 0 * value])]


class Bound(NamedTuple):
    """A value that the number never passes: an input, the exponential of one, or a constant."""

    side: int
    """1 for a lower bound, and -1 for an upper one."""
    column: int | None
    constant: float = 0.0
    exponential: bool = False
    margin: float = 0.0
    """A little less than the smallest gap that was simulated."""

    def at(self, xp: Any, columns: Sequence[Array]) -> Any:
        if self.column is None:
            return self.constant
        value = columns[self.column]
        return xp.exp(xp.minimum(value, 700.0)) if self.exponential else value


class Coded(NamedTuple):
    """Values on the scale of the mixture."""

    low: Array
    high: Array
    """A count covers an interval. For a real number, both ends are the same."""
    log_slope: Array
    atom: Array
    """The position among the atoms, or their number for any other value."""


class Conditional(NamedTuple):
    """All about one number's distribution but the network's weights."""

    inputs: tuple[Input, ...]
    kind: str
    """What a value is that is no atom: `REAL`, `COUNT`, or with `ATOMS_ONLY` impossible."""
    atoms: tuple[float, ...] = ()
    bounds: tuple[Bound, ...] = ()
    centre: float = 0.0
    scale: float = 1.0

    def plain(self) -> tuple[Any, ...]:
        inputs, bounds = (tuple(map(tuple, each)) for each in (self.inputs, self.bounds))
        return inputs, self.kind, self.atoms, bounds, self.centre, self.scale

    @classmethod
    def from_plain(cls, fields: Sequence[Any]) -> "Conditional":
        inputs, kind, atoms, bounds, centre, scale = fields
        own = tuple(Input(tuple(levels), *rest) for levels, *rest in inputs)
        return cls(own, kind, tuple(atoms), tuple(Bound(*each) for each in bounds), centre, scale)

    def shapes(self, width: int) -> dict[str, Shape]:
        """Of the weights of a network with two hidden layers and a linear shortcut."""
        features = sum(each.width for each in self.inputs)
        outputs = self._classes + (0 if self.kind == ATOMS_ONLY else 4 + 3 * COMPONENTS)
        return {
            "first/w": (features, width),
            "first/b": (width,),
            "second/w": (width, width),
            "second/b": (width,),
            "last/w": (width, outputs),
            "last/b": (outputs,),
            "shortcut/w": (features, outputs),
        }

    @property
    def _classes(self) -> int:
        return len(self.atoms) + (self.kind != ATOMS_ONLY) if self.atoms else 0

    def features(self, xp: Any, columns: Sequence[Array]) -> Array:
        pairs = zip(self.inputs, columns, strict=True)
        found = [feature for each, column in pairs for feature in each.features(xp, column)]
        return xp.stack(xp.broadcast_arrays(*found))

    def parameters(self, xp: Any, weights: Weights, features: Array) -> Array:
        """The atoms' probabilities, and then the fields of a `_Mixture`."""
        flat = features.reshape(len(features), -1)

        def layer(name: str, values: Array) -> Array:
            return weights[f"{name}/w"].T @ values + weights[f"{name}/b"][:, None]

        hidden = _silu(xp, layer("second", _silu(xp, layer("first", flat))))
        outputs = layer("last", hidden) + weights["shortcut/w"].T @ flat
        parts = [_softmax(xp, outputs[: self._classes])] if self.atoms else []
        if self.kind != ATOMS_ONLY:
            parts += _Mixture.fields(xp, outputs[self._classes :])
        return xp.concatenate(parts).reshape(-1, *features.shape[1:])

    def parameters_for(
        self, xp: Any, weights: Weights, columns: Sequence[Array], dtype: Any = float
    ) -> Fields:
        """For columns with equally many axes, which broadcast.

        Where trials differ only in labels, the network runs once for each combination of those.
        """
        pairs = list(zip(self.inputs, columns, strict=True))
        whole = np.broadcast_shapes(*(column.shape for column in columns))
        shared = np.broadcast_shapes(
            (1,) * len(whole), *(column.shape for each, column in pairs if not each.levels)
        )
        labels = [i for i, (each, column) in enumerate(pairs) if each.levels]
        labels = [i for i in labels if np.broadcast_shapes(shared, columns[i].shape) != shared]
        count = math.prod(self.inputs[i].width for i in labels)
        if count * math.prod(shared) >= math.prod(whole):
            return xp.unstack(
                self.parameters(xp, weights, self.features(xp, columns)).astype(dtype)
            )
        grid = [column[None] for column in columns]
        combinations = itertools.product(*(self.inputs[i].levels for i in labels))
        for i, levels in zip(labels, zip(*combinations, strict=True), strict=True):
            grid[i] = np.reshape(levels, (-1, *[1] * len(whole)))
        table = self.parameters(xp, weights, self.features(xp, grid)).astype(dtype)
        chosen = itertools.product(*(self.inputs[i].features(xp, columns[i]) for i in labels))
        shares = xp.stack([math.prod(each) for each in chosen]).astype(dtype)
        # One product for all fields would need transposing, which takes longer than the rest.
        return [
            xp.einsum("c...,c...->...", row, shares, optimize=True) for row in xp.unstack(table)
        ]

    def unbounded(self, xp: Any, value: Array, columns: Sequence[Array]) -> tuple[Any, Any]:
        """A real number on the whole line, and the log of that map's slope.

        Past a bound the slope stands for a steep wall, down which a sampler finds its way back.
        """
        moved, log_slope, slope = 0.0 if self.bounds else value, 0.0, 0.0
        for bound in self.bounds:
            gap = bound.side * (value - bound.at(xp, columns))
            kept = xp.maximum(gap, bound.margin)
            log_gap = xp.log(kept)
            moved, slope = moved + bound.side * log_gap, slope + kept
            log_slope = log_slope - log_gap - WALL * (kept - gap) / bound.margin
        return moved, log_slope + (xp.log(slope) if len(self.bounds) == 2 else 0.0)

    def coded(self, xp: Any, value: Array, columns: Sequence[Array]) -> Coded:
        atom = len(self.atoms) + 0 * value
        for position, each in enumerate(self.atoms):
            atom = xp.where(value == each, position, atom)
        if self.kind == REAL:
            moved, log_slope = self.unbounded(xp, value, columns)
            standard = (moved - self.centre) / self.scale
            if not self.bounds:
                log_slope = -0.5 * xp.log1p((standard / LINEAR_RANGE) ** 2)
                standard = _compressed(xp, standard)
            return Coded(standard, standard, log_slope - math.log(self.scale), atom)
        low, high = ((xp.arcsinh(value + half) - self.centre) / self.scale for half in (-0.5, 0.5))
        for bound in self.bounds:  # the lowest count takes all the mass below it
            low = xp.where(value <= bound.constant, -50.0, low)
        return Coded(low, high, 0 * value, atom)

    def log_density(self, xp: Any, parameters: Fields, coded: Coded) -> Array:
        rest: Any = 0.0
        if self.kind != ATOMS_ONLY:
            mixture = _Mixture.of(parameters[self._classes :])
            score = mixture.log_density if self.kind == REAL else mixture.log_mass
            rest = score(xp, coded) + coded.log_slope
        if not self.atoms:
            return rest
        chance = sum(xp.where(coded.atom == i, parameters[i], 0.0) for i in range(self._classes))
        return xp.log(chance + UNSEEN) + xp.where(coded.atom == len(self.atoms), rest, 0.0)

    def draw(self, parameters: Fields, columns: Sequence[Array], noise: Array) -> Array:
        """In NumPy, from three normal numbers along the first axis of `noise`."""
        uniform = arrays.ndtr(noise)
        value: Any = 0.0
        if self.kind != ATOMS_ONLY:
            kernel = (
                noise[2] if self.kind == REAL else arrays.logit(uniform[2].clip(1e-15, 1 - 1e-15))
            )
            standard = _Mixture.of(parameters[self._classes :]).draw(uniform[1], kernel)
            value = self._decoded(standard, columns)
        for position, atom in enumerate(self.atoms):
            value = np.where(
                _chosen(parameters[: self._classes], uniform[0]) == position, atom, value
            )
        return value

    def _decoded(self, standard: Array, columns: Sequence[Array]) -> Array:
        if self.kind == REAL and not self.bounds:
            standard = LINEAR_RANGE * np.sinh(standard / LINEAR_RANGE)
        moved, ends = self.centre + self.scale * standard, [b.at(np, columns) for b in self.bounds]
        if self.kind == COUNT:
            return np.round(np.sinh(moved)).clip(max(ends, default=-(2.0**53)), 2.0**53)
        if len(ends) == 2:
            return ends[0] + (ends[1] - ends[0]) * arrays.expit(moved)
        return ends[0] + (side := self.bounds[0].side) * np.exp(side * moved) if ends else moved


class _Mixture(NamedTuple):
    """A value is shifted and scaled, each of its tails is stretched, and the result has a mixture.

    The stretch gives tails lighter than a normal's, such as the log of a waiting time has. The
    components are normal, or for counts logistic, whose distribution function is simple.
    """

    location: Array
    sharpness: Array
    below: Array
    above: Array
    shares: Array
    means: Array
    sharpnesses: Array

    @staticmethod
    def fields(xp: Any, outputs: Array) -> list[Array]:
        tails = _positive(xp, outputs[2:4] - 4)
        logits, means, log_sds = (SHAPE_RATE * outputs[4:]).reshape(3, COMPONENTS, -1)
        means = means + xp.linspace(-0.6, 0.6, COMPONENTS, dtype=outputs.dtype)[:, None]
        sharpness, sharpnesses = (xp.exp(-xp.clip(each, -7, 7)) for each in (outputs[1:2], log_sds))
        return [outputs[:1], sharpness, tails, _softmax(xp, logits), means, sharpnesses]

    @classmethod
    def of(cls, fields: Fields) -> "_Mixture":
        starts = range(4, len(fields), COMPONENTS)
        return cls(*(fields[i] for i in range(4)), *(fields[i : i + COMPONENTS] for i in starts))

    def _stretched(self, xp: Any, value: Array) -> tuple[Array, Array]:
        """The stretched value, and the slope of that map."""
        root = xp.sqrt(1 + value**2)
        up, down = self.above * (root + value) ** 2 / 4, self.below * (root - value) ** 2 / 4
        return value + up - down, 1 + 2 * (up + down) / root

    def _scores(self, xp: Any, value: Array) -> tuple[list[Array], Array]:
        stretched, slope = self._stretched(xp, (value - self.location) * self.sharpness)
        scores = [(stretched - self.means[i]) * self.sharpnesses[i] for i in range(COMPONENTS)]
        return scores, slope * self.sharpness

    def log_density(self, xp: Any, coded: Coded) -> Array:
        scores, slope = self._scores(xp, coded.low)
        heights = [self.shares[i] * self.sharpnesses[i] * slope for i in range(COMPONENTS)]
        return _log_sum(xp, heights, [-0.5 * score**2 for score in scores]) - LOG_ROOT_2PI

    def log_mass(self, xp: Any, coded: Coded) -> Array:
        lows, highs = (self._scores(xp, end)[0] for end in (coded.low, coded.high))
        ends = list(zip(lows, highs, strict=True))
        heights = [
            self.shares[i] * -xp.expm1(xp.minimum(low - high, -1e-12))
            for i, (low, high) in enumerate(ends)
        ]
        logs = [-xp.logaddexp(0.0, low) - xp.logaddexp(0.0, -high) for low, high in ends]
        return _log_sum(xp, heights, logs)

    def draw(self, uniform: Array, kernel: Array) -> Array:
        chosen = _chosen(self.shares, uniform)
        goal = np.choose(chosen, self.means) + kernel / np.choose(chosen, self.sharpnesses)
        tail = np.where(goal > 0, self.above, self.below)
        value = 2 * goal / (1 + np.sqrt(1 + 4 * tail * np.abs(goal)))  # right far out in a tail
        for _ in range(6):  # Newton's method
            stretched, slope = self._stretched(np, value)
            value = value - (stretched - goal) / slope
        return self.location + value / self.sharpness


def _log_sum(xp: Any, factors: Sequence[Array], logs: Sequence[Array]) -> Array:
    top = logs[0]
    for log in logs[1:]:
        top = xp.maximum(top, log)
    total = sum(factor * xp.exp(log - top) for factor, log in zip(factors, logs, strict=True))
    return top + xp.log(total + 1e-30)


def _chosen(shares: Array, uniform: Array) -> Array:
    return (np.cumsum(shares, 0)[:-1] < uniform).sum(0)


def _compressed(xp: Any, value: Array) -> Array:
    return LINEAR_RANGE * xp.arcsinh(value / LINEAR_RANGE)


def _positive(xp: Any, value: Array) -> Array:
    return (value + xp.sqrt(value**2 + 1)) / 2


def _silu(xp: Any, value: Array) -> Array:
    return value / (1 + xp.exp(-xp.maximum(value, -30.0)))


def _softmax(xp: Any, logits: Array) -> Array:
    raised = xp.exp(xp.clip(logits, -30.0, 30.0))
    return raised / raised.sum(0)
