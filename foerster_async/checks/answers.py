"""Draws for many questions, from the model or from a sampler of the user's own."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from foerster_async.checks.questions import DRAWS, Examinee
from foerster_async.data.bank import lookup
from foerster_async.data.codec import Columns
from foerster_async.data.table_reader import TableReader
from foerster_async.data.tables import Table
from foerster_async.errors import InvalidTypeError, InvalidValueError
from foerster_async.inference.drawing import draw
from foerster_async.model.names import Name, as_name, parts
from foerster_async.model.supports import Array
from foerster_async.parsing.containers import is_container, opened
from foerster_async.runtime.jobs import Job
from foerster_async.runtime.seeds import Stream, generator

Sampler = Callable[[dict[Name, Any], int, np.random.Generator], Any]
"""`(observed, draws, rng)` to a mapping of names to draws, or a `Posterior`. It may be async."""

CHUNK_VALUES = 2**19


def checked_sampler(sampler: Sampler | None) -> Sampler | None:
    if sampler is not None and not callable(sampler):
        raise InvalidTypeError(
            f"sampler must be a function of (observed, draws, rng), not {sampler!r}."
        )
    return sampler


def answers(
    examinee: Examinee,
    sampler: Sampler | None,
    columns: Columns,
    observed: Array,
    draws: int,
    seeds: tuple[int, int],
    job: Job,
) -> Iterator[tuple[slice, dict[Name, Array]]]:
    """Chunks of rows, each with its (rows, draws, ...) values. `seeds` is (seed, counter)."""
    size = max(CHUNK_VALUES // (draws * examinee.slots.count), 1)
    names = None
    for start in range(0, len(observed), size):
        rows = slice(start, min(start + size, len(observed)))
        table = examinee.table({name: c[rows] for name, c in columns.items()}, observed[rows])
        path = seeds[0], Stream.CHECKS, DRAWS, seeds[1]
        rngs = [generator(*path, row) for row in range(rows.start, rows.stop)]
        if sampler is None:
            assert examinee.fitted is not None
            yield rows, draw(examinee.fitted, table, draws, rngs, (), job).values
            continue
        told = [
            _ask(examinee, sampler, seen, draws, rng, job)
            for seen, rng in zip(_observations(examinee, table), rngs, strict=True)
        ]
        names = names or set(told[0])
        if any(set(one) != names for one in told):
            raise InvalidValueError("The sampler must give the same names for every row.")
        yield rows, _read(examinee, told, draws, job)


def reals(examinee: Examinee, values: Columns) -> Array:
    """(rows, draws, slots) on the real line, from (rows, draws, ...) columns."""
    rows, draws = next(iter(values.values())).shape[:2]
    flat = {
        name: column.reshape(rows * draws, *column.shape[2:]) for name, column in values.items()
    }
    return examinee.slots.reals(flat, rows * draws).reshape(rows, draws, -1)


def _ask(
    examinee: Examinee,
    sampler: Sampler,
    observed: dict[Name, Any],
    draws: int,
    rng: np.random.Generator,
    job: Job,
) -> dict[Any, Any]:
    with job.interruptible():
        told = sampler(observed, draws, rng)
    if inspect.isawaitable(pending := told):
        try:
            told = job.on_loop(lambda: pending)
        except BaseException:
            getattr(pending, "close", int)()  # cancellation may have come before it began
            raise
    told = opened(told)
    if not hasattr(told, "items") or not (columns := dict(told.items())):
        raise InvalidTypeError(
            f"The sampler must give a mapping of names to draws, not {repr(told)[:60]}."
        )
    if any(is_container(type(c)) or np.ma.is_masked(c) for c in columns.values()):
        columns = _complete(examinee, columns, job)  # by their labels, which joining would lose
    for name, column in columns.items():
        if not getattr(column, "ndim", isinstance(column, list | tuple)) or len(column) != draws:
            raise InvalidValueError(
                f"The sampler must give {draws} draws of {name!r}, draws first."
            )
    # It may reuse its arrays for the next row.
    return {n: np.array(c) if hasattr(c, "ndim") else list(c) for n, c in columns.items()}


def _read(
    examinee: Examinee, told: list[dict[Any, Any]], draws: int, job: Job
) -> dict[Name, Array]:
    """All rows' draws at once, under the checks that observations get."""
    columns = {}
    for name in told[0]:
        each = [one[name] for one in told]
        alike = all(getattr(c, "shape", None) == getattr(each[0], "shape", ()) for c in each)
        columns[name] = np.concatenate(each) if alike else [value for c in each for value in c]
    values = _complete(examinee, columns, job)
    return {n: c.reshape(len(told), draws, *c.shape[1:]) for n, c in values.items()}


def _complete(examinee: Examinee, columns: Any, job: Job) -> dict[Name, Array]:
    reader = TableReader(examinee.problem, "missing", job, "The sampler's result", complete=True)
    table = reader.many(columns).padded(examinee.problem)
    if not table.values:
        raise InvalidValueError(
            "The sampler must give draws of a variable, not only derived values."
        )
    for name, present in table.present.items():
        if not present.all():
            raise InvalidValueError(f"The sampler's draws of {name!r} have gaps or NaN.")
    return table.values


def _observations(examinee: Examinee, table: Table) -> list[dict[Name, Any]]:
    """As `infer` takes them: `(stem, i)` sites stacked under their stem, and gaps masked."""
    problem, names = examinee.problem, examinee.problem.names
    heads = {parts(name)[0] for name in table.values}
    stems = {h for h in heads if isinstance(h, str) and _stacks(names.members(h, ""), table)}
    keys = dict.fromkeys(as_name(parts(n)[0]) if parts(n)[0] in stems else n for n in table.values)
    observations: list[dict[Name, Any]] = [{} for _ in range(table.rows)]
    for key in keys:
        values, present = (lookup(part, names, key, "") for part in (table.values, table.present))
        trials = next(iter(problem.plates_of[key]), None)
        for row, observation in enumerate(observations):
            at = (row, slice(table.counts[trials.name][row])) if trials else row
            if (seen := present[at]).any():
                observation[key] = (
                    values[at] if seen.all() else np.ma.masked_array(values[at], ~seen)
                )
    return observations


def _stacks(members: list[Name], table: Table) -> bool:
    indexed = all(isinstance(part, int) for member in members for part in parts(member)[1:])
    given = all(member in table.values for member in members)
    return indexed and given and len({table.values[member].shape for member in members}) == 1
