"""Which slots a training row shows: a mixture of the patterns that users bring.

Patterns are drawn over *units*: the slots, or sets of slots that go together, which may be either
observed or missing. Half the rows lay a pattern along the whole program, and half along each
*family* (an array, or the variables of one mechanism), so that parallel series share their gaps.
Masks never depend on the data.
"""

from collections.abc import Callable

import numpy as np

from foerster_async.data.layout import CONTEXT, FREE, KNOWN, TARGET, Layout
from foerster_async.model.supports import Array

Pattern = Callable[[np.random.Generator, Array, Array], Array]
"""From each unit's position and the length of its series, both (rows, units), to what is seen."""


def _uniform(rng: np.random.Generator, like: Array) -> Array:
    return rng.random((len(like), 1), np.float32)


def _all(rng: np.random.Generator, position: Array, length: Array) -> Array:
    return np.ones(position.shape, bool)


def _none(rng: np.random.Generator, position: Array, length: Array) -> Array:
    return np.zeros(position.shape, bool)


def _few_gaps(rng: np.random.Generator, position: Array, length: Array) -> Array:
    rows, units = position.shape
    seen = rng.random((rows, units), np.float32) > 0.2 * _uniform(rng, position) ** 2
    seen[np.arange(rows), rng.integers(units, size=rows)] = False
    return seen


def _sparse(rng: np.random.Generator, position: Array, length: Array) -> Array:
    return ~_few_gaps(rng, position, length)


def _runs(rng: np.random.Generator, position: Array, length: Array) -> Array:
    seen = np.ones(position.shape, bool)
    for chance, longest in ((1, 0.6), (0.3, 0.3), (0.1, 0.2)):
        span = np.ceil(longest * _uniform(rng, position) * length)
        first = np.floor(_uniform(rng, position) * (length - span + 1))
        inside = (position >= first) & (position < first + span)
        seen &= ~(inside & (_uniform(rng, position) < chance))
    return seen


def _prefix(rng: np.random.Generator, position: Array, length: Array) -> Array:
    return position < _uniform(rng, position) * (length - 1)


def _strided(rng: np.random.Generator, position: Array, length: Array) -> Array:
    longest = np.clip(length // 3, 2, 16)
    stride = np.floor(2 * ((longest + 1) / 2) ** _uniform(rng, position) ** 2)
    turns = (position + np.floor(_uniform(rng, position) * stride)) / stride
    return (turns == np.floor(turns)) ^ (_uniform(rng, position) < 0.2)


def _random(rng: np.random.Generator, position: Array, length: Array) -> Array:
    return rng.random(position.shape, np.float32) < _uniform(rng, position)


_PATTERNS: dict[str, tuple[Pattern, float]] = {
    "all": (_all, 0.52),
    "none": (_none, 0.02),
    "few gaps": (_few_gaps, 0.08),
    "runs": (_runs, 0.14),
    "prefix": (_prefix, 0.05),
    "strided": (_strided, 0.06),
    "random": (_random, 0.08),
    "sparse": (_sparse, 0.02),
    "variables": (_all, 0.03),
}


class MaskSampler:
    """Draws masks for a layout: any, or only the rows of `conditionings`, (k, slots).

    The slots of each array in `whole` are observed or missing together.
    """

    def __init__(
        self, layout: Layout, conditionings: Array | None, whole: tuple[Array, ...] = ()
    ) -> None:
        self._layout, self._conditionings = layout, conditionings
        self.kinds: tuple[str, ...] = tuple(_PATTERNS)
        if conditionings is not None:
            self.kinds = tuple(f"conditioning {i}" for i in range(len(conditionings)))

        leader = np.arange(layout.slots)
        for variable in np.unique(layout.variable[layout.role == CONTEXT]):
            slots = np.flatnonzero(layout.variable == variable)
            leader[slots] = slots[0]
        for slots in whole:
            leader[slots] = slots[:1]
        self._optional = np.flatnonzero(np.isin(layout.role, (FREE, CONTEXT)))
        firsts, self._unit = np.unique(leader[self._optional], return_inverse=True)
        self._drawable = layout.role[firsts] == FREE
        self._variable = np.unique(layout.variable[firsts], return_inverse=True)[1]
        self._family = _families(layout)[layout.variable[firsts]]
        self._family = np.unique(self._family, return_inverse=True)[1]
        self._positions, self._lengths = _series(self._family)

        self._has_targets = bool((layout.role == TARGET).any())
        weights = np.array([weight for _, weight in _PATTERNS.values()])
        variables, sparse = map(list(_PATTERNS).index, ("variables", "sparse"))
        if layout.repeated:  # counts vary already, and gaps are occasional
            weights[0] *= 2
        if self._has_targets and self._family.any():  # users often have just some of several kinds
            weights[[variables, sparse]] *= 5
        if not self._has_targets:
            weights[variables] *= 5
            weights[:2] *= (0.3, 3.5)
        self._weights = weights / weights.sum()

    def draw(self, rng: np.random.Generator, rows: int) -> tuple[Array, Array]:
        """What is observed, (rows, slots), and each row's index into `kinds`."""
        layout = self._layout
        if self._conditionings is not None:
            kind = rng.integers(len(self._conditionings), size=rows)
            observed = np.asarray(self._conditionings, bool)[kind]
        else:
            kind = rng.choice(len(self.kinds), rows, p=self._weights)
            observed = np.tile(layout.role == KNOWN, (rows, 1))
            if len(self._optional):
                observed[:, self._optional] = self._units(rng, kind)[:, self._unit]
        return observed, kind

    def members(self, rng: np.random.Generator, rows: int, evenly: bool = True) -> Array:
        """(rows, slots): which exist, once each plate has been given a random count.

        Counts spread `evenly` over all magnitudes. Otherwise they lean towards the longest, for a
        caller that has shorter layouts too, and would not pay for padding.
        """
        exists = np.ones((rows, self._layout.slots), bool)
        there: list[Array] = []
        for plate in self._layout.repeated:
            *outer, length = plate.slots.shape[:-1]
            fewest, shape = plate.fewest or length, (rows, *[1] * len(outer))
            share = rng.uniform(-0.04, 1.08, shape).clip(0, 1)
            logarithmic = (fewest + 1) * ((length + 1) / (fewest + 1)) ** share - 1
            counts = fewest + (share if evenly else np.sqrt(share)) * (length - fewest)
            counts = np.where(rng.random(shape) < 0.6 * evenly, logarithmic, counts)
            if outer:  # groups are alike in half the rows, and ragged in the others
                raggedness = rng.uniform(-1.5, 1.5, shape).clip(0, 1)
                counts = counts - raggedness * rng.random((rows, *outer)) * (counts - fewest)
            there.append(np.arange(length) < np.rint(counts)[..., None])
            if plate.parent is not None:
                there[-1] &= there[plate.parent][..., None]
            exists[:, plate.slots] = there[-1][..., None]
        return exists

    def _units(self, rng: np.random.Generator, kind: Array) -> Array:
        seen = np.empty((len(kind), len(self._family)), bool)
        for index, (name, (pattern, _)) in enumerate(_PATTERNS.items()):
            rows = np.flatnonzero(kind == index)
            along = rng.integers(2, size=len(rows))
            seen[rows] = pattern(rng, self._positions[along], self._lengths[along])
            if name == "variables":
                seen[rows] = self._whole_variables(rng, along)
        if not self._has_targets and self._drawable.any():
            self._hide_unknowns(rng, seen, kind == self.kinds.index("all"))
        return seen

    def _whole_variables(self, rng: np.random.Generator, by_family: Array) -> Array:
        kept = rng.random((len(by_family), self._variable.max() + 1)) < 0.5
        return np.where(by_family[:, None], kept[:, self._family], kept[:, self._variable])

    def _hide_unknowns(self, rng: np.random.Generator, seen: Array, complete: Array) -> None:
        """Without targets, the usual question is about the first families, given the later ones."""
        families = self._family.max() + 1
        cut = np.floor(families ** _uniform(rng, seen))
        asks = complete[:, None] | (_uniform(rng, seen) < 0.3)
        seen &= ~(asks & (self._family < cut) & self._drawable & (families > 1))
        full = np.flatnonzero(seen[:, self._drawable].all(1))
        seen[full, rng.choice(np.flatnonzero(self._drawable), len(full))] = False


def _families(layout: Layout) -> Array:
    """For each variable, the first variable of its family."""
    first: dict[tuple[bool, int], int] = {}
    keys = [
        (True, mechanism) if index else (False, variable)
        for variable, (index, mechanism) in enumerate(
            zip(layout.indices, layout.mechanisms, strict=True)
        )
    ]
    return np.array([first.setdefault(key, variable) for variable, key in enumerate(keys)])


def _series(family: Array) -> tuple[Array, Array]:
    """Positions and lengths, each (2, units): along the program, and along each family."""
    units = len(family)
    sizes = np.bincount(family)
    within = np.empty(units, int)
    within[np.argsort(family, kind="stable")] = np.arange(units) - np.repeat(
        np.cumsum(sizes) - sizes, sizes
    )
    alone = sizes[family] == 1
    positions = [np.arange(units), np.where(alone, np.arange(units), within)]
    lengths = [np.full(units, units), np.where(alone, units, sizes[family])]
    return np.array(positions, np.float32), np.array(lengths, np.float32)
