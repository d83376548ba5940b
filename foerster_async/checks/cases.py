"""Fresh rows for a check, at a few lengths of the model's plates.

A network may be right for short data and wrong for long, so each length has its own tests. Long
rows cost more, so there are fewer of them.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foerster_async.checks.tested_model import COUNTS, MAX_ROWS, Conditioning, Mask, TestedModel
from foerster_async.checks.verdict import FEWEST_ROWS
from foerster_async.compiler.design import shuffled
from foerster_async.compiler.problem import Problem
from foerster_async.compiler.task import Task
from foerster_async.data.bank import Bank
from foerster_async.data.codec import Columns
from foerster_async.data.tables import Table
from foerster_async.data.transforms import transform_for
from foerster_async.errors import InvalidTypeError, InvalidValueError, UnsupportedError
from foerster_async.model.names import Name, as_name, label, parts, suggest
from foerster_async.model.supports import Array
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator
from foerster_async.simulation.seeding import Seeding
from foerster_async.simulation.simulate import Options, collect

USUAL_ROWS, FEWEST_USUAL_ROWS = 1000, 200
USUAL_UNKNOWNS, USUAL_NUMBERS = 25_000, 250_000
"""In all rows together: how many numbers are drawn, and how many in plates are simulated."""
SHORT_ROW, LONGEST_USUAL_ROW = 64, 8192
"""In numbers. Rows that are short already are simulated at one length."""

TITLES = {1: [""], 2: [", long", ", short"], 3: [", long", ", middling", ", short"]}

Counts = Mapping[Name, int | range]
Ranges = dict[Name, range]
"""The counts that each plate may have."""


@dataclass(frozen=True)
class Cases:
    """Rows of one length, with the model at that length."""

    tested: TestedModel
    columns: Columns
    data: Mapping[str, Any]
    """Enough to make or know the rows again."""
    conclusive: bool
    """Whether the check has enough rows, at all lengths together, to pass a model."""
    title: str = ""
    """What is added to the names of its masks, if there are other lengths to tell it from."""

    @property
    def rows(self) -> int:
        return len(next(iter(self.columns.values())))

    def describe(self, mask: Mask) -> dict[str, Any]:
        return self.tested.describe(dataclasses.replace(mask, name=mask.name + self.title))


def checked_counts(counts: Counts | None) -> Counts:
    if not isinstance(counts, Mapping | None):
        raise InvalidTypeError(
            f"counts must map plates' names to counts, such as {{'trial': 20}}, not {counts!r}."
        )
    return dict(counts or {})


def fresh_cases(
    tested: TestedModel, simulations: int | Bank | None, counts: Counts, seed: int, job: Job
) -> list[Cases]:
    """From the simulator or a bank, the longest first."""
    problem = tested.problem
    if tested.fitted and tested.fitted.focus and not tested.has_sampler:
        raise UnsupportedError(
            "This model is focused on an observation, and this check asks about the whole prior. "
            "Use fa.checks.local(observed)."
        )
    bank = _unseen(tested, simulations) if isinstance(simulations, Bank) else None
    if bank is not None and bank.counts:
        if counts:
            raise InvalidValueError("This bank's rows have their own counts. Leave counts= out.")
        columns: Columns = {name: np.ma.getdata(column) for name, column in bank.columns.items()}
        table = Table(len(bank), dict(columns), {}, dict(bank.counts)).trimmed(bank.problem)
        sized, data = tested.resized(table.lengths, table.counts), _origin(bank, "bank", seed)
        return [Cases(sized, table.values, data, len(bank) >= FEWEST_ROWS)]
    total = len(simulations) if isinstance(simulations, Bank) else simulations
    allowed = _allowed(bank.problem if bank else problem, counts)
    sizes = _sizes(problem, allowed)
    if total is not None and total < FEWEST_ROWS // 2:  # too few to share out
        sizes = sizes[-1:]
    rows = np.array([_usual_rows(problem, _longest(size), len(sizes)) for size in sizes])
    stops = np.rint(rows.cumsum() * (total or rows.sum()) / rows.sum()).astype(int).tolist()
    cases = []
    for number, (size, start, stop) in enumerate(zip(sizes, [0, *stops], stops, strict=False)):
        rng, lengths = generator(seed, Stream.CHECKS, COUNTS, number), _longest(size)
        if bank is None:
            # The batched program is part of what is being checked, so it makes none of these.
            task = dataclasses.replace(_simulating(tested, total).resized(lengths), program=None)
            seeding, options = (
                Seeding(seed, Stream.CHECK_ROWS),
                Options(tested.failures, phase=None),
            )
            made = collect(task, range(start, stop), seeding, options, job).bank()
            columns = made.columns
        else:
            made, columns = bank, {name: c[start:stop] for name, c in bank.columns.items()}
        count = len(next(iter(columns.values())))
        whole = Table(count, dict(shuffled(problem, columns, rng)), {})
        sized = tested.resized(lengths, _random_counts(problem, size, allowed, count, rng))
        data = _origin(made, "simulator" if bank is None else "bank", seed) | {"rows": count}
        columns = whole.resized(made.problem, lengths).values
        cases.append(Cases(sized, columns, data, True, TITLES[len(sizes)][number]))
    enough = sum(each.rows for each in cases) >= FEWEST_ROWS
    return [dataclasses.replace(each, conclusive=enough) for each in cases]


def _origin(bank: Bank, source: str, seed: int) -> dict[str, Any]:
    return {
        "source": source,
        "rows": len(bank),
        "dropped": bank.dropped.count,
        "fingerprint": bank.fingerprint,
        "seed": seed,
    }


def fixed_by(problem: Problem, conditionings: Sequence[Conditioning] | None) -> dict[Name, int]:
    """The counts that conditionings set, by saying of each member whether it is observed."""
    counts: dict[Name, int] = {}
    for given in conditionings or ():
        for key, seen in given.items() if isinstance(given, Mapping) else ():
            plates = problem.plates_of[problem.names.find(as_name(key)) or key]
            counts |= {p.name: size for p, size in zip(plates, np.shape(seen), strict=False)}
    return counts


def _allowed(problem: Problem, counts: Counts) -> Ranges:
    """The counts that were asked for. The other plates are kept short enough to be affordable."""
    ranges = {plate.name: range(plate.fewest, plate.most + 1) for plate in problem.plates}
    asked: Ranges = {}
    for key, count in counts.items():
        found = [name for name in ranges if key in (name, label(name), parts(name)[-1])]
        if len(found) != 1:
            offer = suggest(as_name(key), ranges) if ranges else "The simulator has none."
            raise InvalidValueError(f"counts has {key!r}, which is no repeat or scan. {offer}")
        own = range(count, count + 1) if isinstance(count, int | np.integer) else count
        limits = ranges[found[0]]
        if not (
            isinstance(own, range) and own and own.step == 1 and {own[0], own[-1]} <= {*limits}
        ):
            raise InvalidValueError(
                f"counts of {key!r} must be a whole number or a range within {limits[0]} to "
                f"{limits[-1]}, not {count!r}."
            )
        asked[found[0]] = own
    for power in np.linspace(1, 0, 65):
        allowed = {name: range(r[0], _between(r, power) + 1) for name, r in ranges.items()} | asked
        if _in_plates(problem, _longest(allowed)) <= LONGEST_USUAL_ROW:
            break
    return allowed


def _sizes(problem: Problem, allowed: Ranges) -> list[Ranges]:
    """Up to three bands of counts, evenly spaced in their logs, the longest first."""
    lengths = [_longest(allowed)]
    for power in 2 / 3, 1 / 3:
        shorter = {name: _between(counts, power) for name, counts in allowed.items()}
        if max(SHORT_ROW, 2 * _in_plates(problem, shorter)) < _in_plates(problem, lengths[-1]):
            lengths.append(shorter)
    below = [*lengths[1:], {name: counts[0] - 1 for name, counts in allowed.items()}]
    return [
        {name: range(min(low[name] + 1, high[name]), high[name] + 1) for name in allowed}
        for low, high in zip(below, lengths, strict=True)
    ]


def _between(counts: range, power: float) -> int:
    return round(counts[0] * (counts[-1] / counts[0]) ** power)


def _longest(ranges: Ranges) -> dict[Name, int]:
    return {name: counts[-1] for name, counts in ranges.items()}


def _numbers(problem: Problem, lengths: Mapping[Name, int], name: Name) -> int:
    """In one row of a variable, at these lengths."""
    plates = problem.plates_of[name]
    own = problem.schema[name].shape[len(plates) :]
    return math.prod(own) * math.prod(lengths[plate.name] for plate in plates)


def _in_plates(problem: Problem, lengths: Mapping[Name, int]) -> int:
    return sum(_numbers(problem, lengths, n) for n in problem.schema if problem.plates_of[n])


def _usual_rows(problem: Problem, lengths: Mapping[Name, int], sizes: int) -> int:
    """Fewer for many unknowns, which cost more to draw and are also tested together."""
    unknowns = sum(_numbers(problem, lengths, n) for n in problem.targets or problem.schema)
    rows = min(USUAL_UNKNOWNS // unknowns, USUAL_NUMBERS // max(_in_plates(problem, lengths), 1))
    return int(np.clip(rows, FEWEST_USUAL_ROWS // min(sizes, 2), USUAL_ROWS // min(sizes, 2)))


def _random_counts(
    problem: Problem, size: Ranges, allowed: Ranges, rows: int, rng: np.random.Generator
) -> dict[Name, Array]:
    """In half the rows all groups have one count of this `size`. In the others each has its own."""
    table = Table(rows, {}, {}, lengths=_longest(size))
    for plate in problem.plates:
        low, high = size[plate.name][0], size[plate.name][-1]
        counts = rng.integers(low, high + 1, rows)
        if plate.parent is not None:
            groups = table.members(problem, problem.plates[plate.parent])
            by_row = (rows, *[1] * (groups.ndim - 1))
            own = rng.integers(allowed[plate.name][0], high + 1, groups.shape)
            counts = groups * np.where(rng.random(by_row) < 0.5, counts.reshape(by_row), own)
        table.counts[plate.name] = counts
    return table.counts


def _simulating(tested: TestedModel, simulations: int | None) -> Task:
    task = tested.task
    if task is None or task.simulator is None:
        reload = ", or load the model with task=" if task is None else ""
        raise UnsupportedError(
            "This check needs fresh rows, and there is no simulator to make them. Give it a "
            f"bank that training has not seen, as simulations={reload}."
        )
    if tested.fitted is not None:
        repair = "Give the check simulations=await source.simulate(1000)."
        tested.fitted.require_priors("A check's own simulations", repair)
    if simulations is None and task.compilation.awaits:
        raise InvalidValueError(
            "This simulator awaits something, so each run may cost time or money. Tell the "
            "check how often to run it, as in simulations=1000, or give it a fresh bank."
        )
    return task


def _unseen(tested: TestedModel, bank: Bank) -> Bank:
    """A bank that suits the model and that training has not seen, with the model's own labels."""
    if cause := tested.problem.difference(bank.problem):
        raise InvalidValueError(
            f"The bank was made for another task. {cause} If its rows suit this one too, "
            "rebuild it with fa.Bank.from_columns(task, bank.columns)."
        )
    problem = tested.problem.resized({plate.name: plate.most for plate in bank.problem.plates})
    columns = dict(bank.columns)
    # Without its task a model has plain stand-ins for labels such as enumerations.
    for name, variable in bank.problem.schema.items() if tested.task is None else ():
        if variable.support != (own := problem.schema[name].support):
            codes = transform_for(variable.support).forward(columns[name])
            columns[name] = transform_for(own).inverse(codes)
    bank = dataclasses.replace(bank, problem=problem, columns=columns)
    training = tested.fitted.provenance if tested.fitted else None
    if training and bank.fingerprint in (training.bank, training.holdout_bank):
        raise InvalidValueError(
            "Training has seen this bank, so it would flatter the model. Give other rows."
        )
    if not 2 <= len(bank) <= MAX_ROWS:
        raise InvalidValueError(f"A check takes 2 to {MAX_ROWS:,} rows, not {len(bank):,}.")
    return bank
