"""Fresh rows, and the masks that turn them into questions with known answers."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.codec import Slots
from foerster_async.data.failures import Failures
from foerster_async.data.frames import element_label
from foerster_async.data.layout import CONTEXT, KNOWN, TARGET
from foerster_async.data.tables import Table
from foerster_async.data.transforms import transform_for
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.fitted.model import Fitted
from foerster_async.inference.query import usable
from foerster_async.model.names import Name, parts
from foerster_async.model.supports import Array, Simplex
from foerster_async.runtime.arguments import whole_number
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.simulate import Options, collect
from foerster_async.training.feed import mask_sampler

MAX_ROWS = 1_000_000
USUAL_ROWS, FEWEST_USUAL_ROWS, USUAL_VALUES = 1000, 200, 25_000
SEPARATE_CONDITIONINGS = 6
DESCRIBED_NAMES = 64
FEWEST_DRAWS, MAX_DRAWS = 7, 100_000
MASKS, DRAWS, TIES, REPLICATES, CELLS = range(5)
"""Paths within the checks' random stream."""


def checked_rows(simulations: int | Bank | None) -> int | Bank | None:
    if simulations is None or isinstance(simulations, Bank):
        return simulations
    return whole_number("simulations, unless it is a Bank,", simulations, low=2, high=MAX_ROWS)


def checked_draws(draws: int) -> int:
    return whole_number("draws", draws, low=FEWEST_DRAWS, high=MAX_DRAWS)


@dataclass(frozen=True)
class Mask:
    name: str
    observed: Array
    """(rows, slots)"""


class Examinee:
    """A trained model, or only a task where the draws come from a sampler of the user's own."""

    def __init__(self, model: Fitted | Task, has_sampler: bool = False) -> None:
        self.fitted: Fitted | None = None
        self.task: Task | None
        if has_sampler and isinstance(model, Task):
            self.task, self.slots = model, Slots(model.problem)
        else:
            self.fitted = usable(model)
            self.task, self.slots = self.fitted.task, self.fitted.codec.slots
        self.problem, self.layout = self.slots.problem, self.slots.layout
        self.failures = self.fitted.provenance.failures if self.fitted else Failures()

    def fresh_rows(
        self, simulations: int | Bank | None, seed: int, job: Job
    ) -> tuple[Bank, dict[str, Any]]:
        """The rows, and enough to make or know them again."""
        if isinstance(simulations, Bank):
            bank, source = self._unseen(simulations), "bank"
        else:
            # The batched program is part of what is being checked, so it makes none of these.
            task = dataclasses.replace(self._simulating(simulations), program=None)
            rows = range(simulations or self._usual_rows())
            seeding = Seeding(seed, Stream.CHECK_ROWS)
            bank = collect(task, rows, seeding, Options(self.failures, phase=None), job).bank()
            source = "simulator"
        return bank, {
            "source": source,
            "rows": len(bank),
            "dropped": bank.dropped.count,
            "fingerprint": bank.fingerprint,
            "seed": seed,
        }

    def usual_masks(self, rows: int, seed: int) -> list[Mask]:
        """Those that the model was trained for, the commonest first."""
        sets = self.problem.conditionings
        if sets is not None and len(sets) <= SEPARATE_CONDITIONINGS and not self.layout.repeated:
            return self.chosen_masks(sets, rows)
        sampler, rng = mask_sampler(self.slots), generator(seed, Stream.CHECKS, MASKS)
        if sets is not None:
            return [Mask("conditionings", sampler.draw(rng, rows)[0])]
        complete, gaps = np.zeros((2, 0, self.slots.count), bool)
        while min(len(complete), len(gaps)) < rows:
            observed, kind = sampler.draw(rng, rows)
            whole = kind == sampler.kinds.index("all")
            complete = np.concatenate([complete, observed[whole]])[:rows]
            gaps = np.concatenate([gaps, observed[~whole]])[:rows]
        return [Mask("complete", complete), Mask("gaps", gaps)]

    def chosen_masks(self, conditionings: Iterable[Any], rows: int) -> list[Mask]:
        masks = []
        for number, given in enumerate(conditionings):
            observed = self._chosen(given) | (self.layout.role == KNOWN)
            if (observed & (self.layout.role == TARGET)).any():
                raise InvalidValueError(
                    f"Conditioning {number} has a target, which is never observed. Leave it out."
                )
            masks.append(Mask(f"conditioning {number}", np.tile(observed, (rows, 1))))
        return masks

    def unknown(self, observed: Array) -> Array:
        """(rows, slots): what is drawn. Embeddings never are, and nor are absent trials."""
        unknown = ~observed & (self.layout.role != CONTEXT)
        for members, counts in self._trials(observed):
            unknown[:, members] &= (np.arange(len(members)) < counts[:, None])[..., None]
        return unknown

    def table(self, columns: Mapping[Name, Array], observed: Array) -> Table:
        """The observed part of some rows. Gaps hold a filler, never the truth."""
        values, present = {}, {}
        for name, place in self.slots.of.items():
            if observed[:, place].any():
                seen, column = self.elements(observed, name), columns[name]
                filler = self.slots.transforms[name].inverse(np.zeros((1, *self._shape(name))))
                values[name], present[name] = np.where(seen, column, filler), seen
        repeats = zip(self.problem.plates, self._trials(observed), strict=True)
        return Table(len(observed), values, present, {t.name: n for t, (_, n) in repeats})

    def elements(self, mask: Array, name: Name) -> Array:
        """A variable's part of a mask of (rows, slots), in the shape of its column."""
        part = mask[:, self.slots.of[name]].reshape(-1, *self._shape(name))
        variable = self.problem.schema[name]
        if isinstance(variable.support, Simplex):
            return np.broadcast_to(part[..., :1], (len(mask), *variable.shape))
        return part

    def labels(self, chosen: Array) -> tuple[list[str], list[str]]:
        """For each chosen slot its own name, and that of its array or stem."""
        labels, families = [], []
        for name, place in self.slots.of.items():
            for element in np.argwhere(chosen[place].reshape(self._shape(name))).tolist():
                labels.append(element_label(name, tuple(element)))
                families.append(family(name))
        return labels, families

    def describe(self, mask: Mask) -> dict[str, Any]:
        """The share of each array or stem that is observed."""
        shares, by_family = mask.observed.mean(0), dict[str, list[float]]()
        for name, place in self.slots.of.items():
            by_family.setdefault(family(name), []).extend(shares[place])
        listed = list(by_family.items())[:DESCRIBED_NAMES]
        described = {"name": mask.name, "observed": {n: float(np.mean(s)) for n, s in listed}}
        if np.isin(shares, (0, 1)).all():
            described["slots"] = "".join("01"[seen] for seen in mask.observed[0].tolist())
        return described

    def _trials(self, observed: Array) -> Iterator[tuple[Array, Array]]:
        """Each `repeat`'s slots, and each row's count of trials: up to the last one observed."""
        for plate in self.layout.repeated:
            members, fewest = plate.slots, plate.fewest or plate.length
            numbers = observed[:, members].any(2) * np.arange(1, len(members) + 1)
            yield members, np.maximum(numbers.max(1), fewest)

    def _shape(self, name: Name) -> tuple[int, ...]:
        return self.slots.transforms[name].shape

    def _chosen(self, given: Any) -> Array:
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

    def _usual_rows(self) -> int:
        """Fewer for many unknowns, which cost more to draw and are also tested together."""
        unknowns = np.count_nonzero(self.layout.role == TARGET) or self.slots.count
        return int(np.clip(USUAL_VALUES // unknowns, FEWEST_USUAL_ROWS, USUAL_ROWS))

    def _simulating(self, simulations: int | None) -> Task:
        if self.task is None or self.task.simulator is None:
            reload = ", or load the model with task=" if self.task is None else ""
            raise UnsupportedError(
                "This check needs fresh rows, and there is no simulator to make them. Give it a "
                f"bank that training has not seen, as simulations={reload}."
            )
        if self.fitted is not None:
            repair = "Give the check simulations=await source.simulate(1000)."
            self.fitted.require_priors("A check's own simulations", repair)
        if simulations is None and self.task.compilation.awaits:
            raise InvalidValueError(
                "This simulator awaits something, so each run may cost time or money. Tell the "
                "check how often to run it, as in simulations=1000, or give it a fresh bank."
            )
        return self.task

    def _unseen(self, bank: Bank) -> Bank:
        if cause := self.problem.difference(bank.problem):
            raise InvalidValueError(
                f"The bank was made for another task. {cause} If its rows suit this one too, "
                "rebuild it with fa.Bank.from_columns(task, bank.columns)."
            )
        plan = self.fitted.provenance if self.fitted else None
        fingerprint = dataclasses.replace(bank, problem=self.problem).fingerprint
        if plan and fingerprint in (plan.bank, plan.holdout_bank):
            raise InvalidValueError(
                "Training has seen this bank, so it would flatter the model. Give other rows."
            )
        if not 2 <= len(bank) <= MAX_ROWS:
            raise InvalidValueError(f"A check takes 2 to {MAX_ROWS:,} rows, not {len(bank):,}.")
        if self.task is not None:
            return bank
        # Without its task a model has plain stand-ins for labels such as enumerations.
        columns = dict(bank.columns)
        for name, variable in bank.problem.schema.items():
            if variable.support != self.problem.schema[name].support:
                codes = transform_for(variable.support).forward(columns[name])
                columns[name] = self.slots.transforms[name].inverse(codes)
        return dataclasses.replace(bank, problem=self.problem, columns=columns)


def checked_conditionings(conditionings: Any) -> list[Any] | None:
    if conditionings is None:
        return None
    listed = list(conditionings) if isinstance(conditionings, list | tuple) else []
    if not listed or any(isinstance(given, str) for given in listed):
        raise InvalidTypeError(
            "conditionings must be a list of lists of names, such as [['x'], ['x', 'y']], not "
            f"{conditionings!r}."
        )
    return listed


def family(name: Name) -> str:
    """The name of the array or stem that a site belongs to."""
    return ".".join(part for part in parts(name) if isinstance(part, str)) or "the indexed sites"
