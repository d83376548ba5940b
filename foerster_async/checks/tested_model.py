"""The model under test, and the masks that turn simulated rows into questions."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.codec import Columns, Slots
from foerster_async.data.failures import Failures
from foerster_async.data.frames import element_label
from foerster_async.data.tables import Table
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.fitted.model import Fitted
from foerster_async.inference.query import usable
from foerster_async.model.names import Name, Names, label, parts
from foerster_async.model.supports import Array
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.training.feed import mask_sampler

MAX_ROWS = 1_000_000
SEPARATE_CONDITIONINGS = 6
"""A model that was trained for more is checked on a mixture of them."""
DESCRIBED_NAMES = 64
FEWEST_DRAWS, MAX_DRAWS = 7, 100_000
MASKS, DRAWS, TIES, REPLICATES, CELLS, COUNTS = range(6)
"""Paths within the checks' random stream."""

Conditioning = Names | Mapping[Name, Any]
"""The names to observe, or for each name which of its elements."""


def checked_rows(simulations: int | Bank | None) -> int | Bank | None:
    if simulations is None or isinstance(simulations, Bank):
        return simulations
    return whole_number("simulations, unless it is a Bank,", simulations, low=2, high=MAX_ROWS)


def checked_draws(draws: int) -> int:
    return whole_number("draws", draws, low=FEWEST_DRAWS, high=MAX_DRAWS)


def checked_conditionings(conditionings: object) -> list[Conditioning] | None:
    if conditionings is None:
        return None
    listed = list(conditionings) if isinstance(conditionings, list | tuple) else []
    if not listed or any(isinstance(given, str) for given in listed):
        raise InvalidTypeError(
            "conditionings must be a list of lists of names, such as [['x'], ['x', 'y']], not "
            f"{conditionings!r}."
        )
    return listed


@dataclass(frozen=True)
class Mask:
    name: str
    observed: Array
    """(rows, slots)"""


class TestedModel:
    """The model under test, with the counts that its plates have in the rows of a check.

    The checks see a row as slots: the real numbers that its values are transformed to.

    Args:
        model: A trained model, or only a task where the draws come from the user's own sampler.
        has_sampler: Whether they do.
        counts: As in a `Table`, for all the rows or for one that stands for them all. By default
            every plate is full.
    """

    def __init__(
        self, model: Fitted | Task, has_sampler: bool = False, counts: Columns | None = None
    ) -> None:
        self.model, self.has_sampler = model, has_sampler
        self.fitted = None if has_sampler and isinstance(model, Task) else usable(model)
        self.task = model if isinstance(model, Task) else model.task
        self.problem = problem = model.problem
        self.slots = Slots(problem)
        self.failures = self.fitted.provenance.failures if self.fitted else Failures()
        self._counts = dict(counts or {})
        self.inputs = self.slots.mask_of(problem.known_inputs)
        self.drawable = self.slots.mask_of(
            n for n, v in problem.schema.items() if v.support.drawable
        )
        self.data = self.drawable & ~self.inputs & ~self.slots.mask_of(problem.targets)
        """The slots that may be either observed or drawn."""

    def resized(self, lengths: Mapping[Name, int], counts: Columns | None = None) -> "TestedModel":
        return TestedModel(self.model.resized(lengths), self.has_sampler, counts)

    @functools.cached_property
    def exists(self) -> Array:
        """(rows or 1, slots): what is no padding."""
        table = self._table_of_counts(slice(None), len(next(iter(self._counts.values()), [0])))
        return self.slots.mask(
            {n: table.exists(self.problem, n) for n in self.slots.of}, table.rows
        )

    def usual_masks(self, rows: int, seed: int) -> list[Mask]:
        """Those that the model was trained for, the commonest first."""
        sets = self.problem.conditionings
        if sets is not None and len(sets) <= SEPARATE_CONDITIONINGS:
            return self.chosen_masks(sets, rows)
        sampler, rng = mask_sampler(self.slots), generator(seed, Stream.CHECKS, MASKS)
        if sets is not None:
            return [Mask("conditionings", sampler.draw(rng, rows)[0] & self.exists)]
        complete, gaps = np.zeros((2, 0, self.slots.count), bool)
        while min(len(complete), len(gaps)) < rows:
            observed, kind = sampler.draw(rng, rows)
            whole = kind == sampler.kinds.index("all")
            complete = np.concatenate([complete, observed[whole]])[:rows]
            gaps = np.concatenate([gaps, observed[~whole]])[:rows]
        return [Mask("complete", complete & self.exists), Mask("gaps", gaps & self.exists)]

    def chosen_masks(self, conditionings: Iterable[Conditioning], rows: int) -> list[Mask]:
        masks = []
        for number, given in enumerate(conditionings):
            observed = self._chosen(given) | self.inputs
            if (observed & self.slots.mask_of(self.problem.targets)).any():
                raise InvalidValueError(
                    f"Conditioning {number} has a target, which is never observed. Leave it out."
                )
            masks.append(Mask(f"conditioning {number}", np.tile(observed, (rows, 1)) & self.exists))
        return masks

    def unknown(self, observed: Array) -> Array:
        """(rows, slots): what is drawn. Embeddings and lists never are, nor are absent members."""
        return ~observed & self.drawable & self.exists

    def table(self, columns: Columns, observed: Array, rows: slice = slice(None)) -> Table:
        """The observed part of some `rows`, which `columns` and `observed` are cut to already.

        Gaps hold a filler, so that the truth cannot leak.
        """
        table = self._table_of_counts(rows, len(observed))
        for name, place in self.slots.of.items():
            if observed[:, place].any():
                seen, transform = self.elements(observed, name), self.slots.transforms[name]
                filler = columns[name][:1] if name in self.problem.known_inputs else None
                if filler is None and transform.support.drawable:
                    filler = transform.inverse(np.zeros((1, *transform.shape)))
                table.values[name] = np.where(seen, columns[name], 0 if filler is None else filler)
                table.present[name] = seen
        return table

    def reals(self, columns: Columns, rows: int) -> Array:
        """(rows, slots). A slot that carries nothing, such as the size of a zero, is zero."""
        return np.nan_to_num(self.slots.reals(columns, rows))

    def elements(self, mask: Array, name: Name) -> Array:
        """A variable's part of a mask of (rows, slots), in the shape of its column."""
        support = self.problem.schema[name].support
        values = mask[:, self.slots.of[name]].reshape(len(mask), *support.batch_shape, -1)[..., 0]
        return np.broadcast_to(
            values[..., *[None] * support.event_axes], (len(mask), *support.shape)
        )

    def labels(self, chosen: Array) -> tuple[list[str], list[str]]:
        """For each chosen slot its own name, and that of its array or stem."""
        labels, families = [], []
        for name, place in self.slots.of.items():
            shape = self.slots.transforms[name].shape
            for slot in np.argwhere(chosen[place].reshape(shape)).tolist():
                labels.append(self.slot_label(name, tuple(slot)))
                families.append(family(name))
        return labels, families

    def slot_label(self, name: Name, slot: tuple[int, ...]) -> str:
        """An angle or a matrix has coordinates, such as a cosine, that are none of its elements."""
        if len(slot) == len(self.problem.schema[name].shape):
            return element_label(name, slot)
        return f"{element_label(name, slot[:-1])}, coordinate {slot[-1]}"

    def describe(self, mask: Mask) -> dict[str, Any]:
        """The observed share of each array or stem, and the range of each plate's counts."""
        seen, there = mask.observed.mean(0), self.exists.mean(0)
        totals: dict[str, Array] = {}
        for name, place in self.slots.of.items():
            both = np.array([seen[place].sum(), there[place].sum()])
            totals[family(name)] = totals.get(family(name), 0) + both
        listed = list(totals.items())[:DESCRIBED_NAMES]
        described = {"name": mask.name, "observed": {n: float(a / b) for n, (a, b) in listed}}
        if np.isin(seen, (0, 1)).all():
            described["slots"] = "".join("01"[each] for each in mask.observed[0].tolist())
        if counts := {label(name): c[c > 0] for name, c in self._counts.items()}:
            described["counts"] = {n: [int(c.min()), int(c.max())] for n, c in counts.items()}
        return described

    def _table_of_counts(self, part: slice, rows: int) -> Table:
        """A table with no values yet."""
        table = Table(rows, {}, {}, lengths={p.name: p.most for p in self.problem.plates})
        for plate in self.problem.plates:
            if (counts := self._counts.get(plate.name)) is None:
                parent = None if plate.parent is None else self.problem.plates[plate.parent]
                counts = plate.most * (
                    table.members(self.problem, parent) if parent else np.ones(1, int)
                )
            elif len(counts) > 1:
                counts = counts[part]
            table.counts[plate.name] = np.broadcast_to(counts, (rows, *counts.shape[1:]))
        return table

    def _chosen(self, given: Conditioning) -> Array:
        names = self.problem.names
        if not isinstance(given, Mapping):
            given = dict.fromkeys(names.expand(given, "A conditioning"), True)
        present: dict[Name, Array] = {}
        for key, seen in given.items():
            members = names.members(key, "A conditioning")
            if members[0] not in self.problem.schema:
                raise InvalidValueError(f"{key!r} is derived, so it is never observed.")
            shape = self.problem.schema[members[0]].shape
            whole = (*names.stacked_shape(key), *shape) if names.is_stem(key) else shape
            if np.asarray(seen).dtype != bool or np.shape(seen) not in ((), whole):
                raise InvalidValueError(
                    f"A conditioning must map {key!r} to True, or to bools of shape {whole}."
                )
            each = np.broadcast_to(seen, whole).reshape(len(members), 1, *shape)
            present |= dict(zip(members, each, strict=True))
        return self.slots.mask(present, 1)[0]


def family(name: Name) -> str:
    """The name of the array or stem that a site belongs to."""
    words = tuple(part for part in parts(name) if isinstance(part, str))
    return label(words) if words else "the indexed sites"
